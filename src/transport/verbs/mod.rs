//! Links over RDMA verbs.
//!
//! A link has one to four *rails*: reliable connections on different ports. Payloads are RDMA
//! writes from staging into the peer's inbox. Their frames follow as messages on the first rail,
//! and the peer's receiver stores the signals.

pub(crate) mod adapter;
mod bridge;
mod candidate;
pub(crate) mod fabric;
mod inlet;
mod outlet;
mod ports;
mod rails;

/// Messages that a link may have under way, and the most bytes of one.
const SLOTS: usize = 32;
const SLOT_BYTES: usize = 8 << 10;
/// Credits go back with the next message, or in an empty one once half are owed. So at most two of
/// those, which need no credit themselves, are under way.
const RECEIVES: usize = SLOTS + 2;
/// Requests that a rail may have under way.
const DEPTH: usize = 256;
