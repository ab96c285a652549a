//! Carrying undelivered messages from one epoch to the next.
//!
//! Each end of a pair tells how far it has got. The sender reads what lies between the two back out
//! of the old slots, and sends it again once the new ones are there. It keeps that cargo until an
//! epoch is installed, and the receiver's word always says how much of it is still wanted.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::base::{ByRank, DType, Error, RankSet, Result, lock};
use crate::device::{RawTensor, SharedMemory, TensorRef};
use crate::memory::{Layout, Region};
use crate::message::{Cursor, EpochState, HostRing, MessageBoundaries};
use crate::p2p::Direction;
use crate::protocol::abi::{MAX_INFLIGHT, SignalPad};
use crate::runtime::{CallOptions, Runtime};

/// An announcement has a message's length under its tag.
const LENGTH_BITS: u32 = 48;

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
    fn mark(&self, peer: usize, direction: Direction) -> Option<&Cursor> {
        self.pairs.iter().find(|pair| pair.0 == peer).map(|pair| &pair.1[direction as usize])
    }
}

/// A run of things, and the number of the first.
type Run<T> = (u64, Vec<T>);

/// What was sent to one peer, and may not have been received.
pub(crate) struct Undelivered {
    peer: usize,
    queues: Vec<Run<Vec<u8>>>,
    post: Run<u8>,
}

fn between<T>((first, items): &Run<T>, from: u64, to: u64) -> Option<&[T]> {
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
    post: &'a [u8],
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
        let mark = |of: usize, peer, direction| {
            all_counts
                .get(of)
                .and_then(|counts| counts.as_ref()?.mark(peer, direction))
                .unwrap_or(&fresh)
                .clone()
        };
        let plan = |peer: usize| {
            let (sent, arrived) =
                (mark(rank, peer, Direction::Send), mark(peer, rank, Direction::Recv));
            let undelivered = undelivered.iter().find(|undelivered| undelivered.peer == peer);
            let queue = |queue: usize| {
                between(&undelivered?.queues[queue], arrived.queues[queue], sent.queues[queue])
            };
            let post = undelivered
                .and_then(|undelivered| between(&undelivered.post, arrived.post, sent.post));
            let mut queues: Vec<_> =
                (0..layout.num_queues()).map(|index| queue(index).unwrap_or_default()).collect();
            // Without all of a dictionary that the receiver had begun, the queue is cut before it.
            let whole =
                queue(0).and(post).filter(|_| !arrived.rejected && arrived.dicts <= sent.dicts);
            let mut resumed = if whole.is_some() { sent } else { arrived.clone() };
            queues[0] = whole.map_or(&[], |_| queues[0]);
            resumed.queues = arrived
                .queues
                .iter()
                .zip(&queues)
                .map(|(first, run)| first + run.len() as u64)
                .collect();
            let received = mark(rank, peer, Direction::Recv);
            Self { peer, arrived, sent: resumed, received, queues, post: whole.unwrap_or_default() }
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
    ) -> Vec<u64> {
        let least =
            |count: &dyn Fn(&CompletedCounts) -> u64| all_counts.iter().flatten().map(count).min();
        let mut starts = vec![0; layout.num_channels()];
        starts[0] = least(&|counts| counts.collectives).unwrap_or(first_count);
        for queue in 0..layout.sizes.slabs.count() {
            starts[layout.moe_channel(queue)] = 2 * least(&|counts| counts.moe[queue]).unwrap_or(0);
        }
        for (delivery, (_, queue, channel)) in all.iter().flat_map(|delivery| {
            layout
                .queues()
                .filter(|queue| queue.0 == delivery.peer)
                .map(move |queue| (delivery, queue))
        }) {
            starts[channel] = delivery.arrived.queues[queue];
            starts[channel + 1] = delivery.received.queues[queue];
        }
        starts
    }
}

impl Runtime {
    fn count(&self, channel: usize) -> u64 {
        self.progress(channel).sequence.load(Relaxed)
    }

    /// No kernel may be running, here and in `read_undelivered`.
    pub fn counts(&self) -> CompletedCounts {
        let (layout, rank) = (self.memory.layout(), self.rank());
        let pair = |(peer, _, first): (usize, usize, usize)| {
            let mark = |direction: Direction| {
                let (channel, sends) = (first + direction as usize, direction == Direction::Send);
                let queues =
                    (0..layout.num_queues()).map(|queue| self.count(channel + 2 * queue)).collect();
                let host_ring = if sends {
                    HostRing::between(self, rank, peer)
                } else {
                    HostRing::between(self, peer, rank)
                };
                let post = host_ring.map_or(0, |host_ring| host_ring.count(sends));
                let done = self.effective_turn(channel);
                lock(&self.channels[channel].boundaries).mark(queues, post, done)
            };
            (peer, [Direction::Send, Direction::Recv].map(mark))
        };
        CompletedCounts {
            collectives: self.count(0),
            moe: (0..layout.sizes.slabs.count())
                .map(|queue| self.count(layout.moe_channel(queue)) / 2)
                .collect(),
            pairs: layout.queues().filter(|queue| queue.1 == 0).map(pair).collect(),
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
                .and_then(|counts| counts.as_ref()?.mark(self.rank(), Direction::Recv));
            let queues = (0..sent.queues.len())
                .map(|queue| self.read_undelivered_queue(*peer, queue, sent, theirs));
            let post = HostRing::between(self, self.rank(), *peer).map(|host_ring| {
                host_ring.read_undelivered(theirs.map(|theirs| theirs.post), sent.post)
            });
            Ok(Undelivered {
                peer: *peer,
                queues: queues.collect::<Result<_>>()?,
                post: post.unwrap_or_default(),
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
    ) -> Result<Run<Vec<u8>>> {
        let (memory, persistent, slots) =
            (&self.memory, &self.memory.persistent, *self.read_slots());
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
            (memory.dev_comm(slots), memory.message_packets(self.rank(), peer));
        let message = |sequence: u64| {
            let (announcement, slot) = match queue.checked_sub(1) {
                Some(named) => (MAX_INFLIGHT + named, slots.max_inflight + named),
                None => (sequence as usize % MAX_INFLIGHT, sequence as usize % slots.max_inflight),
            };
            let announced = memory.outbox(peer, Region::Control)
                + word(offset_of!(SignalPad, announced), announcement);
            let bytes = persistent.read_word(announced)? ^ (sequence << LENGTH_BITS | 1 << 63);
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
                + sequence % u64::from(dev_comm.num_packet_slots)
                    * u64::from(dev_comm.packet_stride);
            let words: Vec<u64> = persistent.read(start..start + 2 * bytes.next_multiple_of(8))?;
            Ok(words
                .iter()
                .flat_map(|&packet| (packet as u32).to_le_bytes())
                .take(bytes as usize)
                .collect())
        };
        let messages: Result<_> = (first..sent.queues[queue]).map(message).collect();
        // Read last, since the mark is set before the slot is written.
        let mark = |named| {
            memory.outbox(peer, Region::Control) + word(offset_of!(SignalPad, overwritten), named)
        };
        match queue.checked_sub(1).map(|named| persistent.read_word(mark(named))).transpose()? {
            Some(1..) => Ok((first, Vec::new())),
            _ => Ok((first, messages?)),
        }
    }
}

impl EpochState {
    /// Sends the cargo again. It all fits in the window, so this waits for no receiver.
    pub fn replay(self: &Arc<Self>, deliveries: &[RedeliveryPlan<'_>]) -> Result<()> {
        let (device, persistent) = (&self.memory.device, &self.memory.persistent);
        let options = CallOptions::on(device.own_stream());
        let queued = deliveries.iter().flat_map(|delivery| delivery.queues[0]);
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
                return self.send_recv(Some((tensor, peer)), None, &options);
            };
            let held = self.hold_slot(
                (Direction::Send, peer, slot),
                (message.len(), DType::U8),
                None,
                &options,
            )?;
            persistent.write(held.tensor.address, message)?;
            held.pass_on(&options)
        };
        let replay =
            |RedeliveryPlan { peer, arrived, sent, received, queues, post }: &RedeliveryPlan<
                '_,
            >| {
                let channel = self.channel_index(Direction::Send, *peer, 0)?;
                for (channel, mark) in self.channels[channel..].iter().zip([sent, received]) {
                    *lock(&channel.boundaries) = MessageBoundaries::at(mark);
                    channel.posted.store(mark.dicts, Relaxed);
                }
                if let Some(host_ring) = HostRing::between(self, self.rank(), *peer) {
                    host_ring.restore(arrived.post, post)?;
                }
                let mut queues = queues.iter().enumerate();
                queues.try_for_each(|(queue, run)| {
                    run.iter().try_for_each(|message| send(*peer, queue, message))
                })
            };
        // After a failure too, no kernel may still read the staging when it goes.
        deliveries.iter().try_for_each(replay).and(self.synchronize(device.own_stream()))
    }
}
