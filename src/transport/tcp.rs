//! Links over TCP. Payloads go straight from staging to the socket, and large ones straight from
//! the socket to their inbox.

use std::collections::VecDeque;
use std::io::IoSlice;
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
use crate::protocol::abi::MAX_RANKS;

/// The most that one system call moves, so that the links take turns.
const MAX_CALL_BYTES: usize = 1 << 20;
const MAX_CALL_FRAMES: usize = 256;
/// The size of the buffer into which short frames are read, many at a time, and then copied.
const BATCH_BYTES: usize = 128 << 10;

/// A connection for each direction. Linux locks a socket while it copies, so on a single one the
/// proxy's two threads would take turns.
pub(crate) struct Pair {
    pub peer: usize,
    pub outgoing: CloseOnFork,
    pub incoming: CloseOnFork,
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
    for Pair { peer, outgoing, incoming } in pairs {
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
            _reverse: socket.clone(),
        });
        links.senders[peer] =
            Some(Box::new(TcpSender { socket, pending: VecDeque::new(), sent: 0 }));
    }
    if !names.is_empty() {
        links.receivers.push(Box::new(receiver));
    }
    Ok(names)
}

struct TcpSender {
    socket: Arc<CloseOnFork>,
    pending: VecDeque<([u8; HEADER_BYTES], Frame)>,
    /// The bytes already sent of the first pending frame, its header included.
    sent: usize,
}

impl LinkSender for TcpSender {
    fn push(&mut self, frame: Frame) {
        self.pending.push_back((frame.header.encode(), frame));
    }

    fn progress(&mut self) -> Result<bool, String> {
        let mut slices = [IoSlice::new(&[]); 2 * MAX_CALL_FRAMES];
        let (mut count, mut skip, mut budget) = (0, self.sent, MAX_CALL_BYTES);
        let frames = self.pending.iter().take(MAX_CALL_FRAMES);
        for piece in frames.flat_map(|(encoded, frame)| [encoded, frame.bytes()]) {
            let wanted = piece.get(skip..).unwrap_or_default();
            let wanted = &wanted[..wanted.len().min(budget)];
            (skip, budget) = (skip.saturating_sub(piece.len()), budget - wanted.len());
            slices[count] = IoSlice::new(wanted);
            count += usize::from(!wanted.is_empty());
        }
        if count == 0 {
            return Ok(false);
        }
        let (flags, control) =
            (SendFlags::NOSIGNAL | SendFlags::DONTWAIT, &mut SendAncillaryBuffer::default());
        match rustix::net::sendmsg(&*self.socket, &slices[..count], control, flags) {
            Ok(sent) => self.sent += sent,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(errno) => return Err(errno.to_string()),
        }
        while let Some((_, frame)) = self.pending.front()
            && let Some(rest) = self.sent.checked_sub(HEADER_BYTES + frame.header.bytes as usize)
        {
            self.sent = rest;
            self.pending.pop_front();
        }
        Ok(true)
    }

    fn backlog(&self) -> usize {
        self.pending.len()
    }
}

struct Stream {
    socket: CloseOnFork,
    decoder: Decoder,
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

fn read(
    socket: &CloseOnFork,
    decoder: &mut Decoder,
    batch: &mut [u8],
    handler: &mut FrameHandler,
) -> Result<(), String> {
    let unfilled = decoder.unfilled();
    let in_place = unfilled.len() >= BATCH_BYTES / 4;
    let into = if in_place {
        unfilled.chunks_mut(MAX_CALL_BYTES).next().unwrap_or_default()
    } else {
        &mut *batch
    };
    match rustix::net::recv(socket, into, RecvFlags::DONTWAIT) {
        Ok((0, _)) => Err("the connection closed".into()),
        Ok((count, _)) if in_place => {
            decoder.advance(count, handler).map_err(|bad| bad.to_string())
        }
        Ok((count, _)) => decoder.feed(&batch[..count], handler).map_err(|bad| bad.to_string()),
        Err(Errno::AGAIN | Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.to_string()),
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
            if let Some(Stream { socket, decoder, .. }) = &mut self.streams[peer]
                && let Err(cause) = read(socket, decoder, &mut self.batch, handler)
            {
                let _ = epoll::delete(&self.events, &*socket);
                self.streams[peer] = None;
                handler.state.fail_link(peer, cause);
            }
            handler.ring_doorbells();
        }
        !ready.is_empty()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }
}
