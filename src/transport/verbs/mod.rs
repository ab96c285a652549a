//! Links over RDMA verbs.
//!
//! A link has one to four *rails*: reliable connections on different ports, or on one bonded
//! port. Payloads are RDMA
//! writes from staging into the peer's inbox. Their headers follow in *messages*, which are verbs
//! sends on the first rail, and the peer's receive thread stores the signals.
//!
//! Set-up lists the `ports`, pairs them into `rails`, and `probe`s an `endpoint` for each;
//! `connect` leads those steps. `attach` makes links of the rails, whose frames `send` and `recv`
//! carry.

pub(crate) mod attach;
pub(crate) mod connect;
mod endpoint;
mod ffi;
mod ip_routes;
mod loopback;
pub(crate) mod nic;
mod outcomes;
mod overrides;
mod ports;
mod probe;
mod queue_pair;
mod rails;
mod recv;
mod send;

const MAX_RAILS: usize = 4;
/// The most messages that a link may have in flight. Each has a slot at both ends.
const SEND_SLOTS: usize = 32;
/// The largest message.
const SLOT_BYTES: usize = 8 << 10;
/// Credits return with the next message, or in an empty one once half are owed. Empty messages need
/// no credit, and at most two of them are in flight.
const RECV_SLOTS: usize = SEND_SLOTS + 2;
/// A message's immediate data is a number of credits, and this bit if payloads were written to the
/// receiver's GPU before it.
const NEEDS_FLUSH: u32 = 1 << 31;
/// The most work requests that a rail may have in flight.
const SEND_QUEUE_DEPTH: usize = 256;
