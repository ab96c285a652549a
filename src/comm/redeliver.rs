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
use crate::device::{Lent, RawTensor, SharedMemory};
use crate::memory::{Layout, Region};
use crate::message::{Ledger, Mark, Postbox, Running};
use crate::p2p::Direction;
use crate::protocol::abi::{MAX_WINDOW, Mailbox};
use crate::runtime::{Engine, Options};

/// An announcement has a message's length under its tag.
const LENGTH_BITS: u32 = 48;

/// What a rank had completed when its epoch ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Tally {
    collectives: u64,
    /// The whole calls of each lane.
    moe: Vec<u64>,
    /// Each linked peer, with the marks of what was sent to it and received from it.
    pairs: Vec<(usize, [Mark; 2])>,
}

impl Tally {
    fn mark(&self, peer: usize, direction: Direction) -> Option<&Mark> {
        self.pairs.iter().find(|pair| pair.0 == peer).map(|pair| &pair.1[direction as usize])
    }
}

/// A run of things, and the number of the first.
type Run<T> = (u64, Vec<T>);

/// What was sent to one peer, and may not have been received.
pub(crate) struct Cargo {
    peer: usize,
    lanes: Vec<Run<Vec<u8>>>,
    post: Run<u8>,
}

fn between<T>((first, items): &Run<T>, from: u64, to: u64) -> Option<&[T]> {
    if from == to {
        return Some(&[]);
    }
    items.get(from.checked_sub(*first)? as usize..to.checked_sub(*first)? as usize)
}

/// How a linked pair goes on in a new epoch.
pub(crate) struct Delivery<'a> {
    pub peer: usize,
    /// What the peer has of ours now, what it will have after the replay, and what we have of its.
    arrived: Mark,
    pub sent: Mark,
    pub received: Mark,
    lanes: Vec<&'a [Vec<u8>]>,
    post: &'a [u8],
}

impl<'a> Delivery<'a> {
    /// A pair that is new, or a rank that is, starts from `first_count`.
    pub fn plan(
        (rank, layout): (usize, &Layout),
        tallies: &[Option<Tally>],
        cargo: &'a [Cargo],
        first_count: u64,
    ) -> Vec<Self> {
        let fresh = Mark { lanes: vec![first_count; layout.num_lanes()], ..Mark::default() };
        let mark = |of: usize, peer, direction| {
            tallies
                .get(of)
                .and_then(|tally| tally.as_ref()?.mark(peer, direction))
                .unwrap_or(&fresh)
                .clone()
        };
        let plan = |peer: usize| {
            let (sent, arrived) =
                (mark(rank, peer, Direction::Send), mark(peer, rank, Direction::Recv));
            let cargo = cargo.iter().find(|cargo| cargo.peer == peer);
            let lane =
                |lane: usize| between(&cargo?.lanes[lane], arrived.lanes[lane], sent.lanes[lane]);
            let post = cargo.and_then(|cargo| between(&cargo.post, arrived.post, sent.post));
            let mut lanes: Vec<_> =
                (0..layout.num_lanes()).map(|index| lane(index).unwrap_or_default()).collect();
            // Without all of a dictionary that the receiver had begun, the queue is cut before it.
            let whole =
                lane(0).and(post).filter(|_| !arrived.ruined && arrived.dicts <= sent.dicts);
            let mut resumed = if whole.is_some() { sent } else { arrived.clone() };
            lanes[0] = whole.map_or(&[], |_| lanes[0]);
            resumed.lanes = arrived
                .lanes
                .iter()
                .zip(&lanes)
                .map(|(first, run)| first + run.len() as u64)
                .collect();
            let received = mark(rank, peer, Direction::Recv);
            Self { peer, arrived, sent: resumed, received, lanes, post: whole.unwrap_or_default() }
        };
        layout.linked.iter().map(plan).collect()
    }

    /// Each channel's first count. Collectives and MoE calls go on from the last that all
    /// completed.
    pub fn starts(
        all: &[Self],
        layout: &Layout,
        tallies: &[Option<Tally>],
        first_count: u64,
    ) -> Vec<u64> {
        let least = |count: &dyn Fn(&Tally) -> u64| tallies.iter().flatten().map(count).min();
        let mut starts = vec![0; layout.num_channels()];
        starts[0] = least(&|tally| tally.collectives).unwrap_or(first_count);
        for lane in 0..layout.demand.slabs.num_lanes() {
            starts[layout.moe_channel(lane)] = 2 * least(&|tally| tally.moe[lane]).unwrap_or(0);
        }
        for (delivery, (_, lane, channel)) in all.iter().flat_map(|delivery| {
            layout.lanes().filter(|lane| lane.0 == delivery.peer).map(move |lane| (delivery, lane))
        }) {
            starts[channel] = delivery.arrived.lanes[lane];
            starts[channel + 1] = delivery.received.lanes[lane];
        }
        starts
    }
}

impl Engine {
    fn count(&self, channel: usize) -> u64 {
        self.progress(channel).sequence.load(Relaxed)
    }

    /// No kernel may be running, here and in `salvage`.
    pub fn tally(&self) -> Tally {
        let (layout, rank) = (self.memory.layout(), self.rank());
        let pair = |(peer, _, first): (usize, usize, usize)| {
            let mark = |direction: Direction| {
                let (channel, sends) = (first + direction as usize, direction == Direction::Send);
                let lanes =
                    (0..layout.num_lanes()).map(|lane| self.count(channel + 2 * lane)).collect();
                let postbox = if sends {
                    Postbox::between(self, rank, peer)
                } else {
                    Postbox::between(self, peer, rank)
                };
                let post = postbox.map_or(0, |postbox| postbox.count(sends));
                let done = self.effective_turn(channel);
                lock(&self.channels[channel].ledger).mark(lanes, post, done)
            };
            (peer, [Direction::Send, Direction::Recv].map(mark))
        };
        Tally {
            collectives: self.count(0),
            moe: (0..layout.demand.slabs.num_lanes())
                .map(|lane| self.count(layout.moe_channel(lane)) / 2)
                .collect(),
            pairs: layout.lanes().filter(|lane| lane.1 == 0).map(pair).collect(),
        }
    }

    /// The cargo for each `living` peer. One that has no tally here may yet be in a later attempt.
    pub fn salvage(
        &self,
        ours: &Tally,
        tallies: &ByRank<Option<Tally>>,
        living: RankSet,
    ) -> Result<Vec<Cargo>> {
        let cargo = |(peer, [sent, _]): &(usize, [Mark; 2])| {
            let theirs = tallies
                .get(*peer)
                .and_then(|tally| tally.as_ref()?.mark(self.rank(), Direction::Recv));
            let lanes =
                (0..sent.lanes.len()).map(|lane| self.salvage_lane(*peer, lane, sent, theirs));
            let post = Postbox::between(self, self.rank(), *peer)
                .map(|postbox| postbox.salvage(theirs.map(|theirs| theirs.post), sent.post));
            Ok(Cargo {
                peer: *peer,
                lanes: lanes.collect::<Result<_>>()?,
                post: post.unwrap_or_default(),
            })
        };
        ours.pairs.iter().filter(|pair| living.contains(pair.0)).map(cargo).collect()
    }

    fn salvage_lane(
        &self,
        peer: usize,
        lane: usize,
        sent: &Mark,
        theirs: Option<&Mark>,
    ) -> Result<Run<Vec<u8>>> {
        let (memory, home, slots) = (&self.memory, &self.memory.home, *self.read_slots());
        let word = |field: usize, index: usize| (field + index * size_of::<u64>()) as u64;
        let first = match theirs {
            None => home.read_word(
                memory.inbox(peer, Region::Control) + word(offset_of!(Mailbox, received), lane),
            )?,
            Some(theirs) if lane > 0 => theirs.lanes[lane],
            // A piece that was received is still there, unless a later send has begun on its slot.
            Some(theirs) => theirs.lanes[0]
                .max(theirs.reached.min((sent.reached + 1).saturating_sub(slots.window as u64))),
        };
        let (table, packets) = (memory.table(slots), memory.message_packets(self.rank(), peer));
        let message = |sequence: u64| {
            let (announcement, slot) = match lane.checked_sub(1) {
                Some(named) => (MAX_WINDOW + named, slots.window + named),
                None => (sequence as usize % MAX_WINDOW, sequence as usize % slots.window),
            };
            let announced = memory.outbox(peer, Region::Control)
                + word(offset_of!(Mailbox, announced), announcement);
            let bytes = home.read_word(announced)? ^ (sequence << LENGTH_BITS | 1 << 63);
            if bytes > table.max_tensor_bytes {
                return Err(Error::system(
                    format!("keep message {sequence} to rank {peer}"),
                    "its length is lost",
                ));
            }
            if lane > 0 || packets == 0 || bytes > table.max_packet_message.into() {
                let start = memory.outbox(peer, Region::Pipeline) + (slot * slots.stride()) as u64;
                return home.read(start..start + bytes);
            }
            let start = packets
                + sequence % u64::from(table.num_packet_slots) * u64::from(table.packet_stride);
            let words: Vec<u64> = home.read(start..start + 2 * bytes.next_multiple_of(8))?;
            Ok(words
                .iter()
                .flat_map(|&packet| (packet as u32).to_le_bytes())
                .take(bytes as usize)
                .collect())
        };
        let messages: Result<_> = (first..sent.lanes[lane]).map(message).collect();
        // Read last, since the mark is set before the slot is written.
        let mark = |named| {
            memory.outbox(peer, Region::Control) + word(offset_of!(Mailbox, overwritten), named)
        };
        match lane.checked_sub(1).map(|named| home.read_word(mark(named))).transpose()? {
            Some(1..) => Ok((first, Vec::new())),
            _ => Ok((first, messages?)),
        }
    }
}

impl Running {
    /// Sends the cargo again. It all fits in the window, so this waits for no receiver.
    pub fn replay(self: &Arc<Self>, deliveries: &[Delivery<'_>]) -> Result<()> {
        let (device, home) = (&self.memory.device, &self.memory.home);
        let options = Options::on(device.own_stream());
        let queued = deliveries.iter().flat_map(|delivery| delivery.lanes[0]);
        let staging = queued
            .map(|message| message.len().max(1))
            .max()
            .map(|bytes| device.pin(&Arc::new(SharedMemory::create(bytes)?.0)));
        let staging = staging.transpose()?;
        let address = staging.as_ref().map_or(0, |staging| staging.address);
        let send = |peer: usize, lane: usize, message: &[u8]| {
            let Some(slot) = lane.checked_sub(1) else {
                home.write(address, message)?;
                let tensor =
                    Lent::new(RawTensor::plain(address, message.len(), DType::U8), device.origin());
                return self.send_recv(Some((tensor, peer)), None, &options);
            };
            let held = self.hold_slot(
                (Direction::Send, peer, slot),
                (message.len(), DType::U8),
                None,
                &options,
            )?;
            home.write(held.tensor.address, message)?;
            held.pass_on(&options)
        };
        let replay = |Delivery { peer, arrived, sent, received, lanes, post }: &Delivery<'_>| {
            let channel = self.channel_index(Direction::Send, *peer, 0)?;
            for (channel, mark) in self.channels[channel..].iter().zip([sent, received]) {
                *lock(&channel.ledger) = Ledger::at(mark);
                channel.posted.store(mark.dicts, Relaxed);
            }
            if let Some(postbox) = Postbox::between(self, self.rank(), *peer) {
                postbox.restore(arrived.post, post)?;
            }
            let mut lanes = lanes.iter().enumerate();
            lanes.try_for_each(|(lane, run)| {
                run.iter().try_for_each(|message| send(*peer, lane, message))
            })
        };
        // After a failure too, no kernel may still read the staging when it goes.
        deliveries.iter().try_for_each(replay).and(self.synchronize(device.own_stream()))
    }
}
