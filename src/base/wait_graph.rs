//! Who waits for whom when a wait times out, and the rank at the root of those waits.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::rank_set::RankList;

/// What a rank was doing at its last heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standing {
    /// The rank's number.
    pub rank: usize,
    /// How many collectives the rank had completed.
    pub collectives: u64,
    /// A long wait of one of the rank's kernels. A rank without one is busy elsewhere.
    pub waiting: Option<Wait>,
    /// The rank's heartbeats are overdue, so the other fields may be out of date.
    pub silent: bool,
}

/// An operation that waits for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The operation.
    pub operation: Operation,
    /// How many operations came before this one on its channel.
    pub sequence: u64,
    /// A rank whose part is missing.
    pub peer: usize,
}

/// Follows the waits from `rank`, to a rank that waits for nobody, is silent, or closes a cycle.
pub(crate) fn root_of(mut rank: usize, standings: &[Standing]) -> usize {
    let mut seen = Vec::new();
    while !seen.contains(&rank) {
        seen.push(rank);
        let standing = standings.iter().find(|standing| standing.rank == rank && !standing.silent);
        rank = standing.and_then(|standing| standing.waiting).map_or(rank, |wait| wait.peer);
    }
    rank
}

/// The end of a timeout's message: the root, then the standings, with equal ones grouped.
pub(crate) struct WaitGraphDisplay<'a>(pub usize, pub &'a [Standing]);

impl fmt::Display for WaitGraphDisplay<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(root, standings) = *self;
        let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
        for standing in standings {
            let words = match *standing {
                Standing { silent: true, .. } => "silent".into(),
                Standing { waiting: Some(Wait { operation, sequence, peer }), .. } => {
                    format!("waiting for rank {peer} in {operation} number {sequence}")
                }
                Standing { collectives, .. } => {
                    format!("in no wait, after {collectives} collectives")
                }
            };
            match groups.iter_mut().find(|group| group.0 == words) {
                Some((_, ranks)) => ranks.push(standing.rank),
                None => groups.push((words, vec![standing.rank])),
            }
        }
        let waits = |standing: &Standing| standing.waiting.is_some() && !standing.silent;
        match standings.iter().any(|standing| standing.rank == root && waits(standing)) {
            true => write!(f, "; the waits go in a circle through rank {root}")?,
            false => write!(f, "; the waits lead to rank {root}")?,
        }
        groups.iter().try_for_each(|(words, ranks)| match ranks[..] {
            [rank] => write!(f, "; rank {rank} is {words}"),
            _ => write!(f, "; ranks {} are {words}", RankList(ranks)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standings(peers: &[Option<usize>]) -> Vec<Standing> {
        let wait = |peer| Wait { operation: Operation::Recv, sequence: 7, peer };
        let standing = |(rank, peer): (usize, &Option<usize>)| Standing {
            rank,
            collectives: 2,
            waiting: peer.map(wait),
            silent: false,
        };
        peers.iter().enumerate().map(standing).collect()
    }

    #[test]
    fn a_chain_ends_at_an_idle_or_silent_rank() {
        let mut all = standings(&[Some(1), Some(3), Some(1), None]);
        assert_eq!(
            WaitGraphDisplay(root_of(1, &all), &all).to_string(),
            "; the waits lead to rank 3; ranks [0, 2] are waiting for rank 1 in pp_recv number 7; \
             rank 1 is waiting for rank 3 in pp_recv number 7; rank 3 is in no wait, after 2 collectives"
        );
        all[1].silent = true;
        assert_eq!(root_of(0, &all), 1);
    }

    #[test]
    fn a_deadlock_is_reported_as_a_cycle() {
        let all = standings(&[Some(1), Some(2), Some(1)]);
        assert!(
            WaitGraphDisplay(root_of(0, &all), &all).to_string().contains("circle through rank 1")
        );
    }
}
