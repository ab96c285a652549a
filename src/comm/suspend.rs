//! Releasing a buffer's device memory, and allocating it again.
//!
//! The state and control regions stay, with every counter. The other regions hold no state once no
//! message is in flight. While the buffer is suspended its `failed` word is set, so a kernel that a
//! graph replays skips its work. That leaves its channel's lock taken, which makes `resume` fail.

use std::sync::atomic::Ordering::SeqCst;

use super::connect::pages::{allocate_and_map, release};
use super::epoch::EpochState;
use crate::base::{Error, Result};
use crate::device::Stream;
use crate::memory::{Piece, Region};

const SUSPEND: &str = "suspend";
const RESUME: &str = "resume";

impl EpochState {
    pub fn suspend(&self, stream: Stream<'_>) -> Result<()> {
        let runtime = &*self.runtime;
        let (membership, memory) = (&runtime.membership, &*runtime.memory);
        let _host_call = runtime.host_call.lock();
        membership.check()?;
        if runtime.suspended.load(SeqCst) {
            return Ok(());
        }
        let locked = runtime
            .refuse_capture(stream, SUSPEND)
            .and_then(|()| self.await_not_in_use(SUSPEND))
            .and_then(|()| self.lock_pipeline(SUSPEND))
            .and_then(|locked| self.check_not_in_use(SUSPEND).map(|()| locked));
        let _pipeline_lock = membership.all_ok(SUSPEND, locked)?;
        // The queues are checked before the wait for the stream, which an undelivered message may
        // block, and again after it, when graphs have run too.
        self.await_empty_queues(SUSPEND, |_, _| true)?;
        let live = memory.persistent.heap.live();
        let idle = runtime
            .await_heap_users(SUSPEND)
            .and_then(|()| runtime.synchronize(stream))
            .and_then(|()| self.check_no_moe_half_pending(SUSPEND));
        let live: Vec<_> =
            membership.all_gather(SUSPEND, idle.map(|()| live))?.or(Vec::new()).concat();
        self.await_empty_queues(SUSPEND, |_, _| true)?;

        runtime.suspended.store(true, SeqCst);
        let paused = memory
            .persistent
            .pause_kernels(true)
            .and_then(|()| self.check_locks("ran during suspend"));
        runtime.or_fail(membership.all_ok(SUSPEND, paused))?;
        let unused = |piece: &Piece| {
            piece.region != Region::Heap
                || live.iter().all(|used| {
                    used.bytes.end <= piece.bytes.start || used.bytes.start >= piece.bytes.end
                })
        };
        let pieces = memory.pieces(unused);
        memory.persistent.set_mapped_for(None);
        release(memory, pieces.iter().enumerate());
        *self.released.lock() = pieces;
        membership.all_ok(SUSPEND, Ok(()))
    }

    pub fn resume(&self) -> Result<()> {
        let runtime = &*self.runtime;
        let (membership, memory) = (&runtime.membership, &*runtime.memory);
        let _host_call = runtime.host_call.lock();
        membership.check()?;
        if !runtime.suspended.load(SeqCst) {
            return Ok(());
        }
        let pieces = self.released.lock().clone();
        allocate_and_map(memory, membership, RESUME, &pieces)
            .inspect_err(|_| release(memory, pieces.iter().enumerate()))?;
        self.released.lock().clear();
        memory.persistent.set_mapped_for(Some(memory.layout().active));
        let unpaused = self
            .check_locks("ran while the buffer was suspended")
            .and_then(|()| memory.persistent.pause_kernels(false));
        runtime.or_fail(membership.all_ok(RESUME, unpaused))?;
        runtime.suspended.store(false, SeqCst);
        Ok(())
    }

    /// How many bytes of this rank's device memory `suspend` has released.
    pub fn released_bytes(&self) -> usize {
        self.released
            .lock()
            .get(self.runtime.rank())
            .into_iter()
            .flatten()
            .filter(|piece| !piece.on_host)
            .map(|piece| piece.bytes.len())
            .sum()
    }

    /// Fails unless every channel's lock is free. `when` completes the error's text.
    fn check_locks(&self, when: &str) -> Result<()> {
        if self.runtime.memory.are_locks_free()? {
            return Ok(());
        }
        Err(Error::invalid(format!("a graph, or a call on another thread, {when}")))
    }
}
