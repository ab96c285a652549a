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
pub(crate) struct ByRank<T>(Vec<Option<T>>, RankSet);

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
            None => {
                let values: Vec<_> = outcomes.into_iter().collect::<Result<_>>()?;
                let ranks = (0..values.len()).filter(|&rank| values[rank].is_some()).collect();
                Ok(Self(values, ranks))
            }
        }
    }

    pub fn get(&self, rank: usize) -> Option<&T> {
        self.0.get(rank)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        self.0.iter().enumerate().filter_map(|(rank, value)| Some((rank, value.as_ref()?)))
    }

    pub fn ranks(&self) -> RankSet {
        self.1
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
