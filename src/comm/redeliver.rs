//! Carrying undelivered messages from one epoch to the next.
//!
//! 1. When its epoch has stopped, each rank notes how far it has sent to and received from each
//!    peer (`completed_counts`), and the ranks exchange these counts.
//! 2. Each sender copies the messages that were sent but not received out of the old slots
//!    (`read_undelivered`).
//! 3. Once the new slots exist, it sends them again (`RedeliveryPlan::plan`, then `redeliver`).
//!
//! The sender keeps its copies until an epoch is installed. In each attempt, the receiver's counts
//! say which of them are still needed.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::epoch::EpochState;
use super::window_counts::WindowCounts;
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
    /// For each MoE channel, the calls of which both halves had completed.
    moe: Vec<u64>,
    /// Each pipeline peer, with the cursors of what was sent to it and of what was received from
    /// it.
    pairs: Vec<(usize, [Cursor; 2])>,
    pub windows: WindowCounts,
}

impl CompletedCounts {
    pub fn keep_peers(&mut self, kept: RankSet) {
        self.pairs.retain(|pair| kept.contains(pair.0));
        self.windows.keep_peers(kept);
    }

    fn cursor(&self, peer: usize, direction: Direction) -> Option<&Cursor> {
        self.pairs.iter().find(|pair| pair.0 == peer).map(|pair| &pair.1[direction as usize])
    }
}

/// The sequence number of the first item, and consecutive items from there.
type Numbered<T> = (u64, Vec<T>);

/// What was sent to one peer, and may not have been received.
pub(crate) struct Undelivered {
    pub peer: usize,
    /// The messages of each queue: the FIFO first, and then the named slots.
    queues: Vec<Numbered<Vec<u8>>>,
    /// The dictionaries' bytes in the `HostRing`.
    ring_bytes: Numbered<u8>,
}

/// The items numbered `from..to`, or `None` if some of them are missing.
fn between<T>((first, items): &Numbered<T>, from: u64, to: u64) -> Option<&[T]> {
    if from == to {
        return Some(&[]);
    }
    items.get(from.checked_sub(*first)? as usize..to.checked_sub(*first)? as usize)
}

/// Where this rank and one pipeline peer resume in a new epoch, and what this rank sends again.
pub(crate) struct RedeliveryPlan<'a> {
    pub peer: usize,
    /// What the peer had received from this rank.
    arrived: Cursor,
    /// What the peer will have after the redelivery.
    pub sent: Cursor,
    /// What this rank had received from the peer.
    pub received: Cursor,
    queues: Vec<&'a [Vec<u8>]>,
    ring_bytes: &'a [u8],
}

impl<'a> RedeliveryPlan<'a> {
    /// One plan for each pipeline peer. Two ranks that were not peers before start from
    /// `first_count`.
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
            let ring_bytes = undelivered.and_then(|undelivered| {
                between(&undelivered.ring_bytes, arrived.ring_bytes, sent.ring_bytes)
            });
            let mut queues: Vec<_> =
                (0..layout.num_queues()).map(|index| queue(index).unwrap_or_default()).collect();
            // If a dictionary that the receiver had begun cannot be sent again whole, the FIFO is
            // cut before it.
            let whole = queue(0)
                .and(ring_bytes)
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
                ring_bytes: whole.unwrap_or_default(),
            }
        };
        layout.linked.iter().map(plan).collect()
    }

    /// The count from which each channel starts. Collectives and MoE calls resume after the last
    /// one that all ranks completed.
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
    /// What this rank has completed. No kernel may be running.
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
                let ring_bytes =
                    HostRing::between(runtime, from, to).map_or(0, |ring| ring.count(sends));
                let boundaries = &self.messages.channels[channel].boundaries;
                boundaries.lock().cursor(counts, ring_bytes, runtime.effective_turn(channel))
            };
            (fifo.peer, [Direction::Send, Direction::Recv].map(cursor))
        };
        CompletedCounts {
            collectives: runtime.sequence(ChannelId::COLLECTIVES),
            moe: layout.slab_channels().map(|channel| runtime.sequence(channel) / 2).collect(),
            pairs: layout.linked_fifos().map(pair).collect(),
            windows: WindowCounts::of(self),
        }
    }

    /// Copies out what each `living` peer may not have received. That includes a peer without
    /// counts in this attempt, since it may be in a later one. No kernel may be running.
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
            let ring_bytes =
                HostRing::between(&self.runtime, self.runtime.rank(), *peer).map(|host_ring| {
                    host_ring
                        .read_undelivered(theirs.map(|theirs| theirs.ring_bytes), sent.ring_bytes)
                });
            Ok(Undelivered {
                peer: *peer,
                queues: queues.collect::<Result<_>>()?,
                ring_bytes: ring_bytes.unwrap_or_default(),
            })
        };
        ours.pairs.iter().filter(|pair| living.contains(pair.0)).map(undelivered).collect()
    }

    /// Reads one queue's undelivered messages from the slots into which they were sent. `theirs` is
    /// the receiver's cursor, if it has told it.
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
            // A dictionary's piece that was received is still in its slot, unless a later send has
            // begun to write there.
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
        // A named slot's `overwritten` flag is read last, since it is set before the slot is
        // written.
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

    /// Sends the undelivered messages again. They all fit within `max_inflight`, so this waits for
    /// no receiver.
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
        let redeliver = |plan: &RedeliveryPlan<'_>| {
            let RedeliveryPlan { peer, arrived, sent, received, queues, ring_bytes } = plan;
            let fifo = self.runtime.layout().linked_queue(*peer, 0)?;
            for (channel, cursor) in [(fifo.send, sent), (fifo.recv, received)] {
                let channel = &self.messages.channels[channel];
                *channel.boundaries.lock() = MessageBoundaries::at(cursor);
                channel.posted.store(cursor.dicts, Relaxed);
            }
            if let Some(host_ring) = HostRing::between(&self.runtime, self.runtime.rank(), *peer) {
                host_ring.restore(arrived.ring_bytes, ring_bytes)?;
            }
            let mut queues = queues.iter().enumerate();
            queues.try_for_each(|(queue, messages)| {
                messages.iter().try_for_each(|message| send(*peer, queue, message))
            })
        };
        // Synchronize after a failure too: no kernel may still read the staging memory when it is
        // freed.
        plans.iter().try_for_each(redeliver).and(self.runtime.synchronize(device.own_stream()))
    }
}
