//! What crosses a network link: a stream of frames, each a header of 32 bytes and a payload.

pub(super) const HEADER_BYTES: usize = 32;
pub(super) const NO_SIGNAL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Put the payload at `offset` of the source's part of `region`, and then `value` at `signal`.
    Write,
    /// `value` more bytes may be sent through relays.
    Credit,
    /// Asks for a `Flushed` with the same `value`, which shows that all earlier frames have landed.
    Flush,
    Flushed,
    /// The source needs nothing more, and its links may close.
    Farewell,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub source: u8,
    pub target: u8,
    pub region: u8,
    pub signal: u32,
    pub offset: u64,
    /// Of the payload.
    pub bytes: u64,
    pub value: u64,
}

impl Frame {
    /// One with no payload and no signal.
    pub fn notice(kind: Kind, source: usize, target: usize) -> Self {
        let (source, target) = (source as u8, target as u8);
        Self { kind, source, target, region: 0, signal: NO_SIGNAL, offset: 0, bytes: 0, value: 0 }
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        header[..4].copy_from_slice(&[self.kind as u8, self.source, self.target, self.region]);
        header[4..8].copy_from_slice(&self.signal.to_le_bytes());
        for (place, word) in header[8..].chunks_mut(8).zip([self.offset, self.bytes, self.value]) {
            place.copy_from_slice(&word.to_le_bytes());
        }
        header
    }

    fn decode(header: &[u8; HEADER_BYTES]) -> Option<Self> {
        use Kind::{Credit, Farewell, Flush, Flushed, Write};
        let word = |at: usize| header[at..].first_chunk().copied().map(u64::from_le_bytes);
        Some(Self {
            kind: *[Write, Credit, Flush, Flushed, Farewell].get(usize::from(header[0]))?,
            source: header[1],
            target: header[2],
            region: header[3],
            signal: (word(0)? >> 32) as u32,
            offset: word(8)?,
            bytes: word(16)?,
            value: word(24)?,
        })
    }
}

pub(crate) enum Payload {
    /// At this address in staging, which stays as it is until the peer has answered.
    Staged(u64),
    Owned(Vec<u8>),
}

pub(crate) struct Parcel {
    pub frame: Frame,
    pub payload: Payload,
}

impl Parcel {
    pub fn bare(frame: Frame) -> Self {
        Self { frame, payload: Payload::Owned(Vec::new()) }
    }

    /// Only for staging in host memory, which is all that TCP, relays and shared memory get.
    pub fn bytes(&self) -> &[u8] {
        match &self.payload {
            Payload::Owned(bytes) => bytes,
            // SAFETY: the sender has checked the bounds, and the proxy's threads keep the memory.
            // The protocol keeps kernels from writing there.
            Payload::Staged(address) => unsafe {
                let start = std::ptr::with_exposed_provenance(*address as usize);
                std::slice::from_raw_parts(start, self.frame.bytes as usize)
            },
        }
    }
}

/// Where a payload goes.
pub(super) enum Destination {
    /// An address with room for all of it, which only this decoder writes meanwhile.
    EpochMemory(usize),
    Held(Vec<u8>),
}

/// # Safety
/// `admit` keeps the promise of [`Destination::EpochMemory`].
pub(super) unsafe trait Sink {
    /// Checks a header that came from `neighbour`, before any of its payload is read.
    fn admit(&self, neighbour: usize, frame: &Frame) -> Option<Destination>;

    fn complete(&mut self, frame: Frame, destination: Destination);
}

/// The stream cannot go on.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a frame is malformed or out of bounds")]
pub(super) struct BadFrame;

/// Reads frames from bytes that arrive in any pieces.
pub(super) struct Decoder {
    neighbour: usize,
    header: [u8; HEADER_BYTES],
    /// Of the header, or of the payload if there is a body.
    filled: usize,
    body: Option<(Frame, Destination)>,
}

impl Decoder {
    pub fn new(neighbour: usize) -> Self {
        Self { neighbour, header: [0; _], filled: 0, body: None }
    }

    pub fn feed(&mut self, mut bytes: &[u8], sink: &mut impl Sink) -> Result<(), BadFrame> {
        while !bytes.is_empty() {
            let room = self.room();
            let (now, later) = bytes.split_at(room.len().min(bytes.len()));
            room[..now.len()].copy_from_slice(now);
            self.advance(now.len(), sink)?;
            bytes = later;
        }
        Ok(())
    }

    /// Where the next bytes belong. It is never empty.
    pub fn room(&mut self) -> &mut [u8] {
        let whole = match &mut self.body {
            None => &mut self.header[..],
            Some((_, Destination::Held(bytes))) => bytes,
            // SAFETY: the sink's promise.
            Some((frame, Destination::EpochMemory(address))) => unsafe {
                let start = std::ptr::with_exposed_provenance_mut(*address);
                std::slice::from_raw_parts_mut(start, frame.bytes as usize)
            },
        };
        &mut whole[self.filled..]
    }

    /// This much of the room has been filled.
    pub fn advance(&mut self, count: usize, sink: &mut impl Sink) -> Result<(), BadFrame> {
        self.filled += count;
        if self.body.is_none() && self.filled == HEADER_BYTES {
            self.filled = 0;
            let frame = Frame::decode(&self.header).ok_or(BadFrame)?;
            self.body = Some((frame, sink.admit(self.neighbour, &frame).ok_or(BadFrame)?));
        }
        if let Some((frame, to)) = self.body.take_if(|(frame, _)| frame.bytes == self.filled as u64)
        {
            self.filled = 0;
            sink.complete(frame, to);
        }
        Ok(())
    }
}
