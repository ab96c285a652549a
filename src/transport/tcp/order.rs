//! Keeps the frames of a link's main stream behind the payloads that were striped before them.
//!
//! A payload may overtake earlier frames: it lands in an inbox that the receiver is not reading, and
//! its staging does not change while it is on the way.

use std::collections::VecDeque;

use rustix_futex_sync::Mutex;

use crate::transport::frame::{Destination, Header, Kind, NO_SIGNAL, Sink};
use crate::transport::proxy::FrameHandler;

/// What the threads that read one link share.
pub(super) struct Order {
    num_data_streams: usize,
    state: Mutex<State>,
}

struct State {
    /// How many frames each data stream has delivered.
    arrived: Vec<u64>,
    /// The frames of the main stream that are not yet acted on. The first is a `Kind::Await`.
    held: VecDeque<(Header, Destination)>,
}

impl Order {
    pub fn new(num_data_streams: usize) -> Self {
        let state = State { arrived: vec![0; num_data_streams], held: VecDeque::new() };
        Self { num_data_streams, state: Mutex::new(state) }
    }
}

/// The sink of one of a link's streams. The thread that ends a wait acts on the frames behind it.
pub(super) struct InOrder<'a> {
    pub handler: &'a mut FrameHandler,
    pub order: &'a Order,
    /// `None` for the main stream.
    pub stream: Option<usize>,
}

// SAFETY: the addresses are the handler's. Two streams write one place only for a peer that breaks
// the protocol, and then within that peer's own inbox, which no reference covers for longer.
unsafe impl Sink for InOrder<'_> {
    fn destination(&self, neighbour: usize, header: &Header) -> Option<Destination> {
        let is_payload = header.kind == Kind::Write && header.signal == NO_SIGNAL;
        match (self.stream, header.kind) {
            (Some(_), _) if !is_payload => None,
            (None, Kind::Await) => {
                let is_valid =
                    usize::from(header.region) < self.order.num_data_streams && header.bytes == 0;
                is_valid.then(|| Destination::Owned(Vec::new()))
            }
            _ => self.handler.destination(neighbour, header),
        }
    }

    fn complete(&mut self, header: Header, destination: Destination) {
        let State { arrived, held } = &mut *self.order.state.lock();
        match self.stream {
            Some(stream) => arrived[stream] += 1,
            None => held.push_back((header, destination)),
        }
        let is_ready = |(header, _): &(Header, _)| {
            header.kind != Kind::Await || arrived[usize::from(header.region)] >= header.value
        };
        while held.front().is_some_and(is_ready)
            && let Some((header, destination)) = held.pop_front()
        {
            self.handler.complete(header, destination);
        }
    }
}
