//! A group's all-gather, over the job's links.
//!
//! A group has no vote. Its active ranks are those that are not both gone and reported lost to the
//! caller, which every rank works out for itself. Frames carry that set and the job's generation as
//! their view, so ranks only ever pair with ranks that have the same.

use rustix_futex_sync::{Mutex, MutexGuard};
use std::collections::BTreeSet;

use super::agreement::View;
use super::connection::{Id, Tag};
use super::control_plane::{CpuWait, JOB, State};
use super::job_control::JobControl;
use super::parts::{Parts, Step, extended};
use crate::base::{Deadline, Error, ErrorKind, Label, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};

const CALL: &str = "the group's all-gather";

/// Stands for the count of a spare, which has yet to learn it.
const UNKNOWN_COUNT: u64 = u64::MAX;

#[derive(Default)]
struct Calls {
    /// How many all-gathers have completed here. It follows this rank's bytes in its frame.
    count: u64,
    /// The last error, which is given again until the view changes.
    failure: Option<(View, Error)>,
}

/// A group's handle on the control plane. All its ranks make theirs before any gathers.
pub(crate) struct GroupControl {
    pub job: JobControl,
    pub id: Id,
    pub rank: usize,
    /// Each rank's number in the job.
    pub job_ranks: Vec<usize>,
    by_tree: bool,
    calls: Mutex<Calls>,
}

impl GroupControl {
    pub fn new(job: JobControl, id: Id, job_ranks: Vec<usize>) -> Self {
        let rank = job_ranks.iter().take_while(|&&job_rank| job_rank != job.rank).count();
        let by_tree = job.has_overlay(job_ranks.len());
        let group = Self { job, id, rank, job_ranks, by_tree, calls: Mutex::default() };
        let mut state = group.job.lock();
        state.job.groups.entry(id).or_default();
        let view = group.view(&state);
        group.steps(&mut state, view);
        drop(state);
        group
    }

    /// The steps of an all-gather in `view`. It has their links opened.
    fn steps(&self, state: &mut State, view: View) -> Vec<Step> {
        let steps = Step::all((self.rank, self.job_ranks.len()), view.members, self.by_tree);
        state.await_links(JOB, Step::sources(&steps).iter().map(|it| self.job_ranks[it]).collect());
        self.job.watchdog.plane.wake_if_due(state);
        steps
    }

    pub fn label(&self) -> Label {
        Label { name: None, job_ranks: self.job_ranks.iter().copied().map(Some).collect() }
    }

    /// The ranks that will never gather again.
    fn gone(&self, state: &State) -> RankSet {
        let (living, left) =
            (state.job_roster().agreement.living(), state.job.groups[&self.id].left);
        let present = living.without(left);
        self.ranks_where(|job_rank| !present.contains(job_rank))
    }

    fn ranks_where(&self, holds: impl Fn(usize) -> bool) -> RankSet {
        RankSet::all(self.job_ranks.len()).filter(|rank| holds(self.job_ranks[rank]))
    }

    fn view(&self, state: &State) -> View {
        let acknowledged = self.ranks_where(|job_rank| state.job.acknowledged.contains(job_rank));
        let members =
            RankSet::all(self.job_ranks.len()).without(self.gone(state).and(acknowledged));
        View { epoch: state.job.info.generation, members }
    }

    pub fn active(&self) -> RankSet {
        self.view(&self.job.lock()).members
    }

    fn post(&self, state: &mut State, (view, to): (View, RankSet), kind: Kind, payload: &[u8]) {
        let frame = Tag { id: self.id, view }.encode(kind, payload, 0);
        let (job, links) = state.roster(JOB);
        for rank in to.iter() {
            match job.link(self.job_ranks[rank], links) {
                Some(link) if kind == Kind::Goodbye => link.post_last_word(&frame),
                Some(link) => link.post(&frame),
                None => {}
            }
        }
    }

    /// Every active rank's bytes. If `bytes` is an error, all get that.
    pub fn all_gather(&self, bytes: Result<&[u8]>) -> Result<Parts> {
        let mut calls = self.calls.lock();
        let deadline = Deadline::after(self.job.lock().job.info.timeout);
        let ours = bytes.map(|bytes| [bytes, &calls.count.to_le_bytes()].concat());
        let own = |error: Error| error.on(self.rank).labelled(&self.label());
        loop {
            let view = self.view(&self.job.lock());
            if let Some((_, error)) = calls.failure.as_ref().filter(|failure| failure.0 == view) {
                return Err(error.clone());
            }
            match ours.clone().and_then(|ours| self.exchange(view, ours, deadline)).map_err(own) {
                Ok(None) => {}
                Ok(Some(mut parts)) => {
                    return calls.complete(&mut parts).map(|()| parts).map_err(own);
                }
                Err(error) => {
                    let mut state = self.job.lock();
                    let peers = Step::sources(&self.steps(&mut state, view));
                    self.post(&mut state, (view, peers), Kind::Failure, &wire::encode(&error));
                    calls.failure = Some((view, error));
                }
            }
        }
    }

    /// Waits until the ranks that this one sends to have listed the group, which each does once it can
    /// receive its frames. Ranks that have no other group in common need this before they gather.
    pub fn await_members(&self) -> Result<()> {
        let own = |error: Error| error.on(self.rank).labelled(&self.label());
        let mut state = self.job.lock();
        let deadline = Deadline::after(state.job.info.timeout);
        let view = self.view(&state);
        let mut peers = Step::sources(&self.steps(&mut state, view));
        peers = peers.or(RankSet::all(self.job_ranks.len()).without(view.members));
        loop {
            let missing =
                peers.filter(|it| !state.job.info.inventories[self.job_ranks[it]].has(self.id));
            let Some(first) = missing.first() else { return Ok(()) };
            self.check_awaited(&state, missing, self.gone(&state).and(missing)).map_err(own)?;
            state = self.sleep(state, "forming a subgroup", first, deadline).map_err(own)?;
        }
    }

    /// Waits for news from the control plane, in a `call` that needs `peer`.
    fn sleep<'a>(
        &self,
        state: MutexGuard<'a, State>,
        call: &str,
        peer: usize,
        deadline: Deadline,
    ) -> Result<MutexGuard<'a, State>> {
        let late = || ErrorKind::Unresponsive { call: call.into(), peer, waited: deadline.limit };
        let timeout = deadline.remaining().ok_or_else(late)?;
        let wait = CpuWait { roster: JOB, call: call.into(), peer: self.job_ranks[peer], deadline };
        Ok(self.job.watchdog.plane.sleep(state, wait, timeout))
    }

    /// On a spare, which takes the others' count of calls in its first.
    pub fn forget_count(&self) {
        self.calls.lock().count = UNKNOWN_COUNT;
    }

    /// Sends our part and waits for the others'. `None` if the call must be made again, because a
    /// rank whose loss the caller knows of has turned out to be gone.
    fn exchange(&self, view: View, ours: Vec<u8>, deadline: Deadline) -> Result<Option<Parts>> {
        let (mut state, mut parts) = (self.job.lock(), Parts::of(self.rank, ours));
        let steps = self.steps(&mut state, view);
        for (index, Step { to, from }) in steps.iter().enumerate() {
            if !to.is_empty() {
                parts
                    .encode()
                    .iter()
                    .for_each(|it| self.post(&mut state, (view, *to), Kind::Data, it));
            }
            let mut missing = RankSet::from_iter(from.iter().map(|source| source.0));
            // A later step's sources can only have sent a failure so far.
            let later = Step::sources(&steps[index + 1..]);
            while !missing.is_empty() {
                let mut has_moved_on = false;
                for rank in missing.or(later).iter() {
                    while missing.or(later).contains(rank) {
                        match self.next_frame(&mut state, rank, view) {
                            Next::Frame(frame) => {
                                let is_last = parts.add(&frame.into_data()?.payload)?;
                                missing.set(rank, missing.contains(rank) && !is_last);
                            }
                            next => {
                                has_moved_on |= matches!(next, Next::OfAnotherView);
                                break;
                            }
                        }
                    }
                }
                let Some(&(first, depth)) = from.iter().find(|it| missing.contains(it.0)) else {
                    break;
                };
                let (gone, latest) = (self.gone(&state).and(missing), self.view(&state));
                if latest != view && (has_moved_on || !gone.is_empty()) {
                    // In a tree, the peers of the old view would not hear from this rank again.
                    let peers = Step::sources(&steps).filter(|_| self.by_tree);
                    self.post(&mut state, (latest, peers), Kind::Data, Parts::NONE_YET);
                    return Ok(None);
                }
                self.check_awaited(&state, missing, gone)?;
                state = self.sleep(state, CALL, first, extended(deadline, depth))?;
            }
        }
        parts.of_all(view.members).map(Some)
    }

    /// Fails if the part of one of the `missing` ranks will not come.
    fn check_awaited(&self, state: &State, missing: RankSet, gone: RankSet) -> Result<()> {
        let job = state.job_roster();
        if job.agreement.is_evicted() {
            return Err(ErrorKind::Evicted.into());
        }
        let is_cut = |job_rank: usize| {
            job.links[job_rank]
                .and_then(|id| state.links.get(&id))
                .is_none_or(|it| it.connection.is_none() && !it.health.is_unopened())
        };
        if let Some(peer) = gone.or(missing.filter(|rank| is_cut(self.job_ranks[rank]))).first() {
            return Err(ErrorKind::PeerLost { peer }.into());
        }
        let (recovering, _) = state.recovering_ranks();
        match missing.iter().find(|&rank| recovering.contains(self.job_ranks[rank])) {
            Some(rank) => Err(state.job_recovering(self.job_ranks[rank]).into()),
            None => Ok(()),
        }
    }

    /// Drops a rank's frames of earlier views, and takes its next one if that is of `view`.
    fn next_frame(&self, state: &mut State, rank: usize, view: View) -> Next {
        let inbox = state.job.groups.entry(self.id).or_default();
        let frames = inbox.frames.entry(self.job_ranks[rank]).or_default();
        frames.retain(|&(theirs, _)| {
            let has_more = view.members.is_within(theirs.members) && view != theirs;
            theirs.epoch > view.epoch || (theirs.epoch == view.epoch && !has_more)
        });
        // In a tree, only a rank's neighbours hear that it has dropped the group.
        for (theirs, _) in frames.iter().filter(|it| self.by_tree && it.0.epoch == view.epoch) {
            let gone = view.members.without(theirs.members);
            gone.iter().for_each(|rank| inbox.left.set(self.job_ranks[rank], true));
        }
        match frames.iter().position(|pair| pair.0 == view).and_then(|index| frames.remove(index)) {
            Some((_, frame)) => Next::Frame(frame),
            None if frames.is_empty() => Next::Nothing,
            None => Next::OfAnotherView,
        }
    }
}

enum Next {
    Frame(Frame),
    OfAnotherView,
    Nothing,
}

impl Calls {
    /// Takes each rank's count off its part. They differ if a loss has ended an earlier call on only
    /// some ranks, who may be repeating it. That fails this call on all, and the next is in step.
    fn complete(&mut self, parts: &mut Parts) -> Result<()> {
        let mut counts = BTreeSet::from_iter(parts.split_off_words());
        counts.remove(&UNKNOWN_COUNT);
        self.count = counts.last().map_or(0, |highest| highest + 1);
        if counts.len() > 1 {
            return Err(ErrorKind::GroupOutOfStep.into());
        }
        Ok(())
    }
}

impl Drop for GroupControl {
    fn drop(&mut self) {
        let mut state = self.job.lock();
        let view = self.view(&state);
        self.post(&mut state, (view, view.members), Kind::Goodbye, &[]);
        state.job.groups.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_different_calls_fail_once_and_a_spare_takes_the_count() {
        let complete = |counts: [u64; 3]| {
            let part =
                |rank: usize| Parts::of(rank, [&[7][..], &counts[rank].to_le_bytes()].concat());
            let (mut parts, mut calls) = (part(0), Calls::default());
            (1..3).for_each(|rank| assert!(parts.add(&part(rank).encode()[0]).unwrap()));
            let is_ok = calls.complete(&mut parts).is_ok();
            assert_eq!(parts.distinct(), [(RankSet::all(3), &[7][..])]);
            (is_ok, calls.count)
        };
        assert_eq!(complete([4, 4, UNKNOWN_COUNT]), (true, 5));
        assert_eq!(complete([4, 5, 4]), (false, 6));
    }
}
