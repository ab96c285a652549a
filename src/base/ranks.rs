//! Values by rank, and the limits on ranks.

use std::ops::Index;

use serde::{Deserialize, Serialize};

use super::env;
use super::error::{Error, ErrorKind, Result};
use super::rank_set::MAX_SMALL_RANKS;
use super::rank_set::RankSet;

/// Whether a job and its buffers are large by their ranks, or because a test says so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Scale {
    #[default]
    ByRanks,
    Large,
    /// Every buffer also links all pairs of its ranks.
    LargeWithAllPairs,
}

impl Scale {
    pub fn from_env() -> Result<Self> {
        let words =
            [("off", Self::ByRanks), ("on", Self::Large), ("all-pairs", Self::LargeWithAllPairs)];
        env::choice("EBUF_PLAY_LARGE", words).map(Option::unwrap_or_default)
    }

    pub fn is_large(self, num_ranks: usize) -> bool {
        self != Self::ByRanks || num_ranks > MAX_SMALL_RANKS
    }
}

/// A value for each active rank, of which there is at least one. Indexing by a vacant slot panics.
pub(crate) struct ByRank<T> {
    /// Ranks that gave the same value share it.
    distinct: Vec<T>,
    /// By rank slot: an index into that.
    indices: Vec<Option<u16>>,
    ranks: RankSet,
}

impl<T> ByRank<T> {
    /// Collects an outcome for each rank slot, `None` if it is vacant. Fails with the lowest rank's
    /// error. A shortage of descriptors goes before others, since peers see it as a lost rank or
    /// route.
    pub fn of(outcomes: impl IntoIterator<Item = Option<Result<T>>>) -> Result<Self> {
        let outcomes = Vec::from_iter(outcomes);
        let (capacity, numbered) = (outcomes.len(), outcomes.into_iter().enumerate());
        let active = numbered.filter_map(|(rank, outcome)| Some((RankSet::of(rank), outcome?)));
        Self::of_distinct(capacity, active.collect())
    }

    /// The same from each outcome with the ranks that have it, in the order of their lowest ranks.
    pub fn of_distinct(capacity: usize, outcomes: Vec<(RankSet, Result<T>)>) -> Result<Self> {
        let errors =
            outcomes.iter().filter_map(|(ranks, it)| Some((ranks.first()?, it.as_ref().err()?)));
        if let Some((rank, error)) = errors.min_by_key(|(_, error)| !error.is_about_open_files()) {
            return Err(error.clone().on(rank));
        }
        let mut all =
            Self { distinct: Vec::new(), indices: vec![None; capacity], ranks: RankSet::default() };
        for (ranks, outcome) in outcomes {
            ranks.iter().for_each(|rank| all.indices[rank] = Some(all.distinct.len() as u16));
            all.distinct.push(outcome?);
            all.ranks = all.ranks.or(ranks);
        }
        Ok(all)
    }

    pub fn get(&self, rank: usize) -> Option<&T> {
        self.indices.get(rank)?.map(|index| &self.distinct[usize::from(index)])
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        (0..self.indices.len()).filter_map(|rank| Some((rank, self.get(rank)?)))
    }

    pub fn ranks(&self) -> RankSet {
        self.ranks
    }

    /// The lowest rank's value.
    pub fn first(&self) -> &T {
        self.values().next().expect("a rank is active")
    }

    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.iter().map(|(_, value)| value)
    }

    /// A value for every rank slot, with `vacant` where there is no rank.
    pub fn or(self, vacant: T) -> Vec<T>
    where
        T: Clone,
    {
        (0..self.indices.len()).map(|rank| self.get(rank).unwrap_or(&vacant).clone()).collect()
    }

    /// Fails unless `describe` gives the same text for all ranks. The error is the lowest rank's:
    /// `mismatch` gets that rank's text, the first rank that differs, and its text.
    pub fn check_alike(
        &self,
        describe: impl Fn(&T) -> String,
        mismatch: impl FnOnce(String, usize, String) -> ErrorKind,
    ) -> Result<()> {
        let mut all = self.iter().map(|(rank, value)| (rank, describe(value)));
        let Some((first, ours)) = all.next() else { return Ok(()) };
        match all.find(|(_, theirs)| *theirs != ours) {
            None => Ok(()),
            Some((peer, theirs)) => Err(Error::from(mismatch(ours, peer, theirs)).on(first)),
        }
    }

    /// Fails with `ConfigMismatch` unless `describe` gives the same text for all ranks.
    pub fn check_setting(&self, setting: &str, describe: impl Fn(&T) -> String) -> Result<()> {
        self.check_alike(describe, |ours, peer, theirs| ErrorKind::ConfigMismatch {
            setting: setting.into(),
            ours,
            peer,
            theirs,
        })
    }
}

impl<T> Index<usize> for ByRank<T> {
    type Output = T;

    fn index(&self, rank: usize) -> &T {
        self.get(rank).expect("the rank is active")
    }
}

pub(crate) fn check_rank(given: usize, num_ranks: usize) -> Result<()> {
    if given < num_ranks {
        return Ok(());
    }
    Err(ErrorKind::RankOutOfRange { given, num_ranks }.into())
}
