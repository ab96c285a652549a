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
    /// The caller has asked that undelivered messages are not sent again.
    pub discards: bool,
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
            discards: false,
        }
    }

    /// The configuration that holds for all ranks, given the last epoch that each knows to be
    /// installed. It is an earlier attempt's if any rank has installed that, which is how a recovery
    /// completes an interrupted change.
    pub fn latest_config(&self, installed: impl Iterator<Item = u64>) -> EpochConfig {
        let latest = installed.max();
        let attempt = self.attempted.iter().find(|(epoch, _)| Some(*epoch) == latest);
        attempt.map_or(&self.config, |(_, config)| config).clone()
    }

    /// Forgets the messages to and from all but `kept`, whose rank slots others may take.
    pub fn forget_all_but(&mut self, kept: RankSet) {
        self.counts.iter_mut().for_each(|counts| counts.keep_peers(kept));
        if let Teardown::Undelivered(undelivered) = &mut self.teardown {
            undelivered.retain(|undelivered| kept.contains(undelivered.peer));
        }
    }
}
