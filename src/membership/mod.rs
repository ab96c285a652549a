//! Who is in the job, what has gone wrong, and collective calls on the host.
//!
//! A rank's first error ends the epoch. It stops that rank's kernels and is sent to all other
//! ranks, where it does the same. `council.rs` settles who is in the next one.

mod agreement;
#[cfg(test)]
mod agreement_tests;
mod all_gather;
mod connection;
mod control_plane;
mod heartbeat;
mod process;
mod trap;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub(crate) use self::agreement::View;
use self::control_plane::Term;
pub(crate) use self::control_plane::{ControlConfig, ControlPlane};
pub(crate) use self::watchdog::Watchdog;
use crate::base::{Error, ErrorKind, Result};
use crate::memory::StatusPage;

/// A rank's part in one epoch.
#[derive(Clone)]
pub(crate) struct Membership {
    pub control: Arc<ControlPlane>,
    term: Arc<Term>,
    pub status: StatusPage,
}

impl Membership {
    pub fn view(&self) -> View {
        self.term.view
    }

    /// The epoch's error, if it has one. While it has none this is two loads.
    pub fn check(&self) -> Result<()> {
        let status = self.status.get();
        if status.fault.kind.load(Relaxed) == 0 && status.stop.load(Relaxed) == 0 {
            return Ok(());
        }
        Err(self.fail(ErrorKind::Aborted.into()))
    }

    /// Ends the epoch on all ranks. Gives the error that stands, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        // Under the lock, so that no thread can see the error and say goodbye before it is sent.
        let (control, mut state) = (&self.control, self.control.state.lock());
        control.note_fault(&mut state, &self.term);
        control.changed.notify_all();
        state.settle(&self.term, error.on(control.office.rank), true)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.status.get().left.load(Acquire) >> peer & 1 == 1
    }
}
