//! The collectives that cut a tensor into a share for each rank. `cuda/shares/cut.cuh` has the
//! terms.

use super::Collectives;
use super::launch::{check_dtype, check_shape, count_items, product};
use super::split::{Along, Split, SplitOffsets, check_count};
use crate::base::{Algorithm, Error, ErrorKind, Operation, ReduceOp, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::{AlgoMode, LONG_RUN_BYTES, ShardArgs, SplitArgs};
use crate::protocol::{AlgoProto, Header, OpDescriptor, REDUCIBLE};
use crate::runtime::{CallOptions, CheckedCall};

/// A call, checked.
struct Request<'a> {
    call: CheckedCall<'a>,
    /// Its method is yet to be chosen.
    what: OpDescriptor,
    input: RawTensor,
    output: RawTensor,
    /// Of the whole tensor, if it is symmetric.
    offset: Option<u64>,
    cut: Split,
    /// An all-to-all's input.
    sent: SplitOffsets,
}

impl Request<'_> {
    fn gathers(&self) -> bool {
        matches!(self.what.operation, Operation::AllGather | Operation::Broadcast)
    }

    fn in_bytes(&self, len: usize) -> usize {
        len.saturating_mul(self.what.dtype.size())
    }

    fn most_bytes(&self) -> usize {
        let longest =
            self.cut.cuts.shortest_and_longest().1.max(self.sent.shortest_and_longest().1);
        self.in_bytes(longest.saturating_mul(self.cut.num_rows))
    }

    fn has_long_runs(&self) -> bool {
        self.cut.num_rows == 1
            || self.in_bytes(self.cut.cuts.shortest_and_longest().0) >= LONG_RUN_BYTES
    }
}

/// An uneven all-to-all's lengths, where the caller has given the shape of a row.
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
        let request = self.cut_along(Operation::AllGather, [input, output], along, options);
        self.share(request, options)
    }

    pub fn reduce_scatter(
        &self,
        input: &TensorRef<'_>,
        output: &TensorRef<'_>,
        op: ReduceOp,
        along: Along<'_>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let request = self.cut_along(Operation::ReduceScatter, [input, output], along, options);
        self.share(
            request.map(|request| Request { what: OpDescriptor { op, ..request.what }, ..request }),
            options,
        )
    }

    /// A broadcast, or with `op` a reduction.
    pub fn broadcast_or_reduce(
        &self,
        tensor: &TensorRef<'_>,
        op: Option<ReduceOp>,
        root: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let operation = op.map_or(Operation::Broadcast, |_| Operation::Reduce);
        let request = self.runtime.memory.layout().check_active(root).and_then(|()| {
            let cuts = SplitOffsets::new(self.runtime.num_ranks(), |rank| {
                if rank == root { tensor.raw.len } else { 0 }
            });
            let mut request =
                self.request(operation, [tensor; 2], Split::flat(cuts, false), options)?;
            check_shape(options.shape, tensor.raw.len)?;
            (request.what.op, request.what.root) = (op.unwrap_or(ReduceOp::Sum), root);
            Ok(request)
        });
        self.share(request, options)
    }

    pub fn all_to_all(
        &self,
        tensors: [&TensorRef<'_>; 2],
        lens: Option<[&[usize]; 2]>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let (rank, n) = (self.runtime.rank(), self.runtime.num_ranks());
        let cuts_of = |side: usize| {
            let (name, len) = (["input", "output"][side], tensors[side].raw.len);
            let lens = lens.map(|lens| lens[side]);
            lens.map_or(Ok(()), |lens| check_count(&format!("{name}_lens"), lens, n))?;
            let cuts = SplitOffsets::new(n, |rank| lens.map_or(len / n, |lens| lens[rank]));
            match lens {
                _ if cuts.row() == len => Ok(cuts),
                None => Err(Error::invalid(format!(
                    "the {name} has {len} elements, which do not divide by {n} ranks"
                ))),
                Some(lens) => Err(Error::invalid(format!(
                    "the {name} has {len} elements, but its lengths are {lens:?}"
                ))),
            }
        };
        let request = || {
            let (sent, received) = (cuts_of(0)?, cuts_of(1)?);
            if sent.run(rank) != received.run(rank) {
                return Err(Error::invalid(format!(
                    "this rank sends itself {} elements, but expects {}",
                    sent.run(rank),
                    received.run(rank)
                )));
            }
            let request = self.request(
                Operation::AllToAll,
                tensors,
                Split::flat(received, lens.is_some()),
                options,
            )?;
            if request.input.overlaps(&request.output) {
                return Err(Error::invalid("all_to_all's input and output overlap"));
            }
            match (lens, options.shape) {
                (Some(lens), Some(row)) => check_whole_rows(lens, row)?,
                _ => check_shape(options.shape, request.input.len)?,
            }
            Ok(Request { sent, offset: None, ..request })
        };
        self.share(request(), options)
    }

    fn request<'a>(
        &self,
        operation: Operation,
        [input, output]: [&TensorRef<'_>; 2],
        cut: Split,
        options: &CallOptions<'a>,
    ) -> Result<Request<'a>> {
        let call = self.admit_collective(operation, options)?;
        let what = OpDescriptor {
            uneven: cut.uneven,
            ..OpDescriptor::new(operation, input.raw.dtype, AlgoProto::OneShotPush)
        };
        let offset = self.runtime.symmetric_offset(if what.reduces() { input } else { output })?;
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
        if what.reduces() {
            check_dtype(operation, input.dtype, REDUCIBLE)?;
        }
        Ok(Request { call, what, input, output, offset, sent: cut.cuts, cut })
    }

    fn cut_along<'a>(
        &self,
        operation: Operation,
        tensors: [&TensorRef<'_>; 2],
        along: Along<'_>,
        options: &CallOptions<'a>,
    ) -> Result<Request<'a>> {
        let (rank, gathers) = (self.runtime.rank(), operation == Operation::AllGather);
        let cut = along.cut(tensors[0].raw.len, gathers, rank, self.runtime.num_ranks())?;
        let request = self.request(operation, tensors, cut, options)?;
        let Request { input, output, cut, .. } = &request;
        let needed =
            cut.num_rows.saturating_mul(if gathers { cut.cuts.row() } else { cut.cuts.run(rank) });
        if output.len != needed {
            return Err(Error::invalid(format!(
                "{operation} of {} elements gives {needed}, but the output has {}",
                input.len, output.len
            )));
        }
        let (whole, share) = if gathers { (output, input) } else { (input, output) };
        let in_place = || {
            cut.num_rows == 1
                && share.address == whole.address + request.in_bytes(cut.cuts.at[rank]) as u64
        };
        if share.overlaps(whole) && !in_place() {
            return Err(Error::invalid(format!(
                "{operation}'s input and output overlap, other than as this rank's share"
            )));
        }
        Ok(request)
    }

    /// The bytes of a slice, of which the kernel uses no more than a cell if it goes through them;
    /// and how many the largest share that this rank knows of has.
    fn slices(&self, request: &Request<'_>, method: AlgoProto) -> (usize, usize) {
        let (sizes, bytes) = (&self.runtime.memory.layout().sizes, request.most_bytes());
        let slice = match request.what.operation {
            // The ranks do not know each other's sizes yet.
            Operation::AllToAll if request.cut.uneven => sizes.shape.max_cell_bytes,
            _ if method.is_zero_copy() => {
                // Eight ranks' rows of an all-reduce keep a team busy, and so do as many bytes
                // here.
                let most =
                    sizes.shape.zero_copy_row_bytes * (8 / self.runtime.num_ranks()).clamp(2, 4);
                bytes
                    .div_ceil(sizes.shape.target_tiles)
                    .max(1)
                    .next_multiple_of(sizes.shape.min_row_bytes)
                    .min(most)
            }
            _ if method.is_packets() => self.cut(method, bytes).slice,
            _ => self.cut(method, bytes).longest_slice,
        };
        let in_cells = !method.is_zero_copy() && !method.is_packets();
        (slice, bytes.div_ceil(if in_cells { slice.min(sizes.cells().1) } else { slice }))
    }

    /// Depends only on what the ranks agree on.
    fn choose_for_shares(&self, request: &Request<'_>, algorithm: Algorithm) -> Result<AlgoProto> {
        let (layout, cut) = (self.runtime.memory.layout(), &request.cut);
        let to_all = request.what.operation == Operation::AllToAll;
        let possible = |&method: &AlgoProto| match method {
            AlgoProto::OneShotPush => true,
            _ if !layout.all_mapped => false,
            AlgoProto::OneShotPackets => {
                let (slice, tiles) = self.slices(request, method);
                let whole_payloads =
                    cut.num_rows == 1 || request.in_bytes(cut.cuts.run(0)).is_multiple_of(8);
                // That kernel checks the root in each tile, and there would be none.
                let is_empty_and_rooted = request.what.is_rooted() && tiles == 0;
                !to_all
                    && !cut.uneven
                    && !is_empty_and_rooted
                    && whole_payloads
                    && slice * tiles <= layout.packet_bank_bytes()
            }
            AlgoProto::OneShotZeroCopy => request.offset.is_some() && request.has_long_runs(),
            _ => true,
        };
        let asked = |&method: &AlgoProto| {
            let pushes =
                OpDescriptor { method, ..request.what }.algorithm() == Algorithm::OneShotPush;
            match algorithm {
                Algorithm::Auto => !to_all || pushes,
                _ => pushes == matches!(algorithm, Algorithm::OneShotPush | Algorithm::TwoShotPush),
            }
        };
        let time = |method: AlgoProto| {
            method.share_time_us(
                self.link,
                self.runtime.num_ranks(),
                request.gathers(),
                request.most_bytes(),
            )
        };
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

    fn share(&self, request: Result<Request<'_>>, options: &CallOptions<'_>) -> Result<()> {
        let request = self.runtime.or_fail(request)?;
        let method = self.runtime.or_fail(self.choose_for_shares(&request, options.algorithm))?;
        let (slice_bytes, tiles) = self.slices(&request, method);
        let num_tiles = self.runtime.or_fail(count_items(tiles, request.most_bytes()))?;

        let Request { call, what, input, output, cut, .. } = &request;
        let (what, len) = (OpDescriptor { method, ..*what }, input.len.max(output.len));
        let to_all = what.operation == Operation::AllToAll;
        let agreed_len = if to_all && cut.uneven { options.shape.map_or(0, product) } else { len };
        let header =
            Header::new(what, agreed_len, request.offset.filter(|_| method.is_zero_copy()));
        let header = match to_all || what.is_rooted() {
            true => header.with_tensor_shape(options.shape),
            false => header.with_shape(&cut.shape[..cut.dimensions], cut.dim),
        };
        // A broadcast only reads the root's tensor, and a reduction only writes that.
        let writes = !what.is_rooted() || (what.root == self.runtime.rank()) == what.reduces();
        let outputs = if writes { std::slice::from_ref(output) } else { &[] };
        let regular = !cut.uneven && !what.is_rooted() && request.has_long_runs();
        let mut mode = method.mode();
        mode.set(AlgoMode::REGULAR, regular);
        mode.set(AlgoMode::UNEVEN, cut.uneven);
        mode.set(AlgoMode::ROOTED, what.is_rooted());
        let kernel = method.kernel(what.operation, what.dtype);
        self.collective((header, len), outputs, *call, |collective| {
            let shards = ShardArgs {
                collective,
                input: input.address,
                output: output.address,
                num_rows: cut.num_rows as u64,
                pitch: request.in_bytes(cut.cuts.row()) as u64,
                most_bytes: request.most_bytes() as u64,
                slice_bytes: slice_bytes as u32,
                reduction: what.op as u32,
                method: mode,
                num_tiles,
                run: request.in_bytes(cut.cuts.run(what.root)) as u32,
                root: what.root as u32,
            };
            // The extra team exchanges the headers.
            let teams = tiles + 1;
            if method.is_packets() {
                // SAFETY: these are the kernel's arguments, and the tensors hold what the cut says.
                return unsafe { self.runtime.launch(kernel, &shards, teams, *call) };
            }
            let [offsets, sent_offsets] = [&cut.cuts, &request.sent]
                .map(|cuts| cuts.at.map(|len| request.in_bytes(len) as u64));
            // SAFETY: as above.
            unsafe {
                self.runtime.launch(
                    kernel,
                    &SplitArgs { shards, offsets, sent_offsets },
                    teams,
                    *call,
                )
            }
        })
    }
}
