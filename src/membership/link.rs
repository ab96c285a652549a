//! A link: this rank's connection to another, and what is known of that rank's health.
//!
//! Each other rank of the job has one, which all groups and buffers share. A buffer's newcomer has
//! its own. A link outlives its connection, which over TCP is made again after a cut.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use super::agreement::{DeathProof, ViewAgreement};
use super::connection::{Encoded, PeerConnection};
use super::heartbeat::Heartbeat;
use super::process::PeerProcess;
use crate::bootstrap::redial::ReturnAddress;

/// A silent peer gets only this many heartbeats, and as many again of changes of state. That leaves
/// room in its socket for the views that evict it, which it must get before the socket closes.
const MAX_UNANSWERED: u32 = 32;
const MAX_LAST_WORDS: usize = 64;

/// A link's number, which this process never uses for another.
pub(super) type LinkId = usize;
pub(super) type Links = BTreeMap<LinkId, Link>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Health {
    Connected,
    /// Its TCP connection was closed or reset, as by a death.
    Disconnected,
    /// Its connection failed, and nothing suggests a death. A Unix socket still carries our frames,
    /// since the peer takes its closing as proof that it has read our last state.
    Broken,
    Dead(DeathProof),
}

impl Health {
    pub fn report(self, agreement: &mut ViewAgreement, peer: usize) {
        match self {
            Self::Connected => agreement.hear_from(peer),
            Self::Disconnected => agreement.mark_disconnected(peer),
            Self::Broken => agreement.mark_unreachable(peer),
            Self::Dead(proof) => agreement.mark_dead(peer, proof),
        }
    }
}

pub(super) struct Link {
    pub connection: Option<PeerConnection>,
    pub health: Health,
    /// `None` for a buffer's newcomer.
    pub job_rank: Option<usize>,
    /// This end made the first connection, so only its later ones replace that.
    pub is_client: bool,
    /// On TCP: where the peer can be reached again, and its process if this rank can see it.
    pub return_address: Option<(IpAddr, ReturnAddress)>,
    pub process: Option<PeerProcess>,
    pub heartbeat: Option<Heartbeat>,
    /// The heartbeats and states posted since the peer was last heard from.
    pub unanswered: u32,
    /// The peer may lack some of our states, and gets them all when it is next heard from.
    pub is_behind: bool,
    /// On TCP: the final frames of rosters and groups, which a cut may have lost.
    pub last_words: VecDeque<Encoded>,
    /// A test has stalled the link in both directions.
    pub is_muted: bool,
}

impl Link {
    pub fn new(connection: PeerConnection, job_rank: Option<usize>) -> Self {
        Self {
            is_client: connection.socket.is_client,
            connection: Some(connection),
            health: Health::Connected,
            job_rank,
            return_address: None,
            process: None,
            heartbeat: None,
            unanswered: 0,
            is_behind: false,
            last_words: VecDeque::new(),
            is_muted: false,
        }
    }

    /// The connection, unless it has ended or is muted.
    pub fn active(&mut self) -> Option<&mut PeerConnection> {
        self.connection.as_mut().filter(|_| !self.is_muted)
    }

    /// Posting to a peer that is gone is no error: the watchdog finds out whether it left or died.
    pub fn post(&mut self, frame: &Encoded) {
        self.post_with(frame, Vec::new());
    }

    pub fn post_with(&mut self, frame: &Encoded, descriptors: Vec<OwnedFd>) {
        if let Some(connection) = &mut self.connection {
            connection.queue(frame.clone(), descriptors);
        }
        self.active().into_iter().for_each(PeerConnection::flush);
    }

    /// Posts a heartbeat, unless it would only pile up.
    pub fn post_heartbeat(&mut self, frame: &Encoded) {
        if self.unanswered < MAX_UNANSWERED {
            self.unanswered += 1;
            self.post(frame);
        }
    }

    /// Posts a frame that a later one outdates, unless it would only pile up.
    pub fn post_state(&mut self, frame: &Encoded) {
        self.is_behind |= self.unanswered >= 2 * MAX_UNANSWERED;
        if self.unanswered < 2 * MAX_UNANSWERED {
            self.unanswered += 1;
            self.post(frame);
        }
    }

    /// Posts a frame that the peer must get even if the connection is cut.
    pub fn post_last_word(&mut self, frame: &Encoded) {
        self.post(frame);
        if self.connection.as_ref().is_none_or(|connection| !connection.is_unix) {
            self.last_words.push_back(frame.clone());
            self.last_words.drain(..self.last_words.len().saturating_sub(MAX_LAST_WORDS));
        }
    }

    /// Where to dial, if the connection is cut and the peer may be alive.
    pub fn redial_address(&self) -> Option<(IpAddr, ReturnAddress)> {
        let is_cut = self.connection.is_none() && !matches!(self.health, Health::Dead(_));
        self.return_address.filter(|_| is_cut)
    }
}
