//! A rank's state that outlives epochs: its settings, its addresses and its roster.

use rustix_futex_sync::{Mutex, MutexGuard, RwLock};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::EpochConfig;
use super::epoch::EpochState;
use super::recovery_state::RecoveryState;
use super::report::RankInfo;
use crate::base::{Error, ErrorKind, RankSet, Result};
use crate::bootstrap::wire::Connection;
use crate::coll::LinkSpeed;
use crate::membership::{BufferControl, ControlConfig, Id, JobControl, View};
use crate::memory::PersistentMemory;
use crate::message::Limits;
use crate::runtime::CallHistory;

/// The settings in which ranks may differ.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LocalConfig {
    /// The host name that this rank uses in place of its machine's.
    pub host: Option<String>,
    pub num_sms: Option<usize>,
    pub allow_capture: bool,
    pub timeout: Duration,
    pub limits: Limits,
    /// How long work may run on a failed buffer, unreported, before a kernel traps.
    pub trap_grace: Duration,
    /// Whether this rank tries to map the memory of its peers' GPUs.
    pub uses_peer_access: bool,
    /// What to plan for, in place of a measurement.
    pub link_speed: Option<LinkSpeed>,
    /// In a test, the peers that this rank does not try to map in any way.
    pub unmappable: RankSet,
    /// In a test, the peers to which this rank's trial writes get lost.
    pub lost_writes: RankSet,
}

/// What callers can ask about the last epoch that was installed.
#[derive(Default)]
pub(crate) struct EpochInfo {
    pub epoch: u64,
    pub ranks: BTreeMap<usize, RankInfo>,
    pub num_sms: usize,
}

/// One rank's buffer across all its epochs. It owns what outlives an epoch, and hands each call the
/// current [`EpochState`].
///
/// Its life goes in this order:
/// 1. `init::init` makes it on an initial rank, and `join::join` on a newcomer. Both return with an
///    epoch installed. On a spare, `replace.rs` does the same in steps.
/// 2. Each call takes [`epoch_state`](Self::epoch_state), and holds that until it returns.
/// 3. [`recover`](Self::recover) or [`change`](Self::change) ends the epoch and installs the next,
///    any number of times. Between the two epochs, `epoch_state` gives an error.
/// 4. [`close`](Self::close), or a drop, leaves the job for good.
///
/// Any thread may call any method. Recoveries and changes run one at a time, under the `recovery`
/// lock, and `close` interrupts them.
pub(crate) struct Communicator {
    /// The current epoch or, between epochs, the error that ended the last one.
    epoch_state: RwLock<Result<Arc<EpochState>>>,
    /// Held throughout a recovery or a change.
    pub recovery: Mutex<RecoveryState>,
    /// Held throughout `close`.
    closing: Mutex<()>,
    control: Arc<BufferControl>,
    /// What never changes in the configuration.
    pub name: Option<String>,
    pub job_id: Id,
    pub job_ranks: Vec<usize>,
    pub ordinal: u64,
    /// This rank has joined a running buffer, and no copy of a peer's state to it has completed.
    pub lacks_state: AtomicBool,
    pub persistent: Arc<PersistentMemory>,
    pub call_history: Arc<CallHistory>,
    pub local_config: Mutex<LocalConfig>,
    pub epoch_info: Mutex<EpochInfo>,
}

impl Communicator {
    /// Adds the buffer to the control plane, with no epoch yet. See [`BufferControl::new`] for the
    /// ranks. Only a newcomer has `connections`.
    pub fn new(
        (persistent, local_config): (PersistentMemory, LocalConfig),
        recovery: RecoveryState,
        (job, view, members): (JobControl, View, RankSet),
        connections: Vec<(usize, Connection)>,
    ) -> Arc<Self> {
        let EpochConfig { id, name, job_id, job_ranks, ordinal, shared_config, .. } =
            recovery.config.clone();
        let call_history = Arc::<CallHistory>::default();
        let (history, progress) = (call_history.clone(), persistent.progress.clone());
        let control_config = ControlConfig {
            id,
            name: name.clone(),
            rank: persistent.rank,
            capacity: shared_config.sizes.num_ranks,
            job_ranks: if connections.is_empty() { job_ranks.clone() } else { Vec::new() },
            silence_limit: shared_config.silence_limit,
            has_overlay: shared_config.has_overlay,
            progress: persistent.progress.clone(),
            receives: persistent.layout().receive_channels().collect(),
            unfinished_call: Box::new(move || history.oldest_unfinished(&progress)),
        };
        job.next_ordinal(Some(ordinal));
        Arc::new(Self {
            epoch_state: RwLock::new(Err(ErrorKind::EpochEnded.into())),
            recovery: Mutex::new(recovery),
            closing: Mutex::default(),
            control: BufferControl::new(job, control_config, (view, members), connections),
            name,
            job_id,
            job_ranks,
            ordinal,
            lacks_state: AtomicBool::new(false),
            persistent: Arc::new(persistent),
            call_history,
            local_config: Mutex::new(local_config),
            epoch_info: Mutex::default(),
        })
    }

    /// Lets the job's recovery find this buffer, which has an epoch installed.
    pub fn register(self: Arc<Self>) -> Arc<Self> {
        self.control.set_owner(Arc::downgrade(&self) as _);
        self
    }

    pub fn rank(&self) -> usize {
        self.persistent.rank
    }

    pub fn control(&self) -> &Arc<BufferControl> {
        &self.control
    }

    pub fn epoch_state(&self) -> Result<Arc<EpochState>> {
        self.epoch_state.read().clone()
    }

    /// Sets what later calls get: an epoch, or an error. Returns the epoch that was current, if
    /// any.
    pub fn set_epoch_state(&self, next: Result<Arc<EpochState>>) -> Option<Arc<EpochState>> {
        let local_config = self.local_config.lock();
        if let Ok(next) = &next {
            next.runtime.membership.status.set_timeout(local_config.timeout);
            self.control().arm_trap(local_config.trap_grace);
        }
        let former = std::mem::replace(&mut *self.epoch_state.write(), next);
        former.ok()
    }

    /// Ends this rank's calls, delivers what it has sent, and tells the peers that it leaves, in
    /// that order.
    pub fn close(&self) {
        let _closing = self.closing.lock();
        self.epoch_state().into_iter().for_each(|epoch_state| epoch_state.await_calls_briefly());
        let _no_new_epoch = self.interrupt_set_up();
        let epoch_state = self.set_epoch_state(Err(Error::from(ErrorKind::Closed).on(self.rank())));
        epoch_state.iter().for_each(EpochState::close);
        self.control().leave();
    }

    pub fn check_open(&self) -> Result<()> {
        match self.epoch_state() {
            Err(error) if *error.kind() == ErrorKind::Closed => Err(error),
            _ => Ok(()),
        }
    }

    /// Aborts any recovery or change that another thread is in. The guard keeps later ones out.
    fn interrupt_set_up(&self) -> MutexGuard<'_, RecoveryState> {
        loop {
            if let Some(recovery) = self.recovery.try_lock() {
                return recovery;
            }
            match self.epoch_state() {
                Ok(epoch_state) => epoch_state.abort_locally(),
                Err(_) => _ = self.control().abort_locally(),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn timeout(&self) -> Duration {
        self.local_config.lock().timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let mut local_config = self.local_config.lock();
        local_config.timeout = timeout;
        self.epoch_state()
            .into_iter()
            .for_each(|epoch_state| epoch_state.runtime.membership.status.set_timeout(timeout));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close();
    }
}
