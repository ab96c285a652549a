//! Combine: the arguments and the kernels of its two halves.

use super::launch::{Half, Handle, MoeCalls, check_same_format};
use super::operands::{Checker, Operand, Operands, address};
use super::routing::{Plan, Routing};
use crate::base::{DType, Error, Result};
use crate::device::TensorRef;
use crate::protocol::abi::{MoeMode, PIECE_BYTES};
use crate::protocol::{Kernel, MODEL_TYPES, MoeOp, RowFormat};
use crate::runtime::CallOptions;

const OPEN_KERNEL: Option<(Kernel, usize, bool)> = Some((Kernel::MoeOpenCombine, 1, true));

impl MoeCalls {
    /// Runs the send half, the receive half or both, as `operands` has an input and an output. Only
    /// both together can be zero-copy.
    pub fn combine(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        operands: [Option<&Operands<'_>>; 2],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let halves = || {
            let (plan, [input, output]) = (self.moe_plan(routing)?, operands);
            // Rows that need weighting or summing take a pass on their own rank anyway.
            let sendable_as_is = output
                .and(input)
                .filter(|input| !input.has(Operand::Weights) && routing.alignment.is_none())
                .filter(|_| !self.is_slow_to_read);
            let zero_copy =
                sendable_as_is.map(|input| self.zero_copy_offset(input)).transpose()?.flatten();
            let half = |handle: Handle<'_>, operands, receives| {
                self.combine_half(&plan, handle, (operands, receives), zero_copy, options)
            };
            let handle = Handle::Unchecked(handle);
            let send = input.map(|input| half(handle, input, false)).transpose()?;
            let handle = handle.after(send.as_ref());
            let recv = output.map(|output| half(handle, output, true)).transpose()?;
            check_same_format(send.as_ref(), recv.as_ref()).map(|()| [send, recv])
        };
        self.run_halves(halves())
    }

    fn combine_half<'a>(
        &self,
        plan: &Plan,
        handle: Handle<'_>,
        (operands, receives): (&Operands<'_>, bool),
        zero_copy: Option<u64>,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let Routing { num_tokens, top_k, alignment, exact_sums, .. } = plan.routing;
        let (dtype, (row_bytes, _), carries) =
            (operands.rows.raw.dtype, operands.row_bytes()?, operands.has(Operand::Carried));
        if operands.extra_bias {
            return Err(Error::invalid("combine takes at most two biases"));
        }
        // Zero-copy rows are not rounded on the way, so they need no exact sums.
        let exact = exact_sums && zero_copy.is_none();
        let mut shared_mode = MoeMode::empty();
        shared_mode.set(MoeMode::EXACT, exact);
        shared_mode.set(MoeMode::CARRIES, carries);
        let data_bytes = if exact { 4 * operands.hidden } else { row_bytes };
        let format = RowFormat { dtype, data_bytes, scale_bytes: 0, shared_mode, zero_copy };
        let mut half = self.half((MoeOp::Combine, receives), plan, handle, format, options)?;

        let min_rows = if receives { num_tokens } else { 0 };
        let (args, mut check) =
            (&mut half.args, Checker::new(&self.runtime, operands, half.call.capturing, min_rows));
        let carried = if receives || alignment.is_none() { top_k } else { 1 };
        args.rows = check.rows(MODEL_TYPES)?;
        args.weights = address(check.per_row(Operand::Weights, &[DType::F32], 1)?);
        args.carried = address(check.per_row(Operand::Carried, &[DType::F32], carried)?);
        for (bias, operand) in args.biases.iter_mut().zip([Operand::Bias, Operand::SecondBias]) {
            *bias = address(check.per_row(operand, &[dtype], operands.hidden)?);
        }
        (args.hidden, args.max_rows) = (operands.hidden as u32, check.max_rows as u32);
        args.element_bytes = dtype.size() as u32;
        let aligned =
            (args.rows | args.biases[0] | args.biases[1] | row_bytes as u64).is_multiple_of(16);
        half.set(MoeMode::ALIGNED, aligned);

        let items = operands.hidden.div_ceil(PIECE_BYTES / 2) + usize::from(carries);
        let row_kernel = match receives {
            true => Some((Kernel::MoeSum(dtype), num_tokens * items, false)),
            false if zero_copy.is_some() && !carries => None,
            false => {
                Some((Kernel::MoePush(dtype), check.max_rows.min(plan.max_arrivals) * items, false))
            }
        };
        half.whole_kernel = Some(Kernel::MoeCombine(dtype));
        half.items = row_kernel.map_or(0, |(_, items, _)| items);
        let merges = !receives && half.args.mode.contains(MoeMode::HOST_SUMS);
        let merge_kernel =
            (Kernel::MoeMerge(dtype), plan.max_forwarded.unwrap_or(0) * items, false);
        half.kernels = [OPEN_KERNEL, row_kernel, merges.then_some(merge_kernel)];
        Ok(half)
    }
}
