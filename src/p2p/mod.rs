//! The CPU side of messages between pairs of ranks, whose kernels are in `cuda/p2p/`.
//!
//! - `send_recv`: calls on the FIFO to each peer, and the launch of every pipeline kernel.
//! - `named_slots`: slots that the caller fills and reads in place.
//! - `batch`: messages of any size to any rank, which need no pipeline.

mod batch;
mod named_slots;
mod send_recv;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix_futex_sync::RwLock;

pub(crate) use self::batch::{Few, Message, Unmatched, Windows};
pub(crate) use self::named_slots::HeldSlot;
pub(crate) use self::send_recv::Receive;
use crate::memory::{PerChannel, Slots};
use crate::runtime::Runtime;

/// One epoch's pipeline. The queues to and from each peer are a FIFO and any named slots, and each
/// direction of a queue is a channel.
///
/// - On the FIFO, [`send_recv`](Self::send_recv) is a whole call. After a receive of the wrong
///   size, later receives are skipped until [`clear_error`](Self::clear_error).
/// - On a named slot, [`hold_slot`](Self::hold_slot) waits for the slot, the caller works in it,
///   and [`HeldSlot::pass_on`] hands it to the peer.
pub(crate) struct P2p {
    pub runtime: Arc<Runtime>,
    /// How each peer's memory is divided into slots. Calls take the read lock, and `pp_set_config`
    /// the write lock.
    pub slots: RwLock<Slots>,
    /// How often `slots` has been changed.
    pub revision: AtomicU64,
    /// Whether the caller is working in the channel's named slot.
    held: PerChannel<AtomicBool>,
}

impl P2p {
    pub fn new(runtime: Arc<Runtime>, (revision, slots): (u64, Slots)) -> Self {
        let held = PerChannel::new(runtime.layout(), |_| AtomicBool::default());
        Self { runtime, slots: RwLock::new(slots), revision: revision.into(), held }
    }

    /// The revision and the slots, as `new` takes them.
    pub fn slot_config(&self) -> (u64, Slots) {
        (self.revision.load(Relaxed), *self.slots.read())
    }

    pub fn num_held_slots(&self) -> usize {
        self.held.values().filter(|held| held.load(Relaxed)).count()
    }
}
