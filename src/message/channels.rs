//! The state that dictionaries keep for each channel that carries them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix_futex_sync::Mutex;

use super::boundaries::MessageBoundaries;
use crate::base::{Error, Operation, Result};
use crate::coll::Collectives;
use crate::memory::{ChannelId, Direction, PerChannel};
use crate::p2p::P2p;
use crate::runtime::{CallOptions, Runtime};

const MIN_SLOT_BYTES: usize = 64;

/// Where a message goes, or comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Path {
    To(usize),
    From(usize),
    Broadcast { root: usize },
}

/// One epoch's state for dictionaries. They have no kernels of their own, and travel as pipeline
/// messages or broadcasts.
///
/// A call takes these steps, the last two on a worker if it is async:
/// 1. [`message_channel`](Self::message_channel) checks the path. A sender's `Outgoing::new` checks
///    and encodes the dictionary.
/// 2. `MessageStream::open` takes the channel.
/// 3. `Outgoing::send` or `Incoming::receive` moves the dictionary.
pub(crate) struct Messages {
    pub runtime: Arc<Runtime>,
    pub p2p: Arc<P2p>,
    pub collectives: Arc<Collectives>,
    pub channels: PerChannel<MessageChannel>,
}

#[derive(Default)]
pub(crate) struct MessageChannel {
    /// How many dictionaries have begun to be sent or received.
    pub posted: AtomicU64,
    /// The bytes of the channel's staging memory that are in use. A `MessageStream` holds this lock
    /// for its whole life.
    pub staged: Mutex<usize>,
    pub boundaries: Mutex<MessageBoundaries>,
}

impl Messages {
    pub fn new(p2p: Arc<P2p>, collectives: Arc<Collectives>) -> Self {
        let channels = PerChannel::new(p2p.runtime.layout(), |_| MessageChannel::default());
        Self { runtime: p2p.runtime.clone(), p2p, collectives, channels }
    }

    /// Checks that the path can carry messages, and gives its channel.
    pub fn message_channel(&self, path: Path, options: &CallOptions<'_>) -> Result<ChannelId> {
        self.runtime.refuse_capture(options.stream, "a dictionary or an object")?;
        let (direction, peer) = match path {
            Path::To(peer) => (Direction::Send, peer),
            Path::From(peer) => (Direction::Recv, peer),
            Path::Broadcast { root } => {
                self.runtime.check_usable()?;
                self.collectives.admit_collective(Operation::Broadcast, options)?;
                return self
                    .runtime
                    .memory
                    .layout()
                    .check_active(root)
                    .map(|()| ChannelId::COLLECTIVES);
            }
        };
        self.runtime.admit("message", options)?;
        let channel = self.runtime.layout().linked_queue(peer, 0)?.of(direction);
        match self.p2p.slots.read().max_tensor_bytes {
            MIN_SLOT_BYTES.. => Ok(channel),
            bytes => Err(Error::invalid(format!(
                "a dictionary needs pipeline slots of {MIN_SLOT_BYTES} bytes or more, not {bytes}"
            ))),
        }
    }

    /// Whether this rank is the sender on `path`.
    pub fn sends_on(&self, path: Path) -> bool {
        match path {
            Path::To(_) => true,
            Path::From(_) => false,
            Path::Broadcast { root } => root == self.runtime.rank(),
        }
    }

    /// Lets receives from `peer` run again after one of the wrong size. If a dictionary's pieces
    /// were skipped behind that one, the epoch ends instead: the CPU has already read the
    /// dictionary's header, so the next dictionary would get those pieces.
    pub fn clear_error(&self, peer: usize, options: &CallOptions<'_>) -> Result<()> {
        self.p2p.clear_error(peer, options, |channel, turn| {
            self.channels[channel].boundaries.lock().has_piece_after(turn)
        })
    }
}
