//! Sends and receives of any size with any rank, which stream through the pairs' windows.

use std::sync::Arc;

use bytemuck::Zeroable;
use rustix_futex_sync::Mutex;
use smallvec::SmallVec;

use crate::base::{Error, ErrorKind, Result};
use crate::device::{RawTensor, TensorRef};
use crate::memory::Direction;
use crate::protocol::Kernel;
use crate::protocol::abi::{
    self, BatchArgs, BatchHeader, BatchMessage, MAX_BATCH_MESSAGES, SHORT_BATCH, ShortBatchArgs,
    Window,
};
use crate::runtime::{CallOptions, CheckedCall, Runtime};

/// The coops of a block. Up to this many chunks of packets are quickest in one block.
const BLOCK_CHUNKS: u64 = 32;
/// The most chunks of one message, so that those of a launch can be counted in 32 bits.
const MAX_CHUNKS: u64 = 1 << 24;

/// A list that is usually as short as a send and a receive with each neighbour.
pub(crate) type Few<T> = SmallVec<[T; SHORT_BATCH]>;

/// One message of a batch, as the caller gave it.
#[derive(Clone)]
pub(crate) struct Message<T> {
    pub direction: Direction,
    pub peer: usize,
    pub tensor: T,
}

impl Message<RawTensor> {
    fn channel_number(&self) -> u32 {
        abi::window_channel(self.peer as u32, self.direction == Direction::Recv)
    }
}

/// Sends that completed before a recovery differ in number from the receives that did.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Unmatched {
    pub peer: usize,
    pub sent: u64,
    pub received: u64,
}

/// One epoch's messages through windows. Each peer and direction is a channel.
pub(crate) struct Windows {
    runtime: Arc<Runtime>,
    window: Window,
    /// What the caller has yet to hear of. The next send to such a peer is refused for it.
    pub unmatched: Mutex<Vec<Unmatched>>,
}

impl Windows {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { window: runtime.layout().window(), runtime, unmatched: Mutex::default() }
    }

    /// Forgets and returns what the caller has yet to hear about its sends to `peer`.
    pub fn take_unmatched(&self, peer: usize) -> Option<Unmatched> {
        let mut unmatched = self.unmatched.lock();
        let index = unmatched.iter().position(|it| it.peer == peer)?;
        Some(unmatched.swap_remove(index))
    }

    /// Runs `messages` together. `name` is the call's.
    pub fn run(
        &self,
        name: &'static str,
        messages: &[Message<TensorRef<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let call = self.runtime.admit_or_skip(name, options)?;
        let checked = self.check(name, messages, call);
        let mut checked =
            checked.or_else(|error| self.runtime.membership.check().and(Err(error)))?;
        // The sort is stable, and so keeps each channel's order.
        checked.sort_by_key(Message::channel_number);
        if fits_one_launch(&checked) {
            return self.launch(&checked, call);
        }
        // Every launch is made even after a failure, since each poisons its own tensors.
        let launch = |step: Vec<_>| self.launch(&step, call);
        into_steps(checked.into_vec(), self.runtime.rank())
            .into_iter()
            .map(launch)
            .reduce(Result::and)
            .unwrap_or(Ok(()))
    }

    fn check(
        &self,
        name: &str,
        messages: &[Message<TensorRef<'_>>],
        call: CheckedCall<'_>,
    ) -> Result<Few<Message<RawTensor>>> {
        let check = |&Message { direction, peer, ref tensor }: &Message<TensorRef<'_>>| {
            self.runtime.layout().window_channel(peer, direction)?;
            let tensor = self.runtime.check_tensor(tensor, call.capturing)?;
            let limit = MAX_CHUNKS as usize * self.window.slot_bytes as usize;
            if tensor.bytes() > limit {
                return Err(Error::invalid(format!(
                    "a message of {} bytes exceeds the limit of {limit}: raise messages(bytes)",
                    tensor.bytes()
                )));
            }
            Ok(Message { direction, peer, tensor })
        };
        let checked: Few<_> = messages.iter().map(check).collect::<Result<_>>()?;
        if has_overlap(&checked) {
            return Err(Error::invalid(format!(
                "{name} receives into a tensor that it sends from"
            )));
        }
        let mut sends = checked.iter().filter(|message| message.direction == Direction::Send);
        match sends.find_map(|message| self.take_unmatched(message.peer)) {
            Some(Unmatched { peer, sent, received }) => {
                Err(ErrorKind::MessagesOutOfStep { peer, sent, received }.into())
            }
            None => Ok(checked),
        }
    }

    /// Takes the tickets, and launches messages that are sorted by channel.
    fn launch(&self, messages: &[Message<RawTensor>], call: CheckedCall<'_>) -> Result<()> {
        let (runtime, layout) = (&*self.runtime, self.runtime.layout());
        if messages.is_empty() {
            return runtime.membership.check();
        }
        // Tickets are taken in the channels' order, so two batches cannot deadlock here.
        let (mut channels, mut guards, mut may_wait) = (Few::new(), Few::new(), false);
        let mut first_message = 0;
        for run in messages.chunk_by(|a, b| a.channel_number() == b.channel_number()) {
            let id = layout.window_channel(run[0].peer, run[0].direction)?;
            let (ticket, mut last_stream) = runtime.take_ticket(id, call);
            may_wait |= runtime.may_await_turn(id, call, &mut last_stream);
            channels.push(abi::batch_channel(ticket.turn, run[0].channel_number(), first_message));
            guards.push((id, last_stream));
            first_message += run.len() as u32;
        }
        let (mut chunks, mut all_packets) = (0, true);
        let mut describe = |message: &Message<RawTensor>| {
            let bytes = message.tensor.bytes() as u64;
            runtime.count_bytes(message.direction.into(), bytes, call);
            chunks += abi::count_chunks(&self.window, bytes);
            all_packets &= abi::goes_as_packets(&self.window, bytes);
            BatchMessage { data: message.tensor.address, bytes }
        };
        let described: Few<_> = messages.iter().map(&mut describe).collect();
        let is_small = all_packets && chunks <= BLOCK_CHUNKS;
        let num_sms = if is_small || call.skipped { 1 } else { call.num_sms };
        let header = BatchHeader {
            dev_comm: runtime.memory.persistent.dev_comm_address(),
            ticket: runtime.ticket(layout.first_window_channel(), call, 0),
            window: self.window,
            num_channels: channels.len() as u16,
            num_messages: described.len() as u16,
            no_deadline: call.no_deadline.into(),
            has_coop_for_each_chunk: (chunks <= BLOCK_CHUNKS.saturating_mul(num_sms as u64)).into(),
            only_waits: 0,
        };
        let launch =
            |header, coops, call| self.launch_kernel(header, &channels, &described, coops, call);

        // More coops than slots would only wait.
        let coops = chunks.min(channels.len() as u64 * u64::from(self.window.num_slots)) as usize;
        let outcome = if is_small || call.skipped {
            launch(header, coops, CheckedCall { num_sms, ..call })
        } else if may_wait || messages.iter().all(|it| it.direction == Direction::Recv) {
            // The wait may be long, and then should hold no more than a warp.
            let waiting = launch(BatchHeader { only_waits: 1, ..header }, 1, call);
            waiting.and(launch(header, coops, call))
        } else {
            launch(header, coops, call)
        };
        // Messages that have moved are no failure, whatever has happened since.
        let is_done = || guards.iter().all(|&(id, _)| runtime.pending(id) == 0);
        outcome.or_else(|error| match !call.capturing && !call.skipped && is_done() {
            true => Ok(()),
            false => Err(error),
        })
    }

    fn launch_kernel(
        &self,
        header: BatchHeader,
        channels: &[u64],
        messages: &[BatchMessage],
        coops: usize,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let fill = |all_channels: &mut [u64], all_messages: &mut [BatchMessage]| {
            all_channels[..channels.len()].copy_from_slice(channels);
            all_messages[..messages.len()].copy_from_slice(messages);
        };
        if messages.len() <= SHORT_BATCH {
            let mut args = ShortBatchArgs { header, ..Zeroable::zeroed() };
            fill(&mut args.channels, &mut args.messages);
            // SAFETY: these are the kernel's arguments, and `check` has passed the tensors.
            return unsafe { self.runtime.launch(Kernel::ShortBatch, &args, coops, call) };
        }
        let mut args = BatchArgs { header, ..Zeroable::zeroed() };
        fill(&mut args.channels, &mut args.messages);
        // SAFETY: as above.
        unsafe { self.runtime.launch(Kernel::Batch, &args, coops, call) }
    }
}

/// Whether a tensor that is received into overlaps one that is sent. Two receives may overlap, as
/// where PyTorch's pipelines take messages that they do not need.
fn has_overlap(messages: &[Message<RawTensor>]) -> bool {
    let mut sorted: Few<_> = messages.iter().filter(|message| message.tensor.len > 0).collect();
    sorted.sort_unstable_by_key(|message| message.tensor.address);
    // For each direction, where its tensors so far end.
    let mut ends = [0; 2];
    sorted.into_iter().any(|&Message { direction, tensor, .. }| {
        let ours = direction as usize;
        ends[ours] = ends[ours].max(tensor.address + tensor.bytes() as u64);
        tensor.address < ends[1 - ours]
    })
}

/// The messages are sorted by channel.
fn fits_one_launch(messages: &[Message<RawTensor>]) -> bool {
    let num_channels =
        || messages.chunk_by(|a, b| a.channel_number() == b.channel_number()).count();
    messages.len() <= MAX_BATCH_MESSAGES && num_channels() <= abi::MAX_BATCH_CHANNELS
}

/// Cuts messages that are sorted by channel into launches. A *round* is the n-th message of every
/// channel, and each launch has whole rounds. A round with too many channels is cut between peers, in
/// an order on which both ends of a message agree. So ranks that cut their batches at different places
/// still complete them in the same order.
fn into_steps(messages: Vec<Message<RawTensor>>, rank: usize) -> Vec<Vec<Message<RawTensor>>> {
    let mut rounds: Vec<Vec<_>> = Vec::new();
    let mut previous = None;
    for message in messages {
        let number = message.channel_number();
        let round = previous.filter(|&(last, _)| last == number).map_or(0, |(_, round)| round + 1);
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push(message);
        previous = Some((number, round));
    }
    let mut steps: Vec<Vec<_>> = Vec::new();
    for mut round in rounds {
        round.sort_by_key(|message| message.peer ^ rank);
        let is_whole = round.len() <= abi::MAX_BATCH_CHANNELS;
        for part in round.chunk_by(|a, b| is_whole || a.peer == b.peer) {
            let with_part = |step: &[_]| {
                let mut joined = [step, part].concat();
                joined.sort_by_key(Message::channel_number);
                joined
            };
            match steps.last_mut().map(|step| (with_part(step), step)) {
                Some((joined, step)) if fits_one_launch(&joined) => *step = joined,
                _ => steps.push(with_part(&[])),
            }
        }
    }
    steps
}
