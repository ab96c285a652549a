//! The `fetch` suite: rows of random sizes by random indices, from a table in device memory and one
//! in host memory. The ranks differ in how many they take.

use rand::RngExt;

use crate::harness::buffer::Allocation;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::data::{random_bytes, rng};
use crate::reference::fetch::{draw_indices, fetched_rows, index_bytes};
use crate::stress::session::{Prepared, Session};

/// The bytes of a rank's table, and the most that one fetch takes.
pub(super) const TABLE_BYTES: usize = 128 << 10;
const FETCHES: usize = 8;
const MAX_INDICES: usize = 2048;
/// The memory of one fetch: its indices, its expected rows, and its output with the guards.
const FETCH_BYTES: usize = 4 * MAX_INDICES + 2 * TABLE_BYTES + Span::MARGIN;

struct Fetch {
    table: Span,
    row_bytes: usize,
    indices: Span,
    expected: Span,
    output: Span,
}

struct Suite<'s> {
    session: &'s Session<'s>,
    tables: [Allocation; 2],
    memory: Span,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let tables = [session.buffer.alloc(TABLE_BYTES)?, session.buffer.alloc_on_host(TABLE_BYTES)?];
    let suite = Suite { session, tables, memory: session.device.alloc(FETCHES * FETCH_BYTES)? };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    /// Draws and uploads the round's fetches. `all` has every rank's table.
    fn upload(&self, seed: u64, all: &[u8]) -> Result<Vec<Fetch>> {
        let (device, rank) = (self.session.device, self.session.rank() as u64);
        let (shared, own) = (&mut rng(seed, "fetch", 0), &mut rng(seed, "own", rank));
        let fetch = |number: usize| {
            let longest = 1usize << shared.random_range(0..=15);
            let unit = if shared.random_bool(0.5) { 16 } else { 1 };
            let row_bytes = shared.random_range(1..=longest).next_multiple_of(unit);
            let rows = TABLE_BYTES / row_bytes;
            // A fetch without rows still serves the peers. The first has some, for `--inject`.
            let count = own.random_range(usize::from(number == 0)..=rows.min(MAX_INDICES));
            let drawn = draw_indices(count, rows * self.session.num_ranks(), own);
            let byte = |owner, offset| all[owner * TABLE_BYTES + offset];

            let (memory, bytes) =
                (self.memory.part(number * FETCH_BYTES, FETCH_BYTES), count * row_bytes);
            let (indices, expected) =
                (memory.part(0, 4 * count), memory.part(4 * MAX_INDICES, bytes));
            device.upload(indices, &index_bytes(&drawn))?;
            device.upload(expected, &fetched_rows(&drawn, (rows, row_bytes), byte))?;
            let output = memory.part(4 * MAX_INDICES + TABLE_BYTES, TABLE_BYTES + Span::MARGIN);
            let output = output.guarded(own.random_range(0..16) / unit, bytes);
            let table = self.tables[number % 2].span().part(0, rows * row_bytes);
            Ok(Fetch { table, row_bytes, indices, expected, output })
        };
        (0..FETCHES).map(fetch).collect()
    }

    fn round(&self, seed: u64) -> Result<()> {
        let Session { device, profile, buffer, .. } = *self.session;
        let all = random_bytes(seed, self.session.num_ranks() * TABLE_BYTES);
        let ours = &all[self.session.rank() * TABLE_BYTES..][..TABLE_BYTES];
        self.tables.iter().try_for_each(|table| device.upload(table.span(), ours))?;
        let fetches = self.upload(seed, &all)?;
        let run = |it: &Fetch| Ok(buffer.fetch(it.table, it.row_bytes, it.indices, it.output)?);
        let capture = |(number, fetch)| match profile.graphs && number >= FETCHES / 2 {
            true => device.capture(&|| run(fetch)),
            false => Ok(None),
        };
        let graphs: Vec<_> = fetches.iter().enumerate().map(capture).collect::<Result<_>>()?;
        self.session.sync()?;

        for (number, (fetch, graph)) in fetches.iter().zip(&graphs).enumerate() {
            device.fill(fetch.output, None)?;
            device.replay(graph.as_ref(), &|| run(fetch))?;
            self.session.check(fetch.output, fetch.expected, number)?;
        }
        self.session.count("fetch", FETCHES);
        self.session.finish_checks(&|number| {
            let Fetch { row_bytes, indices, .. } = fetches[number];
            let memory = ["device", "host"][number % 2];
            format!(
                "a fetch of {} rows of {row_bytes} bytes from {memory} memory",
                indices.bytes / 4
            )
        })
    }
}
