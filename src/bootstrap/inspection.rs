//! The socket at which a rank's user can ask for a snapshot of its job, and finding those sockets.
//!
//! It is an abstract Unix socket, so it has no file and no port. Its name says whose it is, and each
//! end checks that the other is of the same user.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags};

use super::endpoint::{is_same_user, stream_socket};
use super::listener::bind_unix;
use super::token::random;
use super::wire;
use super::wire::Connection;
use crate::base::{CloseOnFork, ErrorContext, Result, open_files};

const BACKLOG: i32 = 16;

/// What a rank's socket is named after.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InspectionAddress {
    pub job: String,
    pub rank: usize,
    pub pid: u32,
    /// Keeps others from taking the name first.
    nonce: u64,
}

fn prefix() -> String {
    format!("elastic-buffer/{}/inspect/", rustix::process::geteuid().as_raw())
}

impl InspectionAddress {
    fn name(&self) -> String {
        let Self { job, rank, pid, nonce } = self;
        format!("{}{job}/{rank}/{pid}/{nonce}", prefix())
    }

    fn parse(after_prefix: &str) -> Option<Self> {
        let [job, rank, pid, nonce] = Vec::from_iter(after_prefix.split('/')).try_into().ok()?;
        let (job, rank) = (hex::encode(hex::decode(job).ok()?), rank.parse().ok()?);
        Some(Self { job, rank, pid: pid.parse().ok()?, nonce: nonce.parse().ok()? })
    }

    /// This user's sockets in this network namespace.
    pub fn all() -> Result<BTreeSet<Self>> {
        let table = std::fs::read("/proc/net/unix").context("read /proc/net/unix")?;
        let (table, prefix) = (String::from_utf8_lossy(&table), format!(" @{}", prefix()));
        Ok(table.lines().filter_map(|line| Self::parse(line.split_once(&prefix)?.1)).collect())
    }

    /// Connects without waiting. It fails with `WouldBlock` if the rank has long accepted nobody,
    /// and gives `None` if no process of this user listens.
    pub fn connect(&self) -> io::Result<Option<Connection>> {
        let socket = stream_socket(AddressFamily::UNIX, SocketFlags::NONBLOCK)?;
        let address = SocketAddrUnix::new_abstract_name(self.name().as_bytes())?;
        match rustix::net::connect(&socket, &address) {
            Err(rustix::io::Errno::CONNREFUSED) => Ok(None),
            outcome => {
                Ok(outcome.map(|()| is_same_user(&socket).then(|| Connection::new(socket)))?)
            }
        }
    }
}

pub(crate) struct InspectionListener(CloseOnFork);

impl InspectionListener {
    pub fn open(job: String, rank: usize) -> Result<Self> {
        const ACTION: &str = "listen for `ebuf top`";
        // The job itself needs the last descriptors more.
        open_files::check(ACTION)?;
        let (pid, nonce) = (std::process::id(), u64::from_ne_bytes(random()?));
        let socket = bind_unix(&InspectionAddress { job, rank, pid, nonce }.name());
        let socket = socket.context(ACTION)?;
        rustix::net::listen(&socket, BACKLOG).context(ACTION)?;
        Ok(Self(socket))
    }

    /// Up to `limit` of the clients that are waiting. It never blocks.
    pub fn accept(&self, limit: usize) -> Vec<Connection> {
        let accept = || {
            // Opening a socket takes a lock that a fork holds, so it is not tried in vain.
            wire::wait_readable([self.0.as_fd()], Duration::ZERO)[0].then_some(())?;
            CloseOnFork::open(|| rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC)).ok()
        };
        std::iter::from_fn(accept).take(limit).filter(is_same_user).map(Connection::new).collect()
    }
}
