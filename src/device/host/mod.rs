//! The host back end: shared memory, and kernels that run on the calling thread.

#[cfg(feature = "unstable")]
pub(crate) mod coop_order;
mod ffi;
#[cfg(feature = "unstable")]
pub(crate) mod graph;
mod pages;

use rustix_futex_sync::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::CudaStream;

use self::pages::{Alias, HostPages};
use super::export::{AddressSpace, CallerMemory, Export};
use super::shared_memory::SharedMemory;
use super::storage::TensorStorage;
use super::tensor::{Origin, RawTensor, Read, TensorRef, Write};
use super::{
    Backend, BackendTuning, Description, Device, Grid, Marker, Open, Opened, OwnedStream, Owner,
    Pinned, Reservation, Stream, shared_memory,
};
use crate::base::{Element, Error, ErrorKind, Process, Result, thread_id};
use crate::protocol::Kernel;

#[cfg(feature = "unstable")]
pub use {coop_order::CoopOrder, graph::HostGraph};

/// The back end for machines without a GPU. It runs the same kernel source in shared memory.
///
/// Every call does its work before it returns. Ranks that are threads and were built from clones
/// of one `Host` share their mappings, so there a replaced rank's symmetric tensors have new
/// addresses.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// The reservations of the ranks in this process, by the name given to `Device::reserve`.
    regions: Arc<Mutex<HashMap<u128, Weak<HostPages>>>>,
    process: Process,
    #[cfg(feature = "unstable")]
    coop_order: Option<CoopOrder>,
}

impl Host {
    /// The host back end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs each kernel as several coops, in this order.
    #[cfg(feature = "unstable")]
    #[must_use]
    pub fn coop_order(self, order: CoopOrder) -> Self {
        Self { coop_order: Some(order), ..self }
    }
}

/// Stands for a stream on the [`Host`] back end, where calls run at once.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostStream {}

impl HostStream {
    /// A stream.
    pub fn new() -> Self {
        Self {}
    }
}

#[cfg(feature = "unstable")]
impl Host {
    /// For this project's mock of the CUDA driver: runs a kernel on the calling thread.
    ///
    /// # Safety
    /// The library has launched the kernel of this symbol, with these arguments.
    pub unsafe fn run_kernel(symbol: &str, args: *const u8) {
        // SAFETY: the caller's contract.
        unsafe { ffi::run_coop(ffi::find_kernel(symbol), args, 0, 1) }
    }
}

impl Backend for Host {}

impl Open for Host {
    const TUNING: BackendTuning = BackendTuning {
        granule: 64 << 10, // the largest page of any host
        cell_bytes: 128 << 10,
        zero_copy_row_bytes: 256 << 10,
        max_cells: 4, // which stay in a core's cache
        max_cell_bytes: 128 << 10,
        min_row_bytes: 256,
        target_tiles: 1,
        packet_banks_bytes: 32 << 10,
        packet_row_bytes: 64,
        target_packet_tiles: 4,
        message_packets_bytes: 16 << 10,
        max_packet_message: 64,
        window_slot_bytes: 128 << 10,
        min_chunk_bytes: 64 << 10,
        packet_chunk_bytes: 64,
    };

    fn open(mut self) -> Result<Opened> {
        if !self.process.is_current() {
            // One of the parent's threads may have held the lock at the fork.
            (self.regions, self.process) = Default::default();
        }
        let find = |kernel: Kernel| match ffi::find_kernel(&kernel.symbol()) {
            usize::MAX => Err(Error::system("find a kernel", kernel.symbol())),
            number => Ok(number),
        };
        let kernels = Kernel::all().map(find).collect::<Result<_>>()?;
        let description = Description {
            name: "host memory".into(),
            uuid: None,
            num_sms: 1,
            pci: None,
            is_coherent: false,
        };
        Ok(Opened(Arc::new(HostDevice { host: self, kernels, description })))
    }
}

struct HostDevice {
    host: Host,
    kernels: Vec<usize>,
    description: Description,
}

impl Device for HostDevice {
    fn description(&self) -> &Description {
        &self.description
    }

    fn origin(&self) -> Origin {
        Origin::Host
    }

    fn check_available(&self, bytes: usize) -> Result<()> {
        shared_memory::check_available(bytes)
    }

    fn reserve(&self, bytes: usize, name: u128, ours: bool) -> Result<Reservation> {
        let mut regions = self.host.regions.lock();
        regions.retain(|_, pages| pages.strong_count() > 0);
        if let Some(pages) = regions.get(&name).and_then(Weak::upgrade) {
            return Ok(Reservation {
                address: pages.address as u64,
                pages: Arc::new(Alias(pages)),
            });
        }
        let pages = Arc::new(HostPages::reserve(bytes)?);
        regions.extend(ours.then(|| (name, Arc::downgrade(&pages))));
        Ok(Reservation { address: pages.address as u64, pages })
    }

    fn allocate(
        &self,
        bytes: usize,
        _: Stream<'_>,
        _: Option<&Arc<CudaStream>>,
    ) -> Result<TensorStorage> {
        TensorStorage::on_host(bytes)
    }

    fn pin(&self, memory: &Arc<SharedMemory>) -> Result<Pinned> {
        Ok(Pinned { address: memory.address(), owner: memory.clone() })
    }

    fn allocation_of(&self, tensor: RawTensor) -> Option<CallerMemory> {
        Some(CallerMemory { address: tensor.address, bytes: tensor.bytes(), id: 0 })
    }

    fn export(&self, allocation: CallerMemory) -> Result<Export> {
        Ok(Export { allocation, space: AddressSpace::of(0), handle: Vec::new() })
    }

    fn import(&self, export: &Export) -> Result<Pinned> {
        let foreign = || Error::unsupported("another process's host memory cannot be mapped");
        export.within(AddressSpace::of(0)).ok_or_else(foreign)
    }

    fn retire(self: Arc<Self>, memory: Vec<Owner>) {
        drop(memory); // a running kernel's caller would still hold it
    }

    fn quiesce(&self, _: Duration) -> Result<bool> {
        Ok(true)
    }

    fn own_stream(&self) -> Stream<'static> {
        Stream::raw(0)
    }

    fn new_stream(&self) -> Result<OwnedStream> {
        Ok(OwnedStream { handle: 0, _owner: Arc::new(()) })
    }

    fn mark(&self, _: Stream<'_>) -> Result<Option<Box<dyn Marker>>> {
        Ok(None)
    }

    fn is_idle(&self, _: Stream<'_>) -> Result<bool> {
        Ok(true)
    }

    fn is_capturing(&self, _: Stream<'_>) -> Result<bool> {
        #[cfg(feature = "unstable")]
        if HostGraph::is_capturing() {
            return Ok(true);
        }
        Ok(false)
    }

    fn stream_id(&self, _: Stream<'_>) -> Option<u64> {
        Some(thread_id())
    }

    fn check_tensor(&self, tensor: &TensorRef<'_>, _: bool) -> Result<()> {
        let Origin::Gpu { ordinal } = tensor.origin else {
            return Ok(());
        };
        let found = format!("the tensor is on GPU {ordinal}");
        Err(ErrorKind::WrongDevice { found, expected: "the host".into() }.into())
    }

    /// Only a test's `CoopOrder` runs more than one.
    fn max_blocks(&self) -> usize {
        8
    }

    fn inline_bytes(&self) -> [usize; 2] {
        #[cfg(feature = "unstable")]
        if self.host.coop_order.is_some() {
            return CoopOrder::INLINE_BYTES;
        }
        [usize::MAX; 2]
    }

    #[cfg_attr(not(feature = "unstable"), expect(unused_variables))]
    unsafe fn launch(&self, kernel: Kernel, args: &[u8], grid: Grid, _: Stream<'_>) -> Result<()> {
        let kernel = self.kernels[kernel.index()];
        #[cfg(feature = "unstable")]
        if HostGraph::is_capturing() {
            // SAFETY: as for `run` below, and whoever allowed the capture vouches for the replays.
            HostGraph::record(args, move |args| unsafe { ffi::run_coop(kernel, args, 0, 1) });
            return Ok(());
        }
        // SAFETY: the number is from `find_kernel`, and the caller vouches for `args`.
        let run = |index, count| unsafe { ffi::run_coop(kernel, args.as_ptr(), index, count) };
        #[cfg(feature = "unstable")]
        if let Some(order) = &self.host.coop_order {
            order.run(grid.coops.min(grid.num_sms) as u32, run);
            return Ok(());
        }
        run(0, 1);
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, _: Stream<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { copy_bytes(to, from, bytes) };
        Ok(())
    }

    unsafe fn queue_copy(
        &self,
        to: u64,
        from: u64,
        bytes: usize,
        stream: Stream<'_>,
    ) -> Result<()> {
        #[cfg(feature = "unstable")]
        if HostGraph::is_capturing() {
            // SAFETY: whoever allowed the capture vouches for the replays.
            HostGraph::record(&[], move |_| unsafe { copy_bytes(to, from, bytes) });
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { self.copy(to, from, bytes, stream) }
    }

    fn synchronize(&self, _: Stream<'_>) -> Result<()> {
        Ok(())
    }
}

/// # Safety
/// Both ranges are valid, and do not overlap.
unsafe fn copy_bytes(to: u64, from: u64, bytes: usize) {
    let from = std::ptr::with_exposed_provenance::<u8>(from as usize);
    // SAFETY: the caller's contract.
    unsafe {
        from.copy_to_nonoverlapping(std::ptr::with_exposed_provenance_mut(to as usize), bytes)
    }
}

macro_rules! host_tensors {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<T: Element, $($generics)*> Read<Host> for $type {
            fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
                TensorRef::new(RawTensor::of_host(&self[..]), Origin::Host)
            }
        }

        impl<T: Element, $($generics)*> Write<Host> for $type {
            fn borrow_raw_mut<'a>(&'a mut self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
                TensorRef::new(RawTensor::of_host(&raw mut self[..]), Origin::Host)
            }
        }
    )*};
}

host_tensors! {
    [] [T];
    [] Vec<T>;
    [const N: usize] [T; N];
}
