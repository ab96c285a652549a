//! The state of the `chaos` suite. Every rank has a full copy, so it survives the loss of any.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::faults::InjectedFault;
use crate::harness::error::{Error, Failure};
use crate::stress::report::{Recovery, Report, Stats, Usage};

/// The report so far, and the fault that is under way.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SharedLog {
    /// How many times the ranks have exchanged their statuses.
    pub version: u64,
    pub began: Duration,
    pub report: Report,
    pub injected: Option<InjectedFault>,
}

/// One rank's view of the loss of another. The times are times of day.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Loss {
    pub lost: usize,
    /// The end of this rank's last operation before the loss.
    pub since: Duration,
    pub noticed: Duration,
    /// The end of this rank's first all-reduce after the loss.
    pub recovered: Option<Duration>,
}

/// What a rank sends to all others in each round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RankStatus {
    pub log: SharedLog,
    /// `stats`, `losses` and `blamed` cover the time since `log` was last updated.
    pub stats: Stats,
    pub losses: Vec<Loss>,
    /// The ranks that this rank's errors have named as lost.
    pub blamed: Vec<usize>,
    pub now: Duration,
    /// How many messages this rank has sent to each peer.
    pub sent: BTreeMap<usize, u64>,
    pub peers: Vec<usize>,
    /// The resources in use. Only the rank that is never a victim sends them, and only while no
    /// rank slot is vacant.
    pub usage: Option<Usage>,
}

impl SharedLog {
    /// The log after an exchange of statuses. A rank with an older log missed the end of the last
    /// exchange, where its stats were already counted.
    pub fn after(statuses: &BTreeMap<usize, RankStatus>) -> Self {
        let latest = statuses.values().map(|status| &status.log).max_by_key(|log| log.version);
        let mut log = latest.cloned().unwrap_or_default();
        let is_new = |status: &&RankStatus| {
            status.log.version == log.version || status.stats.failure.is_some()
        };
        let all_stats =
            statuses.values().filter(is_new).map(|status| status.stats.clone()).collect();
        log.report.add(all_stats);
        log.add_recoveries(statuses);
        if let Some(usage) = statuses.values().find_map(|status| status.usage) {
            log.report.usage.get_or_insert([usage; 2])[1] = usage;
        }
        log.version += 1;
        log.report.seconds = latest_time(statuses).saturating_sub(log.began).as_secs_f64();
        log
    }

    /// Reports each loss once, with the times of the slowest rank. It fails the run if an error has
    /// blamed a live rank.
    fn add_recoveries(&mut self, statuses: &BTreeMap<usize, RankStatus>) {
        let losses = statuses.values().flat_map(|status| &status.losses);
        let current = statuses.values().filter(|status| status.log.version == self.version);
        let lost = std::collections::BTreeSet::from_iter(
            current.flat_map(|status| &status.losses).map(|loss| loss.lost),
        );
        for &rank in &lost {
            let cause = self
                .injected
                .as_ref()
                .filter(|injected| injected.fault.is_fatal())
                .and_then(|injected| Some((injected.fault, injected.time_of(rank)?)));
            let slowest = |end: fn(&Loss) -> Duration| {
                let theirs = losses.clone().filter(|loss| loss.lost == rank);
                let times = theirs.map(|loss| {
                    end(loss).saturating_sub(cause.map_or(loss.since, |cause| cause.1))
                });
                times.max().unwrap_or_default().as_secs_f64() * 1e3
            };
            self.report.failed_ranks.insert(rank);
            self.report.recoveries.push(Recovery {
                rank,
                fault: cause.map(|cause| cause.0),
                detect_ms: slowest(|loss| loss.noticed),
                recover_ms: slowest(|loss| loss.recovered.unwrap_or(loss.noticed)),
            });
        }
        for (&rank, status) in
            statuses.iter().filter(|(_, status)| status.log.version == self.version)
        {
            let is_victim = |blamed: usize| {
                self.injected.iter().any(|injected| injected.time_of(blamed).is_some())
            };
            if let Some(blamed) = status
                .blamed
                .iter()
                .find(|&&blamed| statuses.contains_key(&blamed) && !is_victim(blamed))
            {
                let error = Error::Failed(format!("an error named rank {blamed}, which was alive"));
                self.report.fail(Failure::new(&error, rank));
            }
        }
    }
}

pub(super) fn latest_time(statuses: &BTreeMap<usize, RankStatus>) -> Duration {
    statuses.values().map(|status| status.now).max().unwrap_or_default()
}
