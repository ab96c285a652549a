//! GPUDirect through a neighbour's GPU, which NCCL calls PXN.
//!
//! Where each rail is a fabric of its own, a rank reaches most peers through a NIC that is far from
//! its GPU. It then keeps its inbox and staging for such a peer on the *home*: the GPU of this host
//! that is next to that NIC. Kernels cross NVLink to them, and the NIC crosses no PCIe root.

use std::os::fd::{AsFd, OwnedFd};

use super::SETUP;
use super::net_buffers::{NetBufferInfo, gpudirect_obstacle, register_gpudirect};
use super::pages::missing_descriptor;
use crate::base::{ByRank, RankSet, Result, env};
use crate::bootstrap::random;
use crate::membership::Membership;
use crate::memory::{EpochMemory, Region, ReservationName};
use crate::transport::verbs::connect::Fabric;

/// A block's descriptor, and its dma-buf if the driver offers one.
type Files = (OwnedFd, Option<OwnedFd>);
/// The name of a rank's network region, and its home for each rank slot.
type Homes = ByRank<(ReservationName, Vec<usize>)>;

/// Sets up GPUDirect in this way on all ranks, if it works on all. This is collective. The `readers`
/// map this rank's network region too.
///
/// A first epoch does so if some rank needs it. Later ones do as is `planned`, even when a home has
/// left, since the addresses of the named slots depend on it.
pub(super) fn connect(
    memory: &mut EpochMemory,
    membership: &Membership,
    fabric: &mut Fabric,
    (planned, readers): (Option<bool>, RankSet),
) -> Result<Option<NetBufferInfo>> {
    // A large buffer's collectives keep to their rails, and pools are not cut into blocks.
    if planned == Some(false) || memory.layout().sizes.is_large || memory.layout().has_pools() {
        return Ok(None);
    }
    let (rank, neighbours) = (memory.rank, memory.layout().mapped);
    let all_linked = fabric.direct_links[rank] == memory.layout().linked_proxied();
    let is_possible = || {
        let is_free = gpudirect_obstacle(memory, true, all_linked)?.is_none()
            && !env::is_off(["EBUF_PXN", "NCCL_PXN_DISABLE"])?;
        let is_host = memory.hosts.find(rank).0.len() == neighbours.len();
        let has_homes = planned.is_some() || fabric.has_homes(neighbours);
        Ok(is_free && is_host && has_homes && !memory.layout().on_host)
    };
    let all = membership.all_gather(SETUP, is_possible().map(|it| (it, fabric.is_near_gpu())))?;
    let is_needed = planned.is_some() || all.values().any(|&(_, is_near)| !is_near);
    if !is_needed || all.values().any(|&(is_possible, _)| !is_possible) {
        return Ok(None);
    }
    fabric.keep_one_port_between_rails();
    set_pxn(memory, true);
    let name = memory.reserve(rank, Region::Network, None);
    let homes = fabric.homes(neighbours);
    let homes = membership.all_gather(SETUP, name.map(|name| (name, homes)))?;
    let ours = map_blocks(memory, membership, &homes, readers)?.and_then(|dma_bufs| {
        let keys = register_gpudirect(memory, fabric, &dma_bufs)?;
        let network = Some((memory.at(rank, Region::Network, 0), homes[rank].0));
        Ok(NetBufferInfo { segment: 0, network, keys })
    });
    if membership.all_gather(SETUP, Ok(ours.is_ok()))?.values().all(|&works| works) {
        return ours.map(Some);
    }
    if let Err(error) = ours {
        let rank = membership.control.label().rank(rank);
        tracing::warn!(%error, "{rank} cannot use its neighbours' GPUs for their NICs");
    }
    set_pxn(memory, false);
    memory.ranks.iter_mut().for_each(|it| it.regions[Region::Network as usize] = None);
    memory.persistent.discard(rank, Region::Network);
    Ok(None)
}

fn set_pxn(memory: &mut EpochMemory, on: bool) {
    memory.layouts.iter_mut().for_each(|layout| (layout.gpudirect, layout.pxn) = (on, on));
}

/// Allocates the blocks whose home this rank is, and maps its own and its `readers`'. It gives the
/// dma-buf of each of its own. The inner error is this rank's alone.
fn map_blocks(
    memory: &mut EpochMemory,
    membership: &Membership,
    homes: &Homes,
    readers: RankSet,
) -> Result<Result<Vec<Option<OwnedFd>>>> {
    let rank = memory.rank;
    let mut reserve = |reader| memory.reserve(reader, Region::Network, Some(homes[reader].0));
    let mut outcome = readers.iter().try_for_each(|reader| reserve(reader).map(drop));
    let (memory, mut dma_bufs) = (&*memory, Vec::new());
    let users = memory.layout().mapped;
    // The blocks for one peer go together: each rank's comes from its home, and goes to its readers.
    for peer in 0..memory.layouts.len() {
        let block_of = |user: usize| memory.layouts[user].pxn_block(peer).map(|it| it.whole);
        let is_home = |home, user| block_of(user).is_some() && homes[user].1[peer] == home;
        let mut made: Vec<Option<Files>> = memory.layouts.iter().map(|_| None).collect();
        for user in users.filter(|user| is_home(rank, user)).iter() {
            let block = allocate(memory, block_of(user).map_or(0, |block| block.len()));
            outcome = outcome.and(block.map(|files| made[user] = Some(files)));
        }
        let mut ours = made[rank].take();
        membership.pass_descriptors(
            SETUP,
            users,
            |user| {
                let files =
                    made[user].iter().flat_map(|(file, dma_buf)| [file].into_iter().chain(dma_buf));
                files.map(AsFd::as_fd).collect()
            },
            |home, files| {
                let mut files = files.into_iter();
                if is_home(home, rank) {
                    ours = files.next().map(|file| (file, files.next()));
                }
            },
        )?;
        let import = |user: usize, file: Option<OwnedFd>| match block_of(user) {
            None => Ok(()),
            Some(block) => {
                let file = file.ok_or_else(|| missing_descriptor(user))?;
                memory.pages(user, Region::Network)?.import(block, file)
            }
        };
        let (file, dma_buf) = ours.unzip();
        membership.pass_descriptors(
            SETUP,
            users,
            |reader| file.iter().filter(|_| readers.contains(reader)).map(AsFd::as_fd).collect(),
            |user, mut files| {
                if outcome.is_ok() && readers.contains(user) {
                    outcome = import(user, files.pop());
                }
            },
        )?;
        outcome = outcome.and_then(|()| import(rank, file));
        dma_bufs.push(dma_buf.flatten());
    }
    Ok(outcome.map(|()| dma_bufs))
}

/// Memory on this rank's GPU, which only its descriptors keep alive.
fn allocate(memory: &EpochMemory, bytes: usize) -> Result<Files> {
    memory
        .device
        .reserve(bytes, u128::from_ne_bytes(random()?), true)?
        .pages
        .create_for_nics(0..bytes)
}
