//! The order of a communicator's calls within a graph.
//!
//! NCCL runs them in the order issued, whatever their streams. The buffer does that only for eager
//! calls, so a captured call waits for an event that follows the one before it.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{LazyLock, Mutex};

use elastic_buffer::cudarc::driver::{result, sys};

use crate::device::Device;
use crate::error::{Error, Result, lock};
use crate::types::Stream;

type Status = sys::CUstreamCaptureStatus;
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut Status,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const sys::CUgraphNode,
    *mut usize,
) -> sys::CUresult;

/// Every driver has this version of the function, but cudarc binds it only for CUDA 12.
static CAPTURE_INFO: LazyLock<Option<(libloading::Library, CaptureInfo)>> = LazyLock::new(|| {
    // SAFETY: the driver is loaded already, and the type is that of its function.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").ok()?;
        let function = *driver.get::<CaptureInfo>(b"cuStreamGetCaptureInfo_v2").ok()?;
        Some((driver, function))
    }
});

/// The id of the capture that a stream is in. The launch reports a stream that cannot be asked.
///
/// # Safety
/// The stream is alive.
unsafe fn capture_of(stream: sys::CUstream) -> Result<Option<u64>> {
    let missing = || Error::system("the driver has no cuStreamGetCaptureInfo_v2");
    let (_, query) = CAPTURE_INFO.as_ref().ok_or_else(missing)?;
    let (mut status, mut id) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the caller's contract. It writes only the two results that are asked for.
    unsafe { query(stream, &mut status, &mut id, null_mut(), null_mut(), null_mut()) };
    Ok((status == Status::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(id))
}

/// An event that was recorded after the last captured call.
struct LastCall {
    capture: u64,
    event: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for LastCall {}

impl Drop for LastCall {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and a graph keeps only the dependencies that it stood for.
        let _ = unsafe { result::event::destroy(self.event) };
    }
}

#[derive(Default)]
pub struct GraphOrder(Mutex<Option<LastCall>>);

impl GraphOrder {
    /// Whether a graph may hold a call.
    pub fn has_captured(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// Runs `launch`, which makes a call on `stream`.
    ///
    /// # Safety
    /// The stream is alive, and of the device.
    #[inline]
    pub unsafe fn keep(
        &self,
        device: &Device,
        stream: Stream,
        launch: impl FnOnce() -> Result,
    ) -> Result {
        let stream = with_exposed_provenance_mut(stream);
        // SAFETY: the caller's contract.
        let capture = if device.is_host() { None } else { unsafe { capture_of(stream) }? };
        let Some(capture) = capture else { return launch() };
        let mut last = lock(&self.0);
        device.enter(|| {
            if let Some(LastCall { event, .. }) = last.as_ref().filter(|it| it.capture == capture) {
                let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
                // SAFETY: the caller's contract, and the event is of this capture.
                unsafe { result::stream::wait_event(stream, *event, flags) }?;
            }
            launch()?;
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            *last = Some(LastCall { capture, event });
            // SAFETY: the caller's contract, and the event is new.
            Ok(unsafe { result::event::record(event, stream) }?)
        })
    }
}
