//! Every size and offset, as a pure function of the settings and the routes.
//!
//! A *pair region* has one *part* for each peer that writes to it. The parts of mapped peers are in
//! device memory, and `proxy_layout.rs` lays out the others. Four more areas have fixed contents:
//!
//! ```text
//! Kept across epochs
//!   state     device   | StateRegion | mappings | records | state of each channel |
//!   progress  pinned   | clock, trap | progress of each channel |
//! New in each epoch
//!   control   device   | signal pads | message packets |
//!   status    pinned   | Status | staging for dictionaries |
//! ```

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::moe_layout::Slabs;
use super::p2p_peers::P2pPeers;
use super::{CACHE_LINE, HOST_PAGE, MAX_BYTES};
use crate::base::{Error, ErrorKind, RankSet, Result, check_rank};
use crate::device::BackendTuning;
use crate::protocol::abi;
use crate::protocol::abi::{MAX_INFLIGHT, MAX_NAMED_SLOTS};

pub(super) const MIN_CELL: usize = 256;
/// The size of a cell in a job with pinned or proxied peers, unless that would leave fewer
/// than `MIN_LARGE_CELLS` tiles in flight.
const LARGE_CELL: usize = 256 << 10;
const MIN_LARGE_CELLS: usize = 8;
/// The least bytes of one peer's window.
pub(super) const MIN_WINDOW_BYTES: usize = 2 << 10;
const MAX_TRACE_BYTES: usize = 1 << 30;
/// The staging for a dictionary's host bytes, on each channel that carries dictionaries.
pub(crate) const STAGING_BYTES: usize = 128 << 10;
/// The heap is allocated in this many pieces, so that `suspend` can keep only those in use.
const HEAP_PIECES: usize = 32;

/// The greatest power of two that is at most `value`; 0 for 0.
pub(super) fn floor_power_of_two(value: usize) -> usize {
    value.checked_ilog2().map_or(0, |log| 1 << log)
}

/// An address range of a rank's device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    Control = abi::CONTROL as isize,
    Packets = abi::PACKETS as isize,
    Collectives = abi::COLLECTIVES as isize,
    Pipeline = abi::PIPELINE as isize,
    Moe = abi::MOE as isize,
    Heap,
    /// The parts of proxied peers, under GPUDirect.
    Network,
    State,
}

/// The regions with a part for each peer, in the order of their numbers.
pub(crate) const PAIR_REGIONS: [Region; 5] =
    [Region::Control, Region::Packets, Region::Collectives, Region::Pipeline, Region::Moe];

/// The regions whose memory `suspend` frees.
pub(crate) const DATA_REGIONS: [Region; 5] =
    [Region::Packets, Region::Collectives, Region::Pipeline, Region::Moe, Region::Heap];

/// Part of a region that is one allocation.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub region: Region,
    pub bytes: Range<usize>,
    /// Its pages are the host's, though the region's addresses are the device's.
    pub on_host: bool,
}

/// How one peer's part of the pipeline region is divided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Slots {
    pub max_tensor_bytes: usize,
    pub max_inflight: usize,
    pub named: usize,
}

impl Slots {
    pub fn check(&self) -> Result<()> {
        let Self { max_tensor_bytes, max_inflight, named } = *self;
        if !(1..=MAX_INFLIGHT).contains(&max_inflight) {
            return Err(Error::invalid(format!(
                "max_inflight_tensors must be 1 to {MAX_INFLIGHT}, not {max_inflight}"
            )));
        }
        if named > MAX_NAMED_SLOTS {
            return Err(Error::invalid(format!(
                "named_slots must be at most {MAX_NAMED_SLOTS}, not {named}"
            )));
        }
        if max_tensor_bytes > MAX_BYTES / (max_inflight + named) {
            return Err(Error::invalid(format!(
                "{} slots of {max_tensor_bytes} bytes exceed the limit of {MAX_BYTES} bytes",
                max_inflight + named
            )));
        }
        Ok(())
    }

    pub fn stride(&self) -> usize {
        self.max_tensor_bytes.next_multiple_of(CACHE_LINE)
    }

    pub fn bytes(&self) -> usize {
        (self.max_inflight + self.named) * self.stride()
    }

    pub fn named_offset(&self, slot: usize) -> usize {
        (self.max_inflight + slot) * self.stride()
    }
}

/// The settings that decide sizes. They are the same on all ranks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BufferSizes {
    pub tuning: BackendTuning,
    /// The number of rank slots, active or vacant.
    pub num_ranks: usize,
    /// Whether that counts as many, and whether every two ranks are linked, as few always are.
    pub is_large: bool,
    pub all_pairs: bool,
    pub slots: Slots,
    pub slabs: Slabs,
    pub collectives_bytes: usize,
    /// For the windows of all rank slots together.
    pub windows_bytes: usize,
    pub heap_bytes: usize,
    pub host_heap_bytes: usize,
    pub trace_bytes: usize,
    pub queue_depth: usize,
}

impl BufferSizes {
    pub fn check(&self) -> Result<()> {
        for (name, bytes, limit) in [
            ("collectives", self.collectives_bytes, MAX_BYTES),
            ("messages", self.windows_bytes, MAX_BYTES),
            ("heap", self.heap_bytes, MAX_BYTES),
            ("host_heap", self.host_heap_bytes, MAX_BYTES),
            ("trace", self.trace_bytes, MAX_TRACE_BYTES),
        ] {
            if bytes > limit {
                return Err(Error::invalid(format!(
                    "{name} is {bytes} bytes; the limit is {limit}"
                )));
            }
        }
        self.slabs.check()?;
        for (name, bytes, least) in [
            ("collectives", self.collectives_bytes, self.num_ranks * MIN_CELL),
            ("messages", self.windows_bytes, self.num_ranks * MIN_WINDOW_BYTES),
        ] {
            if (1..least).contains(&bytes) {
                return Err(Error::invalid(format!(
                    "{name} is {bytes} bytes, but {} ranks need at least {least}",
                    self.num_ranks
                )));
            }
        }
        Ok(())
    }

    /// The offsets of the heap's part in device memory, or of its part in host memory.
    pub fn heap_part(&self, on_host: bool) -> Range<usize> {
        let host_start = self.heap_bytes.next_multiple_of(self.tuning.granule);
        if on_host { host_start..host_start + self.host_heap_bytes } else { 0..self.heap_bytes }
    }

    /// The offset at which the heap's last part ends.
    pub fn heap_end(&self) -> usize {
        self.heap_part(self.host_heap_bytes > 0).end
    }

    /// Whether half a cell has 16 bytes for each host, however the ranks are spread over hosts.
    pub fn has_cells_for_hosts(&self) -> bool {
        self.cells(true).1 >= 32 * self.num_ranks
    }

    fn cells(&self, are_large: bool) -> (usize, usize) {
        let part = self.collectives_bytes / self.num_ranks;
        let count = (part / self.tuning.cell_bytes).clamp(1, self.tuning.max_cells);
        let count = match are_large {
            true => count.min((part / LARGE_CELL).max(MIN_LARGE_CELLS)),
            false => count,
        };
        (count, (part / count / MIN_CELL * MIN_CELL).min(self.tuning.max_cell_bytes))
    }
}

/// One rank's layout in one epoch. Every rank computes every other's, to find its parts there.
///
/// `channel_id.rs` adds the numbering of the channels, and `proxy_layout.rs` the proxied parts.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub sizes: BufferSizes,
    pub ports: P2pPeers,
    pub active: RankSet,
    /// The rank's active pipeline peers: those that it has declared, and that have declared it.
    pub linked: RankSet,
    /// The active ranks that the rank reaches by loads and stores, itself among them.
    pub mapped: RankSet,
    /// The other active ranks, and the vacant rank slots that keep proxied parts for a newcomer.
    pub proxied: RankSet,
    /// The rank slots with a signal pad in the control region: all, or in a large buffer the host's.
    pub pad_holders: RankSet,
    /// The rank's neighbours on its rail.
    pub rail_neighbours: RankSet,
    /// No pair in the whole job is proxied, nor ever will be.
    pub all_mapped: bool,
    /// Some GPUs lack peer access. So all pair regions have pages of pinned host memory, and no rank
    /// maps another's heap.
    pub on_host: bool,
    /// The proxied peers' data is in `Region::Network`, and not in pinned host memory.
    pub gpudirect: bool,
    /// That region has a block for each peer, which may be on a neighbour's GPU.
    pub pxn: bool,
}

impl Layout {
    /// The bytes of one rank slot's addresses of registered allocations.
    pub const MAPPINGS_BYTES: usize = abi::NUM_MAPPINGS * size_of::<u64>();

    /// In the state region, the registered allocations' addresses and then the profiler's records
    /// follow what is used of the `abi::StateRegion`.
    pub fn mappings_offset(&self) -> usize {
        let unused = abi::MAX_RANKS - self.sizes.num_ranks.max(abi::MAX_SMALL_RANKS);
        (size_of::<abi::StateRegion>() - unused * size_of::<abi::Peer>())
            .next_multiple_of(CACHE_LINE)
    }

    pub fn records_offset(&self) -> usize {
        (self.mappings_offset() + self.num_mapping_slots() * Self::MAPPINGS_BYTES)
            .next_multiple_of(CACHE_LINE)
    }

    /// The rank slots that have addresses of registered allocations. A large buffer has none.
    pub fn num_mapping_slots(&self) -> usize {
        if self.sizes.is_large { 0 } else { self.sizes.num_ranks }
    }

    /// Whether the MoE's records are pooled.
    pub fn has_pools(&self) -> bool {
        let BufferSizes { slabs, is_large, .. } = self.sizes;
        slabs.batches > 0 && (is_large || (slabs.max_arrivals.is_some() && !self.all_mapped))
    }

    /// The dynamic shared memory in which a large buffer's kernels keep their copy of the `DevComm`.
    pub fn table_bytes(&self) -> usize {
        let table = 8 * abi::DEV_COMM_HEAD_WORDS + self.sizes.num_ranks * size_of::<abi::Peer>();
        if self.sizes.is_large { table.max(abi::MOE_SCRATCH_BYTES + 16) } else { 0 }
    }

    /// Whether kernels reach every rank's tensors, and always will.
    pub fn maps_all_heaps(&self) -> bool {
        self.all_mapped && !self.on_host
    }

    /// Whether the kernels for registered tensors, and the sharded zero-copy ones, can run.
    pub fn is_small_and_mapped(&self) -> bool {
        self.maps_all_heaps() && !self.sizes.is_large
    }

    /// Whether signals are so dear that tiles should be few and large.
    pub fn has_large_tiles(&self) -> bool {
        !self.maps_all_heaps()
    }

    /// How many cells a part of the collectives region has, and their size.
    pub fn cells(&self) -> (usize, usize) {
        self.sizes.cells(self.has_large_tiles())
    }

    /// Whether a mapped peer maps this region of the rank's.
    pub fn shares(&self, region: Region) -> bool {
        region != Region::Heap || !self.on_host
    }

    /// The bytes of a bank of packets that a call may plan to use; 0 if packets are never used.
    pub fn packet_bank_bytes(&self) -> usize {
        let BufferSizes { tuning, num_ranks, collectives_bytes, .. } = self.sizes;
        if !self.all_mapped || collectives_bytes == 0 || self.sizes.is_large {
            return 0;
        }
        // With their escape bytes, two banks are then a whole number of cache lines.
        tuning.packet_banks_bytes / num_ranks / (4 * CACHE_LINE) * (4 * CACHE_LINE)
    }

    /// The real size of each of the two banks in a part of the packet region. It grows as ranks
    /// leave, since each remaining rank then has a larger shard of a two-shot all-reduce.
    pub fn allocated_bank_bytes(&self) -> usize {
        let shrinkage = self.sizes.num_ranks.div_ceil(self.active.len().max(2));
        self.packet_bank_bytes() * shrinkage
    }

    /// The bytes of a peer's part of the message packets, if no rank has more than `max_peers`.
    pub fn message_packets_part(&self, max_peers: usize) -> usize {
        floor_power_of_two(self.sizes.tuning.message_packets_bytes / max_peers.max(1))
    }

    /// How many records each channel's ring holds.
    pub fn num_records(&self) -> usize {
        floor_power_of_two(self.sizes.trace_bytes / size_of::<abi::Record>() / self.num_channels())
    }

    pub fn part_bytes(&self, region: Region) -> usize {
        match region {
            Region::Control => size_of::<abi::SignalPad>().next_multiple_of(CACHE_LINE),
            Region::Packets if self.has_rails() => 2 * self.lanes().0 * self.lanes().1,
            Region::Collectives if !self.links_all() => 0,
            Region::Packets => abi::packet_part_bytes(self.allocated_bank_bytes() as u32) as usize,
            Region::Collectives => self.cells().0 * self.cells().1 + self.window_bytes(),
            Region::Pipeline => self.sizes.slots.bytes(),
            Region::Moe => self.sizes.slabs.count() * self.sizes.slabs.bytes(),
            Region::Heap | Region::Network | Region::State => 0,
        }
    }

    /// A pipeline peer's position among those that are `proxied` or are not, and how many they are.
    pub(super) fn port_position(&self, peer: usize, proxied: bool) -> (Option<usize>, usize) {
        let mut peers = self.ports.peers.iter().filter(|&&it| self.proxied.contains(it) == proxied);
        let count = peers.clone().count();
        (peers.position(|&it| it == peer), count)
    }

    /// A mapped peer's position among those that write to a region, and how many they are.
    fn device_position(&self, region: Region, peer: usize) -> (Option<usize>, usize) {
        let writers = match region {
            Region::Pipeline => return self.port_position(peer, false),
            // This region is allocated before the routes are known.
            Region::Control => &self.pad_holders,
            _ => &self.mapped,
        };
        (writers.position(peer), writers.len())
    }

    pub fn check_active(&self, rank: usize) -> Result<()> {
        check_rank(rank, self.sizes.num_ranks)?;
        if self.active.contains(rank) {
            Ok(())
        } else {
            Err(ErrorKind::Inactive { peer: rank }.into())
        }
    }

    /// Where in the region a mapped peer writes, if it does.
    pub fn device_part(&self, region: Region, peer: usize) -> Option<usize> {
        Some(self.device_position(region, peer).0? * self.part_bytes(region))
    }

    pub fn region_bytes(&self, region: Region) -> usize {
        let bytes = match region {
            Region::State => self.channels_offset() + self.num_channels() * CACHE_LINE,
            Region::Control => {
                self.message_packets_offset() + self.sizes.tuning.message_packets_bytes
            }
            Region::Heap => self.sizes.heap_end(),
            Region::Network => self.network_bytes(),
            _ => self.device_position(region, 0).1 * self.part_bytes(region),
        };
        bytes.next_multiple_of(self.sizes.tuning.granule)
    }

    /// The pieces of all `DATA_REGIONS`.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let regions = DATA_REGIONS.into_iter().flat_map(|region| {
            let (total, count, on_host) = match region {
                Region::Heap => (self.host_heap_pages().start, HEAP_PIECES, false),
                _ => (self.region_bytes(region), 1, self.on_host),
            };
            let size = total.div_ceil(count).max(1).next_multiple_of(self.sizes.tuning.granule);
            let piece = move |start| start..total.min(start + size);
            (0..total).step_by(size).map(move |at| Piece { region, bytes: piece(at), on_host })
        });
        let bytes = self.host_heap_pages();
        regions.chain((!bytes.is_empty()).then_some(Piece {
            region: Region::Heap,
            bytes,
            on_host: true,
        }))
    }

    fn host_heap_pages(&self) -> Range<usize> {
        self.sizes.heap_part(true).start..self.region_bytes(Region::Heap)
    }

    fn bytes_on_device(&self, region: Region) -> usize {
        match region {
            Region::Heap => self.host_heap_pages().start,
            Region::Network if self.pxn => {
                self.proxied.iter().filter_map(|peer| Some(self.pxn_block(peer)?.whole.len())).sum()
            }
            _ if self.on_host && PAIR_REGIONS.contains(&region) => 0,
            _ => self.region_bytes(region),
        }
    }

    pub fn message_packets_offset(&self) -> usize {
        self.pad_holders.len() * self.part_bytes(Region::Control)
    }

    /// Where the channels' states begin in the state region. Each has a cache line to itself, since
    /// different streams work on them.
    pub fn channels_offset(&self) -> usize {
        const _: () = assert!(
            size_of::<abi::ChannelState>() == CACHE_LINE
                && size_of::<abi::LocalState>() == CACHE_LINE
        );
        self.records_offset() + self.sizes.trace_bytes.next_multiple_of(CACHE_LINE)
    }

    /// The queues to each pipeline peer: its FIFO, and one for each named slot.
    pub fn num_queues(&self) -> usize {
        1 + self.sizes.slots.named
    }

    /// Both directions of each rank slot's window, if there are windows.
    pub(super) fn num_window_channels(&self) -> usize {
        if self.sizes.windows_bytes > 0 { 2 * self.sizes.num_ranks } else { 0 }
    }

    /// The collectives' channel, both directions of each queue of each port, the fetches' if there
    /// is a heap, the windows' and the MoE slabs'.
    pub fn num_channels(&self) -> usize {
        1 + 2 * self.num_queues() * self.ports.count
            + usize::from(self.sizes.heap_end() > 0)
            + self.num_window_channels()
            + self.sizes.slabs.count()
    }

    /// The progress page has a cache line for the clock and the trap, and one for each channel.
    pub fn progress_bytes(&self) -> usize {
        ((1 + self.num_channels()) * CACHE_LINE).next_multiple_of(HOST_PAGE)
    }

    /// The status page ends in staging for the collectives and for both directions of each FIFO.
    pub fn status_bytes(&self) -> usize {
        self.fifo_staging_offset(2 * self.ports.count)
    }

    pub(super) fn fifo_staging_offset(&self, index: usize) -> usize {
        HOST_PAGE + (usize::from(self.sizes.collectives_bytes > 0) + index) * STAGING_BYTES
    }

    pub fn device_bytes(&self) -> usize {
        PAIR_REGIONS
            .iter()
            .chain(&[Region::Heap, Region::Network, Region::State])
            .map(|&region| self.bytes_on_device(region))
            .sum()
    }

    pub fn pinned_bytes(&self) -> usize {
        let regions = PAIR_REGIONS.iter().chain(&[Region::Heap]);
        self.progress_bytes()
            + self.status_bytes()
            + self.proxy_bytes()
            + regions.map(|&it| self.region_bytes(it) - self.bytes_on_device(it)).sum::<usize>()
    }
}
