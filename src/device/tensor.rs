//! What the operations accept as tensors.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::CudaStream;

use super::cuda::guard::SliceGuard;
use crate::base::{DType, Element, Error, Process, Result};

/// A contiguous tensor that back end `B` can read.
///
/// | Back end | Tensors |
/// |--|--|
/// | [`Cuda`](crate::Cuda) | cudarc's `CudaSlice`, `CudaView` and `CudaViewMut` |
/// | [`Host`](crate::Host) | slices, arrays and vectors |
/// | both | [`Symmetric`](crate::Symmetric) and its views, named slots, [`Array`](crate::dict::Array), [`RawTensor`], and an `Arc` of any |
pub trait Tensor<B>: Read<B> {}
impl<B, T: Read<B> + ?Sized> Tensor<B> for T {}

/// A contiguous tensor that back end `B` can write.
pub trait TensorMut<B>: Tensor<B> + Write<B> {}
impl<B, T: Read<B> + Write<B> + ?Sized> TensorMut<B> for T {}

// `Read` and `Write` cannot be named outside the crate, which seals `Tensor` and `TensorMut`. Their
// methods are not a supported interface.
pub trait Read<B> {
    #[doc(hidden)]
    fn borrow_raw<'a>(&'a self, stream: Option<&'a CudaStream>) -> TensorRef<'a>;

    #[doc(hidden)]
    fn erase(&self) -> Erased<'_, B> {
        Erased::TensorRef(self.borrow_raw(None))
    }

    /// The tensor's length and element type.
    #[doc(hidden)]
    fn describe(&self) -> (usize, DType) {
        let RawTensor { len, dtype, .. } = self.borrow_raw(None).raw;
        (len, dtype)
    }
}

impl<B, T: Read<B> + ?Sized> Read<B> for Arc<T> {
    fn borrow_raw<'a>(&'a self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        T::borrow_raw(self, stream)
    }

    fn erase(&self) -> Erased<'_, B> {
        T::erase(self)
    }

    fn describe(&self) -> (usize, DType) {
        T::describe(self)
    }
}

pub trait Write<B> {
    #[doc(hidden)]
    fn borrow_raw_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> TensorRef<'a>;

    #[doc(hidden)]
    fn erase_mut(&mut self) -> Erased<'_, B> {
        Erased::TensorRef(self.borrow_raw_mut(None))
    }
}

/// A tensor of any type, borrowed before the call's stream is known. cudarc's slices need the
/// stream to give their address, so they stay references. Other tensors are resolved at once.
pub enum Erased<'a, B> {
    TensorRef(TensorRef<'a>),
    Read(&'a dyn Read<B>),
    Write(&'a mut dyn Write<B>),
}

impl<'a, B> Erased<'a, B> {
    pub(crate) fn borrow_raw<'s>(self, stream: Option<&'s CudaStream>) -> TensorRef<'s>
    where
        'a: 's,
    {
        match self {
            Self::TensorRef(tensor) => TensorRef {
                owner: tensor.owner,
                process: tensor.process,
                ..TensorRef::new(tensor.raw, tensor.origin)
            },
            Self::Read(tensor) => tensor.borrow_raw(stream),
            Self::Write(tensor) => tensor.borrow_raw_mut(stream),
        }
    }
}

/// What is known of where a tensor's memory is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    Host,
    Gpu {
        ordinal: usize,
    },
    /// A cudarc slice of another `CudaContext` object than the stream's, so that cudarc would not
    /// order its drop after the call.
    Untracked,
    Unknown,
}

/// A tensor borrowed by one call, which holds it until its kernels are launched.
pub struct TensorRef<'a> {
    pub(crate) raw: RawTensor,
    pub(crate) origin: Origin,
    /// If the memory is a buffer's, the flag to set when a different buffer uses it.
    pub(crate) owner: Option<&'a AtomicBool>,
    /// If the memory is a buffer's, the process that the buffer belongs to.
    pub(crate) process: Option<Process>,
    /// Lets cudarc order the tensor's later uses after ours.
    pub(crate) _guard: Option<SliceGuard<'a>>,
}

impl TensorRef<'_> {
    pub(crate) fn new(raw: RawTensor, origin: Origin) -> Self {
        Self { raw, origin, owner: None, process: None, _guard: None }
    }
}

/// A tensor given by its address, for memory that another framework owns.
#[derive(Clone, Copy, Debug)]
pub struct RawTensor {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) dtype: DType,
    pub(crate) symmetric: bool,
    pub(crate) on_device: bool,
}

impl RawTensor {
    /// `len` elements of `dtype` from `address`, which may be null if `len` is 0.
    ///
    /// # Safety
    /// From each call that takes this tensor until that call has run on its stream, the memory
    /// must stay allocated and nothing else may write it. If the call writes it, it must be
    /// writable, and nothing else may read it either.
    pub unsafe fn new(address: *mut c_void, len: usize, dtype: DType) -> Self {
        Self::plain(address.expose_provenance() as u64, len, dtype)
    }

    /// Says that the tensor lies in a [`Symmetric`](crate::Symmetric) allocation, at the same
    /// offset on every rank, so that collectives may skip their copies.
    #[must_use]
    pub fn symmetric(self) -> Self {
        Self { symmetric: true, ..self }
    }

    /// Says that the memory is on the buffer's device, so that calls need not ask the driver.
    ///
    /// # Safety
    /// It is there, for every buffer that is given this tensor.
    #[must_use]
    pub unsafe fn on_device(self) -> Self {
        Self { on_device: true, ..self }
    }

    /// A range of the tensor's elements, under the safety contract of [`new`](Self::new).
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::invalid(format!("{range:?} is not within {} elements", self.len)));
        }
        let skipped = Self { len: range.start, ..self }.bytes() as u64;
        Ok(Self { address: self.address.saturating_add(skipped), len: range.len(), ..self })
    }

    pub(crate) fn plain(address: u64, len: usize, dtype: DType) -> Self {
        Self { address, len, dtype, symmetric: false, on_device: false }
    }

    pub(crate) fn of_host<T: Element>(slice: *const [T]) -> Self {
        Self::plain(slice.cast::<T>().expose_provenance() as u64, slice.len(), T::DTYPE)
    }

    /// The size in bytes. It saturates, so that an absurd length fails the next check of a limit.
    pub(crate) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.dtype.size())
    }

    pub(crate) fn check_like(&self, other: &Self) -> Result<()> {
        if (self.len, self.dtype) == (other.len, other.dtype) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the two tensors must be alike, but hold {} {} and {} {}",
            self.len, self.dtype, other.len, other.dtype
        )))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let end = |tensor: &Self| tensor.address.saturating_add(tensor.bytes() as u64);
        self.address.max(other.address) < end(self).min(end(other))
    }
}

impl<B> Read<B> for RawTensor {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        TensorRef::new(*self, Origin::Unknown)
    }
}

impl<B> Write<B> for RawTensor {
    fn borrow_raw_mut<'a>(&'a mut self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        TensorRef::new(*self, Origin::Unknown)
    }
}
