//! Synchronises the ranks' CPUs through the `Group`, without using a buffer.

use std::cell::RefCell;

use elastic_buffer::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Error, Failure, Result};
use super::profile::Profile;

/// A barrier on the CPU that also spreads errors.
///
/// Every method is the same all-gather, so a rank that fails joins whichever one the others have
/// reached, and they all return `Error::Stopped`. `take_failures` then gives the reasons.
pub(crate) struct HostSync<'a> {
    pub group: &'a Group,
    failures: RefCell<Vec<Failure>>,
}

/// The failures that the ranks have exchanged.
pub(crate) struct Failures {
    pub errors: Vec<String>,
    pub exit_code: u8,
    /// This rank prints them, since it is the lowest that is alive.
    pub prints: bool,
}

impl<'a> HostSync<'a> {
    pub fn new(group: &'a Group) -> Self {
        Self { group, failures: RefCell::default() }
    }

    pub fn take_failures(&self) -> Failures {
        let failures = self.failures.take();
        let mut errors: Vec<_> = failures.iter().map(|failure| failure.message.clone()).collect();
        // Each message begins with its rank, and often the rest is the same on all ranks.
        errors.dedup_by(|a, b| a.split_once(": ").map(|a| a.1) == b.split_once(": ").map(|b| b.1));
        let rank_0_is_lost =
            !failures.is_empty() && failures.iter().all(|failure| failure.rank_0_is_lost);
        Failures {
            errors,
            exit_code: failures.iter().map(|failure| failure.exit_code).max().unwrap_or(0),
            prints: self.group.rank() == 0 || (self.group.rank() == 1 && rank_0_is_lost),
        }
    }

    /// Returns every rank's figures, or `Stopped` if any rank gave an error.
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

    /// Returns `outcome` if it is `Ok` on every rank, and else `Stopped`.
    pub fn all_ok<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Ok(value) => self.barrier().map(|()| value),
            Err(Error::Stopped) => Err(Error::Stopped),
            Err(error) => self.all_gather(Err(error)).and(Err(Error::Stopped)),
        }
    }
}

/// All-gathers a value as JSON.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(group: &Group, ours: &T) -> Result<Vec<T>> {
    let unreadable =
        |error| Error::Usage(format!("the ranks do not run the same ebuf command: {error}"));
    let parts = group.all_gather(&serde_json::to_vec(ours).map_err(unreadable)?)?;
    parts.iter().map(|part| serde_json::from_slice(part).map_err(unreadable)).collect()
}

/// Fails unless all ranks have the same profile, and the same values in the JSON object `rest`.
pub(crate) fn check_same_workload(group: &Group, profile: &Profile, rest: Value) -> Result<()> {
    let all = gather(group, &[serde_json::json!(profile), rest])?;
    for (rank, theirs) in all.iter().enumerate() {
        for (first, theirs) in all[0].iter().zip(theirs) {
            if let Some((key, value)) =
                first.as_object().into_iter().flatten().find(|(key, value)| theirs[key] != **value)
            {
                return Err(Error::Usage(format!(
                    "{key} is {value} on rank 0 but {} on rank {rank}",
                    theirs[key]
                )));
            }
        }
    }
    Ok(())
}
