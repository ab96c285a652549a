//! Keeps cudarc from freeing a slice that a call's kernels still use.
//!
//! cudarc frees a slice on the stream that made it, once two events have passed: those of its last
//! writer and of its last reader. A later reader on any stream takes an earlier one's place, so a
//! call that reads a slice must leave a mark that lasts.

use rustix_futex_sync::Mutex;

use cudarc::driver::{CudaStream, SyncOnDrop};

/// Held from the wait for an event until it is recorded again, since threads may share a slice.
static RECORDING: Mutex<()> = Mutex::new(());

pub(super) trait Slice {
    fn alloc_stream(&self) -> &CudaStream;

    /// Keeps the slice from being freed until the work that `stream` has now is done.
    fn keep_until_done(&self, stream: &CudaStream);
}

/// Notes a call's use of a slice when it is dropped, which is after the call's launches.
pub(crate) struct SliceGuard<'a> {
    pub(super) event: Option<SyncOnDrop<'a>>,
    /// If the call only reads the slice.
    pub(super) read: Option<&'a dyn Slice>,
}

impl Drop for SliceGuard<'_> {
    fn drop(&mut self) {
        let (Some(slice), Some(SyncOnDrop::Record(Some((readers, stream))))) =
            (self.read, &self.event)
        else {
            return;
        };
        let context = stream.context();
        if !context.is_managing_stream_synchronization() {
            return;
        }
        let _recording = RECORDING.lock();
        if stream.cu_stream() == slice.alloc_stream().cu_stream() {
            // The free comes after this call anyway, and must still come after the last reader.
            context.record_err(stream.wait(readers));
            self.event = None;
        } else {
            slice.keep_until_done(stream);
            std::mem::forget(self.event.take());
        }
    }
}
