//! The control plane: which ranks are in the job and in each buffer, how they learn of a failure,
//! and collective calls on the CPU.
//!
//! A process has one control plane for a job: one thread (`watchdog.rs`), and one *link* to each
//! other rank, which carries the heartbeats and the frames of all groups and buffers. In a large job
//! most links are never opened, and ranks hear of each other through an `overlay/`. The job and
//! each buffer have a *roster*: their ranks, their agreement and their current epoch.
//!
//! A rank's first error ends an epoch. It stops that rank's kernels and is sent to all other ranks,
//! where it does the same. The ranks that remain then agree on the next epoch's members.
//!
//! The layers above hold a [`JobControl`], a [`GroupControl`] or a [`BufferControl`], and a
//! [`Membership`] for one epoch of a buffer. Start with `control_plane.rs`; `agreement/` describes
//! the protocol.

mod agreement;
#[cfg(test)]
mod agreement_tests;
mod all_gather;
mod buffer_control;
mod connection;
mod control_plane;
mod describe;
mod epoch;
#[cfg(feature = "metrics")]
mod export;
mod first_links;
mod group_control;
mod heartbeat;
mod inquiry;
mod inventory;
mod job_control;
mod job_state;
mod link;
mod meter;
mod notices;
mod opening;
mod overlay;
mod parked;
mod parts;
mod process;
mod publish;
mod receive;
mod redial;
mod roster;
mod snapshot;
mod trap;
mod trap_log;
mod watchdog;

pub(crate) use self::agreement::View;
pub(crate) use self::all_gather::Members;
pub(crate) use self::buffer_control::{BufferControl, ControlConfig};
pub(crate) use self::connection::Id;
pub(crate) use self::control_plane::DEFAULT_SILENCE_LIMIT;
pub(crate) use self::epoch::Membership;
pub(crate) use self::first_links::FirstLinks;
pub(crate) use self::group_control::GroupControl;
pub(crate) use self::inquiry::{ANSWER_TIMEOUT, MAX_REPLY_BYTES};
pub(crate) use self::inventory::Inventory;
pub(crate) use self::job_control::JobControl;
pub(crate) use self::job_state::{JobInfo, RECOVER_ALL, RECOVER_FAILED};
pub(crate) use self::meter::CallKind;
pub use self::snapshot::{
    BufferSnapshot, CurrentCall, CurrentWait, JobSnapshot, RankSnapshot, RankState,
};
