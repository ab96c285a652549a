//! Finds a rank's traces, and says who held its rank slot.

use std::ops::Range;

use super::Traces;
use crate::harness::trace_file::Trace;

/// Who holds a rank slot. A spare is the same holder as the rank that it replaced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holder {
    JobRank(usize),
    /// A newcomer, or a rank whose job rank no trace gives.
    Slot {
        buffer: usize,
        rank: usize,
    },
}

impl Holder {
    pub fn new(buffer: usize, rank: usize, job_rank: Option<usize>) -> Self {
        job_rank.map_or(Self::Slot { buffer, rank }, Self::JobRank)
    }
}

impl Traces {
    /// Whether there is one buffer, with no name, whose ranks have the job's numbers. Then a rank's
    /// number says everything.
    pub(super) fn is_plain(&self) -> bool {
        let [buffer] = &self.buffers[..] else { return false };
        let mut job_ranks = buffer.job_ranks.iter().enumerate();
        self.traces[0].name().is_none()
            && job_ranks.all(|(rank, job_rank)| job_rank.is_none_or(|it| it == rank))
    }

    pub(super) fn of(&self, buffer: usize) -> &[Trace] {
        &self.traces[self.buffers[buffer].traces.clone()]
    }

    /// The number of the buffer of the trace at `index`.
    pub(super) fn buffer_of(&self, index: usize) -> usize {
        self.buffers.partition_point(|buffer| buffer.traces.end <= index)
    }

    /// The indices of a rank slot's traces.
    pub(super) fn of_rank(&self, buffer: usize, rank: usize) -> Range<usize> {
        let (traces, start) = (self.of(buffer), self.buffers[buffer].traces.start);
        start + traces.partition_point(|trace| trace.rank < rank)
            ..start + traces.partition_point(|trace| trace.rank <= rank)
    }

    /// The index of the trace of the process that held a rank slot in an epoch.
    pub(super) fn during(&self, buffer: usize, rank: usize, epoch: Option<u64>) -> Option<usize> {
        self.of_rank(buffer, rank)
            .rfind(|&index| epoch.is_none_or(|epoch| self.traces[index].epochs.contains(&epoch)))
    }

    /// Who recorded the trace at `index`.
    pub(super) fn holder(&self, index: usize) -> Holder {
        let trace = &self.traces[index];
        Holder::new(self.buffer_of(index), trace.rank, trace.job_rank(trace.rank))
    }

    /// Such as `job rank 3`, or `rank 2 of "tensor"` for a newcomer.
    pub(super) fn holder_name(&self, holder: Holder) -> String {
        match holder {
            Holder::JobRank(rank) | Holder::Slot { rank, .. } if self.is_plain() => {
                format!("rank {rank}")
            }
            Holder::JobRank(job_rank) => format!("job rank {job_rank}"),
            Holder::Slot { buffer, rank } => {
                format!("rank {rank} of {:?}", self.buffers[buffer].title)
            }
        }
    }

    /// Such as ` from epoch 2`, if the trace at `index` is not the first of its rank slot.
    pub(super) fn since(&self, index: usize) -> String {
        let trace = &self.traces[index];
        match self.of_rank(self.buffer_of(index), trace.rank).start == index {
            true => String::new(),
            false => format!(" from epoch {}", trace.epochs.start()),
        }
    }
}
