//! The state that the proxy's two threads share.

use rustix_futex_sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::base::{Deadline, Error, ErrorKind};
use crate::device::SharedMemory;
use crate::memory::{Parts, StatusPage};
use crate::protocol::abi::{MAX_RANKS, ProxyQueue};
use crate::transport::frame::Frame;

/// A link also breaks when its peer dies or fails, which the watcher reports better. It gets this
/// long.
pub(super) const LINK_ERROR_GRACE: Duration = Duration::from_millis(500);

/// How this rank reaches one other.
#[derive(Clone, Default)]
pub(crate) struct PeerRoute {
    /// Absent unless it is proxied.
    pub parts: Option<Parts>,
    /// The neighbour that gets its parcels: itself, or a relay.
    pub hop: usize,
    /// The neighbour that gets what we relay to it.
    pub onward: usize,
    /// The neighbour that hands us its frames, if it is across a network.
    pub last_hop: Option<usize>,
    /// A mask of the ranks that relay between the two, either way.
    pub relays: u64,
    /// Of the link to it, if it is a neighbour.
    pub name: String,
}

/// What the sender and the receiver both know.
pub(crate) struct ProxyState {
    pub rank: usize,
    pub ways: Vec<PeerRoute>,
    /// The sources and targets whose frames pass through this rank.
    pub relays: Vec<(usize, usize)>,
    /// Ours, and those of the others whose kernels read our inboxes.
    pub status: StatusPage,
    pub readers: Vec<StatusPage>,
    pub segment: Arc<SharedMemory>,
    pub queue_depth: usize,
    /// How long the threads spin after their last work.
    pub eager: Duration,
    pub on_error: Box<dyn Fn(Error) + Send + Sync>,
    pub shared: Shared,
}

/// What changes.
pub(crate) struct Shared {
    /// The buffer is being dropped; and later, the sender has ended.
    pub closing: AtomicBool,
    pub closed: AtomicBool,
    /// The kernels were stopped only because the buffer closes, so their commands still go out.
    pub draining: AtomicBool,
    /// The sender is to spin again.
    pub wake_requested: AtomicBool,
    /// Masks of ranks: those that have said farewell, and those whose outlets need pumping.
    pub closing_peers: AtomicU64,
    pub needs_progress: AtomicU64,
    /// Frames for the sender to act on or to pass on.
    pub handoff: Mutex<Vec<Frame>>,
    pub has_handoff: AtomicBool,
    /// The payload that kernels have sent to each rank.
    pub sent_bytes: [AtomicU64; MAX_RANKS],
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            closing: false.into(),
            closed: false.into(),
            draining: false.into(),
            wake_requested: false.into(),
            closing_peers: 0.into(),
            needs_progress: 0.into(),
            handoff: Mutex::default(),
            has_handoff: false.into(),
            sent_bytes: std::array::from_fn(|_| 0.into()),
        }
    }
}

impl ProxyState {
    pub fn queue(&self) -> &ProxyQueue {
        self.segment.atomic(0)
    }

    pub fn has_failed(&self) -> bool {
        // Pairs with the store of `stop`, which follows that of `draining`.
        self.status.get().stop.load(Acquire) != 0 && !self.shared.draining.load(Relaxed)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.status.get().left.load(Acquire) >> peer & 1 == 1
    }

    /// It has dropped its buffer, or is doing so.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.shared.closing_peers.load(Acquire) >> peer & 1 == 1 || self.has_left(peer)
    }

    pub fn hand_to_sender(&self, frame: Frame) {
        self.shared.handoff.lock().push(frame);
        self.shared.has_handoff.store(true, SeqCst); // pairs with the sender's check before it sleeps
        self.queue().doorbell.ring();
    }

    pub fn wake(&self) {
        self.shared.wake_requested.store(true, SeqCst); // as above
        self.queue().doorbell.ring();
    }

    pub fn request_progress(&self, peer: usize) {
        self.shared.needs_progress.fetch_or(1 << peer, SeqCst); // as above
        self.queue().doorbell.ring();
    }

    /// The link to a neighbour is of no more use. That ends the epoch, unless it was to be
    /// expected.
    pub fn fail_link(&self, peer: usize, cause: impl ToString) {
        let deadline = Deadline::after(LINK_ERROR_GRACE);
        while !self.is_gone(peer) && !self.has_failed() && !self.shared.closed.load(Relaxed) {
            if deadline.remaining().is_none() {
                let (link, cause) = (self.ways[peer].name.clone(), cause.to_string());
                self.shared.draining.store(false, Relaxed);
                return (self.on_error)(ErrorKind::LinkFailed { peer, link, cause }.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
