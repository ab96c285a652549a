//! The host's log of kernel launches, which is kept while a profiler is on.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::{RingBuffer, lock, now_ns};

/// The launch of one of a call's kernels.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub name: &'static str,
    pub token: u64,
    pub call_began: u64,
    pub span: Range<u64>,
    pub thread: u64,
    /// `None` if the stream was capturing.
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

    /// False if it is on already.
    pub fn start(&self, capacity: usize) -> bool {
        let mut launches = lock(&self.launches);
        if self.is_on() {
            return false;
        }
        *launches = RingBuffer::new(capacity);
        lock(&self.epochs).clear();
        self.on.store(true, Relaxed);
        true
    }

    pub fn push(&self, launch: Launch) {
        lock(&self.launches).push(launch);
    }

    /// Call it after the last kernel of the old epoch, and before the first of the new.
    pub fn begin_epoch(&self, number: u64) {
        if self.is_on() {
            lock(&self.epochs).push((now_ns(), number));
        }
    }

    pub fn epochs(&self) -> Vec<(u64, u64)> {
        lock(&self.epochs).clone()
    }

    pub fn snapshot(&self) -> RingBuffer<Launch> {
        lock(&self.launches).clone()
    }

    pub fn stop(&self) {
        let mut launches = lock(&self.launches);
        *launches = RingBuffer::default();
        self.on.store(false, Relaxed);
    }
}
