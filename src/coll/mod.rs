//! The CPU side of the collectives, whose kernels are in `cuda/coll/`.
//!
//! - `launch`: the checks and the launch that all collectives share, and the barrier.
//! - `all_reduce`, `all_reduce_norm`: all-reduce, alone and fused with RMSNorm.
//! - `sharded`: all-gather, reduce-scatter and all-to-all, and the launch of all that has shards.
//! - `rooted`: broadcast, reduce, gather and scatter.
//! - `session`: all-gathers by the copy engines.
//! - `fetch`: rows by index from the ranks' tables.
//! - `reduction`: which types and operations go together.
//! - `split`: where each rank's shard lies in a tensor.
//! - `tuner`: the cost model, which estimates each method's time. `choose_method` and
//!   `choose_sharded_method` pick by those estimates.
//! - `link`, `plan`: what the cost model knows of the links, and what callers are told of it.
//! - `registration`: the caller's allocations that peers map.

mod all_reduce;
mod all_reduce_norm;
mod fetch;
mod launch;
mod link;
mod plan;
mod rails;
mod reduction;
mod registration;
mod rooted;
mod session;
mod sharded;
mod split;
mod tuner;

use std::sync::Arc;

pub(crate) use self::link::Link;
pub use self::link::{LinkKind, LinkSpeed};
pub use self::plan::Plan;
pub(crate) use self::session::Sessions;
pub use self::split::Along;
use crate::base::Reduction;
use crate::memory::Hosts;
use crate::memory::RailPlan;
use crate::runtime::Runtime;

/// One epoch's collectives. A call takes these steps:
/// 1. It checks its arguments, starting with `admit_collective`. A refusal ends the epoch.
/// 2. It picks the cheapest possible *method*, which is an `AlgoProto`.
/// 3. It cuts the tensor into *tiles*, each the work of one coop.
/// 4. `collective` takes a ticket and launches the kernel, with a header that all ranks must match.
///
/// Every field but `runtime` is the same on all ranks and in every epoch. So an eager call matches
/// a graph on another rank, whenever that was captured.
pub(crate) struct Collectives {
    pub runtime: Arc<Runtime>,
    pub link: Link,
    /// The least of the ranks' default SM budgets.
    pub typical_sms: usize,
    pub reduction: Reduction,
    /// The hosts, if large all-reduces may be hierarchical.
    pub hosts: Option<Hosts>,
    pub rails: RailPlan,
}
