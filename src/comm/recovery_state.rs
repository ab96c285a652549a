//! What a rank carries from one epoch into its attempts at the next.

use std::sync::Arc;

use super::config::EpochConfig;
use super::epoch::EpochState;
use super::redeliver::{CompletedCounts, Undelivered};
use crate::base::RankSet;
use crate::bootstrap::AddressBook;

/// How far the last installed epoch has been torn down. It goes through the variants in order. A
/// recovery that fails leaves it where it was, and the next one continues from there.
pub(crate) enum Teardown {
    /// Other threads may still be in calls that hold the epoch.
    InUse(Arc<EpochState>),
    /// All calls have returned, but kernels may still be running.
    Stopping(Box<EpochState>),
    /// Nothing runs any more. The memory is kept, since undelivered messages are in it.
    Stopped(Box<EpochState>),
    /// The epoch is dropped, and only copies of its undelivered messages are left. A rank with no
    /// ended epoch has an empty list.
    Undelivered(Vec<Undelivered>),
}

pub(crate) struct RecoveryState {
    /// The configuration of the last epoch that this rank installed.
    pub config: EpochConfig,
    pub address_book: AddressBook,
    /// The ranks of the last epoch that the caller has been told of.
    pub reported_members: RankSet,
    /// The epoch number and the configuration of each later attempt that another rank may have
    /// installed.
    pub attempted: Vec<(u64, EpochConfig)>,
    pub teardown: Teardown,
    /// What this rank had completed when its last epoch stopped. During an attempt it is `None`
    /// only on a newcomer.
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
