//! Pipeline messages, through the queue and through named slots.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, RwLockReadGuard};

use crate::base::{DType, Error, ErrorKind, Result, lock};
use crate::device::{Kernel, RawTensor, TensorRef};
use crate::memory::{Layout, Region, Slots};
use crate::message::EpochState;
use crate::protocol::abi::{COPY, EXACT, PASS_ON, PRESENT, PipelineArgs, RESUME, Transfer};
use crate::runtime::{CallOptions, CheckedCall, Runtime};

/// What one team copies at a time.
const TEAM_BYTES: usize = 5 << 10;
const BLOCK_TEAMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

impl Direction {
    pub fn channel(self, layout: &Layout, peer: usize, queue: usize) -> Result<usize> {
        layout.check_active(peer)?;
        let first = layout.send_channel(peer, queue).filter(|_| layout.linked.contains(peer));
        Ok(first.ok_or(ErrorKind::UndeclaredPeer { peer })? + self as usize)
    }

    /// The name of the first or the second call on a named slot.
    pub fn slot_call(self, second: bool) -> &'static str {
        [["pp_acquire", "pp_commit"], ["pp_wait", "pp_release"]][self as usize][usize::from(second)]
    }
}

/// The receiving half of a call.
pub(crate) struct Receive<'a> {
    pub into: TensorRef<'a>,
    pub from: usize,
    /// If present, a shorter message is welcome and its length goes here.
    pub length: Option<TensorRef<'a>>,
}

/// One direction of a call, checked.
#[derive(Clone, Copy)]
struct CheckedTransfer {
    channel: usize,
    transfer: Transfer,
}

/// A named slot in which the caller works. Dropping it leaves the slot as it was.
pub(crate) struct HeldSlot {
    pub runtime: Arc<EpochState>,
    pub tensor: RawTensor,
    direction: Direction,
    side: CheckedTransfer,
}

impl Runtime {
    /// A send, a receive, or both in whichever order they become possible.
    pub fn send_recv(
        &self,
        send: Option<(TensorRef<'_>, usize)>,
        recv: Option<Receive<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let name = match (&send, &recv) {
            (Some(_), Some(_)) => "send_recv",
            (Some(_), None) => "pp_send",
            (None, _) => "pp_recv",
        };
        let slots = self.read_slots();
        let call = self.admit_or_skip(name, options)?;
        let queued = |direction, peer, tensor: &TensorRef<'_>, mode| -> Result<CheckedTransfer> {
            let mut side = self.side(direction, peer, 0, PRESENT | COPY | PASS_ON | mode)?;
            let tensor = self.check_tensor(tensor, call.capturing)?;
            // Room for more than a slot holds is harmless; insisting on that much is not.
            let bytes = if mode == EXACT {
                tensor.bytes()
            } else {
                tensor.bytes().min(slots.max_tensor_bytes)
            };
            (side.transfer.data, side.transfer.bytes) = (tensor.address, fitting(bytes, &slots)?);
            Ok(side)
        };
        let sending = send
            .as_ref()
            .map(|(tensor, to)| queued(Direction::Send, *to, tensor, EXACT))
            .transpose();
        let receiving = recv.as_ref().map(|recv| -> Result<CheckedTransfer> {
            let mode = if recv.length.is_some() { 0 } else { EXACT };
            let mut side = queued(Direction::Recv, recv.from, &recv.into, mode)?;
            side.transfer.length = self.length_address(recv.length.as_ref(), call)?;
            if send.as_ref().is_some_and(|(tensor, _)| tensor.raw.overlaps(&recv.into.raw)) {
                return Err(Error::invalid("send_recv's two tensors overlap"));
            }
            Ok(side)
        });
        match sending.and_then(|sending| Ok((sending, receiving.transpose()?))) {
            Ok((sending, receiving)) => self.run(sending, receiving, options.no_deadline, call),
            Err(refusal) => self.membership.check().and(Err(refusal)),
        }
    }

    /// Waits, in stream order, until the queue can take or has a message of `bytes`, which is too
    /// large for packets. It moves nothing.
    pub fn await_slot(
        &self,
        direction: Direction,
        peer: usize,
        bytes: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let call = self.admit(["pp_send", "pp_recv"][direction as usize], options)?;
        let mut side = self.side(direction, peer, 0, PRESENT | EXACT)?;
        side.transfer.bytes = bytes as u64;
        self.run_one(direction, side, false, call)
    }

    /// Lets receives from `peer` run again after one of the wrong size.
    pub fn clear_error(&self, peer: usize, options: &CallOptions<'_>) -> Result<()> {
        self.refuse_capture(options.stream, "pp_clear_error")?;
        let call = self.admit("pp_clear_error", options)?;
        for queue in 0..self.memory.layout().num_queues() {
            let side = self.side(Direction::Recv, peer, queue, PRESENT | RESUME)?;
            let Err(error) = self.check_receive(side.channel, peer) else { continue };
            // The host has taken the header of a dictionary whose pieces were skipped, so the next
            // header would get those pieces.
            let turn = self.effective_turn(side.channel);
            if lock(&self.channels[side.channel].boundaries).has_piece_after(turn) {
                return Err(self.membership.fail(error));
            }
            self.run_one(Direction::Recv, side, false, call)?;
        }
        self.memory.device.synchronize(call.stream)?;
        self.membership.check()
    }

    pub fn channel_index(&self, direction: Direction, peer: usize, queue: usize) -> Result<usize> {
        direction.channel(self.memory.layout(), peer, queue)
    }

    fn side(
        &self,
        direction: Direction,
        peer: usize,
        queue: usize,
        mode: u32,
    ) -> Result<CheckedTransfer> {
        let channel = self.channel_index(direction, peer, queue)?;
        let port = self.memory.layout().ports.of(peer).unwrap_or(0) as u32;
        let transfer =
            Transfer { mode, peer: peer as u32, queue: queue as u32, port, ..Default::default() };
        Ok(CheckedTransfer { channel, transfer })
    }

    pub fn read_slots(&self) -> RwLockReadGuard<'_, Slots> {
        self.slots.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn length_address(&self, length: Option<&TensorRef<'_>>, call: CheckedCall<'_>) -> Result<u64> {
        match length.map(|length| self.check_tensor(length, call.capturing)).transpose()? {
            None => Ok(0),
            Some(RawTensor { address, len: 1, dtype: DType::U64 | DType::I64, .. }) => Ok(address),
            Some(RawTensor { len, dtype, .. }) => Err(Error::invalid(format!(
                "a length is reported in one u64 or i64, not in {len} {dtype}"
            ))),
        }
    }

    fn run_one(
        &self,
        direction: Direction,
        side: CheckedTransfer,
        no_deadline: bool,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        match direction {
            Direction::Send => self.run(Some(side), None, no_deadline, call),
            Direction::Recv => self.run(None, Some(side), no_deadline, call),
        }
    }

    fn run(
        &self,
        send: Option<CheckedTransfer>,
        recv: Option<CheckedTransfer>,
        no_deadline: bool,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let check_halt = || match recv {
            Some(side) if side.transfer.mode & RESUME == 0 => {
                self.check_receive(side.channel, side.transfer.peer as usize)
            }
            _ => Ok(()),
        };
        // A receive behind one of the wrong size is launched only to poison its tensor.
        let halt = check_halt();
        if halt.is_err() && (call.capturing || call.async_call) {
            return halt;
        }
        let send = send.filter(|_| halt.is_ok());
        // Always the send's channel first, so two fused calls cannot deadlock here.
        let ticketed = [send, recv].map(|side| {
            side.map(|CheckedTransfer { channel, transfer }| {
                let (ticket, turn) = self.take_ticket(channel, call);
                (Transfer { ticket, ..transfer }, turn)
            })
        });
        let [send, recv] =
            ticketed.each_ref().map(|side| side.as_ref().map(|side| side.0).unwrap_or_default());
        let dev_comm = self.memory.persistent.dev_comm_address();
        let mut args =
            PipelineArgs { dev_comm, send, recv, first: 1, no_deadline: no_deadline.into() };
        // SAFETY: all pipeline kernels take these arguments, and our callers check the tensors.
        let launch =
            |kernel, args: &PipelineArgs, teams| unsafe { self.launch(kernel, args, teams, call) };

        // A message that has moved is no failure, whatever has happened since.
        let unless_done = |error| {
            let is_done = |side: &(Transfer, _)| self.pending(side.0.ticket.index as usize) == 0;
            if !call.capturing && !call.skipped && ticketed.iter().flatten().all(is_done) {
                Ok(())
            } else {
                Err(error)
            }
        };
        let copied = |transfer: Transfer| {
            if transfer.mode & COPY == 0 { 0 } else { transfer.bytes as usize }
        };
        let bytes = copied(send).max(copied(recv));
        let ([team_bytes, block_bytes], sides) =
            (self.memory.device.inline_bytes(), ticketed.iter().flatten().count());
        // A receive on its own often waits long, and then should hold no more than a warp.
        if bytes <= if send.mode == 0 { team_bytes } else { block_bytes } {
            let (kernel, teams) = match bytes <= team_bytes {
                // A team for each direction, which must be resident together.
                true => (Kernel::PipelineSmall, sides),
                false => (Kernel::PipelineBlock, BLOCK_TEAMS),
            };
            // SAFETY: as above.
            unsafe { self.launch(kernel, &args, teams, CheckedCall { num_sms: 1, ..call }) }
                .or_else(unless_done)?;
        } else {
            // All of them after a failure too, since any may be the one to poison the tensor.
            let mut outcome = Ok(());
            for _ in 0..sides {
                outcome = outcome.and(launch(Kernel::PipelineWait, &args, 1));
                outcome =
                    outcome.and(launch(Kernel::PipelineCopy, &args, bytes.div_ceil(TEAM_BYTES)));
                args.first = 0;
            }
            outcome.or_else(unless_done)?;
        }
        // Where kernels run later, this may be an earlier receive's error. Then this one is
        // skipped as well.
        halt.and_then(|()| check_halt())
    }

    pub fn check_receive(&self, channel: usize, peer: usize) -> Result<()> {
        let progress = self.progress(channel);
        // Pairs with the kernel's release, after the two sizes.
        if progress.halted.load(Acquire) == 0 {
            return Ok(());
        }
        Err(ErrorKind::SizeMismatch {
            peer,
            sequence: progress.sequence.load(Relaxed),
            sent_bytes: progress.sent_bytes.load(Relaxed) as usize,
            asked_bytes: progress.asked_bytes.load(Relaxed) as usize,
        }
        .into())
    }

    pub fn check_receives(&self) -> Result<()> {
        self.memory
            .layout()
            .queues()
            .try_for_each(|(peer, _, send_channel)| self.check_receive(send_channel + 1, peer))
    }
}

fn fitting(bytes: usize, slots: &Slots) -> Result<u64> {
    if bytes > slots.max_tensor_bytes {
        return Err(ErrorKind::TooLarge { bytes, limit: slots.max_tensor_bytes }.into());
    }
    Ok(bytes as u64)
}

impl EpochState {
    /// Waits, in stream order, until a named slot is ours to fill or to read.
    pub fn hold_slot(
        self: &Arc<Self>,
        (direction, peer, slot): (Direction, usize, usize),
        (len, dtype): (usize, DType),
        length: Option<TensorRef<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<HeldSlot> {
        let slots = self.read_slots();
        let call = self.admit(direction.slot_call(false), options)?;
        if slot >= slots.named {
            return Err(Error::invalid(format!(
                "there is no named slot {slot}: the pipeline was built with named_slots({})",
                slots.named
            )));
        }
        let mode = if length.is_some() { PRESENT } else { PRESENT | EXACT };
        let mut side = self.side(direction, peer, 1 + slot, mode)?;
        side.transfer.bytes = fitting(len.saturating_mul(dtype.size()), &slots)?;
        let part = match direction {
            Direction::Send => self.memory.outbox(peer, Region::Pipeline),
            Direction::Recv => self.memory.inbox(peer, Region::Pipeline),
        };
        let tensor = RawTensor::plain(part + slots.named_offset(slot) as u64, len, dtype);
        side.transfer.data = tensor.address;
        // Pairs with the release in `HeldSlot::drop`.
        if self.channels[side.channel].held.swap(true, Acquire) {
            return Err(Error::invalid(format!(
                "named slot {slot} with rank {peer} is already held"
            )));
        }
        let held = HeldSlot { runtime: self.clone(), tensor, direction, side };
        side.transfer.length = self.length_address(length.as_ref(), call)?;
        self.run_one(direction, side, options.no_deadline, call).map(|()| held)
    }
}

impl HeldSlot {
    /// Commits or releases the slot.
    pub fn pass_on(self, options: &CallOptions<'_>) -> Result<()> {
        let call = self.runtime.admit(self.direction.slot_call(true), options)?;
        let mut side = self.side;
        side.transfer.mode |= PASS_ON;
        self.runtime.run_one(self.direction, side, options.no_deadline, call)
    }
}

impl Drop for HeldSlot {
    fn drop(&mut self) {
        self.runtime.channels[self.side.channel].held.store(false, Release);
    }
}
