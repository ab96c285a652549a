//! Proving that the memory which two ranks have mapped can also be written and read.
//!
//! An import succeeds even where an IOMMU or PCIe's ACS then drops or corrupts the traffic between
//! two GPUs. So each rank writes a pattern to each peer's control region, and reads one from it.
//! That region is new and zeroed, and no kernel uses it yet.

use super::SETUP;
use super::network::Network;
use crate::base::{RankSet, Result};
use crate::memory::{EpochMemory, Region};
use crate::transport::mutual;

/// Each rank slot has two cells at the start of a control region: one for the pattern that it has
/// written, and one for the pattern that was read from it.
const CELL_BYTES: usize = 256;

fn pattern(rank: usize) -> [u8; CELL_BYTES] {
    std::array::from_fn(|index| (index * 37 + rank * 2) as u8 | 1)
}

/// Reduces each rank slot's `mapped` peers to those that pass, both ways. This is collective. In a
/// test, this rank's writes to the `lost` peers go nowhere.
pub(super) fn prove(
    memory: &EpochMemory,
    network: &Network<'_>,
    mapped: Vec<RankSet>,
    lost: RankSet,
) -> Result<Vec<RankSet>> {
    let (rank, membership, device) = (memory.rank, network.membership, &memory.device);
    let gpu_of = |rank: usize| network.peer_infos.get(rank).and_then(|it| it.device.uuid.as_ref());
    // Ranks that share a GPU have no link between them.
    let unproven_of = |rank: usize| {
        let is_apart = |peer| gpu_of(rank).is_none() || gpu_of(peer) != gpu_of(rank);
        mapped[rank].without(RankSet::of(rank)).filter(is_apart)
    };
    if (0..mapped.len()).all(|rank| unproven_of(rank).is_empty()) {
        return Ok(mapped);
    }
    let (peers, stream) = (unproven_of(rank), device.own_stream());
    let cell = |owner, index: usize| memory.at(owner, Region::Control, index * CELL_BYTES);
    let mut cells = vec![[0; CELL_BYTES]; 2 * mapped.len()];
    let bytes = size_of_val(&cells[..]);
    assert!(bytes <= memory.layout().region_bytes(Region::Control));
    // SAFETY: for every copy here, the cells lie in control regions, which are mapped and unused.
    let copy = |to, from, bytes| unsafe { device.copy(to, from, bytes, stream) };
    let on_host = |cells: &mut [[u8; CELL_BYTES]]| cells.as_mut_ptr().expose_provenance() as u64;

    let ours = cell(rank, 2 * rank);
    cells[0] = pattern(rank);
    let written = copy(ours, on_host(&mut cells), CELL_BYTES).and_then(|()| {
        peers.without(lost).iter().try_for_each(|to| copy(cell(to, 2 * rank), ours, CELL_BYTES))
    });
    membership.all_ok(SETUP, written)?;
    let read = |peer| copy(cell(rank, 2 * peer + 1), cell(peer, 2 * peer), CELL_BYTES);
    let failed = peers.iter().try_for_each(read).and_then(|()| {
        copy(on_host(&mut cells), cell(rank, 0), bytes)?;
        Ok(peers.filter(|peer| cells[2 * peer..][..2] != [pattern(peer); 2]))
    });
    let failed = membership.all_gather(SETUP, failed)?.or(RankSet::default());
    cells.fill([0; _]);
    membership.all_ok(SETUP, copy(cell(rank, 0), on_host(&mut cells), bytes))?;

    if !failed[rank].is_empty() {
        let label = membership.control.label();
        tracing::warn!(
            "{} has mapped {}, but a trial copy was lost or corrupted, so they will be proxied: \
             turn off the IOMMU or PCIe's ACS",
            label.rank(rank),
            label.ranks(&failed[rank].to_vec())
        );
    }
    Ok(mutual(&Vec::from_iter(mapped.iter().zip(failed).map(|(all, bad)| all.without(bad)))))
}
