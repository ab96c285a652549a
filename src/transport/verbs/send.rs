//! The sending end of a verbs link.
//!
//! A header must not reach the peer's CPU before its payload is in memory. For writes to host
//! memory on the first rail, the connection's order ensures that. A write to a GPU may still be on
//! PCIe when a later one has reached host memory, so the next message asks the receiver to flush.
//! Other rails are not ordered with the first. Their writes are followed by a read of the last byte
//! written, which cannot pass them, and the headers wait for that read to complete.
//!
//! A relay has no inbox for what it passes on, so those payloads go in the messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::ffi::Opcode;
use super::queue_pair::{Credits, Rail};
use super::{MAX_RAILS, NEEDS_FLUSH, SEND_SLOTS, SLOT_BYTES};
use crate::memory::Parts;
use crate::transport::frame::{Frame, Header, Payload};
use crate::transport::link::LinkSender;
use crate::transport::pending::Pending;

/// The largest RDMA write, and how much a rail gets before the next one has its turn.
const STRIPE_BYTES: u64 = 256 << 10;
/// The most bytes that a rail has in flight, so that messages and completions keep coming.
const MAX_INFLIGHT_BYTES: u64 = 4 << 20;
/// Requests that writes leave free for a read and the messages.
const RESERVED_REQUESTS: u64 = SEND_SLOTS as u64 + 3;

pub(super) struct VerbsSender {
    peer: usize,
    rails: Vec<Rail>,
    /// This rank's parts at the peer, in the peer's address space.
    theirs: Parts,
    /// Frames whose payloads have yet to be written.
    pending: VecDeque<Frame>,
    /// The staged bytes of `pending` that are still to write.
    pending_bytes: u64,
    /// The bytes already written of the first pending payload.
    written: u64,
    /// The rail of the current stripe, and the bytes written of that stripe.
    stripe: (usize, u64),
    /// The frames that have yet to go in a message. The first `ready` bytes may be sent.
    stream: Pending,
    ready: usize,
    /// The first rail has written to a GPU since the last message.
    needs_flush: bool,
    /// Each makes so many more bytes of `stream` ready, once every rail has completed the request
    /// with the given number.
    fences: VecDeque<(usize, [u64; MAX_RAILS])>,
    /// The address of the first send slot.
    slots: u64,
    /// The request that last used each slot.
    slot_users: [u64; SEND_SLOTS],
    /// How many messages have been sent, not counting empty ones.
    messages: u64,
    credits: Arc<Credits>,
}

impl VerbsSender {
    pub fn new(
        peer: usize,
        rails: Vec<Rail>,
        theirs: Parts,
        slots: u64,
        credits: Arc<Credits>,
    ) -> Self {
        Self {
            peer,
            rails,
            theirs,
            pending: VecDeque::new(),
            pending_bytes: 0,
            written: 0,
            stripe: (0, 0),
            stream: Pending::default(),
            ready: 0,
            needs_flush: false,
            fences: VecDeque::new(),
            slots,
            slot_users: [0; _],
            messages: 0,
            credits,
        }
    }

    /// The address of a payload that goes by RDMA writes.
    fn source_of_write(&self, frame: &Frame) -> Option<u64> {
        match frame.payload {
            Payload::Staged(address) if usize::from(frame.header.target) == self.peer => {
                Some(address)
            }
            _ => None,
        }
    }

    /// Issues the next write of a payload. False if its rail is full.
    fn write(&mut self, header: &Header, address: u64, spread: bool) -> Result<bool, String> {
        if self.stripe.1 >= STRIPE_BYTES {
            self.stripe = ((self.stripe.0 + 1) % self.rails.len(), 0);
        }
        let index = if spread { self.stripe.0 } else { 0 };
        let rail = &mut self.rails[index];
        if rail.free_requests() <= RESERVED_REQUESTS || rail.inflight_bytes >= MAX_INFLIGHT_BYTES {
            return Ok(false);
        }
        let part = self.theirs.inbox.get(usize::from(header.region));
        let remote = part.and_then(|part| part.address_of(header.offset, header.bytes));
        let (remote, data) = remote.zip(rail.data.as_ref()).ok_or("a write is out of bounds")?;
        let (bytes, key) =
            (STRIPE_BYTES.min(header.bytes - self.written), data.staging.mr.local_key());
        rail.issue(
            Opcode::Write,
            (address + self.written, bytes as u32),
            key,
            remote + self.written,
            0,
        );
        self.written += bytes;
        rail.unconfirmed = (index > 0).then_some(remote + self.written - 1);
        self.needs_flush |= index == 0 && self.theirs.gpudirect;
        (self.stripe.1, self.pending_bytes) = (self.stripe.1 + bytes, self.pending_bytes - bytes);
        Ok(true)
    }

    /// Issues the writes that the rails can take, and moves each finished frame into `stream`.
    fn write_payloads(&mut self) -> Result<(), String> {
        // A little data is quicker on the first rail alone.
        let (spread, mut added) = (self.pending_bytes > STRIPE_BYTES, 0);
        while let Some(frame) = self.pending.front() {
            let (header, source) = (frame.header, self.source_of_write(frame));
            if let Some(address) = source.filter(|_| self.written < header.bytes) {
                if self.write(&header, address, spread)? {
                    continue;
                }
                break;
            }
            let whole = self.pending.pop_front().filter(|_| source.is_none());
            added += self.stream.push(whole.unwrap_or(Frame::empty(Header { bytes: 0, ..header })));
            self.written = 0;
        }
        let mut reads = [0; MAX_RAILS];
        for (rail, read) in self.rails.iter_mut().zip(&mut reads) {
            if let Some(remote) = rail.unconfirmed.take() {
                let key = rail.nic.scratch.mr.local_key();
                *read = rail.issue(Opcode::Read, (rail.target.scratch, 1), key, remote, 0);
            }
        }
        if added > 0 || reads != [0; MAX_RAILS] {
            self.fences.push_back((added, reads));
        }
        Ok(())
    }

    /// Sends the ready part of `stream` as far as credits allow, and returns the credits owed.
    fn send_messages(&mut self) {
        while let Some(&(bytes, reads)) = self.fences.front()
            && self.rails.iter().zip(reads).all(|(rail, read)| rail.completed >= read)
        {
            self.ready += bytes;
            self.fences.pop_front();
        }
        let rail = &mut self.rails[0];
        let key = rail.nic.messages.mr.local_key();
        while rail.free_requests() > 0 {
            let slot = self.messages as usize % SEND_SLOTS;
            let allowed = self.messages < SEND_SLOTS as u64 + self.credits.returned.load(Acquire)
                && self.slot_users[slot] <= rail.completed;
            let (address, mut bytes) = (self.slots + (slot * SLOT_BYTES) as u64, 0);
            for piece in self.stream.pieces(if allowed { self.ready.min(SLOT_BYTES) } else { 0 }) {
                let place = std::ptr::with_exposed_provenance_mut::<u8>(address as usize + bytes);
                // SAFETY: the slot is this link's, the rail's `Nic` keeps it mapped, and its last
                // send has completed.
                unsafe { place.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
                bytes += piece.len();
            }
            if bytes == 0 && !self.credits.are_due() {
                break;
            }
            let flush = if std::mem::take(&mut self.needs_flush) { NEEDS_FLUSH } else { 0 };
            let immediate = self.credits.owed.swap(0, Acquire) | flush;
            let request = rail.issue(Opcode::Send, (address, bytes as u32), key, 0, immediate);
            if bytes > 0 {
                self.stream.advance(bytes);
                (self.slot_users[slot], self.messages, self.ready) =
                    (request, self.messages + 1, self.ready - bytes);
            }
        }
    }
}

impl LinkSender for VerbsSender {
    fn push(&mut self, frame: Frame) {
        if self.source_of_write(&frame).is_some() {
            self.pending_bytes += frame.header.bytes;
        }
        self.pending.push_back(frame);
    }

    fn progress(&mut self) -> Result<bool, String> {
        let mut moved = false;
        for rail in &mut self.rails {
            moved |= rail.poll()?;
        }
        self.write_payloads()?;
        self.send_messages();
        for rail in &mut self.rails {
            moved |= rail.post()?;
        }
        Ok(moved)
    }

    fn backlog(&self) -> usize {
        let is_busy = self.rails.iter().any(|rail| rail.issued > rail.completed);
        self.pending.len() + self.stream.num_frames() + usize::from(is_busy)
    }

    fn is_reading(&mut self) -> bool {
        // A queue pair that has failed starts no further request.
        self.rails.iter_mut().any(|rail| rail.poll().is_ok() && rail.issued > rail.completed)
    }
}
