//! What both ends of a verbs link use: its rails, and the credits for its messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use cxx::UniquePtr;

use super::ffi::{Completion, Pair, Request, Verb};
use super::nic::{Adapter, Exposed};
use super::ports::Port;
use super::{DEPTH, SLOTS, ffi};

/// A NIC gives up by itself after 8 s, but with its own port down it may say nothing at all.
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const SILENCE_WHEN_DOWN: Duration = Duration::from_secs(2);

/// Counts of messages, between a link's two ends on one rank.
#[derive(Default)]
pub(super) struct Credits {
    /// Ours that the peer has read.
    pub returned: AtomicU64,
    /// Its that we have read, and have yet to tell it of.
    pub owed: AtomicU32,
}

impl Credits {
    pub fn are_due(&self) -> bool {
        self.owed.load(Relaxed) as usize >= SLOTS / 2
    }
}

pub(super) struct Target {
    /// Ours, for what reads bring.
    pub scratch: u64,
    /// To the peer's inboxes.
    pub remote_key: u32,
}

pub(super) struct Rail {
    pub pair: Arc<UniquePtr<Pair>>,
    pub adapter: Arc<Adapter>,
    port: Port,
    pub data: Option<Exposed>,
    pub target: Target,
    /// Requests are numbered from 1. The last ones are in `batch`, and not yet posted.
    pub issued: u64,
    pub completed: u64,
    batch: Vec<Request>,
    /// The bytes of each request under way, and their sum.
    sizes: VecDeque<u32>,
    pub in_flight: u64,
    /// The remote address of the last byte written, if no read has followed yet.
    pub unconfirmed: Option<u64>,
    last_news: Instant,
}

impl Rail {
    pub fn new(
        pair: Arc<UniquePtr<Pair>>,
        adapter: Arc<Adapter>,
        port: Port,
        data: Option<Exposed>,
        target: Target,
    ) -> Self {
        Self {
            pair,
            adapter,
            port,
            data,
            target,
            issued: 0,
            completed: 0,
            batch: Vec::new(),
            sizes: VecDeque::new(),
            in_flight: 0,
            unconfirmed: None,
            last_news: Instant::now(),
        }
    }

    pub fn free(&self) -> u64 {
        DEPTH as u64 - (self.issued - self.completed)
    }

    pub fn issue(
        &mut self,
        verb: Verb,
        (address, bytes): (u64, u32),
        local_key: u32,
        remote_address: u64,
        immediate: u32,
    ) -> u64 {
        if self.issued == self.completed {
            self.last_news = Instant::now();
        }
        self.issued += 1;
        self.sizes.push_back(bytes);
        self.in_flight += u64::from(bytes);
        let (id, remote_key) = (self.issued, self.target.remote_key);
        self.batch.push(Request {
            id,
            verb,
            address,
            bytes,
            local_key,
            remote_address,
            remote_key,
            immediate,
        });
        id
    }

    pub fn post(&mut self) -> Result<bool, String> {
        if self.batch.is_empty() {
            return Ok(false);
        }
        // SAFETY: staging stays as it is until the peer answers, a message's slot until its request
        // completes, and nothing but NICs touches the scratch bytes.
        unsafe { self.pair.post(&self.batch) }.map_err(|error| format!("cannot {error}"))?;
        self.batch.clear();
        Ok(true)
    }

    pub fn reap(&mut self) -> Result<bool, String> {
        if self.issued == self.completed {
            return Ok(false);
        }
        let mut done = [Completion::default(); 16];
        let count = self.pair.poll_sent(&mut done).map_err(|error| error.to_string())?;
        for completion in &done[..count] {
            if completion.status != 0 {
                return Err(format!("{}: {}", self.port, ffi::describe_status(completion.status)));
            }
            let sizes = self.sizes.drain(..(completion.id - self.completed) as usize);
            self.in_flight -= sizes.map(u64::from).sum::<u64>();
            (self.completed, self.last_news) = (completion.id, Instant::now());
        }
        let is_down = self.adapter.down.load(Relaxed) >> (self.port.number % 64) & 1 == 1;
        match self.last_news.elapsed() {
            silence if is_down && silence > SILENCE_WHEN_DOWN => {
                Err(format!("{} is down", self.port))
            }
            silence if silence > SILENCE_LIMIT => {
                Err(format!("{} has completed nothing for {SILENCE_LIMIT:?}", self.port))
            }
            _ => Ok(count > 0),
        }
    }
}
