//! The `all-reduce` suite: every type, reduction, algorithm and size of the profile, on two kinds
//! of values, compared bit for bit with the reference.
//!
//! A case is four calls: on plain and on symmetric tensors, out of place and in place. It runs
//! eagerly and then as a graph, with new inputs each time. Ranks differ in alignment and SM budget.

use elastic_buffer::{Algorithm, DType, ReduceOp};
use rand::RngExt;

use crate::harness::buffer::Allocation;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;
use crate::reference::data::{Rng, rng};
use crate::reference::reduce::{Problem, Values};
use crate::stress::session::{Prepared, Session};

const CALLS: [&str; 4] = [
    "plain tensors",
    "a plain tensor in place",
    "symmetric tensors",
    "a symmetric tensor in place",
];
/// A call's data starts in the pool at a multiple of 16 bytes below this.
const SLACK: usize = 1 << 14;
const LATE_CYCLES: u64 = 100_000;

fn max_bytes(profile: &Profile) -> usize {
    profile.max_size() * profile.dtypes.iter().map(|dtype| dtype.size()).max().unwrap_or(0)
}

fn tensor_bytes(profile: &Profile) -> usize {
    max_bytes(profile).next_multiple_of(256) + Span::MARGIN
}

pub(super) fn heap_bytes(profile: &Profile) -> usize {
    3 * tensor_bytes(profile)
}

struct Suite<'s> {
    session: &'s Session<'s>,
    algorithms: Vec<Algorithm>,
    inputs: Span,
    results: Span,
    /// `plain` and `symmetric` each hold an input, an output and a tensor for calls in place.
    plain: Span,
    symmetric: Allocation,
}

struct Case {
    algorithm: Algorithm,
    len: usize,
    num_sms: usize,
    /// The input and the output of each call.
    tensors: [(Span, Span); 4],
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let Session { device, profile, .. } = *session;
    let algorithms = session.algorithms();
    let symmetric = session.buffer.alloc(heap_bytes(profile))?;
    let pool = || device.alloc(max_bytes(profile) + SLACK);
    let plain = device.alloc(heap_bytes(profile))?;
    let suite = Suite { session, algorithms, inputs: pool()?, results: pool()?, plain, symmetric };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    fn round(&self, seed: u64) -> Result<()> {
        let (profile, num_ranks) = (self.session.profile, self.session.num_ranks());
        let seeds = &mut rng(seed, "all-reduce", 0);
        for &dtype in &profile.dtypes {
            for &op in &profile.reduce_ops {
                for values in [Values::SmallIntegers, Values::Random] {
                    let len = profile.max_size() + SLACK / dtype.size();
                    self.solve(&Problem {
                        seed: seeds.random(),
                        num_ranks,
                        len,
                        dtype,
                        op,
                        values,
                    })?;
                }
            }
        }
        Ok(())
    }

    fn solve(&self, problem: &Problem) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        let (input, result) = problem.solve(self.session.rank());
        device.upload(self.inputs, &input)?;
        device.upload(self.results, &result)?;

        let (shared, own) = (
            &mut rng(problem.seed, "shared", 0),
            &mut rng(problem.seed, "own", self.session.rank() as u64),
        );
        let mut cases = Vec::new();
        // The reference sums in rank order, so hierarchical sums are tested only on values whose
        // order does not matter. Along rails, an average of floats rounds even those.
        let is_checkable = |&&algorithm: &&Algorithm| {
            let Topology { rounds_partial_sums, sums_along_rails, .. } = *self.session.topology;
            let rounds_shares = sums_along_rails && problem.op == ReduceOp::Avg;
            algorithm != Algorithm::Auto
                || !rounds_partial_sums
                || (problem.ignores_order() && !(rounds_shares && problem.dtype.is_float()))
        };
        // Sizes change from each case to the next.
        for &algorithm in self.algorithms.iter().filter(is_checkable) {
            for &len in &profile.sizes {
                let case = self.draw_case(algorithm, len, problem.dtype, shared, own);
                let graph = if profile.graphs {
                    device.capture(&|| self.reduce(problem, &case))?
                } else {
                    None
                };
                cases.push((case, graph));
            }
        }
        self.session.sync()?;

        let runs = 1 + profile.num_replays;
        for (index, (case, graph)) in cases.iter().enumerate() {
            for run in 0..runs {
                let offsets = [(); 4].map(|()| 16 * shared.random_range(0..SLACK / 16));
                for (&(input, output), offset) in case.tensors.iter().zip(offsets) {
                    if output.pointer() != input.pointer() {
                        device.fill(output, None)?;
                    }
                    device.fill(input, Some(self.inputs.part(offset, input.bytes)))?;
                }
                if own.random_ratio(1, 16) {
                    device.sleep(LATE_CYCLES)?;
                }
                device
                    .replay(graph.as_ref().filter(|_| run > 0), &|| self.reduce(problem, case))?;
                for (call, (&(_, output), offset)) in case.tensors.iter().zip(offsets).enumerate() {
                    self.session.check(
                        output,
                        self.results.part(offset, output.bytes),
                        (index * runs + run) * 4 + call,
                    )?;
                }
            }
        }
        self.session.count("all_reduce", cases.len() * runs * 4);
        self.session.finish_checks(&|id| {
            let Problem { dtype, op, values, .. } = problem;
            let Case { algorithm, len, .. } = cases[id / 4 / runs].0;
            let (tensors, run) = (CALLS[id % 4], id / 4 % runs);
            format!("all_reduce ({op} of {len} {dtype} by {algorithm}, {tensors}, {values:?} values, run {run})")
        })
    }

    fn draw_case(
        &self,
        algorithm: Algorithm,
        len: usize,
        dtype: DType,
        shared: &mut Rng,
        own: &mut Rng,
    ) -> Case {
        let stride = tensor_bytes(self.session.profile);
        // The slowest rank sets the pace. The odds of a misaligned tensor or a small SM budget fall
        // with the number of ranks, so that many cases have no slow rank.
        let n = self.session.num_ranks() as u32;
        let tensors = |memory: Span, rng: &mut Rng, one_in: u32| {
            [0, 1, 2].map(|index| {
                let skew = if rng.random_ratio(1, one_in) { dtype.size() } else { 0 };
                memory.part(index * stride, stride).guarded(skew, len * dtype.size())
            })
        };
        // Symmetric tensors must have the same offset on all ranks.
        let ([a, b, c], [x, y, z]) =
            (tensors(self.plain, own, 4 * n), tensors(self.symmetric.span(), shared, 8));
        let most = self.session.buffer.num_sms();
        let num_sms = if own.random_ratio(1, 2 * n) { own.random_range(1..=most) } else { most };
        Case { algorithm, len, num_sms, tensors: [(a, b), (c, c), (x, y), (z, z)] }
    }

    fn reduce(&self, problem: &Problem, case: &Case) -> Result<()> {
        for (input, output) in case.tensors {
            let (input, output) = (&input.tensor(problem.dtype), &mut output.tensor(problem.dtype));
            with_backend!(self.session.buffer, |buffer, call| {
                let call = call.algorithm(case.algorithm).num_sms(case.num_sms);
                buffer.all_reduce(input, output, problem.op, call)
            })?;
        }
        Ok(())
    }
}
