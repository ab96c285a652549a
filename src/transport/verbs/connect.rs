//! Connecting a rank's rails, together with all other ranks.
//!
//! What goes wrong here often shows on one side only, so the ranks compare each step's outcome. No
//! such failure is an error: it leaves a pair without a link, and with a reason. Only a shortage
//! of descriptors is one, since TCP would need more of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::endpoint::{Candidate, Trial, each};
use super::nic::{Adapter, Exposed, Exposure, SCRATCH_BYTES};
use super::ports::{ANOTHER_ROOT, Overrides, Port};
use super::queue_pair::{Credits, Rail, Target};
use super::rails::{Ends, Sources};
use super::recv::{Mouth, VerbsInlet};
use super::send::VerbsOutlet;
use super::{RECEIVES, SLOT_BYTES, SLOTS, ports, rails};
use crate::base::{Deadline, RankSet, Result, open_files};
use crate::bootstrap::Agree;
use crate::device::SharedMemory;
use crate::memory::Parts;
use crate::transport::link::Links;

const PROOF_LIMIT: Duration = Duration::from_secs(5);
/// A link's slots: for what it sends, and then for what it receives.
const LINK_BYTES: usize = (SLOTS + RECEIVES) * SLOT_BYTES;

/// By device, the key with which peers write a rank's inboxes.
pub(crate) type Keys = Vec<(String, u32)>;

pub(crate) struct Fabric {
    rank: usize,
    /// By rank: to whom it has a link.
    pub cabled: Vec<RankSet>,
    /// By rank: why it has no port, or no link at all.
    troubles: Vec<Option<String>>,
    /// By peer: our rails, or why there is none.
    rails: Vec<Result<Vec<Candidate>, String>>,
    /// Of `messages`: who has slots there.
    slotted: RankSet,
    messages: Option<Arc<SharedMemory>>,
    exposed: Vec<(Arc<Adapter>, Option<Exposed>)>,
}

/// What all ranks know before any opens a NIC.
struct Map {
    ports: Vec<Vec<Port>>,
    sources: Vec<Sources>,
}

impl Map {
    fn sides(&self, a: usize, b: usize) -> [&[Port]; 2] {
        [&self.ports[a.min(b)], &self.ports[a.max(b)]]
    }

    fn candidates(&self, a: usize, b: usize) -> Vec<Ends> {
        rails::candidates(self.sides(a, b), [&self.sources[a.min(b)], &self.sources[a.max(b)]])
    }
}

impl Fabric {
    /// Tries for a link to each of `peers`, who must name this rank too. This is collective.
    pub fn connect(
        ranks: &impl Agree,
        rank: usize,
        peers: RankSet,
        gpu: Option<&str>,
    ) -> Result<Self> {
        let overrides = open_files::check("list the RDMA ports").and(Overrides::from_env());
        let surveys = ranks
            .agree(overrides.clone().map(|overrides| ports::survey(&overrides, gpu)))?
            .or(Ok(Vec::new()));
        let troubles = surveys.iter().map(|survey| survey.clone().err()).collect();
        let ports: Vec<_> = surveys.into_iter().map(Result::unwrap_or_default).collect();
        let targets = peers.iter().flat_map(|peer| &ports[peer]).filter(|port| port.ethernet);
        let targets = BTreeSet::from_iter(targets.map(|port| port.subnet.address));
        let sources =
            targets.into_iter().filter_map(|target| Some((target, ports::source_for(target)?)));
        let map =
            Map { sources: ranks.agree(Ok(sources.collect()))?.or(Sources::default()), ports };

        let mut fabric = Self {
            rank,
            cabled: Vec::new(),
            troubles,
            rails: Vec::new(),
            slotted: peers.iter().filter(|&peer| !map.candidates(rank, peer).is_empty()).collect(),
            messages: None,
            exposed: Vec::new(),
        };
        let mut tried = fabric.open(&map);
        let halves = |row: &Vec<Trial>| {
            Vec::from_iter(
                row.iter().map(|trial| trial.as_ref().map(|ours| ours.half).map_err(String::clone)),
            )
        };
        let mut reasons = tried.iter().flatten().filter_map(|trial| trial.as_ref().err());
        let opened = reasons.try_for_each(|reason| open_files::check_cause("open a NIC", reason));
        let halves: Vec<Vec<_>> =
            ranks.agree(opened.map(|()| tried.iter().map(halves).collect()))?.or(Vec::new());
        let overrides = overrides?;
        let theirs = |peer: usize, place: usize| halves[peer][rank][place].clone();
        each(&mut tried, |ours, peer, place| ours.connect(theirs(peer, place)?, &overrides));
        // No proof may be sent before the other end is ready for it.
        ranks.agree(Ok(()))?;
        each(&mut tried, |ours, peer, place| ours.send_proof(theirs(peer, place)?));
        let deadline = Deadline::after(PROOF_LIMIT);
        each(&mut tried, |ours, _, _| ours.await_proof(deadline));

        let worked = |row: &Vec<Trial>| {
            Vec::from_iter(row.iter().map(|trial| trial.as_ref().err().cloned()))
        };
        let failures: Vec<Vec<_>> =
            ranks.agree(Ok(tried.iter().map(worked).collect()))?.or(vec![Vec::new(); tried.len()]);
        let failure = |a: usize, b: usize, place: usize| {
            failures[a][b][place].as_ref().or(failures[b][a][place].as_ref())
        };
        let is_cabled = |a: usize, b: usize| {
            (0..failures[a][b].len()).any(|place| failure(a, b, place).is_none())
        };
        let count = map.ports.len();
        fabric.cabled =
            (0..count).map(|a| (0..count).filter(|&b| is_cabled(a, b)).collect()).collect();
        for (peer, row) in tried.into_iter().enumerate() {
            let works = |place| place < row.len() && failure(rank, peer, place).is_none();
            let chosen = rails::choose(map.sides(rank, peer), &map.candidates(rank, peer), works);
            let reason = row.first().and_then(|_| failure(rank, peer, 0).cloned());
            let kept = row.into_iter().enumerate().filter(|(place, _)| chosen.contains(place));
            fabric.rails.push(match chosen.is_empty() {
                true => Err(reason.unwrap_or_else(|| {
                    "no RDMA ports of the two share a subnet or a route".into()
                })),
                false => kept.map(|(_, trial)| trial).collect(),
            });
        }
        Ok(fabric)
    }

    /// By peer, our end of each candidate.
    fn open(&mut self, map: &Map) -> Vec<Vec<Trial>> {
        let (rank, count) = (self.rank, map.ports.len());
        let mut tried: Vec<Vec<Trial>> = (0..count).map(|_| Vec::new()).collect();
        let bytes = SCRATCH_BYTES + self.slotted.len() * LINK_BYTES;
        let memory = SharedMemory::create(bytes)
            .map(|(memory, _)| Arc::new(memory))
            .map_err(|error| error.to_string());
        let mut adapters = std::collections::BTreeMap::new();
        for peer in self.slotted.iter() {
            for ends in map.candidates(rank, peer) {
                let [ours, theirs] = if rank < peer { ends } else { [ends[1], ends[0]] };
                let ports = [map.ports[rank][ours].clone(), map.ports[peer][theirs].clone()];
                let adapter =
                    adapters.entry(ports[0].device.clone()).or_insert_with_key(|device| {
                        Adapter::open(device, self.slotted.len() * RECEIVES, &memory.clone()?)
                            .map(Arc::new)
                    });
                let scratch = memory.as_ref().map_or(0, |memory| memory.address());
                tried[peer].push(
                    adapter.clone().and_then(|adapter| Candidate::new(ports, adapter, scratch)),
                );
            }
        }
        self.messages = memory.ok();
        tried
    }

    /// Why this rank has no link to `peer`.
    pub fn reason(&self, peer: usize) -> String {
        let trouble = [self.rank, peer]
            .into_iter()
            .find_map(|rank| Some(format!("on rank {rank}, {}", self.troubles[rank].as_ref()?)));
        trouble.or_else(|| self.rails[peer].as_ref().err().cloned()).unwrap_or_default()
    }

    /// Gives up all links of a rank. Every rank does so alike.
    pub fn cut_off(&mut self, rank: usize, reason: String) {
        let alone = RankSet::from_iter([rank]);
        self.cabled.iter_mut().for_each(|peers| *peers = peers.without(alone));
        self.cabled[rank] = RankSet::default();
        self.troubles[rank] = Some(reason);
        for (peer, rails) in self.rails.iter_mut().enumerate() {
            if rank == peer || rank == self.rank {
                *rails = Err(String::new());
            }
        }
    }

    fn all_rails(&self) -> impl Iterator<Item = &Candidate> {
        self.rails.iter().flatten().flatten()
    }

    /// Whether each of our NICs is under the GPU's PCIe root. Elsewhere peer-to-peer reads are
    /// slow.
    pub fn is_near_gpu(&self) -> bool {
        self.all_rails().all(|rail| rail.ports[0].distance < ANOTHER_ROOT)
    }

    /// Registers this memory with each NIC in use, in place of any before it.
    pub fn expose(&mut self, memory: &Exposure<'_>) -> Result<Keys, String> {
        let mut exposed: Vec<(Arc<Adapter>, _)> = Vec::new();
        self.exposed.clear();
        for Candidate { adapter, .. } in self.all_rails() {
            if !exposed.iter().any(|(known, _)| Arc::ptr_eq(known, adapter)) {
                exposed.push((adapter.clone(), adapter.expose(memory)?));
            }
        }
        self.exposed = exposed;
        let key = |(adapter, data): &(Arc<Adapter>, Option<Exposed>)| {
            Some((adapter.device.clone(), data.as_ref()?[0].keys.remote_key()))
        };
        Ok(self.exposed.iter().filter_map(key).collect())
    }

    /// For each NIC in use, a function that has it copy `bytes` within the exposed memory.
    pub fn echoes(
        &self,
        from: u64,
        to: u64,
        bytes: usize,
    ) -> impl Iterator<Item = impl Fn() -> Result<(), String>> {
        self.exposed.iter().filter_map(move |(adapter, data)| {
            let (data, rail) = (
                data.as_ref()?,
                self.all_rails().find(|rail| Arc::ptr_eq(&rail.adapter, adapter))?,
            );
            Some(move || {
                let port = &rail.ports[0];
                let own = Candidate::new(
                    [port.clone(), port.clone()],
                    adapter.clone(),
                    rail.half.scratch,
                )?;
                own.connect(own.half, &Overrides::default())?;
                own.send_echo(data, from, to, bytes)?;
                own.await_proof(Deadline::after(PROOF_LIMIT))
            })
        })
    }

    /// Adds the links to `links`, and gives each one's name. `theirs` gives our parts at a peer, at
    /// its own addresses, and its keys. No rank may send before all have done this.
    pub fn attach<'k>(
        self,
        theirs: impl Fn(usize) -> (Parts, &'k Keys),
        links: &mut Links,
    ) -> Result<Vec<(usize, String)>, String> {
        let mut inlet = VerbsInlet::new(
            self.exposed.iter().map(|(adapter, _)| adapter.clone()).collect(),
            self.rails.len(),
        );
        let mut names = Vec::new();
        for (peer, candidates) in self.rails.into_iter().enumerate() {
            let (Ok(candidates), Some(place), Some(memory)) =
                (candidates, self.slotted.position(peer), &self.messages)
            else {
                continue;
            };
            let (parts, keys) = theirs(peer);
            let name = |rail: &Candidate| format!("{} to {}", rail.ports[0], rail.ports[1]);
            names.push((peer, Vec::from_iter(candidates.iter().map(name)).join(" and ")));
            let rail = |Candidate { ports: [ours, theirs], adapter, pair, half }| {
                let data = self.exposed.iter().find(|(known, _)| Arc::ptr_eq(known, &adapter));
                let key = keys.iter().find(|(device, _)| *device == theirs.device);
                let target =
                    Target { scratch: half.scratch, remote_key: key.map_or(0, |key| key.1) };
                Rail::new(
                    Arc::new(pair),
                    adapter,
                    ours,
                    data.and_then(|(_, data)| data.clone()),
                    target,
                )
            };
            let rails: Vec<_> = candidates.into_iter().map(rail).collect();
            let slots = memory.address() + (SCRATCH_BYTES + place * LINK_BYTES) as u64;
            let credits = Arc::new(Credits::default());
            inlet.add(
                peer,
                Mouth::new(peer, &rails[0], slots + (SLOTS * SLOT_BYTES) as u64, credits.clone()),
            )?;
            links.outlets[peer] = Some(Box::new(VerbsOutlet::new(rails, parts, slots, credits)));
        }
        if !names.is_empty() {
            links.inlets.push(Box::new(inlet));
        }
        Ok(names)
    }
}
