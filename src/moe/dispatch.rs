//! Dispatch: the arguments and the kernels of its two halves, and the read of its counts.

use super::launch::{Half, Handle, MoeCalls, SMALL_BATCH_ENTRIES, check_same_format};
use super::operands::{Checker, Operand, Operands, address};
use super::routing::{Counts, MAX_ALIGNMENT, Plan, Routing};
use crate::base::{DType, Error, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::{MoeMode, PIECE_BYTES};
use crate::protocol::{Kernel, MoeOp, RowFormat};
use crate::runtime::{CallOptions, tensor_checks};

const SCALE_GROUP: usize = 128;
const WORDS: &[DType] = &[DType::I32, DType::U32];
/// The threads of a coop on a GPU. On the host back end the number of coops does not matter.
const COOP_THREADS: usize = 32;

/// The format in which rows travel: as they are, or quantised to fp8.
fn format_of(operands: &Operands<'_>, zero_copy: Option<u64>) -> Result<RowFormat> {
    let (dtype, (data_bytes, scale_bytes)) = (operands.rows.raw.dtype, operands.row_bytes()?);
    let plain =
        RowFormat { dtype, data_bytes, scale_bytes, shared_mode: MoeMode::empty(), zero_copy };
    if operands.quantize.is_none() {
        return Ok(plain);
    }
    if dtype != DType::BF16
        || !operands.hidden.is_multiple_of(SCALE_GROUP)
        || !operands.rows.raw.address.is_multiple_of(16)
        || scale_bytes != 0
    {
        return Err(Error::invalid(format!(
            "quantising needs bf16 rows without scales, aligned to 16 bytes, with a multiple of {SCALE_GROUP} values"
        )));
    }
    Ok(RowFormat {
        dtype: DType::F8E4M3,
        data_bytes: operands.hidden,
        scale_bytes: operands.hidden / SCALE_GROUP * 4,
        ..plain
    })
}

impl MoeCalls {
    /// Runs the send half, the receive half or both, as `operands` has an input and an output. Only
    /// both together can be zero-copy.
    pub fn dispatch(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        operands: [Option<&Operands<'_>>; 2],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let halves = || {
            let (plan, [input, output]) = (self.moe_plan(routing)?, operands);
            let zero_copy = input
                .and(output)
                .map(|output| self.zero_copy_offset(output))
                .transpose()?
                .flatten();
            let handle = Handle::Unchecked(handle);
            let mut send = input
                .map(|input| self.dispatch_send(&plan, handle, input, zero_copy, options))
                .transpose()?;
            let handle = handle.after(send.as_ref());
            let recv = output
                .map(|output| self.dispatch_recv(&plan, handle, output, zero_copy, options))
                .transpose()?;
            if let Some((send, recv)) = send.as_mut().zip(recv.as_ref()) {
                send.args.max_rows = recv.args.max_rows;
            }
            check_same_format(send.as_ref(), recv.as_ref()).map(|()| [send, recv])
        };
        self.run_halves(halves())
    }

    fn dispatch_send<'a>(
        &self,
        plan: &Plan,
        handle: Handle<'_>,
        input: &Operands<'_>,
        zero_copy: Option<u64>,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let Routing { num_tokens, num_experts, top_k, .. } = plan.routing;
        let (format, (row_bytes, _)) = (format_of(input, zero_copy)?, input.row_bytes()?);
        let mut half = self.half((MoeOp::Dispatch, false), plan, handle, format, options)?;
        let (args, mut check) =
            (&mut half.args, Checker::new(&self.runtime, input, half.call.capturing, num_tokens));
        args.rows = check.rows(DType::ALL)?;
        args.weights = address(check.per_row(Operand::Weights, &[DType::F32], top_k)?);
        args.placement = address(check.fixed(Operand::Placement, WORDS, num_experts)?);
        check.ids(top_k, args)?;
        check.scales(args)?;
        // `KeptIds` receives a copy of the top-k ids, in their type. A dispatch without ids has
        // none to copy: it *replays*, which means that it reuses the routing in its handle.
        let id_type = input.optional[Operand::Ids as usize].as_ref().map(|ids| ids.raw.dtype);
        if input.has(Operand::KeptIds) && id_type.is_none() {
            return Err(Error::invalid("a dispatch that replays its handle has no ids to keep"));
        }
        args.kept_ids = address(check.per_row(Operand::KeptIds, id_type.as_slice(), top_k)?);
        let (replays, num_physical_experts) =
            (!input.has(Operand::Ids), plan.num_ranks * plan.experts_per_rank);
        if !replays && !input.has(Operand::Placement) && num_experts > num_physical_experts {
            return Err(Error::invalid(format!(
                "{num_experts} experts do not fit in the ranks' {num_physical_experts} slots"
            )));
        }

        let marks = !replays && num_tokens * top_k > SMALL_BATCH_ENTRIES;
        half.set(MoeMode::REPLAY, replays);
        half.set(MoeMode::MARKED, marks);
        half.set(MoeMode::POWER_OF_TWO, input.quantize == Some(true));
        half.set(MoeMode::ALIGNED, (half.args.rows | row_bytes as u64).is_multiple_of(16));
        let (send_kernel, whole_kernel) = match input.quantize {
            Some(_) => (Kernel::MoeQuantize, Kernel::MoeDispatchQuantize),
            None => (Kernel::MoeScatter, Kernel::MoeDispatch),
        };
        let items = num_tokens * (row_bytes.div_ceil(PIECE_BYTES) + 1);
        (half.whole_kernel, half.items) = (plan.fits_scratch().then_some(whole_kernel), items);
        half.kernels = [
            marks.then_some((Kernel::MoeMark, num_tokens * top_k / COOP_THREADS, false)),
            Some((
                Kernel::MoeRoute,
                (num_tokens * top_k).max(2 * num_physical_experts).div_ceil(COOP_THREADS),
                true,
            )),
            Some((send_kernel, items, false)),
        ];
        Ok(half)
    }

    fn dispatch_recv<'a>(
        &self,
        plan: &Plan,
        handle: Handle<'_>,
        output: &Operands<'_>,
        zero_copy: Option<u64>,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let (format, local) = (format_of(output, zero_copy)?, plan.experts_per_rank);
        let mut half = self.half((MoeOp::Dispatch, true), plan, handle, format, options)?;
        let (args, mut check) =
            (&mut half.args, Checker::new(&self.runtime, output, half.call.capturing, 0));
        let width = if plan.routing.alignment.is_some() { 1 } else { plan.routing.top_k };
        args.rows = check.rows(DType::ALL)?;
        args.weights = address(check.per_row(Operand::Weights, &[DType::F32], width)?);
        args.sources = address(check.per_row(Operand::Sources, WORDS, 1)?);
        args.counts = address(check.fixed(Operand::Counts, WORDS, local)?);
        args.offsets = address(check.fixed(Operand::Offsets, WORDS, local + 1)?);
        args.ends = address(check.fixed(Operand::Ends, WORDS, local)?);
        if let Some(alignment) = output.alignment {
            if plan.routing.alignment.is_some() || !(1..=MAX_ALIGNMENT).contains(&alignment) {
                return Err(Error::invalid(format!(
                    "align_offsets({alignment}) needs 1 to {MAX_ALIGNMENT}, and rows that are not grouped"
                )));
            }
            args.alignment = alignment as u32;
        }
        args.rank_offsets =
            address(check.fixed(Operand::RankOffsets, WORDS, plan.num_ranks + 1)?);
        args.absent = address(check.fixed(Operand::Absent, WORDS, 1)?);
        let load =
            check.fixed(Operand::Load, &[DType::I32, DType::U32, DType::I64, DType::U64], local)?;
        check.ids(width, args)?;
        check.scales(args)?;
        (args.load, args.max_rows) = (address(load), check.max_rows as u32);

        half.set(MoeMode::WIDE_LOAD, load.is_some_and(|load| load.dtype.size() == 8));
        half.set(MoeMode::ZERO_PADDING, output.zero_padding);
        half.set(MoeMode::ALIGNED, (half.args.rows | format.data_bytes as u64).is_multiple_of(16));
        let pieces = if zero_copy.is_some() && plan.routing.alignment.is_none() {
            1
        } else {
            format.data_bytes.div_ceil(PIECE_BYTES)
        };
        let items = check.max_rows.min(plan.max_rows()) * pieces;
        half.kernels = [Some(plan_kernel(plan)), Some((Kernel::MoeGather, items, false)), None];
        half.items = items;
        Ok(half)
    }

    /// Waits for the counts of the dispatch that is between its halves, or else reads the handle's.
    pub fn dispatch_counts(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        options: &CallOptions<'_>,
    ) -> Result<Counts> {
        self.runtime.refuse_capture(options.stream, "dispatch_counts")?;
        let plan = self.moe_plan(routing)?;
        let format = RowFormat {
            dtype: DType::U8,
            data_bytes: 0,
            scale_bytes: 0,
            shared_mode: MoeMode::empty(),
            zero_copy: None,
        };
        let mut half =
            self.half((MoeOp::Dispatch, true), &plan, Handle::Unchecked(handle), format, options)?;
        half.set(MoeMode::PEEK, true);
        (half.call.name, half.kernels[0]) = ("dispatch_counts", Some(plan_kernel(&plan)));
        self.run_halves(Ok([Some(half), None]))?;

        let mut words = vec![0u32; plan.counts_len()];
        let first = TensorRef::new(
            RawTensor { len: words.len(), dtype: DType::U32, ..handle.raw },
            handle.origin,
        );
        tensor_checks::copy_with_host(
            &self.runtime.memory.persistent,
            &first,
            RawTensor::of_host(&raw mut words[..]),
            true,
            options.stream,
        )?;
        self.runtime.membership.check().map(|()| plan.counts(&words))
    }
}

/// The receive half's first kernel, which waits for the peers' counts and lays out the rows.
fn plan_kernel(plan: &Plan) -> (Kernel, usize, bool) {
    (Kernel::MoePlan, (plan.experts_per_rank + 2 * plan.num_ranks + 1).div_ceil(COOP_THREADS), true)
}
