//! Tensors that lie at the same heap offset on every rank.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::base::{Element, Error, ProcessLocal, Result, fork};
use crate::device::{RawTensor, Read, TensorRef, Write};
use crate::memory::PersistentMemory;

/// A tensor at the same heap offset on every rank, from
/// [`ElasticBuffer::alloc`](crate::ElasticBuffer::alloc). It keeps the heap mapped, and dropping it
/// frees its part of the heap.
///
/// Peers can write to it, so it cannot be borrowed as a slice. Use it through the buffer's
/// operations and copies, or by address.
///
/// No operation accepts it in a forked child. On the host back end its address stays valid there,
/// and still refers to the parent's memory.
pub struct Symmetric<T, B> {
    persistent: ProcessLocal<Arc<PersistentMemory>>,
    /// The address of this rank's copy.
    address: u64,
    /// The offset in the heap.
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

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of this rank's copy.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The address in this process of a rank's copy, which kernels, `cudaMemcpy` and `cudaMemset`
    /// can use. It is `None` if that rank is inactive, pinned or proxied. It stays the same when a newcomer
    /// replaces that rank.
    pub fn peer_ptr(&self, rank: usize) -> Option<*mut T> {
        Some(std::ptr::with_exposed_provenance_mut(
            self.persistent.get().ok()?.heap_address(rank)? as usize + self.offset,
        ))
    }

    /// A range of the elements, to be read.
    pub fn slice(&self, range: Range<usize>) -> Result<SymmetricView<'_, T, B>> {
        Ok(SymmetricView(self.part(range)?, self))
    }

    /// A range of the elements, to be written.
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
