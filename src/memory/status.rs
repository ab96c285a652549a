//! The pinned pages through which kernels and CPU threads report their state to each other.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::CACHE_LINE;
use super::channel_id::ChannelId;
use crate::device::SharedMemory;
use crate::protocol::abi::{Progress, Status, Trap};

/// The page with an epoch's `Status`.
#[derive(Clone)]
pub(crate) struct StatusPage(pub Arc<SharedMemory>);

impl StatusPage {
    pub fn get(&self) -> &Status {
        self.0.atomic(0)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.get().timeout_ns.load(Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.get().timeout_ns.store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

impl Status {
    /// The acquires here and in `wait.h` pair with these stores.
    pub fn set_left(&self, peer: usize) {
        for word in [&self.left[peer / 64], &self.any_left] {
            word.fetch_or(1 << (peer % 64), SeqCst);
        }
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.left[peer / 64].load(SeqCst) >> (peer % 64) & 1 == 1
    }
}

/// The page with each channel's progress. It outlives epochs, since graphs have its addresses.
#[derive(Clone)]
pub(crate) struct ProgressPage(pub Arc<SharedMemory>);

impl ProgressPage {
    /// The offset of the `Trap`, between the clock and the first channel.
    pub const TRAP_OFFSET: usize = size_of::<u64>();

    pub fn trap(&self) -> &Trap {
        self.0.atomic(Self::TRAP_OFFSET)
    }

    /// The word in which the clock kernel stores the device's time for the profiler.
    pub fn clock(&self) -> &AtomicU64 {
        self.0.atomic(0)
    }

    /// Each channel has a cache line, after the line of the clock and the trap.
    pub(super) fn offset(channel: ChannelId) -> usize {
        const _: () = assert!(size_of::<Progress>() <= CACHE_LINE);
        const _: () = assert!(ProgressPage::TRAP_OFFSET + size_of::<Trap>() <= CACHE_LINE);
        (1 + channel.index()) * CACHE_LINE
    }

    pub fn channel(&self, channel: ChannelId) -> &Progress {
        self.0.atomic(Self::offset(channel))
    }
}
