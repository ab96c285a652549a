//! The wire format of a link: a stream of frames, each a header of 32 bytes and a payload.

pub(super) const HEADER_BYTES: usize = 32;
/// `Header::signal` of a frame that stores no signal.
pub(super) const NO_SIGNAL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Put the payload at `offset` of the source's inbox in `region`, and then store `value` at the
    /// offset `signal` of the source's signal pad.
    Write,
    /// `value` more bytes may be sent through relays.
    Credit,
    /// Asks for a `Flushed` with the same `value`, which shows that all earlier frames have
    /// arrived.
    Flush,
    Flushed,
    /// The source needs nothing more, and its links may close.
    Close,
    /// Over TCP: the frames after this one wait until data stream `region` has delivered `value`.
    Await,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    pub source: u16,
    pub target: u16,
    pub region: u8,
    pub signal: u32,
    pub offset: u64,
    /// The length of the payload.
    pub bytes: u64,
    pub value: u64,
}

impl Header {
    /// A header with no payload and no signal.
    pub fn control(kind: Kind, source: usize, target: usize) -> Self {
        let (source, target) = (source as u16, target as u16);
        Self { kind, source, target, region: 0, signal: NO_SIGNAL, offset: 0, bytes: 0, value: 0 }
    }

    /// The first word has four bits each of the kind and the region, and twelve of each rank.
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut encoded = [0; HEADER_BYTES];
        let ranks = u32::from(self.source) | u32::from(self.target) << 12;
        let first = self.kind as u32 | u32::from(self.region) << 4 | ranks << 8;
        encoded[..4].copy_from_slice(&first.to_le_bytes());
        encoded[4..8].copy_from_slice(&self.signal.to_le_bytes());
        for (field, word) in encoded[8..].chunks_mut(8).zip([self.offset, self.bytes, self.value]) {
            field.copy_from_slice(&word.to_le_bytes());
        }
        encoded
    }

    fn decode(encoded: &[u8; HEADER_BYTES]) -> Option<Self> {
        use Kind::{Await, Close, Credit, Flush, Flushed, Write};
        let word = |at: usize| encoded[at..].first_chunk().copied().map(u64::from_le_bytes);
        Some(Self {
            kind: *[Write, Credit, Flush, Flushed, Close, Await]
                .get(usize::from(encoded[0] & 15))?,
            source: (word(0)? >> 8 & 0xfff) as u16,
            target: (word(0)? >> 20 & 0xfff) as u16,
            region: encoded[0] >> 4,
            signal: (word(0)? >> 32) as u32,
            offset: word(8)?,
            bytes: word(16)?,
            value: word(24)?,
        })
    }
}

pub(crate) enum Payload {
    /// The address of the payload in staging, which stays unchanged until the peer has answered.
    Staged(u64),
    Owned(Vec<u8>),
}

pub(crate) struct Frame {
    pub header: Header,
    pub payload: Payload,
}

impl Frame {
    pub fn empty(header: Header) -> Self {
        Self { header, payload: Payload::Owned(Vec::new()) }
    }

    /// The payload. A staged one must be in host memory, as it always is for TCP, relays and shared
    /// memory.
    pub fn bytes(&self) -> &[u8] {
        match &self.payload {
            Payload::Owned(bytes) => bytes,
            // SAFETY: the send thread has checked the bounds, and the proxy keeps the memory
            // mapped. The protocol keeps kernels from writing there.
            Payload::Staged(address) => unsafe {
                let start = std::ptr::with_exposed_provenance(*address as usize);
                std::slice::from_raw_parts(start, self.header.bytes as usize)
            },
        }
    }
}

/// Where a payload goes.
pub(super) enum Destination {
    /// An address with space for the whole payload, which only this decoder writes meanwhile.
    Inbox(usize),
    Owned(Vec<u8>),
}

/// Takes the frames that a [`Decoder`] reads.
///
/// # Safety
/// An address that `destination` returns must be as [`Destination::Inbox`] describes.
pub(super) unsafe trait Sink {
    /// Checks a header that came from `neighbour`, before any of its payload is read. `None`
    /// rejects the frame, which ends the stream.
    fn destination(&self, neighbour: usize, header: &Header) -> Option<Destination>;

    /// Acts on a frame whose whole payload is at its destination.
    fn complete(&mut self, header: Header, destination: Destination);
}

/// A rejected frame. Nothing after it in the stream can be decoded.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a frame is malformed or out of bounds")]
pub(super) struct BadFrame;

/// Decodes one link's frames from bytes that arrive in pieces of any size.
///
/// Either pass the bytes to `feed`, or avoid that copy: read them into `unfilled`, and then call
/// `advance`.
pub(super) struct Decoder {
    neighbour: usize,
    encoded: [u8; HEADER_BYTES],
    /// The bytes received of the header, or of the payload once `body` is set.
    filled: usize,
    body: Option<(Header, Destination)>,
}

impl Decoder {
    pub fn new(neighbour: usize) -> Self {
        Self { neighbour, encoded: [0; _], filled: 0, body: None }
    }

    pub fn feed(&mut self, mut bytes: &[u8], sink: &mut impl Sink) -> Result<(), BadFrame> {
        while !bytes.is_empty() {
            let unfilled = self.unfilled();
            let (now, later) = bytes.split_at(unfilled.len().min(bytes.len()));
            unfilled[..now.len()].copy_from_slice(now);
            self.advance(now.len(), sink)?;
            bytes = later;
        }
        Ok(())
    }

    /// Where the next bytes belong. It is never empty.
    pub fn unfilled(&mut self) -> &mut [u8] {
        let whole = match &mut self.body {
            None => &mut self.encoded[..],
            Some((_, Destination::Owned(bytes))) => bytes,
            // SAFETY: `Sink` guarantees that the payload fits there, and that nothing else writes
            // it.
            Some((header, Destination::Inbox(address))) => unsafe {
                let start = std::ptr::with_exposed_provenance_mut(*address);
                std::slice::from_raw_parts_mut(start, header.bytes as usize)
            },
        };
        &mut whole[self.filled..]
    }

    /// Records that the first `count` bytes of `unfilled` have been written.
    pub fn advance(&mut self, count: usize, sink: &mut impl Sink) -> Result<(), BadFrame> {
        self.filled += count;
        if self.body.is_none() && self.filled == HEADER_BYTES {
            self.filled = 0;
            let header = Header::decode(&self.encoded).ok_or(BadFrame)?;
            self.body = Some((header, sink.destination(self.neighbour, &header).ok_or(BadFrame)?));
        }
        if let Some((header, to)) =
            self.body.take_if(|(header, _)| header.bytes == self.filled as u64)
        {
            self.filled = 0;
            sink.complete(header, to);
        }
        Ok(())
    }
}
