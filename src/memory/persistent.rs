//! The memory and the addresses that a rank keeps across epochs, because captured graphs and
//! callers refer to them: its kernels' state, symmetric tensors, and named slots.

use bytemuck::{Pod, bytes_of};
use rustix_futex_sync::{Mutex, MutexGuard, RwLock};
use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::channel_id::ChannelId;
use super::heap::Heap;
use super::layout::{Layout, Region};
use super::status::ProgressPage;
use crate::base::{ErrorContext, Process, RankSet, Result};
use crate::bootstrap::random;
use crate::device::{
    CallerMemory, Device, Grid, Owner, Pages, Pinned, RawTensor, Reservation, SharedMemory, Stream,
    TensorRef,
};
use crate::protocol::{Kernel, abi};

/// A random id that tells a reservation from all others, in any buffer.
pub(crate) type ReservationName = [u8; 16];

#[derive(Clone)]
struct AddressRange {
    reservation: Reservation,
    bytes: usize,
    name: ReservationName,
}

#[derive(Default)]
struct Reservations {
    /// By rank and region.
    ranges: HashMap<(usize, usize), AddressRange>,
    /// The proxy segment, and its pinning.
    segment: Option<(Arc<SharedMemory>, Option<Pinned>)>,
    /// The ranges and the segment from before the last change of size, without memory. A change
    /// that is rolled back returns to these addresses.
    previous_ranges: HashMap<(usize, usize), AddressRange>,
    previous_segment: Option<Arc<SharedMemory>>,
    /// The members for which every range has its memory. `None` while some may lack it.
    mapped_for: Option<RankSet>,
}

/// A rank's memory that outlives epochs.
///
/// An epoch's set-up gets its addresses from `reserve` and `segment`, and calls `set_mapped_for`
/// once they all have memory. `release_epoch_memory` frees that memory before the next set-up.
pub(crate) struct PersistentMemory {
    pub device: Arc<dyn Device>,
    pub rank: usize,
    process: Process,
    /// The addresses of the state region, and of the progress page as kernels reach it.
    state: u64,
    pub(super) pinned_progress: u64,
    /// Keeps the state region and the pinned progress page alive.
    owners: Vec<Owner>,
    pub progress: ProgressPage,
    /// If receives may park: the descriptor by which their senders map `progress`.
    pub progress_file: Option<OwnedFd>,
    channels_offset: usize,
    pub heap: Heap,
    /// The caller's registered allocations, indexed by the numbers that captured graphs use.
    pub registered: Mutex<Vec<Option<CallerMemory>>>,
    /// Another buffer's kernels have been given some of this memory, so draining our own channels
    /// does not show that a freed tensor is out of use.
    pub is_used_elsewhere: AtomicBool,
    /// Read-locked by copies to and from host memory, and write-locked while pages are remapped.
    pub paging: RwLock<()>,
    /// Whether kernels record traces. The lock is held while the `DevComm` tables are written.
    pub(super) tracing: Mutex<bool>,
    /// The layout of the last epoch that was installed.
    layout: Mutex<Layout>,
    reservations: Mutex<Reservations>,
}

impl PersistentMemory {
    pub fn new(device: Arc<dyn Device>, rank: usize, layout: Layout) -> Result<Self> {
        device.allow_table(layout.table_bytes())?;
        let bytes = layout.region_bytes(Region::State);
        let state = device.reserve(bytes, u128::from_ne_bytes(random()?), true)?;
        state.pages.create(0..bytes)?;
        let (progress, file) = SharedMemory::create(layout.progress_bytes())?;
        let progress = ProgressPage(Arc::new(progress));
        progress.trap().grace_ns.store(abi::NONE, Relaxed);
        let pinned = device.pin(&progress.0)?;
        Ok(Self {
            state: state.address,
            pinned_progress: pinned.address,
            owners: vec![state.pages as Owner, pinned.owner],
            progress_file: (device.parks_receives() && layout.ports.count > 0).then_some(file),
            channels_offset: layout.channels_offset(),
            heap: Heap::default(),
            registered: Mutex::default(),
            process: Process::default(),
            is_used_elsewhere: AtomicBool::default(),
            paging: RwLock::default(),
            tracing: Mutex::default(),
            layout: Mutex::new(layout),
            reservations: Mutex::default(),
            device,
            rank,
            progress,
        })
    }

    pub fn layout(&self) -> MutexGuard<'_, Layout> {
        self.layout.lock()
    }

    /// Borrows a tensor that lies in this memory, for a call on any buffer.
    pub fn borrow_raw(&self, tensor: RawTensor) -> TensorRef<'_> {
        TensorRef {
            owner: Some(&self.is_used_elsewhere),
            process: Some(self.process),
            ..TensorRef::new(tensor, self.device.origin())
        }
    }

    /// An address in the state region.
    pub fn at(&self, offset: usize) -> u64 {
        self.state + offset as u64
    }

    pub fn dev_comm_address(&self) -> u64 {
        self.at(offset_of!(abi::StateRegion, all))
    }

    pub fn channel_address(&self, channel: ChannelId) -> u64 {
        self.at(self.channels_offset + channel.index() * size_of::<abi::ChannelState>())
    }

    pub fn progress_address(&self, channel: ChannelId) -> u64 {
        self.pinned_progress + ProgressPage::offset(channel) as u64
    }

    /// Launches the kernel that stores the device's time in `ProgressPage::clock`.
    pub fn launch_clock(&self, stream: Stream<'_>) -> Result<()> {
        let (args, grid) = (abi::ClockArgs { word: self.pinned_progress }, Grid::new(1, 1));
        // SAFETY: these are its arguments, and it touches only the buffer's memory.
        unsafe { self.device.launch(Kernel::Clock, bytes_of(&args), grid, stream) }
    }

    pub fn trap_address(&self) -> u64 {
        self.pinned_progress + ProgressPage::TRAP_OFFSET as u64
    }

    /// The address of a rank's heap, if that rank is mapped.
    pub fn heap_address(&self, rank: usize) -> Option<u64> {
        let mapped = self.layout().mapped.contains(rank);
        let reservations = self.reservations.lock();
        reservations
            .ranges
            .get(&(rank, Region::Heap as usize))
            .filter(|_| mapped)
            .map(|range| range.reservation.address)
    }

    /// Reserves addresses for a rank's region, and returns them with their name. `name` is the one
    /// that the region's owner gave, or `None` on the owner. A region whose addresses callers may
    /// hold keeps them, unless its size has changed.
    pub fn reserve(
        &self,
        rank: usize,
        region: Region,
        bytes: usize,
        name: Option<ReservationName>,
    ) -> Result<(Reservation, ReservationName)> {
        let (mut reservations, key) = (self.reservations.lock(), (rank, region as usize));
        let fits = |range: &AddressRange| {
            range.bytes == bytes
                && (name == Some(range.name) || !range.reservation.pages.is_alias())
        };
        let mut last = reservations.ranges.remove(&key);
        if let Some(resized) = last.take_if(|range| range.bytes != bytes) {
            last = reservations.previous_ranges.insert(key, resized);
        }
        let range = match last.filter(fits) {
            Some(range) => AddressRange { name: name.unwrap_or(range.name), ..range },
            None => {
                let name = name.map_or_else(random, Ok)?;
                let reservation =
                    self.device.reserve(bytes, u128::from_ne_bytes(name), rank == self.rank)?;
                AddressRange { reservation, bytes, name }
            }
        };
        let ours = rank == self.rank;
        if matches!(region, Region::Pipeline | Region::Heap) || (region == Region::Network && ours)
        {
            reservations.ranges.insert(key, range.clone());
        }
        Ok((range.reservation, range.name))
    }

    /// A zeroed proxy segment, its address for kernels, and its descriptor.
    pub fn segment(&self, bytes: usize) -> Result<(Arc<SharedMemory>, u64, OwnedFd)> {
        let mut reservations = self.reservations.lock();
        let mut last = reservations.segment.take().map(|(segment, _pinned)| segment);
        if let Some(resized) = last.take_if(|segment| segment.bytes() != bytes) {
            resized.release_pages();
            last = reservations.previous_segment.replace(resized);
        }
        let (segment, file) = match last.filter(|segment| segment.bytes() == bytes) {
            Some(segment) => (segment.clone(), segment.reallocate()?),
            None => SharedMemory::create(bytes).map(|(segment, file)| (Arc::new(segment), file))?,
        };
        let pinned = self.device.pin(&segment)?;
        let address = pinned.address;
        reservations.segment = Some((segment.clone(), Some(pinned)));
        Ok((segment, address, file))
    }

    pub fn set_mapped_for(&self, ranks: Option<RankSet>) {
        self.reservations.lock().mapped_for = ranks;
    }

    /// Frees the memory that the next epoch allocates anew. Says whether the heap can keep its
    /// pages, which it can only if the members are unchanged. No kernel and no proxy may be
    /// running.
    ///
    /// A caller's kernel in a graph may still touch the heap and the named slots of a rank that is no
    /// member. So until it is replaced they get scratch memory, and its own is let go.
    pub fn release_epoch_memory(&self, members: RankSet) -> bool {
        let sizes = self.layout().sizes;
        let (has_named_slots, granule) = (sizes.slots.named > 0, sizes.tuning.granule);
        let mut reservations = self.reservations.lock();
        let mapped_for = reservations.mapped_for.take();
        reservations.ranges.retain(|&(rank, region), AddressRange { reservation, bytes, .. }| {
            let (is_heap, is_member) = (region == Region::Heap as usize, members.contains(rank));
            let stays = is_heap || is_member || has_named_slots;
            let has_left = !is_member
                && mapped_for.is_none_or(|were| were.contains(rank) && rank != self.rank);
            if has_left || (is_member && !is_heap) {
                reservation.pages.release(0..*bytes);
            }
            if has_left && stays {
                // If there is no memory for this, such a kernel faults.
                let _ = map_scratch(&*reservation.pages, *bytes, granule);
            }
            stays
        });
        if let Some((segment, pinned)) = &mut reservations.segment {
            *pinned = None;
            segment.release_pages();
        }
        mapped_for == Some(members)
    }

    /// Forgets a region's addresses, so that the next `reserve` gets new ones.
    pub fn discard(&self, rank: usize, region: Region) {
        self.reservations.lock().ranges.remove(&(rank, region as usize));
    }

    /// Copies `bytes` to `address`, where the buffer's memory must have space for them.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let from = bytes.as_ptr().expose_provenance() as u64;
        // SAFETY: callers take the address from the layout.
        unsafe { self.device.copy(address, from, bytes.len(), self.device.own_stream()) }
    }

    /// Copies a range of the buffer's memory, which kernels may be writing.
    pub fn read<T: Pod>(&self, addresses: Range<u64>) -> Result<Vec<T>> {
        let mut items =
            vec![T::zeroed(); (addresses.end - addresses.start) as usize / size_of::<T>()];
        let (to, bytes) = (items.as_mut_ptr().expose_provenance() as u64, size_of_val(&items[..]));
        if bytes > 0 {
            // SAFETY: callers take the addresses from the layout, and any bytes are valid items.
            unsafe { self.device.copy(to, addresses.start, bytes, self.device.own_stream()) }?;
        }
        Ok(items)
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        Ok(self.read(address..address + size_of::<u64>() as u64)?[0])
    }

    pub fn set_tracing(&self, on: bool) -> Result<()> {
        let mut tracing = self.tracing.lock();
        *tracing = on;
        [offset_of!(abi::StateRegion, all), offset_of!(abi::StateRegion, active)]
            .into_iter()
            .try_for_each(|dev_comm| {
                self.write(
                    self.at(dev_comm + offset_of!(abi::DevComm, tracing)),
                    &u32::from(on).to_ne_bytes(),
                )
            })
    }

    /// While they are paused, kernels return at once, as they do after a failure.
    pub fn pause_kernels(&self, paused: bool) -> Result<()> {
        self.write(
            self.at(offset_of!(abi::LocalState, failed)),
            bytes_of(&(u64::from(paused) * abi::PAUSED)),
        )
    }
}

/// Fills a reservation with one small allocation, mapped over and over.
fn map_scratch(pages: &dyn Pages, bytes: usize, granule: usize) -> Result<()> {
    const MAX_MAPPINGS: usize = 64;
    let size = bytes.div_ceil(MAX_MAPPINGS).next_multiple_of(granule);
    let file = pages.create(0..size)?;
    (size..bytes).step_by(size).try_for_each(|start| match start + size <= bytes {
        true => pages.import(start..start + size, file.try_clone().context("keep a descriptor")?),
        false => pages.create(start..bytes).map(drop),
    })
}

impl Drop for PersistentMemory {
    fn drop(&mut self) {
        let Reservations { ranges, segment, .. } = std::mem::take(&mut *self.reservations.lock());
        let regions = ranges.into_values().map(|range| range.reservation.pages as Owner);
        let segment = segment.and_then(|(_, pinned)| pinned).map(|pinned| pinned.owner);
        self.device.clone().retire(regions.chain(segment).chain(self.owners.drain(..)).collect());
    }
}
