//! Which peers a rank can reach, as far as its connections and the overlay's paths show.

use std::time::Duration;

use crate::base::RankSet;

/// What is known of each rank slot's health, short of a proof of death. At first every peer has a
/// working connection.
pub(in crate::membership) struct PeerHealth {
    silence_limit: Duration,
    /// By rank slot: the time since the peer's last heartbeat, or since the last path to it was
    /// lost, less any that this rank was stopped for.
    silence: Vec<Duration>,
    /// The peers to which a connection has been made.
    opened: RankSet,
    /// Those, and the peers whose first connection is awaited. They must send heartbeats.
    watched: RankSet,
    /// Watched peers whose connections have ended, though they may be alive.
    disconnected: RankSet,
    /// The peers whose silence has reached the limit.
    silent: RankSet,
    /// The peers to which the overlay has no path. This counts only for those not watched.
    pathless: RankSet,
}

impl PeerHealth {
    pub fn new(capacity: usize, silence_limit: Duration) -> Self {
        Self {
            silence_limit,
            silence: vec![Duration::ZERO; capacity],
            opened: RankSet::all(capacity),
            watched: RankSet::all(capacity),
            disconnected: RankSet::default(),
            silent: RankSet::default(),
            pathless: RankSet::default(),
        }
    }

    pub fn silence_limit(&self) -> Duration {
        self.silence_limit
    }

    /// A shorter limit applies from now, since peers have yet to send heartbeats to match.
    pub fn set_silence_limit(&mut self, limit: Duration) {
        let before = std::mem::replace(&mut self.silence_limit, limit);
        if limit == before {
            return;
        }
        let unreachable = self.unreachable();
        for peer in 0..self.silence.len() {
            let starts_anew = limit < before && !unreachable.contains(peer);
            self.set_silence(peer, if starts_anew { Duration::ZERO } else { self.silence[peer] });
        }
    }

    pub fn silence(&self, peer: usize) -> Duration {
        self.silence[peer]
    }

    fn set_silence(&mut self, peer: usize, silence: Duration) {
        self.silence[peer] = silence;
        self.silent.set(peer, silence >= self.silence_limit);
    }

    /// Adds `elapsed` to the silence of `peers`. A long gap is capped, since it means that this rank
    /// was stopped, not the peers.
    pub(super) fn tick(&mut self, peers: RankSet, elapsed: Duration) {
        let counted = elapsed.min(self.silence_limit / 4);
        for peer in peers.and(self.watched.or(self.pathless)).iter() {
            self.set_silence(peer, self.silence[peer].saturating_add(counted));
        }
    }

    /// Records a sign of life on a peer's own connection.
    pub fn hear_from(&mut self, peer: usize) {
        self.set_link(peer, true, true);
        self.set_silence(peer, Duration::ZERO);
    }

    /// Records that a peer has a new connection, or its rank slot a new holder.
    pub fn reset(&mut self, peer: usize) {
        self.hear_from(peer);
        self.disconnected.set(peer, false);
    }

    /// Records that no connection has been made yet, and whether one `is_awaited`.
    pub fn mark_unopened(&mut self, peer: usize, is_awaited: bool) {
        self.set_link(peer, false, is_awaited);
    }

    pub(super) fn mark_disconnected(&mut self, peer: usize) {
        self.set_link(peer, true, true);
        self.disconnected.set(peer, true);
    }

    /// Makes the peer unreachable for good. Nothing suggests a death, so no proof is waited for.
    pub fn mark_unreachable(&mut self, peer: usize) {
        self.set_link(peer, true, true);
        self.set_silence(peer, Duration::MAX);
    }

    fn set_link(&mut self, peer: usize, is_opened: bool, is_watched: bool) {
        self.opened.set(peer, is_opened);
        self.watched.set(peer, is_watched);
    }

    pub fn set_pathless(&mut self, peers: RankSet) {
        let found = std::mem::replace(&mut self.pathless, peers).without(peers);
        found.without(self.watched).iter().for_each(|peer| self.set_silence(peer, Duration::ZERO));
    }

    pub fn opened(&self) -> RankSet {
        self.opened
    }

    pub fn watched(&self) -> RankSet {
        self.watched
    }

    /// The peers whose own connections work.
    pub fn connected(&self) -> RankSet {
        self.opened.without(self.down())
    }

    pub(super) fn disconnected(&self) -> RankSet {
        self.disconnected
    }

    /// The watched peers that are disconnected or silent.
    pub fn down(&self) -> RankSet {
        self.disconnected.or(self.silent).and(self.watched)
    }

    pub(super) fn unreachable(&self) -> RankSet {
        self.down().or(self.pathless.without(self.watched))
    }
}
