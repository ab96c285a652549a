//! Ending a rank's calls when its buffer closes, without ending the epoch for its peers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::{Deadline, ErrorKind, Result};
use crate::message::EpochState;
use crate::runtime::Runtime;
use crate::transport::Proxy;

/// How long a closing buffer lets its calls run before it aborts them.
const GRACE: Duration = Duration::from_millis(250);
/// How long it then waits for other threads to return from theirs.
const RETURN_LIMIT: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_micros(50);

fn wait_while(limit: Duration, condition: impl Fn() -> bool) {
    let deadline = Deadline::after(limit);
    while condition() && deadline.remaining().is_some() {
        std::thread::sleep(POLL_PERIOD);
    }
}

impl Runtime {
    /// The channels with a call that is queued or running.
    fn busy_channels(&self) -> impl Iterator<Item = usize> {
        (0..self.channels.len())
            .filter(|&channel| self.has_async_calls(channel) || self.pending(channel) > 0)
    }

    fn is_busy(&self) -> bool {
        self.busy_channels().next().is_some()
    }

    /// The peer that a channel receives messages from, if that is its job.
    fn sender_of(&self, channel: usize) -> Option<usize> {
        let mut queues = self.memory.layout().queues();
        queues.find(|&(_, _, send_channel)| send_channel + 1 == channel).map(|(peer, ..)| peer)
    }

    /// Waits for the queued calls, blocking or not, while one of them moves within each `patience`.
    pub fn await_last_calls(&self, patience: Duration) -> Result<()> {
        let (mut seen, mut deadline) = (Vec::new(), Deadline::after(patience));
        loop {
            self.membership.check()?;
            let busy: Vec<_> = self.busy_channels().collect();
            let Some(&first) = busy.first() else { return Ok(()) };
            let only_receives = busy.iter().all(|&channel| self.sender_of(channel).is_some());
            if only_receives {
                // A receive's own timeout would end the epoch on all ranks, and lose what this rank
                // has sent. The deadline here takes its place.
                self.membership.status.set_timeout(Duration::MAX);
            }
            let counts = |&channel: &usize| {
                let turn = self.progress(channel).turn.load(Relaxed);
                (channel, turn, self.channels[channel].async_calls.load(Relaxed))
            };
            let progress: Vec<_> = busy.iter().map(counts).collect();
            if progress != seen {
                (seen, deadline) = (progress, Deadline::after(patience));
            } else if deadline.remaining().is_none() {
                let peer = self.sender_of(first).unwrap_or(self.rank());
                let call = "destroy".into();
                return Err(ErrorKind::Unresponsive { call, peer, waited: patience }.into());
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    pub fn await_calls_briefly(&self) {
        wait_while(GRACE, || self.membership.check().is_ok() && self.is_busy());
    }

    /// Ends every wait of this rank. The peers are not told, and the proxy goes on.
    pub fn abort_locally(&self) {
        let set_draining = |on| self.proxy.iter().for_each(|proxy| proxy.set_draining(on));
        set_draining(true);
        set_draining(self.membership.control.abort_locally());
    }
}

impl EpochState {
    /// Ends the calls that remain, and delivers all that completed calls have sent. No new call may
    /// be able to get the engine.
    pub fn close(self: &Arc<Self>) {
        // Each call holds a reference, and so does each named slot that the caller works in.
        let slots = || self.channels.iter().filter(|channel| channel.held.load(Relaxed)).count();
        let has_callers = || Arc::strong_count(self) > 1 + slots();
        if has_callers() || slots() > 0 || self.is_busy() {
            self.abort_locally();
            // A send that still completes must have its commands queued before the proxy ends.
            let has_async_calls =
                || (0..self.channels.len()).any(|channel| self.has_async_calls(channel));
            wait_while(RETURN_LIMIT, || has_callers() || has_async_calls());
        }
        self.proxy.iter().for_each(Proxy::close);
    }
}
