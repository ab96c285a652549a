//! The tensors in a dictionary.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};

use crate::base::{DType, Element, Error, Result};
use crate::device::{Cuda, Erased, Origin, RawTensor, Read, Tensor, TensorRef, TensorStorage};

pub(crate) const MAX_DIMENSIONS: usize = 64;

/// A tensor's description in a dictionary's header.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Meta {
    pub dtype: DType,
    pub on_host: bool,
    /// The index of the slice that is sent, and the number of slices. Only a replicated tensor has
    /// more than one.
    pub slice: (usize, usize),
    pub shape: Vec<usize>,
}

/// The elements of a shape. It saturates, so that an absurd shape fails the next check against a
/// limit.
pub(crate) fn len_of(shape: impl IntoIterator<Item = usize>) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

impl Meta {
    pub fn len(&self) -> usize {
        len_of(self.shape.iter().copied())
    }

    /// The range of elements in slice `index`.
    pub fn slice_range(&self, index: usize) -> Range<usize> {
        let boundary =
            |index: usize| (self.len() as u128 * index as u128 / self.slice.1 as u128) as usize;
        boundary(index)..boundary(index + 1)
    }
}

trait Memory<B>: Read<B> + Any + Send + Sync {}
impl<B, T: Read<B> + Any + Send + Sync> Memory<B> for T {}

/// A host tensor in a dictionary of any back end.
struct HostVec<T>(Vec<T>);

impl<B, T: Element> Read<B> for HostVec<T> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        TensorRef::new(RawTensor::of_host(&self.0[..]), Origin::Host)
    }
}

/// A row-major tensor with its shape and type, which owns its memory. A clone shares the memory.
///
/// An array on the device is a [`Tensor`], so any operation can read it.
pub struct Array<B> {
    meta: Box<Meta>,
    memory: Arc<dyn Memory<B>>,
    /// The memory is the CPU's and nothing else can write it, so it can be read as a slice.
    host_readable: bool,
}

impl<B> Array<B> {
    /// A tensor on the device, with up to 64 dimensions. To go on reading it, give an `Arc` of it.
    pub fn device(tensor: impl Tensor<B> + Send + Sync + 'static, shape: &[usize]) -> Result<Self> {
        Self::new(Arc::new(tensor), shape, false)
    }

    /// A tensor on the host, which arrives on the host.
    pub fn host<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::new(Arc::new(HostVec(values)), shape, true)
    }

    fn new(memory: Arc<dyn Memory<B>>, shape: &[usize], on_host: bool) -> Result<Self> {
        let (len, dtype) = memory.describe();
        if shape.len() > MAX_DIMENSIONS {
            return Err(Error::invalid(format!(
                "a shape has {} dimensions; the limit is {MAX_DIMENSIONS}",
                shape.len()
            )));
        }
        let meta = Meta { dtype, on_host, slice: (0, 1), shape: shape.into() };
        if meta.len() != len {
            return Err(Error::invalid(format!(
                "the shape {shape:?} has {} elements, but the tensor has {len}",
                meta.len()
            )));
        }
        Ok(Self { meta: Box::new(meta), memory, host_readable: on_host })
    }

    pub(crate) fn received(meta: Meta, storage: TensorStorage) -> Self {
        let host_readable = matches!(storage, TensorStorage::Host(_));
        Self {
            meta: Box::new(Meta { slice: (0, 1), ..meta }),
            memory: Arc::new(storage),
            host_readable,
        }
    }

    pub(crate) fn meta(&self) -> &Meta {
        &self.meta
    }

    pub(crate) fn set_slice(&mut self, index: usize, count: usize) {
        self.meta.slice = (index, count);
    }

    /// Its sizes. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.meta.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.meta.dtype
    }

    /// Whether it is a [host](Self::host) tensor.
    pub fn is_on_host(&self) -> bool {
        self.meta.on_host
    }

    /// Its address, for reading.
    pub fn as_ptr(&self) -> *const c_void {
        std::ptr::with_exposed_provenance(self.borrow_raw(None).raw.address as usize)
    }

    /// The elements of a host tensor, or of any that the host back end has received.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if !self.host_readable || T::DTYPE != self.dtype() {
            return Err(Error::invalid(format!(
                "{self:?} cannot be read as a slice of {}",
                T::DTYPE
            )));
        }
        // SAFETY: it has that many aligned elements, which live as long and are never written.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.meta.len()) })
    }
}

impl Array<Cuda> {
    /// The `CudaSlice` that the array was made from or received into, with no copy. The error is
    /// the array itself, if it is on the host, is of another type, or has a clone.
    pub fn into_cuda_slice<T: Element>(mut self) -> Result<CudaSlice<T>, Self> {
        let (len, dtype) = (self.meta.len(), self.dtype());
        let memory = Arc::get_mut(&mut self.memory).map(|memory| memory as &mut dyn Any);
        let fits = memory.is_some_and(|memory| {
            memory.is::<CudaSlice<T>>()
                || (dtype == T::DTYPE
                    && matches!(memory.downcast_ref(), Some(TensorStorage::Gpu(_))))
        });
        if !fits {
            return Err(self);
        }
        let memory: Arc<dyn Any + Send + Sync> = self.memory;
        let storage = match memory.downcast::<CudaSlice<T>>().map(Arc::into_inner) {
            Ok(Some(slice)) => return Ok(slice),
            Ok(None) => None,
            Err(memory) => memory.downcast().ok().and_then(Arc::into_inner),
        };
        let Some(TensorStorage::Gpu(bytes)) = storage else {
            unreachable!("checked above, and no other has it")
        };
        let stream = bytes.stream().clone();
        // SAFETY: the allocation is of this stream's context and holds that many elements.
        let mut slice = unsafe { stream.upgrade_device_ptr::<T>(bytes.leak(), len) };
        // Lets cudarc order other streams after the receive, as it did for the bytes.
        drop(slice.device_ptr_mut(&stream));
        Ok(slice)
    }
}

impl<B> Read<B> for Array<B> {
    fn borrow_raw<'a>(&'a self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        let mut tensor = self.memory.borrow_raw(stream);
        (tensor.raw.len, tensor.raw.dtype) = (self.meta.len(), self.meta.dtype);
        tensor
    }

    fn erase(&self) -> Erased<'_, B> {
        Erased::Read(self)
    }

    fn describe(&self) -> (usize, DType) {
        (self.meta.len(), self.meta.dtype)
    }
}

impl<B> Clone for Array<B> {
    fn clone(&self) -> Self {
        Self {
            meta: self.meta.clone(),
            memory: self.memory.clone(),
            host_readable: self.host_readable,
        }
    }
}

impl<B> fmt::Debug for Array<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = if self.is_on_host() { "host" } else { "device" };
        write!(f, "a {location} tensor of {:?} {}", self.shape(), self.dtype())
    }
}
