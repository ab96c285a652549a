//! Giving the memory back, and taking it again.
//!
//! The state and control regions stay, with every counter, so nothing else holds state once no
//! message is under way. Meanwhile the `failed` word makes a kernel that a graph replays turn back
//! at its gate.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::connect::pages::{back, release};
use crate::base::{Deadline, Error, Result, lock};
use crate::device::Stream;
use crate::memory::{Piece, Region};
use crate::moe::MoeOp;
use crate::protocol::abi::ChannelState;
use crate::runtime::Runtime;

const SUSPEND: &str = "suspend";
const RESUME: &str = "resume";
/// How long a dictionary that is under way gets to finish.
const ASYNC_CALL_PATIENCE: Duration = Duration::from_millis(250);

impl Runtime {
    pub fn suspend(&self, stream: Stream<'_>) -> Result<()> {
        let _one_at_a_time = lock(&self.host_call);
        self.membership.check()?;
        if self.suspended.load(SeqCst) {
            return Ok(());
        }
        let held = self
            .refuse_capture(stream, SUSPEND)
            .and_then(|()| self.await_dictionaries(SUSPEND))
            .and_then(|()| self.hold_pipeline(SUSPEND))
            .and_then(|held| self.check_not_in_use(SUSPEND).map(|()| held));
        let _held = self.membership.all_ok(SUSPEND, held)?;
        // Before the wait for the stream, which an undelivered message may hold; and after it,
        // when graphs have run too.
        self.await_empty_queues(SUSPEND, |_, _| true)?;
        let live = self.memory.persistent.heap.live();
        let idle = self
            .await_users(SUSPEND)
            .and_then(|()| self.synchronize(stream))
            .and_then(|()| self.check_batches(SUSPEND));
        let live: Vec<_> =
            self.membership.all_gather(SUSPEND, idle.map(|()| live))?.or(Vec::new()).concat();
        self.await_empty_queues(SUSPEND, |_, _| true)?;

        self.suspended.store(true, SeqCst);
        let barred = self
            .memory
            .persistent
            .pause_kernels(true)
            .and_then(|()| self.check_gates("ran during suspend"));
        self.or_fail(self.membership.all_ok(SUSPEND, barred))?;
        let unused = |piece: &Piece| {
            piece.region != Region::Heap
                || live.iter().all(|used| {
                    used.bytes.end <= piece.bytes.start || used.bytes.start >= piece.bytes.end
                })
        };
        let pieces = self.memory.pieces(unused);
        self.memory.persistent.set_mapped_for(None);
        release(&self.memory, pieces.iter().enumerate());
        *lock(&self.released) = pieces;
        self.membership.all_ok(SUSPEND, Ok(()))
    }

    pub fn resume(&self) -> Result<()> {
        let _one_at_a_time = lock(&self.host_call);
        self.membership.check()?;
        if !self.suspended.load(SeqCst) {
            return Ok(());
        }
        let pieces = lock(&self.released).clone();
        back(&self.memory, &self.membership, RESUME, &pieces)
            .inspect_err(|_| release(&self.memory, pieces.iter().enumerate()))?;
        lock(&self.released).clear();
        self.memory.persistent.set_mapped_for(Some(self.memory.layout().active));
        let open = self
            .check_gates("ran while the buffer was suspended")
            .and_then(|()| self.memory.persistent.pause_kernels(false));
        self.or_fail(self.membership.all_ok(RESUME, open))?;
        self.suspended.store(false, SeqCst);
        Ok(())
    }

    /// Gives dictionaries that are under way a moment to finish. No named slot may be held either.
    pub fn await_dictionaries(&self, call: &str) -> Result<()> {
        let deadline = Deadline::after(ASYNC_CALL_PATIENCE);
        while self.check_not_in_use(call).is_err() && deadline.remaining().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check_not_in_use(call)
    }

    /// The bytes of this rank's memory that are given back.
    pub fn released_bytes(&self) -> usize {
        lock(&self.released)
            .get(self.rank())
            .into_iter()
            .flatten()
            .map(|piece| piece.bytes.len())
            .sum()
    }

    pub fn check_batches(&self, call: &str) -> Result<()> {
        for batch in 0..self.memory.layout().sizes.slabs.batches {
            for way in [MoeOp::Dispatch, MoeOp::Combine] {
                if self.progress(self.moe_channel(way, batch)?).sequence.load(Relaxed) % 2 == 1 {
                    return Err(Error::invalid(format!(
                        "the {} of batch {batch} is between its halves: receive it before {call}",
                        way.name()
                    )));
                }
            }
        }
        Ok(())
    }

    /// A call that is inside its channel, or has turned back, has left its mark on the gate.
    fn check_gates(&self, when: &str) -> Result<()> {
        let is_open = |(index, channel): (usize, &ChannelState)| {
            channel.lock == (channel.sequence & 0xff) << if index == 0 { 32 } else { 0 }
        };
        let persistent = &self.memory.persistent;
        if persistent
            .read(persistent.channel_address(0)..persistent.channel_address(self.channels.len()))?
            .iter()
            .enumerate()
            .all(is_open)
        {
            return Ok(());
        }
        Err(Error::invalid(format!("a graph, or a call on another thread, {when}")))
    }
}
