//! Answering the clients that ask for a snapshot of the job.
//!
//! A client only connects, and nothing is read from it. This rank asks its peers over the job's
//! links, whose overlay passes the inquiry on and the answers back. It sends the client one frame
//! with all ranks' snapshots, and closes. No step blocks.

use std::collections::BTreeMap;
use std::time::Duration;

use super::connection::PeerConnection;
use super::link::LinkId;
use super::overlay::first_version;
use super::snapshot::RankSnapshot;
use crate::base::{Deadline, RankSet};
use crate::bootstrap::InspectionListener;
use crate::bootstrap::wire;
use crate::bootstrap::wire::Kind;

/// A peer that takes longer to answer is shown as silent.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
/// In a large job, each rank lists the many ranks of its buffers.
pub(crate) const MAX_REPLY_BYTES: usize = 256 << 20;
/// The most clients that are served at once, and how long they may take to read.
const MAX_CLIENTS: usize = 8;
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Inquiries {
    listener: Option<InspectionListener>,
    /// The number of the last inquiry, which its answers repeat.
    number: u64,
    /// By the rank that has asked: the number of its last inquiry, and the link by which that came.
    pub routes: BTreeMap<usize, (u64, LinkId)>,
    /// They wait for the current inquiry's answers, or read its result.
    clients: Vec<PeerConnection>,
    phase: Phase,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Asking(BTreeMap<usize, RankSnapshot>, Deadline),
    Sending(Deadline),
}

/// What the control plane must do next for the clients.
pub(super) enum Step {
    /// Send the peers an inquiry with this number.
    Ask(u64),
    /// Complete these answers, and call `reply`.
    Reply(BTreeMap<usize, RankSnapshot>),
}

impl Inquiries {
    /// A job runs without the socket too.
    pub fn listen(job: String, rank: usize, first_epoch: u64) -> Self {
        let warn =
            |error: &_| tracing::warn!(%error, "job rank {rank} cannot be inspected directly");
        Self {
            listener: InspectionListener::open(job, rank).inspect_err(warn).ok(),
            number: first_version(first_epoch),
            ..Self::default()
        }
    }

    /// `peers` are the ranks that can answer, and they get `patience` times the usual for it.
    pub fn poll(&mut self, peers: RankSet, patience: u32) -> Option<Step> {
        match &mut self.phase {
            Phase::Idle => {
                let clients = self.listener.as_ref()?.accept(MAX_CLIENTS);
                self.clients = clients.into_iter().map(PeerConnection::new).collect();
                self.clients.first()?;
                self.number += 1;
                self.phase =
                    Phase::Asking(BTreeMap::new(), Deadline::after(ANSWER_TIMEOUT * patience));
                Some(Step::Ask(self.number))
            }
            Phase::Asking(answers, deadline) => {
                let is_complete = peers.iter().all(|peer| answers.contains_key(&peer));
                let is_over = is_complete || deadline.remaining().is_none();
                is_over.then(|| Step::Reply(std::mem::take(answers)))
            }
            Phase::Sending(_) => {
                self.flush();
                None
            }
        }
    }

    pub fn receive(&mut self, number: u64, answer: RankSnapshot) {
        if let Phase::Asking(answers, _) = &mut self.phase
            && number == self.number
        {
            answers.insert(answer.rank, answer);
        }
    }

    pub fn reply(&mut self, ranks: &[RankSnapshot]) {
        let frame: std::sync::Arc<[u8]> =
            wire::encode_frame(Kind::Data, &wire::encode(&ranks), 0).into();
        self.clients.iter_mut().for_each(|client| client.queue(frame.clone(), Vec::new()));
        self.phase = Phase::Sending(Deadline::after(READ_TIMEOUT));
        self.flush();
    }

    fn flush(&mut self) {
        let is_late = matches!(self.phase, Phase::Sending(it) if it.remaining().is_none());
        self.clients.iter_mut().for_each(PeerConnection::flush);
        self.clients.retain(|client| client.has_backlog() && !is_late);
        if self.clients.is_empty() {
            self.phase = Phase::Idle;
        }
    }
}
