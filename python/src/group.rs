//! Groups: forming them, splitting them, and their all-gather.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use elastic_buffer::{Bootstrap, ErrorKind, Grid, GridGroups, Rendezvous, Result, UniqueId};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::arguments::seconds;
use crate::error::{OrRaise, exception, invalid};
use crate::fork::ProcessLocal;
use crate::waiting::{lock, run_interruptibly};

/// A rank, the number of ranks, a function from this rank's bytes to every rank's, and the timeout
/// of the group's later calls.
struct Callback(usize, usize, Py<PyAny>, Duration);

impl FromPyObject<'_, '_> for Callback {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (rank, num_ranks, gather, timeout) = object.extract()?;
        Ok(Self(rank, num_ranks, gather, seconds("timeout", timeout)?))
    }
}

impl Bootstrap for Callback {
    fn rank(&self) -> usize {
        self.0
    }

    fn num_ranks(&self) -> usize {
        self.1
    }

    fn all_gather(
        &mut self,
        bytes: &[u8],
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        let gather = |py: Python<'_>| self.2.call1(py, (PyBytes::new(py, bytes),))?.extract(py);
        Ok(Python::try_attach(gather).ok_or("Python is exiting")??)
    }

    fn timeout(&self) -> Duration {
        self.3
    }
}

/// The first step of a group's collective call. It fails on all ranks if `ours` has on one, so that
/// what fails before the library is called leaves no rank waiting.
pub fn agree<T>(group: &elastic_buffer::Group, ours: PyResult<T>) -> PyResult<T> {
    let reason = ours.as_ref().err().map(PyErr::to_string).unwrap_or_default();
    let all = group.all_gather(reason.as_bytes()).or_raise()?;
    match all.iter().position(|why| !why.is_empty()).filter(|_| ours.is_ok()) {
        Some(rank) => Err(invalid(format!("rank {rank}: {}", String::from_utf8_lossy(&all[rank])))),
        None => ours,
    }
}

/// The library's group, until `release`. `job.rs` adds the calls of its job.
#[pyclass(frozen)]
pub struct Group(ProcessLocal<Mutex<Option<Arc<elastic_buffer::Group>>>>);

impl Group {
    pub fn of(group: elastic_buffer::Group) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(Arc::new(group)))))
    }

    /// The tensor, pipeline and expert groups.
    pub fn of_grid(grid: GridGroups) -> [Self; 3] {
        [grid.tensor, grid.pipeline, grid.expert].map(Self::of)
    }

    pub fn inner(&self) -> PyResult<Arc<elastic_buffer::Group>> {
        let inner = self.0.get().ok_or_else(|| exception(&ErrorKind::Forked.into()))?;
        let inner = lock(inner).clone();
        inner.ok_or_else(|| invalid("the job is closed".into()))
    }

    /// Makes a collective call, unless some rank's arguments are not what is `expected`.
    fn collective<A: Send + 'static, T: Send + 'static>(
        &self,
        py: Python<'_>,
        (arguments, expected): (PyResult<A>, &str),
        call: impl FnOnce(&elastic_buffer::Group, A) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let group = self.inner()?;
        let arguments = arguments.map_err(|error| invalid(format!("{expected}: {error}")));
        run_interruptibly(py, move || call(&group, agree(&group, arguments)?).or_raise())?
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, bootstrap: Callback) -> PyResult<Self> {
        let form = move || elastic_buffer::Group::from_bootstrap(bootstrap);
        run_interruptibly(py, form)?.or_raise().map(Self::of)
    }

    #[staticmethod]
    fn from_unique_id(
        py: Python<'_>,
        rank: usize,
        num_ranks: usize,
        id: Vec<u8>,
        timeout: f64,
    ) -> PyResult<Self> {
        let (id, timeout) = (UniqueId::from_bytes(&id).or_raise()?, seconds("timeout", timeout)?);
        let form = move || Rendezvous::unique_id(rank, num_ranks, &id).timeout(timeout).join();
        run_interruptibly(py, form)?.or_raise().map(Self::of)
    }

    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Self> {
        run_interruptibly(py, elastic_buffer::Group::from_env)?.or_raise().map(Self::of)
    }

    /// Drops the group. The rank leaves the job with the last of its groups and buffers.
    fn release(&self, py: Python<'_>) {
        let inner = self.0.get().and_then(|inner| lock(inner).take());
        py.detach(move || drop(inner));
    }

    /// The rank, the local rank, and each rank's number in the job.
    fn rank_info(&self) -> PyResult<(usize, usize, Vec<usize>)> {
        self.inner().map(|it| (it.rank(), it.local_rank(), it.global_ranks().to_vec()))
    }

    fn active_ranks(&self) -> PyResult<Vec<usize>> {
        self.inner().map(|it| it.active_ranks())
    }

    /// Takes this rank's part in building a buffer, so that the build fails on the other ranks.
    fn refuse(&self, py: Python<'_>, reason: &Bound<'_, PyString>) -> PyResult<()> {
        let (group, reason) = (self.inner()?, reason.to_string_lossy().to_string());
        run_interruptibly(py, move || group.all_gather(reason.as_bytes()))?.map(drop).or_raise()
    }

    fn split(&self, color_and_key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let arguments = (color_and_key.extract(), "give a color from 0, and an integer key");
        self.collective(color_and_key.py(), arguments, |it, (color, key)| it.split(color, key))
            .map(Self::of)
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        let group = self.inner()?;
        run_interruptibly(py, move || group.subgroup(&ranks))?.or_raise().map(Self::of)
    }

    fn grid(&self, sizes: &Bound<'_, PyAny>) -> PyResult<[Self; 3]> {
        let arguments = (sizes.extract(), "a grid's sizes must be numbers of ranks");
        self.collective(sizes.py(), arguments, |it, (tensor, pipeline, expert)| {
            it.grid(Grid::new().tensor(tensor).pipeline(pipeline).expert(expert))
        })
        .map(Self::of_grid)
    }

    fn all_gather(&self, bytes: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<u8>>> {
        let arguments = (bytes.extract(), "a group gathers bytes");
        self.collective(bytes.py(), arguments, |it, bytes: Vec<u8>| it.all_gather(&bytes))
    }
}
