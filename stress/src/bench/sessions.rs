//! The benchmark of all-gathers by the copy engines. Each has a session to itself, and its time
//! includes the copy of this rank's shard into the area.

use std::cell::RefCell;
use std::ffi::c_void;

use cudarc::driver::result;
use elastic_buffer::{DType, GatherArea, RawTensor};

use super::arenas::{Memory, PERIOD};
use super::context::BenchContext;
use super::table::Row;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::data::random_bytes;

impl BenchContext<'_> {
    pub(super) fn sessions(&self) -> Result<()> {
        let (n, data) = (self.num_ranks(), random_bytes(self.profile.seed, PERIOD));
        self.arenas.load(self.device, &data, &data)?;
        let (arena, _) = self.arenas.of(Memory::Symmetric);
        let area = RefCell::new(GatherArea::new(arena.outputs.tensor(DType::U8)));
        let size = self.profile.dtypes.first().map_or(1, |dtype| dtype.size());
        for shard in self.profile.sizes.iter().map(|len| len / n * size) {
            let (bytes, start) = (n * shard, self.rank() * shard);
            let gather = |input: Span, output: Span| {
                let area = &mut *area.borrow_mut();
                let offset = output.pointer().addr() - arena.outputs.pointer().addr();
                self.buffer.begin_session(area)?;
                self.device.memcpy(output.part(start, shard), input.part(start, shard))?;
                self.buffer.all_gather_begin(area, offset..offset + bytes)?;
                Ok(self.buffer.all_gather_wait(area, offset..offset + bytes)?)
            };
            let count = self.count_for(bytes);
            let (name, tensors) = (format!("session {bytes}"), arena.rotation(bytes, count + 1));
            let ours = self.with_run(name, (tensors, count), gather, |run| self.measure(&run))?;
            self.add(Row {
                op: "session_gather",
                bytes,
                memory: Memory::Symmetric,
                // A copy engine reads the shard anew for each rank.
                floor_us: self.floor_us(self.sharers, bytes),
                link_bytes: (bytes - shard) as u64,
                bus_factor: (n - 1) as f64 / n as f64,
                ..ours.row("all_gather_wait", 0)
            });
        }
        let shard = self.profile.sizes.iter().max().map_or(0, |len| len / n * size);
        match self.device.raw_streams().filter(|_| shard > 0) {
            Some(streams) => self.beside_gathers(&mut area.borrow_mut(), shard, streams),
            None => Ok(()),
        }
    }

    /// Times rank 0's matrix product while the ranks gather as often as the area has room for. The
    /// row's floor is the product beside `cudaMemcpyAsync` of the same bytes.
    fn beside_gathers(
        &self,
        area: &mut GatherArea<RawTensor>,
        shard: usize,
        [main, side]: [*mut c_void; 2],
    ) -> Result<()> {
        let Some(product) = self.open_product(main)? else { return Ok(()) };
        let (outputs, bytes) =
            (self.arenas.of(Memory::Symmetric).0.outputs, self.num_ranks() * shard);
        let (area, side) = (RefCell::new(area), side.cast());
        let ranges = (0..outputs.bytes / bytes).map(|index| index * bytes..(index + 1) * bytes);
        let copy = |start: usize, step: usize| {
            let [to, from] =
                [start + step * shard, start].map(|at| outputs.part(at, shard).pointer());
            // SAFETY: both are in the area, and the stream is the test device's.
            unsafe { result::memcpy_dtod_async(to.addr() as u64, from.addr() as u64, shard, side) }
        };
        let time = |gathers: bool| -> Result<f64> {
            let area = &mut **area.borrow_mut();
            self.buffer.begin_session(area)?;
            self.buffer.synchronize()?;
            self.sync.barrier()?;
            for range in ranges.clone() {
                match gathers {
                    true => self.buffer.all_gather_begin(area, range)?,
                    false => (1..self.num_ranks()).try_for_each(|step| copy(range.start, step))?,
                }
            }
            let time = self.time_products(&product, 1)?;
            // On a shared GPU, another rank's wait would hold one of the product's SMs.
            self.sync.barrier()?;
            self.buffer.all_gather_wait(area, 0..outputs.bytes)?;
            // SAFETY: as above.
            unsafe { result::stream::synchronize(side) }?;
            self.buffer.synchronize()?;
            Ok(time)
        };
        let [time_us, floor_us] = self.compare_products(time)?;
        let case = "beside gathers".into();
        self.add(Row { op: "gemm", case, bytes, time_us, floor_us, ..Row::default() });
        Ok(())
    }
}
