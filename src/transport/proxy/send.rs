//! The thread that takes kernels' commands from their queue and hands them to the links.
//!
//! It keeps their order for each peer, so a signal arrives after all data that was put before it.
//! It stops taking commands at a link with a long backlog, and the full queue then stops the
//! kernels.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::recv::signal_address;
use super::state::{LINK_ERROR_GRACE, PeerRoute, ProxyState};
use crate::base::{Error, ErrorKind, Result};
use crate::memory::Layout;
use crate::protocol::abi;
use crate::protocol::abi::Command;
use crate::transport::frame::{Frame, Header, Kind, NO_SIGNAL, Payload};
use crate::transport::link::LinkSender;
use crate::transport::relay::RelayQueue;

/// The most commands taken before the links get a turn.
const MAX_BATCH: usize = 256;
const MAX_BACKLOG: usize = 4096;
/// How long a closing buffer waits with nothing moving: for its data to arrive, and then for the
/// ranks between which it relays.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The number of writes to one rank: all, those followed by a `Flush`, and those known to have
/// arrived.
#[derive(Clone, Copy, Default)]
struct WriteCounts {
    sent: u64,
    flush_requested: u64,
    delivered: u64,
}

/// The state of the send thread. `run` works until the proxy closes, and then flushes the links.
pub(super) struct SendThread {
    state: Arc<ProxyState>,
    /// Indexed by rank, as are `relay_queues` and `writes`. `None` where there is no working link.
    links: Vec<Option<Box<dyn LinkSender>>>,
    relay_queues: Vec<RelayQueue>,
    /// The ranks with work in a link or a relay queue, each once, and by rank whether it is among them.
    active: VecDeque<usize>,
    is_active: Vec<bool>,
    writes: Vec<WriteCounts>,
    /// Since when some writes have been unconfirmed although their relay has left.
    unconfirmed_since: Option<Instant>,
    /// The sources and targets that may still need this rank as their relay.
    relayed_pairs: Vec<(usize, usize)>,
    /// The number of commands taken from the queue.
    tail: u64,
    last_work: Instant,
}

impl SendThread {
    pub fn new(state: Arc<ProxyState>, links: Vec<Option<Box<dyn LinkSender>>>) -> Self {
        Self {
            relay_queues: links.iter().map(|_| RelayQueue::default()).collect(),
            writes: vec![WriteCounts::default(); links.len()],
            relayed_pairs: state.relays.clone(),
            is_active: vec![false; links.len()],
            state,
            links,
            active: VecDeque::new(),
            unconfirmed_since: None,
            tail: 0,
            last_work: Instant::now(),
        }
    }

    pub fn run(mut self) {
        let closing = |sender: &Self| sender.state.shared.closing.load(Acquire);
        let outcome = self.work_until(Duration::MAX, closing).and_then(|_| self.close());
        outcome.unwrap_or_else(&self.state.on_error);
        while self.links.iter_mut().flatten().any(|link| link.is_reading()) && !closing(&self) {
            std::thread::sleep(Duration::from_micros(100));
        }
        // Pairs with the acquire of a kernel that is about to let its caller write over staging.
        self.state.queue().stopped.store(1, SeqCst);
    }

    /// Waits until all that is queued has arrived, and tells the peers that the links will close.
    fn close(&mut self) -> Result<()> {
        let state = self.state.clone();
        let mut peers: Vec<_> = (0..state.peer_routes.len())
            .filter(|&peer| state.peer_routes[peer].last_hop.is_some())
            .collect();
        // A relay must pass on our `Close` for other peers before it gets its own.
        peers.sort_by_key(|&peer| state.peer_routes[peer].hop == peer);
        self.work_until(CLOSE_TIMEOUT, |sender| sender.next_command().is_none())?;
        peers.iter().for_each(|&peer| self.flush(peer));
        let unflushed =
            |sender: &Self| peers.iter().copied().find(|&peer| sender.is_unflushed(peer));
        if !self.work_until(CLOSE_TIMEOUT, |sender| unflushed(sender).is_none())?
            && let Some(peer) = unflushed(self)
        {
            let call = "delivering the last data".into();
            return Err(ErrorKind::Unresponsive { call, peer, waited: CLOSE_TIMEOUT }.into());
        }
        for &peer in &peers {
            self.post(Frame::empty(Header::control(Kind::Close, state.rank, peer)));
        }
        let done = |sender: &Self| {
            let left = |&(a, b): &(usize, usize)| state.has_left(a) || state.has_left(b);
            sender.active.is_empty() && sender.relayed_pairs.iter().all(left)
        };
        self.work_until(CLOSE_TIMEOUT, done).map(drop)
    }

    /// Works until `done`, or until the buffer fails. False if `timeout` passed with nothing
    /// moving.
    fn work_until(&mut self, timeout: Duration, done: impl Fn(&Self) -> bool) -> Result<bool> {
        self.last_work = Instant::now();
        while !self.state.has_failed() {
            let moved = self.take_handoff() | self.take_commands()? | self.progress();
            self.check_relays()?;
            if done(self) {
                break;
            }
            if moved || self.take_wake_request() {
                self.last_work = Instant::now();
                continue;
            }
            match self.last_work.elapsed() {
                idle if idle > timeout => return Ok(false),
                idle if idle < self.state.spin_time => std::thread::yield_now(),
                idle => self.sleep(self.state.max_backoff.min(idle / 16), || done(self)),
            }
        }
        Ok(true)
    }

    fn take_wake_request(&self) -> bool {
        let wake_requested = &self.state.shared.wake_requested;
        wake_requested.load(Relaxed) && wake_requested.swap(false, Relaxed)
    }

    fn sleep(&self, limit: Duration, done: impl Fn() -> bool) {
        let shared = &self.state.shared;
        self.state.queue().doorbell.sleep_unless(limit, || {
            self.next_command().is_some_and(|command| self.can_accept(command))
                || shared.has_handoff.load(SeqCst)
                || !shared.needs_progress.is_empty()
                || shared.wake_requested.load(SeqCst)
                || done()
        });
    }

    fn next_command(&self) -> Option<&Command> {
        let index = abi::ring_index(self.tail, self.state.queue_depth as u64) as usize;
        let command: &Command = self.state.segment.atomic(Layout::command_offset(index));
        // Pairs with the kernel's release of `number`.
        (command.number.load(SeqCst) == self.tail + 1).then_some(command)
    }

    fn can_accept(&self, command: &Command) -> bool {
        let peer = command.peer.load(Relaxed) as usize;
        let direct = self.links.get(peer).and_then(Option::as_ref).map(|link| link.backlog());
        direct.or(self.relay_queues.get(peer).map(|relay_queue| relay_queue.pending.len()))
            < Some(MAX_BACKLOG)
    }

    fn take_commands(&mut self) -> Result<bool> {
        let first = self.tail;
        while self.tail < first + MAX_BATCH as u64
            && let Some(command) = self.next_command().filter(|command| self.can_accept(command))
        {
            let frame = self.read(command);
            let frame =
                frame.ok_or_else(|| Error::system("carry a command", "it is out of bounds"))?;
            let (peer, sent) = (usize::from(frame.header.target), &self.state.shared.sent_bytes);
            sent[peer].store(sent[peer].load(Relaxed) + frame.header.bytes, Relaxed);
            self.writes[peer].sent += 1;
            self.post(frame);
            self.tail += 1;
        }
        if self.tail != first {
            self.state.queue().tail.store(self.tail, SeqCst); // lets kernels reuse the entries
            self.state.status.get().doorbell.ring();
        }
        Ok(self.tail != first)
    }

    /// The frame for a command, or `None` if the command is out of bounds.
    fn read(&self, command: &Command) -> Option<Frame> {
        let peer = command.peer.load(Relaxed) as usize;
        let parts = self.state.peer_routes.get(peer)?.parts.as_ref()?;
        let (region, offset, bytes) = (
            command.region.load(Relaxed),
            command.offset.load(Relaxed),
            command.bytes.load(Relaxed),
        );
        let (offset, source) = match region as usize {
            abi::MOE_POOLS => (abi::pool_target(offset), abi::pool_source(offset)),
            _ => (offset, offset),
        };
        let payload = match bytes {
            0 => Payload::Owned(Vec::new()),
            _ => Payload::Staged(parts.staging.get(region as usize)?.address_of(source, bytes)?),
        };
        let signal = match command.signal.load(Relaxed) {
            abi::NONE => NO_SIGNAL,
            signal => {
                signal.try_into().ok().filter(|&signal| signal_address(parts, signal).is_some())?
            }
        };
        let (region, value) = (region as u8, command.value.load(Relaxed));
        let write = Header::control(Kind::Write, self.state.rank, peer);
        Some(Frame { header: Header { region, signal, offset, bytes, value, ..write }, payload })
    }

    fn is_unflushed(&self, peer: usize) -> bool {
        self.writes[peer].delivered < self.writes[peer].sent && !self.state.is_gone(peer)
    }

    /// Asks the peer to confirm all writes so far, unless it has been asked already.
    fn flush(&mut self, peer: usize) {
        let WriteCounts { sent, flush_requested, .. } = &mut self.writes[peer];
        if std::mem::replace(flush_requested, *sent) < *sent {
            let flush =
                Header { value: *sent, ..Header::control(Kind::Flush, self.state.rank, peer) };
            self.post(Frame::empty(flush));
        }
    }

    /// Fails if writes may have been lost with a relay. While a relay is closing, every write
    /// through it is followed by a `Flush`, so once it has left, an unconfirmed write is an error.
    fn check_relays(&mut self) -> Result<()> {
        let state = &self.state;
        if state.shared.closing_peers.is_empty() && state.status.get().any_left.load(Relaxed) == 0 {
            return Ok(());
        }
        let (state, mut lost) = (state.clone(), None);
        for (peer, PeerRoute { relays, .. }) in state.peer_routes.iter().enumerate() {
            if relays.iter().any(|&relay| state.shared.closing_peers.contains(relay)) {
                self.flush(peer);
            }
            let gone = relays.iter().copied().filter(|&relay| state.has_left(relay)).min();
            lost = gone.filter(|_| self.is_unflushed(peer)).map(|relay| (peer, relay)).or(lost);
        }
        self.unconfirmed_since = lost.map(|_| self.unconfirmed_since.unwrap_or_else(Instant::now));
        match lost.filter(|_| {
            self.unconfirmed_since.is_some_and(|since| since.elapsed() > LINK_ERROR_GRACE)
        }) {
            None => Ok(()),
            Some((peer, relay)) => {
                let (link, cause) =
                    (format!("through rank {relay}"), "that rank dropped its buffer".into());
                Err(ErrorKind::LinkFailed { peer, link, cause }.into())
            }
        }
    }

    /// Queues a frame for its next hop. If that link is gone the frame is dropped, and kernels that
    /// need an answer see that the peer has left.
    fn post(&mut self, frame: Frame) {
        let Header { kind, source, target, .. } = frame.header;
        let (target, is_ours) = (usize::from(target), usize::from(source) == self.state.rank);
        let route = &self.state.peer_routes[target];
        let hop = if is_ours { route.hop } else { route.forward_hop };
        if is_ours && hop != target && matches!(kind, Kind::Write | Kind::Flush) {
            self.relay_queues[target].pending.push_back(frame);
            self.activate(target);
        } else if let Some(link) = &mut self.links[hop] {
            link.push(frame);
            self.activate(hop);
        }
    }

    fn activate(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.is_active[peer], true) {
            self.active.push_back(peer);
        }
    }

    fn take_handoff(&mut self) -> bool {
        if !self.state.shared.needs_progress.is_empty() {
            self.state.clone().shared.needs_progress.drain(|peer| self.activate(peer));
        }
        let shared = &self.state.shared;
        if !shared.has_handoff.load(Relaxed) || !shared.has_handoff.swap(false, SeqCst) {
            return false;
        }
        let handoff = std::mem::take(&mut *shared.handoff.lock());
        for frame in handoff {
            let Header { kind, source, target, value, .. } = frame.header;
            let (source, target) = (usize::from(source), usize::from(target));
            match kind {
                Kind::Credit if target == self.state.rank => {
                    self.relay_queues[source].credit(value)
                }
                Kind::Flushed if target == self.state.rank => self.writes[source].delivered = value,
                _ => self.post(frame),
            }
            if kind == Kind::Close {
                self.relayed_pairs
                    .retain(|&pair| pair != (source, target) && pair != (target, source));
            }
        }
        true
    }

    fn progress(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.active.len() {
            let Some(peer) = self.active.pop_front() else { break };
            self.is_active[peer] = false;
            let hop = self.state.peer_routes[peer].hop;
            if self.state.has_left(hop) {
                self.links[hop] = None;
            }
            let relay_queue = &mut self.relay_queues[peer];
            let link = self.links[hop].as_mut().filter(|_| !self.state.has_left(peer));
            let Some(link) = link else {
                relay_queue.pending.clear();
                continue;
            };
            moved |= relay_queue.progress(|chunk| link.push(chunk));
            match link.progress() {
                Ok(progressed) => {
                    moved |= progressed;
                    let busy = [
                        (!relay_queue.pending.is_empty()).then_some(peer),
                        (link.backlog() > 0).then_some(hop),
                    ];
                    busy.into_iter().flatten().for_each(|rank| self.activate(rank));
                }
                Err(cause) => {
                    self.state.fail_link(hop, cause);
                    self.links[hop] = None;
                    self.activate(peer);
                }
            }
        }
        moved
    }
}
