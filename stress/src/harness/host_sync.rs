//! The ranks' meetings on the host. All are alike, so a rank that fails joins whichever the others
//! have come to, and they stop too.

use std::cell::RefCell;

use elastic_buffer::Group;

use super::error::{Error, Result};
use super::job::gather;
use crate::stress::report::Failure;

pub(crate) struct Meetings<'a> {
    pub group: &'a Group,
    failures: RefCell<Vec<Failure>>,
}

/// What the meetings have heard of.
pub(crate) struct Verdict {
    pub errors: Vec<String>,
    pub exit_code: u8,
    /// This is the lowest rank that is left.
    pub speaks: bool,
}

impl<'a> Meetings<'a> {
    pub fn new(group: &'a Group) -> Self {
        Self { group, failures: RefCell::default() }
    }

    pub fn verdict(&self) -> Verdict {
        let failures = self.failures.take();
        let mut errors: Vec<_> = failures.iter().map(|failure| failure.message.clone()).collect();
        // Each begins with its rank, and often all ranks have the same to say.
        errors.dedup_by(|a, b| a.split_once(": ").map(|a| a.1) == b.split_once(": ").map(|b| b.1));
        let rank_0_is_lost =
            !failures.is_empty() && failures.iter().all(|failure| failure.rank_0_is_lost);
        Verdict {
            errors,
            exit_code: failures.iter().map(|failure| failure.exit_code).max().unwrap_or(0),
            speaks: self.group.rank() == 0 || (self.group.rank() == 1 && rank_0_is_lost),
        }
    }

    /// Every rank's figures.
    pub fn exchange(&self, ours: Result<Vec<f64>>) -> Result<Vec<Vec<f64>>> {
        let ours = ours.map_err(|error| Failure::new(&error, self.group.rank()));
        let all = gather(self.group, &ours)
            .unwrap_or_else(|lost| vec![ours.and(Err(Failure::new(&lost, self.group.rank())))]);
        self.failures.borrow_mut().extend(all.iter().filter_map(|theirs| theirs.clone().err()));
        all.into_iter().map(|theirs| theirs.map_err(|_| Error::Stopped)).collect()
    }

    pub fn meet(&self) -> Result<()> {
        self.exchange(Ok(Vec::new())).map(drop)
    }

    /// Goes on only if every rank's step worked.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Ok(value) => self.meet().map(|()| value),
            Err(Error::Stopped) => Err(Error::Stopped),
            Err(error) => self.exchange(Err(error)).and(Err(Error::Stopped)),
        }
    }
}
