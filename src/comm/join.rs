//! A newcomer's side of joining a running job. The job's side is in `reconfigure.rs`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::communicator::{Communicator, LocalConfig};
use super::config::EpochConfig;
use super::connect::peer_info::{PROTOCOL, backend_name};
use super::connect::{peer_info, status_page};
use super::recovery_state::RecoveryState;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result, check_rank};
use crate::bootstrap::{AddressBook, JoinListener, UniqueId};
use crate::device::{Backend, Device};
use crate::membership::View;
use crate::memory::{PersistentMemory, Region};

/// What each of the job's ranks tells a newcomer.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinInfo {
    /// The job's current epoch and ranks.
    view: View,
    /// The ranks of the next epoch.
    members: RankSet,
    config: EpochConfig,
    backend: String,
}

impl JoinInfo {
    pub fn new(
        view: View,
        members: RankSet,
        config: &EpochConfig,
        persistent: &PersistentMemory,
    ) -> Self {
        Self {
            view,
            members,
            config: config.clone(),
            backend: backend_name(persistent.device.description()).into(),
        }
    }

    /// Checks what the job's ranks have sent, and merges it: the first rank's info, with each
    /// rank's own routes, and with the newcomer's pipeline `peers`. By default those are the ranks
    /// that have declared the newcomer.
    fn merge(
        listener: &JoinListener<(u32, Value)>,
        rank: usize,
        peers: Option<&[usize]>,
        device: &dyn Device,
    ) -> Result<Self> {
        let mismatch = |setting: &str, ours: String, peer: usize, theirs: String| {
            Err(Error::from(ErrorKind::ConfigMismatch {
                setting: setting.into(),
                ours,
                peer,
                theirs,
            }))
        };
        let mut merged: Option<Self> = None;
        for &(peer, (version, ref payload)) in &listener.payloads {
            if version != PROTOCOL {
                return mismatch(
                    "the protocol version",
                    PROTOCOL.to_string(),
                    peer,
                    version.to_string(),
                );
            }
            let theirs: Self = peer_info::read(payload)?;
            let backend = backend_name(device.description());
            if theirs.backend != backend {
                return mismatch("the back end", backend.into(), peer, theirs.backend);
            }
            if listener.rank != rank {
                let theirs = listener.rank.to_string();
                return mismatch("the newcomer's rank", rank.to_string(), peer, theirs);
            }
            let routes = theirs.config.rank_routes[peer].clone();
            merged.get_or_insert(theirs).config.rank_routes[peer] = routes;
        }
        let mut merged = merged.ok_or_else(|| Error::system("join a job", "it has no rank"))?;
        let Self { view, members, config, .. } = &mut merged;
        let (capacity, others) = (config.rank_routes.len(), members.and(view.members));
        let declared =
            others.filter(|peer| config.rank_routes[peer].p2p_peers.wanted.contains(rank)).to_vec();
        let peers = peers.unwrap_or(&declared);
        peers.iter().try_for_each(|&peer| check_rank(peer, capacity))?;
        let routes = &mut config.rank_routes[rank];
        if config.shared_config.sizes.slots.max_inflight > 0 {
            routes.p2p_peers = routes.p2p_peers.clone().grown_for(peers, (capacity - 1).min(2))?;
            routes.p2p_peers.reserve_for(RankSet::all(capacity).without(*members));
        }
        Ok(merged)
    }
}

/// Waits at `id` until a job admits this rank, and sets up the next epoch with it.
pub(crate) fn join(
    (rank, id): (usize, &UniqueId),
    peers: Result<Option<&[usize]>>,
    local_config: LocalConfig,
    backend: impl Backend,
) -> Result<Communicator> {
    // Whatever can fail locally does so here, before the job stops to admit this rank.
    let (peers, device) = (peers?, backend.open()?.0);
    let listener = JoinListener::receive(id, Deadline::after(local_config.timeout))?;
    let prepared = JoinInfo::merge(&listener, rank, peers, &*device).and_then(|join_info| {
        let layout = join_info.config.layout(rank, join_info.members);
        // The other ranks may still hold the heap and the pipeline region of the rank that this one
        // replaces, on this GPU.
        let inherited = layout.region_bytes(Region::Heap) + layout.region_bytes(Region::Pipeline);
        device.check_available(layout.device_bytes() - inherited)?;
        let status = status_page(&layout, local_config.timeout)?;
        Ok((PersistentMemory::new(device, rank, layout)?, join_info, status))
    });
    let token = listener.token.clone();
    let ((persistent, join_info, (status, status_file)), connections) = listener
        .answer(prepared.map_err(|error| error.on(rank)), Deadline::after(local_config.timeout))?;
    let recovery = RecoveryState::new(
        join_info.config.clone(),
        AddressBook { rank, host_infos: Vec::new(), token },
    );
    let comm = Communicator::new(persistent, local_config, recovery, join_info.view, connections)?;
    let membership = comm.control().begin_next_epoch(join_info.members, Vec::new(), status);
    comm.attempt_epoch(
        &mut comm.recovery.lock(),
        membership,
        status_file,
        Ok(Some(join_info.config)),
    )?;
    Ok(comm)
}
