//! Draws and injects faults. Victims signal themselves, so this works under any launcher.

use std::time::Duration;

use rand::RngExt;
use serde::{Deserialize, Serialize};

use crate::harness::error::Result;
use crate::harness::fault::Fault;
use crate::reference::data::Rng;
use crate::stress::inject::SignalTimer;

impl Fault {
    /// Whether the job can survive this fault, and replace the ranks that it removes.
    pub(super) fn is_possible(self, num_active: usize, can_replace: bool) -> bool {
        match self {
            Self::Kill | Self::Leave => can_replace && num_active >= 2,
            Self::KillTwo | Self::Stall => can_replace && num_active >= 3,
            Self::Pause | Self::Resize => true,
        }
    }

    /// How many ranks lose their places.
    pub(super) fn num_removed(self) -> usize {
        match self {
            Self::Pause | Self::Resize => 0,
            Self::Kill | Self::Stall | Self::Leave => 1,
            Self::KillTwo => 2,
        }
    }

    /// Whether the other ranks are expected to lose the victims.
    pub(super) fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::KillTwo | Self::Stall)
    }
}

/// A fault that is under way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct InjectedFault {
    pub fault: Fault,
    /// Each victim, and the time of day at which the fault hits it.
    pub victims: Vec<(usize, Duration)>,
}

impl InjectedFault {
    /// Draws the victims, and for each a time a few steps of traffic after `now`.
    pub fn draw(fault: Fault, mut candidates: Vec<usize>, now: Duration, rng: &mut Rng) -> Self {
        let (count, mut when) =
            (if fault == Fault::KillTwo { 2 } else { 1 }, now + Duration::from_millis(2));
        let mut victim = |_| {
            when += Duration::from_micros(rng.random_range(0..20_000));
            (candidates.swap_remove(rng.random_range(0..candidates.len())), when)
        };
        Self { fault, victims: (0..count).map(&mut victim).collect() }
    }

    pub fn time_of(&self, rank: usize) -> Option<Duration> {
        self.victims.iter().find(|victim| victim.0 == rank).map(|victim| victim.1)
    }

    /// How long a victim stays stopped.
    pub fn stop(&self, silence_limit: Duration) -> Duration {
        if self.fault == Fault::Stall { silence_limit * 3 / 2 } else { silence_limit / 10 }
    }

    /// Sets this rank's timers, if it is a victim. They fire unless they are dropped first.
    pub fn arm(&self, rank: usize, silence_limit: Duration) -> Result<Vec<SignalTimer>> {
        let Some(when) = self.time_of(rank) else { return Ok(Vec::new()) };
        match self.fault {
            Fault::Kill | Fault::KillTwo => Ok(vec![SignalTimer::set(libc::SIGKILL, when)?]),
            Fault::Stall | Fault::Pause => {
                // SIGCONT recurs, in case this rank is so late that SIGSTOP comes after the first.
                let end = SignalTimer::recurring(
                    libc::SIGCONT,
                    when + self.stop(silence_limit),
                    silence_limit,
                )?;
                Ok(vec![end, SignalTimer::set(libc::SIGSTOP, when)?])
            }
            Fault::Leave | Fault::Resize => Ok(Vec::new()),
        }
    }
}
