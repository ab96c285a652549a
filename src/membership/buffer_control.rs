//! A buffer's handle on the control plane.

use rustix_futex_sync::MutexGuard;
use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::agreement::{View, ViewAgreement};
use super::connection::Id;
use super::control_plane::{RosterKey, State};
use super::heartbeat::OwnStanding;
use super::job_control::JobControl;
use super::link::Links;
use super::meter::Meter;
use super::overlay::Overlay;
use super::parked::ParkedReceives;
use super::roster::{BufferState, Roster, UnfinishedCall};
use crate::base::{Error, ErrorKind, Label, RankSet};
use crate::bootstrap::wire::Connection;
use crate::memory::{ChannelId, ProgressPage};

/// What the control plane needs to know of a buffer. It is the same in every epoch.
pub(crate) struct ControlConfig {
    pub id: Id,
    pub name: Option<String>,
    pub rank: usize,
    pub capacity: usize,
    /// The job's number for each rank of the buffer's group. A newcomer gives none.
    pub job_ranks: Vec<usize>,
    pub silence_limit: Duration,
    pub has_overlay: bool,
    pub progress: ProgressPage,
    /// The channels on which a receive may park.
    pub receives: Vec<ChannelId>,
    pub unfinished_call: UnfinishedCall,
}

/// A buffer's roster in the control plane. It lasts as long as the buffer.
///
/// The order of calls is:
///
/// 1. `new`, on all ranks, before any goes on.
/// 2. An epoch begins (`epoch.rs`), which gives a `Membership`: by `begin_first_epoch` on an
///    initial rank, `begin_next_epoch` in a planned change, or `agree_on_view` in a recovery. After
///    the last two, the set-up ends with `Membership::install`.
/// 3. The epoch ends at its first error, or by `abort` or `end_epoch`. A recovery or a change
///    always calls `end_epoch`, and goes back to step 2.
/// 4. `leave` says goodbye to the peers.
pub(crate) struct BufferControl {
    pub job: JobControl,
    pub id: Id,
    pub meter: Arc<Meter>,
    pub(super) key: RosterKey,
    pub(super) progress: ProgressPage,
}

impl BufferControl {
    /// `view` is the initial ranks' view or, on a rank that joins, the installed one. `members` are
    /// the ranks of the first epoch that this rank will be in. A newcomer has a connection to each.
    pub fn new(
        job: JobControl,
        config: ControlConfig,
        (view, members): (View, RankSet),
        connections: Vec<(usize, Connection)>,
    ) -> Arc<Self> {
        let ControlConfig { id, name, rank, capacity, job_ranks, silence_limit, progress, .. } =
            config;
        let mut label = Label { name, job_ranks: job_ranks.iter().copied().map(Some).collect() };
        label.job_ranks.resize(capacity, None);
        let mut agreement = ViewAgreement::new(rank, capacity, view, members, silence_limit);
        agreement.set_of_job(rank, !job_ranks.is_empty());
        let first_epoch = view.epoch + u64::from(members != view.members);
        let overlay =
            config.has_overlay.then(|| Overlay::new((rank, capacity), first_epoch, &agreement));
        let mut roster = Roster { overlay, ..Roster::new(id, (rank, capacity), label, agreement) };
        let (own, meter) =
            (OwnStanding::new(rank), Arc::new(Meter::new(progress.clone(), capacity)));
        roster.buffer = Some(BufferState {
            job_ranks,
            progress: progress.clone(),
            parked: ParkedReceives::new(progress.clone(), config.receives),
            own,
            meter: meter.clone(),
            #[cfg(feature = "metrics")]
            exporter: Arc::new(super::export::Exporter::new(meter.clone(), rank)),
            unfinished_call: config.unfinished_call,
            owner: None,
        });

        let plane = job.watchdog.plane.clone();
        let mut state = plane.state.lock();
        let control = Self { job, id, meter, key: state.take_number() as RosterKey, progress };
        state.rosters.insert(control.key, roster);
        control.attach(&mut state, members.without(RankSet::of(rank)), connections);
        let connections = state.links.values().filter_map(|link| link.connection.as_ref());
        connections.for_each(|connection| state.set_ack_timeout(&connection.socket));
        state.send_heartbeats();
        Arc::new(control)
    }

    /// Gives each of the `new` ranks its link: over its connection, or else the job's.
    pub(super) fn attach(
        &self,
        state: &mut State,
        new: RankSet,
        connections: Vec<(usize, Connection)>,
    ) {
        let mut connections = std::collections::BTreeMap::from_iter(connections);
        for peer in new.iter() {
            let buffer = state.rosters[&self.key].buffer.as_ref();
            let job_rank = buffer.and_then(|buffer| buffer.job_ranks.get(peer).copied());
            let job_rank = job_rank.filter(|_| !connections.contains_key(&peer));
            let link = match connections.remove(&peer) {
                Some(connection) => Some(self.job.watchdog.plane.add_link(state, connection, None)),
                None => job_rank.and_then(|job_rank| state.job_roster().links[job_rank]),
            };
            let (roster, links) = state.roster(self.key);
            roster.set_link(peer, link);
            roster.label.job_ranks[peer] = job_rank;
            roster.agreement.set_of_job(peer, job_rank.is_some());
            match roster.link(peer, links) {
                Some(link) => link.health.report(&mut roster.agreement, peer),
                None => roster.agreement.mark_evicted_by_job(peer),
            }
        }
        match state.rosters[&self.key].overlay {
            Some(_) => state.update_overlays(),
            None => state.await_links(self.key, new),
        }
        self.job.watchdog.plane.wake_if_due(state);
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.job.watchdog.plane.state.lock()
    }

    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Roster, &mut Links) -> T) -> T {
        let mut state = self.lock();
        let (roster, links) = state.roster(self.key);
        act(roster, links)
    }

    /// Like `with`, for an act that may end some thread's wait.
    fn change<T>(&self, act: impl FnOnce(&mut Roster, &mut Links) -> T) -> T {
        let outcome = self.with(act);
        self.job.watchdog.plane.changed.notify_all();
        outcome
    }

    /// Lets the job's recovery find the buffer.
    pub fn set_owner(&self, owner: Weak<dyn Any + Send + Sync>) {
        self.with(|roster, _| {
            roster.buffer.iter_mut().for_each(|it| it.owner = Some(owner.clone()))
        });
    }

    pub fn label(&self) -> Label {
        self.with(|roster, _| roster.label.clone())
    }

    pub fn installed(&self) -> View {
        self.with(|roster, _| roster.agreement.installed())
    }

    /// The ranks that may yet be in an epoch with this one.
    pub fn living(&self) -> RankSet {
        self.with(|roster, _| roster.agreement.living())
    }

    /// Whether this rank has left the buffer, or the others have gone on without it.
    pub fn is_out(&self) -> bool {
        self.with(|roster, _| roster.said_goodbye || roster.agreement.is_evicted())
    }

    /// Whether a rank that joined only this buffer may be alive.
    pub fn has_newcomer(&self) -> bool {
        let living = self.living();
        self.with(|roster, _| living.iter().any(|rank| roster.label.job_rank(rank).is_none()))
    }

    /// Whether one of this rank's calls has lately waited long for a peer.
    pub fn is_waiting(&self) -> bool {
        self.with(|roster, _| roster.buffer.iter().any(|it| it.own.standing.waiting.is_some()))
    }

    /// See [`ViewAgreement::offer_to_leave`].
    pub fn offer_to_leave(&self, remaining: Option<RankSet>) {
        self.with(|roster, _| roster.agreement.offer_to_leave(remaining));
    }

    /// Sends our state again, once ranks that join have made their rosters.
    pub fn republish(&self) {
        self.with(Roster::republish);
    }

    /// Records that the caller is being told of the loss of these ranks.
    pub fn acknowledge(&self, lost: RankSet) {
        let mut state = self.lock();
        let label = &state.rosters[&self.key].label;
        let lost = lost.iter().filter_map(|rank| label.job_rank(rank)).collect();
        state.job.acknowledged = state.job.acknowledged.or(lost);
    }

    /// Ends the current epoch on all ranks, and any recovery on this one.
    pub fn abort(&self) {
        self.change(|roster, links| roster.interrupt(links, ErrorKind::Aborted));
    }

    /// Like [`abort`](Self::abort) without telling the peers, for a rank that is about to leave.
    /// True if the epoch had no other error.
    pub fn abort_locally(&self) -> bool {
        self.change(|roster, links| {
            roster.interruption = Some(ErrorKind::Aborted);
            roster.left_cleanly |= roster.end(links, ErrorKind::Aborted, false);
            roster.left_cleanly
        })
    }

    /// Ends the current epoch, if nothing has yet, for a recovery or a change that begins now.
    pub fn end_epoch(&self, tell_peers: bool) {
        self.change(|roster, links| {
            roster.interruption = None;
            roster.end(links, ErrorKind::EpochEnded, tell_peers);
        });
    }

    /// Ends the current epoch, and any recovery of this buffer alone, for the job's recovery.
    pub fn end_for_job(&self) {
        let cause = self.lock().job_recovering(self.job.rank);
        self.change(|roster, links| roster.interrupt(links, cause));
    }

    /// The current epoch's error, unless it ended for a recovery, a change or a clean departure.
    pub fn failure(&self) -> Option<Error> {
        let error = self.with(|roster, _| roster.error().filter(|_| !roster.left_cleanly).cloned());
        error.filter(|error| *error.kind() != ErrorKind::EpochEnded)
    }

    /// Tells the peers that we leave on purpose, and ends any wait of ours that remains.
    pub fn leave(&self) {
        self.job.watchdog.plane.leave(self.key);
    }

    /// For tests: stalls the links to `peers`, until a later call leaves them out.
    #[cfg(feature = "unstable")]
    pub fn mute(&self, peers: RankSet) {
        self.with(|roster, links| {
            links.values_mut().for_each(|link| link.is_muted = false);
            peers.iter().for_each(|peer| {
                roster.link(peer, links).into_iter().for_each(|it| it.is_muted = true)
            });
        });
    }
}

impl Drop for BufferControl {
    fn drop(&mut self) {
        self.leave();
        #[cfg(feature = "metrics")]
        self.job.watchdog.plane.export(|key| key == self.key);
        self.lock().rosters.remove(&self.key);
    }
}
