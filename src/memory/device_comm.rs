//! Builds what kernels read of an epoch: the `DevComm` tables, and the counters' first values.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast_slice, zeroed_box};

use super::channel_id::{ChannelId, ChannelRole, Direction, PerChannel};
use super::layout::{PAIR_REGIONS, Region, Slots};
use super::mappings::{EpochMemory, pinned};
use super::status::ProgressPage;
use crate::base::Result;
use crate::protocol::abi;
use crate::protocol::abi::{MOE_SIGNALS, NO_PORT};

/// A `DevComm` up to its peers.
pub(super) type Head = [u64; abi::DEV_COMM_HEAD_WORDS];

const _: () = assert!(offset_of!(abi::DevComm, peers) == size_of::<Head>());

pub(super) fn head_of(dev_comm: &abi::DevComm) -> Head {
    bytemuck::pod_read_unaligned(&bytes_of(dev_comm)[..size_of::<Head>()])
}

/// Makes `subset` a `DevComm` of only the ranks `members` of `dev_comm`, renumbered from 0.
pub(super) fn fill_subset(subset: &mut abi::DevComm, dev_comm: &abi::DevComm, members: &[usize]) {
    bytes_of_mut(subset)[..size_of::<Head>()].copy_from_slice(cast_slice(&head_of(dev_comm)));
    for (peer, &member) in subset.peers.iter_mut().zip(members) {
        *peer = dev_comm.peers[member];
    }
    let rank = members.iter().position(|&member| member == dev_comm.rank as usize);
    (subset.rank, subset.num_ranks) = (rank.unwrap_or(0) as u32, members.len() as u32);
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
    pub fn dev_comm(&self, slots: Slots) -> Box<abi::DevComm> {
        let mut dev_comm = zeroed_box();
        self.fill_dev_comm(&mut dev_comm, slots);
        dev_comm
    }

    /// The struct is too large to build on the stack.
    fn fill_dev_comm(&self, all: &mut abi::DevComm, slots: Slots) {
        let (layout, count) = (self.layout(), self.ranks.len());
        let (sizes, slabs) = (&layout.sizes, layout.sizes.slabs);
        for (rank, peer) in all.peers[..count].iter_mut().enumerate() {
            *peer = match layout.active.contains(rank) {
                true => self.active_peer(rank),
                false => self.vacant_peer(rank),
            };
        }
        (all.rank, all.num_ranks, all.capacity) = (self.rank as u32, count as u32, count as u32);
        all.active.copy_from_slice(&cast_slice(layout.active.words())[..abi::MAX_RANKS / 32]);
        all.divisor = layout.active.len() as f32;

        let num_packet_slots = slots.max_inflight.next_power_of_two();
        let packet_stride = self.message_packets_part() / num_packet_slots;
        all.max_inflight = slots.max_inflight as u32;
        (all.max_tensor_bytes, all.slot_stride) =
            (slots.max_tensor_bytes as u64, slots.stride() as u64);
        (all.num_packet_slots, all.packet_stride) = (num_packet_slots as u32, packet_stride as u32);
        all.max_packet_message =
            (packet_stride / 16 * 8).min(sizes.tuning.max_packet_message) as u32;

        all.records = self.persistent.at(layout.records_offset());
        all.num_records = layout.num_records() as u64;
        (all.num_tile_slots, all.cell_bytes) = (layout.cells().0 as u32, layout.cells().1 as u32);
        all.part_bytes = layout.part_bytes(Region::Collectives) as u64;
        all.packet_bytes = layout.allocated_bank_bytes() as u64;
        (all.local, all.status) = (self.persistent.at(0), pinned(&self.pinned_status, Some(0)));
        all.queue = pinned(&self.ranks[self.rank].pinned_proxy, Some(0));
        all.queue_depth = sizes.queue_depth as u64;

        all.moe_slab_bytes =
            if layout.has_pools() { slabs.head_bytes() } else { slabs.bytes() } as u64;
        (all.moe_records_offset, all.moe_tokens) =
            (slabs.head_bytes() as u32, slabs.max_tokens as u32);
        all.moe_hierarchical = self.moe_hierarchical.into();
    }

    /// Writes the `StateRegion`, but for the pages of its tables that no rank uses.
    fn write_state(&self, epoch: u64, slots: Slots) -> Result<()> {
        let (persistent, layout) = (&self.persistent, self.layout());
        let (mut state, tracing) = (zeroed_box::<abi::StateRegion>(), persistent.tracing.lock());
        let abi::StateRegion { local, all, hosts, active, wakes, rails, pools, .. } = &mut *state;
        self.fill_dev_comm(all, slots);
        (all.epoch, all.tracing) = (epoch as u32, (*tracing).into());
        fill_subset(active, all, &layout.active.to_vec());
        self.fill_hosts(hosts, active);
        self.fill_rails(rails, active);
        self.fill_pools(pools);
        local.trap = persistent.trap_address();
        local.context = abi::Context {
            layout: abi::LAYOUT_VERSION,
            fault: all.status + offset_of!(abi::Status, fault.kind) as u64,
            heap_bytes: layout.sizes.heap_end() as u64,
        };
        for (wake, peer) in wakes.iter_mut().zip(&all.peers[..self.ranks.len()]) {
            *wake = self.wake_address(peer.number as usize);
        }
        let used = size_of::<Head>() + self.ranks.len() * size_of::<abi::Peer>();
        let tables = [
            offset_of!(abi::StateRegion, all),
            offset_of!(abi::StateRegion, hosts.local.dev_comm),
            offset_of!(abi::StateRegion, active),
        ];
        let starts = [0].into_iter().chain(tables.map(|table| table + size_of::<abi::DevComm>()));
        let ends = tables.map(|table| table + used);
        starts.zip(ends).try_for_each(|(start, end)| {
            persistent.write(persistent.at(start), &bytes_of(&*state)[start..end])
        })
    }

    /// Writes the `DevComm` tables, and starts each channel at its count in `starts`. No rank may
    /// be running a kernel.
    pub fn initialise(&self, epoch: u64, slots: Slots, starts: &PerChannel<u64>) -> Result<()> {
        let (persistent, layout) = (&self.persistent, self.layout());
        self.write_state(epoch, slots)?;
        // Forget the previous epoch's mappings of registered allocations, which ended with it.
        persistent
            .write(persistent.at(layout.mappings_offset()), cast_slice(&self.heap_mappings()))?;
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
        layout.mapped.or(layout.linked_proxied()).iter().try_for_each(|peer| {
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
            &bytes_of(&*self.dev_comm(slots))[fields],
        )
    }
}
