//! The state of one epoch: the runtime, and each feature on top of it.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::config::{EpochConfig, PlannedTopology};
use crate::base::Result;
use crate::coll::Collectives;
use crate::memory::Piece;
use crate::message::{AsyncWorkers, Messages};
use crate::moe::MoeCalls;
use crate::p2p::P2p;
use crate::runtime::Runtime;

/// All that ends with an epoch. Whoever makes a call holds an `Arc` of it meanwhile, so a recovery
/// or `close` can tell from the count when the last call has returned.
///
/// Its own methods are those that span features: they are in `alloc.rs`, `resize.rs`, `suspend.rs`,
/// `close.rs` and `redeliver.rs`, and share `quiesce.rs`.
pub(crate) struct EpochState {
    // Dropped first, since their threads use all the rest.
    pub workers: AsyncWorkers,
    pub messages: Arc<Messages>,
    pub p2p: Arc<P2p>,
    pub collectives: Arc<Collectives>,
    pub moe: MoeCalls,
    pub runtime: Arc<Runtime>,
    /// By rank slot, the memory that is given back while the buffer is suspended.
    pub(super) released: Mutex<Vec<Vec<Piece>>>,
}

impl EpochState {
    pub(super) fn new(runtime: Runtime, config: &EpochConfig) -> Result<Self> {
        let (runtime, reduction) = (Arc::new(runtime), config.shared_config.reduction);
        let PlannedTopology { link, typical_sms, hosts, .. } =
            config.topology.clone().expect("the routes are settled");
        let moe = MoeCalls { runtime: runtime.clone(), reduction, hosts: hosts.clone() };
        let collectives =
            Arc::new(Collectives { runtime: runtime.clone(), link, typical_sms, reduction, hosts });
        let p2p = Arc::new(P2p::new(runtime.clone(), config.slot_config));
        Ok(Self {
            workers: runtime.or_fail(AsyncWorkers::new(runtime.clone()))?,
            messages: Arc::new(Messages::new(p2p.clone(), collectives.clone())),
            released: Mutex::default(),
            p2p,
            collectives,
            moe,
            runtime,
        })
    }
}
