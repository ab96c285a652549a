//! Chooses the ports between which two ranks connect. Both ranks get the same result, because each
//! passes the lower rank's ports first.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::MAX_RAILS;
use super::ports::{ANOTHER_ROOT, Port};

const MAX_CANDIDATES: usize = 8;
/// How many pairs of ports of one name are tried beyond those.
const MAX_NAMESAKES: usize = 2;
/// About what passes between two PCIe roots, in Gb/s.
const RATE_BETWEEN_ROOTS: u32 = 100;

/// A port of each rank, as its index in that rank's list.
pub(super) type PortPair = [usize; 2];

/// For one rank: addresses of other hosts, each with each of its own that leads there.
pub(crate) type Sources = Vec<(IpAddr, IpAddr)>;

/// Orders pairs from the best: the fastest, and of those the nearest to the GPUs.
fn cost(ports: [&[Port]; 2], [a, b]: PortPair) -> (Reverse<u32>, u32) {
    let rate = |port: &Port| match port.distance < ANOTHER_ROOT {
        true => port.gb_per_s,
        false => port.gb_per_s.min(RATE_BETWEEN_ROOTS),
    };
    let (ours, theirs) = (&ports[0][a], &ports[1][b]);
    (Reverse(rate(ours).min(rate(theirs))), ours.distance + theirs.distance)
}

/// The pairs worth trying, best first: those on one subnet, or else those that both hosts route.
pub(super) fn candidates(ports: [&[Port]; 2], sources: [&Sources; 2]) -> Vec<PortPair> {
    let matching = |fits: &dyn Fn(&Port, &Port) -> bool| -> Vec<PortPair> {
        let all = (0..ports[0].len()).flat_map(|a| (0..ports[1].len()).map(move |b| [a, b]));
        all.filter(|&[a, b]| {
            let (a, b) = (&ports[0][a], &ports[1][b]);
            (a.ethernet, a.queue_pair) == (b.ethernet, b.queue_pair) && fits(a, b)
        })
        .collect()
    };
    let mut found = matching(&|a, b| {
        a.subnet.contains(b.subnet.address) && b.subnet.contains(a.subnet.address)
    });
    if found.is_empty() {
        found = matching(&|a, b| {
            let (a, b) = (a.subnet.address, b.subnet.address);
            sources[0].contains(&(b, a)) && sources[1].contains(&(a, b))
        });
    }
    // Where each rail has its own subnet, a router often joins them, which a probe will show.
    let best_on_a_subnet = found.iter().map(|&pair| cost(ports, pair)).min();
    let routable =
        matching(&|a, b| a.ethernet && a.subnet.address.is_ipv4() == b.subnet.address.is_ipv4());
    let best = routable.into_iter().min_by_key(|&pair| cost(ports, pair));
    found.extend(best.filter(|&pair| Some(cost(ports, pair)) < best_on_a_subnet));
    // Among equals, ports of one name are likeliest to share a switch.
    found.sort_by_key(|&[a, b]| {
        let (ours, theirs) = (&ports[0][a], &ports[1][b]);
        (
            cost(ports, [a, b]),
            !ours.is_same_port(theirs),
            ours.queue_pair,
            ours.subnet.address.is_ipv6(),
        )
    });
    // Where each rail is a fabric of its own, only those work.
    let farther = found.split_off(found.len().min(MAX_CANDIDATES)).into_iter();
    let namesakes = farther.filter(|&[a, b]| ports[0][a].is_same_port(&ports[1][b]));
    found.extend(namesakes.take(MAX_NAMESAKES));
    found
}

/// The indices of the candidates to use: the best that works, and those as good on other ports.
pub(super) fn choose(
    ports: [&[Port]; 2],
    candidates: &[PortPair],
    works: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let mut chosen: Vec<usize> = Vec::new();
    for (index, &pair) in candidates.iter().enumerate().filter(|&(index, _)| works(index)) {
        let goes_with = |&other: &usize| {
            let shares = |side: usize| {
                let [ours, other] = [pair, candidates[other]].map(|pair| &ports[side][pair[side]]);
                ours.is_same_port(other) && ours.queue_pair == other.queue_pair
            };
            cost(ports, pair) == cost(ports, candidates[other]) && !shares(0) && !shares(1)
        };
        if chosen.len() < MAX_RAILS && chosen.iter().all(goes_with) {
            chosen.push(index);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::host_info::subnet;

    fn ports(list: &[(&str, u32)]) -> Vec<Port> {
        let port = |(index, &(address, distance)): (usize, &(&str, u32))| Port {
            device: format!("nic{index}"),
            number: 1,
            ethernet: true,
            global: true,
            mtu: 4096,
            lid: 0,
            gb_per_s: 100,
            reads: 1,
            gid_index: 0,
            subnet: subnet(address),
            distance,
            queue_pair: 0,
        };
        list.iter().enumerate().map(port).collect()
    }

    fn rails(a: &[(&str, u32)], b: &[(&str, u32)], dead: &[PortPair]) -> Vec<PortPair> {
        let (a, b) = (ports(a), ports(b));
        let results = candidates([&a, &b], [&vec![], &vec![]]);
        let chosen = choose([&a, &b], &results, |index| !dead.contains(&results[index]));
        chosen.into_iter().map(|index| results[index]).collect()
    }

    #[test]
    fn a_direct_link_is_found_by_its_subnet() {
        let ours = [("10.1.2.1/24", 0), ("10.1.3.1/24", 0)];
        assert_eq!(rails(&ours, &[("10.1.3.3/24", 0), ("10.2.3.3/24", 0)], &[]), [[1, 0]]);
        assert!(rails(&ours, &[("10.2.4.4/24", 0), ("10.3.4.4/24", 0)], &[]).is_empty());
    }

    #[test]
    fn the_nearest_nics_share_the_work_and_a_farther_one_is_the_fallback() {
        let ours = [("10.0.0.1/24", 100), ("10.0.0.2/24", 4), ("10.0.0.3/24", 4)];
        let theirs = [("10.0.0.4/24", 100), ("10.0.0.5/24", 4), ("10.0.0.6/24", 4)];
        assert_eq!(rails(&ours, &theirs, &[]), [[1, 1], [2, 2]]);
        assert_eq!(rails(&ours[..2], &theirs[..2], &[[1, 1], [0, 1], [1, 0]]), [[0, 0]]);
    }

    #[test]
    fn the_nearest_nics_are_tried_across_the_subnets_of_their_rails() {
        let (ours, theirs) = (
            [("10.0.0.1/24", 4), ("10.0.1.1/24", 100)],
            [("10.0.0.2/24", 100), ("10.0.1.2/24", 4)],
        );
        assert_eq!(rails(&ours, &theirs, &[]), [[0, 1]]);
        assert_eq!(rails(&ours, &theirs, &[[0, 1]]), [[0, 0], [1, 1]]);
    }

    #[test]
    fn a_slow_port_is_only_a_fallback_even_if_it_is_nearer() {
        let mut side = ports(&[("10.0.0.1/24", 4), ("10.0.1.1/24", 100), ("10.0.2.1/24", 4)]);
        (side[0].gb_per_s, side[1].gb_per_s, side[2].gb_per_s) = (25, 400, 200);
        let found = candidates([&side, &side], [&vec![], &vec![]]);
        assert_eq!(found, [[2, 2], [1, 1], [0, 0]]);
        assert_eq!(choose([&side, &side], &found, |_| true), [0]);
    }

    #[test]
    fn any_two_gpus_find_a_rail_where_each_rail_is_a_fabric() {
        let side = |gpu: usize| {
            let distance = |nic: usize| if nic == gpu { 4 } else { 100 << ((nic / 4) ^ (gpu / 4)) };
            Vec::from_iter((0..8).map(|nic| ("10.0.0.1/24", distance(nic))))
        };
        let pairs = || (0..8).flat_map(|a| (0..8).map(move |b| [a, b]));
        let dead = Vec::from_iter(pairs().filter(|[a, b]| a != b));
        for [a, b] in pairs() {
            let found = rails(&side(a), &side(b), &dead);
            assert!(found.contains(&[a, a]) || found.contains(&[b, b]), "{a} to {b}: {found:?}");
        }
    }

    #[test]
    fn a_routed_fabric_needs_a_route_each_way() {
        let (a, b) = (ports(&[("10.0.1.1/31", 0)]), ports(&[("10.0.2.1/31", 0)]));
        let (here, there) = (a[0].subnet.address, b[0].subnet.address);
        assert_eq!(candidates([&a, &b], [&vec![(there, here)], &vec![(here, there)]]), [[0, 0]]);
        assert!(candidates([&a, &b], [&vec![(there, here)], &vec![]]).is_empty());
    }
}
