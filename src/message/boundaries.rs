//! Records which of a FIFO's messages are pieces of which dictionary, so that a recovery keeps only
//! complete dictionaries.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// How far one rank has got in sending to a peer, or in receiving from it. A dictionary that has
/// moved only in part is not counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The messages of each queue: the FIFO first, and then the named slots.
    pub queues: Vec<u64>,
    /// The FIFO's messages, including the pieces of a partial dictionary.
    pub reached: u64,
    /// The complete dictionaries.
    pub dicts: u64,
    /// The FIFO's messages that were pieces of the complete dictionaries.
    pub pieces: u64,
    /// The bytes that have gone through the `HostRing`.
    pub ring_bytes: u64,
    /// The receiver has refused the next dictionary, and would do so again.
    pub rejected: bool,
}

/// A dictionary that has begun, and is not yet known to be complete.
struct OpenDict {
    /// The `HostRing`'s byte count when the dictionary began.
    ring_bytes: u64,
    /// The turns on the channel of the calls that carry its pieces.
    turns: Vec<u64>,
    /// All its pieces have been launched.
    ended: bool,
}

/// The dictionaries of one direction of a FIFO. For each, a `MessageStream` calls `begin`, then
/// `add_piece` for each piece, and `end`. A recovery reads the `cursor`, and resumes with `at`.
#[derive(Default)]
pub(crate) struct MessageBoundaries {
    /// The dictionaries that are known to be complete, and their pieces.
    dicts: u64,
    pieces: u64,
    /// The dictionaries after the complete ones, oldest first.
    open: VecDeque<OpenDict>,
    pub rejected: bool,
}

impl MessageBoundaries {
    pub fn at(cursor: &Cursor) -> Self {
        Self { dicts: cursor.dicts, pieces: cursor.pieces, ..Self::default() }
    }

    /// Opens a dictionary, when the `HostRing` has carried `ring_bytes` bytes. `done` is the channel's
    /// last turn that has run.
    pub fn begin(&mut self, ring_bytes: u64, done: u64) {
        self.count_complete(done);
        self.open.push_back(OpenDict { ring_bytes, turns: Vec::new(), ended: false });
    }

    pub fn add_piece(&mut self, turn: u64) {
        self.open.back_mut().into_iter().for_each(|dict| dict.turns.push(turn));
    }

    pub fn end(&mut self) {
        self.open.back_mut().into_iter().for_each(|dict| dict.ended = true);
    }

    /// Forgets the newest dictionary, which was refused before any of it moved.
    pub fn cancel(&mut self) {
        self.open.pop_back();
    }

    /// Whether an open dictionary has a piece whose turn is after `turn`.
    pub fn has_piece_after(&self, turn: u64) -> bool {
        self.open.iter().any(|dict| dict.turns.last().is_some_and(|&last| last > turn))
    }

    fn count_complete(&mut self, done: u64) {
        while let Some(dict) = self.open.front()
            && dict.ended
            && dict.turns.iter().all(|&turn| turn <= done)
        {
            (self.dicts, self.pieces) = (self.dicts + 1, self.pieces + dict.turns.len() as u64);
            self.open.pop_front();
        }
    }

    /// The position after the last complete dictionary. No kernel may be running. `queues` and
    /// `ring_bytes` are the current counts, which include any partial dictionary.
    pub fn cursor(&mut self, mut queues: Vec<u64>, ring_bytes: u64, done: u64) -> Cursor {
        self.count_complete(done);
        let partial = self.open.iter().flat_map(|dict| &dict.turns).filter(|&&turn| turn <= done);
        let reached = queues[0];
        queues[0] = reached.saturating_sub(partial.count() as u64);
        let ring_bytes = self.open.front().map_or(ring_bytes, |dict| dict.ring_bytes);
        Cursor {
            queues,
            reached,
            dicts: self.dicts,
            pieces: self.pieces,
            ring_bytes,
            rejected: self.rejected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dictionary_is_complete_once_its_last_piece_has_run() {
        // A tensor has turn 1. Then come dictionaries of two pieces, of three, and of none.
        let after = |done: u64| {
            let mut boundaries = MessageBoundaries::default();
            for (ring_bytes, turns) in [(0, 2..4), (10, 4..7), (20, 7..7)] {
                boundaries.begin(ring_bytes, 0);
                turns.for_each(|turn| boundaries.add_piece(turn));
                boundaries.end();
            }
            let cursor = boundaries.cursor(vec![done], 30, done);
            (cursor.queues[0], cursor.dicts, cursor.pieces, cursor.ring_bytes)
        };
        assert_eq!(
            [2, 3, 5, 6].map(after),
            [(1, 0, 0, 0), (3, 1, 2, 10), (3, 1, 2, 10), (6, 3, 5, 30)]
        );
    }
}
