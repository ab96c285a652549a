//! What an epoch is built to, and hands on to the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{RankSet, Reduction};
use crate::coll::LinkKind;
use crate::memory::{BufferSizes, Hosts, Layout, P2pPeers, Slots};
use crate::transport::Transport;

/// The settings that all ranks share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SharedConfig {
    pub sizes: BufferSizes,
    pub transport: Transport,
    pub reduction: Reduction,
    pub silence_limit: Duration,
    pub first_count: u64,
    /// How many groups of this size the whole job has.
    pub num_groups: usize,
}

/// What the founders found, and calls are planned by ever after. So an eager call matches a graph
/// on another rank, whenever that was captured.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PlannedTopology {
    pub all_mapped: bool,
    pub link: LinkKind,
    pub typical_sms: usize,
    pub hosts: Option<Hosts>,
}

/// What decides the addresses of a place's named slots. Its next rank inherits this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RankRoutes {
    pub p2p_peers: P2pPeers,
    pub proxied: RankSet,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EpochConfig {
    /// Random, and the same on all ranks once the founders have met. It is no secret.
    pub id: [u8; 16],
    pub shared_config: SharedConfig,
    /// `None` until the founders have settled their routes.
    pub topology: Option<PlannedTopology>,
    /// The pipeline's slots as they are divided now, after how many divisions.
    pub slot_config: (u64, Slots),
    pub rank_routes: Vec<RankRoutes>,
    /// The ranks between which the routes in `places` were settled.
    pub members: RankSet,
}

impl EpochConfig {
    /// A rank's layout, with the routes that it had before.
    pub fn layout(&self, rank: usize, active: RankSet) -> Layout {
        let RankRoutes { p2p_peers, proxied } = self.rank_routes[rank].clone();
        Layout {
            sizes: self.shared_config.sizes,
            linked: p2p_peers
                .wanted
                .and(active)
                .filter(|peer| self.rank_routes[peer].p2p_peers.wanted.contains(rank)),
            mapped: active.without(proxied),
            all_mapped: self
                .topology
                .as_ref()
                .map_or(proxied.len() == 0, |topology| topology.all_mapped),
            gpudirect: false,
            ports: p2p_peers,
            active,
            proxied,
        }
    }
}
