//! Ordering calls on their channels, and reading how far each channel has got.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix_futex_sync::MutexGuard;

use super::Runtime;
use super::options::CheckedCall;
use crate::base::{ErrorKind, Result, sanitizer};
use crate::memory::ChannelId;
use crate::protocol::abi::{ChannelTicket, NONE, Progress};

/// CUDA's per-thread default stream: one handle, which means another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

impl Runtime {
    pub fn progress(&self, channel: ChannelId) -> &Progress {
        self.memory.persistent.progress.channel(channel)
    }

    /// How many eager calls have taken a ticket on a channel, which is also the last one's turn.
    pub fn turns(&self, channel: ChannelId) -> u64 {
        self.channels[channel].turns.load(Relaxed)
    }

    /// How many of a channel's eager calls are queued or running.
    pub fn pending(&self, channel: ChannelId) -> u64 {
        let done = self.progress(channel).turn.load(Acquire); // pairs with the kernels' `release_channel`
        self.turns(channel).saturating_sub(done)
    }

    /// The last turn that took effect. A receive of the wrong size did not, nor did the receives
    /// that were skipped behind it.
    pub fn effective_turn(&self, channel: ChannelId) -> u64 {
        let progress = self.progress(channel);
        // Pairs with the kernels' `release_channel`, which comes after a halt.
        let done = progress.turn.load(Acquire);
        progress.halted.load(Relaxed).checked_sub(1).unwrap_or(done)
    }

    /// Gives a call its turn on a channel. Launch its kernels before dropping the guard.
    pub fn take_ticket(
        &self,
        id: ChannelId,
        call: CheckedCall<'_>,
    ) -> (ChannelTicket, MutexGuard<'_, usize>) {
        let guard = self.lock_channel(id, call);
        (self.next_ticket(id, call), guard)
    }

    /// The first step of `take_ticket`, for a call that takes several turns in a row.
    pub fn lock_channel(&self, id: ChannelId, call: CheckedCall<'_>) -> MutexGuard<'_, usize> {
        if !call.capturing && !call.async_call && !call.skipped {
            self.await_async_calls(id);
        }
        self.channels[id].launch_lock.lock()
    }

    /// The second step, which needs the guard from `lock_channel`.
    pub fn next_ticket(&self, id: ChannelId, call: CheckedCall<'_>) -> ChannelTicket {
        let channel = &self.channels[id];
        let is_eager = !call.skipped && !call.capturing;
        let turn = if is_eager { channel.turns.fetch_add(1, Relaxed) + 1 } else { 0 };
        let ticket = self.ticket(id, call, turn);
        if !call.skipped {
            let epoch = self.membership.view().epoch;
            self.call_history.record(call.name, (id, channel.role), epoch, &ticket);
        }
        ticket
    }

    /// A ticket for a turn that has been taken, or for none if that is 0.
    pub fn ticket(&self, id: ChannelId, call: CheckedCall<'_>, turn: u64) -> ChannelTicket {
        ChannelTicket {
            channel: self.memory.persistent.channel_address(id),
            progress: self.memory.persistent.progress_address(id),
            turn: if call.skipped { NONE } else { turn },
            token: call.token,
            index: id.index() as u64,
        }
    }

    /// Whether a call that has its ticket may start while an earlier call still runs on another
    /// stream. It then waits for its turn on the device, and must not occupy many SMs meanwhile.
    /// `last_stream` is the content of the ticket's guard.
    pub fn may_await_turn(
        &self,
        channel: ChannelId,
        call: CheckedCall<'_>,
        last_stream: &mut usize,
    ) -> bool {
        if call.capturing || call.skipped {
            return false;
        }
        let handle = call.stream.handle;
        let in_order =
            std::mem::replace(last_stream, handle) == handle && handle != PER_THREAD_STREAM;
        !in_order && self.pending(channel) > 1
    }

    /// Fails if a receive of the wrong size has halted the channel.
    pub fn check_receive(&self, channel: ChannelId, peer: usize) -> Result<()> {
        let progress = self.progress(channel);
        // Pairs with the kernel's release, after the two sizes.
        if progress.halted.load(Acquire) == 0 {
            return Ok(());
        }
        Err(ErrorKind::SizeMismatch {
            peer,
            sequence: progress.sequence.load(Relaxed),
            sent_bytes: progress.sent_bytes.load(Relaxed) as usize,
            asked_bytes: progress.asked_bytes.load(Relaxed) as usize,
        }
        .into())
    }

    /// How many operations have completed on a channel, those of graph replays included.
    pub fn sequence(&self, channel: ChannelId) -> u64 {
        self.progress(channel).sequence.load(Relaxed)
    }

    /// Until the matching `end_async_call`, other calls on the channel wait before they launch,
    /// unless they are async too.
    pub fn begin_async_call(&self, channel: ChannelId) {
        self.channels[channel].async_calls.fetch_add(1, Release);
    }

    pub fn end_async_call(&self, channel: ChannelId) {
        sanitizer::release(&self.channels[channel].async_calls);
        self.channels[channel].async_calls.fetch_sub(1, Release); // pairs with `async_calls`
    }

    /// How many async calls on a channel have not ended.
    pub fn async_calls(&self, channel: ChannelId) -> usize {
        let count = self.channels[channel].async_calls.load(Acquire);
        sanitizer::acquire(&self.channels[channel].async_calls);
        count
    }

    pub fn has_async_calls(&self) -> bool {
        self.layout().channels().any(|channel| self.async_calls(channel) > 0)
    }

    /// Keeps a call behind the async calls that were made before it on its channel.
    pub fn await_async_calls(&self, channel: ChannelId) {
        if self.async_calls(channel) > 0 {
            // The error can be ignored, since a call on a failed buffer does nothing.
            let _ = self.poll(|_| Ok(self.async_calls(channel) == 0));
        }
    }
}
