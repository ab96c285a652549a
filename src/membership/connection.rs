//! A non-blocking control connection to one peer, and the tags on its frames.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::agreement::View;
use crate::base::{Error, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Frame, Kind};

/// Names the job, a group or a buffer, on all its ranks.
pub(crate) type Id = [u8; 16];
pub(super) const JOB_ID: Id = [0; 16];

/// Room for the tag, and for what an all-gather adds to the largest part.
const MAX_FRAME: usize = wire::MAX_PAYLOAD + (8 << 10);

/// What every frame ends with: whose it is, and of which epoch, so that it is never taken for
/// another's.
#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub id: Id,
    pub view: View,
}

/// An encoded frame, which several connections can share.
pub(super) type Encoded = Arc<[u8]>;

impl Tag {
    /// The tag of a frame that belongs to no epoch.
    pub fn of(id: Id) -> Self {
        Self { id, view: View::default() }
    }

    pub fn encode(self, kind: Kind, payload: &[u8], num_descriptors: usize) -> Encoded {
        let Self { id, view } = self;
        let members = view.members.as_bytes();
        let tagged =
            [payload, &id, &view.epoch.to_le_bytes(), members, &[(members.len() / 8) as u8]];
        wire::encode_frame(kind, &tagged.concat(), num_descriptors).into()
    }

    /// Removes the tag from a frame.
    pub fn strip(frame: &mut Frame) -> Result<Self> {
        let split = || {
            let (&num_words, rest) = frame.payload.split_last()?;
            let (rest, members) =
                rest.split_at(rest.len().checked_sub(8 * usize::from(num_words))?);
            let (rest, &epoch) = rest.split_last_chunk()?;
            let (rest, &id) = rest.split_last_chunk()?;
            let (epoch, members) = (u64::from_le_bytes(epoch), RankSet::from_bytes(members)?);
            Some((rest.len(), Self { id, view: View { epoch, members } }))
        };
        let untagged = || Error::system("read a peer's message", "it names no epoch");
        let (length, tag) = split().ok_or_else(untagged)?;
        frame.payload.truncate(length);
        Ok(tag)
    }
}

/// How a connection ended.
pub(super) enum ConnectionEnd {
    /// A Unix socket has closed, after all of the peer's messages.
    ClosedByPeer,
    /// A Unix socket has closed within a frame, so the peer had more to say.
    CutShort,
    /// A TCP connection was closed or reset, by the peer's host or by anything on the way.
    Disconnected,
    /// The connection failed in another way, and the peer may be alive.
    Broken,
}

/// A connection that queues what its socket has no room for. The watchdog flushes and reads it.
pub(super) struct PeerConnection {
    pub socket: Arc<Connection>,
    pub is_unix: bool,
    /// Each frame that is not wholly sent, with how much is, and its descriptors if that is none.
    backlog: VecDeque<(Encoded, usize, Vec<OwnedFd>)>,
    /// A call's data has been queued, and may not have reached the peer's host.
    pub is_delivering: bool,
    /// The first error of a send. A socket reports an error only once, so it is kept for `read`.
    send_error: Option<io::Error>,
}

impl PeerConnection {
    pub fn new(connection: Connection) -> Self {
        let (is_unix, socket) = (connection.is_unix(), Arc::new(connection));
        Self { socket, is_unix, backlog: VecDeque::new(), is_delivering: false, send_error: None }
    }

    pub fn queue(&mut self, frame: Encoded, descriptors: Vec<OwnedFd>) {
        self.is_delivering |= wire::is_of_kind(&frame, Kind::Data);
        self.backlog.push_back((frame, 0, descriptors));
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.socket.has_unsent()
    }

    /// Sends as much of the backlog as the socket takes.
    pub fn flush(&mut self) {
        if self.socket.has_unsent()
            && let Err(error) = self.socket.send_some(&[], &[])
        {
            self.send_error.get_or_insert(error);
        }
        while let Some((frame, done, descriptors)) = self.backlog.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            match self.socket.send_some(&frame[*done..], &borrowed) {
                Ok(0) => return,
                Ok(sent) if *done + sent < frame.len() => {
                    *done += sent;
                    descriptors.clear();
                }
                Ok(_) => drop(self.backlog.pop_front()),
                // The frame goes without them, which fails its own buffer and no other.
                Err(_) if !descriptors.is_empty() => descriptors.clear(),
                Err(error) => {
                    self.send_error.get_or_insert(error);
                    self.backlog.clear();
                }
            }
        }
        self.is_delivering = self.is_delivering
            && (self.socket.has_unsent() || (!self.is_unix && self.socket.has_unacknowledged()));
    }

    /// Whether `read` has a send's error to report, even if the socket is not readable.
    pub fn has_send_error(&self) -> bool {
        self.send_error.as_ref().is_some_and(|error| !is_reset(error))
    }

    pub fn read(&mut self) -> Result<Option<Frame>, ConnectionEnd> {
        let error = match self.socket.try_recv(MAX_FRAME) {
            Ok(None) if self.has_send_error() => io::ErrorKind::UnexpectedEof.into(),
            Ok(frame) => return Ok(frame),
            Err(error) => error,
        };
        let error = match self.send_error.take() {
            Some(earlier) if error.kind() == io::ErrorKind::UnexpectedEof => earlier,
            _ => error,
        };
        let is_closed = error.kind() == io::ErrorKind::UnexpectedEof || is_reset(&error);
        Err(match (is_closed, self.is_unix) {
            (true, true) if self.socket.is_within_frame() => ConnectionEnd::CutShort,
            (true, true) => ConnectionEnd::ClosedByPeer,
            (true, false) => ConnectionEnd::Disconnected,
            (false, _) => ConnectionEnd::Broken,
        })
    }
}

fn is_reset(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::CONNRESET | Errno::PIPE))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn over_tcp_data_is_delivered_only_once_the_peers_host_has_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut ours = PeerConnection::new(Connection::over_tcp(ours).unwrap());
        let theirs = Connection::new(listener.accept().unwrap().0);
        let send = |ours: &mut PeerConnection, kind| {
            ours.queue(Tag::of(JOB_ID).encode(kind, &[0; 4096], 0), Vec::new());
            ours.flush();
        };
        while !ours.has_backlog() {
            send(&mut ours, Kind::News);
        }
        assert!(!ours.is_delivering);
        send(&mut ours, Kind::Data);
        while ours.is_delivering {
            theirs.try_recv(MAX_FRAME).unwrap();
            ours.flush();
        }
        assert!(!ours.has_backlog() && !ours.socket.has_unacknowledged());
    }
}
