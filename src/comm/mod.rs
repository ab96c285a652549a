//! A buffer's life: set-up, recovery, changes, joining, suspending and closing.
//!
//! Start at `Communicator`, which lasts as long as the buffer, and `EpochState`, which lasts for
//! one epoch.

mod alloc;
mod close;
mod communicator;
mod config;
mod connect;
mod epoch;
pub(crate) mod init;
pub(crate) mod join;
mod quiesce;
mod reconfigure;
mod recover;
mod recovery_state;
mod redeliver;
mod replace;
mod report;
mod resize;
mod suspend;
mod window_counts;

pub(crate) use self::communicator::{Communicator, EpochInfo, LocalConfig};
pub(crate) use self::config::{EpochConfig, RankRoutes, SharedConfig};
pub(crate) use self::epoch::EpochState;
pub(crate) use self::join::JoinInfo;
pub(crate) use self::reconfigure::ChangeRequest;
pub(crate) use self::recover::is_membership_error;
pub(crate) use self::replace::Entered;
pub use self::report::{Epoch, Position, Queue, RankInfo};
