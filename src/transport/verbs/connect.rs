//! Connecting a rank's rails, together with all other ranks.
//!
//! A failure here often shows on one side only, so the ranks compare the outcome of each step. Such
//! a failure is no error: it leaves a pair without a link, and records why. The exception is a
//! shortage of file descriptors, since TCP would need more of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::endpoint::{Endpoint, ProbeResult, for_each_endpoint};
use super::nic::{Nic, RegionToRegister, RegisteredRegion, SCRATCH_BYTES};
use super::overrides::Overrides;
use super::ports::{ANOTHER_ROOT, Port};
use super::probe::DeadPairs;
use super::queue_pair::{Credits, Rail, Target};
use super::rails::{PortPair, Sources};
use super::recv::{RecvQueue, VerbsReceiver};
use super::send::VerbsSender;
use super::{RECV_SLOTS, SEND_SLOTS, SLOT_BYTES, ip_routes, ports, probe, rails};
use crate::base::{Deadline, RankSet, Result, open_files};
use crate::bootstrap::Agree;
use crate::device::{Description, SharedMemory};
use crate::memory::Parts;
use crate::transport::link::Links;

/// The bytes of one link's message slots: those for sending, and then those for receiving.
const LINK_BYTES: usize = (SEND_SLOTS + RECV_SLOTS) * SLOT_BYTES;

/// For each of a rank's NICs, its name and the key with which peers write the inboxes through it.
pub(crate) type RemoteKeys = Vec<(String, u32)>;

/// A rank's RDMA connections during set-up.
///
/// All ranks call `connect` together. Each then registers its memory, perhaps several times and
/// after giving up some ranks' links, and `attach` finally hands the links to the proxy.
pub(crate) struct Fabric {
    rank: usize,
    overrides: Overrides,
    /// For each rank, the peers to which it has a direct link.
    pub direct_links: Vec<RankSet>,
    /// For each rank, why it has no port or no link at all, if so.
    rank_errors: Vec<Option<String>>,
    /// For each peer, this rank's rails to it, or why there is none.
    rails: Vec<Result<Vec<Endpoint>, String>>,
    /// The peers with a pair of ports worth probing. Each has message slots in `messages`.
    candidate_peers: RankSet,
    /// The scratch bytes, and then the message slots.
    messages: Option<Arc<SharedMemory>>,
    registered: Vec<(Arc<Nic>, Option<Arc<RegisteredRegion>>)>,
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

    fn all_rails(&self) -> impl Iterator<Item = &Endpoint> {
        self.rails.iter().flatten().flatten()
    }

    /// Whether each NIC in use is under the GPU's PCIe root. Elsewhere peer-to-peer reads are slow.
    pub fn is_near_gpu(&self) -> bool {
        self.all_rails().all(|rail| rail.ports[0].distance < ANOTHER_ROOT)
    }

    /// Registers `memory` with each NIC in use, replacing any earlier registration.
    pub fn register(&mut self, memory: &RegionToRegister<'_>) -> Result<RemoteKeys, String> {
        let mut registered: Vec<(Arc<Nic>, _)> = Vec::new();
        self.registered.clear();
        for Endpoint { nic, .. } in self.all_rails() {
            if !registered.iter().any(|(known, _)| Arc::ptr_eq(known, nic)) {
                registered.push((
                    nic.clone(),
                    nic.register_data(memory, self.overrides.relaxed_ordering)?,
                ));
            }
        }
        self.registered = registered;
        let key = |(nic, data): &(Arc<Nic>, Option<Arc<RegisteredRegion>>)| {
            Some((nic.device.clone(), data.as_ref()?.inboxes.mr.remote_key()))
        };
        Ok(self.registered.iter().filter_map(key).collect())
    }

    /// For each NIC in use, a function that makes it copy `bytes` within the registered memory.
    pub fn loopback_tests(
        &self,
        from: u64,
        to: u64,
        bytes: usize,
    ) -> impl Iterator<Item = impl Fn() -> Result<(), String>> {
        self.registered.iter().filter_map(move |(nic, data)| {
            let (data, rail) =
                (data.as_ref()?, self.all_rails().find(|rail| Arc::ptr_eq(&rail.nic, nic))?);
            Some(move || {
                let port = &rail.ports[0];
                let own =
                    Endpoint::new([port.clone(), port.clone()], nic.clone(), rail.info.scratch)?;
                own.connect(own.info, &self.overrides)?;
                own.post_loopback(data, from, to, bytes)?;
                own.wait_for_completion(Deadline::after(probe::TIMEOUT))
            })
        })
    }

    /// Adds the links to `links`, and returns each link's peer and name. `theirs` gives this rank's
    /// parts at a peer, in the peer's address space, and the peer's keys. No rank may send before
    /// all have attached.
    pub fn attach<'k>(
        self,
        theirs: impl Fn(usize) -> (Parts, &'k RemoteKeys),
        links: &mut Links,
    ) -> Result<Vec<(usize, String)>, String> {
        let mut receiver = VerbsReceiver::new(
            self.registered.iter().map(|(nic, _)| nic.clone()).collect(),
            self.rails.len(),
        );
        let mut names = Vec::new();
        for (peer, endpoints) in self.rails.into_iter().enumerate() {
            let (Ok(endpoints), Some(index), Some(memory)) =
                (endpoints, self.candidate_peers.position(peer), &self.messages)
            else {
                continue;
            };
            let (parts, keys) = theirs(peer);
            let name = |rail: &Endpoint| format!("{} to {}", rail.ports[0], rail.ports[1]);
            names.push((peer, Vec::from_iter(endpoints.iter().map(name)).join(" and ")));
            let rail = |Endpoint { ports: [ours, theirs], nic, qp, info }| {
                let data = self.registered.iter().find(|(known, _)| Arc::ptr_eq(known, &nic));
                let key = keys.iter().find(|(device, _)| *device == theirs.device);
                let target =
                    Target { scratch: info.scratch, remote_key: key.map_or(0, |key| key.1) };
                let data = data.and_then(|(_, data)| data.clone());
                Rail::new(
                    Arc::new(qp),
                    nic,
                    ours,
                    data,
                    target,
                    self.overrides.completion_timeout(),
                )
            };
            let rails: Vec<_> = endpoints.into_iter().map(rail).collect();
            let slots = memory.address() + (SCRATCH_BYTES + index * LINK_BYTES) as u64;
            let credits = Arc::new(Credits::default());
            receiver.add(
                peer,
                RecvQueue::new(
                    peer,
                    &rails[0],
                    slots + (SEND_SLOTS * SLOT_BYTES) as u64,
                    credits.clone(),
                ),
            )?;
            links.senders[peer] = Some(Box::new(VerbsSender::new(rails, parts, slots, credits)));
        }
        if !names.is_empty() {
            links.receivers.push(Box::new(receiver));
        }
        Ok(names)
    }
}
