//! The `chaos` suite: ranks are killed, stopped and replaced at seeded moments, under mixed traffic
//! of which every result is checked.
//!
//! This file and `rank_loop` run it on one buffer, and `grid` and `grid_loop` on a grid.

mod faults;
mod grid;
mod grid_loop;
mod queues;
mod rank_loop;
mod shared_log;
mod state;
mod traffic;
mod watch;

use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::{Channel, ErrorKind, Group, Profiler};

pub(super) use self::grid::GridChaos;
use self::queues::Queues;
use self::rank_loop::{Exit, RankLoop};
use self::shared_log::{RankStatus, SharedLog};
use self::traffic::{Checker, Scratch, Traffic};
use self::watch::watching;
use super::inject::{Inject, now};
use super::options::Stress;
use super::report::{FinalReport, Report};
use crate::harness::buffer::Buffer;
use crate::harness::device::TestDevice;
use crate::harness::error::{Failure, Result};
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;

/// One process of the suite, which starts with `run_initial` or `run_newcomer`.
pub(crate) struct Chaos<'a> {
    pub stress: &'a Stress,
    pub profile: &'a Profile,
    pub device: &'a dyn TestDevice,
    pub rank: usize,
    pub num_ranks: usize,
}

impl<'a> Chaos<'a> {
    /// Runs the suite on an initial rank. `report` has the results of the other suites.
    pub fn run_initial(&self, group: &Group, mut report: Report) -> Result<Option<FinalReport>> {
        self.profile.check_for_moe()?;
        let config = traffic::buffer_config(self.profile, self.num_ranks);
        let buffer = Buffer::new(self.device, &self.stress.job, group, config)?;
        report.ranks = Topology::of(group, &buffer, &self.stress.job)?;
        (report.transports, report.rounds) = (report.ranks.transports(), 0);
        if self.rank == 0 && self.stress.newcomer_ids.is_empty() && self.stress.inject.is_none() {
            esay!(
                "no rank will be killed, since only `ebuf stress chaos -n N` can start a new one"
            );
        }
        let began = now().saturating_sub(Duration::from_secs_f64(report.seconds));
        self.run(Some((buffer, SharedLog { version: 1, began, report, injected: None })))
    }

    /// Runs the suite in a process that replaces a killed rank.
    pub fn run_newcomer(&self) -> Result<Option<FinalReport>> {
        self.run(None)
    }

    /// Takes part in the job with the `first` buffer, and as a newcomer whenever this rank has
    /// none. Returns `None` if the job goes on without this rank.
    fn run(&self, mut first: Option<(Buffer<'a>, SharedLog)>) -> Result<Option<FinalReport>> {
        let Self { stress, profile, device, rank, num_ranks } = *self;
        let scratch = Scratch::new(device, profile, num_ranks)?;
        loop {
            let (buffer, log) = match first.take() {
                Some((buffer, log)) => (buffer, Some(log)),
                None if stress.newcomer_ids.is_empty() || stress.is_interrupted() => {
                    return Ok(None);
                }
                None => match Buffer::newcomer(
                    device,
                    &stress.job,
                    rank,
                    num_ranks,
                    &stress.newcomer_ids[rank],
                ) {
                    Ok(buffer) => (buffer, None),
                    // A rank died during the join. The others will admit this one again.
                    Err(error) if is_membership_error(&error) => continue,
                    Err(error) => return Err(error.into()),
                },
            };
            if let Some(last) = self.run_membership(&buffer, scratch, log)? {
                return Ok(Some(last));
            }
        }
    }

    /// Runs a `RankLoop` on one buffer. Returns `None` if this rank is removed from the job.
    fn run_membership(
        &self,
        buffer: &Buffer<'_>,
        scratch: Scratch,
        log: Option<SharedLog>,
    ) -> Result<Option<FinalReport>> {
        let profiler = Profiler::new();
        let _recording = self.stress.record(&profiler, buffer, None)?;
        let (noticed, to_corrupt) = (Mutex::new(None), self.stress.inject == Some(Inject::Corrupt));
        let is_linked = |&peer: &usize| {
            with_backend!(buffer, |buffer, _| buffer.completed(Channel::SendTo(peer))).is_ok()
        };
        let mut rank_loop = RankLoop {
            stress: self.stress,
            profile: self.profile,
            buffer,
            traffic: Traffic::new(self.device, buffer, scratch, self.profile, log.is_none())?,
            queues: Queues::new(self.device, buffer, scratch.messages),
            checker: Checker { stats: Default::default(), to_corrupt: to_corrupt.into() },
            status: RankStatus {
                log: log.unwrap_or_default(),
                peers: (0..self.num_ranks).filter(is_linked).collect(),
                ..RankStatus::default()
            },
            noticed: &noticed,
            timers: Vec::new(),
            last_success: now(),
        };
        let stress = self.stress;
        let poll = || {
            if stress.is_interrupted() {
                buffer.abort();
            }
            if let Ok(mut noticed) = noticed.lock()
                && buffer.status().is_err_and(|error| *error.kind() != ErrorKind::EpochEnded)
            {
                noticed.get_or_insert_with(now);
            }
        };
        let end = watching(poll, || rank_loop.run());
        let mut report = rank_loop.status.log.report;
        let prints = match end {
            Ok(Exit::Removed) => return Ok(None),
            Ok(Exit::Finished) => buffer.ranks().keys().next() == Some(&self.rank),
            // The ranks could not exchange their results, so each prints its own.
            Err(error) => {
                report.add(vec![rank_loop.checker.stats]);
                report.fail(Failure::new(&error, self.rank));
                true
            }
        };
        Ok(Some(FinalReport { report, prints }))
    }
}

fn is_membership_error(error: &elastic_buffer::Error) -> bool {
    use ErrorKind::{EpochEnded, JobRecovering, PeerLeft, PeerLost, PeerUnreachable};
    matches!(
        error.kind(),
        PeerLost { .. }
            | PeerLeft { .. }
            | PeerUnreachable { .. }
            | EpochEnded
            | JobRecovering { .. }
    )
}
