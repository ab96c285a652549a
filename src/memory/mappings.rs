//! The mappings of a whole job in one epoch, as one rank sees them.

use rustix_futex_sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::channel_id::ChannelId;
use super::hosts::Hosts;
use super::layout::{Layout, Piece, Region};
use super::persistent::{PersistentMemory, ReservationName};
use super::status::{ProgressPage, StatusPage};
use crate::base::{Error, Result};
use crate::device::{Device, Export, Owner, Pages, Pinned, Reservation, SharedMemory};
use crate::protocol::abi;

/// What this rank has mapped of one rank's memory, which may be its own.
#[derive(Default)]
pub(crate) struct RankMemory {
    /// Indexed by `Region`. `None` if the region is empty or the rank is proxied.
    pub regions: [Option<Reservation>; Region::State as usize],
    pub status: Option<StatusPage>,
    /// The progress page of a pipeline peer whose receives may park.
    pub progress: Option<ProgressPage>,
    /// That page, as kernels reach it, if the peer is mapped.
    pub pinned_progress: Option<Pinned>,
    /// The proxy segment.
    pub proxy: Option<Arc<SharedMemory>>,
    /// The proxy segment, as kernels reach it.
    pub pinned_proxy: Option<Pinned>,
}

/// A mapping of a peer's registered allocation. `entry` has the number that the peer gave it.
pub(crate) struct Import {
    pub rank: usize,
    pub entry: (usize, Export),
    pub mapping: Pinned,
}

/// All memory that this rank has mapped in one epoch: its own and its peers'.
///
/// Set-up calls `reserve` for each region, fills it through `pages`, and ends with `initialise`. On
/// drop, the mappings are freed once no kernel can be using them.
pub(crate) struct EpochMemory {
    pub device: Arc<dyn Device>,
    pub rank: usize,
    /// Indexed by rank slot, as is `ranks`. The entries of a vacant rank slot mean nothing.
    pub layouts: Vec<Layout>,
    pub ranks: Vec<RankMemory>,
    /// Our own status page, as kernels reach it.
    pub pinned_status: Option<Pinned>,
    pub imports: Mutex<Vec<Import>>,
    pub hosts: Hosts,
    /// MoE calls are hierarchical: `hosts` is the topology that they were planned for.
    pub moe_hierarchical: bool,
    pub persistent: Arc<PersistentMemory>,
    /// No kernel is using this memory, and none will, so the drop need not wait for the device.
    pub is_idle: AtomicBool,
}

fn add(start: Option<u64>, offset: Option<usize>) -> u64 {
    start.zip(offset).map_or(0, |(start, offset)| start + offset as u64)
}

fn address(region: &Option<Reservation>, offset: Option<usize>) -> u64 {
    add(region.as_ref().map(|region| region.address), offset)
}

pub(super) fn pinned(memory: &Option<Pinned>, offset: Option<usize>) -> u64 {
    add(memory.as_ref().map(|memory| memory.address), offset)
}

impl EpochMemory {
    pub fn layout(&self) -> &Layout {
        &self.layouts[self.rank]
    }

    /// An address in a rank's region; 0 if that is not mapped.
    pub fn at(&self, rank: usize, region: Region, offset: usize) -> u64 {
        address(&self.ranks[rank].regions[region as usize], Some(offset))
    }

    pub fn pages(&self, rank: usize, region: Region) -> Result<&dyn Pages> {
        let reservation = self.ranks[rank].regions[region as usize].as_ref();
        reservation
            .map(|reservation| &*reservation.pages)
            .ok_or_else(|| Error::system("map memory", "it has no addresses"))
    }

    pub fn staging_address(&self, channel: ChannelId) -> u64 {
        pinned(&self.pinned_status, Some(self.layout().staging_offset(channel)))
    }

    /// Reserves addresses for a rank's region, unless it is empty, and returns their name.
    pub fn reserve(
        &mut self,
        rank: usize,
        region: Region,
        name: Option<ReservationName>,
    ) -> Result<ReservationName> {
        let bytes = self.layouts[rank].region_bytes(region);
        if bytes == 0 {
            return Ok(ReservationName::default());
        }
        let (reservation, name) = self.persistent.reserve(rank, region, bytes, name)?;
        self.ranks[rank].regions[region as usize] = Some(reservation);
        Ok(name)
    }

    /// For each rank slot, its pieces that are `chosen`. A vacant one has none.
    pub fn pieces(&self, chosen: impl Fn(&Piece) -> bool) -> Vec<Vec<Piece>> {
        let of = |(rank, layout): (usize, &Layout)| {
            layout.pieces().filter(|piece| layout.active.contains(rank) && chosen(piece)).collect()
        };
        self.layouts.iter().enumerate().map(of).collect()
    }

    /// Where kernels find one of a rank's parts for proxied peers; 0 if that is not mapped.
    pub(super) fn proxied_address(&self, rank: usize, region: Region, part: Option<usize>) -> u64 {
        match self.layouts[rank].uses_gpudirect(region) {
            true => address(&self.ranks[rank].regions[Region::Network as usize], part),
            false => pinned(&self.ranks[rank].pinned_proxy, part),
        }
    }

    /// Where kernels read what `peer` wrote.
    pub fn inbox(&self, peer: usize, region: Region) -> u64 {
        let layout = self.layout();
        if layout.mapped.contains(peer) {
            address(
                &self.ranks[self.rank].regions[region as usize],
                layout.device_part(region, peer),
            )
        } else {
            self.proxied_address(self.rank, region, layout.inbox_part(region, peer))
        }
    }

    /// Where kernels write what is bound for `peer`.
    pub fn outbox(&self, peer: usize, region: Region) -> u64 {
        if self.layout().mapped.contains(peer) {
            let part = self.layouts[peer].device_part(region, self.rank);
            address(&self.ranks[peer].regions[region as usize], part)
        } else {
            self.proxied_address(self.rank, region, self.layout().staging_part(region, peer))
        }
    }

    /// For `Registered::mappings`, with each mapped rank's heap and nothing else.
    pub fn heap_mappings(&self) -> Vec<u64> {
        let mut addresses = vec![0; self.layout().num_mapping_slots() * abi::NUM_MAPPINGS];
        for rank in self.layout().mapped.iter().filter(|_| !self.layout().sizes.is_large) {
            let index = abi::mapping_index(rank as u32, abi::MAX_REGISTRATIONS as u64);
            addresses[index as usize] = self.at(rank, Region::Heap, 0);
        }
        addresses
    }

    pub(super) fn message_packets_part(&self) -> usize {
        let max_ports =
            self.layout().active.iter().map(|rank| self.layouts[rank].ports.count).max();
        self.layout().message_packets_part(max_ports.unwrap_or(0))
    }

    /// Where `writer` puts small messages for `reader`; 0 unless they are mapped pipeline peers.
    pub fn message_packets(&self, writer: usize, reader: usize) -> u64 {
        let layout = &self.layouts[reader];
        let port = layout.ports.of(writer).filter(|_| layout.mapped.contains(writer));
        let offset =
            port.map(|port| layout.message_packets_offset() + port * self.message_packets_part());
        address(&self.ranks[reader].regions[Region::Control as usize], offset)
    }
}

impl Drop for EpochMemory {
    fn drop(&mut self) {
        if *self.is_idle.get_mut() {
            return;
        }
        let segments = self.ranks.iter_mut();
        let segments =
            segments.flat_map(|it| [it.pinned_proxy.take(), it.pinned_progress.take()]).flatten();
        let imports =
            std::mem::take(&mut *self.imports.lock()).into_iter().map(|import| import.mapping);
        let pinned =
            Vec::from_iter(segments.chain(self.pinned_status.take()).chain(imports)).into_iter();
        let regions = self.ranks.drain(..).flat_map(|rank| rank.regions).flatten();
        let owners =
            regions.map(|region| region.pages as Owner).chain(pinned.map(|pinned| pinned.owner));
        self.device.clone().retire(owners.collect());
    }
}
