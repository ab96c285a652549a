//! Every struct, constant and bit field that Rust and the kernels share.

pub(crate) mod abi;
mod algo_proto;
mod descriptor;
mod fault;
mod header;
mod kernels;
mod moe_header;

pub(crate) use self::algo_proto::AlgoProto;
pub(crate) use self::descriptor::OpDescriptor;
pub(crate) use self::fault::{read_fault, read_long_wait};
pub(crate) use self::header::{Header, MAX_DIMENSIONS};
pub(crate) use self::kernels::{Kernel, MODEL_TYPES};
pub(crate) use self::moe_header::{MoeHeader, MoeOp, RowFormat};

/// The protocol version. Raise it with any change to the kernels' protocol, the layout, the cost
/// model or the messages between ranks.
pub(crate) const VERSION: u32 = 9;
