//! From one epoch to the next, after a failure or for a change.
//!
//! Each surviving rank calls `Communicator::recover`, which takes these steps:
//! 1. **End the epoch** on all ranks, if no error has yet (`BufferControl::end_epoch`).
//! 2. **Quiesce** (`quiesce_epoch`). Refuse new calls, wait for running calls and kernels, and note
//!    how much had completed.
//! 3. **Agree on the ranks** of the next epoch (`BufferControl::agree_on_view`).
//! 4. **Prepare** (`prepare`). Exchange the completed counts, choose the configuration, copy the
//!    undelivered messages out of the old memory, and free that memory.
//! 5. **Build** (`EpochBuilder::build`). Allocate, map and connect, rewrite the state that
//!    kernels and graphs read (`EpochMemory::initialise`), and send the undelivered messages again.
//! 6. **Install** (`Membership::install`). All ranks confirm that they have built the epoch.
//! 7. **Commit** (`commit`). Hand the epoch to callers.
//!
//! Steps 4 to 7 are one *attempt* (`attempt_epoch`). If another rank is lost during an attempt, the
//! recovery goes back to step 3. A change (`reconfigure.rs`) and a newcomer (`join.rs`) know the
//! next epoch's ranks beforehand, and so make an attempt without step 3. The job's recovery takes
//! the same steps for each buffer, through `replace.rs`.
//!
//! Two rules make this safe:
//! - Everything that peers write to is allocated anew, with new links, so no late write of an old
//!   epoch can land in a later one. Only the heap keeps its pages, and only if the ranks are the
//!   same. The progress page stays too, but there a late write can only wake a receive early.
//! - An attempt may fail on this rank at any step, and yet be installed on others. So a rank keeps
//!   its counts, its undelivered messages and the configurations that it has tried, in
//!   `RecoveryState`, until it has installed an epoch itself.

use rustix_futex_sync::MutexGuard;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::communicator::{Communicator, EpochInfo};
use super::config::EpochConfig;
use super::connect::epoch_builder::{EpochBuilder, PendingEpoch};
use super::connect::{MIN_SETUP_TIMEOUT, SETUP, status_page};
use super::recovery_state::{RecoveryState, Teardown};
use super::redeliver::CompletedCounts;
use super::report::Epoch;
use crate::base::{ByRank, Deadline, Error, ErrorKind, RankSet, Result};
use crate::bootstrap::HostInfo;
use crate::membership::Membership;
use crate::memory::{Allocation, DATA_REGIONS};

/// What a rank tells all others at the start of an attempt.
#[derive(Serialize, Deserialize)]
struct RecoveryHello {
    /// The rank is making a change or joining, and not recovering.
    is_change: bool,
    /// The number of the last epoch that it knows to be installed.
    installed: u64,
    /// Its caller has asked to drop undelivered messages, which a newcomer has no way to.
    discards: bool,
    /// What it had completed. It is `None` on a newcomer.
    counts: Option<CompletedCounts>,
    /// Its symmetric tensors.
    allocations: Vec<Allocation>,
}

/// What `prepare` has found out for the rest of an attempt.
struct Prepared {
    config: EpochConfig,
    /// Each rank's completed counts, indexed by rank slot.
    all_counts: Vec<Option<CompletedCounts>>,
    /// All ranks' symmetric tensors, which a newcomer can adopt.
    adoptable: Vec<Allocation>,
    keeps_heap: bool,
}

/// Whether the error means that a rank or a link was lost, or that the attempt was interrupted.
/// Another attempt, among the ranks that are left, may then succeed.
pub(crate) fn is_membership_error(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        PeerLost { .. }
            | PeerLeft { .. }
            | PeerUnreachable { .. }
            | LinkFailed { .. }
            | EpochEnded
            | Evicted
            | Aborted
    )
}

impl Communicator {
    /// Ends the epoch, and installs the next with the ranks that can go on.
    pub fn recover(&self) -> Result<Epoch> {
        let epoch = self.attempt_until_installed(&mut *self.begin_recovery()?)?;
        self.control().meter.add_recovery();
        Ok(epoch)
    }

    /// Step 1.
    pub(super) fn begin_recovery(&self) -> Result<MutexGuard<'_, RecoveryState>> {
        let recovery = self.recovery.lock();
        self.check_open()?;
        if self.epoch_state().is_ok_and(|epoch_state| epoch_state.p2p.num_held_slots() > 0) {
            return Err(Error::invalid("a named slot is held: drop it before recover"));
        }
        self.control().end_epoch(true);
        Ok(recovery)
    }

    /// Step 3. Also gives the descriptor of the new epoch's status page.
    pub(super) fn agree_on_view(&self, timeout: Duration) -> Result<(Membership, OwnedFd)> {
        let (status, file) = status_page(&self.persistent.layout(), self.timeout())?;
        Ok((self.control().agree_on_view(status, Deadline::after(timeout))?, file))
    }

    /// Steps 2 to 7: makes attempts with whichever ranks can go on, until one is installed, one
    /// fails for a reason other than membership, or time runs out.
    pub fn attempt_until_installed(&self, recovery: &mut RecoveryState) -> Result<Epoch> {
        self.quiesce_epoch(recovery)?;
        // A rank that has just fallen silent is dropped only after the whole silence limit.
        let timeout = self.timeout().saturating_add(recovery.config.shared_config.silence_limit);
        let deadline = Deadline::after(timeout.max(MIN_SETUP_TIMEOUT));
        loop {
            let (membership, file) = self.agree_on_view(timeout)?;
            match self.attempt_epoch(recovery, membership, file, Ok(None)) {
                Err(error) if is_membership_error(&error) && deadline.remaining().is_some() => {
                    let rank = self.control().label().rank(self.rank());
                    tracing::info!(%error, "{rank} begins its recovery again");
                }
                outcome => return outcome,
            }
        }
    }

    /// Step 2: waits until no call and no kernel uses the ended epoch, and notes what it had
    /// completed. After a timeout it can be called again, and continues where it stopped.
    pub fn quiesce_epoch(&self, recovery: &mut RecoveryState) -> Result<()> {
        self.control().disarm_trap();
        if let Ok(epoch_state) = self.epoch_state() {
            let error = epoch_state.runtime.membership.fail(ErrorKind::EpochEnded.into());
            recovery.teardown = self
                .set_epoch_state(Err(error))
                .map_or(Teardown::InUse(epoch_state), Teardown::InUse);
        }
        let deadline = Deadline::after(self.timeout().max(MIN_SETUP_TIMEOUT));
        let busy = |what: &str| {
            let (call, waited) = (format!("ending the epoch's {what}"), deadline.limit);
            Error::from(ErrorKind::Unresponsive { call, peer: self.rank(), waited })
        };
        loop {
            match std::mem::replace(&mut recovery.teardown, Teardown::Undelivered(Vec::new())) {
                Teardown::InUse(epoch_state) => {
                    recovery.teardown =
                        Arc::try_unwrap(epoch_state).map_or_else(Teardown::InUse, |epoch_state| {
                            epoch_state.workers.stop();
                            Teardown::Stopping(Box::new(epoch_state))
                        });
                    if let Teardown::InUse(_) = recovery.teardown {
                        deadline.remaining().ok_or_else(|| busy("calls"))?;
                        std::thread::sleep(Duration::from_micros(100));
                    }
                }
                Teardown::Stopping(epoch) => {
                    let stopped = match self.persistent.device.quiesce(deadline.limit) {
                        Ok(true) => self.persistent.pause_kernels(true),
                        other => other.and(Err(busy("kernels, and all other work on its GPU,"))),
                    };
                    if stopped.is_err() {
                        recovery.teardown = Teardown::Stopping(epoch);
                        return stopped;
                    }
                    epoch.runtime.memory.is_idle.store(true, Relaxed);
                    self.call_history.close_epoch(&self.persistent.progress);
                    self.control().meter.end_epoch();
                    recovery.config.slot_config = epoch.p2p.slot_config();
                    recovery.counts = Some(epoch.completed_counts());
                    recovery.teardown = Teardown::Stopped(epoch);
                }
                quiesced => {
                    recovery.teardown = quiesced;
                    return Ok(());
                }
            }
        }
    }

    /// On a rank that a change removes: frees all memory but its own heap, and leaves the job.
    pub fn leave(&self, recovery: &mut RecoveryState) -> Result<()> {
        let (rank, quiesced) = (self.rank(), self.quiesce_epoch(recovery));
        if quiesced.is_ok() {
            recovery.teardown = Teardown::Undelivered(Vec::new());
            for peer in (0..recovery.config.rank_routes.len()).filter(|&peer| peer != rank) {
                DATA_REGIONS.into_iter().for_each(|region| self.persistent.discard(peer, region));
            }
            self.persistent.release_epoch_memory(RankSet::of(rank));
        }
        self.control().leave();
        self.set_epoch_state(Err(Error::from(ErrorKind::Inactive { peer: rank }).on(rank)));
        quiesced
    }

    /// Steps 4 to 7, for the epoch that `membership` has entered. `request` is the new
    /// configuration in a change or a join, and `None` in a recovery. If it is an error, the
    /// attempt fails on all ranks.
    pub fn attempt_epoch(
        &self,
        recovery: &mut RecoveryState,
        membership: Membership,
        status_file: OwnedFd,
        request: Result<Option<EpochConfig>>,
    ) -> Result<Epoch> {
        let view = membership.view();
        self.call_history.log.begin_epoch(view.epoch);
        let built = self.build_and_install(recovery, &membership, status_file, request);
        let mut built = built.map_err(|error| {
            // A rank's death can first show as another error, such as a refused connection. This
            // exchange needs every rank, so it ends the epoch with the death if there was one. Only
            // otherwise does `error` stand.
            let _ = membership.all_gather::<serde_json::Value>(SETUP, Err(error.clone()));
            let error = membership.fail(error);
            // Stop the kernels that the attempt has launched.
            let _ = self
                .persistent
                .pause_kernels(true)
                .and(self.persistent.device.quiesce(MIN_SETUP_TIMEOUT));
            self.call_history.close_epoch(&self.persistent.progress);
            error
        })?;
        let (before, queues) = (recovery.reported_members, std::mem::take(&mut built.queues));
        // A spare that finds no entry, or an older one, asks the other ranks.
        let _ = self.list(&built.config);
        self.control().acknowledge(before.without(view.members));
        self.commit(recovery, built);
        Ok(Epoch {
            number: view.epoch,
            active: view.members.to_vec(),
            lost: before.without(view.members).to_vec(),
            joined: view.members.without(before).to_vec(),
            queues,
        })
    }

    /// Steps 4 to 6.
    fn build_and_install(
        &self,
        recovery: &mut RecoveryState,
        membership: &Membership,
        status_file: OwnedFd,
        request: Result<Option<EpochConfig>>,
    ) -> Result<PendingEpoch> {
        let Prepared { config, all_counts, adoptable, keeps_heap } =
            self.prepare(recovery, membership, request)?;
        let undelivered = match &recovery.teardown {
            Teardown::Undelivered(undelivered) if !recovery.discards => &undelivered[..],
            _ => &[],
        };
        let epoch_builder = EpochBuilder {
            comm: self,
            membership: membership.clone(),
            status_file,
            address_book: &recovery.address_book,
            keeps_heap,
        };
        let built = epoch_builder.build(config, &all_counts, undelivered)?;
        if recovery.discards {
            built.epoch_state.windows.unmatched.lock().clear();
        }
        recovery.attempted.push((membership.view().epoch, built.config.clone()));
        membership.install(SETUP)?;
        let is_newcomer = recovery.counts.is_none();
        if is_newcomer {
            self.persistent.heap.inherit(adoptable);
        }
        Ok(built)
    }

    /// Step 4: chooses the configuration, saves the undelivered messages, and frees the old memory.
    fn prepare(
        &self,
        recovery: &mut RecoveryState,
        membership: &Membership,
        request: Result<Option<EpochConfig>>,
    ) -> Result<Prepared> {
        let hello = request.as_ref().map_err(Error::clone).map(|request| RecoveryHello {
            is_change: request.is_some(),
            installed: self.control().installed().epoch,
            discards: recovery.discards,
            counts: recovery.counts.clone(),
            allocations: self.persistent.heap.live(),
        });
        let (hellos, request) = (membership.all_gather(SETUP, hello)?, request?);
        // A rank that is recovering interrupts the others' change.
        if hellos.values().any(|hello| hello.is_change != request.is_some()) {
            return Err(ErrorKind::EpochEnded.into());
        }
        recovery.discards = hellos.values().any(|hello| hello.discards);
        let installed = hellos.values().map(|hello| hello.installed);
        let config = request.unwrap_or_else(|| recovery.latest_config(installed));
        let adoptable = hellos.values().flat_map(|hello| hello.allocations.clone()).collect();

        let rank_slots = 0..config.rank_routes.len();
        let all_counts = ByRank::of(
            rank_slots.map(|rank_slot| Some(Ok(hellos.get(rank_slot)?.counts.clone()))),
        )?;
        let undelivered = match (&recovery.teardown, &recovery.counts) {
            (Teardown::Stopped(_), _) if recovery.discards => Ok(Some(Vec::new())),
            (Teardown::Stopped(epoch), Some(ours)) => {
                epoch.read_undelivered(ours, &all_counts, self.control().living()).map(Some)
            }
            _ => Ok(None),
        };
        // A sender reads its receivers' memory, so no rank may free any before all have read.
        if let Some(undelivered) = membership.all_ok(SETUP, undelivered)? {
            recovery.teardown = Teardown::Undelivered(undelivered);
        }
        let keeps_heap = self.persistent.release_epoch_memory(membership.view().members);
        recovery.address_book.host_infos = HostInfo::of_all(membership)?;
        Ok(Prepared { config, all_counts: all_counts.or(None), adoptable, keeps_heap })
    }

    /// Writes the buffer into this rank's inventory, for the spare that may replace it.
    pub fn list(&self, config: &EpochConfig) -> Result<()> {
        let view = self.control().installed();
        self.control().job.list(config.id, &self.join_info(view, view.members, config))
    }

    /// Step 7: hands an installed epoch to callers, and forgets the previous one.
    pub fn commit(&self, recovery: &mut RecoveryState, built: PendingEpoch) {
        let PendingEpoch { epoch_state, config, ranks, num_sms, .. } = built;
        *recovery = RecoveryState::new(config, recovery.address_book.clone());
        *self.persistent.layout() = epoch_state.runtime.memory.layout().clone();
        *self.epoch_info.lock() =
            EpochInfo { epoch: epoch_state.runtime.membership.view().epoch, ranks, num_sms };
        self.control().meter.begin_epoch(epoch_state.runtime.layout());
        self.set_epoch_state(Ok(epoch_state));
    }
}
