//! A control connection that never blocks, and what its end says of the peer.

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

/// A peer that says nothing gets only so many heartbeats, and as many again with news. That leaves
/// room in its socket for the view that evicts it, which it must get before the socket closes.
const MAX_UNANSWERED: u32 = 32;

/// How a line ended.
pub(super) enum ConnectionEnd {
    /// A Unix socket has closed, after all that the peer had to say.
    ClosedByPeer,
    /// A TCP connection was closed or reset, by the peer's host or by anything on the way.
    Disconnected,
    /// It failed in another way, and the peer may be alive.
    Broken(io::Error),
}

pub(super) struct PeerConnection {
    pub socket: Arc<Connection>,
    /// What is left of each frame, with its descriptors if none of it has gone.
    backlog: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
    /// A socket reports its error once, and that may be to a send.
    send_error: Option<io::Error>,
    unanswered: u32,
}

impl PeerConnection {
    /// `silence_limit` is the silence after which the peer is unreachable.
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

    /// Sends what there is room for, and says whether that was all.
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

    /// Whether there is something to learn from `read`, though the socket may not be readable.
    pub fn has_send_error(&self) -> bool {
        self.send_error.as_ref().is_some_and(|error| !is_reset(error))
    }

    /// Sends what is left and discards what has come. False once the line has ended.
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

/// A payload ends in its view, so that nothing of one epoch is taken for another's.
pub(super) fn tag_with_view(view: View, payload: &[u8]) -> Vec<u8> {
    [payload, &view.epoch.to_le_bytes(), &view.members.0.to_le_bytes()].concat()
}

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
