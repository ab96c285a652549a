//! Mapping physical memory at the regions' reserved addresses, on all ranks together, and unmapping
//! it.

use std::os::fd::{AsFd, OwnedFd};

use crate::base::{Error, ErrorContext, Result};
use crate::bootstrap::random;
use crate::bootstrap::wire::MAX_DESCRIPTORS;
use crate::device::Pages;
use crate::membership::Membership;
use crate::memory::{EpochMemory, Piece, Region};

pub(crate) fn missing_descriptor(peer: usize) -> Error {
    Error::system(format!("map rank {peer}'s memory"), "its descriptor did not arrive")
}

/// Allocates this rank's pieces and maps those of its mapped peers, replacing any pages that are
/// there. `pieces` is indexed by rank slot. Symmetric tensors keep their values. This is
/// collective.
pub(crate) fn allocate_and_map(
    memory: &EpochMemory,
    membership: &Membership,
    call: &str,
    pieces: &[Vec<Piece>],
) -> Result<()> {
    let (rank, mapped) = (memory.rank, memory.layout().mapped);
    // Unmap the peers' pieces first, so that old pages are freed as soon as their owner releases
    // them.
    release(memory, pieces.iter().enumerate().filter(|(owner, _)| *owner != rank));
    membership.all_ok(call, Ok(()))?;
    // The pieces go in rounds, so that few descriptors are open at once.
    let rounds =
        pieces.iter().map(|pieces| pieces.len().div_ceil(MAX_DESCRIPTORS)).max().unwrap_or(0);
    for round in 0..rounds {
        let batch =
            |rank: usize| pieces[rank].iter().skip(round * MAX_DESCRIPTORS).take(MAX_DESCRIPTORS);
        let files: Vec<OwnedFd> = membership
            .all_ok(call, batch(rank).map(|piece| replace_pages(memory, piece)).collect())?;

        let is_shared = |piece: &Piece| memory.layout().shares(piece.region);
        let shared = || files.iter().zip(batch(rank)).filter(|(_, piece)| is_shared(piece));
        let mut outcome = Ok(());
        membership.pass_descriptors(
            call,
            mapped,
            |_| shared().map(|it| it.0.as_fd()).collect(),
            |peer, files| {
                let mut files = files.into_iter();
                let import = |piece: &Piece| {
                    let file = files.next().ok_or_else(|| missing_descriptor(peer))?;
                    memory.pages(peer, piece.region)?.import(piece.bytes.clone(), file)
                };
                if outcome.is_ok() {
                    outcome = batch(peer).filter(|piece| is_shared(piece)).try_for_each(import);
                }
            },
        )?;
        membership.all_ok(call, outcome)?;
    }
    Ok(())
}

/// Gives one of this rank's pieces new pages, copies its symmetric tensors over, and returns the
/// pages' descriptor. A rank that still maps the old pages can no longer write to this one.
fn replace_pages(memory: &EpochMemory, piece: &Piece) -> Result<OwnedFd> {
    let (device, pages, range) =
        (&memory.device, memory.pages(memory.rank, piece.region)?, piece.bytes.clone());
    let _paging = memory.persistent.paging.write();
    let live =
        if piece.region == Region::Heap { memory.persistent.heap.live() } else { Vec::new() };
    let inside =
        live.iter().map(|used| used.bytes.start.max(range.start)..used.bytes.end.min(range.end));
    let inside: Vec<_> = inside.filter(|used| !used.is_empty()).collect();
    let create = |pages: &dyn Pages, range| match piece.on_host {
        true => pages.create_on_host(range),
        false => pages.create(range),
    };
    if inside.is_empty() {
        pages.release(range.clone());
        return create(pages, range);
    }
    let fresh = device.reserve(range.len(), u128::from_ne_bytes(random()?), true)?;
    let file = create(&*fresh.pages, 0..range.len())?;
    for used in inside {
        let (to, from) = (
            fresh.address + (used.start - range.start) as u64,
            memory.at(memory.rank, Region::Heap, used.start),
        );
        // SAFETY: both are mapped, since a piece with a tensor in it always is.
        unsafe { device.copy(to, from, used.len(), device.own_stream()) }?;
    }
    let copy = file.try_clone().context("keep a descriptor")?;
    pages.release(range.clone());
    pages.import(range, copy).map(|()| file)
}

/// Unmaps each listed rank's pieces on this rank. Their memory is freed once all ranks have done
/// so.
pub(crate) fn release<'a>(
    memory: &EpochMemory,
    pieces: impl Iterator<Item = (usize, &'a Vec<Piece>)>,
) {
    for (rank, pieces) in pieces {
        for piece in pieces {
            if let Ok(pages) = memory.pages(rank, piece.region) {
                pages.release(piece.bytes.clone());
            }
        }
    }
}
