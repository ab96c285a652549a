//! A rank's main loop in the `chaos` suite, from its start or join until it ends or is removed.
//!
//! Each round has an all-reduce, an exchange of statuses, the fault or change that the ranks then
//! decide on, and traffic. Any error leads to a recovery, after which all ranks begin a round.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::{Change, Epoch, ErrorKind};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::faults::InjectedFault;
use super::queues::{LEAD, Queues};
use super::shared_log::{Loss, RankStatus, SharedLog, latest_time};
use super::traffic::{self, Checker, Traffic};
use crate::harness::buffer::Buffer;
use crate::harness::error::{Error, Failure, Result};
use crate::harness::fault::Fault;
use crate::harness::profile::Profile;
use crate::reference::data::{Rng, rng};
use crate::stress::inject::{Inject, SignalTimer, now};
use crate::stress::options::Stress;
use crate::stress::report::{Report, State, Usage};

const STEPS: u64 = 6;

/// Why a rank's loop ends.
pub(super) enum Exit {
    /// The run is over.
    Finished,
    /// The rank has left or been evicted, and the others go on.
    Removed,
}

/// A rank's state for as long as it has one buffer. `run` repeats `round`, and calls `recover`
/// after any error.
pub(super) struct RankLoop<'a> {
    pub stress: &'a Stress,
    pub profile: &'a Profile,
    pub buffer: &'a Buffer<'a>,
    pub traffic: Traffic<'a>,
    pub queues: Queues<'a>,
    pub checker: Checker,
    /// What this rank will send at the next `sync`, apart from the checker's stats.
    pub status: RankStatus,
    /// When the buffer's status first showed the current error.
    pub noticed: &'a Mutex<Option<Duration>>,
    pub timers: Vec<SignalTimer>,
    pub last_success: Duration,
}

/// What the ranks do after a `sync`.
enum Plan {
    Traffic,
    Inject,
    /// Fills every vacant rank slot, in one change.
    Admit,
    Stop,
}

/// The ranks before and after this one.
fn neighbours(ring: &[usize], rank: usize) -> [usize; 2] {
    let index = ring.iter().position(|&member| member == rank).unwrap_or(0);
    [ring.len() - 1, 1].map(|step| ring[(index + step) % ring.len()])
}

fn distinct([a, b]: [usize; 2]) -> Vec<usize> {
    if a == b { vec![a] } else { vec![a.min(b), a.max(b)] }
}

impl RankLoop<'_> {
    pub fn run(&mut self) -> Result<Exit> {
        loop {
            let error = match self.round() {
                Ok(None) => continue,
                Ok(Some(end)) => return Ok(end),
                Err(error) => error,
            };
            if self.stress.is_interrupted() {
                self.status.log.report.interrupt();
                return Ok(Exit::Finished);
            }
            match self.recover(error) {
                Err(Error::Buffer(error)) if *error.kind() == ErrorKind::Evicted => {
                    return Ok(Exit::Removed);
                }
                Err(_) if self.stress.is_interrupted() => {}
                outcome => outcome?,
            }
        }
    }

    fn active(&self) -> Vec<usize> {
        self.buffer.ranks().into_keys().collect()
    }

    fn fail(&mut self, error: &Error) {
        self.checker.stats.failure.get_or_insert_with(|| Failure::new(error, self.buffer.rank()));
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let noticed = self.noticed.lock().ok().and_then(|noticed| *noticed).unwrap_or_else(now);
        let blamed = match &error {
            Error::Buffer(cause) => match *cause.kind() {
                ErrorKind::PeerLost { peer, .. } => {
                    self.status.blamed.push(peer);
                    Some(peer)
                }
                ErrorKind::PeerUnreachable { peer, .. } | ErrorKind::PeerLeft { peer, .. } => {
                    Some(peer)
                }
                // Another rank has failed, and will report it.
                ErrorKind::EpochEnded | ErrorKind::Aborted | ErrorKind::Evicted => None,
                _ => {
                    self.fail(&error);
                    None
                }
            },
            _ => {
                self.fail(&error);
                None
            }
        };
        let epoch = with_backend!(self.buffer, |buffer, _| buffer.recover())?;
        for &lost in &epoch.lost {
            let noticed = if blamed == Some(lost) { noticed } else { now() };
            self.status.losses.push(Loss {
                lost,
                since: self.last_success,
                noticed,
                recovered: None,
            });
        }
        self.begin(&epoch);
        Ok(())
    }

    /// Starts an epoch, and checks that messages and symmetric memory have survived.
    fn begin(&mut self, epoch: &Epoch) {
        self.noticed.lock().into_iter().for_each(|mut noticed| *noticed = None);
        self.last_success = now();
        self.status.peers = epoch.queues.iter().map(|queue| queue.peer).collect();
        let kept = self.queues.resume(epoch, &mut self.checker);
        if let Err(error) = kept.and(self.traffic.check_persistent(&mut self.checker)) {
            self.fail(&error);
        }
    }

    fn change(&mut self, change: Change) -> Result<()> {
        let epoch = with_backend!(self.buffer, |buffer, _| buffer.change(&change))?;
        if epoch.active.contains(&self.buffer.rank()) {
            self.begin(&epoch);
        }
        Ok(())
    }

    fn round(&mut self) -> Result<Option<Exit>> {
        let (rank, active) = (self.buffer.rank(), self.active());
        self.traffic.capture()?;
        let losses = &mut self.status.losses;
        let done = || losses.iter_mut().for_each(|loss| _ = loss.recovered.get_or_insert_with(now));
        let epoch = with_backend!(self.buffer, |buffer, _| buffer.epoch());
        let reduced = self.traffic.all_reduce(&mut self.checker, &active, epoch, done);
        // Wrong data must be reported at the `sync`, which a recovery would skip.
        match reduced {
            Err(error @ Error::Failed(_)) => self.fail(&error),
            reduced => reduced?,
        }
        let statuses = self.sync(&active)?;
        let draws = &mut rng(self.profile.seed, "chaos", self.status.log.report.rounds);
        let plan = self.plan(&active, latest_time(&statuses), draws);
        if let Plan::Stop = plan {
            return Ok(Some(Exit::Finished));
        }
        if rank == active[0] && self.status.log.version % 16 == 1 {
            self.stress.write_report(&Report { repeat: None, ..self.status.log.report.clone() })?;
        }

        for (&peer, status) in &statuses {
            while self.queues.received(peer) < status.sent.get(&rank).copied().unwrap_or(0) {
                self.queues.recv(peer, &mut self.checker)?;
            }
        }
        // After this barrier, all ranks know of an injected fault.
        self.buffer.barrier_blocking()?;
        let injected = self.status.log.injected.clone().filter(|_| !matches!(plan, Plan::Traffic));
        if let Some(injected) = &injected {
            self.timers = injected.arm(rank, self.profile.silence_limit())?;
        }
        let mut ring = active.clone();
        let change = match (&plan, &injected) {
            (Plan::Admit, _) => {
                ring = Vec::from_iter(0..self.buffer.num_ranks());
                let newcomer_ids = &self.stress.newcomer_ids;
                let admit =
                    |change: Change, &vacant: &usize| change.admit(vacant, &newcomer_ids[vacant]);
                Some(ring.iter().filter(|rank| !active.contains(rank)).fold(Change::new(), admit))
            }
            (_, Some(InjectedFault { fault: Fault::Leave, victims })) => {
                ring.retain(|&member| member != victims[0].0);
                Some(Change::new().remove(victims[0].0))
            }
            (_, Some(InjectedFault { fault: Fault::Resize, .. })) => {
                Some(traffic::resize(self.profile, self.buffer.num_ranks(), draws))
            }
            _ => statuses
                .iter()
                .any(|(&member, status)| status.peers != distinct(neighbours(&ring, member)))
                .then(Change::new),
        };
        if let Some(change) = change {
            self.change(change.peers(neighbours(&ring, rank)))?;
            if ring != active {
                return Ok((!ring.contains(&rank)).then_some(Exit::Removed));
            }
        }
        self.run_traffic(&active).map(|()| None)
    }

    fn run_traffic(&mut self, active: &[usize]) -> Result<()> {
        let [previous, next] = neighbours(active, self.buffer.rank());
        let Self { traffic, queues, checker, status, last_success, .. } = self;
        (0..LEAD).try_for_each(|_| queues.send(next, checker))?;
        for salt in (0..STEPS).map(|step| STEPS * status.log.version + step) {
            queues.send(next, checker)?;
            traffic.all_reduce(checker, active, salt, || *last_success = now())?;
            traffic.all_gather(checker, active, salt)?;
            queues.recv(previous, checker)?;
            traffic.dispatch_and_combine(checker, active, salt)?;
        }
        Ok(())
    }

    /// Exchanges all ranks' statuses, and updates the shared log from them.
    fn sync(&mut self, active: &[usize]) -> Result<BTreeMap<usize, RankStatus>> {
        let (rank, num_ranks) = (self.buffer.rank(), self.buffer.num_ranks());
        let ours = RankStatus {
            stats: self.checker.stats.clone(),
            now: now(),
            sent: self.queues.sent(),
            usage: (rank + 1 == num_ranks
                && active.len() == num_ranks
                && self.status.log.version > 1)
                .then(Usage::now),
            ..self.status.clone()
        };
        let mut statuses = BTreeMap::new();
        for &root in active {
            let status = with_backend!(self.buffer, |buffer, call| buffer.broadcast_object(
                Some(&ours),
                root,
                call
            ));
            statuses.insert(root, status?);
        }
        self.status = RankStatus {
            log: SharedLog::after(&statuses),
            peers: ours.peers,
            ..RankStatus::default()
        };
        (self.checker.stats, self.last_success) = (Default::default(), now());
        Ok(statuses)
    }

    /// Decides the next step, alike on all ranks. A new fault is entered in the shared log.
    fn plan(&mut self, active: &[usize], now: Duration, draws: &mut Rng) -> Plan {
        let Self { stress, profile, .. } = *self;
        let (log, num_ranks, limit) =
            (&mut self.status.log, self.buffer.num_ranks(), self.profile.silence_limit());
        if log.report.state != State::Running {
            return Plan::Stop;
        }
        if let Some(injected) = &log.injected {
            let grace = if injected.fault.is_fatal() { 4 * limit } else { Duration::ZERO };
            let grace = grace
                + if injected.fault == Fault::Pause {
                    injected.stop(limit)
                } else {
                    Duration::ZERO
                };
            if injected
                .victims
                .iter()
                .any(|&(victim, when)| active.contains(&victim) && now < when + grace)
            {
                return Plan::Traffic;
            }
            // One more round follows, so that the last epoch has traffic too.
            log.injected = None;
            return Plan::Traffic;
        }
        let can_replace = !stress.newcomer_ids.is_empty();
        let is_over = log.is_complete(stress, profile);
        let vacant = (0..num_ranks).find(|rank| can_replace && !active.contains(rank));
        let fault = match (vacant, stress.inject) {
            (None, _) if is_over => return Plan::Stop,
            // Now and then a rank dies while another joins.
            (Some(_), _) if is_over || !draws.random_ratio(1, 4) => None,
            (Some(_), _) => profile
                .faults
                .iter()
                .copied()
                .find(|&fault| fault == Fault::Kill && active.len() > 1),
            (None, Some(_)) if log.report.rounds > 0 || log.version < 2 => None,
            (None, Some(Inject::Kill(_))) => Some(Fault::Kill),
            (None, Some(Inject::Stall(_))) => Some(Fault::Stall),
            (None, _) => {
                let possible = profile
                    .faults
                    .iter()
                    .filter(|fault| fault.is_possible(active.len(), can_replace));
                Some(*Vec::from_iter(possible).choose(draws).unwrap_or(&&Fault::Resize)).copied()
            }
        };
        if let Some(fault) = fault {
            // The last rank is never a victim, so that any leak in its process shows.
            let candidates = stress.inject.and_then(Inject::victim).map_or_else(
                || active.iter().copied().filter(|&member| member + 1 < num_ranks.max(2)).collect(),
                |victim| vec![victim],
            );
            log.inject(InjectedFault::draw(fault, candidates, now, draws));
        }
        match (vacant, fault) {
            (Some(_), _) => Plan::Admit,
            (None, Some(_)) => Plan::Inject,
            (None, None) => Plan::Traffic,
        }
    }
}
