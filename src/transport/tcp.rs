//! Links over TCP. Without encryption, payloads go straight from staging to the socket, and large
//! ones straight from the socket to their inbox.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};

use super::frame::{Decoder, Frame, HEADER_BYTES};
use super::link::{LinkReceiver, LinkSender, Links};
use super::proxy::FrameHandler;
use crate::base::{CloseOnFork, ErrorContext, Result};
use crate::bootstrap::cipher::{Cipher, MAX_PLAINTEXT, MAX_RECORD, record_bytes};
use crate::protocol::abi::MAX_RANKS;

/// The most that one system call moves, so that the links take turns.
const MAX_CALL_BYTES: usize = 1 << 20;
const MAX_CALL_FRAMES: usize = 256;
/// The size of the buffer into which short frames are read, many at a time, and then copied.
const BATCH_BYTES: usize = 128 << 10;
/// How many records one system call moves. They stay in a core's cache meanwhile.
const CALL_RECORDS: usize = 4;

/// A connection for each direction. Linux locks a socket while it copies, so on a single one the
/// proxy's two threads would take turns.
pub(crate) struct Pair {
    pub peer: usize,
    pub outgoing: (CloseOnFork, Option<Cipher>),
    pub incoming: (CloseOnFork, Option<Cipher>),
}

/// Adds a link over each pair to `links`, and returns each link's peer and name.
pub(crate) fn attach(pairs: Vec<Pair>, links: &mut Links) -> Result<Vec<(usize, String)>> {
    let events = epoll::create(epoll::CreateFlags::CLOEXEC).context("create an epoll")?;
    let mut receiver = TcpReceiver {
        events,
        streams: links.senders.iter().map(|_| None).collect(),
        batch: vec![0; BATCH_BYTES],
    };
    let mut names = Vec::new();
    for Pair { peer, outgoing: (outgoing, sealer), incoming: (incoming, opener) } in pairs {
        let ends = [
            rustix::net::getsockname(&outgoing),
            rustix::net::getpeername(&outgoing).and_then(|end| end.ok_or(Errno::NOTCONN)),
        ];
        let [ours, theirs] = ends.map(|end| {
            end.and_then(SocketAddr::try_from)
                .map(|end| end.ip().to_canonical())
                .context("examine a socket")
        });
        let (ours, theirs) = (ours?, theirs?);
        names.push((peer, format!("{ours} to {theirs}")));
        let tag = epoll::EventData::new_u64(peer as u64);
        epoll::add(&receiver.events, &incoming, tag, epoll::EventFlags::IN)
            .context("watch a socket")?;
        let socket = Arc::new(outgoing);
        receiver.streams[peer] = Some(Stream {
            socket: incoming,
            decoder: Decoder::new(peer),
            records: opener.map(|cipher| Records {
                cipher,
                bytes: vec![0; CALL_RECORDS * MAX_RECORD],
                filled: 0,
            }),
            _reverse: socket.clone(),
        });
        let (pending, joined) = Default::default();
        links.senders[peer] = Some(Box::new(TcpSender { socket, cipher: sealer, pending, joined }));
    }
    if !names.is_empty() {
        links.receivers.push(Box::new(receiver));
    }
    Ok(names)
}

/// The frames that a link has yet to send.
#[derive(Default)]
struct Pending {
    frames: VecDeque<([u8; HEADER_BYTES], Frame)>,
    /// The bytes already sent of the first frame, its header included.
    sent: usize,
}

impl Pending {
    /// The next bytes, up to `budget`, in pieces that are not empty.
    fn pieces(&self, mut budget: usize) -> impl Iterator<Item = &[u8]> {
        let (mut skip, frames) = (self.sent, self.frames.iter().take(MAX_CALL_FRAMES));
        let unsent =
            frames.flat_map(|(encoded, frame)| [encoded, frame.bytes()]).map_while(move |piece| {
                let wanted = piece.get(skip..).unwrap_or_default();
                let wanted = (budget > 0).then(|| &wanted[..wanted.len().min(budget)])?;
                (skip, budget) = (skip.saturating_sub(piece.len()), budget - wanted.len());
                Some(wanted)
            });
        unsent.filter(|piece| !piece.is_empty())
    }

    fn advance(&mut self, bytes: usize) {
        self.sent += bytes;
        while let Some((_, frame)) = self.frames.front()
            && let Some(rest) = self.sent.checked_sub(HEADER_BYTES + frame.header.bytes as usize)
        {
            self.sent = rest;
            self.frames.pop_front();
        }
    }

    fn send_plain(&mut self, socket: &CloseOnFork) -> io::Result<bool> {
        let mut slices = [IoSlice::new(&[]); 2 * MAX_CALL_FRAMES];
        let places = slices.iter_mut().zip(self.pieces(MAX_CALL_BYTES));
        let count = places.map(|(place, piece)| *place = IoSlice::new(piece)).count();
        if count == 0 {
            return Ok(false);
        }
        let (flags, control) =
            (SendFlags::NOSIGNAL | SendFlags::DONTWAIT, &mut SendAncillaryBuffer::default());
        match rustix::net::sendmsg(socket, &slices[..count], control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            sent => Ok(sent.map(|bytes| self.advance(bytes)).map(|()| true)?),
        }
    }

    /// Makes one record of the next bytes. Small pieces are first joined in `joined`.
    fn seal(&mut self, cipher: &mut Cipher, joined: &mut Vec<u8>) -> io::Result<()> {
        let whole = self.pieces(MAX_PLAINTEXT).next().filter(|it| it.len() == MAX_PLAINTEXT);
        let plaintext = whole.unwrap_or_else(|| {
            joined.clear();
            self.pieces(MAX_PLAINTEXT).for_each(|piece| joined.extend_from_slice(piece));
            joined
        });
        let bytes = plaintext.len();
        cipher.seal(plaintext).map(|()| self.advance(bytes))
    }
}

struct TcpSender {
    socket: Arc<CloseOnFork>,
    cipher: Option<Cipher>,
    pending: Pending,
    joined: Vec<u8>,
}

impl TcpSender {
    fn send(&mut self) -> io::Result<bool> {
        let Some(cipher) = &mut self.cipher else {
            return self.pending.send_plain(&self.socket);
        };
        if cipher.unsent_bytes() == 0 {
            for _ in 0..CALL_RECORDS {
                if !self.pending.frames.is_empty() {
                    self.pending.seal(cipher, &mut self.joined)?;
                }
            }
        }
        cipher.flush(&*self.socket)
    }
}

impl LinkSender for TcpSender {
    fn push(&mut self, frame: Frame) {
        self.pending.frames.push_back((frame.header.encode(), frame));
    }

    fn progress(&mut self) -> Result<bool, String> {
        self.send().map_err(|error| error.to_string())
    }

    fn backlog(&self) -> usize {
        let has_records = self.cipher.as_ref().is_some_and(|cipher| cipher.unsent_bytes() > 0);
        self.pending.frames.len() + usize::from(has_records)
    }
}

/// What has arrived on an encrypted connection, and is not yet a whole record.
struct Records {
    cipher: Cipher,
    bytes: Vec<u8>,
    filled: usize,
}

struct Stream {
    socket: CloseOnFork,
    decoder: Decoder,
    records: Option<Records>,
    /// Keeps the outgoing connection open after the send thread ends, so that the peer sees no
    /// broken link while this rank still reads.
    _reverse: Arc<CloseOnFork>,
}

struct TcpReceiver {
    events: OwnedFd,
    /// Indexed by peer. `None` where there is no link, or it has failed.
    streams: Vec<Option<Stream>>,
    batch: Vec<u8>,
}

/// The number of bytes read, which is 0 if none has arrived.
fn receive(socket: &CloseOnFork, into: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(socket, into, RecvFlags::DONTWAIT) {
        Ok((0, _)) => Err(io::Error::other("the connection closed")),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        received => Ok(received?.0),
    }
}

/// Passes the decoder the bytes that `fill` writes. They go straight to their place if that has
/// room for `least`, and else through `batch`.
fn decode(
    decoder: &mut Decoder,
    (batch, least): (&mut [u8], usize),
    handler: &mut FrameHandler,
    fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> io::Result<()> {
    let unfilled = decoder.unfilled();
    let decoded = if unfilled.len() >= least {
        let count = fill(unfilled.chunks_mut(MAX_CALL_BYTES).next().unwrap_or_default())?;
        decoder.advance(count, handler)
    } else {
        let count = fill(batch)?;
        decoder.feed(&batch[..count], handler)
    };
    decoded.map_err(io::Error::other)
}

impl Stream {
    fn read(&mut self, batch: &mut [u8], handler: &mut FrameHandler) -> io::Result<()> {
        let Self { socket, decoder, records, .. } = self;
        let Some(Records { cipher, bytes, filled }) = records else {
            return decode(decoder, (batch, BATCH_BYTES / 4), handler, |it| receive(socket, it));
        };
        *filled += receive(socket, &mut bytes[*filled..])?;
        let mut rest = &bytes[..*filled];
        while let Some((record, later)) = rest.split_at_checked(record_bytes(rest)) {
            decode(decoder, (batch, record.len()), handler, |room| cipher.open(record, room))?;
            rest = later;
        }
        let used = *filled - rest.len();
        bytes.copy_within(used..*filled, 0);
        *filled -= used;
        Ok(())
    }
}

impl LinkReceiver for TcpReceiver {
    fn poll(&mut self, handler: &mut FrameHandler) -> bool {
        let mut events = [MaybeUninit::uninit(); MAX_RANKS];
        let Ok((ready, _)) = epoll::wait(&self.events, &mut events, Some(&Timespec::default()))
        else {
            return false;
        };
        for peer in ready.iter().map(|event| { event.data }.u64() as usize) {
            if let Some(stream) = &mut self.streams[peer]
                && let Err(cause) = stream.read(&mut self.batch, handler)
            {
                let _ = epoll::delete(&self.events, &stream.socket);
                self.streams[peer] = None;
                handler.state.fail_link(peer, cause.to_string());
            }
            handler.ring_doorbells();
        }
        !ready.is_empty()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }
}
