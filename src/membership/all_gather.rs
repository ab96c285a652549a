//! Collective calls on the CPU among the members of one epoch, of a buffer or of the job.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::agreement::View;
use super::connection::Tag;
use super::control_plane::{CpuWait, RosterKey};
use super::parts::{Parts, Step, extended};
use super::roster::EpochStatus;
use super::watchdog::Watchdog;
use crate::base::{ByRank, Deadline, Error, ErrorContext, ErrorKind, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};

const PASS_MEMORY: &str = "pass memory between ranks";

/// The members of one epoch. A handle stays with its epoch, and keeps giving that epoch's error.
#[derive(Clone)]
pub(crate) struct Members {
    pub(super) watchdog: Arc<Watchdog>,
    pub(super) key: RosterKey,
    pub(super) epoch: Arc<EpochStatus>,
    pub rank: usize,
    pub capacity: usize,
}

impl Members {
    pub fn view(&self) -> View {
        self.epoch.view
    }

    pub fn has_ended(&self) -> bool {
        self.epoch.error.get().is_some()
    }

    /// Ends the epoch on all ranks. Gives the epoch's first error, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        // Under the lock, so that no thread can see the error and say goodbye before it is sent.
        let mut state = self.watchdog.plane.state.lock();
        let (roster, links) = state.roster(self.key);
        self.watchdog.plane.changed.notify_all();
        roster.fail(links, &self.epoch, error)
    }

    /// Gathers every member's value. If some give an error, all get that of the lowest rank, and
    /// the epoch goes on. A failure of the all-gather itself ends the epoch. `call` names the
    /// operation in errors, and must be the same on all ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        ours: Result<T>,
        timeout: Duration,
    ) -> Result<ByRank<T>> {
        let parts = self.gather(call, wire::encode(&(call, &ours)), timeout)?;
        let mut ours = Some(ours);
        let decode = |(ranks, bytes): (RankSet, &[u8])| {
            let outcome = match ours.take_if(|_| ranks.contains(self.rank)) {
                Some(ours) => ours,
                None => wire::decode_value(&read_outcome(call, ranks, bytes)?)?,
            };
            Ok((ranks, outcome))
        };
        let outcomes: Result<_> = parts.distinct().into_iter().map(decode).collect();
        ByRank::of_distinct(self.capacity, outcomes.map_err(|error| self.fail(error))?)
    }

    fn gather(&self, call: &str, ours: Vec<u8>, timeout: Duration) -> Result<Parts> {
        let (deadline, mut parts) = (Deadline::after(timeout), Parts::of(self.rank, ours));
        let by_tree = self.watchdog.plane.state.lock().rosters[&self.key].overlay.is_some();
        let steps = Step::all((self.rank, self.capacity), self.view().members, by_tree);
        self.open_links(Step::sources(&steps));
        for Step { to, from } in steps {
            if !to.is_empty() {
                parts.encode().iter().for_each(|payload| self.send(to, payload, Vec::new()));
            }
            for (peer, depth) in from {
                loop {
                    let frame = self.receive(call, peer, extended(deadline, depth))?;
                    if parts.add(&frame.payload).map_err(|error| self.fail(error))? {
                        break;
                    }
                }
            }
        }
        parts.of_all(self.view().members).map_err(|error| self.fail(error))
    }

    fn open_links(&self, peers: RankSet) {
        let mut state = self.watchdog.plane.state.lock();
        state.await_links(self.key, peers);
        self.watchdog.plane.wake_if_due(&state);
    }

    /// Sends each of `peers`, who must name this rank too, the descriptors that `outgoing` gives for
    /// it, and passes each one's to `incoming`. It serves one peer at a time, so that few descriptors
    /// are open at once.
    pub(super) fn pass_descriptors<'a>(
        &self,
        (call, timeout): (&str, Duration),
        peers: RankSet,
        outgoing: impl Fn(usize) -> Vec<BorrowedFd<'a>>,
        mut incoming: impl FnMut(usize, Vec<OwnedFd>),
    ) -> Result<()> {
        self.open_links(peers);
        for step in 1..self.capacity {
            let [to, from] =
                [step, self.capacity - step].map(|step| (self.rank + step) % self.capacity);
            if peers.contains(to) {
                let copies: std::io::Result<_> =
                    outgoing(to).iter().map(BorrowedFd::try_clone_to_owned).collect();
                let copies = copies.context(PASS_MEMORY).map_err(|error| self.fail(error))?;
                self.send(RankSet::of(to), &[], copies);
            }
            if !peers.contains(from) {
                continue;
            }
            let frame = self.receive(call, from, Deadline::after(timeout))?;
            if frame.lost_descriptors {
                return Err(self.fail(Error::system(PASS_MEMORY, Errno::MFILE)));
            }
            incoming(from, frame.descriptors);
        }
        Ok(())
    }

    /// The descriptors go to the first peer.
    fn send(&self, peers: RankSet, payload: &[u8], mut descriptors: Vec<OwnedFd>) {
        let mut state = self.watchdog.plane.state.lock();
        let (roster, links) = state.roster(self.key);
        let frame =
            Tag { id: roster.id, view: self.view() }.encode(Kind::Data, payload, descriptors.len());
        for peer in peers.iter() {
            if let Some(link) = roster.link(peer, links) {
                link.post_with(&frame, std::mem::take(&mut descriptors));
            }
        }
    }

    fn receive(&self, call: &str, peer: usize, deadline: Deadline) -> Result<Frame> {
        let plane = &self.watchdog.plane;
        let mut state = plane.state.lock();
        let is_ours =
            |(view, frame): &(View, Frame)| *view == self.view() && frame.kind == Kind::Data;
        let problem = loop {
            let (roster, _) = state.roster(self.key);
            let inbox = &mut roster.inboxes[peer];
            if let Some((_, frame)) =
                inbox.iter().position(is_ours).and_then(|index| inbox.remove(index))
            {
                return Ok(frame);
            }
            if let Some(error) = self.epoch.error.get() {
                return Err(error.clone());
            }
            if roster.agreement.left().contains(peer) {
                break ErrorKind::PeerLeft { peer, call: call.into() };
            }
            let Some(timeout) = deadline.remaining() else {
                break ErrorKind::Unresponsive { call: call.into(), peer, waited: deadline.limit };
            };
            let wait = CpuWait { roster: self.key, call: call.into(), peer, deadline };
            state = plane.sleep(state, wait, timeout);
        };
        drop(state);
        Err(self.fail(problem.into()))
    }
}

fn read_outcome(call: &str, ranks: RankSet, part: &[u8]) -> Result<Value> {
    let (theirs, outcome): (String, Value) = wire::decode(part)?;
    if let Some(peer) = ranks.first().filter(|_| theirs != call) {
        return Err(ErrorKind::CallMismatch { ours: call.into(), peer, theirs }.into());
    }
    Ok(outcome)
}
