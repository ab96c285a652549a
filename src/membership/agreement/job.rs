//! The job's vote, which needs no caller: a buffer's ranks may recover while the job's others
//! compute. It has no set-up either, so entering a view is also a rank's final message for it.
//!
//! A rank that may be alive is evicted only when a caller on some rank asks for a vote. Ranks that
//! have left or are proved dead are dropped unasked, so that later majorities count the living.
//!
//! A view may be installed on some ranks while the rest, who never learn so, vote a rank back in.
//! So buffers follow only a *confirmed* view: one that a quorum of its members is known to run. Any
//! later view needs one of those, and none of them would vote for a rank that it leaves out.

use std::time::Duration;

use super::{Decision, View, ViewAgreement};
use crate::base::RankSet;

/// What drives the job's [`ViewAgreement`]. The owner calls `tick` and `advance` in every round.
pub(in crate::membership) struct JobVote {
    /// How long ranks are given to end together, before the rest vote on it unasked.
    departure_delay: Duration,
    /// Connections heal one by one. For this long after one has, no rank that may be alive is
    /// evicted.
    healing_delay: Duration,
    living: (RankSet, Duration),
    reachable: (RankSet, Duration),
    pub confirmed: View,
    /// The ranks for lack of which the last step found no quorum.
    pub no_majority: Option<RankSet>,
}

impl JobVote {
    pub fn new(agreement: &ViewAgreement, [departure_delay, healing_delay]: [Duration; 2]) -> Self {
        let settled = (agreement.voters, Duration::ZERO);
        Self {
            departure_delay,
            healing_delay,
            living: settled,
            reachable: settled,
            confirmed: agreement.installed,
            no_majority: None,
        }
    }

    /// Counts both delays down.
    pub fn tick(&mut self, elapsed: Duration) {
        for (_, delay) in [&mut self.living, &mut self.reachable] {
            *delay = delay.saturating_sub(elapsed);
        }
    }

    /// Asks all ranks for a view after the installed one. The request ends once there is one, or
    /// there is no majority for one.
    pub fn request(&mut self, agreement: &mut ViewAgreement) {
        (agreement.wanted_after, self.no_majority) = (Some(agreement.installed.epoch), None);
    }

    pub fn withdraw(&mut self, agreement: &mut ViewAgreement) {
        agreement.wanted_after = None;
    }

    /// Begins a view that all ranks have agreed on in another way.
    pub fn enter(&mut self, agreement: &mut ViewAgreement, members: RankSet) {
        let view = agreement.next_view(members);
        agreement.enter(view);
        agreement.prepare_install(view);
        self.reachable.0 = agreement.reachable();
    }

    /// Votes, enters and installs, as far as the peers' states allow.
    pub fn advance(&mut self, agreement: &mut ViewAgreement) {
        self.note_changes(agreement);
        agreement.set_voting(self.should_vote(agreement));
        if agreement.voting {
            match agreement.poll() {
                Decision::Entered(view) => agreement.prepare_install(view),
                Decision::NoMajority(maybe_alive) => {
                    (agreement.wanted_after, self.no_majority) = (None, Some(maybe_alive));
                }
                Decision::WaitFor(_) | Decision::Evicted => {}
            }
        }
        let view = agreement.entered;
        let has_entered = |peer: usize| {
            peer == agreement.rank || agreement.state(peer).is_some_and(|it| it.entered == view)
        };
        if view != agreement.installed
            && view.members.contains(agreement.rank)
            && view.members.iter().all(has_entered)
        {
            agreement.install(view);
        }
        let installed = agreement.installed;
        agreement.wanted_after.take_if(|epoch| *epoch < installed.epoch);
        let runs_it = |peer: usize| match agreement.state(peer) {
            _ if peer == agreement.rank => agreement.entered == installed,
            state => state.is_some_and(|it| it.installed == installed && it.entered == installed),
        };
        if self.confirmed != installed && agreement.has_quorum(installed.members.filter(runs_it)) {
            self.confirmed = installed;
        }
    }

    fn note_changes(&mut self, agreement: &ViewAgreement) {
        if std::mem::replace(&mut self.living.0, agreement.living()) != self.living.0 {
            self.living.1 = self.departure_delay;
        }
        let before = std::mem::replace(&mut self.reachable.0, agreement.reachable());
        if !self.reachable.0.is_within(before) {
            self.reachable.1 = self.healing_delay;
        }
    }

    /// Whether this rank has entered a view that may yet be installed.
    pub fn is_installing(agreement: &ViewAgreement) -> bool {
        let ViewAgreement { rank, installed, entered, .. } = *agreement;
        entered != installed
            && entered.members.contains(rank)
            && entered.members.and(agreement.left()).is_empty()
            && agreement.failure().is_none()
    }

    fn should_vote(&self, agreement: &ViewAgreement) -> bool {
        let ViewAgreement { rank, installed, entered, .. } = *agreement;
        // A spare has no vote until its first view is installed.
        if agreement.is_evicted() || !installed.members.contains(rank) {
            return false;
        }
        let peers = agreement.reachable().iter().filter_map(|peer| agreement.state(peer));
        let is_behind = peers.clone().any(|peer| {
            let members = &peer.entered.members;
            peer.entered.epoch > entered.epoch
                && members.contains(rank)
                && members.is_within(agreement.voters)
        });
        let wanted_after = peers.map(|peer| peer.wanted_after).chain([agreement.wanted_after]);
        let is_wanted = wanted_after.max().flatten() >= Some(installed.epoch);
        let keeps_the_living = || agreement.proposal() == Some(agreement.living());
        let is_stale = agreement.living() != installed.members || entered != installed;
        is_behind
            || !Self::is_installing(agreement)
                && match is_wanted {
                    true => self.reachable.1.is_zero() || keeps_the_living(),
                    false => is_stale && self.living.1.is_zero() && keeps_the_living(),
                }
    }
}
