//! Making sure that no message is in flight, before the pipeline's memory is changed or released.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::epoch::EpochState;
use crate::base::{Deadline, Error, ErrorKind, Result};
use crate::memory::QueueChannels;
use crate::protocol::MoeOp;

/// How long async calls get to finish before the pipeline counts as in use.
const ASYNC_CALL_GRACE: Duration = Duration::from_millis(250);

/// One rank's message counts on one queue, with queued calls counted as done.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct QueueCounts {
    peer: usize,
    /// The pipeline's queue, or `None` for the window.
    queue: Option<usize>,
    sent: u64,
    received: u64,
    /// A call on the queue has yet to finish.
    busy: bool,
}

impl EpochState {
    /// Makes other threads' messages wait before they begin, until the result is dropped. It fails
    /// if one has already begun.
    pub fn lock_pipeline(&self, call: &str) -> Result<impl Sized + use<'_>> {
        let slots = self.p2p.slots.try_write().ok_or_else(|| in_use(call))?;
        let message_streams = self
            .messages
            .channels
            .values()
            .map(|channel| channel.staged.try_lock().ok_or_else(|| in_use(call)));
        Ok((slots, message_streams.collect::<Result<Vec<_>>>()?))
    }

    pub fn check_not_in_use(&self, call: &str) -> Result<()> {
        if self.runtime.has_async_calls() || self.p2p.num_held_slots() > 0 {
            Err(in_use(call))
        } else {
            Ok(())
        }
    }

    /// Gives async calls a moment to finish, and fails if one remains or a named slot is held.
    pub fn await_not_in_use(&self, call: &str) -> Result<()> {
        let deadline = Deadline::after(ASYNC_CALL_GRACE);
        while self.check_not_in_use(call).is_err() && deadline.remaining().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check_not_in_use(call)
    }

    /// Fails if a dispatch or a combine has been sent but not received.
    pub fn check_no_moe_half_pending(&self, call: &str) -> Result<()> {
        for batch in 0..self.runtime.memory.layout().sizes.slabs.batches {
            for op in [MoeOp::Dispatch, MoeOp::Combine] {
                if self.runtime.sequence(self.runtime.layout().moe_channel(op, batch)?) % 2 == 1 {
                    return Err(Error::invalid(format!(
                        "the {} of batch {batch} is between its halves: receive it before {call}",
                        op.name()
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn queue_counts(&self) -> Vec<QueueCounts> {
        let queue = |QueueChannels { peer, queue, send, recv }| {
            let pending = [send, recv].map(|channel| self.runtime.pending(channel));
            let done = [send, recv].map(|channel| {
                self.runtime.progress(channel).sequence.load(Relaxed)
                    + self.messages.channels[channel].posted.load(Relaxed)
            });
            QueueCounts {
                peer,
                queue: Some(queue),
                sent: done[0] + pending[0],
                received: done[1] + pending[1],
                busy: pending != [0; 2],
            }
        };
        // A queued batch may have any number of messages, so these count only what is done.
        let window = |QueueChannels { peer, send, recv, .. }| {
            let busy = self.runtime.pending(send) + self.runtime.pending(recv) > 0;
            let [sent, received] = [send, recv].map(|channel| self.runtime.sequence(channel));
            QueueCounts { peer, queue: None, sent, received, busy }
        };
        let layout = self.runtime.layout();
        layout.linked_queues().map(queue).chain(layout.windows().map(window)).collect()
    }

    /// Waits for all ranks' queued pipeline calls, and returns this rank's counts. It fails if they
    /// would leave a message or a receive unmatched between two ranks for which
    /// `must_be_empty(from, to)` holds, or in any window.
    ///
    /// This is collective. All ranks judge the same counts, and so decide alike.
    pub fn await_empty_queues(
        &self,
        call: &str,
        must_be_empty: impl Fn(usize, usize) -> bool,
    ) -> Result<Vec<QueueCounts>> {
        let deadline = Deadline::after(self.runtime.membership.status.timeout());
        let mut previous = Vec::new();
        loop {
            let ours = self.queue_counts();
            let late = ours.iter().any(|queue| queue.busy) && deadline.remaining().is_none();
            let ours =
                if late { Err(self.runtime.unresponsive(call, deadline.limit)) } else { Ok(ours) };
            let all = self.runtime.membership.all_gather(call, ours)?.or(Vec::new());
            let busy = all.iter().flatten().any(|queue| queue.busy);
            match unmatched(&all, &must_be_empty) {
                None if !busy => return Ok(all[self.runtime.rank()].clone()),
                // Counts that are read as a call completes can include it twice, but not in two
                // rounds running.
                Some(error) if !busy || all == previous => return Err(error),
                _ => previous = all,
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub(super) fn in_use(call: &str) -> Error {
    Error::invalid(format!(
        "{call} needs the pipeline to itself, but a call, an undelivered dictionary or a named \
         slot is using it"
    ))
}

/// The error for the first queue that must be empty, but whose two ends' counts differ.
fn unmatched(
    all: &[Vec<QueueCounts>],
    must_be_empty: impl Fn(usize, usize) -> bool,
) -> Option<Error> {
    all.iter().enumerate().find_map(|(from, queues)| {
        queues.iter().find_map(|&QueueCounts { peer: to, queue, sent, busy, .. }| {
            let back = all.get(to)?.iter().find(|back| back.peer == from && back.queue == queue)?;
            let (received, is_judged) =
                (back.received, queue.map_or(!busy && !back.busy, |_| must_be_empty(from, to)));
            (sent != received && is_judged)
                .then(|| Error::from(ErrorKind::Undelivered { from, to, sent, received }).on(to))
        })
    })
}
