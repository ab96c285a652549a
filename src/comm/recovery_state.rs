//! What a rank carries from one epoch into its attempts at the next.

use std::sync::Arc;

use super::config::EpochConfig;
use super::epoch::EpochState;
use super::redeliver::{CompletedCounts, Undelivered};
use crate::base::RankSet;
use crate::bootstrap::AddressBook;

/// What is left of the last epoch that this rank installed.
pub(crate) enum Teardown {
    /// Calls may still be in it.
    InUse(Arc<EpochState>),
    /// Kernels may still be running.
    Stopping(Box<EpochState>),
    Stopped(Box<EpochState>),
    Undelivered(Vec<Undelivered>),
}

pub(crate) struct RecoveryState {
    /// Of the last epoch that this rank installed.
    pub config: EpochConfig,
    pub address_book: AddressBook,
    /// The ranks of the last epoch that the caller has been told of.
    pub reported_members: RankSet,
    /// By epoch, those of later attempts that others may have installed.
    pub attempted: Vec<(u64, EpochConfig)>,
    pub teardown: Teardown,
    /// `None` on a newcomer.
    pub counts: Option<CompletedCounts>,
}

impl RecoveryState {
    pub fn new(config: EpochConfig, address_book: AddressBook) -> Self {
        Self {
            reported_members: config.members,
            config,
            address_book,
            attempted: Vec::new(),
            teardown: Teardown::Undelivered(Vec::new()),
            counts: None,
        }
    }
}
