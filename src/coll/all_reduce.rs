//! All-reduce: its checks, its choice of method, and its tiling.

use super::Collectives;
use super::launch::{TileGrid, check_shape, count_items};
use crate::base::{Algorithm, DType, Error, ErrorKind, Operation, ReduceOp, Reduction, Result};
use crate::device::{RawTensor, TensorRef};
use crate::memory::Hosts;
use crate::memory::RailPlan;
use crate::protocol::abi::{
    self, AllReduceArgs, Factor, GeneralReduceArgs, ReducePlan, RegisteredArgs,
};
use crate::protocol::{AlgoProto, Header, Kernel, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall};

/// Where tiles are large, a tensor is cut only into slices of at least this size, or a cell's.
const LARGE_SLICE_BYTES: usize = 64 << 10;

/// How a tensor is cut into tiles, assuming that no rank slot is vacant. A tile has one *slice* in
/// a one-shot method, and one for each rank in a two-shot method.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tiling {
    /// The size of a slice, with the workspace's current cells.
    pub slice_bytes: usize,
    /// The size of a slice with the largest cells, which a later change may bring.
    pub longest_slice: usize,
    /// The size of a cell, which is the workspace that one tile has for one peer.
    pub cell_bytes: usize,
    pub num_tiles: usize,
}

/// An all-reduce's arguments, checked.
pub(crate) struct CheckedAllReduce<'a> {
    pub call: CheckedCall<'a>,
    pub input: RawTensor,
    pub output: RawTensor,
    /// The offsets of the input and the output in the symmetric heap, if they are there.
    offsets: [Option<u64>; 2],
    pub shape: Option<&'a [usize]>,
    /// Its method is a placeholder; see `described`.
    pub descriptor: OpDescriptor,
    factor: Factor,
}

/// What the choice of a method depends on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Problem {
    pub bytes: usize,
    /// Whether the input and the output are symmetric.
    pub symmetric: [bool; 2],
    pub in_place: bool,
    pub is_general: bool,
}

impl CheckedAllReduce<'_> {
    pub fn problem(&self) -> Problem {
        Problem {
            bytes: self.input.bytes(),
            symmetric: self.offsets.map(|offset| offset.is_some()),
            in_place: self.input.address == self.output.address,
            is_general: self.descriptor.is_general(),
        }
    }

    fn described(&self, method: AlgoProto) -> OpDescriptor {
        OpDescriptor { method, ..self.descriptor }
    }

    /// The header that all ranks must match, and the element count for the profiler.
    pub fn header(&self, method: AlgoProto) -> (Header, usize) {
        let [input, output] = match method {
            AlgoProto::OneShotZeroCopy => [self.offsets[0], None],
            AlgoProto::TwoShotZeroCopy => self.offsets,
            _ => [None; 2],
        };
        let header = Header::new(self.described(method), self.input.len, input);
        (header.with_output(output), self.input.len)
    }

    pub fn kernel(&self, method: AlgoProto) -> Kernel {
        self.described(method).kernel()
    }

    pub fn plan(&self, method: AlgoProto, tiling: Tiling) -> Result<ReducePlan> {
        Ok(ReducePlan {
            input: self.input.address,
            output: self.output.address,
            bytes: self.input.bytes() as u64,
            slice_bytes: tiling.slice_bytes as u32,
            reduction: self.described(method).reduction(),
            method: method.mode(),
            num_tiles: count_items(tiling.num_tiles, self.input.bytes())?,
            cell_bytes: tiling.cell_bytes as u32,
            longest_slice: tiling.longest_slice as u32,
        })
    }
}

impl Collectives {
    pub fn all_reduce(
        &self,
        input: &TensorRef<'_>,
        output: &TensorRef<'_>,
        op: ReduceOp,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let plan = || {
            let checked =
                self.check_all_reduce(Operation::AllReduce, op, [input, output], options)?;
            let (method, tiling) =
                self.plan_all_reduce(checked.problem(), checked.descriptor, options.algorithm)?;
            Ok((checked.plan(method, tiling)?, method, checked))
        };
        let (plan, method, checked) = self.runtime.or_fail(plan())?;
        let kernel = checked.kernel(method);
        let (header, size) = checked.header(method);
        let may_skip_workspace = options.algorithm == Algorithm::Auto
            && !method.is_packets()
            && !method.is_zero_copy()
            && !method.is_along_rails();
        let zero_copy = || self.tiling(AlgoProto::TwoShotZeroCopy, checked.input.bytes());
        let describe = || (checked.described(AlgoProto::TwoShotZeroCopy), zero_copy().slice_bytes);
        let registered = may_skip_workspace
            .then(|| self.registered([checked.input, checked.output], describe))
            .flatten();
        let header = header.with_tensor_shape(checked.shape).with_registered(registered.is_some());
        self.collective(
            (header, size, checked.input.bytes()),
            &[checked.output],
            checked.call,
            |collective| {
                if method.is_along_rails() {
                    return self.all_reduce_along_rails(collective, &checked, method);
                }
                let grid = self.reduce_grid(&plan, method, checked.call);
                let (args, coops) =
                    (AllReduceArgs { collective: grid.apply(collective), plan }, grid.coops);
                if kernel == Kernel::AllReduceGeneral {
                    let args = GeneralReduceArgs { call: args, factor: checked.factor };
                    // SAFETY: these are the kernel's arguments, and all tensors have been checked.
                    return unsafe { self.runtime.launch(kernel, &args, coops, grid.call) };
                }
                let Some(tensors) = registered else {
                    // SAFETY: these are the kernel's arguments, and both tensors have been checked.
                    return unsafe { self.runtime.launch(kernel, &args, coops, grid.call) };
                };
                let args = RegisteredArgs { call: args, tensors };
                let kernel = Kernel::AllReduceRegistered(checked.input.dtype);
                let coops = zero_copy().num_tiles.max(plan.num_tiles as usize) + 1;
                // SAFETY: as above, and whoever registered the tensors lets the peers use them.
                unsafe { self.runtime.launch(kernel, &args, coops, checked.call) }
            },
        )
    }

    pub(super) fn plan_all_reduce(
        &self,
        problem: Problem,
        descriptor: OpDescriptor,
        algorithm: Algorithm,
    ) -> Result<(AlgoProto, Tiling)> {
        let tiling = |method| self.tiling(method, problem.bytes);
        let by_rails = self
            .rail_method(descriptor, algorithm, problem.bytes)?
            .map(|it| (it.1, Tiling::default()));
        if let Some(plan) = by_rails.filter(|_| self.runtime.layout().sizes.is_large) {
            return Ok(plan);
        }
        // One host's part of an average of integers would lose its remainder.
        let must_be_flat =
            descriptor.op == ReduceOp::Avg && matches!(descriptor.dtype, DType::I32 | DType::I64);
        let method = self.choose_method(problem, algorithm, |method| Some(tiling(method)))?;
        // A tensor large enough for two shots also gains from keeping most bytes off the network.
        let may_be_hierarchical = algorithm == Algorithm::Auto
            && method == AlgoProto::TwoShotPush
            && !problem.is_general
            && !must_be_flat;
        let (method, tiling) =
            match self.hierarchical_tiling(problem.bytes).filter(|_| may_be_hierarchical) {
                Some(tiling) => (AlgoProto::Hierarchical, tiling),
                None => (method, tiling(method)),
            };
        // The more hosts share a cell, the shorter are the messages between them. A ring's stay long.
        let RailPlan { num_hosts, num_rails, lanes, cell_bytes } = self.rails;
        let on_ring = (problem.bytes / (num_hosts * num_rails)).min(lanes.1);
        let sharers = if method == AlgoProto::Hierarchical { num_hosts } else { 1 };
        let slice_bytes = tiling.longest_slice.min(cell_bytes / 2 / sharers);
        // A ring's average rounds each host's share, which a small buffer's does not.
        let is_ring_better = slice_bytes < LARGE_SLICE_BYTES
            && on_ring >= LARGE_SLICE_BYTES
            && descriptor.op != ReduceOp::Avg;
        Ok(by_rails
            .filter(|_| is_ring_better)
            .map_or((method, tiling), |it| (AlgoProto::Ring, it.1)))
    }

    pub(super) fn all_reduce_along_rails(
        &self,
        collective: abi::CollectiveArgs,
        checked: &CheckedAllReduce<'_>,
        method: AlgoProto,
    ) -> Result<()> {
        let tensors = ([checked.input.address, checked.output.address], checked.input.bytes());
        // SAFETY: both tensors have been checked.
        unsafe {
            self.launch_unsharded(
                collective,
                OpDescriptor { method, ..checked.descriptor },
                tensors,
                checked.call,
            )
        }
    }

    pub(super) fn reduce_grid<'a>(
        &self,
        plan: &ReducePlan,
        method: AlgoProto,
        call: CheckedCall<'a>,
    ) -> TileGrid<'a> {
        let slices = self.hosts.as_ref().filter(|_| method == AlgoProto::Hierarchical);
        let row_bytes = plan.slice_bytes as usize * slices.map_or(1, Hosts::count);
        self.tile_grid((plan.num_tiles as usize, row_bytes), method, call)
    }

    pub(crate) fn check_all_reduce<'a>(
        &self,
        operation: Operation,
        op: ReduceOp,
        [input, output]: [&TensorRef<'_>; 2],
        options: &CallOptions<'a>,
    ) -> Result<CheckedAllReduce<'a>> {
        let call = self.admit_collective(operation, options)?;
        let offsets =
            [self.runtime.symmetric_offset(input)?, self.runtime.symmetric_offset(output)?];
        let (input, output) = (
            self.runtime.check_tensor(input, call.capturing)?,
            self.runtime.check_tensor(output, call.capturing)?,
        );
        input.check_like(&output)?;
        let mut descriptor = OpDescriptor::new(operation, input.dtype, AlgoProto::OneShotPush);
        let factor = self.check_reduction(&mut descriptor, op, options, call)?;
        check_shape(options.shape, input.len)?;
        if input.address != output.address && input.overlaps(&output) {
            return Err(Error::invalid(format!("{operation}'s input and output partly overlap")));
        }
        Ok(CheckedAllReduce {
            call,
            input,
            output,
            offsets,
            shape: options.shape,
            descriptor,
            factor,
        })
    }

    /// Picks the cheapest possible method. The choice depends only on what the ranks agree on:
    /// never on alignment, the SM budget, or what an epoch can change. `tiling` gives a method's
    /// tiling, or `None` if the caller cannot use that method.
    pub(crate) fn choose_method(
        &self,
        Problem { bytes, symmetric, in_place, is_general }: Problem,
        algorithm: Algorithm,
        tiling: impl Fn(AlgoProto) -> Option<Tiling>,
    ) -> Result<AlgoProto> {
        let layout = self.runtime.layout();
        let symmetric = symmetric.map(|it| it && layout.maps_all_heaps());
        let possible = |method: &AlgoProto| match (method, tiling(*method)) {
            (_, None) | (AlgoProto::Hierarchical | AlgoProto::Ring | AlgoProto::Tree, _) => false,
            (AlgoProto::OneShotPush | AlgoProto::TwoShotPush, _) => true,
            _ if !layout.all_mapped => false,
            (AlgoProto::OneShotPull | AlgoProto::TwoShotPull, _) => true,
            _ if is_general => false,
            (
                AlgoProto::OneShotPackets | AlgoProto::TwoShotPackets,
                Some(Tiling { slice_bytes, num_tiles, .. }),
            ) => method.shots() * slice_bytes * num_tiles <= layout.packet_bank_bytes(),
            // Some ranks may work in place and others not, so `Auto` never picks this.
            (AlgoProto::OneShotZeroCopy, _) => {
                symmetric[0] && !in_place && algorithm != Algorithm::Auto
            }
            (AlgoProto::TwoShotZeroCopy, _) => symmetric == [true; 2],
        };
        AlgoProto::ALL
            .into_iter()
            .filter(|method| algorithm == Algorithm::Auto || algorithm == method.algorithm())
            .filter(possible)
            .map(|method| {
                (method.all_reduce_time_us(self.link, self.runtime.num_ranks(), bytes), method)
            })
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, method)| method)
            .ok_or_else(|| ErrorKind::NeedsMappedPeers { algorithm: algorithm.to_string() }.into())
    }

    /// The tiling of a hierarchical all-reduce, if one is allowed. A tile then has a slice for each
    /// host and rail.
    fn hierarchical_tiling(&self, bytes: usize) -> Option<Tiling> {
        let (layout, sizes) = (self.runtime.layout(), &self.runtime.layout().sizes);
        let hosts = self.hosts.as_ref().filter(|_| self.reduction == Reduction::Fast)?;
        let (num_shards, cell_bytes) = (hosts.num_rails() * hosts.count(), layout.cells().1);
        let longest_slice =
            bytes.div_ceil(num_shards).next_multiple_of(16).min(sizes.tuning.max_cell_bytes);
        let slice_bytes = abi::hierarchical_slice_bytes(
            longest_slice as u32,
            cell_bytes as u32,
            hosts.count() as u32,
        ) as usize;
        (slice_bytes > 0 && sizes.has_cells_for_hosts()).then(|| Tiling {
            slice_bytes,
            longest_slice,
            cell_bytes,
            num_tiles: bytes.div_ceil(num_shards * slice_bytes),
        })
    }

    /// The tiling of `bytes`, in about as many tiles as suit the back end.
    pub(crate) fn tiling(&self, method: AlgoProto, bytes: usize) -> Tiling {
        let layout = self.runtime.memory.layout();
        let target_tiles = match method {
            _ if method.is_packets() => layout.sizes.tuning.target_packet_tiles,
            _ if layout.has_large_tiles() => {
                let slices = if method.shots() == 1 { 1 } else { self.runtime.num_ranks() };
                (bytes / slices / LARGE_SLICE_BYTES)
                    .clamp(1, layout.sizes.tuning.target_tiles.min(16))
            }
            _ => layout.sizes.tuning.target_tiles,
        };
        self.tiling_for(target_tiles, method, bytes)
    }

    /// The tiling of `bytes` in at most `target_tiles` tiles, or more if the slices would be too
    /// long.
    pub(crate) fn tiling_for(
        &self,
        target_tiles: usize,
        method: AlgoProto,
        bytes: usize,
    ) -> Tiling {
        let layout = self.runtime.layout();
        let (tuning, cell_bytes) = (layout.sizes.tuning, layout.cells().1);
        let slices_per_tile = if method.shots() == 1 { 1 } else { self.runtime.num_ranks() };
        let (min_bytes, max_bytes) = match method {
            // A GPU has code for three slice sizes. In the largest, a thread has 128 bytes in
            // flight.
            _ if method.is_packets() => {
                let longest = (16 / self.runtime.num_ranks().next_power_of_two()).max(2);
                (tuning.packet_row_bytes, longest * tuning.packet_row_bytes)
            }
            AlgoProto::OneShotZeroCopy | AlgoProto::TwoShotZeroCopy => {
                (tuning.min_row_bytes, tuning.zero_copy_row_bytes)
            }
            AlgoProto::TwoShotPush => (tuning.min_row_bytes, cell_bytes / 2),
            _ => (tuning.min_row_bytes, cell_bytes),
        };
        let wanted =
            bytes.div_ceil(slices_per_tile * target_tiles).max(1).next_multiple_of(min_bytes);
        let slice_bytes = if method.is_packets() && wanted > 2 * min_bytes {
            max_bytes
        } else {
            wanted.min(max_bytes)
        };
        let longest_slice = wanted.min(tuning.max_cell_bytes);
        Tiling {
            slice_bytes,
            longest_slice,
            cell_bytes,
            num_tiles: bytes.div_ceil(slices_per_tile * slice_bytes),
        }
    }
}
