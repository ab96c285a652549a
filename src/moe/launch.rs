//! What dispatch and combine share: their common arguments, and their launch.
//!
//! Each call has a send *half* and a receive *half*, which the caller may run together or apart.
//! `cuda/moe/` describes the kernels' protocol.

use std::sync::Arc;

use super::operands::Operands;
use super::routing::{Plan, Routing};
use crate::base::{Error, Reduction, Result};
use crate::device::TensorRef;
use crate::membership::CallKind;
use crate::memory::{ChannelId, Hosts, Slabs};
use crate::protocol::abi::{MoeArgs, MoeMode};
use crate::protocol::{Kernel, MoeHeader, MoeOp, RowFormat, abi};
use crate::runtime::{CallOptions, CheckedCall, Runtime};

/// A batch with up to this many top-k entries is small: one block can route it.
pub(super) const SMALL_BATCH_ENTRIES: usize = 2048;
/// The most blocks in a small batch's kernel, which holds them while it waits, and the coops in
/// each block.
const SMALL_GRID: (usize, usize) = (32, 16);

/// One half of a call, checked.
pub(super) struct Half<'a> {
    pub call: CheckedCall<'a>,
    batch: usize,
    channel: ChannelId,
    pub args: MoeArgs,
    /// The kernels in order, each with its number of coops and whether they must form one block.
    pub kernels: [Option<(Kernel, usize, bool)>; 3],
    /// One kernel that can replace `kernels` if the batch is small, with its number of work items.
    pub small: Option<(Kernel, usize)>,
}

/// A call's handle, which only its first half checks.
#[derive(Clone, Copy)]
pub(super) enum Handle<'a> {
    Unchecked(&'a TensorRef<'a>),
    CheckedIn(&'a MoeArgs),
}

impl<'a> Handle<'a> {
    /// The handle for the receive half.
    pub(super) fn after(self, send: Option<&'a Half<'_>>) -> Self {
        send.map_or(self, |send| Self::CheckedIn(&send.args))
    }
}

impl Half<'_> {
    pub(super) fn set(&mut self, flag: MoeMode, on: bool) {
        self.args.mode.set(flag, on);
    }

    /// The kernels to launch, each with its number of coops and its SM budget. The small batch's
    /// kernel holds SMs while it waits, so it is not used for a caller who splits a call or uses a
    /// second batch: that caller has other work for the SMs.
    fn launches(&self, may_hold_sms: bool) -> impl Iterator<Item = (Kernel, usize, usize)> {
        let (MoeArgs { num_tokens, top_k, mode, .. }, budget) = (self.args, self.call.num_sms);
        let is_small = (num_tokens * top_k) as usize <= SMALL_BATCH_ENTRIES;
        let is_usual = self.batch == 0 && !mode.contains(MoeMode::HIERARCHICAL);
        let small = self.small.filter(|_| may_hold_sms && is_small && is_usual);
        let small = small.map(|(kernel, items)| {
            let blocks = items.div_ceil(2).clamp(1, SMALL_GRID.0.min(budget));
            (kernel, blocks * SMALL_GRID.1, blocks)
        });
        let general = self.kernels.into_iter().flatten().filter(move |_| small.is_none());
        small.into_iter().chain(general.map(move |(kernel, coops, one_block)| {
            (kernel, coops, if one_block { 1 } else { budget })
        }))
    }
}

/// Checks that the two halves of a whole call have the same header.
pub(super) fn check_same_format(send: Option<&Half<'_>>, recv: Option<&Half<'_>>) -> Result<()> {
    match send.zip(recv).map(|(send, recv)| [send.args.header, recv.args.header]) {
        Some([sent, asked]) if sent != asked => Err(Error::invalid(format!(
            "the input is for {}, but the output for {}",
            MoeHeader(sent),
            MoeHeader(asked)
        ))),
        _ => Ok(()),
    }
}

/// One epoch's MoE calls: `dispatch`, `dispatch_counts` and `combine`. Each takes these steps:
/// 1. `moe_plan` checks the `Routing` against the buffer.
/// 2. For each half, `half` fills the common arguments, and a `Checker` those of the tensors.
/// 3. `run_halves` takes a ticket for each half and launches it. So any refusal comes before the
///    first kernel.
pub(crate) struct MoeCalls {
    pub runtime: Arc<Runtime>,
    pub reduction: Reduction,
    /// The hosts of the first epoch, if calls are hierarchical.
    pub hosts: Option<Hosts>,
}

impl MoeCalls {
    fn slabs(&self) -> Slabs {
        self.runtime.memory.layout().sizes.slabs
    }

    pub fn moe_plan(&self, routing: &Routing) -> Result<Plan> {
        self.runtime.layout().moe_channel(MoeOp::Dispatch, routing.batch)?;
        let num_forwarded_sources =
            self.hosts.as_ref().map(|hosts| hosts.num_forwarded_sources(self.runtime.rank()));
        Plan::new(*routing, self.slabs(), self.runtime.num_ranks(), num_forwarded_sources)
    }

    /// Admits a half, and fills the arguments that do not depend on its operands.
    pub(super) fn half<'a>(
        &self,
        (op, receives): (MoeOp, bool),
        plan: &Plan,
        handle: Handle<'_>,
        format: RowFormat,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let call = self.runtime.admit_or_skip(op.half_name(receives), options)?;
        let (routing, limit) = (plan.routing, self.slabs().max_row_bytes);
        let RowFormat { data_bytes, scale_bytes, shared_mode, zero_copy, .. } = format;
        if data_bytes + scale_bytes > limit {
            return Err(Error::invalid(format!(
                "a row of {} bytes exceeds the MoE's max_row_bytes of {limit}",
                data_bytes + scale_bytes
            )));
        }
        let before_row = match op {
            MoeOp::Dispatch => routing.top_k * abi::MOE_TOPK_ENTRY_BYTES + scale_bytes,
            MoeOp::Combine => routing.top_k * size_of::<f32>(),
        };
        let (row_offset, record_bytes) =
            Slabs::record(before_row, if zero_copy.is_some() { 0 } else { data_bytes });
        let mut mode = shared_mode;
        mode.set(MoeMode::NO_DEADLINE, call.no_deadline);
        let (handle, handle_tags) = match handle {
            Handle::CheckedIn(args) => (args.handle, args.handle_tags),
            Handle::Unchecked(tensor) => (
                plan.handle(self.runtime.check_tensor(tensor, call.capturing)?)?,
                plan.handle_tags(),
            ),
        };
        let args = MoeArgs {
            dev_comm: self.runtime.memory.persistent.dev_comm_address(),
            header: MoeHeader::new(
                op,
                format,
                [routing.top_k, plan.experts_per_rank],
                routing.alignment,
            )
            .0,
            handle,
            handle_tags,
            heap_offset: zero_copy.unwrap_or(0),
            slab_index: self.slabs().index(op, routing.batch) as u32,
            mode,
            num_tokens: routing.num_tokens as u32,
            num_experts: routing.num_experts as u32,
            experts_per_rank: plan.experts_per_rank as u32,
            top_k: routing.top_k as u32,
            alignment: routing.alignment.unwrap_or(1) as u32,
            data_bytes: data_bytes as u32,
            record_bytes: record_bytes as u32,
            row_offset: row_offset as u32,
            max_forwarded: plan.max_forwarded.unwrap_or(0) as u32,
            max_arrivals: plan.max_arrivals as u32,
            ..Default::default()
        };
        let mut half = Half {
            call,
            batch: routing.batch,
            channel: self.runtime.layout().moe_channel(op, routing.batch)?,
            args,
            kernels: [None; 3],
            small: None,
        };
        half.set(MoeMode::RECEIVES, receives);
        half.set(MoeMode::HIERARCHICAL, plan.max_forwarded.is_some());
        half.set(
            MoeMode::HOST_SUMS,
            plan.max_forwarded.is_some() && self.reduction == Reduction::Fast,
        );
        half.set(MoeMode::ZERO_COPY, zero_copy.is_some());
        half.set(MoeMode::GROUPED, routing.alignment.is_some());
        Ok(half)
    }

    /// The heap offset of the rows on the experts' side, if peers can reach them for a zero-copy
    /// call.
    pub(super) fn zero_copy_offset(&self, operands: &Operands<'_>) -> Result<Option<u64>> {
        Ok(self
            .runtime
            .symmetric_offset(&operands.rows)?
            .filter(|offset| self.runtime.memory.layout().all_mapped && offset % 16 == 0))
    }

    /// Launches the halves. If either was refused, launches nothing and ends the epoch on all
    /// ranks.
    pub(super) fn run_halves(&self, halves: Result<[Option<Half<'_>>; 2]>) -> Result<()> {
        let mut outcome = Ok(());
        let halves = self.runtime.or_fail(halves)?;
        let is_whole = halves.iter().all(Option::is_some);
        for half in halves.into_iter().flatten() {
            let Half { call, channel, args, .. } = half;
            if args.mode.contains(MoeMode::RECEIVES) && !args.mode.contains(MoeMode::PEEK) {
                let bytes = u64::from(args.num_tokens) * u64::from(args.data_bytes);
                self.runtime.count_bytes(CallKind::Moe, bytes, call);
            }
            let (ticket, mut last_stream) = self.runtime.take_ticket(channel, call);
            let args = MoeArgs { ticket, ..args };
            let may_hold_sms =
                !self.runtime.may_await_turn(channel, call, &mut last_stream) && is_whole;
            for (kernel, coops, num_sms) in half.launches(may_hold_sms) {
                let call = CheckedCall { num_sms, ..call };
                // Launch even after a failure, since the receive half then poisons the outputs.
                // SAFETY: all MoE kernels take these arguments, and the half has checked its
                // tensors.
                outcome =
                    outcome.and(unsafe { self.runtime.launch(kernel, &args, coops.max(1), call) });
            }
        }
        outcome
    }
}
