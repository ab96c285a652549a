//! Links over RDMA verbs.
//!
//! A link has one to four *rails*: reliable connections on different ports. Payloads are RDMA
//! writes from staging into the peer's inbox. Their frames follow as messages on the first rail,
//! and the peer's receiver stores the signals.

pub(crate) mod connect;
mod endpoint;
mod ffi;
pub(crate) mod nic;
mod ports;
mod queue_pair;
mod rails;
mod recv;
mod send;

pub(crate) use self::{connect as fabric, nic as adapter};

/// Messages that a link may have under way, and the most bytes of one.
const SEND_SLOTS: usize = 32;
const SLOT_BYTES: usize = 8 << 10;
/// Credits go back with the next message, or in an empty one once half are owed. So at most two of
/// those, which need no credit themselves, are under way.
const RECV_SLOTS: usize = SEND_SLOTS + 2;
/// Requests that a rail may have under way.
const SEND_QUEUE_DEPTH: usize = 256;
