//! Each pair's route, as a pure function of what all ranks know.

use super::{Route, Transport};
use crate::base::RankSet;

/// Reduces the set that each rank can reach to the peers that also reach it. A rank reaches itself.
pub(crate) fn mutual(reach: &[RankSet]) -> Vec<RankSet> {
    let both = |a: usize, b: usize| a == b || (reach[a].contains(b) && reach[b].contains(a));
    (0..reach.len()).map(|a| (0..reach.len()).filter(|&b| both(a, b)).collect()).collect()
}

pub(crate) struct Routes {
    active: RankSet,
    /// Indexed by source and then target, as is `hops`.
    routes: Vec<Vec<Route>>,
    /// The next rank on a shortest path over direct RDMA links, if there is a path.
    hops: Vec<Vec<Option<usize>>>,
}

/// The number of links between each rank and `target`.
fn distances(direct_links: &[RankSet], target: usize) -> Vec<Option<usize>> {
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
    /// Each slice is indexed by rank: the peers that it has mapped, those for which it needs a
    /// network, and those to which it has a direct RDMA link.
    pub fn new(
        active: RankSet,
        mapped: &[RankSet],
        proxied: &[RankSet],
        direct_links: &[RankSet],
    ) -> Self {
        let count = mapped.len();
        let to: Vec<_> = (0..count).map(|target| distances(direct_links, target)).collect();
        let hop = |source: usize, target: usize| {
            let distance = to[target][source]?.checked_sub(1)?;
            let nearer =
                || direct_links[source].iter().filter(|&next| to[target][next] == Some(distance));
            // Equally good relays share the load.
            nearer().find(|&next| next > source).or(nearer().next())
        };
        let route = |source: usize, target: usize| match to[target][source] {
            _ if mapped[source].contains(target) => Route::Mapped,
            _ if !proxied[source].contains(target) => Route::Proxy,
            None => Route::Tcp,
            Some(_) => Route::Verbs,
        };
        fn table<T>(count: usize, f: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
            (0..count).map(|source| (0..count).map(|target| f(source, target)).collect()).collect()
        }
        Self { active, routes: table(count, route), hops: table(count, hop) }
    }

    /// The peers for which `rank` needs a network, given the `neighbours` that share its host.
    pub fn proxied(
        transport: Transport,
        rank: usize,
        active: RankSet,
        neighbours: RankSet,
    ) -> RankSet {
        active.without(match transport {
            Transport::Auto | Transport::Proxy => neighbours,
            Transport::Tcp | Transport::Verbs => RankSet::of(rank),
        })
    }

    pub fn route(&self, source: usize, target: usize) -> Route {
        self.routes[source][target]
    }

    pub fn hop(&self, source: usize, target: usize) -> Option<usize> {
        self.hops[source][target]
    }

    pub fn peers_by(&self, source: usize, route: Route) -> RankSet {
        self.active.filter(|peer| self.route(source, peer) == route)
    }

    /// The ranks that relay a frame from `source` to `target`, in order.
    pub fn relays(&self, source: usize, target: usize) -> impl Iterator<Item = usize> {
        let next = move |&from: &usize| self.hop(from, target).filter(|&next| next != target);
        std::iter::successors(
            next(&source).filter(|_| self.route(source, target) == Route::Verbs),
            next,
        )
    }

    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let active = self.active;
        active.iter().flat_map(move |source| active.iter().map(move |target| (source, target)))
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
        Routes::new(RankSet::all(direct_links.len()), &alone, &proxied, direct_links)
    }

    #[test]
    fn a_link_that_maps_one_way_is_proxied_both_ways() {
        assert_eq!(mutual(&sets([&[1, 2], &[0], &[]])), sets([&[0, 1], &[0, 1], &[2]]));
    }

    #[test]
    fn a_shuffled_ring_relays_its_diagonals_over_direct_links() {
        let direct_links = sets([&[2, 3], &[2, 3], &[0, 1], &[0, 1]]);
        let routes = routes_over(&direct_links);
        for (source, target) in routes.pairs().filter(|(source, target)| source != target) {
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
