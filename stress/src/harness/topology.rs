//! Each rank's host, device and routes, gathered on all ranks.

use std::collections::BTreeSet;

use elastic_buffer::{Group, Reduction, Route};
use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use super::error::{Error, Result};
use super::host_sync::gather;
use super::job::{JobOptions, Requirement};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankReport {
    pub rank: usize,
    pub host: String,
    pub device: String,
    pub device_uuid: Option<String>,
    pub gpudirect: bool,
    /// `routes`, `relays` and `links` are indexed by peer.
    pub routes: Vec<String>,
    pub relays: Vec<Vec<usize>>,
    pub links: Vec<Option<String>>,
}

impl RankReport {
    /// The peers that its kernels reach without a proxy.
    fn neighbours(&self) -> Vec<usize> {
        let names = [Route::Mapped, Route::Pinned].map(|route| route.to_string());
        (0..self.routes.len()).filter(|&peer| names.contains(&self.routes[peer])).collect()
    }
}

/// Every rank's host, device and routes, as reports store them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Topology {
    pub ranks: Vec<RankReport>,
    /// The sets of ranks that combine among themselves first: the hosts if MoE calls are
    /// hierarchical, and else each rank alone.
    #[serde(skip)]
    pub reduce_groups: Vec<Vec<usize>>,
    /// Whether an all-reduce by `Algorithm::Auto` may leave rank order.
    #[serde(skip)]
    pub rounds_partial_sums: bool,
    /// Whether every reduction by `Algorithm::Auto` may, as in a large buffer.
    #[serde(skip)]
    pub sums_along_rails: bool,
}

impl Topology {
    /// Gathers the topology, and fails on all ranks if `--require` is not met. This is collective.
    pub fn of(group: &Group, buffer: &Buffer<'_>, job: &JobOptions) -> Result<Self> {
        let topology = Self::gather(group, buffer, job)?;
        for &wanted in &job.require {
            if let Some(cause) = topology.why_unmet(wanted) {
                return Err(Error::Failed(format!("--require {wanted}: {cause}")));
            }
        }
        Ok(topology)
    }

    /// The same, without regard to `--require`.
    pub fn gather(group: &Group, buffer: &Buffer<'_>, job: &JobOptions) -> Result<Self> {
        let (rank, peers) = (buffer.rank(), Vec::from_iter(buffer.ranks().into_values()));
        let ours = RankReport {
            rank,
            host: peers[rank].host.clone(),
            device: peers[rank].device.clone(),
            device_uuid: peers[rank].device_uuid.clone(),
            gpudirect: peers[rank].gpudirect,
            routes: peers.iter().map(|peer| peer.route.to_string()).collect(),
            relays: peers.iter().map(|peer| peer.relays.clone()).collect(),
            links: peers.iter().map(|peer| peer.link.clone()).collect(),
        };
        let ranks = gather(group, &ours)?;
        let mapped = BTreeSet::from_iter(ranks.iter().map(RankReport::neighbours));
        let are_hosts = mapped.iter().map(Vec::len).sum::<usize>() == ranks.len();
        let plan = with_backend!(buffer, |buffer, _| buffer.plan())?;
        let is_fast = mapped.len() > 1 && job.reduction == Reduction::Fast;
        let reduce_groups = match are_hosts && is_fast && !plan.is_large {
            true => mapped.into_iter().collect(),
            false => Vec::from_iter((0..ranks.len()).map(|rank| vec![rank])),
        };
        Ok(Self {
            rounds_partial_sums: plan.rounds_partial_sums || reduce_groups.len() < ranks.len(),
            sums_along_rails: plan.is_large && is_fast,
            ranks,
            reduce_groups,
        })
    }

    pub fn is_all_mapped(&self) -> bool {
        self.transports().iter().all(|route| *route == Route::Mapped.to_string())
    }

    /// A rank and its host, for messages.
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.ranks[rank].host)
    }

    /// The kinds of route between different ranks. A job of one rank has its route to itself.
    pub fn transports(&self) -> BTreeSet<String> {
        let skipped = usize::from(self.ranks.len() > 1);
        let all = self.ranks.iter().flat_map(|ours| ours.routes.iter().skip(ours.rank + skipped));
        let kinds = BTreeSet::from_iter(all).into_iter();
        kinds.filter(|&kind| *kind != Route::Unlinked.to_string()).cloned().collect()
    }

    /// Whether round trips are timed between two ranks: if a network, a proxy or a link between GPUs
    /// joins them. Among more than 64 ranks, only if their numbers differ by a power of two.
    pub fn is_timed(&self, a: usize, b: usize) -> bool {
        let uses = |route: Route| self.ranks[a].routes[b] == route.to_string();
        (self.ranks.len() <= 64 || a.abs_diff(b).is_power_of_two())
            && !uses(Route::Unlinked)
            && (!uses(Route::Mapped) || self.ranks[a].device_uuid != self.ranks[b].device_uuid)
    }

    fn why_unmet(&self, wanted: Requirement) -> Option<String> {
        let ranks = &self.ranks;
        let a_rank = |what: &str, is: fn(&RankReport) -> bool| {
            Some(format!("{} {what}", self.name(ranks.iter().position(is)?)))
        };
        let a_pair = |what: &str, is: &dyn Fn(&RankReport, &RankReport) -> bool| {
            let mut pairs =
                ranks.iter().flat_map(|a| ranks[a.rank + 1..].iter().map(move |b| (a, b)));
            pairs
                .find(|(a, b)| is(a, b))
                .map(|(a, b)| format!("{} and {} {what}", self.name(a.rank), self.name(b.rank)))
        };
        let uses =
            |a: &RankReport, b: &RankReport, route: Route| a.routes[b.rank] == route.to_string();
        let no_gpu = || a_rank("has no GPU", |rank| rank.device_uuid.is_none());
        let no_rdma = || {
            let unused = !self.transports().contains(&Route::Verbs.to_string());
            a_pair("use TCP", &|a, b| uses(a, b, Route::Tcp))
                .or(unused.then(|| "no two ranks use RDMA".into()))
        };
        match wanted {
            Requirement::GpuPerRank => {
                no_gpu().or(a_pair("share a GPU", &|a, b| a.device_uuid == b.device_uuid))
            }
            Requirement::P2p => no_gpu().or(a_pair("do not map each other", &|a, b| {
                a.host == b.host && !uses(a, b, Route::Mapped)
            })),
            Requirement::Rdma => no_rdma(),
            Requirement::Gpudirect => no_rdma().or(a_rank("goes through host memory", |rank| {
                !rank.gpudirect || rank.device_uuid.is_none()
            })),
        }
    }
}
