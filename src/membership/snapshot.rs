//! What a job's ranks are doing at one moment, and where their waits lead.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::Counters;

/// What all ranks of a job are doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobSnapshot {
    /// The job's [id](crate::Job::id).
    pub id: String,
    /// The job's ranks in order, lost ones included.
    pub ranks: Vec<RankSnapshot>,
}

/// What one rank is doing. Only a rank that is [running](RankState::Running) has calls and buffers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankSnapshot {
    /// Its number in the job.
    pub rank: usize,
    /// Whether it has answered.
    pub state: RankState,
    /// The name of its host.
    pub host: String,
    /// Its process, if it has answered or is silent on this host.
    pub pid: Option<u32>,
    /// Its calls on the job and on groups, such as a recovery or a split.
    pub calls: Vec<CurrentCall>,
    /// Its buffers, the oldest first.
    pub buffers: Vec<BufferSnapshot>,
}

/// Whether a rank has answered, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RankState {
    /// It has answered.
    Running,
    /// It has not answered in time, and may be alive. It may be stopped, or cut off.
    Silent,
    /// It is dead or evicted, and no spare has taken its place.
    Lost,
    /// It has left the job on purpose.
    Left,
}

/// One rank's end of a buffer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BufferSnapshot {
    /// Its [name](crate::Builder::name).
    pub name: Option<String>,
    /// The rank's number in the buffer.
    pub rank: usize,
    /// By rank slot: the [job's number](crate::ElasticBuffer::job_rank) for that rank.
    pub job_ranks: Vec<Option<usize>>,
    /// The number of the last epoch that was installed.
    pub epoch: u64,
    /// The error that has ended the epoch, in words.
    pub error: Option<String>,
    /// The calls that wait for a peer. If none does, the oldest eager call that has not finished.
    pub calls: Vec<CurrentCall>,
    /// What it has done so far.
    pub counters: Counters,
}

/// A call that a rank is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CurrentCall {
    /// The operation, such as `all_reduce`.
    pub name: String,
    /// How many operations came before it on its channel, if it waits in a kernel.
    pub sequence: Option<u64>,
    /// Whom it waits for.
    pub wait: Option<CurrentWait>,
}

/// A call's wait for a peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CurrentWait {
    /// A rank whose part is missing, by its number in the buffer. In a call on a group, this is the
    /// job's number too.
    pub peer: usize,
    /// The job's number for that rank. A [newcomer](crate::ElasticBuffer::newcomer) has none.
    pub job_rank: Option<usize>,
    /// For how long the call has waited.
    pub seconds: f64,
    /// The job rank to which the waits lead from there, through all buffers: the nearest that is
    /// not running, or else the nearest that waits for no rank of the job, or else one on a circle.
    pub root: Option<usize>,
    /// The root waits too, in a circle that leads back to it.
    pub is_circular: bool,
}

impl CurrentCall {
    pub(super) fn waiting(
        name: &str,
        sequence: Option<u64>,
        (peer, job_rank): (usize, Option<usize>),
        seconds: f64,
    ) -> Self {
        let wait = CurrentWait { peer, job_rank, seconds, root: None, is_circular: false };
        Self { name: name.into(), sequence, wait: Some(wait) }
    }
}

impl RankSnapshot {
    pub(crate) fn new(rank: usize, state: RankState, host: String) -> Self {
        Self { rank, state, host, pid: None, calls: Vec::new(), buffers: Vec::new() }
    }

    /// All the rank's waits, in buffers or not.
    pub fn waits(&self) -> impl Iterator<Item = &CurrentWait> {
        let calls = self.calls.iter().chain(self.buffers.iter().flat_map(|buffer| &buffer.calls));
        calls.filter_map(|call| call.wait.as_ref())
    }
}

impl JobSnapshot {
    /// Finds the root of each wait.
    pub(crate) fn new(id: String, ranks: Vec<RankSnapshot>) -> Self {
        let mut job = Self { id, ranks };
        let roots = WaitGraph::of(&job.ranks).roots();
        for RankSnapshot { calls, buffers, .. } in &mut job.ranks {
            let calls = calls.iter_mut().chain(buffers.iter_mut().flat_map(|it| &mut it.calls));
            for wait in calls.filter_map(|call| call.wait.as_mut()) {
                if let Some(&(root, is_circular)) = wait.job_rank.and_then(|rank| roots.get(&rank))
                {
                    (wait.root, wait.is_circular) = (Some(root), is_circular);
                }
            }
        }
        job
    }
}

/// By rank: whether it is running, and the ranks that it waits for.
struct WaitGraph(BTreeMap<usize, (bool, Vec<usize>)>);

impl WaitGraph {
    fn of(ranks: &[RankSnapshot]) -> Self {
        let peers = |rank: &RankSnapshot| rank.waits().filter_map(|wait| wait.job_rank).collect();
        Self(
            ranks.iter().map(|it| (it.rank, (it.state == RankState::Running, peers(it)))).collect(),
        )
    }

    fn awaited_by(&self, rank: usize) -> &[usize] {
        self.0.get(&rank).map_or(&[], |node| &node.1)
    }

    /// `first`, and the ranks that the waits reach from it, the nearest first.
    fn reached_from(&self, first: usize) -> Vec<usize> {
        let (mut reached, mut seen, mut index) = (vec![first], BTreeSet::from([first]), 0);
        while let Some(&rank) = reached.get(index) {
            reached.extend(self.awaited_by(rank).iter().filter(|&&peer| seen.insert(peer)));
            index += 1;
        }
        reached
    }

    /// For each rank, the root of a wait for it, and whether that is on a circle.
    fn roots(&self) -> BTreeMap<usize, (usize, bool)> {
        let all = BTreeMap::from_iter(self.0.keys().map(|&rank| (rank, self.reached_from(rank))));
        let is_down = |rank: &&usize| self.0.get(rank).is_some_and(|node| !node.0);
        let is_free = |rank: &&usize| self.awaited_by(**rank).is_empty();
        let root = |(&first, reached): (&usize, &Vec<usize>)| {
            if let Some(&root) = reached.iter().find(is_down).or(reached.iter().find(is_free)) {
                return (first, (root, false));
            }
            // A rank that reaches the fewest others is on a circle that no wait leaves.
            let root = reached.iter().min_by_key(|&rank| (all.get(rank).map(Vec::len), rank));
            (first, (*root.unwrap_or(&first), true))
        };
        all.iter().map(root).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The root of each wait in order, for ranks that wait for these peers.
    fn roots(peers: &[&[usize]], silent: Option<usize>) -> Vec<(usize, bool)> {
        let rank = |(rank, peers): (usize, &&[usize])| {
            let state = if silent == Some(rank) { RankState::Silent } else { RankState::Running };
            let call = |&peer| CurrentCall::waiting("barrier", None, (peer, Some(peer)), 1.0);
            let calls = peers.iter().map(call).collect();
            RankSnapshot { calls, ..RankSnapshot::new(rank, state, String::new()) }
        };
        let job = JobSnapshot::new(String::new(), peers.iter().enumerate().map(rank).collect());
        let waits = job.ranks.iter().flat_map(RankSnapshot::waits);
        waits.map(|wait| (wait.root.unwrap(), wait.is_circular)).collect()
    }

    #[test]
    fn a_silent_rank_goes_before_a_nearer_one_that_is_busy() {
        let peers: &[&[usize]] = &[&[1], &[2, 3], &[], &[4], &[]];
        assert_eq!(roots(peers, None), [2, 2, 4, 4].map(|root| (root, false)));
        assert_eq!(roots(peers, Some(4)), [4, 2, 4, 4].map(|root| (root, false)));
    }

    #[test]
    fn all_waits_into_a_circle_name_the_same_rank_of_it() {
        assert_eq!(roots(&[&[3], &[2], &[3], &[2]], None), [(2, true); 4]);
    }
}
