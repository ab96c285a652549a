//! What kernels are told of the memory: the device tables, and their counters' first values.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::{Layout, PAIR_REGIONS, Region, Slots};
use super::mappings::{Memory, pinned};
use crate::base::{Result, lock};
use crate::protocol::abi;
use crate::protocol::abi::{MAX_RANKS, MOE_SIGNALS, NO_PORT, Plain};

/// The table of some of another's ranks, numbered from 0.
pub(super) fn narrow(table: &abi::Table, members: &[usize]) -> abi::Table {
    let mut narrow = *table;
    members
        .iter()
        .enumerate()
        .for_each(|(index, &member)| narrow.peers[index] = table.peers[member]);
    let rank = members.iter().position(|&member| member == table.rank as usize);
    (narrow.rank, narrow.num_ranks) = (rank.unwrap_or(0) as u32, members.len() as u32);
    narrow
}

impl Memory {
    fn active_peer(&self, rank: usize) -> abi::Peer {
        let layout = self.layout();
        let port = layout.ports.of(rank).filter(|_| layout.linked.contains(rank));
        let mut peer = abi::Peer {
            proxied: layout.afar.contains(rank).into(),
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
        let heir = layout.ports.heir(place).filter(|&heir| layout.linked.contains(heir));
        let mut peer =
            heir.map_or(abi::Peer { port: NO_PORT, ..own }, |heir| self.active_peer(heir));
        for base in [abi::OUTBOX + abi::MOE, abi::INBOX + abi::MOE] {
            peer.base[base] = own.base[base];
        }
        peer
    }

    /// The table of every place, without its epoch and the profiler's switch.
    pub fn table(&self, slots: Slots) -> abi::Table {
        let layout = self.layout();
        let (num_tile_slots, cell_bytes) = layout.demand.cells();
        let num_packet_slots = slots.window.next_power_of_two();
        let packet_stride = self.message_packets_part() / num_packet_slots;
        let mut peers = [abi::Peer::default(); MAX_RANKS];
        for (rank, peer) in peers.iter_mut().enumerate().take(self.ranks.len()) {
            *peer = if layout.active.contains(rank) {
                self.active_peer(rank)
            } else {
                self.vacant_peer(rank)
            };
        }
        abi::Table {
            rank: self.rank as u32,
            num_ranks: self.ranks.len() as u32,
            epoch: 0,
            window: slots.window as u32,
            max_tensor_bytes: slots.max_tensor_bytes as u64,
            slot_stride: slots.stride() as u64,
            num_packet_slots: num_packet_slots as u32,
            packet_stride: packet_stride as u32,
            max_packet_message: (packet_stride / 16 * 8).min(layout.demand.shape.max_packet_message)
                as u32,
            tracing: 0,
            records: self.home.at(Layout::RECORDS_OFFSET),
            num_records: layout.num_records() as u64,
            num_tile_slots: num_tile_slots as u32,
            cell_bytes: cell_bytes as u32,
            part_bytes: layout.part_bytes(Region::Collectives) as u64,
            packet_bytes: layout.packet_room_bytes() as u64,
            local: self.home.at(0),
            status: pinned(&self.pinned_status, Some(0)),
            queue: pinned(&self.ranks[self.rank].pinned_proxy, Some(0)),
            queue_depth: layout.demand.queue_depth as u64,
            moe_slab_bytes: layout.demand.slabs.bytes() as u64,
            moe_head_bytes: layout.demand.slabs.head_bytes() as u32,
            moe_tokens: layout.demand.slabs.max_tokens as u32,
            divisor: layout.active.len() as f32,
            capacity: self.ranks.len() as u32,
            active: layout.active.0,
            moe_by_host: self.moe_by_host.into(),
            padding: 0,
            peers,
        }
    }

    /// Writes the tables, and starts each channel at its count in `starts`. No rank may be running
    /// a kernel.
    pub fn initialise(&self, epoch: u64, slots: Slots, starts: &[u64]) -> Result<()> {
        let (home, layout) = (&self.home, self.layout());
        {
            let tracing = lock(&home.tracing);
            let table =
                abi::Table { epoch: epoch as u32, tracing: (*tracing).into(), ..self.table(slots) };
            let active = narrow(&table, &layout.active.to_vec());
            let hosts = self.hosts.for_kernels(self, &active);
            let context = abi::Context {
                layout: abi::LAYOUT_VERSION,
                fault: table.status + offset_of!(abi::Status, fault.kind) as u64,
                heap_bytes: layout.demand.heap_bytes as u64,
            };
            let local = abi::Local { context, trap: home.trap_address(), ..Default::default() };
            home.write(
                home.at(0),
                &[local.as_bytes(), table.as_bytes(), hosts.as_bytes(), active.as_bytes()].concat(),
            )?;
        }
        // The last epoch's mappings of registered allocations go with it.
        let no_mappings = vec![0; self.ranks.len() * Layout::MAPPINGS_BYTES];
        home.write(home.at(Layout::MAPPINGS_OFFSET), &no_mappings)?;
        let mut channels = Vec::new();
        for (index, &start) in starts.iter().enumerate() {
            // Set-up's own barrier comes before the caller's first collective.
            let sequence = start.wrapping_sub((index == 0).into());
            let seal = sequence & 0xff;
            let (gate, tiles) =
                if index == 0 { (seal << 32, start << 8 | seal) } else { (seal, 0) };
            channels
                .extend(abi::Channel { gate, sequence, tiles, ..Default::default() }.as_bytes());
            let progress = home.progress.channel(index);
            progress.sequence.store(start, Relaxed);
            [&progress.turn, &progress.halted].into_iter().for_each(|word| word.store(0, Relaxed));
        }
        home.write(home.channel_address(0), &channels)?;
        if starts.iter().all(|&start| start == 0) {
            return Ok(()); // as the mailboxes are
        }
        let start = |channel: Option<usize>| {
            channel.and_then(|channel| starts.get(channel)).copied().unwrap_or(0)
        };
        layout.active.iter().try_for_each(|peer| {
            let mailbox = abi::Mailbox {
                header: Default::default(),
                tensors: Default::default(),
                finished: starts[0],
                failed: 0,
                received: std::array::from_fn(|lane| start(layout.send_channel(peer, lane))),
                announced: [0; _],
                moe: std::array::from_fn(|word| {
                    start(Some(layout.moe_channel(word / MOE_SIGNALS))) / 2
                }),
                tile_ready: [0; _],
                tile_consumed: [starts[0]; _],
                terms: Default::default(),
                overwritten: Default::default(),
            };
            home.write(self.inbox(peer, Region::Control), mailbox.as_bytes())
        })
    }

    /// Changes the table's slot fields and no others, since a dispatch may be reading those.
    pub fn write_slots(&self, slots: Slots) -> Result<()> {
        let fields = offset_of!(abi::Table, window)..offset_of!(abi::Table, tracing);
        self.home.write(
            self.home.table_address() + fields.start as u64,
            &self.table(slots).as_bytes()[fields],
        )
    }
}
