//! Carrying the counts of the messages through windows from one epoch to the next.
//!
//! Such a message may be larger than any memory of the buffer, so it is never sent again. Both ends
//! resume at the receiver's count, and a sender whose own count differed is told.

use serde::{Deserialize, Serialize};

use super::epoch::EpochState;
use crate::base::RankSet;
use crate::memory::{Direction, Layout, PerChannel};
use crate::p2p::Unmatched;

/// What one rank had completed when its epoch ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct WindowCounts {
    /// Each peer, with the sends to it and the receives from it.
    pairs: Vec<(usize, [u64; 2])>,
    /// What an earlier recovery has found, and the caller has yet to hear of.
    unmatched: Vec<Unmatched>,
}

impl WindowCounts {
    pub fn of(epoch: &EpochState) -> Self {
        let runtime = &*epoch.runtime;
        let pairs = runtime
            .layout()
            .windows()
            .map(|it| (it.peer, [it.send, it.recv].map(|channel| runtime.sequence(channel))));
        Self { pairs: pairs.collect(), unmatched: epoch.windows.unmatched.lock().clone() }
    }

    pub fn keep_peers(&mut self, kept: RankSet) {
        self.pairs.retain(|pair| kept.contains(pair.0));
        self.unmatched.retain(|unmatched| kept.contains(unmatched.peer));
    }

    fn count(&self, peer: usize, direction: Direction) -> Option<u64> {
        self.pairs.iter().find(|pair| pair.0 == peer).map(|pair| pair.1[direction as usize])
    }
}

/// Sets where each window channel of `rank` starts, and returns what its caller must hear of.
/// `counts_of` gives a rank's counts. Two ranks that have not met start from `first_count`.
pub(super) fn resume<'a>(
    (rank, layout): (usize, &Layout),
    counts_of: impl Fn(usize) -> Option<&'a WindowCounts>,
    first_count: u64,
    starts: &mut PerChannel<u64>,
) -> Vec<Unmatched> {
    let mut unmatched = Vec::new();
    for channels in layout.windows() {
        let peer = channels.peer;
        let both = |from: usize, to: usize| {
            let sent = counts_of(from)?.count(to, Direction::Send)?;
            Some((sent, counts_of(to)?.count(from, Direction::Recv)?))
        };
        starts[channels.recv] = both(peer, rank).map_or(first_count, |(_, received)| received);
        starts[channels.send] = first_count;
        let Some((sent, received)) = both(rank, peer) else { continue };
        starts[channels.send] = received;
        let earlier =
            counts_of(rank).and_then(|ours| ours.unmatched.iter().find(|it| it.peer == peer));
        let found = (sent != received).then_some(Unmatched { peer, sent, received });
        unmatched.extend(earlier.copied().or(found));
    }
    unmatched
}
