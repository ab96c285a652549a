//! The inputs and expected results of reductions, and of RMSNorm.

use bytemuck::Pod;
use elastic_buffer::{DType, ReduceOp};
use half::{bf16, f16};
use rand::RngExt;
use rayon::prelude::*;

use super::data::{Rng, fill_chunks, rng};
use crate::harness::topology::Topology;

const CHUNK: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Values {
    /// Integers from -8 to 8, whose sums are exact in any order: only `MAX_TERMS` are not zero.
    SmallIntegers,
    /// Floats of many magnitudes, whose sums depend on the order; integers that overflow.
    Random,
}

impl Values {
    /// For a reduction other than all-reduce: the hardest values whose result can be predicted.
    pub fn predictable(topology: &Topology) -> Self {
        if topology.sums_along_rails { Self::SmallIntegers } else { Self::Random }
    }
}

/// bf16 holds every integer up to 256, which is this many times 8.
const MAX_TERMS: usize = 32;

/// The inputs of an all-reduce, which are drawn from the seed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub seed: u64,
    pub num_ranks: usize,
    pub len: usize,
    pub dtype: DType,
    pub op: ReduceOp,
    pub values: Values,
}

trait Number: Pod + Send {
    /// The type in which values are summed.
    type Wide: Copy + PartialOrd;

    fn draw(rng: &mut Rng, values: Values) -> Self;
    fn widen(self) -> Self::Wide;
    fn add(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn finish(sum: Self::Wide, divisor: usize) -> Self;
}

macro_rules! floats {
    ($($type:ty, $wide:ty, $narrow:expr;)*) => {$(
        impl Number for $type {
            type Wide = $wide;

            fn draw(rng: &mut Rng, values: Values) -> Self {
                $narrow(match values {
                    Values::SmallIntegers => rng.random_range(-8..=8) as $wide,
                    Values::Random => {
                        let value = rng.random::<$wide>() - 0.5;
                        value * (1 << rng.random_range(0..16)) as $wide / 256.0
                    }
                })
            }

            fn widen(self) -> $wide {
                self.into()
            }

            fn add(a: $wide, b: $wide) -> $wide {
                a + b
            }

            fn finish(sum: $wide, divisor: usize) -> Self {
                $narrow(sum / divisor as $wide)
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            type Wide = i128;

            fn draw(rng: &mut Rng, values: Values) -> Self {
                if values == Values::Random { rng.random() } else { rng.random_range(-8..=8) }
            }

            fn widen(self) -> i128 {
                self.into()
            }

            fn add(a: i128, b: i128) -> i128 {
                a + b
            }

            /// A sum wraps in the cast, and an average always fits.
            fn finish(sum: i128, divisor: usize) -> Self {
                (sum / divisor as i128) as Self
            }
        }
    )*};
}

floats! {
    f16, f32, f16::from_f32;
    bf16, f32, bf16::from_f32;
    f32, f32, f32::from;
    f64, f64, f64::from;
}
integers!(i32, i64);

impl Problem {
    /// Whether the result is the same in any order, and with any partial sum rounded.
    pub fn ignores_order(&self) -> bool {
        self.values == Values::SmallIntegers
            || matches!(self.dtype, DType::I32 | DType::I64)
            || matches!(self.op, ReduceOp::Min | ReduceOp::Max)
    }

    /// The bytes of `rank`'s input, and of the result when it is reduced in rank order.
    pub fn solve(&self, rank: usize) -> (Vec<u8>, Vec<u8>) {
        let solve_chunk = match self.dtype {
            DType::F16 => Self::solve_chunk::<f16>,
            DType::BF16 => Self::solve_chunk::<bf16>,
            DType::F32 => Self::solve_chunk::<f32>,
            DType::F64 => Self::solve_chunk::<f64>,
            DType::I32 => Self::solve_chunk::<i32>,
            DType::I64 => Self::solve_chunk::<i64>,
            other => unreachable!("no profile can name {other}"),
        };
        let size = self.dtype.size();
        let (mut input, mut result) = (vec![0; self.len * size], vec![0; self.len * size]);
        let chunks = input.par_chunks_mut(CHUNK * size).zip(result.par_chunks_mut(CHUNK * size));
        chunks
            .enumerate()
            .for_each(|(chunk, (input, result))| solve_chunk(self, rank, chunk, input, result));
        (input, result)
    }

    fn solve_chunk<T: Number>(
        &self,
        rank: usize,
        chunk: usize,
        input: &mut [u8],
        result: &mut [u8],
    ) {
        let mut sums = Vec::new();
        let is_sparse = self.values == Values::SmallIntegers;
        let stride = if is_sparse { self.num_ranks.div_ceil(MAX_TERMS) } else { 1 };
        for source in 0..self.num_ranks {
            let rng = &mut rng(self.seed, "values", (chunk * self.num_ranks + source) as u64);
            let draw = |index: usize| match (index + source).is_multiple_of(stride) {
                true => T::draw(rng, self.values),
                false => T::zeroed(),
            };
            let values: Vec<T> = (0..input.len() / size_of::<T>()).map(draw).collect();
            if source == rank {
                input.copy_from_slice(bytemuck::cast_slice(&values));
            }
            let values = values.into_iter().map(T::widen);
            if source == 0 {
                sums.extend(values);
            } else {
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum = self.combine::<T>(*sum, value));
            }
        }
        let divisor = if self.op == ReduceOp::Avg { self.num_ranks } else { 1 };
        let finished: Vec<T> = sums.into_iter().map(|sum| T::finish(sum, divisor)).collect();
        result.copy_from_slice(bytemuck::cast_slice(&finished));
    }

    fn combine<T: Number>(&self, so_far: T::Wide, next: T::Wide) -> T::Wide {
        match self.op {
            ReduceOp::Min if next < so_far => next,
            ReduceOp::Max if next > so_far => next,
            ReduceOp::Min | ReduceOp::Max => so_far,
            _ => T::add(so_far, next),
        }
    }
}

/// Returns the residual after `sum` is added to it, and the RMSNorm of that, as
/// `docs/collectives.md` defines them.
pub(crate) fn normalise(
    dtype: DType,
    sum: &[u8],
    residual: &[u8],
    weight: &[u8],
    epsilon: f32,
) -> (Vec<u8>, Vec<u8>) {
    match dtype {
        DType::F16 => normalise_as::<f16>(sum, residual, weight, epsilon),
        DType::BF16 => normalise_as::<bf16>(sum, residual, weight, epsilon),
        _ => normalise_as::<f32>(sum, residual, weight, epsilon),
    }
}

fn normalise_as<T: Number<Wide = f32>>(
    sum: &[u8],
    residual: &[u8],
    weight: &[u8],
    epsilon: f32,
) -> (Vec<u8>, Vec<u8>) {
    let size = size_of::<T>();
    let read = |bytes: &[u8]| -> Vec<f32> {
        bytes.chunks(size).map(|item| bytemuck::pod_read_unaligned::<T>(item).widen()).collect()
    };
    let write = |values: &[f32]| {
        bytemuck::cast_slice(&Vec::from_iter(values.iter().map(|&x| T::finish(x, 1)))).to_vec()
    };
    let after =
        write(&Vec::from_iter(read(sum).into_iter().zip(read(residual)).map(|(a, b)| a + b)));
    let weights = read(weight);
    // Sums in a warp's order: `run` values at a time go to each of 32 columns in turn, and the
    // columns are then added in pairs.
    let deal = |values: Vec<f32>, run: usize| {
        let mut columns = [0f32; 32];
        values.iter().enumerate().for_each(|(i, x)| columns[i / run % 32] += x);
        for step in [16, 8, 4, 2, 1] {
            (0..step).for_each(|i| columns[i] += columns[i + step]);
        }
        columns[0]
    };
    let squares_of = |chunk: &[f32]| deal(chunk.iter().map(|x| x * x).collect(), 16 / size);
    let normalised = |row: &[f32]| {
        let squares = deal(row.chunks(1024 / size).map(squares_of).collect(), 1);
        let scale = 1.0 / (squares / row.len() as f32 + epsilon).sqrt();
        write(&Vec::from_iter(row.iter().zip(&weights).map(|(x, w)| x * scale * w)))
    };
    let mut output = after.clone();
    fill_chunks(&mut output, weight.len(), &|_, row| row.copy_from_slice(&normalised(&read(row))));
    (after, output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_of_the_inputs_that_the_ranks_get() {
        let (dtype, op, values) = (DType::F32, ReduceOp::Sum, Values::Random);
        let problem = Problem { seed: 3, num_ranks: 3, len: CHUNK + 5, dtype, op, values };
        let floats = |bytes: Vec<u8>| -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&b| f32::from_ne_bytes(b)).collect()
        };
        let [a, b, c] = [0, 1, 2].map(|rank| floats(problem.solve(rank).0));
        let result = floats(problem.solve(1).1);
        assert!((0..problem.len).all(|i| result[i] == a[i] + b[i] + c[i]));
        assert!(
            (0..problem.len).any(|i| result[i] != c[i] + b[i] + a[i]),
            "the order should matter"
        );
    }
}
