//! Sending to a rank with which this one shares no cable.
//!
//! A relay takes all that comes and holds it on its heap, so that links never wait for each other
//! and a ring cannot lock. What bounds that heap is a window from end to end.

use std::collections::VecDeque;

use super::frame::{Frame, HEADER_BYTES, NO_SIGNAL, Parcel, Payload};

pub(super) const WINDOW: u64 = 2 << 20;
pub(super) const PIECE_BYTES: u64 = 64 << 10;

/// What a write takes of the window.
pub(super) fn cost(frame: &Frame) -> u64 {
    HEADER_BYTES as u64 + frame.bytes
}

/// The parcels for one such rank.
#[derive(Default)]
pub(super) struct Detour {
    pub waiting: VecDeque<Parcel>,
    /// Of the first one's payload.
    sent: u64,
    in_flight: u64,
}

impl Detour {
    pub fn credit(&mut self, bytes: u64) {
        self.in_flight = self.in_flight.saturating_sub(bytes);
    }

    /// Hands the relay what the window has room for, and says whether there was any.
    pub fn pump(&mut self, mut send: impl FnMut(Parcel)) -> bool {
        let mut moved = false;
        while let Some(parcel) = self.waiting.front().filter(|_| self.in_flight < WINDOW) {
            let (whole, begin) = (parcel.frame, self.sent);
            let end = whole.bytes.min(begin + PIECE_BYTES);
            let signal = if end == whole.bytes { whole.signal } else { NO_SIGNAL };
            let frame = Frame { offset: whole.offset + begin, bytes: end - begin, signal, ..whole };
            let payload = Payload::Owned(parcel.bytes()[begin as usize..end as usize].into());
            send(Parcel { frame, payload });
            (self.in_flight, self.sent, moved) = (self.in_flight + cost(&frame), end, true);
            if end == whole.bytes {
                self.waiting.pop_front();
                self.sent = 0;
            }
        }
        moved
    }
}
