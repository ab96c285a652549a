//! What a profiler collects, and the file that it becomes. `docs/profiling.md` has the format.
//!
//! All times here are nanoseconds of the host's monotonic clock.

mod annotations;
mod chrome;
mod cupti;
mod latest;
mod timeline;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use annotations::{Annotations, Label};
pub(crate) use cupti::Cupti;
pub(crate) use latest::Latest;
use rustix::time::{ClockId, clock_gettime};
pub(crate) use timeline::{Op, Timeline};

use crate::sync::lock;

fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The clock that the host build of the kernels reads too.
pub(crate) fn now_ns() -> u64 {
    read_clock(ClockId::Monotonic)
}

/// What to add to a time of `other` to get ours, from the tightest of a few readings.
fn offset_from(other: impl Fn() -> u64) -> u64 {
    let sample = |_| {
        let (before, theirs, after) = (now_ns(), other(), now_ns());
        (after - before, before.midpoint(after).wrapping_sub(theirs))
    };
    (0..8).map(sample).min().map_or(0, |(_, offset)| offset)
}

pub(crate) fn thread_id() -> u64 {
    thread_local!(static ID: u64 = rustix::thread::gettid().as_raw_nonzero().get() as u64);
    ID.with(|id| *id)
}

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
pub(crate) struct CallLog {
    on: AtomicBool,
    launches: Mutex<Latest<Launch>>,
    /// When each epoch began, and its number.
    epochs: Mutex<Vec<(u64, u64)>>,
}

impl CallLog {
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// False if it is on already.
    pub fn start(&self, capacity: usize) -> bool {
        let mut launches = lock(&self.launches);
        if self.is_on() {
            return false;
        }
        *launches = Latest::new(capacity);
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

    pub fn snapshot(&self) -> Latest<Launch> {
        lock(&self.launches).clone()
    }

    pub fn stop(&self) {
        let mut launches = lock(&self.launches);
        *launches = Latest::default();
        self.on.store(false, Relaxed);
    }
}
