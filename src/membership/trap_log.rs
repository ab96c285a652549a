//! Logging why a kernel is about to trap, which the kernel waits for. See `trap.rs`.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::control_plane::State;
use crate::base::Error;
use crate::memory::ProgressPage;

pub(super) struct RequestedTrap {
    progress: ProgressPage,
    rank: String,
    cause: Option<Error>,
}

impl State {
    /// The buffers with a kernel that is waiting to trap.
    pub fn requested_traps(&mut self) -> Vec<RequestedTrap> {
        let mut traps = Vec::new();
        for roster in self.rosters.values_mut() {
            let Some(progress) = roster.buffer.as_ref().map(|buffer| &buffer.progress) else {
                continue;
            };
            // Pairs with the release in `trap_if_unreported`, which follows the record of the fault.
            if progress.trap().requested.load(Acquire) != 0
                && progress.trap().logged.load(Relaxed) == 0
            {
                let progress = progress.clone();
                roster.check_epoch(&mut self.links);
                let (rank, cause) = (roster.label.rank(roster.rank), roster.error().cloned());
                traps.push(RequestedTrap { progress, rank, cause });
            }
        }
        traps
    }
}

impl RequestedTrap {
    pub fn log_and_allow(self) {
        let (trap, cause) = (self.progress.trap(), self.cause.as_ref().map(Error::to_string));
        let cause = cause.as_deref().unwrap_or(
            "a receive asked for the wrong size, or a graph ran while the buffer was suspended",
        );
        let reason = match Duration::from_nanos(trap.grace_ns.load(Relaxed)) {
            Duration::ZERO => "so that nobody reads a failed operation's outputs".into(),
            grace => format!(
                "which has used a failed buffer for {grace:?} without asking for its status"
            ),
        };
        tracing::error!("{} stops all work on its device, {reason}: {cause}", self.rank);
        trap.logged.store(1, Relaxed);
    }
}
