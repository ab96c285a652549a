//! Sending to a rank with which this one shares no cable.
//!
//! A relay takes all that comes and holds it on its heap, so that links never wait for each other
//! and a ring cannot lock. What bounds that heap is a window from end to end.

use std::collections::VecDeque;

use super::frame::{Frame, HEADER_BYTES, Header, NO_SIGNAL, Payload};

pub(super) const MAX_INFLIGHT_BYTES: u64 = 2 << 20;
pub(super) const CHUNK_BYTES: u64 = 64 << 10;

/// What a write takes of the window.
pub(super) fn cost(header: &Header) -> u64 {
    HEADER_BYTES as u64 + header.bytes
}

/// The parcels for one such rank.
#[derive(Default)]
pub(super) struct RelayQueue {
    pub pending: VecDeque<Frame>,
    /// Of the first one's payload.
    sent: u64,
    inflight_bytes: u64,
}

impl RelayQueue {
    pub fn credit(&mut self, bytes: u64) {
        self.inflight_bytes = self.inflight_bytes.saturating_sub(bytes);
    }

    /// Hands the relay what the window has room for, and says whether there was any.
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
            let payload = Payload::Owned(frame.bytes()[begin as usize..end as usize].into());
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
