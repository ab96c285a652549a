//! The options of `ebuf stress`.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use elastic_buffer::{Profiler, Recording, UniqueId};
use serde_json::{Map, Value};

use super::grid::{Axis, GridShape};
use super::inject::Inject;
use super::report::Report;
use crate::harness::buffer::Buffer;
use crate::harness::error::Result;
use crate::harness::files::write_json;
use crate::harness::job::JobOptions;
use crate::harness::names::Named;
use crate::harness::trace_file;

/// A family of operations to stress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// Pipeline messages.
    Pp,
    /// Sends and receives between any ranks.
    Batches,
    /// Barriers.
    Barrier,
    /// All-reduce.
    AllReduce,
    /// The other collectives.
    Collectives,
    /// All-gathers by the copy engines.
    Sessions,
    /// Rows by index from the ranks' tables.
    Fetch,
    /// Dictionaries and objects.
    Messages,
    /// Dispatch and combine.
    Moe,
    /// Ranks that die and join. This suite runs last, and only if it is named.
    Chaos,
}

impl Suite {
    /// Whether the suite runs on an axis's buffer, or with `None` on the whole job's.
    pub(super) fn runs_on(self, axis: Option<Axis>) -> bool {
        axis.is_none_or(|axis| match self {
            Self::AllReduce | Self::Collectives | Self::Sessions | Self::Fetch | Self::Moe => {
                axis == Axis::Tensor
            }
            Self::Pp | Self::Batches | Self::Messages => axis == Axis::Pipeline,
            Self::Barrier | Self::Chaos => true,
        })
    }
}

impl Named for Suite {
    const ALL: &'static [Self] = &[
        Self::Pp,
        Self::Batches,
        Self::Barrier,
        Self::AllReduce,
        Self::Collectives,
        Self::Sessions,
        Self::Fetch,
        Self::Messages,
        Self::Moe,
        Self::Chaos,
    ];
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            [
                "pp",
                "batches",
                "barrier",
                "all-reduce",
                "collectives",
                "sessions",
                "fetch",
                "messages",
                "moe",
                "chaos",
            ][*self as usize],
        )
    }
}

/// The options of `ebuf stress`.
#[derive(Clone, Debug)]
pub struct Stress {
    /// What to run in each round.
    pub suites: Vec<Suite>,
    /// The back end and the routes.
    pub job: JobOptions,
    /// The grid, if the ranks form one.
    pub grid: Option<GridShape>,
    /// For `chaos` on a grid: spares stand by, and a killed process is started again as one.
    pub has_spares: bool,
    /// The profile's name or file. By default it is `standard` on a GPU, and else `quick`.
    pub profile: Option<String>,
    /// Keys that replace the profile's.
    pub overrides: Map<String, Value>,
    /// How long to run rounds for, instead of the profile's number of them.
    pub duration: Option<Duration>,
    /// A fault to cause.
    pub inject: Option<Inject>,
    /// For `chaos`: the id at which each rank slot's newcomer waits to join. It is empty if no
    /// process restarts killed ranks.
    pub newcomer_ids: Vec<UniqueId>,
    /// The file for the report.
    pub json: Option<PathBuf>,
    /// The folder for the ranks' traces.
    pub traces: Option<PathBuf>,
    /// The options that repeat this run when they follow the suite and the workload, quoted for a
    /// shell.
    pub repeat_options: String,
    /// The number of a signal that ends the run, or 0.
    pub signal: Arc<AtomicUsize>,
}

impl Stress {
    /// How many spares `chaos` on a grid has, which is as many as one fault can need.
    pub const NUM_SPARES: usize = 2;

    pub(super) fn is_interrupted(&self) -> bool {
        self.signal.load(Relaxed) != 0
    }

    /// The suites that have rounds.
    pub(super) fn plain_suites(&self) -> impl Iterator<Item = Suite> {
        self.suites.iter().copied().filter(|&suite| suite != Suite::Chaos)
    }

    /// Starts a buffer's trace, if traces are wanted.
    pub(super) fn record(
        &self,
        profiler: &Profiler,
        buffer: &Buffer<'_>,
        axis: Option<Axis>,
    ) -> Result<Option<Recording>> {
        let stem = axis.map_or("stress".into(), |axis| format!("stress_{}", axis.name()));
        let record = |folder| trace_file::record(profiler, buffer, folder, &stem);
        self.traces.as_deref().map(record).transpose()
    }

    pub(super) fn write_report(&self, report: &Report) -> Result<()> {
        self.json.iter().try_for_each(|path| write_json(path, report))
    }
}
