//! What a buffer is from its first epoch to its last.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::Duration;

use super::recover::RecoveryState;
use crate::api::RankInfo;
use crate::base::{Error, ErrorKind, RankSet, Result, lock};
use crate::bootstrap::wire::Connection;
use crate::membership::{ControlConfig, ControlPlane, View, Watchdog};
use crate::memory::PersistentMemory;
use crate::message::EpochState;
use crate::protocol::EXPLAIN;
use crate::runtime::CallHistory;

/// The settings in which ranks may differ.
#[derive(Clone, Debug)]
pub(crate) struct LocalConfig {
    pub host: Option<String>,
    pub num_sms: Option<usize>,
    pub allow_capture: bool,
    pub timeout: Duration,
    /// How long work may run on a failed buffer, unreported, before a kernel traps.
    pub grace: Duration,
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
    running: RwLock<Result<Arc<EpochState>>>,
    /// Held throughout a recovery or a change.
    pub recovery: Mutex<RecoveryState>,
    /// Held throughout `close`.
    closing: Mutex<()>,
    watcher: Watchdog,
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
        let office = ControlConfig {
            rank: persistent.rank,
            capacity: recovery.config.places.len(),
            silence_limit: recovery.config.shared_config.silence_limit,
            progress: persistent.progress.clone(),
            explain: EXPLAIN,
        };
        Ok(Self {
            id: recovery.config.id,
            running: RwLock::new(Err(ErrorKind::EpochEnded.into())),
            recovery: Mutex::new(recovery),
            closing: Mutex::default(),
            watcher: Watchdog::start(ControlPlane::new(office, view, connections))?,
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
        &self.watcher.control
    }

    pub fn running(&self) -> Result<Arc<EpochState>> {
        self.running.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Hands later calls this epoch's engine, or this error. Gives the engine that they had.
    pub fn switch(&self, next: Result<Arc<EpochState>>) -> Option<Arc<EpochState>> {
        let local_config = lock(&self.local_config);
        if let Ok(next) = &next {
            next.membership.status.set_timeout(local_config.timeout);
            self.control().arm_trap(local_config.grace);
        }
        let former = std::mem::replace(
            &mut *self.running.write().unwrap_or_else(PoisonError::into_inner),
            next,
        );
        former.ok()
    }

    /// Ends this rank's calls, delivers what it has sent, and says goodbye, in that order.
    pub fn close(&self) {
        let _closing = lock(&self.closing);
        self.running().into_iter().for_each(|running| running.await_calls_briefly());
        let _no_new_epoch = self.interrupt_set_up();
        let running = self.switch(Err(Error::from(ErrorKind::Closed).on(self.rank())));
        running.iter().for_each(EpochState::close);
        self.control().leave();
    }

    pub fn check_open(&self) -> Result<()> {
        match self.running() {
            Err(error) if *error.kind() == ErrorKind::Closed => Err(error),
            _ => Ok(()),
        }
    }

    /// Ends a recovery or a change that another thread is in, and keeps later ones out.
    fn interrupt_set_up(&self) -> MutexGuard<'_, RecoveryState> {
        loop {
            match self.recovery.try_lock() {
                Ok(recovery) => return recovery,
                Err(TryLockError::Poisoned(recovery)) => return recovery.into_inner(),
                Err(TryLockError::WouldBlock) => {}
            }
            match self.running() {
                Ok(running) => running.abort_locally(),
                Err(_) => _ = self.control().abort_locally(),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn timeout(&self) -> Duration {
        lock(&self.local_config).timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let mut local_config = lock(&self.local_config);
        local_config.timeout = timeout;
        self.running()
            .into_iter()
            .for_each(|running| running.membership.status.set_timeout(timeout));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close();
    }
}
