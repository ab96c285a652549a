//! The test device: a rank's stream and scratch memory, with fills, checks, sleeps and time stamps
//! in stream order.

mod cuda;
mod host;

use std::ffi::c_void;

pub(crate) use cuda::CudaTestDevice;
use cudarc::driver::CudaGraph;
use elastic_buffer::{Call, Cuda, DType, Host, Place, RawTensor, Spare};
pub(crate) use host::HostTestDevice;

use super::error::Result;

/// Bytes of poison on each side of a guarded span.
pub(super) const GUARD: usize = 32;
pub(crate) const POISON: u8 = 0xa5;
pub(super) const OFFSET_BITS: u32 = 40;
/// The longest row for `add_and_normalize`, whose block has a thread for each 16 bytes.
pub(crate) const MAX_NORM_BYTES: usize = 16 << 10;
pub(super) const NUM_STAMPS: usize = 4;

/// A range of the test device's memory, which stays valid for the rank's whole run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: u64,
    pub bytes: usize,
    guard: usize,
    symmetric: bool,
}

impl Span {
    /// The extra bytes that a span needs to hold a [`guarded`](Self::guarded) one with any skew.
    pub const MARGIN: usize = 512;

    /// # Safety
    ///
    /// The memory is on the test device, and outlives all work on it. Only the test device and the
    /// buffer touch it, and never two ranks at once.
    pub unsafe fn new(address: *const u8, bytes: usize, symmetric: bool) -> Self {
        Self { address: address.expose_provenance() as u64, bytes, guard: 0, symmetric }
    }

    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "outside the span");
        Self { address: self.address + offset as u64, bytes, guard: 0, ..self }
    }

    /// A part of `bytes` that starts `skew` bytes off alignment, with a guard on each side. `fill`
    /// poisons the guards, and `check` verifies them.
    pub fn guarded(self, skew: usize, bytes: usize) -> Self {
        let inside =
            self.part(Self::MARGIN / 2 - GUARD + skew, bytes + 2 * GUARD).part(GUARD, bytes);
        Self { guard: GUARD, ..inside }
    }

    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    pub fn tensor(self, dtype: DType) -> RawTensor {
        // SAFETY: see `new`. A rank has one stream, which orders all its uses of the memory.
        let tensor =
            unsafe { RawTensor::new(self.pointer().cast(), self.bytes / dtype.size(), dtype) };
        if self.symmetric { tensor.symmetric() } else { tensor }
    }
}

/// The result of many checks: the bytes checked, the bytes wrong, and the first wrong byte as `id
/// << OFFSET_BITS | (offset + GUARD)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckResult([u64; 3]);

impl CheckResult {
    const CLEAN: Self = Self([0, 0, u64::MAX]);

    pub fn bytes_checked(self) -> u64 {
        self.0[0]
    }

    pub fn bytes_wrong(self) -> u64 {
        self.0[1]
    }

    /// The id of the first check that failed, and the offset of its first wrong byte. An offset
    /// outside the span is in a guard.
    pub fn first_wrong(self) -> Option<(usize, i64)> {
        let (id, offset) = (self.0[2] >> OFFSET_BITS, self.0[2] & ((1 << OFFSET_BITS) - 1));
        (self.bytes_wrong() > 0).then_some((id as usize, offset as i64 - GUARD as i64))
    }
}

/// A test device's back end, with a call on the device's stream.
pub(crate) enum AnyBackend<'a> {
    Host(Host, Call<'a, Host>),
    Cuda(Cuda, Call<'a, Cuda>),
}

impl AnyBackend<'_> {
    /// Stands by on this back end, until the job has a place.
    pub fn join(self, spare: &Spare) -> elastic_buffer::Result<Place> {
        match self {
            Self::Host(host, _) => spare.join(host),
            Self::Cuda(cuda, _) => spare.join(cuda),
        }
    }
}

/// A rank's stream and scratch memory, with the operations that prepare, check and time tensors.
///
/// A test allocates and uploads first. It then queues `fill`, the library's calls and `check`
/// without waiting, and at the end reads all checks with `take_result`.
pub(crate) trait TestDevice {
    /// The back end's name in reports.
    fn name(&self) -> &'static str;
    /// A size well over that of the largest cache.
    fn past_cache_bytes(&self) -> usize;
    fn backend(&self) -> AnyBackend<'_>;
    /// On a GPU: the raw handles of the device's stream, and of a second one.
    fn raw_streams(&self) -> Option<[*mut c_void; 2]>;

    /// Allocates aligned memory for the life of the device. No rank may be waiting on the GPU.
    fn alloc(&self, bytes: usize) -> Result<Span>;
    /// Copies from CPU memory, and waits for the stream.
    fn upload(&self, to: Span, from: &[u8]) -> Result<()>;

    /// Fills `to` from `from`, or with poison if there is none, and poisons its guards.
    fn fill(&self, to: Span, from: Option<Span>) -> Result<()>;
    /// Compares every byte and the guards, for `take_result`. `id` must be below 2^24.
    fn check(&self, actual: Span, expected: Span, id: usize) -> Result<()>;
    /// Flips one bit in the middle of the span.
    fn corrupt(&self, span: Span) -> Result<()>;
    fn sleep(&self, cycles: u64) -> Result<()>;
    /// Waits for the stream, and returns the result of the checks since the last call.
    fn take_result(&self) -> Result<CheckResult>;

    /// Copies with `cudaMemcpyAsync` or `memcpy`.
    fn memcpy(&self, to: Span, from: Span) -> Result<()>;
    /// On a GPU: adds bf16 `rows` to `residual`, and replaces them with its RMSNorm.
    fn add_and_normalize(
        &self,
        rows: Span,
        residual: Span,
        weight: Span,
        epsilon: f32,
    ) -> Result<()>;
    /// Launches an empty kernel.
    fn launch_nothing(&self) -> Result<()>;
    /// Records the device's time in nanoseconds as stamp `index`, in stream order.
    fn stamp(&self, index: usize) -> Result<()>;
    /// Waits for the stream, and returns the stamps.
    fn stamps(&self) -> Result<[u64; NUM_STAMPS]>;

    /// Captures `body` as a graph, or returns `None` on the host back end. No rank may be waiting
    /// on the GPU.
    fn capture(&self, body: &dyn Fn() -> Result<()>) -> Result<Option<CudaGraph>>;

    /// Launches the graph, or without one runs `body`.
    fn replay(&self, graph: Option<&CudaGraph>, body: &dyn Fn() -> Result<()>) -> Result<()>;
}
