//! One rank's part in a stress run: its tally, and its meetings with the other ranks.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use elastic_buffer::{Algorithm, Group};

use super::options::Stress;
use super::report::{Report, State, Stats};
use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Failure, Result};
use crate::harness::host_sync::gather;
use crate::harness::names::Named;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;

/// The report, shared with the thread that watches for signals.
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
        // The lock keeps the two threads from writing at once. The change is to a copy, since
        // the ranks decide to stop only when they meet.
        let locked = self.report();
        let mut report = locked.clone();
        if self.stress.is_interrupted() {
            report.interrupt();
        }
        report.repeat.take_if(|_| report.ok);
        self.stress.write_report(&report)
    }

    /// Waits for all ranks on the host, and pools their tallies. True if `--duration` is over.
    ///
    /// Every meeting is alike, so a rank that fails joins whichever the others have come to.
    pub fn sync(&self, mut stats: Stats) -> Result<bool> {
        stats.interrupted = self.stress.is_interrupted();
        stats.out_of_time = self.stress.duration.is_some_and(|limit| self.start.elapsed() >= limit);
        let all_stats = gather(self.group, &stats).unwrap_or_else(|error| {
            // Some rank is gone. Our own error, if we have one, is the earlier word on it.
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

pub(crate) struct Session<'a> {
    pub reporter: &'a Reporter<'a>,
    pub profile: &'a Profile,
    pub device: &'a dyn TestDevice,
    pub buffer: &'a Buffer<'a>,
    pub topology: &'a Topology,
    pub stats: &'a RefCell<Stats>,
    /// `--inject corrupt` has yet to strike on this rank.
    pub to_corrupt: Cell<bool>,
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

    /// The profile's, or else all that the routes allow.
    pub fn algorithms(&self) -> Vec<Algorithm> {
        let all_mapped = self.reporter.report().transports.iter().all(|route| route == "mapped");
        let allowed = |algorithm: &Algorithm| {
            all_mapped || !matches!(algorithm, Algorithm::OneShotPull | Algorithm::TwoShotPull)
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

    /// Checks what an operation delivered. This is where `--inject corrupt` spoils it first.
    pub fn check(&self, actual: Span, expected: Span, id: usize) -> Result<()> {
        if actual.bytes > 0 && self.to_corrupt.take() {
            self.device.corrupt(actual)?;
        }
        self.device.check(actual, expected, id)
    }

    /// Waits for the stream, judges its checks, and meets the other ranks. `describe` says what
    /// the check with an id was of.
    pub fn finish_checks(&self, describe: &dyn Fn(usize) -> String) -> Result<()> {
        // After a failed operation the checks are bound to fail, and mean nothing.
        self.buffer.synchronize()?;
        let result = self.device.take_result()?;
        self.stats.borrow_mut().bytes_verified += result.bytes_checked();
        if let Some((id, offset)) = result.first_wrong() {
            self.stats.borrow_mut().mismatches += result.bytes_wrong();
            return Err(Error::Failed(format!(
                "wrong data on {} in {}: first wrong byte at offset {offset}",
                self.host(),
                describe(id)
            )));
        }
        self.sync().map(drop)
    }
}

/// Runs a round with the given seed.
pub(crate) type Prepared<'s> = Box<dyn Fn(u64) -> Result<()> + 's>;
