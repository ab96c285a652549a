//! Telling a roster's peers this rank's state: each directly, or through the overlay.

use super::agreement::{RankState, ViewAgreement};
use super::connection::{Encoded, Id, Tag};
use super::overlay::Overlay;
use crate::base::RankSet;
use crate::bootstrap::wire;
use crate::bootstrap::wire::Kind;

pub(super) fn state_frame(id: Id, agreement: &ViewAgreement) -> Encoded {
    Tag::of(id).encode(Kind::State, &wire::encode(&agreement.own_state()), 0)
}

/// The frames that carry these entries of an overlay, each with its receivers among `peers`. The
/// neighbours get all. The others get this `rank`'s own state, since they take the end of its
/// connection as proof that they have read the last.
pub(super) fn news_frames(
    (id, rank): (Id, usize),
    overlay: &Overlay,
    entries: [RankSet; 2],
    peers: RankSet,
) -> impl Iterator<Item = (RankSet, Encoded)> {
    let own = entries.map(|ranks| ranks.and(RankSet::of(rank)));
    [(peers.and(overlay.neighbours), entries), (peers.without(overlay.neighbours), own)]
        .into_iter()
        .filter(|(peers, entries)| !peers.is_empty() && entries.iter().any(|it| !it.is_empty()))
        .map(move |(peers, entries)| {
            (peers, Tag::of(id).encode(Kind::News, &wire::encode(&overlay.news(entries)), 0))
        })
}

/// Whether peers must get a state even if their sockets are filling up, and at once.
pub(super) fn is_urgent(last: Option<&RankState>, state: &RankState, has_overlay: bool) -> bool {
    last.is_none_or(|last| {
        last.installed() != state.installed() || (has_overlay && last.entered() != state.entered())
    })
}
