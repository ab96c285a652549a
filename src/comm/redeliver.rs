//! Carrying undelivered messages from one epoch to the next.
//!
//! Each end of a pair tells how far it has got. The sender reads what lies between the two back out
//! of the old slots, and sends it again once the new ones are there. It keeps that cargo until an
//! epoch is installed, and the receiver's word always says how much of it is still wanted.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::epoch::EpochState;
use crate::base::{ByRank, DType, Error, RankSet, Result};
use crate::device::{RawTensor, SharedMemory, TensorRef};
use crate::memory::{ChannelId, Direction, Layout, PerChannel, QueueChannels, Region};
use crate::message::{Cursor, HostRing, MessageBoundaries};
use crate::protocol::abi;
use crate::protocol::abi::SignalPad;
use crate::runtime::CallOptions;

/// What a rank had completed when its epoch ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CompletedCounts {
    collectives: u64,
    /// The whole calls of each lane.
    moe: Vec<u64>,
    /// Each linked peer, with the marks of what was sent to it and received from it.
    pairs: Vec<(usize, [Cursor; 2])>,
}

impl CompletedCounts {
    fn cursor(&self, peer: usize, direction: Direction) -> Option<&Cursor> {
        self.pairs.iter().find(|pair| pair.0 == peer).map(|pair| &pair.1[direction as usize])
    }
}

/// A run of things, and the number of the first.
type Numbered<T> = (u64, Vec<T>);

/// What was sent to one peer, and may not have been received.
pub(crate) struct Undelivered {
    peer: usize,
    queues: Vec<Numbered<Vec<u8>>>,
    host_bytes: Numbered<u8>,
}

fn between<T>((first, items): &Numbered<T>, from: u64, to: u64) -> Option<&[T]> {
    if from == to {
        return Some(&[]);
    }
    items.get(from.checked_sub(*first)? as usize..to.checked_sub(*first)? as usize)
}

/// How a linked pair goes on in a new epoch.
pub(crate) struct RedeliveryPlan<'a> {
    pub peer: usize,
    /// What the peer has of ours now, what it will have after the replay, and what we have of its.
    arrived: Cursor,
    pub sent: Cursor,
    pub received: Cursor,
    queues: Vec<&'a [Vec<u8>]>,
    host_bytes: &'a [u8],
}

impl<'a> RedeliveryPlan<'a> {
    /// A pair that is new, or a rank that is, starts from `first_count`.
    pub fn plan(
        (rank, layout): (usize, &Layout),
        all_counts: &[Option<CompletedCounts>],
        undelivered: &'a [Undelivered],
        first_count: u64,
    ) -> Vec<Self> {
        let fresh = Cursor { queues: vec![first_count; layout.num_queues()], ..Cursor::default() };
        let cursor = |of: usize, peer, direction| {
            all_counts
                .get(of)
                .and_then(|counts| counts.as_ref()?.cursor(peer, direction))
                .unwrap_or(&fresh)
                .clone()
        };
        let plan = |peer: usize| {
            let (sent, arrived) =
                (cursor(rank, peer, Direction::Send), cursor(peer, rank, Direction::Recv));
            let undelivered = undelivered.iter().find(|undelivered| undelivered.peer == peer);
            let queue = |queue: usize| {
                between(&undelivered?.queues[queue], arrived.queues[queue], sent.queues[queue])
            };
            let host_bytes = undelivered
                .and_then(|undelivered| between(&undelivered.host_bytes, arrived.post, sent.post));
            let mut queues: Vec<_> =
                (0..layout.num_queues()).map(|index| queue(index).unwrap_or_default()).collect();
            // Without all of a dictionary that the receiver had begun, the queue is cut before it.
            let whole = queue(0)
                .and(host_bytes)
                .filter(|_| !arrived.rejected && arrived.dicts <= sent.dicts);
            let mut resumed = if whole.is_some() { sent } else { arrived.clone() };
            queues[0] = whole.map_or(&[], |_| queues[0]);
            resumed.queues = arrived
                .queues
                .iter()
                .zip(&queues)
                .map(|(first, messages)| first + messages.len() as u64)
                .collect();
            let received = cursor(rank, peer, Direction::Recv);
            Self {
                peer,
                arrived,
                sent: resumed,
                received,
                queues,
                host_bytes: whole.unwrap_or_default(),
            }
        };
        layout.linked.iter().map(plan).collect()
    }

    /// Each channel's first count. Collectives and MoE calls go on from the last that all
    /// completed.
    pub fn starts(
        all: &[Self],
        layout: &Layout,
        all_counts: &[Option<CompletedCounts>],
        first_count: u64,
    ) -> PerChannel<u64> {
        let least =
            |count: &dyn Fn(&CompletedCounts) -> u64| all_counts.iter().flatten().map(count).min();
        let mut starts = PerChannel::new(layout, |_| 0);
        starts[ChannelId::COLLECTIVES] = least(&|counts| counts.collectives).unwrap_or(first_count);
        for (slab_index, channel) in layout.slab_channels().enumerate() {
            starts[channel] = 2 * least(&|counts| counts.moe[slab_index]).unwrap_or(0);
        }
        for plan in all {
            for channels in layout.linked_queues().filter(|channels| channels.peer == plan.peer) {
                starts[channels.send] = plan.arrived.queues[channels.queue];
                starts[channels.recv] = plan.received.queues[channels.queue];
            }
        }
        starts
    }
}

impl EpochState {
    /// What this rank has completed. No kernel may be running, here and in `read_undelivered`.
    pub fn completed_counts(&self) -> CompletedCounts {
        let runtime = &*self.runtime;
        let (layout, rank) = (runtime.layout(), runtime.rank());
        let pair = |fifo: QueueChannels| {
            let cursor = |direction: Direction| {
                let (channel, sends) = (fifo.of(direction), direction == Direction::Send);
                let queues = (0..layout.num_queues())
                    .filter_map(|queue| layout.queue_channels(fifo.peer, queue));
                let counts = queues.map(|queue| runtime.sequence(queue.of(direction))).collect();
                let (from, to) = if sends { (rank, fifo.peer) } else { (fifo.peer, rank) };
                let host_bytes =
                    HostRing::between(runtime, from, to).map_or(0, |ring| ring.count(sends));
                let boundaries = &self.messages.channels[channel].boundaries;
                boundaries.lock().mark(counts, host_bytes, runtime.effective_turn(channel))
            };
            (fifo.peer, [Direction::Send, Direction::Recv].map(cursor))
        };
        CompletedCounts {
            collectives: runtime.sequence(ChannelId::COLLECTIVES),
            moe: layout.slab_channels().map(|channel| runtime.sequence(channel) / 2).collect(),
            pairs: layout.linked_fifos().map(pair).collect(),
        }
    }

    /// The cargo for each `living` peer. One that has no tally here may yet be in a later attempt.
    pub fn read_undelivered(
        &self,
        ours: &CompletedCounts,
        all_counts: &ByRank<Option<CompletedCounts>>,
        living: RankSet,
    ) -> Result<Vec<Undelivered>> {
        let undelivered = |(peer, [sent, _]): &(usize, [Cursor; 2])| {
            let theirs = all_counts
                .get(*peer)
                .and_then(|counts| counts.as_ref()?.cursor(self.runtime.rank(), Direction::Recv));
            let queues = (0..sent.queues.len())
                .map(|queue| self.read_undelivered_queue(*peer, queue, sent, theirs));
            let host_bytes =
                HostRing::between(&self.runtime, self.runtime.rank(), *peer).map(|host_ring| {
                    host_ring.read_undelivered(theirs.map(|theirs| theirs.post), sent.post)
                });
            Ok(Undelivered {
                peer: *peer,
                queues: queues.collect::<Result<_>>()?,
                host_bytes: host_bytes.unwrap_or_default(),
            })
        };
        ours.pairs.iter().filter(|pair| living.contains(pair.0)).map(undelivered).collect()
    }

    fn read_undelivered_queue(
        &self,
        peer: usize,
        queue: usize,
        sent: &Cursor,
        theirs: Option<&Cursor>,
    ) -> Result<Numbered<Vec<u8>>> {
        let (memory, persistent, slots) =
            (&self.runtime.memory, &self.runtime.memory.persistent, *self.p2p.slots.read());
        let word = |field: usize, index: usize| (field + index * size_of::<u64>()) as u64;
        let first = match theirs {
            None => persistent.read_word(
                memory.inbox(peer, Region::Control) + word(offset_of!(SignalPad, received), queue),
            )?,
            Some(theirs) if queue > 0 => theirs.queues[queue],
            // A piece that was received is still there, unless a later send has begun on its slot.
            Some(theirs) => theirs.queues[0].max(
                theirs.reached.min((sent.reached + 1).saturating_sub(slots.max_inflight as u64)),
            ),
        };
        let (dev_comm, packets) =
            (memory.dev_comm(slots), memory.message_packets(self.runtime.rank(), peer));
        let message = |sequence: u64| {
            let announcement = abi::announcement_index(queue as u32, sequence) as usize;
            let slot = abi::message_slot(queue as u32, sequence, dev_comm.max_inflight) as usize;
            let announced = memory.outbox(peer, Region::Control)
                + word(offset_of!(SignalPad, announced), announcement);
            let bytes = abi::announced_bytes(persistent.read_word(announced)?, sequence);
            if bytes > dev_comm.max_tensor_bytes {
                return Err(Error::system(
                    format!("keep message {sequence} to rank {peer}"),
                    "its length is lost",
                ));
            }
            if queue > 0 || packets == 0 || bytes > dev_comm.max_packet_message.into() {
                let start = memory.outbox(peer, Region::Pipeline) + (slot * slots.stride()) as u64;
                return persistent.read(start..start + bytes);
            }
            let start = packets
                + abi::packet_slot_offset(
                    sequence,
                    dev_comm.num_packet_slots,
                    dev_comm.packet_stride,
                );
            let words: Vec<u64> = persistent.read(start..start + 2 * bytes.next_multiple_of(8))?;
            Ok(words
                .iter()
                .flat_map(|&packet| (packet as u32).to_le_bytes())
                .take(bytes as usize)
                .collect())
        };
        let messages: Result<_> = (first..sent.queues[queue]).map(message).collect();
        // Read last, since the mark is set before the slot is written.
        let overwritten = |named| {
            memory.outbox(peer, Region::Control) + word(offset_of!(SignalPad, overwritten), named)
        };
        match queue
            .checked_sub(1)
            .map(|named| persistent.read_word(overwritten(named)))
            .transpose()?
        {
            Some(1..) => Ok((first, Vec::new())),
            _ => Ok((first, messages?)),
        }
    }

    /// Sends the cargo again. It all fits in the window, so this waits for no receiver.
    pub fn redeliver(&self, plans: &[RedeliveryPlan<'_>]) -> Result<()> {
        let (device, persistent) = (&self.runtime.memory.device, &self.runtime.memory.persistent);
        let options = CallOptions::on(device.own_stream());
        let queued = plans.iter().flat_map(|plan| plan.queues[0]);
        let staging = queued
            .map(|message| message.len().max(1))
            .max()
            .map(|bytes| device.pin(&Arc::new(SharedMemory::create(bytes)?.0)));
        let staging = staging.transpose()?;
        let address = staging.as_ref().map_or(0, |staging| staging.address);
        let send = |peer: usize, queue: usize, message: &[u8]| {
            let Some(slot) = queue.checked_sub(1) else {
                persistent.write(address, message)?;
                let tensor = TensorRef::new(
                    RawTensor::plain(address, message.len(), DType::U8),
                    device.origin(),
                );
                return self.p2p.send_recv(Some((tensor, peer)), None, &options);
            };
            let held = self.p2p.hold_slot(
                (Direction::Send, peer, slot),
                (message.len(), DType::U8),
                None,
                &options,
            )?;
            persistent.write(held.tensor.address, message)?;
            held.pass_on(&options)
        };
        let redeliver =
            |RedeliveryPlan { peer, arrived, sent, received, queues, host_bytes }: &RedeliveryPlan<
                '_,
            >| {
                let fifo = self.runtime.layout().linked_queue(*peer, 0)?;
                for (channel, cursor) in [(fifo.send, sent), (fifo.recv, received)] {
                    let channel = &self.messages.channels[channel];
                    *channel.boundaries.lock() = MessageBoundaries::at(cursor);
                    channel.posted.store(cursor.dicts, Relaxed);
                }
                if let Some(host_ring) =
                    HostRing::between(&self.runtime, self.runtime.rank(), *peer)
                {
                    host_ring.restore(arrived.post, host_bytes)?;
                }
                let mut queues = queues.iter().enumerate();
                queues.try_for_each(|(queue, messages)| {
                    messages.iter().try_for_each(|message| send(*peer, queue, message))
                })
            };
        // After a failure too, no kernel may still read the staging when it goes.
        plans.iter().try_for_each(redeliver).and(self.runtime.synchronize(device.own_stream()))
    }
}
