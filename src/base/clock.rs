//! The CPU's monotonic clock, in nanoseconds, and thread ids. Trace events are tagged with both.

use rustix::time::{ClockId, clock_gettime};

pub(crate) fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The monotonic clock, which the host back end's kernels read too.
pub(crate) fn now_ns() -> u64 {
    read_clock(ClockId::Monotonic)
}

/// What to add to a time of the `other` clock to get [`now_ns`], from the tightest of a few
/// readings.
pub(crate) fn offset_from(other: impl Fn() -> u64) -> u64 {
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
