//! Chooses the ports between which two ranks connect. Both ranks get the same result, because each
//! passes the lower rank's ports first.

use std::net::IpAddr;

use super::ports::Port;

pub(super) const MAX_RAILS: usize = 4;
const MAX_CANDIDATES: usize = 8;

/// A port of each rank, as its index in that rank's list.
pub(super) type PortPair = [usize; 2];

/// For one rank: addresses of other hosts, each with the source address that its routing table
/// picks.
pub(crate) type Sources = Vec<(IpAddr, IpAddr)>;

fn distance(ports: [&[Port]; 2], [a, b]: PortPair) -> u32 {
    ports[0][a].distance + ports[1][b].distance
}

/// The pairs worth trying, nearest first: those on one subnet, or else those that both hosts route.
pub(super) fn candidates(ports: [&[Port]; 2], sources: [&Sources; 2]) -> Vec<PortPair> {
    let matching = |fits: &dyn Fn(&Port, &Port) -> bool| -> Vec<PortPair> {
        let all = (0..ports[0].len()).flat_map(|a| (0..ports[1].len()).map(move |b| [a, b]));
        all.filter(|&[a, b]| {
            ports[0][a].ethernet == ports[1][b].ethernet && fits(&ports[0][a], &ports[1][b])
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
    let nearest_on_a_subnet = found.iter().map(|&pair| distance(ports, pair)).min().unwrap_or(0);
    let routable =
        matching(&|a, b| a.ethernet && a.subnet.address.is_ipv4() == b.subnet.address.is_ipv4());
    let nearest = routable.into_iter().min_by_key(|&pair| distance(ports, pair));
    found.extend(nearest.filter(|&pair| distance(ports, pair) < nearest_on_a_subnet));
    // Among equals, ports of one name are likeliest to share a switch.
    found.sort_by_key(|&[a, b]| {
        let (ours, theirs) = (&ports[0][a], &ports[1][b]);
        (distance(ports, [a, b]), !ours.is_same_port(theirs), ours.subnet.address.is_ipv6())
    });
    found.truncate(MAX_CANDIDATES);
    found
}

/// The indices of the candidates to use: the nearest that works, and those as near on other ports.
pub(super) fn choose(
    ports: [&[Port]; 2],
    candidates: &[PortPair],
    works: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let mut chosen: Vec<usize> = Vec::new();
    for (index, &pair) in candidates.iter().enumerate().filter(|&(index, _)| works(index)) {
        let goes_with = |&other: &usize| {
            let shares = |side: usize| {
                ports[side][pair[side]].is_same_port(&ports[side][candidates[other][side]])
            };
            distance(ports, pair) == distance(ports, candidates[other]) && !shares(0) && !shares(1)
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
            reads: 1,
            gid_index: 0,
            subnet: subnet(address),
            distance,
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
    fn a_routed_fabric_needs_a_route_each_way() {
        let (a, b) = (ports(&[("10.0.1.1/31", 0)]), ports(&[("10.0.2.1/31", 0)]));
        let (here, there) = (a[0].subnet.address, b[0].subnet.address);
        assert_eq!(candidates([&a, &b], [&vec![(there, here)], &vec![(here, there)]]), [[0, 0]]);
        assert!(candidates([&a, &b], [&vec![(there, here)], &vec![]]).is_empty());
    }
}
