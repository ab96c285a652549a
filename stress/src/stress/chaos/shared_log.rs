//! The state of the `chaos` suite. Every rank has a full copy, so it survives the loss of any.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::faults::InjectedFault;
use crate::harness::error::{Error, Failure};
use crate::harness::fault::Fault;
use crate::harness::profile::Profile;
use crate::stress::options::Stress;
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
    /// The end of this rank's first all-reduce after the loss, or on a grid of its first step.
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
    /// The resources in use. Without a grid, only the rank that is never a victim sends them, and
    /// only while no rank slot is vacant.
    pub usage: Option<Usage>,
    /// On a grid: the rank's completed steps, the spares that it knows of, and whether a fault of
    /// its own has yet to come or to pass.
    pub steps: u64,
    pub num_spares: usize,
    pub is_armed: bool,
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
        if let Some(usage) = statuses.values().rev().find_map(|status| status.usage) {
            log.report.usage.get_or_insert([usage; 2])[1] = usage;
        }
        log.version += 1;
        log.report.seconds = latest_time(statuses).saturating_sub(log.began).as_secs_f64();
        log
    }

    /// Adds what only a grid has to the log that `after` gave. All ranks must be at the same step.
    pub fn add_grid(&mut self, statuses: &BTreeMap<usize, RankStatus>) {
        let usages = statuses.values().filter_map(|status| status.usage);
        let by_rank = &mut self.report.usage_by_rank;
        if by_rank.is_empty() {
            by_rank.extend(usages.clone().map(|usage| [usage; 2]));
        }
        by_rank.iter_mut().zip(usages).for_each(|(pair, usage)| pair[1] = usage);
        let first = statuses[&0].steps;
        if let Some((&rank, status)) = statuses.iter().find(|pair| pair.1.steps != first) {
            let reason = format!("it is at step {}, but rank 0 at step {first}", status.steps);
            self.report.fail(Failure::new(&Error::Failed(reason), rank));
        }
    }

    /// Enters a new fault.
    pub fn inject(&mut self, injected: InjectedFault) {
        self.report.rounds += 1;
        *self.report.faults.entry(injected.fault.to_string()).or_default() += 1;
        self.injected = Some(injected);
    }

    /// Whether the run has had all its faults, or all its time.
    pub fn is_complete(&self, stress: &Stress, profile: &Profile) -> bool {
        match (stress.inject, stress.duration) {
            (Some(_), None) => self.report.rounds >= 1,
            (_, None) => self.report.rounds >= profile.num_faults,
            (_, Some(duration)) => self.report.seconds >= duration.as_secs_f64(),
        }
    }

    /// Reports each loss once, with the times of the slowest rank. It fails the run if an error has
    /// blamed a live rank.
    fn add_recoveries(&mut self, statuses: &BTreeMap<usize, RankStatus>) {
        let losses = statuses.values().flat_map(|status| &status.losses);
        let current = statuses.values().filter(|status| status.log.version == self.version);
        let lost = std::collections::BTreeSet::from_iter(
            current.flat_map(|status| &status.losses).map(|loss| loss.lost),
        );
        let has_left = |rank: usize| {
            self.injected.iter().any(|it| it.fault == Fault::Leave && it.time_of(rank).is_some())
        };
        for &rank in lost.iter().filter(|&&rank| !has_left(rank)) {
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
