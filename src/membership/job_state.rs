//! What the control plane keeps about the job, beside its roster.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agreement::{JobVote, View};
use super::connection::Id;
use super::inventory::Inventory;
use super::notices::{Notices, RecoveryNumber};
use super::roster::EpochStatus;
use crate::base::{Error, RankSet, Scale};
use crate::bootstrap::spare::WaitingSpares;
use crate::bootstrap::wire::Frame;
use crate::bootstrap::{HostInfo, ListenerInfo};

/// The names of a job recovery's all-gathers.
pub(crate) const RECOVER_ALL: &str = "the job's recover";
pub(crate) const RECOVER_FAILED: &str = "the job's recover, of only the failed buffers";

/// What is the same on all ranks, and what a spare is told.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobInfo {
    /// Tells this job from others. It is random, and no secret.
    pub id: Id,
    pub scale: Scale,
    /// By rank slot. A vacant one keeps its last holder's.
    pub host_infos: Vec<HostInfo>,
    /// Only a large job has these.
    pub listeners: Vec<Option<ListenerInfo>>,
    pub inventories: Vec<Inventory>,
    /// How long a collective call on a group or on the job waits for a rank.
    pub timeout: Duration,
    /// Grows with each recovery of the job. The groups' frames carry it.
    pub generation: u64,
}

impl JobInfo {
    pub fn is_large(&self) -> bool {
        self.scale.is_large(self.host_infos.len())
    }

    /// Whether a group or a buffer with so many rank slots has an overlay, and gathers by a tree. In a
    /// smaller one, all ranks are connected.
    pub fn has_overlay(&self, capacity: usize) -> bool {
        const MAX_MESHED_RANKS: usize = 16;
        self.scale != Scale::ByRanks || (self.is_large() && capacity > MAX_MESHED_RANKS)
    }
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
    pub notices: Notices,
    /// The number that this rank's next recovery has, if it is in that epoch.
    pub next_recovery: RecoveryNumber,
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
