//! The bridge between candle's tensors and the buffers.
//!
//! candle lends a tensor's memory to an in-place operation, and that memory is a vector or a cudarc
//! slice, which a buffer takes as it is. So nothing is copied, and nothing is `unsafe`.

use anyhow::Result;
use candle_core::{CpuStorage, Device, Error, InplaceOp1, Layout, Tensor};
use elastic_buffer::{
    ElasticBuffer, GridGroups, Group, Pipeline, Place, ReduceOp, Spare, TensorMut,
};

use self::backend::{Backend, Stream};

/// A rank's connections: to the other ranks of its stage, to its peers in the other stages, and to
/// all ranks.
pub struct Bridge {
    pub device: Device,
    stream: Stream,
    tensor: ElasticBuffer<Backend>,
    pipeline: ElasticBuffer<Backend>,
    all: ElasticBuffer<Backend>,
}

impl Bridge {
    /// Builds the buffers, which is collective. A message between stages has up to `max_bytes`.
    pub fn new(all: &Group, groups: &GridGroups, max_bytes: usize) -> Result<Self> {
        let (backend, device, stream) = backend::open(groups.tensor.local_rank())?;
        let tensor =
            ElasticBuffer::builder(&groups.tensor).collectives(4 << 20).build(backend.clone())?;
        let pipeline = ElasticBuffer::builder(&groups.pipeline)
            .pipeline(Pipeline::new(max_bytes, 1))
            .collectives(1 << 20)
            .build(backend.clone())?;
        let all = ElasticBuffer::builder(all).name("all").collectives(1 << 20).build(backend)?;
        Ok(Self { device, stream, tensor, pipeline, all })
    }

    /// Stands by until the job has a place for this process, and takes its buffers.
    pub fn of_spare(spare: &Spare) -> Result<(Self, Place)> {
        let (backend, device, stream) = backend::open(spare.local_rank())?;
        let mut place = spare.join(backend)?;
        let [tensor, pipeline, all] = ["tensor", "pipeline", "all"].map(|it| place.take_buffer(it));
        Ok((Self { device, stream, tensor: tensor?, pipeline: pipeline?, all: all? }, place))
    }

    /// Gives any spares the text so far.
    pub fn share(&self, text: &mut Vec<u32>) -> Result<()> {
        Ok(self.all.copy_state(&self.stream, |state| state.object(text))?)
    }

    pub fn has_failed(&self) -> bool {
        [&self.tensor, &self.pipeline, &self.all].iter().any(|buffer| buffer.status().is_err())
    }

    /// Replaces `x` by its sum over the ranks of this stage.
    pub fn all_reduce(&self, x: &Tensor) -> Result<()> {
        Ok(x.inplace_op1(&Transfer(self, Kind::AllReduce))?)
    }

    /// Sends `x` to a stage.
    pub fn send(&self, x: &Tensor, to: usize) -> Result<()> {
        Ok(x.inplace_op1(&Transfer(self, Kind::Send { to }))?)
    }

    /// Fills `x` with what a stage sends.
    pub fn recv(&self, x: &Tensor, from: usize) -> Result<()> {
        Ok(x.inplace_op1(&Transfer(self, Kind::Recv { from }))?)
    }

    /// Copies the `x` of stage `from` to every stage.
    pub fn broadcast(&self, x: &Tensor, from: usize) -> Result<()> {
        Ok(x.inplace_op1(&Transfer(self, Kind::Broadcast { from }))?)
    }

    /// On a GPU the calls above only queue their work. This waits for all ranks' work, so that none
    /// leaves while another may need it, and reports any failure.
    pub fn synchronize(&self) -> Result<()> {
        self.all.barrier_blocking(&self.stream)?;
        self.tensor.synchronize(&self.stream)?;
        Ok(self.pipeline.synchronize(&self.stream)?)
    }
}

enum Kind {
    AllReduce,
    Send { to: usize },
    Recv { from: usize },
    Broadcast { from: usize },
}

struct Transfer<'a>(&'a Bridge, Kind);

impl Transfer<'_> {
    fn run(&self, x: &mut (impl TensorMut<Backend> + ?Sized)) -> candle_core::Result<()> {
        let Bridge { stream, tensor, pipeline, .. } = self.0;
        match self.1 {
            Kind::AllReduce => tensor.all_reduce_in_place(x, ReduceOp::Sum, stream),
            Kind::Send { to } => pipeline.pp_send(x, to, stream),
            Kind::Recv { from } => pipeline.pp_recv(x, from, stream),
            Kind::Broadcast { from } => pipeline.broadcast(x, from, stream),
        }
        .map_err(Error::msg)
    }
}

/// Where a tensor lies in its storage.
fn span(layout: &Layout) -> candle_core::Result<std::ops::Range<usize>> {
    let (start, end) =
        layout.contiguous_offsets().ok_or(Error::RequiresContiguous { op: "transfer" })?;
    Ok(start..end)
}

#[cfg(not(feature = "cuda"))]
mod backend {
    pub use elastic_buffer::{Host as Backend, HostStream as Stream};

    use super::*;

    pub fn open(_local_rank: usize) -> Result<(Backend, Device, Stream)> {
        Ok((Backend::new(), Device::Cpu, Stream::new()))
    }

    impl InplaceOp1 for Transfer<'_> {
        fn name(&self) -> &'static str {
            "transfer"
        }

        fn cpu_fwd(&self, x: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            match x {
                CpuStorage::F32(x) => self.run(&mut x[span(layout)?]),
                CpuStorage::U32(x) => self.run(&mut x[span(layout)?]),
                _ => candle_core::bail!("the bridge carries f32 and u32"),
            }
        }
    }
}

#[cfg(feature = "cuda")]
mod backend {
    use candle_core::cuda::{CudaStorage, CudaStorageSlice, cudarc::driver::CudaStream};
    pub use elastic_buffer::Cuda as Backend;

    use super::*;

    pub type Stream = std::sync::Arc<CudaStream>;

    /// The buffers work on candle's own stream, which orders their kernels among candle's.
    pub fn open(local_rank: usize) -> Result<(Backend, Device, Stream)> {
        let backend = Backend::new(local_rank)?;
        let device = Device::new_cuda(backend.context().ordinal())?;
        let stream = device.as_cuda_device()?.cuda_stream();
        Ok((backend, device, stream))
    }

    impl InplaceOp1 for Transfer<'_> {
        fn name(&self) -> &'static str {
            "transfer"
        }

        fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            candle_core::bail!("this build carries tensors that are on the GPU")
        }

        fn cuda_fwd(&self, x: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
            match &mut x.slice {
                CudaStorageSlice::F32(x) => self.run(&mut x.slice_mut(span(layout)?)),
                CudaStorageSlice::U32(x) => self.run(&mut x.slice_mut(span(layout)?)),
                _ => candle_core::bail!("the bridge carries f32 and u32"),
            }
        }
    }
}
