//! The addresses of a listener, and connecting to it.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{fmt, io};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::handshake::{Hello, WrongKey};
use super::host_info::HostInfo;
use super::token::{Nonce, Token};
use super::wire::Connection;
use super::{handshake, wire};
use crate::base::{CloseOnFork, Deadline, Error, ErrorKind, Result, open_files};

/// Long enough for a lost SYN to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Clone, Debug)]
pub(super) enum Address {
    /// A name in the abstract namespace, so a killed job leaves no file.
    Unix(String),
    Tcp(SocketAddr),
}

impl Address {
    /// The Unix address for `key` and this user. Its name, which anyone can list, hides the key.
    pub fn local(key: &Token) -> Self {
        let user = rustix::process::geteuid().as_raw();
        Self::Unix(format!("elastic-buffer/{user}/{}", hex::encode(&key.prove("name", &[])[..16])))
    }

    pub fn in_use(&self) -> Error {
        ErrorKind::AddressInUse { address: self.to_string() }.into()
    }

    /// `NotConnected` is an error of the network, or of a port on which nothing listens.
    pub fn connect(&self) -> io::Result<Connection> {
        match self {
            Self::Unix(name) => {
                let socket = stream_socket(AddressFamily::UNIX, SocketFlags::empty())?;
                let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
                rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &address))?;
                if !is_same_user(&socket) {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                Ok(Connection::new(socket))
            }
            Self::Tcp(address) => {
                let socket = stream_socket(family_of(address), SocketFlags::NONBLOCK)?;
                connect_tcp(&socket, address)
                    .map_err(|error| io::Error::new(io::ErrorKind::NotConnected, error))?;
                // A connection to a free local port can be given that very port, and so reach
                // itself.
                if SocketAddr::try_from(rustix::net::getsockname(&socket)?)? == *address {
                    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                Connection::over_tcp(socket)
            }
        }
    }
}

pub(super) fn family_of(address: &SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub(super) fn stream_socket(family: AddressFamily, flags: SocketFlags) -> io::Result<CloseOnFork> {
    let flags = flags | SocketFlags::CLOEXEC;
    CloseOnFork::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None))
}

/// `socket` is non-blocking.
fn connect_tcp(socket: &CloseOnFork, address: &SocketAddr) -> io::Result<()> {
    match rustix::net::connect(socket, address) {
        Err(Errno::INPROGRESS) => {}
        outcome => return Ok(outcome?),
    }
    let deadline = Deadline::after(CONNECT_TIMEOUT);
    while let Some(limit) = deadline.remaining() {
        if wire::poll([socket.as_fd()], PollFlags::OUT, limit)[0] {
            return Ok(sockopt::socket_error(socket)??);
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(name) => write!(f, "the socket @{name}"),
            Self::Tcp(address) if address.ip().is_unspecified() => {
                write!(f, "port {} of this host", address.port())
            }
            Self::Tcp(address) => write!(f, "port {} of {}", address.port(), address.ip()),
        }
    }
}

/// Abstract sockets have no file permissions, so each side checks who the other is.
pub(super) fn is_same_user(socket: &CloseOnFork) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// From how far away TCP connections may come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Exposure {
    Nowhere,
    Loopback,
    Anywhere,
}

/// What a rank tells the others of a listener that it has opened. None of it is secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ListenerInfo {
    pub(super) nonce: Nonce,
    pub(super) unix: bool,
    pub(super) port: Option<u16>,
    pub(super) exposure: Exposure,
}

impl ListenerInfo {
    /// How a rank on the host `ours` reaches this listener, which is on the host `theirs`.
    pub(super) fn endpoint(&self, token: &Token, ours: &HostInfo, theirs: &HostInfo) -> Endpoint {
        let key = token.derive(&self.nonce);
        let addresses = match self.port {
            Some(port) if !(self.unix && ours.shares_unix_sockets(theirs)) => ours
                .addresses_of(theirs)
                .into_iter()
                .map(|ip| Address::Tcp((ip, port).into()))
                .collect(),
            _ => vec![Address::local(&key)],
        };
        Endpoint { addresses, key }
    }
}

/// A listener's addresses, in the order to try them, and the key that keeps other jobs out.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub addresses: Vec<Address>,
    pub key: Token,
}

/// Why no address gave a connection.
pub(super) struct ConnectFailure {
    /// An address at which something listens, but fails the handshake.
    pub in_use: Option<Address>,
    /// The handshake failed because the listener has another key.
    pub wrong_key: bool,
    /// Each address with its error, for messages.
    pub attempts: String,
}

impl Endpoint {
    /// Tries each address once, beginning at index `first`, which it sets to the one that worked.
    /// Each handshake may take `timeout`, and ends early if `keep_waiting` turns false.
    ///
    /// The outer error is this rank's own, which another address or attempt would not cure.
    pub fn connect(
        &self,
        hello: Hello,
        timeout: Duration,
        first: &mut usize,
        keep_waiting: &dyn Fn() -> bool,
    ) -> Result<Result<Connection, ConnectFailure>> {
        let (mut in_use, mut wrong_key, mut attempts) = (None, false, Vec::new());
        let all = self.addresses.iter().enumerate();
        for (index, address) in
            all.cycle().skip(*first).take(self.addresses.len()).take_while(|_| keep_waiting())
        {
            let outcome = address.connect().and_then(|mut connection| {
                handshake::authenticate(
                    &mut connection,
                    &self.key,
                    hello,
                    Deadline::after(timeout),
                    keep_waiting,
                )
                .map(|()| connection)
            });
            match outcome {
                Ok(connection) => {
                    if self.addresses.len() > 1 {
                        *first = index;
                    }
                    return Ok(Ok(connection));
                }
                Err(error) => {
                    open_files::check_cause("connect to a peer", &error)?;
                    if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::TimedOut)
                    {
                        in_use.get_or_insert_with(|| address.clone());
                    }
                    wrong_key |= WrongKey::within(&error).is_some();
                    attempts.push(format!("{address}: {error}"));
                }
            }
        }
        if attempts.is_empty() {
            attempts.push("it has no address that this host lacks".into());
        }
        Ok(Err(ConnectFailure { in_use, wrong_key, attempts: attempts.join("; ") }))
    }
}
