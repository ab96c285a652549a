//! Heartbeats, which show that a rank is alive and carry what its kernels wait for.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::connection::Id;
use crate::base::{Standing, Wait};

const MIN_PERIOD: Duration = Duration::from_millis(10);
const MAX_PERIOD: Duration = Duration::from_secs(1);
/// A busy machine may keep a thread from running for this long.
pub(super) const SCHEDULING_SLACK: Duration = Duration::from_millis(100);

/// A tenth of the shortest limit, so that a silence means something, and a timeout finds fresh
/// heartbeats.
pub(super) fn period_for(limits: impl Iterator<Item = Duration>) -> Duration {
    limits.map(|limit| limit / 10).fold(MAX_PERIOD, Duration::min).max(MIN_PERIOD)
}

#[derive(Serialize, Deserialize)]
pub(super) struct Heartbeat {
    /// The time until the sender's next heartbeat.
    pub period: Duration,
    /// By buffer.
    pub standings: Vec<(Id, Standing)>,
}

impl Heartbeat {
    /// The sender's standing in a buffer, after it has been silent for `silence`.
    pub fn standing(&self, id: Id, silence: Duration) -> Option<Standing> {
        let &(_, standing) = self.standings.iter().find(|pair| pair.0 == id)?;
        let silent = silence > self.period.saturating_mul(3) + SCHEDULING_SLACK;
        Some(Standing { silent, ..standing })
    }
}

/// This rank's standing in one buffer, as the watchdog samples it.
pub(super) struct OwnStanding {
    pub standing: Standing,
    /// The long wait that was reported since the sample before, if any.
    pub fresh_wait: Option<Wait>,
    wait_seen_at: Instant,
}

impl OwnStanding {
    pub fn new(rank: usize) -> Self {
        let standing = Standing { rank, collectives: 0, waiting: None, silent: false };
        Self { standing, fresh_wait: None, wait_seen_at: Instant::now() }
    }

    pub fn update(&mut self, collectives: u64, wait: Option<Wait>) {
        if wait.is_some() {
            self.wait_seen_at = Instant::now();
        }
        let recent =
            self.standing.waiting.filter(|_| self.wait_seen_at.elapsed() < SCHEDULING_SLACK);
        (self.standing.collectives, self.standing.waiting) = (collectives, wait.or(recent));
        self.fresh_wait = wait;
    }
}
