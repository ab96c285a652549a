//! The CPU's side of the trap that stops work on a failed buffer.
//!
//! A kernel that fails or is skipped traps once such work has gone on for a grace period, unless a
//! call has given the failure to the caller. `trap_if_unreported` in `wait.h` is the other side.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::control_plane::ControlPlane;
use crate::base::{Error, ErrorKind};
use crate::protocol::abi::{NONE, Trap};

impl ControlPlane {
    fn trap(&self) -> &Trap {
        self.config.progress.trap()
    }

    /// Enables the trap, for an epoch that callers are about to get.
    pub fn arm_trap(&self, grace: Duration) {
        self.trap().since_ns.store(0, Relaxed);
        self.trap().grace_ns.store(grace.as_nanos().try_into().unwrap_or(NONE), Relaxed);
    }

    /// Disables the trap, once the caller knows that the epoch has ended. With no grace period it
    /// stays enabled, since such a caller's interface lets the CPU read outputs without a check.
    pub fn disarm_trap(&self) {
        if self.trap().grace_ns.load(Relaxed) != 0 {
            self.trap().grace_ns.store(NONE, Relaxed);
        }
    }

    /// Records that a call is returning `error` to its caller, which disables or postpones the
    /// trap.
    pub fn report(&self, error: &Error) {
        // The lock is held throughout, so that a later epoch's trap stays armed.
        let state = self.state.lock();
        let epoch_error = state.epoch.as_ref().and_then(|epoch| epoch.error.get());
        if epoch_error.is_some_and(|epoch_error| epoch_error.kind() == error.kind()) {
            self.disarm_trap();
        } else if matches!(error.kind(), ErrorKind::SizeMismatch { .. } | ErrorKind::Suspended) {
            // The epoch goes on, and may yet fail.
            self.trap().since_ns.store(0, Relaxed);
        }
    }

    /// If a kernel is waiting to trap, logs the cause and lets it go ahead.
    pub(super) fn log_trap(&self) {
        let trap = self.trap();
        // Pairs with the release in `trap_if_unreported`, which follows the record of the fault.
        if trap.requested.load(Acquire) == 0 || trap.logged.load(Relaxed) != 0 {
            return;
        }
        let cause = {
            let mut state = self.state.lock();
            self.check_epoch(&mut state);
            state.epoch.as_ref().and_then(|epoch| epoch.error.get().map(Error::to_string))
        };
        let cause = cause.as_deref().unwrap_or(
            "a receive asked for the wrong size, or a graph ran while the buffer was suspended",
        );
        let reason = match Duration::from_nanos(trap.grace_ns.load(Relaxed)) {
            Duration::ZERO => "so that nobody reads a failed operation's outputs".into(),
            grace => format!(
                "which has used a failed buffer for {grace:?} without asking for its status"
            ),
        };
        tracing::error!(
            "rank {} stops all work on its device, {reason}: {cause}",
            self.config.rank
        );
        trap.logged.store(1, Relaxed);
    }
}
