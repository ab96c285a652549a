//! Who is whose neighbour among many ranks, as pure functions.

use crate::base::RankSet;

/// How many ranks on each side of a rank are its neighbours.
const RING_SPAN: usize = 2;

/// The rank slots whose numbers differ from `rank` in one bit.
fn cube(rank: usize, capacity: usize) -> impl Iterator<Item = usize> {
    let bits = 0..capacity.next_power_of_two().ilog2();
    bits.map(move |bit| rank ^ 1 << bit).filter(move |&peer| peer < capacity)
}

/// A rank's neighbours while no rank slot is vacant. One may come twice.
pub(super) fn base_neighbours(rank: usize, capacity: usize) -> impl Iterator<Item = usize> {
    let steps = (1..=RING_SPAN.min(capacity - 1)).flat_map(move |step| [step, capacity - step]);
    cube(rank, capacity).chain(steps.map(move |step| (rank + step) % capacity))
}

/// A rank's neighbours among `members`. The hypercube keeps paths short, and the ring keeps the
/// members connected whichever are missing. The ring passes over the `failed` ones.
pub(crate) fn neighbours(
    (rank, capacity): (usize, usize),
    members: RankSet,
    failed: RankSet,
) -> RankSet {
    let ring = members.without(failed);
    let others = (1..capacity).map(|step| (rank + step) % capacity).filter(|&it| ring.contains(it));
    let nearest = others.clone().take(RING_SPAN).chain(others.rev().take(RING_SPAN));
    RankSet::from_iter(cube(rank, capacity).chain(nearest)).and(members)
}

/// A rank's place in a binomial tree. A rank leads each aligned block of rank slots in which it is
/// the first member, so without vacancies every edge is one of the hypercube.
pub(in crate::membership) struct TreeNode {
    pub parent: Option<usize>,
    /// Each with the most levels that it can have below it.
    pub children: Vec<(usize, u32)>,
}

impl TreeNode {
    pub fn of((rank, capacity): (usize, usize), members: RankSet) -> Self {
        let mut children = Vec::new();
        for level in 0..capacity.next_power_of_two().ilog2() {
            let start = (rank >> level ^ 1) << level;
            match members.first_from(start).filter(|leader| leader - start < 1 << level) {
                Some(leader) if leader < rank => return Self { parent: Some(leader), children },
                leader => children.extend(leader.map(|child| (child, level))),
            }
        }
        Self { parent: None, children }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_few_and_mutual_and_the_tree_spans_any_members() {
        for (capacity, step) in [(1, 1), (2, 1), (3, 2), (65, 1), (144, 5), (513, 1), (2048, 3)] {
            let members = RankSet::all(capacity).filter(|rank| step == 1 || rank % step != 0);
            let of = |rank| neighbours((rank, capacity), members, RankSet::default());
            let node = |rank| TreeNode::of((rank, capacity), members);
            for rank in members.iter() {
                assert!(of(rank).len() <= 13 + step && !of(rank).contains(rank));
                assert!(of(rank).iter().all(|peer| of(peer).contains(rank)));
                assert!(step > 1 || of(rank) == base_neighbours(rank, capacity).collect());
                let Some(parent) = node(rank).parent else {
                    assert_eq!(members.first(), Some(rank));
                    continue;
                };
                assert!(parent < rank && node(parent).children.iter().any(|it| it.0 == rank));
                assert!(step > 1 || of(rank).contains(parent));
            }
            let num_edges: usize = members.iter().map(|rank| node(rank).children.len()).sum();
            assert_eq!(num_edges + 1, members.len());
        }
    }
}
