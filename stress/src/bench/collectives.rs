//! The barrier and all-reduce benchmarks.

use elastic_buffer::ReduceOp;

use super::arenas::Memory;
use super::context::BenchContext;
use super::table::Row;
use super::timer::Run;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::reduce::Values;

impl BenchContext<'_> {
    pub(super) fn barrier(&self) -> Result<()> {
        let count = self.count_for(0);
        let body = &|| self.back_to_back(count, |_| Ok(self.buffer.barrier()?));
        let ours = self.measure(&Run {
            name: "barrier".into(),
            body,
            intervals: 1,
            count,
            written: None,
        })?;
        self.add(ours.row("barrier", 0));
        Ok(())
    }

    pub(super) fn all_reduce(&self) -> Result<()> {
        let profile = self.profile;
        for &dtype in &profile.dtypes {
            // The reference sums only in rank order, so hierarchical sums need exact values.
            let ours = if self.topology.rounds_partial_sums {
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
                        let op = |input: Span, output: Span| {
                            let (input, output) = (&input.tensor(dtype), &mut output.tensor(dtype));
                            Ok(with_backend!(self.buffer, |buffer, call| buffer.all_reduce(
                                input,
                                output,
                                ReduceOp::Sum,
                                call.algorithm(algorithm)
                            ))?)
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
                            ..ours.row("all_reduce", 0)
                        });
                    }
                }
            }
        }
        Ok(())
    }
}
