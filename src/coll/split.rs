//! How a whole tensor is cut into the ranks' shards.
//!
//! The whole tensor is a series of rows, and each row has one contiguous *run* of every rank's
//! shard, in rank order. A cut along the first dimension has one row.

use std::ops::Range;

use super::launch::product;
use crate::base::{Error, Result};
use crate::protocol::MAX_DIMENSIONS;

/// The dimension along which an all-gather joins, or a reduce-scatter cuts. Nothing is transposed.
///
/// ```
/// # use elastic_buffer::Along;
/// let logits = Along::dim(-1, &[16, 32_000]); // the last dimension of a 16 x 32,000 input
/// let tokens = Along::dim(0, &[5, 7168]).uneven(&[5, 0, 9]); // as rank 0 of 3 gathers
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Along<'a> {
    dim: isize,
    shape: Option<&'a [usize]>,
    sizes: Option<&'a [usize]>,
}

impl<'a> Along<'a> {
    /// The shards lie one after another, as along the first dimension.
    pub fn flat() -> Self {
        Self { dim: 0, shape: None, sizes: None }
    }

    /// Dimension `dim` of this rank's *input*, which is row-major with up to 15 dimensions. A
    /// negative one counts from the end.
    pub fn dim(dim: isize, input_shape: &'a [usize]) -> Self {
        Self { dim, shape: Some(input_shape), sizes: None }
    }

    /// Each rank's size along the dimension, where they differ. All ranks must give the same list.
    pub fn uneven(self, sizes: &'a [usize]) -> Self {
        Self { sizes: Some(sizes), ..self }
    }
}

/// Where each rank's run begins in a row of the whole tensor, in elements. Sums saturate, so that an
/// absurd size fails the next check against a tensor.
#[derive(Clone, Copy)]
pub(crate) struct SplitOffsets<'a> {
    /// Each rank's run in units of `run`, unless the runs are equal.
    pub lens: Option<&'a [usize]>,
    pub run: usize,
    /// The first rank that has a run, and the end of those.
    pub ranks: [usize; 2],
}

impl<'a> SplitOffsets<'a> {
    pub fn equal(ranks: Range<usize>, run: usize) -> Self {
        Self { lens: None, run, ranks: [ranks.start, ranks.end] }
    }

    pub fn of(lens: &'a [usize], unit: usize) -> Self {
        match lens.iter().all(|&len| len == lens[0]) {
            true => Self::equal(0..lens.len(), lens[0].saturating_mul(unit)),
            false => Self { lens: Some(lens), ..Self::equal(0..lens.len(), unit) },
        }
    }

    pub fn run_len(&self, rank: usize) -> usize {
        let has_run = (self.ranks[0]..self.ranks[1]).contains(&rank);
        self.lens.map_or(has_run.into(), |lens| lens[rank]).saturating_mul(self.run)
    }

    pub fn start(&self, rank: usize) -> usize {
        let units = match self.lens {
            Some(lens) => lens[..rank].iter().copied().fold(0, usize::saturating_add),
            None => rank.clamp(self.ranks[0], self.ranks[1]) - self.ranks[0],
        };
        units.saturating_mul(self.run)
    }

    /// The starts of so many ranks' runs, and their end.
    pub fn bounds(self, num_ranks: usize) -> impl Iterator<Item = usize> {
        let ends = (0..num_ranks).scan(0usize, move |end, rank| {
            *end = end.saturating_add(self.run_len(rank));
            Some(*end)
        });
        [0].into_iter().chain(ends)
    }

    pub fn row_len(&self) -> usize {
        self.start(self.ranks[1])
    }

    /// The lengths of the shortest and the longest run that is not empty.
    pub fn shortest_and_longest(&self) -> (usize, usize) {
        let ranks = (self.ranks[0]..self.ranks[1]).take(self.lens.map_or(1, <[_]>::len));
        let runs = ranks.map(|rank| self.run_len(rank)).filter(|&run| run > 0);
        runs.fold((usize::MAX, 0), |(least, most), run| (least.min(run), most.max(run)))
    }
}

/// The layout of the shards in a whole tensor.
pub(crate) struct Split<'a> {
    pub offsets: SplitOffsets<'a>,
    pub num_rows: usize,
    pub uneven: bool,
    /// The whole tensor's shape, in the first `dimensions` entries.
    pub shape: [usize; MAX_DIMENSIONS],
    pub dimensions: usize,
    /// The dimension that is cut.
    pub dim: usize,
}

impl<'a> Split<'a> {
    pub fn flat(offsets: SplitOffsets<'a>, uneven: bool) -> Self {
        Self { offsets, num_rows: 1, uneven, shape: [0; _], dimensions: 1, dim: 0 }
    }
}

pub(crate) fn check_count(name: &str, list: &[usize], num_ranks: usize) -> Result<()> {
    if list.len() == num_ranks {
        return Ok(());
    }
    Err(Error::invalid(format!("there are {} {name} for {num_ranks} ranks", list.len())))
}

impl<'a> Along<'a> {
    /// Checks the dimension and the sizes against an input of `len` elements. With `gathers` the
    /// input is this rank's shard, and otherwise the whole tensor.
    pub(crate) fn split(
        &self,
        len: usize,
        gathers: bool,
        rank: usize,
        num_ranks: usize,
    ) -> Result<Split<'a>> {
        let flat = [len];
        let shape = self.shape.unwrap_or(&flat);
        let dimensions = shape.len();
        if dimensions > MAX_DIMENSIONS {
            return Err(Error::invalid(format!(
                "a shape has {dimensions} dimensions; the limit is {MAX_DIMENSIONS}"
            )));
        }
        let refuse = |why: String| Err(Error::invalid(format!("the shape {shape:?} {why}")));
        let from_end = dimensions.checked_add_signed(self.dim);
        let dim = if self.dim < 0 { from_end } else { Some(self.dim.unsigned_abs()) };
        let Some(dim) = dim.filter(|&dim| dim < dimensions) else {
            return refuse(format!("has no dimension {}", self.dim));
        };
        if product(shape) != len {
            return refuse(format!("has {} elements, but the input has {len}", product(shape)));
        }

        let (size, inner) = (shape[dim], product(&shape[dim + 1..]));
        self.sizes.map_or(Ok(()), |sizes| check_count("sizes", sizes, num_ranks))?;
        let equal = if gathers { size } else { size / num_ranks };
        let sizes = self
            .sizes
            .map_or(SplitOffsets::equal(0..num_ranks, equal), |it| SplitOffsets::of(it, 1));
        let total = sizes.row_len();
        match self.sizes {
            None if !gathers && total != size => {
                return refuse(format!(
                    "has {size} along dimension {dim}, which does not divide by {num_ranks} ranks"
                ));
            }
            Some(sizes) if size != if gathers { sizes[rank] } else { total } => {
                return refuse(format!(
                    "has {size} along dimension {dim}, which does not fit rank {rank}'s view of the sizes {sizes:?}"
                ));
            }
            _ => {}
        }
        let mut whole = [0; MAX_DIMENSIONS];
        whole[..dimensions].copy_from_slice(shape);
        whole[dim] = total;
        Ok(Split {
            offsets: SplitOffsets { run: sizes.run.saturating_mul(inner), ..sizes },
            num_rows: product(&shape[..dim]),
            // Compares the sizes, so that a rank that lists equal ones matches one that lists none.
            uneven: sizes.lens.is_some(),
            shape: whole,
            dimensions,
            dim,
        })
    }
}
