//! What the ranks know together. Each has all of it, so that it outlives any of them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::faults::Strike;
use crate::harness::error::Error;
use crate::stress::report::{Failure, Recovery, Report, Tally, Usage};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Story {
    /// The meetings so far.
    pub version: u64,
    pub began: Duration,
    pub report: Report,
    pub strike: Option<Strike>,
}

/// How one rank lived through another's loss, in times of day.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Incident {
    pub lost: usize,
    /// The end of its last operation before.
    pub since: Duration,
    pub noticed: Duration,
    /// The end of its next all-reduce.
    pub recovered: Option<Duration>,
}

/// A rank's word at a meeting.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Note {
    pub story: Story,
    /// These three are since that story's meeting.
    pub tally: Tally,
    pub incidents: Vec<Incident>,
    /// The ranks that its errors have blamed.
    pub blamed: Vec<usize>,
    pub now: Duration,
    /// Its messages to each peer.
    pub sent: BTreeMap<usize, u64>,
    pub peers: Vec<usize>,
    /// Of the rank that is never a victim, while all places are taken.
    pub usage: Option<Usage>,
}

impl Story {
    /// The story after a meeting. A rank that missed the end of the last one has been counted
    /// there.
    pub fn after(notes: &BTreeMap<usize, Note>) -> Self {
        let latest = notes.values().map(|note| &note.story).max_by_key(|story| story.version);
        let mut story = latest.cloned().unwrap_or_default();
        let is_new =
            |note: &&Note| note.story.version == story.version || note.tally.failure.is_some();
        let tallies = notes.values().filter(is_new).map(|note| note.tally.clone()).collect();
        story.report.add(tallies);
        story.add_incidents(notes);
        if let Some(usage) = notes.values().find_map(|note| note.usage) {
            story.report.usage.get_or_insert([usage; 2])[1] = usage;
        }
        story.version += 1;
        story.report.seconds = latest_time(notes).saturating_sub(story.began).as_secs_f64();
        story
    }

    /// Each loss is told once, when the slowest rank has recovered from it.
    fn add_incidents(&mut self, notes: &BTreeMap<usize, Note>) {
        let incidents = notes.values().flat_map(|note| &note.incidents);
        let current = notes.values().filter(|note| note.story.version == self.version);
        let lost = std::collections::BTreeSet::from_iter(
            current.flat_map(|note| &note.incidents).map(|incident| incident.lost),
        );
        for &rank in &lost {
            let struck = self
                .strike
                .as_ref()
                .filter(|strike| strike.fault.is_fatal())
                .and_then(|strike| Some((strike.fault, strike.time_of(rank)?)));
            let slowest = |end: fn(&Incident) -> Duration| {
                let theirs = incidents.clone().filter(|incident| incident.lost == rank);
                let times = theirs.map(|incident| {
                    end(incident).saturating_sub(struck.map_or(incident.since, |struck| struck.1))
                });
                times.max().unwrap_or_default().as_secs_f64() * 1e3
            };
            self.report.failed_ranks.insert(rank);
            self.report.recoveries.push(Recovery {
                rank,
                fault: struck.map(|struck| struck.0),
                detect_ms: slowest(|incident| incident.noticed),
                recover_ms: slowest(|incident| incident.recovered.unwrap_or(incident.noticed)),
            });
        }
        for (&rank, note) in notes.iter().filter(|(_, note)| note.story.version == self.version) {
            let is_victim =
                |blamed: usize| self.strike.iter().any(|strike| strike.time_of(blamed).is_some());
            if let Some(blamed) = note
                .blamed
                .iter()
                .find(|&&blamed| notes.contains_key(&blamed) && !is_victim(blamed))
            {
                let error = Error::Failed(format!("an error named rank {blamed}, which was alive"));
                self.report.fail(Failure::new(&error, rank));
            }
        }
    }
}

pub(super) fn latest_time(notes: &BTreeMap<usize, Note>) -> Duration {
    notes.values().map(|note| note.now).max().unwrap_or_default()
}
