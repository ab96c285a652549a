//! A buffer's most recent calls, across epochs. PyTorch calls this a flight recorder.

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
    /// It was captured in a graph. The history does not see replays.
    Captured,
    /// It is queued or running, or it has failed.
    Unfinished,
    /// It has run to its end. A receive that refused a message of the wrong size counts too.
    Finished,
}

/// An entry of [`ElasticBuffer::history`](crate::ElasticBuffer::history).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PastCall {
    /// The operation, such as `all_reduce`. A dictionary shows as its pieces, and a dispatch as its
    /// two halves.
    pub name: &'static str,
    /// Its channel, in words.
    pub channel: String,
    /// The epoch in which it was made.
    pub epoch: u64,
    /// How long ago it was made.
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
    /// The call's channel and turn. It is `None` once `state` is final.
    ticket: Option<(ChannelId, u64)>,
    state: CallState,
}

impl Entry {
    fn state(&self, progress: &ProgressPage) -> CallState {
        // Pairs with the kernels' `release_channel`.
        let is_done = |(channel, turn)| progress.channel(channel).turn.load(Acquire) >= turn;
        if self.ticket.is_some_and(is_done) { CallState::Finished } else { self.state }
    }
}

pub(crate) struct CallHistory {
    /// The next call's token.
    tokens: AtomicU64,
    /// The launches that a profiler records.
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
    /// A number that no other call on the buffer has.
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

    /// Makes each entry's state final, since the next epoch counts turns from the start. No kernel
    /// of the calls so far may run any more.
    pub fn close_epoch(&self, progress: &ProgressPage) {
        for entry in &mut *self.recent.lock() {
            (entry.state, entry.ticket) = (entry.state(progress), None);
        }
    }

    /// The oldest eager call of the current epoch that has not finished.
    pub fn oldest_unfinished(&self, progress: &ProgressPage) -> Option<&'static str> {
        let is_unfinished =
            |it: &&Entry| it.ticket.is_some() && it.state(progress) == CallState::Unfinished;
        self.recent.lock().iter().find(is_unfinished).map(|entry| entry.name)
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
