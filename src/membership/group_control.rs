//! A group's all-gather, over the job's links.
//!
//! A group has no vote. Its active ranks are those that are not both gone and reported lost to the
//! caller, which every rank works out for itself. Frames carry that set and the job's generation as
//! their view, so ranks only ever pair with ranks that have the same.

use rustix_futex_sync::Mutex;

use super::agreement::View;
use super::connection::{Id, Tag};
use super::control_plane::{JOB, State};
use super::job_control::JobControl;
use crate::base::{Deadline, Error, ErrorKind, Label, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};

const CALL: &str = "the group's all-gather";

/// What follows a rank's bytes in its frame.
#[derive(Clone, Copy)]
struct Position {
    /// How many all-gathers the rank has completed.
    count: u64,
    /// False in the first call after a loss, when an earlier one may have failed on only some ranks.
    must_match: bool,
}

impl Position {
    fn append_to(self, bytes: &[u8]) -> Vec<u8> {
        [bytes, &(self.count << 1 | u64::from(self.must_match)).to_le_bytes()].concat()
    }

    fn split_off(bytes: &mut Vec<u8>) -> Self {
        let word = bytes.last_chunk().map_or(u64::MAX, |&word| u64::from_le_bytes(word));
        bytes.truncate(bytes.len().saturating_sub(size_of::<u64>()));
        Self { count: word >> 1, must_match: word & 1 == 1 }
    }
}

#[derive(Default)]
struct Calls {
    count: u64,
    /// The view of the last call, and its error. An error is given again until the view changes.
    last: Option<(View, Result<()>)>,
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
        let mut is_repeated = false;
        loop {
            let view = self.view(&self.job.lock());
            let last = calls.last.clone().filter(|(last, _)| *last == view).map(|pair| pair.1);
            let must_match = last.transpose()?.is_some() || is_repeated;
            let position = Position { count: calls.count, must_match };
            let outcome = bytes
                .clone()
                .and_then(|bytes| self.exchange(view, position.append_to(bytes), deadline));
            let Some(outcome) = outcome.transpose() else {
                is_repeated = true;
                continue;
            };
            let outcome = outcome.and_then(|mut parts| {
                calls.count = next_count(&mut parts)?;
                Ok(parts)
            });
            let outcome = outcome.map_err(|error| error.on(self.rank).labelled(&self.label()));
            if let Err(error) = &outcome {
                self.post(&mut self.job.lock(), view, Kind::Failure, &wire::encode(error));
            }
            calls.last = Some((view, outcome.as_ref().map(drop).map_err(Error::clone)));
            return outcome;
        }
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
            let late = || ErrorKind::Unresponsive {
                call: CALL.into(),
                peer: first,
                waited: deadline.limit,
            };
            let timeout = deadline.remaining().ok_or_else(late)?;
            state = self.job.watchdog.plane.changed.wait_timeout(state, timeout).0;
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

/// Takes each rank's position off its part, and checks that the parts are of one call.
fn next_count(parts: &mut [Option<Vec<u8>>]) -> Result<u64> {
    let positions = Vec::from_iter(parts.iter_mut().flatten().map(Position::split_off));
    let highest = positions.iter().map(|position| position.count).max().unwrap_or(0);
    let must_match = positions.iter().any(|position| position.must_match);
    if must_match && positions.iter().any(|position| position.count != highest) {
        return Err(Error::system(
            "gather",
            "an earlier call on the group completed on only some ranks",
        ));
    }
    Ok(highest + 1)
}

impl Drop for GroupControl {
    fn drop(&mut self) {
        let mut state = self.job.lock();
        let view = self.view(&state);
        self.post(&mut state, view, Kind::Goodbye, &[]);
        state.job.groups.remove(&self.id);
    }
}
