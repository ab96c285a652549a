//! The receiving ends of a rank's verbs links.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use cxx::UniquePtr;

use super::ffi::{Completion, Event, EventKind, Pair, Request, Verb};
use super::nic::{Adapter, Exposed};
use super::queue_pair::{Credits, Rail};
use super::{RECEIVES, SLOT_BYTES, SLOTS, ffi};
use crate::transport::frame::Decoder;
use crate::transport::link::Inlet;
use crate::transport::proxy::Landing;

/// Reading a NIC's events is a system call, so a busy receiver does it once in this many rounds.
const EVENT_PERIOD: u32 = 1024;

/// Where one peer's messages arrive.
pub(super) struct Mouth {
    pair: Arc<UniquePtr<Pair>>,
    adapter: Arc<Adapter>,
    /// The peer may write for as long as the pair lasts.
    _data: Option<Exposed>,
    slots: u64,
    decoder: Decoder,
    credits: Arc<Credits>,
}

impl Mouth {
    pub fn new(peer: usize, rail: &Rail, slots: u64, credits: Arc<Credits>) -> Self {
        let (pair, adapter) = (rail.pair.clone(), rail.adapter.clone());
        Self {
            pair,
            adapter,
            _data: rail.data.clone(),
            slots,
            decoder: Decoder::new(peer),
            credits,
        }
    }

    fn address(&self, id: u64) -> u64 {
        self.slots + id % RECEIVES as u64 * SLOT_BYTES as u64
    }

    /// An id is the peer's number times `RECEIVES`, plus the slot's.
    fn offer(&self, id: u64) -> Result<(), String> {
        let request = Request {
            id,
            verb: Verb::Send,
            address: self.address(id),
            bytes: SLOT_BYTES as u32,
            local_key: self.adapter.messages.keys.local_key(),
            remote_address: 0,
            remote_key: 0,
            immediate: 0,
        };
        // SAFETY: the slot is read only between its completion and the next offer.
        unsafe { self.pair.post_receive(&request) }.map_err(|error| format!("cannot {error}"))
    }

    /// Says whether the link's outlet has anything new to do.
    fn take(&mut self, message: &Completion, landing: &mut Landing) -> Result<bool, String> {
        if message.status != 0 {
            return Err(ffi::describe_status(message.status));
        }
        let start = std::ptr::with_exposed_provenance(self.address(message.id) as usize);
        // SAFETY: the adapter keeps the slot mapped, and the NIC is done with it.
        let bytes =
            unsafe { std::slice::from_raw_parts(start, SLOT_BYTES.min(message.bytes as usize)) };
        self.decoder.feed(bytes, landing).map_err(|bad| bad.to_string())?;
        self.offer(message.id)?;
        // Both follow the offer, and pair with the outlet's acquires.
        self.credits.owed.fetch_add((message.bytes > 0).into(), Release);
        self.credits.returned.fetch_add(message.immediate.into(), Release);
        Ok(self.credits.are_due() || message.immediate as usize >= SLOTS / 2)
    }
}

pub(super) struct VerbsInlet {
    /// By peer, while the link works.
    mouths: Vec<Option<Mouth>>,
    adapters: Vec<Arc<Adapter>>,
    rounds: u32,
}

impl VerbsInlet {
    pub fn new(adapters: Vec<Arc<Adapter>>, num_ranks: usize) -> Self {
        Self { mouths: (0..num_ranks).map(|_| None).collect(), adapters, rounds: 0 }
    }

    pub fn add(&mut self, peer: usize, mouth: Mouth) -> Result<(), String> {
        let mouth = self.mouths[peer].insert(mouth);
        (peer * RECEIVES..(peer + 1) * RECEIVES).try_for_each(|id| mouth.offer(id as u64))
    }
}

/// Notes which ports are down. An error is the end of the NIC.
fn read_events(adapter: &Adapter) -> Result<(), String> {
    let mut event = Event { kind: EventKind::Other, port: 0 };
    while adapter.nic.next_event(&mut event) {
        let port = 1 << (event.port % 64);
        match event.kind {
            EventKind::PortDown => drop(adapter.down.fetch_or(port, Relaxed)),
            EventKind::PortUp => drop(adapter.down.fetch_and(!port, Relaxed)),
            EventKind::Fatal => return Err(format!("{} has failed", adapter.device)),
            _ => {}
        }
    }
    Ok(())
}

impl Inlet for VerbsInlet {
    fn drain(&mut self, landing: &mut Landing) -> bool {
        let (mut moved, mut messages) = (false, [Completion::default(); 32]);
        self.rounds = self.rounds.wrapping_add(1);
        for adapter in &self.adapters {
            let events = if self.rounds.is_multiple_of(EVENT_PERIOD) {
                read_events(adapter)
            } else {
                Ok(())
            };
            let polled = events.and_then(|()| {
                adapter.nic.poll_received(&mut messages).map_err(|error| error.to_string())
            });
            let count = polled.unwrap_or_else(|cause| {
                for (peer, mouth) in self.mouths.iter_mut().enumerate() {
                    if mouth.take_if(|mouth| Arc::ptr_eq(&mouth.adapter, adapter)).is_some() {
                        landing.board.broken(peer, &cause);
                    }
                }
                0
            });
            for message in &messages[..count] {
                let peer = message.id as usize / RECEIVES;
                match self.mouths[peer].as_mut().map(|mouth| mouth.take(message, landing)) {
                    Some(Ok(true)) => landing.board.attend_to(peer),
                    Some(Err(cause)) => {
                        self.mouths[peer] = None;
                        landing.board.broken(peer, cause);
                    }
                    _ => {}
                }
            }
            moved |= count > 0;
        }
        moved
    }

    fn arm(&mut self) {
        // A NIC that refuses has failed, which the events that the next round reads will show.
        self.adapters.iter().for_each(|adapter| drop(adapter.nic.arm()));
        self.rounds = EVENT_PERIOD - 1;
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let numbers =
            self.adapters.iter().flat_map(|adapter| [adapter.nic.arrivals(), adapter.nic.events()]);
        // SAFETY: they are open for as long as their adapters last.
        numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) }).collect()
    }
}
