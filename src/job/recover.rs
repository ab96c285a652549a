//! The job's recovery, which makes attempts until one works on all ranks.
//!
//! Each attempt has a healthy epoch of the job. Any error ends that on all ranks, and with it their
//! waits in the buffers. If a rank was lost, they make another attempt with those that are left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::admit::{admit, assign};
use super::buffers::{Attempt, Joiner, Key, held, key_of};
use super::report::Recovered;
use super::request::Recovery;
use crate::base::{ByRank, Deadline, Error, ErrorKind, RankSet, Result};
use crate::bootstrap::host_name;
use crate::bootstrap::spare::Application;
use crate::comm::{Epoch, is_membership_error};
use crate::membership::{JobControl, Members};

/// How often the ranks look for spares while they wait for one.
const POLL_PERIOD: Duration = Duration::from_millis(2);
/// After so many failures that no loss explains, the call goes on without spares.
const MAX_FAILED_PLACEMENTS: usize = 4;
/// A spare whose attempt has failed, or whose contact is lost, applies again within this time.
const REAPPLY_TIMEOUT: Duration = Duration::from_secs(1);
/// Setting up a buffer takes its time, however short the caller's timeout is.
const MIN_SETUP_TIMEOUT: Duration = Duration::from_secs(60);

/// What a rank tells all others at the start of an attempt.
#[derive(Serialize, Deserialize)]
struct Hello {
    request: Recovery,
    generation: u64,
    is_spare: bool,
    /// The rank still waits for spares.
    is_patient: bool,
    takes_spares: bool,
    /// The spares that wait at this rank.
    waiting: Vec<(u64, Application)>,
    process: (String, u32),
}

/// One call of the job's recovery, on one rank.
struct JobRecovery<'a, 'j> {
    job: &'a JobControl,
    request: &'a Recovery,
    joiner: Option<&'a mut Joiner<'j>>,
    /// Until when this rank waits for spares: as its caller asks, and for those that apply again.
    patience: Deadline,
    reapplications: Deadline,
    failed_placements: usize,
    /// Whether the last attempt had a spare in it, which may be why it failed.
    had_spares: bool,
    /// Each buffer's ranks before the call, and its latest epoch since.
    before: BTreeMap<Key, RankSet>,
    epochs: BTreeMap<Key, Epoch>,
}

/// Whether the error says only that a rank has gone, or that the attempt was interrupted.
pub(super) fn is_loss(error: &Error) -> bool {
    is_membership_error(error) && !matches!(error.kind(), ErrorKind::LinkFailed { .. })
}

pub(crate) fn recover(job: &JobControl, request: &Recovery) -> Result<Recovered> {
    recover_as(job, request, None)
}

/// A spare makes one attempt. If that fails it leaves the job, so that it is in no buffer by half.
pub(super) fn recover_as(
    job: &JobControl,
    request: &Recovery,
    joiner: Option<&mut Joiner<'_>>,
) -> Result<Recovered> {
    let _recovering = job.begin_recovery();
    let mut before = BTreeMap::new();
    for (key, comm) in held(job) {
        if !request.only_failed || comm.control().failure().is_some() {
            comm.control().end_for_job();
            comm.control().disarm_trap();
        }
        before.insert(key, comm.reported_members());
    }
    let patience = Deadline::after(request.spare_timeout);
    let mut recovery = JobRecovery {
        job,
        request,
        joiner,
        patience,
        reapplications: Deadline::now(),
        failed_placements: 0,
        had_spares: false,
        before,
        epochs: BTreeMap::new(),
    };
    let mut first_failure = None;
    loop {
        let members =
            job.agree_on_view(request.only_failed, Deadline::after(recovery.timeout()))?;
        let error = match recovery.attempt(&members) {
            Ok(Some(recovered)) => return Ok(recovered),
            Ok(None) => continue,
            Err(error) => members.fail(error),
        };
        let deadline = first_failure.get_or_insert_with(|| {
            Deadline::after(recovery.setup_timeout().saturating_add(request.spare_timeout))
        });
        let is_final = match error.kind() {
            ErrorKind::Evicted => true,
            // A peer may have aborted before this call began, with the news still on its way.
            ErrorKind::Aborted => job.is_aborted_here(),
            _ => !(is_membership_error(&error) || recovery.had_spares),
        };
        if is_final || recovery.joiner.is_some() || deadline.remaining().is_none() {
            return Err(error);
        }
        if recovery.had_spares && !is_loss(&error) {
            tracing::warn!(%error, "job rank {} could not place a spare", job.rank);
            recovery.failed_placements += 1;
        } else {
            tracing::info!(%error, "job rank {} begins the job's recovery again", job.rank);
        }
        if recovery.had_spares {
            recovery.reapplications = Deadline::after(REAPPLY_TIMEOUT);
        }
    }
}

impl JobRecovery<'_, '_> {
    /// A rank that has just fallen silent is dropped only after the whole silence limit.
    fn timeout(&self) -> Duration {
        self.job.timeout().saturating_add(self.job.silence_limit())
    }

    fn setup_timeout(&self) -> Duration {
        self.timeout().max(MIN_SETUP_TIMEOUT)
    }

    /// `None` if the job has placed spares or waits for some, and the buffers are still to do.
    fn attempt(&mut self, members: &Members) -> Result<Option<Recovered>> {
        let (job, request) = (self.job, self.request);
        self.had_spares = false;
        let hellos = self.exchange_hellos(members)?;
        let spares = hellos.ranks().filter(|rank| hellos[rank].is_spare);
        let takes_spares = hellos.values().all(|hello| hello.takes_spares);
        let vacant = RankSet::all(job.capacity).without(hellos.ranks()).filter(|_| takes_spares);
        let waiting = hellos.iter().flat_map(|(contact, hello)| {
            hello.waiting.iter().map(move |(number, spare)| (contact, *number, spare))
        });
        let address_book = job.address_book(job.rank, &RankSet::all(job.capacity).to_vec());
        let hosts = Vec::from_iter(address_book.host_infos.iter().map(|host| host.name.as_str()));
        let assignments = assign(vacant, &hosts, waiting.collect());
        self.had_spares = !assignments.is_empty() || !spares.is_empty();
        let is_patient = assignments.is_empty() && hellos.values().any(|hello| hello.is_patient);
        let awaited_place = vacant.first().filter(|_| is_patient);
        job.set_awaited_place(awaited_place);
        if !assignments.is_empty() {
            return admit((job, members), &assignments, request).map(|()| None);
        }
        if awaited_place.is_some() {
            std::thread::sleep(POLL_PERIOD);
            return Ok(None);
        }

        let processes = BTreeSet::from_iter(hellos.values().map(|hello| &hello.process));
        let (has_threads, timeout) = (processes.len() < hellos.ranks().len(), self.setup_timeout());
        let attempt = Attempt { job, members, request, spares, has_threads, timeout };
        attempt.run(self.joiner.as_deref_mut(), &mut self.epochs)?;
        attempt.all_ok()?;
        Ok(Some(self.finish(&hellos)))
    }

    fn exchange_hellos(&self, members: &Members) -> Result<ByRank<Hello>> {
        // The watchdog does this too, but too seldom for a job that waits.
        self.job.with_spares(|spares| (spares.bind(), spares.update()));
        let hello = Hello {
            request: *self.request,
            generation: self.job.generation(),
            is_spare: self.joiner.is_some(),
            is_patient: self.patience.remaining().or(self.reapplications.remaining()).is_some()
                || self.job.has_lost_contact_within(REAPPLY_TIMEOUT),
            takes_spares: self.failed_placements < MAX_FAILED_PLACEMENTS,
            waiting: self.job.with_spares(|spares| spares.applications()),
            process: (host_name(), std::process::id()),
        };
        let hellos = members.all_gather(self.request.call(), Ok(hello), self.timeout())?;
        hellos.check_setting("discard_messages", |hello| hello.request.discards.to_string())?;
        Ok(hellos)
    }

    fn finish(&mut self, hellos: &ByRank<Hello>) -> Recovered {
        let (job, active) = (self.job, hellos.ranks());
        let generation = hellos.values().map(|hello| hello.generation).fold(0, u64::max) + 1;
        let [lost, joined] = job.finish_recovery(active, generation);
        // A spare may have been admitted after another, which it then takes for an old rank.
        let joined = joined.or(active.filter(|rank| hellos[rank].is_spare));
        self.joiner
            .iter()
            .flat_map(|joiner| &joiner.joined)
            .for_each(|comm| drop(comm.clone().register()));
        job.prune_inventory();
        let buffers = held(job).into_values().filter_map(|comm| {
            let mut epoch = self.epochs.remove(&key_of(&comm))?;
            // A spare's buffers have had no earlier epoch.
            if self.before.contains_key(&key_of(&comm)) {
                comm.control().meter.add_recovery();
            }
            let after = RankSet::from_iter(epoch.active.iter().copied());
            let label = comm.control().label();
            let is_old = |rank: usize| !label.job_rank(rank).is_some_and(|it| joined.contains(it));
            let before = self.before.get(&key_of(&comm)).copied().unwrap_or(after.filter(is_old));
            let kept = before.and(after).filter(is_old);
            (epoch.lost, epoch.joined) =
                (before.without(kept).to_vec(), after.without(kept).to_vec());
            Some((comm.name.clone(), epoch))
        });
        Recovered {
            active: active.to_vec(),
            vacant: RankSet::all(job.capacity).without(active).to_vec(),
            lost: lost.to_vec(),
            joined: joined.to_vec(),
            steps: hellos.values().filter_map(|hello| hello.request.steps).min(),
            buffers: buffers.collect(),
        }
    }
}
