//! Who is in the job: one rank's part of the agreement, with no I/O and no clock.
//!
//! An epoch has a *view*: its number and its ranks. A rank *enters* a view when it begins that
//! epoch's set-up, and the view is *installed* once any rank has completed it, which takes a word
//! from every member. So two ranks never run one epoch with different members.
//!
//! Ranks tell each other their [`RankState`], in order and whenever it changes. One that recovers
//! votes for the ranks that all hear each other, and enters their view when all of them vote alike.
//! A set may vote only if it has a quorum of the installed view, and of each later one that the
//! voter has given its word to, which someone may have installed. A quorum is one of these:
//!
//! - A strict majority.
//! - Exactly half, if the others are all proved dead.
//! - Any number, if the others are all proved dead, and all that each said has been read.
//!
//! The last condition is there because a majority may have gone on behind a cut, taken in newcomers
//! and then died. Whoever installs a view tells those that it leaves out before it does anything
//! else, so its last stance shows that. Any two quorums therefore share a rank, or one has heard of
//! the other's view, and the installed views form one line.
//!
//! A closed TCP connection proves nothing, since anything on its path can reset or close it.
//! [`DeathProof`] lists what does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::RankSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    pub epoch: u64,
    pub members: RankSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RankState {
    /// The last that it knows of, which leaves it out if it is evicted.
    installed: View,
    entered: View,
    reachable: RankSet,
    /// Those that it hears are a quorum.
    has_quorum: bool,
    evicted: bool,
    vote: Option<RankSet>,
    /// Of the ranks in its roster.
    deaths: Deaths,
}

impl RankState {
    pub fn installed(&self) -> View {
        self.installed
    }
}

/// How it is known that a peer will never act again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DeathProof {
    /// It has dropped its buffer, and said so after all else.
    Goodbye,
    /// Its Unix socket has closed, after all that it said. Only its own kernel can close that.
    LocalClose,
    /// It says that it is evicted, so it will never vote again, and names the view that did so.
    Evicted,
    /// This rank's kernel says that its process has ended. Its last messages may be lost.
    ProcessEnded,
}

/// The ranks that are proved never to act again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Deaths {
    all: RankSet,
    /// Those whose last stance this rank has read, or a rank that it has heard since.
    fully_read: RankSet,
}

impl Deaths {
    fn among(self, ranks: RankSet) -> Self {
        Self { all: self.all.and(ranks), fully_read: self.fully_read.and(ranks) }
    }

    fn or(self, other: Self) -> Self {
        Self { all: self.all.or(other.all), fully_read: self.fully_read.or(other.fully_read) }
    }
}

/// What a rank that recovers is to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// This rank does not vote as we do yet, or may yet be proved dead.
    WaitFor(usize),
    Entered(View),
    /// These may be alive, and the rest are no majority.
    NoMajority(RankSet),
    Evicted,
}

/// Why the view that was entered last cannot go on.
#[derive(Debug, PartialEq)]
pub(super) enum ViewFailure {
    /// It is dead, or its connection has closed.
    Lost(usize),
    Silent(usize),
    /// A member has gone on to another.
    Superseded,
    Evicted,
}

#[derive(Clone, Copy, Default)]
struct Peer {
    /// While this rank was running to hear.
    silence: Duration,
    state: Option<RankState>,
    /// Its connection has ended, and it may be alive.
    disconnected: bool,
}

pub(super) struct ViewAgreement {
    rank: usize,
    /// The silence after which a peer is unreachable.
    silence_limit: Duration,
    installed: View,
    entered: View,
    /// Views after the installed one, which others may have installed.
    maybe_installed: Vec<View>,
    /// By place. Only those in the `voters` mean anything.
    peers: Vec<Peer>,
    voters: RankSet,
    deaths: Deaths,
    /// What peers have proved. It counts once this rank no longer hears the dead itself, so that it
    /// never overtakes their own messages.
    reported_deaths: Deaths,
    /// The dead that said goodbye.
    left: RankSet,
    voting: bool,
    /// The installed view that leaves this rank out.
    evicted_by: Option<View>,
}

impl ViewAgreement {
    /// `view` is the founders' own, or the one that a newcomer finds. `peers` are those that this
    /// rank is connected to, which on a newcomer include the other newcomers.
    pub fn new(
        rank: usize,
        capacity: usize,
        view: View,
        peers: RankSet,
        silence_limit: Duration,
    ) -> Self {
        Self {
            rank,
            silence_limit,
            installed: view,
            entered: view,
            maybe_installed: Vec::new(),
            peers: vec![Peer::default(); capacity],
            voters: view.members.or(peers).or(RankSet::of(rank)),
            deaths: Deaths::default(),
            reported_deaths: Deaths::default(),
            left: RankSet::default(),
            voting: false,
            evicted_by: None,
        }
    }

    pub fn installed(&self) -> View {
        self.installed
    }

    /// The ranks whose word counts: those of the installed view, and of any entered since.
    pub fn voters(&self) -> RankSet {
        self.voters
    }

    pub fn living(&self) -> RankSet {
        self.voters.without(self.deaths.all)
    }

    pub fn is_evicted(&self) -> bool {
        self.evicted_by.is_some()
    }

    pub fn left(&self) -> RankSet {
        self.left
    }

    pub fn silence(&self, peer: usize) -> Duration {
        self.peers[peer].silence
    }

    /// Time has passed. A long gap means that this rank was stopped, which is no fault of the
    /// peers.
    pub fn tick(&mut self, elapsed: Duration) {
        let counted = elapsed.min(self.silence_limit / 4);
        for peer in self.voters.without(RankSet::of(self.rank)).iter() {
            self.peers[peer].silence = self.peers[peer].silence.saturating_add(counted);
        }
        self.accept_reported_deaths();
    }

    pub fn receive(&mut self, peer: usize, state: RankState) {
        if !self.voters.contains(peer) {
            return;
        }
        self.peers[peer] = Peer { state: Some(state), ..Peer::default() };
        self.install(state.installed);
        if state.evicted {
            self.mark_dead(peer, DeathProof::Evicted);
        } else if state.installed == self.installed && self.installed.members.contains(peer) {
            // In another epoch a number may mean another process. And a living rank that turns a
            // newcomer away closes its socket, so a newcomer is no witness until it is a member.
            self.reported_deaths = self.reported_deaths.or(state.deaths.among(self.voters));
            self.accept_reported_deaths();
        }
    }

    fn accept_reported_deaths(&mut self) {
        self.deaths =
            self.deaths.or(self.reported_deaths.among(self.voters.without(self.reachable())));
    }

    pub fn mark_dead(&mut self, peer: usize, proof: DeathProof) {
        let only_if = |holds: bool| if holds { RankSet::of(peer) } else { RankSet::default() };
        let (all, fully_read) = (RankSet::of(peer), only_if(proof != DeathProof::ProcessEnded));
        self.deaths = self.deaths.or(Deaths { all, fully_read });
        self.left = self.left.or(only_if(proof == DeathProof::Goodbye));
    }

    /// The peer's TCP connection was closed or reset. It will never be heard again, and may be
    /// alive. A proof of its death is waited for until its silence reaches the limit.
    pub fn mark_disconnected(&mut self, peer: usize) {
        self.peers[peer].disconnected = true;
        self.accept_reported_deaths();
    }

    /// The peer will never be heard again, and nothing suggests that it has died.
    pub fn mark_unreachable(&mut self, peer: usize) {
        self.peers[peer].silence = Duration::MAX;
    }

    pub fn reachable(&self) -> RankSet {
        let is_reachable = |peer: Peer| !peer.disconnected && peer.silence < self.silence_limit;
        self.living().filter(|peer| is_reachable(self.peers[peer]))
    }

    fn has_quorum(&self, ranks: RankSet) -> bool {
        self.maybe_installed.iter().chain([&self.installed]).all(|&View { members, .. }| {
            let (ours, others) = (members.and(ranks), members.without(ranks));
            ours.len() > others.len()
                || (ours.len() == others.len() && others.is_within(self.deaths.all))
                || others.is_within(self.deaths.fully_read)
        })
    }

    /// Of the ranks that we hear, in ascending order, each that hears and is heard by those before
    /// it. Its members all come to the same set, whichever other ranks they hear.
    fn vote(&self) -> Option<RankSet> {
        let ours = self.reachable();
        let state = |rank: usize| self.peers[rank].state;
        let reaches = |a: usize, b: usize| state(a).is_none_or(|state| state.reachable.contains(b));
        let mut chosen = RankSet::default();
        for rank in ours.filter(|rank| state(rank).is_none_or(|state| state.has_quorum)).iter() {
            if chosen.iter().all(|other| reaches(rank, other) && reaches(other, rank)) {
                chosen = chosen.or(RankSet::of(rank));
            }
        }
        let is_valid = chosen.contains(self.rank) && self.has_quorum(chosen);
        (self.voting && !self.is_evicted() && is_valid).then_some(chosen)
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
        }
    }

    /// This rank has begun to recover, or has given up.
    pub fn set_voting(&mut self, voting: bool) {
        self.voting = voting;
    }

    /// While voting. It ends that, unless it says to wait.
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
        // Whoever saw the last vote first has entered already, and votes no more.
        let entered = reachable.iter().filter_map(|peer| Some(self.peers[peer].state?.entered));
        let ahead =
            entered.filter(|view| view.members.contains(self.rank)).max_by_key(|view| view.epoch);
        if let Some(view) = ahead.filter(|view| view.epoch > self.entered.epoch) {
            if view.members.is_within(self.voters) && self.has_quorum(view.members) {
                return Decision::Entered(view);
            }
            self.entered = View { members: RankSet::default(), ..view }; // which ends it for the others
        }
        let vote = self.vote();
        let others = vote.unwrap_or(reachable).without(RankSet::of(self.rank));
        let agrees = |peer: usize| self.peers[peer].state.is_some_and(|state| state.vote == vote);
        match (vote, others.iter().find(|&peer| !agrees(peer))) {
            (Some(members), None) => {
                let theirs =
                    others.iter().filter_map(|peer| Some(self.peers[peer].state?.entered.epoch));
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

    /// A proof of death comes a little after the connection's end, so this rank waits for one.
    fn decide_without_quorum(&self, reachable: RankSet) -> Decision {
        let maybe_alive = self.voters.without(reachable).without(self.deaths.fully_read);
        let is_recent = |peer: usize| self.peers[peer].silence < self.silence_limit;
        maybe_alive
            .filter(is_recent)
            .first()
            .map_or(Decision::NoMajority(maybe_alive), Decision::WaitFor)
    }

    /// The view that follows the installed one, if all of its ranks agree to a change.
    pub fn next_view(&self, members: RankSet) -> View {
        View { epoch: self.installed.epoch + 1, members }
    }

    /// This rank is about to agree that `remaining` go on without it, which they may then do unheard.
    /// `None` takes that back, once the change is known to be refused.
    pub fn offer_to_leave(&mut self, remaining: Option<RankSet>) {
        self.maybe_installed = Vec::from_iter(remaining.map(|members| self.next_view(members)));
    }

    pub fn enter(&mut self, view: View) {
        let newcomers = view.members.without(self.voters);
        newcomers.iter().for_each(|peer| self.peers[peer] = Peer::default());
        let known = self.voters;
        (self.deaths, self.reported_deaths) =
            (self.deaths.among(known), self.reported_deaths.among(known));
        self.left = self.left.and(known);
        (self.entered, self.voting, self.voters) = (view, false, known.or(view.members));
    }

    /// This rank is about to give its last word in the view's set-up. Without that word nobody can
    /// install the view, and with it anybody may have.
    pub fn prepare_install(&mut self, view: View) {
        self.maybe_installed.retain(|known| known.members != view.members);
        self.maybe_installed.push(view);
    }

    /// This rank, or another, has completed the view's set-up.
    pub fn install(&mut self, view: View) {
        if view.epoch <= self.installed.epoch || self.is_evicted() {
            return;
        }
        // In a view that this rank never entered, its number is a successor's.
        if !view.members.contains(self.rank) || view.epoch > self.entered.epoch {
            self.evicted_by = Some(view);
            return;
        }
        self.installed = view;
        self.maybe_installed.retain(|known| known.epoch > view.epoch);
        let later = self.maybe_installed.iter().chain([&self.entered]);
        self.voters = later.fold(view.members, |all, known| all.or(known.members));
    }

    pub fn failure(&self) -> Option<ViewFailure> {
        let (view, reachable) = (self.entered, self.reachable());
        let others = view.members.without(RankSet::of(self.rank)).without(self.left);
        let has_moved = |peer: usize| {
            self.peers[peer]
                .state
                .is_some_and(|theirs| theirs.entered.epoch >= view.epoch && theirs.entered != view)
        };
        // A change moves on from an installed view without any trouble.
        let moved = others.filter(|peer| view.epoch > self.installed.epoch && has_moved(peer));
        let lost =
            others.filter(|peer| self.deaths.all.contains(peer) || self.peers[peer].disconnected);
        (self.is_evicted().then_some(ViewFailure::Evicted))
            .or(lost.first().map(ViewFailure::Lost))
            .or(others.without(reachable).first().map(ViewFailure::Silent))
            .or(moved.first().map(|_| ViewFailure::Superseded))
    }
}
