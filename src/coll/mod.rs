//! The collectives.

mod all_reduce;
mod all_reduce_norm;
mod launch;
mod registration;
mod sharded;
mod split;
mod tuner;

pub use self::all_reduce::{Algorithm, ReduceOp, Reduction};
pub use self::split::Along;
pub(crate) use self::tuner::{AlgoProto, LinkKind};
