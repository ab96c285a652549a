//! Who is in the job: one rank's part of the agreement, with no I/O and no clock.
//!
//! An epoch has a *view*: its number and its ranks. A rank *enters* a view when it begins that
//! epoch's set-up, and the view is *installed* once any rank has completed it, which takes a word
//! from every member. So two ranks never run one epoch with different members.
//!
//! Ranks tell each other their [`Stance`], in order and whenever it changes. One that recovers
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
//! [`Proof`] lists what does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::RankSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    pub epoch: u64,
    pub members: RankSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stance {
    /// The last that it knows of, which leaves it out if it is evicted.
    installed: View,
    entered: View,
    hears: RankSet,
    /// Those that it hears are a quorum.
    viable: bool,
    evicted: bool,
    vote: Option<RankSet>,
    /// Of the ranks in its roster.
    deaths: Deaths,
}

impl Stance {
    pub fn installed(&self) -> View {
        self.installed
    }
}

/// How it is known that a peer will never act again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Proof {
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
    heard_out: RankSet,
}

impl Deaths {
    fn among(self, ranks: RankSet) -> Self {
        Self { all: self.all.and(ranks), heard_out: self.heard_out.and(ranks) }
    }

    fn or(self, other: Self) -> Self {
        Self { all: self.all.or(other.all), heard_out: self.heard_out.or(other.heard_out) }
    }
}

/// What a rank that recovers is to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// This rank does not vote as we do yet, or may yet be proved dead.
    Await(usize),
    Entered(View),
    /// These may be alive, and the rest are no majority.
    NoMajority(RankSet),
    Evicted,
}

/// Why the view that was entered last cannot go on.
#[derive(Debug, PartialEq)]
pub(super) enum Trouble {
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
    stance: Option<Stance>,
    /// Its connection has ended, and it may be alive.
    disconnected: bool,
}

pub(super) struct Council {
    rank: usize,
    /// The silence after which a peer is unreachable.
    limit: Duration,
    installed: View,
    entered: View,
    /// Views after the installed one, which others may have installed.
    doubtful: Vec<View>,
    /// By place. Only those in the `roster` mean anything.
    peers: Vec<Peer>,
    roster: RankSet,
    deaths: Deaths,
    /// What peers have proved. It counts once this rank no longer hears the dead itself, so that it
    /// never overtakes their own messages.
    reported: Deaths,
    /// The dead that said goodbye.
    left: RankSet,
    voting: bool,
    /// The installed view that leaves this rank out.
    evicted_by: Option<View>,
}

impl Council {
    /// `view` is the founders' own, or the one that a newcomer finds. `peers` are those that this
    /// rank is connected to, which on a newcomer include the other newcomers.
    pub fn new(rank: usize, capacity: usize, view: View, peers: RankSet, limit: Duration) -> Self {
        Self {
            rank,
            limit,
            installed: view,
            entered: view,
            doubtful: Vec::new(),
            peers: vec![Peer::default(); capacity],
            roster: view.members.or(peers).or(RankSet::of(rank)),
            deaths: Deaths::default(),
            reported: Deaths::default(),
            left: RankSet::default(),
            voting: false,
            evicted_by: None,
        }
    }

    pub fn installed(&self) -> View {
        self.installed
    }

    /// The ranks whose word counts: those of the installed view, and of any entered since.
    pub fn roster(&self) -> RankSet {
        self.roster
    }

    pub fn living(&self) -> RankSet {
        self.roster.without(self.deaths.all)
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
        let counted = elapsed.min(self.limit / 4);
        for peer in self.roster.without(RankSet::of(self.rank)).iter() {
            self.peers[peer].silence = self.peers[peer].silence.saturating_add(counted);
        }
        self.accept_reports();
    }

    pub fn hear(&mut self, peer: usize, stance: Stance) {
        if !self.roster.contains(peer) {
            return;
        }
        self.peers[peer] = Peer { stance: Some(stance), ..Peer::default() };
        self.install(stance.installed);
        if stance.evicted {
            self.bury(peer, Proof::Evicted);
        } else if stance.installed == self.installed && self.installed.members.contains(peer) {
            // In another epoch a number may mean another process. And a living rank that turns a
            // newcomer away closes its socket, so a newcomer is no witness until it is a member.
            self.reported = self.reported.or(stance.deaths.among(self.roster));
            self.accept_reports();
        }
    }

    fn accept_reports(&mut self) {
        self.deaths = self.deaths.or(self.reported.among(self.roster.without(self.hears())));
    }

    pub fn bury(&mut self, peer: usize, proof: Proof) {
        let only_if = |holds: bool| if holds { RankSet::of(peer) } else { RankSet::default() };
        let (all, heard_out) = (RankSet::of(peer), only_if(proof != Proof::ProcessEnded));
        self.deaths = self.deaths.or(Deaths { all, heard_out });
        self.left = self.left.or(only_if(proof == Proof::Goodbye));
    }

    /// The peer's TCP connection was closed or reset. It will never be heard again, and may be
    /// alive. A proof of its death is waited for until its silence reaches the limit.
    pub fn disconnect(&mut self, peer: usize) {
        self.peers[peer].disconnected = true;
        self.accept_reports();
    }

    /// The peer will never be heard again, and nothing suggests that it has died.
    pub fn sever(&mut self, peer: usize) {
        self.peers[peer].silence = Duration::MAX;
    }

    pub fn hears(&self) -> RankSet {
        let is_heard = |peer: Peer| !peer.disconnected && peer.silence < self.limit;
        self.living().filter(|peer| is_heard(self.peers[peer]))
    }

    fn has_quorum(&self, ranks: RankSet) -> bool {
        self.doubtful.iter().chain([&self.installed]).all(|&View { members, .. }| {
            let (ours, others) = (members.and(ranks), members.without(ranks));
            ours.len() > others.len()
                || (ours.len() == others.len() && others.is_within(self.deaths.all))
                || others.is_within(self.deaths.heard_out)
        })
    }

    /// Of the ranks that we hear, in ascending order, each that hears and is heard by those before
    /// it. Its members all come to the same set, whichever other ranks they hear.
    fn vote(&self) -> Option<RankSet> {
        let ours = self.hears();
        let stance = |rank: usize| self.peers[rank].stance;
        let hears = |a: usize, b: usize| stance(a).is_none_or(|stance| stance.hears.contains(b));
        let mut chosen = RankSet::default();
        for rank in ours.filter(|rank| stance(rank).is_none_or(|stance| stance.viable)).iter() {
            if chosen.iter().all(|other| hears(rank, other) && hears(other, rank)) {
                chosen = chosen.or(RankSet::of(rank));
            }
        }
        let sound = chosen.contains(self.rank) && self.has_quorum(chosen);
        (self.voting && !self.is_evicted() && sound).then_some(chosen)
    }

    pub fn stance(&self) -> Stance {
        let hears = self.hears();
        Stance {
            installed: self.evicted_by.unwrap_or(self.installed),
            entered: self.entered,
            hears,
            viable: self.has_quorum(hears) && !self.is_evicted(),
            evicted: self.is_evicted(),
            vote: self.vote(),
            deaths: self.deaths.among(self.roster),
        }
    }

    /// This rank has begun to recover, or has given up.
    pub fn set_voting(&mut self, voting: bool) {
        self.voting = voting;
    }

    /// While voting. It ends that, unless it says to wait.
    pub fn deliberate(&mut self) -> Verdict {
        let verdict = self.judge();
        match verdict {
            Verdict::Await(_) => {}
            Verdict::Entered(view) => self.enter(view),
            Verdict::NoMajority(_) | Verdict::Evicted => self.voting = false,
        }
        verdict
    }

    fn judge(&mut self) -> Verdict {
        let hears = self.hears();
        if self.is_evicted() {
            return Verdict::Evicted;
        }
        if !self.has_quorum(hears) {
            return self.without_quorum(hears);
        }
        // Whoever saw the last vote first has entered already, and votes no more.
        let entered = hears.iter().filter_map(|peer| Some(self.peers[peer].stance?.entered));
        let ahead =
            entered.filter(|view| view.members.contains(self.rank)).max_by_key(|view| view.epoch);
        if let Some(view) = ahead.filter(|view| view.epoch > self.entered.epoch) {
            if view.members.is_within(self.roster) && self.has_quorum(view.members) {
                return Verdict::Entered(view);
            }
            self.entered = View { members: RankSet::default(), ..view }; // which ends it for the others
        }
        let vote = self.vote();
        let others = vote.unwrap_or(hears).without(RankSet::of(self.rank));
        let agrees =
            |peer: usize| self.peers[peer].stance.is_some_and(|stance| stance.vote == vote);
        match (vote, others.iter().find(|&peer| !agrees(peer))) {
            (Some(members), None) => {
                let theirs =
                    others.iter().filter_map(|peer| Some(self.peers[peer].stance?.entered.epoch));
                Verdict::Entered(View {
                    epoch: theirs.fold(self.entered.epoch, u64::max) + 1,
                    members,
                })
            }
            (_, dissenter) => Verdict::Await(dissenter.or(others.first()).unwrap_or(self.rank)),
        }
    }

    /// A proof of death comes a little after the connection's end, so this rank waits for one.
    fn without_quorum(&self, hears: RankSet) -> Verdict {
        let in_doubt = self.roster.without(hears).without(self.deaths.heard_out);
        let is_recent = |peer: usize| self.peers[peer].silence < self.limit;
        in_doubt.filter(is_recent).first().map_or(Verdict::NoMajority(in_doubt), Verdict::Await)
    }

    /// The view that follows the installed one, if all of its ranks agree to a change.
    pub fn next(&self, members: RankSet) -> View {
        View { epoch: self.installed.epoch + 1, members }
    }

    /// This rank is about to agree that `stayers` go on without it, which they may then do unheard.
    /// `None` takes that back, once the change is known to be refused.
    pub fn offer_to_leave(&mut self, stayers: Option<RankSet>) {
        self.doubtful = Vec::from_iter(stayers.map(|members| self.next(members)));
    }

    pub fn enter(&mut self, view: View) {
        let newcomers = view.members.without(self.roster);
        newcomers.iter().for_each(|peer| self.peers[peer] = Peer::default());
        let known = self.roster;
        (self.deaths, self.reported) = (self.deaths.among(known), self.reported.among(known));
        self.left = self.left.and(known);
        (self.entered, self.voting, self.roster) = (view, false, known.or(view.members));
    }

    /// This rank is about to give its last word in the view's set-up. Without that word nobody can
    /// install the view, and with it anybody may have.
    pub fn consent(&mut self, view: View) {
        self.doubtful.retain(|known| known.members != view.members);
        self.doubtful.push(view);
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
        self.doubtful.retain(|known| known.epoch > view.epoch);
        let later = self.doubtful.iter().chain([&self.entered]);
        self.roster = later.fold(view.members, |all, known| all.or(known.members));
    }

    pub fn trouble(&self) -> Option<Trouble> {
        let (view, hears) = (self.entered, self.hears());
        let others = view.members.without(RankSet::of(self.rank)).without(self.left);
        let has_moved = |peer: usize| {
            self.peers[peer]
                .stance
                .is_some_and(|theirs| theirs.entered.epoch >= view.epoch && theirs.entered != view)
        };
        // A change moves on from an installed view without any trouble.
        let moved = others.filter(|peer| view.epoch > self.installed.epoch && has_moved(peer));
        let lost =
            others.filter(|peer| self.deaths.all.contains(peer) || self.peers[peer].disconnected);
        (self.is_evicted().then_some(Trouble::Evicted))
            .or(lost.first().map(Trouble::Lost))
            .or(others.without(hears).first().map(Trouble::Silent))
            .or(moved.first().map(|_| Trouble::Superseded))
    }
}
