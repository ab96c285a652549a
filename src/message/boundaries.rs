//! Where the dictionaries lie among a queue's messages, so that a recovery keeps only whole ones.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// How far one end of a pair has got, not counting a dictionary that is torn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The messages of each lane.
    pub queues: Vec<u64>,
    /// Those of the queue, with a torn dictionary's.
    pub reached: u64,
    pub dicts: u64,
    /// The queue's messages that were pieces of those.
    pub pieces: u64,
    /// The bytes through the postbox.
    pub post: u64,
    /// The receiver has refused the next dictionary, and would do so again.
    pub rejected: bool,
}

struct OpenDict {
    /// The postbox's count before it.
    post: u64,
    /// Of the calls that carry its pieces.
    turns: Vec<u64>,
    /// The host has done its part.
    ended: bool,
}

#[derive(Default)]
pub(crate) struct MessageBoundaries {
    /// Of those that are known to be whole.
    dicts: u64,
    pieces: u64,
    /// The later ones.
    open: VecDeque<OpenDict>,
    pub rejected: bool,
}

impl MessageBoundaries {
    pub fn at(cursor: &Cursor) -> Self {
        Self { dicts: cursor.dicts, pieces: cursor.pieces, ..Self::default() }
    }

    /// `done` is the channel's last turn that has run.
    pub fn begin(&mut self, post: u64, done: u64) {
        self.count_complete(done);
        self.open.push_back(OpenDict { post, turns: Vec::new(), ended: false });
    }

    pub fn add_piece(&mut self, turn: u64) {
        self.open.back_mut().into_iter().for_each(|dict| dict.turns.push(turn));
    }

    pub fn end(&mut self) {
        self.open.back_mut().into_iter().for_each(|dict| dict.ended = true);
    }

    /// The last one was refused before any of it moved.
    pub fn cancel(&mut self) {
        self.open.pop_back();
    }

    /// Whether a dictionary has a piece with a later turn.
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

    /// Once nothing runs any more. `queues` and `post` are the counts as they stand.
    pub fn mark(&mut self, mut queues: Vec<u64>, post: u64, done: u64) -> Cursor {
        self.count_complete(done);
        let torn = self.open.iter().flat_map(|dict| &dict.turns).filter(|&&turn| turn <= done);
        let reached = queues[0];
        queues[0] = reached.saturating_sub(torn.count() as u64);
        let post = self.open.front().map_or(post, |dict| dict.post);
        Cursor {
            queues,
            reached,
            dicts: self.dicts,
            pieces: self.pieces,
            post,
            rejected: self.rejected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dictionary_is_whole_once_its_last_piece_has_run() {
        // A tensor has turn 1. Then come dictionaries of two pieces, of three, and of none.
        let after = |done: u64| {
            let mut boundaries = MessageBoundaries::default();
            for (post, turns) in [(0, 2..4), (10, 4..7), (20, 7..7)] {
                boundaries.begin(post, 0);
                turns.for_each(|turn| boundaries.add_piece(turn));
                boundaries.end();
            }
            let cursor = boundaries.mark(vec![done], 30, done);
            (cursor.queues[0], cursor.dicts, cursor.pieces, cursor.post)
        };
        assert_eq!(
            [2, 3, 5, 6].map(after),
            [(1, 0, 0, 0), (3, 1, 2, 10), (3, 1, 2, 10), (6, 3, 5, 30)]
        );
    }
}
