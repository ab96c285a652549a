//! Sends and receives through the FIFO to each peer, and launches the pipeline's kernels.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::P2p;
use crate::base::{DType, Error, ErrorKind, Result};
use crate::device::{RawTensor, TensorRef};
use crate::memory::{ChannelId, Direction, Slots};
use crate::protocol::Kernel;
use crate::protocol::abi::{PipelineArgs, Progress, Transfer, TransferMode};
use crate::runtime::{CallOptions, CheckedCall};

/// The bytes that one coop copies at a time.
const COOP_BYTES: usize = 5 << 10;
const BLOCK_COOPS: usize = 16;

/// The receiving half of a call.
pub(crate) struct Receive<'a> {
    pub into: TensorRef<'a>,
    pub from: usize,
    /// If present, a shorter message is accepted and its length is stored here.
    pub length: Option<TensorRef<'a>>,
}

/// One direction of a call, checked.
#[derive(Clone, Copy)]
pub(super) struct CheckedTransfer {
    pub channel: ChannelId,
    pub transfer: Transfer,
}

impl P2p {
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
        let slots = self.slots.read();
        let call = self.runtime.admit_or_skip(name, options)?;
        let check = |direction, peer, tensor: &TensorRef<'_>, mode| -> Result<CheckedTransfer> {
            let mut checked = self.check_transfer(
                direction,
                peer,
                0,
                TransferMode::PRESENT | TransferMode::COPY | TransferMode::PASS_ON | mode,
            )?;
            let tensor = self.runtime.check_tensor(tensor, call.capturing)?;
            // An upper bound may exceed a slot's size, but an exact size may not.
            let bytes = if mode == TransferMode::EXACT {
                tensor.bytes()
            } else {
                tensor.bytes().min(slots.max_tensor_bytes)
            };
            (checked.transfer.data, checked.transfer.bytes) =
                (tensor.address, check_fits(bytes, &slots)?);
            Ok(checked)
        };
        let sending = send
            .as_ref()
            .map(|(tensor, to)| check(Direction::Send, *to, tensor, TransferMode::EXACT))
            .transpose();
        let receiving = recv.as_ref().map(|recv| -> Result<CheckedTransfer> {
            let mode =
                if recv.length.is_some() { TransferMode::empty() } else { TransferMode::EXACT };
            let mut checked = check(Direction::Recv, recv.from, &recv.into, mode)?;
            checked.transfer.length = self.length_address(recv.length.as_ref(), call)?;
            if send.as_ref().is_some_and(|(tensor, _)| tensor.raw.overlaps(&recv.into.raw)) {
                return Err(Error::invalid("send_recv's two tensors overlap"));
            }
            Ok(checked)
        });
        match sending.and_then(|sending| Ok((sending, receiving.transpose()?))) {
            Ok((sending, receiving)) => {
                self.launch_transfers(sending, receiving, options.no_deadline, call)
            }
            Err(refusal) => self.runtime.membership.check().and(Err(refusal)),
        }
    }

    /// Waits, in stream order, until the FIFO can take or has a message of `bytes`, which must be
    /// too large for packets. It moves nothing.
    pub fn await_slot(
        &self,
        direction: Direction,
        peer: usize,
        bytes: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let call = self.runtime.admit(["pp_send", "pp_recv"][direction as usize], options)?;
        let mut checked =
            self.check_transfer(direction, peer, 0, TransferMode::PRESENT | TransferMode::EXACT)?;
        checked.transfer.bytes = bytes as u64;
        self.launch_one(direction, checked, false, call)
    }

    /// Lets receives from `peer` run again after one of the wrong size. `must_fail(channel, turn)`
    /// says whether a receive that was skipped after `turn` cannot be repeated, which ends the
    /// epoch.
    pub fn clear_error(
        &self,
        peer: usize,
        options: &CallOptions<'_>,
        must_fail: impl Fn(ChannelId, u64) -> bool,
    ) -> Result<()> {
        self.runtime.refuse_capture(options.stream, "pp_clear_error")?;
        let call = self.runtime.admit("pp_clear_error", options)?;
        for queue in 0..self.runtime.memory.layout().num_queues() {
            let checked = self.check_transfer(
                Direction::Recv,
                peer,
                queue,
                TransferMode::PRESENT | TransferMode::RESUME,
            )?;
            let Err(error) = self.runtime.check_receive(checked.channel, peer) else { continue };
            if must_fail(checked.channel, self.runtime.effective_turn(checked.channel)) {
                return Err(self.runtime.membership.fail(error));
            }
            self.launch_one(Direction::Recv, checked, false, call)?;
        }
        self.runtime.memory.device.synchronize(call.stream)?;
        self.runtime.membership.check()
    }

    pub(super) fn check_transfer(
        &self,
        direction: Direction,
        peer: usize,
        queue: usize,
        mode: TransferMode,
    ) -> Result<CheckedTransfer> {
        let channel = self.runtime.layout().linked_queue(peer, queue)?.of(direction);
        let port = self.runtime.memory.layout().ports.of(peer).unwrap_or(0) as u32;
        let transfer =
            Transfer { mode, peer: peer as u32, queue: queue as u32, port, ..Default::default() };
        Ok(CheckedTransfer { channel, transfer })
    }

    /// Checks the tensor that is to get a message's length, and returns its address, or 0 for none.
    pub(super) fn length_address(
        &self,
        length: Option<&TensorRef<'_>>,
        call: CheckedCall<'_>,
    ) -> Result<u64> {
        match length.map(|length| self.runtime.check_tensor(length, call.capturing)).transpose()? {
            None => Ok(0),
            Some(RawTensor { address, len: 1, dtype: DType::U64 | DType::I64, .. }) => Ok(address),
            Some(RawTensor { len, dtype, .. }) => Err(Error::invalid(format!(
                "a length is reported in one u64 or i64, not in {len} {dtype}"
            ))),
        }
    }

    pub(super) fn launch_one(
        &self,
        direction: Direction,
        checked: CheckedTransfer,
        no_deadline: bool,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        match direction {
            Direction::Send => self.launch_transfers(Some(checked), None, no_deadline, call),
            Direction::Recv => self.launch_transfers(None, Some(checked), no_deadline, call),
        }
    }

    /// Whether a call is a receive on its own that is likely to wait long. `cuda/p2p/park.cuh` says
    /// how it then waits without an SM, which costs a message that is ready a few microseconds.
    fn should_park(&self, transfers: [Option<CheckedTransfer>; 2], no_deadline: bool) -> bool {
        let [None, Some(CheckedTransfer { channel, transfer })] = transfers else { return false };
        let waits = transfer.mode.contains(TransferMode::COPY)
            || !transfer.mode.intersects(TransferMode::PASS_ON | TransferMode::RESUME);
        waits
            && self.runtime.memory.persistent.progress_file.is_some()
            && (no_deadline || self.runtime.progress(channel).park_credit.load(Relaxed) > 0)
    }

    /// Takes the tickets and launches. A small message takes one kernel, which waits and copies. A
    /// large one takes a wait kernel of one coop, and then a copy kernel with the whole SM budget.
    fn launch_transfers(
        &self,
        send: Option<CheckedTransfer>,
        recv: Option<CheckedTransfer>,
        no_deadline: bool,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let check_halt = || match recv {
            Some(checked) if !checked.transfer.mode.contains(TransferMode::RESUME) => {
                self.runtime.check_receive(checked.channel, checked.transfer.peer as usize)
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
        let transfers = [send, recv];
        let ticketed = transfers.map(|checked| {
            checked.map(|CheckedTransfer { channel, transfer }| {
                let (ticket, guard) = self.runtime.take_ticket(channel, call);
                (Transfer { ticket, ..transfer }, guard)
            })
        });
        let [send, recv] = ticketed
            .each_ref()
            .map(|entry| entry.as_ref().map(|entry| entry.0).unwrap_or_default());
        for (direction, transfer) in [(Direction::Send, send), (Direction::Recv, recv)] {
            if transfer.mode.contains(TransferMode::PASS_ON) && halt.is_ok() {
                self.runtime.count_bytes(direction.into(), transfer.bytes, call);
            }
        }
        let dev_comm = self.runtime.memory.persistent.dev_comm_address();
        let parks = halt.is_ok() && !call.skipped && self.should_park(transfers, no_deadline);
        let (no_deadline, may_park) = (no_deadline.into(), parks.into());
        let mut args = PipelineArgs { dev_comm, send, recv, first: 1, no_deadline, may_park };
        // SAFETY: all pipeline kernels take these arguments, and our callers check the tensors.
        let launch = |kernel, args: &PipelineArgs, coops| unsafe {
            self.runtime.launch(kernel, args, coops, call)
        };
        if parks {
            // The kernels below find any failure, and must run to poison the tensor.
            let _ = launch(Kernel::PipelinePark, &args, 1);
            let wake = recv.ticket.progress + offset_of!(Progress, wake) as u64;
            // SAFETY: the progress page lives as long as the buffer, and so as its graphs.
            let waiting =
                unsafe { self.runtime.memory.device.queue_wait_for_zero(wake, call.stream) };
            let _ = self.runtime.check_launch(waiting);
        }

        // A message that has moved is no failure, whatever has happened since.
        let unless_done = |error| {
            let is_done = |checked: &CheckedTransfer| self.runtime.pending(checked.channel) == 0;
            if !call.capturing && !call.skipped && transfers.iter().flatten().all(is_done) {
                Ok(())
            } else {
                Err(error)
            }
        };
        let copied = |transfer: Transfer| {
            if transfer.mode.contains(TransferMode::COPY) { transfer.bytes as usize } else { 0 }
        };
        let bytes = copied(send).max(copied(recv));
        let ([coop_bytes, block_bytes], num_directions) =
            (self.runtime.memory.device.inline_bytes(), ticketed.iter().flatten().count());
        // A receive on its own often waits long, and then should hold no more than a warp.
        if bytes <= if send.mode.is_empty() { coop_bytes } else { block_bytes } {
            let (kernel, coops) = match bytes <= coop_bytes {
                // A coop for each direction, which must be resident together.
                true => (Kernel::PipelineSmall, num_directions),
                false => (Kernel::PipelineBlock, BLOCK_COOPS),
            };
            // SAFETY: as above.
            unsafe {
                self.runtime.launch(kernel, &args, coops, CheckedCall { num_sms: 1, ..call })
            }
            .or_else(unless_done)?;
        } else {
            // Launches every kernel even after a failure, since any may be the one to poison the
            // tensor.
            let mut outcome = Ok(());
            for _ in 0..num_directions {
                outcome = outcome.and(launch(Kernel::PipelineWait, &args, 1));
                outcome =
                    outcome.and(launch(Kernel::PipelineCopy, &args, bytes.div_ceil(COOP_BYTES)));
                args.first = 0;
            }
            outcome.or_else(unless_done)?;
        }
        // On a GPU the kernels may not have run yet, so this may be an earlier receive's error.
        // This receive is then skipped as well.
        halt.and_then(|()| check_halt())
    }
}

pub(super) fn check_fits(bytes: usize, slots: &Slots) -> Result<u64> {
    if bytes > slots.max_tensor_bytes {
        return Err(ErrorKind::TooLarge { bytes, limit: slots.max_tensor_bytes }.into());
    }
    Ok(bytes as u64)
}
