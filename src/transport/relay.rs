//! Flow control for a peer that has no direct link, and is reached through other ranks.
//!
//! A relay accepts every frame and holds it on its heap, so that links never wait for each other
//! and a ring cannot deadlock. Credits from the target to the source bound that heap.

use std::collections::VecDeque;

use super::frame::{Frame, HEADER_BYTES, Header, NO_SIGNAL, Payload};

/// A source stops sending to a target once this much is not yet credited.
pub(super) const MAX_INFLIGHT_BYTES: u64 = 2 << 20;
/// The largest payload of a relayed frame.
pub(super) const CHUNK_BYTES: u64 = 64 << 10;

/// What a write counts towards `MAX_INFLIGHT_BYTES`.
pub(super) fn cost(header: &Header) -> u64 {
    HEADER_BYTES as u64 + header.bytes
}

/// The frames that wait for credit to go to one relayed peer.
#[derive(Default)]
pub(super) struct RelayQueue {
    pub pending: VecDeque<Frame>,
    /// The bytes already sent of the first pending frame's payload.
    sent: u64,
    inflight_bytes: u64,
}

impl RelayQueue {
    pub fn credit(&mut self, bytes: u64) {
        self.inflight_bytes = self.inflight_bytes.saturating_sub(bytes);
    }

    /// Passes `send` as many chunks as the credit allows, and says whether there were any.
    pub fn progress(&mut self, mut send: impl FnMut(Frame)) -> bool {
        let mut moved = false;
        while let Some(frame) =
            self.pending.front().filter(|_| self.inflight_bytes < MAX_INFLIGHT_BYTES)
        {
            let (whole, begin) = (frame.header, self.sent);
            let end = whole.bytes.min(begin + CHUNK_BYTES);
            let signal = if end == whole.bytes { whole.signal } else { NO_SIGNAL };
            let header =
                Header { offset: whole.offset + begin, bytes: end - begin, signal, ..whole };
            let payload = match &frame.payload {
                Payload::Staged(address) => Payload::Staged(address + begin),
                Payload::Owned(bytes) => Payload::Owned(bytes[begin as usize..end as usize].into()),
            };
            send(Frame { header, payload });
            (self.inflight_bytes, self.sent, moved) =
                (self.inflight_bytes + cost(&header), end, true);
            if end == whole.bytes {
                self.pending.pop_front();
                self.sent = 0;
            }
        }
        moved
    }
}
