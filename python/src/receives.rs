//! Which thread's receives are pending, so that `close` does not wait for another thread's.
//!
//! On a GPU a receive is a queued kernel, and threads share PyTorch's default stream. A wait for
//! that stream would last until a message comes, which for an idle stage may be never.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use elastic_buffer::{Backend, CallState, Channel, ElasticBuffer, Result};

use crate::arguments::Options;

/// How long `close` waits for calls that are queued behind another thread's receive.
const BLOCKED_WAIT: Duration = Duration::from_secs(1);

/// How long `close` waits for a receive that is counted here to appear in the history. A captured
/// one never does.
const QUEUEING_WAIT: Duration = Duration::from_millis(100);

/// A peer's pipeline messages, or its messages of any size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Pipeline(usize),
    Window(usize),
}

impl Source {
    fn channel(self) -> Channel {
        match self {
            Self::Pipeline(peer) => Channel::RecvFrom(peer),
            Self::Window(peer) => Channel::WindowFrom(peer),
        }
    }
}

/// The last receive from one source.
#[derive(Clone, Copy)]
struct Last {
    thread: ThreadId,
    stream: usize,
    /// The value of the channel's `completed` once this receive has run.
    count: u64,
}

/// This epoch's last receive from each source.
#[derive(Clone, Default)]
pub struct Receives(BTreeMap<Source, Last>);

impl Receives {
    /// Counts a receive. Call it before the receive is queued.
    pub fn add<B: Backend>(&mut self, buffer: &ElasticBuffer<B>, from: Source, options: Options) {
        // If there is no such peer, the receive itself will say so.
        let Ok(completed) = buffer.completed(from.channel()) else { return };
        let count = self.0.get(&from).map_or(0, |last| last.count).max(completed) + 1;
        self.0
            .insert(from, Last { thread: thread::current().id(), stream: options.stream(), count });
    }

    /// Takes back a receive that was refused.
    pub fn undo(&mut self, from: Source) {
        self.0.entry(from).and_modify(|last| last.count = last.count.saturating_sub(1));
    }

    /// Records that no receive from this source is pending.
    pub fn clear(&mut self, from: Source) {
        self.0.remove(&from);
    }

    pub fn of_other_threads(&self) -> Self {
        let (mut others, this) = (self.clone(), thread::current().id());
        others.0.retain(|_, last| last.thread != this);
        others
    }

    /// Waits for all work on the stream except these receives. Returns false if they hold up other
    /// calls.
    pub fn await_other_calls<B: Backend>(
        &self,
        buffer: &ElasticBuffer<B>,
        options: Options,
    ) -> Result<bool> {
        let is_receive = |name: &&str| matches!(*name, "recv" | "pp_recv" | "send_recv");
        let began = Instant::now();
        let mut blocked_since = began;
        loop {
            let (mut num_pending, mut is_on_stream) = (0, false);
            for (&from, last) in &self.0 {
                let pending = last.count.saturating_sub(buffer.completed(from.channel())?);
                num_pending += pending as usize;
                is_on_stream |= pending > 0 && last.stream == options.stream();
            }
            let unfinished = unfinished_calls(buffer);
            let is_queued = unfinished.iter().any(is_receive);
            if !is_on_stream || (!is_queued && began.elapsed() > QUEUEING_WAIT) {
                return buffer.synchronize(options.call()).map(|()| true);
            }
            buffer.status()?;
            // The history has a line for each direction of a `send_recv`.
            let num_halves = unfinished.iter().filter(|&&name| name == "send_recv").count();
            let num_calls = unfinished.len() - num_halves / 2;
            if is_queued && unfinished.iter().all(is_receive) && num_calls <= num_pending {
                return Ok(true);
            }
            if !unfinished.first().is_some_and(is_receive) {
                blocked_since = Instant::now(); // that call has a deadline of its own
            } else if blocked_since.elapsed() > BLOCKED_WAIT {
                return Ok(false);
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The names of this epoch's unfinished calls, the oldest first.
fn unfinished_calls<B: Backend>(buffer: &ElasticBuffer<B>) -> Vec<&'static str> {
    let (epoch, calls) = (buffer.epoch(), buffer.history().into_iter());
    let unfinished =
        calls.filter(|call| (call.epoch, call.state) == (epoch, CallState::Unfinished));
    unfinished.map(|call| call.name).collect()
}
