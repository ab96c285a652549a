//! The CUDA back end's `Device`: a GPU with the library's kernels loaded.

use rustix_futex_sync::Mutex;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute as DeviceAttribute;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use super::driver::{Checked, ContextGuard};
use super::memory::GpuPages;
use super::module::{Kernels, Module};
use super::stream::{Event, GpuStream};
use super::{Cuda, driver, ipc, memory, module, stream};
use crate::base::{Deadline, Error, ErrorContext, ErrorKind, Result, env};
use crate::device::export::{CallerMemory, Export};
use crate::device::shared_memory::{self, SharedMemory};
use crate::device::storage::TensorStorage;
use crate::device::tensor::{Origin, RawTensor, TensorRef};
use crate::device::{
    Backend, BackendTuning, Description, Device, Grid, Marker, Open, Opened, OwnedStream, Owner,
    Pinned, Reservation, Stream,
};
use crate::protocol::{Kernel, abi};

const CAPTURED: &str = "another thread began a capture on the stream during a call";
const TRAP: &str = "ebuf_trap";
/// How long dropping a buffer waits for the GPU before it leaves the rest to a thread.
const RETIRE_TIMEOUT: Duration = Duration::from_millis(400);

/// The SMs that even the largest budget leaves free, for calls on other channels that a peer may
/// need first.
const SPARE_SMS: usize = 4;

impl Backend for Cuda {}

impl Open for Cuda {
    const TUNING: BackendTuning = BackendTuning {
        granule: 2 << 20,
        cell_bytes: 4 << 10,
        zero_copy_row_bytes: 2 << 10,
        max_cells: abi::MAX_TILE_SLOTS,
        max_cell_bytes: 1 << 20,
        min_row_bytes: 512,
        target_tiles: 256,
        packet_banks_bytes: 4 << 20,
        packet_row_bytes: 256,
        target_packet_tiles: 256,
        message_packets_bytes: 512 << 10,
        max_packet_message: 16 << 10,
        window_slot_bytes: 32 << 10,
        min_chunk_bytes: 4 << 10,
        packet_chunk_bytes: 2 << 10,
    };

    fn open(self) -> Result<Opened> {
        Ok(Opened(Arc::new(Gpu::load(self)?)))
    }
}

struct Gpu {
    context: Arc<CudaContext>,
    description: Description,
    kernels: Arc<Kernels>,
    /// Spare copies of the module of the kernel that traps. `retire` unloads one each time, because
    /// that waits for the GPU.
    traps: Mutex<Vec<Module>>,
    /// Spare events for `launch_uncaptured`. `None` if the driver cannot have a launch record one.
    launch_events: Option<Mutex<Vec<Event>>>,
    stream: Arc<GpuStream>,
    has_several_queues: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: the driver's handles may be used from several threads at once.
unsafe impl Sync for Gpu {}

impl Gpu {
    fn load(Cuda { context }: Cuda) -> Result<Self> {
        let _guard = ContextGuard::enter(&context)?;
        let description = describe(&context)?;
        Ok(Self {
            kernels: Kernels::get_or_load(&context, &description.name)?,
            traps: Mutex::new(vec![load_trap(&context)?, load_trap(&context)?]),
            launch_events: (driver::version()? >= 12030).then(Mutex::default),
            stream: Arc::new(GpuStream::new(&context)?),
            has_several_queues: env::text("CUDA_DEVICE_MAX_CONNECTIONS").as_deref() != Some("1"),
            context,
            description,
        })
    }

    /// Passes `f` a spare trap module, or else a new one, whose loading may wait for the GPU.
    fn with_trap<T>(&self, f: impl FnOnce(Module) -> T) -> Result<T> {
        let _guard = ContextGuard::enter_relaxed(&self.context)?;
        let loaded = self.traps.lock().pop();
        loaded.map_or_else(|| load_trap(&self.context), Ok).map(f)
    }

    /// Ends all work in the context, for good.
    fn trap(&self) -> Result<()> {
        self.with_trap(|module| {
            let (stream, grid) = (GpuStream::new(&self.context)?, Grid::new(1, 1));
            // SAFETY: it takes no arguments, and the stream and the module outlive it.
            unsafe { module.function(TRAP)?.launch(&[], (grid, 1), Stream::raw(stream.1), None) }
        })?
    }

    fn enter(&self) -> Result<ContextGuard> {
        ContextGuard::enter(&self.context)
    }

    fn wrong_device(&self, found: String) -> Error {
        ErrorKind::WrongDevice { found, expected: format!("GPU {}", self.context.ordinal()) }.into()
    }

    fn check_ordinal(&self, what: &str, ordinal: usize) -> Result<()> {
        if ordinal == self.context.ordinal() {
            return Ok(());
        }
        Err(self.wrong_device(format!("the {what} is on GPU {ordinal}")))
    }

    /// Checks with the driver that an address is on this GPU, or is pinned or managed memory.
    fn check_address(&self, address: u64) -> Result<()> {
        use sys::CUpointer_attribute as Attribute;
        let _guard = self.enter()?;
        let (mut kind, mut ordinal, mut managed): (c_uint, c_int, c_uint) = (0, 0, 0);
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values: [*mut c_void; 3] =
            [(&raw mut kind).cast(), (&raw mut ordinal).cast(), (&raw mut managed).cast()];
        // SAFETY: each value has the size of its attribute. An unknown address gives zeros.
        unsafe {
            sys::cuPointerGetAttributes(3, attributes.as_mut_ptr(), values.as_mut_ptr(), address)
        }
        .checked("locate a tensor")?;
        if kind == 0 {
            Err(self
                .wrong_device(format!("the tensor at {address:#x} is not memory that CUDA knows")))
        } else if kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint && managed == 0 {
            self.check_ordinal("tensor", ordinal as usize)
        } else {
            Ok(())
        }
    }
}

fn load_trap(context: &Arc<CudaContext>) -> Result<Module> {
    let module = Module::load(context, module::TRAP).checked("load the kernels")?;
    module.function(TRAP).map(|_| module)
}

fn pci_address(device: sys::CUdevice) -> Option<String> {
    let mut text = [0u8; 32];
    // SAFETY: it writes at most that many bytes.
    unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as _, device) }
        .result()
        .ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().to_lowercase())
}

fn attribute(context: &CudaContext, which: DeviceAttribute) -> Result<c_int, DriverError> {
    // SAFETY: the device is the context's.
    unsafe { result::device::get_attribute(context.cu_device(), which) }
}

fn describe(context: &CudaContext) -> Result<Description> {
    let device = context.cu_device();
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: writes only `uuid`. The first version gives all MIG instances of a GPU the same.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.checked("identify the GPU")?;
    if attribute(context, DeviceAttribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
        == Ok(0)
    {
        return Err(Error::unsupported(
            "the driver has no virtual memory management for this GPU: on a vGPU, turn on unified memory",
        ));
    }
    memory::check_granularity(context, Cuda::TUNING.granule)?;
    let is_coherent =
        DeviceAttribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
    let count = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    let num_sms = attribute(context, count).checked("count the SMs")?;
    Ok(Description {
        name: result::device::get_name(device).checked("name the GPU")?,
        uuid: Some(uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect()),
        num_sms: num_sms as usize,
        pci: pci_address(device),
        is_coherent: attribute(context, is_coherent) == Ok(1),
    })
}

/// Waits for all work in the context. The driver refuses while a thread is capturing a graph, and
/// `deadline` limits only the retries for that.
fn wait_until_idle(context: &Arc<CudaContext>, deadline: Deadline) -> Result<()> {
    let _guard = ContextGuard::enter(context)?;
    loop {
        match result::ctx::synchronize() {
            Err(error)
                if error.0 == sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                    && deadline.remaining().is_some() =>
            {
                std::thread::sleep(RETIRE_TIMEOUT);
            }
            other => return other.checked("wait for the GPU"),
        }
    }
}

fn handle(stream: Stream<'_>) -> sys::CUstream {
    std::ptr::with_exposed_provenance_mut(stream.handle)
}

impl Device for Gpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn origin(&self) -> Origin {
        Origin::Gpu { ordinal: self.context.ordinal() }
    }

    fn allow_table(&self, bytes: usize) -> Result<()> {
        let _guard = self.enter()?;
        self.kernels.allow_table(bytes)
    }

    fn check_available(&self, bytes: usize) -> Result<()> {
        let _guard = self.enter()?;
        // Such a GPU shares the host's memory, and the driver counts the page cache as used.
        if attribute(&self.context, DeviceAttribute::CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1) {
            return shared_memory::check_available(bytes);
        }
        match memory::free_bytes() {
            Some(free) if free < bytes => Err(memory::out_of_memory(&self.context, bytes)),
            _ => Ok(()),
        }
    }

    fn reserve(&self, bytes: usize, _: u128, _: bool) -> Result<Reservation> {
        let _guard = self.enter()?;
        let pages =
            GpuPages::reserve(&self.context, &self.stream, bytes, self.description.pci.clone())?;
        Ok(Reservation { address: pages.address, pages: Arc::new(pages) })
    }

    /// Allocates the way that cudarc would, since the slice's drop frees the memory.
    fn allocate(
        &self,
        bytes: usize,
        stream: Stream<'_>,
        alloc_stream: Option<&Arc<CudaStream>>,
    ) -> Result<TensorStorage> {
        let _guard = self.enter()?;
        let context = stream.cudarc.map_or(&self.context, |stream| stream.context());
        let (alloc_stream, bytes) =
            (alloc_stream.cloned().unwrap_or_else(|| context.default_stream()), bytes.max(1));
        let pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        // SAFETY: the stream is alive, as in `is_capturing`. The slice gets a new allocation of its
        // length, which is written before it is read.
        unsafe {
            let address = match attribute(&self.context, pools).checked("allocate a tensor")? {
                0 => result::malloc_sync(bytes),
                _ => result::malloc_async(handle(stream), bytes),
            };
            match address {
                Err(error) if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    Err(memory::out_of_memory(&self.context, bytes))
                }
                address => Ok(TensorStorage::Gpu(
                    alloc_stream.upgrade_device_ptr(address.checked("allocate a tensor")?, bytes),
                )),
            }
        }
    }

    fn pin(&self, memory: &Arc<SharedMemory>) -> Result<Pinned> {
        let _guard = self.enter()?;
        memory::pin(&self.context, memory)
    }

    fn allocation_of(&self, tensor: RawTensor) -> Option<CallerMemory> {
        let _guard = self.enter().ok()?;
        ipc::allocation_at(&self.context, tensor.address).filter(|found| found.holds(tensor))
    }

    fn export(&self, allocation: CallerMemory) -> Result<Export> {
        let _guard = ContextGuard::enter_relaxed(&self.context)?;
        ipc::export(&self.context, allocation)
    }

    fn import(&self, export: &Export) -> Result<Pinned> {
        let _guard = ContextGuard::enter_relaxed(&self.context)?;
        ipc::import(&self.context, export)
    }

    fn retire(self: Arc<Self>, memory: Vec<Owner>) {
        // Only a wait for the whole device shows that no stream uses the memory, and the device may
        // be busy with another buffer's wait. Unloading a module waits so, even while a graph is
        // being captured. If that fails, a leak is the safe outcome.
        let resources = std::mem::ManuallyDrop::new((memory, self));
        let (done, finished) = mpsc::channel::<()>();
        let thread = std::thread::Builder::new().name("ebuf-retire".into()).spawn(move || {
            let resources = resources;
            match resources.1.with_trap(drop) {
                Ok(()) => drop(std::mem::ManuallyDrop::into_inner(resources)),
                Err(error) => tracing::warn!(%error, "a buffer's memory cannot be freed"),
            }
            drop(done);
        });
        if let Ok(thread) = thread
            && finished.recv_timeout(RETIRE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Disconnected)
        {
            let _ = thread.join();
        }
    }

    /// The driver's wait has no time limit, so it runs on another thread.
    fn quiesce(&self, limit: Duration) -> Result<bool> {
        let (context, (done, finished)) = (self.context.clone(), mpsc::channel());
        let wait = move || {
            let idle = wait_until_idle(&context, Deadline::after(limit));
            let _ = done.send(idle);
        };
        std::thread::Builder::new()
            .name("ebuf-quiesce".into())
            .spawn(wait)
            .context("start a thread")?;
        finished.recv_timeout(limit).map_or(Ok(false), |idle| idle.map(|()| true))
    }

    fn own_stream(&self) -> Stream<'static> {
        Stream::raw(self.stream.1)
    }

    fn new_stream(&self) -> Result<OwnedStream> {
        let _guard = self.enter()?;
        let stream = GpuStream::new(&self.context)?;
        Ok(OwnedStream { handle: stream.1, _owner: Arc::new(stream) })
    }

    fn mark(&self, stream: Stream<'_>) -> Result<Option<Box<dyn Marker>>> {
        let _guard = self.enter()?;
        // SAFETY: as in `is_capturing`.
        Ok(Some(Box::new(unsafe { Event::record(&self.context, handle(stream)) }?)))
    }

    fn is_idle(&self, stream: Stream<'_>) -> Result<bool> {
        let _guard = self.enter()?;
        // SAFETY: as in `is_capturing`.
        stream::is_complete(unsafe { sys::cuStreamQuery(handle(stream)) })
    }

    fn is_capturing(&self, stream: Stream<'_>) -> Result<bool> {
        if let Some(stream) = stream.cudarc {
            self.check_ordinal("stream", stream.context().ordinal())?;
        }
        let _guard = self.enter()?;
        // SAFETY: the stream is alive: cudarc holds it, or `Call::on_raw`'s caller vouched for it.
        let status =
            unsafe { result::stream::is_capturing(handle(stream)) }.checked("use the stream")?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn stream_id(&self, stream: Stream<'_>) -> Option<u64> {
        let (_guard, mut id) = (self.enter().ok()?, 0);
        // SAFETY: as in `is_capturing`, and it writes only `id`.
        unsafe { sys::cuStreamGetId(handle(stream), &mut id) }.result().ok().map(|()| id)
    }

    fn check_tensor(&self, tensor: &TensorRef<'_>, capturing: bool) -> Result<()> {
        match tensor.origin {
            Origin::Gpu { ordinal } => self.check_ordinal("tensor", ordinal),
            Origin::Untracked => Err(Error::invalid(
                "the slice and the stream are of different CudaContext objects, so cudarc would \
                 not wait for this call before it frees the slice: make both from one",
            )),
            Origin::Unknown if tensor.raw.on_device => Ok(()),
            // What a graph allocates has no memory behind it until the graph runs.
            Origin::Unknown if capturing => Ok(()),
            Origin::Unknown | Origin::Host => self.check_address(tensor.raw.address),
        }
    }

    fn max_blocks(&self) -> usize {
        self.description.num_sms.saturating_sub(SPARE_SMS).max(1)
    }

    fn inline_bytes(&self) -> [usize; 2] {
        [Cuda::TUNING.max_packet_message, 128 << 10]
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        args: &[u8],
        grid: Grid,
        stream: Stream<'_>,
    ) -> Result<()> {
        let _guard = self.enter()?;
        let grid = (grid, self.max_blocks());
        // SAFETY: the caller's contract.
        unsafe { self.kernels.functions[kernel.index()].launch(args, grid, stream, None) }
    }

    /// Only an event that the launch itself records can tell whether it was captured.
    unsafe fn launch_uncaptured(
        &self,
        kernel: Kernel,
        args: &[u8],
        grid: Grid,
        stream: Stream<'_>,
    ) -> Result<()> {
        use sys::CUresult::*;
        let _guard = ContextGuard::enter_relaxed(&self.context)?;
        let (function, grid) = (&self.kernels.functions[kernel.index()], (grid, self.max_blocks()));
        let spare = |events: &Mutex<Vec<_>>| {
            events.lock().pop().map_or_else(|| Event::new(&self.context), Ok)
        };
        let event = self.launch_events.as_ref().map(spare).transpose()?;
        // SAFETY: the caller's contract.
        unsafe { function.launch(args, grid, stream, event.as_ref()) }?;
        // SAFETY: as in `is_capturing`.
        let query_stream = || unsafe { sys::cuStreamQuery(handle(stream)) };
        match event.as_ref().map_or_else(query_stream, Event::query) {
            CUDA_SUCCESS | CUDA_ERROR_NOT_READY => {
                self.launch_events
                    .iter()
                    .zip(event)
                    .for_each(|(all, event)| all.lock().push(event));
                return Ok(());
            }
            // The capture is still under way, and the query has invalidated it.
            CUDA_ERROR_CAPTURED_EVENT
            | CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
            | CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {}
            // The capture has ended, so there is a graph that could outlive the tensors.
            CUDA_ERROR_INVALID_VALUE => {
                tracing::error!("{CAPTURED}, so all work on the GPU is stopped");
                self.trap()?;
            }
            other => return other.checked("launch a kernel"),
        }
        Err(Error::invalid(CAPTURED))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Stream<'_>) -> Result<()> {
        // A copy of pageable memory waits inside the driver, where it could hold up other threads.
        self.synchronize(stream)?;
        // SAFETY: the caller's contract, and the copy is over before we return.
        unsafe { self.queue_copy(to, from, bytes, stream) }?;
        self.synchronize(stream)
    }

    unsafe fn queue_copy(
        &self,
        to: u64,
        from: u64,
        bytes: usize,
        stream: Stream<'_>,
    ) -> Result<()> {
        let _guard = self.enter()?;
        // SAFETY: the caller's contract.
        unsafe { sys::cuMemcpyAsync(to, from, bytes, handle(stream)) }.checked("copy memory")
    }

    /// With one hardware queue, a stream that waits would hold up all others.
    fn parks_receives(&self) -> bool {
        self.has_several_queues
    }

    unsafe fn queue_wait_for_zero(&self, address: u64, stream: Stream<'_>) -> Result<()> {
        let _guard = self.enter()?;
        let equals = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as c_uint;
        // SAFETY: the caller's contract.
        unsafe { sys::cuStreamWaitValue32_v2(handle(stream), address, 0, equals) }
            .checked("make a stream wait")
    }

    fn synchronize(&self, stream: Stream<'_>) -> Result<()> {
        let _guard = self.enter()?;
        // SAFETY: as in `is_capturing`.
        unsafe { result::stream::synchronize(handle(stream)) }.checked("wait for the stream")
    }
}
