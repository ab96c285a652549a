//! Making snapshots: this rank's part, with its waits on the CPU, and the exchange with its peers.

use super::agreement::View;
use super::connection::{JOB_ID, Tag};
use super::control_plane::{CpuWait, JOB, RosterKey, State};
use super::inquiry::Step;
use super::link::LinkId;
use super::roster::Roster;
use super::snapshot::{BufferSnapshot, CurrentCall, RankSnapshot, RankState};
use crate::base::{ErrorKind, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::Kind;

/// Answers that pass through other ranks get this many times as long.
const MAX_PATIENCE: u32 = 3;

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
        let patience = if job.overlay.is_some() { MAX_PATIENCE } else { 1 };
        match self.inquiries.poll(job.agreement.reachable().without(ourselves), patience) {
            None => {}
            Some(Step::Ask(number)) => {
                // The tag's view names the inquiry and the rank that asks.
                self.pass_inquiry(Tag {
                    id: JOB_ID,
                    view: View { epoch: number, members: ourselves },
                });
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

    fn pass_inquiry(&mut self, tag: Tag) {
        let (frame, (job, links)) = (tag.encode(Kind::Inquiry, &[], 0), self.roster(JOB));
        let peers = match &job.overlay {
            Some(overlay) => overlay.neighbours.and(job.agreement.health.opened()),
            None => job.agreement.living().filter(|_| tag.view.members.contains(job.rank)),
        };
        job.each_link(peers, links, |link| link.post_state(&frame));
    }

    pub fn answer_inquiry(&mut self, link: LinkId, tag: Tag) {
        let asker = tag.view.members.first().filter(|&asker| asker != self.job_roster().rank);
        let is_new =
            |asker: &usize| self.inquiries.routes.get(asker).is_none_or(|it| it.0 < tag.view.epoch);
        if let Some(asker) = asker.filter(is_new) {
            self.inquiries.routes.insert(asker, (tag.view.epoch, link));
            self.pass_inquiry(tag);
            self.pass_answer(tag, &wire::encode(&self.describe()));
        }
    }

    pub fn take_answer(&mut self, tag: Tag, answer: &[u8]) -> Result<()> {
        match tag.view.members.contains(self.job_roster().rank) {
            true => self.inquiries.receive(tag.view.epoch, wire::decode(answer)?),
            false => self.pass_answer(tag, answer),
        }
        Ok(())
    }

    fn pass_answer(&mut self, tag: Tag, answer: &[u8]) {
        let route = tag.view.members.first().and_then(|asker| self.inquiries.routes.get(&asker));
        let route = route.filter(|route| route.0 == tag.view.epoch);
        if let Some(link) = route.and_then(|route| self.links.get_mut(&route.1)) {
            link.post(&tag.encode(Kind::Answer, answer, 0));
        }
    }
}
