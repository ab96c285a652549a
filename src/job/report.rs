//! What a caller is told about the job's recovery.

use crate::comm::Epoch;

/// The outcome of [`Job::recover`](crate::Job::recover). Its ranks are the job's. A rank that a
/// spare has replaced is both lost and joined.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovered {
    /// The job's ranks, in order.
    pub active: Vec<usize>,
    /// The places that have no rank.
    pub vacant: Vec<usize>,
    /// The ranks whose processes have gone since the job began, or last recovered. A spare has
    /// seen none go.
    pub lost: Vec<usize>,
    /// The ranks that spares have become.
    pub joined: Vec<usize>,
    /// The least count that any rank gave to [`completed_steps`](crate::Recovery::completed_steps).
    pub steps: Option<u64>,
    /// This rank's buffers that were recovered, oldest first: each one's [name](crate::Builder::name)
    /// and new epoch. An epoch's ranks are its buffer's.
    pub buffers: Vec<(Option<String>, Epoch)>,
}

impl Recovered {
    /// The new epoch of the oldest recovered buffer with this name.
    pub fn epoch(&self, name: &str) -> Option<&Epoch> {
        self.buffers.iter().find(|buffer| buffer.0.as_deref() == Some(name)).map(|buffer| &buffer.1)
    }
}
