//! The device of a communicator or an allocation, and the few driver calls that the library makes.

use std::collections::BTreeMap;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

use elastic_buffer::Cuda;
use elastic_buffer::cudarc::driver::{result, sys};

use crate::error::{Error, Result, lock};
use crate::types::{Stream, variable};

#[derive(Clone)]
pub enum Device {
    Gpu(Cuda),
    /// The host back end, where the ordinal means nothing.
    Host {
        ordinal: usize,
    },
}

/// The GPUs that have been used. They are never dropped, because cudarc would then change the
/// thread's current context.
static GPUS: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());

/// How many GPUs there are, or `None` on the host back end.
fn count_gpus() -> Result<Option<usize>> {
    match variable("EBUF_NCCL_BACKEND").as_deref() {
        None | Some("cuda") => Ok(Some(Cuda::device_count()?)),
        Some("host") => Ok(None),
        Some(other) => {
            Err(Error::argument(format!("EBUF_NCCL_BACKEND is {other:?}: use cuda or host")))
        }
    }
}

impl Device {
    /// The calling thread's device. As in CUDA's runtime, it is the first if none was set.
    pub fn current() -> Result<Self> {
        let has_gpus = count_gpus()?.is_some_and(|count| count > 0);
        let current = if has_gpus { result::ctx::get_current()? } else { None };
        let Some(context) = current else { return Self::at(0) };
        let mut ordinal = 0;
        // SAFETY: writes only `ordinal`.
        unsafe { sys::cuCtxGetDevice(&mut ordinal) }.result()?;
        match Self::at(ordinal as usize)? {
            Self::Gpu(cuda) if cuda.context().cu_ctx() != context => Err(Error::usage(
                "a CUDA context other than the device's primary one is not supported",
            )),
            device => Ok(device),
        }
    }

    pub fn at(ordinal: usize) -> Result<Self> {
        let Some(count) = count_gpus()? else { return Ok(Self::Host { ordinal }) };
        if ordinal >= count {
            return Err(Error::argument(format!("there is no GPU {ordinal}: {count} are visible")));
        }
        let mut gpus = lock(&GPUS);
        if let Some(cuda) = gpus.get(&ordinal) {
            return Ok(Self::Gpu(cuda.clone()));
        }
        let previous = result::ctx::get_current()?;
        let opened = Cuda::new(ordinal);
        // SAFETY: the context was current a moment ago, or is null.
        unsafe { result::ctx::set_current(previous.unwrap_or(null_mut())) }?;
        Ok(Self::Gpu(gpus.entry(ordinal).or_insert(opened?).clone()))
    }

    pub fn ordinal(&self) -> usize {
        match self {
            Self::Gpu(cuda) => cuda.context().ordinal(),
            Self::Host { ordinal } => *ordinal,
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host { .. })
    }

    /// Runs `body` in the device's context, where its calls do not spoil a graph being captured.
    pub fn enter<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let Self::Gpu(cuda) = self else { return body() };
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `cuda` keeps the context alive, and the second call writes only `mode`.
        unsafe {
            sys::cuCtxPushCurrent_v2(cuda.context().cu_ctx()).result()?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        let outcome = crate::error::catch(body);
        // SAFETY: these undo the two calls above, and write only `mode` and a temporary.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            sys::cuCtxPopCurrent_v2(&mut null_mut());
        }
        outcome
    }

    /// Gives `body` a new stream, which waits for no other.
    pub fn with_stream<T>(&self, body: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        if self.is_host() {
            return body(0);
        }
        self.enter(|| {
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            let outcome = body(stream.expose_provenance());
            // SAFETY: the stream is ours, and the driver lets its work finish.
            unsafe { result::stream::destroy(stream) }?;
            outcome
        })
    }

    /// Makes later work on `waiter` wait for the work that `awaited` has now.
    ///
    /// # Safety
    /// Both streams are alive, and of this device.
    pub unsafe fn order(&self, awaited: Stream, waiter: Stream) -> Result {
        if self.is_host() {
            return Ok(());
        }
        self.enter(|| {
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // SAFETY: the caller's contract. The driver keeps the event for as long as it is awaited.
            unsafe {
                let ordered = result::event::record(event, with_exposed_provenance_mut(awaited))
                    .and_then(|()| {
                        result::stream::wait_event(
                            with_exposed_provenance_mut(waiter),
                            event,
                            flags,
                        )
                    });
                Ok(ordered.and(result::event::destroy(event))?)
            }
        })
    }

    /// Memory of the kind that `cudaMalloc` gives, which peers can map.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let failed = || Error::system(format!("{bytes} bytes cannot be allocated"));
        // Whole pages, so that a peer which maps them gets nothing else.
        let page = if self.is_host() { 4096 } else { 2 << 20 };
        let rounded = bytes.checked_next_multiple_of(page).ok_or_else(failed)?;
        if self.is_host() {
            // SAFETY: the size is a multiple of the alignment.
            let address = unsafe { libc::aligned_alloc(page, rounded) }.expose_provenance();
            return Some(address).filter(|&address| address != 0).ok_or_else(failed);
        }
        // SAFETY: nothing here reads the new memory.
        self.enter(|| Ok(unsafe { result::malloc_sync(rounded) }? as usize))
    }

    /// # Safety
    /// `address` is from this device's `allocate`, and is not used again.
    pub unsafe fn free(&self, address: usize) -> Result {
        if self.is_host() {
            // SAFETY: the caller's contract.
            unsafe { libc::free(with_exposed_provenance_mut(address)) };
            return Ok(());
        }
        // SAFETY: the caller's contract.
        self.enter(|| Ok(unsafe { result::free_sync(address as u64) }?))
    }

    /// The start of the allocation that has `address`. The host back end knows no allocations.
    pub fn allocation_of(&self, address: usize) -> Result<usize> {
        if self.is_host() {
            return Ok(address);
        }
        self.enter(|| {
            let mut start = 0;
            // SAFETY: writes only `start`.
            unsafe { sys::cuMemGetAddressRange_v2(&mut start, null_mut(), address as u64) }
                .result()?;
            Ok(start as usize)
        })
    }
}
