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

/// One epoch's dictionaries and objects. They have no kernels of their own, and go as pipeline
/// messages or broadcasts: [`message_channel`](Self::message_channel) checks the path, and then an
/// `Outgoing` or an `Incoming` moves the dictionary through a `MessageStream`.
pub(crate) struct Messages {
    pub runtime: Arc<Runtime>,
    pub p2p: Arc<P2p>,
    pub collectives: Arc<Collectives>,
    pub channels: PerChannel<MessageChannel>,
}

#[derive(Default)]
pub(crate) struct MessageChannel {
    /// The dictionaries whose first bytes have passed.
    pub posted: AtomicU64,
    /// Held while a dictionary passes. It has the bytes of the staging that are in use.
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
                self.runtime.check_awake()?;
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

    pub fn sends_on(&self, path: Path) -> bool {
        match path {
            Path::To(_) => true,
            Path::From(_) => false,
            Path::Broadcast { root } => root == self.runtime.rank(),
        }
    }

    /// Lets receives from `peer` run again after one of the wrong size, unless a dictionary's pieces
    /// were skipped behind it. The host has taken that dictionary's header, so the next header would
    /// get those pieces.
    pub fn clear_error(&self, peer: usize, options: &CallOptions<'_>) -> Result<()> {
        self.p2p.clear_error(peer, options, |channel, turn| {
            self.channels[channel].boundaries.lock().has_piece_after(turn)
        })
    }
}
