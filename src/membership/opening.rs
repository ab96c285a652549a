//! Giving a link of a large job its first connection, once an overlay wants it or a call awaits it.
//!
//! Connecting blocks, so each attempt has a thread. If both ends dial at once, the higher rank's
//! attempt counts.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::control_plane::{ControlPlane, JOB, RosterKey, State};
use super::link::{Health, LinkId};
use crate::base::{Deadline, ErrorContext, RankSet, Result};
use crate::bootstrap::on_demand::{PeerAddress, PeerListener, await_confirmation, confirm};
use crate::bootstrap::redial::welcome;
use crate::bootstrap::wire::Connection;

/// The pause after the first failed attempt, which then doubles, and the longest.
const RETRY_PERIODS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
const MAX_ATTEMPTS_AT_ONCE: usize = 8;
/// How soon the thread that accepts notices that this rank has left the job.
const ACCEPT_PERIOD: Duration = Duration::from_millis(250);

impl State {
    /// Has the links to these ranks of a roster opened. They count as unreachable if that takes the
    /// silence limit.
    pub fn await_links(&mut self, key: RosterKey, peers: RankSet) {
        let roster = &self.rosters[&key];
        let peers = peers.without(roster.agreement.health.watched());
        for id in Vec::from_iter(peers.iter().filter_map(|peer| roster.links[peer])) {
            if self.links.get(&id).is_some_and(|link| link.health == Health::Unopened) {
                self.openings.entry(id).or_default();
                self.set_health(id, Health::Awaited);
            }
        }
    }

    /// Lets each overlay choose its neighbours, and has the links to them opened.
    pub fn update_overlays(&mut self) {
        let failed = self.openings.iter().filter(|pair| pair.1.failures > 0).map(|pair| *pair.0);
        let failed = Vec::from_iter(failed);
        for roster in self.rosters.values_mut().filter(|roster| !roster.said_goodbye) {
            let undialled = failed.iter().filter_map(|&id| roster.peer_of(id)).collect();
            let Some(overlay) = &mut roster.overlay else { continue };
            let new = overlay.update(&mut roster.agreement, undialled);
            roster.send_all_news(new, &mut self.links);
            for id in new.iter().filter_map(|peer| roster.links[peer]) {
                if self.links.get(&id).is_some_and(|link| link.health.is_unopened()) {
                    self.openings.entry(id).or_default();
                }
            }
            if roster.buffer.is_none() {
                self.job.notices.behind = self.job.notices.behind.or(new);
            }
        }
    }

    pub fn has_links_to_open(&self) -> bool {
        self.openings.values().any(|opening| opening.failures == 0 && opening.is_due())
    }

    /// The peer's number in the job, if this link to it is yet to be opened.
    fn unopened_peer(&self, id: LinkId) -> Option<usize> {
        let job = self.job_roster();
        let peer = self.links.get(&id).filter(|link| link.health.is_unopened())?.job_rank?;
        let is_current = job.links[peer] == Some(id) && job.agreement.living().contains(peer);
        (is_current && !job.said_goodbye && !self.is_closed).then_some(peer)
    }

    /// A neighbour that the ring has passed over is not dialled again.
    fn is_wanted(&self, id: LinkId) -> bool {
        let mut overlays = self.rosters.values().filter_map(|it| Some((it.overlay.as_ref()?, it)));
        self.links[&id].health == Health::Awaited
            || overlays.any(|(overlay, it)| {
                it.peer_of(id).is_some_and(|peer| overlay.neighbours.contains(peer))
            })
    }
}

impl ControlPlane {
    pub fn start_openings(self: &Arc<Self>, state: &mut State) {
        let ids = Vec::from_iter(state.openings.keys().copied());
        let mut running = state.openings.values().filter(|opening| opening.is_dialling).count();
        for id in ids {
            let Some(peer) = state.unopened_peer(id) else {
                state.openings.remove(&id);
                continue;
            };
            if running == MAX_ATTEMPTS_AT_ONCE || !state.openings[&id].is_due() {
                continue;
            }
            let (rank, info) = (state.job_roster().rank, &state.job.info);
            let listener = info.listeners[peer].as_ref().filter(|_| state.is_wanted(id));
            let Some(listener) = listener else {
                state.openings.entry(id).or_default().pause = Deadline::after(RETRY_PERIODS[1]);
                continue;
            };
            let hosts = [rank, peer].map(|rank| &info.host_infos[rank]);
            let (address, plane) = (PeerAddress::new(&self.token, listener, hosts), self.clone());
            let thread = std::thread::Builder::new().name("ebuf-dial".into());
            let dialling = thread.spawn(move || plane.end_attempt(id, address.dial(rank)));
            state.openings.entry(id).or_default().is_dialling = dialling.is_ok();
            running += 1;
        }
    }

    fn end_attempt(&self, id: LinkId, welcomed: Option<Connection>) {
        let mut state = self.state.lock();
        let ours = state.job.info.listeners[state.job_roster().rank].as_ref();
        let ours = ours.filter(|_| state.unopened_peer(id).is_some());
        if let Some((connection, _)) = welcomed.zip(ours).filter(|(it, ours)| confirm(it, ours)) {
            self.open(&mut state, id, connection);
        } else if let Some(opening) = state.openings.get_mut(&id) {
            let [shortest, longest] = RETRY_PERIODS;
            let pause = longest.min(shortest * (1 << opening.failures.min(8)));
            (opening.is_dialling, opening.pause) = (false, Deadline::after(pause));
            opening.failures += 1;
        }
        self.wake_watchdog();
    }

    fn open(&self, state: &mut State, id: LinkId, connection: Connection) {
        state.openings.remove(&id);
        let connection = state.prepare(connection);
        state.links.get_mut(&id).into_iter().zip([connection]).for_each(|(it, new)| it.open(new));
        state.set_health(id, Health::Connected);
        state.bring_up_to_date(id);
        // An epoch's end is passed from neighbour to neighbour.
        for roster in state.rosters.values() {
            if let Some((frame, link)) = roster.failure.as_ref().zip(state.links.get_mut(&id)) {
                roster.peer_of(id).into_iter().for_each(|_| link.post(frame));
            }
        }
        self.introduce(state, id);
        self.changed.notify_all();
    }

    /// Starts the thread that accepts the peers which dial this rank.
    pub fn accept_at(self: &Arc<Self>, mut listener: PeerListener) -> Result<()> {
        let plane = Arc::downgrade(self);
        let is_open = |plane: &Arc<Self>| !plane.state.lock().is_closed;
        let accept = move || {
            while Weak::upgrade(&plane).filter(is_open).is_some() {
                match listener.accept(Deadline::after(ACCEPT_PERIOD)) {
                    Ok(dialler) => dialler
                        .zip(plane.upgrade())
                        .into_iter()
                        .for_each(|(it, plane)| plane.answer(it)),
                    Err(error) => {
                        tracing::warn!(%error, "a peer's control connection is not accepted");
                        std::thread::sleep(RETRY_PERIODS[1]);
                    }
                }
            }
        };
        let thread = std::thread::Builder::new().name("ebuf-accept".into());
        thread.spawn(accept).map(drop).context("start a thread")
    }

    fn answer(self: Arc<Self>, (peer, connection): (usize, Connection)) {
        let mut state = self.state.lock();
        let (job, _) = state.roster(JOB);
        let (rank, id) = (job.rank, job.links.get(peer).copied().flatten());
        let Some(id) = id.filter(|&id| state.unopened_peer(id).is_some()) else { return };
        let Some(theirs) = state.job.info.listeners[peer].clone() else { return };
        let opening = state.openings.entry(id).or_default();
        if opening.is_accepting || (opening.is_dialling && rank > peer) || !welcome(&connection) {
            return;
        }
        let plane = self.clone();
        let finish = move || {
            let is_unopened = || plane.state.lock().unopened_peer(id).is_some();
            let is_confirmed = await_confirmation(&connection, &theirs, &is_unopened);
            let mut state = plane.state.lock();
            state.openings.entry(id).and_modify(|opening| opening.is_accepting = false);
            if is_confirmed && state.unopened_peer(id).is_some() {
                plane.open(&mut state, id, connection);
            }
            plane.wake_watchdog();
        };
        let thread = std::thread::Builder::new().name("ebuf-accept".into());
        opening.is_accepting = thread.spawn(finish).is_ok();
    }
}
