//! `Call`, the last argument of every operation: a stream, and options.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::base::{Algorithm, Element};
use crate::device::{Cuda, Host, HostStream, RawTensor, Stream};
use crate::runtime::{CallOptions, Factor};

/// A stream, and options for one call on it. Wherever one is expected, a plain `&stream` will do.
///
/// ```
/// # use elastic_buffer::{Algorithm, Call, HostStream};
/// # let stream = HostStream::new();
/// let call = Call::on(&stream).num_sms(8).algorithm(Algorithm::TwoShotPull);
/// ```
#[must_use]
pub struct Call<'a, B> {
    pub(crate) options: CallOptions<'a>,
    /// The stream as an `Arc`, if the caller gave one. Tensors that the call allocates keep it, and
    /// are freed on it.
    pub(crate) alloc_stream: Option<&'a Arc<CudaStream>>,
    backend: PhantomData<B>,
}

impl<'a, B> Call<'a, B> {
    pub(crate) fn new(stream: Stream<'a>) -> Self {
        Self { options: CallOptions::on(stream), alloc_stream: None, backend: PhantomData }
    }

    /// A call on a cudarc stream or a [`HostStream`], with the buffer's defaults.
    pub fn on(stream: impl Into<Self>) -> Self {
        stream.into()
    }

    /// A call on a `CUstream` or `cudaStream_t`. Null is the legacy default stream and `0x2` the
    /// per-thread one. The host back end ignores the handle.
    ///
    /// # Safety
    /// The stream belongs to the buffer's context and outlives this value. cudarc cannot see it, so
    /// a cudarc slice given to such a call must meet the conditions of [`RawTensor::new`], and so
    /// must the tensors of a dictionary that the call receives. No other thread may begin or end a
    /// capture on the stream during the call.
    ///
    /// [`RawTensor::new`]: crate::RawTensor::new
    pub unsafe fn on_raw(stream: *mut c_void) -> Self {
        Self::new(Stream::raw(stream.expose_provenance()))
    }

    /// The most SMs that this call may occupy. Ranks may differ in it.
    pub fn num_sms(mut self, num_sms: usize) -> Self {
        self.options.num_sms = Some(num_sms);
        self
    }

    /// Overrides the choice of algorithm. All ranks must give the same.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.options.algorithm = algorithm;
        self
    }

    /// The tensor's shape, which must then be the same on all ranks. Without it the ranks compare
    /// only lengths. For an [uneven all-to-all](crate::ElasticBuffer::all_to_all_uneven) it is the
    /// shape of one row.
    ///
    /// All-gather and reduce-scatter take their shape from [`Along`](crate::Along) instead. Calls
    /// other than collectives on tensors ignore this option.
    pub fn shape(mut self, shape: &'a [usize]) -> Self {
        self.options.shape = Some(shape);
        self
    }

    /// Makes a [`Sum`](crate::ReduceOp::Sum) *pre-multiplied*: this rank's values are multiplied by
    /// `factor`, which has the tensor's type, before they are added. All ranks must give a factor,
    /// but not the same one.
    ///
    /// It is for `all_reduce`, `reduce_scatter` and `reduce`. Other reductions refuse it, and calls
    /// that reduce nothing ignore it.
    pub fn factor<T: Element>(mut self, factor: T) -> Self {
        let mut bits = 0u64;
        // SAFETY: an element has no padding, and at most the size and the alignment of a word.
        unsafe { (&raw mut bits).cast::<T>().write(factor) };
        self.options.factor = Some(Factor::Value(bits, T::DTYPE));
        self
    }

    /// A [`factor`](Self::factor) that is read from a tensor of one element when the call runs on
    /// its stream, and again on each replay of a graph.
    pub fn factor_at(mut self, factor: RawTensor) -> Self {
        self.options.factor = Some(Factor::At(factor));
        self
    }

    /// Lets a receive, a collective, a dispatch or a combine wait past the timeout, for a rank that
    /// may be idle. Each rank chooses for itself. An abort, or a peer's death or silence, still ends
    /// the wait. Sends ignore this.
    pub fn no_deadline(mut self) -> Self {
        self.options.no_deadline = true;
        self
    }

    /// Lets an all-gather, a gather or an all-to-all go on without the shards of inactive ranks,
    /// which then stay as they are in the output. Otherwise such a call, or its replay in a graph,
    /// fails with [`Inactive`](crate::ErrorKind::Inactive). Other calls ignore this.
    pub fn allow_absent(mut self) -> Self {
        self.options.allow_absent = true;
        self
    }

    pub(crate) fn cudarc(&self) -> Option<&'a CudaStream> {
        self.options.stream.cudarc
    }
}

impl<B> Clone for Call<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Call<'_, B> {}

impl<B> fmt::Debug for Call<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.options).finish()
    }
}

impl<'a> From<&'a CudaStream> for Call<'a, Cuda> {
    fn from(stream: &'a CudaStream) -> Self {
        Self::new(Stream::of(stream))
    }
}

impl<'a> From<&'a Arc<CudaStream>> for Call<'a, Cuda> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self { alloc_stream: Some(stream), ..(&**stream).into() }
    }
}

impl<'a> From<&'a HostStream> for Call<'a, Host> {
    fn from(_: &'a HostStream) -> Self {
        Self::new(Stream::raw(0))
    }
}
