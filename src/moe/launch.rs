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
use crate::protocol::abi::{MoeArgs, MoeMode, WholeMoeArgs};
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
    /// In a send half: the kernel that can run both halves if the batch is small.
    pub whole_kernel: Option<Kernel>,
    /// The half's work items in that kernel.
    pub items: usize,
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

    /// The one kernel for this send half and `recv`, if there is one. It holds SMs while it waits, so
    /// it is not for a caller who splits a call or uses a second batch, and has other work for them.
    fn whole_kernel_with(&self, recv: &Self) -> Option<Kernel> {
        let MoeArgs { num_tokens, top_k, mode, .. } = self.args;
        let is_small = (num_tokens * top_k) as usize <= SMALL_BATCH_ENTRIES;
        let is_usual = self.batch == 0 && !mode.intersects(MoeMode::HIERARCHICAL | MoeMode::POOLED);
        self.whole_kernel.filter(|_| is_small && is_usual && !recv.call.skipped)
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
    /// Reading a peer's memory is so much slower than writing it that a combine never pulls.
    pub is_slow_to_read: bool,
}

impl MoeCalls {
    fn slabs(&self) -> Slabs {
        self.runtime.memory.layout().sizes.slabs
    }

    pub fn moe_plan(&self, routing: &Routing) -> Result<Plan> {
        self.runtime.layout().moe_channel(MoeOp::Dispatch, routing.batch)?;
        let num_forwarded_sources =
            self.hosts.as_ref().map(|hosts| hosts.num_forwarded_sources(self.runtime.rank()));
        Plan::new(*routing, self.slabs(), num_forwarded_sources, self.runtime.layout().has_pools())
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
            whole_kernel: None,
            items: 0,
        };
        half.set(MoeMode::RECEIVES, receives);
        half.set(MoeMode::HIERARCHICAL, plan.max_forwarded.is_some());
        half.set(
            MoeMode::HOST_SUMS,
            plan.max_forwarded.is_some() && self.reduction == Reduction::Fast,
        );
        half.set(MoeMode::POOLED, plan.is_pooled);
        half.set(MoeMode::BOUNDED, self.slabs().max_arrivals.is_some());
        half.set(MoeMode::ZERO_COPY, zero_copy.is_some());
        half.set(MoeMode::GROUPED, routing.alignment.is_some());
        Ok(half)
    }

    /// The heap offset of the rows on the experts' side, if peers can reach them for a zero-copy
    /// call.
    pub(super) fn zero_copy_offset(&self, operands: &Operands<'_>) -> Result<Option<u64>> {
        let (layout, offset) =
            (self.runtime.layout(), self.runtime.symmetric_offset(&operands.rows)?);
        Ok(offset
            .filter(|offset| layout.maps_all_heaps() && !layout.has_pools() && offset % 16 == 0))
    }

    /// Launches the halves. If either was refused, launches nothing and ends the epoch on all
    /// ranks.
    pub(super) fn run_halves(&self, halves: Result<[Option<Half<'_>>; 2]>) -> Result<()> {
        let halves = &self.runtime.or_fail(halves)?;
        let (mut outcome, mut held) = (Ok(()), None);
        if let Some(Half { call, args, .. }) = &halves[1] {
            let bytes = u64::from(args.num_tokens) * u64::from(args.data_bytes);
            self.runtime.count_bytes(CallKind::Moe, bytes, *call);
        }
        for (index, half) in halves.iter().enumerate() {
            let Some(half) = half else { continue };
            let Half { call, channel, args, .. } = *half;
            let last_stream = held.get_or_insert_with(|| self.runtime.lock_channel(channel, call));
            let args = MoeArgs { ticket: self.runtime.next_ticket(channel, call), ..args };
            if !self.runtime.may_await_turn(channel, call, last_stream)
                && let [Some(recv)] = &halves[index + 1..]
                && let Some(kernel) = half.whole_kernel_with(recv)
            {
                return self.launch_whole(kernel, (half, args), recv);
            }
            for (kernel, coops, one_block) in half.kernels.into_iter().flatten() {
                let call = if one_block { CheckedCall { num_sms: 1, ..call } } else { call };
                // Launch even after a failure, since the receive half then poisons the outputs.
                // SAFETY: these kernels take these arguments, and the half has checked its tensors.
                outcome =
                    outcome.and(unsafe { self.runtime.launch(kernel, &args, coops.max(1), call) });
            }
        }
        outcome
    }

    /// The send half has its ticket, and the caller holds the channel's lock.
    fn launch_whole(
        &self,
        kernel: Kernel,
        (send, send_args): (&Half<'_>, MoeArgs),
        recv: &Half<'_>,
    ) -> Result<()> {
        let ticket = self.runtime.next_ticket(recv.channel, recv.call);
        let args = WholeMoeArgs { send: send_args, recv: MoeArgs { ticket, ..recv.args } };
        let most = SMALL_GRID.0.min(send.call.num_sms);
        let num_sms = send.items.max(recv.items).div_ceil(2).clamp(1, most);
        let (call, began) = (CheckedCall { num_sms, ..send.call }, recv.call.now_if_traced());
        // SAFETY: these are the kernel's arguments, and the halves have checked their tensors.
        let outcome = unsafe { self.runtime.queue(kernel, &args, num_sms * SMALL_GRID.1, call) };
        self.runtime.log_launch(began, &[call, recv.call]);
        self.runtime.check_launch(outcome)
    }
}
