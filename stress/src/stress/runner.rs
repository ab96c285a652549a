//! Runs one rank of `ebuf stress`: the set-up, the rounds of the suites, and then `chaos`.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use elastic_buffer::{GridGroups, Group, Profiler, Spare};
use serde_json::Value;

use super::chaos::{Chaos, GridChaos};
use super::inject::{Inject, SignalTimer, now};
use super::monitor::monitor;
use super::options::{Stress, Suite};
use super::report::{FinalReport, Report, State, Stats};
use super::scope::Scope;
use super::session::{Prepared, Reporter, Session};
use super::summary::Outcome;
use crate::harness::device::TestDevice;
use crate::harness::error::{Error, Failure, Result};
use crate::harness::host_sync::check_same_workload;
use crate::harness::pings::Pinger;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;

impl Stress {
    /// Runs this rank's part. The lowest live rank prints the result and writes the report.
    pub fn run(&self, group: &Group) -> Outcome {
        let (world_size, grid) = (group.num_ranks(), self.grid.map(|grid| grid.to_string()));
        let report = Mutex::new(Report { ok: true, world_size, grid, ..Default::default() });
        let reporter = Reporter { stress: self, group, start: Instant::now(), report };
        let stats = RefCell::new(Stats::default());
        let outcome =
            self.job.open(group).and_then(|device| self.run_on(&*device, &reporter, &stats));
        let last = outcome.unwrap_or_else(|error| {
            report_error(&reporter, &stats, Err(error));
            Some(FinalReport::of(&reporter))
        });
        self.summarize(last)
    }

    /// Runs `chaos` on a grid in a process that stands by for a place.
    pub fn run_spare(&self, spare: Spare, local_rank: usize) -> Result<Outcome> {
        let shape = self.grid.ok_or_else(|| Error::Usage("a spare needs --grid".into()))?;
        // SAFETY: our graphs use spans, which outlive them, and run on the rank's one stream.
        let spare = unsafe { spare.allow_capture() };
        let last = {
            let device = &*self.job.open_for(local_rank, false)?;
            let profile = &Profile::load(self.profile_name(device), &self.overrides)?;
            GridChaos::new(self, profile, device, shape)?.run_spare(&spare)?
        };
        Ok(self.summarize(last))
    }

    /// Runs `chaos` in a new process that replaces the killed `rank`.
    pub fn run_newcomer(&self, rank: usize) -> Result<Outcome> {
        let last = {
            let device = &*self.job.open_for(rank, false)?;
            let profile = &Profile::load(self.profile_name(device), &self.overrides)?;
            Chaos { stress: self, profile, device, rank, num_ranks: self.newcomer_ids.len() }
                .run_newcomer()?
        };
        Ok(self.summarize(last))
    }

    fn profile_name(&self, device: &dyn TestDevice) -> &str {
        self.profile.as_deref().unwrap_or(if device.raw_streams().is_some() {
            "standard"
        } else {
            "quick"
        })
    }

    /// Runs all suites. Returns `None` if the others have gone on without this rank.
    fn run_on(
        &self,
        device: &dyn TestDevice,
        reporter: &Reporter<'_>,
        stats: &RefCell<Stats>,
    ) -> Result<Option<FinalReport>> {
        let group = reporter.group;
        let name = self.profile_name(device);
        let profile = &Profile::load(name, &self.overrides)?;
        {
            let mut report = reporter.report();
            (report.backend, report.profile, report.seed) =
                (device.name().into(), name.into(), profile.seed);
        }
        if group.rank() == 0 {
            reporter.save()?;
        }
        reporter.sync(Stats::default())?;
        let suites: Vec<_> = self.suites.iter().map(Suite::to_string).collect();
        let duration = self.duration.map(|limit| limit.as_secs_f64());
        let grid = self.grid.map(|grid| grid.to_string());
        check_same_workload(
            group,
            profile,
            serde_json::json!({"suites": suites, "duration": duration, "grid": grid}),
        )?;

        self.check_victim(group.num_ranks())?;
        self.grid.iter().try_for_each(|grid| grid.check(group.num_ranks()))?;
        let grid = self.grid.map(|grid| grid.split(group)).transpose()?;
        if self.plain_suites().next().is_some() {
            self.run_plain_suites(device, profile, reporter, grid.as_ref(), stats)?;
        }
        if !self.suites.contains(&Suite::Chaos) || reporter.report().state != State::Running {
            return Ok(Some(FinalReport::of(reporter)));
        }
        let repeat = Some(self.repeat_command(Suite::Chaos, profile.seed));
        let report = Report { repeat, ..reporter.report().clone() };
        if let Some((shape, grid)) = self.grid.zip(grid) {
            return GridChaos::new(self, profile, device, shape)?
                .run_initial(reporter, &grid, report);
        }
        Chaos { stress: self, profile, device, rank: group.rank(), num_ranks: group.num_ranks() }
            .run_initial(group, report)
    }

    fn check_victim(&self, num_ranks: usize) -> Result<()> {
        let Some((inject, victim)) = self.inject.zip(self.inject.and_then(Inject::victim)) else {
            return Ok(());
        };
        if self.grid.is_some() && self.suites.contains(&Suite::Chaos) && !self.has_spares {
            return Err(Error::Usage(format!(
                "--inject {inject} on a grid needs spares, which ebuf stress starts only with its own ranks"
            )));
        }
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

    fn run_plain_suites(
        &self,
        device: &dyn TestDevice,
        profile: &Profile,
        reporter: &Reporter<'_>,
        grid: Option<&GridGroups>,
        stats: &RefCell<Stats>,
    ) -> Result<()> {
        let group = reporter.group;
        let (scopes, topology) = &Scope::build_all(device, profile, reporter, grid)?;
        reporter.report().ranks = topology.clone();
        reporter.report().transports = topology.transports();
        let linked = |rank: usize| {
            Vec::from_iter((0..group.num_ranks()).filter(|&peer| topology.is_timed(rank, peer)))
        };
        let has_links = (0..group.num_ranks()).any(|rank| !linked(rank).is_empty());
        let pinger = has_links
            .then(|| Pinger::new(device, group, &self.job, (0, 1), linked(group.rank())))
            .transpose()?;
        let own = scopes.iter().map(|scope| &scope.buffer);
        let buffers = Vec::from_iter(pinger.iter().map(|pinger| &pinger.buffer).chain(own.clone()));
        let to_corrupt = &Cell::new(self.inject == Some(Inject::Corrupt));
        let sessions = Vec::from_iter(scopes.iter().map(|scope| {
            let Scope { axis, group, ref buffer, ref topology, all_mapped, .. } = *scope;
            Session {
                reporter,
                profile,
                device,
                axis,
                group,
                buffer,
                topology,
                all_mapped,
                stats,
                to_corrupt,
            }
        }));
        std::thread::scope(|scope| {
            let (_running, done) = mpsc::channel();
            scope.spawn(|| {
                monitor(reporter, profile.num_stress_iterations, done, || {
                    buffers.iter().for_each(|buffer| buffer.abort())
                })
            });
            let mut suites = Vec::new();
            let outcome =
                self.run_rounds(&sessions, pinger.as_ref().map(|it| (it, topology)), &mut suites);
            // Whatever stopped this rank, the others must not wait for it on the device.
            if matches!(outcome, Err(Error::Usage(_) | Error::Failed(_)))
                && stats.borrow().mismatches == 0
            {
                buffers.iter().for_each(|buffer| buffer.abort());
            }
            own.for_each(|buffer| drop(buffer.synchronize()));
            report_error(reporter, stats, outcome);
        });
        Ok(())
    }

    fn run_rounds<'s>(
        &self,
        sessions: &'s [Session<'s>],
        pinger: Option<(&Pinger<'_>, &Topology)>,
        suites: &mut Vec<(Suite, Prepared<'s>)>,
    ) -> Result<()> {
        // All sessions share the reporter and the stats.
        let session = &sessions[0];
        let Session { reporter, profile, .. } = session;
        for suite in self.plain_suites() {
            for session in sessions.iter().filter(|it| suite.runs_on(it.axis)) {
                suites.push((suite, suite.prepare(session)?));
                session.sync()?;
            }
        }
        let profiler = Profiler::new();
        let recordings = sessions.iter().map(|it| self.record(&profiler, it.buffer, it.axis));
        let recordings = recordings.collect::<Result<Vec<_>>>()?;
        session.sync()?;
        for round in 1.. {
            let seed = profile.seed.wrapping_add(round - 1);
            for (suite, run) in &*suites {
                reporter.report().repeat = Some(self.repeat_command(*suite, seed));
                let _annotation = profiler.annotate(format_args!("{suite}, seed {seed}"));
                run(seed)?;
                self.inject_fault(
                    sessions.iter().max_by_key(|it| it.num_ranks()).unwrap_or(session),
                )?;
            }
            if let Some((pinger, topology)) = pinger {
                pinger.run()?;
                session.stats.borrow_mut().pairs = pinger.times(topology);
            }
            let out_of_time = session.sync()?;
            reporter.report().rounds = round;
            if self.duration.map_or(round == profile.num_stress_iterations, |_| out_of_time) {
                break;
            }
            if reporter.group.rank() == 0 {
                reporter.save()?;
            }
        }
        recordings.into_iter().flatten().try_for_each(|recording| recording.finish())?;
        session.sync()?;
        if self.inject == Some(Inject::Corrupt) {
            return Err(Error::Usage(
                "--inject corrupt found no data to spoil in this workload".into(),
            ));
        }
        Ok(())
    }

    /// Kills or stalls the rank that `--inject` names, while the others wait for it in a barrier.
    /// It does nothing if `chaos` will inject the fault.
    fn inject_fault(&self, session: &Session<'_>) -> Result<()> {
        let victim =
            self.inject.and_then(Inject::victim).filter(|_| !self.suites.contains(&Suite::Chaos));
        let Some(victim) = victim else { return Ok(()) };
        if session.reporter.group.rank() == victim {
            let kills = self.inject == Some(Inject::Kill(victim));
            let _timer = kills.then(|| SignalTimer::set(libc::SIGKILL, now())).transpose()?;
            while session.buffer.status().is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(session.buffer.barrier_blocking()?)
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

impl FinalReport {
    fn of(reporter: &Reporter<'_>) -> Self {
        let report = reporter.report().clone();
        Self { prints: reporter.group.rank() == usize::from(report.rank_0_is_gone), report }
    }
}

/// Sends this rank's error to the others, unless they know of it already.
fn report_error(reporter: &Reporter<'_>, stats: &RefCell<Stats>, outcome: Result<()>) {
    if let Some(error) = outcome.err().filter(|error| !matches!(error, Error::Stopped)) {
        let failure = Some(Failure::new(&error, reporter.group.rank()));
        let _ = reporter.sync(Stats { failure, ..stats.take() });
    }
}
