//! The grid of `--grid`: its shape and its axes.

use std::fmt;
use std::str::FromStr;

use elastic_buffer::{Grid, GridGroups, Group, MAX_BUFFER_RANKS};

use crate::harness::error::{Error, Result};

/// The value of `--grid`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GridShape {
    pub(super) tensor: usize,
    pub(super) pipeline: usize,
}

impl GridShape {
    /// How many ranks the grid has.
    pub fn num_ranks(self) -> usize {
        self.tensor * self.pipeline
    }

    /// Fails unless a job of `num_ranks` fills the grid.
    pub fn check(self, num_ranks: usize) -> Result<()> {
        match self.num_ranks() {
            needed if needed == num_ranks => Ok(()),
            needed => {
                Err(Error::Usage(format!("--grid {self} needs {needed} ranks, not {num_ranks}")))
            }
        }
    }

    /// Splits the job. This is collective.
    pub(super) fn split(self, job: &Group) -> Result<GridGroups> {
        Ok(job.grid(Grid::new().tensor(self.tensor).pipeline(self.pipeline))?)
    }
}

impl FromStr for GridShape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = |text: &str| text.trim().parse::<usize>().ok().filter(|&size| size > 0);
        let sizes = text.split_once(['x', 'X']).and_then(|(t, p)| size(t).zip(size(p)));
        let (tensor, pipeline) =
            sizes.ok_or("give the ranks of a tensor group and of a pipeline, such as 4x2")?;
        if tensor.saturating_mul(pipeline) > MAX_BUFFER_RANKS {
            return Err(format!("this command has at most {MAX_BUFFER_RANKS} ranks"));
        }
        Ok(Self { tensor, pipeline })
    }
}

impl fmt::Display for GridShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.tensor, self.pipeline)
    }
}

/// One of the two groups that each rank has a buffer on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Axis {
    Tensor,
    Pipeline,
}

impl Axis {
    pub const ALL: [Self; 2] = [Self::Tensor, Self::Pipeline];

    /// The name that the library gives to the axis's buffers.
    pub fn name(self) -> &'static str {
        ["tensor", "pipeline"][self as usize]
    }

    pub fn group(self, groups: &GridGroups) -> &Group {
        [&groups.tensor, &groups.pipeline][self as usize]
    }

    /// The group across this axis. A rank's number there tells this axis's groups apart.
    pub fn across(self, groups: &GridGroups) -> &Group {
        [&groups.pipeline, &groups.tensor][self as usize]
    }
}
