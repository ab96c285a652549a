//! The results of a stress run, for one rank and for the job.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::harness::error::Failure;
use crate::harness::fault::Fault;
use crate::harness::pings::PairTimes;
use crate::harness::topology::Topology;

/// What one rank has done since the ranks last synchronised.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stats {
    pub ops: BTreeMap<String, u64>,
    pub bytes_verified: u64,
    pub mismatches: u64,
    /// The round-trip times of the whole run so far, or none if they have not changed.
    pub pairs: Vec<PairTimes>,
    pub failure: Option<Failure>,
    pub interrupted: bool,
    pub out_of_time: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    #[default]
    Running,
    Passed,
    Failed,
    Interrupted,
}

/// How long the slowest survivor took, from the moment of a rank's loss.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recovery {
    pub rank: usize,
    /// `None` if the suite did not cause the loss. The times then count from the last operation
    /// before it.
    pub fault: Option<Fault>,
    pub detect_ms: f64,
    pub recover_ms: f64,
}

impl Recovery {
    /// The name of the fault, or `outside`.
    pub fn kind(&self) -> String {
        self.fault.map_or("outside".into(), |fault| fault.to_string())
    }
}

/// A summary of some times.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Spread {
    pub count: usize,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    /// The spread of one of the recoveries' times, for each kind of fault.
    pub fn by_kind(recoveries: &[Recovery], time: fn(&Recovery) -> f64) -> BTreeMap<String, Self> {
        let mut times = BTreeMap::<_, Vec<_>>::new();
        recoveries.iter().for_each(|it| times.entry(it.kind()).or_default().push(time(it)));
        let spread = |mut all: Vec<f64>| {
            all.sort_by(f64::total_cmp);
            let (count, p99) = (all.len(), all[(all.len() * 99).div_ceil(100) - 1]);
            Self { count, median: all[count / 2], p99, max: all[count - 1] }
        };
        times.into_iter().map(|(kind, all)| (kind, spread(all))).collect()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub descriptors: usize,
    pub threads: usize,
    pub mappings: usize,
    pub resident_bytes: usize,
}

impl Usage {
    /// The resources that this process is using.
    pub fn now() -> Self {
        let entries = |path| std::fs::read_dir(path).map_or(0, Iterator::count);
        let text = |path| std::fs::read_to_string(path).unwrap_or_default();
        let pages = text("/proc/self/statm").split(' ').nth(1).and_then(|pages| pages.parse().ok());
        Self {
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
            mappings: text("/proc/self/maps").matches("memfd:").count(),
            resident_bytes: pages.unwrap_or(0usize) * rustix::param::page_size(),
        }
    }
}

/// The contents of `stress --json`. Every rank keeps a copy, and the copies agree after the ranks
/// synchronise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Nothing has gone wrong so far.
    pub ok: bool,
    pub state: State,
    pub backend: String,
    pub world_size: usize,
    pub grid: Option<String>,
    pub transports: BTreeSet<String>,
    pub profile: String,
    pub seed: u64,
    pub rounds: u64,
    pub seconds: f64,
    pub ops: BTreeMap<String, u64>,
    pub bytes_verified: u64,
    pub mismatches: u64,
    pub failed_ranks: BTreeSet<usize>,
    pub errors: Vec<String>,
    pub repeat: Option<String>,
    pub recoveries: Vec<Recovery>,
    /// For `chaos`: how many faults of each kind were injected. `usage` has the last rank's
    /// resources at the start and at the end.
    pub faults: BTreeMap<String, u64>,
    pub usage: Option<[Usage; 2]>,
    /// On a grid: the same for each rank, whose process may have been replaced in between.
    pub usage_by_rank: Vec<[Usage; 2]>,
    /// For each kind of fault, the spread of its `recoveries`. It is filled at the end.
    pub recover_ms: BTreeMap<String, Spread>,
    pub ranks: Topology,
    pub pairs: Vec<PairTimes>,
    pub exit_code: u8,
    #[serde(skip)]
    pub rank_0_is_gone: bool,
}

impl Report {
    pub fn add(&mut self, all_stats: Vec<Stats>) {
        // An interrupted rank aborts the buffer, so the others' errors are only a consequence.
        let interrupted = all_stats.iter().any(|stats| stats.interrupted);
        if all_stats.iter().any(|stats| !stats.pairs.is_empty()) {
            self.pairs = all_stats.iter().flat_map(|stats| stats.pairs.clone()).collect();
        }
        for stats in all_stats {
            for (name, count) in stats.ops {
                *self.ops.entry(name).or_default() += count;
            }
            self.bytes_verified += stats.bytes_verified;
            self.mismatches += stats.mismatches;
            if let Some(failure) = stats.failure.filter(|_| !interrupted || stats.mismatches > 0) {
                self.fail(failure);
            }
        }
        if interrupted {
            self.interrupt();
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        (self.ok, self.state) = (false, State::Failed);
        self.exit_code = self.exit_code.max(failure.exit_code);
        self.failed_ranks.insert(failure.culprit);
        if !self.errors.contains(&failure.message) {
            self.errors.push(failure.message);
        }
    }

    pub fn interrupt(&mut self) {
        if self.state == State::Running {
            self.state = State::Interrupted;
        }
    }

    pub fn totals(&self) -> String {
        let (ops, megabytes) = (self.ops.values().sum::<u64>(), self.bytes_verified as f64 / 1e6);
        format!(
            "{} rounds, {ops} operations, {megabytes:.1} MB verified, {:.1} s",
            self.rounds, self.seconds
        )
    }
}

/// The report of a rank that is still in the job at the end of the run.
pub(crate) struct FinalReport {
    pub report: Report,
    /// This rank prints and writes it, since it is the lowest that is alive.
    pub prints: bool,
}
