//! Where the parts of proxied peers lie.
//!
//! Each has an inbox, and staging that mirrors our inbox at that peer. Mailboxes are always in the
//! proxy segment, which is pinned host memory. So is the rest, unless NICs reach the GPU directly:
//!
//! ```text
//! proxy     | queue | commands | inboxes, by region | staging, alike |
//! network   | inboxes, by region | staging, alike |
//! ```

use std::ops::Range;

use super::layout::{Layout, PAIR_REGIONS, Region};
use super::{CACHE_LINE, HOST_PAGE};
use crate::protocol::abi;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub address: u64,
    pub bytes: usize,
}

impl Span {
    /// `None` unless all of these bytes are inside.
    pub fn address_of(&self, offset: u64, bytes: u64) -> Option<u64> {
        (offset.checked_add(bytes)? <= self.bytes as u64).then(|| self.address + offset)
    }
}

/// One peer's parts on one rank, by region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub inbox: [Span; PAIR_REGIONS.len()],
    pub staging: [Span; PAIR_REGIONS.len()],
    /// All but the mailbox are in the network region, where the CPU must not touch them.
    pub gpudirect: bool,
}

impl Layout {
    pub fn command_offset(index: usize) -> usize {
        size_of::<abi::ProxyQueue>() + index * size_of::<abi::Command>()
    }

    /// Whether this region's proxied parts are in the network region.
    pub fn uses_gpudirect(&self, region: Region) -> bool {
        self.gpudirect && region != Region::Control
    }

    /// Of those `regions` that are in the network region, or of those that are not.
    fn inbox_bytes(&self, gpudirect: bool, regions: &[Region]) -> usize {
        let there = regions.iter().filter(|&&region| self.uses_gpudirect(region) == gpudirect);
        there.map(|&region| self.proxied_writers(region).count() * self.part_bytes(region)).sum()
    }

    fn inboxes_offset(&self, region: Region) -> usize {
        let gpudirect = self.uses_gpudirect(region);
        let queue = Self::command_offset(self.sizes.queue_depth).next_multiple_of(CACHE_LINE);
        self.inbox_bytes(gpudirect, &PAIR_REGIONS[..region as usize])
            + if gpudirect { 0 } else { queue }
    }

    /// Where a proxied peer's data lands, if it writes to this region.
    pub fn inbox_part(&self, region: Region, peer: usize) -> Option<usize> {
        let index = self.proxied_writers(region).position(|writer| writer == peer)?;
        Some(self.inboxes_offset(region) + index * self.part_bytes(region))
    }

    /// Where data for a proxied peer is staged.
    pub fn staging_part(&self, region: Region, peer: usize) -> Option<usize> {
        Some(
            self.inbox_part(region, peer)?
                + self.inbox_bytes(self.uses_gpudirect(region), &PAIR_REGIONS),
        )
    }

    /// All inboxes but the mailboxes, and their staging.
    pub fn data_spans(&self) -> [Range<usize>; 2] {
        let (start, bytes) = (
            self.inboxes_offset(PAIR_REGIONS[1]),
            self.inbox_bytes(self.gpudirect, &PAIR_REGIONS[1..]),
        );
        [start, start + self.inbox_bytes(self.gpudirect, &PAIR_REGIONS)]
            .map(|start| start..start + bytes)
    }

    /// Given the addresses of this rank's proxy segment and network region.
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
        2 * self.inbox_bytes(true, &PAIR_REGIONS)
    }

    pub fn proxy_bytes(&self) -> usize {
        match self.inbox_bytes(false, &PAIR_REGIONS) {
            0 => 0,
            inboxes => {
                (self.inboxes_offset(Region::Control) + 2 * inboxes).next_multiple_of(HOST_PAGE)
            }
        }
    }
}
