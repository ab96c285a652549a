//! What the control plane keeps about the job, beside its roster.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agreement::{JobVote, View};
use super::connection::Id;
use super::inventory::Inventory;
use super::roster::EpochStatus;
use crate::base::{Error, RankSet};
use crate::bootstrap::HostInfo;
use crate::bootstrap::spare::WaitingSpares;
use crate::bootstrap::wire::Frame;

/// The names of a job recovery's first all-gather. A rank that finds one waiting ends the epochs of
/// all its buffers, or of those that are stuck behind the sender.
pub(crate) const RECOVER_ALL: &str = "the job's recover";
pub(crate) const RECOVER_FAILED: &str = "the job's recover, of only the failed buffers";

/// What is the same on all ranks, and what a spare is told.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobInfo {
    /// Tells this job from others. It is random, and no secret.
    pub id: Id,
    /// By rank slot. A vacant one keeps its last holder's.
    pub host_infos: Vec<HostInfo>,
    pub inventories: Vec<Inventory>,
    /// How long a collective call on a group or on the job waits for a rank.
    pub timeout: Duration,
    /// Grows with each recovery of the job. The groups' frames carry it.
    pub generation: u64,
}

/// The frames that a group has received, and the ranks that have dropped it.
#[derive(Default)]
pub(super) struct GroupInbox {
    /// By job rank.
    pub frames: BTreeMap<usize, VecDeque<(View, Frame)>>,
    pub left: RankSet,
}

pub(super) struct JobState {
    pub info: JobInfo,
    pub vote: JobVote,
    pub groups: BTreeMap<Id, GroupInbox>,
    pub spares: WaitingSpares,
    /// When a rank with waiting spares last went.
    pub contact_lost_at: Option<Instant>,
    /// The first failure since the job's last recovery.
    pub failure: Option<Error>,
    /// The ranks that the caller had after that recovery, and those that spares have taken since.
    pub reported: RankSet,
    pub replaced: RankSet,
    /// The ranks whose loss a recovery or a change has reported. Groups go on without them.
    pub acknowledged: RankSet,
    /// A caller on this rank is in the job's `recover`.
    pub is_recovering: bool,
    /// The vacant place for which that caller awaits a spare, and since when.
    pub awaited_place: Option<(usize, Instant)>,
    /// Since when another rank has waited for this one to recover.
    pub awaited_since: Option<Instant>,
    /// The job's epoch in which this rank recovers buffers, and their ids. Its end interrupts them.
    pub attempt: Option<(Arc<EpochStatus>, Vec<Id>)>,
    /// How many groups and buffers this rank knows to have been made.
    pub num_made: u64,
}
