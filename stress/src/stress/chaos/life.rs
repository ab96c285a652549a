//! A rank's time in the job, from its start or its joining to its end or its eviction.
//!
//! It goes in rounds: an all-reduce, a meeting, what that has decided, and traffic. Any error leads
//! to a recovery, after which all ranks begin a round.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::{Change, ElasticBuffer, Epoch, ErrorKind};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::faults::{Fault, Strike};
use super::queues::Queues;
use super::story::{Incident, Note, Story, latest_time};
use super::traffic::{self, Checker, Traffic};
use super::{Chaos, End};
use crate::harness::device::Rig;
use crate::harness::error::{Error, Result};
use crate::reference::reduce::{Rng, rng};
use crate::stress::inject::{Alarm, Inject, now};
use crate::stress::report::{Failure, State, Usage};

const STEPS: u64 = 6;
/// The messages that a rank keeps ahead of its receiver.
const LEAD: usize = 2;

pub(super) struct Life<'a, R: Rig> {
    pub chaos: &'a Chaos<'a, R>,
    pub buffer: &'a ElasticBuffer<R::Backend>,
    pub traffic: Traffic<'a, R>,
    pub queues: Queues<'a, R>,
    pub checker: Checker,
    /// What it has to tell at the next meeting, apart from the checker's tally.
    pub note: Note,
    /// When the buffer's status first showed the current error.
    pub noticed: &'a Mutex<Option<Duration>>,
    pub alarms: Vec<Alarm>,
    pub last_success: Duration,
}

/// What a meeting decides.
enum Plan {
    Traffic,
    Strike,
    /// Fills every vacant place, in one change.
    Admit,
    Stop,
}

/// The ranks before and after this one.
fn neighbours(ring: &[usize], rank: usize) -> [usize; 2] {
    let place = ring.iter().position(|&member| member == rank).unwrap_or(0);
    [ring.len() - 1, 1].map(|step| ring[(place + step) % ring.len()])
}

fn distinct(peers: [usize; 2]) -> Vec<usize> {
    std::collections::BTreeSet::from(peers).into_iter().collect()
}

impl<R: Rig> Life<'_, R> {
    pub fn run(&mut self) -> Result<End> {
        loop {
            let error = match self.round() {
                Ok(None) => continue,
                Ok(Some(end)) => return Ok(end),
                Err(error) => error,
            };
            if self.chaos.is_interrupted() {
                self.note.story.report.interrupt();
                return Ok(End::Over);
            }
            match self.recover(error) {
                Err(Error::Buffer(error)) if *error.kind() == ErrorKind::Evicted => {
                    return Ok(End::Out);
                }
                Err(_) if self.chaos.is_interrupted() => {}
                outcome => outcome?,
            }
        }
    }

    fn active(&self) -> Vec<usize> {
        self.buffer.ranks().into_keys().collect()
    }

    fn fail(&mut self, error: &Error) {
        self.checker.tally.failure.get_or_insert_with(|| Failure::new(error, self.buffer.rank()));
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let noticed = self.noticed.lock().ok().and_then(|noticed| *noticed).unwrap_or_else(now);
        let blamed = match &error {
            Error::Buffer(cause) => match *cause.kind() {
                ErrorKind::PeerLost { peer, .. } => {
                    self.note.blamed.push(peer);
                    Some(peer)
                }
                ErrorKind::PeerUnreachable { peer, .. } | ErrorKind::PeerLeft { peer, .. } => {
                    Some(peer)
                }
                // Another rank has a failure to tell of.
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
        let epoch = self.buffer.recover()?;
        for &lost in &epoch.lost {
            let noticed = if blamed == Some(lost) { noticed } else { now() };
            self.note.incidents.push(Incident {
                lost,
                since: self.last_success,
                noticed,
                recovered: None,
            });
        }
        self.begin(&epoch);
        Ok(())
    }

    /// Checks what an epoch has kept.
    fn begin(&mut self, epoch: &Epoch) {
        self.noticed.lock().into_iter().for_each(|mut noticed| *noticed = None);
        self.last_success = now();
        self.note.peers = epoch.queues.iter().map(|queue| queue.peer).collect();
        let kept = self.queues.resume(epoch, &mut self.checker);
        if let Err(error) = kept.and(self.traffic.check_keepsake(&mut self.checker)) {
            self.fail(&error);
        }
    }

    fn change(&mut self, change: Change) -> Result<()> {
        let epoch = self.buffer.change(&change)?;
        if epoch.active.contains(&self.buffer.rank()) {
            self.begin(&epoch);
        }
        Ok(())
    }

    fn round(&mut self) -> Result<Option<End>> {
        let (rank, active) = (self.buffer.rank(), self.active());
        self.traffic.capture()?;
        let incidents = &mut self.note.incidents;
        let done = || {
            incidents.iter_mut().for_each(|incident| _ = incident.recovered.get_or_insert_with(now))
        };
        let reduced =
            self.traffic.all_reduce(&mut self.checker, &active, self.buffer.epoch(), done);
        // Wrong data is told at the meeting, which a recovery would never reach.
        match reduced {
            Err(error @ Error::Failed(_)) => self.fail(&error),
            reduced => reduced?,
        }
        let notes = self.meet(&active)?;
        let draws = &mut rng(self.chaos.profile.seed, "chaos", self.note.story.report.rounds);
        let plan = self.plan(&active, latest_time(&notes), draws);
        if let Plan::Stop = plan {
            return Ok(Some(End::Over));
        }
        if rank == active[0] && self.note.story.version % 16 == 1 {
            self.chaos.save(&self.note.story.report)?;
        }

        for (&peer, note) in &notes {
            while self.queues.received(peer) < note.sent.get(&rank).copied().unwrap_or(0) {
                self.queues.recv(peer, &mut self.checker)?;
            }
        }
        // After this, all know of a strike.
        self.buffer.barrier_blocking(self.chaos.rig.call())?;
        let strike = self.note.story.strike.clone().filter(|_| !matches!(plan, Plan::Traffic));
        if let Some(strike) = &strike {
            self.alarms = strike.arm(rank, self.chaos.silence_limit())?;
        }
        let mut ring = active.clone();
        let change = match (&plan, &strike) {
            (Plan::Admit, _) => {
                ring = Vec::from_iter(0..self.buffer.num_ranks());
                let doors = &self.chaos.stress.doors;
                let admit = |change: Change, &place: &usize| change.admit(place, &doors[place]);
                Some(ring.iter().filter(|place| !active.contains(place)).fold(Change::new(), admit))
            }
            (_, Some(Strike { fault: Fault::Leave, victims })) => {
                ring.retain(|&member| member != victims[0].0);
                Some(Change::new().remove(victims[0].0))
            }
            (_, Some(Strike { fault: Fault::Resize, .. })) => {
                Some(traffic::resize(self.chaos.profile, self.buffer.num_ranks(), draws))
            }
            _ => notes
                .iter()
                .any(|(&member, note)| note.peers != distinct(neighbours(&ring, member)))
                .then(Change::new),
        };
        if let Some(change) = change {
            self.change(change.peers(neighbours(&ring, rank)))?;
            if ring != active {
                return Ok((!ring.contains(&rank)).then_some(End::Out));
            }
        }
        self.run_traffic(&active).map(|()| None)
    }

    fn run_traffic(&mut self, active: &[usize]) -> Result<()> {
        let [previous, next] = neighbours(active, self.buffer.rank());
        let Self { traffic, queues, checker, note, last_success, .. } = self;
        (0..LEAD).try_for_each(|_| queues.send(next, checker))?;
        for salt in (0..STEPS).map(|step| STEPS * note.story.version + step) {
            queues.send(next, checker)?;
            traffic.all_reduce(checker, active, salt, || *last_success = now())?;
            traffic.all_gather(checker, active, salt)?;
            queues.recv(previous, checker)?;
            traffic.dispatch_and_combine(checker, active, salt)?;
        }
        Ok(())
    }

    /// Gives every rank's note, and brings the story up to date.
    fn meet(&mut self, active: &[usize]) -> Result<BTreeMap<usize, Note>> {
        let (rank, places) = (self.buffer.rank(), self.buffer.num_ranks());
        let ours = Note {
            tally: self.checker.tally.clone(),
            now: now(),
            sent: self.queues.sent(),
            usage: (rank + 1 == places && active.len() == places && self.note.story.version > 1)
                .then(Usage::now),
            ..self.note.clone()
        };
        let note = |&root: &usize| {
            Ok((root, self.buffer.broadcast_object(Some(&ours), root, self.chaos.rig.call())?))
        };
        let notes = active.iter().map(note).collect::<Result<_>>()?;
        self.note = Note { story: Story::after(&notes), peers: ours.peers, ..Note::default() };
        (self.checker.tally, self.last_success) = (Default::default(), now());
        Ok(notes)
    }

    /// All ranks decide alike. A strike that is decided on goes into the story.
    fn plan(&mut self, active: &[usize], now: Duration, draws: &mut Rng) -> Plan {
        let Chaos { stress, profile, .. } = *self.chaos;
        let (story, places, limit) =
            (&mut self.note.story, self.buffer.num_ranks(), self.chaos.silence_limit());
        if story.report.state != State::Running {
            return Plan::Stop;
        }
        if let Some(strike) = &story.strike {
            let patience = if strike.fault.is_fatal() { 4 * limit } else { Duration::ZERO };
            let patience = patience
                + if strike.fault == Fault::Pause { strike.stop(limit) } else { Duration::ZERO };
            if strike
                .victims
                .iter()
                .any(|&(victim, when)| active.contains(&victim) && now < when + patience)
            {
                return Plan::Traffic;
            }
            // So that the last epoch has seen traffic.
            story.strike = None;
            return Plan::Traffic;
        }
        let can_replace = !stress.doors.is_empty();
        let is_over = match (stress.inject, stress.duration) {
            (Some(_), None) => story.report.rounds >= 1,
            (_, None) => story.report.rounds >= profile.num_faults,
            (_, Some(duration)) => story.report.seconds >= duration.as_secs_f64(),
        };
        let vacant = (0..places).find(|place| can_replace && !active.contains(place));
        let fault = match (vacant, stress.inject) {
            (None, _) if is_over => return Plan::Stop,
            // Now and then a rank dies while another joins.
            (Some(_), _) if is_over || !draws.random_ratio(1, 4) => None,
            (Some(_), _) => profile
                .faults
                .iter()
                .copied()
                .find(|&fault| fault == Fault::Kill && active.len() > 1),
            (None, Some(_)) if story.report.rounds > 0 || story.version < 2 => None,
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
            // The last rank is spared, so that any leak of its own shows.
            let candidates = stress.inject.and_then(Inject::victim).map_or_else(
                || active.iter().copied().filter(|&member| member + 1 < places.max(2)).collect(),
                |victim| vec![victim],
            );
            story.strike = Some(Strike::draw(fault, candidates, now, draws));
            story.report.rounds += 1;
            *story.report.faults.entry(fault.to_string()).or_default() += 1;
        }
        match (vacant, fault) {
            (Some(_), _) => Plan::Admit,
            (None, Some(_)) => Plan::Strike,
            (None, None) => Plan::Traffic,
        }
    }
}
