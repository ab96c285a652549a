//! GPU memory that peers can map, and host memory that kernels can reach.
//!
//! The methods of `Pages` and the drops make the context current. For the rest, the caller must.

use rustix_futex_sync::Mutex;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::driver::{Checked, ContextGuard};
use super::stream::GpuStream;
use crate::base::{Error, ErrorContext, ErrorKind, Result};
use crate::device::shared_memory::{self, SharedMemory};
use crate::device::{Pages, Pinned, numa};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(context: &CudaContext) -> sys::CUmemLocation {
    let fields =
        [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, context.cu_device()];
    // SAFETY: the struct is a type and an id in every CUDA version; only the id's name varies.
    unsafe { std::mem::transmute::<[c_int; 2], sys::CUmemLocation>(fields) }
}

/// The properties of GPU memory that has a descriptor.
fn exportable(context: &CudaContext) -> sys::CUmemAllocationProp {
    // SAFETY: zero is valid for every field, and is the default of those not set below.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = DESCRIPTOR;
    properties.location = location(context);
    properties
}

/// Fails unless the GPU can map memory in units of `granule`, which the layouts assume.
pub(super) fn check_granularity(context: &CudaContext, granule: usize) -> Result<()> {
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut unit = 0;
    // SAFETY: writes only `unit`.
    unsafe { sys::cuMemGetAllocationGranularity(&mut unit, &exportable(context), minimum) }
        .checked("ask for the GPU's page size")?;
    if granule.is_multiple_of(unit) {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "this GPU maps memory in units of {unit} bytes, and buffers need units of {granule}"
    )))
}

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`, which the bindings for CUDA 12.0 cannot name.
const HOST_NUMA: c_int = 3;

/// What memory to allocate.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gpu,
    GpuForNics,
    Host,
}

/// A handle to physical memory. A mapping holds its own reference, so this can go once mapped.
struct Physical(sys::CUmemGenericAllocationHandle);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: we own this reference.
        unsafe { sys::cuMemRelease(self.0) };
    }
}

pub(super) fn free_bytes() -> Option<usize> {
    result::mem_get_info().ok().map(|(free, _)| free)
}

pub(super) fn out_of_memory(context: &CudaContext, bytes: usize) -> Error {
    let place =
        format!("GPU {}, which has {} bytes free", context.ordinal(), free_bytes().unwrap_or(0));
    ErrorKind::OutOfMemory { bytes, place }.into()
}

/// A reserved range of GPU addresses, and the parts of it that are mapped.
pub(super) struct GpuPages {
    context: Arc<CudaContext>,
    stream: Arc<GpuStream>,
    pub address: sys::CUdeviceptr,
    bytes: usize,
    /// The GPU's PCI address.
    pci: Option<String>,
    mapped: Mutex<Vec<Range<usize>>>,
}

impl GpuPages {
    pub fn reserve(
        context: &Arc<CudaContext>,
        stream: &Arc<GpuStream>,
        bytes: usize,
        pci: Option<String>,
    ) -> Result<Self> {
        let mut address = 0;
        // SAFETY: writes only `address`.
        unsafe { sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0) }
            .checked("reserve GPU addresses")?;
        Ok(Self {
            context: context.clone(),
            stream: stream.clone(),
            address,
            bytes,
            pci,
            mapped: Mutex::default(),
        })
    }

    fn map(&self, range: &Range<usize>, physical: &Physical) -> Result<sys::CUdeviceptr> {
        assert!(range.end <= self.bytes, "outside the reservation");
        let (start, bytes) = (self.address + range.start as u64, range.len());
        let access = sys::CUmemAccessDesc {
            location: location(&self.context),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the range is ours; the driver checks that it is empty, and the allocation's size.
        unsafe {
            sys::cuMemMap(start, bytes, 0, physical.0, 0).checked("map GPU memory")?;
            self.mapped.lock().push(range.clone());
            sys::cuMemSetAccess(start, bytes, &access, 1).checked("get access to GPU memory")?;
        }
        Ok(start)
    }

    fn allocate(&self, range: Range<usize>, kind: Kind) -> Result<OwnedFd> {
        let _guard = ContextGuard::enter(&self.context)?;
        let mut properties = exportable(&self.context);
        properties.allocFlags.gpuDirectRDMACapable = (kind == Kind::GpuForNics).into();
        let (mut properties, mut handle) = (MaybeUninit::new(properties), 0);
        let properties = properties.as_mut_ptr();
        if kind == Kind::Host {
            let location = [HOST_NUMA, numa::node_of(self.pci.as_deref())];
            // SAFETY: as in `location`. Only the driver reads the struct from here on.
            unsafe { (&raw mut (*properties).location).cast::<[c_int; 2]>().write(location) };
        }
        // SAFETY: writes only `handle`.
        match unsafe { sys::cuMemCreate(&mut handle, range.len(), properties, 0) } {
            other if kind == Kind::Host => other.checked("allocate pinned host memory")?,
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                return Err(out_of_memory(&self.context, range.len()));
            }
            other => other.checked("allocate GPU memory")?,
        }
        let physical = Physical(handle);
        let mut number: c_int = -1;
        // SAFETY: for this handle type the driver writes one new descriptor, which is then ours.
        let descriptor = unsafe {
            sys::cuMemExportToShareableHandle((&raw mut number).cast(), handle, DESCRIPTOR, 0)
                .checked("export GPU memory")?;
            OwnedFd::from_raw_fd(number)
        };
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .context("export GPU memory")?;
        let (start, stream) =
            (self.map(&range, &physical)?, std::ptr::with_exposed_provenance_mut(self.stream.1));
        // SAFETY: just mapped, and finished before it can be released.
        unsafe {
            sys::cuMemsetD8Async(start, 0, range.len(), stream).checked("zero GPU memory")?;
            result::stream::synchronize(stream).checked("zero GPU memory")?;
        }
        Ok(descriptor)
    }

    fn supports(&self, feature: sys::CUdevice_attribute) -> bool {
        self.context.attribute(feature).is_ok_and(|value| value != 0)
    }

    fn dma_buf(&self, range: Range<usize>) -> Option<OwnedFd> {
        let _guard = ContextGuard::enter(&self.context).ok()?;
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let (mut number, start): (c_int, _) = (-1, self.address + range.start as u64);
        // SAFETY: the range is mapped, and of whole pages. The driver writes one new descriptor,
        // which is then ours.
        unsafe {
            sys::cuMemGetHandleForAddressRange(
                (&raw mut number).cast(),
                start,
                range.len(),
                kind,
                0,
            )
            .result()
            .ok()?;
            Some(OwnedFd::from_raw_fd(number))
        }
    }
}

impl Pages for GpuPages {
    fn create(&self, range: Range<usize>) -> Result<OwnedFd> {
        self.allocate(range, Kind::Gpu)
    }

    fn create_on_host(&self, range: Range<usize>) -> Result<OwnedFd> {
        // Past a cgroup's limit the process would be killed, with no error.
        shared_memory::check_available(range.len())?;
        self.allocate(range, Kind::Host)
    }

    fn create_for_nics(&self, range: Range<usize>) -> Result<(OwnedFd, Option<OwnedFd>)> {
        use sys::CUdevice_attribute::*;
        if !self.supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) {
            return Err(Error::unsupported("this GPU has no GPUDirect RDMA"));
        }
        // Without this ordering, a running kernel may not see what has arrived until the CPU has
        // made a CUDA call.
        if !self.supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) {
            return Err(Error::unsupported("this GPU does not order a NIC's writes"));
        }
        let descriptor = self.allocate(range.clone(), Kind::GpuForNics)?;
        Ok((
            descriptor,
            self.supports(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
                .then(|| self.dma_buf(range))
                .flatten(),
        ))
    }

    fn import(&self, range: Range<usize>, descriptor: OwnedFd) -> Result<()> {
        let _guard = ContextGuard::enter(&self.context)?;
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        let mut handle = 0;
        // SAFETY: the driver takes the descriptor in place of a pointer, and writes only `handle`.
        unsafe { sys::cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR) }
            .checked("import a peer's GPU memory")?;
        self.map(&range, &Physical(handle)).map(drop)
    }

    fn release(&self, range: Range<usize>) {
        let (_guard, mut mapped) = (ContextGuard::enter_relaxed(&self.context), self.mapped.lock());
        for known in
            mapped.extract_if(.., |known| known.start < range.end && range.start < known.end)
        {
            // SAFETY: we mapped it, and the caller vouches that no kernel uses it.
            unsafe { sys::cuMemUnmap(self.address + known.start as u64, known.len()) };
        }
    }
}

impl Drop for GpuPages {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.context);
        self.release(0..self.bytes);
        // SAFETY: we reserved the range, and `Device::retire` has waited for its users.
        unsafe { sys::cuMemAddressFree(self.address, self.bytes) };
    }
}

struct Registration {
    context: Arc<CudaContext>,
    memory: Arc<SharedMemory>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.context);
        // SAFETY: we registered it, and `Device::retire` has waited for its users.
        unsafe { sys::cuMemHostUnregister(self.memory.pointer(0, 0).cast()) };
    }
}

pub(super) fn pin(context: &Arc<CudaContext>, memory: &Arc<SharedMemory>) -> Result<Pinned> {
    let start = memory.pointer(0, 0).cast();
    // SAFETY: the registration keeps the memory mapped.
    unsafe { sys::cuMemHostRegister_v2(start, memory.bytes(), sys::CU_MEMHOSTREGISTER_DEVICEMAP) }
        .checked("pin host memory")?;
    let registration = Registration { context: context.clone(), memory: memory.clone() };
    let mut address = 0;
    // SAFETY: writes only `address`.
    unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0) }
        .checked("pin host memory")?;
    Ok(Pinned { address, owner: Arc::new(registration) })
}
