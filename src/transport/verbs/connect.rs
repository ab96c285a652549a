//! Connecting a rank's rails, together with all other ranks.
//!
//! A failure here often shows on one side only, so the ranks compare the outcome of each step. Such
//! a failure is no error: it leaves a pair without a link, and records why. The exception is a
//! shortage of file descriptors, since TCP would need more of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::endpoint::{CommonInfo, Endpoint, EndpointInfo, ProbeResult, for_each_endpoint};
use super::nic::{Nic, Registered, SCRATCH_BYTES};
use super::outcomes::Outcomes;
use super::overrides::Overrides;
use super::ports::{ANOTHER_ROOT, Port};
use super::probe::DeadPairs;
use super::rails::{PortPair, Sources};
use super::{RECV_SLOTS, SEND_SLOTS, SLOT_BYTES, ip_routes, ports, probe, rails};
use crate::base::{Error, RankSet, Result, open_files};
use crate::bootstrap::Agree;
use crate::device::{Description, SharedMemory};

/// The bytes of one link's message slots: those for sending, and then those for receiving.
pub(super) const LINK_BYTES: usize = (SEND_SLOTS + RECV_SLOTS) * SLOT_BYTES;

/// A rank's RDMA connections during set-up.
///
/// All ranks call `connect` together. Each then registers its memory, perhaps several times and
/// after giving up some ranks' links, and `attach` finally hands the links to the proxy.
pub(crate) struct Fabric {
    pub(super) rank: usize,
    pub(super) overrides: Overrides,
    /// For each rank, the peers to which it has a direct link.
    pub direct_links: Vec<RankSet>,
    /// For each rank, why it has no port or no link at all, if so.
    rank_errors: Vec<Option<String>>,
    /// For each peer, this rank's rails to it, or why there is none.
    pub(super) rails: Vec<Result<Vec<Endpoint>, String>>,
    /// The peers with a pair of ports worth probing. Each has message slots in `messages`.
    pub(super) candidate_peers: RankSet,
    /// The scratch bytes, and then the message slots.
    pub(super) messages: Option<Arc<SharedMemory>>,
    pub(super) registered: Vec<Registered>,
    /// Every rank's ports.
    ports: Vec<Vec<Port>>,
}

/// The ports and IP routes of every rank, which all know before any opens a NIC.
struct Topology {
    ports: Vec<Vec<Port>>,
    sources: Vec<Sources>,
    /// The pairs that each rank's process has found dead before.
    dead: Vec<DeadPairs>,
}

impl Topology {
    fn sides(&self, a: usize, b: usize) -> [&[Port]; 2] {
        [&self.ports[a.min(b)], &self.ports[a.max(b)]]
    }

    /// The port of `a`, and then that of `b`.
    fn ports_of(&self, a: usize, b: usize, pair: PortPair) -> [&Port; 2] {
        let [ours, theirs] = if a < b { pair } else { [pair[1], pair[0]] };
        [&self.ports[a][ours], &self.ports[b][theirs]]
    }

    fn all_candidates(&self, a: usize, b: usize) -> Vec<PortPair> {
        rails::candidates(self.sides(a, b), [&self.sources[a.min(b)], &self.sources[a.max(b)]])
    }

    /// Without the pairs that either rank knows to be dead.
    fn candidates(&self, a: usize, b: usize) -> Vec<PortPair> {
        let knows = |a: usize, b, pair| {
            !self.dead[a].is_empty()
                && self.dead[a].contains(&probe::names(self.ports_of(a, b, pair)))
        };
        let mut pairs = self.all_candidates(a, b);
        pairs.retain(|&pair| !knows(a, b, pair) && !knows(b, a, pair));
        pairs
    }
}

/// What a rank tells all others of the endpoints that it has opened.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    common: CommonInfo,
    /// By NIC.
    scratch_keys: BTreeMap<String, u32>,
    opened: Outcomes,
}

impl Offer {
    /// The other end of `ours`, which is rank `rank`'s candidate `index` with the offering rank.
    fn info(&self, ours: &Endpoint, rank: usize, index: usize) -> Result<EndpointInfo, String> {
        let missing = || format!("{} has no queue pair", ours.ports[1]);
        Ok(EndpointInfo {
            qp_num: self.opened.get(rank, index).ok_or_else(missing)?.map_err(String::clone)?,
            common: self.common,
            scratch_key: *self.scratch_keys.get(&ours.ports[1].device).ok_or_else(missing)?,
        })
    }
}

impl Fabric {
    /// Tries to link to each of `peers`, which must name this rank too. This is collective.
    pub fn connect(
        ranks: &impl Agree,
        rank: usize,
        peers: RankSet,
        gpu: &Description,
    ) -> Result<Self> {
        let overrides = open_files::check("list the RDMA ports").and(Overrides::from_env());
        let port_lists = ranks
            .agree(overrides.clone().map(|overrides| ports::list_usable(&overrides, gpu)))?
            .or(Ok(Vec::new()));
        let rank_errors: Vec<_> = port_lists.iter().map(|list| list.clone().err()).collect();
        let ports: Vec<_> = port_lists.into_iter().map(Result::unwrap_or_default).collect();
        let targets = peers.iter().flat_map(|peer| &ports[peer]).filter(|port| port.ethernet);
        let targets = BTreeSet::from_iter(targets.map(|port| port.subnet.address));
        let ours = Vec::from_iter(ports[rank].iter().map(|port| port.subnet.address));
        let sources = ip_routes::sources(&Vec::from_iter(targets), &ours);
        let known = ranks.agree(Ok((sources, probe::dead_pairs())))?.or(Default::default());
        let (sources, dead) = known.into_iter().unzip();
        let (mut topology, overrides) = (Topology { ports, sources, dead }, overrides?);
        loop {
            let known = (&topology, rank_errors.clone(), overrides.clone());
            let fabric = Self::probe(ranks, (rank, peers), known)?;
            let is_unlinked = |peer: &usize| !fabric.direct_links[rank].contains(*peer);
            let has_more =
                |peer| topology.candidates(rank, peer) != topology.all_candidates(rank, peer);
            // What has worked before no longer does, so the dead pairs get another trial.
            if !ranks
                .agree(Ok(peers.iter().filter(is_unlinked).any(has_more)))?
                .values()
                .any(|&it| it)
            {
                return Ok(fabric);
            }
            topology.dead.iter_mut().for_each(Vec::clear);
        }
    }

    /// Tries each candidate pair of ports with each peer. This is collective.
    fn probe(
        ranks: &impl Agree,
        (rank, peers): (usize, RankSet),
        (topology, rank_errors, overrides): (&Topology, Vec<Option<String>>, Overrides),
    ) -> Result<Self> {
        let mut fabric = Self {
            rank,
            overrides,
            direct_links: Vec::new(),
            rank_errors,
            rails: Vec::new(),
            candidate_peers: peers
                .iter()
                .filter(|&peer| !topology.candidates(rank, peer).is_empty())
                .collect(),
            messages: None,
            registered: Vec::new(),
            ports: topology.ports.clone(),
        };
        let opened = fabric.open(topology);
        let offers = ranks.agree(opened.as_ref().map(|it| it.0.clone()).map_err(Error::clone))?;
        let (_, mut results) = opened?;
        for_each_endpoint(&mut results, |ours, peer, index| {
            ours.connect(offers[peer].info(ours, rank, index)?, &fabric.overrides)
        });
        // No probe may be sent before the other end has connected.
        ranks.agree(Ok(()))?;
        for_each_endpoint(&mut results, |ours, peer, index| {
            ours.post_probe(offers[peer].info(ours, rank, index)?)
        });
        probe::wait_for_all(&mut results);

        let with_failures = peers.filter(|peer| results[peer].iter().any(Result::is_err));
        let failures = ranks.agree(Ok(Outcomes::of(&results, with_failures)))?;
        let failure = |peer: usize, index: usize| {
            let at = |a: usize, b: usize| failures.get(a)?.get(b, index)?.err();
            at(rank, peer).or(at(peer, rank))
        };
        for (peer, row) in results.into_iter().enumerate() {
            let works = |index| index < row.len() && failure(peer, index).is_none();
            let candidates = topology.candidates(rank, peer);
            let chosen = rails::choose(topology.sides(rank, peer), &candidates, works);
            for (index, &pair) in candidates.iter().enumerate().take(row.len()) {
                // A lack of memory or of queue pairs says nothing about the ports.
                let was_open = [(rank, peer), (peer, rank)]
                    .iter()
                    .all(|&(a, b)| matches!(offers[a].opened.get(b, index), Some(Ok(_))));
                let is_dead = was_open && !works(index) && !chosen.is_empty();
                probe::remember(topology.ports_of(rank, peer, pair), is_dead);
                let is_best = is_dead && chosen.iter().all(|&used| index < used);
                if let Some(reason) = failure(peer, index).filter(|_| is_best) {
                    tracing::info!("a better pair of ports is left out: {reason}");
                }
            }
            let reason = failure(peer, 0).cloned();
            let kept = row.into_iter().enumerate().filter(|(index, _)| chosen.contains(index));
            fabric.rails.push(match chosen.is_empty() {
                true => Err(reason.unwrap_or_else(|| {
                    "no RDMA ports of the two share a subnet or a route".into()
                })),
                false => kept.map(|(_, result)| result).collect(),
            });
        }
        let linked = fabric.candidate_peers.filter(|peer| fabric.rails[peer].is_ok());
        fabric.direct_links = ranks.agree(Ok(linked))?.or(RankSet::default());
        Ok(fabric)
    }

    /// For each peer, opens an endpoint on each candidate pair of ports.
    fn open(&mut self, topology: &Topology) -> Result<(Offer, Vec<Vec<ProbeResult>>)> {
        let (rank, count) = (self.rank, topology.ports.len());
        let mut results: Vec<Vec<ProbeResult>> = (0..count).map(|_| Vec::new()).collect();
        let bytes = SCRATCH_BYTES + self.candidate_peers.len() * LINK_BYTES;
        let memory = SharedMemory::create(bytes)
            .map(|(memory, _)| Arc::new(memory))
            .map_err(|error| error.to_string());
        let common = CommonInfo::new(memory.as_ref().map_or(0, |memory| memory.address()))?;
        let mut nics = BTreeMap::new();
        for peer in self.candidate_peers.iter() {
            for pair in topology.candidates(rank, peer) {
                let ports = topology.ports_of(rank, peer, pair).map(Port::clone);
                let nic = nics.entry(ports[0].device.clone()).or_insert_with_key(|device| {
                    Nic::open(device, self.candidate_peers.len() * RECV_SLOTS, &memory.clone()?)
                        .map(Arc::new)
                });
                results[peer].push(nic.clone().and_then(|nic| Endpoint::new(ports, nic, common)));
            }
        }
        self.messages = memory.ok();
        let mut reasons = results.iter().flatten().filter_map(|result| result.as_ref().err());
        reasons.try_for_each(|reason| open_files::check_cause("open a NIC", reason))?;
        let keys = nics
            .into_iter()
            .filter_map(|(name, nic)| Some((name, nic.ok()?.scratch.mr.remote_key())));
        let opened = Outcomes::of(&results, self.candidate_peers);
        Ok((Offer { common, scratch_keys: keys.collect(), opened }, results))
    }

    /// Why this rank has no link to `peer`.
    pub fn reason(&self, peer: usize) -> String {
        let rank_error = [self.rank, peer]
            .into_iter()
            .find_map(|rank| Some(format!("on rank {rank}, {}", self.rank_errors[rank].as_ref()?)));
        rank_error.or_else(|| self.rails[peer].as_ref().err().cloned()).unwrap_or_default()
    }

    /// Gives up all links of `rank`. Every rank must make the same call.
    pub fn drop_links(&mut self, rank: usize, reason: String) {
        let alone = RankSet::from_iter([rank]);
        self.direct_links.iter_mut().for_each(|peers| *peers = peers.without(alone));
        self.direct_links[rank] = RankSet::default();
        self.rank_errors[rank] = Some(reason);
        for (peer, rails) in self.rails.iter_mut().enumerate() {
            if rank == peer || rank == self.rank {
                *rails = Err(String::new());
            }
        }
    }

    pub(super) fn all_rails(&self) -> impl Iterator<Item = &Endpoint> {
        self.rails.iter().flatten().flatten()
    }

    /// Whether each NIC in use is under the GPU's PCIe root. Elsewhere peer-to-peer reads are slow.
    pub fn is_near_gpu(&self) -> bool {
        self.all_rails().all(|rail| rail.ports[0].distance < ANOTHER_ROOT)
    }

    /// A rank of `neighbours` whose GPU is near a rail's NIC, by preference this one.
    fn home(&self, rail: &Endpoint, neighbours: RankSet) -> Option<usize> {
        let port = |rank: usize| self.ports[rank].iter().find(|it| it.is_same_port(&rail.ports[0]));
        let near = neighbours.iter().filter_map(|rank| Some((port(rank)?.distance, rank)));
        let near = near.filter(|&(distance, _)| distance < ANOTHER_ROOT);
        near.min_by_key(|&(distance, rank)| (rank != self.rank, distance)).map(|it| it.1)
    }

    /// Whether each NIC in use is near the GPU of one of `neighbours`.
    pub fn has_homes(&self, neighbours: RankSet) -> bool {
        self.all_rails().all(|rail| self.home(rail, neighbours).is_some())
    }

    /// For each rank slot, that neighbour for its first rail, or else this rank.
    pub fn homes(&self, neighbours: RankSet) -> Vec<usize> {
        let first_rails = self.rails.iter().map(|rails| rails.iter().flatten().next());
        first_rails
            .map(|rail| rail.and_then(|it| self.home(it, neighbours)).unwrap_or(self.rank))
            .collect()
    }

    /// Leaves each link that has a far port with one pair of ports, so that it has one home at each
    /// end. Every rank must make this call.
    pub fn keep_one_port_between_rails(&mut self) {
        for (peer, rails) in self.rails.iter_mut().enumerate() {
            let Ok(rails) = rails else { continue };
            if rails.iter().flat_map(|rail| &rail.ports).any(|port| port.distance >= ANOTHER_ROOT) {
                let kept = rails[(self.rank + peer) % rails.len()].ports.clone();
                rails.retain(|rail| rail.ports.iter().zip(&kept).all(|(a, b)| a.is_same_port(b)));
            }
        }
    }
}
