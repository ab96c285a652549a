//! The protocol by which ranks agree on the members of the next epoch. It does no I/O and reads no
//! clock, so `agreement_tests` can run it on a simulated network.
//!
//! Its guarantee is that two sets of ranks never both go on. The job runs it, in the background
//! (`job.rs`), and so does each buffer when its callers recover.
//!
//! # Terms
//!
//! - A *view* is an epoch's number and its members.
//! - A rank *enters* a view when it begins that epoch's set-up. The set-up ends with a final
//!   message from every member to every other, which in a large job goes along a tree.
//! - A view is *installed* once any rank has received all those final messages. A rank that has
//!   sent its own must therefore assume that the view may be installed, even if it sees a failure.
//! - A rank that is left out of an installed view is *evicted*, and never votes again.
//! - A peer is *reachable* unless it is proved dead, its connection has ended, or it has been
//!   silent for the silence limit. In a large job, a rank has no connection to most peers. One of
//!   those is reachable while the overlay has a path to it.
//!
//! # A recovery
//!
//! There is no leader. Each rank sends its [`RankState`] to all peers, in order, whenever it
//! changes. In a large job the overlay's ranks pass it on, and may skip states that are outdated.
//!
//! 1. A rank that recovers votes for a set of ranks that all reach each other, and only if that set
//!    is a quorum. The vote is computed anew as peers' states arrive.
//! 2. Once a rank sees that all ranks of its set vote alike, it enters a view of that set, numbered
//!    above any that they have entered. A member that sees a peer in that view follows it.
//! 3. The members run the set-up, and install the view. If the set-up fails, they vote again.
//!
//! A planned change needs no vote: the members agree on it with an all-gather in the running epoch,
//! and enter the next view directly.
//!
//! # Quorums
//!
//! A set must be a quorum of the installed view, and of each later view that may be installed. It
//! is a quorum of a view if it has, of that view's members:
//!
//! - a strict majority; or
//! - exactly half, and the others are all proved dead; or
//! - any number, and the others are all proved dead and their last messages have been read.
//!
//! The last messages matter because a majority may have gone on behind a partition, admitted
//! newcomers and then died. A rank that installs a view tells the ranks that it leaves out before
//! it does anything else, so its last state shows that. Any two quorums therefore share a rank, or
//! one has learnt of the other's view, and the installed views form a single sequence.
//!
//! A closed TCP connection does not prove a death, since anything on its path can reset or close
//! it. [`DeathProof`] lists what does.
//!
//! # Buffers follow the job
//!
//! A buffer does not count majorities in a view whose members are all ranks of the job. It goes on
//! without those that are proved dead with their last messages read, or that the job has evicted,
//! and never without any other. So all buffers drop the same ranks, and a pair can outlive a silent
//! peer. A view with a *newcomer*, which has joined that buffer alone, needs a quorum of its own.

mod health;
mod job;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::health::PeerHealth;
pub(super) use self::job::JobVote;
use crate::base::RankSet;

/// An epoch's number and its members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct View {
    pub epoch: u64,
    pub members: RankSet,
}

/// What a rank tells its peers of its part in the agreement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct RankState {
    /// The latest installed view that the rank knows of. An evicted rank is not in it.
    installed: View,
    entered: View,
    reachable: RankSet,
    /// Whether `reachable` is a quorum. False on an evicted rank.
    has_quorum: bool,
    evicted: bool,
    /// The members that the rank proposes, while it recovers.
    vote: Option<RankSet>,
    /// The deaths among the rank's voters.
    deaths: Deaths,
    /// In the job: a caller on this rank wants a view after the one with this number.
    wanted_after: Option<u64>,
}

impl RankState {
    pub fn installed(&self) -> View {
        self.installed
    }

    pub fn entered(&self) -> View {
        self.entered
    }

    #[cfg(test)]
    pub fn is_voting(&self) -> bool {
        self.vote.is_some()
    }
}

/// How it is known that a peer will never act again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DeathProof {
    /// The peer has left the buffer or the job, and said so in its last message.
    Goodbye,
    /// The peer's Unix socket has closed, after all of its messages. Only the peer's operating
    /// system can close that.
    LocalClose,
    /// The peer says that it is evicted, so it will never vote again, and names the evicting view.
    Evicted,
    /// The peer's process has ended, but its last messages may be lost.
    ProcessEnded,
    /// The peer has left the job. Its last messages in this buffer have not been read.
    LeftJob,
}

/// The ranks that are proved never to act again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Deaths {
    all: RankSet,
    /// The dead whose last state has been read, by this rank or by a peer that reported the death.
    fully_read: RankSet,
    /// The dead that said goodbye.
    left: RankSet,
}

impl Deaths {
    fn among(self, ranks: RankSet) -> Self {
        let [all, fully_read, left] =
            [self.all, self.fully_read, self.left].map(|it| it.and(ranks));
        Self { all, fully_read, left }
    }

    fn or(self, other: Self) -> Self {
        Self {
            all: self.all.or(other.all),
            fully_read: self.fully_read.or(other.fully_read),
            left: self.left.or(other.left),
        }
    }
}

/// What a rank that recovers is to do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decision {
    /// Wait for this peer: its vote differs from ours, or it may yet be proved dead.
    WaitFor(usize),
    /// The view is entered: run its set-up.
    Entered(View),
    /// These ranks may be alive, and the rest are no quorum without them.
    NoMajority(RankSet),
    Evicted,
}

/// Why the view that was entered last cannot go on.
#[derive(Debug, PartialEq)]
pub(super) enum ViewFailure {
    /// This member is dead, or its connection has closed.
    Lost(usize),
    /// This member has been silent for the silence limit.
    Silent(usize),
    /// A member has entered another view before this one was installed.
    Superseded,
    Evicted,
}

/// One rank's state machine for the protocol.
///
/// At all times the owner feeds it with `tick`, `receive` and the `mark_*` calls, keeps its `health`
/// current, sends `own_state` to the peers, and ends the epoch if `failure` gives a reason.
///
/// - A recovery is `set_voting(true)`, then `poll` until a view is entered.
/// - A planned change is `offer_to_leave`, then `enter(next_view(..))`.
/// - The set-up after either ends with `prepare_install`, the final messages, and `install`.
pub(super) struct ViewAgreement {
    rank: usize,
    pub health: PeerHealth,
    installed: View,
    entered: View,
    /// Views after the installed one, which others may have installed.
    maybe_installed: Vec<View>,
    /// By rank slot. Only the entries of `voters` mean anything.
    states: Vec<Option<Arc<RankState>>>,
    voters: RankSet,
    deaths: Deaths,
    /// The deaths that peers have proved. One counts only once no connection to the dead rank
    /// works, so that the report never overtakes that rank's own messages.
    reported_deaths: Deaths,
    voting: bool,
    /// The installed view that leaves this rank out.
    evicted_by: Option<View>,
    /// In a buffer: the rank slots that ranks of the job hold, and those that the job has evicted.
    of_job: RankSet,
    evicted_by_job: RankSet,
    wanted_after: Option<u64>,
}

impl ViewAgreement {
    /// `view` is the initial ranks' view, or on a newcomer the job's installed one. `peers` are the
    /// ranks that this one is connected to, which on a newcomer include the other newcomers.
    pub fn new(
        rank: usize,
        capacity: usize,
        view: View,
        peers: RankSet,
        silence_limit: Duration,
    ) -> Self {
        Self {
            rank,
            health: PeerHealth::new(capacity, silence_limit),
            installed: view,
            entered: view,
            maybe_installed: Vec::new(),
            states: vec![None; capacity],
            voters: view.members.or(peers).or(RankSet::of(rank)),
            deaths: Deaths::default(),
            reported_deaths: Deaths::default(),
            voting: false,
            evicted_by: None,
            of_job: RankSet::default(),
            evicted_by_job: RankSet::default(),
            wanted_after: None,
        }
    }

    pub fn installed(&self) -> View {
        self.installed
    }

    pub fn entered(&self) -> View {
        self.entered
    }

    /// The ranks whose states count: the members of the installed view, and of any entered since.
    pub fn voters(&self) -> RankSet {
        self.voters
    }

    /// The voters that are neither proved dead nor evicted by the job.
    pub fn living(&self) -> RankSet {
        self.voters.without(self.deaths.all).without(self.evicted_by_job)
    }

    /// Records whether a rank of the job holds this rank slot.
    pub fn set_of_job(&mut self, rank: usize, is_of_job: bool) {
        self.of_job.set(rank, is_of_job);
    }

    /// Whether only the job can let this buffer go on without a rank that may be alive.
    pub fn follows_job(&self) -> bool {
        self.views().any(|view| view.members.is_within(self.of_job))
    }

    /// Records that the job has gone on without this rank, or without a peer.
    pub fn mark_evicted_by_job(&mut self, rank: usize) {
        if rank == self.rank {
            self.evicted_by.get_or_insert(self.installed);
        } else {
            self.evicted_by_job.set(rank, true);
        }
    }

    pub fn is_evicted(&self) -> bool {
        self.evicted_by.is_some()
    }

    /// The ranks that are proved dead, those that have left among them.
    pub fn dead(&self) -> RankSet {
        self.deaths.all
    }

    pub fn left(&self) -> RankSet {
        self.deaths.left
    }

    pub fn tick(&mut self, elapsed: Duration) {
        self.health.tick(self.voters.without(RankSet::of(self.rank)), elapsed);
        self.accept_reported_deaths();
    }

    /// Takes in a state from the peer's own connection. The first one on a new connection makes the
    /// peer reachable again.
    pub fn receive(&mut self, peer: usize, state: RankState) {
        if self.voters.contains(peer) {
            self.health.reset(peer);
            self.learn(RankSet::of(peer), &Arc::new(state));
        }
    }

    /// Takes in a state that all these peers have, however it has come.
    pub fn learn(&mut self, peers: RankSet, state: &Arc<RankState>) {
        let peers = peers.and(self.voters);
        if peers.is_empty() {
            return;
        }
        peers.iter().for_each(|peer| self.states[peer] = Some(state.clone()));
        self.install(state.installed);
        if state.evicted {
            peers.iter().for_each(|peer| self.mark_dead(peer, DeathProof::Evicted));
        } else if state.installed == self.installed && !self.installed.members.and(peers).is_empty()
        {
            // Only a member of our installed view may report deaths. In another epoch a rank number
            // may mean another process. And a living rank that rejects a newcomer closes its
            // socket, which the newcomer takes for a death.
            self.reported_deaths = self.reported_deaths.or(state.deaths.among(self.voters));
            self.accept_reported_deaths();
        }
    }

    fn accept_reported_deaths(&mut self) {
        if self.reported_deaths.all.is_empty() {
            return;
        }
        let connected = self.living().and(self.health.connected());
        let unheard = self.voters.without(connected).without(RankSet::of(self.rank));
        let mut reported = self.reported_deaths.among(unheard);
        // Without its goodbye, a connected peer's last writes may be missing too.
        reported.left = reported.left.without(self.health.opened());
        self.deaths = self.deaths.or(reported);
    }

    pub fn mark_dead(&mut self, peer: usize, proof: DeathProof) {
        use DeathProof::{Goodbye, LeftJob, ProcessEnded};
        // A rank that we do not hear may have installed the peer's last view, and gone on.
        let left_us_for_others = self.state(peer).is_some_and(|RankState { entered, .. }| {
            entered.epoch > self.installed.epoch
                && !entered.members.contains(self.rank)
                && !entered.members.is_within(self.voters)
        });
        self.deaths.all.set(peer, true);
        if !matches!(proof, ProcessEnded | LeftJob) && !left_us_for_others {
            self.deaths.fully_read.set(peer, true);
        }
        if matches!(proof, Goodbye | LeftJob) {
            self.deaths.left.set(peer, true);
        }
    }

    /// Records that the peer's TCP connection was closed or reset. The peer is unreachable, but may
    /// be alive. Until the silence limit, `poll` waits for a new connection or a proof of death.
    pub fn mark_disconnected(&mut self, peer: usize) {
        self.health.mark_disconnected(peer);
        self.accept_reported_deaths();
    }

    /// The reachable voters, this rank included.
    pub fn reachable(&self) -> RankSet {
        self.living().without(self.health.unreachable())
    }

    fn state(&self, peer: usize) -> Option<&RankState> {
        self.states[peer].as_deref()
    }

    /// The views of which a set must be a quorum.
    fn views(&self) -> impl Iterator<Item = &View> {
        self.maybe_installed.iter().chain([&self.installed])
    }

    fn has_quorum(&self, ranks: RankSet) -> bool {
        self.views().all(|&View { members, .. }| {
            let (ours, others) = (members.and(ranks), members.without(ranks));
            if members.is_within(self.of_job) {
                // Ranks that we have offered to leave may have gone on with newcomers, and only
                // their last messages, or one of them, would tell.
                let evicted = self.evicted_by_job.filter(|_| !ours.is_empty());
                return others.is_within(self.deaths.fully_read.or(evicted));
            }
            ours.len() > others.len()
                || (ours.len() == others.len() && others.is_within(self.deaths.all))
                || others.is_within(self.deaths.fully_read)
        })
    }

    fn vote(&self) -> Option<RankSet> {
        self.voting.then(|| self.proposal()).flatten()
    }

    /// The set that this rank would vote for. It takes the reachable ranks in ascending order, and keeps
    /// each that has a quorum and is mutually reachable with all those kept before it. The set's
    /// members all compute the same set, whichever other ranks they reach.
    fn proposal(&self) -> Option<RankSet> {
        let mut chosen = RankSet::default();
        // The ranks that all chosen ones reach, and the last state that took any away.
        let (mut candidates, mut last) = (self.reachable(), None);
        let mut next = 0;
        while let Some(rank) = candidates.first_from(next) {
            next = rank + 1;
            let Some(state) = self.state(rank) else {
                chosen.set(rank, true);
                continue;
            };
            if last.is_some_and(|last: &RankState| std::ptr::eq(last, state)) {
                chosen.set(rank, true); // that state reaches all who were chosen, before it and since
            } else if state.has_quorum && chosen.is_within(state.reachable) {
                chosen.set(rank, true);
                (candidates, last) = (candidates.and(state.reachable), Some(state));
            }
        }
        let is_valid = chosen.contains(self.rank) && self.has_quorum(chosen);
        (!self.is_evicted() && is_valid).then_some(chosen)
    }

    pub fn own_state(&self) -> RankState {
        let reachable = self.reachable();
        RankState {
            installed: self.evicted_by.unwrap_or(self.installed),
            entered: self.entered,
            reachable,
            has_quorum: self.has_quorum(reachable) && !self.is_evicted(),
            evicted: self.is_evicted(),
            vote: self.vote(),
            deaths: self.deaths.among(self.voters),
            wanted_after: self.wanted_after,
        }
    }

    /// Starts voting when a recovery begins, or stops when it is given up.
    pub fn set_voting(&mut self, voting: bool) {
        self.voting = voting;
    }

    /// Takes the next step of a vote. Every decision but `WaitFor` ends the voting.
    pub fn poll(&mut self) -> Decision {
        let decision = self.decide();
        match decision {
            Decision::WaitFor(_) => {}
            Decision::Entered(view) => self.enter(view),
            Decision::NoMajority(_) | Decision::Evicted => self.voting = false,
        }
        decision
    }

    fn decide(&mut self) -> Decision {
        let reachable = self.reachable();
        if self.is_evicted() {
            return Decision::Evicted;
        }
        if !self.has_quorum(reachable) {
            return self.decide_without_quorum(reachable);
        }
        // A peer that saw the votes agree before we did has entered the view and votes no more, so
        // we follow it.
        let entered = reachable.iter().filter_map(|peer| Some(&self.state(peer)?.entered));
        let ahead =
            entered.filter(|view| view.members.contains(self.rank)).max_by_key(|view| view.epoch);
        if let Some(&view) = ahead.filter(|view| view.epoch > self.entered.epoch) {
            if view.members.is_within(self.voters) && self.has_quorum(view.members) {
                return Decision::Entered(view);
            }
            // We cannot follow. Entering that epoch with no members supersedes it for the others.
            self.entered = View { members: RankSet::default(), ..view };
        }
        let vote = self.vote();
        let others = vote.unwrap_or(reachable).without(RankSet::of(self.rank));
        let agrees = |peer: usize| self.state(peer).is_some_and(|state| state.vote == vote);
        match (vote, others.iter().find(|&peer| !agrees(peer))) {
            (Some(members), None) => {
                let theirs = others.iter().filter_map(|peer| Some(self.state(peer)?.entered.epoch));
                Decision::Entered(View {
                    epoch: theirs.fold(self.entered.epoch, u64::max) + 1,
                    members,
                })
            }
            (_, disagreeing) => {
                Decision::WaitFor(disagreeing.or(others.first()).unwrap_or(self.rank))
            }
        }
    }

    /// A proof of death comes a little after the connection's end, so this waits for one before it
    /// gives up.
    fn decide_without_quorum(&self, reachable: RankSet) -> Decision {
        let maybe_alive = self.voters.without(reachable).without(self.deaths.fully_read);
        let maybe_alive = maybe_alive.without(self.evicted_by_job);
        let is_recent = |peer: usize| self.health.silence(peer) < self.health.silence_limit();
        maybe_alive
            .filter(is_recent)
            .first()
            .map_or(Decision::NoMajority(maybe_alive), Decision::WaitFor)
    }

    /// The view that a planned change to `members` leads to.
    pub fn next_view(&self, members: RankSet) -> View {
        View { epoch: self.installed.epoch + 1, members }
    }

    /// Called before this rank agrees that `remaining` go on without it, since they may then
    /// install their view without its learning so. `None` takes that back, once the change is
    /// refused.
    pub fn offer_to_leave(&mut self, remaining: Option<RankSet>) {
        self.maybe_installed = Vec::from_iter(remaining.map(|members| self.next_view(members)));
    }

    /// Begins the set-up of `view`, and forgets the earlier holders of its newcomers' rank slots.
    pub fn enter(&mut self, view: View) {
        let newcomers = view.members.without(self.voters);
        for peer in newcomers.iter() {
            self.states[peer] = None;
            self.health.reset(peer);
        }
        let known = self.voters;
        (self.deaths, self.reported_deaths) =
            (self.deaths.among(known), self.reported_deaths.among(known));
        self.evicted_by_job = self.evicted_by_job.and(known);
        (self.entered, self.voting, self.voters) = (view, false, known.or(view.members));
    }

    /// Called before this rank sends its final message of the view's set-up. Without that message
    /// nobody can install the view, and with it anybody may have.
    pub fn prepare_install(&mut self, view: View) {
        self.maybe_installed.retain(|known| known.members != view.members);
        self.maybe_installed.push(view);
    }

    /// Records that this rank, or another, has completed the view's set-up.
    pub fn install(&mut self, view: View) {
        if view.epoch <= self.installed.epoch || self.is_evicted() {
            return;
        }
        // If the view has our number but we never entered it, a newcomer has taken our rank slot.
        if !view.members.contains(self.rank) || view.epoch > self.entered.epoch {
            self.evicted_by = Some(view);
            return;
        }
        self.installed = view;
        self.maybe_installed.retain(|known| known.epoch > view.epoch);
        let later = self.maybe_installed.iter().chain([&self.entered]);
        self.voters = later.fold(view.members, |all, known| all.or(known.members));
    }

    /// The lack of a path to a peer is no failure. Ranks that leave on purpose can cause it, and any
    /// other cause is a failure on the ranks at the break.
    pub fn failure(&self) -> Option<ViewFailure> {
        let view = &self.entered;
        let others = view.members.without(RankSet::of(self.rank)).without(self.deaths.left);
        let has_moved = |peer: usize| {
            self.state(peer)
                .is_some_and(|theirs| theirs.entered.epoch >= view.epoch && theirs.entered != *view)
        };
        // Moving on from an installed view is no failure: a planned change does that.
        let is_superseded = view.epoch > self.installed.epoch && others.iter().any(has_moved);
        let lost = others.and(self.deaths.all.or(self.health.disconnected()));
        let silent = others.and(self.health.down().or(self.evicted_by_job));
        (self.is_evicted().then_some(ViewFailure::Evicted))
            .or(lost.first().map(ViewFailure::Lost))
            .or(silent.first().map(ViewFailure::Silent))
            .or(is_superseded.then_some(ViewFailure::Superseded))
    }
}
