//! Connecting a rank's rails, together with all other ranks.
//!
//! A failure here often shows on one side only, so the ranks compare the outcome of each step. Such
//! a failure is no error: it leaves a pair without a link, and records why. The exception is a
//! shortage of file descriptors, since TCP would need more of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::endpoint::{Endpoint, ProbeResult, for_each_endpoint};
use super::nic::{Nic, Registered, SCRATCH_BYTES};
use super::overrides::Overrides;
use super::ports::{ANOTHER_ROOT, Port};
use super::probe::DeadPairs;
use super::rails::{PortPair, Sources};
use super::{RECV_SLOTS, SEND_SLOTS, SLOT_BYTES, ip_routes, ports, probe, rails};
use crate::base::{RankSet, Result, open_files};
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
        let mut results = fabric.open(topology);
        let infos = |row: &Vec<ProbeResult>| {
            Vec::from_iter(
                row.iter()
                    .map(|result| result.as_ref().map(|ours| ours.info).map_err(String::clone)),
            )
        };
        let mut reasons = results.iter().flatten().filter_map(|result| result.as_ref().err());
        let opened = reasons.try_for_each(|reason| open_files::check_cause("open a NIC", reason));
        let infos: Vec<Vec<_>> =
            ranks.agree(opened.map(|()| results.iter().map(infos).collect()))?.or(Vec::new());
        let theirs = |peer: usize, index: usize| infos[peer][rank][index].clone();
        for_each_endpoint(&mut results, |ours, peer, index| {
            ours.connect(theirs(peer, index)?, &fabric.overrides)
        });
        // No probe may be sent before the other end has connected.
        ranks.agree(Ok(()))?;
        for_each_endpoint(&mut results, |ours, peer, index| ours.post_probe(theirs(peer, index)?));
        probe::wait_for_all(&mut results);

        let errors = |row: &Vec<ProbeResult>| {
            Vec::from_iter(row.iter().map(|result| result.as_ref().err().cloned()))
        };
        let failures: Vec<Vec<_>> = ranks
            .agree(Ok(results.iter().map(errors).collect()))?
            .or(vec![Vec::new(); results.len()]);
        let failure = |a: usize, b: usize, index: usize| {
            failures[a][b][index].as_ref().or(failures[b][a][index].as_ref())
        };
        let is_linked = |a: usize, b: usize| {
            (0..failures[a][b].len()).any(|index| failure(a, b, index).is_none())
        };
        let count = topology.ports.len();
        fabric.direct_links =
            (0..count).map(|a| (0..count).filter(|&b| is_linked(a, b)).collect()).collect();
        for (peer, row) in results.into_iter().enumerate() {
            let works = |index| index < row.len() && failure(rank, peer, index).is_none();
            let candidates = topology.candidates(rank, peer);
            let chosen = rails::choose(topology.sides(rank, peer), &candidates, works);
            for (index, &pair) in candidates.iter().enumerate().take(row.len()) {
                // A lack of memory or of queue pairs says nothing about the ports.
                let was_open = infos[rank][peer][index].is_ok() && theirs(peer, index).is_ok();
                let is_dead = was_open && !works(index) && !chosen.is_empty();
                probe::remember(topology.ports_of(rank, peer, pair), is_dead);
                let is_best = is_dead && chosen.iter().all(|&used| index < used);
                if let Some(reason) = failure(rank, peer, index).filter(|_| is_best) {
                    tracing::info!("a better pair of ports is left out: {reason}");
                }
            }
            let reason = row.first().and_then(|_| failure(rank, peer, 0).cloned());
            let kept = row.into_iter().enumerate().filter(|(index, _)| chosen.contains(index));
            fabric.rails.push(match chosen.is_empty() {
                true => Err(reason.unwrap_or_else(|| {
                    "no RDMA ports of the two share a subnet or a route".into()
                })),
                false => kept.map(|(_, result)| result).collect(),
            });
        }
        Ok(fabric)
    }

    /// For each peer, opens an endpoint on each candidate pair of ports.
    fn open(&mut self, topology: &Topology) -> Vec<Vec<ProbeResult>> {
        let (rank, count) = (self.rank, topology.ports.len());
        let mut results: Vec<Vec<ProbeResult>> = (0..count).map(|_| Vec::new()).collect();
        let bytes = SCRATCH_BYTES + self.candidate_peers.len() * LINK_BYTES;
        let memory = SharedMemory::create(bytes)
            .map(|(memory, _)| Arc::new(memory))
            .map_err(|error| error.to_string());
        let mut nics = std::collections::BTreeMap::new();
        for peer in self.candidate_peers.iter() {
            for pair in topology.candidates(rank, peer) {
                let ports = topology.ports_of(rank, peer, pair).map(Port::clone);
                let nic = nics.entry(ports[0].device.clone()).or_insert_with_key(|device| {
                    Nic::open(device, self.candidate_peers.len() * RECV_SLOTS, &memory.clone()?)
                        .map(Arc::new)
                });
                let scratch = memory.as_ref().map_or(0, |memory| memory.address());
                results[peer].push(nic.clone().and_then(|nic| Endpoint::new(ports, nic, scratch)));
            }
        }
        self.messages = memory.ok();
        results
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
