//! The state and the helpers that all benchmarks share.

use std::cell::{Cell, RefCell};
use std::path::Path;

use elastic_buffer::{Algorithm, DType, ReduceOp};

use super::arenas::{Arenas, PERIOD};
use super::baseline::Baseline;
use super::start_up::StartUp;
use super::table::{Row, Table};
use crate::harness::buffer::Buffer;
use crate::harness::device::TestDevice;
use crate::harness::host_sync::HostSync;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;
use crate::reference::reduce::{Problem, Values};

/// One rank's state in `ebuf bench`.
///
/// Each benchmark is a method in a file of its own. It loads the `arenas`, times a `Run` with
/// `measure` (see `timer.rs`), and calls `add` with the row.
pub(super) struct BenchContext<'a> {
    pub profile: &'a Profile,
    /// The folder that gets a folder of traces for each case.
    pub traces: Option<&'a Path>,
    pub sync: &'a HostSync<'a>,
    pub table: &'a RefCell<Table>,
    pub device: &'a dyn TestDevice,
    pub buffer: &'a Buffer<'a>,
    pub topology: &'a Topology,
    pub baseline: Option<&'a dyn Baseline>,
    pub arenas: &'a Arenas,
    /// How many ranks use this rank's device.
    pub sharers: usize,
    /// The device's copy rate, in bytes read and written per microsecond.
    pub copy_rate: Cell<f64>,
}

impl BenchContext<'_> {
    pub fn rank(&self) -> usize {
        self.buffer.rank()
    }

    pub fn num_ranks(&self) -> usize {
        self.buffer.num_ranks()
    }

    /// The time that `ranks` ranks on one device would need to copy `bytes` each.
    pub fn floor_us(&self, ranks: usize, bytes: usize) -> f64 {
        (2 * ranks * bytes) as f64 / self.copy_rate.get()
    }

    pub fn add(&self, row: Row) {
        self.table.borrow_mut().add(Row { ranks: self.num_ranks(), ..row }, self.rank() == 0);
    }

    pub fn skip(&self, why: &str) {
        if self.rank() == 0 {
            esay!("SKIPPED: {why}");
        }
    }

    /// The next rank and the previous.
    pub fn neighbours(&self) -> (usize, usize) {
        let (rank, n) = (self.rank(), self.num_ranks());
        ((rank + 1) % n, (rank + n - 1) % n)
    }

    /// A sum whose input is one `PERIOD` of the arenas' contents.
    pub fn problem(&self, dtype: DType, values: Values) -> Problem {
        let (seed, num_ranks) = (self.profile.seed, self.num_ranks());
        Problem { seed, num_ranks, len: PERIOD / dtype.size(), dtype, op: ReduceOp::Sum, values }
    }

    pub fn algorithms(&self) -> &[Algorithm] {
        let chosen = &self.profile.algos;
        if chosen.is_empty() { &[Algorithm::Auto] } else { chosen }
    }

    /// Starts the table, once `copy_rate` is known. Rank 0 prints its header.
    pub fn begin_table(&self, baseline_start_up: Option<StartUp>) {
        let table = Table {
            backend: self.device.name(),
            device: self.buffer.ranks()[&self.rank()].device.clone(),
            ranks_on_device: self.sharers,
            num_sms: self.buffer.num_sms(),
            copy_gb_per_s: self.copy_rate.get() / 1000.0,
            baseline: self.baseline.map(|baseline| baseline.name().to_string()),
            baseline_version: self.baseline.map(|baseline| baseline.version()),
            baseline_start_up,
            ..Table::default()
        };
        if self.rank() == 0 {
            table.print_header(self.num_ranks(), self.device.raw_streams().is_some());
        }
        self.table.replace(table);
    }
}
