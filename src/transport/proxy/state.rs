//! The state that the proxy's two threads share.

use rustix_futex_sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::base::{Deadline, Error, ErrorKind};
use crate::device::SharedMemory;
use crate::memory::{Parts, ReceiveWaker, StatusPage};
use crate::protocol::abi::ProxyQueue;
use crate::transport::frame::Frame;

/// How long a link's failure goes unreported. A link also breaks when its peer dies or fails, which
/// the watchdog reports better.
pub(super) const LINK_ERROR_GRACE: Duration = Duration::from_millis(500);

/// How this rank reaches one other.
#[derive(Clone, Default)]
pub(crate) struct PeerRoute {
    /// The peer's inboxes and staging on this rank. `None` unless the peer is proxied.
    pub parts: Option<Parts>,
    /// The neighbour to which this rank sends its own frames for the peer: the peer, or a relay.
    pub hop: usize,
    /// The neighbour to which this rank passes the frames that it relays to the peer.
    pub forward_hop: usize,
    /// The neighbour from which the peer's frames arrive, if they cross a network.
    pub last_hop: Option<usize>,
    /// The ranks that relay between this rank and the peer, in either direction.
    pub relays: Vec<usize>,
    /// The name that errors give the link to the peer, if the peer is a neighbour.
    pub name: String,
    /// Wakes this rank's receives from the peer.
    pub waker: Option<ReceiveWaker>,
}

/// What both proxy threads use. Only `shared` and the contents of shared memory change.
pub(crate) struct ProxyState {
    pub rank: usize,
    /// Indexed by rank.
    pub peer_routes: Vec<PeerRoute>,
    /// The sources and targets whose frames pass through this rank.
    pub relays: Vec<(usize, usize)>,
    /// This rank's status page.
    pub status: StatusPage,
    /// The status pages of the other ranks whose kernels read this rank's inboxes.
    pub readers: Vec<StatusPage>,
    /// The proxy segment, which begins with the command queue.
    pub segment: Arc<SharedMemory>,
    pub queue_depth: usize,
    /// How long the threads spin after their last work.
    pub spin_time: Duration,
    /// The send thread's longest sleep between polls.
    pub max_backoff: Duration,
    pub on_error: Box<dyn Fn(Error) + Send + Sync>,
    pub shared: Shared,
}

/// The words through which the proxy's threads and its owner signal each other.
pub(crate) struct Shared {
    /// The send thread is to deliver what is queued, and end.
    pub closing: AtomicBool,
    /// The send thread has ended, and the receive thread is to end too.
    pub closed: AtomicBool,
    /// The kernels were stopped only because the buffer closes, so their commands still go out.
    pub draining: AtomicBool,
    /// The send thread is to spin again.
    pub wake_requested: AtomicBool,
    /// The ranks that have sent `Kind::Close`.
    pub closing_peers: AtomicRanks,
    /// The neighbours whose links have new work, such as credits to return.
    pub needs_progress: AtomicRanks,
    /// Frames from the receive thread, for the send thread to act on or to send.
    pub handoff: Mutex<Vec<Frame>>,
    pub has_handoff: AtomicBool,
    /// The payload bytes that kernels have sent to each rank.
    pub sent_bytes: Vec<AtomicU64>,
}

/// A set of ranks that threads share.
pub(crate) struct AtomicRanks(Vec<AtomicU64>);

impl AtomicRanks {
    fn new(num_ranks: usize) -> Self {
        Self((0..num_ranks.div_ceil(64)).map(|_| 0.into()).collect())
    }

    pub fn insert(&self, rank: usize) {
        self.0[rank / 64].fetch_or(1 << (rank % 64), SeqCst);
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0[rank / 64].load(SeqCst) >> (rank % 64) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| word.load(SeqCst) == 0)
    }

    /// Removes each rank, and passes it to `take`.
    pub fn drain(&self, mut take: impl FnMut(usize)) {
        for (index, word) in self.0.iter().enumerate().filter(|pair| pair.1.load(Relaxed) != 0) {
            let mut bits = word.swap(0, SeqCst);
            while bits != 0 {
                take(64 * index + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
    }
}

impl Shared {
    pub fn new(num_ranks: usize) -> Self {
        Self {
            closing: false.into(),
            closed: false.into(),
            draining: false.into(),
            wake_requested: false.into(),
            closing_peers: AtomicRanks::new(num_ranks),
            needs_progress: AtomicRanks::new(num_ranks),
            handoff: Mutex::default(),
            has_handoff: false.into(),
            sent_bytes: (0..num_ranks).map(|_| 0.into()).collect(),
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
        self.status.get().has_left(peer)
    }

    /// Whether the peer has dropped its buffer, or is doing so.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.shared.closing_peers.contains(peer) || self.has_left(peer)
    }

    pub fn hand_to_sender(&self, frame: Frame) {
        self.shared.handoff.lock().push(frame);
        self.shared.has_handoff.store(true, SeqCst); // pairs with `SendThread::sleep`
        self.queue().doorbell.ring();
    }

    pub fn wake(&self) {
        self.shared.wake_requested.store(true, SeqCst); // pairs with `SendThread::sleep`
        self.queue().doorbell.ring();
    }

    pub fn request_progress(&self, peer: usize) {
        self.shared.needs_progress.insert(peer); // pairs with `SendThread::sleep`
        self.queue().doorbell.ring();
    }

    /// Reports that the link to a neighbour has failed, which ends the epoch. It first blocks for
    /// up to `LINK_ERROR_GRACE`, and reports nothing if meanwhile the peer leaves, the buffer fails
    /// or the proxy closes.
    pub fn fail_link(&self, peer: usize, cause: impl ToString) {
        let deadline = Deadline::after(LINK_ERROR_GRACE);
        while !self.is_gone(peer) && !self.has_failed() && !self.shared.closed.load(Relaxed) {
            if deadline.remaining().is_none() {
                let (link, cause) = (self.peer_routes[peer].name.clone(), cause.to_string());
                self.shared.draining.store(false, Relaxed);
                return (self.on_error)(ErrorKind::LinkFailed { peer, link, cause }.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
