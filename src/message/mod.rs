//! Dictionaries and objects, carried by pipeline messages and broadcasts.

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
