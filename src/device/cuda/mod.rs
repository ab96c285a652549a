//! The CUDA back end.

mod driver;
mod gpu;
mod memory;
mod queue;

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop, sys,
};

use self::driver::Checked;
use super::{Backend, Open, Opened, Shape};
use crate::tensor::{Erased, Lent, Origin, RawTensor, Read, Write};
use crate::{DType, Element, Error, Result};

#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

/// Empty if the crate was built without nvcc.
static IMAGE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The back end for NVIDIA GPUs of compute capability 8.0 and later.
#[derive(Clone, Debug)]
pub struct Cuda {
    context: Arc<CudaContext>,
}

impl Cuda {
    /// The GPU for a [local rank](crate::Group::local_rank): that number modulo the number of
    /// visible GPUs. So ranks share GPUs if there are too few, and a rank that sees one takes it.
    pub fn new(local_rank: usize) -> Result<Self> {
        let count = Self::device_count()?;
        if count == 0 {
            return Err(Error::unsupported("the NVIDIA driver shows no GPU"));
        }
        check_kernels()?;
        Ok(Self { context: CudaContext::new(local_rank % count).checked("open the GPU")? })
    }

    /// The GPU of a context that the caller already has.
    pub fn from_context(context: Arc<CudaContext>) -> Result<Self> {
        driver::probe()?;
        check_kernels()?;
        Ok(Self { context })
    }

    /// How many GPUs are visible. Without a suitable driver this is an error, never a panic.
    pub fn device_count() -> Result<usize> {
        driver::probe()?;
        match CudaContext::device_count() {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => Ok(0),
            count => Ok(count.checked("start the NVIDIA driver")? as usize),
        }
    }

    /// The context, from which to make streams and tensors.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }
}

fn check_kernels() -> Result<()> {
    if IMAGE.0.is_empty() {
        return Err(Error::unsupported(
            "this build has no GPU kernels: build again with nvcc on PATH, or with NVCC or CUDA_HOME set",
        ));
    }
    Ok(())
}

impl Backend for Cuda {}

impl Open for Cuda {
    const SHAPE: Shape = Shape {
        granule: 2 << 20,
        cell_bytes: 4 << 10,
        direct_row_bytes: 2 << 10,
        max_cells: crate::abi::MAX_TILE_SLOTS,
        max_cell_bytes: 1 << 20,
        min_row_bytes: 512,
        target_tiles: 256,
        packet_region_bytes: 4 << 20,
        packet_row_bytes: 256,
        target_packet_tiles: 512,
        message_packets_bytes: 512 << 10,
        max_packet_message: 16 << 10,
    };

    fn open(self) -> Result<Opened> {
        Ok(Opened(Arc::new(gpu::Gpu::load(self.context)?)))
    }
}

/// cudarc keeps track of streams for each context object, not for each GPU.
fn origin(home: &CudaStream, stream: &CudaStream) -> Origin {
    let ordinal = home.context().ordinal();
    match Arc::ptr_eq(home.context(), stream.context()) || ordinal != stream.context().ordinal() {
        true => Origin::Gpu { ordinal },
        false => Origin::Untracked,
    }
}

fn lend<T: Element>(
    (address, guard): (u64, SyncOnDrop<'_>),
    len: usize,
    origin: Origin,
) -> Lent<'_> {
    Lent { _guard: Some(guard), ..Lent::new(RawTensor::plain(address, len, T::DTYPE), origin) }
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Element> Read<Cuda> for $type {
            fn lend<'a>(&'a self, stream: Option<&'a CudaStream>) -> Lent<'a> {
                let home = DeviceSlice::stream(self);
                let shown = stream.unwrap_or(home);
                let mut lent = lend::<T>(self.device_ptr(shown), self.len(), origin(home, shown));
                // With a raw stream the caller orders the slice's uses. The guard would only
                // overwrite cudarc's note of the last reader.
                std::mem::forget(lent._guard.take_if(|_| stream.is_none()));
                lent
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
            fn lend_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> Lent<'a> {
                let Some(stream) = stream else {
                    return Read::<Cuda>::lend(self, None);
                };
                let (len, origin) = (self.len(), origin(DeviceSlice::stream(self), stream));
                lend::<T>(self.device_ptr_mut(stream), len, origin)
            }

            fn erase_mut(&mut self) -> Erased<'_, Cuda> {
                Erased::Write(self)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
