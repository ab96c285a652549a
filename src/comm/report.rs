//! What a caller is told about an epoch.

use crate::message::Cursor;
use crate::transport::Route;

/// The epoch that a [recovery](crate::ElasticBuffer::recover) or a
/// [change](crate::ElasticBuffer::change) has begun.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Epoch {
    /// Its number, which is the same on all ranks. The first epoch is 0, and later ones may skip
    /// numbers.
    pub number: u64,
    /// Its ranks, in order.
    pub active: Vec<usize>,
    /// The ranks of this rank's previous epoch that are not in this one.
    pub lost: Vec<usize>,
    /// The ranks that were not in this rank's previous epoch.
    pub joined: Vec<usize>,
    /// For each pipeline peer, where the messages resume.
    pub queues: Vec<Queue>,
}

/// Where the messages between this rank and a peer resume in a new epoch. The counts begin when the
/// two became peers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// The peer.
    pub peer: usize,
    /// The messages that the peer has received or will receive, each exactly once. Send any later
    /// ones again.
    ///
    /// It counts every send that completed, with one exception. If the peer had received part of a
    /// dictionary, and either that part's slots have been used again or the peer refused the rest,
    /// the count ends before that dictionary, even if an earlier epoch reported more.
    pub sent: Position,
    /// The messages that this rank has received. The next receive gets the one after them.
    pub received: Position,
}

/// A count of messages in one direction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// Tensors through the queue, from [`pp_send`](crate::ElasticBuffer::pp_send) or
    /// [`send_recv`](crate::ElasticBuffer::send_recv).
    pub tensors: u64,
    /// Dictionaries and objects. One that has arrived counts even if
    /// [gathering](crate::dict::Source::gather_over) it then fails.
    pub dicts: u64,
    /// Messages through each named slot.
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
    /// The ranks that relay this rank's data to it, in order.
    pub relays: Vec<usize>,
    /// Over a network, the two ends of the first link on the way, in words.
    pub link: Option<String>,
    /// Whether its NICs read and write its device's memory directly, without staging in pinned CPU
    /// memory.
    pub gpudirect: bool,
}
