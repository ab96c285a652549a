//! Links over RDMA verbs.
//!
//! A link has one to four *rails*: reliable connections on different ports. Payloads are RDMA
//! writes from staging into the peer's inbox. Their headers follow in *messages*, which are verbs
//! sends on the first rail, and the peer's receive thread stores the signals.
//!
//! Set-up lists the `ports`, pairs them into `rails`, and `probe`s an `endpoint` for each;
//! `connect` leads those steps. `send` and `recv` then carry the frames.

pub(crate) mod connect;
mod endpoint;
mod ffi;
mod ip_routes;
pub(crate) mod nic;
mod overrides;
mod ports;
mod probe;
mod queue_pair;
mod rails;
mod recv;
mod send;

/// The most messages that a link may have in flight. Each has a slot at both ends.
const SEND_SLOTS: usize = 32;
/// The largest message.
const SLOT_BYTES: usize = 8 << 10;
/// Credits return with the next message, or in an empty one once half are owed. Empty messages need
/// no credit, and at most two of them are in flight.
const RECV_SLOTS: usize = SEND_SLOTS + 2;
/// The most work requests that a rail may have in flight.
const SEND_QUEUE_DEPTH: usize = 256;
