//! The table of results, as it is printed and as `bench --json` stores it.

use serde::Serialize;

use super::arenas::Memory;
use super::start_up::StartUp;

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Row {
    pub op: &'static str,
    /// The algorithm, or what else sets this row apart.
    pub case: String,
    pub ranks: usize,
    pub bytes: usize,
    pub dtype: Option<String>,
    pub memory: Memory,
    pub num_tokens: Option<usize>,
    pub time_us: f64,
    /// The time with the profiler on.
    pub traced_us: Option<f64>,
    pub floor_us: f64,
    /// The bytes that a rank sends to other ranks in one operation.
    pub link_bytes: u64,
    #[serde(rename = "peer")]
    pub baseline: Option<String>,
    #[serde(rename = "peer_us")]
    pub baseline_us: Option<f64>,
    /// The ratio of bus to algorithm bandwidth, as nccl-tests define them; 0 for a row that shows
    /// neither.
    #[serde(skip)]
    pub bus_factor: f64,
}

impl Row {
    fn cells(&self) -> [String; 14] {
        let show = |value: Option<f64>, digits: usize| {
            value
                .filter(|value| value.is_finite() && *value > 0.0)
                .map_or("-".into(), |value| format!("{value:.digits$}"))
        };
        let rate =
            Some(self.bytes as f64 / self.time_us / 1000.0).filter(|_| self.bus_factor > 0.0);
        [
            self.op.into(),
            self.case.clone(),
            self.bytes.to_string(),
            self.dtype.clone().unwrap_or("-".into()),
            format!("{:?}", self.memory).to_lowercase(),
            show(Some(self.time_us), 2),
            show(rate, 1),
            show(rate.map(|rate| rate * self.bus_factor), 1),
            show(Some(self.floor_us), 2),
            show(Some(self.time_us / self.floor_us), 2),
            self.link_bytes.to_string(),
            show(self.traced_us, 2),
            show(self.baseline_us, 2),
            show(self.baseline_us.map(|baseline_us| self.time_us / baseline_us), 2),
        ]
    }
}

/// Each column's title and width. A negative width aligns it to the left.
const COLUMNS: [(&str, isize); 14] = [
    ("op", -19),
    ("case", -24),
    ("bytes", 9),
    ("dtype", -5),
    ("memory", -9),
    ("time us", 9),
    ("alg GB/s", 8),
    ("bus GB/s", 8),
    ("floor us", 9),
    ("/ floor", 7),
    ("link bytes", 10),
    ("traced us", 9),
    ("peer us", 9),
    ("/ peer", 6),
];

fn print_line(cells: [impl AsRef<str>; 14]) {
    let pad = |(cell, (_, width)): (&str, (&str, isize))| match width.unsigned_abs() {
        size if width < 0 => format!("{cell:size$}"),
        size => format!("{cell:>size$}"),
    };
    say!("{}", cells.iter().map(AsRef::as_ref).zip(COLUMNS).map(pad).collect::<Vec<_>>().join(" "));
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Table {
    /// The run is over, and every result was right.
    pub ok: bool,
    pub backend: &'static str,
    pub device: String,
    /// How many ranks share rank 0's device.
    pub ranks_on_device: usize,
    pub num_sms: usize,
    /// The device's copy rate, counting both reads and writes.
    pub copy_gb_per_s: f64,
    #[serde(rename = "peer_version")]
    pub baseline_version: Option<String>,
    #[serde(rename = "peer_start_up")]
    pub baseline_start_up: Option<StartUp>,
    pub rows: Vec<Row>,
    pub errors: Vec<String>,
    #[serde(skip)]
    pub baseline: Option<String>,
}

impl Table {
    pub fn print_header(&self, num_ranks: usize, is_gpu: bool) {
        let Self { device, ranks_on_device, num_sms, copy_gb_per_s, .. } = self;
        let budget = if is_gpu { format!(", {num_sms} SMs each") } else { String::new() };
        let baseline = self
            .baseline_version
            .as_ref()
            .map(|version| format!("; peer: {version}"))
            .unwrap_or_default();
        say!(
            "# {num_ranks} ranks, {ranks_on_device} of them on this {device}{budget}; copy {copy_gb_per_s:.0} GB/s{baseline}"
        );
        if let Some(StartUp { ms, device_bytes }) = self.baseline_start_up {
            let mib = (device_bytes / ranks_on_device) >> 20;
            say!("# the peer started in {ms:.0} ms, and took {mib} MiB of the GPU for each rank");
        }
        print_line(COLUMNS.map(|column| column.0));
    }

    pub fn add(&mut self, mut row: Row, print: bool) {
        row.baseline = row.baseline.or(row.baseline_us.and(self.baseline.clone()));
        if print {
            print_line(row.cells());
        }
        self.rows.push(row);
    }
}
