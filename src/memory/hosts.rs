//! The ranks of a job grouped by host, for the hierarchical operations.
//!
//! Here a host is a set of ranks that have all mapped each other, and nobody else.

use serde::{Deserialize, Serialize};

use crate::base::RankSet;
use crate::protocol::abi::{NO_HOST, TreePlace};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hosts {
    /// The ranks of each host. Hosts are in the order of their first ranks.
    pub all: Vec<Vec<usize>>,
}

impl Hosts {
    /// Groups the ranks by the peers that each has mapped. If those sets overlap without being
    /// equal, each rank is a host by itself.
    pub fn of(active: RankSet, mapped: &[RankSet]) -> Self {
        let is_closed =
            |rank: usize| mapped[rank].iter().all(|member| mapped[member] == mapped[rank]);
        let closed = active.iter().all(is_closed);
        let hosts =
            active.iter().map(|rank| (rank, if closed { mapped[rank] } else { RankSet::of(rank) }));
        let firsts = hosts.filter(|(rank, host)| host.first() == Some(*rank));
        Self { all: firsts.map(|(_, host)| host.to_vec()).collect() }
    }

    /// Whether a hierarchy can help: all `num_ranks` rank slots are filled, there are several
    /// hosts, and one of them has several ranks.
    pub fn is_worthwhile(&self, num_ranks: usize) -> bool {
        self.all.iter().flatten().count() == num_ranks && (2..num_ranks).contains(&self.count())
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The number of ranks on the smallest host.
    pub fn num_rails(&self) -> usize {
        self.all.iter().map(Vec::len).min().unwrap_or(1)
    }

    /// The number of ranks on the largest host.
    pub fn most_ranks(&self) -> usize {
        self.all.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// The ranks of a rank's host, and its index among them.
    pub fn find(&self, rank: usize) -> (&[usize], usize) {
        let local_rank = |host: &[usize]| host.iter().position(|&member| member == rank);
        self.all.iter().find_map(|host| Some((&host[..], local_rank(host)?))).unwrap_or_default()
    }

    /// A host's place in the tree. Each subtree's root is the middle one of its hosts.
    pub fn tree_place(&self, host: usize) -> TreePlace {
        let root = |first: u32, end: u32| if first < end { first.midpoint(end) } else { NO_HOST };
        let (host, mut parent, mut first, mut end) = (host as u32, NO_HOST, 0, self.count() as u32);
        while root(first, end) != host {
            parent = root(first, end);
            (first, end) = if host < parent { (first, parent) } else { (parent + 1, end) };
        }
        TreePlace { host, parent, children: [root(first, host), root(host + 1, end)], first, end }
    }

    /// Each rank that is on a rail, with its neighbours there: in the ring and in the tree.
    pub fn rail_neighbours(&self) -> impl Iterator<Item = (usize, RankSet)> {
        let (count, num_rails) = (self.count(), self.num_rails());
        (0..count).flat_map(move |host| {
            let TreePlace { parent, children, .. } = self.tree_place(host);
            let [a, b, c] = [parent, children[0], children[1]].map(|it| it as usize);
            let others = [a, b, c, (host + 1) % count, (host + count - 1) % count];
            (0..num_rails).map(move |rail| {
                let others = others.iter().filter(|&&other| other != host);
                (
                    self.all[host][rail],
                    others.filter_map(|&it| Some(self.all.get(it)?[rail])).collect(),
                )
            })
        })
    }

    /// The rank on `target`'s host that receives `source`'s tokens for `target`.
    pub fn forwarder(&self, source: usize, target: usize) -> usize {
        let (host, _) = self.find(target);
        if host.contains(&source) { target } else { host[self.find(source).1 % host.len()] }
    }

    /// How many ranks of other hosts have this one as their forwarder.
    pub fn num_forwarded_sources(&self, rank: usize) -> usize {
        let others = self.all.iter().filter(|host| !host.contains(&rank)).flatten();
        others.filter(|&&source| self.forwarder(source, rank) == rank).count()
    }
}
