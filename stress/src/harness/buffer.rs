//! A buffer on either back end, so that the code that drives it is compiled only once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use elastic_buffer::{
    Backend, Builder, Call, Cuda, DType, ElasticBuffer, GatherArea, Group, Host, Moe, Pipeline,
    Place, RankInfo, RawTensor, Result, Symmetric, UniqueId,
};

use super::device::{AnyBackend, Span, TestDevice};
use super::job::JobOptions;

/// An `ElasticBuffer`, with a call on its test device's stream. The methods forward the common
/// calls, and `with_backend!` makes any other.
pub(crate) enum Buffer<'a> {
    Host(ElasticBuffer<Host>, Call<'a, Host>),
    Cuda(ElasticBuffer<Cuda>, Call<'a, Cuda>),
}

/// Evaluates `body` with the `ElasticBuffer` and the `Call` of a `&Buffer`. The body is compiled
/// for each back end, so keep it short.
macro_rules! with_backend {
    ($any:expr, |$buffer:ident, $call:pat_param| $body:expr) => {
        match *$any {
            $crate::harness::buffer::Buffer::Host(ref $buffer, $call) => $body,
            $crate::harness::buffer::Buffer::Cuda(ref $buffer, $call) => $body,
        }
    };
}

/// The settings that a program adds to the `JobOptions`. `None` keeps the library's default.
#[derive(Default)]
pub(crate) struct BufferConfig {
    pub pipeline: Option<Pipeline>,
    pub moe: Option<Moe>,
    pub workspace_bytes: usize,
    pub windows_bytes: usize,
    pub heap_bytes: usize,
    pub host_heap_bytes: usize,
    pub all_pairs: bool,
    pub trace_bytes: Option<usize>,
    pub silence_limit: Option<Duration>,
}

impl BufferConfig {
    fn build<B: Backend>(
        self,
        mut builder: Builder<'_, B>,
        job: &JobOptions,
        (rank, num_ranks): (usize, usize),
        backend: B,
    ) -> Result<ElasticBuffer<B>> {
        builder = builder.transport(job.transport).reduction(job.reduction).timeout(job.timeout);
        if let Some(count) = job.num_hosts {
            builder = builder.host(format!("host{}", rank * count / num_ranks));
        }
        builder = job.num_sms.into_iter().fold(builder, Builder::num_sms);
        builder = builder
            .collectives(self.workspace_bytes)
            .messages(self.windows_bytes)
            .heap(self.heap_bytes)
            .host_heap(self.host_heap_bytes);
        if self.all_pairs {
            builder = builder.all_pairs();
        }
        builder = self.pipeline.into_iter().fold(builder, Builder::pipeline);
        builder = self.moe.into_iter().fold(builder, Builder::moe);
        builder = self.trace_bytes.into_iter().fold(builder, Builder::trace);
        builder = self.silence_limit.into_iter().fold(builder, Builder::silence_limit);
        // SAFETY: our graphs use spans, which outlive them, and run on the rank's one stream.
        unsafe { builder.allow_capture() }.build(backend)
    }
}

impl<'a> Buffer<'a> {
    /// Builds a buffer over the group. This is collective.
    pub fn new(
        device: &'a dyn TestDevice,
        job: &JobOptions,
        group: &Group,
        config: BufferConfig,
    ) -> Result<Self> {
        let position = (group.job().rank(), group.job().num_ranks());
        Ok(match device.backend() {
            AnyBackend::Host(host, call) => {
                Self::Host(config.build(ElasticBuffer::builder(group), job, position, host)?, call)
            }
            AnyBackend::Cuda(cuda, call) => {
                Self::Cuda(config.build(ElasticBuffer::builder(group), job, position, cuda)?, call)
            }
        })
    }

    /// Waits until a running job admits this process as `rank`.
    pub fn newcomer(
        device: &'a dyn TestDevice,
        job: &JobOptions,
        rank: usize,
        num_ranks: usize,
        id: &UniqueId,
    ) -> Result<Self> {
        let (config, position) = (BufferConfig::default(), (rank, num_ranks));
        Ok(match device.backend() {
            AnyBackend::Host(host, call) => Self::Host(
                config.build(ElasticBuffer::newcomer(rank, id), job, position, host)?,
                call,
            ),
            AnyBackend::Cuda(cuda, call) => Self::Cuda(
                config.build(ElasticBuffer::newcomer(rank, id), job, position, cuda)?,
                call,
            ),
        })
    }

    /// Takes one of the buffers that a spare has got.
    pub fn of_place(device: &'a dyn TestDevice, place: &mut Place, name: &str) -> Result<Self> {
        Ok(match device.backend() {
            AnyBackend::Host(_, call) => Self::Host(place.take_buffer(name)?, call),
            AnyBackend::Cuda(_, call) => Self::Cuda(place.take_buffer(name)?, call),
        })
    }

    pub fn rank(&self) -> usize {
        with_backend!(self, |buffer, _| buffer.rank())
    }

    pub fn num_ranks(&self) -> usize {
        with_backend!(self, |buffer, _| buffer.num_ranks())
    }

    pub fn num_sms(&self) -> usize {
        with_backend!(self, |buffer, _| buffer.num_sms())
    }

    pub fn ranks(&self) -> BTreeMap<usize, RankInfo> {
        with_backend!(self, |buffer, _| buffer.ranks())
    }

    pub fn status(&self) -> Result<()> {
        with_backend!(self, |buffer, _| buffer.status())
    }

    pub fn abort(&self) {
        with_backend!(self, |buffer, _| buffer.abort())
    }

    pub fn synchronize(&self) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.synchronize(call))
    }

    pub fn barrier(&self) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.barrier(call))
    }

    pub fn barrier_blocking(&self) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.barrier_blocking(call))
    }

    pub fn pp_send(&self, tensor: &RawTensor, to: usize) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.pp_send(tensor, to, call))
    }

    pub fn pp_recv(&self, tensor: &mut RawTensor, from: usize) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.pp_recv(tensor, from, call))
    }

    pub fn send_recv(
        &self,
        send: &RawTensor,
        to: usize,
        recv: &mut RawTensor,
        from: usize,
    ) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.send_recv(send, to, recv, from, call))
    }

    pub fn begin_session(&self, area: &mut GatherArea<RawTensor>) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.begin_session(area, call))
    }

    pub fn all_gather_begin(
        &self,
        area: &mut GatherArea<RawTensor>,
        range: Range<usize>,
    ) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.all_gather_begin(area, range, call))
    }

    pub fn all_gather_wait(
        &self,
        area: &mut GatherArea<RawTensor>,
        range: Range<usize>,
    ) -> Result<()> {
        with_backend!(self, |buffer, call| buffer.all_gather_wait(area, range, call))
    }

    /// Fetches rows of `row_bytes` by i32 `indices`.
    pub fn fetch(&self, table: Span, row_bytes: usize, indices: Span, output: Span) -> Result<()> {
        let (table, indices) = (&table.tensor(DType::U8), &indices.tensor(DType::I32));
        let output = &mut output.tensor(DType::U8);
        with_backend!(self, |buffer, call| buffer.fetch(table, row_bytes, indices, output, call))
    }

    pub fn alloc(&self, bytes: usize) -> Result<Allocation> {
        match self {
            Self::Host(buffer, _) => buffer.alloc(bytes).map(Allocation::Host),
            Self::Cuda(buffer, _) => buffer.alloc(bytes).map(Allocation::Cuda),
        }
    }

    pub fn alloc_on_host(&self, bytes: usize) -> Result<Allocation> {
        match self {
            Self::Host(buffer, _) => buffer.alloc_on_host(bytes).map(Allocation::Host),
            Self::Cuda(buffer, _) => buffer.alloc_on_host(bytes).map(Allocation::Cuda),
        }
    }

    pub fn adopt(&self, bytes: usize) -> Result<Allocation> {
        match self {
            Self::Host(buffer, _) => buffer.adopt(bytes).map(Allocation::Host),
            Self::Cuda(buffer, _) => buffer.adopt(bytes).map(Allocation::Cuda),
        }
    }
}

/// A symmetric tensor of bytes. Keep it until all work on its span has run.
pub(crate) enum Allocation {
    Host(Symmetric<u8, Host>),
    Cuda(Symmetric<u8, Cuda>),
}

impl Allocation {
    pub fn span(&self) -> Span {
        let (address, bytes) = match self {
            Self::Host(tensor) => (tensor.as_ptr(), tensor.len()),
            Self::Cuda(tensor) => (tensor.as_ptr(), tensor.len()),
        };
        // SAFETY: every program keeps its allocations to its end, and waits for the stream first.
        unsafe { Span::new(address, bytes, true) }
    }

    /// The address of a peer's copy, if the peer is mapped.
    pub fn peer_ptr(&self, peer: usize) -> Option<*mut u8> {
        match self {
            Self::Host(tensor) => tensor.peer_ptr(peer),
            Self::Cuda(tensor) => tensor.peer_ptr(peer),
        }
    }
}
