//! When a collective goes along rails, and its launch. `cuda/coll/rails/` has the algorithms.

use bytemuck::Zeroable;

use super::Collectives;
use super::launch::BLOCK_COOPS;
use super::tuner::RailCall;
use crate::base::{Algorithm, DType, Error, Operation, ReduceOp, Reduction, Result};
use crate::memory::RailPlan;
use crate::protocol::abi::{AlgoMode, CollectiveArgs, ShardArgs, SplitArgs};
use crate::protocol::{AlgoProto, Kernel, OpDescriptor};
use crate::runtime::CheckedCall;

/// A lane counts a call's messages in 24 bits. Each half cell of the whole tensor takes up to four.
const MAX_HALVES_IN_LANE: usize = 1 << 21;

impl Collectives {
    /// Fails unless every two ranks are linked, as `what` needs.
    pub(super) fn check_all_pairs(&self, what: impl FnOnce() -> String) -> Result<()> {
        if self.runtime.layout().links_all() {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "{} needs a link between every two of the {} ranks: build the buffer with all_pairs()",
            what(),
            self.runtime.num_ranks()
        )))
    }

    /// The better method along rails with its estimated time, if the call can take one. `bytes` are
    /// those of the whole tensor. It fails if the call can take no other method either.
    pub(super) fn rail_method(
        &self,
        descriptor: OpDescriptor,
        algorithm: Algorithm,
        bytes: usize,
    ) -> Result<Option<(f64, AlgoProto)>> {
        let (layout, OpDescriptor { operation, dtype, op, .. }) =
            (self.runtime.layout(), descriptor);
        if !layout.has_rails() {
            return Ok(None);
        }
        let is_narrow = matches!(dtype, DType::F8E4M3 | DType::F8E5M2);
        let obstacle = match descriptor.reduces() {
            _ if descriptor.is_pairwise() => String::new(),
            _ if algorithm != Algorithm::Auto => format!(" by {algorithm}"),
            true if descriptor.has_factor => " with a factor".into(),
            // A partial result would lose too much.
            true if is_narrow || (op == ReduceOp::Avg && !dtype.is_float()) => {
                format!(" with the {op} of {dtype}")
            }
            true if self.reduction == Reduction::RankOrder => String::new(),
            _ => {
                let (num_lanes, half_bytes) = layout.lanes();
                if bytes / (num_lanes * half_bytes) > MAX_HALVES_IN_LANE {
                    return Err(Error::invalid(format!(
                        "{bytes} bytes need a larger collectives workspace"
                    )));
                }
                let RailPlan { num_hosts, num_rails, lanes, .. } = self.rails;
                let call = RailCall { operation, num_hosts, bytes: bytes / num_rails, lanes };
                let times = [AlgoProto::Tree, AlgoProto::Ring].map(|it| (call.time_us(it), it));
                return Ok(times.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)));
            }
        };
        self.check_all_pairs(|| format!("{operation}{obstacle}")).map(|()| None)
    }

    /// The flags of a call that takes `SplitArgs`.
    pub(super) fn split_mode(&self, method: AlgoProto) -> AlgoMode {
        let mut mode = method.mode();
        mode.set(AlgoMode::LARGE, self.runtime.layout().sizes.is_large);
        mode
    }

    /// Launches an all-reduce between `tensors`, or with none a barrier.
    ///
    /// # Safety
    /// The tensors have been checked.
    pub(super) unsafe fn launch_unsharded(
        &self,
        collective: CollectiveArgs,
        descriptor: OpDescriptor,
        ([input, output], bytes): ([u64; 2], usize),
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let shards = ShardArgs {
            collective,
            input,
            output,
            max_bytes: bytes as u64,
            reduction: descriptor.reduction(),
            method: self.split_mode(descriptor.method),
            ..Zeroable::zeroed()
        };
        // SAFETY: the caller's contract.
        unsafe {
            self.launch_along_rails(
                SplitArgs { shards, ..Zeroable::zeroed() },
                descriptor.operation,
                call,
            )
        }
    }

    /// # Safety
    /// The tensors in `args` have been checked.
    pub(super) unsafe fn launch_along_rails(
        &self,
        mut args: SplitArgs,
        operation: Operation,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let (num_lanes, half_bytes) = self.runtime.layout().lanes();
        let is_gathered = matches!(operation, Operation::AllGather | Operation::ReduceScatter);
        let bytes =
            args.shards.max_bytes as usize * if is_gathered { self.rails.num_hosts } else { 1 };
        // One more block takes the headers.
        let num_sms = call.num_sms.min(bytes.div_ceil(half_bytes.max(1)).min(num_lanes) + 1);
        let coops = if operation == Operation::Barrier { 1 } else { num_sms * BLOCK_COOPS };
        args.shards.collective.by_block = 1;
        // SAFETY: these are the kernel's arguments, and the caller's contract.
        unsafe {
            self.runtime.launch(Kernel::AlongRails, &args, coops, CheckedCall { num_sms, ..call })
        }
    }
}
