//! A buffer's life: set-up, recovery, changes, joining, suspending and closing.

mod alloc;
mod close;
mod communicator;
mod config;
mod connect;
pub(crate) mod init;
pub(crate) mod join;
mod reconfigure;
mod recover;
mod redeliver;
mod suspend;

pub(crate) use self::communicator::{Communicator, EpochInfo, LocalConfig};
pub(crate) use self::config::{EpochConfig, RankRoutes, SharedConfig};
pub(crate) use self::reconfigure::ChangeRequest;
