//! Each pair's route, as a pure function of what all ranks know.

use super::{Route, Transport};
use crate::base::RankSet;

/// Reduces the set that each rank can reach to the peers that also reach it. A rank reaches itself.
pub(crate) fn mutual(reach: &[RankSet]) -> Vec<RankSet> {
    let both = |a: usize| reach[a].filter(|b| reach[b].contains(a)).or(RankSet::of(a));
    (0..reach.len()).map(both).collect()
}

/// Each list is indexed by rank.
pub(crate) struct Routes {
    mapped: Vec<RankSet>,
    linked: Vec<RankSet>,
    networked: Vec<RankSet>,
    direct_links: Vec<RankSet>,
    /// By target and then source: the RDMA links on the way. It is empty unless some pair could gain
    /// from a relay.
    distances: Vec<Vec<Option<u16>>>,
}

/// The number of links between each rank and `target`.
fn distances(direct_links: &[RankSet], target: usize) -> Vec<Option<u16>> {
    let mut found = vec![None; direct_links.len()];
    found[target] = Some(0);
    let mut frontier = std::collections::VecDeque::from([(target, 0)]);
    while let Some((rank, distance)) = frontier.pop_front() {
        for next in direct_links[rank].iter() {
            if found[next].is_none() {
                found[next] = Some(distance + 1);
                frontier.push_back((next, distance + 1));
            }
        }
    }
    found
}

impl Routes {
    /// By rank: the peers that it has mapped, the others that it is linked to, those of them for which
    /// it needs a network, and those to which it has a direct RDMA link.
    pub fn new(sets: [&[RankSet]; 4]) -> Self {
        let [mapped, linked, networked, direct_links] = sets.map(<[_]>::to_vec);
        let may_relay = |(needed, direct): (&RankSet, &RankSet)| {
            !direct.is_empty() && !needed.is_within(*direct)
        };
        let count =
            if networked.iter().zip(&direct_links).any(may_relay) { mapped.len() } else { 0 };
        let distances = (0..count).map(|target| distances(&direct_links, target)).collect();
        Self { mapped, linked, networked, direct_links, distances }
    }

    /// The peers for which `rank` needs a network, given the `neighbours` that share its host.
    pub fn proxied(
        transport: Transport,
        rank: usize,
        linked: RankSet,
        neighbours: RankSet,
    ) -> RankSet {
        linked.without(match transport {
            Transport::Auto | Transport::Proxy => neighbours,
            Transport::Tcp | Transport::Verbs => RankSet::of(rank),
        })
    }

    pub fn route(&self, source: usize, target: usize) -> Route {
        match () {
            _ if self.mapped[source].contains(target) => Route::Mapped,
            _ if !self.linked[source].contains(target) => Route::Unlinked,
            _ if !self.networked[source].contains(target) => Route::Proxy,
            _ => self.hop(source, target).map_or(Route::Tcp, |_| Route::Verbs),
        }
    }

    /// The next rank on a shortest path over direct RDMA links, if there is a path.
    pub fn hop(&self, source: usize, target: usize) -> Option<usize> {
        if self.direct_links[source].contains(target) {
            return Some(target);
        }
        let to_target = self.distances.get(target)?;
        let distance = to_target[source]?.checked_sub(1)?;
        let nearer =
            || self.direct_links[source].iter().filter(|&next| to_target[next] == Some(distance));
        // Equally good relays share the load.
        nearer().find(|&next| next > source).or(nearer().next())
    }

    /// `route` is one of proxied peers.
    pub fn peers_by(&self, source: usize, route: Route) -> RankSet {
        self.linked[source].filter(|peer| self.route(source, peer) == route)
    }

    pub fn has_tcp(&self) -> bool {
        self.indirect_pairs().any(|(source, target)| self.hop(source, target).is_none())
    }

    /// The ranks that relay a frame from `source` to `target`, in order.
    pub fn relays(&self, source: usize, target: usize) -> impl Iterator<Item = usize> {
        let next = move |&from: &usize| self.hop(from, target).filter(|&next| next != target);
        std::iter::successors(
            next(&source).filter(|_| self.route(source, target) == Route::Verbs),
            next,
        )
    }

    /// The sources and targets that need a network, and have no direct RDMA link.
    fn indirect_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let targets = |source: usize| self.networked[source].without(self.direct_links[source]);
        (0..self.networked.len())
            .flat_map(move |source| targets(source).iter().map(move |it| (source, it)))
    }

    pub fn relayed_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let count = if self.distances.is_empty() { 0 } else { usize::MAX };
        self.indirect_pairs()
            .take(count)
            .filter(|&(source, target)| self.hop(source, target).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets<const N: usize>(lists: [&[usize]; N]) -> [RankSet; N] {
        lists.map(|list| list.iter().copied().collect())
    }

    fn routes_over(direct_links: &[RankSet]) -> Routes {
        let alone: Vec<_> =
            (0..direct_links.len()).map(|rank| RankSet::from_iter([rank])).collect();
        let proxied: Vec<_> =
            alone.iter().map(|&own| RankSet::all(direct_links.len()).without(own)).collect();
        Routes::new([&alone, &proxied, &proxied, direct_links])
    }

    #[test]
    fn a_link_that_maps_one_way_is_proxied_both_ways() {
        assert_eq!(mutual(&sets([&[1, 2], &[0], &[]])), sets([&[0, 1], &[0, 1], &[2]]));
    }

    #[test]
    fn a_shuffled_ring_relays_its_diagonals_over_direct_links() {
        let direct_links = sets([&[2, 3], &[2, 3], &[0, 1], &[0, 1]]);
        let routes = routes_over(&direct_links);
        for (source, target) in
            (0..16).map(|it| (it / 4, it % 4)).filter(|(source, target)| source != target)
        {
            let stops: Vec<_> =
                [source].into_iter().chain(routes.relays(source, target)).chain([target]).collect();
            assert_eq!(stops.len(), if source / 2 == target / 2 { 3 } else { 2 });
            assert!(stops.windows(2).all(|hop| direct_links[hop[0]].contains(hop[1])));
        }
    }

    #[test]
    fn a_chain_relays_over_several_hops_and_an_unlinked_rank_gets_tcp() {
        let routes = routes_over(&sets([&[1], &[0, 2], &[1, 3], &[2], &[]]));
        assert_eq!(Vec::from_iter(routes.relays(3, 0)), [2, 1]);
        assert_eq!(routes.peers_by(4, Route::Tcp), RankSet::all(4));
    }
}
