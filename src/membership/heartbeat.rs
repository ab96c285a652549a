//! Heartbeats, which carry a rank's state in the agreement and what its kernels wait for.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agreement::{RankState, ViewAgreement};
use super::process::{OwnProcess, ProcessId};
use crate::base::{RankSet, Result, Standing, Wait};
use crate::bootstrap::wire;

const MIN_PERIOD: Duration = Duration::from_millis(10);
const MAX_PERIOD: Duration = Duration::from_secs(1);
/// A busy machine may keep a thread from running for this long.
const SCHEDULING_SLACK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Heartbeat {
    rank_state: RankState,
    standing: Standing,
    /// The time until the sender's next heartbeat.
    period: Duration,
    process: Option<ProcessId>,
}

/// Why a heartbeat is sent, from the least urgent reason to the most.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Due,
    NewState,
    NewInstalledView,
}

/// Decides when this rank sends a heartbeat, and keeps each peer's latest one.
pub(super) struct Heartbeats {
    standing: Standing,
    /// When one of our kernels last reported a long wait.
    wait_seen_at: Instant,
    period: Duration,
    sent_at: Instant,
    /// The state in the last heartbeat that was sent.
    last_state: Option<RankState>,
    /// Each peer's latest heartbeat, by rank slot.
    received: Vec<Option<Heartbeat>>,
    process: Option<OwnProcess>,
}

impl Heartbeats {
    pub fn new(rank: usize, capacity: usize) -> Self {
        Self {
            standing: Standing { rank, collectives: 0, waiting: None, silent: false },
            wait_seen_at: Instant::now(),
            period: MIN_PERIOD,
            sent_at: Instant::now(),
            last_state: None,
            received: vec![None; capacity],
            process: OwnProcess::new(),
        }
    }

    /// Records this rank's progress, and says whether a heartbeat is due. The period is a tenth of
    /// the shorter limit, so that a silence means something and a timeout finds fresh heartbeats.
    pub fn update(&mut self, collectives: u64, wait: Option<Wait>, limits: [Duration; 2]) -> bool {
        self.period = (limits[0].min(limits[1]) / 10).clamp(MIN_PERIOD, MAX_PERIOD);
        if wait.is_some() {
            self.wait_seen_at = Instant::now();
        }
        let recent =
            self.standing.waiting.filter(|_| self.wait_seen_at.elapsed() < SCHEDULING_SLACK);
        (self.standing.collectives, self.standing.waiting) = (collectives, wait.or(recent));
        self.sent_at.elapsed() >= self.period
    }

    /// The heartbeat to send, if one is due or the state has changed.
    pub fn next_to_send(&mut self, rank_state: RankState, due: bool) -> Option<(Vec<u8>, Reason)> {
        let reason = match self.last_state.replace(rank_state) {
            Some(last) if last == rank_state => due.then_some(Reason::Due)?,
            Some(last) if last.installed() == rank_state.installed() => Reason::NewState,
            _ => Reason::NewInstalledView,
        };
        self.sent_at = Instant::now();
        let process = self.process.as_ref().map(|process| process.id);
        let heartbeat =
            Heartbeat { rank_state, standing: self.standing, period: self.period, process };
        Some((wire::encode(&heartbeat), reason))
    }

    /// Makes the next heartbeat go to all peers, even if the state is unchanged.
    pub fn force_next(&mut self) {
        self.last_state = None;
    }

    /// Forgets the earlier holder of a rank slot that a newcomer has taken.
    pub fn forget(&mut self, peer: usize) {
        self.received[peer] = None;
        self.force_next();
    }

    /// Stores a peer's heartbeat. Gives the peer's state, and for its first heartbeat its process.
    pub fn receive(
        &mut self,
        peer: usize,
        payload: &[u8],
    ) -> Result<(RankState, Option<ProcessId>)> {
        let heartbeat: Heartbeat = wire::decode(payload)?;
        let is_first = self.received[peer].replace(heartbeat).is_none();
        Ok((heartbeat.rank_state, heartbeat.process.filter(|_| is_first)))
    }

    /// What each of `members` was doing when this rank's `wait` timed out.
    pub fn standings(
        &self,
        members: RankSet,
        wait: Wait,
        agreement: &ViewAgreement,
    ) -> Vec<Standing> {
        let standing = |rank: usize| match self.received[rank] {
            _ if rank == self.standing.rank => Standing { waiting: Some(wait), ..self.standing },
            Some(Heartbeat { standing, period, .. }) => Standing {
                rank,
                silent: agreement.silence(rank) > period.saturating_mul(3) + SCHEDULING_SLACK,
                ..standing
            },
            None => Standing { rank, collectives: 0, waiting: None, silent: true },
        };
        members.iter().map(standing).collect()
    }
}
