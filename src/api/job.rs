//! `Job`: all of a process's groups and buffers together, and their recovery.

use std::fmt;

use crate::base::{ProcessLocal, Result};
use crate::bootstrap::UniqueId;
use crate::group::Group;
use crate::job;
use crate::job::{Recovered, Recovery};
use crate::membership::JobControl;

/// All ranks that formed a [`Group`] together, with every group split from it and every buffer built
/// on those. They share one set of heartbeats and one vote, so a death is agreed on once.
///
/// A job numbers its ranks as that first group does. A rank leaves the job when it has dropped all
/// its groups, buffers and `Job`s.
///
/// ```no_run
/// # use elastic_buffer::*;
/// # fn run_step(_: u64) -> Result<()> { Ok(()) }
/// # let group = Group::from_env()?;
/// let (job, mut step) = (group.job(), 0);
/// while step < 1000 {
///     step = match run_step(step) {
///         Ok(()) => step + 1,
///         Err(_) => {
///             let recovery = Recovery::new().discard_messages().completed_steps(step);
///             job.recover(&recovery)?.steps.unwrap_or(0)
///         }
///     };
/// }
/// # Ok::<(), Error>(())
/// ```
pub struct Job(pub(super) ProcessLocal<JobControl>);

impl Group {
    /// The job that this group is part of.
    pub fn job(&self) -> Job {
        Job(self.job_control())
    }
}

impl Job {
    pub(super) fn control(&self) -> Result<&JobControl> {
        self.0.get().map_err(|error| error.on(self.rank()))
    }

    /// The name under which `ebuf top` and [`inspect`](crate::inspect) show the job. It is the same
    /// on all ranks, and no secret. In a forked child it is empty.
    pub fn id(&self) -> String {
        self.control().map(|job| hex::encode(job.info().id)).unwrap_or_default()
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many places the job has, vacant ones included.
    pub fn num_ranks(&self) -> usize {
        self.0.capacity
    }

    /// The ranks that have not left, and are neither proved dead nor evicted.
    pub fn active_ranks(&self) -> Vec<usize> {
        self.control().map(|job| job.living().to_vec()).unwrap_or_default()
    }

    /// An error if any rank of the job has been lost or has fallen silent since the last
    /// [`recover`](Self::recover), or waits in that call. It does not wait, and needs no buffer in
    /// common with that rank. A rank that leaves on purpose is no error.
    pub fn status(&self) -> Result<()> {
        self.control()?.status()
    }

    /// Begins a new epoch in each of the job's buffers, with the ranks that can go on and with any
    /// [spares](crate::Spare) for the vacant places. Each buffer keeps what its own
    /// [`recover`](crate::ElasticBuffer::recover) keeps, captured graphs included, and the same
    /// rules apply. The groups work again afterwards.
    ///
    /// This is collective among the ranks that are alive. Once one has called it, the others'
    /// buffers fail with [`JobRecovering`](crate::ErrorKind::JobRecovering), so that no rank is left
    /// waiting in one. A slow rank is waited for, up to the [timeout](crate::Rendezvous::timeout).
    /// If the call fails it may be made again.
    pub fn recover(&self, recovery: &Recovery) -> Result<Recovered> {
        job::recover(self.control()?, recovery)
    }

    /// Ends the epoch of each of this rank's buffers, on all their ranks, and this rank's call of
    /// [`recover`](Self::recover). [`status`](Self::status) then fails on every rank. A peer that is
    /// in `recover` goes on waiting, until this rank calls it too or leaves the job.
    pub fn abort(&self) {
        self.control().into_iter().for_each(JobControl::abort);
    }

    /// Lets [spares](crate::Spare) that have `id` stand by for this job, from now on. Call it on
    /// every rank. One rank of the id's host listens at its address, and another takes over if that
    /// one is lost. For spares to come after the loss of a whole host, give an id for each host.
    ///
    /// [`Group::from_env`] does this for `EBUF_SPARE_ID`, which `ebuf run` sets.
    pub fn accept_spares(&self, id: &UniqueId) -> Result<()> {
        self.control().map(|job| job.with_spares(|spares| spares.listen(*id)))
    }

    /// How many spares are standing by. It does not wait, so ranks may briefly differ. Any one may
    /// then begin a [`recover`](Self::recover), which places them.
    pub fn num_spares(&self) -> usize {
        self.control().map_or(0, JobControl::num_spares)
    }
}

impl Clone for Job {
    fn clone(&self) -> Self {
        Self(self.0.derive(JobControl::clone))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("num_ranks", &self.num_ranks())
            .finish_non_exhaustive()
    }
}
