//! The checks and the launch that all collectives share, and the barrier, which needs nothing more.

use super::Collectives;
use crate::base::{DType, Error, Operation, Result};
use crate::device::RawTensor;
use crate::membership::CallKind;
use crate::memory::ChannelId;
use crate::protocol::abi::{CollectiveArgs, Output, PIECE_BYTES};
use crate::protocol::{AlgoProto, Header, Kernel, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall};

/// The coops of a full block.
pub(super) const BLOCK_COOPS: usize = 16;

/// How to launch a kernel whose items are tiles.
#[derive(Clone, Copy)]
pub(super) struct TileGrid<'a> {
    by_block: u8,
    pub coops: usize,
    pub call: CheckedCall<'a>,
}

impl TileGrid<'_> {
    pub fn apply(self, args: CollectiveArgs) -> CollectiveArgs {
        CollectiveArgs { by_block: self.by_block, ..args }
    }
}

/// Checks that a count of work items, for a tensor of `bytes`, fits the kernels' 32 bits.
pub(crate) fn count_items(count: usize, bytes: usize) -> Result<u32> {
    let too_many = |_| Error::invalid(format!("{bytes} bytes need a larger collectives workspace"));
    i32::try_from(count).map(i32::cast_unsigned).map_err(too_many)
}

fn as_output(tensor: &RawTensor) -> Output {
    Output { address: tensor.address, bytes: tensor.bytes() as u64 }
}

/// Checks the [shape](crate::Call::shape) that the caller gave, if any, for a tensor of `len`
/// elements.
pub(crate) fn check_shape(shape: Option<&[usize]>, len: usize) -> Result<()> {
    match shape.map(|shape| (shape, product(shape))) {
        Some((shape, elements)) if elements != len => Err(Error::invalid(format!(
            "the shape {shape:?} has {elements} elements, but the tensor has {len}"
        ))),
        _ => Ok(()),
    }
}

/// The product saturates, so that an absurd size fails the next check against a tensor.
pub(crate) fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

impl Collectives {
    /// Admits a collective that moves data.
    pub fn admit_collective<'a>(
        &self,
        operation: Operation,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let call = self.runtime.admit_or_skip(operation.name(), options)?;
        if self.runtime.memory.layout().sizes.collectives_bytes == 0 {
            return Err(Error::invalid(format!(
                "{operation} needs a workspace: build the buffer with collectives(bytes)"
            )));
        }
        Ok(call)
    }

    /// Takes a ticket on the collectives' channel, and calls `launch` with the common arguments.
    /// `size` is the element count for the profiler, and `bytes` is for the counters. A failure
    /// poisons the `outputs`.
    pub fn collective(
        &self,
        (header, size, bytes): (Header, usize, usize),
        outputs: &[RawTensor],
        call: CheckedCall<'_>,
        launch: impl FnOnce(CollectiveArgs) -> Result<()>,
    ) -> Result<()> {
        self.runtime.count_bytes(CallKind::Collective, bytes as u64, call);
        self.launch_on(ChannelId::COLLECTIVES, (header, size), outputs, call, launch)
    }

    /// As `collective`, on any channel whose kernels have the collectives' frame.
    pub(super) fn launch_on(
        &self,
        channel: ChannelId,
        (header, size): (Header, usize),
        outputs: &[RawTensor],
        call: CheckedCall<'_>,
        launch: impl FnOnce(CollectiveArgs) -> Result<()>,
    ) -> Result<()> {
        let (ticket, mut last_stream) = self.runtime.take_ticket(channel, call);
        let args = CollectiveArgs {
            dev_comm: self.runtime.memory.persistent.dev_comm_address(),
            ticket,
            header: header.0,
            size: size as u64,
            outputs: [0, 1].map(|index| outputs.get(index).map(as_output).unwrap_or_default()),
            rank: self.runtime.rank() as u16,
            capacity: self.runtime.num_ranks() as u16,
            no_deadline: call.no_deadline.into(),
            hands_over: 0,
            by_block: 0,
        };
        // An earlier call may still run on another stream. A kernel of one coop waits for it, so
        // that this call holds no other SMs meanwhile.
        if self.runtime.may_await_turn(channel, call, &mut last_stream) {
            // SAFETY: these are the kernel's arguments, and it takes no tensor.
            let waiting = unsafe { self.runtime.launch(Kernel::Turn, &args, 1, call) };
            return waiting.and(launch(args));
        }
        launch(args)
    }

    /// The grid for `num_tiles` with rows of `row_bytes`, and one more item for the headers.
    pub(super) fn tile_grid<'a>(
        &self,
        (num_tiles, row_bytes): (usize, usize),
        method: AlgoProto,
        call: CheckedCall<'a>,
    ) -> TileGrid<'a> {
        let is_large = self.runtime.layout().has_large_tiles() && !method.is_packets();
        if !is_large || row_bytes <= PIECE_BYTES {
            return TileGrid { by_block: 0, coops: num_tiles + 1, call };
        }
        let num_sms = call.num_sms.min(num_tiles + 1).min(self.runtime.layout().cells().0 + 1);
        TileGrid {
            by_block: 1,
            coops: num_sms * BLOCK_COOPS,
            call: CheckedCall { num_sms, ..call },
        }
    }

    pub fn barrier(&self, options: &CallOptions<'_>) -> Result<()> {
        let layout = self.runtime.layout();
        self.launch_barrier(layout.sizes.is_large && layout.has_rails(), options)
    }

    /// A barrier that uses every link, if every two ranks have one.
    pub fn test_links(&self, options: &CallOptions<'_>) -> Result<()> {
        self.launch_barrier(!self.runtime.layout().links_all(), options)
    }

    fn launch_barrier(&self, by_tree: bool, options: &CallOptions<'_>) -> Result<()> {
        let call = self.runtime.or_fail(self.runtime.admit("barrier", options))?;
        let descriptor = OpDescriptor::new(Operation::Barrier, DType::U8, AlgoProto::Tree);
        // SAFETY: these are the kernels' arguments, and a barrier takes no tensor.
        self.collective((Header::BARRIER, 0, 0), &[], call, |args| unsafe {
            match by_tree {
                true => self.launch_unsharded(args, descriptor, ([0; 2], 0), call),
                false => self.runtime.launch(Kernel::Barrier, &args, 1, call),
            }
        })
    }
}
