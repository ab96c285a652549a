//! The collectives that have a root.
//!
//! Broadcast and reduce are an all-gather and a reduce-scatter with everything in the root's shard.
//! Gather and scatter are all-to-alls in which only the pairs with the root have a shard.

use super::Collectives;
use super::launch::check_shape;
use super::sharded::CheckedSharded;
use super::split::{Split, SplitOffsets};
use crate::base::{Error, Operation, ReduceOp, Result};
use crate::device::{RawTensor, TensorRef};
use crate::runtime::CallOptions;

/// Checks that the root's `whole` tensor is `count` times its `shard`, and that the two are apart
/// unless the shard is number `index` in the whole.
fn check_root_tensors(
    operation: Operation,
    [whole, shard]: [RawTensor; 2],
    (index, count): (usize, usize),
) -> Result<()> {
    if Some(whole.len) != shard.len.checked_mul(count) {
        return Err(Error::invalid(format!(
            "{operation} of {} elements needs {} at the root, not {}",
            shard.len,
            shard.len.saturating_mul(count),
            whole.len
        )));
    }
    if shard.overlaps(&whole) && shard.address != whole.address + (index * shard.bytes()) as u64 {
        return Err(Error::invalid(format!("{operation}'s input and output partly overlap")));
    }
    Ok(())
}

impl Collectives {
    /// A broadcast, or with `op` a reduction. Only the root uses a broadcast's input and a
    /// reduction's output.
    pub fn broadcast_or_reduce(
        &self,
        [input, output]: [&TensorRef<'_>; 2],
        op: Option<ReduceOp>,
        root: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let operation = op.map_or(Operation::Broadcast, |_| Operation::Reduce);
        let own = if op.is_some() { input } else { output };
        let tensors = if root == self.runtime.rank() { [input, output] } else { [own; 2] };
        let checked = self.runtime.memory.layout().check_active(root).and_then(|()| {
            let split = Split::flat(SplitOffsets::equal(root..root + 1, own.raw.len), false);
            let mut checked = self.check_sharded(operation, tensors, split, op, options)?;
            let other = if op.is_some() { checked.output } else { checked.input };
            check_root_tensors(operation, [other, own.raw], (0, 1))?;
            check_shape(options.shape, own.raw.len)?;
            checked.descriptor.root = root;
            Ok(checked)
        });
        self.launch_sharded(checked, options)
    }

    /// Only the root uses a gather's output and a scatter's input.
    pub fn gather_or_scatter(
        &self,
        operation: Operation,
        [input, output]: [&TensorRef<'_>; 2],
        root: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let (gathers, is_root) = (operation == Operation::Gather, root == self.runtime.rank());
        let (n, shard) = (self.runtime.num_ranks(), if gathers { input } else { output });
        let checked = self.runtime.memory.layout().check_active(root).and_then(|()| {
            let shards = SplitOffsets::equal(0..n, if is_root { shard.raw.len } else { 0 });
            let own = SplitOffsets::equal(root..root + 1, shard.raw.len);
            let (sent, received) = if gathers { (own, shards) } else { (shards, own) };
            let tensors = if is_root { [input, output] } else { [shard; 2] };
            let split = Split::flat(received, false);
            let mut checked = self.check_sharded(operation, tensors, split, None, options)?;
            if is_root {
                let whole = if gathers { checked.output } else { checked.input };
                check_root_tensors(operation, [whole, shard.raw], (root, n))?;
            }
            check_shape(options.shape, shard.raw.len)?;
            checked.descriptor.root = root;
            Ok(CheckedSharded { sent, offset: None, ..checked })
        });
        self.launch_sharded(checked, options)
    }
}
