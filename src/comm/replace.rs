//! A buffer's steps in the job's recovery, which repeats them itself if a rank is lost meanwhile.
//!
//! A buffer that gets no spare makes one attempt of an ordinary recovery (`recover_once`). One that
//! does is set up only once, with the spares:
//! 1. The survivors install a view without the lost ranks, and build nothing (`vacate`).
//! 2. They and the spares enter the view with both (`make_room`, `take_place`).
//! 3. Once all have, they make an attempt at that epoch (`complete`).

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::communicator::{Communicator, LocalConfig};
use super::config::EpochConfig;
use super::connect::{SETUP, status_page};
use super::join::JoinInfo;
use super::recovery_state::RecoveryState;
use super::report::Epoch;
use crate::base::{RankSet, Result};
use crate::device::Device;
use crate::membership::{JobControl, Membership};
use crate::memory::Allocation;

/// How long the GPU's work may take to end, before a buffer that is waiting counts as stuck.
const IDLE_TIMEOUT: Duration = Duration::from_millis(250);

/// An epoch with spares that this rank has entered, and has yet to set up.
pub(crate) struct Entered {
    pub comm: Arc<Communicator>,
    membership: Membership,
    status_file: OwnedFd,
    config: EpochConfig,
    /// If all ranks are spares: the symmetric tensors of the ranks that they replace.
    inherited_tensors: Option<Vec<Allocation>>,
}

impl Communicator {
    /// Whether the buffer has failed, lacks one of its ranks, or has a call that does not end.
    pub fn needs_recovery(&self) -> bool {
        let Ok(epoch_state) = self.epoch_state() else { return true };
        let (membership, control) = (&epoch_state.runtime.membership, self.control());
        epoch_state.await_calls_briefly();
        membership.check().is_err()
            || control.living() != membership.view().members
            || epoch_state.is_busy()
            || (control.is_waiting() && self.persistent.device.quiesce(IDLE_TIMEOUT) != Ok(true))
    }

    /// The ranks of the last epoch that the caller has been told of.
    pub fn reported_members(&self) -> RankSet {
        self.epoch_info.lock().ranks.keys().copied().collect()
    }

    /// `timeout` is the wait for the other ranks, which may still be at an earlier buffer.
    pub fn recover_once(&self, discards: bool, timeout: Duration) -> Result<Epoch> {
        let mut recovery = self.begin_recovery()?;
        recovery.discards |= discards;
        self.quiesce_epoch(&mut recovery)?;
        let (membership, status_file) = self.agree_on_view(timeout)?;
        self.attempt_epoch(&mut recovery, membership, status_file, Ok(None))
    }

    /// Step 1. Gives what the spares need to know, which will take the rank slots `joining`.
    pub fn vacate(&self, discards: bool, timeout: Duration, joining: RankSet) -> Result<JoinInfo> {
        let mut recovery = self.begin_recovery()?;
        recovery.discards |= discards;
        self.quiesce_epoch(&mut recovery)?;
        let (membership, _) = self.agree_on_view(timeout)?;
        let installed = membership.all_gather(SETUP, Ok(self.control().installed().epoch))?;
        let (view, mut config) =
            (membership.view(), recovery.latest_config(installed.values().copied()));
        config.members = config.members.and(view.members);
        recovery.attempted.push((view.epoch, config.clone()));
        membership.install(SETUP)?;
        recovery.forget_all_but(view.members);
        Ok(self.join_info(view, view.members.or(joining), &config))
    }

    /// Step 2 on a survivor, with what `vacate` gave.
    pub fn make_room(self: Arc<Self>, ours: JoinInfo) -> Result<Entered> {
        let (status, status_file) = status_page(&self.persistent.layout(), self.timeout())?;
        self.control().end_epoch(false);
        let membership = self.control().begin_next_epoch(ours.members, Vec::new(), status);
        Ok(Entered {
            comm: self,
            membership,
            status_file,
            config: ours.config,
            inherited_tensors: None,
        })
    }

    /// Step 2 on a spare, with all ranks' merged info. It has the pipeline peers of the rank that it
    /// replaces, except for survivors that have changed theirs.
    pub fn take_place(
        (job, rank): (&JobControl, usize),
        mut info: JoinInfo,
        local_config: LocalConfig,
        device: Arc<dyn Device>,
    ) -> Result<Entered> {
        let inherited = info.config.rank_routes[rank].p2p_peers.wanted.without(info.view.members);
        let peers = info.declaring(rank).or(inherited).to_vec();
        let (persistent, (status, status_file)) =
            info.prepare((rank, &peers), device, &local_config)?;
        let JoinInfo { view, members, config, allocations, .. } = info;
        let inherited_tensors = (view.members == members).then_some(allocations);
        let recovery =
            RecoveryState::new(config.clone(), job.address_book(rank, &config.job_ranks));
        let comm = Self::new(
            (persistent, local_config),
            recovery,
            (job.clone(), view, members),
            Vec::new(),
        );
        comm.lacks_state.store(true, Relaxed);
        let membership = comm.control().begin_next_epoch(members, Vec::new(), status);
        Ok(Entered { comm, membership, status_file, config, inherited_tensors })
    }
}

impl Entered {
    /// Step 3.
    pub fn complete(self) -> Result<Epoch> {
        let Self { comm, membership, status_file, config, inherited_tensors } = self;
        let mut recovery = comm.recovery.lock();
        comm.check_open()?;
        comm.control().republish();
        let epoch = comm.attempt_epoch(&mut recovery, membership, status_file, Ok(Some(config)))?;
        // Only now does the heap have pages.
        if let Some(tensors) = inherited_tensors {
            comm.persistent.heap.inherit(tensors);
            comm.list(&recovery.config)?;
        }
        Ok(epoch)
    }
}
