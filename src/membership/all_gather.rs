//! Collective calls on the CPU, over the control connections.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::agreement::View;
use super::connection::tag_with_view;
use super::epoch::Membership;
use crate::base::{ByRank, Deadline, Error, ErrorContext, ErrorKind, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Frame, Kind};

impl Membership {
    /// Gathers every member's value. If some give an error, all get that of the lowest rank, and
    /// the epoch goes on. A failure of the all-gather itself ends the epoch. `call` names the
    /// operation in errors, and must be the same on all ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        ours: Result<T>,
    ) -> Result<ByRank<T>> {
        self.all_gather_within(call, ours, self.status.timeout())
    }

    /// Like [`all_gather`](Self::all_gather), with `timeout` in place of the buffer's.
    pub fn all_gather_within<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        ours: Result<T>,
        timeout: Duration,
    ) -> Result<ByRank<T>> {
        let (rank, payload) = (self.control.config.rank, wire::encode(&(call, &ours)));
        let peers = self.view().members.without(RankSet::of(rank));
        let deadline = Deadline::after(timeout);
        peers.iter().try_for_each(|peer| self.send(peer, &payload, &[]))?;
        let mut outcomes: Vec<_> = (0..self.control.config.capacity).map(|_| None).collect();
        for peer in peers.iter() {
            let frame = self.receive(call, peer, deadline)?;
            outcomes[peer] =
                Some(decode_outcome(call, peer, &frame).map_err(|error| self.fail(error))?);
        }
        outcomes[rank] = Some(ours);
        ByRank::of(outcomes)
    }

    /// Gives this rank's `local` result if all ranks' are `Ok`, and else the same error on all.
    pub fn all_ok<T>(&self, call: &str, local: Result<T>) -> Result<T> {
        self.all_gather(call, local.as_ref().map(|_| ()).map_err(Error::clone))?;
        local
    }

    /// Exchanges the final messages of a set-up. If that works on one rank, the view is installed.
    /// The call then succeeds on every rank that learns so, whatever has gone wrong since.
    pub fn install(&self, call: &str) -> Result<()> {
        self.control.state.lock().agreement.prepare_install(self.view());
        let outcome = self.all_ok(call, Ok(()));
        let mut state = self.control.state.lock();
        if outcome.is_err() && state.agreement.installed() != self.view() {
            return outcome;
        }
        state.agreement.install(self.view());
        state.publish(false);
        Ok(())
    }

    /// Tells a newcomer, which has begun the next epoch with `members`, why this rank will not.
    pub fn reject_newcomer(&self, newcomer: &Connection, members: RankSet, error: &Error) {
        let next = View { epoch: self.view().epoch + 1, members };
        let _ = newcomer.send(
            Kind::Failure,
            &tag_with_view(next, &wire::encode(error)),
            &[],
            Deadline::now(),
        );
    }

    /// Sends each peer the descriptors that `outgoing` gives for it, and passes each peer's to
    /// `incoming`. It serves one peer at a time, so that few descriptors are open at once.
    pub fn pass_descriptors<'a>(
        &self,
        call: &str,
        outgoing: impl Fn(usize) -> Vec<BorrowedFd<'a>>,
        mut incoming: impl FnMut(usize, Vec<OwnedFd>),
    ) -> Result<()> {
        let (members, rank) = (self.view().members, self.control.config.rank);
        let (ring, position) = (members.to_vec(), members.position(rank).unwrap_or(0));
        for step in 1..ring.len() {
            let deadline = Deadline::after(self.status.timeout());
            let [to, from] =
                [step, ring.len() - step].map(|step| ring[(position + step) % ring.len()]);
            self.send(to, &[], &outgoing(to))?;
            incoming(from, self.receive(call, from, deadline)?.descriptors);
        }
        Ok(())
    }

    /// Sending to a peer that is gone is no error: the watchdog finds out whether it left or died.
    fn send(&self, peer: usize, payload: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let copies: std::io::Result<_> =
            descriptors.iter().map(BorrowedFd::try_clone_to_owned).collect();
        let copies =
            copies.context("pass memory between ranks").map_err(|error| self.fail(error))?;
        let mut state = self.control.state.lock();
        if let Some((_, connection)) = state.connections().find(|(other, _)| *other == peer) {
            connection.post(Kind::Data, &tag_with_view(self.view(), payload), copies);
        }
        Ok(())
    }

    fn receive(&self, call: &str, peer: usize, deadline: Deadline) -> Result<Frame> {
        let mut state = self.control.state.lock();
        let is_ours =
            |(view, frame): &(View, Frame)| *view == self.view() && frame.kind == Kind::Data;
        let problem = loop {
            let inbox = &mut state.inboxes[peer];
            if let Some((_, frame)) =
                inbox.iter().position(is_ours).and_then(|index| inbox.remove(index))
            {
                return Ok(frame);
            }
            if let Some(error) = self.epoch.error.get() {
                return Err(error.clone());
            }
            if self.has_left(peer) {
                break ErrorKind::PeerLeft { peer, call: call.into() };
            }
            let Some(timeout) = deadline.remaining() else {
                break ErrorKind::Unresponsive { call: call.into(), peer, waited: deadline.limit };
            };
            state = self.control.changed.wait_timeout(state, timeout).0;
        };
        drop(state);
        Err(self.fail(problem.into()))
    }
}

fn decode_outcome<T: DeserializeOwned>(
    call: &str,
    peer: usize,
    frame: &Frame,
) -> Result<Result<T>> {
    let (theirs, outcome): (String, Value) = wire::decode(&frame.payload)?;
    if theirs != call {
        return Err(ErrorKind::CallMismatch { ours: call.into(), peer, theirs }.into());
    }
    serde_json::from_value(outcome).context("read a peer's message")
}
