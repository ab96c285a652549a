//! Carries a dictionary of any size through a FIFO or a broadcast, in pieces that each fit one
//! call.
//!
//! CPU bytes for a mapped peer go through a `HostRing`. Other CPU bytes pass through the channel's
//! staging memory, which is pinned so that kernels can read and write it. A sender fills that from
//! the front, and waits only when it has to wrap around.

use rustix_futex_sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use super::boundaries::MessageBoundaries;
use super::channels::{Messages, Path};
use super::host_ring::HostRing;
use crate::base::{Algorithm, DType, Error, ErrorKind, Operation, Result};
use crate::device::{RawTensor, TensorRef};
use crate::memory::{ChannelId, Direction, STAGING_BYTES};
use crate::p2p::Receive;
use crate::runtime::{CallOptions, Runtime};

/// The limit on a dictionary's first piece, whose length the receiver does not know.
const MAX_FIRST_PIECE_BYTES: usize = 2 << 10;
const ALIGNMENT: usize = 16;

/// One dictionary's exclusive use of a channel. The sender and the receiver make matching calls:
/// 1. [`open`](Self::open), and on a worker [`one_at_a_time`](Self::one_at_a_time).
/// 2. [`send_first`](Self::send_first) or [`recv_first`](Self::recv_first), for the header's start.
/// 3. [`send_host`](Self::send_host) or [`recv_host`](Self::recv_host), for the other CPU bytes.
/// 4. [`transfer_tensor`](Self::transfer_tensor), for each device tensor.
/// 5. [`end`](Self::end), or after an error [`cancel`](Self::cancel) or
///    [`fail_epoch`](Self::fail_epoch).
pub(crate) struct MessageStream<'a> {
    messages: &'a Messages,
    runtime: &'a Runtime,
    path: Path,
    channel: ChannelId,
    options: CallOptions<'a>,
    /// The bytes of staging memory that queued kernels may still read.
    staged: MutexGuard<'a, usize>,
    host_ring: Option<HostRing<'a>>,
    slot_bytes: usize,
    /// On a worker: what the channel's count of operations must be once the launched pieces have
    /// run. Another count means that something else has used the channel.
    expected_sequence: Option<u64>,
}

impl<'a> MessageStream<'a> {
    /// Waits for the channel's earlier dictionaries. `channel` comes from
    /// `Messages::message_channel`.
    pub fn open(
        messages: &'a Messages,
        path: Path,
        channel: ChannelId,
        options: &CallOptions<'a>,
    ) -> Self {
        let runtime = &*messages.runtime;
        if !options.async_call {
            runtime.await_async_calls(channel);
        }
        let staged = messages.channels[channel].staged.lock();
        let slot_bytes = match path {
            Path::Broadcast { .. } => usize::MAX,
            _ => messages.p2p.slots.read().max_tensor_bytes / ALIGNMENT * ALIGNMENT,
        };
        let options =
            CallOptions { algorithm: Algorithm::Auto, async_call: true, shape: None, ..*options };
        let host_ring = match path {
            Path::To(to) => HostRing::between(runtime, runtime.rank(), to),
            Path::From(from) => HostRing::between(runtime, from, runtime.rank()),
            Path::Broadcast { .. } => None,
        };
        let message_stream = Self {
            messages,
            runtime,
            path,
            channel,
            options,
            staged,
            host_ring,
            slot_bytes,
            expected_sequence: None,
        };
        let ring_bytes = message_stream
            .host_ring
            .as_ref()
            .map_or(0, |host_ring| host_ring.count(messages.sends_on(path)));
        let done = runtime.effective_turn(channel);
        message_stream.update_boundaries(|boundaries| boundaries.begin(ring_bytes, done));
        message_stream
    }

    fn update_boundaries(&self, change: impl FnOnce(&mut MessageBoundaries)) {
        if !matches!(self.path, Path::Broadcast { .. }) {
            change(&mut self.messages.channels[self.channel].boundaries.lock());
        }
    }

    /// Records that all of the dictionary has moved, or is queued.
    pub fn end(&self) {
        self.update_boundaries(MessageBoundaries::end);
    }

    /// Handles an error after the first piece. The two ranks are then out of step, so it ends the
    /// epoch.
    pub fn fail_epoch(&self, error: Error) -> Error {
        // After a receive of the wrong size, the right calls can still take all that was sent.
        let is_refusal = self.runtime.membership.check().is_ok()
            && !matches!(error.kind(), ErrorKind::SizeMismatch { .. });
        self.update_boundaries(|boundaries| boundaries.rejected |= is_refusal);
        self.runtime.membership.fail(error)
    }

    /// Handles an error at the first piece, when nothing of the dictionary has moved.
    pub fn cancel(&self, error: Error) -> Error {
        if self.runtime.membership.check().is_ok() {
            self.update_boundaries(MessageBoundaries::cancel);
        }
        error
    }

    /// Moves a piece through the FIFO. It is recorded even if the call fails, since its kernel may
    /// have run.
    fn send_recv(
        &self,
        send: Option<(TensorRef<'_>, usize)>,
        recv: Option<Receive<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let before = self.runtime.turns(self.channel);
        let outcome = self.messages.p2p.send_recv(send, recv, options);
        if self.runtime.turns(self.channel) > before {
            self.update_boundaries(|boundaries| boundaries.add_piece(before + 1));
        }
        outcome
    }

    /// Keeps to one kernel at a time on the stream. Streams can share a hardware queue, where a
    /// kernel behind one that waits would hold up the others.
    pub fn one_at_a_time(&mut self) -> Result<()> {
        self.await_channel().map_err(|error| self.cancel(error))?;
        self.expected_sequence = Some(self.runtime.sequence(self.channel));
        Ok(())
    }

    /// Sends as much of `bytes` as goes in a first piece, and returns the rest.
    pub fn send_first<'b>(&mut self, bytes: &'b [u8]) -> Result<&'b [u8]> {
        self.runtime.membership.check()?; // a change may have held it up since it was admitted
        self.messages.channels[self.channel].posted.fetch_add(1, Relaxed);
        if self.host_ring.is_some() {
            return Ok(bytes);
        }
        let max_bytes = MAX_FIRST_PIECE_BYTES.min(self.slot_bytes);
        let (first, rest) = bytes.split_at(max_bytes.min(bytes.len()));
        // A broadcast has one length on all ranks.
        let padded =
            if matches!(self.path, Path::Broadcast { .. }) { max_bytes } else { first.len() };
        let piece = self.stage(first, padded)?;
        self.transfer_piece(piece).map(|()| rest)
    }

    /// Receives the first piece, which may end in padding. Every dictionary has at least
    /// `min_bytes`.
    pub fn recv_first(&mut self, min_bytes: usize) -> Result<Vec<u8>> {
        // Once the sender has begun, a long wait is a fault.
        let options = self.options;
        self.options.no_deadline = false;
        if let Path::From(from) = self.path {
            self.runtime.check_receive(self.channel, from)?;
        }
        if let Some(host_ring) = &self.host_ring {
            let mut bytes = vec![0; min_bytes];
            host_ring.read(&mut bytes, options.no_deadline)?;
            self.messages.channels[self.channel].posted.fetch_add(1, Relaxed);
            return Ok(bytes);
        }
        let reserved = self.reserve(ALIGNMENT + MAX_FIRST_PIECE_BYTES.min(self.slot_bytes))?;
        let (length, mut piece) =
            (byte_range(reserved, 0, 8), byte_range(reserved, ALIGNMENT, reserved.len - ALIGNMENT));
        if let Path::From(from) = self.path {
            let reported = RawTensor { len: 1, dtype: DType::U64, ..length };
            let recv = Receive {
                into: self.tensor_ref(piece),
                from,
                length: Some(self.tensor_ref(reported)),
            };
            self.send_recv(None, Some(recv), &options)?;
            self.count_operation();
            self.await_channel()?;
            let mut word = [0; 8];
            self.unstage(length, &mut word);
            piece.len = piece.len.min(u64::from_ne_bytes(word) as usize);
        } else {
            let later_options = std::mem::replace(&mut self.options, options);
            self.transfer_piece(piece)?;
            self.options = later_options;
            self.await_channel()?;
        }
        let mut bytes = vec![0; piece.len];
        self.unstage(piece, &mut bytes);
        self.messages.channels[self.channel].posted.fetch_add(1, Relaxed);
        Ok(bytes)
    }

    pub fn send_host(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(host_ring) = &self.host_ring {
            return host_ring.write(bytes);
        }
        bytes.chunks(self.host_piece_bytes()).try_for_each(|chunk| {
            let piece = self.stage(chunk, chunk.len())?;
            self.transfer_piece(piece)
        })
    }

    pub fn recv_host(&mut self, bytes: &mut [u8]) -> Result<()> {
        if let Some(host_ring) = &self.host_ring {
            return host_ring.read(bytes, false);
        }
        for chunk in bytes.chunks_mut(self.host_piece_bytes()) {
            let piece = self.reserve(chunk.len())?;
            self.transfer_piece(piece)?;
            self.await_channel()?;
            self.unstage(piece, chunk);
        }
        Ok(())
    }

    /// Sends or receives a checked device tensor, in stream order.
    pub fn transfer_tensor(&mut self, tensor: RawTensor) -> Result<()> {
        let (bytes, max_bytes) = (tensor.bytes(), self.slot_bytes);
        (0..bytes).step_by(max_bytes).try_for_each(|first| {
            self.transfer_piece(byte_range(tensor, first, max_bytes.min(bytes - first)))
        })
    }

    fn host_piece_bytes(&self) -> usize {
        self.slot_bytes.min(STAGING_BYTES / 2)
    }

    fn tensor_ref(&self, piece: RawTensor) -> TensorRef<'static> {
        TensorRef::new(piece, self.runtime.memory.device.origin())
    }

    fn transfer_piece(&mut self, piece: RawTensor) -> Result<()> {
        let (runtime, options, tensor) = (self.runtime, self.options, self.tensor_ref(piece));
        // On a worker, waits for the slot first: a large transfer queues a copy kernel behind its
        // wait kernel, which `one_at_a_time` forbids.
        let await_slot = |direction, peer| {
            if self.expected_sequence.is_none()
                || piece.len <= runtime.memory.device.inline_bytes()[0]
            {
                return Ok(());
            }
            self.messages.p2p.await_slot(direction, peer, piece.len, &options)?;
            self.await_channel()
        };
        match self.path {
            Path::To(peer) => {
                await_slot(Direction::Send, peer)?;
                self.send_recv(Some((tensor, peer)), None, &options)?;
            }
            Path::From(from) => {
                await_slot(Direction::Recv, from)?;
                self.send_recv(None, Some(Receive { into: tensor, from, length: None }), &options)?;
            }
            Path::Broadcast { root } => {
                self.messages.collectives.broadcast_or_reduce([&tensor; 2], None, root, &options)?
            }
        }
        self.count_operation();
        self.expected_sequence.map_or(Ok(()), |_| self.await_channel())
    }

    fn count_operation(&mut self) {
        self.expected_sequence = self.expected_sequence.map(|count| count.wrapping_add(1));
    }

    /// Waits until the channel's calls have run.
    fn await_channel(&self) -> Result<()> {
        let Self { runtime, channel, .. } = *self;
        let device = &runtime.memory.device;
        // Asking the stream brings out an error that would keep the kernel from ever running.
        runtime.poll(|slowly| {
            Ok(runtime.pending(channel) == 0
                || (slowly && device.is_idle(self.options.stream).map(|_| false)?))
        })?;
        if let Path::From(peer) = self.path {
            runtime.check_receive(channel, peer)?;
        }
        let operation = match self.path {
            _ if self.expected_sequence.is_none_or(|count| count == runtime.sequence(channel)) => {
                return Ok(());
            }
            Path::To(_) => Operation::Send,
            Path::From(_) => Operation::Recv,
            Path::Broadcast { .. } => Operation::Broadcast,
        };
        Err(runtime.membership.fail(ErrorKind::ConcurrentUse { operation }.into()))
    }

    /// Takes `bytes` of staging memory, first waiting for the queued kernels if it is full.
    fn reserve(&mut self, bytes: usize) -> Result<RawTensor> {
        if *self.staged + bytes > STAGING_BYTES {
            self.await_channel()?;
        }
        if self.runtime.pending(self.channel) == 0 || *self.staged + bytes > STAGING_BYTES {
            *self.staged = 0;
        }
        let address = self.runtime.memory.staging_address(self.channel) + *self.staged as u64;
        *self.staged += bytes.next_multiple_of(ALIGNMENT);
        Ok(RawTensor::plain(address, bytes, DType::U8))
    }

    /// Copies `bytes` into a new piece of staging memory, which is `padded` bytes long.
    fn stage(&mut self, bytes: &[u8], padded: usize) -> Result<RawTensor> {
        let piece = self.reserve(padded)?;
        // SAFETY: the piece has room, and no kernel that is queued or running uses it.
        unsafe { self.pointer(piece).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(piece)
    }

    fn unstage(&self, piece: RawTensor, bytes: &mut [u8]) {
        // SAFETY: the piece has that many bytes, and the kernel that wrote them has ended.
        unsafe { self.pointer(piece).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
    }

    fn pointer(&self, piece: RawTensor) -> *mut u8 {
        let offset = piece.address - self.runtime.memory.staging_address(self.channel);
        let start = self.runtime.memory.layout().staging_offset(self.channel);
        self.runtime.membership.status.0.pointer(start + offset as usize, piece.len)
    }
}

fn byte_range(tensor: RawTensor, first: usize, bytes: usize) -> RawTensor {
    RawTensor::plain(tensor.address + first as u64, bytes, DType::U8)
}
