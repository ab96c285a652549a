//! Finding the peers that can be mapped, allocating this rank's regions, and mapping the peers'.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::network::Network;
use super::pages::{allocate_and_map, missing_descriptor};
use super::{SETUP, peer_access};
use crate::base::{Error, RankSet, Result, env};
use crate::comm::communicator::LocalConfig;
use crate::device::SharedMemory;
use crate::membership::Membership;
use crate::memory::{DATA_REGIONS, EpochMemory, ProgressPage, Region, ReservationName, StatusPage};
use crate::transport::{Transport, mutual};

/// Each rank slot's mapped peers. If some GPUs of a first epoch lack peer access, this tries again
/// with host memory, and sets `on_host` in the layouts if all pairs of each host can map that.
pub(crate) fn find_mapped(
    memory: &mut EpochMemory,
    network: &Network<'_>,
    (status, local_config): (&OwnedFd, &LocalConfig),
    to_try: RankSet,
) -> Result<Vec<RankSet>> {
    let (rank, view, planned) = (memory.rank, network.membership.view(), memory.layout().on_host);
    let mut attempt = |on_host: bool| {
        memory.layouts.iter_mut().for_each(|layout| layout.on_host = on_host);
        let mut to_try = to_try.filter(|_| on_host || local_config.uses_peer_access);
        // A trial copy that failed may yet land, so the regions are made anew without that pair.
        loop {
            let mapped = map_control_regions(memory, network, status, to_try)?;
            let proven = peer_access::prove(memory, network, &mapped, local_config.lost_writes)?;
            if proven == mapped {
                return Ok::<_, Error>(mapped);
            }
            to_try = proven[rank];
        }
    };
    let is_whole = |mapped: &[RankSet]| {
        view.members.iter().all(|rank| mapped[rank] == network.local_ranks(rank))
    };
    let mapped = attempt(planned)?;
    if view.epoch > 0 || network.transport != Transport::Auto || is_whole(&mapped) {
        return Ok(mapped);
    }
    let (mapped, outcome) = match attempt(true)? {
        mapped if is_whole(&mapped) => (mapped, "the buffer is in pinned host memory"),
        _ => {
            (attempt(false)?, "they are proxied, since no pinned host memory can be mapped either")
        }
    };
    if view.members.first() == Some(rank) {
        let prefix = network.membership.control.label().prefix(rank);
        tracing::warn!("{prefix}some ranks of one host have no peer access, so {outcome}");
    }
    Ok(mapped)
}

/// Shares the status pages, the progress pages and the control regions among the ranks of this host,
/// and tries to map the control region of each peer in `to_try`. Returns each rank slot's mapped
/// peers: those with which it worked both ways.
///
/// Trying to map is the only test of peer access that also works when each rank sees only its own
/// GPU.
fn map_control_regions(
    memory: &mut EpochMemory,
    network: &Network<'_>,
    status: &OwnedFd,
    to_try: RankSet,
) -> Result<Vec<RankSet>> {
    let (rank, membership, whole) =
        (memory.rank, network.membership, 0..memory.layout().region_bytes(Region::Control));
    let local_ranks = network.local_ranks(rank);
    let is_trial = memory.layout().on_host && membership.view().epoch == 0;
    let control = match create_control_region(memory, membership) {
        Err(error) if is_trial => {
            tracing::warn!(%error, "{} has no host memory for kernels", membership.control.label().rank(rank));
            Ok(None)
        }
        control => control.map(Some),
    };
    let name = control.as_ref().map(|ours| Some(ours.as_ref()?.0)).map_err(Clone::clone);
    let names = membership.all_gather(SETUP, name)?;
    let Some((_, control)) = control?.filter(|_| names.values().all(Option::is_some)) else {
        return Ok(mutual(&vec![RankSet::default(); memory.layouts.len()]));
    };

    let (persistent, linked) = (memory.persistent.clone(), memory.layout().linked);
    let (label, mut mapped) = (membership.control.label(), Ok(Vec::new()));
    let mut try_map = |peer: usize, files: Vec<OwnedFd>| -> Result<bool> {
        let mut files = files.into_iter();
        let (status, control) =
            files.next().zip(files.next()).ok_or_else(|| missing_descriptor(peer))?;
        if let Some(file) = files.next() {
            let page = SharedMemory::map(file, memory.layouts[peer].progress_bytes())?;
            memory.ranks[peer].progress = Some(ProgressPage(Arc::new(page)));
        }
        let status = SharedMemory::map(status, memory.layouts[peer].status_bytes())?;
        memory.ranks[peer].status = Some(StatusPage(Arc::new(status)));
        if !to_try.contains(peer) {
            return Ok(false);
        }
        let reserved = memory.reserve(peer, Region::Control, names[peer]);
        match reserved
            .and_then(|_| memory.pages(peer, Region::Control)?.import(whole.clone(), control))
        {
            Ok(()) => Ok(true),
            Err(error) if error.is_about_open_files() => Err(error),
            Err(error) => {
                // Slurm's binding keeps a task from the GPUs of the others.
                let cure = env::text("SLURM_STEP_ID").map_or("", |_| ": try srun --gpu-bind=none");
                tracing::warn!(%error, "{} cannot be mapped{cure}", label.rank(peer));
                Ok(false)
            }
        }
    };
    membership.pass_descriptors(
        SETUP,
        local_ranks,
        |peer| {
            [status, &control]
                .into_iter()
                .chain(persistent.progress_file.iter().filter(|_| linked.contains(peer)))
                .map(AsFd::as_fd)
                .collect()
        },
        |peer, files| match (try_map(peer, files), &mut mapped) {
            (Ok(true), Ok(mapped)) => mapped.push(peer),
            (Err(error), _) => mapped = Err(error),
            _ => {}
        },
    )?;

    Ok(mutual(
        &membership.all_gather(SETUP, mapped.map(RankSet::from_iter))?.or(RankSet::default()),
    ))
}

fn create_control_region(
    memory: &mut EpochMemory,
    membership: &Membership,
) -> Result<(ReservationName, OwnedFd)> {
    if memory.pinned_status.is_none() {
        memory.pinned_status = Some(memory.device.pin(&membership.status.0)?);
    }
    let name = memory.reserve(memory.rank, Region::Control, None)?;
    let (pages, layout) = (memory.pages(memory.rank, Region::Control)?, memory.layout());
    let whole = 0..layout.region_bytes(Region::Control);
    Ok((name, if layout.on_host { pages.create_on_host(whole) } else { pages.create(whole) }?))
}

/// Allocates the data regions, whose layout depends on the routes, and maps those of the mapped
/// peers. The heap keeps its pages if `keeps_heap` is true on all ranks.
pub(crate) fn map_regions(
    memory: &mut EpochMemory,
    membership: &Membership,
    keeps_heap: bool,
) -> Result<()> {
    let (rank, layout, persistent) =
        (memory.rank, memory.layout().clone(), memory.persistent.clone());
    for peer in layout.active.and(layout.proxied).iter() {
        // The rank that this peer replaces may have been mapped.
        DATA_REGIONS.into_iter().for_each(|region| persistent.discard(peer, region));
    }
    let fresh = layout
        .pieces()
        .filter(|piece| !piece.on_host)
        .filter(|piece| piece.region != Region::Heap || membership.view().epoch == 0);
    let names =
        memory.device.check_available(fresh.map(|piece| piece.bytes.len()).sum()).and_then(|()| {
            DATA_REGIONS
                .into_iter()
                .map(|region| memory.reserve(rank, region, None))
                .collect::<Result<Vec<ReservationName>>>()
        });
    let all = membership.all_gather(SETUP, names.map(|names| (names, keeps_heap)))?;
    let reserve = |peer: usize| {
        let progress = memory.ranks[peer].progress.as_ref();
        memory.ranks[peer].pinned_progress =
            progress.map(|page| persistent.device.pin(&page.0)).transpose()?;
        let regions = DATA_REGIONS.into_iter().zip(&all[peer].0);
        let mut regions = regions.filter(|&(region, _)| layout.shares(region));
        regions.try_for_each(|(region, &name)| memory.reserve(peer, region, Some(name)).map(drop))
    };
    membership
        .all_ok(SETUP, layout.mapped.without(RankSet::of(rank)).iter().try_for_each(reserve))?;

    let keeps_heap = all.values().all(|(_, keeps_heap)| *keeps_heap);

    allocate_and_map(
        memory,
        membership,
        SETUP,
        &memory.pieces(|piece| piece.region != Region::Heap || !keeps_heap),
    )?;
    persistent.set_mapped_for(Some(layout.active));
    Ok(())
}
