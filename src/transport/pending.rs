//! The frames that a link has yet to send, as a stream of bytes.

use std::collections::VecDeque;

use super::frame::{Frame, HEADER_BYTES};

/// The most frames that `pieces` goes through.
pub(super) const MAX_FRAMES: usize = 256;

#[derive(Default)]
pub(super) struct Pending {
    frames: VecDeque<([u8; HEADER_BYTES], Frame)>,
    /// The bytes already sent of the first frame, its header included.
    sent: usize,
}

impl Pending {
    /// Returns the frame's length, with its header.
    pub fn push(&mut self, frame: Frame) -> usize {
        let bytes = HEADER_BYTES + frame.header.bytes as usize;
        self.frames.push_back((frame.header.encode(), frame));
        bytes
    }

    pub fn num_frames(&self) -> usize {
        self.frames.len()
    }

    /// The next bytes, up to `budget`, in pieces that are not empty.
    pub fn pieces(&self, mut budget: usize) -> impl Iterator<Item = &[u8]> {
        let (mut skip, frames) = (self.sent, self.frames.iter().take(MAX_FRAMES));
        let unsent =
            frames.flat_map(|(encoded, frame)| [encoded, frame.bytes()]).map_while(move |piece| {
                let wanted = piece.get(skip..).unwrap_or_default();
                let wanted = (budget > 0).then(|| &wanted[..wanted.len().min(budget)])?;
                (skip, budget) = (skip.saturating_sub(piece.len()), budget - wanted.len());
                Some(wanted)
            });
        unsent.filter(|piece| !piece.is_empty())
    }

    pub fn advance(&mut self, bytes: usize) {
        self.sent += bytes;
        while let Some((_, frame)) = self.frames.front()
            && let Some(rest) = self.sent.checked_sub(HEADER_BYTES + frame.header.bytes as usize)
        {
            self.sent = rest;
            self.frames.pop_front();
        }
    }
}
