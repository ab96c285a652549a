//! What a buffer is from its first epoch to its last.

use rustix_futex_sync::{Mutex, MutexGuard, RwLock};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::epoch::EpochState;
use super::recovery_state::RecoveryState;
use super::report::RankInfo;
use crate::base::{Error, ErrorKind, RankSet, Result};
use crate::bootstrap::wire::Connection;
use crate::membership::{ControlConfig, ControlPlane, View, Watchdog};
use crate::memory::PersistentMemory;
use crate::runtime::CallHistory;

/// The settings in which ranks may differ.
#[derive(Clone, Debug)]
pub(crate) struct LocalConfig {
    pub host: Option<String>,
    pub num_sms: Option<usize>,
    pub allow_capture: bool,
    pub timeout: Duration,
    /// How long work may run on a failed buffer, unreported, before a kernel traps.
    pub trap_grace: Duration,
    pub unmappable: RankSet,
}

/// What callers can ask about the last epoch that was installed.
#[derive(Default)]
pub(crate) struct EpochInfo {
    pub epoch: u64,
    pub ranks: BTreeMap<usize, RankInfo>,
    pub num_sms: usize,
}

pub(crate) struct Communicator {
    /// Between epochs, the error that ended the last.
    epoch_state: RwLock<Result<Arc<EpochState>>>,
    /// Held throughout a recovery or a change.
    pub recovery: Mutex<RecoveryState>,
    /// Held throughout `close`.
    closing: Mutex<()>,
    watchdog: Watchdog,
    /// Tells this buffer from all others, and is the same on all its ranks.
    pub id: [u8; 16],
    pub persistent: Arc<PersistentMemory>,
    pub call_history: Arc<CallHistory>,
    pub local_config: Mutex<LocalConfig>,
    pub epoch_info: Mutex<EpochInfo>,
}

impl Communicator {
    /// `view` is the founders' own, or the one that a newcomer finds.
    pub fn new(
        persistent: PersistentMemory,
        local_config: LocalConfig,
        recovery: RecoveryState,
        view: View,
        connections: Vec<(usize, Connection)>,
    ) -> Result<Self> {
        let control_config = ControlConfig {
            rank: persistent.rank,
            capacity: recovery.config.rank_routes.len(),
            silence_limit: recovery.config.shared_config.silence_limit,
            progress: persistent.progress.clone(),
        };
        Ok(Self {
            id: recovery.config.id,
            epoch_state: RwLock::new(Err(ErrorKind::EpochEnded.into())),
            recovery: Mutex::new(recovery),
            closing: Mutex::default(),
            watchdog: Watchdog::start(ControlPlane::new(control_config, view, connections))?,
            persistent: Arc::new(persistent),
            call_history: Arc::default(),
            local_config: Mutex::new(local_config),
            epoch_info: Mutex::default(),
        })
    }

    pub fn rank(&self) -> usize {
        self.persistent.rank
    }

    pub fn control(&self) -> &Arc<ControlPlane> {
        &self.watchdog.control
    }

    pub fn epoch_state(&self) -> Result<Arc<EpochState>> {
        self.epoch_state.read().clone()
    }

    /// Hands later calls this epoch's engine, or this error. Gives the engine that they had.
    pub fn set_epoch_state(&self, next: Result<Arc<EpochState>>) -> Option<Arc<EpochState>> {
        let local_config = self.local_config.lock();
        if let Ok(next) = &next {
            next.runtime.membership.status.set_timeout(local_config.timeout);
            self.control().arm_trap(local_config.trap_grace);
        }
        let former = std::mem::replace(&mut *self.epoch_state.write(), next);
        former.ok()
    }

    /// Ends this rank's calls, delivers what it has sent, and says goodbye, in that order.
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

    /// Ends a recovery or a change that another thread is in, and keeps later ones out.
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
