//! The calls of a job, which the package makes through the group of all its ranks.

use elastic_buffer::{Job, Recovered, Recovery, UniqueId};
use pyo3::prelude::*;

use crate::arguments::seconds;
use crate::elastic::{EpochRow, epoch_row};
use crate::error::OrRaise;
use crate::group::Group;
use crate::logging;
use crate::waiting::Worker;

/// A recovery for Python: the active, vacant, lost and joined ranks; the steps; and each buffer's
/// name and epoch.
pub type RecoveredRow = ([Vec<usize>; 4], Option<u64>, Vec<(Option<String>, EpochRow)>);

pub fn recovered_row(it: Recovered) -> RecoveredRow {
    let buffers = it.buffers.into_iter().map(|(name, epoch)| (name, epoch_row(epoch)));
    ([it.active, it.vacant, it.lost, it.joined], it.steps, buffers.collect())
}

impl Group {
    fn job(&self) -> PyResult<Job> {
        self.inner().map(|group| group.job())
    }
}

#[pymethods]
impl Group {
    fn job_active_ranks(&self) -> PyResult<Vec<usize>> {
        self.job().map(|job| job.active_ranks())
    }

    fn job_status(&self) -> PyResult<()> {
        self.job()?.status().or_raise()
    }

    fn abort_job(&self) -> PyResult<()> {
        self.job().map(|job| job.abort())
    }

    fn accept_spares(&self, id: Vec<u8>) -> PyResult<()> {
        self.job()?.accept_spares(&UniqueId::from_bytes(&id).or_raise()?).or_raise()
    }

    fn num_spares(&self) -> PyResult<usize> {
        self.job().map(|job| job.num_spares())
    }

    /// Ctrl-C aborts the job.
    fn recover_job(
        &self,
        py: Python<'_>,
        only_failed: bool,
        discard_messages: bool,
        completed_steps: Option<u64>,
        wait_for_spares: f64,
    ) -> PyResult<RecoveredRow> {
        let mut recovery =
            Recovery::new().wait_for_spares(seconds("wait for spares", wait_for_spares)?);
        recovery = completed_steps.into_iter().fold(recovery, Recovery::completed_steps);
        if only_failed {
            recovery = recovery.only_failed();
        }
        if discard_messages {
            recovery = recovery.discard_messages();
        }
        let job = self.job()?;
        let theirs = job.clone();
        let promise = Worker::new()?.start(move || theirs.recover(&recovery));
        let recovered = promise.wait_or_stop(py, || job.abort())?.or_raise()?;
        logging::flush(py);
        Ok(recovered_row(recovered))
    }
}
