//! Proving that the memory which two ranks have mapped can also be written and read.
//!
//! An import succeeds even where an IOMMU or PCIe's ACS then drops or corrupts the traffic between
//! two GPUs. So each rank writes a pattern to each peer's control region, and reads one from it.
//! That region is new and zeroed, and no kernel uses it yet.

use std::time::Duration;

use super::SETUP;
use super::network::Network;
use crate::base::{Deadline, RankSet, Result};
use crate::device::Stream;
use crate::memory::{EpochMemory, Region};
use crate::transport::mutual;

/// Each rank with a pad in a control region has two cells at its start: one for the pattern that it has
/// written, and one for the pattern that was read from it.
const CELL_BYTES: usize = 256;
const TIME_LIMIT: Duration = Duration::from_secs(2);

fn pattern(rank: usize) -> [u8; CELL_BYTES] {
    std::array::from_fn(|index| (index * 37 + rank * 2) as u8 | 1)
}

/// Copies each cell to the address before it, and says whether that ended in time. If not, the
/// control regions are never unmapped, since the copies may yet run.
fn copy_cells(memory: &EpochMemory, copies: impl Iterator<Item = [u64; 2]>) -> Result<bool> {
    let (device, deadline) = (&memory.device, Deadline::after(TIME_LIMIT));
    let owned = device.new_stream()?;
    let stream = Stream::raw(owned.handle);
    for [to, from] in copies {
        // SAFETY: the cells lie in control regions, which stay mapped until the copy has run.
        unsafe { device.queue_copy(to, from, CELL_BYTES, stream) }?;
    }
    while !device.is_idle(stream)? {
        if deadline.remaining().is_none() {
            let regions =
                memory.ranks.iter().map(|it| it.regions[Region::Control as usize].clone());
            std::mem::forget((owned, Vec::from_iter(regions)));
            return Ok(false);
        }
        std::thread::yield_now();
    }
    Ok(true)
}

/// Reduces each rank slot's `mapped` peers to those that pass, both ways. This is collective. In a
/// test, this rank's writes to the `lost` peers go nowhere.
pub(super) fn prove(
    memory: &EpochMemory,
    network: &Network<'_>,
    mapped: &[RankSet],
    lost: RankSet,
) -> Result<Vec<RankSet>> {
    let (rank, membership) = (memory.rank, network.membership);
    let gpu_of = |rank: usize| network.peer_infos.get(rank).and_then(|it| it.device.uuid.as_ref());
    // Ranks that share a GPU have no link between them.
    let unproven_of = |rank: usize| {
        let is_apart = |peer| gpu_of(rank).is_none() || gpu_of(peer) != gpu_of(rank);
        mapped[rank].without(RankSet::of(rank)).filter(is_apart)
    };
    if (0..mapped.len()).all(|rank| unproven_of(rank).is_empty()) {
        return Ok(mapped.to_vec());
    }
    let (peers, persistent) = (unproven_of(rank), &memory.persistent);
    let cell = |owner, index: usize| memory.at(owner, Region::Control, index * CELL_BYTES);
    let holders = memory.layout().pad_holders;
    let first = |rank| 2 * holders.position(rank).expect("a mapped rank has a pad");
    let bytes = 2 * holders.len() * CELL_BYTES;
    assert!(bytes <= memory.layout().region_bytes(Region::Control));

    let ours = cell(rank, first(rank));
    let writes = peers.without(lost).iter().map(|to| [cell(to, first(rank)), ours]);
    let written = persistent.write(ours, &pattern(rank)).and_then(|()| copy_cells(memory, writes));
    let has_ended = membership.all_ok(SETUP, written)?;
    let reads = peers.iter().map(|peer| [cell(rank, first(peer) + 1), cell(peer, first(peer))]);
    let failed = (|| {
        if !has_ended || !copy_cells(memory, reads)? {
            return Ok(peers);
        }
        let cells =
            persistent.read::<[u8; CELL_BYTES]>(cell(rank, 0)..cell(rank, 0) + bytes as u64)?;
        Ok(peers.filter(|peer| cells[first(peer)..][..2] != [pattern(peer); 2]))
    })();
    let failed = membership.all_gather(SETUP, failed)?.or(RankSet::default());
    membership.all_ok(SETUP, persistent.write(cell(rank, 0), &vec![0; bytes]))?;

    if !failed[rank].is_empty() {
        let label = membership.control.label();
        tracing::warn!(
            "{} has mapped {}, but a trial copy was lost, corrupted or never ended: \
             turn off the IOMMU or PCIe's ACS",
            label.rank(rank),
            label.ranks(&failed[rank].to_vec())
        );
    }
    Ok(mutual(&Vec::from_iter(mapped.iter().zip(failed).map(|(all, bad)| all.without(bad)))))
}
