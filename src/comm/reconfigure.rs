//! A change of ranks, pipeline peers or sizes that the ranks make on purpose.
//!
//! Every check that can refuse a change comes before the epoch ends. The next epoch is then set up
//! as in a recovery: see `recover.rs`.

use std::sync::Arc;

use super::communicator::Communicator;
use super::config::EpochConfig;
use super::connect::peer_info::{check_mutual, versioned};
use super::connect::status_page;
use super::epoch::EpochState;
use super::recover::is_membership_error;
use super::recovery_state::RecoveryState;
use super::report::Epoch;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result, check_rank};
use crate::bootstrap::wire::Connection;
use crate::bootstrap::{AddressBook, UniqueId, join, random};
use crate::device::SharedMemory;
use crate::membership::Membership;
use crate::memory::{Layout, Slots};

const CHANGE: &str = "change";

/// What a [`Change`](crate::Change) holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct ChangeRequest {
    pub slots: Option<(usize, usize)>,
    pub collectives_bytes: Option<usize>,
    pub max_tokens: Option<usize>,
    pub peers: Option<Vec<usize>>,
    pub newcomers: Vec<(usize, UniqueId)>,
    pub removed: Vec<usize>,
}

impl ChangeRequest {
    /// The parts of the request that all ranks must agree on, as text.
    fn describe(&self) -> String {
        let removed = std::collections::BTreeSet::from_iter(&self.removed);
        let parts = [
            self.slots.map(|(bytes, max_inflight)| format!("pipeline({bytes}, {max_inflight})")),
            self.collectives_bytes.map(|bytes| format!("collectives({bytes})")),
            self.max_tokens.map(|tokens| format!("moe_max_tokens({tokens})")),
            (!self.newcomers.is_empty()).then(|| join::describe(&self.newcomers)),
            (!removed.is_empty()).then(|| format!("remove({removed:?})")),
        ];
        format!("change({})", Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }

    /// Checks the request, and returns the next epoch's configuration and its ranks.
    fn apply(
        &self,
        mut config: EpochConfig,
        layout: &Layout,
        rank: usize,
    ) -> Result<(EpochConfig, RankSet)> {
        let (before, sizes) = (layout.sizes, &mut config.shared_config.sizes);
        let parts = [
            ("a pipeline", self.slots.is_some() || self.peers.is_some(), before.slots.max_inflight),
            ("collectives", self.collectives_bytes.is_some(), before.collectives_bytes),
            ("MoE", self.max_tokens.is_some(), before.slabs.batches),
        ];
        if let Some((part, ..)) =
            parts.into_iter().find(|&(_, changes, built)| changes && built == 0)
        {
            return Err(Error::invalid(format!(
                "the buffer was built without {part}, which a change cannot add"
            )));
        }
        if let Some((max_tensor_bytes, max_inflight)) = self.slots {
            sizes.slots = Slots { max_tensor_bytes, max_inflight, ..before.slots };
            sizes.slots.check()?;
            config.slot_config = (config.slot_config.0 + 1, sizes.slots);
        }
        sizes.collectives_bytes = self.collectives_bytes.unwrap_or(before.collectives_bytes);
        sizes.slabs.max_tokens = self.max_tokens.unwrap_or(before.slabs.max_tokens);
        sizes.check()?;
        let hierarchical = config.topology.iter().any(|topology| topology.hosts.is_some())
            && before.has_cells_for_hosts();
        if self.collectives_bytes == Some(0) || (hierarchical && !sizes.has_cells_for_hosts()) {
            let bytes = sizes.collectives_bytes;
            return Err(Error::invalid(format!(
                "collectives of {bytes} bytes are too few for the job's calls"
            )));
        }
        if let Some(peers) = &self.peers {
            peers.iter().try_for_each(|&peer| check_rank(peer, before.num_ranks))?;
            config.rank_routes[rank].p2p_peers.declare(peers)?;
        }
        Ok((config, self.members(layout)?))
    }

    /// Checks the ranks to admit and to remove, and returns the next epoch's ranks.
    fn members(&self, layout: &Layout) -> Result<RankSet> {
        self.removed.iter().try_for_each(|&rank| layout.check_active(rank))?;
        let remaining = layout.active.without(self.removed.iter().copied().collect());
        if remaining.is_empty() {
            return Err(Error::invalid(
                "a change cannot remove every rank: drop the buffer instead",
            ));
        }
        for (index, &(rank, id)) in self.newcomers.iter().enumerate() {
            check_rank(rank, layout.sizes.num_ranks)?;
            let clash =
                self.newcomers[..index].iter().find(|other| other.0 == rank || other.1 == id);
            return Err(Error::invalid(match clash {
                _ if layout.active.contains(rank) => {
                    format!("rank {rank} is active, so its rank slot is not vacant")
                }
                Some(&(other, _)) if other == rank => format!("rank {rank} is admitted twice"),
                Some((other, _)) => format!(
                    "ranks {other} and {rank} are admitted with one id: each newcomer needs its own"
                ),
                None => continue,
            }));
        }
        Ok(remaining.or(self.newcomers.iter().map(|&(rank, _)| rank).collect()))
    }
}

impl Communicator {
    /// Checks the change on all ranks, ends the epoch, and installs the next one. This is
    /// collective.
    pub fn change(&self, request: &ChangeRequest) -> Result<Epoch> {
        let (mut recovery, epoch_state, rank) =
            (self.recovery.lock(), self.epoch_state()?, self.rank());
        let (membership, layout) = (&epoch_state.runtime.membership, epoch_state.runtime.layout());
        let active = layout.active;
        let host_call = epoch_state.runtime.host_call.lock();
        epoch_state.runtime.check_usable()?;
        // Check that the request is valid, and the same on all ranks.
        let current =
            EpochConfig { slot_config: epoch_state.p2p.slot_config(), ..recovery.config.clone() };
        let applied = epoch_state
            .await_not_in_use(CHANGE)
            .and_then(|()| request.apply(current, layout, rank));
        let ours = applied.as_ref().map_err(Error::clone).map(|(config, members)| {
            (
                request.describe(),
                config.rank_routes[rank]
                    .p2p_peers
                    .wanted
                    .filter(|_| members.contains(rank))
                    .and(*members),
            )
        });
        let all = membership.all_gather(CHANGE, ours)?;
        all.check_alike(
            |(description, _)| description.clone(),
            |ours, peer, theirs| ErrorKind::CallMismatch { ours, peer, theirs },
        )?;
        check_mutual(&all, |(_, peers)| *peers)?;
        let (config, members) = applied?;

        // Check that no message would be lost. An undelivered one carries over to the next epoch,
        // unless its two ranks stop being peers or the slots are resized.
        let would_be_lost =
            |from: usize, to: usize| request.slots.is_some() || !all[from].1.contains(to);
        epoch_state.await_empty_queues(CHANGE, would_be_lost)?;
        let locked =
            self.drain_for_change(&epoch_state).and_then(|()| epoch_state.lock_pipeline(CHANGE));
        let pipeline_lock = membership.all_ok(CHANGE, locked)?;
        epoch_state.await_empty_queues(CHANGE, would_be_lost)?;
        // Check that the memory is there, and that the newcomers are.
        let stays = members.contains(rank);
        let next =
            Layout { gpudirect: layout.gpudirect, pxn: layout.pxn, ..config.layout(rank, members) };
        let trial = if stays { self.trial_allocation(layout, &next) } else { Ok(Vec::new()) };
        let allocated = trial.and_then(|trial| Ok((trial, status_page(layout, self.timeout())?)));
        let (trial, (status, status_file)) = membership.all_ok(CHANGE, allocated)?;
        drop(trial);
        let newcomers = self.connect_newcomers(
            membership,
            &recovery.address_book,
            request,
            (&config, members),
        )?;

        // Nothing can refuse the change any more: end the epoch.
        let (number, control) = (membership.view().epoch + 1, self.control());
        control.end_epoch(false);
        drop((host_call, pipeline_lock));
        drop(epoch_state);
        if !stays {
            self.leave(&mut recovery)?;
            let (lost, joined) =
                (active.without(members).to_vec(), members.without(active).to_vec());
            return Ok(Epoch {
                number,
                active: members.to_vec(),
                lost,
                joined,
                queues: Vec::new(),
            });
        }
        let membership = control.begin_next_epoch(members, newcomers, status);
        let config = self.quiesce_epoch(&mut recovery).map(|()| Some(config));
        match self.attempt_epoch(&mut recovery, membership, status_file, config) {
            Err(error) if !is_membership_error(&error) => {
                self.undo(&mut recovery, request).and(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Connects to each newcomer, which is the last step that can refuse a change. A rank that
    /// leaves connects to none.
    fn connect_newcomers(
        &self,
        membership: &Membership,
        address_book: &AddressBook,
        request: &ChangeRequest,
        (config, members): (&EpochConfig, RankSet),
    ) -> Result<Vec<(usize, Connection)>> {
        let remaining = members.and(membership.view().members);
        let (stays, control) = (remaining.contains(self.rank()), self.control());
        let newcomers = if stays { &request.newcomers[..] } else { &[] };
        let join_info = versioned(self.join_info(membership.view(), members, config));
        let connections = join_info.and_then(|join_info| {
            let deadline = Deadline::after(self.timeout());
            join::invite(newcomers, (address_book, remaining), join_info, deadline, || {
                membership.check()
            })
        });
        let ready = connections.as_ref().map(drop).map_err(Error::clone);
        control.offer_to_leave((!stays).then_some(remaining));
        // A rank that leaves gets here at once, so it must wait longer than the others may take to
        // connect.
        if let Err(error) =
            membership.all_gather_within(CHANGE, ready, self.timeout().saturating_mul(2))
        {
            for (_, connection) in connections.iter().flatten() {
                membership.reject_newcomer(connection, members, &error);
            }
            if membership.check().is_ok() {
                control.offer_to_leave(None);
            }
            return Err(error);
        }
        connections
    }

    /// After a change has failed with the same error on all ranks: installs an epoch with the
    /// previous configuration. If a rank was lost meanwhile, that epoch is ended with the loss as
    /// its error, so that the caller hears of it and recovers.
    fn undo(&self, recovery: &mut RecoveryState, request: &ChangeRequest) -> Result<()> {
        let before = recovery.reported_members;
        let Some(&peer) = self.attempt_until_installed(recovery)?.lost.first() else {
            return Ok(());
        };
        recovery.reported_members = before;
        let loss = match request.removed.contains(&peer) {
            true => ErrorKind::PeerLeft { peer, call: "undoing a change".into() },
            false => ErrorKind::PeerLost { peer },
        };
        Err(self.epoch_state()?.runtime.membership.fail(loss.into()))
    }

    /// Waits for the queued calls and for graph replays, and fails if an MoE call is between its
    /// halves.
    fn drain_for_change(&self, epoch_state: &EpochState) -> Result<()> {
        epoch_state.runtime.drain(CHANGE, self.timeout())?;
        if !self.persistent.device.quiesce(self.timeout())? {
            return Err(epoch_state.runtime.unresponsive(CHANGE, self.timeout()));
        }
        epoch_state.check_no_moe_half_pending(CHANGE)
    }

    /// Allocates as much memory as the next epoch needs beyond the current one's, to show that it
    /// is available. Dropping the result frees it.
    fn trial_allocation(
        &self,
        current: &Layout,
        next: &Layout,
    ) -> Result<Vec<Arc<dyn Send + Sync>>> {
        let (device, mut trial) = (&self.persistent.device, Vec::<Arc<dyn Send + Sync>>::new());
        let bytes = next.device_bytes().saturating_sub(current.device_bytes());
        if bytes > 0 {
            device.check_available(bytes)?;
            let reservation = device.reserve(bytes, u128::from_ne_bytes(random()?), true)?;
            reservation.pages.create(0..bytes)?;
            trial.push(reservation.pages);
        }
        let bytes = next.pinned_bytes().saturating_sub(current.pinned_bytes());
        if bytes > 0 {
            trial.push(Arc::new(SharedMemory::create(bytes)?.0));
        }
        Ok(trial)
    }
}
