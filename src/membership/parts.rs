//! An all-gather's steps, and the parts that it has gathered so far.
//!
//! Among few ranks, each sends its part to every other. Among many, the parts go up a tree, and all
//! of them down again.

use std::collections::BTreeMap;
use std::time::Duration;

use super::overlay::TreeNode;
use crate::base::{Deadline, Error, MAX_JOB_RANKS, RankSet, Result};
use crate::bootstrap::wire::MAX_PAYLOAD;

/// A rank sends all the parts that it has `to` some peers, and then awaits others'.
pub(super) struct Step {
    pub to: RankSet,
    /// Each with the most ranks in a row that it may itself be waiting for.
    pub from: Vec<(usize, u32)>,
}

impl Step {
    pub fn all((rank, capacity): (usize, usize), members: RankSet, by_tree: bool) -> Vec<Self> {
        if !by_tree {
            let peers = members.without(RankSet::of(rank));
            return vec![Self { to: peers, from: peers.iter().map(|peer| (peer, 0)).collect() }];
        }
        let TreeNode { parent, children } = TreeNode::of((rank, capacity), members);
        let beyond = MAX_JOB_RANKS.ilog2() + rank.count_ones();
        let down = Self { to: children.iter().map(|child| child.0).collect(), from: Vec::new() };
        vec![
            Self { to: RankSet::default(), from: children },
            Self {
                to: parent.into_iter().collect(),
                from: Vec::from_iter(parent.map(|it| (it, beyond))),
            },
            down,
        ]
    }

    /// The ranks that any of these steps receives from. Over a whole all-gather, it sends to the same.
    pub fn sources(steps: &[Self]) -> RankSet {
        steps.iter().flat_map(|step| &step.from).map(|source| source.0).collect()
    }
}

/// The deadline of a wait for a peer that may be waiting for `depth` others. It is later, so that the
/// rank next to the late one times out first, and names it.
pub(super) fn extended(deadline: Deadline, depth: u32) -> Deadline {
    let step = (deadline.limit / 64).clamp(Duration::from_millis(20), Duration::from_millis(200));
    deadline.extended(step * depth)
}

fn malformed() -> Error {
    Error::system("read a peer's message", "its parts are malformed")
}

/// Some ranks' parts. Most often they are all alike, so each distinct one is kept and sent once.
pub(crate) struct Parts {
    ranks: RankSet,
    distinct: BTreeMap<Vec<u8>, Vec<u16>>,
}

impl Parts {
    pub(super) fn of(rank: usize, bytes: Vec<u8>) -> Self {
        Self { ranks: RankSet::of(rank), distinct: [(bytes, vec![rank as u16])].into() }
    }

    /// The payloads of one or more frames. Each has parts with their ranks, and then a byte that is 1
    /// in the last frame.
    pub(super) fn encode(&self) -> Vec<Vec<u8>> {
        let (mut payloads, mut payload) = (Vec::new(), Vec::new());
        for (bytes, ranks) in &self.distinct {
            let fields = [bytemuck::cast_slice(ranks), &bytes[..]];
            if !payload.is_empty() && payload.len() + fields[0].len() + bytes.len() > MAX_PAYLOAD {
                payload.push(0);
                payloads.push(std::mem::take(&mut payload));
            }
            for field in fields {
                payload.extend((field.len() as u32).to_le_bytes());
                payload.extend(field);
            }
        }
        payload.push(1);
        payloads.push(payload);
        payloads
    }

    /// A frame's payload that has no part, and is not the last.
    pub(super) const NONE_YET: &[u8] = &[0];

    /// Adds the parts in a frame's payload. True if it was the sender's last in this step.
    pub(super) fn add(&mut self, payload: &[u8]) -> Result<bool> {
        let mut add = || {
            let (&is_last, mut rest) = payload.split_last()?;
            while !rest.is_empty() {
                let mut field = || {
                    let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
                    rest.split_off(..length as usize)
                };
                let (ranks, bytes) = (field()?, field()?);
                let ranks = ranks.as_chunks().0.iter().map(|&rank| u16::from_ne_bytes(rank));
                let is_new = |&rank: &u16| {
                    usize::from(rank) < MAX_JOB_RANKS && !self.ranks.contains(rank.into())
                };
                let new = Vec::from_iter(ranks.filter(is_new));
                if !new.is_empty() {
                    new.iter().for_each(|&rank| self.ranks.set(rank.into(), true));
                    self.distinct.entry(bytes.to_vec()).or_default().extend(new);
                }
            }
            Some(is_last == 1)
        };
        add().ok_or_else(malformed)
    }

    /// Fails unless these are the parts of exactly the `members`.
    pub(super) fn of_all(self, members: RankSet) -> Result<Self> {
        if self.ranks == members { Ok(self) } else { Err(malformed()) }
    }

    /// Takes a word off the end of each distinct part.
    pub(super) fn split_off_words(&mut self) -> Vec<u64> {
        let mut words = Vec::new();
        for (mut bytes, ranks) in std::mem::take(&mut self.distinct) {
            words.extend(bytes.last_chunk().copied().map(u64::from_le_bytes));
            bytes.truncate(bytes.len().saturating_sub(size_of::<u64>()));
            self.distinct.entry(bytes).or_default().extend(ranks);
        }
        words
    }

    /// Each distinct part with the ranks that have it, in the order of their lowest ranks.
    pub fn distinct(&self) -> Vec<(RankSet, &[u8])> {
        let mut distinct = Vec::from_iter(self.distinct.iter().map(|(bytes, ranks)| {
            (RankSet::from_iter(ranks.iter().map(|&rank| rank.into())), &bytes[..])
        }));
        distinct.sort_by_cached_key(|(ranks, _)| ranks.first());
        distinct
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_parts_travel_once_and_large_ones_in_frames_of_their_own() {
        let bytes = [vec![7; MAX_PAYLOAD], vec![], vec![7; MAX_PAYLOAD], vec![8; MAX_PAYLOAD]];
        let mut parts = Parts::of(0, bytes[0].clone());
        for (rank, bytes) in bytes.iter().enumerate().skip(1) {
            assert!(parts.add(&Parts::of(rank, bytes.clone()).encode()[0]).unwrap());
        }
        let mut copy = Parts::of(1, Vec::new());
        let are_last = Vec::from_iter(parts.encode().iter().map(|it| copy.add(it).unwrap()));
        assert_eq!(are_last, [false, false, true]);
        let expected = [(0b101, &bytes[0]), (0b10, &bytes[1]), (0b1000, &bytes[3])];
        assert!(copy.distinct() == expected.map(|(mask, it)| (RankSet::of_mask(mask), &it[..])));
        assert!(copy.add(&[9, 0, 0, 0, 1]).is_err());
    }

    #[test]
    fn parts_are_refused_unless_they_are_those_of_the_members() {
        let with_part_of = |rank: usize| {
            let mut parts = Parts::of(0, vec![1]);
            let stranger = Parts {
                ranks: RankSet::default(),
                distinct: [(vec![2], vec![rank as u16])].into(),
            };
            parts.add(&stranger.encode()[0]).unwrap();
            parts.of_all(RankSet::all(2)).is_ok()
        };
        assert_eq!([1, 0, 2, MAX_JOB_RANKS].map(with_part_of), [true, false, false, false]);
    }
}
