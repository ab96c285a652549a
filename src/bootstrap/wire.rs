//! Frames over a stream socket: a length, a kind and a payload, with descriptors beside them.

use rustix_futex_sync::Mutex;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cipher::{Cipher, MAX_PLAINTEXT, record_bytes};
use crate::base::{CloseOnFork, Deadline, Error, ErrorContext, Result};

pub(crate) const MAX_PAYLOAD: usize = 16 << 20;
pub(crate) const MAX_DESCRIPTORS: usize = 8;
const DECODE: &str = "read a peer's message";
/// A header is the payload's length (4 bytes), the kind, and the number of descriptors.
const HEADER_BYTES: usize = 6;
const POLL_PERIOD: Duration = Duration::from_millis(50);
/// A host that acknowledges nothing for this long counts as gone. The host of a stopped process
/// still acknowledges.
const TCP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Data,
    /// The payload is an [`Error`].
    Failure,
    // The rest are the control plane's: see `membership/receive.rs`.
    Goodbye,
    Heartbeat,
    GoodbyeRead,
    State,
    Introduction,
    Inventory,
    Inquiry,
    Answer,
    News,
    Notices,
}

impl Kind {
    #[rustfmt::skip]
    const ALL: [Self; 12] = {
        use Kind::*;
        [Data, Failure, Goodbye, Heartbeat, GoodbyeRead, State, Introduction, Inventory, Inquiry,
         Answer, News, Notices]
    };
}

#[derive(Debug)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub payload: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    /// Some of the frame's descriptors are missing, because one end had too many open.
    pub lost_descriptors: bool,
}

impl Frame {
    /// The frame, or the error that it carries.
    pub fn into_data(self) -> Result<Self> {
        match self.kind {
            Kind::Failure => Err(decode::<Error>(&self.payload)?),
            _ => Ok(self),
        }
    }
}

pub(crate) fn encode_frame(kind: Kind, payload: &[u8], num_descriptors: usize) -> Vec<u8> {
    let length = (payload.len() as u32).to_le_bytes();
    [&length[..], &[kind as u8, num_descriptors as u8], payload].concat()
}

pub(crate) fn is_of_kind(encoded_frame: &[u8], kind: Kind) -> bool {
    encoded_frame[size_of::<u32>()] == kind as u8
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    // Our messages have no map with odd keys, and an empty payload would fail to decode.
    serde_json::to_vec(value).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // Going through `Value` compiles one parser, and not one for each type of message.
    decode_value(&serde_json::from_slice(bytes).context(DECODE)?)
}

/// A faster `decode`, for the few types that a large job sends all the time.
pub(crate) fn decode_directly<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).context(DECODE)
}

pub(crate) fn decode_value<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    T::deserialize(value).context(DECODE)
}

/// The part of the next frame that has arrived so far.
#[derive(Default)]
struct PartialFrame {
    bytes: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
    /// With encryption, the part of the next record. No record has bytes of two frames.
    record: Vec<u8>,
}

/// One end of a connection. No call blocks past its deadline.
pub(crate) struct Connection {
    socket: CloseOnFork,
    /// This end connected, and the other accepted.
    pub is_client: bool,
    sending: Mutex<()>,
    partial: Mutex<PartialFrame>,
    cipher: Option<Mutex<Cipher>>,
}

#[cfg(feature = "unstable")]
static NUM_SENDS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);

/// For benchmarks: how often this process has sent on a connection, other than for tensors.
#[cfg(feature = "unstable")]
pub fn num_control_messages() -> usize {
    NUM_SENDS.load(std::sync::atomic::Ordering::Relaxed)
}

impl Connection {
    pub fn new(socket: impl Into<CloseOnFork>) -> Self {
        let (sending, partial) = Default::default();
        Self { socket: socket.into(), is_client: false, sending, partial, cipher: None }
    }

    /// Encrypts all later frames, in both directions.
    pub(super) fn encrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(Mutex::new(cipher));
    }

    /// The socket and its cipher, for a stream that has no frames from here on.
    pub fn into_parts(self) -> (CloseOnFork, Option<Cipher>) {
        (self.socket, self.cipher.map(Mutex::into_inner))
    }

    pub fn over_tcp(socket: impl Into<CloseOnFork>) -> io::Result<Self> {
        let socket = socket.into();
        sockopt::set_tcp_nodelay(&socket, true)?;
        let keepalive = sockopt::set_socket_keepalive(&socket, true)
            .and(sockopt::set_tcp_keepidle(&socket, TCP_TIMEOUT / 6))
            .and(sockopt::set_tcp_keepintvl(&socket, TCP_TIMEOUT / 6))
            .and(sockopt::set_tcp_keepcnt(&socket, 5));
        if let Err(error) = keepalive {
            tracing::warn!(%error, "TCP has no keepalive, so a silent host shows only as a timeout");
        }
        Ok(Self::new(socket))
    }

    /// Makes TCP give up when sent data is unacknowledged for `TCP_TIMEOUT`, or `min_timeout` if
    /// that is longer. Use it only if the peer always reads, since a full receive window counts
    /// too.
    pub fn set_ack_timeout(&self, min_timeout: Duration) {
        let limit = TCP_TIMEOUT.max(min_timeout).as_millis().min(i32::MAX as u128);
        // A Unix socket refuses this option, and does not need it.
        let _ = sockopt::set_tcp_user_timeout(self, limit as u32);
    }

    pub fn send(
        &self,
        kind: Kind,
        payload: &[u8],
        mut descriptors: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> io::Result<()> {
        let frame = encode_frame(kind, payload, descriptors.len());
        let _sending = self.sending.lock();
        let mut rest = &frame[..];
        while !rest.is_empty() || self.has_unsent() {
            match self.send_some(rest, descriptors)? {
                0 if rest.is_empty() && !self.has_unsent() => {}
                0 => {
                    let limit = deadline.remaining().ok_or(io::ErrorKind::TimedOut)?;
                    poll([self.as_fd()], PollFlags::OUT, limit);
                }
                sent => (rest, descriptors) = (&rest[sent..], &[]),
            }
        }
        Ok(())
    }

    /// Whether bytes that `send_some` has taken still wait for room. Its next call sends them.
    pub fn has_unsent(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| cipher.lock().unsent_bytes() > 0)
    }

    /// On TCP: whether the peer's host has yet to acknowledge some bytes, which a close may discard.
    pub fn has_unacknowledged(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: on a socket this request writes one `int`.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        bytes > 0
    }

    /// Takes as much of a frame as there is room for. Its descriptors go with its first byte.
    pub fn send_some(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<usize> {
        #[cfg(feature = "unstable")]
        NUM_SENDS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        if let Some(mut cipher) = self.cipher.as_ref().map(Mutex::lock) {
            cipher.flush(self)?;
            if cipher.unsent_bytes() > 0 || bytes.is_empty() {
                return Ok(0);
            }
            let count = bytes.len().min(MAX_PLAINTEXT);
            cipher.seal(&bytes[..count])?;
            return cipher.flush(self).map(|_| count);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        match rustix::net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => Ok(sent?),
        }
    }

    pub fn is_unix(&self) -> bool {
        sockopt::socket_domain(self) == Ok(rustix::net::AddressFamily::UNIX)
    }

    /// This end's IP address and the other's, on TCP.
    pub fn addresses(&self) -> Option<[IpAddr; 2]> {
        let ip =
            |address: SocketAddrAny| Some(SocketAddr::try_from(address).ok()?.ip().to_canonical());
        Some([
            ip(rustix::net::getsockname(self).ok()?)?,
            ip(rustix::net::getpeername(self).ok()??)?,
        ])
    }

    /// Whether the other end is still there. This reads nothing.
    pub fn is_open(&self) -> bool {
        !poll([self.as_fd()], PollFlags::RDHUP, Duration::ZERO)[0]
    }

    /// Whether only a part of the last frame has arrived.
    pub fn is_within_frame(&self) -> bool {
        !self.partial.lock().bytes.is_empty()
    }

    /// Tells the peer why we give up, if it still listens.
    pub fn send_failure(&self, error: &Error) {
        let _ = self.send(Kind::Failure, &encode(error), &[], Deadline::now());
    }

    /// The next frame if all of it has arrived. One of more than `limit` bytes is an error.
    pub fn try_recv(&self, limit: usize) -> io::Result<Option<Frame>> {
        let mut partial = self.partial.lock();
        loop {
            let mut wanted = HEADER_BYTES;
            if let Some(&[a, b, c, d, kind, count]) = partial.bytes.first_chunk() {
                let length = u32::from_le_bytes([a, b, c, d]) as usize;
                let is_valid = length <= limit
                    && partial.bytes.len() <= HEADER_BYTES + length
                    && (partial.descriptors.len()..=MAX_DESCRIPTORS).contains(&count.into());
                let kind = Kind::ALL.get(kind as usize).filter(|_| is_valid);
                let &kind = kind.ok_or(io::ErrorKind::InvalidData)?;
                wanted += length;
                if partial.bytes.len() == wanted {
                    let PartialFrame { mut bytes, descriptors, .. } = std::mem::take(&mut *partial);
                    let payload = bytes.split_off(HEADER_BYTES);
                    let lost_descriptors = descriptors.len() < count.into();
                    let descriptors = descriptors.into();
                    return Ok(Some(Frame { kind, payload, descriptors, lost_descriptors }));
                }
            }
            if !self.read_more(wanted, &mut partial)? {
                return Ok(None);
            }
        }
    }

    /// Reads towards `wanted` bytes of the frame; false if none has arrived. It never reads into
    /// the next frame, so the socket stays readable while frames remain.
    fn read_more(&self, wanted: usize, partial: &mut PartialFrame) -> io::Result<bool> {
        let PartialFrame { bytes, descriptors, record } = partial;
        let Some(cipher) = &self.cipher else {
            return self.read_up_to(wanted, bytes, descriptors);
        };
        while record.len() < record_bytes(record) {
            if !self.read_up_to(record_bytes(record), record, descriptors)? {
                return Ok(false);
            }
        }
        let (start, record) = (bytes.len(), std::mem::take(record));
        bytes.resize(start + record.len(), 0);
        let opened = cipher.lock().open(&record, &mut bytes[start..]);
        bytes.truncate(start + opened.as_ref().map_or(0, |&count| count));
        opened.map(|_| true)
    }

    fn read_up_to(
        &self,
        wanted: usize,
        bytes: &mut Vec<u8>,
        descriptors: &mut VecDeque<OwnedFd>,
    ) -> io::Result<bool> {
        let mut chunk = [0; 16 << 10];
        let max_bytes = chunk.len().min(wanted - bytes.len());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let into = &mut [IoSliceMut::new(&mut chunk[..max_bytes])];
        let received = match rustix::net::recvmsg(self, into, &mut control, flags) {
            Ok(received) if received.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(received) => received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(errno) => return Err(errno.into()),
        };
        bytes.extend(&chunk[..received]);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                descriptors.extend(passed);
            }
        }
        Ok(true)
    }

    pub fn recv(&self, limit: usize, deadline: Deadline) -> io::Result<Frame> {
        self.recv_while(limit, deadline, &|| true)
    }

    /// Like [`recv`](Self::recv), but gives `Interrupted` soon after `keep_waiting` turns false.
    pub fn recv_while(
        &self,
        limit: usize,
        deadline: Deadline,
        keep_waiting: &dyn Fn() -> bool,
    ) -> io::Result<Frame> {
        loop {
            if let Some(frame) = self.try_recv(limit)? {
                return Ok(frame);
            }
            if !keep_waiting() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            wait_readable(
                [self.as_fd()],
                deadline.remaining().ok_or(io::ErrorKind::TimedOut)?.min(POLL_PERIOD),
            );
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sleeps until one of `sources` is readable or closed, or for `limit`. Says for each if it is.
pub(crate) fn wait_readable<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Duration,
) -> Vec<bool> {
    poll(sources, PollFlags::IN, limit)
}

pub(super) fn poll<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    flags: PollFlags,
    limit: Duration,
) -> Vec<bool> {
    let mut sources: Vec<_> =
        sources.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, flags)).collect();
    // An interruption only wakes the caller early, and every caller loops.
    let _ = rustix::event::poll(&mut sources, Timespec::try_from(limit).ok().as_ref());
    sources.iter().map(|source| !source.revents().is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_frame_that_arrives_bytewise_is_read_whole() {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        let reader = Connection::new(reader);
        for byte in [3, 0, 0, 0, 0, 0, 7, 8] {
            writer.write_all(&[byte]).unwrap();
            assert!(reader.try_recv(3).unwrap().is_none());
        }
        writer.write_all(&[9, 0, 0, 0, 0, 2, 0]).unwrap();
        assert_eq!(reader.try_recv(3).unwrap().unwrap().payload, [7, 8, 9]);
        assert_eq!(reader.try_recv(3).unwrap().unwrap().kind, Kind::Goodbye);
    }

    #[test]
    fn encrypted_frames_of_any_size_pass_a_small_socket() {
        let (a, b) = UnixStream::pair().unwrap();
        sockopt::set_socket_send_buffer_size(&a, 4096).unwrap();
        let (mut ends, soon) = ([a, b].map(Connection::new), Duration::from_secs(20));
        ends.iter_mut().zip(Cipher::pair()).for_each(|(end, cipher)| end.encrypt(cipher));
        let full = MAX_PLAINTEXT - HEADER_BYTES;
        let payloads = [0, 1, full, full + 1, 0, 300_000]
            .map(|length| Vec::from_iter((0..length).map(|index| (index % 251) as u8)));
        std::thread::scope(|scope| {
            let send = |it: &Vec<u8>| ends[0].send(Kind::Data, it, &[], Deadline::after(soon));
            let all = payloads.iter();
            scope.spawn(move || { all }.try_for_each(send).unwrap());
            for payload in &payloads {
                assert!(ends[1].recv(1 << 20, Deadline::after(soon)).unwrap().payload == *payload);
            }
        });
    }

    #[test]
    fn a_bad_header_is_refused_before_its_payload() {
        for header in [[4, 0, 0, 0, 0, 0], [0, 0, 0, 0, 99, 0], [0, 0, 0, 0, 0, 9]] {
            let (mut writer, reader) = UnixStream::pair().unwrap();
            writer.write_all(&header).unwrap();
            let error = Connection::new(reader).try_recv(3).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }
}
