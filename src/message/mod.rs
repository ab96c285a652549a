//! Dictionaries and objects, carried by pipeline messages and broadcasts. An object travels as a
//! dictionary of one entry.
//!
//! - `value`, `array`, `limits`: the public types.
//! - `codec`: a dictionary's header, which is everything but its tensors' elements.
//! - `channels`: `Messages`, one epoch's state. Start here.
//! - `transfer`: sends or receives one dictionary, over a `MessageStream`.
//! - `stream`: `MessageStream`, which cuts bytes and tensors into pieces that fit a slot.
//! - `host_ring`: carries CPU bytes to a mapped peer without a kernel.
//! - `boundaries`: records which pipeline messages belong to which dictionary, for recovery.
//! - `workers`: the threads that run async calls.

mod array;
mod boundaries;
mod channels;
mod codec;
#[cfg(test)]
mod codec_tests;
mod host_ring;
mod limits;
mod stream;
mod transfer;
mod value;
mod workers;

pub use self::array::Array;
pub(crate) use self::boundaries::{Cursor, MessageBoundaries};
pub(crate) use self::channels::{Messages, Path};
pub(crate) use self::codec::Header;
pub(crate) use self::host_ring::HostRing;
pub use self::limits::Limits;
pub(crate) use self::stream::MessageStream;
pub(crate) use self::transfer::{Incoming, Outgoing};
pub use self::value::{Dict, Object, Value};
pub(crate) use self::workers::AsyncWorkers;
