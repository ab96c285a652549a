//! The proxy: a send thread that carries kernels' commands to proxied peers, and a receive thread
//! that writes what those peers send to the inboxes.
//!
//! Neither makes a CUDA call, since that could queue behind the kernel that waits for them.

mod recv;
mod send;
mod state;

use rustix_futex_sync::Mutex;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::EventfdFlags;

pub(crate) use self::recv::FrameHandler;
pub(super) use self::recv::{signal_address, store_signal};
use self::send::SendThread;
pub(crate) use self::state::{PeerRoute, ProxyState, Shared};
use super::link::{LinkReceiver, Links};
use crate::base::{ErrorContext, Result};
use crate::bootstrap::wire::wait_readable;
use crate::device::Owner;

/// How long a receiver of payloads spins after its last work. Waking it costs little beside them.
const DATA_SPIN_TIME: Duration = Duration::from_micros(50);

/// Owns the proxy's threads for one epoch.
///
/// `start` spawns them. Call `wake` when a kernel is launched. `close`, or a drop, delivers what is
/// queued and joins them.
pub(crate) struct Proxy {
    state: Arc<ProxyState>,
    /// An eventfd that wakes the receive threads when the proxy closes.
    quit: Arc<OwnedFd>,
    threads: Mutex<Threads>,
    /// Keeps mapped all memory that the addresses in `state` point into.
    _memory: Owner,
}

#[derive(Default)]
struct Threads {
    sender: Option<JoinHandle<()>>,
    receivers: Vec<JoinHandle<()>>,
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(body).context("start a proxy thread")
}

impl Proxy {
    pub fn start(
        state: ProxyState,
        Links { senders, receivers, data_receivers }: Links,
        memory: Owner,
    ) -> Result<Self> {
        let quit =
            Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC).context("create an event")?);
        let proxy =
            Self { state: Arc::new(state), quit, threads: Mutex::default(), _memory: memory };
        let main = (!receivers.is_empty()).then_some((receivers, proxy.state.spin_time));
        let data = data_receivers.into_iter().map(|receiver| (vec![receiver], DATA_SPIN_TIME));
        for (receivers, spin_time) in main.into_iter().chain(data) {
            let (handler, quit) = (FrameHandler::new(proxy.state.clone()), proxy.quit.clone());
            let thread =
                spawn("ebuf-receiver", move || receive(receivers, handler, spin_time, &quit))?;
            proxy.threads.lock().receivers.push(thread);
        }
        let sender = SendThread::new(proxy.state.clone(), senders);
        proxy.threads.lock().sender = Some(spawn("ebuf-sender", move || sender.run())?);
        Ok(proxy)
    }

    /// Makes the send thread spin, because a kernel has been launched and commands may follow.
    pub fn wake(&self) {
        self.state.wake();
    }

    #[cfg(feature = "unstable")]
    pub fn sent_bytes(&self, peer: usize) -> u64 {
        self.state.shared.sent_bytes[peer].load(Relaxed)
    }

    /// Sets whether to go on carrying commands although the status page says to stop.
    pub fn set_draining(&self, draining: bool) {
        self.state.shared.draining.store(draining, Relaxed);
    }

    /// Delivers what is queued, and then ends the threads.
    pub fn close(&self) {
        let mut threads = self.threads.lock();
        self.state.shared.closing.store(true, SeqCst); // the send thread then sees every command
        self.state.queue().doorbell.ring();
        let _ = threads.sender.take().map(JoinHandle::join);
        self.state.shared.closed.store(true, Relaxed);
        let _ = rustix::io::write(&*self.quit, &1u64.to_ne_bytes());
        threads.receivers.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.close();
    }
}

/// A receive thread. It spins for a while after its last work, and then sleeps until an arrival.
fn receive(
    mut receivers: Vec<Box<dyn LinkReceiver>>,
    mut handler: FrameHandler,
    spin_time: Duration,
    quit: &OwnedFd,
) {
    let (mut last_work, mut armed) = (Instant::now(), false);
    while !handler.state.shared.closed.load(Relaxed) {
        let moved =
            receivers.iter_mut().fold(false, |moved, receiver| receiver.poll(&mut handler) | moved);
        handler.ring_doorbells();
        if moved {
            (last_work, armed) = (Instant::now(), false);
        } else if last_work.elapsed() < spin_time {
            std::thread::yield_now();
        } else if std::mem::replace(&mut armed, true) {
            let sources = receivers.iter().flat_map(|receiver| receiver.descriptors());
            wait_readable(sources.chain([quit.as_fd()]), Duration::from_secs(3600));
            armed = false;
        } else {
            receivers.iter_mut().for_each(|receiver| receiver.arm());
        }
    }
}
