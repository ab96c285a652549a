//! The buffers through which a rank reaches its proxied peers: allocating them, registering them
//! with the NICs, and sharing them with the ranks of this host that use them.
//!
//! They are in the proxy segment, which is pinned CPU memory. With GPUDirect, the data goes in the
//! device's network region instead.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SETUP;
use super::pages::missing_descriptor;
use crate::base::{Error, Label, RankSet, Result, env};
use crate::bootstrap::random;
use crate::device::{Owner, Pinned, SharedMemory};
use crate::membership::Membership;
use crate::memory::{EpochMemory, Region, ReservationName};
use crate::transport::verbs::attach::RemoteKeys;
use crate::transport::verbs::connect::Fabric;
use crate::transport::verbs::nic::RegionToRegister;

const GPUDIRECT: &str = "EBUF_GPUDIRECT";

/// What the other ranks need to know to write into a rank's buffers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NetBufferInfo {
    /// The proxy segment's address in its owner's process.
    pub segment: u64,
    /// With GPUDirect, the network region's address and name.
    pub network: Option<(u64, ReservationName)>,
    pub keys: RemoteKeys,
}

/// Allocates this rank's buffers, and registers them with the NICs of `fabric`. `all_linked` says
/// that each proxied peer has a direct RDMA link to this rank. With `pxn`, the network region is
/// set up already.
///
/// The descriptors are the segment's and that of a network region made here. The inner error is
/// a NIC's refusal to register the segment.
pub(crate) fn allocate(
    memory: &mut EpochMemory,
    mut fabric: Option<&mut Fabric>,
    (all_linked, pxn): (bool, Option<NetBufferInfo>),
    label: &Label,
) -> Result<(Result<NetBufferInfo, String>, Vec<OwnedFd>)> {
    let rank = memory.rank;
    let mut gpudirect = pxn.map(|info| (info, None));
    if let Some(fabric) = fabric.as_mut().filter(|_| gpudirect.is_none()) {
        gpudirect = match gpudirect_obstacle(memory, fabric.is_near_gpu(), all_linked)? {
            Some(reason) => Err(reason.into()),
            None => allocate_gpudirect(memory, fabric).map_err(|error| error.to_string()),
        }
        .inspect_err(|reason| log_no_gpudirect(&label.rank(rank), reason))
        .ok();
    }
    if gpudirect.is_none() {
        memory.layouts[rank].gpudirect = false;
        memory.ranks[rank].regions[Region::Network as usize] = None;
        memory.persistent.discard(rank, Region::Network);
    }
    let layout = memory.layout().clone();
    if layout.proxy_bytes() == 0 {
        return Ok((Ok(NetBufferInfo::default()), Vec::new()));
    }
    let (segment, address, file) = memory.persistent.segment(layout.proxy_bytes())?;
    // `PersistentMemory` keeps the segment pinned, so this needs no owner.
    memory.ranks[rank].pinned_proxy = Some(Pinned { address, owner: Arc::new(()) });
    memory.ranks[rank].proxy = Some(segment.clone());
    let base = segment.address();
    Ok(match gpudirect {
        Some((info, network)) => (
            Ok(NetBufferInfo { segment: base, ..info }),
            [file].into_iter().chain(network).collect(),
        ),
        None => {
            let [inboxes, staging] = layout.data_spans();
            let to_register = RegionToRegister {
                peers: layout.proxied,
                base,
                inboxes,
                staging,
                dma_buf: None,
                owner: segment,
            };
            let keys =
                fabric.map_or(Ok(RemoteKeys::new()), |fabric| fabric.register(&[to_register]));
            (keys.map(|keys| NetBufferInfo { segment: base, network: None, keys }), vec![file])
        }
    })
}

/// The reason not to use GPUDirect, if there is one. An empty reason is not worth a warning.
pub(super) fn gpudirect_obstacle(
    memory: &EpochMemory,
    is_near: bool,
    all_linked: bool,
) -> Result<Option<&'static str>> {
    let words = [("auto", None), ("on", Some(true)), ("off", Some(false))];
    let always = match env::choice(GPUDIRECT, words)?.flatten() {
        Some(false) => return Ok(Some("EBUF_GPUDIRECT is off")),
        chosen => chosen.is_some(),
    };
    Ok(match () {
        _ if memory.layout().data_spans()[0].is_empty() => Some(""),
        _ if !always && memory.device.description().uuid.is_none() => Some(""),
        _ if memory.layout().on_host
            && memory.moe_hierarchical
            && memory.layout().sizes.slabs.batches > 0 =>
        {
            Some("without peer access, the ranks of its host could not read its MoE rows")
        }
        _ if !all_linked => Some("not every proxied peer has an RDMA link of its own"),
        _ if !always && !is_near => Some("the NIC is under another PCIe root than the GPU"),
        _ => None,
    })
}

fn log_no_gpudirect(rank: &str, reason: &str) {
    if !reason.is_empty() {
        tracing::warn!("{rank} has no GPUDirect, and goes through pinned host memory: {reason}");
    }
}

fn allocate_gpudirect(
    memory: &mut EpochMemory,
    fabric: &mut Fabric,
) -> Result<(NetBufferInfo, Option<OwnedFd>)> {
    let rank = memory.rank;
    memory.layouts[rank].gpudirect = true;
    let name = memory.reserve(rank, Region::Network, None)?;
    let (pages, whole) =
        (memory.pages(rank, Region::Network)?, 0..memory.layout().region_bytes(Region::Network));
    pages.release(whole.clone());
    let (file, dma_buf) = pages.create_for_nics(whole)?;
    let keys = register_gpudirect(memory, fabric, &[dma_buf])?;
    let network = Some((memory.at(rank, Region::Network, 0), name));
    Ok((NetBufferInfo { segment: 0, network, keys }, Some(file)))
}

/// Registers the network region with the NICs. `dma_bufs` has that of each rank slot's block under
/// PXN, and else that of the whole.
pub(super) fn register_gpudirect(
    memory: &EpochMemory,
    fabric: &mut Fabric,
    dma_bufs: &[Option<OwnedFd>],
) -> Result<RemoteKeys> {
    let (layout, region) =
        (memory.layout(), &memory.ranks[memory.rank].regions[Region::Network as usize]);
    let owner =
        region.as_ref().map_or_else(|| Arc::new(()) as Owner, |it| it.pages.clone() as Owner);
    let describe = |(index, dma_buf): (usize, _)| {
        let (peers, start, [inboxes, staging]) = match layout.pxn {
            false => (layout.proxied, 0, layout.data_spans()),
            true => {
                let block = layout.pxn_block(index)?;
                (RankSet::of(index), block.whole.start, [block.inboxes, 0..block.whole.len()])
            }
        };
        let (base, owner) = (memory.at(memory.rank, Region::Network, start), owner.clone());
        Some(RegionToRegister { peers, base, inboxes, staging, dma_buf, owner })
    };
    let dma_bufs = dma_bufs.iter().map(|file| file.as_ref().map(AsFd::as_fd));
    let regions = Vec::from_iter(dma_bufs.enumerate().filter_map(describe));
    let keys = fabric.register(&regions).map_err(|reason| {
        Error::unsupported(format!(
            "{reason}; that takes NVIDIA's open kernel module or nvidia-peermem"
        ))
    })?;
    verify_gpudirect(memory, fabric).map(|()| keys)
}

/// Has each NIC copy a word within the network region. Registration can succeed even though an
/// IOMMU or ACS then keeps the bytes from arriving.
fn verify_gpudirect(memory: &EpochMemory, fabric: &Fabric) -> Result<()> {
    for loopback in fabric.loopbacks() {
        let failed = |cause| Error::system("copy the device's memory by RDMA", cause);
        let loopback = loopback.map_err(failed)?;
        let [to, from] = loopback.words();
        let word = u64::from_ne_bytes(random()?);
        memory.persistent.write(from, &word.to_ne_bytes())?;
        loopback.copy_word().map_err(failed)?;
        if memory.persistent.read_word(to)? != word {
            return Err(Error::unsupported("a NIC's write did not arrive: see the IOMMU and ACS"));
        }
    }
    Ok(())
}

/// Maps the buffers of other ranks of this host. This is collective. The proxy writes into the
/// segments of the `unmapped` ranks. The MoE kernels read the segments and the network regions of
/// the `moe_readers`, whose kernels read this rank's in turn.
pub(crate) fn share(
    memory: &mut EpochMemory,
    membership: &Membership,
    (files, all): (&[OwnedFd], &[NetBufferInfo]),
    unmapped: RankSet,
    moe_readers: RankSet,
) -> Result<()> {
    let mut map_peer = |peer: usize, files: Vec<OwnedFd>| {
        let mut files = files.into_iter();
        let mut next = || files.next().ok_or_else(|| missing_descriptor(peer));
        let layout = memory.layouts[peer].clone();
        let segment = memory.ranks[peer]
            .proxy
            .insert(Arc::new(SharedMemory::map(next()?, layout.proxy_bytes())?));
        if moe_readers.contains(peer) {
            memory.ranks[peer].pinned_proxy = Some(memory.device.pin(segment)?);
            if let Some((_, name)) = all[peer].network.filter(|_| !layout.pxn) {
                memory.reserve(peer, Region::Network, Some(name))?;
                memory
                    .pages(peer, Region::Network)?
                    .import(0..layout.region_bytes(Region::Network), next()?)?;
            }
        }
        Ok(())
    };
    let mut outcome = Ok(());
    membership.pass_descriptors(
        SETUP,
        unmapped.or(moe_readers),
        |_| files.iter().map(AsFd::as_fd).collect(),
        |peer, files| {
            if outcome.is_ok() {
                outcome = map_peer(peer, files);
            }
        },
    )?;
    membership.all_ok(SETUP, outcome)
}
