//! The building of a buffer.

use elastic_buffer::{
    Backend, Builder, Cuda, ElasticBuffer, Host, Moe, Pipeline, Reduction, Result, Transport,
    UniqueId,
};
use pyo3::prelude::*;

use crate::arguments::{choose, seconds};
use crate::buffer::{Buffer, Either};
use crate::error::{OrRaise, invalid};
use crate::group::{Group, agree};
use crate::logging;
use crate::waiting::run_interruptibly;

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
    name: Option<String>,
    #[pyo3(default)]
    pipeline: Option<(usize, usize, Option<Vec<usize>>)>,
    #[pyo3(default)]
    moe: Option<(usize, usize)>,
    collectives: usize,
    #[pyo3(default)]
    messages: usize,
    #[pyo3(default)]
    heap: usize,
    #[pyo3(default)]
    host_heap: usize,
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
    all_pairs: bool,
    #[pyo3(default)]
    stop_on_failure: bool,
}

/// DeepEP's calls follow each other on one stream, so one batch is enough. Any call may have any top-k.
fn moe((max_tokens, max_row_bytes): (usize, usize)) -> Moe {
    Moe::new(max_tokens, max_row_bytes).batches(1).share_slabs().max_top_k(32)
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
        builder = builder.messages(self.messages).host_heap(self.host_heap);
        if let Some((max_tensor_bytes, max_inflight, peers)) = self.pipeline {
            let pipeline = Pipeline::new(max_tensor_bytes, max_inflight);
            builder = builder.pipeline(peers.into_iter().fold(pipeline, Pipeline::peers));
        }
        builder = self.moe.map(moe).into_iter().fold(builder, Builder::moe);
        builder = self.name.into_iter().fold(builder, Builder::name);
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
        if self.all_pairs {
            builder = builder.all_pairs();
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
    let group;
    let prepare = |builder| Ok((settings?.apply(builder)?, backend.or_raise()?));
    let (builder, backend) = match origin {
        Origin::Founder(founder) => {
            group = founder.get().inner()?;
            agree(&group, prepare(ElasticBuffer::builder(&group)))?
        }
        Origin::Newcomer(rank, id) => {
            prepare(ElasticBuffer::newcomer(*rank, &UniqueId::from_bytes(id).or_raise()?))?
        }
    };
    builder.build(backend).or_raise()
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
