//! The state that the callers' threads and the watchdog share, and the round that keeps it current.

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::agreement::DeathProof;
use super::connection::{JOB_ID, PeerConnection, Tag};
use super::heartbeat::{Heartbeat, Pace, period_for};
use super::inquiry::Inquiries;
use super::job_state::{JobState, RECOVER_FAILED};
use super::link::{Health, Link, LinkId, Links};
use super::process::{OwnProcess, PeerProcess, ProcessId};
use super::roster::Roster;
use crate::base::{Deadline, ErrorKind, MAX_JOB_RANKS, RankSet};
use crate::bootstrap::redial::{RedialListeners, ReturnAddress};
use crate::bootstrap::wire::{Connection, Kind};
use crate::bootstrap::{Token, wire};

/// A buffer's default, and the job's while none of its ranks has a buffer.
pub(crate) const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long the queued work of a rank that recovers is given to arrive, before a buffer that still
/// waits for that rank counts as stuck.
const STUCK_AFTER: Duration = Duration::from_millis(100);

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
    pub inquiries: Inquiries,
    pub cpu_waits: BTreeMap<usize, CpuWait>,
    /// The next number for a link, a roster or a wait.
    pub next_number: usize,
    /// When the last heartbeat was sent, and its pace.
    pub last_heartbeat: (Instant, Pace),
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

/// The first frame on a TCP connection.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub process: Option<ProcessId>,
    pub return_address: Option<ReturnAddress>,
}

impl ControlPlane {
    pub fn wake_watchdog(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Sleeps until the state changes or for `limit`. Snapshots show the `wait` meanwhile.
    pub fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        wait: CpuWait,
        limit: Duration,
    ) -> MutexGuard<'a, State> {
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
        let id = state.take_number();
        let addresses = connection.addresses();
        let mut link = Link::new(state.prepare(connection), job_rank);
        if let Some([ours, _]) = addresses {
            if state.process.is_none() {
                state.process = OwnProcess::new();
            }
            let return_address = state.listeners.return_address(ours, &self.token, id);
            let warn =
                |error: &_| tracing::warn!(%error, "a cut connection will not be made again");
            let introduction = Introduction {
                process: state.process.as_ref().map(|process| process.id),
                return_address: return_address.inspect_err(warn).ok(),
            };
            link.post(&Tag::of(JOB_ID).encode(Kind::Introduction, &wire::encode(&introduction), 0));
        }
        state.links.insert(id, link);
        // The peer needs our pace, and the watchdog the socket.
        state.last_heartbeat.1 = Pace::default();
        self.wake_watchdog();
        id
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
    }

    pub fn prepare(&self, connection: Connection) -> PeerConnection {
        self.set_ack_timeout(&connection);
        PeerConnection::new(connection)
    }

    /// TCP must not give up on a peer before any buffer would.
    pub fn set_ack_timeout(&self, connection: &Connection) {
        let limits = self.rosters.values().map(|roster| roster.agreement.silence_limit());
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

    /// The links that some roster needs. The others are to evicted ranks and to those that left.
    pub fn used_links(&self) -> BTreeSet<LinkId> {
        let open = self.rosters.values().filter(|roster| !roster.said_goodbye);
        open.flat_map(|roster| roster.links.iter().flatten().copied()).collect()
    }

    /// Records what is known of a link's peer, in every roster that has it.
    pub fn set_health(&mut self, id: LinkId, health: Health) {
        if let Some(link) = self.links.get_mut(&id) {
            let had_spares = link.heartbeat.as_ref().is_some_and(|it| it.pace.num_spares > 0);
            if std::mem::replace(&mut link.health, health) != health && had_spares {
                self.job.contact_lost_at = Some(Instant::now());
            }
        }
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
    }

    /// Tells each buffer which of its ranks the job has evicted.
    fn follow_job(&mut self) {
        let (job, members) = (self.job_roster(), self.job.vote.confirmed.members);
        let (holders, is_evicted) = (job.links.clone(), job.agreement.is_evicted());
        self.each_buffer(|roster, links| {
            // A place gets a new holder only after all ranks have run a view without the old one.
            let is_gone = |peer: usize| {
                let job_rank = roster.links[peer].and_then(|id| links.get(&id)?.job_rank);
                job_rank.is_some_and(|rank| match holders[rank] {
                    None => !members.contains(rank),
                    holder => holder != roster.links[peer],
                })
            };
            let gone = RankSet::all(roster.links.len()).filter(is_gone);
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
        let view = roster.epoch.as_ref().filter(|_| is_healthy).map(|epoch| epoch.view);
        let first_frame =
            |rank: usize| roster.inboxes[rank].iter().find(|pair| Some(pair.0) == view);
        let ranks = RankSet::all(roster.inboxes.len()).filter(|rank| first_frame(rank).is_some());
        let call = ranks
            .first()
            .and_then(first_frame)
            .and_then(|(_, frame)| wire::decode::<(String, Value)>(&frame.payload).ok());
        (ranks, call.is_some_and(|(call, _)| call == RECOVER_FAILED))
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

    /// Sends a heartbeat if one is due, or the pace has changed. The job's silence limit is the
    /// shortest of any buffer on any of its ranks, so that it never lags behind a buffer.
    pub fn send_heartbeats(&mut self) {
        let (mut standings, mut timeouts, mut silence_limit) = (Vec::new(), Vec::new(), None);
        self.each_buffer(|roster, _| {
            standings.extend(roster.buffer.as_ref().map(|buffer| (roster.id, buffer.own.standing)));
            timeouts.extend(roster.page().map(|page| page.timeout()));
            silence_limit =
                silence_limit.into_iter().chain([roster.agreement.silence_limit()]).min();
        });
        let (job, links) = self.roster(JOB);
        let theirs = job
            .links
            .iter()
            .flatten()
            .filter_map(|id| links.get(id)?.heartbeat.as_ref()?.pace.silence_limit);
        let job_limit = theirs.chain(silence_limit).min().unwrap_or(DEFAULT_SILENCE_LIMIT);
        job.agreement.set_silence_limit(job_limit);
        let period = period_for(timeouts.into_iter().chain([job_limit]));
        let pace = Pace { period, silence_limit, num_spares: self.job.spares.applications().len() };
        if self.last_heartbeat.1 == pace && self.last_heartbeat.0.elapsed() < period {
            return;
        }
        self.last_heartbeat = (Instant::now(), pace);
        let payload = wire::encode(&Heartbeat { pace, standings });
        let frame = Tag::of(JOB_ID).encode(Kind::Heartbeat, &payload, 0);
        for id in self.used_links() {
            self.links.get_mut(&id).into_iter().for_each(|link| link.post_heartbeat(&frame));
        }
    }

    /// Removes the unused links whose peers can no longer ask for our last words. An open one is
    /// left for its peer to close, which would take our closing it for our death.
    pub fn remove_unused_links(&mut self) {
        let (used, mut kept) = (self.used_links(), 0);
        for id in Vec::from_iter(self.links.keys().rev().copied().filter(|id| !used.contains(id))) {
            kept += 1;
            let link = &self.links[&id];
            let is_over = matches!(link.health, Health::Dead(_))
                || (link.connection.is_none() && link.return_address.is_none());
            if kept > MAX_JOB_RANKS || is_over {
                self.links.remove(&id);
            }
        }
    }
}
