//! The state of one epoch: the runtime, and each feature on top of it.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::config::{EpochConfig, PlannedTopology};
use crate::base::Result;
use crate::coll::Collectives;
use crate::memory::Piece;
use crate::message::{AsyncWorkers, Messages};
use crate::moe::MoeCalls;
use crate::p2p::{P2p, Windows};
use crate::runtime::Runtime;

/// All that ends with an epoch: the [`Runtime`], and the state of each feature that uses it.
///
/// Its life goes in this order:
/// 1. `EpochBuilder::build` makes it, and `Communicator::commit` hands it to callers.
/// 2. Each call holds an `Arc` of it, and goes to one feature: `collectives`, `p2p`, `windows`,
///    `moe` or `messages`. The calls that span features are its own methods, in `alloc.rs`, `resize.rs` and
///    `suspend.rs`.
/// 3. When the epoch has ended, a recovery or [`close`](Self::close) tells from the `Arc`'s count
///    that the last call has returned.
/// 4. A recovery or a change reads [`completed_counts`](Self::completed_counts), then
///    [`read_undelivered`](Self::read_undelivered), and drops it.
pub(crate) struct EpochState {
    // Dropped first, since their threads use all the rest.
    pub workers: AsyncWorkers,
    pub messages: Arc<Messages>,
    pub p2p: Arc<P2p>,
    pub windows: Windows,
    pub collectives: Arc<Collectives>,
    pub moe: MoeCalls,
    pub runtime: Arc<Runtime>,
    /// By rank slot, the memory that is given back while the buffer is suspended.
    pub(super) released: Mutex<Vec<Vec<Piece>>>,
}

impl EpochState {
    pub(super) fn new(runtime: Runtime, config: &EpochConfig) -> Result<Self> {
        let (runtime, reduction) = (Arc::new(runtime), config.shared_config.reduction);
        let PlannedTopology { link, typical_sms, hosts, rails, .. } =
            config.topology.clone().expect("the routes are settled");
        let is_slow_to_read = link.is_slow_to_read();
        let moe = MoeCalls {
            runtime: runtime.clone(),
            reduction,
            hosts: hosts.clone().filter(|_| !runtime.layout().has_pools()),
            is_slow_to_read,
        };
        let collectives = Arc::new(Collectives {
            runtime: runtime.clone(),
            link,
            typical_sms,
            reduction,
            hosts,
            rails,
        });
        let p2p = Arc::new(P2p::new(runtime.clone(), config.slot_config));
        Ok(Self {
            workers: runtime.or_fail(AsyncWorkers::new(runtime.clone()))?,
            messages: Arc::new(Messages::new(p2p.clone(), collectives.clone())),
            released: Mutex::default(),
            windows: Windows::new(runtime.clone()),
            p2p,
            collectives,
            moe,
            runtime,
        })
    }
}
