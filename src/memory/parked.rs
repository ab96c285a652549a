//! Waking parked receives from the CPU. `cuda/p2p/park.cuh` has the protocol.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use super::CACHE_LINE;
use super::channel_id::ChannelId;
use super::layout::Layout;
use super::status::ProgressPage;
use crate::protocol::abi::{self, Progress, SignalPad};

const _: () = assert!(abi::QUEUE_PROGRESS_BYTES == 2 * CACHE_LINE);

impl Progress {
    /// The `PARKED_` code, or 0 if no receive is parked.
    pub(crate) fn parked_code(&self) -> u32 {
        self.wake.load(SeqCst) as u32
    }

    /// Wakes the channel's receive, if it is parked. The reason must have been stored with `SeqCst`.
    pub(crate) fn wake_receive(&self) {
        if self.parked_code() != 0 {
            self.wake.fetch_and(abi::wake_word(u64::MAX), SeqCst);
        }
    }
}

/// Wakes one rank's receives from one proxied peer.
#[derive(Clone)]
pub(crate) struct ReceiveWaker {
    progress: ProgressPage,
    /// By queue.
    channels: Vec<ChannelId>,
}

impl ReceiveWaker {
    /// `progress` and `layout` are the receiver's.
    pub fn new(progress: ProgressPage, layout: &Layout, sender: usize) -> Self {
        let queues = layout.linked_queues().filter(|queue| queue.peer == sender);
        Self { progress, channels: queues.map(|queue| queue.recv).collect() }
    }

    /// Call it after storing the word at the offset `signal` of the sender's signal pad.
    pub fn after_signal(&self, signal: u32) {
        let Some(offset) = (signal as usize).checked_sub(offset_of!(SignalPad, announced)) else {
            return;
        };
        let queue = (offset / size_of::<u64>() + 1).saturating_sub(abi::MAX_INFLIGHT);
        if let Some(&channel) = self.channels.get(queue) {
            self.progress.channel(channel).wake_receive();
        }
    }
}
