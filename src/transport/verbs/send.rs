//! The sending end of a verbs link.
//!
//! A frame must not reach the peer's CPU before its payload is in memory. Behind writes to host
//! memory on the first rail, the order of the connection sees to that. Elsewhere it does not: other
//! rails have orders of their own, and a write to a GPU may still be on PCIe when a later one has
//! reached the host. There a read of the last byte written follows, which cannot pass the writes,
//! and the frames wait for its completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::ffi::Verb;
use super::queue_pair::{Credits, Rail};
use super::rails::MAX_RAILS;
use super::{SLOT_BYTES, SLOTS};
use crate::memory::Parts;
use crate::transport::frame::{Frame, Parcel, Payload};
use crate::transport::link::Outlet;

/// The most of one write, and what a rail gets before the next has its turn.
const STRIPE_BYTES: u64 = 256 << 10;
/// The most that a rail has under way, so that messages and completions keep coming.
const FLIGHT_BYTES: u64 = 4 << 20;
/// Requests that writes leave free for a read and the messages.
const RESERVE: u64 = SLOTS as u64 + 3;

pub(super) struct VerbsOutlet {
    rails: Vec<Rail>,
    /// Our parts at the peer, at its own addresses.
    theirs: Parts,
    /// Parcels whose payloads have yet to be written, their staged bytes, and those done of the
    /// first.
    waiting: VecDeque<Parcel>,
    waiting_bytes: u64,
    written: u64,
    /// The rail that has the turn, and what it has had of it.
    turn: (usize, u64),
    /// Frames that have yet to go in a message. The first `ready` bytes may.
    stream: VecDeque<u8>,
    ready: usize,
    /// So many more bytes may, once each rail has completed its request of this number.
    gates: VecDeque<(usize, [u64; MAX_RAILS])>,
    /// The address of our slots, the request that last used each, and the messages so far.
    slots: u64,
    slot_users: [u64; SLOTS],
    messages: u64,
    credits: Arc<Credits>,
}

impl VerbsOutlet {
    pub fn new(rails: Vec<Rail>, theirs: Parts, slots: u64, credits: Arc<Credits>) -> Self {
        Self {
            rails,
            theirs,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            written: 0,
            turn: (0, 0),
            stream: VecDeque::new(),
            ready: 0,
            gates: VecDeque::new(),
            slots,
            slot_users: [0; _],
            messages: 0,
            credits,
        }
    }

    /// Issues the next write of a payload. False if its rail is full.
    fn write(&mut self, frame: &Frame, address: u64, spread: bool) -> Result<bool, String> {
        if self.turn.1 >= STRIPE_BYTES {
            self.turn = ((self.turn.0 + 1) % self.rails.len(), 0);
        }
        let index = if spread { self.turn.0 } else { 0 };
        let rail = &mut self.rails[index];
        if rail.free() <= RESERVE || rail.in_flight >= FLIGHT_BYTES {
            return Ok(false);
        }
        let part = self.theirs.inbox.get(usize::from(frame.region));
        let remote = part.and_then(|part| part.address_of(frame.offset, frame.bytes));
        let (remote, data) = remote.zip(rail.data.as_ref()).ok_or("a write is out of bounds")?;
        let (bytes, key) = (STRIPE_BYTES.min(frame.bytes - self.written), data[1].keys.local_key());
        rail.issue(
            Verb::Write,
            (address + self.written, bytes as u32),
            key,
            remote + self.written,
            0,
        );
        self.written += bytes;
        rail.unconfirmed =
            (index > 0 || self.theirs.gpudirect).then_some(remote + self.written - 1);
        (self.turn.1, self.waiting_bytes) = (self.turn.1 + bytes, self.waiting_bytes - bytes);
        Ok(true)
    }

    /// Moves parcels into the stream, as far as their payloads can be written.
    fn write_payloads(&mut self) -> Result<(), String> {
        // A little data is quicker on the first rail alone.
        let (spread, before) = (self.waiting_bytes > STRIPE_BYTES, self.stream.len());
        while let Some(Parcel { frame, payload }) = self.waiting.front() {
            match (*frame, payload) {
                (frame, &Payload::Staged(address)) if self.written < frame.bytes => {
                    if self.write(&frame, address, spread)? {
                        continue;
                    }
                    break;
                }
                (frame, Payload::Staged(_)) => {
                    self.stream.extend(Frame { bytes: 0, ..frame }.encode())
                }
                (frame, Payload::Owned(bytes)) => {
                    self.stream.extend(frame.encode());
                    self.stream.extend(bytes);
                }
            }
            self.waiting.pop_front();
            self.written = 0;
        }
        let mut reads = [0; MAX_RAILS];
        for (rail, read) in self.rails.iter_mut().zip(&mut reads) {
            if let Some(remote) = rail.unconfirmed.take() {
                let key = rail.adapter.scratch.keys.local_key();
                *read = rail.issue(Verb::Read, (rail.target.scratch, 1), key, remote, 0);
            }
        }
        if self.stream.len() > before || reads != [0; MAX_RAILS] {
            self.gates.push_back((self.stream.len() - before, reads));
        }
        Ok(())
    }

    fn send_messages(&mut self) {
        while let Some(&(bytes, reads)) = self.gates.front()
            && self.rails.iter().zip(reads).all(|(rail, read)| rail.completed >= read)
        {
            self.ready += bytes;
            self.gates.pop_front();
        }
        let rail = &mut self.rails[0];
        let key = rail.adapter.messages.keys.local_key();
        while rail.free() > 0 {
            let slot = self.messages as usize % SLOTS;
            let allowed = self.messages < SLOTS as u64 + self.credits.returned.load(Acquire)
                && self.slot_users[slot] <= rail.completed;
            let bytes = if allowed { self.ready.min(SLOT_BYTES) } else { 0 };
            if bytes == 0 && !self.credits.are_due() {
                break;
            }
            let address = self.slots + (slot * SLOT_BYTES) as u64;
            let request = rail.issue(
                Verb::Send,
                (address, bytes as u32),
                key,
                0,
                self.credits.owed.swap(0, Acquire),
            );
            if bytes > 0 {
                // SAFETY: the slot is ours, the adapter keeps it mapped, and its last use has
                // completed.
                let room = unsafe {
                    std::slice::from_raw_parts_mut(
                        std::ptr::with_exposed_provenance_mut(address as usize),
                        bytes,
                    )
                };
                // It has that many bytes.
                let _ = std::io::Read::read_exact(&mut self.stream, room);
                (self.slot_users[slot], self.messages, self.ready) =
                    (request, self.messages + 1, self.ready - bytes);
            }
        }
    }
}

impl Outlet for VerbsOutlet {
    fn push(&mut self, parcel: Parcel) {
        if let Payload::Staged(_) = parcel.payload {
            self.waiting_bytes += parcel.frame.bytes;
        }
        self.waiting.push_back(parcel);
    }

    fn pump(&mut self) -> Result<bool, String> {
        let mut moved = false;
        for rail in &mut self.rails {
            moved |= rail.reap()?;
        }
        self.write_payloads()?;
        self.send_messages();
        for rail in &mut self.rails {
            moved |= rail.post()?;
        }
        Ok(moved)
    }

    fn backlog(&self) -> usize {
        let under_way = self.rails.iter().any(|rail| rail.issued > rail.completed);
        self.waiting.len() + self.stream.len().div_ceil(SLOT_BYTES) + usize::from(under_way)
    }
}
