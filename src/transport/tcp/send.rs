//! The sending end of one TCP stream. Without encryption, payloads go straight from staging to the
//! socket.

use std::io::{self, IoSlice};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::pair::{CALL_RECORDS, MAX_CALL_BYTES};
use crate::base::CloseOnFork;
use crate::bootstrap::cipher::{Cipher, MAX_PLAINTEXT};
use crate::transport::frame::Frame;
use crate::transport::link::LinkSender;
use crate::transport::pending::{MAX_FRAMES, Pending};

pub(super) struct TcpSender {
    pub socket: Arc<CloseOnFork>,
    cipher: Option<Cipher>,
    pending: Pending,
    /// Where small pieces are joined before they are encrypted.
    joined: Vec<u8>,
}

impl TcpSender {
    pub fn new(socket: Arc<CloseOnFork>, cipher: Option<Cipher>) -> Self {
        Self { socket, cipher, pending: Pending::default(), joined: Vec::new() }
    }

    fn send_plain(&mut self) -> io::Result<bool> {
        let mut slices = [IoSlice::new(&[]); 2 * MAX_FRAMES];
        let places = slices.iter_mut().zip(self.pending.pieces(MAX_CALL_BYTES));
        let count = places.map(|(place, piece)| *place = IoSlice::new(piece)).count();
        if count == 0 {
            return Ok(false);
        }
        let (flags, control) =
            (SendFlags::NOSIGNAL | SendFlags::DONTWAIT, &mut SendAncillaryBuffer::default());
        match rustix::net::sendmsg(&*self.socket, &slices[..count], control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            sent => Ok(sent.map(|bytes| self.pending.advance(bytes)).map(|()| true)?),
        }
    }

    fn send(&mut self) -> io::Result<bool> {
        let Some(cipher) = &mut self.cipher else {
            return self.send_plain();
        };
        if cipher.unsent_bytes() == 0 {
            for _ in 0..CALL_RECORDS {
                if self.pending.num_frames() > 0 {
                    seal(&mut self.pending, cipher, &mut self.joined)?;
                }
            }
        }
        cipher.flush(&*self.socket)
    }
}

/// Makes one record of the next bytes.
fn seal(pending: &mut Pending, cipher: &mut Cipher, joined: &mut Vec<u8>) -> io::Result<()> {
    let whole = pending.pieces(MAX_PLAINTEXT).next().filter(|it| it.len() == MAX_PLAINTEXT);
    let plaintext = whole.unwrap_or_else(|| {
        joined.clear();
        pending.pieces(MAX_PLAINTEXT).for_each(|piece| joined.extend_from_slice(piece));
        joined
    });
    let bytes = plaintext.len();
    cipher.seal(plaintext).map(|()| pending.advance(bytes))
}

impl LinkSender for TcpSender {
    fn push(&mut self, frame: Frame) {
        self.pending.push(frame);
    }

    fn progress(&mut self) -> Result<bool, String> {
        self.send().map_err(|error| error.to_string())
    }

    fn backlog(&self) -> usize {
        let has_records = self.cipher.as_ref().is_some_and(|cipher| cipher.unsent_bytes() > 0);
        self.pending.num_frames() + usize::from(has_records)
    }
}
