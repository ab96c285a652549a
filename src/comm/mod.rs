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

pub(crate) use self::communicator::{Facts, Preferences, Seat};
pub(crate) use self::config::{Charter, Place, Terms};
pub(crate) use self::reconfigure::Wish;
