//! What kernels are told of the memory: the device tables, and their counters' first values.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::{Layout, PAIR_REGIONS, Region, Slots};
use super::mappings::{EpochMemory, pinned};
use crate::base::{Result, lock};
use crate::protocol::abi;
use crate::protocol::abi::{MAX_RANKS, MOE_SIGNALS, NO_PORT, Plain};

/// The table of some of another's ranks, numbered from 0.
pub(super) fn narrow(dev_comm: &abi::DevComm, members: &[usize]) -> abi::DevComm {
    let mut narrow = *dev_comm;
    members
        .iter()
        .enumerate()
        .for_each(|(index, &member)| narrow.peers[index] = dev_comm.peers[member]);
    let rank = members.iter().position(|&member| member == dev_comm.rank as usize);
    (narrow.rank, narrow.num_ranks) = (rank.unwrap_or(0) as u32, members.len() as u32);
    narrow
}

impl EpochMemory {
    fn active_peer(&self, rank: usize) -> abi::Peer {
        let layout = self.layout();
        let port = layout.ports.of(rank).filter(|_| layout.linked.contains(rank));
        let mut peer = abi::Peer {
            proxied: layout.proxied.contains(rank).into(),
            port: port.map_or(NO_PORT, |port| port as u16),
            number: rank as u32,
            ..Default::default()
        };
        for region in PAIR_REGIONS {
            peer.base[abi::OUTBOX + region as usize] = self.outbox(rank, region);
            peer.base[abi::INBOX + region as usize] = self.inbox(rank, region);
        }
        peer.base[abi::WORKSPACE] = self.at(rank, Region::Collectives, 0);
        peer.base[abi::HEAP] = self.at(rank, Region::Heap, 0);
        peer.base[abi::MESSAGES_OUT] = self.message_packets(self.rank, rank);
        peer.base[abi::MESSAGES_IN] = self.message_packets(rank, self.rank);
        // Kernels ring without asking whether the peer is on this host.
        if let Some(status) =
            self.ranks[rank].status.as_ref().or(self.ranks[self.rank].status.as_ref())
        {
            peer.doorbell = status.0.address() + offset_of!(abi::Status, doorbell) as u64;
        }
        peer
    }

    /// A graph's messages for a vacant place go to the peer that has taken over its port.
    fn vacant_peer(&self, place: usize) -> abi::Peer {
        let (layout, own) = (self.layout(), self.active_peer(self.rank));
        let replacement = layout
            .ports
            .replacement(place)
            .filter(|&replacement| layout.linked.contains(replacement));
        let mut peer = replacement.map_or(abi::Peer { port: NO_PORT, ..own }, |replacement| {
            self.active_peer(replacement)
        });
        for base in [abi::OUTBOX + abi::MOE, abi::INBOX + abi::MOE] {
            peer.base[base] = own.base[base];
        }
        peer
    }

    /// The table of every place, without its epoch and the profiler's switch.
    pub fn dev_comm(&self, slots: Slots) -> abi::DevComm {
        let layout = self.layout();
        let (num_tile_slots, cell_bytes) = layout.sizes.cells();
        let num_packet_slots = slots.max_inflight.next_power_of_two();
        let packet_stride = self.message_packets_part() / num_packet_slots;
        let mut peers = [abi::Peer::default(); MAX_RANKS];
        for (rank, peer) in peers.iter_mut().enumerate().take(self.ranks.len()) {
            *peer = if layout.active.contains(rank) {
                self.active_peer(rank)
            } else {
                self.vacant_peer(rank)
            };
        }
        abi::DevComm {
            rank: self.rank as u32,
            num_ranks: self.ranks.len() as u32,
            epoch: 0,
            max_inflight: slots.max_inflight as u32,
            max_tensor_bytes: slots.max_tensor_bytes as u64,
            slot_stride: slots.stride() as u64,
            num_packet_slots: num_packet_slots as u32,
            packet_stride: packet_stride as u32,
            max_packet_message: (packet_stride / 16 * 8).min(layout.sizes.shape.max_packet_message)
                as u32,
            tracing: 0,
            records: self.persistent.at(Layout::RECORDS_OFFSET),
            num_records: layout.num_records() as u64,
            num_tile_slots: num_tile_slots as u32,
            cell_bytes: cell_bytes as u32,
            part_bytes: layout.part_bytes(Region::Collectives) as u64,
            packet_bytes: layout.packet_room_bytes() as u64,
            local: self.persistent.at(0),
            status: pinned(&self.pinned_status, Some(0)),
            queue: pinned(&self.ranks[self.rank].pinned_proxy, Some(0)),
            queue_depth: layout.sizes.queue_depth as u64,
            moe_slab_bytes: layout.sizes.slabs.bytes() as u64,
            moe_head_bytes: layout.sizes.slabs.head_bytes() as u32,
            moe_tokens: layout.sizes.slabs.max_tokens as u32,
            divisor: layout.active.len() as f32,
            capacity: self.ranks.len() as u32,
            active: layout.active.0,
            moe_hierarchical: self.moe_hierarchical.into(),
            padding: 0,
            peers,
        }
    }

    /// Writes the tables, and starts each channel at its count in `starts`. No rank may be running
    /// a kernel.
    pub fn initialise(&self, epoch: u64, slots: Slots, starts: &[u64]) -> Result<()> {
        let (persistent, layout) = (&self.persistent, self.layout());
        {
            let tracing = lock(&persistent.tracing);
            let dev_comm = abi::DevComm {
                epoch: epoch as u32,
                tracing: (*tracing).into(),
                ..self.dev_comm(slots)
            };
            let active = narrow(&dev_comm, &layout.active.to_vec());
            let hosts = self.hosts.for_kernels(self, &active);
            let context = abi::Context {
                layout: abi::LAYOUT_VERSION,
                fault: dev_comm.status + offset_of!(abi::Status, fault.kind) as u64,
                heap_bytes: layout.sizes.heap_bytes as u64,
            };
            let local =
                abi::LocalState { context, trap: persistent.trap_address(), ..Default::default() };
            persistent.write(
                persistent.at(0),
                &[local.as_bytes(), dev_comm.as_bytes(), hosts.as_bytes(), active.as_bytes()]
                    .concat(),
            )?;
        }
        // The last epoch's mappings of registered allocations go with it.
        let no_mappings = vec![0; self.ranks.len() * Layout::MAPPINGS_BYTES];
        persistent.write(persistent.at(Layout::MAPPINGS_OFFSET), &no_mappings)?;
        let mut channels = Vec::new();
        for (index, &start) in starts.iter().enumerate() {
            // Set-up's own barrier comes before the caller's first collective.
            let sequence = start.wrapping_sub((index == 0).into());
            let seal = sequence & 0xff;
            let (lock, tiles) =
                if index == 0 { (seal << 32, start << 8 | seal) } else { (seal, 0) };
            channels.extend(
                abi::ChannelState { lock, sequence, tiles, ..Default::default() }.as_bytes(),
            );
            let progress = persistent.progress.channel(index);
            progress.sequence.store(start, Relaxed);
            [&progress.turn, &progress.halted].into_iter().for_each(|word| word.store(0, Relaxed));
        }
        persistent.write(persistent.channel_address(0), &channels)?;
        if starts.iter().all(|&start| start == 0) {
            return Ok(()); // as the mailboxes are
        }
        let start = |channel: Option<usize>| {
            channel.and_then(|channel| starts.get(channel)).copied().unwrap_or(0)
        };
        layout.active.iter().try_for_each(|peer| {
            let signal_pad = abi::SignalPad {
                header: Default::default(),
                tensors: Default::default(),
                finished: starts[0],
                failed: 0,
                received: std::array::from_fn(|queue| start(layout.send_channel(peer, queue))),
                announced: [0; _],
                moe: std::array::from_fn(|word| {
                    start(Some(layout.moe_channel(word / MOE_SIGNALS))) / 2
                }),
                tile_ready: [0; _],
                tile_consumed: [starts[0]; _],
                split_sizes: Default::default(),
                overwritten: Default::default(),
            };
            persistent.write(self.inbox(peer, Region::Control), signal_pad.as_bytes())
        })
    }

    /// Changes the table's slot fields and no others, since a dispatch may be reading those.
    pub fn write_slots(&self, slots: Slots) -> Result<()> {
        let fields = offset_of!(abi::DevComm, max_inflight)..offset_of!(abi::DevComm, tracing);
        self.persistent.write(
            self.persistent.dev_comm_address() + fields.start as u64,
            &self.dev_comm(slots).as_bytes()[fields],
        )
    }
}
