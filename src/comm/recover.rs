//! From one epoch to the next, after a failure or for a change.
//!
//! All that peers write is allocated anew, with new links, so nothing of an old epoch can land in a
//! later one. An attempt may fail at any step, and may then have been installed on other ranks. So
//! a rank gives nothing up until it has installed one itself.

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

/// A rank's first word in an attempt.
#[derive(Serialize, Deserialize)]
struct RecoveryHello {
    is_change: bool,
    installed: u64,
    counts: Option<CompletedCounts>,
    allocations: Vec<Allocation>,
}

struct Prepared {
    config: EpochConfig,
    /// By place.
    all_counts: Vec<Option<CompletedCounts>>,
    /// What a newcomer can adopt.
    adoptable: Vec<Allocation>,
    keeps_heap: bool,
}

/// Whether the ranks that are left may fare better in another attempt.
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
    pub fn recover(&self) -> Result<Epoch> {
        let mut recovery = self.recovery.lock();
        self.check_open()?;
        if self.epoch_state().is_ok_and(|epoch_state| epoch_state.p2p.num_held_slots() > 0) {
            return Err(Error::invalid("a named slot is held: drop it before recover"));
        }
        self.control().end_epoch(true);
        self.attempt_until_installed(&mut recovery)
    }

    /// Makes attempts with whichever ranks can go on, until one is installed.
    pub fn attempt_until_installed(&self, recovery: &mut RecoveryState) -> Result<Epoch> {
        self.quiesce_epoch(recovery)?;
        // A rank that has just fallen silent gets its whole limit.
        let timeout = self.timeout().saturating_add(recovery.config.shared_config.silence_limit);
        let deadline = Deadline::after(timeout.max(MIN_SETUP_TIMEOUT));
        loop {
            let (status, file) = status_page(&self.persistent.layout(), self.timeout())?;
            let membership = self.control().agree_on_view(status, Deadline::after(timeout))?;
            match self.attempt_epoch(recovery, membership, file, Ok(None)) {
                Err(error) if is_membership_error(&error) && deadline.remaining().is_some() => {
                    tracing::info!(%error, "rank {} begins its recovery again", self.rank());
                }
                outcome => return outcome,
            }
        }
    }

    /// Brings the ended epoch to rest, and notes what it had completed.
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

    /// On a rank that leaves: lets go of all but its own heap, and of the job.
    pub fn leave(&self, recovery: &mut RecoveryState) -> Result<()> {
        let (rank, quiesced) = (self.rank(), self.quiesce_epoch(recovery));
        if quiesced.is_ok() {
            recovery.teardown = Teardown::Undelivered(Vec::new());
            for peer in (0..recovery.config.rank_routes.len()).filter(|&peer| peer != rank) {
                DATA_REGIONS.into_iter().for_each(|region| self.persistent.discard(peer, region));
            }
            self.persistent.vacate(RankSet::of(rank));
        }
        self.control().leave();
        self.set_epoch_state(Err(Error::from(ErrorKind::Inactive { peer: rank }).on(rank)));
        quiesced
    }

    /// Sets up the epoch that `membership` has entered. A change gives its terms as the `request`.
    pub fn attempt_epoch(
        &self,
        recovery: &mut RecoveryState,
        membership: Membership,
        status_file: OwnedFd,
        request: Result<Option<EpochConfig>>,
    ) -> Result<Epoch> {
        let view = membership.view();
        self.call_history.log.begin_epoch(view.epoch);
        let built = self.prepare(recovery, &membership, request).and_then(
            |Prepared { config, all_counts, adoptable, keeps_heap }| {
                let undelivered = if let Teardown::Undelivered(undelivered) = &recovery.teardown {
                    &undelivered[..]
                } else {
                    &[]
                };
                let epoch_builder = EpochBuilder {
                    comm: self,
                    membership: membership.clone(),
                    status_file,
                    address_book: &recovery.address_book,
                    keeps_heap,
                };
                let mut built = epoch_builder.build(config, &all_counts, undelivered)?;
                recovery.attempted.push((view.epoch, built.config.clone()));
                membership.install(SETUP)?;
                if recovery.counts.is_none() {
                    self.persistent.heap.inherit(adoptable);
                }
                let queues = std::mem::take(&mut built.queues);
                Ok((built, queues))
            },
        );
        let (built, queues) = built.map_err(|error| {
            // A death can show as another error first, such as a refused connection. So that stands
            // only once every rank has answered it.
            let _ = membership.all_gather::<serde_json::Value>(SETUP, Err(error.clone()));
            let error = membership.fail(error);
            let _ = self
                .persistent
                .pause_kernels(true)
                .and(self.persistent.device.quiesce(MIN_SETUP_TIMEOUT));
            self.call_history.close_epoch(&self.persistent.progress);
            error
        })?;
        let before = recovery.reported_members;
        self.commit(recovery, built);
        Ok(Epoch {
            number: view.epoch,
            active: view.members.to_vec(),
            lost: before.without(view.members).to_vec(),
            joined: view.members.without(before).to_vec(),
            queues,
        })
    }

    /// Settles the terms, saves what is undelivered, and frees the old memory.
    fn prepare(
        &self,
        recovery: &mut RecoveryState,
        membership: &Membership,
        request: Result<Option<EpochConfig>>,
    ) -> Result<Prepared> {
        let hello = request.as_ref().map_err(Error::clone).map(|request| RecoveryHello {
            is_change: request.is_some(),
            installed: self.control().installed().epoch,
            counts: recovery.counts.clone(),
            allocations: self.persistent.heap.live(),
        });
        let (hellos, request) = (membership.all_gather(SETUP, hello)?, request?);
        if hellos.values().any(|hello| hello.is_change != request.is_some()) {
            return Err(ErrorKind::EpochEnded.into());
        }
        // An attempt that any rank has installed stands for all.
        let latest = hellos.values().map(|hello| hello.installed).max();
        let installed_config = recovery
            .attempted
            .iter()
            .find(|(epoch, _)| Some(*epoch) == latest)
            .map(|(_, config)| config);
        let config =
            request.unwrap_or_else(|| installed_config.unwrap_or(&recovery.config).clone());
        let adoptable = hellos.values().flat_map(|hello| hello.allocations.clone()).collect();

        let rank_slots = 0..config.rank_routes.len();
        let all_counts = ByRank::of(
            rank_slots.map(|rank_slot| Some(Ok(hellos.get(rank_slot)?.counts.clone()))),
        )?;
        let undelivered = match (&recovery.teardown, &recovery.counts) {
            (Teardown::Stopped(epoch), Some(ours)) => {
                epoch.read_undelivered(ours, &all_counts, self.control().living()).map(Some)
            }
            _ => Ok(None),
        };
        // A sender reads its receivers' memory, so none may be freed before all have done so.
        if let Some(undelivered) = membership.all_ok(SETUP, undelivered)? {
            recovery.teardown = Teardown::Undelivered(undelivered);
        }
        let keeps_heap = self.persistent.vacate(membership.view().members);
        recovery.address_book.sites = HostInfo::of_all(membership)?;
        Ok(Prepared { config, all_counts: all_counts.or(None), adoptable, keeps_heap })
    }

    /// Hands the callers an epoch that is installed.
    pub fn commit(&self, recovery: &mut RecoveryState, built: PendingEpoch) {
        let PendingEpoch { epoch_state, config, ranks, num_sms, .. } = built;
        *recovery = RecoveryState::new(config, recovery.address_book.clone());
        *self.persistent.layout() = epoch_state.runtime.memory.layout().clone();
        *self.epoch_info.lock() =
            EpochInfo { epoch: epoch_state.runtime.membership.view().epoch, ranks, num_sms };
        self.set_epoch_state(Ok(epoch_state));
    }
}
