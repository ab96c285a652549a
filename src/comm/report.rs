//! What a caller is told about an epoch.

use crate::message::Cursor;
use crate::transport::Route;

/// The epoch that a [recovery](crate::ElasticBuffer::recover) or a [change](crate::ElasticBuffer::change) has
/// begun.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Epoch {
    /// The same on all ranks. It is 0 at first, and may skip numbers.
    pub number: u64,
    /// Its ranks, in order.
    pub active: Vec<usize>,
    /// Those of this rank's last epoch that are not among them.
    pub lost: Vec<usize>,
    /// Those that are new.
    pub joined: Vec<usize>,
    /// For each pipeline peer, where its messages go on.
    pub queues: Vec<Queue>,
}

/// Where the messages between this rank and a peer go on. Counts begin when the two became peers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The peer.
    pub peer: usize,
    /// What the peer has received or will, each exactly once. Whatever came after is to be sent
    /// again.
    ///
    /// It counts every send that completed, with one exception. If the peer had received part of a
    /// dictionary, and that part's slots have been used again or it refused the rest, this ends
    /// before that dictionary, even if an earlier epoch said more.
    pub sent: Position,
    /// What this rank has received. The next receive gets what comes after.
    pub received: Position,
}

/// A count of messages in one direction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// Through the queue, by [`pp_send`](crate::ElasticBuffer::pp_send) and its like.
    pub tensors: u64,
    /// Dictionaries and objects. One that has arrived counts even if
    /// [gathering](crate::dict::Source::gather_over) it then fails.
    pub dicts: u64,
    /// Through each named slot.
    pub named: Vec<u64>,
}

impl Position {
    pub(crate) fn at(cursor: &Cursor) -> Self {
        let (tensors, named) =
            (cursor.queues[0].saturating_sub(cursor.pieces), cursor.queues[1..].to_vec());
        Self { tensors, dicts: cursor.dicts, named }
    }
}

/// Where a rank runs, and how this one reaches it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankInfo {
    /// The name of its host.
    pub host: String,
    /// The name of its GPU, or "host memory".
    pub device: String,
    /// Its GPU's UUID, in hexadecimal.
    pub device_uuid: Option<String>,
    /// The route between it and this rank.
    pub route: Route,
    /// The ranks that relay what this one sends it, in order.
    pub relays: Vec<usize>,
    /// Over a network, the two ends of the first link on the way, in words.
    pub link: Option<String>,
    /// Whether its NICs read and write its device's memory, and not pinned host memory.
    pub gpudirect: bool,
}
