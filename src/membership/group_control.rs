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
    calls: Mutex<Calls>,
}

impl GroupControl {
    pub fn new(job: JobControl, id: Id, job_ranks: Vec<usize>) -> Self {
        job.lock().job.groups.entry(id).or_default();
        let rank = job_ranks.iter().take_while(|&&job_rank| job_rank != job.rank).count();
        Self { job, id, rank, job_ranks, calls: Mutex::default() }
    }

    pub fn label(&self) -> Label {
        Label { name: None, job_ranks: self.job_ranks.iter().copied().map(Some).collect() }
    }

    /// The ranks that will never gather again.
    fn gone(&self, state: &State) -> RankSet {
        let (living, left) =
            (state.job_roster().agreement.living(), state.job.groups[&self.id].left);
        self.ranks_where(|job_rank| !living.without(left).contains(job_rank))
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

    fn post(&self, state: &mut State, view: View, kind: Kind, payload: &[u8]) {
        let frame = Tag { id: self.id, view }.encode(kind, payload, 0);
        let (job, links) = state.roster(JOB);
        for rank in view.members.iter() {
            match job.link(self.job_ranks[rank], links) {
                Some(link) if kind == Kind::Goodbye => link.post_last_word(&frame),
                Some(link) => link.post(&frame),
                None => {}
            }
        }
    }

    /// Every rank's bytes, or `None` for a vacant rank slot. If `bytes` is an error, all get that.
    pub fn all_gather(&self, bytes: Result<&[u8]>) -> Result<Vec<Option<Vec<u8>>>> {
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
                    self.post(&mut self.job.lock(), view, Kind::Failure, &wire::encode(&error));
                    calls.failure = Some((view, error));
                }
            }
        }
    }

    /// Waits until all ranks have listed the group, which each does once it can receive its frames.
    /// Ranks that have no other group in common need this before they gather.
    pub fn await_members(&self) -> Result<()> {
        let own = |error: Error| error.on(self.rank).labelled(&self.label());
        let mut state = self.job.lock();
        let deadline = Deadline::after(state.job.info.timeout);
        loop {
            let missing = self.ranks_where(|rank| !state.job.info.inventories[rank].has(self.id));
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
    fn exchange(
        &self,
        view: View,
        ours: Vec<u8>,
        deadline: Deadline,
    ) -> Result<Option<Vec<Option<Vec<u8>>>>> {
        let mut state = self.job.lock();
        self.post(&mut state, view, Kind::Data, &ours);
        let mut parts = vec![None; self.job_ranks.len()];
        parts[self.rank] = Some(ours);
        loop {
            let mut has_moved_on = RankSet::default();
            for rank in view.members.filter(|rank| parts[rank].is_none()).iter() {
                match self.next_frame(&mut state, rank, view) {
                    Next::Frame(frame) => parts[rank] = Some(frame.into_data()?.payload),
                    Next::OfAnotherView => has_moved_on = has_moved_on.or(RankSet::of(rank)),
                    Next::Nothing => {}
                }
            }
            let missing = view.members.filter(|rank| parts[rank].is_none());
            let Some(first) = missing.first() else { return Ok(Some(parts)) };
            let gone = self.gone(&state).and(missing);
            if self.view(&state) != view && !gone.or(has_moved_on).is_empty() {
                return Ok(None);
            }
            self.check_awaited(&state, missing, gone)?;
            state = self.sleep(state, CALL, first, deadline)?;
        }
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
                .is_none_or(|it| it.connection.is_none())
        };
        if let Some(peer) = gone.or(self.ranks_where(is_cut).and(missing)).first() {
            return Err(ErrorKind::PeerLost { peer }.into());
        }
        let (recovering, _) = state.recovering_ranks();
        match self.ranks_where(|job_rank| recovering.contains(job_rank)).and(missing).first() {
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
    fn complete(&mut self, parts: &mut [Option<Vec<u8>>]) -> Result<()> {
        let split_off = |part: &mut Vec<u8>| {
            let count = u64::from_le_bytes(*part.last_chunk()?);
            part.truncate(part.len() - size_of::<u64>());
            Some(count).filter(|&count| count != UNKNOWN_COUNT)
        };
        let counts = BTreeSet::from_iter(parts.iter_mut().flatten().filter_map(split_off));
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
        self.post(&mut state, view, Kind::Goodbye, &[]);
        state.job.groups.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_different_calls_fail_once_and_a_spare_takes_the_count() {
        let complete = |counts: [u64; 3]| {
            let mut parts = counts.map(|count| Some([&[7][..], &count.to_le_bytes()].concat()));
            let mut calls = Calls::default();
            let is_ok = calls.complete(&mut parts).is_ok();
            assert!(parts.iter().all(|part| part.as_deref() == Some(&[7])));
            (is_ok, calls.count)
        };
        assert_eq!(complete([4, 4, UNKNOWN_COUNT]), (true, 5));
        assert_eq!(complete([4, 5, 4]), (false, 6));
    }
}
