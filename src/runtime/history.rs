//! What a buffer remembers of its calls, from epoch to epoch.

use rustix_futex_sync::Mutex;
use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::launch_log::LaunchLog;
use crate::memory::{ChannelId, ChannelRole, ProgressPage};
use crate::protocol::abi::ChannelTicket;

const MAX_CALLS: usize = 256;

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
    role: ChannelRole,
    epoch: u64,
    when: Instant,
    /// The channel and the turn, while the state may change.
    ticket: Option<(ChannelId, u64)>,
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
        let recent = Mutex::new(VecDeque::with_capacity(MAX_CALLS));
        Self { tokens: AtomicU64::new(1), log: LaunchLog::default(), recent }
    }
}

impl CallHistory {
    /// Tells a call from all others on the buffer.
    pub fn next_token(&self) -> u64 {
        self.tokens.fetch_add(1, Relaxed)
    }

    pub fn record(
        &self,
        name: &'static str,
        (channel, role): (ChannelId, ChannelRole),
        epoch: u64,
        ticket: &ChannelTicket,
    ) {
        let ticket = (ticket.turn != 0).then_some((channel, ticket.turn));
        let state = ticket.map_or(CallState::Captured, |_| CallState::Unfinished);
        let (when, mut recent) = (Instant::now(), self.recent.lock());
        if recent.len() == MAX_CALLS {
            recent.pop_front();
        }
        recent.push_back(Entry { name, role, epoch, when, ticket, state });
    }

    /// No kernel of the calls so far will run any more, and the channels' turns begin again.
    pub fn close_epoch(&self, progress: &ProgressPage) {
        for entry in &mut *self.recent.lock() {
            (entry.state, entry.ticket) = (entry.state(progress), None);
        }
    }

    pub fn read(&self, progress: &ProgressPage) -> Vec<PastCall> {
        let describe = |entry: &Entry| PastCall {
            name: entry.name,
            channel: entry.role.to_string(),
            epoch: entry.epoch,
            age: entry.when.elapsed(),
            state: entry.state(progress),
        };
        self.recent.lock().iter().map(describe).collect()
    }
}
