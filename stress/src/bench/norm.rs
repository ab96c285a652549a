//! The benchmark of all-reduce fused with RMSNorm. Its baseline is our own all-reduce, followed by
//! a norm kernel that has the whole GPU.

use elastic_buffer::{DType, ReduceOp, RmsNorm};

use super::arenas::Memory;
use super::context::BenchContext;
use super::table::Row;
use super::timer::Run;
use crate::harness::device::{MAX_NORM_BYTES, Span};
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::reference::collectives::EPSILON;
use crate::reference::reduce::{Problem, Values, normalise};

const OP: &str = "all_reduce_rms_norm";
const DTYPE: DType = DType::BF16;
const TOKENS: [usize; 7] = [1, 4, 16, 32, 64, 128, 512];
/// The arenas' contents repeat after this many rows, which is a multiple of no tensor's rows.
const PERIOD_ROWS: usize = 67;

/// The hidden size is rounded up, so that every tensor of an arena starts on a row.
fn row_bytes(profile: &Profile) -> usize {
    (profile.hidden.clamp(1, 1 << 16) * DTYPE.size()).next_multiple_of(256)
}

pub(super) fn tensor_bytes(profile: &Profile) -> usize {
    TOKENS[TOKENS.len() - 1] * row_bytes(profile)
}

impl BenchContext<'_> {
    pub(super) fn rms_norm(&self) -> Result<()> {
        let (device, row_bytes) = (self.device, row_bytes(self.profile));
        let (residuals, weight) =
            (device.alloc(self.arenas.expected.bytes)?, device.alloc(row_bytes)?);
        let problem = |values, rows: usize| Problem {
            len: rows * row_bytes / DTYPE.size(),
            ..self.problem(DTYPE, values)
        };
        let weights = problem(Values::Random, 1).solve(0).0;
        device.upload(weight, &weights)?;
        // Each residual starts as the rank's input.
        let data = [Values::predictable(self.topology), Values::SmallIntegers].map(|values| {
            let (input, sum) = problem(values, PERIOD_ROWS).solve(self.rank());
            let output = normalise(DTYPE, &sum, &input, &weights, EPSILON).1;
            (input, output)
        });
        self.arenas.load(device, &data[0].0, &data[0].1)?;
        self.sync.barrier()?;

        for (memory, tokens) in [Memory::Plain, Memory::Symmetric]
            .into_iter()
            .flat_map(|memory| TOKENS.map(|tokens| (memory, tokens)))
        {
            let (bytes, arena) = (tokens * row_bytes, self.arenas.of(memory).0);
            // No residual may be used twice.
            let count = self.count_for(bytes).min(residuals.bytes / bytes - 1);
            let tensors = arena.rotation(bytes, count + 1).restoring(residuals);
            let name = format!("rms-norm {tokens} {memory:?}").to_lowercase();
            let spans = |turn: usize| {
                [
                    tensors.input(turn),
                    tensors.output(turn),
                    residuals.part(turn * bytes, bytes),
                    weight,
                ]
            };
            let time = |fused: bool, then: &mut dyn FnMut(Run<'_>) -> Result<()>| {
                let body = &|| self.back_to_back(count, |turn| self.normalise(fused, spans(turn)));
                then(Run { name: name.clone(), body, intervals: 1, count, written: Some(tensors) })
            };
            let mut baseline_us = None;
            if device.raw_streams().is_some() && row_bytes <= MAX_NORM_BYTES {
                time(false, &mut |run| {
                    self.time_baseline_sums(run, &data).map(|us| baseline_us = Some(us))
                })?;
            }
            time(true, &mut |run| {
                let ours = self.measure(&run)?;
                self.add(Row {
                    case: ours.method(OP),
                    bytes,
                    dtype: Some(DTYPE.to_string()),
                    memory,
                    num_tokens: Some(tokens),
                    floor_us: self.floor_us(self.sharers, 2 * bytes),
                    baseline: baseline_us.map(|_| "unfused".into()),
                    baseline_us,
                    ..ours.row(OP, 0)
                });
                Ok(())
            })?;
        }
        Ok(())
    }

    fn normalise(&self, fused: bool, spans: [Span; 4]) -> Result<()> {
        let [input, mut output, mut residual, weight] = spans.map(|span| span.tensor(DTYPE));
        if fused {
            return Ok(with_backend!(self.buffer, |buffer, call| {
                let norm = RmsNorm::new(&mut residual, &weight, EPSILON);
                buffer.all_reduce_rms_norm(&input, &mut output, norm, call)
            })?);
        }
        with_backend!(self.buffer, |buffer, call| buffer.all_reduce(
            &input,
            &mut output,
            ReduceOp::Sum,
            call
        ))?;
        self.device.add_and_normalize(spans[1], spans[2], spans[3], EPSILON)
    }
}
