//! Fetches: rows by index from a symmetric table. `cuda/fetch/` has the two protocols.

use super::Collectives;
use crate::base::{DType, Error, Operation, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::{CollectiveArgs, FetchArgs};
use crate::protocol::{AlgoProto, Header, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall};

/// The most bytes of all rows of one fetch. With it, the kernels' counts fit in 32 bits.
const MAX_OUTPUT_BYTES: usize = 1 << 36;
const MAX_ROW_BYTES: usize = 1 << 30;
/// The most bytes that a coop takes at a time, unless one row has more.
const MAX_ITEM_BYTES: usize = 64 << 10;
const COOPS_PER_SM: usize = 32;

/// A fetch's tensors, checked.
struct CheckedFetch {
    table: RawTensor,
    /// The table's offset in the heap.
    offset: u64,
    row_len: usize,
    indices: RawTensor,
    output: RawTensor,
}

impl Collectives {
    pub fn fetch(
        &self,
        tensors: [&TensorRef<'_>; 3],
        row_len: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let (runtime, layout) = (&self.runtime, self.runtime.layout());
        let check = |call: CheckedCall<'_>| self.check_fetch(tensors, row_len, call.capturing);
        let Some(channel) = layout.fetch_channel().filter(|_| layout.maps_all_heaps()) else {
            let call = runtime.or_fail(self.admit_collective(Operation::Fetch, options))?;
            runtime.or_fail(self.check_all_pairs(|| Operation::Fetch.to_string()))?;
            let checked = runtime.or_fail(check(call))?;
            let (descriptor, header) = checked.describe(AlgoProto::OneShotPull);
            let sizes = (header, checked.output.len, checked.output.bytes());
            // Even a rank without indices serves its peers' tiles.
            let grid = self.tile_grid(layout.cells(), descriptor.method, call);
            return self.collective(sizes, &[checked.output], call, |args| {
                let args = checked.args(grid.apply(args), 0);
                // SAFETY: these are the kernel's arguments, and it checks each index.
                unsafe { runtime.launch(descriptor.kernel(), &args, grid.coops, grid.call) }
            });
        };
        let call = runtime.admit_or_skip(Operation::Fetch.name(), options)?;
        let checked = check(call)?;
        let (descriptor, header) = checked.describe(AlgoProto::OneShotZeroCopy);
        let rows_per_item = (checked.indices.len / call.num_sms.saturating_mul(COOPS_PER_SM))
            .saturating_add(1)
            .min(MAX_ITEM_BYTES.div_ceil(checked.row_bytes()));
        self.launch_on(channel, (header, checked.output.len), &[checked.output], call, |args| {
            let coops = checked.indices.len.div_ceil(rows_per_item) + 1;
            let args = checked.args(args, rows_per_item);
            // SAFETY: as above.
            unsafe { runtime.launch(descriptor.kernel(), &args, coops, call) }
        })
    }

    fn check_fetch(
        &self,
        tensors: [&TensorRef<'_>; 3],
        row_len: usize,
        capturing: bool,
    ) -> Result<CheckedFetch> {
        let offset = self.runtime.symmetric_offset(tensors[0])?;
        let [table, indices, output] = tensors.map(|it| self.runtime.check_tensor(it, capturing));
        let (table, indices, output) = (table?, indices?, output?);
        let row_bytes = row_len.saturating_mul(table.dtype.size());
        let refuse = |reason: String| Err(Error::invalid(format!("fetch: {reason}")));
        let Some(offset) = offset else {
            return refuse("the table must be a symmetric tensor of this buffer".into());
        };
        if !(1..=MAX_ROW_BYTES).contains(&row_bytes) {
            return refuse(format!("a row has 1 to {MAX_ROW_BYTES} bytes, not {row_bytes}"));
        }
        if table.len == 0 || !table.len.is_multiple_of(row_len) {
            return refuse(format!("{} elements are no table of rows of {row_len}", table.len));
        }
        let num_rows = table.len / row_len * self.runtime.num_ranks();
        if u32::try_from(num_rows).is_err() {
            return refuse(format!("the ranks have {num_rows} rows; the limit is {}", u32::MAX));
        }
        if !matches!(indices.dtype, DType::I32 | DType::I64) {
            return refuse(format!("the indices must be i32 or i64, not {}", indices.dtype));
        }
        if (output.dtype, Some(output.len)) != (table.dtype, indices.len.checked_mul(row_len)) {
            return refuse(format!(
                "{} rows of {row_len} {} do not fill an output of {} {}",
                indices.len, table.dtype, output.len, output.dtype
            ));
        }
        if output.bytes() > MAX_OUTPUT_BYTES || i32::try_from(indices.len).is_err() {
            return refuse(format!(
                "the limits are {} rows and {MAX_OUTPUT_BYTES} bytes",
                i32::MAX
            ));
        }
        if output.overlaps(&table) || output.overlaps(&indices) {
            return refuse("the output overlaps the table or the indices".into());
        }
        Ok(CheckedFetch { table, offset, row_len, indices, output })
    }
}

impl CheckedFetch {
    fn row_bytes(&self) -> usize {
        self.row_len * self.table.dtype.size()
    }

    fn describe(&self, method: AlgoProto) -> (OpDescriptor, Header) {
        let descriptor = OpDescriptor::new(Operation::Fetch, self.table.dtype, method);
        let header = Header::new(descriptor, self.table.len, Some(self.offset));
        (descriptor, header.with_tensor_shape(Some(&[self.table.len / self.row_len, self.row_len])))
    }

    fn args(&self, collective: CollectiveArgs, rows_per_item: usize) -> FetchArgs {
        FetchArgs {
            collective,
            table: self.offset,
            indices: self.indices.address,
            output: self.output.address,
            num_indices: self.indices.len as u32,
            index_bytes: self.indices.dtype.size() as u32,
            rows_per_rank: (self.table.len / self.row_len) as u32,
            row_bytes: self.row_bytes() as u32,
            rows_per_item: rows_per_item as u32,
            padding: 0,
        }
    }
}
