//! Dividing the pipeline's memory anew.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{Deadline, Error, ErrorKind, Operation, Result, lock};
use crate::memory::Slots;
use crate::runtime::Runtime;

const CALL: &str = "pp_set_config";

/// One rank's counts on one lane, with queued calls counted as done.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct QueueCounts {
    peer: usize,
    queue: usize,
    sent: u64,
    received: u64,
    busy: bool,
}

impl Runtime {
    pub fn set_pipeline_config(&self, max_tensor_bytes: usize, max_inflight: usize) -> Result<()> {
        let _one_at_a_time = lock(&self.host_call);
        self.check_awake()?;
        let built = self.memory.layout().sizes.slots;
        let wanted = Slots { max_tensor_bytes, max_inflight, ..built };
        let slots = self.slots.try_write().map_err(|_| in_use(CALL));
        let usable = slots.as_ref().map_err(Error::clone).and_then(|_| {
            self.check_not_in_use(CALL)?;
            wanted.check().map(|()| wanted)
        });

        let show = |slots: &Slots| format!("({}, {})", slots.max_tensor_bytes, slots.max_inflight);
        self.membership.all_gather(CALL, usable)?.check_setting(CALL, show)?;
        if wanted.bytes() > built.bytes() {
            let place = format!(
                "the {} bytes that the pipeline was built with for each peer",
                built.bytes()
            );
            return Err(ErrorKind::OutOfMemory { bytes: wanted.bytes(), place }.into());
        }

        let before = self.await_empty_queues(CALL, |_, _| true)?;
        // From here on the ranks could end up divided differently, so a failure ends the epoch.
        let written = self.memory.write_slots(wanted).and_then(|()| {
            if self.snapshot() == before {
                return Ok(());
            }
            Err(ErrorKind::ConcurrentUse { operation: Operation::Send }.into()) // a graph ran
        });
        self.or_fail(self.membership.all_gather(CALL, written))?;
        *slots? = wanted;
        self.revision.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Until the result is dropped, other threads' messages wait before they begin.
    pub fn hold_pipeline(&self, call: &str) -> Result<impl Sized + use<'_>> {
        let slots = self.slots.try_write().map_err(|_| in_use(call))?;
        let message_streams =
            self.channels.iter().map(|channel| channel.staged.try_lock().map_err(|_| in_use(call)));
        Ok((slots, message_streams.collect::<Result<Vec<_>>>()?))
    }

    /// The slots as they are divided now, after how many divisions.
    pub fn slot_config(&self) -> (u64, Slots) {
        (self.revision.load(Relaxed), *self.read_slots())
    }

    pub fn holds_a_slot(&self) -> bool {
        self.channels.iter().any(|channel| channel.held.load(Relaxed))
    }

    pub fn check_not_in_use(&self, call: &str) -> Result<()> {
        let has_async_calls = (0..self.channels.len()).any(|channel| self.has_async_calls(channel));
        if has_async_calls || self.holds_a_slot() { Err(in_use(call)) } else { Ok(()) }
    }

    fn snapshot(&self) -> Vec<QueueCounts> {
        let queue = |(peer, queue, channel): (usize, usize, usize)| {
            let pending = [channel, channel + 1].map(|channel| self.pending(channel));
            let done = [channel, channel + 1].map(|channel| {
                self.progress(channel).sequence.load(Relaxed)
                    + self.channels[channel].posted.load(Relaxed)
            });
            QueueCounts {
                peer,
                queue,
                sent: done[0] + pending[0],
                received: done[1] + pending[1],
                busy: pending != [0; 2],
            }
        };
        self.memory.layout().queues().map(queue).collect()
    }

    /// Waits for queued calls, unless they would still leave a message or a receive unmatched
    /// between two ranks that `matter`. All ranks judge the same snapshots, and so decide alike.
    pub fn await_empty_queues(
        &self,
        call: &str,
        matter: impl Fn(usize, usize) -> bool,
    ) -> Result<Vec<QueueCounts>> {
        let deadline = Deadline::after(self.membership.status.timeout());
        let mut previous = Vec::new();
        loop {
            let ours = self.snapshot();
            let late = ours.iter().any(|queue| queue.busy) && deadline.remaining().is_none();
            let all = self
                .membership
                .all_gather(
                    call,
                    if late { Err(self.still_busy(call, deadline.limit)) } else { Ok(ours) },
                )?
                .or(Vec::new());
            let busy = all.iter().flatten().any(|queue| queue.busy);
            match unmatched(&all, &matter) {
                None if !busy => return Ok(all[self.rank()].clone()),
                // A snapshot taken as a call completes can count it twice, but not twice running.
                Some(error) if !busy || all == previous => return Err(error),
                _ => previous = all,
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn in_use(call: &str) -> Error {
    Error::invalid(format!(
        "{call} needs the pipeline to itself, but a call, an undelivered dictionary or a named slot is using it"
    ))
}

fn unmatched(all: &[Vec<QueueCounts>], matter: impl Fn(usize, usize) -> bool) -> Option<Error> {
    all.iter().enumerate().find_map(|(from, queues)| {
        queues.iter().find_map(|&QueueCounts { peer: to, queue, sent, .. }| {
            let received =
                all.get(to)?.iter().find(|back| back.peer == from && back.queue == queue)?.received;
            (sent != received && matter(from, to))
                .then(|| Error::from(ErrorKind::Undelivered { from, to, sent, received }).on(to))
        })
    })
}
