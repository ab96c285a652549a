//! From one epoch to the next, after a failure or for a change.
//!
//! All that peers write is allocated anew, with new links, so nothing of an old epoch can land in a
//! later one. An attempt may fail at any step, and may then have been installed on other ranks. So
//! a rank gives nothing up until it has installed one itself.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::communicator::{Facts, Seat};
use super::config::Terms;
use super::connect::epoch_builder::{Built, Venture};
use super::init::{CALL, LEAST_TIMEOUT, status_page};
use super::redeliver::{Cargo, Tally};
use crate::api::Epoch;
use crate::base::{ByRank, Deadline, Error, ErrorKind, RankSet, Result, lock};
use crate::bootstrap::{Directory, Site};
use crate::membership::Membership;
use crate::memory::{Allocation, DATA_REGIONS};
use crate::message::Running;
use crate::runtime::Engine;

/// What is left of the last epoch that this rank installed.
enum Remains {
    /// Calls may still be in it.
    InUse(Arc<Running>),
    /// Kernels may still be running.
    Stopping(Arc<Engine>),
    Still(Arc<Engine>),
    Cargo(Vec<Cargo>),
}

pub(crate) struct Past {
    /// Of the last epoch that this rank installed.
    pub terms: Terms,
    pub directory: Directory,
    /// The ranks of the last epoch that the caller has been told of.
    pub reported: RankSet,
    /// By epoch, those of later attempts that others may have installed.
    tried: Vec<(u64, Terms)>,
    remains: Remains,
    /// `None` on a newcomer.
    tally: Option<Tally>,
}

impl Past {
    pub fn new(terms: Terms, directory: Directory) -> Self {
        Self {
            reported: terms.members,
            terms,
            directory,
            tried: Vec::new(),
            remains: Remains::Cargo(Vec::new()),
            tally: None,
        }
    }
}

/// A rank's first word in an attempt.
#[derive(Serialize, Deserialize)]
struct Note {
    changes: bool,
    installed: u64,
    tally: Option<Tally>,
    allocations: Vec<Allocation>,
}

struct Prepared {
    terms: Terms,
    /// By place.
    tallies: Vec<Option<Tally>>,
    /// What a newcomer can adopt.
    heritage: Vec<Allocation>,
    keeps_heap: bool,
}

/// Whether the ranks that are left may fare better in another attempt.
pub(crate) fn is_about_members(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        PeerLost { .. }
            | PeerLeft { .. }
            | PeerUnreachable { .. }
            | LinkFailed { .. }
            | EpochEnded
            | Evicted
            | Aborted
    )
}

impl Seat {
    pub fn recover(&self) -> Result<Epoch> {
        let mut past = lock(&self.past);
        self.check_open()?;
        if self.running().is_ok_and(|running| running.holds_a_slot()) {
            return Err(Error::invalid("a named slot is held: drop it before recover"));
        }
        self.control().adjourn(true);
        self.convene(&mut past)
    }

    /// Makes attempts with whichever ranks can go on, until one is installed.
    pub fn convene(&self, past: &mut Past) -> Result<Epoch> {
        self.wind_up(past)?;
        // A rank that has just fallen silent gets its whole limit.
        let patience = || self.timeout().saturating_add(past.terms.charter.silence_limit);
        let (patience, overall) = (patience(), Deadline::after(patience().max(LEAST_TIMEOUT)));
        loop {
            let (status, file) = status_page(&self.home.layout(), self.timeout())?;
            let membership = self.control().convene(status, Deadline::after(patience))?;
            match self.attempt(past, membership, file, Ok(None)) {
                Err(error) if is_about_members(&error) && overall.remaining().is_some() => {
                    tracing::info!(%error, "rank {} begins its recovery again", self.rank());
                }
                outcome => return outcome,
            }
        }
    }

    /// Brings the ended epoch to rest, and notes what it had completed.
    pub fn wind_up(&self, past: &mut Past) -> Result<()> {
        self.control().disarm_trap();
        if let Ok(running) = self.running() {
            let error = running.membership.fail(ErrorKind::EpochEnded.into());
            past.remains = self.switch(Err(error)).map_or(Remains::InUse(running), Remains::InUse);
        }
        let deadline = Deadline::after(self.timeout().max(LEAST_TIMEOUT));
        let busy = |what: &str| {
            let (call, waited) = (format!("ending the epoch's {what}"), deadline.limit);
            Error::from(ErrorKind::Unresponsive { call, peer: self.rank(), waited })
        };
        loop {
            match std::mem::replace(&mut past.remains, Remains::Cargo(Vec::new())) {
                Remains::InUse(running) => {
                    past.remains = Arc::try_unwrap(running)
                        .map_or_else(Remains::InUse, |running| {
                            Remains::Stopping(running.into_engine())
                        });
                    if let Remains::InUse(_) = past.remains {
                        deadline.remaining().ok_or_else(|| busy("calls"))?;
                        std::thread::sleep(Duration::from_micros(100));
                    }
                }
                Remains::Stopping(engine) => {
                    past.remains = Remains::Stopping(engine.clone());
                    if !self.home.device.quiesce(deadline.limit)? {
                        return Err(busy("kernels, and all other work on its GPU,"));
                    }
                    self.home.bar_kernels(true)?;
                    engine.memory.is_idle.store(true, Relaxed);
                    self.journal.close_epoch(&self.home.progress);
                    (past.terms.division, past.tally) = (engine.division(), Some(engine.tally()));
                    past.remains = Remains::Still(engine);
                }
                at_rest => {
                    past.remains = at_rest;
                    return Ok(());
                }
            }
        }
    }

    /// On a rank that leaves: lets go of all but its own heap, and of the job.
    pub fn withdraw(&self, past: &mut Past) -> Result<()> {
        let (rank, at_rest) = (self.rank(), self.wind_up(past));
        if at_rest.is_ok() {
            past.remains = Remains::Cargo(Vec::new());
            for peer in (0..past.terms.places.len()).filter(|&peer| peer != rank) {
                DATA_REGIONS.into_iter().for_each(|region| self.home.discard(peer, region));
            }
            self.home.vacate(RankSet::of(rank));
        }
        self.control().leave();
        self.switch(Err(Error::from(ErrorKind::Inactive { peer: rank }).on(rank)));
        at_rest
    }

    /// Sets up the epoch that `membership` has entered. A change gives its terms as the `wish`.
    pub fn attempt(
        &self,
        past: &mut Past,
        membership: Membership,
        status_file: OwnedFd,
        wish: Result<Option<Terms>>,
    ) -> Result<Epoch> {
        let view = membership.view();
        self.journal.log.begin_epoch(view.epoch);
        let built = self.prepare(past, &membership, wish).and_then(
            |Prepared { terms, tallies, heritage, keeps_heap }| {
                let cargo =
                    if let Remains::Cargo(cargo) = &past.remains { &cargo[..] } else { &[] };
                let venture = Venture {
                    seat: self,
                    membership: membership.clone(),
                    status_file,
                    directory: &past.directory,
                    keeps_heap,
                };
                let mut built = venture.build(terms, &tallies, cargo)?;
                past.tried.push((view.epoch, built.terms.clone()));
                membership.install(CALL)?;
                if past.tally.is_none() {
                    self.home.heap.inherit(heritage);
                }
                let queues = std::mem::take(&mut built.queues);
                Ok((built, queues))
            },
        );
        let (built, queues) = built.map_err(|error| {
            // A death can show as another error first, such as a refused connection. So that stands
            // only once every rank has answered it.
            let _ = membership.exchange::<serde_json::Value>(CALL, Err(error.clone()));
            let error = membership.fail(error);
            let _ = self.home.bar_kernels(true).and(self.home.device.quiesce(LEAST_TIMEOUT));
            self.journal.close_epoch(&self.home.progress);
            error
        })?;
        let before = past.reported;
        self.commit(past, built);
        Ok(Epoch {
            number: view.epoch,
            active: view.members.to_vec(),
            lost: before.without(view.members).to_vec(),
            joined: view.members.without(before).to_vec(),
            queues,
        })
    }

    /// Settles the terms, saves what is undelivered, and frees the old memory.
    fn prepare(
        &self,
        past: &mut Past,
        membership: &Membership,
        wish: Result<Option<Terms>>,
    ) -> Result<Prepared> {
        let note = wish.as_ref().map_err(Error::clone).map(|wish| Note {
            changes: wish.is_some(),
            installed: self.control().installed().epoch,
            tally: past.tally.clone(),
            allocations: self.home.heap.live(),
        });
        let (notes, wish) = (membership.exchange(CALL, note)?, wish?);
        if notes.values().any(|note| note.changes != wish.is_some()) {
            return Err(ErrorKind::EpochEnded.into());
        }
        // An attempt that any rank has installed stands for all.
        let latest = notes.values().map(|note| note.installed).max();
        let adopted =
            past.tried.iter().find(|(epoch, _)| Some(*epoch) == latest).map(|(_, terms)| terms);
        let terms = wish.unwrap_or_else(|| adopted.unwrap_or(&past.terms).clone());
        let heritage = notes.values().flat_map(|note| note.allocations.clone()).collect();

        let places = 0..terms.places.len();
        let tallies = ByRank::of(places.map(|place| Some(Ok(notes.get(place)?.tally.clone()))))?;
        let salvaged = match (&past.remains, &past.tally) {
            (Remains::Still(engine), Some(ours)) => {
                engine.salvage(ours, &tallies, self.control().living()).map(Some)
            }
            _ => Ok(None),
        };
        // A sender reads its receivers' memory, so none may be freed before all have done so.
        if let Some(cargo) = membership.together(CALL, salvaged)? {
            past.remains = Remains::Cargo(cargo);
        }
        let keeps_heap = self.home.vacate(membership.view().members);
        past.directory.sites = Site::of_all(membership)?;
        Ok(Prepared { terms, tallies: tallies.or(None), heritage, keeps_heap })
    }

    /// Hands the callers an epoch that is installed.
    pub fn commit(&self, past: &mut Past, built: Built) {
        let Built { running, terms, ranks, num_sms, .. } = built;
        *past = Past::new(terms, past.directory.clone());
        *self.home.layout() = running.memory.layout().clone();
        *lock(&self.facts) = Facts { epoch: running.membership.view().epoch, ranks, num_sms };
        self.switch(Ok(running));
    }
}
