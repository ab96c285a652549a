//! The test device on a GPU. Its kernels are in `cuda/test_device.cu`.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, result, sys};
use elastic_buffer::{Call, Cuda};

use super::{AnyBackend, CheckResult, NUM_STAMPS, Span, TestDevice};
use crate::harness::error::{Error, Result};

#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);
static IMAGE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/test_device.fatbin")));

const THREADS: usize = 256;
const MAX_BLOCKS: usize = 128;
const POOL_BYTES: usize = 128 << 20;
/// The CPU stays ahead of the stream by between one and two times this many launches. Much further
/// ahead, a launch would block inside the driver, where it could hold up the ranks on other
/// threads.
const LAUNCHES_AHEAD: usize = 64;

pub(crate) struct CudaTestDevice {
    cuda: Cuda,
    stream: Arc<CudaStream>,
    other_stream: Arc<CudaStream>,
    module: sys::CUmodule,
    fill: sys::CUfunction,
    check: sys::CUfunction,
    flip: sys::CUfunction,
    sleep: sys::CUfunction,
    stamp: sys::CUfunction,
    norm: sys::CUfunction,
    stamps: Span,
    memory: RefCell<Vec<sys::CUdeviceptr>>,
    result: Span,
    marker: CudaEvent,
    launches: Cell<usize>,
    capturing: Cell<bool>,
}

fn alloc(bytes: usize) -> Result<Span> {
    // SAFETY: the test device frees the memory when it is dropped, and only spans reach it.
    match unsafe { result::malloc_sync(bytes.max(1)) } {
        // SAFETY: the memory is new, and lasts as long as the test device.
        Ok(address) => Ok(unsafe { Span::new(address as *const u8, bytes, false) }),
        Err(error) => {
            Err(Error::Usage(format!("cannot allocate {bytes} bytes on the GPU: {error}")))
        }
    }
}

/// Fills CUDA's default memory pool once and keeps it filled, as an inference engine does. The
/// tensors of received dictionaries come from it.
fn keep_pool(stream: &Arc<CudaStream>) -> Result<()> {
    let (mut pool, mut most) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: each call gets what it reads or writes, and nothing reads the allocation.
    unsafe {
        if sys::cuDeviceGetDefaultMemPool(&mut pool, stream.context().cu_device()).result().is_ok()
        {
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut most).cast()).result()?;
            drop(stream.alloc::<u8>(POOL_BYTES)?);
        }
    }
    Ok(())
}

impl CudaTestDevice {
    /// The device must stay on this thread, whose CUDA context it sets.
    pub fn new(cuda: Cuda) -> Result<Self> {
        let stream = cuda.context().new_stream()?;
        keep_pool(&stream)?;
        // SAFETY: `Cuda` exists only in builds with nvcc, where the image is a fatbin.
        let module = unsafe { result::module::load_data(IMAGE.0.as_ptr().cast()) }?;
        // SAFETY: the module is loaded.
        let function = |name: &CStr| unsafe { result::module::get_function(module, name.into()) };
        let (result, stamps) = (alloc(size_of::<CheckResult>())?, alloc(8 * NUM_STAMPS)?);
        let device = Self {
            fill: function(c"rig_fill")?,
            check: function(c"rig_check")?,
            flip: function(c"rig_flip")?,
            sleep: function(c"rig_sleep")?,
            stamp: function(c"rig_stamp")?,
            norm: function(c"rig_norm")?,
            other_stream: cuda.context().new_stream()?,
            stamps,
            memory: RefCell::new(vec![result.address, stamps.address]),
            marker: cuda.context().new_event(None)?,
            launches: Cell::new(0),
            capturing: Cell::new(false),
            cuda,
            stream,
            module,
            result,
        };
        device.take_result().map(|_| device)
    }

    fn run<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        threads: usize,
        args: [u64; N],
    ) -> Result<()> {
        self.launch_kernel(kernel, threads, args)?;
        self.pace()
    }

    fn launch_kernel<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        threads: usize,
        args: [u64; N],
    ) -> Result<()> {
        self.launch_grid(
            kernel,
            [threads.div_ceil(THREADS).min(MAX_BLOCKS), threads.min(THREADS)],
            args,
        )
    }

    /// Launches a kernel of `test_device.cu`, all of whose parameters have 64 bits.
    fn launch_grid<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        grid: [usize; 2],
        mut args: [u64; N],
    ) -> Result<()> {
        let [blocks, block] = grid.map(|size| (size as u32, 1, 1));
        let mut pointers = args.each_mut().map(|arg| (&raw mut *arg).cast::<c_void>());
        // SAFETY: each caller gives its kernel's parameters, from spans.
        unsafe {
            result::launch_kernel(kernel, blocks, block, 0, self.stream.cu_stream(), &mut pointers)
        }?;
        Ok(())
    }

    /// Waits for the stream, and reads `N` words.
    fn download<const N: usize>(&self, from: Span) -> Result<[u64; N]> {
        let mut words = [0; N];
        self.stream.synchronize()?;
        // SAFETY: the span holds that many words, and the copy is over before we return.
        unsafe {
            result::memcpy_dtoh_async(
                &mut words,
                from.part(0, 8 * N).address,
                self.stream.cu_stream(),
            )
        }?;
        self.stream.synchronize()?;
        Ok(words)
    }

    fn pace(&self) -> Result<()> {
        if !self.capturing.get()
            && self.launches.replace(self.launches.get() + 1).is_multiple_of(LAUNCHES_AHEAD)
        {
            self.marker.synchronize()?;
            self.marker.record(&self.stream)?;
        }
        Ok(())
    }
}

fn threads_for(span: Span) -> usize {
    THREADS.max(span.bytes / 64)
}

impl TestDevice for CudaTestDevice {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn past_cache_bytes(&self) -> usize {
        128 << 20
    }

    fn backend(&self) -> AnyBackend<'_> {
        AnyBackend::Cuda(self.cuda.clone(), Call::on(&self.stream))
    }

    fn raw_streams(&self) -> Option<[*mut c_void; 2]> {
        Some([&self.stream, &self.other_stream].map(|stream| stream.cu_stream().cast()))
    }

    fn alloc(&self, bytes: usize) -> Result<Span> {
        alloc(bytes).inspect(|span| self.memory.borrow_mut().push(span.address))
    }

    fn upload(&self, to: Span, from: &[u8]) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the span is large enough, and the copy is over before we return.
        unsafe {
            result::memcpy_htod_async(to.part(0, from.len()).address, from, self.stream.cu_stream())
        }?;
        Ok(self.stream.synchronize()?)
    }

    fn fill(&self, to: Span, from: Option<Span>) -> Result<()> {
        let from = from.map_or(0, |from| from.part(0, to.bytes).address);
        self.run(self.fill, threads_for(to), [to.address, from, to.bytes as u64, to.guard as u64])
    }

    fn check(&self, actual: Span, expected: Span, id: usize) -> Result<()> {
        let Span { address, bytes, guard, .. } = actual;
        let args = [
            address,
            expected.part(0, bytes).address,
            bytes as u64,
            guard as u64,
            id as u64,
            self.result.address,
        ];
        self.run(self.check, threads_for(actual), args)
    }

    fn corrupt(&self, span: Span) -> Result<()> {
        self.run(self.flip, 1, [span.part(span.bytes / 2, 1).address])
    }

    fn sleep(&self, cycles: u64) -> Result<()> {
        if cycles == 0 { Ok(()) } else { self.run(self.sleep, 1, [cycles]) }
    }

    fn take_result(&self) -> Result<CheckResult> {
        let result = CheckResult(self.download(self.result)?);
        self.upload(self.result, bytemuck::cast_slice(&CheckResult::CLEAN.0))?;
        Ok(result)
    }

    fn memcpy(&self, to: Span, from: Span) -> Result<()> {
        let from = from.part(0, to.bytes);
        // SAFETY: both spans hold that many bytes.
        Ok(unsafe {
            result::memcpy_dtod_async(to.address, from.address, to.bytes, self.stream.cu_stream())
        }?)
    }

    fn add_and_normalize(
        &self,
        rows: Span,
        residual: Span,
        weight: Span,
        epsilon: f32,
    ) -> Result<()> {
        let (residual, vectors) = (residual.part(0, rows.bytes), weight.bytes / 16);
        let args = [
            rows.address,
            residual.address,
            weight.address,
            vectors as u64,
            epsilon.to_bits().into(),
        ];
        self.launch_grid(self.norm, [rows.bytes / weight.bytes, vectors.next_multiple_of(32)], args)
    }

    fn launch_nothing(&self) -> Result<()> {
        self.launch_kernel(self.sleep, 1, [0])
    }

    fn stamp(&self, index: usize) -> Result<()> {
        self.launch_kernel(self.stamp, 1, [self.stamps.part(8 * index, 8).address])
    }

    fn stamps(&self) -> Result<[u64; NUM_STAMPS]> {
        self.download(self.stamps)
    }

    fn capture(&self, body: &dyn Fn() -> Result<()>) -> Result<Option<CudaGraph>> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        self.capturing.set(true);
        let outcome = body();
        self.capturing.set(false);
        // cudarc requires a flag, and this one does nothing to a graph without allocations.
        let graph = self
            .stream
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        outcome?;
        let graph = graph?;
        graph.iter().try_for_each(CudaGraph::upload)?;
        Ok(graph)
    }

    fn replay(&self, graph: Option<&CudaGraph>, body: &dyn Fn() -> Result<()>) -> Result<()> {
        let Some(graph) = graph else { return body() };
        graph.launch()?;
        self.pace()
    }
}

impl Drop for CudaTestDevice {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: the memory and the module are ours, and the stream is idle.
        unsafe {
            for address in self.memory.take() {
                let _ = result::free_sync(address);
            }
            let _ = result::module::unload(self.module);
        }
    }
}
