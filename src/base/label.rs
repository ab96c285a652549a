//! How errors and logs tell one buffer from another.

use serde::{Deserialize, Serialize};

/// A buffer's name, and each rank slot's rank in the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub name: Option<String>,
    /// `None`, or missing, for a rank slot that no rank of the job holds.
    pub job_ranks: Vec<Option<usize>>,
}

impl Label {
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        *self.job_ranks.get(rank)?
    }

    /// The job's number for a rank, if that differs from the buffer's.
    pub fn other_number(&self, rank: usize) -> Option<usize> {
        self.job_rank(rank).filter(|&job_rank| job_rank != rank)
    }

    /// Such as `rank 1`, or `rank 1 of "tensor" (job rank 3)`.
    pub fn rank(&self, rank: usize) -> String {
        let name = self.name.as_ref().map(|name| format!(" of {name:?}"));
        let job_rank = self.other_number(rank).map(|other| format!(" (job rank {other})"));
        format!("rank {rank}{}{}", name.unwrap_or_default(), job_rank.unwrap_or_default())
    }
}
