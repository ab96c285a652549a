//! Splitting a group into smaller ones, by colour or along the axes of a grid.

use super::{Group, GroupEntry};
use crate::base::{Error, RankList, Result, check_rank};
use crate::bootstrap::{Agree, Token, random, wire};

/// The names of a grid's axes, in the order of its sizes. A buffer is named after its group's.
const AXES: [&str; 3] = ["tensor", "expert", "pipeline"];

/// How many ranks share each kind of parallelism, for [`Group::grid`]. Each is 1 by default.
///
/// Neighbouring ranks share a tensor group, which needs the fastest links. The expert groups come
/// next, and the pipeline's stages are furthest apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid([usize; 3]);

impl Default for Grid {
    fn default() -> Self {
        Self([1; 3])
    }
}

impl Grid {
    /// A grid of one rank.
    pub fn new() -> Self {
        Self::default()
    }

    /// The ranks of a tensor-parallel group.
    pub fn tensor(mut self, size: usize) -> Self {
        self.0[0] = size;
        self
    }

    /// The ranks of an expert-parallel group.
    pub fn expert(mut self, size: usize) -> Self {
        self.0[1] = size;
        self
    }

    /// The stages of a pipeline.
    pub fn pipeline(mut self, size: usize) -> Self {
        self.0[2] = size;
        self
    }
}

/// A rank's groups in a [`Grid`]. In each, the ranks differ in that one coordinate.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)] // the names say all
pub struct GridGroups {
    pub tensor: Group,
    pub pipeline: Group,
    pub expert: Group,
}

impl GridGroups {
    /// Takes the latest grid's groups out of `groups`, which are in the order made.
    pub(crate) fn take_from(groups: &mut Vec<Group>) -> Option<Self> {
        let find = |axis: &str| groups.iter().rposition(|group| group.axis() == Some(axis));
        let [Some(tensor), Some(expert), Some(pipeline)] = AXES.map(find) else { return None };
        let mut all = Vec::from_iter(groups.drain(..).map(Some));
        let taken = [tensor, expert, pipeline].map(|index| all[index].take());
        groups.extend(all.into_iter().flatten());
        let [tensor, expert, pipeline] = taken;
        Some(Self { tensor: tensor?, expert: expert?, pipeline: pipeline? })
    }
}

impl Group {
    /// Forms a group of the ranks that give the same `color`. They are numbered in the order of
    /// their keys, and with equal keys in their order in this group. This is collective
    /// among the active ranks, and the new group has no others.
    pub fn split(&self, color: usize, key: isize) -> Result<Group> {
        self.split_along(None, color, key)
    }

    /// Forms a group of these ranks, numbered in the order given. Only they make the call, each with
    /// the same list, so the others may be busy or lost.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Group> {
        let job = &self.control()?.job;
        self.check_members(ranks).map_err(|error| error.on(self.rank()))?;
        let count =
            *self.subgroups.lock().entry(ranks.into()).and_modify(|it| *it += 1).or_default();
        // The members meet in a group whose id each can work out, and split that.
        let hash = Token::of(&self.entry.group).prove("subgroup", &wire::encode(&(ranks, count)));
        let entry = GroupEntry {
            group: std::array::from_fn(|index| hash[index]),
            ordinal: job.next_ordinal(None),
            job_ranks: ranks.iter().map(|&rank| self.global_ranks()[rank]).collect(),
            local_rank: self.local_rank(),
            axis: None,
        };
        let meeting = Self::new(job.clone(), entry)?;
        meeting.control()?.await_members()?;
        let group = meeting.split(0, 0);
        drop(meeting);
        job.prune_inventory();
        group
    }

    fn check_members(&self, ranks: &[usize]) -> Result<()> {
        for (index, &rank) in ranks.iter().enumerate() {
            check_rank(rank, self.num_ranks())?;
            if ranks[..index].contains(&rank) {
                return Err(Error::invalid(format!("a subgroup lists rank {rank} twice")));
            }
        }
        if !ranks.contains(&self.rank()) {
            return Err(Error::invalid(format!(
                "this rank is not in the subgroup {}",
                RankList(ranks)
            )));
        }
        Ok(())
    }

    fn split_along(&self, axis: Option<&str>, color: usize, key: isize) -> Result<Group> {
        let job = &self.control()?.job;
        job.prune_inventory();
        let all = self.agree(random().map(|id| (color, key, id, job.next_ordinal(None))))?;
        let mut members = Vec::from_iter(all.iter().filter(|(_, theirs)| theirs.0 == color));
        members.sort_by_key(|(_, theirs)| theirs.1);
        let entry = GroupEntry {
            group: members[0].1.2,
            ordinal: members.iter().map(|(_, theirs)| theirs.3).max().unwrap_or(0),
            job_ranks: members.iter().map(|&(rank, _)| self.global_ranks()[rank]).collect(),
            local_rank: self.local_rank(),
            axis: axis.map(Into::into),
        };
        let group = Self::new(job.clone(), entry);
        self.agree(group.as_ref().map(drop).map_err(Error::clone))?;
        group
    }

    /// This rank's three groups in a grid of all active ranks. This is collective.
    pub fn grid(&self, grid: Grid) -> Result<GridGroups> {
        let show = |[tensor, expert, pipeline]: [usize; 3]| {
            format!("{tensor} tensor x {pipeline} pipeline x {expert} expert")
        };
        let all = self.agree(Ok(grid.0))?;
        all.check_setting("the grid", |&sizes| show(sizes))?;
        let active = all.ranks();
        if grid.0.into_iter().fold(1, usize::saturating_mul) != active.len() {
            let (grid, num_ranks) = (show(grid.0), active.len());
            let reason = format!("a grid of {grid} does not have the group's {num_ranks} ranks");
            return Err(Error::invalid(reason).on(active.first().unwrap_or(0)));
        }
        let index = active.position(self.rank()).unwrap_or(0);
        let along = |axis: usize| {
            let stride: usize = grid.0[..axis].iter().product();
            self.split_along(Some(AXES[axis]), index - index / stride % grid.0[axis] * stride, 0)
        };
        Ok(GridGroups { tensor: along(0)?, expert: along(1)?, pipeline: along(2)? })
    }
}
