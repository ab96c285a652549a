//! The state that the callers' threads and the watchdog share, and the round that keeps it current.

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agreement::DeathProof;
use super::connection::{JOB_ID, PeerConnection, Tag};
use super::heartbeat::{Heartbeat, period_for};
use super::inquiry::Inquiries;
use super::job_state::JobState;
use super::link::{Health, Link, LinkId, Links, Openings};
use super::process::{OwnProcess, PeerProcess, ProcessId};
use super::roster::Roster;
use crate::base::{Deadline, ErrorKind, RankSet};
use crate::bootstrap::redial::{RedialListeners, ReturnAddress};
use crate::bootstrap::wire::{Connection, Kind};
use crate::bootstrap::{Token, wire};

/// A buffer's default, and the job's while none of its ranks has a buffer.
pub(crate) const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long the queued work of a rank that recovers is given to arrive, before a buffer that still
/// waits for that rank counts as stuck.
const STUCK_AFTER: Duration = Duration::from_millis(100);

const MAX_UNUSED_LINKS: usize = 256;

/// A roster's number in this process.
pub(super) type RosterKey = u64;
pub(super) const JOB: RosterKey = 0;

/// A process's control plane for one job.
pub(super) struct ControlPlane {
    pub token: Token,
    pub state: Mutex<State>,
    /// Wakes the threads that wait for a frame, a vote or an epoch's end.
    pub changed: Condvar,
    /// An event that wakes the watchdog.
    pub wake: OwnedFd,
}

pub(super) struct State {
    pub links: Links,
    /// The job's roster, and then each buffer's.
    pub rosters: BTreeMap<RosterKey, Roster>,
    pub job: JobState,
    pub listeners: RedialListeners,
    pub openings: Openings,
    pub inquiries: Inquiries,
    pub cpu_waits: BTreeMap<usize, CpuWait>,
    /// The next number for a link, a roster or a wait.
    pub next_number: usize,
    /// When the last heartbeat was sent, and the period that it has announced.
    pub last_heartbeat: (Instant, Duration),
    pub process: Option<OwnProcess>,
    pub is_dialling: bool,
    pub is_closed: bool,
}

/// A thread's wait for a peer, in a call on the CPU. A group's counts as the job's.
pub(super) struct CpuWait {
    pub roster: RosterKey,
    pub call: String,
    pub peer: usize,
    pub deadline: Deadline,
}

/// The first frame on a TCP connection. On any that is made on demand, it follows the states.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub process: Option<ProcessId>,
    pub return_address: Option<ReturnAddress>,
}

impl ControlPlane {
    pub fn wake_watchdog(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Wakes the watchdog if a caller has left it work that should not wait for its next round.
    pub fn wake_if_due(&self, state: &State) {
        if state.has_links_to_open() || state.has_unsent_news() {
            self.wake_watchdog();
        }
    }

    /// Sleeps until the state changes or for `limit`. Snapshots show the `wait` meanwhile.
    pub fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        wait: CpuWait,
        limit: Duration,
    ) -> MutexGuard<'a, State> {
        self.wake_if_due(&state);
        let number = state.take_number();
        state.cpu_waits.insert(number, wait);
        state = self.changed.wait_timeout(state, limit).0;
        state.cpu_waits.remove(&number);
        state
    }

    /// Adds a link over a new connection.
    pub fn add_link(
        &self,
        state: &mut State,
        connection: Connection,
        job_rank: Option<usize>,
    ) -> LinkId {
        let (id, mut link) = (state.take_number(), Link::unopened(job_rank));
        let is_unix = connection.is_unix();
        link.open(state.prepare(connection));
        link.is_introduced = true;
        state.links.insert(id, link);
        match is_unix {
            true => self.greet(state),
            false => self.introduce(state, id),
        }
        id
    }

    pub fn introduce(&self, state: &mut State, id: LinkId) {
        let connection = state.links.get(&id).and_then(|link| link.connection.as_ref());
        let mut introduction = Introduction { process: None, return_address: None };
        if let Some([ours, _]) = connection.and_then(|it| it.socket.addresses()) {
            if state.process.is_none() {
                state.process = OwnProcess::new();
            }
            let return_address = state.listeners.return_address(ours, &self.token, id);
            let warn =
                |error: &_| tracing::warn!(%error, "a cut connection will not be made again");
            introduction.process = state.process.as_ref().map(|process| process.id);
            introduction.return_address = return_address.inspect_err(warn).ok();
        }
        let frame = Tag::of(JOB_ID).encode(Kind::Introduction, &wire::encode(&introduction), 0);
        state.links.get_mut(&id).into_iter().for_each(|link| link.post(&frame));
        self.greet(state);
    }

    /// A new peer needs our heartbeats' period, and the watchdog the socket.
    fn greet(&self, state: &mut State) {
        state.last_heartbeat.1 = Duration::ZERO;
        self.wake_watchdog();
    }
}

impl State {
    pub fn take_number(&mut self) -> usize {
        self.next_number += 1;
        self.next_number
    }

    /// Closes every socket, without a word to the peers.
    pub fn close_sockets(&mut self) {
        (self.links, self.listeners, self.job.spares, self.inquiries) = Default::default();
        self.is_closed = true;
    }

    pub fn prepare(&self, connection: Connection) -> PeerConnection {
        self.set_ack_timeout(&connection);
        PeerConnection::new(connection)
    }

    /// TCP must not give up on a peer before any buffer would.
    pub fn set_ack_timeout(&self, connection: &Connection) {
        let limits = self.rosters.values().map(|roster| roster.agreement.health.silence_limit());
        connection.set_ack_timeout(limits.max().unwrap_or_default().saturating_mul(3));
    }

    /// A roster stays for as long as its `BufferControl`, which is what has the key.
    pub fn roster(&mut self, key: RosterKey) -> (&mut Roster, &mut Links) {
        (self.rosters.get_mut(&key).expect("the roster's owner is alive"), &mut self.links)
    }

    pub fn job_roster(&self) -> &Roster {
        &self.rosters[&JOB]
    }

    /// Calls `act` on the roster of each buffer that this rank has not left.
    pub fn each_buffer(&mut self, mut act: impl FnMut(&mut Roster, &mut Links)) {
        let is_open = |roster: &&mut Roster| roster.buffer.is_some() && !roster.said_goodbye;
        self.rosters.values_mut().filter(is_open).for_each(|roster| act(roster, &mut self.links));
    }

    /// Whether some roster needs a link. The others are to evicted ranks and to those that left.
    pub fn is_used(&self, id: LinkId) -> bool {
        self.rosters.values().any(|roster| !roster.said_goodbye && roster.peer_of(id).is_some())
    }

    /// The links that have had a connection, or await one, among those that some roster needs.
    pub fn watched_links(&self) -> BTreeSet<LinkId> {
        let open = self.rosters.values().filter(|roster| !roster.said_goodbye);
        let watched = |roster: &'_ Roster| roster.linked.and(roster.agreement.health.watched());
        open.flat_map(|roster| watched(roster).iter().filter_map(|peer| roster.links[peer]))
            .collect()
    }

    /// Records what is known of a link's peer, in every roster that has it.
    pub fn set_health(&mut self, id: LinkId, health: Health) {
        self.links.get_mut(&id).into_iter().for_each(|link| link.health = health);
        for roster in self.rosters.values_mut() {
            match (roster.peer_of(id), health) {
                (Some(peer), Health::Dead(DeathProof::Goodbye)) => roster.hear_goodbye(peer),
                (Some(peer), _) => health.report(&mut roster.agreement, peer),
                (None, _) => {}
            }
        }
    }

    pub fn tick(&mut self, elapsed: Duration) {
        self.job.vote.tick(elapsed);
        for roster in self.rosters.values_mut() {
            roster.agreement.tick(elapsed);
            roster.sample_kernels(elapsed);
        }
    }

    /// Acts on all that has been learnt. A buffer's own cause is found before the job's, and the
    /// job's state is sent before the buffers', which follow from it.
    pub fn advance(&mut self) {
        self.check_processes();
        self.update_overlays();
        self.rosters.values_mut().for_each(Roster::note_departures);
        self.each_buffer(Roster::check_epoch);
        self.advance_job();
        self.follow_job();
        self.end_epochs_for_recovery();
        self.each_buffer(|roster, links| {
            roster.check_epoch(links);
            roster.publish(links);
        });
    }

    /// Finds the unreachable peers whose processes have ended. Reachable peers are skipped, since
    /// their goodbye may be on its way.
    fn check_processes(&mut self) {
        let unreachable = self.rosters.values().flat_map(|roster| {
            let peers = roster.agreement.living().without(roster.agreement.reachable());
            peers.iter().filter_map(|peer| roster.links[peer])
        });
        let has_ended = |id: &LinkId| {
            let process = self.links.get(id).and_then(|link| link.process.as_ref());
            process.is_some_and(PeerProcess::has_ended)
        };
        for id in BTreeSet::from_iter(unreachable.filter(has_ended)) {
            self.set_health(id, Health::Dead(DeathProof::ProcessEnded));
        }
    }

    /// Takes the job's vote a step further. Each view that it installs begins an epoch.
    fn advance_job(&mut self) {
        let (job, links) = (&mut self.job, &mut self.links);
        let Some(roster) = self.rosters.get_mut(&JOB).filter(|roster| !roster.said_goodbye) else {
            return;
        };
        roster.check_epoch(links);
        if let Some(error) = roster.error().filter(|error| *error.kind() != ErrorKind::EpochEnded) {
            job.failure.get_or_insert_with(|| error.clone());
        }
        job.vote.advance(&mut roster.agreement);
        let view = roster.agreement.installed();
        if view.members.contains(roster.rank)
            && roster.epoch.as_ref().is_none_or(|epoch| epoch.view != view)
        {
            roster.end(links, ErrorKind::EpochEnded, false);
            roster.begin(links, view, None);
        }
        roster.publish(links);
        job.notices.note_reachable(roster.agreement.reachable());
    }

    /// Tells each buffer which of its ranks the job has evicted. It also passes on the deaths of the
    /// ranks that this one has no connection to.
    fn follow_job(&mut self) {
        let (job, members) = (self.job_roster(), self.job.vote.confirmed.members);
        let (holders, is_evicted) = (job.links.clone(), job.agreement.is_evicted());
        let (dead, left) = (job.agreement.dead(), job.agreement.left());
        self.each_buffer(|roster, _| {
            let mut gone = RankSet::default();
            let unopened = roster.agreement.living().without(roster.agreement.health.opened());
            for peer in roster.linked.iter() {
                let Some(rank) = roster.label.job_rank(peer) else { continue };
                // A place gets a new holder only after all ranks have run a view without the old one.
                let is_holder = holders[rank].is_none() || holders[rank] == roster.links[peer];
                gone.set(peer, !is_holder || (holders[rank].is_none() && !members.contains(rank)));
                if is_holder && dead.contains(rank) && unopened.contains(peer) {
                    let proof = if left.contains(rank) {
                        DeathProof::LeftJob
                    } else {
                        DeathProof::ProcessEnded
                    };
                    roster.agreement.mark_dead(peer, proof);
                }
            }
            roster.note_departures();
            let ourselves = is_evicted.then_some(roster.rank);
            gone.iter()
                .chain(ourselves)
                .for_each(|rank| roster.agreement.mark_evicted_by_job(rank));
        });
    }

    /// The job's ranks that are in its `recover` and wait for this one, and whether they recover
    /// only the failed buffers.
    pub fn recovering_ranks(&self) -> (RankSet, bool) {
        let roster = self.job_roster();
        let is_healthy = roster.error().is_none() && !self.job.is_recovering;
        match roster.epoch.as_ref().filter(|_| is_healthy) {
            None => Default::default(),
            Some(epoch) => {
                let number = self.job.next_recovery.max((epoch.view.epoch, 0));
                self.job.notices.in_recovery(epoch.view.members, number)
            }
        }
    }

    pub fn job_recovering(&self, job_rank: usize) -> ErrorKind {
        let job = &self.job_roster().agreement;
        let lost = self.job.reported.without(job.reachable().without(self.job.replaced));
        ErrorKind::JobRecovering { job_rank, lost: lost.to_vec() }
    }

    /// Ends the waits that keep this rank from joining the job's recovery, or from starting a
    /// failed attempt at it again.
    fn end_epochs_for_recovery(&mut self) {
        if let Some((_, ids)) =
            self.job.attempt.clone().filter(|(epoch, _)| epoch.error.get().is_some())
        {
            self.each_buffer(|roster, links| {
                if ids.contains(&roster.id) {
                    roster.interrupt(links, ErrorKind::EpochEnded);
                }
            });
        }
        let (ranks, only_failed) = self.recovering_ranks();
        let Some(first) = ranks.first() else {
            self.job.awaited_since = None;
            return;
        };
        let is_overdue =
            self.job.awaited_since.get_or_insert_with(Instant::now).elapsed() > STUCK_AFTER;
        let cause = self.job_recovering(first);
        let on_cpu = self.cpu_waits.values();
        let on_cpu = Vec::from_iter(
            on_cpu.filter_map(|it| Some((self.rosters.get(&it.roster)?.id, it.peer))),
        );
        self.each_buffer(|roster, links| {
            let in_kernel = roster.buffer.as_ref().and_then(|buffer| buffer.own.fresh_wait);
            let peers = on_cpu.iter().filter(|(id, _)| *id == roster.id).map(|&(_, peer)| peer);
            let peers = peers.chain(in_kernel.map(|wait| wait.peer));
            let is_stuck =
                peers.filter_map(|peer| roster.label.job_rank(peer)).any(|it| ranks.contains(it));
            if !only_failed || (is_overdue && is_stuck) {
                roster.interrupt(links, cause.clone());
            }
        });
    }

    /// Sends a heartbeat if one is due, or their period has changed. The job's silence limit is the
    /// shortest of any buffer on any of its ranks, so that it never lags behind a buffer.
    pub fn send_heartbeats(&mut self) {
        let (mut standings, mut timeouts, mut silence_limit) = (Vec::new(), Vec::new(), None);
        self.each_buffer(|roster, _| {
            standings.extend(roster.buffer.as_ref().map(|buffer| (roster.id, buffer.own.standing)));
            timeouts.extend(roster.page().map(|page| page.timeout()));
            silence_limit =
                silence_limit.into_iter().chain([roster.agreement.health.silence_limit()]).min();
        });
        let (linked, notices) = (self.job_roster().linked, &mut self.job.notices);
        notices.ours.silence_limit = silence_limit;
        notices.ours.num_spares = self.job.spares.applications().len();
        let theirs = notices.of(linked).filter_map(|(_, notice)| notice.silence_limit);
        let job_limit = theirs.chain(silence_limit).min().unwrap_or(DEFAULT_SILENCE_LIMIT);
        self.roster(JOB).0.agreement.health.set_silence_limit(job_limit);
        self.publish_notice();
        let period = period_for(timeouts.into_iter().chain([job_limit]));
        if self.last_heartbeat.1 == period && self.last_heartbeat.0.elapsed() < period {
            return;
        }
        self.last_heartbeat = (Instant::now(), period);
        let payload = wire::encode(&Heartbeat { period, standings });
        let frame = Tag::of(JOB_ID).encode(Kind::Heartbeat, &payload, 0);
        for id in self.watched_links() {
            self.links.get_mut(&id).into_iter().for_each(|link| link.post_heartbeat(&frame));
        }
    }

    /// Sends our notice if it has changed.
    pub fn publish_notice(&mut self) {
        if self.job.notices.table.set(self.job.notices.ours) {
            self.send_notices();
        }
    }

    /// Sends our own notice to every connected peer, and the others' to the overlay's neighbours.
    pub fn send_notices(&mut self) {
        let (job, notices) = (&self.rosters[&JOB], &mut self.job.notices);
        let [unsent, behind] = [&mut notices.table.unsent, &mut notices.behind].map(std::mem::take);
        let neighbours = job.overlay.as_ref().map(|overlay| overlay.neighbours).unwrap_or_default();
        let opened = job.agreement.health.opened().and(job.linked);
        for (peers, ranks) in
            [(opened.without(behind), unsent), (opened.and(behind), RankSet::all(job.links.len()))]
        {
            let own = ranks.and(RankSet::of(job.rank));
            for (peers, ranks) in [(peers.and(neighbours), ranks), (peers.without(neighbours), own)]
            {
                let entries =
                    if peers.is_empty() { Vec::new() } else { notices.table.entries(ranks) };
                if !entries.is_empty() && !job.said_goodbye {
                    let frame = Tag::of(JOB_ID).encode(Kind::Notices, &wire::encode(&entries), 0);
                    job.each_link(peers, &mut self.links, |link| link.post_state(&frame));
                }
            }
        }
    }

    pub fn has_unsent_news(&self) -> bool {
        let has_notices = !self.job.notices.table.unsent.is_empty();
        self.rosters.values().any(|roster| {
            let has_more = roster.buffer.is_none() && has_notices;
            roster.overlay.as_ref().is_some_and(|overlay| has_more || overlay.has_unsent())
        })
    }

    /// Sends each overlay's next batch.
    pub fn send_news(&mut self) {
        self.rosters.values_mut().for_each(|roster| roster.send_news(&mut self.links, false));
        self.send_notices();
    }

    /// Removes the unused links whose peers can no longer ask for our last words. An open one is
    /// left for its peer to close, which would take our closing it for our death.
    pub fn remove_unused_links(&mut self) {
        let open = self.rosters.values().filter(|roster| !roster.said_goodbye);
        let used =
            BTreeSet::from_iter(open.flat_map(|roster| roster.links.iter().flatten().copied()));
        let mut kept = 0;
        for id in Vec::from_iter(self.links.keys().rev().copied().filter(|id| !used.contains(id))) {
            let link = &self.links[&id];
            let is_over = matches!(link.health, Health::Dead(_))
                || (link.connection.is_none() && link.return_address.is_none());
            kept += usize::from(!is_over);
            if kept > MAX_UNUSED_LINKS || is_over {
                self.links.remove(&id);
            }
        }
    }
}
