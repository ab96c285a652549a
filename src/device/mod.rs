//! The two back ends: memory, streams and launches. Arguments are checked above this layer.

mod cgroup;
mod cuda;
mod export;
mod host;
mod mapping;
mod numa;
mod shared_memory;
mod storage;
mod tensor;

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use serde::{Deserialize, Serialize};

pub use self::cuda::Cuda;
pub(crate) use self::export::{CallerMemory, Export};
#[cfg(feature = "unstable")]
pub use self::host::coop_order::CoopOrder;
#[cfg(feature = "unstable")]
pub use self::host::graph::HostGraph;
pub use self::host::{Host, HostStream};
pub(crate) use self::mapping::{Owner, Pages, Pinned, Reservation};
pub(crate) use self::numa::NearGpu;
pub(crate) use self::shared_memory::SharedMemory;
pub(crate) use self::storage::TensorStorage;
pub(crate) use self::tensor::{Erased, Origin, Read, TensorRef, Write};
pub use self::tensor::{RawTensor, Tensor, TensorMut};
use crate::base::{Error, Result};
use crate::protocol::Kernel;

/// Where a buffer lives and its kernels run: [`Cuda`] or [`Host`].
pub trait Backend: Open + Send + Sync + 'static {}

/// Opens a back end. This trait cannot be named outside the crate, which seals [`Backend`].
pub trait Open {
    #[doc(hidden)]
    const TUNING: BackendTuning;

    /// Loads every kernel.
    #[doc(hidden)]
    fn open(self) -> Result<Opened>;
}

pub struct Opened(pub(crate) Arc<dyn Device>);

/// The sizes that suit a back end. They are part of the protocol, so no setting changes them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendTuning {
    /// The unit in which memory is mapped. Regions are multiples of it.
    pub(crate) granule: usize,
    /// The size of a workspace cell, which holds a row of a tile: enough to keep one coop busy.
    pub(crate) cell_bytes: usize,
    /// The size of a row of a zero-copy tile, which costs no signals.
    pub(crate) zero_copy_row_bytes: usize,
    /// The most cells that a peer's part of the workspace has, and the most bytes of each.
    pub(crate) max_cells: usize,
    pub(crate) max_cell_bytes: usize,
    /// The shortest row that is worth a coop and its signals.
    pub(crate) min_row_bytes: usize,
    /// How many tiles a tensor should give, to occupy a typical SM budget.
    pub(crate) target_tiles: usize,
    /// The collectives' packets: the bytes of one bank, summed over every rank's part.
    pub(crate) packet_banks_bytes: usize,
    /// The least that a coop takes of a row of packets.
    pub(crate) packet_row_bytes: usize,
    /// How many tiles a tensor should give when it goes as packets.
    pub(crate) target_packet_tiles: usize,
    /// The pipeline's packets: their bytes for all peers together, and the largest message.
    pub(crate) message_packets_bytes: usize,
    pub(crate) max_packet_message: usize,
    /// The least bytes of a window's slot with its packets, unless the window is very small.
    pub(crate) window_slot_bytes: usize,
    /// The shortest chunk of a message through a window, and the chunk of one that goes as packets.
    pub(crate) min_chunk_bytes: usize,
    pub(crate) packet_chunk_bytes: usize,
}

/// A stream, as a call received it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream<'a> {
    pub handle: usize,
    /// Present if the caller passed a cudarc stream, and not a raw handle.
    pub cudarc: Option<&'a CudaStream>,
}

impl<'a> Stream<'a> {
    pub fn raw(handle: usize) -> Self {
        Self { handle, cudarc: None }
    }

    pub fn of(stream: &'a CudaStream) -> Self {
        Self { handle: stream.cu_stream().expose_provenance(), cudarc: Some(stream) }
    }
}

/// A stream that the library created, and destroys when this is dropped.
pub(crate) struct OwnedStream {
    pub handle: usize,
    pub _owner: Owner,
}

/// A point in a stream's work, such as a CUDA event.
pub(crate) trait Marker: Send + Sync {
    fn is_reached(&self) -> Result<bool>;

    /// Makes the stream's later work wait for this point, without an SM.
    fn precede(&self, stream: Stream<'_>) -> Result<()>;
}

/// The size of a launch: how many coops could work on the kernel, and how many SMs they may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub coops: usize,
    pub num_sms: usize,
    /// If not 0, the shared memory that each block gets for a large buffer's table of peers.
    pub table_bytes: usize,
}

impl Grid {
    pub const fn new(coops: usize, num_sms: usize) -> Self {
        Self { coops, num_sms, table_bytes: 0 }
    }
}

/// What identifies a device, to peers and in reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    pub name: String,
    /// A GPU's UUID, which is the same in every process, whatever it can see.
    pub uuid: Option<String>,
    pub num_sms: usize,
    /// A GPU's PCI address, as sysfs writes it.
    pub pci: Option<String>,
    /// The GPU hangs on its CPU by a coherent link, as on Grace, and not on a PCIe root.
    pub is_coherent: bool,
}

/// An opened back end: one GPU with the kernels loaded, or the CPU.
///
/// Set-up gets memory with `reserve`, `pin` and `import`. A call checks its stream and tensors with
/// `is_capturing` and `check_tensor`, and then launches. Memory that kernels may still be using
/// goes back through `retire`.
pub(crate) trait Device: Send + Sync {
    fn description(&self) -> &Description;

    /// Where this device's memory is.
    fn origin(&self) -> Origin;

    /// Fails at once if `bytes` more cannot be allocated.
    fn check_available(&self, bytes: usize) -> Result<()>;

    /// Lets later launches have a [`Grid::table_bytes`] of up to `bytes`.
    fn allow_table(&self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Reserves addresses for one rank's region. All ranks pass the same `name`, which is unique to
    /// the region, and its owner (`ours`) calls first.
    fn reserve(&self, bytes: usize, name: u128, ours: bool) -> Result<Reservation>;

    /// Allocates a tensor that is usable in the order of `stream`, and freed on `alloc_stream`.
    fn allocate(
        &self,
        bytes: usize,
        stream: Stream<'_>,
        alloc_stream: Option<&Arc<CudaStream>>,
    ) -> Result<TensorStorage>;

    /// Lets kernels reach host memory.
    fn pin(&self, memory: &Arc<SharedMemory>) -> Result<Pinned>;

    /// The caller's allocation in which a tensor lies, if that can be exported.
    fn allocation_of(&self, tensor: RawTensor) -> Option<CallerMemory>;

    /// Describes an allocation of the caller's so that a peer can `import` it.
    fn export(&self, allocation: CallerMemory) -> Result<Export>;

    fn import(&self, export: &Export) -> Result<Pinned>;

    /// Drops `memory` once no kernel can be using it. Returns within a fraction of a second.
    fn retire(self: Arc<Self>, memory: Vec<Owner>);

    /// Waits until no kernel is queued or running, on any stream. False if that took too long.
    fn quiesce(&self, limit: Duration) -> Result<bool>;

    /// A stream of the buffer's own, for set-up.
    fn own_stream(&self) -> Stream<'static>;

    fn new_stream(&self) -> Result<OwnedStream>;

    /// Marks the end of the stream's work so far. `None` on a back end where that has always run.
    fn mark(&self, stream: Stream<'_>) -> Result<Option<Box<dyn Marker>>>;

    fn is_idle(&self, stream: Stream<'_>) -> Result<bool>;

    /// Checks that the stream is of this device, and says whether it is capturing a graph.
    fn is_capturing(&self, stream: Stream<'_>) -> Result<bool>;

    /// The number by which profilers know a stream. The stream must not be capturing.
    fn stream_id(&self, stream: Stream<'_>) -> Option<u64>;

    /// Checks that kernels of this device can use the tensor, which is not empty.
    fn check_tensor(&self, tensor: &TensorRef<'_>, capturing: bool) -> Result<()>;

    /// The most blocks that a kernel gets, whatever its budget.
    fn max_blocks(&self) -> usize;

    /// The largest messages that the coop that waited for one should copy: alone, and with the rest
    /// of its block.
    fn inline_bytes(&self) -> [usize; 2];

    /// # Safety
    /// `args` is the kernel's argument struct, aligned, and every address in it stays valid for
    /// the kernel's accesses until it has run.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        args: &[u8],
        grid: Grid,
        stream: Stream<'_>,
    ) -> Result<()>;

    /// Like `launch`, for a stream on which another thread may have begun a capture since it was
    /// checked. In that case this fails, and no graph with the kernel in it can ever run.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn launch_uncaptured(
        &self,
        kernel: Kernel,
        args: &[u8],
        grid: Grid,
        stream: Stream<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.launch(kernel, args, grid, stream) }
    }

    /// Copies between any two of host and device memory, in stream order, and waits for the end.
    ///
    /// # Safety
    /// Both ranges are valid, and do not overlap.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Stream<'_>) -> Result<()>;

    /// Queues a copy between addresses of the device, for its copy engines.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has run, and do not overlap.
    unsafe fn queue_copy(&self, to: u64, from: u64, bytes: usize, stream: Stream<'_>)
    -> Result<()>;

    /// Whether a receive may wait by `queue_wait_for_zero`.
    fn parks_receives(&self) -> bool {
        false
    }

    /// Makes the stream's later work wait, without an SM, until 32 bits of pinned memory are 0.
    ///
    /// # Safety
    /// The word stays valid until the wait is over, in any graph that has captured it too.
    unsafe fn queue_wait_for_zero(&self, _address: u64, _: Stream<'_>) -> Result<()> {
        Err(Error::unsupported("this back end's streams cannot wait for a word"))
    }

    fn synchronize(&self, stream: Stream<'_>) -> Result<()>;
}
