//! Groups, and the building of a buffer.

use std::sync::Arc;

use elastic_buffer::{
    Backend, Bootstrap, Builder, Cuda, ElasticBuffer, Host, Moe, Pipeline, Reduction, Result,
    Transport, UniqueId,
};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::arguments::{choose, seconds};
use crate::buffer::{Buffer, Either};
use crate::error::{OrRaise, invalid};
use crate::logging;
use crate::waiting::run_interruptibly;

/// A rank, the number of ranks, and a function from this rank's bytes to every rank's.
struct Callback(usize, usize, Py<PyAny>);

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
}

#[pyclass(frozen)]
pub struct Group(Arc<elastic_buffer::Group>);

impl Group {
    fn form(
        py: Python<'_>,
        form: impl FnOnce() -> Result<elastic_buffer::Group> + Send + 'static,
    ) -> PyResult<Self> {
        Ok(Self(Arc::new(run_interruptibly(py, form)?.or_raise()?)))
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, rank: usize, num_ranks: usize, gather: Py<PyAny>) -> PyResult<Self> {
        let form = move || elastic_buffer::Group::from_bootstrap(Callback(rank, num_ranks, gather));
        Self::form(py, form)
    }

    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Self> {
        Self::form(py, elastic_buffer::Group::from_env)
    }

    /// Takes this rank's part in building a buffer, so that the build fails on the other ranks.
    fn refuse(&self, py: Python<'_>, reason: &Bound<'_, PyString>) -> PyResult<()> {
        let (group, reason) = (self.0.clone(), reason.to_string_lossy().to_string());
        run_interruptibly(py, move || group.all_gather(reason.as_bytes()))?.map(drop).or_raise()
    }
}

#[derive(FromPyObject)]
pub enum Origin {
    Founder(Py<Group>),
    Newcomer(usize, Vec<u8>),
}

/// The builder's settings, from a dictionary. An absent key keeps the library's default.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    #[pyo3(default)]
    pipeline: Option<(usize, usize, Option<Vec<usize>>)>,
    #[pyo3(default)]
    moe: Option<(usize, usize)>,
    collectives: usize,
    #[pyo3(default)]
    heap: usize,
    #[pyo3(default)]
    capacity: Option<usize>,
    #[pyo3(default)]
    num_sms: Option<usize>,
    #[pyo3(default)]
    timeout: Option<f64>,
    #[pyo3(default)]
    silence_limit: Option<f64>,
    #[pyo3(default)]
    transport: Option<String>,
    #[pyo3(default)]
    rank_order: bool,
    #[pyo3(default)]
    stop_on_failure: bool,
}

/// DeepEP's calls follow each other on one stream, so one batch is enough.
fn moe((max_tokens, max_row_bytes): (usize, usize)) -> Moe {
    Moe::new(max_tokens, max_row_bytes).batches(1).share_slabs()
}

impl Settings {
    pub fn read(dict: &Bound<'_, PyAny>) -> PyResult<Self> {
        dict.extract().map_err(|error: PyErr| {
            let cause = error.cause(dict.py()).map(|cause| format!(": {cause}"));
            invalid(format!("{}{}", error.value(dict.py()), cause.unwrap_or_default()))
        })
    }

    fn apply<'g, B: Backend>(self, builder: Builder<'g, B>) -> PyResult<Builder<'g, B>> {
        // SAFETY: PyTorch's graphs already require that their tensors outlive them, and the
        // package's docs require it of the buffer.
        let mut builder =
            unsafe { builder.allow_capture() }.collectives(self.collectives).heap(self.heap);
        if let Some((max_tensor_bytes, max_inflight, peers)) = self.pipeline {
            let pipeline = Pipeline::new(max_tensor_bytes, max_inflight);
            builder = builder.pipeline(peers.into_iter().fold(pipeline, Pipeline::peers));
        }
        builder = self.moe.map(moe).into_iter().fold(builder, Builder::moe);
        builder = self.capacity.into_iter().fold(builder, Builder::capacity);
        builder = self.num_sms.into_iter().fold(builder, Builder::num_sms);
        if let Some(timeout) = self.timeout {
            builder = builder.timeout(seconds("timeout", timeout)?);
        }
        if let Some(limit) = self.silence_limit {
            builder = builder.silence_limit(seconds("silence limit", limit)?);
        }
        if let Some(name) = self.transport {
            use Transport::*;
            builder = builder.transport(choose("transport", &name, &[Auto, Proxy, Tcp, Verbs])?);
        }
        if self.stop_on_failure {
            builder = builder.stop_on_failure();
        }
        Ok(if self.rank_order { builder.reduction(Reduction::RankOrder) } else { builder })
    }
}

fn build_on<B: Backend>(
    origin: &Origin,
    settings: PyResult<Settings>,
    backend: Result<B>,
) -> PyResult<ElasticBuffer<B>> {
    let builder = match origin {
        Origin::Founder(group) => ElasticBuffer::builder(&group.get().0),
        Origin::Newcomer(rank, id) => {
            ElasticBuffer::newcomer(*rank, &UniqueId::from_bytes(id).or_raise()?)
        }
    };
    let ready = settings
        .and_then(|settings| settings.apply(builder))
        .and_then(|builder| Ok((builder, backend.or_raise()?)));
    // What fails on one rank before the library is called must not leave the others waiting.
    if let Origin::Founder(group) = origin {
        let ours = ready.as_ref().err().map(PyErr::to_string).unwrap_or_default();
        let all = group.get().0.all_gather(ours.as_bytes()).or_raise()?;
        if let Some(rank) = all.iter().position(|why| !why.is_empty()).filter(|_| ready.is_ok()) {
            return Err(invalid(format!("rank {rank}: {}", String::from_utf8_lossy(&all[rank]))));
        }
    }
    ready.and_then(|(builder, backend)| builder.build(backend).or_raise())
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(
        py: Python<'_>,
        origin: Origin,
        gpu: Option<usize>,
        settings: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let settings = Settings::read(settings);
        let build = move || match gpu {
            None => build_on(&origin, settings, Ok(Host::new())).map(Either::Host),
            Some(index) => build_on(&origin, settings, Cuda::new(index)).map(Either::Cuda),
        };
        let built = run_interruptibly(py, build)?;
        logging::flush(py);
        Self::of(built?)
    }
}

#[pyfunction]
pub fn unique_id(address: Option<&str>) -> PyResult<Vec<u8>> {
    Ok(address.map_or_else(UniqueId::new, UniqueId::at).or_raise()?.to_bytes().into())
}

#[pyfunction]
pub fn pipeline_bytes(max_tensor_bytes: usize, max_inflight: usize) -> PyResult<usize> {
    Pipeline::new(max_tensor_bytes, max_inflight).bytes_per_peer().or_raise()
}

#[pyfunction]
pub fn moe_bytes(max_tokens: usize, max_row_bytes: usize) -> PyResult<usize> {
    moe((max_tokens, max_row_bytes)).bytes_per_peer().or_raise()
}
