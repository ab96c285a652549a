//! A rank's main loop in the `chaos` suite on a grid, for as long as it has its place.
//!
//! Each round has a step, an exchange of statuses, the fault that the ranks then decide on, and more
//! steps. Any error leads to the job's recovery, after which all ranks begin a round.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::{ErrorKind, Group, Recovered, Recovery};
use rand::seq::IndexedRandom;

use super::faults::InjectedFault;
use super::is_membership_error;
use super::queues::{LEAD, Queues};
use super::rank_loop::Exit;
use super::shared_log::{Loss, RankStatus, SharedLog, latest_time};
use super::state::CopiedState;
use super::traffic::{self, Checker, Traffic};
use crate::harness::buffer::Buffer;
use crate::harness::error::{Error, Failure, Result};
use crate::harness::fault::Fault;
use crate::harness::host_sync::gather;
use crate::harness::profile::Profile;
use crate::reference::data::{Rng, rng};
use crate::stress::inject::{Inject, SignalTimer, now};
use crate::stress::options::Stress;
use crate::stress::report::{Report, State, Usage};

/// The steps after a round's exchange of statuses.
const STEPS: u64 = 6;

/// A rank's state for as long as it has one place. `run` repeats `round`, and calls `recover` after
/// any error.
pub(super) struct GridLoop<'a> {
    pub stress: &'a Stress,
    pub profile: &'a Profile,
    /// The whole job.
    pub group: &'a Group,
    /// The tensor buffer, which `traffic` uses, and the pipeline buffer, which `queues` uses.
    pub buffers: &'a [Buffer<'a>; 2],
    pub traffic: Traffic<'a>,
    pub queues: Queues<'a>,
    pub states: [CopiedState<'a>; 2],
    pub checker: Checker,
    /// What this rank will send at the next `sync`, apart from the checker's stats.
    pub status: RankStatus,
    /// How many steps are complete. A step's data depends on its number.
    pub steps: u64,
    pub is_after_recovery: bool,
    /// When the job's status first showed the current error.
    pub noticed: &'a Mutex<Option<Duration>>,
    pub timers: Vec<SignalTimer>,
    /// When the fault of `timers` is over.
    pub armed_until: Duration,
    pub last_success: Duration,
}

impl GridLoop<'_> {
    pub fn run(&mut self) -> Result<Exit> {
        loop {
            let error = match self.round() {
                Ok(None) => continue,
                Ok(Some(end)) => return Ok(end),
                Err(error) => error,
            };
            let outcome = if self.stress.is_interrupted() { Ok(()) } else { self.recover(error) };
            if self.stress.is_interrupted() {
                self.status.log.report.interrupt();
                return Ok(Exit::Finished);
            }
            match outcome {
                Err(Error::Buffer(error)) if *error.kind() == ErrorKind::Evicted => {
                    return Ok(Exit::Removed);
                }
                outcome => outcome?,
            }
        }
    }

    fn fail(&mut self, error: &Error) {
        self.checker.stats.failure.get_or_insert_with(|| Failure::new(error, self.group.rank()));
    }

    /// Keeps a failed check for the next `sync`, which the rank reaches by going on as usual.
    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error @ Error::Failed(_)) => self.fail(&error),
            outcome => outcome?,
        }
        Ok(())
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let noticed = self.noticed.lock().ok().and_then(|noticed| *noticed).unwrap_or_else(now);
        match &error {
            Error::Buffer(cause) if is_membership_error(cause) => {
                if let ErrorKind::PeerLost { .. } = cause.kind() {
                    self.status.blamed.extend(error.culprit());
                }
            }
            Error::Buffer(cause)
                if matches!(cause.kind(), ErrorKind::Aborted | ErrorKind::Evicted) => {}
            // An error that comes again would keep the ranks from their `sync` for ever.
            _ if self.checker.stats.failure.is_some() => return Err(error),
            _ => self.fail(&error),
        }
        let patience =
            if self.stress.has_spares { self.stress.job.timeout } else { Duration::ZERO };
        let recovery = Recovery::new()
            .discard_messages()
            .completed_steps(self.steps)
            .wait_for_spares(patience);
        let recovered = self.group.job().recover(&recovery)?;
        if !recovered.vacant.is_empty() {
            let vacant = recovered.vacant;
            return Err(Error::Failed(format!("ranks {vacant:?} are lost, and no spare has come")));
        }
        // No rank is further ahead of another than one round.
        let possible = self.steps.saturating_sub(STEPS + 1)..=self.steps;
        if !recovered.steps.is_some_and(|steps| possible.contains(&steps)) {
            let (ours, theirs) = (self.steps, recovered.steps);
            let reason = format!("it had completed {ours} steps, but the recovery gave {theirs:?}");
            self.fail(&Error::Failed(reason));
        }
        self.resume(&recovered, Some(noticed));
        Ok(())
    }

    /// Goes on after a recovery. A spare has not `noticed` the loss.
    pub fn resume(&mut self, recovered: &Recovered, noticed: Option<Duration>) {
        let (since, noticed) = (self.last_success, noticed.unwrap_or_default());
        let lost = BTreeSet::from_iter(recovered.lost.iter().chain(&recovered.joined).copied());
        let losses = lost.into_iter().map(|lost| Loss { lost, since, noticed, recovered: None });
        self.status.losses.extend(losses);
        self.noticed.lock().into_iter().for_each(|mut noticed| *noticed = None);
        // Messages are numbered from 0 again, so one that was not discarded is a wrong one.
        self.queues.restart();
        (self.steps, self.is_after_recovery) = (recovered.steps.unwrap_or(0), true);
    }

    fn round(&mut self) -> Result<Option<Exit>> {
        if self.is_after_recovery {
            self.states.iter_mut().try_for_each(CopiedState::copy)?;
        }
        self.traffic.capture()?;
        self.step()?;
        for loss in &mut self.status.losses {
            loss.recovered.get_or_insert(self.last_success);
        }
        if std::mem::take(&mut self.is_after_recovery) {
            let copied = self.states.iter().try_for_each(|state| state.check(&mut self.checker));
            let kept = copied.and_then(|()| self.traffic.check_persistent(&mut self.checker));
            self.note(kept)?;
            // If the fault has ended the group's last call on only some ranks, this one fails on all.
            match self.group.all_gather(&[]) {
                Err(error) if *error.kind() == ErrorKind::GroupOutOfStep => {}
                outcome => drop(outcome?),
            }
        }

        let (rank, statuses) = (self.group.rank(), self.sync()?);
        let draws = &mut rng(self.profile.seed, "chaos", self.status.log.report.rounds);
        if self.status.log.report.state != State::Running || self.is_over(&statuses) {
            return Ok(Some(Exit::Finished));
        }
        let injected = self.plan(&statuses, draws);
        if rank == 0 && self.status.log.version % 16 == 1 {
            self.stress.write_report(&Report { repeat: None, ..self.status.log.report.clone() })?;
        }
        if let Some(injected) = injected {
            // After this, all ranks know of the fault. If it fails, the first victim was past it.
            let known = self.group.all_gather(&[]);
            if let Some(when) = injected.time_of(rank) {
                self.timers = injected.arm(rank, self.profile.silence_limit())?;
                self.armed_until = match injected.fault {
                    Fault::Kill | Fault::KillTwo => Duration::MAX,
                    Fault::Stall | Fault::Pause => {
                        when + injected.stop(self.profile.silence_limit())
                    }
                    Fault::Leave => return Ok(Some(Exit::Removed)),
                    Fault::Resize => Duration::ZERO,
                };
            }
            known?;
            if injected.fault == Fault::Resize {
                let change = traffic::resize(self.profile, self.buffers[0].num_ranks(), draws);
                with_backend!(&self.buffers[0], |buffer, _| buffer.change(&change))?;
            }
        }
        (0..STEPS).try_for_each(|_| self.step()).map(|()| None)
    }

    /// Passes a message round the pipeline, between the tensor group's calls.
    fn step(&mut self) -> Result<()> {
        let [tensor, pipeline] = self.buffers;
        let (active, salt) = (&Vec::from_iter(0..tensor.num_ranks()), self.steps);
        let [previous, next] = [pipeline.num_ranks() - 1, 1]
            .map(|distance| (pipeline.rank() + distance) % pipeline.num_ranks());
        let reduced = self.traffic.all_reduce(&mut self.checker, active, salt, || ());
        self.note(reduced)?;
        while self.queues.sent().get(&next).copied().unwrap_or(0)
            <= self.queues.received(previous) + LEAD as u64
        {
            self.queues.send(next, &mut self.checker)?;
        }
        let gathered = self.traffic.all_gather(&mut self.checker, active, salt);
        self.note(gathered)?;
        let received = self.queues.recv(previous, &mut self.checker);
        self.note(received)?;
        let combined = self.traffic.dispatch_and_combine(&mut self.checker, active, salt);
        self.note(combined)?;
        (self.steps, self.last_success) = (self.steps + 1, now());
        Ok(())
    }

    /// Exchanges all ranks' statuses, and updates the shared log from them.
    fn sync(&mut self) -> Result<BTreeMap<usize, RankStatus>> {
        let ours = RankStatus {
            stats: self.checker.stats.clone(),
            now: now(),
            usage: Some(Usage::now()),
            steps: self.steps,
            num_spares: self.group.job().num_spares(),
            is_armed: now() < self.armed_until,
            ..self.status.clone()
        };
        let statuses = BTreeMap::from_iter(gather(self.group, &ours)?.into_iter().enumerate());
        self.status = RankStatus { log: SharedLog::after(&statuses), ..RankStatus::default() };
        self.status.log.add_grid(&statuses);
        // The stats of a spare, which had no log yet, are counted at its next `sync`.
        if ours.log.version > 0 {
            self.checker.stats = Default::default();
        }
        self.last_success = now();
        Ok(statuses)
    }

    /// The run ends only when all spares stand by, so that no evicted rank wakes up after it.
    fn is_over(&self, statuses: &BTreeMap<usize, RankStatus>) -> bool {
        let log = &self.status.log;
        let is_settled = !self.stress.has_spares
            || statuses.values().all(|status| status.num_spares >= Stress::NUM_SPARES);
        log.injected.is_none() && log.is_complete(self.stress, self.profile) && is_settled
    }

    /// Decides, alike on all ranks, whether a new fault begins. It is entered in the shared log.
    fn plan(
        &mut self,
        statuses: &BTreeMap<usize, RankStatus>,
        draws: &mut Rng,
    ) -> Option<InjectedFault> {
        let (stress, log, num_ranks) = (self.stress, &mut self.status.log, statuses.len());
        if log.injected.is_some() {
            // One more round follows, so that the last epoch has traffic too.
            log.injected.take_if(|_| !statuses.values().any(|status| status.is_armed));
            return None;
        }
        let is_possible = |fault: &&Fault| fault.is_possible(num_ranks, stress.has_spares);
        let fault = match stress.inject {
            Some(Inject::Corrupt) => return None,
            Some(_) if log.report.rounds > 0 => return None,
            _ if log.is_complete(stress, self.profile) => return None,
            Some(Inject::Kill(_)) => Fault::Kill,
            Some(Inject::Stall(_)) => Fault::Stall,
            None => {
                let possible = Vec::from_iter(self.profile.faults.iter().filter(is_possible));
                **possible.choose(draws).unwrap_or(&&Fault::Resize)
            }
        };
        // Each victim's spare is standing by before the fault.
        if statuses.values().any(|status| status.num_spares < fault.num_removed()) {
            return None;
        }
        // The last rank is never a victim, so that any leak in its process shows.
        let candidates = stress
            .inject
            .and_then(Inject::victim)
            .map_or_else(|| (0..num_ranks.max(2) - 1).collect(), |victim| vec![victim]);
        let mut injected = InjectedFault::draw(fault, candidates, latest_time(statuses), draws);
        if let Some(Inject::Stall(_)) = stress.inject {
            // It must meet the others in a buffer's call. The group's would wait until it is over.
            injected.victims[0].1 = latest_time(statuses);
        }
        log.inject(injected);
        log.injected.clone()
    }
}
