//! What a buffer is from its first epoch to its last.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::Duration;

use super::recover::Past;
use crate::api::RankInfo;
use crate::base::{Error, ErrorKind, RankSet, Result, lock};
use crate::bootstrap::wire::Connection;
use crate::membership::{Control, Office, View, Watcher};
use crate::memory::Home;
use crate::message::Running;
use crate::protocol::EXPLAIN;
use crate::runtime::Journal;

/// The settings in which ranks may differ.
#[derive(Clone, Debug)]
pub(crate) struct Preferences {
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
pub(crate) struct Facts {
    pub epoch: u64,
    pub ranks: BTreeMap<usize, RankInfo>,
    pub num_sms: usize,
}

pub(crate) struct Seat {
    /// Between epochs, the error that ended the last.
    running: RwLock<Result<Arc<Running>>>,
    /// Held throughout a recovery or a change.
    pub past: Mutex<Past>,
    /// Held throughout `close`.
    closing: Mutex<()>,
    watcher: Watcher,
    /// Tells this buffer from all others, and is the same on all its ranks.
    pub id: [u8; 16],
    pub home: Arc<Home>,
    pub journal: Arc<Journal>,
    pub preferences: Mutex<Preferences>,
    pub facts: Mutex<Facts>,
}

impl Seat {
    /// `view` is the founders' own, or the one that a newcomer finds.
    pub fn new(
        home: Home,
        preferences: Preferences,
        past: Past,
        view: View,
        connections: Vec<(usize, Connection)>,
    ) -> Result<Self> {
        let office = Office {
            rank: home.rank,
            capacity: past.terms.places.len(),
            silence_limit: past.terms.charter.silence_limit,
            progress: home.progress.clone(),
            explain: EXPLAIN,
        };
        Ok(Self {
            id: past.terms.id,
            running: RwLock::new(Err(ErrorKind::EpochEnded.into())),
            past: Mutex::new(past),
            closing: Mutex::default(),
            watcher: Watcher::start(Control::new(office, view, connections))?,
            home: Arc::new(home),
            journal: Arc::default(),
            preferences: Mutex::new(preferences),
            facts: Mutex::default(),
        })
    }

    pub fn rank(&self) -> usize {
        self.home.rank
    }

    pub fn control(&self) -> &Arc<Control> {
        &self.watcher.control
    }

    pub fn running(&self) -> Result<Arc<Running>> {
        self.running.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Hands later calls this epoch's engine, or this error. Gives the engine that they had.
    pub fn switch(&self, next: Result<Arc<Running>>) -> Option<Arc<Running>> {
        let preferences = lock(&self.preferences);
        if let Ok(next) = &next {
            next.membership.status.set_timeout(preferences.timeout);
            self.control().arm_trap(preferences.grace);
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
        running.iter().for_each(Running::close);
        self.control().leave();
    }

    pub fn check_open(&self) -> Result<()> {
        match self.running() {
            Err(error) if *error.kind() == ErrorKind::Closed => Err(error),
            _ => Ok(()),
        }
    }

    /// Ends a recovery or a change that another thread is in, and keeps later ones out.
    fn interrupt_set_up(&self) -> MutexGuard<'_, Past> {
        loop {
            match self.past.try_lock() {
                Ok(past) => return past,
                Err(TryLockError::Poisoned(past)) => return past.into_inner(),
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
        lock(&self.preferences).timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let mut preferences = lock(&self.preferences);
        preferences.timeout = timeout;
        self.running()
            .into_iter()
            .for_each(|running| running.membership.status.set_timeout(timeout));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.close();
    }
}
