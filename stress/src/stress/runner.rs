//! A stress run, on one rank.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use elastic_buffer::{Group, Profiler, UniqueId};
use serde_json::{Map, Value};

use super::chaos::{Chaos, Ending};
use super::inject::{Alarm, Inject, now};
use super::monitor::monitor;
use super::report::{Failure, Report, State, Tally};
use super::session::{Journal, Session};
use super::suites::{self, Suite};
use super::summary::Outcome;
use crate::harness::device::{CudaRig, HostRig, Rig};
use crate::harness::error::{Error, Result};
use crate::harness::job::{Device, Place, check_same_workload};
use crate::harness::pings::Pinger;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;
use crate::trace;

/// The options of `ebuf stress`.
#[derive(Clone, Debug)]
pub struct Stress {
    /// What to run in each round.
    pub suites: Vec<Suite>,
    /// Where.
    pub place: Place,
    /// A name or a file. By default `standard` on a GPU, and `quick` without.
    pub profile: Option<String>,
    /// Keys that replace the profile's.
    pub overrides: Map<String, Value>,
    /// Runs rounds for this long, in place of the profile's number of them.
    pub duration: Option<Duration>,
    /// A fault to cause.
    pub inject: Option<Inject>,
    /// For `chaos`: where each rank's successors wait to join, if anyone starts them.
    pub doors: Vec<UniqueId>,
    /// Where the report goes.
    pub json: Option<PathBuf>,
    /// The folder for the ranks' traces.
    pub traces: Option<PathBuf>,
    /// The options that, after the suite and the workload, repeat this run. Quoted for a shell.
    pub repeat_options: String,
    /// The number of a signal that ends the run, or 0.
    pub signal: Arc<AtomicUsize>,
}

impl Stress {
    /// Runs this rank's part. The lowest live rank prints the result and writes the report.
    pub fn run(&self, group: &Group) -> Outcome {
        let report =
            Mutex::new(Report { ok: true, world_size: group.num_ranks(), ..Default::default() });
        let journal = Journal { stress: self, group, start: Instant::now(), report };
        let tally = RefCell::new(Tally::default());
        let outcome = self.place.open(group).and_then(|device| match device {
            Device::Cuda(cuda) => self.run_on(&CudaRig::new(cuda)?, &journal, &tally),
            Device::Host(host) => self.run_on(&HostRig::new(host), &journal, &tally),
        });
        let ending = outcome.unwrap_or_else(|error| {
            tell(&journal, &tally, Err(error));
            Some(Ending::of(&journal))
        });
        self.conclude(ending)
    }

    /// Runs `chaos` as a new process in the place of a rank that was killed.
    pub fn succeed(&self, rank: usize) -> Result<Outcome> {
        fn run(stress: &Stress, rig: &impl Rig, rank: usize) -> Result<Option<Ending>> {
            let profile = &Profile::load(stress.profile_name(rig), &stress.overrides)?;
            Chaos { stress, profile, rig, rank, num_ranks: stress.doors.len() }.succeed()
        }
        let ending = match self.place.open_for(rank, false)? {
            Device::Cuda(cuda) => run(self, &CudaRig::new(cuda)?, rank),
            Device::Host(host) => run(self, &HostRig::new(host), rank),
        };
        ending.map(|ending| self.conclude(ending))
    }

    fn profile_name(&self, rig: &impl Rig) -> &str {
        self.profile.as_deref().unwrap_or(if rig.raw_streams().is_some() {
            "standard"
        } else {
            "quick"
        })
    }

    /// `None` if the others have gone on without this rank.
    fn run_on<R: Rig>(
        &self,
        rig: &R,
        journal: &Journal<'_>,
        tally: &RefCell<Tally>,
    ) -> Result<Option<Ending>> {
        let group = journal.group;
        let name = self.profile_name(rig);
        let profile = &Profile::load(name, &self.overrides)?;
        {
            let mut report = journal.report();
            (report.backend, report.profile, report.seed) =
                (R::NAME.into(), name.into(), profile.seed);
        }
        if group.rank() == 0 {
            journal.save()?;
        }
        journal.meet(Tally::default())?;
        let suites: Vec<_> = self.suites.iter().map(Suite::to_string).collect();
        let duration = self.duration.map(|limit| limit.as_secs_f64());
        check_same_workload(
            group,
            profile,
            serde_json::json!({"suites": suites, "duration": duration}),
        )?;

        self.check_victim(group.num_ranks())?;
        if self.plain_suites().next().is_some() {
            self.run_plain_suites(rig, profile, journal, tally)?;
        }
        if !self.suites.contains(&Suite::Chaos) || journal.report().state != State::Running {
            return Ok(Some(Ending::of(journal)));
        }
        let repeat = Some(self.repeat_command(Suite::Chaos, profile.seed));
        let report = Report { repeat, ..journal.report().clone() };
        Chaos { stress: self, profile, rig, rank: group.rank(), num_ranks: group.num_ranks() }
            .found(group, report)
    }

    fn plain_suites(&self) -> impl Iterator<Item = &Suite> {
        self.suites.iter().filter(|&&suite| suite != Suite::Chaos)
    }

    fn check_victim(&self, num_ranks: usize) -> Result<()> {
        let Some((inject, victim)) = self.inject.zip(self.inject.and_then(Inject::victim)) else {
            return Ok(());
        };
        // An unreachable rank is dropped only by a majority.
        let least = if matches!(inject, Inject::Stall(_)) && self.suites.contains(&Suite::Chaos) {
            3
        } else {
            2
        };
        if victim < num_ranks && num_ranks >= least {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "--inject {inject} needs {} ranks or more, not {num_ranks}",
            least.max(victim.saturating_add(1))
        )))
    }

    fn run_plain_suites<R: Rig>(
        &self,
        rig: &R,
        profile: &Profile,
        journal: &Journal<'_>,
        tally: &RefCell<Tally>,
    ) -> Result<()> {
        let (group, builder) = (journal.group, self.place.builder(journal.group));
        let buffer = &suites::size_buffer(builder, &self.suites, profile, group.num_ranks())?
            .build(rig.backend())?;
        let topology = &Topology::of(group, buffer, &self.place)?;
        journal.report().ranks = topology.clone();
        journal.report().transports = topology.transports();
        let linked = |rank: usize| {
            Vec::from_iter((0..group.num_ranks()).filter(|&peer| topology.has_link(rank, peer)))
        };
        let has_links = (0..group.num_ranks()).any(|rank| !linked(rank).is_empty());
        let pinger = has_links
            .then(|| Pinger::new(rig, group, &self.place, (0, 1), linked(group.rank())))
            .transpose()?;
        let buffers = Vec::from_iter(pinger.iter().map(|pinger| &pinger.buffer).chain([buffer]));
        let to_corrupt = Cell::new(self.inject == Some(Inject::Corrupt));
        let session = Session { journal, profile, rig, buffer, topology, tally, to_corrupt };
        std::thread::scope(|scope| {
            let (_running, done) = mpsc::channel();
            scope.spawn(|| {
                monitor(journal, profile.num_stress_iterations, done, || {
                    buffers.iter().for_each(|buffer| buffer.abort())
                })
            });
            let mut suites = Vec::new();
            let outcome = self.run_rounds(&session, pinger.as_ref(), &mut suites);
            // Whatever stopped this rank, the others must not wait for it on the device.
            if matches!(outcome, Err(Error::Usage(_) | Error::Failed(_)))
                && tally.borrow().mismatches == 0
            {
                buffers.iter().for_each(|buffer| buffer.abort());
            }
            let _ = buffer.synchronize(rig.call());
            tell(journal, tally, outcome);
        });
        Ok(())
    }

    fn run_rounds<'s, R: Rig>(
        &self,
        session: &'s Session<'s, R>,
        pinger: Option<&Pinger<'_, R>>,
        suites: &mut Vec<suites::Prepared<'s>>,
    ) -> Result<()> {
        let Session { journal, profile, .. } = session;
        for suite in self.plain_suites() {
            suites.push(suite.prepare(session)?);
            session.meet()?;
        }
        let profiler = Profiler::new();
        let record = |folder: &PathBuf| trace::record(&profiler, session.buffer, folder, "stress");
        let recording = self.traces.as_ref().map(record).transpose()?;
        session.meet()?;
        for round in 1.. {
            let seed = profile.seed.wrapping_add(round - 1);
            for (suite, run) in self.plain_suites().zip(&*suites) {
                journal.report().repeat = Some(self.repeat_command(*suite, seed));
                let _annotation = profiler.annotate(format_args!("{suite}, seed {seed}"));
                run(seed)?;
                self.strike(session)?;
            }
            if let Some(pinger) = pinger {
                pinger.run()?;
                session.tally.borrow_mut().pairs = pinger.times(session.topology);
            }
            let out_of_time = session.meet()?;
            journal.report().rounds = round;
            if self.duration.map_or(round == profile.num_stress_iterations, |_| out_of_time) {
                break;
            }
            if session.rank() == 0 {
                journal.save()?;
            }
        }
        recording.map_or(Ok(()), |recording| recording.finish())?;
        session.meet()?;
        if self.inject == Some(Inject::Corrupt) {
            return Err(Error::Usage(
                "--inject corrupt found no data to spoil in this workload".into(),
            ));
        }
        Ok(())
    }

    /// Kills or stalls the rank that `--inject` names, unless `chaos` is to, while the others wait
    /// for it.
    fn strike<R: Rig>(&self, session: &Session<'_, R>) -> Result<()> {
        let victim =
            self.inject.and_then(Inject::victim).filter(|_| !self.suites.contains(&Suite::Chaos));
        let Some(victim) = victim else { return Ok(()) };
        if session.rank() == victim {
            let kills = self.inject == Some(Inject::Kill(victim));
            let _alarm = kills.then(|| Alarm::set(libc::SIGKILL, now())).transpose()?;
            while session.buffer.status().is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(session.buffer.barrier_blocking(session.rig.call())?)
    }

    fn repeat_command(&self, suite: Suite, seed: u64) -> String {
        let mut workload = self.overrides.clone();
        workload.extend([("seed".into(), seed.into()), ("num_stress_iterations".into(), 1.into())]);
        // The values are numbers and known names, which need no quoting.
        let flag = |(key, value): (&String, &Value)| {
            format!(
                " --{} {}",
                key.replace('_', "-"),
                value.to_string().replace(['[', ']', '"'], "")
            )
        };
        format!(
            "ebuf stress {suite}{} {}",
            workload.iter().map(flag).collect::<String>(),
            self.repeat_options
        )
    }
}

impl Ending {
    fn of(journal: &Journal<'_>) -> Self {
        let report = journal.report().clone();
        Self { speaks: journal.group.rank() == usize::from(report.rank_0_is_gone), report }
    }
}

/// Tells the other ranks of an error that they have not heard of yet.
fn tell(journal: &Journal<'_>, tally: &RefCell<Tally>, outcome: Result<()>) {
    if let Some(error) = outcome.err().filter(|error| !matches!(error, Error::Stopped)) {
        let failure = Some(Failure::new(&error, journal.group.rank()));
        let _ = journal.meet(Tally { failure, ..tally.take() });
    }
}
