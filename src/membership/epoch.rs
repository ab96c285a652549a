//! Beginning an epoch, and a rank's handle on it.

use rustix_futex_sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use super::agreement::{Verdict, View};
use super::connection::Line;
use super::control_plane::{ControlPlane, State, Term};
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result};
use crate::bootstrap::wire::Connection;
use crate::memory::StatusPage;

/// A rank's part in one epoch.
#[derive(Clone)]
pub(crate) struct Membership {
    pub control: Arc<ControlPlane>,
    pub(super) term: Arc<Term>,
    pub status: StatusPage,
}

impl Membership {
    pub fn view(&self) -> View {
        self.term.view
    }

    /// The epoch's error, if it has one. While it has none this is two loads.
    pub fn check(&self) -> Result<()> {
        let status = self.status.get();
        if status.fault.kind.load(Relaxed) == 0 && status.stop.load(Relaxed) == 0 {
            return Ok(());
        }
        Err(self.fail(ErrorKind::Aborted.into()))
    }

    /// Ends the epoch on all ranks. Gives the error that stands, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        // Under the lock, so that no thread can see the error and say goodbye before it is sent.
        let (control, mut state) = (&self.control, self.control.state.lock());
        control.note_fault(&mut state, &self.term);
        control.changed.notify_all();
        state.settle(&self.term, error.on(control.office.rank), true)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.status.get().left.load(Acquire) >> peer & 1 == 1
    }
}

impl ControlPlane {
    /// Begins the founders' epoch.
    pub fn found(self: &Arc<Self>, status: StatusPage) -> Membership {
        let state = self.state.lock();
        let view = state.council.installed();
        self.begin(state, view, status)
    }

    /// Begins the next epoch with `members`, as all ranks of this one have agreed to.
    pub fn advance(
        self: &Arc<Self>,
        members: RankSet,
        newcomers: Vec<(usize, Connection)>,
        status: StatusPage,
    ) -> Membership {
        let mut state = self.state.lock();
        let view = state.council.next(members);
        state.council.enter(view);
        for (peer, connection) in newcomers {
            let former =
                state.lines[peer].replace(Line::new(connection, self.office.silence_limit));
            state.parting.extend(former);
            state.muted = state.muted.without(RankSet::of(peer));
            state.processes[peer] = None;
            state.pulse.forget(peer);
        }
        self.begin(state, view, status)
    }

    /// Waits until the ranks that can go on have all come to recover, and begins their epoch.
    pub fn agree_on_view(
        self: &Arc<Self>,
        status: StatusPage,
        deadline: Deadline,
    ) -> Result<Membership> {
        let mut state = self.state.lock();
        state.council.set_voting(true);
        let problem = loop {
            if state.aborted || state.gone {
                break if state.gone { ErrorKind::Evicted } else { ErrorKind::Aborted };
            }
            let peer = match state.council.deliberate() {
                Verdict::Entered(view) => return Ok(self.begin(state, view, status)),
                Verdict::Evicted => break ErrorKind::Evicted,
                Verdict::NoMajority(silent) => {
                    let (reachable, unreachable) =
                        (state.council.hears().to_vec(), silent.to_vec());
                    break ErrorKind::NoMajority { reachable, unreachable };
                }
                Verdict::Await(peer) => peer,
            };
            state.publish(false);
            let Some(limit) = deadline.remaining() else {
                break ErrorKind::Unresponsive {
                    call: "recover".into(),
                    peer,
                    waited: deadline.limit,
                };
            };
            state = self.changed.wait_timeout(state, limit).0;
        };
        state.council.set_voting(false);
        state.publish(false);
        Err(Error::from(problem).on(self.office.rank))
    }

    fn begin(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        view: View,
        status: StatusPage,
    ) -> Membership {
        let term = Arc::new(Term { view, status: status.clone(), error: OnceLock::new() });
        status.get().left.store(state.council.left().and(view.members).0, SeqCst);
        state
            .mail
            .iter_mut()
            .for_each(|mail| mail.retain(|(of, _)| *of == view || of.epoch > view.epoch));
        state.term = Some(term.clone());
        state.publish(false);
        if state.aborted {
            state.settle(&term, Error::from(ErrorKind::Aborted).on(self.office.rank), true);
        }
        self.review(&mut state);
        Membership { control: self.clone(), term, status }
    }
}
