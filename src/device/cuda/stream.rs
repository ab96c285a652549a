//! The streams and events that the library creates. The context must be current to create one.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::driver::{Checked, ContextGuard};
use crate::base::Result;
use crate::device::{Marker, Stream};

/// Whether the status of a stream or event query says that the work is complete.
pub(super) fn is_complete(status: sys::CUresult) -> Result<bool> {
    match status {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        other => other.checked("wait for the stream").map(|()| true),
    }
}

// Handles are kept as numbers, since the driver's may be used from any thread.
pub(super) struct GpuStream(Arc<CudaContext>, pub usize);
pub(super) struct Event(Arc<CudaContext>, usize);

impl GpuStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)
            .checked("create a stream")?;
        Ok(Self(context.clone(), stream.expose_provenance()))
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.0);
        // SAFETY: it is ours, and the driver lets queued work finish.
        unsafe { sys::cuStreamDestroy_v2(std::ptr::with_exposed_provenance_mut(self.1)) };
    }
}

impl Event {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
            .checked("create an event")?;
        Ok(Self(context.clone(), event.expose_provenance()))
    }

    /// # Safety
    /// The stream is alive.
    pub unsafe fn record(context: &Arc<CudaContext>, stream: sys::CUstream) -> Result<Self> {
        let event = Self::new(context)?;
        // SAFETY: the event is new, and the caller vouches for the stream.
        unsafe { result::event::record(event.handle(), stream) }.checked("record an event")?;
        Ok(event)
    }

    pub fn query(&self) -> sys::CUresult {
        // SAFETY: the event is ours.
        unsafe { sys::cuEventQuery(self.handle()) }
    }

    pub fn handle(&self) -> sys::CUevent {
        std::ptr::with_exposed_provenance_mut(self.1)
    }
}

impl Marker for Event {
    fn is_reached(&self) -> Result<bool> {
        let _guard = ContextGuard::enter_relaxed(&self.0)?;
        is_complete(self.query())
    }

    fn precede(&self, stream: Stream<'_>) -> Result<()> {
        let _guard = ContextGuard::enter(&self.0)?;
        let stream = std::ptr::with_exposed_provenance_mut(stream.handle);
        // SAFETY: the event is ours, and the stream is alive: cudarc or the library holds it, or
        // `Call::on_raw`'s caller vouched for it.
        unsafe { sys::cuStreamWaitEvent(stream, self.handle(), 0) }.checked("wait for an event")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.0);
        // SAFETY: it is ours, and the driver keeps it for as long as the stream needs it.
        unsafe { sys::cuEventDestroy_v2(self.handle()) };
    }
}
