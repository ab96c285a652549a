//! Making snapshots: this rank's part, with its waits on the CPU, and the exchange with its peers.

use super::connection::{JOB_ID, Tag};
use super::control_plane::{CpuWait, JOB, RosterKey, State};
use super::inquiry::Step;
use super::link::LinkId;
use super::roster::Roster;
use super::snapshot::{BufferSnapshot, CurrentCall, RankSnapshot, RankState};
use crate::base::{ErrorKind, RankSet};
use crate::bootstrap::wire;
use crate::bootstrap::wire::Kind;

impl State {
    /// What is known of a rank without its answer.
    fn outline(&self, rank: usize, state: RankState) -> RankSnapshot {
        RankSnapshot::new(rank, state, self.job.info.host_infos[rank].name.clone())
    }

    fn describe(&self) -> RankSnapshot {
        let open = self.rosters.iter().filter(|(_, roster)| !roster.said_goodbye);
        // The ranks look for spares in rounds, whose short waits for each other mean nothing.
        let for_spare = self.job.awaited_place.map(|(place, since)| {
            let seconds = since.elapsed().as_secs_f64();
            vec![CurrentCall::waiting("wait_for_spares", None, (place, Some(place)), seconds)]
        });
        RankSnapshot {
            pid: Some(std::process::id()),
            calls: for_spare.unwrap_or_else(|| self.cpu_calls(JOB).collect()),
            buffers: open.filter_map(|(&key, roster)| self.describe_buffer(key, roster)).collect(),
            ..self.outline(self.job_roster().rank, RankState::Running)
        }
    }

    fn cpu_calls(&self, key: RosterKey) -> impl Iterator<Item = CurrentCall> {
        let roster = &self.rosters[&key];
        let waits = self.cpu_waits.values().filter(move |wait| wait.roster == key);
        waits.map(|&CpuWait { ref call, peer, deadline, .. }| {
            let seconds = deadline.elapsed().as_secs_f64();
            let waiting = (peer, roster.label.job_rank(peer));
            let call = CurrentCall::waiting(call, None, waiting, seconds);
            CurrentCall { wait: call.wait.filter(|_| peer != roster.rank), ..call }
        })
    }

    fn describe_buffer(&self, key: RosterKey, roster: &Roster) -> Option<BufferSnapshot> {
        let (buffer, label) = (roster.buffer.as_ref()?, &roster.label);
        let mut calls = Vec::from_iter(self.cpu_calls(key));
        if roster.error().is_none() {
            calls.extend(buffer.meter.waits().into_iter().map(|(wait, time)| {
                let (name, peer) = (wait.operation.name(), (wait.peer, label.job_rank(wait.peer)));
                CurrentCall::waiting(name, Some(wait.sequence), peer, time.as_secs_f64())
            }));
            if calls.is_empty() {
                let call =
                    |name: &str| CurrentCall { name: name.into(), sequence: None, wait: None };
                calls.extend((buffer.unfinished_call)().map(call));
            }
        }
        let error = roster.error().filter(|error| *error.kind() != ErrorKind::EpochEnded);
        Some(BufferSnapshot {
            name: label.name.clone(),
            rank: roster.rank,
            job_ranks: label.job_ranks.clone(),
            epoch: roster.agreement.installed().epoch,
            error: error.map(ToString::to_string),
            calls,
            counters: buffer.meter.counters(),
        })
    }

    /// Takes the clients' inquiry a step further.
    pub fn serve_inquiries(&mut self) {
        let job = &self.rosters[&JOB];
        // Such a rank no longer knows the job, and its place may have another holder.
        if job.said_goodbye || job.agreement.is_evicted() {
            self.inquiries = Default::default();
        }
        let (living, ourselves) = (job.agreement.living(), RankSet::of(job.rank));
        match self.inquiries.poll(job.agreement.reachable().without(ourselves)) {
            None => {}
            Some(Step::Ask(number)) => {
                let frame = Tag::of(JOB_ID).encode(Kind::Inquiry, &wire::encode(&number), 0);
                for peer in living.without(ourselves).iter() {
                    let link = job.link(peer, &mut self.links);
                    link.into_iter().for_each(|link| link.post_state(&frame));
                }
            }
            Some(Step::Reply(mut answers)) => {
                answers.insert(job.rank, self.describe());
                let absence = |rank| match living.contains(rank) {
                    true => RankState::Silent,
                    false if job.agreement.left().contains(rank) => RankState::Left,
                    false => RankState::Lost,
                };
                let ranks = Vec::from_iter((0..job.links.len()).map(|rank| {
                    answers.remove(&rank).unwrap_or_else(|| self.outline(rank, absence(rank)))
                }));
                self.inquiries.reply(&ranks);
            }
        }
    }

    pub fn answer_inquiry(&mut self, link: LinkId, number: u64) {
        let payload = wire::encode(&(number, self.describe()));
        let frame = Tag::of(JOB_ID).encode(Kind::Answer, &payload, 0);
        self.links.get_mut(&link).into_iter().for_each(|link| link.post(&frame));
    }
}
