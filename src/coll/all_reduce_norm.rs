//! All-reduce fused with a residual add and RMSNorm. The norm needs whole rows, so the tensor is
//! cut into *items* of whole rows, each for one block, and each item into tiles. A job with large
//! tiles takes a plain all-reduce instead, and then a kernel for the norm.

use super::Collectives;
use super::all_reduce::{CheckedAllReduce, Tiling};
use super::launch::BLOCK_COOPS;
use crate::base::{Algorithm, Error, Operation, ReduceOp, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::{
    AllReduceArgs, CollectiveArgs, MAX_NORM_ROW_BYTES, NormArgs, ReducePlan,
};
use crate::protocol::{AlgoProto, Header, Kernel, MODEL_TYPES, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall};

const OPERATION: Operation = Operation::AllReduceRmsNorm;
/// An item's size: the least that is worth a block, and the most that stays in the cache.
const ITEM_BYTES: [usize; 2] = [8 << 10, 256 << 10];
/// The most that one SM sends of an item as packets. Above the first, the workspace is faster; above
/// the second, zero-copy is.
const MAX_PACKET_BYTES: [usize; 2] = [64 << 10, 32 << 10];
/// A kernel counts an item's bytes in 32 bits.
const MAX_SEPARATE_ITEM_BYTES: usize = 64 << 20;

struct NormPlan {
    method: AlgoProto,
    plan: ReducePlan,
    item_rows: usize,
    /// The all-reduce's tiles in an item, if the two are one kernel.
    item_tiles: usize,
}

impl Collectives {
    pub fn all_reduce_norm(
        &self,
        tensors: [&TensorRef<'_>; 2],
        [residual, weight]: [&TensorRef<'_>; 2],
        epsilon: f32,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let checked = self.runtime.or_fail(self.check_all_reduce(
            OPERATION,
            ReduceOp::Sum,
            tensors,
            options,
        ))?;
        let [residual, weight] =
            self.runtime.or_fail(self.check_norm(&checked, [residual, weight], epsilon))?;

        // A large tile needs a whole block, which the fused kernel cannot give it.
        let layout = self.runtime.layout();
        let is_separate =
            layout.has_large_tiles() && (checked.input.len > 0 || !layout.links_all());
        let rows = checked.input.len / weight.len;
        let planned = match is_separate {
            true => self.plan_separate(&checked, rows, options.algorithm),
            false => self.plan_fused(&checked, (rows, weight.bytes()), options.algorithm),
        };
        let NormPlan { method, plan, item_rows, item_tiles } = self.runtime.or_fail(planned)?;
        let items = rows.div_ceil(item_rows);

        let (header, size) = checked.header(method);
        // The length and the row's length determine a shape of up to two dimensions.
        let shape = checked.shape.filter(|shape| shape.len() > 2);
        let header = shape.into_iter().fold(header.with_row(weight.len), Header::with_digest);
        let (bytes, call, dtype) = (checked.input.bytes(), checked.call, checked.input.dtype);
        self.collective((header, size, bytes), &[checked.output, residual], call, |collective| {
            let args = NormArgs {
                collective,
                plan,
                residual: residual.address,
                weight: weight.address,
                row_bytes: weight.bytes() as u32,
                item_rows: item_rows as u32,
                item_tiles: item_tiles as u32,
                num_items: items as u32,
                epsilon,
                padding: 0,
            };
            let launch = |kernel, block_coops: usize| {
                let call = CheckedCall { num_sms: call.num_sms.min(items.max(1)), ..call };
                // SAFETY: these are the kernel's arguments, and all four tensors have been checked.
                unsafe { self.runtime.launch(kernel, &args, (block_coops * items).max(1), call) }
            };
            if !is_separate {
                return launch(checked.kernel(method), BLOCK_COOPS);
            }
            let collective = CollectiveArgs { hands_over: 1, ..collective };
            let summed = if method.is_along_rails() {
                self.all_reduce_along_rails(collective, &checked, method)
            } else {
                let grid = self.reduce_grid(&plan, method, call);
                let sum = AllReduceArgs { collective: grid.apply(collective), plan };
                let kernel = OpDescriptor::new(Operation::AllReduce, dtype, method).kernel();
                // SAFETY: as above.
                unsafe { self.runtime.launch(kernel, &sum, grid.coops, grid.call) }
            };
            summed.and(launch(Kernel::NormSum(dtype), 2 * BLOCK_COOPS))
        })
    }

    fn plan_separate(
        &self,
        checked: &CheckedAllReduce<'_>,
        rows: usize,
        algorithm: Algorithm,
    ) -> Result<NormPlan> {
        let (bytes, is_large) = (checked.input.bytes(), self.runtime.layout().sizes.is_large);
        let tiling = |method| self.tiling(method, bytes);
        let (method, tiling) =
            match self.rail_method(checked.descriptor, algorithm, bytes)?.filter(|_| is_large) {
                Some((_, method)) => (method, Tiling::default()),
                None => self
                    .choose_method(checked.problem(), algorithm, |it| Some(tiling(it)))
                    .map(|it| (it, tiling(it)))?,
            };
        let blocks = self.runtime.memory.device.max_blocks().min(checked.call.num_sms);
        let most_rows = (MAX_SEPARATE_ITEM_BYTES / (bytes / rows.max(1)).max(1)).max(1);
        let item_rows = rows.div_ceil(blocks).clamp(1, most_rows);
        Ok(NormPlan { method, plan: checked.plan(method, tiling)?, item_rows, item_tiles: 0 })
    }

    fn plan_fused(
        &self,
        checked: &CheckedAllReduce<'_>,
        (rows, row_bytes): (usize, usize),
        algorithm: Algorithm,
    ) -> Result<NormPlan> {
        let [min_rows, max_rows] = ITEM_BYTES.map(|bytes| (bytes / row_bytes).max(1));
        // An item waits for the peers once or twice, so each SM should get as few as can be.
        let waves = rows.div_ceil(max_rows * self.typical_sms).max(1);
        let item_rows = rows.div_ceil(waves * self.typical_sms).max(min_rows).min(rows.max(1));
        let (items, n) = (rows.div_ceil(item_rows), self.runtime.num_ranks());
        // One coop of a block may be exchanging the headers.
        let item_tiling = |method| self.tiling_for(BLOCK_COOPS - 1, method, item_rows * row_bytes);
        let tiling = |method: AlgoProto| {
            let item = item_tiling(method);
            let last_item_bytes = (rows - items.saturating_sub(1) * item_rows) * row_bytes;
            let tile_bytes = item.slice_bytes * if method.shots() == 1 { 1 } else { n };
            Tiling {
                num_tiles: items.saturating_sub(1) * item.num_tiles
                    + last_item_bytes.div_ceil(tile_bytes),
                ..item
            }
        };
        let sent_bytes = |method: AlgoProto| match method.shots() {
            1 => item_rows * row_bytes * (n - 1),
            _ => item_rows * row_bytes * (n - 1) * 2 / n,
        };
        let max_packet_bytes =
            MAX_PACKET_BYTES[usize::from(checked.problem().symmetric == [true; 2])];
        // One SM has a whole row, and would be slow to send all of it to many ranks.
        let usable = |method: AlgoProto| match method {
            AlgoProto::OneShotZeroCopy => false,
            _ if method.is_packets() && sent_bytes(method) > max_packet_bytes => false,
            _ => method.shots() == 2 || n <= 2 || algorithm != Algorithm::Auto,
        };
        let method = self.choose_method(checked.problem(), algorithm, |method| {
            usable(method).then(|| tiling(method))
        })?;
        let plan = checked.plan(method, tiling(method))?;
        Ok(NormPlan { method, plan, item_rows, item_tiles: item_tiling(method).num_tiles })
    }

    fn check_norm(
        &self,
        checked: &CheckedAllReduce<'_>,
        [residual, weight]: [&TensorRef<'_>; 2],
        epsilon: f32,
    ) -> Result<[RawTensor; 2]> {
        let CheckedAllReduce { input, output, call, shape, .. } = checked;
        let (residual, weight) = (
            self.runtime.check_tensor(residual, call.capturing)?,
            self.runtime.check_tensor(weight, call.capturing)?,
        );
        input.check_like(&residual)?;
        let problem = if !MODEL_TYPES.contains(&input.dtype) {
            return Err(Error::invalid(format!(
                "{OPERATION} takes f16, bf16, f32, not {}",
                input.dtype
            )));
        } else if checked.descriptor.has_factor {
            "it takes no factor".into()
        } else if weight.dtype != input.dtype || weight.len == 0 || input.len % weight.len != 0 {
            format!(
                "the weight must be one row of the input, but they hold {} {} and {} {}",
                weight.len, weight.dtype, input.len, input.dtype
            )
        } else if let Some(shape) = shape.filter(|shape| shape.last() != Some(&weight.len)) {
            format!("the weight has {} elements, so it is not one row of {shape:?}", weight.len)
        } else if weight.bytes() > MAX_NORM_ROW_BYTES {
            format!("a row of {} bytes exceeds the limit of {MAX_NORM_ROW_BYTES}", weight.bytes())
        } else if [input, output, &weight].iter().any(|other| residual.overlaps(other))
            || weight.overlaps(output)
        {
            "the residual or the weight overlaps another tensor".into()
        } else if !(0.0..f32::INFINITY).contains(&epsilon) {
            format!("epsilon is {epsilon}, but must be finite and not negative")
        } else {
            return Ok([residual, weight]);
        };
        Err(Error::invalid(format!("{OPERATION}: {problem}")))
    }
}
