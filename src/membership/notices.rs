//! What each rank tells the whole job, beside its state in the agreement.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::overlay::{Entries, Gossip};
use crate::base::RankSet;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Notice {
    /// The shortest silence limit of the rank's buffers.
    pub silence_limit: Option<Duration>,
    /// How many spares wait at the rank.
    pub num_spares: usize,
    /// The last recovery of the job that the rank has begun, and if that is of only the failed buffers.
    pub recovery: Option<(RecoveryNumber, bool)>,
}

/// An epoch of the job, and how many recoveries have been completed in it.
pub(super) type RecoveryNumber = (u64, u64);

/// Every rank's [`Notice`].
pub(super) struct Notices {
    pub table: Gossip<Notice>,
    pub ours: Notice,
    /// The peers that are to get all notices.
    pub behind: RankSet,
    /// The ranks whose notices have spares or a recovery.
    contacts: RankSet,
    recovering: RankSet,
    /// The contacts that were reachable in the last round, and when one last went.
    reachable_contacts: RankSet,
    pub contact_lost_at: Option<Instant>,
}

impl Notices {
    pub fn new(rank_and_capacity: (usize, usize), epoch: u64) -> Self {
        let (ours, none) = (Notice::default(), RankSet::default());
        Self {
            table: Gossip::new(rank_and_capacity, epoch, Some(ours)),
            ours,
            behind: none,
            contacts: none,
            recovering: none,
            reachable_contacts: none,
            contact_lost_at: None,
        }
    }

    pub fn merge(&mut self, entries: &Entries<Notice>) {
        self.table.merge(entries, |ranks, notice| {
            let with =
                |set: RankSet, has_it| if has_it { set.or(ranks) } else { set.without(ranks) };
            self.contacts = with(self.contacts, notice.num_spares > 0);
            self.recovering = with(self.recovering, notice.recovery.is_some());
        });
    }

    pub fn of(&self, ranks: RankSet) -> impl Iterator<Item = (usize, &Notice)> {
        ranks.iter().filter_map(|rank| Some((rank, &**self.table.get(rank)?)))
    }

    pub fn num_spares(&self, peers: RankSet) -> usize {
        self.of(peers.and(self.contacts)).map(|(_, notice)| notice.num_spares).sum()
    }

    pub fn note_reachable(&mut self, peers: RankSet) {
        if !std::mem::replace(&mut self.reachable_contacts, self.contacts.and(peers))
            .is_within(peers)
        {
            self.contact_lost_at = Some(Instant::now());
        }
    }

    /// The `peers` that have begun this recovery or a later one of its epoch, and whether the first of
    /// them recovers only the failed buffers.
    pub fn in_recovery(
        &self,
        peers: RankSet,
        (epoch, completed): RecoveryNumber,
    ) -> (RankSet, bool) {
        let mut begun = self
            .of(peers.and(self.recovering))
            .filter_map(|(rank, notice)| {
                let ((theirs, count), only_failed) = notice.recovery?;
                (theirs == epoch && count >= completed).then_some((rank, only_failed))
            })
            .peekable();
        let only_failed = begun.peek().is_some_and(|first| first.1);
        (begun.map(|pair| pair.0).collect(), only_failed)
    }
}
