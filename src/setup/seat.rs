//! What a buffer is from its first epoch to its last.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use super::renewal::Past;
use crate::bootstrap::wire::Connection;
use crate::membership::{Control, Office, View, Watcher};
use crate::memory::Home;
use crate::ops::{EXPLAIN, Journal, Running};
use crate::ranks::RankSet;
use crate::sync::lock;
use crate::{ErrorKind, RankInfo, Result};

/// The settings in which ranks may differ.
#[derive(Clone, Debug)]
pub(crate) struct Preferences {
    pub host: Option<String>,
    pub num_sms: Option<usize>,
    pub allow_capture: bool,
    pub timeout: Duration,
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
    /// Between epochs, the error that ended the last. Dropped first, so that it delivers what is
    /// queued.
    running: RwLock<Result<Arc<Running>>>,
    /// Held throughout a recovery or a change.
    pub(super) past: Mutex<Past>,
    watcher: Watcher,
    /// Tells this buffer from all others, and is the same on all its ranks.
    pub id: [u8; 16],
    pub home: Arc<Home>,
    pub journal: Arc<Journal>,
    pub(super) preferences: Mutex<Preferences>,
    pub facts: Mutex<Facts>,
}

impl Seat {
    /// `view` is the founders' own, or the one that a newcomer finds.
    pub(super) fn new(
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
    pub(super) fn switch(&self, next: Result<Arc<Running>>) -> Option<Arc<Running>> {
        let preferences = lock(&self.preferences);
        if let Ok(next) = &next {
            next.membership.status.set_timeout(preferences.timeout);
            next.parting.is_last_epoch.store(true, Relaxed);
        }
        let former = std::mem::replace(
            &mut *self.running.write().unwrap_or_else(PoisonError::into_inner),
            next,
        );
        former.inspect(|former| former.parting.is_last_epoch.store(false, Relaxed)).ok()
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
