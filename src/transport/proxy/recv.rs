//! What the receive thread does with a frame: it checks the header, and then writes the frame to an
//! inbox or hands it to the send thread.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::state::ProxyState;
use crate::memory::Parts;
use crate::protocol::abi::CONTROL;
use crate::transport::frame::{Destination, Frame, Header, Kind, NO_SIGNAL, Payload, Sink};
use crate::transport::relay;

/// The sink of every link's decoder. Call `ring_doorbells` after a batch of frames.
pub(crate) struct FrameHandler {
    pub state: Arc<ProxyState>,
    /// For each source, the relayed bytes that have arrived and are not yet credited to it.
    unreturned_credits: Vec<u64>,
    /// A signal has been stored since the doorbells were last rung.
    signalled: bool,
}

/// The address of the word at offset `signal` of a signal pad, if it is in bounds and aligned.
pub(crate) fn signal_address(parts: &Parts, signal: u32) -> Option<u64> {
    parts.inbox[CONTROL].address_of(signal.into(), 8).filter(|address| address % 8 == 0)
}

/// # Safety
/// `address` is from [`signal_address`], and its memory is mapped.
pub(crate) unsafe fn store_signal(address: u64, value: u64) {
    // SAFETY: it is aligned, and kernels read it atomically.
    let word =
        unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address as usize)) };
    word.store(value, SeqCst); // pairs with the kernels' `read_signal`
}

impl FrameHandler {
    pub fn new(state: Arc<ProxyState>) -> Self {
        Self { unreturned_credits: vec![0; state.peer_routes.len()], state, signalled: false }
    }

    /// Wakes the kernels of the host back end that may be waiting for the signals stored.
    pub fn ring_doorbells(&mut self) {
        if std::mem::take(&mut self.signalled) {
            let ProxyState { status, readers, .. } = &*self.state;
            [status].into_iter().chain(readers).for_each(|page| page.get().doorbell.ring());
        }
    }

    fn write(&mut self, header: Header) {
        let (source, route) =
            (usize::from(header.source), &self.state.peer_routes[usize::from(header.source)]);
        if let Some(address) =
            route.parts.as_ref().and_then(|parts| signal_address(parts, header.signal))
        {
            // SAFETY: the address is from `signal_address`, and `state` keeps the segment mapped.
            unsafe { store_signal(address, header.value) };
            route.waker.iter().for_each(|waker| waker.after_signal(header.signal));
            self.signalled = true;
        }
        if route.hop != source {
            self.unreturned_credits[source] += relay::cost(&header);
            if self.unreturned_credits[source] >= relay::MAX_INFLIGHT_BYTES / 4 {
                let value = std::mem::take(&mut self.unreturned_credits[source]);
                let credit =
                    Header { value, ..Header::control(Kind::Credit, self.state.rank, source) };
                self.state.hand_to_sender(Frame::empty(credit));
            }
        }
    }
}

// SAFETY: an address lies within the source's own part of an inbox in host memory, which the proxy
// keeps mapped. A source's frames are accepted from one neighbour, so only one decoder writes
// there. In the MoE's pools, the kernels' protocol gives each source bytes of its own.
unsafe impl Sink for FrameHandler {
    fn destination(&self, neighbour: usize, header: &Header) -> Option<Destination> {
        let (source, target) = (usize::from(header.source), usize::from(header.target));
        if header.kind != Kind::Write && header.bytes != 0 {
            return None;
        }
        if target != self.state.rank {
            let expected =
                self.state.relays.contains(&(source, target)) && header.bytes <= relay::CHUNK_BYTES;
            return expected.then(|| Destination::Owned(vec![0; header.bytes as usize]));
        }
        let route =
            self.state.peer_routes.get(source).filter(|route| route.last_hop == Some(neighbour))?;
        let parts = route.parts.as_ref()?;
        if header.signal != NO_SIGNAL {
            signal_address(parts, header.signal)?;
        }
        if header.bytes == 0 {
            return Some(Destination::Owned(Vec::new()));
        }
        let region = Some(usize::from(header.region))
            .filter(|&region| region != CONTROL && !parts.gpudirect)?;
        let address = parts.inbox.get(region)?.address_of(header.offset, header.bytes)?;
        Some(Destination::Inbox(address as usize))
    }

    fn complete(&mut self, header: Header, destination: Destination) {
        let (rank, source) = (self.state.rank, usize::from(header.source));
        match (header.kind, destination) {
            (_, Destination::Owned(bytes)) if usize::from(header.target) != rank => {
                self.state.hand_to_sender(Frame { header, payload: Payload::Owned(bytes) });
            }
            (Kind::Write, _) => self.write(header),
            (Kind::Flush, _) => {
                let answer =
                    Header { value: header.value, ..Header::control(Kind::Flushed, rank, source) };
                self.state.hand_to_sender(Frame::empty(answer));
            }
            (Kind::Close, _) => self.state.shared.closing_peers.insert(source),
            (Kind::Await, _) => {}
            (Kind::Credit | Kind::Flushed, _) => self.state.hand_to_sender(Frame::empty(header)),
        }
    }
}
