//! The log of kernel launches, which is kept while a profiler is on.

use rustix_futex_sync::Mutex;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::{RingBuffer, now_ns};

/// The launch of one of a call's kernels.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub name: &'static str,
    pub token: u64,
    /// When the call began, in nanoseconds of `now_ns`.
    pub call_began: u64,
    /// When the launch began and ended, on the same clock.
    pub span: Range<u64>,
    pub thread: u64,
    /// The stream's id, or `None` if it was capturing.
    pub stream: Option<u64>,
}

/// A buffer's launches and epochs, while a profiler is on.
#[derive(Default)]
pub(crate) struct LaunchLog {
    on: AtomicBool,
    launches: Mutex<RingBuffer<Launch>>,
    /// When each epoch began, and its number.
    epochs: Mutex<Vec<(u64, u64)>>,
}

impl LaunchLog {
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// Turns the log on, for the last `capacity` launches. Returns false if it is on already.
    pub fn start(&self, capacity: usize) -> bool {
        let mut launches = self.launches.lock();
        if self.is_on() {
            return false;
        }
        *launches = RingBuffer::new(capacity);
        self.epochs.lock().clear();
        self.on.store(true, Relaxed);
        true
    }

    pub fn push(&self, launch: Launch) {
        self.launches.lock().push(launch);
    }

    /// Logs the start of an epoch. Call it after the old epoch's last kernel, and before the new
    /// one's first.
    pub fn begin_epoch(&self, number: u64) {
        if self.is_on() {
            self.epochs.lock().push((now_ns(), number));
        }
    }

    pub fn epochs(&self) -> Vec<(u64, u64)> {
        self.epochs.lock().clone()
    }

    pub fn snapshot(&self) -> RingBuffer<Launch> {
        self.launches.lock().clone()
    }

    pub fn stop(&self) {
        let mut launches = self.launches.lock();
        *launches = RingBuffer::default();
        self.on.store(false, Relaxed);
    }
}
