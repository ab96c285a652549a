//! The thread that reads the links, sends heartbeats, and looks for faults of this rank's kernels.
//! It makes no CUDA call, so nothing on the GPU can hold it up.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::connection::PeerConnection;
use super::control_plane::{ControlPlane, JOB, RosterKey, State};
#[cfg(feature = "metrics")]
use super::export::EXPORT_PERIOD;
use super::link::{Health, Link, LinkId};
use crate::base::{Deadline, ErrorContext, Result};

/// The longest that a kernel's fault waits to be passed on.
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// The time between an overlay's batches.
const NEWS_PERIOD: Duration = Duration::from_millis(2);
/// If a large job has more ranks on each core, both periods are longer in proportion.
const RANKS_PER_CORE: usize = 8;
/// How long a goodbye may wait for room in a socket, and then to be read across a network.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(200);
/// How long it may wait for peers to get the data of calls that have returned here. In a large job
/// this too grows with the ranks on each core.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);

/// Owns the thread that serves a control plane. The job's groups and buffers share it, and the rank
/// leaves the job when the last of them is dropped.
pub(super) struct Watchdog {
    pub plane: Arc<ControlPlane>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(plane: Arc<ControlPlane>) -> Result<Self> {
        let (shared, thread) =
            (plane.clone(), std::thread::Builder::new().name("ebuf-watcher".into()));
        let thread = thread.spawn(move || shared.watch()).context("start the watcher thread")?;
        Ok(Self { plane, thread: Some(thread) })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.plane.leave(JOB);
        self.plane.state.lock().is_closed = true;
        self.plane.wake_watchdog();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        // The thread that dials may hold the control plane for a little longer.
        self.plane.state.lock().close_sockets();
    }
}

impl ControlPlane {
    /// Says goodbye to the ranks of a buffer or of the job, and waits briefly until they have it.
    pub fn leave(&self, key: RosterKey) {
        let mut state = self.state.lock();
        let (roster, links) = state.roster(key);
        if roster.said_goodbye {
            return;
        }
        roster.say_goodbye(links);
        self.changed.notify_all();
        let any_connection = |state: &mut State, test: fn(&PeerConnection) -> bool| {
            let (roster, links) = state.roster(key);
            let peers = roster.agreement.reachable().and(roster.agreement.health.opened());
            peers.iter().any(|peer| {
                roster.link(peer, links).and_then(Link::active).is_some_and(|it| test(it))
            })
        };
        // The process may end next, and a peer that is still in a call would lack our part.
        let timeout = DELIVERY_TIMEOUT * state.crowding();
        let is_delivering = |state: &mut State| any_connection(state, |it| it.is_delivering);
        let (mut state, _) = self.changed.wait_timeout_while(state, timeout, is_delivering);
        // A peer that has not read by now delays no further goodbye.
        let (roster, links) = state.roster(key);
        roster.each_link(roster.agreement.reachable(), links, |link| {
            link.active().into_iter().for_each(|it| it.is_delivering = false);
        });
        // The process's end also resets a TCP socket with unread bytes, which may lose the goodbye. So a peer
        // confirms it, or for the job's closes its end.
        let is_under_way =
            |state: &mut State| any_connection(state, |it| it.has_backlog() || !it.is_unix);
        drop(self.changed.wait_timeout_while(state, GOODBYE_TIMEOUT, is_under_way));
    }

    fn watch(self: &Arc<Self>) {
        let (mut last_tick, mut next_chores) = (Instant::now(), Deadline::now());
        #[cfg(feature = "metrics")]
        let mut next_export = Deadline::after(EXPORT_PERIOD);
        let (crowding, mut next_news) = (self.state.lock().crowding(), Deadline::now());
        let mut next_sweep = Deadline::now();
        loop {
            let (readable, watched) = self.await_links(POLL_PERIOD * crowding, next_news);
            let mut state = self.state.lock();
            if state.is_closed {
                return;
            }
            state.tick(std::mem::replace(&mut last_tick, Instant::now()).elapsed());
            for id in watched {
                let connection = state.links.get_mut(&id).and_then(|link| link.active());
                let Some(connection) = connection else { continue };
                connection.flush();
                if readable.contains(&id) || connection.has_send_error() {
                    state.read(id);
                }
            }
            state.advance();
            state.send_heartbeats();
            if state.has_unsent_news() && next_news.remaining().is_none() {
                next_news = Deadline::after(NEWS_PERIOD * crowding);
                state.send_news();
            }
            self.start_openings(&mut state);
            if next_sweep.remaining().is_none() {
                // This takes the longer the more ranks there are.
                let num_links = state.links.len() as u32;
                next_sweep = Deadline::after(POLL_PERIOD * crowding * (num_links / 16));
                state.remove_unused_links();
            }
            if next_chores.remaining().is_none() {
                next_chores = Deadline::after(POLL_PERIOD * crowding / 2);
                state.accept_redials();
                self.start_dialling(&mut state);
                state.job.spares.bind();
                state.job.spares.update();
                state.serve_inquiries();
            }
            self.changed.notify_all();
            let traps = state.requested_traps();
            drop(state);
            traps.into_iter().for_each(|trap| trap.log_and_allow());
            #[cfg(feature = "metrics")]
            if next_export.remaining().is_none() {
                next_export = Deadline::after(EXPORT_PERIOD);
                self.export(|_| true);
            }
        }
    }

    /// Passes the counters of the `chosen` buffers to the program's recorder, without the lock.
    #[cfg(feature = "metrics")]
    pub fn export(&self, chosen: impl Fn(RosterKey) -> bool) {
        let state = self.state.lock();
        let rosters = state.rosters.iter().filter(|pair| chosen(*pair.0)).map(|pair| pair.1);
        let exporters = Vec::from_iter(rosters.filter_map(|roster| {
            Some((roster.buffer.as_ref()?.exporter.clone(), roster.label.clone()))
        }));
        drop(state);
        exporters.iter().for_each(|(exporter, label)| exporter.export(label));
    }

    /// Sleeps until there is something to read or room to send, for at most `period`, or until news
    /// are due. Gives the readable links, and all that have a connection.
    fn await_links(&self, period: Duration, next_news: Deadline) -> (Vec<LinkId>, Vec<LinkId>) {
        let (mut state, mut watched, mut all) = (self.state.lock(), Vec::new(), Vec::new());
        for (&id, link) in &mut state.links {
            let is_read = link.health == Health::Connected;
            let Some(connection) = link.active() else { continue };
            all.push(id);
            if is_read {
                let mut flags = PollFlags::IN;
                flags.set(PollFlags::OUT, connection.has_backlog());
                watched.push((id, connection.socket.clone(), flags));
            }
        }
        let period = match state.has_unsent_news() {
            true => next_news.remaining().unwrap_or_default(),
            false => period,
        };
        drop(state);
        let sockets = watched.iter().map(|(_, socket, flags)| PollFd::new(socket, *flags));
        let mut sources = Vec::from_iter(sockets.chain([PollFd::new(&self.wake, PollFlags::IN)]));
        // An interruption only makes this round early.
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(period).ok().as_ref());
        if sources.last().is_some_and(|wake| !wake.revents().is_empty()) {
            let _ = rustix::io::read(&self.wake, &mut [0; 8]);
        }
        let is_readable =
            |source: &PollFd<'_>| !source.revents().difference(PollFlags::OUT).is_empty();
        let readable = watched.iter().zip(&sources).filter(|pair| is_readable(pair.1));
        (readable.map(|pair| pair.0.0).collect(), all)
    }
}

impl State {
    /// How many times too many of a large job's ranks share this host's cores.
    pub fn crowding(&self) -> u32 {
        let (info, rank) = (&self.job.info, self.job_roster().rank);
        let here = info.host_infos.iter().filter(|it| it.shares_loopback(&info.host_infos[rank]));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if info.is_large() { (here.count() / cores / RANKS_PER_CORE).max(1) as u32 } else { 1 }
    }
}
