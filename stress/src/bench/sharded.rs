//! The rows of all-gather and reduce-scatter. A row's size is the whole tensor's, as in nccl-tests.

use elastic_buffer::{Along, DType, ReduceOp};

use super::Lab;
use super::arenas::{Memory, PERIOD};
use super::table::Row;
use crate::harness::device::{Rig, Span};
use crate::harness::error::Result;
use crate::reference::reduce::{Values, random_bytes};

impl<R: Rig> Lab<'_, R> {
    pub(super) fn shares(&self, gathers: bool) -> Result<()> {
        let profile = &self.bench.profile;
        for &dtype in &profile.dtypes {
            let solve = |values| match gathers {
                true => {
                    [random_bytes(profile.seed, PERIOD), random_bytes(profile.seed, PERIOD)].into()
                }
                false => self.problem(dtype, values).solve(self.rank()),
            };
            let data = [Values::Random, Values::SmallIntegers].map(solve);
            self.arenas.load(self.rig, &data[0].0, &data[0].1)?;
            for memory in [Memory::Plain, Memory::Symmetric] {
                profile
                    .sizes
                    .iter()
                    .try_for_each(|&len| self.share_rows(gathers, (len, dtype), memory, &data))?;
            }
        }
        Ok(())
    }

    fn share_rows(
        &self,
        gathers: bool,
        (len, dtype): (usize, DType),
        memory: Memory,
        data: &[(Vec<u8>, Vec<u8>); 2],
    ) -> Result<()> {
        let (op, n) = (if gathers { "all_gather" } else { "reduce_scatter" }, self.num_ranks());
        let share = len / n * dtype.size();
        let (bytes, (arena, peers_arena)) = (n * share, self.arenas.of(memory));
        let (count, start) = (self.count_for(bytes), self.rank() * share);
        let name = |who: &dyn std::fmt::Display| {
            format!("{op} {bytes} {dtype} {memory:?} {who}").replace('_', "-").to_lowercase()
        };
        let tensors = |arena: super::arenas::Arena| {
            let rotation = arena.rotation(bytes, count + 1);
            (if gathers { rotation } else { rotation.writing(start, share) }, count)
        };
        let own = |span: Span| span.part(start, share);

        let peer = self.peer.zip(peers_arena).filter(|(peer, _)| gathers || peer.reduces(dtype));
        let peer_us = peer.map(|(peer, arena)| {
            let op = |input, output| match gathers {
                true => peer.all_gather(own(input), output),
                false => peer.reduce_scatter(input, own(output), dtype),
            };
            self.with_run(name(&peer.name()), tensors(arena), op, |run| match gathers {
                true => self.time_peer(&run),
                false => self.time_peers_sums(run, data),
            })
        });
        let peer_us = peer_us.transpose()?;

        for &algorithm in self.algorithms() {
            let (buffer, call, along) =
                (self.buffer, self.rig.call().algorithm(algorithm), Along::flat());
            let run = |input: Span, output: Span| {
                Ok(match gathers {
                    true => buffer.all_gather(
                        &own(input).tensor(dtype),
                        &mut output.tensor(dtype),
                        along,
                        call,
                    ),
                    false => buffer.reduce_scatter(
                        &input.tensor(dtype),
                        &mut own(output).tensor(dtype),
                        ReduceOp::Sum,
                        along,
                        call,
                    ),
                }?)
            };
            let ours =
                self.with_run(name(&algorithm), tensors(arena), run, |run| self.measure(&run))?;
            self.add(Row {
                case: ours.method(op),
                bytes,
                dtype: Some(dtype.to_string()),
                memory,
                floor_us: self.floor_us(self.sharers, bytes + share) / 2.0,
                bus_factor: (n - 1) as f64 / n as f64,
                peer_us,
                ..Row::new(op, &ours, 0)
            });
        }
        Ok(())
    }
}
