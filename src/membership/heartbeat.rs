//! Heartbeats. Each has its rank's stance, and what its kernels wait for.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agreement::{Council, Stance};
use super::process::{OwnProcess, ProcessId};
use crate::base::{RankSet, Result, Standing, Wait};
use crate::bootstrap::wire;

/// The shortest time between heartbeats, and the longest.
const PERIODS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// A busy machine may keep a thread from running for this long.
const SLACK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Heartbeat {
    stance: Stance,
    standing: Standing,
    /// Until the next.
    period: Duration,
    process: Option<ProcessId>,
}

/// Why a heartbeat is sent, the least reason first.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Due,
    NewStance,
    NewInstalledView,
}

pub(super) struct Pulse {
    ours: Standing,
    /// When a kernel last told of its wait.
    waited: Instant,
    period: Duration,
    last_beat: Instant,
    told: Option<Stance>,
    /// Each peer's last.
    theirs: Vec<Option<Heartbeat>>,
    process: Option<OwnProcess>,
}

impl Pulse {
    pub fn new(rank: usize, capacity: usize) -> Self {
        Self {
            ours: Standing { rank, collectives: 0, waiting: None, silent: false },
            waited: Instant::now(),
            period: PERIODS[0],
            last_beat: Instant::now(),
            told: None,
            theirs: vec![None; capacity],
            process: OwnProcess::new(),
        }
    }

    /// Notes where this rank stands, and says whether a heartbeat is due. They are frequent enough
    /// for a long silence to mean something, and for a timeout to find fresh ones.
    pub fn take(&mut self, collectives: u64, wait: Option<Wait>, limits: [Duration; 2]) -> bool {
        self.period = (limits[0].min(limits[1]) / 10).clamp(PERIODS[0], PERIODS[1]);
        if wait.is_some() {
            self.waited = Instant::now();
        }
        let recent = self.ours.waiting.filter(|_| self.waited.elapsed() < SLACK);
        (self.ours.collectives, self.ours.waiting) = (collectives, wait.or(recent));
        self.last_beat.elapsed() >= self.period
    }

    /// The heartbeat to send, if one is due or the stance is news.
    pub fn beat(&mut self, stance: Stance, due: bool) -> Option<(Vec<u8>, Reason)> {
        let reason = match self.told.replace(stance) {
            Some(told) if told == stance => due.then_some(Reason::Due)?,
            Some(told) if told.installed() == stance.installed() => Reason::NewStance,
            _ => Reason::NewInstalledView,
        };
        self.last_beat = Instant::now();
        let process = self.process.as_ref().map(|process| process.id);
        let heartbeat = Heartbeat { stance, standing: self.ours, period: self.period, process };
        Some((wire::encode(&heartbeat), reason))
    }

    /// Makes the next stance news, whatever it is.
    pub fn repeat(&mut self) {
        self.told = None;
    }

    /// The place has a new rank.
    pub fn forget(&mut self, peer: usize) {
        self.theirs[peer] = None;
        self.repeat();
    }

    /// Gives the peer's stance; and from its first heartbeat, its process.
    pub fn hear(&mut self, peer: usize, payload: &[u8]) -> Result<(Stance, Option<ProcessId>)> {
        let heartbeat: Heartbeat = wire::decode(payload)?;
        let is_first = self.theirs[peer].replace(heartbeat).is_none();
        Ok((heartbeat.stance, heartbeat.process.filter(|_| is_first)))
    }

    /// Of the `members`, at the moment when this rank's `wait` has timed out.
    pub fn standings(&self, members: RankSet, wait: Wait, council: &Council) -> Vec<Standing> {
        let standing = |rank: usize| match self.theirs[rank] {
            _ if rank == self.ours.rank => Standing { waiting: Some(wait), ..self.ours },
            Some(Heartbeat { standing, period, .. }) => Standing {
                rank,
                silent: council.silence(rank) > period.saturating_mul(3) + SLACK,
                ..standing
            },
            None => Standing { rank, collectives: 0, waiting: None, silent: true },
        };
        members.iter().map(standing).collect()
    }
}
