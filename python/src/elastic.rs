//! Recovery, changes and suspension.

use elastic_buffer::{Change, Epoch, UniqueId};
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, KnownFailure, work};
use crate::error::OrRaise;
use crate::logging;
use crate::receives::Receives;

/// An epoch for Python: its number; the active, lost and joined ranks; and each peer with the
/// tensors sent and received.
pub type EpochRow = (u64, Vec<usize>, Vec<usize>, Vec<usize>, Vec<(usize, u64, u64)>);

pub fn epoch_row(epoch: Epoch) -> EpochRow {
    let queues = epoch.queues.iter().map(|to| (to.peer, to.sent.tensors, to.received.tensors));
    (epoch.number, epoch.active, epoch.lost, epoch.joined, queues.collect())
}

#[pymethods]
impl Buffer {
    /// Forgets the last epoch's failure and receives. The package calls it in each new epoch.
    fn begin_epoch(&self, py: Python<'_>) {
        self.set_known(KnownFailure::Nothing);
        let _ = self.update_receives(|receives| *receives = Receives::default());
        logging::flush(py);
    }

    /// Records that the caller has ended the epoch through the job.
    fn note_ended(&self) {
        self.set_known(KnownFailure::Ended);
    }

    fn suspend(&self, py: Python<'_>, options: Options) -> PyResult<()> {
        self.wait_collective(py, work!(|it| it.suspend(options.call())))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        // A refusal has no effect on a suspended buffer.
        self.wait_collective(py, work!(|it| it.resume()))
            .map(|()| self.set_known(KnownFailure::Nothing))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<EpochRow> {
        self.set_known(KnownFailure::Ended);
        self.wait_collective(py, work!(|it| it.recover())).map(epoch_row)
    }

    fn change(
        &self,
        py: Python<'_>,
        admit: Vec<(usize, Vec<u8>)>,
        remove: Vec<usize>,
        peers: Option<Vec<usize>>,
        pipeline: Option<(usize, usize)>,
        collectives: Option<usize>,
    ) -> PyResult<EpochRow> {
        let mut change = remove.into_iter().fold(Change::new(), Change::remove);
        change = peers.into_iter().fold(change, Change::peers);
        change = collectives.into_iter().fold(change, Change::collectives);
        if let Some((max_tensor_bytes, max_inflight)) = pipeline {
            change = change.pipeline(max_tensor_bytes, max_inflight);
        }
        for (rank, id) in admit {
            change = change.admit(rank, &UniqueId::from_bytes(&id).or_raise()?);
        }
        self.wait_collective(py, work!(|it| it.change(&change))).map(epoch_row)
    }
}
