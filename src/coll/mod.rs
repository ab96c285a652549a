//! The collectives: checking their arguments, choosing an algorithm, cutting tiles, and launching.
//! Their kernels are in `cuda/coll/`.

mod all_reduce;
mod all_reduce_norm;
mod launch;
mod registration;
mod sharded;
mod split;
mod tuner;

use std::sync::Arc;

pub use self::split::Along;
pub(crate) use self::tuner::LinkKind;
use crate::base::Reduction;
use crate::memory::Hosts;
use crate::runtime::Runtime;

/// One epoch's collectives. Each call checks its arguments, picks an `AlgoProto` by the cost model,
/// cuts the tensor into tiles, and launches one kernel with a header that all ranks must match.
///
/// Every field but `runtime` is the same on all ranks and in every epoch. So an eager call matches
/// a graph on another rank, whenever that was captured.
pub(crate) struct Collectives {
    pub runtime: Arc<Runtime>,
    pub link: LinkKind,
    /// The least of the ranks' default SM budgets.
    pub typical_sms: usize,
    pub reduction: Reduction,
    /// The hosts, if large all-reduces may be hierarchical.
    pub hosts: Option<Hosts>,
}
