//! Beginning a buffer's epoch, and a rank's handle on it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agreement::{Decision, View};
use super::all_gather::Members;
use super::buffer_control::BufferControl;
use super::connection::Tag;
use super::control_plane::{CpuWait, JOB, State};
use crate::base::{ByRank, Deadline, Error, ErrorKind, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Kind};
use crate::memory::StatusPage;

/// A rank's handle on one epoch of a buffer: its view, its first error, and collective calls on the
/// CPU. A handle stays with its epoch, and keeps giving that epoch's error.
#[derive(Clone)]
pub(crate) struct Membership {
    pub control: Arc<BufferControl>,
    members: Members,
    pub status: StatusPage,
}

impl Membership {
    pub fn view(&self) -> View {
        self.members.view()
    }

    /// The epoch's error, if it has one. While it has none this is two loads.
    pub fn check(&self) -> Result<()> {
        let status = self.status.get();
        if status.fault.kind.load(Relaxed) == 0 && status.stop.load(Relaxed) == 0 {
            return Ok(());
        }
        Err(self.fail(ErrorKind::Aborted.into()))
    }

    /// Ends the epoch on all ranks. Gives the epoch's first error, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        self.members.fail(error)
    }

    /// Whether the peer has said goodbye.
    pub fn has_left(&self, peer: usize) -> bool {
        self.status.get().has_left(peer)
    }

    /// [`Members::all_gather`], within the buffer's timeout.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        ours: Result<T>,
    ) -> Result<ByRank<T>> {
        self.all_gather_within(call, ours, self.status.timeout())
    }

    pub fn all_gather_within<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        ours: Result<T>,
        timeout: Duration,
    ) -> Result<ByRank<T>> {
        self.members.all_gather(call, ours, timeout)
    }

    /// Gives this rank's `local` result if all ranks' are `Ok`, and else the same error on all.
    pub fn all_ok<T>(&self, call: &str, local: Result<T>) -> Result<T> {
        self.all_gather(call, local.as_ref().map(|_| ()).map_err(Error::clone))?;
        local
    }

    /// See [`Members::pass_descriptors`].
    pub fn pass_descriptors<'a>(
        &self,
        call: &str,
        peers: RankSet,
        outgoing: impl Fn(usize) -> Vec<BorrowedFd<'a>>,
        incoming: impl FnMut(usize, Vec<OwnedFd>),
    ) -> Result<()> {
        self.members.pass_descriptors((call, self.status.timeout()), peers, outgoing, incoming)
    }

    /// Exchanges the final messages of a set-up. If that works on one rank, the view is installed.
    /// The call then succeeds on every rank that learns so, whatever has gone wrong since.
    pub fn install(&self, call: &str) -> Result<()> {
        self.control.with(|roster, _| roster.agreement.prepare_install(self.view()));
        let outcome = self.all_ok(call, Ok(()));
        self.control.with(|roster, links| {
            if outcome.is_err() && roster.agreement.installed() != self.view() {
                return outcome;
            }
            roster.agreement.install(self.view());
            roster.publish(links);
            Ok(())
        })
    }

    /// Tells a newcomer, which has begun the next epoch with `members`, why this rank will not.
    pub fn reject_newcomer(&self, newcomer: &Connection, members: RankSet, error: &Error) {
        let tag = Tag { id: self.control.id, view: View { epoch: self.view().epoch + 1, members } };
        let _ = newcomer.send_some(&tag.encode(Kind::Failure, &wire::encode(error), 0), &[]);
    }
}

impl BufferControl {
    /// Begins the first epoch, on an initial rank.
    pub fn begin_first_epoch(self: &Arc<Self>, status: StatusPage) -> Membership {
        let view = self.installed();
        self.begin(&mut self.lock(), view, status)
    }

    /// Begins the epoch of a planned change, to which all ranks of the current one have agreed. A
    /// new member is a newcomer if it has a connection here, and else a rank of the job.
    pub fn begin_next_epoch(
        self: &Arc<Self>,
        members: RankSet,
        newcomers: Vec<(usize, Connection)>,
        status: StatusPage,
    ) -> Membership {
        let mut state = self.lock();
        let (roster, _) = state.roster(self.key);
        let (view, new) =
            (roster.agreement.next_view(members), members.without(roster.agreement.voters()));
        roster.agreement.enter(view);
        self.attach(&mut state, new, newcomers);
        self.begin(&mut state, view, status)
    }

    /// Votes until the ranks that can go on have all called this, and begins their epoch.
    pub fn agree_on_view(
        self: &Arc<Self>,
        status: StatusPage,
        deadline: Deadline,
    ) -> Result<Membership> {
        let (plane, mut state) = (&self.job.watchdog.plane, self.lock());
        let mut asked_job = None;
        let problem = loop {
            let is_job_deciding = self.ask_job(&mut state, &mut asked_job);
            let (roster, links) = state.roster(self.key);
            if let Some(cause) =
                roster.said_goodbye.then_some(ErrorKind::Evicted).or(roster.interruption.clone())
            {
                break cause;
            }
            roster.agreement.set_voting(true);
            let peer = match roster.agreement.poll() {
                Decision::Entered(view) => return Ok(self.begin(&mut state, view, status)),
                Decision::Evicted => break ErrorKind::Evicted,
                Decision::NoMajority(maybe_alive)
                    if is_job_deciding && roster.agreement.follows_job() =>
                {
                    maybe_alive.first().unwrap_or(roster.rank)
                }
                Decision::NoMajority(maybe_alive) => break roster.no_majority(maybe_alive),
                Decision::WaitFor(peer) => peer,
            };
            roster.publish(links);
            let Some(limit) = deadline.remaining() else {
                break ErrorKind::Unresponsive {
                    call: "recover".into(),
                    peer,
                    waited: deadline.limit,
                };
            };
            let wait = CpuWait { roster: self.key, call: "recover".into(), peer, deadline };
            state = plane.sleep(state, wait, limit);
        };
        let (roster, links) = state.roster(self.key);
        roster.agreement.set_voting(false);
        roster.publish(links);
        Err(roster.own_error(problem))
    }

    /// Asks for the job's vote if one of the buffer's ranks is unreachable in the job, unless this
    /// recovery has `asked` in the same epoch. False if the job has no majority.
    fn ask_job(&self, state: &mut State, asked: &mut Option<u64>) -> bool {
        let (job, ours) = (state.job_roster(), &state.rosters[&self.key]);
        let unreachable = job.agreement.installed().members.without(job.agreement.reachable());
        let has = |rank: usize| job.links[rank].is_some_and(|link| ours.peer_of(link).is_some());
        let epoch = job.agreement.installed().epoch;
        let is_unconfirmed = state.job.vote.confirmed.epoch != epoch;
        if unreachable.iter().any(|rank| is_unconfirmed || has(rank))
            && asked.replace(epoch) != Some(epoch)
        {
            let State { rosters, job, .. } = state;
            rosters.get_mut(&JOB).into_iter().for_each(|it| job.vote.request(&mut it.agreement));
            state.advance();
        }
        state.job.vote.no_majority.is_none() || *asked != Some(epoch)
    }

    fn begin(self: &Arc<Self>, state: &mut State, view: View, status: StatusPage) -> Membership {
        let (roster, links) = state.roster(self.key);
        let (watchdog, epoch) =
            (self.job.watchdog.clone(), roster.begin(links, view, Some(status.clone())));
        let members = Members {
            watchdog,
            key: self.key,
            epoch,
            rank: roster.rank,
            capacity: roster.links.len(),
        };
        self.job.watchdog.plane.wake_if_due(state);
        Membership { control: self.clone(), members, status }
    }
}
