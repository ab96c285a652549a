//! Runs a job of thread ranks on either back end.

use std::cell::Cell;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DevicePtr, result, sys};
use elastic_buffer::*;

/// Makes `host::name` and `gpu::name` of each generic test.
macro_rules! on_both_back_ends {
    ($($name:ident),* $(,)?) => {
        mod host {
            $(#[test] fn $name() { super::$name::<elastic_buffer::Host>() })*
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $name() { super::$name::<elastic_buffer::Cuda>() })*
        }
    };
}

/// Asserts that a result is an error of this kind, and gives the error.
macro_rules! assert_kind {
    ($result:expr, $($kind:tt)+) => {{
        let error = $result.map(drop).expect_err("the call should fail");
        assert!(matches!(error.kind(), elastic_buffer::ErrorKind::$($kind)+), "{error:?}: {error}");
        error
    }};
}

pub const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::Auto,
    Algorithm::OneShotPull,
    Algorithm::OneShotPush,
    Algorithm::TwoShotPull,
    Algorithm::TwoShotPush,
];
pub const PUSH_ALGORITHMS: [Algorithm; 3] =
    [Algorithm::Auto, Algorithm::OneShotPush, Algorithm::TwoShotPush];
pub const TRANSPORTS: [Transport; 2] = [Transport::Auto, Transport::Proxy];
const ARENA: usize = 256 << 20;

pub fn algorithms(transport: Transport) -> &'static [Algorithm] {
    if transport == Transport::Auto { &ALGORITHMS } else { &PUSH_ALGORITHMS }
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// The first value that `attempt` gives.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(15), "it never happened");
        pause(5);
    }
}

/// What the tests need of a back end.
pub trait Target: Backend + Clone {
    type Stream: Send + Sync;
    type Tensor<T: Element>: TensorMut<Self> + ?Sized + Send + Sync + 'static;

    fn for_ranks(num_ranks: usize) -> Vec<Self>;
    fn stream(&self) -> Self::Stream;
    fn call(stream: &Self::Stream) -> Call<'_, Self>;
    fn address<T: Element>(tensor: &Self::Tensor<T>) -> *mut T;
    /// A GPU's tensors are cut from memory taken beforehand, since the driver's allocators may
    /// wait for other ranks' kernels.
    fn arena(&self) -> u64;
    fn free_arena(arena: u64);
    fn tensor<T: Element>(stream: &Self::Stream, at: u64, values: &[T]) -> Box<Self::Tensor<T>>;
    /// Captures `body`, and returns a function that launches the graph.
    fn capture(stream: &Self::Stream, body: impl FnOnce()) -> Box<dyn Fn()>;
    fn prepare_for_graphs(&self) {}
}

impl Target for Host {
    type Stream = HostStream;
    type Tensor<T: Element> = [T];

    fn for_ranks(num_ranks: usize) -> Vec<Self> {
        vec![Host::new(); num_ranks]
    }
    fn stream(&self) -> HostStream {
        HostStream::new()
    }
    fn call(stream: &HostStream) -> Call<'_, Self> {
        stream.into()
    }
    fn address<T: Element>(tensor: &[T]) -> *mut T {
        tensor.as_ptr().cast_mut()
    }
    fn arena(&self) -> u64 {
        0
    }
    fn free_arena(_: u64) {}
    fn tensor<T: Element>(_: &HostStream, _: u64, values: &[T]) -> Box<[T]> {
        values.into()
    }

    fn capture(_: &HostStream, body: impl FnOnce()) -> Box<dyn Fn()> {
        let graph = HostGraph::capture(body);
        Box::new(move || graph.launch())
    }
}

/// Grows the memory pool that received tensors come from, and keeps it from shrinking, since either
/// may wait for other ranks' kernels.
fn keep_pool(cuda: &Cuda) {
    let (context, mut most) = (cuda.context(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut pool = std::ptr::null_mut();
    context.bind_to_thread().unwrap();
    // SAFETY: each call gets what it reads or writes.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result().unwrap();
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut most).cast()).result().unwrap();
    }
    drop(context.default_stream().alloc_zeros::<u8>(32 << 20).unwrap());
    context.default_stream().synchronize().unwrap();
}

impl Target for Cuda {
    type Stream = Arc<CudaStream>;
    type Tensor<T: Element> = CudaSlice<T>;

    fn for_ranks(num_ranks: usize) -> Vec<Self> {
        let backends: Vec<_> = (0..num_ranks).map(|rank| Cuda::new(rank).unwrap()).collect();
        backends.iter().for_each(keep_pool);
        backends
    }
    fn stream(&self) -> Arc<CudaStream> {
        self.context().new_stream().unwrap()
    }
    fn call(stream: &Arc<CudaStream>) -> Call<'_, Self> {
        stream.into()
    }
    fn address<T: Element>(tensor: &CudaSlice<T>) -> *mut T {
        tensor.device_ptr(tensor.stream()).0 as *mut T
    }
    fn arena(&self) -> u64 {
        self.context().bind_to_thread().unwrap();
        // SAFETY: tensors are written before they are read.
        unsafe { result::malloc_sync(ARENA) }.unwrap()
    }
    fn free_arena(arena: u64) {
        // SAFETY: the job is over.
        unsafe { result::free_sync(arena) }.unwrap();
    }
    fn tensor<T: Element>(stream: &Arc<CudaStream>, at: u64, values: &[T]) -> Box<CudaSlice<T>> {
        stream.synchronize().unwrap();
        // SAFETY: the arena has room, and `Rank::tensor` leaks the slice, so it is never freed.
        unsafe {
            result::memcpy_htod_async(at, values, stream.cu_stream()).unwrap();
            stream.synchronize().unwrap();
            Box::new(stream.upgrade_device_ptr(at, values.len()))
        }
    }

    fn capture(stream: &Arc<CudaStream>, body: impl FnOnce()) -> Box<dyn Fn()> {
        let graph = capture(stream, body);
        Box::new(move || graph.launch().unwrap())
    }

    fn prepare_for_graphs(&self) {
        // SAFETY: the tests order their streams themselves.
        unsafe { self.context().disable_event_tracking() };
    }
}

pub fn capture(stream: &Arc<CudaStream>, body: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    body();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    graph.upload().unwrap();
    stream.synchronize().unwrap();
    graph
}

/// A barrier for a job's threads that works in a partition too, and fails if a thread has panicked.
#[derive(Default)]
struct ThreadBarrier(Mutex<usize>, Condvar);

impl ThreadBarrier {
    fn wait(&self, num_threads: usize) {
        let mut arrivals = self.0.lock().unwrap();
        *arrivals += 1;
        let all = arrivals.next_multiple_of(num_threads);
        self.1.notify_all();
        let waited = self.1.wait_timeout_while(arrivals, Duration::from_secs(60), |now| *now < all);
        assert!(!waited.unwrap().1.timed_out(), "a rank is missing");
    }
}

/// One rank of a job, as a test's body sees it.
pub struct Rank<B: Target> {
    pub rank: usize,
    pub group: Group,
    pub backend: B,
    pub stream: B::Stream,
    pub other_stream: B::Stream,
    arena: u64,
    used: Cell<usize>,
    barrier: Arc<ThreadBarrier>,
}

impl<B: Target> Rank<B> {
    pub fn builder(&self) -> Builder<'_, B> {
        ElasticBuffer::builder(&self.group).timeout(Duration::from_secs(20))
    }

    pub fn build(&self, builder: Builder<'_, B>) -> ElasticBuffer<B> {
        builder.build(self.backend.clone()).unwrap()
    }

    pub fn build_for_graphs(&self, builder: Builder<'_, B>) -> ElasticBuffer<B> {
        self.backend.prepare_for_graphs();
        // SAFETY: the tests never free a tensor that a graph uses.
        self.build(unsafe { builder.allow_capture() })
    }

    pub fn call(&self) -> Call<'_, B> {
        B::call(&self.stream)
    }

    pub fn next(&self) -> usize {
        (self.rank + 1) % self.group.num_ranks()
    }

    pub fn previous(&self) -> usize {
        (self.rank + self.group.num_ranks() - 1) % self.group.num_ranks()
    }

    /// Waits for the other ranks' threads, not for their streams.
    pub fn host_sync(&self) {
        self.barrier.wait(self.group.num_ranks());
    }

    pub fn tensor<T: Element>(&self, values: &[T]) -> &'static mut B::Tensor<T> {
        let offset =
            self.used.replace(self.used.get() + (size_of_val(values) + 1).next_multiple_of(256));
        assert!(self.used.get() <= ARENA);
        Box::leak(B::tensor(&self.stream, self.arena + offset as u64, values))
    }

    pub fn array<T: Element>(&self, values: &[T], shape: &[usize]) -> dict::Array<B> {
        dict::Array::device(raw::<B, T>(self.tensor(values), 0, values.len()), shape).unwrap()
    }

    /// The values of a tensor of `len` elements, once the stream has run without an error.
    #[track_caller]
    pub fn read<T: Element + Default>(
        &self,
        buffer: &ElasticBuffer<B>,
        tensor: &(impl Tensor<B> + ?Sized),
        len: usize,
    ) -> Vec<T> {
        buffer.synchronize(self.call()).unwrap();
        self.peek(buffer, tensor, len)
    }

    /// Like `read`, but it works on a failed buffer too.
    pub fn peek<T: Element + Default>(
        &self,
        buffer: &ElasticBuffer<B>,
        tensor: &(impl Tensor<B> + ?Sized),
        len: usize,
    ) -> Vec<T> {
        let mut values = vec![T::default(); len];
        buffer.copy_to_host(tensor, &mut values, self.call()).unwrap();
        values
    }

    /// The error of a call, whether it shows at once or on the stream.
    pub fn finish(&self, buffer: &ElasticBuffer<B>, call: Result<()>) -> Result<()> {
        let status = buffer.synchronize(self.call());
        call.and(status)
    }
}

/// Lets a grid's two groups of one kind build one at a time. Among threads on one GPU, one group's
/// set-up would wait for the other's kernels.
pub fn in_turns<B: Target, T>(r: &Rank<B>, turn: usize, build: impl Fn() -> T) -> T {
    let built = [0, 1].map(|now| {
        let built = (now == turn).then(&build);
        r.host_sync();
        built
    });
    built.into_iter().flatten().next().unwrap()
}

/// `len` elements from `start` of a tensor that is never freed.
pub fn raw<B: Target, T: Element>(tensor: &B::Tensor<T>, start: usize, len: usize) -> RawTensor {
    // SAFETY: the tests stay in bounds, and use each tensor on one stream.
    unsafe { RawTensor::new(B::address(tensor).wrapping_add(start).cast(), len, T::DTYPE) }
}

/// Values that differ with the position and with `salt`.
pub fn pattern(len: usize, salt: usize) -> Vec<i32> {
    (0..len)
        .map(|i| {
            (i as i32 + 1)
                .wrapping_mul(40_503)
                .wrapping_add((salt as i32).wrapping_mul(-1_640_531_535))
        })
        .collect()
}

pub fn sum_of_patterns(len: usize, salts: impl IntoIterator<Item = usize>) -> Vec<i32> {
    let add = |sum: Vec<i32>, salt| {
        sum.iter().zip(pattern(len, salt)).map(|(a, b)| a.wrapping_add(b)).collect()
    };
    salts.into_iter().fold(vec![0; len], add)
}

/// Runs `body` on a thread for each rank, and returns the results in rank order.
pub fn job<B: Target, T: Send>(num_ranks: usize, body: impl Fn(&Rank<B>) -> T + Sync) -> Vec<T> {
    let _alone = lock_gpu::<B>();
    job_on(B::for_ranks(num_ranks), body)
}

/// Like `job`, but each rank has mappings of its own, as a process does.
pub fn job_with_own_mappings<B: Target>(num_ranks: usize, body: impl Fn(&Rank<B>) + Sync) {
    let _alone = lock_gpu::<B>();
    job_on((0..num_ranks).map(|rank| B::for_ranks(rank + 1).remove(rank)).collect(), body);
}

/// Runs one GPU job at a time, since one job's set-up would wait for another's kernels.
fn lock_gpu<B: Target>() -> impl Sized {
    static GPU: Mutex<()> = Mutex::new(());
    std::any::type_name::<B>().ends_with("Cuda").then(|| GPU.lock())
}

/// Like `job`, but with the control plane, the kernels and the algorithms of a large one.
pub fn large_job<B: Target>(num_ranks: usize, body: impl Fn(&Rank<B>) + Sync) {
    let _alone = lock_gpu::<B>();
    run_job(B::for_ranks(num_ranks), Rendezvous::play_large, body);
}

pub fn job_on<B: Target, T: Send>(backends: Vec<B>, body: impl Fn(&Rank<B>) -> T + Sync) -> Vec<T> {
    run_job(backends, |rendezvous| rendezvous, body)
}

fn run_job<B: Target, T: Send>(
    backends: Vec<B>,
    adjust: fn(Rendezvous) -> Rendezvous,
    body: impl Fn(&Rank<B>) -> T + Sync,
) -> Vec<T> {
    let (id, num_ranks) = (UniqueId::new().unwrap(), backends.len());
    let barrier = Arc::<ThreadBarrier>::default();
    let run = &|rank, backend: B| {
        let (arena, stream, other_stream) = (backend.arena(), backend.stream(), backend.stream());
        let group = adjust(Rendezvous::unique_id(rank, num_ranks, &id))
            .timeout(Duration::from_secs(60))
            .join()
            .unwrap();
        let (used, barrier) = (Cell::new(0), barrier.clone());
        let rank = Rank { rank, group, backend, stream, other_stream, arena, used, barrier };
        let result = body(&rank);
        rank.host_sync();
        B::free_arena(arena);
        result
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = backends
            .into_iter()
            .enumerate()
            .map(|(rank, backend)| scope.spawn(move || run(rank, backend)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
