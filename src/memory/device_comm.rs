//! Builds what kernels read of an epoch: the `DevComm` tables, and the counters' first values.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Zeroable, bytes_of, cast_slice};

use super::channel_id::{ChannelId, ChannelRole, Direction, PerChannel};
use super::layout::{Layout, PAIR_REGIONS, Region, Slots};
use super::mappings::{EpochMemory, pinned};
use super::status::ProgressPage;
use crate::base::Result;
use crate::protocol::abi;
use crate::protocol::abi::{MAX_RANKS, MOE_SIGNALS, NO_PORT};

/// A `DevComm` of only the ranks `members` of `dev_comm`, renumbered from 0.
fn subset(dev_comm: &abi::DevComm, members: &[usize]) -> abi::DevComm {
    let mut subset = *dev_comm;
    members
        .iter()
        .enumerate()
        .for_each(|(index, &member)| subset.peers[index] = dev_comm.peers[member]);
    let rank = members.iter().position(|&member| member == dev_comm.rank as usize);
    (subset.rank, subset.num_ranks) = (rank.unwrap_or(0) as u32, members.len() as u32);
    subset
}

/// A channel's lock while no call is running. Only a window's has a count of `chunks`.
fn free_lock(role: ChannelRole, sequence: u64, chunks: u32) -> u64 {
    match role {
        ChannelRole::Collectives | ChannelRole::Fetches => abi::free_collective_lock(sequence),
        ChannelRole::Window { .. } => abi::free_window_lock(chunks, sequence),
        _ => abi::seq_tag(sequence),
    }
}

/// The number of a window's first chunk in an epoch. Any start of a lap would do. This one follows
/// the count of messages, so that a test can begin near the end of the numbers.
fn first_chunk(start: u64) -> u32 {
    start as u32 & !(abi::MAX_WINDOW_SLOTS as u32 - 1)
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
        // Kernels ring a peer's doorbell unconditionally, so a peer on another host gets our own.
        if let Some(status) =
            self.ranks[rank].status.as_ref().or(self.ranks[self.rank].status.as_ref())
        {
            peer.doorbell = status.0.address() + offset_of!(abi::Status, doorbell) as u64;
        }
        peer
    }

    /// The entry of a vacant rank slot. A captured graph's messages for it go to the peer that has
    /// taken over its port.
    fn vacant_peer(&self, vacant: usize) -> abi::Peer {
        let (layout, own) = (self.layout(), self.active_peer(self.rank));
        let replacement = layout
            .ports
            .replacement(vacant)
            .filter(|&replacement| layout.linked.contains(replacement));
        let mut peer = replacement.map_or(abi::Peer { port: NO_PORT, ..own }, |replacement| {
            self.active_peer(replacement)
        });
        for base in [abi::OUTBOX + abi::MOE, abi::INBOX + abi::MOE] {
            peer.base[base] = own.base[base];
        }
        peer
    }

    /// Where kernels wake a peer's receives from this rank's FIFO, or 0.
    fn wake_address(&self, peer: usize) -> u64 {
        let fifo = self.layouts[peer].queue_channels(self.rank, 0);
        let offset = fifo.map(|it| ProgressPage::offset(it.recv) + offset_of!(abi::Progress, wake));
        match peer == self.rank {
            true => offset.map_or(0, |offset| self.persistent.pinned_progress + offset as u64),
            false => pinned(&self.ranks[peer].pinned_progress, offset),
        }
    }

    /// The `DevComm` of all rank slots, with `epoch` and `tracing` left at 0.
    pub fn dev_comm(&self, slots: Slots) -> abi::DevComm {
        let layout = self.layout();
        let (num_tile_slots, cell_bytes) = layout.cells();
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
            max_packet_message: (packet_stride / 16 * 8).min(layout.sizes.tuning.max_packet_message)
                as u32,
            tracing: 0,
            records: self.persistent.at(Layout::RECORDS_OFFSET),
            num_records: layout.num_records() as u64,
            num_tile_slots: num_tile_slots as u32,
            cell_bytes: cell_bytes as u32,
            part_bytes: layout.part_bytes(Region::Collectives) as u64,
            packet_bytes: layout.allocated_bank_bytes() as u64,
            local: self.persistent.at(0),
            status: pinned(&self.pinned_status, Some(0)),
            queue: pinned(&self.ranks[self.rank].pinned_proxy, Some(0)),
            queue_depth: layout.sizes.queue_depth as u64,
            moe_slab_bytes: layout.sizes.slabs.bytes() as u64,
            moe_records_offset: layout.sizes.slabs.head_bytes() as u32,
            moe_tokens: layout.sizes.slabs.max_tokens as u32,
            divisor: layout.active.len() as f32,
            capacity: self.ranks.len() as u32,
            active: layout.active.mask(),
            moe_hierarchical: self.moe_hierarchical.into(),
            padding: 0,
            peers,
        }
    }

    /// Writes the `DevComm` tables, and starts each channel at its count in `starts`. No rank may
    /// be running a kernel.
    pub fn initialise(&self, epoch: u64, slots: Slots, starts: &PerChannel<u64>) -> Result<()> {
        let (persistent, layout) = (&self.persistent, self.layout());
        {
            let tracing = persistent.tracing.lock();
            let dev_comm = abi::DevComm {
                epoch: epoch as u32,
                tracing: (*tracing).into(),
                ..self.dev_comm(slots)
            };
            let active = subset(&dev_comm, &layout.active.to_vec());
            let hosts = self.hosts_for_kernels(&active);
            let context = abi::Context {
                layout: abi::LAYOUT_VERSION,
                fault: dev_comm.status + offset_of!(abi::Status, fault.kind) as u64,
                heap_bytes: layout.sizes.heap_end() as u64,
            };
            let local =
                abi::LocalState { context, trap: persistent.trap_address(), ..Default::default() };
            let wakes = dev_comm.peers.map(|peer| self.wake_address(peer.number as usize));
            let state = abi::StateRegion { local, all: dev_comm, hosts, active, wakes };
            persistent.write(persistent.at(0), bytes_of(&state))?;
        }
        // Forget the previous epoch's mappings of registered allocations, which ended with it.
        persistent
            .write(persistent.at(Layout::MAPPINGS_OFFSET), cast_slice(&self.heap_mappings()))?;
        let start_channel = |channel: ChannelId| {
            let (start, progress) = (starts[channel], persistent.progress.channel(channel));
            progress.sequence.store(start, Relaxed);
            progress.wake.store(abi::wake_word(start), Relaxed);
            for word in [&progress.turn, &progress.halted, &progress.park_credit] {
                word.store(0, Relaxed);
            }
            let is_collectives = channel == ChannelId::COLLECTIVES;
            // Set-up's own barrier comes before the caller's first collective.
            let sequence = start.wrapping_sub(is_collectives.into());
            let tiles = if is_collectives { abi::tiles_word(start, sequence) } else { 0 };
            abi::ChannelState {
                lock: free_lock(layout.role(channel), sequence, first_chunk(start)),
                sequence,
                tiles,
                ..Default::default()
            }
        };
        let states = Vec::from_iter(layout.channels().map(start_channel));
        persistent
            .write(persistent.channel_address(ChannelId::COLLECTIVES), cast_slice(&states))?;
        if starts.values().all(|&start| start == 0) {
            return Ok(()); // the signal pads are zero already
        }
        layout.active.iter().try_for_each(|peer| {
            let collectives = starts[ChannelId::COLLECTIVES];
            let mut pad = abi::SignalPad {
                finished: collectives,
                tile_consumed: [collectives; _],
                ..Zeroable::zeroed()
            };
            for channels in
                (0..layout.num_queues()).filter_map(|queue| layout.queue_channels(peer, queue))
            {
                pad.received[channels.queue] = starts[channels.send];
            }
            if let Ok(channel) = layout.window_channel(peer, Direction::Send) {
                pad.chunk_emptied.fill(first_chunk(starts[channel]).into());
            }
            for (signals, channel) in pad.moe.chunks_mut(MOE_SIGNALS).zip(layout.slab_channels()) {
                signals.fill(starts[channel] / 2); // a call has two halves
            }
            persistent.write(self.inbox(peer, Region::Control), bytes_of(&pad))
        })
    }

    /// False if a call is running on a channel, or has been rejected at its lock.
    pub fn are_locks_free(&self) -> Result<bool> {
        let (layout, first) =
            (self.layout(), self.persistent.channel_address(ChannelId::COLLECTIVES));
        let bytes = layout.num_channels() * size_of::<abi::ChannelState>();
        let states: Vec<abi::ChannelState> = self.persistent.read(first..first + bytes as u64)?;
        Ok(layout.channels().zip(states).all(
            |(channel, abi::ChannelState { lock, sequence, .. })| {
                lock == free_lock(layout.role(channel), sequence, abi::window_lock_chunks(lock))
            },
        ))
    }

    /// Writes only the pipeline slot fields of the `DevComm`, since a dispatch may be reading the
    /// rest.
    pub fn write_slots(&self, slots: Slots) -> Result<()> {
        let fields = offset_of!(abi::DevComm, max_inflight)..offset_of!(abi::DevComm, tracing);
        self.persistent.write(
            self.persistent.dev_comm_address() + fields.start as u64,
            &bytes_of(&self.dev_comm(slots))[fields],
        )
    }

    /// The hosts, as the kernels read them. `dev_comm` is that of the active ranks.
    fn hosts_for_kernels(&self, dev_comm: &abi::DevComm) -> abi::Hosts {
        let (hosts, rank, layout) = (&self.hosts, self.rank, self.layout());
        let (here, local_rank) = hosts.find(rank);
        let rail: Vec<_> =
            hosts.all.iter().filter_map(|host| host.get(local_rank).copied()).collect();
        let sub_comm = |members: &[usize], divisor: f32| {
            let indices: Vec<_> =
                members.iter().filter_map(|&member| layout.active.position(member)).collect();
            let members =
                std::array::from_fn(|index| indices.get(index).map_or(0, |&member| member as u32));
            abi::SubComm {
                dev_comm: abi::DevComm { divisor, ..subset(dev_comm, &indices) },
                members,
            }
        };
        let staging = |owner: usize, peer| self.layouts[owner].staging_part(Region::Moe, peer);
        let first_proxied = layout.active_proxied().first().unwrap_or(0);
        let mut forward_routes = [abi::ForwardRoute::default(); MAX_RANKS];
        let num_routes = if self.moe_hierarchical { self.ranks.len() } else { 0 };
        for (peer, route) in forward_routes.iter_mut().enumerate().take(num_routes) {
            let forwarder = hosts.forwarder(peer, rank);
            let inbox = |region| {
                self.proxied_address(
                    forwarder,
                    region,
                    self.layouts[forwarder].inbox_part(region, peer),
                )
            };
            *route = abi::ForwardRoute {
                our_forwarder: hosts.forwarder(rank, peer) as u32,
                its_forwarder: forwarder as u32,
                slabs: inbox(Region::Moe),
                signal_pad: inbox(Region::Control),
                staging: match staging(rank, peer).zip(staging(rank, first_proxied)) {
                    Some((its, first)) => (its - first) as u64,
                    None => self.proxied_address(peer, Region::Moe, staging(peer, first_proxied)),
                },
            };
        }
        // A host's part of an average is rounded to the tensor's type. Divided by a power of two,
        // it has the same digits as the sum, and cannot overflow.
        let largest = hosts.all.iter().map(Vec::len).max().unwrap_or(1);
        let headroom = largest.next_power_of_two() as f32;
        abi::Hosts {
            local: sub_comm(here, headroom),
            rail: sub_comm(&rail, dev_comm.divisor / headroom),
            forward_routes,
            num_rails: hosts.num_rails() as u64,
            count: hosts.count() as u64,
        }
    }
}
