//! Recovering the job's buffers in one epoch of the job, and adding the spares to them.
//!
//! The ranks tell each other which buffers they have, and all derive the same plan. Each then goes
//! through its own buffers in the plan's order, so no two wait for each other in different ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::request::Recovery;
use crate::base::{ByRank, Error, RankSet, Result};
use crate::comm::{Communicator, Entered, Epoch, JoinInfo, LocalConfig};
use crate::device::Device;
use crate::membership::{Id, JobControl, Members, View};

/// Opens the back end with this name, for one of a spare's buffers.
pub(crate) type OpenDevice<'a> = &'a mut dyn FnMut(&str) -> Result<Arc<dyn Device>>;

/// What only a spare brings to an attempt, and what it gets.
pub(super) struct Joiner<'a> {
    /// The buffers in the inventory of the rank that it replaces.
    pub inherited: Vec<JoinInfo>,
    /// Changes that rank's settings into the spare's.
    pub adjust: &'a dyn Fn(&mut LocalConfig),
    pub open: OpenDevice<'a>,
    pub joined: Vec<Arc<Communicator>>,
}

/// A buffer's position in the order of recovery.
pub(super) type Key = (u64, Id);

/// One of a rank's buffers or, from a spare, of the rank that it replaces.
#[derive(Serialize, Deserialize)]
struct Summary {
    key: Key,
    job_ranks: Vec<usize>,
    needs_recovery: bool,
    has_newcomer: bool,
    is_on_gpu: bool,
}

/// What is done with one buffer.
struct Step {
    key: Key,
    job_ranks: Vec<usize>,
    /// The rank slots that spares take.
    joining: RankSet,
    /// None of its ranks has survived, so the spares build it from their inventories.
    is_rebuilt: bool,
}

pub(super) fn key_of(comm: &Communicator) -> Key {
    (comm.ordinal, comm.control().id)
}

/// This rank's buffers that it has not left.
pub(super) fn held(job: &JobControl) -> BTreeMap<Key, Arc<Communicator>> {
    let all = job.buffers().into_iter().filter_map(|owner| owner.downcast::<Communicator>().ok());
    all.filter(|comm| !comm.control().is_out()).map(|comm| (key_of(&comm), comm)).collect()
}

fn plan(all: &ByRank<Vec<Summary>>, spares: RankSet) -> Vec<Step> {
    let mut by_buffer: BTreeMap<Key, Vec<(usize, &Summary)>> = BTreeMap::new();
    for (rank, summaries) in all.iter() {
        summaries.iter().for_each(|it| by_buffer.entry(it.key).or_default().push((rank, it)));
    }
    let survivors = all.ranks().without(spares);
    let step = |(key, summaries): (Key, Vec<(usize, &Summary)>)| {
        let (listers, job_ranks) =
            (RankSet::from_iter(summaries.iter().map(|it| it.0)), summaries[0].1.job_ranks.clone());
        let is_rebuilt = listers.is_within(spares);
        let takers = match is_rebuilt {
            // The ranks that are still there have dropped the buffer.
            true if job_ranks.iter().any(|&rank| survivors.contains(rank)) => RankSet::default(),
            true => listers,
            // A spare has no connection to a newcomer.
            false if summaries.iter().any(|it| it.1.has_newcomer) => RankSet::default(),
            false => spares,
        };
        let joining = RankSet::all(job_ranks.len()).filter(|rank| takers.contains(job_ranks[rank]));
        let is_needed = !joining.is_empty() || summaries.iter().any(|it| it.1.needs_recovery);
        is_needed.then_some(Step { key, job_ranks, joining, is_rebuilt })
    };
    by_buffer.into_iter().filter_map(step).collect()
}

/// One attempt at recovering the buffers.
pub(super) struct Attempt<'a> {
    pub job: &'a JobControl,
    pub members: &'a Members,
    pub request: &'a Recovery,
    /// The ranks that are spares, and have no buffer yet.
    pub spares: RankSet,
    /// Some ranks are threads of one process.
    pub has_threads: bool,
    pub timeout: Duration,
}

impl Attempt<'_> {
    /// Adds each new epoch to `epochs`. The ranks have yet to agree that all went well.
    pub fn run(
        &self,
        mut joiner: Option<&mut Joiner<'_>>,
        epochs: &mut BTreeMap<Key, Epoch>,
    ) -> Result<()> {
        let held = held(self.job);
        let inherited = joiner.iter().flat_map(|joiner| &joiner.inherited).map(|info| Summary {
            key: (info.config.ordinal, info.config.id),
            job_ranks: info.config.job_ranks.clone(),
            needs_recovery: false,
            has_newcomer: false,
            is_on_gpu: info.backend != "host",
        });
        let summaries = held.values().map(|comm| self.summarise(comm)).chain(inherited).collect();
        let all: ByRank<Vec<_>> =
            self.members.all_gather(self.request.call(), Ok(summaries), self.timeout)?;
        let steps = plan(&all, self.spares);
        // Among threads on one GPU, one buffer's set-up would wait for another's kernels.
        let takes_turns =
            self.has_threads && all.values().flatten().any(|summary| summary.is_on_gpu);
        let end_turn = || if takes_turns { self.all_ok() } else { Ok(()) };

        // No buffer's kernels can be waited for while another's still wait.
        steps
            .iter()
            .filter_map(|step| held.get(&step.key))
            .for_each(|comm| comm.control().end_for_job());
        self.job.within(self.members, steps.iter().map(|step| step.key.1).collect(), || {
            let mut ours = Vec::new();
            for step in &steps {
                match held.get(&step.key) {
                    Some(comm) if step.joining.is_empty() => {
                        epochs.insert(
                            step.key,
                            comm.recover_once(self.request.discards, self.timeout)?,
                        );
                    }
                    Some(comm) => {
                        ours.push(comm.vacate(self.request.discards, self.timeout, step.joining)?)
                    }
                    None => {
                        ours.extend(joiner.as_ref().and_then(|joiner| joiner.info_to_rebuild(step)))
                    }
                }
                end_turn()?;
            }
            if self.spares.is_empty() {
                return Ok(());
            }
            let all = self.members.all_gather(self.request.call(), Ok(ours), self.timeout)?;
            let steps = steps.iter().filter(|step| !step.joining.is_empty());
            let entered = steps
                .map(|step| self.enter(step, &all, held.get(&step.key), joiner.as_deref_mut()));
            let entered = entered.collect::<Result<Vec<_>>>()?;
            self.all_ok()?;
            for entered in entered {
                if let Some(entered) = entered {
                    epochs.insert(key_of(&entered.comm), entered.complete()?);
                }
                end_turn()?;
            }
            Ok(())
        })
    }

    fn summarise(&self, comm: &Communicator) -> Summary {
        Summary {
            key: key_of(comm),
            job_ranks: comm.job_ranks.clone(),
            needs_recovery: !self.request.only_failed
                || (self.request.discards && comm.persistent.layout().has_messages())
                || comm.needs_recovery(),
            has_newcomer: comm.control().has_newcomer(),
            is_on_gpu: comm.persistent.device.description().uuid.is_some(),
        }
    }

    pub fn all_ok(&self) -> Result<()> {
        self.members.all_gather(self.request.call(), Ok(()), self.timeout).map(drop)
    }

    /// Enters a buffer's epoch with the spares, if this rank is in it.
    fn enter(
        &self,
        step: &Step,
        all: &ByRank<Vec<JoinInfo>>,
        held: Option<&Arc<Communicator>>,
        joiner: Option<&mut Joiner<'_>>,
    ) -> Result<Option<Entered>> {
        let is_of_step = |info: &&JoinInfo| info.config.id == step.key.1;
        if let Some(comm) = held {
            let ours = all[self.job.rank].iter().find(is_of_step).cloned();
            return ours.map(|ours| comm.clone().make_room(ours)).transpose();
        }
        let rank = step.joining.iter().find(|&rank| step.job_ranks[rank] == self.job.rank);
        let Some((joiner, rank)) = joiner.zip(rank) else { return Ok(None) };
        let info = JoinInfo::merge(all.values().flatten().filter(is_of_step).cloned())?;
        let mut local_config =
            joiner.inherited.iter().find(is_of_step).unwrap_or(&info).local_config.clone();
        (joiner.adjust)(&mut local_config);
        let device =
            (joiner.open)(&info.backend).map_err(|error: Error| error.on(self.job.rank))?;
        let entered = Communicator::take_place((self.job, rank), info, local_config, device)?;
        joiner.joined.push(entered.comm.clone());
        Ok(Some(entered))
    }
}

impl Joiner<'_> {
    /// If the spares rebuild the buffer: this one's info, as if they had been its ranks and had
    /// decided no routes yet.
    fn info_to_rebuild(&self, step: &Step) -> Option<JoinInfo> {
        let mut info = self
            .inherited
            .iter()
            .find(|info| step.is_rebuilt && info.config.id == step.key.1)?
            .clone();
        (info.view, info.members) = (View { members: step.joining, ..info.view }, step.joining);
        info.config.members = RankSet::default();
        Some(info)
    }
}
