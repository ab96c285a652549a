//! The rows of barrier and all-reduce.

use elastic_buffer::{Algorithm, DType, ReduceOp};

use super::BenchContext;
use super::arenas::{Memory, PERIOD, Rotation};
use super::table::Row;
use super::timer::Run;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::Result;
use crate::reference::reduce::{Problem, Values};

impl<R: TestDevice> BenchContext<'_, R> {
    /// One period of the arenas' contents.
    pub(super) fn problem(&self, dtype: DType, values: Values) -> Problem {
        let (seed, num_ranks) = (self.bench.profile.seed, self.num_ranks());
        Problem { seed, num_ranks, len: PERIOD / dtype.size(), dtype, op: ReduceOp::Sum, values }
    }

    /// Does `then` with a run of `op` on the tensors in turn.
    pub(super) fn with_run<T>(
        &self,
        name: String,
        (tensors, count): (Rotation, usize),
        op: impl Fn(Span, Span) -> Result<()>,
        then: impl FnOnce(Run<'_>) -> Result<T>,
    ) -> Result<T> {
        let body =
            &|| self.back_to_back(count, |turn| op(tensors.input(turn), tensors.output(turn)));
        then(Run { name, body, intervals: 1, count, written: Some(tensors) })
    }

    /// The first time is eager, since a peer may connect or allocate then.
    pub(super) fn time_baseline(&self, run: &Run<'_>) -> Result<f64> {
        self.sample(run, None)?;
        Ok(self.time(run, self.capture(run)?.as_ref())?[0])
    }

    /// A peer sums in an order of its own, so it is checked on exact sums. `data` has the inputs
    /// and the results: random ones, which are loaded, and those.
    pub(super) fn time_baseline_sums(
        &self,
        run: Run<'_>,
        data: &[(Vec<u8>, Vec<u8>); 2],
    ) -> Result<f64> {
        let load =
            |(input, result): &(Vec<u8>, Vec<u8>)| self.arenas.load(self.device, input, result);
        load(&data[1])?;
        self.sample(&run, None)?;
        load(&data[0])?;
        self.time_baseline(&Run { written: None, ..run })
    }

    pub(super) fn algorithms(&self) -> &[Algorithm] {
        let chosen = &self.bench.profile.algos;
        if chosen.is_empty() { &[Algorithm::Auto] } else { chosen }
    }

    pub(super) fn barrier(&self) -> Result<()> {
        let count = self.count_for(0);
        let body = &|| self.back_to_back(count, |_| Ok(self.buffer.barrier(self.device.call())?));
        let ours = self.measure(&Run {
            name: "barrier".into(),
            body,
            intervals: 1,
            count,
            written: None,
        })?;
        self.add(Row::new("barrier", &ours, 0));
        Ok(())
    }

    pub(super) fn all_reduce(&self) -> Result<()> {
        let profile = &self.bench.profile;
        for &dtype in &profile.dtypes {
            // The oracle knows only the order of ranks.
            let ours = if self.topology.is_hierarchical() {
                Values::SmallIntegers
            } else {
                Values::Random
            };
            let data = [ours, Values::SmallIntegers]
                .map(|values| self.problem(dtype, values).solve(self.rank()));
            self.arenas.load(self.device, &data[0].0, &data[0].1)?;
            for memory in [Memory::Plain, Memory::Symmetric] {
                for &len in &profile.sizes {
                    let (bytes, (arena, baseline_arena)) =
                        (len * dtype.size(), self.arenas.of(memory));
                    let count = self.count_for(bytes);
                    let name = |who: &dyn std::fmt::Display| {
                        format!("all-reduce {bytes} {dtype} {memory:?} {who}").to_lowercase()
                    };

                    let mut baseline_us = None;
                    if let Some((baseline, arena)) = self
                        .baseline
                        .zip(baseline_arena)
                        .filter(|(baseline, _)| baseline.reduces(dtype))
                    {
                        let op = |input, output| baseline.all_reduce(input, output, dtype);
                        baseline_us = Some(self.with_run(
                            name(&baseline.name()),
                            (arena.rotation(bytes, count + 1), count),
                            op,
                            |run| self.time_baseline_sums(run, &data),
                        )?);
                    }

                    for &algorithm in self.algorithms() {
                        let call = self.device.call().algorithm(algorithm);
                        let op = |input: Span, output: Span| {
                            Ok(self.buffer.all_reduce(
                                &input.tensor(dtype),
                                &mut output.tensor(dtype),
                                ReduceOp::Sum,
                                call,
                            )?)
                        };
                        let ours = self.with_run(
                            name(&algorithm),
                            (arena.rotation(bytes, count + 1), count),
                            op,
                            |run| self.measure(&run),
                        )?;
                        let n = self.num_ranks() as f64;
                        self.add(Row {
                            case: ours.method("all_reduce"),
                            bytes,
                            dtype: Some(dtype.to_string()),
                            memory,
                            floor_us: self.floor_us(self.sharers, bytes),
                            bus_factor: 2.0 * (n - 1.0) / n,
                            baseline_us,
                            ..Row::new("all_reduce", &ours, 0)
                        });
                    }
                }
            }
        }
        Ok(())
    }
}
