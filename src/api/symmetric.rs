//! Tensors that lie at the same place on every rank.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::base::{Element, Error, ProcessLocal, Result, fork};
use crate::device::{RawTensor, Read, TensorRef, Write};
use crate::memory::PersistentMemory;

/// A tensor from [`ElasticBuffer::alloc`](crate::ElasticBuffer::alloc). It keeps the
/// heap mapped, and dropping it frees its place.
///
/// Peers can write it, so it is never a slice. Reach it through the buffer's operations and
/// copies, or by address.
///
/// No operation takes it in a forked child. On the host back end its address stays good there, and
/// still is the parent's memory.
pub struct Symmetric<T, B> {
    persistent: ProcessLocal<Arc<PersistentMemory>>,
    /// Of this rank's copy, and its place in the heap.
    address: u64,
    offset: usize,
    len: usize,
    marker: PhantomData<(T, B)>,
}

/// Part of a [`Symmetric`] tensor, to be read.
pub struct SymmetricView<'a, T, B>(RawTensor, &'a Symmetric<T, B>);

/// Part of a [`Symmetric`] tensor, to be written.
pub struct SymmetricViewMut<'a, T, B>(RawTensor, &'a mut Symmetric<T, B>);

impl<T: Element, B> Symmetric<T, B> {
    pub(crate) fn new(persistent: Arc<PersistentMemory>, offset: usize, len: usize) -> Self {
        let address = persistent.heap_address(persistent.rank).unwrap_or(0) + offset as u64;
        fork::keep_mapped(address as usize);
        Self {
            persistent: ProcessLocal::new(persistent),
            address,
            offset,
            len,
            marker: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of this rank's copy.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The address here of a rank's copy, which kernels, `cudaMemcpy` and `cudaMemset` can use.
    /// `None` if that rank is inactive or proxied. It is the same for each rank that the place has.
    pub fn peer_ptr(&self, rank: usize) -> Option<*mut T> {
        Some(std::ptr::with_exposed_provenance_mut(
            self.persistent.get().ok()?.heap_address(rank)? as usize + self.offset,
        ))
    }

    /// Some of the elements.
    pub fn slice(&self, range: Range<usize>) -> Result<SymmetricView<'_, T, B>> {
        Ok(SymmetricView(self.part(range)?, self))
    }

    /// Some of the elements, to be written.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Result<SymmetricViewMut<'_, T, B>> {
        Ok(SymmetricViewMut(self.part(range)?, self))
    }

    fn whole(&self) -> RawTensor {
        RawTensor::plain(self.address, self.len, T::DTYPE).symmetric()
    }

    fn part(&self, range: Range<usize>) -> Result<RawTensor> {
        if range.start > range.end || range.end > self.len {
            let reason = format!("{range:?} is not within a tensor of {} elements", self.len);
            return Err(Error::invalid(reason).on(self.persistent.rank));
        }
        let whole = self.whole();
        Ok(RawTensor {
            address: whole.address + (range.start * size_of::<T>()) as u64,
            len: range.len(),
            ..whole
        })
    }
}

impl<T, B> Drop for Symmetric<T, B> {
    fn drop(&mut self) {
        if let Ok(persistent) = self.persistent.get() {
            persistent.heap.free(self.offset);
        }
    }
}

impl<T: Element, B> fmt::Debug for Symmetric<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Symmetric").field(&self.whole()).finish()
    }
}

impl<T, B> fmt::Debug for SymmetricView<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SymmetricView").field(&self.0).finish()
    }
}

impl<T, B> fmt::Debug for SymmetricViewMut<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SymmetricViewMut").field(&self.0).finish()
    }
}

impl<T: Element, B> Read<B> for Symmetric<T, B> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        self.persistent.borrow_raw(self.whole())
    }
}

impl<T: Element, B> Write<B> for Symmetric<T, B> {
    fn borrow_raw_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        self.borrow_raw(stream)
    }
}

impl<T, B> Read<B> for SymmetricView<'_, T, B> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        self.1.persistent.borrow_raw(self.0)
    }
}

impl<T, B> Read<B> for SymmetricViewMut<'_, T, B> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        self.1.persistent.borrow_raw(self.0)
    }
}

impl<T, B> Write<B> for SymmetricViewMut<'_, T, B> {
    fn borrow_raw_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        self.borrow_raw(stream)
    }
}
