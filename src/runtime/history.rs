//! What a buffer remembers of its calls, from epoch to epoch.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::launch_log::LaunchLog;
use crate::base::lock;
use crate::memory::ProgressPage;
use crate::profiling::Purpose;
use crate::protocol::abi::ChannelTicket;

const MOST_CALLS: usize = 256;

/// How far a [`PastCall`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallState {
    /// It went into a graph, whose replays the host does not see.
    Captured,
    /// It is queued or running, or it has failed.
    Unfinished,
    /// It has run to its end, which for a receive of the wrong size is a refusal.
    Finished,
}

/// A line of [`ElasticBuffer::history`](crate::ElasticBuffer::history).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PastCall {
    /// Such as `all_reduce`. A dictionary shows as its pieces, and a dispatch as its halves.
    pub name: &'static str,
    /// Its channel, in words.
    pub channel: String,
    /// The epoch in which it was made.
    pub epoch: u64,
    /// How long ago that was.
    pub age: Duration,
    /// How far it got.
    pub state: CallState,
}

impl fmt::Display for PastCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, channel, epoch, age, state } = self;
        write!(f, "{age:.1?} ago, in epoch {epoch}: {name} ({channel}): {state:?}")
    }
}

struct Entry {
    name: &'static str,
    purpose: Purpose,
    epoch: u64,
    when: Instant,
    /// The channel and the turn, while the state may change.
    ticket: Option<(usize, u64)>,
    state: CallState,
}

impl Entry {
    fn state(&self, progress: &ProgressPage) -> CallState {
        // Pairs with the kernels' `leave`.
        let is_done = |(channel, turn)| progress.channel(channel).turn.load(Acquire) >= turn;
        if self.ticket.is_some_and(is_done) { CallState::Finished } else { self.state }
    }
}

pub(crate) struct CallHistory {
    tokens: AtomicU64,
    /// The profiler's.
    pub log: LaunchLog,
    recent: Mutex<VecDeque<Entry>>,
}

impl Default for CallHistory {
    fn default() -> Self {
        let recent = Mutex::new(VecDeque::with_capacity(MOST_CALLS));
        Self { tokens: AtomicU64::new(1), log: LaunchLog::default(), recent }
    }
}

impl CallHistory {
    /// Tells a call from all others on the buffer.
    pub fn next_token(&self) -> u64 {
        self.tokens.fetch_add(1, Relaxed)
    }

    pub fn note(&self, name: &'static str, purpose: Purpose, epoch: u64, ticket: &ChannelTicket) {
        let ticket = (ticket.turn != 0).then_some((ticket.index as usize, ticket.turn));
        let state = ticket.map_or(CallState::Captured, |_| CallState::Unfinished);
        let (when, mut recent) = (Instant::now(), lock(&self.recent));
        if recent.len() == MOST_CALLS {
            recent.pop_front();
        }
        recent.push_back(Entry { name, purpose, epoch, when, ticket, state });
    }

    /// No kernel of the calls so far will run any more, and the channels' turns begin again.
    pub fn close_epoch(&self, progress: &ProgressPage) {
        for entry in &mut *lock(&self.recent) {
            (entry.state, entry.ticket) = (entry.state(progress), None);
        }
    }

    pub fn read(&self, progress: &ProgressPage) -> Vec<PastCall> {
        let describe = |entry: &Entry| PastCall {
            name: entry.name,
            channel: entry.purpose.name(),
            epoch: entry.epoch,
            age: entry.when.elapsed(),
            state: entry.state(progress),
        };
        lock(&self.recent).iter().map(describe).collect()
    }
}
