//! MoE dispatch and combine: what they share. `cuda/moe/stage.cuh` has the protocol.

use super::operands::Operands;
use super::routing::{Plan, Routing};
use crate::base::{DType, Error, Result};
use crate::coll::Reduction;
use crate::device::{Kernel, TensorRef};
use crate::memory::{Layout, Slabs};
use crate::protocol::abi;
use crate::protocol::abi::{HEADER_WORDS, MoeArgs};
use crate::runtime::{CallOptions, CheckedCall, Runtime};

/// In a header's last word, above any offset.
const ALIGNMENT_SHIFT: u32 = 46;
/// Up to this many choices, a batch is small: one block can route it.
pub(super) const FEW_CHOICES: usize = 2048;
/// The most blocks of a small batch's kernel, which holds them while it waits, and their teams.
const SMALL_GRID: (usize, usize) = (32, 16);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MoeOp {
    Dispatch,
    Combine,
}

impl MoeOp {
    pub fn name(self) -> &'static str {
        ["dispatch", "combine"][self as usize]
    }

    pub fn channel(self, layout: &Layout, batch: usize) -> Result<usize> {
        match layout.sizes.slabs.batches {
            0 => Err(Error::invalid("there is no room for MoE: build the buffer with moe(..)")),
            batches if batch >= batches => Err(Error::invalid(format!(
                "there is no batch {batch}: the MoE was built with batches({batches})"
            ))),
            _ => Ok(layout.moe_channel(self.slab_index(layout.sizes.slabs, batch))),
        }
    }

    fn slab_index(self, slabs: Slabs, batch: usize) -> usize {
        let per_batch = slabs.per_batch();
        per_batch * batch + self as usize % per_batch
    }

    pub fn half_name(self, receives: bool) -> &'static str {
        [["dispatch_send", "dispatch_recv"], ["combine_send", "combine_recv"]][self as usize]
            [usize::from(receives)]
    }
}

/// What travels, which all ranks must agree on.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub dtype: DType,
    /// Of a row, and of its scales.
    pub data_bytes: usize,
    pub scale_bytes: usize,
    /// Bits of the mode.
    pub shared_mode: u32,
    /// Where the rows on the experts' side lie in the heap, if peers use them.
    pub zero_copy: Option<u64>,
}

/// A call's header in words.
pub(crate) fn describe([what, routing, bytes, place]: [u64; HEADER_WORDS]) -> String {
    let way = if what as u8 == abi::OP_COMBINE as u8 { MoeOp::Combine } else { MoeOp::Dispatch };
    let dtype =
        DType::ALL.get(usize::from((what >> 8) as u8)).map(DType::to_string).unwrap_or_default();
    let (top_k, experts, data, scales) = (routing as u32, routing >> 32, bytes as u32, bytes >> 32);
    let mut text = format!(
        "{}(top {top_k}, {experts} experts a rank, rows of {data} bytes of {dtype}",
        way.name()
    );
    let mode = (what >> 32) as u32;
    let extras = [
        (scales != 0).then(|| format!("{scales} bytes of scales")),
        (mode & abi::MOE_EXACT != 0).then(|| "exact sums".into()),
        (mode & abi::MOE_CARRIES != 0).then(|| "carried weights".into()),
        (place & ((1 << ALIGNMENT_SHIFT) - 1))
            .checked_sub(1)
            .map(|offset| format!("at symmetric offset {offset}")),
        (place >> ALIGNMENT_SHIFT != 0).then(|| format!("grouped by {}", place >> ALIGNMENT_SHIFT)),
    ];
    extras.into_iter().flatten().for_each(|extra| text += &format!(", {extra}"));
    text + ")"
}

/// One half of a call, checked.
pub(super) struct Half<'a> {
    pub call: CheckedCall<'a>,
    batch: usize,
    channel: usize,
    pub args: MoeArgs,
    /// In order: each with its teams, and whether they are one block.
    pub kernels: [Option<(Kernel, usize, bool)>; 3],
    /// One kernel that can stand for all of them if the batch is small, with its items of work.
    pub small: Option<(Kernel, usize)>,
}

impl Half<'_> {
    pub(super) fn set(&mut self, bit: u32, on: bool) {
        self.args.mode |= if on { bit } else { 0 };
    }

    /// Its kernels in order, each with its teams and its SM budget. A caller who splits a call, or
    /// uses a second batch, has other work for the SMs while a half waits.
    fn launches(&self, may_hold_sms: bool) -> impl Iterator<Item = (Kernel, usize, usize)> {
        let (MoeArgs { num_tokens, top_k, mode, .. }, budget) = (self.args, self.call.num_sms);
        let is_small = (num_tokens * top_k) as usize <= FEW_CHOICES;
        let is_usual = self.batch == 0 && mode & abi::MOE_HIERARCHICAL == 0;
        let small = self.small.filter(|_| may_hold_sms && is_small && is_usual);
        let small = small.map(|(kernel, items)| {
            let blocks = items.div_ceil(2).clamp(1, SMALL_GRID.0.min(budget));
            (kernel, blocks * SMALL_GRID.1, blocks)
        });
        let general = self.kernels.into_iter().flatten().filter(move |_| small.is_none());
        small.into_iter().chain(general.map(move |(kernel, teams, one_block)| {
            (kernel, teams, if one_block { 1 } else { budget })
        }))
    }
}

/// The two halves of a whole call must be of one format.
pub(super) fn check_alike(send: Option<&Half<'_>>, recv: Option<&Half<'_>>) -> Result<()> {
    match send.zip(recv).map(|(send, recv)| [send.args.header, recv.args.header]) {
        Some([sent, asked]) if sent != asked => Err(Error::invalid(format!(
            "the input is for {}, but the output for {}",
            describe(sent),
            describe(asked)
        ))),
        _ => Ok(()),
    }
}

impl Runtime {
    fn slabs(&self) -> Slabs {
        self.memory.layout().sizes.slabs
    }

    pub fn moe_channel(&self, way: MoeOp, batch: usize) -> Result<usize> {
        way.channel(self.memory.layout(), batch)
    }

    pub fn moe_plan(&self, routing: &Routing) -> Result<Plan> {
        self.moe_channel(MoeOp::Dispatch, routing.batch)?;
        let num_forwarded_sources =
            self.tuning.hosts.as_ref().map(|hosts| hosts.num_forwarded_sources(self.rank()));
        Plan::new(*routing, self.slabs(), self.num_ranks(), num_forwarded_sources)
    }

    /// A half with all that does not depend on its tensors.
    pub(super) fn half<'a>(
        &self,
        (way, receives): (MoeOp, bool),
        plan: &Plan,
        handle: &TensorRef<'_>,
        format: Format,
        options: &CallOptions<'a>,
    ) -> Result<Half<'a>> {
        let call = self.admit_or_skip(way.half_name(receives), options)?;
        let (routing, limit) = (plan.routing, self.slabs().max_row_bytes);
        let Format { dtype, data_bytes, scale_bytes, shared_mode, zero_copy } = format;
        if data_bytes + scale_bytes > limit {
            return Err(Error::invalid(format!(
                "a row of {} bytes exceeds the MoE's max_row_bytes of {limit}",
                data_bytes + scale_bytes
            )));
        }
        let before_row = match way {
            MoeOp::Dispatch => routing.top_k * abi::MOE_CHOICE_BYTES + scale_bytes,
            MoeOp::Combine => routing.top_k * size_of::<f32>(),
        };
        let (row_offset, record_bytes) =
            Slabs::record(before_row, if zero_copy.is_some() { 0 } else { data_bytes });
        let operation = [abi::OP_DISPATCH, abi::OP_COMBINE][way as usize];
        let args = MoeArgs {
            dev_comm: self.memory.persistent.dev_comm_address(),
            header: [
                operation | (dtype as u64) << 8 | u64::from(shared_mode) << 32,
                routing.top_k as u64 | (plan.experts_per_rank as u64) << 32,
                data_bytes as u64 | (scale_bytes as u64) << 32,
                // A sender that places rows itself must know their layout.
                zero_copy.map_or(0, |offset| {
                    (offset + 1) | (routing.alignment.unwrap_or(0) as u64) << ALIGNMENT_SHIFT
                }),
            ],
            handle: plan.handle(self.check_tensor(handle, call.capturing)?)?,
            handle_tags: plan.handle_tags(),
            heap_offset: zero_copy.unwrap_or(0),
            slab_index: way.slab_index(self.slabs(), routing.batch) as u32,
            mode: shared_mode,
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
            channel: self.moe_channel(way, routing.batch)?,
            args,
            kernels: [None; 3],
            small: None,
        };
        half.set(abi::MOE_RECEIVES, receives);
        half.set(abi::MOE_HIERARCHICAL, plan.max_forwarded.is_some());
        half.set(
            abi::MOE_HOST_SUMS,
            plan.max_forwarded.is_some() && self.tuning.reduction == Reduction::Fast,
        );
        half.set(abi::MOE_ZERO_COPY, zero_copy.is_some());
        half.set(abi::MOE_GROUPED, routing.alignment.is_some());
        Ok(half)
    }

    /// Where peers can reach the rows on the experts' side, if they can.
    pub(super) fn zero_copy_offset(&self, side: &Operands<'_>) -> Result<Option<u64>> {
        Ok(self
            .symmetric_offset(&side.rows)?
            .filter(|offset| self.memory.layout().all_mapped && offset % 16 == 0))
    }

    /// A refusal of either half reaches the other ranks, and comes before anything is launched.
    pub(super) fn run_halves(&self, halves: Result<[Option<Half<'_>>; 2]>) -> Result<()> {
        let mut outcome = Ok(());
        let halves = self.or_fail(halves)?;
        let is_whole = halves.iter().all(Option::is_some);
        for half in halves.into_iter().flatten() {
            let Half { call, channel, args, .. } = half;
            let (ticket, mut last_stream) = self.take_ticket(channel, call);
            let args = MoeArgs { ticket, ..args };
            let may_hold_sms = !self.may_await_turn(channel, call, &mut last_stream) && is_whole;
            for (kernel, teams, num_sms) in half.launches(may_hold_sms) {
                let call = CheckedCall { num_sms, ..call };
                // Even after a failure, since the receive half then poisons the outputs.
                // SAFETY: all MoE kernels take these arguments, and the half has checked its
                // tensors.
                outcome = outcome.and(unsafe { self.launch(kernel, &args, teams.max(1), call) });
            }
        }
        outcome
    }
}
