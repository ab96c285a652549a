//! The thread that takes kernels' commands from their queue and hands them to the links.
//!
//! It keeps their order for each peer, so a signal arrives after all that was put before it. A link
//! with a long backlog stops it, and then the full queue stops the kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::recv::signal_address;
use super::state::{BENEFIT_OF_DOUBT, ProxyState};
use crate::base::{Error, ErrorKind, Result};
use crate::memory::Layout;
use crate::protocol::abi;
use crate::protocol::abi::Command;
use crate::transport::frame::{Frame, Kind, NO_SIGNAL, Parcel, Payload};
use crate::transport::link::Outlet;
use crate::transport::relay::Detour;

const MAX_BATCH: usize = 256;
const MAX_BACKLOG: usize = 4096;
/// A GPU cannot ring a doorbell, so an idle thread polls ever more rarely, down to once in this.
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// How long a closing buffer waits with nothing moving: for its data to land, and then for the
/// ranks between which it relays.
const PARTING_PATIENCE: Duration = Duration::from_secs(5);

/// The writes to one rank: all, those that a `Flush` has followed, and those known to have landed.
#[derive(Clone, Copy, Default)]
struct Writes {
    sent: u64,
    asked: u64,
    landed: u64,
}

pub(super) struct Sender {
    board: Arc<ProxyState>,
    /// By neighbour, while the link works.
    outlets: Vec<Option<Box<dyn Outlet>>>,
    detours: Vec<Detour>,
    /// A mask of the ranks with work in an outlet or a detour.
    active: u64,
    /// By rank.
    counts: Vec<Writes>,
    /// Since when some writes have been in doubt, because their relay has left.
    doubt: Option<Instant>,
    /// The pairs that may still need us as their relay.
    clients: Vec<(usize, usize)>,
    /// Commands taken.
    tail: u64,
    last_work: Instant,
}

impl Sender {
    pub fn new(board: Arc<ProxyState>, outlets: Vec<Option<Box<dyn Outlet>>>) -> Self {
        Self {
            detours: outlets.iter().map(|_| Detour::default()).collect(),
            counts: vec![Writes::default(); outlets.len()],
            clients: board.relays.clone(),
            board,
            outlets,
            active: 0,
            doubt: None,
            tail: 0,
            last_work: Instant::now(),
        }
    }

    pub fn run(mut self) {
        let closing = |sender: &Self| sender.board.shared.closing.load(Acquire);
        let outcome = self.work_until(Duration::MAX, closing).and_then(|_| self.part());
        outcome.unwrap_or_else(&self.board.on_error);
    }

    /// Sees all that is queued land, and tells the peers that our links will close.
    fn part(&mut self) -> Result<()> {
        let board = self.board.clone();
        let mut peers: Vec<_> =
            (0..board.ways.len()).filter(|&peer| board.ways[peer].last_hop.is_some()).collect();
        // A relay must pass our farewell on before it hears its own.
        peers.sort_by_key(|&peer| board.ways[peer].hop == peer);
        self.work_until(PARTING_PATIENCE, |sender| sender.next_command().is_none())?;
        peers.iter().for_each(|&peer| self.flush(peer));
        let unflushed =
            |sender: &Self| peers.iter().copied().find(|&peer| sender.is_unflushed(peer));
        if !self.work_until(PARTING_PATIENCE, |sender| unflushed(sender).is_none())?
            && let Some(peer) = unflushed(self)
        {
            let call = "delivering the last data".into();
            return Err(ErrorKind::Unresponsive { call, peer, waited: PARTING_PATIENCE }.into());
        }
        for &peer in &peers {
            self.post(Parcel::bare(Frame::notice(Kind::Farewell, board.rank, peer)));
        }
        let done = |sender: &Self| {
            let left = |&(a, b): &(usize, usize)| board.has_left(a) || board.has_left(b);
            sender.active == 0 && sender.clients.iter().all(left)
        };
        self.work_until(PARTING_PATIENCE, done).map(drop)
    }

    /// False if `patience` passed with nothing moving. A buffer that has failed sends no more.
    fn work_until(&mut self, patience: Duration, done: impl Fn(&Self) -> bool) -> Result<bool> {
        self.last_work = Instant::now();
        while !self.board.has_failed() {
            let moved = self.take_news() | self.take_commands()? | self.pump();
            self.check_relays()?;
            if done(self) {
                break;
            }
            if moved || self.is_roused() {
                self.last_work = Instant::now();
                continue;
            }
            match self.last_work.elapsed() {
                idle if idle > patience => return Ok(false),
                idle if idle < self.board.eager => std::thread::yield_now(),
                idle => self.nap(LONGEST_NAP.min(idle / 16), || done(self)),
            }
        }
        Ok(true)
    }

    fn is_roused(&self) -> bool {
        let roused = &self.board.shared.roused;
        roused.load(Relaxed) && roused.swap(false, Relaxed)
    }

    fn nap(&self, limit: Duration, done: impl Fn() -> bool) {
        let shared = &self.board.shared;
        self.board.queue().doorbell.sleep_unless(limit, || {
            self.next_command().is_some_and(|command| self.has_room(command))
                || shared.has_news.load(SeqCst)
                || shared.attention.load(SeqCst) != 0
                || shared.roused.load(SeqCst)
                || done()
        });
    }

    fn next_command(&self) -> Option<&Command> {
        let index = self.tail as usize & (self.board.queue_depth - 1);
        let command: &Command = self.board.segment.atomic(Layout::command_offset(index));
        // Pairs with the kernel's release of `number`.
        (command.number.load(SeqCst) == self.tail + 1).then_some(command)
    }

    fn has_room(&self, command: &Command) -> bool {
        let peer = command.peer.load(Relaxed) as usize;
        let direct = self.outlets.get(peer).and_then(Option::as_ref).map(|outlet| outlet.backlog());
        direct.or(self.detours.get(peer).map(|detour| detour.waiting.len())) < Some(MAX_BACKLOG)
    }

    fn take_commands(&mut self) -> Result<bool> {
        let first = self.tail;
        while self.tail < first + MAX_BATCH as u64
            && let Some(command) = self.next_command().filter(|command| self.has_room(command))
        {
            let parcel = self.read(command);
            let parcel =
                parcel.ok_or_else(|| Error::system("carry a command", "it is out of bounds"))?;
            let (peer, sent) = (usize::from(parcel.frame.target), &self.board.shared.sent_bytes);
            sent[peer].store(sent[peer].load(Relaxed) + parcel.frame.bytes, Relaxed);
            self.counts[peer].sent += 1;
            self.post(parcel);
            self.tail += 1;
        }
        if self.tail != first {
            self.board.queue().tail.store(self.tail, SeqCst); // lets kernels reuse the entries
            self.board.status.get().doorbell.ring();
        }
        Ok(self.tail != first)
    }

    fn read(&self, command: &Command) -> Option<Parcel> {
        let peer = command.peer.load(Relaxed) as usize;
        let parts = self.board.ways.get(peer)?.parts.as_ref()?;
        let (region, offset, bytes) = (
            command.region.load(Relaxed),
            command.offset.load(Relaxed),
            command.bytes.load(Relaxed),
        );
        let payload = match bytes {
            0 => Payload::Owned(Vec::new()),
            _ => Payload::Staged(parts.staging.get(region as usize)?.address_of(offset, bytes)?),
        };
        let signal = match command.signal.load(Relaxed) {
            abi::NONE => NO_SIGNAL,
            signal => {
                signal.try_into().ok().filter(|&signal| signal_address(parts, signal).is_some())?
            }
        };
        let (region, value) = (region as u8, command.value.load(Relaxed));
        let write = Frame::notice(Kind::Write, self.board.rank, peer);
        Some(Parcel { frame: Frame { region, signal, offset, bytes, value, ..write }, payload })
    }

    fn is_unflushed(&self, peer: usize) -> bool {
        self.counts[peer].landed < self.counts[peer].sent && !self.board.is_gone(peer)
    }

    fn flush(&mut self, peer: usize) {
        let Writes { sent, asked, .. } = &mut self.counts[peer];
        if std::mem::replace(asked, *sent) < *sent {
            let flush = Frame { value: *sent, ..Frame::notice(Kind::Flush, self.board.rank, peer) };
            self.post(Parcel::bare(flush));
        }
    }

    /// While a relay is leaving, each write is followed up. So once it has left, either nothing is
    /// missing, or that is an error.
    fn check_relays(&mut self) -> Result<()> {
        let (leaving, left) =
            (self.board.shared.departed.load(Relaxed), self.board.status.get().left.load(Relaxed));
        if leaving | left == 0 {
            return Ok(());
        }
        let mut lost = None;
        for peer in 0..self.counts.len() {
            let relays = self.board.ways[peer].relays;
            if relays & leaving != 0 {
                self.flush(peer);
            }
            if relays & left != 0 && self.is_unflushed(peer) {
                lost = Some((peer, (relays & left).trailing_zeros()));
            }
        }
        self.doubt = lost.map(|_| self.doubt.unwrap_or_else(Instant::now));
        match lost.filter(|_| self.doubt.is_some_and(|since| since.elapsed() > BENEFIT_OF_DOUBT)) {
            None => Ok(()),
            Some((peer, relay)) => {
                let (link, cause) =
                    (format!("through rank {relay}"), "that rank dropped its buffer".into());
                Err(ErrorKind::LinkFailed { peer, link, cause }.into())
            }
        }
    }

    /// What a departed rank would have got is dropped. Kernels that need its answer see that it
    /// left.
    fn post(&mut self, parcel: Parcel) {
        let Frame { kind, source, target, .. } = parcel.frame;
        let (target, is_ours) = (usize::from(target), usize::from(source) == self.board.rank);
        let way = &self.board.ways[target];
        let hop = if is_ours { way.hop } else { way.onward };
        if is_ours && hop != target && matches!(kind, Kind::Write | Kind::Flush) {
            self.detours[target].waiting.push_back(parcel);
            self.active |= 1 << target;
        } else if let Some(outlet) = &mut self.outlets[hop] {
            outlet.push(parcel);
            self.active |= 1 << hop;
        }
    }

    fn take_news(&mut self) -> bool {
        let shared = &self.board.shared;
        if shared.attention.load(Relaxed) != 0 {
            self.active |= shared.attention.swap(0, SeqCst);
        }
        if !shared.has_news.load(Relaxed) || !shared.has_news.swap(false, SeqCst) {
            return false;
        }
        let news = std::mem::take(&mut *shared.news.lock());
        for parcel in news {
            let Frame { kind, source, target, value, .. } = parcel.frame;
            let (source, target) = (usize::from(source), usize::from(target));
            match kind {
                Kind::Credit if target == self.board.rank => self.detours[source].credit(value),
                Kind::Flushed if target == self.board.rank => self.counts[source].landed = value,
                _ => self.post(parcel),
            }
            if kind == Kind::Farewell {
                self.clients.retain(|&pair| pair != (source, target) && pair != (target, source));
            }
        }
        true
    }

    fn pump(&mut self) -> bool {
        let (mut moved, mut peers) = (false, std::mem::take(&mut self.active));
        while peers != 0 {
            let peer = peers.trailing_zeros() as usize;
            peers &= peers - 1;
            let hop = self.board.ways[peer].hop;
            if self.board.has_left(hop) {
                self.outlets[hop] = None;
            }
            let detour = &mut self.detours[peer];
            let outlet = self.outlets[hop].as_mut().filter(|_| !self.board.has_left(peer));
            let Some(outlet) = outlet else {
                detour.waiting.clear();
                continue;
            };
            moved |= detour.pump(|piece| outlet.push(piece));
            match outlet.pump() {
                Ok(pumped) => {
                    moved |= pumped;
                    self.active |= u64::from(!detour.waiting.is_empty()) << peer;
                    self.active |= u64::from(outlet.backlog() > 0) << hop;
                }
                Err(cause) => {
                    self.board.broken(hop, cause);
                    (self.outlets[hop], self.active) = (None, self.active | 1 << peer);
                }
            }
        }
        moved
    }
}
