//! A link: this rank's connection to another, and what is known of that rank's health.
//!
//! Each other rank of the job has one, which all groups and buffers share. A buffer's newcomer has
//! its own. A link outlives its connection, which over TCP is made again after a cut. In a large job,
//! a link gets its first connection only once it is wanted (`opening.rs`).

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use super::agreement::{DeathProof, ViewAgreement};
use super::connection::{Encoded, PeerConnection};
use super::heartbeat::Heartbeat;
use super::process::PeerProcess;
use crate::base::Deadline;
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
    /// It has never had a connection.
    Unopened,
    /// Nor has this, but a call or a roster depends on one. Frames wait for it.
    Awaited,
    Connected,
    /// Its TCP connection was closed or reset, as by a death.
    Disconnected,
    /// Its connection failed, and nothing suggests a death. A Unix socket still carries our frames,
    /// since the peer takes its closing as proof that it has read our last state.
    Broken,
    Dead(DeathProof),
}

impl Health {
    pub fn is_unopened(self) -> bool {
        matches!(self, Self::Unopened | Self::Awaited)
    }

    pub fn report(self, agreement: &mut ViewAgreement, peer: usize) {
        match self {
            Self::Unopened => agreement.health.mark_unopened(peer, false),
            Self::Awaited => agreement.health.mark_unopened(peer, true),
            Self::Connected => agreement.health.hear_from(peer),
            Self::Disconnected => agreement.mark_disconnected(peer),
            Self::Broken => agreement.health.mark_unreachable(peer),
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
    /// The final frames of rosters and groups, which a cut of TCP may have lost, or which were posted
    /// before the link was opened.
    pub last_words: VecDeque<Encoded>,
    /// A test has stalled the link in both directions.
    pub is_muted: bool,
    /// The frames that await the first connection.
    pub queued: Vec<(Encoded, Vec<OwnedFd>)>,
    /// All states that the peer had when it got the connection have been read. Until then, the
    /// connection's end proves nothing.
    pub is_introduced: bool,
}

impl Link {
    pub fn unopened(job_rank: Option<usize>) -> Self {
        Self {
            is_client: false,
            connection: None,
            health: Health::Unopened,
            job_rank,
            return_address: None,
            process: None,
            heartbeat: None,
            unanswered: 0,
            is_behind: false,
            last_words: VecDeque::new(),
            is_muted: false,
            queued: Vec::new(),
            is_introduced: false,
        }
    }

    /// Gives the link its first connection.
    pub fn open(&mut self, connection: PeerConnection) {
        (self.is_client, self.health) = (connection.socket.is_client, Health::Connected);
        (self.connection, self.unanswered) = (Some(connection), 0);
        for (frame, descriptors) in std::mem::take(&mut self.queued) {
            self.post_with(&frame, descriptors);
        }
        std::mem::take(&mut self.last_words).iter().for_each(|frame| self.post_last_word(frame));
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
        } else if self.health == Health::Awaited {
            self.queued.push((frame.clone(), descriptors));
        }
        self.active().into_iter().for_each(PeerConnection::flush);
    }

    /// Posts a heartbeat, unless it would only pile up.
    pub fn post_heartbeat(&mut self, frame: &Encoded) {
        if self.unanswered < MAX_UNANSWERED && !self.health.is_unopened() {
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

    /// Posts a frame that the peer must get even if the connection is cut, or is yet to be made.
    pub fn post_last_word(&mut self, frame: &Encoded) {
        if !self.health.is_unopened() {
            self.post(frame);
        }
        if self.connection.as_ref().is_none_or(|it| !it.is_unix) {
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

/// The attempts to open one link.
pub(super) struct Opening {
    /// Whether this rank dials, and whether it has welcomed the peer.
    pub is_dialling: bool,
    pub is_accepting: bool,
    pub failures: u32,
    pub pause: Deadline,
}

impl Default for Opening {
    fn default() -> Self {
        Self { is_dialling: false, is_accepting: false, failures: 0, pause: Deadline::now() }
    }
}

impl Opening {
    pub fn is_due(&self) -> bool {
        !self.is_dialling && !self.is_accepting && self.pause.remaining().is_none()
    }
}

pub(super) type Openings = BTreeMap<LinkId, Opening>;

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::bootstrap::wire::{Connection, Kind, encode_frame};

    /// A goodbye or an eviction is a last word. Without it, the peer would wait or go on by itself.
    #[test]
    fn a_link_that_opens_late_delivers_its_last_words_once_and_after_what_awaited_it() {
        let frame = |byte| Encoded::from(encode_frame(Kind::State, &[byte], 0));
        let mut link = Link::unopened(Some(1));
        link.post(&frame(0));
        link.post_last_word(&frame(2));
        link.health = Health::Awaited;
        link.post(&frame(1));
        link.post_last_word(&frame(3));
        let (ours, theirs) = UnixStream::pair().unwrap();
        link.open(PeerConnection::new(Connection::new(ours)));
        let theirs = Connection::new(theirs);
        let arrived = std::iter::from_fn(|| theirs.try_recv(1).unwrap());
        assert_eq!(Vec::from_iter(arrived.flat_map(|frame| frame.payload)), [1, 2, 3]);
    }
}
