//! The ranks' meetings on the host. All are alike, so a rank that fails joins whichever the others
//! have come to, and they stop too.

use std::cell::RefCell;

use elastic_buffer::Group;

use super::error::{Error, Result};
use super::job::gather;
use crate::stress::report::Failure;

pub(crate) struct HostSync<'a> {
    pub group: &'a Group,
    failures: RefCell<Vec<Failure>>,
}

/// What the meetings have heard of.
pub(crate) struct Failures {
    pub errors: Vec<String>,
    pub exit_code: u8,
    /// This is the lowest rank that is left.
    pub prints: bool,
}

impl<'a> HostSync<'a> {
    pub fn new(group: &'a Group) -> Self {
        Self { group, failures: RefCell::default() }
    }

    pub fn take_failures(&self) -> Failures {
        let failures = self.failures.take();
        let mut errors: Vec<_> = failures.iter().map(|failure| failure.message.clone()).collect();
        // Each begins with its rank, and often all ranks have the same to say.
        errors.dedup_by(|a, b| a.split_once(": ").map(|a| a.1) == b.split_once(": ").map(|b| b.1));
        let rank_0_is_lost =
            !failures.is_empty() && failures.iter().all(|failure| failure.rank_0_is_lost);
        Failures {
            errors,
            exit_code: failures.iter().map(|failure| failure.exit_code).max().unwrap_or(0),
            prints: self.group.rank() == 0 || (self.group.rank() == 1 && rank_0_is_lost),
        }
    }

    /// Every rank's figures.
    pub fn all_gather(&self, ours: Result<Vec<f64>>) -> Result<Vec<Vec<f64>>> {
        let ours = ours.map_err(|error| Failure::new(&error, self.group.rank()));
        let all = gather(self.group, &ours)
            .unwrap_or_else(|lost| vec![ours.and(Err(Failure::new(&lost, self.group.rank())))]);
        self.failures.borrow_mut().extend(all.iter().filter_map(|theirs| theirs.clone().err()));
        all.into_iter().map(|theirs| theirs.map_err(|_| Error::Stopped)).collect()
    }

    pub fn barrier(&self) -> Result<()> {
        self.all_gather(Ok(Vec::new())).map(drop)
    }

    /// Goes on only if every rank's step worked.
    pub fn all_ok<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Ok(value) => self.barrier().map(|()| value),
            Err(Error::Stopped) => Err(Error::Stopped),
            Err(error) => self.all_gather(Err(error)).and(Err(Error::Stopped)),
        }
    }
}
