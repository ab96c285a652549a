//! The ranks of a job by host, for the operations that cross between hosts as little as they can.
//!
//! Here a host is a set of ranks that have all mapped each other, and nobody else.

use serde::{Deserialize, Serialize};

use super::device_comm::narrow;
use super::layout::Region;
use super::mappings::EpochMemory;
use crate::base::RankSet;
use crate::protocol::abi;
use crate::protocol::abi::MAX_RANKS;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hosts {
    /// In the order of their first ranks.
    all: Vec<Vec<usize>>,
}

impl Hosts {
    /// From whom each rank has mapped. If those sets overlap, each rank is a host by itself.
    pub fn of(active: RankSet, mapped: &[RankSet]) -> Self {
        let is_closed =
            |rank: usize| mapped[rank].iter().all(|member| mapped[member] == mapped[rank]);
        let closed = active.iter().all(is_closed);
        let hosts =
            active.iter().map(|rank| (rank, if closed { mapped[rank] } else { RankSet::of(rank) }));
        let firsts = hosts.filter(|(rank, host)| host.first() == Some(*rank));
        Self { all: firsts.map(|(_, host)| host.to_vec()).collect() }
    }

    /// Whether they fill `num_ranks` places, there are several, and one has several ranks.
    pub fn is_worthwhile(&self, num_ranks: usize) -> bool {
        self.all.iter().flatten().count() == num_ranks && (2..num_ranks).contains(&self.count())
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// How many ranks every host has at least.
    pub fn num_rails(&self) -> usize {
        self.all.iter().map(Vec::len).min().unwrap_or(1)
    }

    /// A rank's host, and its place there.
    fn find(&self, rank: usize) -> (&[usize], usize) {
        let place = |host: &[usize]| host.iter().position(|&member| member == rank);
        self.all.iter().find_map(|host| Some((&host[..], place(host)?))).unwrap_or_default()
    }

    /// The rank that takes `source`'s tokens for `target`.
    fn agent(&self, source: usize, target: usize) -> usize {
        let (host, _) = self.find(target);
        if host.contains(&source) { target } else { host[self.find(source).1 % host.len()] }
    }

    /// How many ranks of other hosts have this one as their agent.
    pub fn num_forwarded_sources(&self, rank: usize) -> usize {
        let others = self.all.iter().filter(|host| !host.contains(&rank)).flatten();
        others.filter(|&&source| self.agent(source, rank) == rank).count()
    }

    /// What the kernels read. `dev_comm` is that of the active ranks.
    pub(super) fn for_kernels(&self, memory: &EpochMemory, dev_comm: &abi::DevComm) -> abi::Hosts {
        let (rank, layout) = (memory.rank, memory.layout());
        let (here, place) = self.find(rank);
        let rail: Vec<_> = self.all.iter().filter_map(|host| host.get(place).copied()).collect();
        let view = |members: &[usize], divisor: f32| {
            let places: Vec<_> =
                members.iter().filter_map(|&member| layout.active.position(member)).collect();
            let members =
                std::array::from_fn(|index| places.get(index).map_or(0, |&place| place as u32));
            abi::SubComm {
                dev_comm: abi::DevComm { divisor, ..narrow(dev_comm, &places) },
                members,
            }
        };
        let staging = |owner: usize, peer| memory.layouts[owner].staging_part(Region::Moe, peer);
        let first_afar = layout.active_proxied().first().unwrap_or(0);
        let mut forward_routes = [abi::ForwardRoute::default(); MAX_RANKS];
        let num_liaisons = if memory.moe_hierarchical { memory.ranks.len() } else { 0 };
        for (peer, liaison) in forward_routes.iter_mut().enumerate().take(num_liaisons) {
            let agent = self.agent(peer, rank);
            let inbox = |region| {
                memory.proxied_address(
                    agent,
                    region,
                    memory.layouts[agent].inbox_part(region, peer),
                )
            };
            *liaison = abi::ForwardRoute {
                our_forwarder: self.agent(rank, peer) as u32,
                its_forwarder: agent as u32,
                slabs: inbox(Region::Moe),
                signal_pad: inbox(Region::Control),
                staging: match staging(rank, peer).zip(staging(rank, first_afar)) {
                    Some((its, first)) => (its - first) as u64,
                    None => memory.proxied_address(peer, Region::Moe, staging(peer, first_afar)),
                },
            };
        }
        // A host's part of an average is rounded to the tensor's type. Divided by a power of two,
        // it has the same digits as the sum, and cannot overflow.
        let largest = self.all.iter().map(Vec::len).max().unwrap_or(1);
        let headroom = largest.next_power_of_two() as f32;
        abi::Hosts {
            local: view(here, headroom),
            rail: view(&rail, dev_comm.divisor / headroom),
            forward_routes,
            num_rails: self.num_rails() as u64,
            count: self.count() as u64,
        }
    }
}
