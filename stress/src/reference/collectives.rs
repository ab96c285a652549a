//! The cases of the `collectives` suite, and their expected results.

use elastic_buffer::{Algorithm, DType, ReduceOp};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::data::{Rng, random_bytes, rng};
use super::reduce::{Problem, Values, normalise};
use crate::harness::names::Named;
use crate::harness::profile::Profile;

pub(crate) const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    RmsNorm,
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::AllGather,
        Self::ReduceScatter,
        Self::Broadcast,
        Self::Reduce,
        Self::AllToAll,
        Self::RmsNorm,
    ];

    pub fn name(self) -> &'static str {
        ["all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all", "all_reduce_rms_norm"]
            [self as usize]
    }
}

/// One collective call, which every rank draws alike. Errors print its `Debug` form.
#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub kind: Kind,
    pub dtype: DType,
    pub op: ReduceOp,
    pub algorithm: Algorithm,
    pub symmetric: bool,
    pub root: usize,
    /// The whole tensor is `outer` x the sum of `sizes` x `inner`. A norm has rows of `inner`.
    pub outer: usize,
    pub sizes: Vec<usize>,
    pub inner: usize,
}

/// One rank's tensors: what each holds before the call, if anything, and after it.
pub(crate) type Contents = Vec<(Option<Vec<u8>>, Vec<u8>)>;

/// A size from 1 to `most`, where every order of magnitude is equally likely.
fn any_size(most: usize, rng: &mut Rng) -> usize {
    let most = most.max(1) >> rng.random_range(0..=most.max(1).ilog2());
    if rng.random() { 1 << most.ilog2() } else { rng.random_range(1..=most) }
}

impl Case {
    /// Draws a case whose whole tensor has no more elements than one of the profile's sizes.
    pub fn draw(
        kind: Kind,
        profile: &Profile,
        algorithms: &[Algorithm],
        num_ranks: usize,
        rng: &mut Rng,
    ) -> Self {
        let len = *profile.sizes.choose(rng).unwrap_or(&0);
        let dtype = *profile.dtypes.choose(rng).unwrap_or(&DType::F32);
        let mut case = Self {
            kind,
            dtype,
            op: *profile.reduce_ops.choose(rng).unwrap_or(&ReduceOp::Sum),
            algorithm: *algorithms.choose(rng).unwrap_or(&Algorithm::Auto),
            symmetric: rng.random(),
            root: rng.random_range(0..num_ranks),
            outer: 1,
            sizes: vec![len],
            inner: 1,
        };
        let each = len / num_ranks;
        match kind {
            Kind::Broadcast | Kind::Reduce => return case,
            Kind::RmsNorm => {
                let inner = if rng.random() { profile.hidden } else { any_size(1 << 16, rng) };
                case.inner = inner.min(len).clamp(1, 1 << 16);
                case.sizes = vec![len / case.inner];
                case.op = ReduceOp::Sum;
                case.dtype = if DType::ALL[..3].contains(&dtype) { dtype } else { DType::BF16 };
                return case;
            }
            Kind::AllToAll => {}
            _ => {
                case.outer = if rng.random() { 1 } else { any_size(each, rng) };
                case.inner = any_size(each / case.outer, rng);
            }
        }
        let size = each / case.outer / case.inner;
        let uneven = rng.random_ratio(1, 3);
        let draw = |_| {
            if uneven {
                rng.random_range(0..=size) * usize::from(rng.random_ratio(7, 8))
            } else {
                size
            }
        };
        case.sizes = (0..num_ranks).map(draw).collect();
        case
    }

    pub fn is_even(&self) -> bool {
        self.sizes.iter().all(|&size| size == self.sizes[0])
    }

    /// The elements that an all-to-all sends from one rank to another.
    pub fn between(&self, from: usize, to: usize) -> usize {
        self.sizes[(2 * from + to) % self.sizes.len()]
    }

    fn shard(&self, whole: &[u8], rank: usize) -> Vec<u8> {
        let bytes = |sizes: &[usize]| sizes.iter().sum::<usize>() * self.inner * self.dtype.size();
        let run = bytes(&self.sizes[..rank])..bytes(&self.sizes[..=rank]);
        whole.chunks(bytes(&self.sizes).max(1)).flat_map(|row| &row[run.clone()]).copied().collect()
    }

    /// The contents of `rank`'s tensors: the input, then the output unless the call is in place,
    /// and for a norm the residual and the weight.
    pub fn solve(&self, seed: u64, values: Values, rank: usize, num_ranks: usize) -> Contents {
        let Self { dtype, op, .. } = *self;
        let len = self.outer * self.sizes.iter().sum::<usize>() * self.inner;
        let problem = |seed, num_ranks, len| Problem { seed, num_ranks, len, dtype, op, values };
        let noise = |salt: usize, len: usize| {
            random_bytes(rng(seed, "noise", salt as u64).random(), len * dtype.size())
        };
        let kept = |bytes: Vec<u8>| (Some(bytes.clone()), bytes);
        match self.kind {
            Kind::AllGather => {
                let whole = noise(0, len);
                vec![kept(self.shard(&whole, rank)), (None, whole)]
            }
            Kind::ReduceScatter => {
                let (input, result) = problem(seed, num_ranks, len).solve(rank);
                vec![kept(input), (None, self.shard(&result, rank))]
            }
            Kind::Broadcast => vec![(Some(noise(rank, len)), noise(self.root, len))],
            Kind::Reduce => {
                let (input, result) = problem(seed, num_ranks, len).solve(rank);
                vec![if rank == self.root { (Some(input), result) } else { kept(input) }]
            }
            Kind::AllToAll => {
                let part = |from, to| noise(from * num_ranks + to, self.between(from, to));
                let sent = (0..num_ranks).flat_map(|to| part(rank, to)).collect();
                vec![kept(sent), (None, (0..num_ranks).flat_map(|from| part(from, rank)).collect())]
            }
            Kind::RmsNorm => {
                let (input, sum) = problem(seed, num_ranks, len).solve(rank);
                let own = |salt: u64, len| {
                    problem(rng(seed, "own", 2 * rank as u64 + salt).random(), 1, len).solve(0).0
                };
                let (residual, weight) = (own(0, len), own(1, self.inner));
                let (after, output) = normalise(dtype, &sum, &residual, &weight, EPSILON);
                vec![kept(input), (None, output), (Some(residual), after), kept(weight)]
            }
        }
    }
}
