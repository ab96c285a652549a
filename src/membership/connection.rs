//! A non-blocking control connection to one peer, and the view tags on its frames.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::agreement::View;
use super::heartbeat::Reason;
use crate::base::{Error, RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Frame, Kind};

/// A silent peer gets only this many periodic heartbeats, and as many again for changes of state.
/// That leaves room in its socket for the view that evicts it, which it must get before the socket
/// closes.
const MAX_UNANSWERED: u32 = 32;

/// How a connection ended.
pub(super) enum ConnectionEnd {
    /// A Unix socket has closed, after all of the peer's messages.
    ClosedByPeer,
    /// A TCP connection was closed or reset, by the peer's host or by anything on the way.
    Disconnected,
    /// The connection failed in another way, and the peer may be alive.
    Broken(io::Error),
}

/// A connection that queues what its socket has no room for. The watchdog flushes and reads it.
pub(super) struct PeerConnection {
    pub socket: Arc<Connection>,
    /// The unsent rest of each frame, with its descriptors if no byte of it has been sent.
    backlog: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
    /// The first error of a send. A socket reports an error only once, so it is kept for `read`.
    send_error: Option<io::Error>,
    /// The heartbeats posted since the peer's last frame.
    unanswered: u32,
}

impl PeerConnection {
    pub fn new(connection: Connection, silence_limit: Duration) -> Self {
        connection.set_ack_timeout(silence_limit.saturating_mul(3));
        Self {
            socket: Arc::new(connection),
            backlog: VecDeque::new(),
            send_error: None,
            unanswered: 0,
        }
    }

    pub fn post(&mut self, kind: Kind, payload: &[u8], descriptors: Vec<OwnedFd>) {
        self.backlog.push_back((wire::encode_frame(kind, payload, descriptors.len()), descriptors));
        self.flush();
    }

    /// Posts a heartbeat, unless it would only pile up.
    pub fn post_heartbeat(&mut self, payload: &[u8], reason: Reason) {
        let is_wanted = match reason {
            Reason::Due => self.unanswered < MAX_UNANSWERED,
            Reason::NewState => self.unanswered < 2 * MAX_UNANSWERED,
            Reason::NewInstalledView => true,
        };
        if is_wanted {
            self.unanswered = self.unanswered.saturating_add(1);
            self.post(Kind::Heartbeat, payload, Vec::new());
        }
    }

    /// Sends as much of the backlog as the socket takes. True if none is left.
    pub fn flush(&mut self) -> bool {
        while let Some((bytes, descriptors)) = self.backlog.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            match self.socket.send_some(bytes, &borrowed) {
                Ok(0) => return false,
                Ok(sent) if sent < bytes.len() => {
                    bytes.drain(..sent);
                    descriptors.clear();
                }
                Ok(_) => drop(self.backlog.pop_front()),
                Err(error) => {
                    self.send_error.get_or_insert(error);
                    self.backlog.clear();
                }
            }
        }
        true
    }

    /// Whether `read` has a send's error to report, even if the socket is not readable.
    pub fn has_send_error(&self) -> bool {
        self.send_error.as_ref().is_some_and(|error| !is_reset(error))
    }

    /// Sends the backlog and discards incoming frames. False once the connection has ended.
    pub fn flush_and_discard(&mut self) -> bool {
        self.flush();
        loop {
            match self.read() {
                Ok(Some(_)) => {}
                last => return last.is_ok(),
            }
        }
    }

    pub fn read(&mut self) -> Result<Option<Frame>, ConnectionEnd> {
        let error = match self.socket.try_recv(wire::MAX_PAYLOAD) {
            Ok(None) if self.has_send_error() => io::ErrorKind::UnexpectedEof.into(),
            Ok(None) => return Ok(None),
            Ok(frame) => {
                self.unanswered = 0;
                return Ok(frame);
            }
            Err(error) => error,
        };
        let error = match self.send_error.take() {
            Some(earlier) if error.kind() == io::ErrorKind::UnexpectedEof => earlier,
            _ => error,
        };
        let is_closed = error.kind() == io::ErrorKind::UnexpectedEof || is_reset(&error);
        Err(match (is_closed, self.socket.is_unix()) {
            (true, true) => ConnectionEnd::ClosedByPeer,
            (true, false) => ConnectionEnd::Disconnected,
            (false, _) => ConnectionEnd::Broken(error),
        })
    }
}

/// Appends the view to a payload, so that a frame of one epoch is never taken for another's.
pub(super) fn tag_with_view(view: View, payload: &[u8]) -> Vec<u8> {
    [payload, &view.epoch.to_le_bytes(), &view.members.0.to_le_bytes()].concat()
}

/// Removes and returns the view that [`tag_with_view`] appended.
pub(super) fn strip_view_tag(payload: &mut Vec<u8>) -> Result<View> {
    let mut pop = || {
        let (rest, word) = payload.split_last_chunk().map(|(rest, word)| (rest.len(), *word))?;
        payload.truncate(rest);
        Some(u64::from_le_bytes(word))
    };
    let view = pop().zip(pop()).map(|(members, epoch)| View { epoch, members: RankSet(members) });
    view.ok_or_else(|| Error::system("read a peer's message", "it names no epoch"))
}

fn is_reset(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::CONNRESET | Errno::PIPE))
}
