//! Sets of ranks, and values by rank.

use std::ops::Index;

use serde::{Deserialize, Serialize};

use super::error::{Error, ErrorKind, Result};

/// The most ranks of a job, and so of a group.
pub const MAX_JOB_RANKS: usize = 256;
const WORDS: usize = MAX_JOB_RANKS / 64;

/// A set of ranks below `MAX_JOB_RANKS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankSet([u64; WORDS]);

impl RankSet {
    pub fn all(num_ranks: usize) -> Self {
        (0..num_ranks).collect()
    }

    pub fn of(rank: usize) -> Self {
        Self::from_iter([rank])
    }

    /// The set of a mask's bits.
    #[cfg(test)]
    pub fn of_mask(mask: u64) -> Self {
        Self(std::array::from_fn(|index| if index == 0 { mask } else { 0 }))
    }

    /// The ranks below 64, which are all that a buffer has.
    pub fn mask(self) -> u64 {
        self.0[0]
    }

    pub fn to_bytes(self) -> [u8; 8 * WORDS] {
        bytemuck::cast(self.0)
    }

    pub fn from_bytes(bytes: [u8; 8 * WORDS]) -> Self {
        Self(bytemuck::cast(bytes))
    }

    pub fn contains(self, rank: usize) -> bool {
        self.0.get(rank / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    pub fn len(self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn is_within(self, other: Self) -> bool {
        self.without(other).is_empty()
    }

    fn combine(mut self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        for index in 0..WORDS {
            self.0[index] = f(self.0[index], other.0[index]);
        }
        self
    }

    pub fn and(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }

    pub fn or(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    pub fn without(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    pub fn first(self) -> Option<usize> {
        self.iter().next()
    }

    /// The index of `rank` among the members, in ascending order.
    pub fn position(self, rank: usize) -> Option<usize> {
        self.iter().position(|member| member == rank)
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> + Clone {
        let mut index = 0;
        std::iter::from_fn(move || {
            while *self.0.get(index)? == 0 {
                index += 1;
            }
            let word = &mut self.0[index];
            let bit = word.trailing_zeros() as usize;
            *word &= *word - 1;
            Some(64 * index + bit)
        })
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
        let mut words = [0; WORDS];
        ranks.into_iter().for_each(|rank| words[rank / 64] |= 1 << (rank % 64));
        Self(words)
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
