//! The pipeline benchmark: a ring step by the pipeline and by a batch, and then sends and receives timed separately.

use std::ops::Range;

use elastic_buffer::{Batch, DType};

use super::arenas::Memory;
use super::context::BenchContext;
use super::table::Row;
use super::timer::Run;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::reduce::Values;

const MAX_INFLIGHT: usize = 3;
/// What the manual recommends for `Builder::messages`.
pub(super) const WINDOWS_BYTES: usize = 32 << 20;

/// What lies between the sends and the receives.
#[derive(Clone, Copy, PartialEq)]
enum Gap {
    /// A barrier, and only rank 0 sends, so each operation has the device to itself.
    Alone,
    /// A sleep, which hides the transfer.
    Hidden,
    /// Nothing.
    Exposed,
}

impl BenchContext<'_> {
    pub(super) fn pipeline(&self) -> Result<()> {
        let profile = self.profile;
        for &dtype in &profile.dtypes {
            let input = |rank| self.problem(dtype, Values::Random).solve(rank).0;
            self.arenas.load(self.device, &input(self.rank()), &input(self.neighbours().1))?;
            let sizes: Vec<_> =
                profile.message_lens().iter().map(|len| len * dtype.size()).collect();
            for memory in [Memory::Plain, Memory::Symmetric] {
                sizes.iter().try_for_each(|&bytes| self.ring_step(bytes, dtype, memory))?;
            }
            let max_inflight = profile.num_max_inflight_tensors;
            for &bytes in &sizes {
                self.halves(bytes, dtype, max_inflight.min(self.count_for(bytes)), Gap::Alone)?;
                for count in 1..=max_inflight.min(MAX_INFLIGHT) {
                    self.halves(bytes, dtype, count, Gap::Hidden)?;
                    self.halves(bytes, dtype, count, Gap::Exposed)?;
                }
            }
        }
        Ok(())
    }

    fn ring_step(&self, bytes: usize, dtype: DType, memory: Memory) -> Result<()> {
        let ((next, previous), (arena, baseline_arena)) =
            (self.neighbours(), self.arenas.of(memory));
        let (count, name) =
            (self.count_for(bytes), format!("ring {bytes} {dtype} {memory:?}").to_lowercase());
        let baseline_us = self.baseline.zip(baseline_arena).map(|(baseline, arena)| {
            let op = |input, output| baseline.send_recv(input, next, output, previous);
            let name = format!("{name} {}", baseline.name());
            self.with_run(name, (arena.rotation(bytes, count + 1), count), op, |run| {
                self.time_baseline(&run)
            })
        });
        let baseline_us = baseline_us.transpose()?;
        let op = |input: Span, output: Span| {
            Ok(self.buffer.send_recv(
                &input.tensor(dtype),
                next,
                &mut output.tensor(dtype),
                previous,
            )?)
        };
        let batch_op = |input: Span, output: Span| {
            let (input, mut output) = (input.tensor(dtype), output.tensor(dtype));
            with_backend!(self.buffer, |buffer, call| {
                let mut batch = Batch::new();
                batch.send(&input, next).recv(&mut output, previous);
                Ok(buffer.send_recv_batch(batch, call)?)
            })
        };
        let ways = [
            ("ring_step", "pp_send", name.clone(), &op as &dyn Fn(Span, Span) -> Result<()>),
            ("batch_ring_step", "send", format!("batch {name}"), &batch_op),
        ];
        for (row_name, send, name, op) in ways {
            let tensors = (arena.rotation(bytes, count + 1), count);
            let ours = self.with_run(name, tensors, op, |run| self.measure(&run))?;
            self.add(Row {
                op: row_name,
                case: ours.arg(send, "Through").as_str().unwrap_or("?").into(),
                bytes,
                dtype: Some(dtype.to_string()),
                memory,
                floor_us: self.floor_us(self.sharers, 2 * bytes),
                baseline_us,
                ..ours.row(send, 0)
            });
        }
        Ok(())
    }

    fn halves(&self, bytes: usize, dtype: DType, count: usize, gap: Gap) -> Result<()> {
        let BenchContext { device, buffer, .. } = *self;
        let ((next, previous), tensors) =
            (self.neighbours(), self.arenas.plain.rotation(bytes, 2 * count));
        let [sends, receives] =
            [self.rank(), previous].map(|sender| gap != Gap::Alone || sender == 0);
        let round = |turns: Range<usize>| {
            buffer.barrier()?;
            device.stamp(0)?;
            for turn in turns.clone().filter(|_| sends) {
                buffer.pp_send(&tensors.input(turn).tensor(dtype), next)?;
            }
            device.stamp(1)?;
            match gap {
                Gap::Alone => buffer.barrier()?,
                Gap::Hidden => device.sleep(self.profile.num_sleep_cycles)?,
                Gap::Exposed => {}
            }
            device.stamp(2)?;
            for turn in turns.clone().filter(|_| receives) {
                buffer.pp_recv(&mut tensors.output(turn).tensor(dtype), previous)?;
            }
            device.stamp(3)
        };
        // The first round only brings the code into the caches, and its stamps are overwritten.
        let body = &|| round(0..count).and_then(|()| round(count..2 * count));
        let (case, ranks) = match gap {
            Gap::Alone => ("alone".into(), 1),
            Gap::Hidden => (format!("{count} in flight, hidden"), self.sharers),
            Gap::Exposed => (format!("{count} in flight, exposed"), self.sharers),
        };
        let (name, written) = (format!("pp {bytes} {dtype} {case}"), receives.then_some(tensors));
        let ours = self.measure(&Run { name, body, intervals: 2, count, written })?;
        for (interval, op) in ["pp_send", "pp_recv"].into_iter().enumerate() {
            let (case, dtype, floor_us) =
                (case.clone(), Some(dtype.to_string()), self.floor_us(ranks, bytes));
            self.add(Row { case, bytes, dtype, floor_us, ..ours.row(op, interval) });
        }
        Ok(())
    }
}
