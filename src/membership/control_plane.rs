//! A rank's connections to the others, which last from epoch to epoch, and all that they tell.

use rustix_futex_sync::{Condvar, Mutex};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::agreement::{Council, Trouble, View};
use super::connection::{Line, address};
use super::heartbeat::Pulse;
use super::process::PeerProcess;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Wait, root_of};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Frame, Kind};
use crate::memory::{ProgressPage, StatusPage};
use crate::protocol::read_fault;

/// How long a goodbye may wait for room in a socket, and then to be read across a network.
const PARTING_PATIENCE: Duration = Duration::from_millis(200);

/// What stays the same.
pub(crate) struct ControlConfig {
    pub rank: usize,
    pub capacity: usize,
    pub silence_limit: Duration,
    pub progress: ProgressPage,
}

pub(crate) struct ControlPlane {
    pub(super) office: ControlConfig,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

/// One epoch, or an attempt at one.
pub(super) struct Term {
    pub view: View,
    pub status: StatusPage,
    /// Set before the status says to stop.
    pub error: OnceLock<Error>,
}

pub(super) struct State {
    pub council: Council,
    /// By place.
    pub lines: Vec<Option<Line>>,
    /// By place: a line that can no longer be read. It still carries our stance, since the peer
    /// will take its closing for proof that it has heard all.
    pub severed: Vec<Option<Line>>,
    /// By place: of a peer over TCP whose process this rank can see.
    pub processes: Vec<Option<PeerProcess>>,
    /// To ranks that have been evicted. Closing one could look like our death, so that is theirs to
    /// do.
    pub parting: Vec<Line>,
    /// From each rank, in order, with the view that each frame is for.
    pub mail: Vec<VecDeque<(View, Frame)>>,
    pub term: Option<Arc<Term>>,
    pub pulse: Pulse,
    /// Since the current recovery began.
    pub aborted: bool,
    /// This rank has said goodbye; and nothing had gone wrong until then.
    pub gone: bool,
    gone_in_peace: bool,
    /// Peers that a test has cut off.
    pub muted: RankSet,
}

impl State {
    /// The lines in use, with their ranks.
    pub fn lines(&mut self) -> impl Iterator<Item = (usize, &mut Line)> {
        let muted = self.muted;
        let lines =
            self.lines.iter_mut().enumerate().filter(move |(peer, _)| !muted.contains(*peer));
        lines.filter_map(|(peer, line)| Some((peer, line.as_mut()?)))
    }

    /// Tells the peers of any change in our stance, and then parts from those who no longer count.
    pub fn publish(&mut self, due: bool) {
        if self.gone {
            return;
        }
        if let Some((payload, reason)) = self.pulse.beat(self.council.stance(), due) {
            self.lines().for_each(|(_, line)| line.beat(&payload, reason));
            self.severed.iter_mut().flatten().for_each(|line| line.beat(&payload, reason));
        }
        let outsiders = RankSet::all(self.lines.len()).without(self.council.roster());
        for peer in outsiders.without(self.muted).iter() {
            self.mail[peer].clear();
            (self.severed[peer], self.processes[peer]) = (None, None);
            self.parting.extend(self.lines[peer].take());
        }
        let excess = self.parting.len().saturating_sub(self.lines.len());
        self.parting.drain(..excess);
    }

    /// Gives the error that stands, which may be an earlier one.
    pub fn settle(&mut self, term: &Term, error: Error, tell_peers: bool) -> Error {
        if term.error.set(error.clone()).is_ok() {
            term.status.get().stop.store(1, SeqCst);
            term.status.get().doorbell.ring();
            if tell_peers && !self.gone {
                // First, so that a peer which is still setting this view up knows if it is
                // installed.
                self.publish(false);
                let payload = address(term.view, &wire::encode(&error));
                let members = self.lines().filter(|(peer, _)| term.view.members.contains(*peer));
                members.for_each(|(_, line)| line.post(Kind::Failure, &payload, Vec::new()));
            }
        }
        term.error.get().cloned().unwrap_or(error)
    }
}

impl ControlPlane {
    /// `view` is the founders' own, or the one that a newcomer finds.
    pub fn new(
        office: ControlConfig,
        view: View,
        connections: Vec<(usize, Connection)>,
    ) -> Arc<Self> {
        let ControlConfig { rank, capacity, silence_limit, .. } = office;
        let mut lines: Vec<_> = (0..capacity).map(|_| None).collect();
        let peers = connections.iter().map(|&(peer, _)| peer).collect();
        for (peer, connection) in connections {
            lines[peer] = Some(Line::new(connection, silence_limit));
        }
        let state = State {
            council: Council::new(rank, capacity, view, peers, silence_limit),
            lines,
            severed: (0..capacity).map(|_| None).collect(),
            processes: (0..capacity).map(|_| None).collect(),
            parting: Vec::new(),
            mail: (0..capacity).map(|_| VecDeque::new()).collect(),
            term: None,
            pulse: Pulse::new(rank, capacity),
            aborted: false,
            gone: false,
            gone_in_peace: false,
            muted: RankSet::default(),
        };
        Arc::new(Self { office, state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn installed(&self) -> View {
        self.state.lock().council.installed()
    }

    /// The ranks that may yet be in an epoch with this one.
    pub fn living(&self) -> RankSet {
        self.state.lock().council.living()
    }

    /// See [`Council::offer_to_leave`].
    pub fn offer_to_leave(&self, stayers: Option<RankSet>) {
        self.state.lock().council.offer_to_leave(stayers);
    }

    /// Ends the current epoch on all ranks, and any recovery on this one.
    pub fn abort(&self) {
        let mut state = self.state.lock();
        state.aborted = true;
        self.end(&mut state, ErrorKind::Aborted, true);
    }

    /// The same without telling the peers, on a rank that is about to leave. Says whether the epoch
    /// had no other error.
    pub fn abort_locally(&self) -> bool {
        let mut state = self.state.lock();
        state.aborted = true;
        state.gone_in_peace |= self.end(&mut state, ErrorKind::Aborted, false);
        state.gone_in_peace
    }

    /// Ends the current epoch, if nothing has yet, for a recovery or a change that begins now.
    pub fn end_epoch(&self, tell_peers: bool) {
        let mut state = self.state.lock();
        state.aborted = false;
        self.end(&mut state, ErrorKind::EpochEnded, tell_peers);
    }

    /// Says whether nothing else had ended it.
    fn end(&self, state: &mut State, cause: ErrorKind, tell_peers: bool) -> bool {
        let Some(term) = state.term.clone() else { return false };
        self.note_fault(state, &term);
        let sound = term.error.get().is_none();
        state.settle(&term, Error::from(cause).on(self.office.rank), tell_peers);
        self.changed.notify_all();
        sound
    }

    /// Ends the current epoch if anything calls for it. A cause that a rank has found and told
    /// comes before its consequences.
    pub(super) fn review(&self, state: &mut State) {
        let Some(term) = state.term.clone().filter(|term| term.error.get().is_none()) else {
            return;
        };
        self.note_fault(state, &term);
        let mut told = state.mail.iter().flatten();
        let told = told.find(|(view, frame)| *view == term.view && frame.kind == Kind::Failure);
        let told = told
            .map(|(_, frame)| wire::decode::<Error>(&frame.payload).unwrap_or_else(|error| error));
        let found = || {
            Some(Error::from(match state.council.trouble()? {
                Trouble::Lost(peer) => ErrorKind::PeerLost { peer },
                Trouble::Silent(peer) => {
                    ErrorKind::PeerUnreachable { peer, silence: self.office.silence_limit }
                }
                Trouble::Superseded => ErrorKind::EpochEnded,
                Trouble::Evicted => ErrorKind::Evicted,
            }))
        };
        // Passed on, since its finder may be cut off from some of the others.
        if let Some(error) = told.or_else(found) {
            state.settle(&term, error.on(self.office.rank), true);
        }
    }

    /// Ends the epoch if one of our kernels has failed.
    pub(super) fn note_fault(&self, state: &mut State, term: &Term) {
        let fault = &term.status.get().fault;
        // Pairs with the release in the kernels' `publish_fault`.
        if term.error.get().is_some() || fault.kind.load(Acquire) == 0 {
            return;
        }
        let mut kind = read_fault(fault);
        if let ErrorKind::Timeout { operation, sequence, peer, root, standings } = &mut kind {
            let wait = Wait { operation: *operation, sequence: *sequence, peer: *peer };
            let members = term.view.members.without(state.council.left());
            *standings = state.pulse.standings(members, wait, &state.council);
            *root = root_of(*peer, standings);
        }
        state.settle(term, Error::from(kind).on(self.office.rank), true);
    }

    /// The current epoch's error, unless it ended by the buffer's being dropped.
    pub fn failure(&self) -> Option<Error> {
        let state = self.state.lock();
        let error = state.term.as_ref().filter(|_| !state.gone_in_peace)?.error.get()?;
        Some(error.clone()).filter(|error| *error.kind() != ErrorKind::EpochEnded)
    }

    /// Tells the peers that we leave on purpose, and ends any wait of ours that remains.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        if state.gone {
            return;
        }
        state.gone_in_peace |= self.end(&mut state, ErrorKind::Aborted, false);
        state.publish(false);
        state.gone = true;
        state.lines().for_each(|(_, line)| line.post(Kind::Goodbye, &[], Vec::new()));
        let deadline = Deadline::after(PARTING_PATIENCE);
        while state.lines().any(|(_, line)| !line.flush()) && deadline.remaining().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Closing a TCP socket with unread bytes resets it, which may lose the goodbye. A peer
        // closes its own end once it has read that.
        let is_unread = |state: &mut State| {
            let hears = state.council.hears();
            state.lines().any(|(peer, line)| hears.contains(peer) && !line.connection.is_unix())
        };
        let patience = deadline.remaining().unwrap_or_default();
        drop(self.changed.wait_timeout_while(state, patience, is_unread));
    }

    /// Neither hears these peers nor speaks to them, until they are left out of a later call.
    #[cfg(feature = "unstable")]
    pub fn mute(&self, peers: RankSet) {
        let mut state = self.state.lock();
        state.muted = peers;
        state.pulse.repeat();
        state.publish(false);
    }
}
