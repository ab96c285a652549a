//! The thread that reads the control connections, sends heartbeats, and looks for faults of this
//! rank's kernels. It makes no CUDA call, so nothing on the GPU can hold it up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::agreement::DeathProof;
use super::connection::{ConnectionEnd, PeerConnection, strip_view_tag};
use super::control_plane::{ControlPlane, EpochStatus, State};
use super::process::PeerProcess;
use crate::base::{Error, ErrorContext, RankSet, Result, open_files};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};
use crate::memory::ChannelId;
use crate::protocol::read_long_wait;

/// The longest that a kernel's fault waits to be passed on.
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// Owns the thread that serves a control plane.
pub(crate) struct Watchdog {
    pub control: Arc<ControlPlane>,
    quit: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(control: Arc<ControlPlane>) -> Result<Self> {
        let quit = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
        let quit = Arc::new(quit.context("create an event")?);
        let shared = (control.clone(), quit.clone());
        let thread = std::thread::Builder::new()
            .name("ebuf-watcher".into())
            .spawn(move || shared.0.watch(&shared.1))
            .context("start the watcher thread")?;
        Ok(Self { control, quit, thread: Some(thread) })
    }
}

/// Says goodbye to the peers, and ends the thread.
impl Drop for Watchdog {
    fn drop(&mut self) {
        self.control.leave();
        let _ = rustix::io::write(&*self.quit, &1u64.to_ne_bytes());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl ControlPlane {
    fn watch(&self, quit: &OwnedFd) {
        let mut last_tick = Instant::now();
        loop {
            let open: Vec<_> = self
                .state
                .lock()
                .connections()
                .map(|(peer, connection)| (peer, connection.socket.clone()))
                .collect();
            let sources = open.iter().map(|(_, connection)| connection.as_fd());
            let ready = wire::wait_readable([quit.as_fd()].into_iter().chain(sources), POLL_PERIOD);
            if ready[0] {
                return;
            }
            let readable: RankSet = open
                .iter()
                .zip(&ready[1..])
                .filter(|(_, ready)| **ready)
                .map(|(open, _)| open.0)
                .collect();
            let mut state = self.state.lock();
            state.agreement.tick(std::mem::replace(&mut last_tick, Instant::now()).elapsed());
            let needs_read = |peer: usize, connection: &mut PeerConnection| {
                connection.flush();
                readable.contains(peer) || connection.has_send_error()
            };
            let peers: RankSet = state
                .connections()
                .filter_map(|(peer, connection)| needs_read(peer, connection).then_some(peer))
                .collect();
            peers.iter().for_each(|peer| self.read(&mut state, peer));
            state.retired.retain_mut(PeerConnection::flush_and_discard);
            Self::check_processes(&mut state);
            self.check_epoch(&mut state);
            let due = self.update_heartbeats(&mut state);
            state.publish(due);
            self.changed.notify_all();
            drop(state);
            self.log_trap();
        }
    }

    /// Marks as dead the unreachable peers whose processes have ended. Reachable peers are skipped,
    /// since their goodbye may be on its way.
    fn check_processes(state: &mut State) {
        for peer in state.agreement.living().without(state.agreement.reachable()).iter() {
            if state.processes[peer].as_ref().is_some_and(PeerProcess::has_ended) {
                state.agreement.mark_dead(peer, DeathProof::ProcessEnded);
            }
        }
    }

    /// Collects the kernels' progress for the next heartbeat, and says whether one is due.
    fn update_heartbeats(&self, state: &mut State) -> bool {
        let Some(EpochStatus { page, .. }) = state.epoch.as_deref() else { return false };
        let wait = read_long_wait(page.get().waiting.swap(0, Relaxed));
        let collectives =
            self.config.progress.channel(ChannelId::COLLECTIVES).sequence.load(Relaxed);
        state.heartbeats.update(collectives, wait, [self.config.silence_limit, page.timeout()])
    }

    fn read(&self, state: &mut State, peer: usize) {
        while let Some(connection) = &mut state.connections[peer] {
            match connection.read() {
                Ok(None) => return,
                Ok(Some(frame)) => {
                    if let Err(error) = Self::handle_frame(state, peer, frame) {
                        self.make_send_only(state, peer, Some(error));
                    }
                }
                Err(ConnectionEnd::Disconnected) => {
                    state.agreement.mark_disconnected(peer);
                    state.connections[peer] = None;
                }
                Err(ConnectionEnd::ClosedByPeer) => {
                    state.agreement.mark_dead(peer, DeathProof::LocalClose);
                    state.connections[peer] = None;
                }
                Err(ConnectionEnd::Broken(error)) => {
                    // A shortage of descriptors is this rank's own error. Any other cause makes the
                    // peer unreachable, which `check_epoch` reports.
                    let ours = open_files::check_cause("pass memory between ranks", &error).err();
                    self.make_send_only(state, peer, ours);
                }
            }
        }
    }

    fn handle_frame(state: &mut State, peer: usize, mut frame: Frame) -> Result<()> {
        match frame.kind {
            Kind::Heartbeat => {
                let (rank_state, process) = state.heartbeats.receive(peer, &frame.payload)?;
                if let Some((id, connection)) = process.zip(state.connections[peer].as_ref())
                    && !connection.socket.is_unix()
                {
                    state.processes[peer] = PeerProcess::find(id);
                }
                state.agreement.receive(peer, rank_state);
            }
            Kind::Goodbye => {
                state.agreement.mark_dead(peer, DeathProof::Goodbye);
                state.connections[peer] = None;
                if let Some(epoch) = &state.epoch {
                    // Pairs with the acquire in `wait.h` and in `Membership::has_left`.
                    epoch.page.get().left.fetch_or(1 << peer, SeqCst);
                    epoch.page.get().doorbell.ring();
                }
            }
            Kind::Data | Kind::Failure => {
                let view = strip_view_tag(&mut frame.payload)?;
                if state
                    .epoch
                    .as_ref()
                    .is_none_or(|epoch| view == epoch.view || view.epoch > epoch.view.epoch)
                {
                    state.inboxes[peer].push_back((view, frame));
                }
            }
        }
        Ok(())
    }

    /// Stops reading from a peer that may be alive, and ends the epoch with `cause` if there is
    /// one. The socket stays open, since a peer on this host would take its closing for our death.
    fn make_send_only(&self, state: &mut State, peer: usize, cause: Option<Error>) {
        if let Some((epoch, cause)) = state.epoch.clone().zip(cause) {
            state.set_error(&epoch, cause.on(self.config.rank), true);
        }
        state.agreement.mark_unreachable(peer);
        state.send_only[peer] = state.connections[peer].take();
    }
}
