//! Giving the memory back, and taking it again.
//!
//! The state and control regions stay, with every counter, so nothing else holds state once no
//! message is under way. Meanwhile the `failed` word makes a kernel that a graph replays turn back
//! at its gate.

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
        let _host_call = self.runtime.host_call.lock();
        self.runtime.membership.check()?;
        if self.runtime.suspended.load(SeqCst) {
            return Ok(());
        }
        let locked = self
            .runtime
            .refuse_capture(stream, SUSPEND)
            .and_then(|()| self.await_not_in_use(SUSPEND))
            .and_then(|()| self.lock_pipeline(SUSPEND))
            .and_then(|locked| self.check_not_in_use(SUSPEND).map(|()| locked));
        let _pipeline_lock = self.runtime.membership.all_ok(SUSPEND, locked)?;
        // Before the wait for the stream, which an undelivered message may hold; and after it,
        // when graphs have run too.
        self.await_empty_queues(SUSPEND, |_, _| true)?;
        let live = self.runtime.memory.persistent.heap.live();
        let idle = self
            .runtime
            .await_heap_users(SUSPEND)
            .and_then(|()| self.runtime.synchronize(stream))
            .and_then(|()| self.check_no_moe_half_pending(SUSPEND));
        let live: Vec<_> = self
            .runtime
            .membership
            .all_gather(SUSPEND, idle.map(|()| live))?
            .or(Vec::new())
            .concat();
        self.await_empty_queues(SUSPEND, |_, _| true)?;

        self.runtime.suspended.store(true, SeqCst);
        let paused = self
            .runtime
            .memory
            .persistent
            .pause_kernels(true)
            .and_then(|()| self.check_locks("ran during suspend"));
        self.runtime.or_fail(self.runtime.membership.all_ok(SUSPEND, paused))?;
        let unused = |piece: &Piece| {
            piece.region != Region::Heap
                || live.iter().all(|used| {
                    used.bytes.end <= piece.bytes.start || used.bytes.start >= piece.bytes.end
                })
        };
        let pieces = self.runtime.memory.pieces(unused);
        self.runtime.memory.persistent.set_mapped_for(None);
        release(&self.runtime.memory, pieces.iter().enumerate());
        *self.released.lock() = pieces;
        self.runtime.membership.all_ok(SUSPEND, Ok(()))
    }

    pub fn resume(&self) -> Result<()> {
        let _host_call = self.runtime.host_call.lock();
        self.runtime.membership.check()?;
        if !self.runtime.suspended.load(SeqCst) {
            return Ok(());
        }
        let pieces = self.released.lock().clone();
        allocate_and_map(&self.runtime.memory, &self.runtime.membership, RESUME, &pieces)
            .inspect_err(|_| release(&self.runtime.memory, pieces.iter().enumerate()))?;
        self.released.lock().clear();
        self.runtime.memory.persistent.set_mapped_for(Some(self.runtime.memory.layout().active));
        let unpaused = self
            .check_locks("ran while the buffer was suspended")
            .and_then(|()| self.runtime.memory.persistent.pause_kernels(false));
        self.runtime.or_fail(self.runtime.membership.all_ok(RESUME, unpaused))?;
        self.runtime.suspended.store(false, SeqCst);
        Ok(())
    }

    /// The bytes of this rank's memory that are given back.
    pub fn released_bytes(&self) -> usize {
        self.released
            .lock()
            .get(self.runtime.rank())
            .into_iter()
            .flatten()
            .map(|piece| piece.bytes.len())
            .sum()
    }

    fn check_locks(&self, when: &str) -> Result<()> {
        if self.runtime.memory.are_locks_free()? {
            return Ok(());
        }
        Err(Error::invalid(format!("a graph, or a call on another thread, {when}")))
    }
}
