//! The watchdog's part in a parked receive: it wakes one that must not wait on, and reports one
//! that waits long. No kernel of such a receive is running to do either.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use crate::memory::{ChannelId, ProgressPage, StatusPage};
use crate::protocol::abi;

/// A buffer's receives that may park.
pub(super) struct ParkedReceives {
    progress: ProgressPage,
    /// Each with the `long_wait_word` that it was last seen parked with, and since when.
    channels: Vec<(ChannelId, Option<(u64, Instant)>)>,
}

impl ParkedReceives {
    pub fn new(progress: ProgressPage, channels: Vec<ChannelId>) -> Self {
        Self { progress, channels: channels.into_iter().map(|id| (id, None)).collect() }
    }

    /// Call it after setting the abort flag.
    pub fn wake_all(&self) {
        self.channels.iter().for_each(|&(id, _)| self.progress.channel(id).wake_receive());
    }

    /// Wakes those whose kernels would find a fault. Gives the `long_wait_word` of the receive that
    /// has been parked the longest, if that was parked at the last check too.
    pub fn check(&mut self, status: &StatusPage) -> Option<u64> {
        let mut longest = None;
        for (id, seen) in &mut self.channels {
            let (progress, before) = (self.progress.channel(*id), seen.take());
            let code = progress.parked_code();
            if code == 0 {
                continue;
            }
            let word = progress.parked.load(Relaxed);
            let known = before.filter(|before| before.0 == word);
            let (_, since) = *seen.insert(known.unwrap_or((word, Instant::now())));
            let has_left = status.get().has_left(abi::long_wait_peer(word) as usize);
            let is_late = code == abi::PARKED_UNTIL_TIMEOUT && since.elapsed() > status.timeout();
            if has_left || is_late || status.get().stop.load(SeqCst) != 0 {
                progress.wake_receive();
            }
            longest = longest.into_iter().chain(known).min_by_key(|&(_, since)| since);
        }
        longest.map(|(word, _)| word)
    }
}
