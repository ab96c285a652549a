//! cudarc's slices as tensors.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::Cuda;
use super::guard::{Slice, SliceGuard};
use crate::base::{DType, Element};
use crate::device::tensor::{Erased, Origin, RawTensor, Read, TensorRef, Write};

/// Records `stream` as the slice's last writer. Only a use that waits for that event replaces it.
fn record_as_writer<T>(slice: &impl DevicePtrMut<T>, stream: &CudaStream) {
    // SAFETY: the copy is never dropped. cudarc only reads it, to wait for its events and record
    // one, and the address that it gives is not used.
    let mut copy = ManuallyDrop::new(unsafe { std::ptr::read(slice) });
    drop(copy.device_ptr_mut(stream));
}

/// A read-only view does not show the writer's event, so the stream that frees it waits instead.
fn block_alloc_stream<T>(view: &CudaView<'_, T>, stream: &CudaStream) {
    stream.context().record_err(DeviceSlice::stream(view).join(stream));
}

/// cudarc keeps track of streams for each context object, not for each GPU.
fn origin(alloc_stream: &CudaStream, stream: &CudaStream) -> Origin {
    let ordinal = alloc_stream.context().ordinal();
    match Arc::ptr_eq(alloc_stream.context(), stream.context())
        || ordinal != stream.context().ordinal()
    {
        true => Origin::Gpu { ordinal },
        false => Origin::Untracked,
    }
}

fn borrow_raw<T: Element>(
    address: u64,
    len: usize,
    origin: Origin,
    guard: SliceGuard<'_>,
) -> TensorRef<'_> {
    TensorRef {
        _guard: Some(guard),
        ..TensorRef::new(RawTensor::plain(address, len, T::DTYPE), origin)
    }
}

macro_rules! readable {
    ($($type:ty => $keep_until_done:ident),*) => {$(
        impl<T: Element> Slice for $type {
            fn alloc_stream(&self) -> &CudaStream {
                DeviceSlice::stream(self)
            }

            fn keep_until_done(&self, stream: &CudaStream) {
                $keep_until_done(self, stream);
            }
        }

        impl<T: Element> Read<Cuda> for $type {
            fn borrow_raw<'a>(&'a self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
                let shown = stream.unwrap_or(self.alloc_stream());
                let (address, event) = self.device_ptr(shown);
                let mut event = Some(event);
                // With a raw stream the caller orders the slice's uses.
                std::mem::forget(event.take_if(|_| stream.is_none()));
                let guard = SliceGuard { event, read: Some(self) };
                borrow_raw::<T>(address, self.len(), origin(self.alloc_stream(), shown), guard)
            }

            fn erase(&self) -> Erased<'_, Cuda> {
                Erased::Read(self)
            }

            fn describe(&self) -> (usize, DType) {
                (self.len(), T::DTYPE)
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Element> Write<Cuda> for $type {
            fn borrow_raw_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
                let Some(stream) = stream else {
                    return Read::<Cuda>::borrow_raw(self, None);
                };
                let (len, origin) = (self.len(), origin(self.alloc_stream(), stream));
                let (address, event) = self.device_ptr_mut(stream);
                borrow_raw::<T>(address, len, origin, SliceGuard { event: Some(event), read: None })
            }

            fn erase_mut(&mut self) -> Erased<'_, Cuda> {
                Erased::Write(self)
            }
        }
    )*};
}

readable!(
    CudaSlice<T> => record_as_writer,
    CudaView<'_, T> => block_alloc_stream,
    CudaViewMut<'_, T> => record_as_writer
);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
