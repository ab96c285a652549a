//! A listener that accepts a job's ranks, and that no other client can hold up.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, sockopt};

use super::endpoint::{Address, Exposure, ListenerInfo, family_of, is_same_user, stream_socket};
use super::handshake::{Hello, PendingHandshake, WrongKey};
use super::token::{Token, random};
use super::wire;
use super::wire::Connection;
use crate::base::{CloseOnFork, Deadline, Error, MAX_JOB_RANKS, RankSet, Result};

/// The most connections with an unfinished handshake. Beyond this many the oldest is closed.
const MAX_PENDING: usize = 512;

enum Socket {
    Unix(CloseOnFork),
    Tcp(CloseOnFork),
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

/// The address `::` stands for all of both families, or of IPv4 on a host without IPv6.
fn bind_tcp(mut address: SocketAddr) -> io::Result<CloseOnFork> {
    let open = |address: &SocketAddr| stream_socket(family_of(address), SocketFlags::NONBLOCK);
    let socket = match open(&address) {
        Ok(socket) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            sockopt::set_ipv6_v6only(&socket, false)?;
            socket
        }
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
            open(&address)?
        }
        socket => socket?,
    };
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}

pub(super) fn bind_unix(name: &str) -> io::Result<CloseOnFork> {
    let socket = stream_socket(AddressFamily::UNIX, SocketFlags::NONBLOCK)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    Ok(socket)
}

impl Socket {
    fn bind(address: &Address) -> Result<Self> {
        let bind = || -> io::Result<Self> {
            let socket = match address {
                Address::Unix(name) => Self::Unix(bind_unix(name)?),
                Address::Tcp(address) => Self::Tcp(bind_tcp(*address)?),
            };
            rustix::net::listen(&socket, 2 * MAX_JOB_RANKS as i32)?;
            Ok(socket)
        };
        bind().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => address.in_use(),
            _ => Error::system(format!("listen on {address}"), error),
        })
    }

    fn port(&self) -> Option<u16> {
        match self {
            Self::Unix(_) => None,
            Self::Tcp(listener) => {
                let address = rustix::net::getsockname(listener).and_then(SocketAddr::try_from);
                address.ok().map(|address| address.port())
            }
        }
    }

    fn accept(&self) -> io::Result<Option<Connection>> {
        let socket = CloseOnFork::open(|| rustix::net::accept_with(self, SocketFlags::CLOEXEC))?;
        Ok(match self {
            Self::Unix(_) => Some(socket).filter(is_same_user).map(Connection::new),
            Self::Tcp(_) => Connection::over_tcp(socket).ok(),
        })
    }
}

/// Listening sockets, and the handshakes under way on them. These progress only inside `accept`.
#[derive(Default)]
pub(super) struct Listener {
    /// Each with the key that its clients must have.
    sockets: Vec<(Socket, Token)>,
    first_address: String,
    /// What the challenges say of the job.
    pub master_port: Option<u16>,
    pending: VecDeque<PendingHandshake>,
    /// The ranks that clients with another key have claimed to be.
    pub wrong_key_ranks: RankSet,
    /// Set once descriptors have run out. A pending connection is then closed, and may be a rank's.
    pub shortage: Option<Error>,
}

impl Listener {
    /// Listens at addresses that the other ranks know beforehand.
    pub fn at(addresses: &[Address], key: Token) -> Result<Self> {
        let mut listener = Self::default();
        addresses.iter().try_for_each(|address| listener.add(address, &key)).map(|()| listener)
    }

    pub fn add(&mut self, address: &Address, key: &Token) -> Result<()> {
        self.sockets.push((Socket::bind(address)?, key.clone()));
        if self.sockets.len() == 1 {
            self.first_address = address.to_string();
        }
        Ok(())
    }

    /// Listens at fresh addresses, and gives what the other ranks need to find them.
    pub fn open(token: &Token, unix: bool, exposure: Exposure) -> Result<(Self, ListenerInfo)> {
        let nonce = random()?;
        let key = token.derive(&nonce);
        let mut addresses = Vec::from_iter(unix.then(|| Address::local(&key)));
        addresses.extend(match exposure {
            Exposure::Nowhere => None,
            Exposure::Loopback => Some(Address::Tcp((Ipv4Addr::LOCALHOST, 0).into())),
            Exposure::Anywhere => Some(Address::Tcp((Ipv6Addr::UNSPECIFIED, 0).into())),
        });
        let listener = Self::at(&addresses, key)?;
        let port = listener.port();
        Ok((listener, ListenerInfo { nonce, unix, port, exposure }))
    }

    pub fn port(&self) -> Option<u16> {
        self.sockets.iter().find_map(|(socket, _)| socket.port())
    }

    /// The first address, for messages.
    pub fn describe(&self) -> &str {
        &self.first_address
    }

    /// What becomes readable when `accept` has work to do.
    fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pending = self.pending.iter().map(|handshake| handshake.connection.as_fd());
        pending.chain(self.sockets.iter().map(|(socket, _)| socket.as_fd()))
    }

    /// The next client that completes the handshake; `None` at the deadline.
    pub fn accept(&mut self, deadline: Deadline) -> Result<Option<(Hello, Connection)>> {
        loop {
            self.start_handshakes()?;
            for index in (0..self.pending.len()).rev() {
                if let Some(outcome) = self.pending[index].poll().transpose()
                    && let Some(handshake) = self.pending.remove(index)
                {
                    match outcome {
                        Ok(hello) => return Ok(Some((hello, handshake.connection))),
                        Err(error) => self.note_wrong_key(&error),
                    }
                }
            }
            let Some(limit) = deadline.remaining() else {
                return Ok(None);
            };
            wire::wait_readable(self.sources(), limit);
        }
    }

    /// Sends `error` to the `connected` ranks, and to those that connect before the deadline, up to
    /// `expected` in all. It closes each connection, to have a descriptor for the next.
    pub fn reject_all(
        mut self,
        error: &Error,
        connected: Vec<Connection>,
        expected: usize,
        deadline: Deadline,
    ) {
        let late = std::iter::from_fn(|| Some(self.accept(deadline).ok()??.1));
        connected.into_iter().chain(late).take(expected).for_each(|rank| rank.send_failure(error));
    }

    /// Logs each rank once, so that an outsider cannot fill the log.
    fn note_wrong_key(&mut self, error: &io::Error) {
        if let Some(&WrongKey { rank }) = WrongKey::within(error)
            && rank < MAX_JOB_RANKS
            && !self.wrong_key_ranks.contains(rank)
        {
            tracing::warn!(
                "turned away a rank {rank} that has another token, or is of another job"
            );
            self.wrong_key_ranks = self.wrong_key_ranks.or(RankSet::of(rank));
        }
    }

    fn start_handshakes(&mut self) -> Result<()> {
        // Without a descriptor to spare, `accept` fails even if nobody is waiting.
        let sockets = self.sockets.iter().map(|(socket, _)| socket.as_fd());
        let waiting = wire::wait_readable(sockets, Duration::ZERO);
        for ((socket, key), _) in self.sockets.iter().zip(waiting).filter(|(_, waiting)| *waiting) {
            match socket.accept() {
                Ok(connection) => {
                    let start = |it| PendingHandshake::start(it, key.clone(), self.master_port);
                    self.pending.extend(connection.into_iter().flat_map(start));
                }
                Err(error)
                    if matches!(
                        Errno::from_io_error(&error),
                        Some(Errno::MFILE | Errno::NFILE)
                    ) =>
                {
                    let shortage =
                        self.shortage.insert(Error::system("accept a connection", error));
                    self.pending.pop_front().ok_or_else(|| shortage.clone())?;
                }
                // Other errors concern only that one connection, if there was any.
                Err(_) => {}
            }
            if self.pending.len() > MAX_PENDING {
                self.pending.pop_front();
            }
        }
        Ok(())
    }
}
