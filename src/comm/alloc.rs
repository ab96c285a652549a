//! Allocation from the symmetric heap.

use super::communicator::Communicator;
use super::epoch::EpochState;
use crate::base::{DType, ErrorKind, Result};

impl Communicator {
    /// Brings the symmetric tensors in this rank's inventory up to date.
    pub fn list_allocations(&self) -> Result<()> {
        self.list(&self.recovery.lock().config)
    }
}

impl EpochState {
    /// Allocates `len` elements, and returns their offset in the heap, which is the same on all
    /// ranks. This is collective.
    pub fn alloc(&self, len: usize, dtype: DType, on_host: bool) -> Result<usize> {
        let _host_call = self.runtime.host_call.lock();
        self.runtime.check_usable()?;
        // Calls on a freed tensor must be over before its memory is allocated again. They were made
        // before the free, and so before `live` is read and the calls are awaited.
        let heap = &self.runtime.memory.persistent.heap;
        heap.inherit(Vec::new());
        let live = heap.live();
        let drained = self.runtime.await_heap_users("alloc");
        let (call, part) = if on_host { ("alloc_on_host", "host") } else { ("alloc", "symmetric") };
        let request = format!("{call} of {len} {dtype}");
        let all = self.runtime.membership.all_gather("alloc", drained.map(|()| (request, live)))?;
        all.check_alike(
            |(request, _)| request.clone(),
            |ours, peer, theirs| ErrorKind::CallMismatch { ours, peer, theirs },
        )?;
        let (bytes, within) = (
            len.saturating_mul(dtype.size()),
            self.runtime.memory.layout().sizes.heap_part(on_host),
        );
        let taken = all.values().flat_map(|(_, live)| live.clone()).collect();
        heap.take(taken, (len, dtype), within.clone()).ok_or_else(|| {
            let place = format!(
                "what is free of the {part} heap's {} bytes: build with a larger heap",
                within.len()
            );
            ErrorKind::OutOfMemory { bytes, place }.into()
        })
    }
}
