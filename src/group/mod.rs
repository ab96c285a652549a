//! A group of a job's ranks, and its all-gather on the CPU.

mod split;

use std::collections::BTreeMap;
use std::fmt;

use rustix_futex_sync::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::split::{Grid, GridGroups};
use crate::base::{ByRank, Error, ProcessLocal, RankSet, Result, Scale};
use crate::bootstrap::wire::MAX_PAYLOAD;
use crate::bootstrap::{AddressBook, Agree, Bootstrap, JobStart, Rendezvous, random, wire};
use crate::membership::{FirstLinks, GroupControl, Id, Inventory, JobControl, JobInfo, View};

/// The id of the group of all of a job's ranks.
pub(crate) const WHOLE_JOB: Id = [1; 16];

/// A group's entry in its ranks' inventories, from which a spare makes the same group.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupEntry {
    pub group: Id,
    /// Later groups have higher ones.
    pub ordinal: u64,
    pub job_ranks: Vec<usize>,
    pub local_rank: usize,
    /// The group's axis, if it is one of a grid's.
    pub axis: Option<String>,
}

/// Ranks that have found each other: 1 to 2,048 processes or threads, on any number of hosts.
///
/// A group comes from [`from_env`](Self::from_env), [`Rendezvous::join`] or
/// [`from_bootstrap`](Self::from_bootstrap), each of which starts a [job](Self::job).
/// [`split`](Self::split) and [`grid`](Self::grid) make smaller groups of it. Collective calls must
/// come in the same order on all ranks.
///
/// A group can build any number of buffers, one at a time. They do not need it afterwards. Its
/// buffers, and their errors, know ranks by their numbers in it.
///
/// When a rank is lost, the group's collective calls fail until a recovery has reported the loss:
/// the job's, or that of a buffer which had the rank. Then they go on among the
/// [active](Self::active_ranks) ranks, which keep their numbers.
pub struct Group {
    control: ProcessLocal<GroupControl>,
    entry: GroupEntry,
    /// How many subgroups this rank has formed of each list of ranks.
    subgroups: Mutex<BTreeMap<Vec<usize>, u64>>,
}

impl Agree for Group {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        let parts = self.control()?.all_gather(Ok(&wire::encode(&ours)))?;
        let decode = |(ranks, bytes)| (ranks, wire::decode(bytes).flatten());
        ByRank::of_distinct(self.num_ranks(), parts.distinct().into_iter().map(decode).collect())
    }
}

impl Rendezvous {
    /// Waits for all ranks, and gives their group.
    pub fn join(self) -> Result<Group> {
        let (spare_id, scale) = (self.spare_id, self.scale.clone());
        let group = Group::of_new_job(self.start()?, scale)?;
        spare_id
            .into_iter()
            .for_each(|id| group.control.job.with_spares(|spares| spares.listen(id)));
        Ok(group)
    }
}

impl Group {
    /// Joins the job that a launcher started: short for [`Rendezvous::from_env`] and `join`.
    pub fn from_env() -> Result<Self> {
        Rendezvous::from_env()?.join()
    }

    /// Forms a group over the caller's control plane, which is not used afterwards. This is
    /// collective.
    pub fn from_bootstrap(bootstrap: impl Bootstrap) -> Result<Self> {
        Self::of_new_job(JobStart::over_bootstrap(Box::new(bootstrap))?, Scale::from_env())
    }

    /// Connects the ranks, and starts their control plane. Without a launcher's local rank, the
    /// ranks of each host are numbered in rank order.
    fn of_new_job(start: JobStart, scale: Result<Scale>) -> Result<Self> {
        let (address_book, scale) = start.meet(scale).map_err(|error| error.on(start.rank))?;
        let (members, mut listeners) = (RankSet::all(address_book.host_infos.len()), Vec::new());
        let is_large = scale.is_large(members.len());
        let links =
            FirstLinks::connect(&start, &address_book, [members; 2], is_large, &mut listeners)
                .map_err(|error| error.on(start.rank))?;
        let id: Id = *start.agree(random())?.first();
        let local_rank = address_book.local_ranks().and(RankSet::all(start.rank)).len();
        let AddressBook { rank, host_infos, token } = address_book;
        let inventories = vec![Inventory::default(); members.len()];
        let timeout = start.timeout;
        let info =
            JobInfo { id, scale, host_infos, listeners, inventories, timeout, generation: 0 };
        let view = View { epoch: 0, members };
        let entry = GroupEntry {
            group: WHOLE_JOB,
            ordinal: 0,
            job_ranks: members.to_vec(),
            local_rank: start.local_rank.unwrap_or(local_rank),
            axis: None,
        };
        let group = JobControl::start((rank, token), info, (view, members), links)
            .and_then(|job| Self::new(job, entry));
        start.agree(group.as_ref().map(drop).map_err(Error::clone))?;
        group
    }

    pub(crate) fn new(job: JobControl, entry: GroupEntry) -> Result<Self> {
        job.next_ordinal(Some(entry.ordinal));
        let control = GroupControl::new(job, entry.group, entry.job_ranks.clone());
        // Only now, since `await_members` takes a listed group for one that receives.
        control.job.list(entry.group, &entry)?;
        Ok(Self { control: ProcessLocal::new(control), entry, subgroups: Mutex::default() })
    }

    /// Fails in a forked child.
    pub(crate) fn control(&self) -> Result<&GroupControl> {
        self.control.get().map_err(|error| error.on(self.rank()))
    }

    /// The job's control plane, which a forked child may hold but not use.
    pub(crate) fn job_control(&self) -> ProcessLocal<JobControl> {
        self.control.derive(|control| control.job.clone())
    }

    pub(crate) fn axis(&self) -> Option<&str> {
        self.entry.axis.as_deref()
    }

    pub(crate) fn address_book(&self) -> Result<AddressBook> {
        Ok(self.control()?.job.address_book(self.rank(), self.global_ranks()))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.control.rank
    }

    /// How many rank slots there are, those of lost ranks included.
    pub fn num_ranks(&self) -> usize {
        self.global_ranks().len()
    }

    /// The first rank's number, which is 0.
    pub fn first_rank(&self) -> usize {
        0
    }

    /// The last rank's number.
    pub fn last_rank(&self) -> usize {
        self.num_ranks() - 1
    }

    /// The rank of this group before this one. The first rank gets the last.
    pub fn prev_rank(&self) -> usize {
        self.control.rank.checked_sub(1).unwrap_or(self.last_rank())
    }

    /// The rank of this group after this one. The last rank gets the first.
    pub fn next_rank(&self) -> usize {
        (self.control.rank + 1) % self.num_ranks()
    }

    /// Whether this is the first rank.
    pub fn is_first(&self) -> bool {
        self.control.rank == self.first_rank()
    }

    /// Whether this is the last rank.
    pub fn is_last(&self) -> bool {
        self.control.rank == self.last_rank()
    }

    /// For each rank of this group, its number in the whole job, before any [`split`](Self::split).
    pub fn global_ranks(&self) -> &[usize] {
        &self.control.job_ranks
    }

    /// This rank's number among those of the job on its host, by which it chooses its GPU.
    pub fn local_rank(&self) -> usize {
        self.entry.local_rank
    }

    /// The ranks that take part in the group's collective calls, in order.
    pub fn active_ranks(&self) -> Vec<usize> {
        self.control().map(|control| control.active().to_vec()).unwrap_or_default()
    }

    /// Every rank's `bytes` (at most 16 MiB each), in rank order, with none for a rank that is not
    /// [active](Self::active_ranks). It is collective and blocks, and is meant for set-up and
    /// reports.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let checked = Some(bytes).filter(|bytes| bytes.len() <= MAX_PAYLOAD).ok_or_else(|| {
            let length = bytes.len();
            Error::invalid(format!(
                "a group gathers at most {MAX_PAYLOAD} bytes from a rank, not {length}"
            ))
        });
        let parts = self.control()?.all_gather(checked)?;
        let mut all = vec![Vec::new(); self.num_ranks()];
        for (ranks, bytes) in parts.distinct() {
            ranks.iter().for_each(|rank| all[rank] = bytes.to_vec());
        }
        Ok(all)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("num_ranks", &self.num_ranks())
            .field("local_rank", &self.local_rank())
            .field("global_ranks", &self.global_ranks())
            .finish_non_exhaustive()
    }
}
