//! Who is in the job, what has gone wrong, and collective calls on the host.
//!
//! A rank's first error ends the epoch. It stops that rank's kernels and is sent to all other
//! ranks, where it does the same. `agreement.rs` settles who is in the next one.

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
