//! Splitting a group into smaller ones, by colour or along the axes of a grid.

use super::address_book::Sockets;
use super::agree::Agree;
use super::group::Group;
use super::handshake::Hello;
use super::star::StarBootstrap;
use crate::base::{Error, Result};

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

impl Group {
    /// Forms a group of the ranks that give the same `color`. They are numbered in the order of
    /// their keys, and with equal keys in their order in this group. This is collective.
    pub fn split(&self, color: usize, key: isize) -> Result<Group> {
        let all = self.agree(Ok((color, key)))?;
        let mut members: Vec<_> =
            (0..self.num_ranks()).filter(|&rank| all[rank].0 == color).collect();
        members.sort_by_key(|&rank| all[rank].1);
        let rank = members.iter().take_while(|&&member| member != self.rank()).count();
        let clients = members[1..].iter().copied().filter(|_| rank == 0).collect();
        let listening = self.address_book.listen(clients, Sockets::Nearest);
        let listeners =
            self.agree(listening.as_ref().map(|(_, ours)| ours.clone()).map_err(Error::clone))?;
        let (first, num_ranks) = (members[0], members.len());
        let star = match rank {
            0 => StarBootstrap::root(listening?.0, num_ranks, self.timeout(), None),
            _ => StarBootstrap::join(
                &self.address_book.endpoint(first, &listeners[first]),
                Hello { rank, num_ranks },
                self.timeout(),
                None,
            ),
        };
        self.agree(star.as_ref().map(|_| ()).map_err(Error::clone))?;
        Ok(self.subgroup(rank, &members, star?))
    }

    /// This rank's three groups in a grid of all ranks. This is collective.
    pub fn grid(&self, grid: Grid) -> Result<GridGroups> {
        let show = |[tensor, expert, pipeline]: [usize; 3]| {
            format!("{tensor} tensor x {pipeline} pipeline x {expert} expert")
        };
        self.agree(Ok(grid.0))?.check_setting("the grid", |&sizes| show(sizes))?;
        if grid.0.into_iter().fold(1, usize::saturating_mul) != self.num_ranks() {
            let reason = format!(
                "a grid of {} does not have the group's {} ranks",
                show(grid.0),
                self.num_ranks()
            );
            return Err(Error::invalid(reason).on(0));
        }
        let along = |axis: usize| {
            let stride: usize = grid.0[..axis].iter().product();
            self.split(self.rank() - self.rank() / stride % grid.0[axis] * stride, 0)
        };
        Ok(GridGroups { tensor: along(0)?, expert: along(1)?, pipeline: along(2)? })
    }
}
