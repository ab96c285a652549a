//! The layout of the parts of proxied peers.
//!
//! Each such peer has an inbox here, and staging that mirrors this rank's inbox at that peer.
//! Signal pads are always in the proxy segment, which is pinned host memory. So is the rest, except
//! under GPUDirect, where it is in the network region:
//!
//! ```text
//! proxy     | queue | commands | inboxes, by region | the MoE's pools | staging, by region |
//! network   | inboxes, by region | the MoE's pools | staging, by region |
//! ```
//!
//! Under PXN the network region has a *block* for each peer instead. Blocks are equally far apart on
//! all ranks, but only a pipeline peer's has memory for its last two parts:
//!
//! ```text
//! block     | staging, by region | inboxes, alike | pipeline inbox | pipeline staging |
//! ```

use std::ops::Range;

use super::layout::{Layout, PAIR_REGIONS, Region};
use super::rail_layout::MAX_RAIL_NEIGHBOURS;
use super::{CACHE_LINE, HOST_PAGE};
use crate::protocol::abi;

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub address: u64,
    pub bytes: usize,
}

impl Span {
    /// The address at `offset`, or `None` unless all `bytes` from there are inside the span.
    pub fn address_of(&self, offset: u64, bytes: u64) -> Option<u64> {
        (offset.checked_add(bytes)? <= self.bytes as u64).then(|| self.address + offset)
    }
}

/// One peer's parts on one rank, by region, and then the MoE's pools.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub inbox: [Span; abi::MOE_POOLS + 1],
    pub staging: [Span; abi::MOE_POOLS + 1],
    /// All but the signal pad are in the network region, where the CPU must not touch them.
    pub gpudirect: bool,
}

/// One peer's parts under PXN, which are one allocation.
pub(crate) struct Block {
    /// Its offsets in the network region.
    pub whole: Range<usize>,
    /// These offsets are within the block.
    pub inboxes: Range<usize>,
}

/// The regions of which every block has parts.
const IN_EACH_BLOCK: [Region; 3] = [Region::Packets, Region::Collectives, Region::Moe];

impl Layout {
    /// A proxied peer's position among those that write to a region, and how many parts there are.
    /// That number is the same in every epoch, so that named slots stay where they are.
    fn proxied_position(&self, region: Region, peer: usize) -> (Option<usize>, usize) {
        let (writers, most) = match region {
            Region::Pipeline => return self.port_position(peer, true),
            Region::Packets => (self.rail_neighbours.and(self.proxied), MAX_RAIL_NEIGHBOURS),
            _ if self.links_all() => (self.proxied, usize::MAX),
            _ => (self.linked_proxied(), MAX_RAIL_NEIGHBOURS + self.ports.count),
        };
        (writers.position(peer), self.proxied.len().min(most))
    }

    pub(super) fn proxied_part_bytes(&self, region: Region) -> usize {
        match region {
            Region::Moe if self.has_pools() => {
                self.sizes.slabs.count() * self.sizes.slabs.head_bytes()
            }
            _ => self.part_bytes(region),
        }
    }

    /// The offsets of the MoE's pools, beside its parts.
    pub fn pools(&self) -> Range<usize> {
        let start =
            self.inboxes_offset(Region::Moe) + self.inbox_bytes(self.gpudirect, &[Region::Moe]);
        let num_sources = if self.has_pools() { self.proxied.len() } else { 0 };
        start..start + self.sizes.slabs.pools_bytes(num_sources)
    }

    /// From an inbox to its staging, in the network region or else the proxy segment.
    fn staging_distance(&self, gpudirect: bool) -> usize {
        let pools = if gpudirect == self.gpudirect { self.pools().len() } else { 0 };
        self.inbox_bytes(gpudirect, &PAIR_REGIONS) + pools
    }

    fn parts_bytes(&self, regions: &[Region]) -> usize {
        regions.iter().map(|&region| self.part_bytes(region)).sum()
    }

    fn block_stride(&self) -> usize {
        (2 * self.parts_bytes(&PAIR_REGIONS[1..])).next_multiple_of(self.sizes.tuning.granule)
    }

    /// Where a proxied peer's block begins, and the bytes of its staging for `IN_EACH_BLOCK`.
    fn block_start(&self, peer: usize) -> Option<(usize, usize)> {
        Some((self.proxied.position(peer)? * self.block_stride(), self.parts_bytes(&IN_EACH_BLOCK)))
    }

    /// `None` unless the peer is proxied, and has data.
    pub fn pxn_block(&self, peer: usize) -> Option<Block> {
        let (start, others) = self.block_start(peer)?;
        let is_pipeline_peer = self.port_position(peer, true).0.is_some();
        let pipeline = usize::from(is_pipeline_peer) * self.part_bytes(Region::Pipeline);
        let bytes = (2 * (others + pipeline)).next_multiple_of(self.sizes.tuning.granule);
        (bytes > 0)
            .then(|| Block { whole: start..start + bytes, inboxes: others..2 * others + pipeline })
    }

    /// The offsets of a proxied peer's inbox and of its staging, if the peer writes to this region.
    fn part_offsets(&self, region: Region, peer: usize) -> Option<[usize; 2]> {
        let index = self.proxied_position(region, peer).0?;
        let gpudirect = self.uses_gpudirect(region);
        if !(gpudirect && self.pxn) {
            let inbox = self.inboxes_offset(region) + index * self.proxied_part_bytes(region);
            return Some([inbox, inbox + self.staging_distance(gpudirect)]);
        }
        let (start, others) = self.block_start(peer)?;
        let within = match IN_EACH_BLOCK.iter().position(|&other| other == region) {
            Some(index) => {
                [others, 0].map(|first| first + self.parts_bytes(&IN_EACH_BLOCK[..index]))
            }
            None => [2 * others, 2 * others + self.part_bytes(region)],
        };
        Some(within.map(|offset| start + offset))
    }

    pub fn command_offset(index: usize) -> usize {
        size_of::<abi::ProxyQueue>() + index * size_of::<abi::Command>()
    }

    /// Whether this region's proxied parts are in the network region.
    pub fn uses_gpudirect(&self, region: Region) -> bool {
        self.gpudirect && region != Region::Control
    }

    /// The bytes of the inboxes of those `regions` for which `uses_gpudirect` equals `gpudirect`.
    fn inbox_bytes(&self, gpudirect: bool, regions: &[Region]) -> usize {
        let there = regions.iter().filter(|&&region| self.uses_gpudirect(region) == gpudirect);
        there
            .map(|&region| self.proxied_position(region, 0).1 * self.proxied_part_bytes(region))
            .sum()
    }

    /// Where a region's inboxes begin, in the proxy segment or the network region.
    fn inboxes_offset(&self, region: Region) -> usize {
        let gpudirect = self.uses_gpudirect(region);
        let queue = Self::command_offset(self.sizes.queue_depth).next_multiple_of(CACHE_LINE);
        self.inbox_bytes(gpudirect, &PAIR_REGIONS[..region as usize])
            + if gpudirect { 0 } else { queue }
    }

    /// The offset of a proxied peer's inbox, if the peer writes to this region.
    pub fn inbox_part(&self, region: Region, peer: usize) -> Option<usize> {
        Some(self.part_offsets(region, peer)?[0])
    }

    /// The offset at which data for a proxied peer is staged.
    pub fn staging_part(&self, region: Region, peer: usize) -> Option<usize> {
        Some(self.part_offsets(region, peer)?[1])
    }

    /// The offsets of all inboxes other than the signal pads, and then of their staging. The pools
    /// are in both. Not under PXN.
    pub fn data_spans(&self) -> [Range<usize>; 2] {
        let (start, pools) = (self.inboxes_offset(PAIR_REGIONS[1]), self.pools());
        let distance = self.staging_distance(self.gpudirect);
        let staging = if pools.is_empty() { start + distance } else { pools.start };
        [start..pools.end, staging..pools.start + distance]
    }

    /// A peer's parts, given the addresses of this rank's proxy segment and network region.
    pub fn parts(&self, peer: usize, segment: u64, network: u64) -> Parts {
        let spans = |offset: fn(&Self, Region, usize) -> Option<usize>| {
            std::array::from_fn(|index| {
                let (region, offset, bytes) = match PAIR_REGIONS.get(index) {
                    Some(&region) => {
                        (region, offset(self, region, peer), self.proxied_part_bytes(region))
                    }
                    None => (Region::Moe, Some(self.pools().start), self.pools().len()),
                };
                let base = if self.uses_gpudirect(region) { network } else { segment };
                offset
                    .map(|offset| Span { address: base + offset as u64, bytes })
                    .unwrap_or_default()
            })
        };
        Parts {
            inbox: spans(Self::inbox_part),
            staging: spans(Self::staging_part),
            gpudirect: self.gpudirect,
        }
    }

    pub(super) fn network_bytes(&self) -> usize {
        match self.pxn {
            true => self.proxied.len() * self.block_stride(),
            false => self.inbox_bytes(true, &PAIR_REGIONS) + self.staging_distance(true),
        }
    }

    /// The size of the proxy segment; 0 if no peer is proxied.
    pub fn proxy_bytes(&self) -> usize {
        match self.inbox_bytes(false, &PAIR_REGIONS) {
            0 => 0,
            inboxes => {
                (self.inboxes_offset(Region::Control) + inboxes + self.staging_distance(false))
                    .next_multiple_of(HOST_PAGE)
            }
        }
    }
}
