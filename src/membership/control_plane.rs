//! A rank's control connections and what it has learnt through them, and the ways to end an epoch.

use rustix_futex_sync::{Condvar, Mutex};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::agreement::{View, ViewAgreement, ViewFailure};
use super::connection::{PeerConnection, tag_with_view};
use super::heartbeat::Heartbeats;
use super::process::PeerProcess;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Wait, root_of};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Frame, Kind};
use crate::memory::{ProgressPage, StatusPage};
use crate::protocol::read_fault;

/// How long a goodbye may wait for room in a socket, and then to be read across a network.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(200);

/// The control plane's settings, which are the same in every epoch.
pub(crate) struct ControlConfig {
    pub rank: usize,
    pub capacity: usize,
    pub silence_limit: Duration,
    pub progress: ProgressPage,
}

/// A rank's control connections and its part in the agreement. It lasts as long as the buffer.
///
/// The order of calls is:
///
/// 1. `new`, then `Watchdog::start`. The watchdog's thread does all the reading.
/// 2. An epoch begins (`epoch.rs`), which gives a `Membership`: by `begin_first_epoch` on an
///    initial rank, `begin_next_epoch` in a planned change, or `agree_on_view` in a recovery. After
///    the last two, the set-up ends with `Membership::install`.
/// 3. The epoch ends at its first error, or by `abort` or `end_epoch`. A recovery or a change
///    always calls `end_epoch`, and goes back to step 2.
/// 4. `leave` says goodbye to the peers.
pub(crate) struct ControlPlane {
    pub(super) config: ControlConfig,
    pub(super) state: Mutex<State>,
    /// Wakes the threads that wait for a frame, a vote or the epoch's end.
    pub(super) changed: Condvar,
}

/// The view and the first error of one epoch, or of an attempt to set one up.
pub(super) struct EpochStatus {
    pub view: View,
    pub page: StatusPage,
    /// The epoch's first error. It is set before the page's stop flag.
    pub error: OnceLock<Error>,
}

/// What the callers' threads and the watchdog share, under the control plane's lock.
pub(super) struct State {
    pub agreement: ViewAgreement,
    /// By rank slot.
    pub connections: Vec<Option<PeerConnection>>,
    /// By rank slot: a connection that can no longer be read. It still carries our heartbeats,
    /// since the peer takes its closing as proof that it has read our last state.
    pub send_only: Vec<Option<PeerConnection>>,
    /// By rank slot: the process of a TCP peer, if this rank can see it.
    pub processes: Vec<Option<PeerProcess>>,
    /// Connections to evicted ranks. Closing one could look like our death, so the peer closes it.
    pub retired: Vec<PeerConnection>,
    /// By rank slot: the data and failure frames received, in order, each with its view.
    pub inboxes: Vec<VecDeque<(View, Frame)>>,
    /// The current epoch, or the latest one if it has ended.
    pub epoch: Option<Arc<EpochStatus>>,
    pub heartbeats: Heartbeats,
    /// Whether the buffer has been aborted since the last `end_epoch`.
    pub aborted: bool,
    pub said_goodbye: bool,
    /// The epoch had no error until this rank began to leave.
    left_cleanly: bool,
    /// Peers that a test has cut off.
    pub muted: RankSet,
}

impl State {
    /// The open connections that are not muted, with their peers.
    pub fn connections(&mut self) -> impl Iterator<Item = (usize, &mut PeerConnection)> {
        let muted = self.muted;
        let connections =
            self.connections.iter_mut().enumerate().filter(move |(peer, _)| !muted.contains(*peer));
        connections.filter_map(|(peer, connection)| Some((peer, connection.as_mut()?)))
    }

    /// Sends a heartbeat if our state has changed or one is `due`. Then retires the connections of
    /// ranks that are no longer voters, which have thus been told of their eviction.
    pub fn publish(&mut self, due: bool) {
        if self.said_goodbye {
            return;
        }
        let own_state = self.agreement.own_state();
        if let Some((payload, reason)) = self.heartbeats.next_to_send(own_state, due) {
            self.connections().for_each(|(_, peer)| peer.post_heartbeat(&payload, reason));
            self.send_only
                .iter_mut()
                .flatten()
                .for_each(|peer| peer.post_heartbeat(&payload, reason));
        }
        let non_voters = RankSet::all(self.connections.len()).without(self.agreement.voters());
        for peer in non_voters.without(self.muted).iter() {
            self.inboxes[peer].clear();
            (self.send_only[peer], self.processes[peer]) = (None, None);
            self.retired.extend(self.connections[peer].take());
        }
        let excess = self.retired.len().saturating_sub(self.connections.len());
        self.retired.drain(..excess);
    }

    /// Ends `epoch` with `error` and stops its kernels, unless it has ended already. Gives the
    /// epoch's first error.
    pub fn set_error(&mut self, epoch: &EpochStatus, error: Error, tell_peers: bool) -> Error {
        if epoch.error.set(error.clone()).is_ok() {
            epoch.page.get().stop.store(1, SeqCst);
            epoch.page.get().doorbell.ring();
            if tell_peers && !self.said_goodbye {
                // Our state goes before the error, so that a peer which is still setting this view
                // up learns whether it is installed.
                self.publish(false);
                let payload = tag_with_view(epoch.view, &wire::encode(&error));
                let members =
                    self.connections().filter(|(peer, _)| epoch.view.members.contains(*peer));
                members.for_each(|(_, peer)| peer.post(Kind::Failure, &payload, Vec::new()));
            }
        }
        epoch.error.get().cloned().unwrap_or(error)
    }
}

impl ControlPlane {
    /// `view` is the initial ranks' view, or on a newcomer the job's installed one.
    pub fn new(
        config: ControlConfig,
        view: View,
        connections: Vec<(usize, Connection)>,
    ) -> Arc<Self> {
        let ControlConfig { rank, capacity, silence_limit, .. } = config;
        let mut by_rank: Vec<_> = (0..capacity).map(|_| None).collect();
        let peers = connections.iter().map(|&(peer, _)| peer).collect();
        for (peer, connection) in connections {
            by_rank[peer] = Some(PeerConnection::new(connection, silence_limit));
        }
        let state = State {
            agreement: ViewAgreement::new(rank, capacity, view, peers, silence_limit),
            connections: by_rank,
            send_only: (0..capacity).map(|_| None).collect(),
            processes: (0..capacity).map(|_| None).collect(),
            retired: Vec::new(),
            inboxes: (0..capacity).map(|_| VecDeque::new()).collect(),
            epoch: None,
            heartbeats: Heartbeats::new(rank, capacity),
            aborted: false,
            said_goodbye: false,
            left_cleanly: false,
            muted: RankSet::default(),
        };
        Arc::new(Self { config, state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn installed(&self) -> View {
        self.state.lock().agreement.installed()
    }

    /// The ranks that may yet be in an epoch with this one.
    pub fn living(&self) -> RankSet {
        self.state.lock().agreement.living()
    }

    /// See [`ViewAgreement::offer_to_leave`].
    pub fn offer_to_leave(&self, remaining: Option<RankSet>) {
        self.state.lock().agreement.offer_to_leave(remaining);
    }

    /// Ends the current epoch on all ranks, and any recovery on this one.
    pub fn abort(&self) {
        let mut state = self.state.lock();
        state.aborted = true;
        self.end(&mut state, ErrorKind::Aborted, true);
    }

    /// Like [`abort`](Self::abort) without telling the peers, for a rank that is about to leave.
    /// True if the epoch had no other error.
    pub fn abort_locally(&self) -> bool {
        let mut state = self.state.lock();
        state.aborted = true;
        state.left_cleanly |= self.end(&mut state, ErrorKind::Aborted, false);
        state.left_cleanly
    }

    /// Ends the current epoch, if nothing has yet, for a recovery or a change that begins now.
    pub fn end_epoch(&self, tell_peers: bool) {
        let mut state = self.state.lock();
        state.aborted = false;
        self.end(&mut state, ErrorKind::EpochEnded, tell_peers);
    }

    /// Ends the current epoch with `cause`. True if nothing else had ended it.
    fn end(&self, state: &mut State, cause: ErrorKind, tell_peers: bool) -> bool {
        let Some(epoch) = state.epoch.clone() else { return false };
        self.check_kernel_fault(state, &epoch);
        let was_healthy = epoch.error.get().is_none();
        state.set_error(&epoch, Error::from(cause).on(self.config.rank), tell_peers);
        self.changed.notify_all();
        was_healthy
    }

    /// Ends the current epoch if it has a reason to. Causes are looked for before their
    /// consequences: our kernels' fault, then a peer's error, then a lost or silent member.
    pub(super) fn check_epoch(&self, state: &mut State) {
        let Some(epoch) = state.epoch.clone().filter(|epoch| epoch.error.get().is_none()) else {
            return;
        };
        self.check_kernel_fault(state, &epoch);
        let mut frames = state.inboxes.iter().flatten();
        let reported =
            frames.find(|(view, frame)| *view == epoch.view && frame.kind == Kind::Failure);
        let reported = reported
            .map(|(_, frame)| wire::decode::<Error>(&frame.payload).unwrap_or_else(|error| error));
        let detected = || {
            Some(Error::from(match state.agreement.failure()? {
                ViewFailure::Lost(peer) => ErrorKind::PeerLost { peer },
                ViewFailure::Silent(peer) => {
                    ErrorKind::PeerUnreachable { peer, silence: self.config.silence_limit }
                }
                ViewFailure::Superseded => ErrorKind::EpochEnded,
                ViewFailure::Evicted => ErrorKind::Evicted,
            }))
        };
        // A peer's error is forwarded too, since that peer may be cut off from some of the others.
        if let Some(error) = reported.or_else(detected) {
            state.set_error(&epoch, error.on(self.config.rank), true);
        }
    }

    /// Ends the epoch if one of our kernels has failed.
    pub(super) fn check_kernel_fault(&self, state: &mut State, epoch: &EpochStatus) {
        let fault = &epoch.page.get().fault;
        // Pairs with the release in the kernels' `publish_fault`.
        if epoch.error.get().is_some() || fault.kind.load(Acquire) == 0 {
            return;
        }
        let mut kind = read_fault(fault);
        if let ErrorKind::Timeout { operation, sequence, peer, root, standings } = &mut kind {
            let wait = Wait { operation: *operation, sequence: *sequence, peer: *peer };
            let members = epoch.view.members.without(state.agreement.left());
            *standings = state.heartbeats.standings(members, wait, &state.agreement);
            *root = root_of(*peer, standings);
        }
        state.set_error(epoch, Error::from(kind).on(self.config.rank), true);
    }

    /// The current epoch's error, unless it ended for a recovery, a change or a clean departure.
    pub fn failure(&self) -> Option<Error> {
        let state = self.state.lock();
        let error = state.epoch.as_ref().filter(|_| !state.left_cleanly)?.error.get()?;
        Some(error.clone()).filter(|error| *error.kind() != ErrorKind::EpochEnded)
    }

    /// Tells the peers that we leave on purpose, and ends any wait of ours that remains.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        if state.said_goodbye {
            return;
        }
        state.left_cleanly |= self.end(&mut state, ErrorKind::Aborted, false);
        state.publish(false);
        state.said_goodbye = true;
        state.connections().for_each(|(_, peer)| peer.post(Kind::Goodbye, &[], Vec::new()));
        let deadline = Deadline::after(GOODBYE_TIMEOUT);
        while state.connections().any(|(_, peer)| !peer.flush()) && deadline.remaining().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Closing a TCP socket with unread bytes resets it, which may lose the goodbye. A peer
        // closes its own end once it has read that.
        let is_unread = |state: &mut State| {
            let reachable = state.agreement.reachable();
            state
                .connections()
                .any(|(peer, connection)| reachable.contains(peer) && !connection.socket.is_unix())
        };
        let timeout = deadline.remaining().unwrap_or_default();
        drop(self.changed.wait_timeout_while(state, timeout, is_unread));
    }

    /// For tests: neither reads from `peers` nor sends to them, until a later call leaves them out.
    #[cfg(feature = "unstable")]
    pub fn mute(&self, peers: RankSet) {
        let mut state = self.state.lock();
        state.muted = peers;
        state.heartbeats.force_next();
        state.publish(false);
    }
}
