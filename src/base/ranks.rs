//! Sets of ranks, and values by rank.

use std::ops::Index;

use serde::{Deserialize, Serialize};

use super::error::{Error, ErrorKind, Result};

/// A set of ranks below 64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankSet(pub u64);

impl RankSet {
    pub fn all(num_ranks: usize) -> Self {
        (0..num_ranks).collect()
    }

    pub fn of(rank: usize) -> Self {
        Self(1 << rank)
    }

    pub fn contains(self, rank: usize) -> bool {
        rank < 64 && self.0 >> rank & 1 == 1
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    /// The index of `rank` among the members, in ascending order.
    pub fn position(self, rank: usize) -> Option<usize> {
        self.contains(rank).then(|| Self(self.0 & ((1 << rank) - 1)).len())
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> + Clone {
        std::iter::from_fn(move || self.first().inspect(|_| self.0 &= self.0 - 1))
    }

    pub fn filter(self, keep: impl Fn(usize) -> bool) -> Self {
        self.iter().filter(|&rank| keep(rank)).collect()
    }

    pub fn to_vec(self) -> Vec<usize> {
        self.iter().collect()
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        Self(ranks.into_iter().fold(0, |bits, rank| bits | 1 << rank))
    }
}

/// A value for each active rank, of which there is at least one. Indexing by a vacant slot panics.
pub(crate) struct ByRank<T>(Vec<Option<T>>);

impl<T> ByRank<T> {
    /// Collects an outcome for each rank slot, `None` if it is vacant. Fails with the lowest rank's
    /// error. A shortage of descriptors goes before others, since peers see it as a lost rank or
    /// route.
    pub fn of(outcomes: impl IntoIterator<Item = Option<Result<T>>>) -> Result<Self> {
        let named = |(rank, outcome): (usize, Option<Result<T>>)| {
            outcome.transpose().map_err(|error| error.on(rank))
        };
        let outcomes = Vec::from_iter(outcomes.into_iter().enumerate().map(named));
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        match errors.find(|error| error.is_about_open_files()) {
            Some(shortage) => Err(shortage.clone()),
            None => outcomes.into_iter().collect::<Result<_>>().map(Self),
        }
    }

    pub fn get(&self, rank: usize) -> Option<&T> {
        self.0.get(rank)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        self.0.iter().enumerate().filter_map(|(rank, value)| Some((rank, value.as_ref()?)))
    }

    pub fn ranks(&self) -> RankSet {
        self.iter().map(|(rank, _)| rank).collect()
    }

    /// The lowest rank's value.
    pub fn first(&self) -> &T {
        self.values().next().expect("a rank is active")
    }

    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.iter().flatten()
    }

    /// A value for every rank slot, with `vacant` where there is no rank.
    pub fn or(self, vacant: T) -> Vec<T>
    where
        T: Clone,
    {
        self.0.into_iter().map(|value| value.unwrap_or_else(|| vacant.clone())).collect()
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
