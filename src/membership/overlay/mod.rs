//! The *overlay* of a large job or buffer, in which a rank has about log2(N) *neighbours*.
//!
//! Each rank passes on to its neighbours what is new to it, a batch at a time. That is every rank's
//! state in the agreement, and which of its links to neighbours work. From the second, each rank
//! finds the peers to which no path is left. Like the agreement, this does no I/O.

mod gossip;
mod graph;

use serde::{Deserialize, Serialize};

pub(super) use self::gossip::{Entries, Gossip, first_version};
pub(super) use self::graph::TreeNode;
use self::graph::base_neighbours;
pub(crate) use self::graph::neighbours;
use super::agreement::{RankState, ViewAgreement};
use crate::base::RankSet;

/// How a rank's working links differ from those that it would have with no rank missing.
#[derive(Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct LinkReport {
    failed: Vec<usize>,
    added: Vec<usize>,
}

/// One batch.
#[derive(Serialize, Deserialize)]
pub(super) struct News {
    states: Entries<RankState>,
    links: Entries<LinkReport>,
}

/// A rank's part in the overlay of one roster.
///
/// The owner calls `receive` with each batch, `update` in each round, and `set_state` before it sends
/// `news`. It connects to the `neighbours`.
pub(super) struct Overlay {
    rank: usize,
    capacity: usize,
    states: Gossip<RankState>,
    links: Gossip<LinkReport>,
    pub neighbours: RankSet,
    /// The voters, and what `neighbours` and the paths were last found from.
    voters: RankSet,
    basis: Option<[RankSet; 3]>,
}

impl Overlay {
    /// `epoch` is the first that this rank is in.
    pub fn new((rank, capacity): (usize, usize), epoch: u64, agreement: &ViewAgreement) -> Self {
        let initial = (epoch == 0).then(|| agreement.own_state());
        Self {
            rank,
            capacity,
            states: Gossip::new((rank, capacity), epoch, initial),
            links: Gossip::new((rank, capacity), epoch, Some(LinkReport::default())),
            neighbours: RankSet::default(),
            voters: agreement.voters(),
            basis: None,
        }
    }

    pub fn set_state(&mut self, state: RankState) {
        self.states.set(state);
    }

    /// The ranks whose entries the neighbours have yet to be told, in each table.
    pub fn take_unsent(&mut self) -> [RankSet; 2] {
        [&mut self.states.unsent, &mut self.links.unsent].map(std::mem::take)
    }

    pub fn has_unsent(&self) -> bool {
        !self.states.unsent.is_empty() || !self.links.unsent.is_empty()
    }

    pub fn news(&self, [states, links]: [RankSet; 2]) -> News {
        News { states: self.states.entries(states), links: self.links.entries(links) }
    }

    /// Takes in a batch. The first one on a new connection makes its `sender` reachable again.
    pub fn receive(&mut self, sender: usize, news: &News, agreement: &mut ViewAgreement) {
        self.follow_voters(agreement);
        agreement.health.reset(sender);
        self.states.merge(&news.states, |ranks, state| agreement.learn(ranks, state));
        self.links.merge(&news.links, |_, _| self.basis = None);
    }

    /// A rank that joins may be heard of before this one has entered its view.
    fn follow_voters(&mut self, agreement: &mut ViewAgreement) {
        let before = std::mem::replace(&mut self.voters, agreement.voters());
        let (joined, epoch) = (self.voters.without(before), agreement.entered().epoch);
        self.states.replace(joined, epoch);
        self.links.replace(joined, epoch);
        for rank in joined.iter() {
            self.states.get(rank).into_iter().for_each(|it| agreement.learn(RankSet::of(rank), it));
        }
    }

    /// Chooses the neighbours and finds the paths anew, if there is a reason to. `undialled` are the
    /// peers to which a first connection has failed. Gives the new neighbours.
    pub fn update(&mut self, agreement: &mut ViewAgreement, undialled: RankSet) -> RankSet {
        self.follow_voters(agreement);
        let (living, connected) = (agreement.living(), agreement.health.connected());
        let failed = agreement.health.down().or(undialled).and(living);
        if self.basis.replace([living, connected, failed]) == Some([living, connected, failed]) {
            return RankSet::default();
        }
        let chosen = neighbours((self.rank, self.capacity), living, failed);
        // Ranks may differ in whom they take for living, and a link serves both of its ends.
        let has_chosen_us =
            |peer| self.links.get(peer).is_some_and(|it| it.added.contains(&self.rank));
        let all =
            chosen.or(connected.and(living).filter(has_chosen_us)).without(RankSet::of(self.rank));
        let base = RankSet::from_iter(base_neighbours(self.rank, self.capacity));
        let before = std::mem::replace(&mut self.neighbours, all.or(base.and(living)));
        self.links.set(LinkReport {
            failed: failed.and(base).to_vec(),
            added: all.and(connected).without(base).to_vec(),
        });
        agreement.health.set_pathless(self.without_path(living));
        self.neighbours.without(before)
    }

    /// Only ranks with a path are asked for their links, so a dead rank's last report is never used.
    fn without_path(&self, living: RankSet) -> RankSet {
        let (mut pathless, mut frontier) =
            (living.without(RankSet::of(self.rank)), vec![self.rank]);
        let unchanged = LinkReport::default();
        while let Some(rank) = frontier.pop() {
            let LinkReport { failed, added } = self.links.get(rank).map_or(&unchanged, |it| it);
            let base = base_neighbours(rank, self.capacity).filter(|peer| !failed.contains(peer));
            for peer in base.chain(added.iter().copied()) {
                if pathless.contains(peer) {
                    pathless.set(peer, false);
                    frontier.push(peer);
                }
            }
        }
        pathless
    }
}
