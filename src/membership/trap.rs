//! The CPU's side of the trap that stops work on a failed buffer.
//!
//! A kernel that fails or is skipped traps once such work has gone on for a grace period, unless a
//! call has given the failure to the caller. `trap_if_unreported` in `wait.h` is the other side.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::buffer_control::BufferControl;
use crate::base::{Error, ErrorKind};
use crate::protocol::abi::{NONE, Trap};

impl BufferControl {
    fn trap(&self) -> &Trap {
        self.progress.trap()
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

    /// Makes a kernel wait this long before it traps.
    pub fn delay_trap(&self, delay: Duration) {
        self.trap().delay_ns.store(delay.as_nanos().try_into().unwrap_or(NONE), Relaxed);
    }

    /// Disables a trap that has a delay, since its caller is closing the buffer.
    pub fn cancel_delayed_trap(&self) {
        if self.trap().delay_ns.load(Relaxed) != 0 {
            self.trap().grace_ns.store(NONE, Relaxed);
        }
    }

    /// Records that a call is returning `error` to its caller, which disables or postpones the
    /// trap. Gives the error with this rank and this buffer, if it named none.
    pub fn report(&self, error: Error) -> Error {
        // The lock is held throughout, so that a later epoch's trap stays armed.
        self.with(|roster, _| {
            if roster.error().is_some_and(|epoch_error| epoch_error.kind() == error.kind()) {
                self.disarm_trap();
            } else if matches!(error.kind(), ErrorKind::SizeMismatch { .. } | ErrorKind::Suspended)
            {
                // The epoch goes on, and may yet fail.
                self.trap().since_ns.store(0, Relaxed);
            }
            roster.own_error(error)
        })
    }
}
