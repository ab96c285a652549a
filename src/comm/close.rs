//! Ending a rank's calls when its buffer closes, without ending the epoch for its peers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::epoch::EpochState;
use crate::base::{Deadline, ErrorKind, Result};
use crate::memory::ChannelId;
use crate::transport::Proxy;

/// How long a closing buffer lets its calls run before it aborts them.
const CLOSE_GRACE: Duration = Duration::from_millis(250);
/// How long a closing buffer waits for other threads to return from the calls that it has aborted.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_micros(50);

fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let deadline = Deadline::after(timeout);
    while condition() && deadline.remaining().is_some() {
        std::thread::sleep(POLL_PERIOD);
    }
}

impl EpochState {
    /// The channels with a call that is queued or running.
    fn busy_channels(&self) -> impl Iterator<Item = ChannelId> {
        self.runtime.layout().channels().filter(|&channel| {
            self.runtime.async_calls(channel) > 0 || self.runtime.pending(channel) > 0
        })
    }

    pub(super) fn is_busy(&self) -> bool {
        self.busy_channels().next().is_some()
    }

    /// The peer whose messages a channel receives, or `None` if it is no receive channel.
    fn sender_of(&self, channel: ChannelId) -> Option<usize> {
        let layout = self.runtime.layout();
        let mut queues = layout.linked_queues().chain(layout.windows());
        queues.find(|queue| queue.recv == channel).map(|queue| queue.peer)
    }

    /// For `destroy`: waits for the queued and async calls. It gives up when none makes progress
    /// within `timeout`.
    pub fn await_last_calls(&self, timeout: Duration) -> Result<()> {
        let (mut seen, mut deadline) = (Vec::new(), Deadline::after(timeout));
        loop {
            self.runtime.membership.check()?;
            let busy: Vec<_> = self.busy_channels().collect();
            let Some(&first) = busy.first() else { return Ok(()) };
            let only_receives = busy.iter().all(|&channel| self.sender_of(channel).is_some());
            if only_receives {
                // A receive's own timeout would end the epoch on all ranks, and lose what this rank
                // has sent. So only this loop's deadline applies.
                self.runtime.membership.status.set_timeout(Duration::MAX);
            }
            let counts = |&channel: &ChannelId| {
                let turn = self.runtime.progress(channel).turn.load(Relaxed);
                (channel, turn, self.runtime.async_calls(channel))
            };
            let progress: Vec<_> = busy.iter().map(counts).collect();
            if progress != seen {
                (seen, deadline) = (progress, Deadline::after(timeout));
            } else if deadline.remaining().is_none() {
                let peer = self.sender_of(first).unwrap_or(self.runtime.rank());
                let call = "destroy".into();
                return Err(ErrorKind::Unresponsive { call, peer, waited: timeout }.into());
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    pub fn await_calls_briefly(&self) {
        wait_while(CLOSE_GRACE, || self.runtime.membership.check().is_ok() && self.is_busy());
    }

    /// Ends every wait of this rank, without telling the peers. Unless the epoch had another error,
    /// the proxy goes on sending what kernels have queued.
    pub fn abort_locally(&self) {
        let set_draining = |on| self.runtime.proxy.iter().for_each(|proxy| proxy.set_draining(on));
        set_draining(true);
        set_draining(self.runtime.membership.control.abort_locally());
    }

    /// Ends the calls that remain, and delivers all that completed calls have sent. The
    /// communicator must have stopped handing out this epoch.
    pub fn close(self: &Arc<Self>) {
        // Each call holds a reference, and so does each named slot that the caller works in.
        let slots = || self.p2p.num_held_slots();
        let has_callers = || Arc::strong_count(self) > 1 + slots();
        if has_callers() || slots() > 0 || self.is_busy() {
            self.abort_locally();
            // A send that still completes must have its commands queued before the proxy ends.
            wait_while(RETURN_TIMEOUT, || has_callers() || self.runtime.has_async_calls());
        }
        self.runtime.proxy.iter().for_each(Proxy::close);
    }
}
