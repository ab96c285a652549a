//! The thread that listens to the peers, sends heartbeats, and looks out for faults of our own
//! kernels. It makes no CUDA call, so nothing on the GPU can hold it up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::agreement::Proof;
use super::connection::{End, Line, unaddress};
use super::control_plane::{ControlPlane, State, Term};
use super::process::PeerProcess;
use crate::base::{Error, ErrorContext, RankSet, Result, open_files};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};
use crate::memory::ChannelId;
use crate::protocol::read_long_wait;

/// The longest that a kernel's fault waits to be passed on.
const PERIOD: Duration = Duration::from_millis(10);

pub(crate) struct Watchdog {
    pub control: Arc<ControlPlane>,
    quit: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(control: Arc<ControlPlane>) -> Result<Self> {
        let quit = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
        let quit = Arc::new(quit.context("create an event")?);
        let theirs = (control.clone(), quit.clone());
        let thread = std::thread::Builder::new()
            .name("ebuf-watcher".into())
            .spawn(move || theirs.0.watch(&theirs.1))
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
                .lines()
                .map(|(peer, line)| (peer, line.connection.clone()))
                .collect();
            let sources = open.iter().map(|(_, connection)| connection.as_fd());
            let ready = wire::wait_readable([quit.as_fd()].into_iter().chain(sources), PERIOD);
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
            state.council.tick(std::mem::replace(&mut last_tick, Instant::now()).elapsed());
            let has_news = |peer: usize, line: &mut Line| {
                line.flush();
                readable.contains(peer) || line.is_refused()
            };
            let peers: RankSet = state
                .lines()
                .filter_map(|(peer, line)| has_news(peer, line).then_some(peer))
                .collect();
            peers.iter().for_each(|peer| self.read(&mut state, peer));
            state.parting.retain_mut(Line::ignore);
            Self::check_processes(&mut state);
            self.review(&mut state);
            let due = self.take_pulse(&mut state);
            state.publish(due);
            self.changed.notify_all();
            drop(state);
            self.log_trap();
        }
    }

    /// Only those of peers that are no longer heard, since a goodbye may be on its way.
    fn check_processes(state: &mut State) {
        for peer in state.council.living().without(state.council.hears()).iter() {
            if state.processes[peer].as_ref().is_some_and(PeerProcess::has_ended) {
                state.council.bury(peer, Proof::ProcessEnded);
            }
        }
    }

    fn take_pulse(&self, state: &mut State) -> bool {
        let Some(Term { status, .. }) = state.term.as_deref() else { return false };
        let wait = read_long_wait(status.get().waiting.swap(0, Relaxed));
        let collectives =
            self.office.progress.channel(ChannelId::COLLECTIVES).sequence.load(Relaxed);
        state.pulse.take(collectives, wait, [self.office.silence_limit, status.timeout()])
    }

    fn read(&self, state: &mut State, peer: usize) {
        while let Some(line) = &mut state.lines[peer] {
            match line.read() {
                Ok(None) => return,
                Ok(Some(frame)) => {
                    if let Err(error) = Self::file(state, peer, frame) {
                        self.sever(state, peer, Some(error));
                    }
                }
                Err(End::Disconnected) => {
                    state.council.disconnect(peer);
                    state.lines[peer] = None;
                }
                Err(End::ClosedByPeer) => {
                    state.council.bury(peer, Proof::LocalClose);
                    state.lines[peer] = None;
                }
                Err(End::Broken(error)) => {
                    // With any other cause the peer is unreachable, which `review` finds.
                    let ours = open_files::check_cause("pass memory between ranks", &error).err();
                    self.sever(state, peer, ours);
                }
            }
        }
    }

    fn file(state: &mut State, peer: usize, mut frame: Frame) -> Result<()> {
        match frame.kind {
            Kind::Heartbeat => {
                let (stance, process) = state.pulse.hear(peer, &frame.payload)?;
                if let Some((id, line)) = process.zip(state.lines[peer].as_ref())
                    && !line.connection.is_unix()
                {
                    state.processes[peer] = PeerProcess::find(id);
                }
                state.council.hear(peer, stance);
            }
            Kind::Goodbye => {
                state.council.bury(peer, Proof::Goodbye);
                state.lines[peer] = None;
                if let Some(term) = &state.term {
                    term.status.get().left.fetch_or(1 << peer, SeqCst); // pairs with `wait`
                    term.status.get().doorbell.ring();
                }
            }
            Kind::Data | Kind::Failure => {
                let view = unaddress(&mut frame.payload)?;
                if state
                    .term
                    .as_ref()
                    .is_none_or(|term| view == term.view || view.epoch > term.view.epoch)
                {
                    state.mail[peer].push_back((view, frame));
                }
            }
        }
        Ok(())
    }

    /// Gives up a line whose peer may be alive. It stays open, since a peer on this host would
    /// take its closing for our death.
    fn sever(&self, state: &mut State, peer: usize, cause: Option<Error>) {
        if let Some((term, cause)) = state.term.clone().zip(cause) {
            state.settle(&term, cause.on(self.office.rank), true);
        }
        state.council.sever(peer);
        state.severed[peer] = state.lines[peer].take();
    }
}
