//! The fetch benchmark: random rows of all ranks' tables. Its floor is the time of one plain copy of
//! as many bytes from the same kind of memory, on all ranks at once.

use super::arenas::{Memory, PERIOD};
use super::context::BenchContext;
use super::table::Row;
use super::timer::Run;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::profile::Profile;
use crate::reference::data::{random_bytes, rng};
use crate::reference::fetch::{draw_indices, fetched_rows, index_bytes};

const ROWS: usize = 4096;
/// The bytes of a short row. A long one is a token in bf16.
const SHORT_ROW_BYTES: usize = 256;

pub(super) fn output_bytes(profile: &Profile) -> usize {
    ROWS * SHORT_ROW_BYTES.max(2 * profile.hidden)
}

impl BenchContext<'_> {
    pub(super) fn fetch(&self) -> Result<()> {
        let on_device = self.arenas.of(Memory::Symmetric).0.inputs;
        let on_host = self.buffer.alloc_on_host(on_device.bytes)?;
        let data = random_bytes(self.profile.seed, PERIOD);
        self.arenas.load(self.device, &data, &data)?;
        self.device.fill(on_host.span(), Some(on_device))?;
        for table in [(Memory::Symmetric, on_device), (Memory::Host, on_host.span())] {
            [SHORT_ROW_BYTES, 2 * self.profile.hidden]
                .into_iter()
                .try_for_each(|row_bytes| self.fetch_row(table, row_bytes, &data))?;
        }
        Ok(())
    }

    fn fetch_row(
        &self,
        (memory, table): (Memory, Span),
        row_bytes: usize,
        data: &[u8],
    ) -> Result<()> {
        let (device, plain) = (self.device, self.arenas.plain);
        let (rows, bytes) = (table.bytes / row_bytes, ROWS * row_bytes);
        let (table, count) = (table.part(0, rows * row_bytes), self.count_for(bytes));
        let rng = &mut rng(self.profile.seed, "fetch", self.rank() as u64);
        let drawn = draw_indices((count + 1) * ROWS, rows * self.num_ranks(), rng);
        device.upload(plain.inputs, &index_bytes(&drawn))?;

        let outputs = plain.rotation(bytes, count + 1);
        let fetch = |turn| {
            let indices = plain.inputs.part(4 * ROWS * turn, 4 * ROWS);
            Ok(self.buffer.fetch(table, row_bytes, indices, outputs.output(turn))?)
        };
        let name = format!("fetch {row_bytes} {memory:?}").to_lowercase();
        let body = &|| self.back_to_back(count, fetch);
        let run = Run { name, body, intervals: 1, count, written: None };
        let ours = self.measure(&run)?;

        let last =
            fetched_rows(&drawn[count * ROWS..], (rows, row_bytes), |_, at| data[at % PERIOD]);
        device.upload(plain.inputs, &last)?;
        device.check(outputs.output(count), plain.inputs.part(0, bytes), 0)?;
        if device.take_result()?.first_wrong().is_some() {
            return Err(Error::Failed(format!("wrong data in {}", run.name)));
        }

        let copy = |turn| {
            let source = table.part(turn % (table.bytes / bytes) * bytes, bytes);
            device.memcpy(outputs.output(turn), source)
        };
        let floor_us =
            self.time_baseline(&Run { body: &|| self.back_to_back(count, copy), ..run })?;
        let case = format!("{ROWS} rows of {row_bytes}");
        self.add(Row { case, bytes, memory, floor_us, ..ours.row("fetch", 0) });
        Ok(())
    }
}
