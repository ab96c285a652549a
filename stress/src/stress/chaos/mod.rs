//! The `chaos` suite: ranks are killed, stopped and replaced at seeded moments, under mixed traffic
//! of which every result is checked.

mod faults;
mod queues;
mod rank_loop;
mod shared_log;
mod traffic;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use elastic_buffer::{ElasticBuffer, ErrorKind, Group, Profiler};
pub use faults::Fault;

use self::queues::Queues;
use self::rank_loop::RankLoop;
use self::shared_log::{RankStatus, SharedLog};
use self::traffic::{Checker, Scratch, Traffic};
use super::inject::{Inject, now};
use super::report::{Failure, Report, write_json};
use super::runner::Stress;
use crate::harness::device::TestDevice;
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;
use crate::trace;

/// How often the buffer's status is read, for the time at which a loss is noticed.
const WATCH_PERIOD: Duration = Duration::from_millis(1);

pub(crate) struct Chaos<'a, R: TestDevice> {
    pub stress: &'a Stress,
    pub profile: &'a Profile,
    pub device: &'a R,
    pub rank: usize,
    pub num_ranks: usize,
}

/// How a rank's life ends.
pub(super) enum Exit {
    /// With the run.
    Finished,
    /// The others go on.
    Removed,
}

/// What a rank has to say at the end of the run, if it was still in the job.
pub(crate) struct FinalReport {
    pub report: Report,
    /// It is the lowest rank that is left.
    pub prints: bool,
}

impl<R: TestDevice> Chaos<'_, R> {
    fn silence_limit(&self) -> Duration {
        Duration::from_millis(self.profile.silence_limit_ms)
    }

    fn is_interrupted(&self) -> bool {
        self.stress.signal.load(Relaxed) != 0
    }

    fn save(&self, report: &Report) -> Result<()> {
        let report = Report { repeat: None, ..report.clone() };
        self.stress.json.iter().try_for_each(|path| write_json(path, &report))
    }

    /// On the ranks that the job starts with. `report` has what other suites have found.
    pub fn run_initial(&self, group: &Group, mut report: Report) -> Result<Option<FinalReport>> {
        self.profile.check_for_moe()?;
        let builder = self.stress.job.builder(group).silence_limit(self.silence_limit());
        let buffer = traffic::size_buffer::<R>(builder, self.profile, self.num_ranks)
            .build(self.device.backend())?;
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

    /// On a process that takes the place of one that was killed.
    pub fn run_newcomer(&self) -> Result<Option<FinalReport>> {
        self.run(None)
    }

    /// Lives one life after another, each but the `first` as a newcomer.
    fn run(
        &self,
        mut first: Option<(ElasticBuffer<R::Backend>, SharedLog)>,
    ) -> Result<Option<FinalReport>> {
        let scratch = Scratch::new(self.device, self.profile, self.num_ranks)?;
        loop {
            let (buffer, log) = match first.take() {
                Some((buffer, log)) => (buffer, Some(log)),
                None if self.stress.newcomer_ids.is_empty() || self.is_interrupted() => {
                    return Ok(None);
                }
                None => match self.join() {
                    Ok(buffer) => (buffer, None),
                    // A rank has died meanwhile, and the others will come again.
                    Err(error) if is_membership_error(&error) => continue,
                    Err(error) => return Err(error.into()),
                },
            };
            if let Some(last) = self.run_membership(&buffer, scratch, log)? {
                return Ok(Some(last));
            }
        }
    }

    fn join(&self) -> elastic_buffer::Result<ElasticBuffer<R::Backend>> {
        let builder = ElasticBuffer::newcomer(self.rank, &self.stress.newcomer_ids[self.rank]);
        self.stress.job.configure(builder, self.rank, self.num_ranks).build(self.device.backend())
    }

    fn run_membership(
        &self,
        buffer: &ElasticBuffer<R::Backend>,
        scratch: Scratch,
        log: Option<SharedLog>,
    ) -> Result<Option<FinalReport>> {
        let profiler = Profiler::new();
        let record = |folder| trace::record(&profiler, buffer, folder, "stress");
        let _recording = self.stress.traces.as_deref().map(record).transpose()?;
        let (noticed, to_corrupt) = (Mutex::new(None), self.stress.inject == Some(Inject::Corrupt));
        let is_linked =
            |&peer: &usize| buffer.completed(elastic_buffer::Channel::SendTo(peer)).is_ok();
        let mut rank_loop = RankLoop {
            chaos: self,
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
        let signal = &self.stress.signal;
        let end = std::thread::scope(|scope| {
            let (_running, over) = mpsc::channel::<()>();
            let noticed = &noticed;
            scope.spawn(move || {
                while over.recv_timeout(WATCH_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if signal.load(Relaxed) != 0 {
                        buffer.abort();
                    }
                    if let Ok(mut noticed) = noticed.lock()
                        && buffer
                            .status()
                            .is_err_and(|error| *error.kind() != ErrorKind::EpochEnded)
                    {
                        noticed.get_or_insert_with(now);
                    }
                }
            });
            rank_loop.run()
        });
        let mut report = rank_loop.status.log.report;
        let prints = match end {
            Ok(Exit::Removed) => return Ok(None),
            Ok(Exit::Finished) => buffer.ranks().keys().next() == Some(&self.rank),
            // The ranks could not meet, so each has its own to say.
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
    use ErrorKind::{EpochEnded, PeerLeft, PeerLost, PeerUnreachable};
    matches!(error.kind(), PeerLost { .. } | PeerLeft { .. } | PeerUnreachable { .. } | EpochEnded)
}
