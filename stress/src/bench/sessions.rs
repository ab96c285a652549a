//! The benchmark of all-gathers by the copy engines. Each has a session to itself, and its time
//! includes the copy of this rank's shard into the area.

use std::cell::RefCell;

use elastic_buffer::{DType, GatherArea};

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
        Ok(())
    }
}
