//! Beginning an epoch, and a rank's handle on it.

use rustix_futex_sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use super::agreement::{Decision, View};
use super::connection::PeerConnection;
use super::control_plane::{ControlPlane, EpochStatus, State};
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result};
use crate::bootstrap::wire::Connection;
use crate::memory::StatusPage;

/// A rank's handle on one epoch: its view, its first error, and collective calls on the CPU
/// (`all_gather.rs`). A handle stays with its epoch, and keeps giving that epoch's error.
#[derive(Clone)]
pub(crate) struct Membership {
    pub control: Arc<ControlPlane>,
    pub(super) epoch: Arc<EpochStatus>,
    pub status: StatusPage,
}

impl Membership {
    pub fn view(&self) -> View {
        self.epoch.view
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
        // Under the lock, so that no thread can see the error and say goodbye before it is sent.
        let (control, mut state) = (&self.control, self.control.state.lock());
        control.check_kernel_fault(&mut state, &self.epoch);
        control.changed.notify_all();
        state.set_error(&self.epoch, error.on(control.config.rank), true)
    }

    /// Whether the peer has said goodbye.
    pub fn has_left(&self, peer: usize) -> bool {
        self.status.get().left.load(Acquire) >> peer & 1 == 1
    }
}

impl ControlPlane {
    /// Begins the first epoch, on an initial rank.
    pub fn begin_first_epoch(self: &Arc<Self>, status: StatusPage) -> Membership {
        let state = self.state.lock();
        let view = state.agreement.installed();
        self.begin(state, view, status)
    }

    /// Begins the epoch of a planned change, to which all ranks of the current one have agreed.
    pub fn begin_next_epoch(
        self: &Arc<Self>,
        members: RankSet,
        newcomers: Vec<(usize, Connection)>,
        status: StatusPage,
    ) -> Membership {
        let mut state = self.state.lock();
        let view = state.agreement.next_view(members);
        state.agreement.enter(view);
        for (peer, connection) in newcomers {
            let former = state.connections[peer]
                .replace(PeerConnection::new(connection, self.config.silence_limit));
            state.retired.extend(former);
            state.muted = state.muted.without(RankSet::of(peer));
            state.processes[peer] = None;
            state.heartbeats.forget(peer);
        }
        self.begin(state, view, status)
    }

    /// Votes until the ranks that can go on have all called this, and begins their epoch.
    pub fn agree_on_view(
        self: &Arc<Self>,
        status: StatusPage,
        deadline: Deadline,
    ) -> Result<Membership> {
        let mut state = self.state.lock();
        state.agreement.set_voting(true);
        let problem = loop {
            if state.aborted || state.said_goodbye {
                break if state.said_goodbye { ErrorKind::Evicted } else { ErrorKind::Aborted };
            }
            let peer = match state.agreement.poll() {
                Decision::Entered(view) => return Ok(self.begin(state, view, status)),
                Decision::Evicted => break ErrorKind::Evicted,
                Decision::NoMajority(maybe_alive) => {
                    let (reachable, unreachable) =
                        (state.agreement.reachable().to_vec(), maybe_alive.to_vec());
                    break ErrorKind::NoMajority { reachable, unreachable };
                }
                Decision::WaitFor(peer) => peer,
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
        state.agreement.set_voting(false);
        state.publish(false);
        Err(Error::from(problem).on(self.config.rank))
    }

    fn begin(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        view: View,
        status: StatusPage,
    ) -> Membership {
        let epoch = Arc::new(EpochStatus { view, page: status.clone(), error: OnceLock::new() });
        status.get().left.store(state.agreement.left().and(view.members).0, SeqCst);
        for inbox in &mut state.inboxes {
            inbox.retain(|(tag, _)| *tag == view || tag.epoch > view.epoch);
        }
        state.epoch = Some(epoch.clone());
        state.publish(false);
        if state.aborted {
            state.set_error(&epoch, Error::from(ErrorKind::Aborted).on(self.config.rank), true);
        }
        self.check_epoch(&mut state);
        Membership { control: self.clone(), epoch, status }
    }
}
