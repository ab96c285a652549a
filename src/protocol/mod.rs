//! Every struct, constant and bit field that the host and the kernels share.

#[allow(dead_code)] // some of it is used by the kernels alone
pub(crate) mod abi;
mod fault;
mod header;

pub(crate) use self::fault::EXPLAIN;
pub(crate) use self::header::{Header, MAX_DIMENSIONS, OpDescriptor};
