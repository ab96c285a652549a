//! The layout of the parts of proxied peers.
//!
//! Each such peer has an inbox here, and staging that mirrors this rank's inbox at that peer.
//! Signal pads are always in the proxy segment, which is pinned host memory. So is the rest, except
//! under GPUDirect, where it is in the network region:
//!
//! ```text
//! proxy     | queue | commands | inboxes, by region | staging, alike |
//! network   | inboxes, by region | staging, alike |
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

/// One peer's parts on one rank, by region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub inbox: [Span; PAIR_REGIONS.len()],
    pub staging: [Span; PAIR_REGIONS.len()],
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
    fn parts_bytes(&self, regions: &[Region]) -> usize {
        regions.iter().map(|&region| self.part_bytes(region)).sum()
    }

    fn block_stride(&self) -> usize {
        (2 * self.parts_bytes(&PAIR_REGIONS[1..])).next_multiple_of(self.sizes.tuning.granule)
    }

    /// `None` unless the peer is proxied, and has data.
    pub fn pxn_block(&self, peer: usize) -> Option<Block> {
        let start = self.proxied.position(peer)? * self.block_stride();
        let is_pipeline_peer = self.proxied_writers(Region::Pipeline).any(|writer| writer == peer);
        let pipeline = usize::from(is_pipeline_peer) * self.part_bytes(Region::Pipeline);
        let others = self.parts_bytes(&IN_EACH_BLOCK);
        let bytes = (2 * (others + pipeline)).next_multiple_of(self.sizes.tuning.granule);
        (bytes > 0)
            .then(|| Block { whole: start..start + bytes, inboxes: others..2 * others + pipeline })
    }

    /// The offsets of a proxied peer's inbox and of its staging, if the peer writes to this region.
    fn part_offsets(&self, region: Region, peer: usize) -> Option<[usize; 2]> {
        let index = self.proxied_writers(region).position(|writer| writer == peer)?;
        let gpudirect = self.uses_gpudirect(region);
        if !(gpudirect && self.pxn) {
            let inbox = self.inboxes_offset(region) + index * self.part_bytes(region);
            return Some([inbox, inbox + self.inbox_bytes(gpudirect, &PAIR_REGIONS)]);
        }
        let start = self.proxied.position(peer)? * self.block_stride();
        let others = self.parts_bytes(&IN_EACH_BLOCK);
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
        there.map(|&region| self.proxied_writers(region).count() * self.part_bytes(region)).sum()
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

    /// The offsets of all inboxes other than the signal pads, and then of their staging. Not
    /// under PXN.
    pub fn data_spans(&self) -> [Range<usize>; 2] {
        let (start, bytes) = (
            self.inboxes_offset(PAIR_REGIONS[1]),
            self.inbox_bytes(self.gpudirect, &PAIR_REGIONS[1..]),
        );
        [start, start + self.inbox_bytes(self.gpudirect, &PAIR_REGIONS)]
            .map(|start| start..start + bytes)
    }

    /// A peer's parts, given the addresses of this rank's proxy segment and network region.
    pub fn parts(&self, peer: usize, segment: u64, network: u64) -> Parts {
        let spans = |offset: fn(&Self, Region, usize) -> Option<usize>| {
            PAIR_REGIONS.map(|region| {
                let base = if self.uses_gpudirect(region) { network } else { segment };
                let span =
                    |offset| Span { address: base + offset as u64, bytes: self.part_bytes(region) };
                offset(self, region, peer).map(span).unwrap_or_default()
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
            false => 2 * self.inbox_bytes(true, &PAIR_REGIONS),
        }
    }

    /// The size of the proxy segment; 0 if no peer is proxied.
    pub fn proxy_bytes(&self) -> usize {
        match self.inbox_bytes(false, &PAIR_REGIONS) {
            0 => 0,
            inboxes => {
                (self.inboxes_offset(Region::Control) + 2 * inboxes).next_multiple_of(HOST_PAGE)
            }
        }
    }
}
