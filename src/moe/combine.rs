//! Combine.

use super::launch::{Half, MoeCalls, check_alike};
use super::operands::{Checker, Operands, Part, address};
use super::routing::{Plan, Routing};
use crate::base::{DType, Error, Result};
use crate::device::TensorRef;
use crate::protocol::abi::{MoeMode, PIECE_BYTES};
use crate::protocol::{Kernel, MODEL_TYPES, MoeOp, RowFormat};
use crate::runtime::CallOptions;

const OPENER: Option<(Kernel, usize, bool)> = Some((Kernel::MoeOpenCombine, 1, true));

impl MoeCalls {
    /// Either half, or both. Only both together can read the peers' rows directly.
    pub fn combine(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        sides: [Option<&Operands<'_>>; 2],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let halves = || {
            let (plan, [input, output]) = (self.moe_plan(routing)?, sides);
            // Rows that need weighting or summing take a pass on their own rank anyway.
            let ready = output
                .and(input)
                .filter(|input| !input.has(Part::Weights) && routing.alignment.is_none());
            let zero_copy = ready.map(|input| self.zero_copy_offset(input)).transpose()?.flatten();
            let half = |side, receives| {
                self.combine_half(&plan, handle, (side, receives), zero_copy, options)
            };
            let send = input.map(|input| half(input, false)).transpose()?;
            let recv = output.map(|output| half(output, true)).transpose()?;
            check_alike(send.as_ref(), recv.as_ref()).map(|()| [send, recv])
        };
        self.run_halves(halves())
    }

    fn combine_half<'a>(
        &self,
        plan: &Plan,
        handle: &TensorRef<'_>,
        (side, receives): (&Operands<'_>, bool),
        zero_copy: Option<u64>,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let Routing { num_tokens, top_k, alignment, exact_sums, .. } = plan.routing;
        let (dtype, (row_bytes, _), carries) =
            (side.rows.raw.dtype, side.row_bytes()?, side.has(Part::Carried));
        if side.extra_bias {
            return Err(Error::invalid("combine takes at most two biases"));
        }
        // Rows that are read where they lie are not rounded on the way.
        let exact = exact_sums && zero_copy.is_none();
        let mut shared_mode = MoeMode::empty();
        shared_mode.set(MoeMode::EXACT, exact);
        shared_mode.set(MoeMode::CARRIES, carries);
        let data_bytes = if exact { 4 * side.hidden } else { row_bytes };
        let format = RowFormat { dtype, data_bytes, scale_bytes: 0, shared_mode, zero_copy };
        let mut half = self.half((MoeOp::Combine, receives), plan, handle, format, options)?;

        let least = if receives { num_tokens } else { 0 };
        let (args, mut check) =
            (&mut half.args, Checker::new(&self.runtime, side, half.call.capturing, least));
        let carried = if receives || alignment.is_none() { top_k } else { 1 };
        args.rows = check.rows(MODEL_TYPES)?;
        args.weights = address(check.per_row(Part::Weights, &[DType::F32], 1)?);
        args.carried = address(check.per_row(Part::Carried, &[DType::F32], carried)?);
        for (bias, part) in args.biases.iter_mut().zip([Part::Bias, Part::SecondBias]) {
            *bias = address(check.per_row(part, &[dtype], side.hidden)?);
        }
        (args.hidden, args.max_rows) = (side.hidden as u32, check.room as u32);
        args.element_bytes = dtype.size() as u32;
        let aligned =
            (args.rows | args.biases[0] | args.biases[1] | row_bytes as u64).is_multiple_of(16);
        half.set(MoeMode::ALIGNED, aligned);

        let items = side.hidden.div_ceil(PIECE_BYTES / 2) + usize::from(carries);
        let mover = match receives {
            true => Some((Kernel::MoeSum(dtype), num_tokens * items, false)),
            false if zero_copy.is_some() && !carries => None,
            false => {
                Some((Kernel::MoePush(dtype), check.room.min(plan.max_arrivals) * items, false))
            }
        };
        let small = if receives { Kernel::MoeCombineRecv } else { Kernel::MoeCombineSend };
        half.small = mover.map(|(_, items, _)| (small(dtype), items));
        let merges = !receives && half.args.mode.contains(MoeMode::HOST_SUMS);
        let merger = (Kernel::MoeMerge(dtype), plan.max_forwarded.unwrap_or(0) * items, false);
        half.kernels = [OPENER, mover, merges.then_some(merger)];
        Ok(half)
    }
}
