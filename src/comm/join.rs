//! A newcomer's side of joining a running job. The job's side is in `reconfigure.rs`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::communicator::{Communicator, LocalConfig};
use super::config::EpochConfig;
use super::connect::peer_info::backend_name;
use super::connect::{peer_info, status_page};
use super::recovery_state::RecoveryState;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result, check_rank};
use crate::bootstrap::{AddressBook, JoinListener, UniqueId};
use crate::device::{Backend, Device};
use crate::membership::{JobControl, View};
use crate::memory::{Allocation, PersistentMemory, Region, StatusPage};
use crate::protocol;

/// What each of a buffer's ranks tells one that joins.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinInfo {
    /// The buffer's current epoch and ranks.
    pub view: View,
    /// The ranks of the next epoch.
    pub members: RankSet,
    pub config: EpochConfig,
    pub backend: String,
    /// The sender's rank, and its own settings.
    pub rank: usize,
    pub local_config: LocalConfig,
    /// The sender's symmetric tensors, for spares that have no other rank to learn them from.
    pub allocations: Vec<Allocation>,
}

fn mismatch(setting: &str, ours: impl ToString, peer: usize, theirs: impl ToString) -> Error {
    let (setting, ours, theirs) = (setting.into(), ours.to_string(), theirs.to_string());
    ErrorKind::ConfigMismatch { setting, ours, peer, theirs }.into()
}

impl Communicator {
    pub fn join_info(&self, view: View, members: RankSet, config: &EpochConfig) -> JoinInfo {
        JoinInfo {
            view,
            members,
            config: config.clone(),
            backend: backend_name(self.persistent.device.description()).into(),
            rank: self.rank(),
            local_config: self.local_config.lock().clone(),
            allocations: self.persistent.heap.live(),
        }
    }
}

impl JoinInfo {
    /// The first rank's info, with each rank's own routes.
    pub fn merge(all: impl IntoIterator<Item = Self>) -> Result<Self> {
        let merged = all.into_iter().reduce(|mut merged, Self { rank, config, .. }| {
            merged.config.rank_routes[rank] = config.rank_routes[rank].clone();
            merged
        });
        merged.ok_or_else(|| Error::system("join a job", "it has no rank"))
    }

    /// The ranks that stay, and have declared `rank` as a pipeline peer.
    pub fn declaring(&self, rank: usize) -> RankSet {
        let stays = self.members.and(self.view.members);
        stays.filter(|peer| self.config.rank_routes[peer].p2p_peers.wanted.contains(rank))
    }

    /// Gives the rank that joins its pipeline `peers`, and makes its memory and its status page.
    pub(super) fn prepare(
        &mut self,
        (rank, peers): (usize, &[usize]),
        device: Arc<dyn Device>,
        local_config: &LocalConfig,
    ) -> Result<(PersistentMemory, (StatusPage, OwnedFd))> {
        let (backend, config) = (backend_name(device.description()), &mut self.config);
        if self.backend != backend {
            return Err(mismatch("the back end", backend, self.rank, &self.backend));
        }
        let capacity = config.rank_routes.len();
        peers.iter().try_for_each(|&peer| check_rank(peer, capacity))?;
        let routes = &mut config.rank_routes[rank];
        if config.shared_config.sizes.slots.max_inflight > 0 {
            routes.p2p_peers = routes.p2p_peers.clone().grown_for(peers, (capacity - 1).min(2))?;
            routes.p2p_peers.reserve_for(RankSet::all(capacity).without(self.members));
        }
        let layout = config.layout(rank, self.members);
        // The other ranks may still hold the heap and the pipeline region of the rank that this one
        // replaces, on this GPU.
        let inherited = layout.region_bytes(Region::Heap) + layout.region_bytes(Region::Pipeline);
        device.check_available(layout.device_bytes() - inherited)?;
        let status = status_page(&layout, local_config.timeout)?;
        Ok((PersistentMemory::new(device, rank, layout)?, status))
    }
}

/// Checks and merges what the job's ranks have sent to a newcomer.
fn read_invitations(listener: &JoinListener<(u32, Value)>, rank: usize) -> Result<JoinInfo> {
    let read = |&(peer, (version, ref payload)): &(usize, (u32, Value))| {
        if version != protocol::VERSION {
            return Err(mismatch("the protocol version", protocol::VERSION, peer, version));
        }
        if listener.rank != rank {
            return Err(mismatch("the newcomer's rank", rank, peer, listener.rank));
        }
        peer_info::read(payload)
    };
    JoinInfo::merge(listener.payloads.iter().map(read).collect::<Result<Vec<_>>>()?)
}

/// Waits at `id` until a job admits this rank, and sets up the next epoch with it. By default its
/// pipeline `peers` are the ranks that have declared it.
pub(crate) fn join(
    (rank, id): (usize, &UniqueId),
    peers: Result<Option<&[usize]>>,
    local_config: LocalConfig,
    backend: impl Backend,
) -> Result<Arc<Communicator>> {
    // Whatever can fail locally does so here, before the job stops to admit this rank.
    let (peers, device, timeout) = (peers?, backend.open()?.0, local_config.timeout);
    let listener = JoinListener::receive(id, Deadline::after(timeout))?;
    let token = listener.token.clone();
    let prepared = read_invitations(&listener, rank).and_then(|mut join_info| {
        let declaring = join_info.declaring(rank).to_vec();
        let memory =
            join_info.prepare((rank, peers.unwrap_or(&declaring)), device, &local_config)?;
        Ok((memory, join_info, JobControl::alone(token.clone(), timeout)?))
    });
    let (
        ((persistent, (status, status_file)), JoinInfo { view, members, config, .. }, job),
        connections,
    ) = listener.answer(prepared.map_err(|error| error.on(rank)), Deadline::after(timeout))?;
    let recovery =
        RecoveryState::new(config.clone(), AddressBook { rank, host_infos: Vec::new(), token });
    let comm =
        Communicator::new((persistent, local_config), recovery, (job, view, members), connections);
    comm.lacks_state.store(true, Relaxed);
    let membership = comm.control().begin_next_epoch(members, Vec::new(), status);
    comm.attempt_epoch(&mut comm.recovery.lock(), membership, status_file, Ok(Some(config)))?;
    Ok(comm)
}
