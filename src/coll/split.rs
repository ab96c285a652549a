//! How a whole tensor is cut into the ranks' shards.
//!
//! The whole tensor is a series of rows, and each row has one contiguous *run* of every rank's
//! shard, in rank order. A cut along the first dimension has one row.

use super::launch::product;
use crate::base::{Error, Result};
use crate::protocol::MAX_DIMENSIONS;
use crate::protocol::abi::MAX_RANKS;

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

/// Where each rank's run begins in a row of the whole tensor, in elements; and the row's end.
#[derive(Clone, Copy)]
pub(crate) struct SplitOffsets {
    pub starts: [usize; MAX_RANKS + 1],
    num_ranks: usize,
}

impl SplitOffsets {
    /// Sums saturate, so that an absurd size fails the next check against a tensor.
    pub fn new(num_ranks: usize, run: impl Fn(usize) -> usize) -> Self {
        let mut starts = [0usize; MAX_RANKS + 1];
        (0..num_ranks).for_each(|rank| starts[rank + 1] = starts[rank].saturating_add(run(rank)));
        Self { starts, num_ranks }
    }

    pub fn run_len(&self, rank: usize) -> usize {
        self.starts[rank + 1] - self.starts[rank]
    }

    pub fn row_len(&self) -> usize {
        self.starts[self.num_ranks]
    }

    /// The lengths of the shortest and the longest run that is not empty.
    pub fn shortest_and_longest(&self) -> (usize, usize) {
        let runs = (0..self.num_ranks).map(|rank| self.run_len(rank)).filter(|&run| run > 0);
        runs.fold((usize::MAX, 0), |(least, most), run| (least.min(run), most.max(run)))
    }
}

/// The layout of the shards in a whole tensor.
pub(crate) struct Split {
    pub offsets: SplitOffsets,
    pub num_rows: usize,
    pub uneven: bool,
    /// The whole tensor's shape, in the first `dimensions` entries.
    pub shape: [usize; MAX_DIMENSIONS],
    pub dimensions: usize,
    /// The dimension that is cut.
    pub dim: usize,
}

impl Split {
    pub fn flat(offsets: SplitOffsets, uneven: bool) -> Self {
        Self { offsets, num_rows: 1, uneven, shape: [0; _], dimensions: 1, dim: 0 }
    }
}

pub(crate) fn check_count(name: &str, list: &[usize], num_ranks: usize) -> Result<()> {
    if list.len() == num_ranks {
        return Ok(());
    }
    Err(Error::invalid(format!("there are {} {name} for {num_ranks} ranks", list.len())))
}

impl Along<'_> {
    /// Checks the dimension and the sizes against an input of `len` elements. With `gathers` the
    /// input is this rank's shard, and otherwise the whole tensor.
    pub(crate) fn split(
        &self,
        len: usize,
        gathers: bool,
        rank: usize,
        num_ranks: usize,
    ) -> Result<Split> {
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
        let size_of = |rank: usize| self.sizes.map_or(equal, |sizes| sizes[rank]);
        let total = SplitOffsets::new(num_ranks, size_of).row_len();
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
            offsets: SplitOffsets::new(num_ranks, |rank| size_of(rank).saturating_mul(inner)),
            num_rows: product(&shape[..dim]),
            // Compares the sizes, so that a rank that lists equal ones matches one that lists none.
            uneven: (1..num_ranks).any(|rank| size_of(rank) != size_of(0)),
            shape: whole,
            dimensions,
            dim,
        })
    }
}
