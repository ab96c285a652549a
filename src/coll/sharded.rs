//! The collectives that cut a tensor into a shard for each rank.
//!
//! All-gather makes the *whole* tensor from the shards, and reduce-scatter does the reverse.
//! All-to-all cuts both its input and its output. `rooted.rs` makes the other collectives of these
//! three, and `split.rs` says how shards lie in the whole.

use std::mem::offset_of;

use super::Collectives;
use super::launch::{check_shape, count_items, product};
use super::split::{Along, Split, SplitOffsets, check_count};
use crate::base::{Algorithm, Error, ErrorKind, Operation, ReduceOp, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::{
    AlgoMode, BOUNDS_PER_LAUNCH, BoundsArgs, CollectiveArgs, Factor, LONG_RUN_BYTES,
    MAX_SMALL_RANKS, MAX_SPECIALISED_RANKS, RegisteredSplitArgs, ShardArgs, SplitArgs, StateRegion,
};
use crate::protocol::{AlgoProto, Header, Kernel, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall};

/// A sharded collective's arguments, checked.
pub(super) struct CheckedSharded<'a> {
    pub call: CheckedCall<'a>,
    /// The descriptor's method is a placeholder until `launch_sharded` chooses one.
    pub descriptor: OpDescriptor,
    pub input: RawTensor,
    pub output: RawTensor,
    /// The whole tensor's offset in the symmetric heap, if it is there.
    pub offset: Option<u64>,
    pub split: Split<'a>,
    /// The offsets in an all-to-all's input. For other operations they equal those of `split`.
    pub sent: SplitOffsets<'a>,
    pub factor: Factor,
}

impl CheckedSharded<'_> {
    fn gathers(&self) -> bool {
        matches!(self.descriptor.operation, Operation::AllGather | Operation::Broadcast)
    }

    /// Whether the result has a shard from rank slot `rank`, beside other ranks' shards. All ranks
    /// of a gather give the root's answer, so that they fail together.
    fn joins_shard_of(&self, rank: usize) -> bool {
        match self.descriptor.operation {
            Operation::AllGather | Operation::AllToAll => {
                self.split.num_rows > 0 && self.split.offsets.run_len(rank) > 0
            }
            Operation::Gather => self.input.len > 0,
            _ => false,
        }
    }

    fn in_bytes(&self, len: usize) -> usize {
        len.saturating_mul(self.descriptor.dtype.size())
    }

    fn max_shard_bytes(&self) -> usize {
        let longest =
            self.split.offsets.shortest_and_longest().1.max(self.sent.shortest_and_longest().1);
        self.in_bytes(longest.saturating_mul(self.split.num_rows))
    }

    fn has_long_runs(&self) -> bool {
        self.split.num_rows == 1
            || self.in_bytes(self.split.offsets.shortest_and_longest().0) >= LONG_RUN_BYTES
    }
}

/// Checks that an uneven all-to-all's lengths are multiples of the row whose shape the caller gave.
fn check_whole_rows(lens: [&[usize]; 2], row: &[usize]) -> Result<()> {
    match lens.into_iter().flatten().find(|len| !len.is_multiple_of(product(row))) {
        Some(len) => {
            Err(Error::invalid(format!("{len} elements are not whole rows of the shape {row:?}")))
        }
        None => Ok(()),
    }
}

impl Collectives {
    pub fn all_gather(
        &self,
        input: &TensorRef<'_>,
        output: &TensorRef<'_>,
        along: Along<'_>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let checked = self.check_along([input, output], None, along, options);
        self.launch_sharded(checked, options)
    }

    pub fn reduce_scatter(
        &self,
        input: &TensorRef<'_>,
        output: &TensorRef<'_>,
        op: ReduceOp,
        along: Along<'_>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let checked = self.check_along([input, output], Some(op), along, options);
        self.launch_sharded(checked, options)
    }

    pub fn all_to_all(
        &self,
        tensors: [&TensorRef<'_>; 2],
        lens: Option<[&[usize]; 2]>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let (rank, n) = (self.runtime.rank(), self.runtime.num_ranks());
        let offsets_of = |index: usize| {
            let (name, len) = (["input", "output"][index], tensors[index].raw.len);
            let lens = lens.map(|lens| lens[index]);
            lens.map_or(Ok(()), |lens| check_count(&format!("{name}_lens"), lens, n))?;
            let offsets =
                lens.map_or(SplitOffsets::equal(0..n, len / n), |it| SplitOffsets::of(it, 1));
            match lens {
                _ if offsets.row_len() == len => Ok(offsets),
                None => Err(Error::invalid(format!(
                    "the {name} has {len} elements, which do not divide by {n} ranks"
                ))),
                Some(lens) => Err(Error::invalid(format!(
                    "the {name} has {len} elements, but its lengths are {lens:?}"
                ))),
            }
        };
        let checked = || {
            let (sent, received) = (offsets_of(0)?, offsets_of(1)?);
            if sent.run_len(rank) != received.run_len(rank) {
                return Err(Error::invalid(format!(
                    "this rank sends itself {} elements, but expects {}",
                    sent.run_len(rank),
                    received.run_len(rank)
                )));
            }
            let checked = self.check_sharded(
                Operation::AllToAll,
                tensors,
                Split::flat(received, lens.is_some()),
                None,
                options,
            )?;
            if checked.input.overlaps(&checked.output) {
                return Err(Error::invalid("all_to_all's input and output overlap"));
            }
            match (lens, options.shape) {
                (Some(lens), Some(row)) => check_whole_rows(lens, row)?,
                _ => check_shape(options.shape, checked.input.len)?,
            }
            Ok(CheckedSharded { sent, offset: None, ..checked })
        };
        self.launch_sharded(checked(), options)
    }

    /// `op` is that of a collective that reduces.
    pub(super) fn check_sharded<'a>(
        &self,
        operation: Operation,
        [input, output]: [&TensorRef<'_>; 2],
        split: Split<'a>,
        op: Option<ReduceOp>,
        options: &CallOptions<'a>,
    ) -> Result<CheckedSharded<'a>> {
        let call = self.admit_collective(operation, options)?;
        let mut descriptor = OpDescriptor {
            uneven: split.uneven,
            ..OpDescriptor::new(operation, input.raw.dtype, AlgoProto::OneShotPush)
        };
        let offset =
            self.runtime.symmetric_offset(if descriptor.reduces() { input } else { output })?;
        let (input, output) = (
            self.runtime.check_tensor(input, call.capturing)?,
            self.runtime.check_tensor(output, call.capturing)?,
        );
        if input.dtype != output.dtype {
            return Err(Error::invalid(format!(
                "the input is of {}, but the output of {}",
                input.dtype, output.dtype
            )));
        }
        let factor = op.map(|op| self.check_reduction(&mut descriptor, op, options, call));
        let (factor, sent) = (factor.transpose()?.unwrap_or_default(), split.offsets);
        Ok(CheckedSharded { call, descriptor, input, output, offset, sent, split, factor })
    }

    /// Checks an all-gather, or with `op` a reduce-scatter.
    fn check_along<'a>(
        &self,
        tensors: [&TensorRef<'_>; 2],
        op: Option<ReduceOp>,
        along: Along<'a>,
        options: &CallOptions<'a>,
    ) -> Result<CheckedSharded<'a>> {
        let operation = op.map_or(Operation::AllGather, |_| Operation::ReduceScatter);
        let (rank, gathers) = (self.runtime.rank(), op.is_none());
        let split = along.split(tensors[0].raw.len, gathers, rank, self.runtime.num_ranks())?;
        let checked = self.check_sharded(operation, tensors, split, op, options)?;
        let CheckedSharded { input, output, split, .. } = &checked;
        let needed = split.num_rows.saturating_mul(if gathers {
            split.offsets.row_len()
        } else {
            split.offsets.run_len(rank)
        });
        if output.len != needed {
            return Err(Error::invalid(format!(
                "{operation} of {} elements gives {needed}, but the output has {}",
                input.len, output.len
            )));
        }
        let (whole, shard) = if gathers { (output, input) } else { (input, output) };
        let in_place = || {
            split.num_rows == 1
                && shard.address
                    == whole.address + checked.in_bytes(split.offsets.start(rank)) as u64
        };
        if shard.overlaps(whole) && !in_place() {
            return Err(Error::invalid(format!(
                "{operation}'s input and output overlap, other than as this rank's shard"
            )));
        }
        Ok(checked)
    }

    /// Returns the bytes of a shard in one tile, and the number of tiles in the largest shard that
    /// this rank knows of. Through the workspace, a tile takes at most a cell of those bytes.
    fn shard_tiling(&self, checked: &CheckedSharded<'_>, method: AlgoProto) -> (usize, usize) {
        let (sizes, bytes) = (&self.runtime.memory.layout().sizes, checked.max_shard_bytes());
        let slice = match checked.descriptor.operation {
            // The kernel cuts its own tiles.
            _ if method.is_along_rails() => return (0, 0),
            // The ranks do not know each other's sizes yet.
            Operation::AllToAll if checked.split.uneven => sizes.tuning.max_cell_bytes,
            _ if method.is_zero_copy() => {
                // A tile of an all-reduce over eight ranks keeps a coop busy, and so do as many
                // bytes here.
                let most =
                    sizes.tuning.zero_copy_row_bytes * (8 / self.runtime.num_ranks()).clamp(2, 4);
                bytes
                    .div_ceil(sizes.tuning.target_tiles)
                    .max(1)
                    .next_multiple_of(sizes.tuning.min_row_bytes)
                    .min(most)
            }
            _ if method.is_packets() => self.tiling(method, bytes).slice_bytes,
            _ => self.tiling(method, bytes).longest_slice,
        };
        let in_cells = !method.is_zero_copy() && !method.is_packets();
        (
            slice,
            bytes.div_ceil(if in_cells {
                slice.min(self.runtime.layout().cells().1)
            } else {
                slice
            }),
        )
    }

    /// Picks the cheapest possible method. The choice depends only on what the ranks agree on.
    fn choose_sharded_method(
        &self,
        checked: &CheckedSharded<'_>,
        algorithm: Algorithm,
    ) -> Result<AlgoProto> {
        let (layout, split) = (self.runtime.memory.layout(), &checked.split);
        let to_all = checked.descriptor.is_pairwise();
        let possible = |&method: &AlgoProto| match method {
            AlgoProto::OneShotPush => true,
            _ if !layout.all_mapped => false,
            _ if checked.descriptor.is_general() => method == AlgoProto::OneShotPull,
            AlgoProto::OneShotPackets => {
                let (slice, tiles) = self.shard_tiling(checked, method);
                let whole_payloads = split.num_rows == 1
                    || checked.in_bytes(split.offsets.run_len(0)).is_multiple_of(8);
                // The packet kernel checks the root in each tile, and an empty tensor has none.
                let is_empty_and_rooted = checked.descriptor.is_rooted() && tiles == 0;
                !to_all
                    && !split.uneven
                    && !is_empty_and_rooted
                    && whole_payloads
                    && slice * tiles <= layout.packet_bank_bytes()
            }
            AlgoProto::OneShotZeroCopy => {
                layout.is_small_and_mapped() && checked.offset.is_some() && checked.has_long_runs()
            }
            _ => true,
        };
        let asked = |&method: &AlgoProto| {
            let pushes =
                OpDescriptor { method, ..checked.descriptor }.algorithm() == Algorithm::OneShotPush;
            match algorithm {
                Algorithm::Auto => !to_all || pushes,
                _ => pushes == matches!(algorithm, Algorithm::OneShotPush | Algorithm::TwoShotPush),
            }
        };
        let time = |method: AlgoProto| {
            method.sharded_time_us(
                self.link,
                self.runtime.num_ranks(),
                checked.gathers(),
                checked.max_shard_bytes(),
            )
        };
        let num_shards = if checked.descriptor.is_rooted() { 1 } else { self.runtime.num_ranks() };
        let whole_bytes = checked.max_shard_bytes().saturating_mul(num_shards);
        if let Some((rails_us, method)) =
            self.rail_method(checked.descriptor, algorithm, whole_bytes)?
        {
            // A small buffer's sharded sums stay in rank order.
            let may_gain = self.runtime.num_ranks() > MAX_SPECIALISED_RANKS
                && !split.uneven
                && !checked.descriptor.reduces();
            if layout.sizes.is_large || (may_gain && rails_us < time(AlgoProto::OneShotPush)) {
                return Ok(method);
            }
        }
        [
            AlgoProto::OneShotPackets,
            AlgoProto::OneShotPush,
            AlgoProto::OneShotPull,
            AlgoProto::OneShotZeroCopy,
        ]
        .into_iter()
        .filter(asked)
        .filter(possible)
        .min_by(|&a, &b| time(a).total_cmp(&time(b)))
        .ok_or_else(|| ErrorKind::NeedsMappedPeers { algorithm: algorithm.to_string() }.into())
    }

    /// Checks that each shard that the call joins has an active rank. False if it joins none.
    fn check_shards(&self, checked: &CheckedSharded<'_>) -> Result<bool> {
        let layout = self.runtime.memory.layout();
        let mut sources = (0..self.runtime.num_ranks()).filter(|&it| checked.joins_shard_of(it));
        sources.try_fold(false, |_, rank| layout.check_active(rank).map(|()| true))
    }

    /// The two lists of `SplitArgs`. A large buffer's uneven shards have too many bounds for those, so
    /// this launches kernels that store them. The collective must be launched even if that fails.
    fn pass_bounds(
        &self,
        checked: &CheckedSharded<'_>,
        collective: CollectiveArgs,
    ) -> ([[u64; MAX_SMALL_RANKS + 1]; 2], Result<()>) {
        let (n, lists) = (self.runtime.num_ranks(), [checked.split.offsets, checked.sent]);
        let mut words = [[0; _]; 2];
        let bounds = |index: usize| lists[index].bounds(n).map(|len| checked.in_bytes(len) as u64);
        for (index, (words, list)) in words.iter_mut().zip(lists).enumerate() {
            let stored =
                offset_of!(StateRegion, bounds.bounds) + index * (n + 1) * size_of::<u64>();
            match list.lens {
                _ if !self.runtime.layout().sizes.is_large => {
                    words.iter_mut().zip(bounds(index)).for_each(|(to, bound)| *to = bound)
                }
                Some(_) => words[0] = self.runtime.memory.persistent.at(stored),
                None => words[1..4].copy_from_slice(
                    &[checked.in_bytes(list.run), list.ranks[0], list.ranks[1]].map(|it| it as u64),
                ),
            }
        }
        let (mut all, mut outcome) = (bounds(0).chain(bounds(1)), Ok(()));
        let count = if words[0][0] | words[1][0] == 0 {
            0
        } else {
            (2 * n + 2).div_ceil(BOUNDS_PER_LAUNCH)
        };
        for index in 0..count as u64 {
            let args = BoundsArgs {
                collective,
                index,
                bounds: std::array::from_fn(|_| all.next().unwrap_or(0)),
            };
            // SAFETY: these are the kernel's arguments, and it takes no tensor.
            outcome = outcome
                .and(unsafe { self.runtime.launch(Kernel::StoreBounds, &args, 1, checked.call) });
        }
        (words, outcome)
    }

    pub(super) fn launch_sharded(
        &self,
        checked: Result<CheckedSharded<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let checked = self.runtime.or_fail(checked)?;
        let needs_all =
            !options.allow_absent && self.runtime.or_fail(self.check_shards(&checked))?;
        let method =
            self.runtime.or_fail(self.choose_sharded_method(&checked, options.algorithm))?;
        let (slice_bytes, tiles) = self.shard_tiling(&checked, method);
        let num_tiles = self.runtime.or_fail(count_items(tiles, checked.max_shard_bytes()))?;

        let CheckedSharded { call, descriptor, input, output, split, .. } = &checked;
        let descriptor = OpDescriptor { method, ..*descriptor };
        // The elements of the whole tensor, which in a gather or a scatter only the root has.
        let len = match descriptor.operation {
            Operation::Gather => input.len.saturating_mul(self.runtime.num_ranks()),
            Operation::Scatter => output.len.saturating_mul(self.runtime.num_ranks()),
            _ => input.len.max(output.len),
        };
        let to_all = descriptor.operation == Operation::AllToAll;
        let agreed_len =
            if to_all && split.uneven { options.shape.map_or(0, product) } else { len };
        let header =
            Header::new(descriptor, agreed_len, checked.offset.filter(|_| method.is_zero_copy()));
        let header = match options.shape {
            // This shape is of one shard, and the header's is of the whole.
            Some(shape) if descriptor.is_pairwise() && !to_all && shape.len() > 1 => {
                header.with_tensor_shape(Some(&[&[self.runtime.num_ranks()], shape].concat()))
            }
            shape if to_all || descriptor.is_rooted() => header.with_tensor_shape(shape),
            _ => header.with_shape(&split.shape[..split.dimensions], split.dim),
        };
        // On rails the ranks compare no sizes, pair by pair.
        let sizes = split.offsets.lens.filter(|_| method.is_along_rails());
        let header = sizes.into_iter().fold(header, Header::with_digest);
        let is_root = descriptor.root == self.runtime.rank();
        let writes = match descriptor.operation {
            Operation::Reduce | Operation::Gather => is_root,
            // The root only reads a tensor that is in place.
            Operation::Broadcast | Operation::Scatter => !is_root || !input.overlaps(output),
            _ => true,
        };
        let outputs = if writes { std::slice::from_ref(output) } else { &[] };
        let regular = !split.uneven && !descriptor.is_rooted() && checked.has_long_runs();
        let mut mode = self.split_mode(method);
        mode.set(AlgoMode::REGULAR, regular);
        mode.set(AlgoMode::UNEVEN, split.uneven);
        mode.set(AlgoMode::ROOTED, descriptor.is_rooted());
        mode.set(AlgoMode::NEEDS_ALL, needs_all);
        let kernel = descriptor.kernel();
        let zero_copy = || self.shard_tiling(&checked, AlgoProto::OneShotZeroCopy);
        let may_skip_workspace = options.algorithm == Algorithm::Auto
            && regular
            && !to_all
            && !method.is_packets()
            && !method.is_zero_copy()
            && !method.is_along_rails();
        let whole = *if checked.gathers() { output } else { input };
        let describe =
            || (OpDescriptor { method: AlgoProto::OneShotZeroCopy, ..descriptor }, zero_copy().0);
        let registered =
            may_skip_workspace.then(|| self.registered([whole; 2], describe)).flatten();
        let header = header.with_registered(registered.is_some());
        self.collective((header, len, checked.in_bytes(len)), outputs, *call, |collective| {
            let grid = self.tile_grid((tiles, slice_bytes), method, *call);
            let shards = ShardArgs {
                collective: grid.apply(collective),
                input: input.address,
                output: output.address,
                num_rows: split.num_rows as u64,
                pitch: checked.in_bytes(split.offsets.row_len()) as u64,
                max_bytes: checked.max_shard_bytes() as u64,
                slice_bytes: slice_bytes as u32,
                reduction: descriptor.reduction(),
                method: mode,
                num_tiles,
                run: checked.in_bytes(split.offsets.run_len(descriptor.root)) as u32,
                root: descriptor.root as u32,
            };
            let (coops, call) = (grid.coops, &grid.call);
            if method.is_packets() {
                // SAFETY: these are the kernel's arguments, and the tensors match the split.
                return unsafe { self.runtime.launch(kernel, &shards, coops, *call) };
            }
            let ([offsets, sent_offsets], stored) = self.pass_bounds(&checked, collective);
            let args = SplitArgs { shards, offsets, sent_offsets, factor: checked.factor };
            if method.is_along_rails() {
                // SAFETY: as above.
                return stored
                    .and(unsafe { self.launch_along_rails(args, descriptor.operation, *call) });
            }
            let Some(tensors) = registered else {
                // SAFETY: as above.
                return stored.and(unsafe { self.runtime.launch(kernel, &args, coops, *call) });
            };
            let kernel = match checked.gathers() {
                true => Kernel::GatherRegistered,
                false => Kernel::ScatterRegistered(descriptor.dtype),
            };
            let (args, coops) =
                (RegisteredSplitArgs { call: args, tensors }, coops.max(zero_copy().1 + 1));
            // SAFETY: as above, and whoever registered the tensors lets the peers use them.
            unsafe { self.runtime.launch(kernel, &args, coops, *call) }
        })
    }
}
