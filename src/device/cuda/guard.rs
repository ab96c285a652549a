//! Keeps cudarc from freeing a slice that a call's kernels still use.
//!
//! cudarc frees a slice on the stream that allocated it, after two events: its last writer's and
//! its last reader's. A reader on any stream replaces the previous reader's event, so a call that
//! reads a slice needs more than that event to hold off the free.

use rustix_futex_sync::Mutex;

use cudarc::driver::{CudaStream, SyncOnDrop};

/// Held from the wait for an event until it is recorded again, since threads may share a slice.
static RECORDING: Mutex<()> = Mutex::new(());

pub(super) trait Slice {
    fn alloc_stream(&self) -> &CudaStream;

    /// Keeps the slice from being freed until the work that `stream` has now is done.
    fn keep_until_done(&self, stream: &CudaStream);
}

/// Records a call's use of a slice. It acts on drop, which is after the call's launches.
pub(crate) struct SliceGuard<'a> {
    pub(super) event: Option<SyncOnDrop<'a>>,
    /// The slice, if the call only reads it.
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
