//! Who is in the job: one rank's part of the agreement, with no I/O and no clock.
//!
//! An epoch has a *view*: its number and its ranks. A rank *enters* a view when it begins that
//! epoch's set-up, and the view is *installed* once any rank has completed it, which takes a word
//! from every member. So two ranks never run one epoch with different members.
//!
//! Ranks tell each other their [`Stance`], in order and whenever it changes. One that recovers
//! votes for the ranks that all hear each other, and enters their view when all of them vote alike.
//! A set may vote only if it has a quorum of the installed view, and of each view entered since,
//! which someone may have installed. A quorum is a strict majority, or all that are not known to be
//! dead. Any two quorums share a living rank, so the installed views form one line.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ranks::RankSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    pub epoch: u64,
    pub members: RankSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stance {
    /// The last that it knows of.
    installed: View,
    entered: View,
    hears: RankSet,
    /// Those that it hears are a quorum.
    viable: bool,
    evicted: bool,
    vote: Option<RankSet>,
}

/// What a rank that recovers is to do next.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// This rank is alive, and does not vote as we do yet.
    Await(usize),
    Entered(View),
    /// These are silent, and the rest are no majority.
    NoMajority(RankSet),
    Evicted,
}

/// Why the view that was entered last cannot go on.
#[derive(Debug, PartialEq)]
pub(super) enum Trouble {
    Dead(usize),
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
}

pub(super) struct Council {
    rank: usize,
    /// The silence after which a peer is unreachable.
    limit: Duration,
    installed: View,
    entered: View,
    /// The views entered since the installed one.
    doubtful: Vec<View>,
    /// By place. Only those in the `roster` mean anything.
    peers: Vec<Peer>,
    roster: RankSet,
    /// Known never to act again; and of those, the ones that said so themselves.
    dead: RankSet,
    left: RankSet,
    voting: bool,
    evicted: bool,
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
            dead: RankSet::default(),
            left: RankSet::default(),
            voting: false,
            evicted: false,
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
        self.roster.without(self.dead)
    }

    #[cfg(test)]
    pub fn is_evicted(&self) -> bool {
        self.evicted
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
    }

    pub fn hear(&mut self, peer: usize, stance: Stance) {
        if !self.roster.contains(peer) {
            return;
        }
        self.peers[peer] = Peer { silence: Duration::ZERO, stance: Some(stance) };
        if stance.evicted {
            self.bury(peer, false); // it will never vote again
        }
        if stance.installed.epoch > self.installed.epoch {
            self.install(stance.installed);
        }
    }

    /// The peer's process has ended, or it has dropped its buffer and said so.
    pub fn bury(&mut self, peer: usize, said_goodbye: bool) {
        self.dead = self.dead.or(RankSet::of(peer));
        if said_goodbye {
            self.left = self.left.or(RankSet::of(peer));
        }
    }

    /// The peer will never be heard again, though it may be alive.
    pub fn sever(&mut self, peer: usize) {
        self.peers[peer].silence = Duration::MAX;
    }

    pub fn hears(&self) -> RankSet {
        self.living().filter(|peer| self.peers[peer].silence < self.limit)
    }

    fn has_quorum(&self, ranks: RankSet) -> bool {
        self.doubtful.iter().chain([&self.installed]).all(|&View { members, .. }| {
            members.without(ranks).is_within(self.dead)
                || 2 * members.and(ranks).len() > members.len()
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
        (self.voting && !self.evicted && sound).then_some(chosen)
    }

    pub fn stance(&self) -> Stance {
        let hears = self.hears();
        Stance {
            installed: self.installed,
            entered: self.entered,
            hears,
            viable: self.has_quorum(hears) && !self.evicted,
            evicted: self.evicted,
            vote: self.vote(),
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
        if self.evicted {
            return Verdict::Evicted;
        }
        if !self.has_quorum(hears) {
            return Verdict::NoMajority(self.living().without(hears));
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
        (self.dead, self.left) = (self.dead.without(newcomers), self.left.without(newcomers));
        (self.entered, self.voting, self.roster) = (view, false, self.roster.or(view.members));
        self.doubtful.retain(|known| known.members != view.members);
        self.doubtful.push(view);
    }

    /// This rank, or another, has completed the view's set-up.
    pub fn install(&mut self, view: View) {
        if view.epoch <= self.installed.epoch {
            return;
        }
        if !view.members.contains(self.rank) {
            self.evicted = true;
            return;
        }
        self.installed = view;
        self.doubtful.retain(|known| known.epoch > view.epoch);
        self.roster = self.doubtful.iter().fold(view.members, |all, known| all.or(known.members));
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
        (self.evicted.then_some(Trouble::Evicted))
            .or(others.and(self.dead).first().map(Trouble::Dead))
            .or(others.without(hears).first().map(Trouble::Silent))
            .or(moved.first().map(|_| Trouble::Superseded))
    }
}
