//! The all-gather and reduce-scatter benchmarks. A row's size is that of the whole tensor, as in
//! nccl-tests.

use elastic_buffer::{Along, DType, ReduceOp};

use super::arenas::{Arena, Memory, PERIOD};
use super::context::BenchContext;
use super::table::Row;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::data::random_bytes;
use crate::reference::reduce::Values;

impl BenchContext<'_> {
    pub(super) fn sharded(&self, gathers: bool) -> Result<()> {
        let profile = self.profile;
        for &dtype in &profile.dtypes {
            let solve = |values| match gathers {
                true => {
                    [random_bytes(profile.seed, PERIOD), random_bytes(profile.seed, PERIOD)].into()
                }
                false => self.problem(dtype, values).solve(self.rank()),
            };
            let data = [Values::predictable(self.topology), Values::SmallIntegers].map(solve);
            self.arenas.load(self.device, &data[0].0, &data[0].1)?;
            for memory in [Memory::Plain, Memory::Symmetric] {
                profile
                    .sizes
                    .iter()
                    .try_for_each(|&len| self.sharded_rows(gathers, (len, dtype), memory, &data))?;
            }
        }
        Ok(())
    }

    fn sharded_rows(
        &self,
        gathers: bool,
        (len, dtype): (usize, DType),
        memory: Memory,
        data: &[(Vec<u8>, Vec<u8>); 2],
    ) -> Result<()> {
        let (op, n) = (if gathers { "all_gather" } else { "reduce_scatter" }, self.num_ranks());
        let shard = len / n * dtype.size();
        let (bytes, (arena, baseline_arena)) = (n * shard, self.arenas.of(memory));
        let (count, start) = (self.count_for(bytes), self.rank() * shard);
        let name = |who: &dyn std::fmt::Display| {
            format!("{op} {bytes} {dtype} {memory:?} {who}").replace('_', "-").to_lowercase()
        };
        let tensors = |arena: Arena| {
            let rotation = arena.rotation(bytes, count + 1);
            (if gathers { rotation } else { rotation.writing(start, shard) }, count)
        };
        let own = |span: Span| span.part(start, shard);

        let baseline = self
            .baseline
            .zip(baseline_arena)
            .filter(|(baseline, _)| gathers || baseline.reduces(dtype));
        let baseline_us = baseline.map(|(baseline, arena)| {
            let op = |input, output| match gathers {
                true => baseline.all_gather(own(input), output),
                false => baseline.reduce_scatter(input, own(output), dtype),
            };
            self.with_run(name(&baseline.name()), tensors(arena), op, |run| match gathers {
                true => self.time_baseline(&run),
                false => self.time_baseline_sums(run, data),
            })
        });
        let baseline_us = baseline_us.transpose()?;

        for &algorithm in self.algorithms() {
            let run = |input: Span, output: Span| {
                let (input, output) =
                    if gathers { (own(input), output) } else { (input, own(output)) };
                let (input, output) = (&input.tensor(dtype), &mut output.tensor(dtype));
                Ok(with_backend!(self.buffer, |buffer, call| {
                    let (along, call) = (Along::flat(), call.algorithm(algorithm));
                    match gathers {
                        true => buffer.all_gather(input, output, along, call),
                        false => buffer.reduce_scatter(input, output, ReduceOp::Sum, along, call),
                    }
                })?)
            };
            let ours =
                self.with_run(name(&algorithm), tensors(arena), run, |run| self.measure(&run))?;
            self.add(Row {
                case: ours.method(op),
                bytes,
                dtype: Some(dtype.to_string()),
                memory,
                floor_us: self.floor_us(self.sharers, bytes + shard) / 2.0,
                bus_factor: (n - 1) as f64 / n as f64,
                baseline_us,
                ..ours.row(op, 0)
            });
        }
        Ok(())
    }
}
