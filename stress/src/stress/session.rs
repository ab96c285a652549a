//! What a suite works with on one rank, and how the ranks pool their results.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use elastic_buffer::{Algorithm, Group};

use super::grid::Axis;
use super::options::Stress;
use super::report::{Report, State, Stats};
use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Failure, Result};
use crate::harness::host_sync::gather;
use crate::harness::names::Named;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;

/// Keeps a rank's copy of the report, which the monitor thread shares.
pub(crate) struct Reporter<'a> {
    pub stress: &'a Stress,
    pub group: &'a Group,
    pub start: Instant,
    pub report: Mutex<Report>,
}

impl Reporter<'_> {
    pub fn report(&self) -> MutexGuard<'_, Report> {
        let mut report = self.report.lock().unwrap_or_else(PoisonError::into_inner);
        report.seconds = self.start.elapsed().as_secs_f64();
        report
    }

    pub fn save(&self) -> Result<()> {
        // The lock keeps the two threads from writing at once. Only a copy is marked as
        // interrupted, since the ranks must decide to stop together, in `sync`.
        let locked = self.report();
        let mut report = locked.clone();
        if self.stress.is_interrupted() {
            report.interrupt();
        }
        report.repeat.take_if(|_| report.ok);
        self.stress.write_report(&report)
    }

    /// Waits on the CPU for all ranks, and adds their stats to the report. Returns true if
    /// `--duration` is over.
    ///
    /// Every `sync` is the same all-gather, so a rank that fails can join whichever one the others
    /// have reached.
    pub fn sync(&self, mut stats: Stats) -> Result<bool> {
        stats.interrupted = self.stress.is_interrupted();
        stats.out_of_time = self.stress.duration.is_some_and(|limit| self.start.elapsed() >= limit);
        let all_stats = gather(self.group, &stats).unwrap_or_else(|error| {
            // Some rank is gone. If this rank has an error of its own, that came first and is kept.
            stats.failure.get_or_insert_with(|| Failure::new(&error, self.group.rank()));
            self.report().rank_0_is_gone = error.culprit() == Some(0);
            vec![stats]
        });
        let out_of_time = all_stats.iter().any(|stats| stats.out_of_time);
        let mut report = self.report();
        report.add(all_stats);
        if report.state == State::Running { Ok(out_of_time) } else { Err(Error::Stopped) }
    }
}

/// What a suite works with on one rank.
///
/// In a round, a suite uploads data and captures graphs, and then calls `sync`. It queues its
/// operations with a `check` after each, and ends with `finish_checks`.
pub(crate) struct Session<'a> {
    pub reporter: &'a Reporter<'a>,
    pub profile: &'a Profile,
    pub device: &'a dyn TestDevice,
    /// The buffer's axis, if the ranks form a grid. All groups of an axis run the same seeds, so
    /// that they call `sync` equally often.
    pub axis: Option<Axis>,
    pub group: &'a Group,
    pub buffer: &'a Buffer<'a>,
    pub topology: &'a Topology,
    pub all_mapped: bool,
    pub stats: &'a RefCell<Stats>,
    /// `--inject corrupt` has not corrupted a byte on this rank yet.
    pub to_corrupt: &'a Cell<bool>,
}

impl Session<'_> {
    pub fn rank(&self) -> usize {
        self.buffer.rank()
    }

    pub fn num_ranks(&self) -> usize {
        self.buffer.num_ranks()
    }

    pub fn host(&self) -> &str {
        &self.topology.ranks[self.rank()].host
    }

    /// The profile's algorithms, or else all that the routes allow.
    pub fn algorithms(&self) -> Vec<Algorithm> {
        let allowed = |algorithm: &Algorithm| {
            self.all_mapped || !matches!(algorithm, Algorithm::OneShotPull | Algorithm::TwoShotPull)
        };
        match &self.profile.algos[..] {
            [] => Algorithm::ALL.iter().copied().filter(allowed).collect(),
            chosen => chosen.to_vec(),
        }
    }

    pub fn count(&self, op: &str, count: usize) {
        *self.stats.borrow_mut().ops.entry(op.into()).or_default() += count as u64;
    }

    pub fn sync(&self) -> Result<bool> {
        self.reporter.sync(self.stats.take())
    }

    /// Queues a check of an operation's output. `--inject corrupt` corrupts the first such output.
    pub fn check(&self, actual: Span, expected: Span, id: usize) -> Result<()> {
        if actual.bytes > 0 && self.to_corrupt.take() {
            self.device.corrupt(actual)?;
        }
        self.device.check(actual, expected, id)
    }

    /// Waits for the stream, fails if a check has, and synchronises with the other ranks.
    /// `describe` names what the check with an id compared.
    pub fn finish_checks(&self, describe: &dyn Fn(usize) -> String) -> Result<()> {
        // After a failed operation the checks are bound to fail, and mean nothing.
        self.buffer.synchronize()?;
        let result = self.device.take_result()?;
        self.stats.borrow_mut().bytes_verified += result.bytes_checked();
        if let Some((id, offset)) = result.first_wrong() {
            self.stats.borrow_mut().mismatches += result.bytes_wrong();
            let buffer = self.axis.map(|axis| format!(", on its {} buffer", axis.name()));
            return Err(Error::Failed(format!(
                "wrong data on {} in {}{}: first wrong byte at offset {offset}",
                self.host(),
                describe(id),
                buffer.unwrap_or_default()
            )));
        }
        self.sync().map(drop)
    }
}

/// A suite that has allocated its memory. Calling it runs one round with the given seed.
pub(crate) type Prepared<'s> = Box<dyn Fn(u64) -> Result<()> + 's>;
