//! Pipeline messages between pairs of ranks. Their kernels are in `cuda/p2p/`.

mod named_slots;
mod send_recv;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix_futex_sync::RwLock;

pub(crate) use self::named_slots::HeldSlot;
pub(crate) use self::send_recv::Receive;
use crate::memory::{PerChannel, Slots};
use crate::runtime::Runtime;

/// One epoch's pipeline. Each peer has a FIFO, for [`send_recv`](Self::send_recv), and any named
/// slots, for [`hold_slot`](Self::hold_slot) and then `HeldSlot::pass_on`.
pub(crate) struct P2p {
    pub runtime: Arc<Runtime>,
    /// How each peer's memory is divided. Calls hold this to read, and `pp_set_config` to write.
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
