//! A table with each rank's latest value, whose changes ranks pass on to their neighbours.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use crate::base::RankSet;

/// Entries of a table. Most ranks have the same value, so each comes once, with the ranks that have
/// it by version.
pub(in crate::membership) type Entries<T> = Vec<(Arc<T>, Vec<(u64, RankSet)>)>;

/// The version before the first of a rank that joins in `epoch`. It is above all versions of the
/// rank slot's earlier holders.
pub(in crate::membership) fn first_version(epoch: u64) -> u64 {
    epoch << 32
}

pub(in crate::membership) struct Gossip<T> {
    rank: usize,
    /// By rank slot: the latest version, and its value unless that is the one all ranks began with.
    entries: Vec<(u64, Option<Arc<T>>)>,
    /// This rank's value, if it is to be taken as known.
    initial: Option<T>,
    /// The entries that have changed since the neighbours were last told.
    pub unsent: RankSet,
}

impl<T: Eq + Hash> Gossip<T> {
    /// `epoch` is the first that this rank is in.
    pub fn new((rank, capacity): (usize, usize), epoch: u64, initial: Option<T>) -> Self {
        let mut entries = vec![(0, None); capacity];
        entries[rank].0 = first_version(epoch);
        Self { rank, entries, initial, unsent: RankSet::default() }
    }

    pub fn get(&self, rank: usize) -> Option<&Arc<T>> {
        self.entries[rank].1.as_ref()
    }

    /// Sets this rank's value. True if that is a change.
    pub fn set(&mut self, value: T) -> bool {
        let (version, ours) = &mut self.entries[self.rank];
        let is_new = ours.as_deref().or(self.initial.as_ref()) != Some(&value);
        if is_new {
            (*version, *ours) = (*version + 1, Some(Arc::new(value)));
            self.unsent.set(self.rank, true);
        }
        is_new
    }

    /// Forgets the earlier holders of rank slots that get new ones in `epoch`.
    pub fn replace(&mut self, ranks: RankSet, epoch: u64) {
        for rank in ranks.iter().filter(|&rank| rank != self.rank) {
            if self.entries[rank].0 <= first_version(epoch) {
                self.entries[rank] = (first_version(epoch), None);
            }
        }
    }

    /// Takes in what is new among `entries`, and calls `learn` with each value's ranks.
    pub fn merge(&mut self, entries: &Entries<T>, mut learn: impl FnMut(RankSet, &Arc<T>)) {
        for (value, versions) in entries {
            let mut updated = RankSet::default();
            for &(version, ranks) in versions {
                for rank in ranks.iter().filter(|&rank| rank != self.rank) {
                    if let Some(entry) = self.entries.get_mut(rank).filter(|it| it.0 < version) {
                        *entry = (version, Some(value.clone()));
                        updated.set(rank, true);
                    }
                }
            }
            if !updated.is_empty() {
                self.unsent = self.unsent.or(updated);
                learn(updated, value);
            }
        }
    }

    /// The entries of these ranks.
    pub fn entries(&self, ranks: RankSet) -> Entries<T> {
        let mut groups: Vec<(Arc<T>, BTreeMap<u64, RankSet>)> = Vec::new();
        let (mut by_address, mut by_value) = (BTreeMap::new(), HashMap::new());
        for rank in ranks.iter() {
            let Some((version, Some(value))) = self.entries.get(rank) else { continue };
            let index = *by_address.entry(Arc::as_ptr(value)).or_insert_with(|| {
                *by_value.entry(value).or_insert_with(|| {
                    groups.push((value.clone(), BTreeMap::new()));
                    groups.len() - 1
                })
            });
            groups[index].1.entry(*version).or_default().set(rank, true);
        }
        groups.into_iter().map(|(value, versions)| (value, Vec::from_iter(versions))).collect()
    }
}
