//! Waiting on the CPU for calls that have been launched.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::Runtime;
use crate::base::{Deadline, Error, ErrorKind, Result};
use crate::memory::ChannelId;

/// `poll` spins for `SPIN_TIME`, and then sleeps for ever longer, up to `MAX_BACKOFF` at a time.
const SPIN_TIME: Duration = Duration::from_micros(500);
const MAX_BACKOFF: Duration = Duration::from_millis(1);

impl Runtime {
    /// Waits for the eager calls made so far, on all streams. It gives up when a channel completes
    /// none within `timeout`. `call` names the caller in that error.
    pub fn drain(&self, call: &str, timeout: Duration) -> Result<()> {
        self.layout().channels().try_for_each(|channel| self.drain_channel(channel, call, timeout))
    }

    pub fn drain_channel(&self, channel: ChannelId, call: &str, timeout: Duration) -> Result<()> {
        let (issued, mut seen, mut deadline) = (self.turns(channel), 0, Deadline::after(timeout));
        loop {
            self.membership.check()?;
            match self.progress(channel).turn.load(Acquire) {
                done if done >= issued => return Ok(()),
                done if done > seen => (seen, deadline) = (done, Deadline::after(timeout)),
                _ if deadline.remaining().is_some() => {
                    std::thread::sleep(Duration::from_micros(50))
                }
                _ => return Err(self.unresponsive(call, timeout)),
            }
        }
    }

    /// Waits until no eager call can be using a symmetric tensor that has been dropped, whether the
    /// call was made on this buffer or on another.
    pub fn await_heap_users(&self, call: &str) -> Result<()> {
        let timeout = self.membership.status.timeout();
        self.drain(call, timeout)?;
        if self.memory.persistent.is_used_elsewhere.load(Relaxed)
            && !self.memory.device.quiesce(timeout)?
        {
            return Err(self.unresponsive(call, timeout));
        }
        Ok(())
    }

    /// Waits until `ready` returns true or the epoch ends. `ready` is told whether the wait has
    /// stopped spinning. There is no deadline, so the awaited work must have its own.
    pub fn poll(&self, mut ready: impl FnMut(bool) -> Result<bool>) -> Result<()> {
        let since = Instant::now();
        loop {
            let waited = since.elapsed();
            if ready(waited > SPIN_TIME)? {
                return Ok(());
            }
            self.membership.check()?;
            if waited > SPIN_TIME {
                std::thread::sleep(MAX_BACKOFF.min(waited / 16));
            } else if waited > SPIN_TIME / 16 {
                std::thread::yield_now();
            } else {
                (0..8).for_each(|_| std::hint::spin_loop());
            }
        }
    }

    /// The error for this rank's own work not finishing within `waited`.
    pub fn unresponsive(&self, call: &str, waited: Duration) -> Error {
        ErrorKind::Unresponsive { call: call.into(), peer: self.rank(), waited }.into()
    }
}
