//! Which ranks are in the job, how they learn of a failure, and collective calls on the CPU.
//!
//! A rank's first error ends the epoch. It stops that rank's kernels and is sent to all other
//! ranks, where it does the same. The ranks that remain then agree on the next epoch's members.
//!
//! Start with [`ControlPlane`], which lasts as long as a buffer, and [`Membership`], which is the
//! handle on one epoch. `agreement.rs` describes the protocol.

mod agreement;
#[cfg(test)]
mod agreement_tests;
mod all_gather;
mod connection;
mod control_plane;
mod epoch;
mod heartbeat;
mod process;
mod trap;
mod watchdog;

pub(crate) use self::agreement::View;
pub(crate) use self::control_plane::{ControlConfig, ControlPlane};
pub(crate) use self::epoch::Membership;
pub(crate) use self::watchdog::Watchdog;
