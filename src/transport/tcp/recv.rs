//! The receiving ends of TCP streams. Without encryption, large payloads go straight from the socket
//! to their inbox.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::order::{InOrder, Order};
use super::pair::{CALL_RECORDS, MAX_CALL_BYTES, Pair};
use super::send::TcpSender;
use crate::base::{CloseOnFork, ErrorContext, Result};
use crate::bootstrap::cipher::{Cipher, MAX_RECORD, record_bytes};
use crate::transport::frame::{Decoder, Sink};
use crate::transport::link::LinkReceiver;
use crate::transport::proxy::FrameHandler;

/// The size of the buffer into which short frames are read, many at a time, and then copied.
const BATCH_BYTES: usize = 128 << 10;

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
    /// If the link has data streams: its order, and this stream's number among them, if it is one.
    order: Option<(Arc<Order>, Option<usize>)>,
    /// Keeps the outgoing connection open after the send thread ends, so that the peer sees no
    /// broken link while this rank still reads.
    _reverse: Arc<CloseOnFork>,
}

/// Reads one stream of each link.
pub(super) struct TcpReceiver {
    events: OwnedFd,
    /// Indexed by peer. `None` where there is no link, or it has failed.
    streams: Vec<Option<Stream>>,
    batch: Vec<u8>,
}

impl TcpReceiver {
    pub fn new(num_ranks: usize) -> Result<Self> {
        Ok(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC).context("create an epoll")?,
            streams: (0..num_ranks).map(|_| None).collect(),
            batch: vec![0; BATCH_BYTES],
        })
    }

    /// Takes the incoming connection of a pair, and returns the sender for the outgoing one.
    pub fn add(
        &mut self,
        Pair { peer, outgoing: (outgoing, sealer), incoming: (socket, opener) }: Pair,
        order: Option<(Arc<Order>, Option<usize>)>,
    ) -> Result<TcpSender> {
        let tag = epoll::EventData::new_u64(peer as u64);
        epoll::add(&self.events, &socket, tag, epoll::EventFlags::IN).context("watch a socket")?;
        let (outgoing, decoder) = (Arc::new(outgoing), Decoder::new(peer));
        let records = opener.map(|cipher| Records {
            cipher,
            bytes: vec![0; CALL_RECORDS * MAX_RECORD],
            filled: 0,
        });
        self.streams[peer] =
            Some(Stream { socket, decoder, records, order, _reverse: outgoing.clone() });
        Ok(TcpSender::new(outgoing, sealer))
    }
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
    handler: &mut impl Sink,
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
        match self.order.clone() {
            None => self.read_into(batch, handler),
            Some((order, stream)) => {
                self.read_into(batch, &mut InOrder { handler, order: &order, stream })
            }
        }
    }

    fn read_into(&mut self, batch: &mut [u8], handler: &mut impl Sink) -> io::Result<()> {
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
        let mut events = [MaybeUninit::uninit(); 64];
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
