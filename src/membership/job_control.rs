//! The job's handle on the control plane: starting it, and the steps of the job's recovery.

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use serde::Serialize;

use super::agreement::{JobVote, View, ViewAgreement};
use super::all_gather::Members;
use super::connection::{Id, JOB_ID};
use super::control_plane::{ControlPlane, CpuWait, DEFAULT_SILENCE_LIMIT, JOB, State};
use super::first_links::FirstLinks;
use super::inquiry::Inquiries;
use super::inventory::{Inventory, InventoryChange};
use super::job_state::{JobInfo, JobState, RECOVER_ALL};
use super::link::Link;
use super::notices::Notices;
use super::overlay::Overlay;
use super::roster::Roster;
use super::watchdog::Watchdog;
use crate::base::{Deadline, ErrorContext, ErrorKind, Label, RankSet, Result, Scale};
use crate::bootstrap::spare::WaitingSpares;
use crate::bootstrap::{AddressBook, HostInfo, Token, host_name, random};

/// See [`JobVote`]. Dialling a host that drops our packets takes 2.5 s to fail.
const VOTE_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(3)];

/// A process's part in a job. Groups and buffers each hold a clone.
///
/// The job's recovery calls `begin_recovery`. Each attempt then gets a healthy epoch from
/// `agree_on_view`, and either `admit`s spares or recovers buffers `within` that epoch. The last
/// one calls `finish_recovery`.
#[derive(Clone)]
pub(crate) struct JobControl {
    pub(super) watchdog: Arc<Watchdog>,
    pub rank: usize,
    pub capacity: usize,
    /// Held throughout the job's recovery.
    recovery: Arc<Mutex<()>>,
}

/// Marks this rank as in the job's recovery, until it is dropped.
pub(crate) struct Recovering<'a> {
    job: &'a JobControl,
    _one_at_a_time: MutexGuard<'a, ()>,
}

impl Drop for Recovering<'_> {
    fn drop(&mut self) {
        let mut state = self.job.lock();
        (state.job.is_recovering, state.roster(JOB).0.interruption) = (false, None);
        state.job.awaited_place = None;
    }
}

impl JobControl {
    /// Starts the control plane. `view` is the initial ranks' or, on a spare, the job's installed
    /// one, which the spare then leaves for a view of `members`.
    pub fn start(
        (rank, token): (usize, Token),
        info: JobInfo,
        (view, members): (View, RankSet),
        links: FirstLinks,
    ) -> Result<Self> {
        let capacity = info.host_infos.len();
        let mut agreement =
            ViewAgreement::new(rank, capacity, view, members, DEFAULT_SILENCE_LIMIT);
        let mut vote = JobVote::new(&agreement, VOTE_DELAYS);
        let is_spare = members != view.members;
        if is_spare {
            vote.enter(&mut agreement, members);
        }
        let label = Label { name: None, job_ranks: (0..capacity).map(Some).collect() };
        let first_epoch = agreement.entered().epoch;
        let inquiries = Inquiries::listen(hex::encode(info.id), rank, first_epoch);
        let overlay =
            info.is_large().then(|| Overlay::new((rank, capacity), first_epoch, &agreement));
        let roster = Roster { overlay, ..Roster::new(JOB_ID, (rank, capacity), label, agreement) };
        let job = JobState {
            info,
            vote,
            groups: BTreeMap::new(),
            spares: WaitingSpares::default(),
            notices: Notices::new((rank, capacity), first_epoch),
            next_recovery: (0, 0),
            failure: None,
            reported: view.members,
            replaced: members.without(view.members),
            acknowledged: RankSet::default(),
            is_recovering: is_spare,
            awaited_place: None,
            awaited_since: None,
            attempt: None,
            num_made: 0,
        };
        let state = State {
            links: BTreeMap::new(),
            rosters: [(JOB, roster)].into(),
            job,
            listeners: Default::default(),
            openings: BTreeMap::new(),
            inquiries,
            cpu_waits: BTreeMap::new(),
            next_number: 0,
            last_heartbeat: (Instant::now(), Default::default()),
            process: None,
            is_dialling: false,
            is_closed: false,
        };
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .context("create an event")?;
        let plane = ControlPlane { token, state: Mutex::new(state), changed: Condvar::new(), wake };
        let plane = Arc::new(plane);
        plane.add_job_links(&mut plane.state.lock(), members.without(RankSet::of(rank)), links)?;
        let watchdog = Arc::new(Watchdog::start(plane)?);
        Ok(Self { watchdog, rank, capacity, recovery: Arc::default() })
    }

    /// The control plane of a buffer's newcomer, which is a job of its own.
    pub fn alone(token: Token, timeout: Duration) -> Result<Self> {
        let mut host = HostInfo::default();
        host.name = host_name();
        let (host_infos, inventories) = (vec![host], vec![Inventory::default()]);
        let (id, scale, listeners, members) =
            (random()?, Scale::ByRanks, Vec::new(), RankSet::of(0));
        let info =
            JobInfo { id, scale, host_infos, listeners, inventories, timeout, generation: 0 };
        Self::start((0, token), info, (View { epoch: 0, members }, members), FirstLinks::default())
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.watchdog.plane.state.lock()
    }

    pub fn info(&self) -> JobInfo {
        self.lock().job.info.clone()
    }

    pub fn id(&self) -> Id {
        self.lock().job.info.id
    }

    pub fn scale(&self) -> Scale {
        self.lock().job.info.scale
    }

    /// See [`JobInfo::has_overlay`].
    pub fn has_overlay(&self, capacity: usize) -> bool {
        self.lock().job.info.has_overlay(capacity)
    }

    pub fn timeout(&self) -> Duration {
        self.lock().job.info.timeout
    }

    pub fn generation(&self) -> u64 {
        self.lock().job.info.generation
    }

    pub fn silence_limit(&self) -> Duration {
        self.lock().job_roster().agreement.health.silence_limit()
    }

    /// What rank number `rank` of these ranks of the job needs to connect to the others.
    pub fn address_book(&self, rank: usize, job_ranks: &[usize]) -> AddressBook {
        let all = &self.lock().job.info.host_infos;
        let host_infos = job_ranks.iter().map(|&job_rank| all[job_rank].clone()).collect();
        AddressBook { rank, host_infos, token: self.watchdog.plane.token.clone() }
    }

    /// The members of the job's last view that are not known to be gone.
    pub fn living(&self) -> RankSet {
        let state = self.lock();
        let agreement = &state.job_roster().agreement;
        agreement.living().and(agreement.installed().members)
    }

    /// The first failure since the job's last recovery.
    pub fn status(&self) -> Result<()> {
        let state = self.lock();
        let roster = state.job_roster();
        let recovering = state.recovering_ranks().0.first().map(|rank| state.job_recovering(rank));
        let evicted = roster.agreement.is_evicted().then(|| roster.own_error(ErrorKind::Evicted));
        let failure = evicted.or(state.job.failure.clone());
        failure.or(recovering.map(|cause| roster.own_error(cause))).map_or(Ok(()), Err)
    }

    /// Ends the epoch of the job and of every buffer, and any recovery on this rank.
    pub fn abort(&self) {
        let mut state = self.lock();
        state.each_buffer(|roster, links| roster.interrupt(links, ErrorKind::Aborted));
        let is_recovering = state.job.is_recovering;
        let (roster, links) = state.roster(JOB);
        roster.interruption = is_recovering.then_some(ErrorKind::Aborted);
        roster.end(links, ErrorKind::Aborted, true);
        self.watchdog.plane.changed.notify_all();
    }

    /// Whether this rank has aborted the job or one of its buffers since its recovery began.
    pub fn is_aborted_here(&self) -> bool {
        self.lock().rosters.values().any(|roster| roster.interruption == Some(ErrorKind::Aborted))
    }

    #[cfg(feature = "unstable")]
    pub fn crash(&self) {
        self.lock().close_sockets();
    }

    /// The owners of this rank's buffers.
    pub fn buffers(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        let state = self.lock();
        let buffers = state.rosters.values().filter_map(|roster| roster.buffer.as_ref());
        buffers.filter_map(|buffer| buffer.owner.as_ref()?.upgrade()).collect()
    }

    /// A number above that of every group and buffer that this rank has, given that the number
    /// `used` is taken.
    pub fn next_ordinal(&self, used: Option<u64>) -> u64 {
        let job = &mut self.lock().job;
        job.num_made = job.num_made.max(used.map_or(0, |used| used + 1));
        job.num_made
    }

    /// Sets this rank's entry for a group or a buffer, in every copy of its inventory.
    pub fn list(&self, id: Id, entry: &impl Serialize) -> Result<()> {
        Inventory::entry(entry).map(|change| self.change_inventory(&mut self.lock(), id, change))
    }

    /// Removes the entries of the groups and buffers that this rank no longer has.
    pub fn prune_inventory(&self) {
        let mut state = self.lock();
        let mut ids = Vec::from_iter(state.job.groups.keys().copied());
        state.each_buffer(|roster, _| ids.push(roster.id));
        self.change_inventory(&mut state, JOB_ID, InventoryChange::Keep(ids));
    }

    fn change_inventory(&self, state: &mut State, id: Id, change: InventoryChange) {
        let version = state.job.info.inventories[self.rank].version + 1;
        let (frame, (roster, links)) = (change.encode(id, version), state.roster(JOB));
        roster.each_link(roster.agreement.health.opened(), links, |link| link.post_state(&frame));
        state.job.info.inventories[self.rank].apply(id, (version, change));
    }

    /// Gives all `members` the latest copy that any has of each vacant place's inventory. This is
    /// collective.
    pub fn share_inventories(
        &self,
        members: &Members,
        call: &str,
        timeout: Duration,
    ) -> Result<()> {
        let vacant = RankSet::all(self.capacity).without(members.view().members);
        let state = self.lock();
        let versions =
            Vec::from_iter(vacant.iter().map(|it| state.job.info.inventories[it].version));
        drop(state);
        let versions = members.all_gather(call, Ok(versions), timeout)?;
        let is_ours = |index: usize| {
            let latest = versions.iter().max_by_key(|(_, versions)| versions.get(index));
            latest.is_some_and(|(rank, _)| rank == self.rank)
        };
        let ours = vacant.iter().enumerate().filter(|&(index, _)| is_ours(index));
        let ours = ours.map(|(_, place)| (place, self.lock().job.info.inventories[place].clone()));
        let all = members.all_gather(call, Ok(Vec::from_iter(ours)), timeout)?;
        let inventories = &mut self.lock().job.info.inventories;
        for (place, inventory) in all.values().flatten().filter(|it| vacant.contains(it.0)) {
            inventories[*place] = inventory.clone();
        }
        Ok(())
    }

    /// Acts on the spares that wait at this rank.
    pub fn with_spares<T>(&self, act: impl FnOnce(&mut WaitingSpares) -> T) -> T {
        act(&mut self.lock().job.spares)
    }

    /// How many spares wait at any rank, as far as this one has heard.
    pub fn num_spares(&self) -> usize {
        let state = self.lock();
        let theirs = state.job.notices.num_spares(state.job_roster().agreement.reachable());
        theirs + state.job.spares.applications().len()
    }

    /// Whether a rank at which spares stood by has gone so recently.
    pub fn has_lost_contact_within(&self, time: Duration) -> bool {
        self.lock().job.notices.contact_lost_at.is_some_and(|when| when.elapsed() < time)
    }

    /// Shows in snapshots that the recovery waits for a spare to take this place, or for none.
    pub fn set_awaited_place(&self, place: Option<usize>) {
        let awaited = &mut self.lock().job.awaited_place;
        *awaited =
            place.map(|place| (place, awaited.map_or_else(Instant::now, |(_, since)| since)));
    }

    pub fn begin_recovery(&self) -> Recovering<'_> {
        let _one_at_a_time = self.recovery.lock();
        self.lock().job.is_recovering = true;
        Recovering { job: self, _one_at_a_time }
    }

    /// Waits until the job has an epoch without an error, and asks for a vote if that needs one.
    /// The other ranks then learn that this one recovers, and whether `only_failed` buffers.
    pub fn agree_on_view(&self, only_failed: bool, deadline: Deadline) -> Result<Members> {
        let (mut state, mut asked) = (self.lock(), None);
        let problem = loop {
            state.advance();
            let State { rosters, job, .. } = &mut *state;
            let roster = rosters.get_mut(&JOB).expect("the job has a roster");
            let (installed, is_installing) =
                (roster.agreement.installed(), JobVote::is_installing(&roster.agreement));
            if let Some(cause) = roster
                .agreement
                .is_evicted()
                .then_some(ErrorKind::Evicted)
                .or(roster.interruption.clone())
            {
                break cause;
            }
            let is_whole = roster.agreement.entered() == installed
                && roster.agreement.living() == installed.members;
            match roster.epoch.clone() {
                Some(epoch) if is_whole && epoch.error.get().is_none() => {
                    job.failure = None;
                    job.next_recovery = job.next_recovery.max((epoch.view.epoch, 0));
                    job.notices.ours.recovery = Some((job.next_recovery, only_failed));
                    state.publish_notice();
                    let (watchdog, rank, capacity) =
                        (self.watchdog.clone(), self.rank, self.capacity);
                    return Ok(Members { watchdog, key: JOB, epoch, rank, capacity });
                }
                _ if is_installing => {}
                // A spare whose first view has failed.
                None => break roster.view_failure().unwrap_or(ErrorKind::EpochEnded),
                Some(_) if asked.replace(installed.epoch) != Some(installed.epoch) => {
                    job.vote.request(&mut roster.agreement);
                    continue;
                }
                Some(_) => {
                    if let Some(maybe_alive) = job.vote.no_majority {
                        break roster.no_majority(maybe_alive);
                    }
                }
            }
            let unreachable = installed.members.without(roster.agreement.reachable());
            let peer = unreachable.first().unwrap_or(self.rank);
            let Some(limit) = deadline.remaining() else {
                job.vote.withdraw(&mut roster.agreement);
                break ErrorKind::Unresponsive {
                    call: RECOVER_ALL.into(),
                    peer,
                    waited: deadline.limit,
                };
            };
            let wait = CpuWait { roster: JOB, call: RECOVER_ALL.into(), peer, deadline };
            state = self.watchdog.plane.sleep(state, wait, limit);
        };
        Err(state.job_roster().own_error(problem))
    }

    /// Enters the view that adds the `new` spares to `members`, all of which have agreed to it. `info`
    /// has the hosts and the listeners of that view's ranks.
    pub fn admit(
        &self,
        members: &Members,
        (new, first_links): (RankSet, FirstLinks),
        info: JobInfo,
    ) -> Result<()> {
        let mut state = self.lock();
        let State { rosters, links, job, .. } = &mut *state;
        let roster = rosters.get_mut(&JOB).expect("the job has a roster");
        if members.has_ended() || roster.agreement.entered() != members.view() {
            return Err(ErrorKind::EpochEnded.into());
        }
        roster.end(links, ErrorKind::EpochEnded, false);
        job.vote.enter(&mut roster.agreement, members.view().members.or(new));
        (job.info.host_infos, job.info.listeners) = (info.host_infos, info.listeners);
        job.notices.table.replace(new, roster.agreement.entered().epoch);
        (job.replaced, job.acknowledged) = (job.replaced.or(new), job.acknowledged.without(new));
        for group in job.groups.values_mut() {
            group.left = group.left.without(new);
            group.frames.retain(|&rank, _| !new.contains(rank));
        }
        self.watchdog.plane.add_job_links(&mut state, new, first_links)
    }

    /// Runs `recover`, whose waits on these buffers end if the job's epoch does.
    pub fn within<T>(&self, members: &Members, buffers: Vec<Id>, recover: impl FnOnce() -> T) -> T {
        self.lock().job.attempt = Some((members.epoch.clone(), buffers));
        let outcome = recover();
        self.lock().job.attempt = None;
        outcome
    }

    /// Lets the groups go on with `members`. Gives the ranks whose processes were lost, and those
    /// that are new, since the last recovery.
    pub fn finish_recovery(&self, members: RankSet, generation: u64) -> [RankSet; 2] {
        let job = &mut self.lock().job;
        job.next_recovery.1 += 1;
        (job.info.generation, job.acknowledged) =
            (generation, RankSet::all(self.capacity).without(members));
        let before = std::mem::replace(&mut job.reported, members);
        let kept = before.and(members).without(std::mem::take(&mut job.replaced));
        [before.without(kept), members.without(kept)]
    }
}

impl ControlPlane {
    fn add_job_links(
        self: &Arc<Self>,
        state: &mut State,
        peers: RankSet,
        first: FirstLinks,
    ) -> Result<()> {
        let (mut connections, mut opened) = (BTreeMap::from_iter(first.connections), Vec::new());
        for peer in peers.iter() {
            let id = match connections.remove(&peer) {
                Some(connection) => self.add_link(state, connection, Some(peer)),
                None => {
                    let id = state.take_number();
                    state.links.insert(id, Link::unopened(Some(peer)));
                    id
                }
            };
            let (roster, links) = state.roster(JOB);
            roster.set_link(peer, Some(id));
            links[&id].health.report(&mut roster.agreement, peer);
            opened.extend(links[&id].connection.as_ref().map(|_| id));
        }
        state.update_overlays();
        opened.into_iter().for_each(|id| state.bring_up_to_date(id));
        state.advance();
        first.listener.map_or(Ok(()), |listener| self.accept_at(listener))
    }
}
