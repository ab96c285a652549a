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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Usage {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    resident_bytes: usize,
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
