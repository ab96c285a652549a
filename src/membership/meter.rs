//! Counting a buffer's calls, bytes, waits and recoveries.
//!
//! A call pays one addition, for its bytes. The kernels count the calls anyway, in the progress
//! page, and the watchdog samples the long waits.

use rustix_futex_sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::heartbeat::SCHEDULING_SLACK;
use crate::base::{Counters, Operation, Traffic, Wait};
use crate::memory::{ChannelId, ChannelRole, Direction, Layout, ProgressPage};
use crate::protocol::abi;

/// The kinds of call that are counted apart.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallKind {
    Collective,
    Send,
    Recv,
    Moe,
}

/// A value for each [`CallKind`].
type ByKind<T> = [T; 4];

/// A channel of the current epoch.
struct CountedChannel {
    id: ChannelId,
    kind: CallKind,
    /// The peer of a pipeline channel.
    peer: Option<usize>,
    /// The channel's count of calls when callers got the epoch.
    start: u64,
}

/// A wait that the watchdog has seen lately.
struct LongWait {
    wait: Wait,
    since: Instant,
    last_seen: Instant,
}

#[derive(Default)]
struct Totals {
    /// Of the epochs that have ended.
    earlier: ByKind<Traffic>,
    /// It is empty between epochs, so the calls of a set-up are not counted.
    channels: Vec<CountedChannel>,
    waits: Vec<LongWait>,
    /// By rank slot.
    waited: Vec<Duration>,
    recoveries: u64,
}

/// One buffer's counters, which its calls and the watchdog share.
pub(crate) struct Meter {
    progress: ProgressPage,
    /// Of the current epoch.
    bytes: ByKind<AtomicU64>,
    totals: Mutex<Totals>,
}

impl Meter {
    pub fn new(progress: ProgressPage, capacity: usize) -> Self {
        let totals = Totals { waited: vec![Duration::ZERO; capacity], ..Totals::default() };
        Self { progress, bytes: Default::default(), totals: Mutex::new(totals) }
    }

    #[inline]
    pub fn add_bytes(&self, kind: CallKind, bytes: u64) {
        self.bytes[kind as usize].fetch_add(bytes, Relaxed);
    }

    pub fn add_recovery(&self) {
        self.totals.lock().recoveries += 1;
    }

    /// Starts counting. Call it once the set-up's kernels have ended, before callers get the epoch.
    pub fn begin_epoch(&self, layout: &Layout) {
        let counted = |id| {
            let (kind, peer) = match layout.role(id) {
                ChannelRole::Collectives => (CallKind::Collective, None),
                ChannelRole::Queue { direction, peer, .. }
                | ChannelRole::Window { direction, peer } => (direction.into(), Some(peer)),
                ChannelRole::Moe { .. } => (CallKind::Moe, None),
                ChannelRole::Fetches | ChannelRole::Unused => return None,
            };
            Some(CountedChannel { id, kind, peer, start: self.completed(id, kind) })
        };
        let mut totals = self.totals.lock();
        self.bytes.iter().for_each(|bytes| bytes.store(0, Relaxed));
        totals.channels = layout.channels().filter_map(counted).collect();
    }

    /// Stops counting. Call it once no kernel runs, before the next set-up resets the channels.
    pub fn end_epoch(&self) {
        let mut totals = self.totals.lock();
        totals.earlier = self.traffic(&totals);
        totals.channels.clear();
        totals.waits.clear();
    }

    /// An MoE channel counts the halves of its calls.
    fn completed(&self, channel: ChannelId, kind: CallKind) -> u64 {
        self.progress.channel(channel).sequence.load(Relaxed) >> u32::from(kind == CallKind::Moe)
    }

    fn traffic(&self, totals: &Totals) -> ByKind<Traffic> {
        let mut all = totals.earlier;
        for &CountedChannel { id, kind, start, .. } in &totals.channels {
            all[kind as usize].calls += self.completed(id, kind).saturating_sub(start);
        }
        if !totals.channels.is_empty() {
            all.iter_mut().zip(&self.bytes).for_each(|(it, bytes)| it.bytes += bytes.load(Relaxed));
        }
        all
    }

    pub fn counters(&self) -> Counters {
        let totals = self.totals.lock();
        let [collectives, sends, receives, moe] = self.traffic(&totals);
        let wait_seconds = totals.waited.iter().map(Duration::as_secs_f64).collect();
        Counters { collectives, sends, receives, moe, wait_seconds, recoveries: totals.recoveries }
    }

    /// The long waits of the calls that still run, each with its length so far.
    pub(super) fn waits(&self) -> Vec<(Wait, Duration)> {
        let totals = self.totals.lock();
        let current = totals.waits.iter().filter(|it| self.is_under_way(&totals, it.wait));
        let mut waits = Vec::from_iter(current.map(|it| (it.wait, it.since.elapsed())));
        waits.sort_by_key(|pair| std::cmp::Reverse(pair.1));
        waits
    }

    /// Whether the call that has reported `wait` may still be running.
    fn is_under_way(&self, totals: &Totals, wait: Wait) -> bool {
        let Some((kind, peer)) = channel_of(wait) else { return !totals.channels.is_empty() };
        totals.channels.iter().filter(|it| (it.kind, it.peer) == (kind, peer)).any(|channel| {
            // A wait's word has only the low bits of its sequence.
            let word = abi::long_wait_word(self.completed(channel.id, kind), 0, 0);
            abi::long_wait_sequence(word) == wait.sequence
        })
    }

    /// Takes the long wait that was reported in the `elapsed` time since the last sample, if any.
    /// It counts only if its call still runs, or a brief wait would count as the whole interval.
    pub(super) fn sample(&self, wait: Option<Wait>, elapsed: Duration) {
        let (mut totals, now) = (self.totals.lock(), Instant::now());
        if let Some(wait) = wait.filter(|&wait| self.is_under_way(&totals, wait)) {
            // Several calls may wait at once, and a collective for one peer after another.
            let call = |wait: Wait| (wait.operation, wait.sequence, channel_of(wait));
            let known = totals.waits.iter().position(|it| call(it.wait) == call(wait));
            let counted_until = totals.waits.iter().map(|it| it.last_seen).max();
            let (since, time) = match known.zip(counted_until) {
                Some((index, until)) => (totals.waits.swap_remove(index).since, now - until),
                None => (now, elapsed.min(SCHEDULING_SLACK)),
            };
            totals.waits.push(LongWait { wait, since, last_seen: now });
            totals.waited.get_mut(wait.peer).into_iter().for_each(|waited| *waited += time);
        }
        totals.waits.retain(|it| now - it.last_seen < SCHEDULING_SLACK);
    }
}

/// The kind and the peer of the channels on which a wait can be. A caller's own kernel has none.
fn channel_of(wait: Wait) -> Option<(CallKind, Option<usize>)> {
    Some(match wait.operation {
        Operation::WaitUntil => return None,
        Operation::Send | Operation::WindowSend => (CallKind::Send, Some(wait.peer)),
        Operation::Recv | Operation::WindowRecv => (CallKind::Recv, Some(wait.peer)),
        Operation::Dispatch | Operation::Combine => (CallKind::Moe, None),
        _ => (CallKind::Collective, None),
    })
}

impl From<Direction> for CallKind {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Send => Self::Send,
            Direction::Recv => Self::Recv,
        }
    }
}
