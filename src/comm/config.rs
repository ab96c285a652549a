//! The configuration from which an epoch is built, and which it passes on to the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{RankSet, Reduction};
use crate::coll::Link;
use crate::membership::Id;
use crate::memory::{BufferSizes, Hosts, Layout, P2pPeers, RailPlan, Slots};
use crate::transport::Transport;

/// The settings that all ranks share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SharedConfig {
    pub sizes: BufferSizes,
    pub transport: Transport,
    pub reduction: Reduction,
    pub silence_limit: Duration,
    /// Whether the control plane has an overlay for the buffer.
    pub has_overlay: bool,
    /// Where the channels' counters start. Only tests make it other than 0.
    pub first_count: u64,
    /// How many groups of this size the whole job has.
    pub num_groups: usize,
}

/// The topology of the first epoch. Calls are always planned for it, so an eager call matches a
/// graph on another rank, whichever epoch that graph was captured in.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PlannedTopology {
    pub all_mapped: bool,
    /// See [`Layout::on_host`].
    pub on_host: bool,
    /// See [`Layout::pxn`].
    pub pxn: bool,
    pub link: Link,
    /// The smallest of the ranks' default SM budgets.
    pub typical_sms: usize,
    /// The ranks by host, if hierarchical algorithms are worthwhile.
    pub hosts: Option<Hosts>,
    pub rails: RailPlan,
}

/// A rank slot's pipeline peers and proxied peers. They decide the addresses of its named slots, so
/// a newcomer inherits them from the rank that it replaces.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RankRoutes {
    pub p2p_peers: P2pPeers,
    pub proxied: RankSet,
    /// The active ranks of its host, which it may be able to map.
    pub host: RankSet,
}

/// All that decides an epoch's layouts. It is the same on all ranks once the epoch is built.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EpochConfig {
    /// The buffer's id. It is random but no secret, and the initial ranks all take the first one's.
    pub id: Id,
    pub name: Option<String>,
    /// The id of the job that built the buffer, which a newcomer learns only from here.
    pub job_id: Id,
    /// The job's number for each rank of the group that built the buffer.
    pub job_ranks: Vec<usize>,
    /// Later buffers have higher ones. The job recovers buffers in this order.
    pub ordinal: u64,
    pub shared_config: SharedConfig,
    /// `None` until the initial ranks have decided their routes.
    pub topology: Option<PlannedTopology>,
    /// How often the pipeline's slots have been resized, and their current sizes.
    pub slot_config: (u64, Slots),
    /// Indexed by rank slot.
    pub rank_routes: Vec<RankRoutes>,
    /// The ranks between which the routes in `rank_routes` were decided.
    pub members: RankSet,
}

impl EpochConfig {
    /// A rank's layout among the `active` ranks, with the routes that this configuration has for
    /// it.
    pub fn layout(&self, rank: usize, active: RankSet) -> Layout {
        let (RankRoutes { p2p_peers, proxied, host }, sizes) =
            (self.rank_routes[rank].clone(), self.shared_config.sizes);
        Layout {
            sizes,
            pad_holders: if sizes.is_large { host } else { RankSet::all(sizes.num_ranks) },
            rail_neighbours: RankSet::default(),
            linked: p2p_peers
                .wanted
                .and(active)
                .filter(|peer| self.rank_routes[peer].p2p_peers.wanted.contains(rank)),
            mapped: active.without(proxied),
            all_mapped: self
                .topology
                .as_ref()
                .map_or(proxied.is_empty(), |topology| topology.all_mapped),
            on_host: self.topology.as_ref().is_some_and(|topology| topology.on_host),
            gpudirect: false,
            pxn: false,
            ports: p2p_peers,
            active,
            proxied,
        }
    }
}
