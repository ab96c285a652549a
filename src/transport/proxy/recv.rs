//! Where frames end: each is checked, and then written to an inbox or handed to the sender.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::state::ProxyState;
use crate::memory::Parts;
use crate::protocol::abi::CONTROL;
use crate::transport::frame::{Destination, Frame, Kind, NO_SIGNAL, Parcel, Payload, Sink};
use crate::transport::relay;

pub(crate) struct Landing {
    pub board: Arc<ProxyState>,
    /// By source: relayed bytes that have landed, and that it has not been told of.
    owed: Vec<u64>,
    signalled: bool,
}

/// The address of a mailbox word.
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

impl Landing {
    pub fn new(board: Arc<ProxyState>) -> Self {
        Self { owed: vec![0; board.ways.len()], board, signalled: false }
    }

    /// Wakes the host kernels that may wait for what has landed.
    pub fn announce(&mut self) {
        if std::mem::take(&mut self.signalled) {
            let ProxyState { status, readers, .. } = &*self.board;
            [status].into_iter().chain(readers).for_each(|page| page.get().doorbell.ring());
        }
    }

    fn write(&mut self, frame: Frame) {
        let (source, way) =
            (usize::from(frame.source), &self.board.ways[usize::from(frame.source)]);
        if let Some(address) =
            way.parts.as_ref().and_then(|parts| signal_address(parts, frame.signal))
        {
            // SAFETY: the board keeps the segment.
            unsafe { store_signal(address, frame.value) };
            self.signalled = true;
        }
        if way.hop != source {
            self.owed[source] += relay::cost(&frame);
            if self.owed[source] >= relay::WINDOW / 4 {
                let value = std::mem::take(&mut self.owed[source]);
                let credit =
                    Frame { value, ..Frame::notice(Kind::Credit, self.board.rank, source) };
                self.board.tell_sender(Parcel::bare(credit));
            }
        }
    }
}

// SAFETY: an address lies within the source's own part of an inbox in host memory, which the
// proxy's threads keep mapped. The source has one way here, and so one decoder.
unsafe impl Sink for Landing {
    fn admit(&self, neighbour: usize, frame: &Frame) -> Option<Destination> {
        let (source, target) = (usize::from(frame.source), usize::from(frame.target));
        if frame.kind != Kind::Write && frame.bytes != 0 {
            return None;
        }
        if target != self.board.rank {
            let expected =
                self.board.relays.contains(&(source, target)) && frame.bytes <= relay::PIECE_BYTES;
            return expected.then(|| Destination::Held(vec![0; frame.bytes as usize]));
        }
        let way = self.board.ways.get(source).filter(|way| way.last_hop == Some(neighbour))?;
        let parts = way.parts.as_ref()?;
        if frame.signal != NO_SIGNAL {
            signal_address(parts, frame.signal)?;
        }
        if frame.bytes == 0 {
            return Some(Destination::Held(Vec::new()));
        }
        let region = Some(usize::from(frame.region))
            .filter(|&region| region != CONTROL && !parts.gpudirect)?;
        let address = parts.inbox.get(region)?.address_of(frame.offset, frame.bytes)?;
        Some(Destination::EpochMemory(address as usize))
    }

    fn complete(&mut self, frame: Frame, destination: Destination) {
        let (rank, source) = (self.board.rank, usize::from(frame.source));
        match (frame.kind, destination) {
            (_, Destination::Held(bytes)) if usize::from(frame.target) != rank => {
                self.board.tell_sender(Parcel { frame, payload: Payload::Owned(bytes) });
            }
            (Kind::Write, _) => self.write(frame),
            (Kind::Flush, _) => {
                let answer =
                    Frame { value: frame.value, ..Frame::notice(Kind::Flushed, rank, source) };
                self.board.tell_sender(Parcel::bare(answer));
            }
            (Kind::Farewell, _) => drop(self.board.shared.departed.fetch_or(1 << source, Release)),
            (Kind::Credit | Kind::Flushed, _) => self.board.tell_sender(Parcel::bare(frame)),
        }
    }
}
