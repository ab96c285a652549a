//! PMI-1, as MPICH's `mpirun` and `srun --mpi=pmi2` serve it: lines of `key=value` words.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::KEY;
use crate::base::{Deadline, Error, Result};
use crate::bootstrap::wire;

/// Data is split into values of this length, which every server accepts.
const PIECE_BYTES: usize = 200;
const MAX_LINE: usize = 4096;
const MAX_PIECES: usize = 1024;

struct Client<'a> {
    socket: BorrowedFd<'a>,
    deadline: Deadline,
}

fn socket(descriptor: i32) -> BorrowedFd<'static> {
    // SAFETY: the launcher keeps this descriptor open for the life of the process. If the variable
    // is stale, the calls fail, since they work on sockets alone.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

/// The server sends nothing unasked, so the socket is readable only if it has closed its end.
pub(super) fn has_ended(descriptor: i32) -> bool {
    wire::wait_readable([socket(descriptor)], Duration::ZERO)[0]
}

pub(super) fn broadcast(
    descriptor: i32,
    data: Option<String>,
    timeout: Duration,
) -> Result<String> {
    Client { socket: socket(descriptor), deadline: Deadline::after(timeout) }
        .broadcast(data)
        .map_err(|error| {
            let cause = match error.kind() {
                io::ErrorKind::TimedOut => format!("some rank did not start within {timeout:?}"),
                _ => format!("{error}; it serves a process once, so beside MPI use a Bootstrap"),
            };
            Error::system("ask the launcher's PMI service", cause)
        })
}

impl Client<'_> {
    fn broadcast(&self, data: Option<String>) -> io::Result<String> {
        self.call("init pmi_version=1 pmi_subversion=1")?;
        let space = self.call("get_my_kvsname")?.remove("kvsname").unwrap_or_default();
        let key_of = |index: usize| format!("kvsname={space} key={KEY}-{index}");
        // A full stop ends the last piece.
        let data = data.map(|data| data + ".").unwrap_or_default();
        for (index, piece) in data.as_bytes().chunks(PIECE_BYTES).enumerate() {
            self.call(&format!("put {} value={}", key_of(index), String::from_utf8_lossy(piece)))?;
        }
        self.call("barrier_in")?;
        let mut text = String::new();
        for index in 0..MAX_PIECES {
            text +=
                &self.call(&format!("get {}", key_of(index)))?.remove("value").unwrap_or_default();
            if let Some(whole) = text.strip_suffix('.') {
                // Without this the launcher would take our exit for a crash.
                self.call("finalize")?;
                // So that the next user sees at once that it has ended.
                let _ = rustix::net::shutdown(self.socket, Shutdown::Read);
                return Ok(whole.into());
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    fn call(&self, request: &str) -> io::Result<HashMap<String, String>> {
        rustix::net::send(self.socket, format!("cmd={request}\n").as_bytes(), SendFlags::NOSIGNAL)?;
        let line = self.read_line()?;
        let words = line.split_whitespace().filter_map(|word| word.split_once('='));
        let answer: HashMap<String, String> =
            words.map(|(key, value)| (key.into(), value.into())).collect();
        match answer.get("rc") {
            Some(code) if code != "0" => Err(io::Error::other(format!("it answered {line:?}"))),
            _ => Ok(answer),
        }
    }

    /// There is one answer to each request, so nothing follows the line.
    fn read_line(&self) -> io::Result<String> {
        let (mut line, mut length) = ([0; MAX_LINE], 0);
        while !line[..length].ends_with(b"\n") {
            match rustix::net::recv(self.socket, &mut line[length..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((count, _)) => length += count,
                Err(Errno::AGAIN | Errno::INTR) => {
                    let limit = self.deadline.remaining().ok_or(io::ErrorKind::TimedOut)?;
                    wire::wait_readable([self.socket], limit);
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(String::from_utf8_lossy(&line[..length - 1]).into_owned())
    }
}
