//! The thread through which ranks find rank 0, in the process that made their id.
//!
//! Rank 0 tells the broker where it listens, and the broker tells every rank that asks. The broker
//! ends when rank 0 closes its connection, which it does once all ranks have reached it.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::endpoint::{Address, Endpoint};
use super::handshake::Hello;
use super::host_info::HostInfo;
use super::listener::Listener;
use super::token::Token;
use super::wire::{self, Connection, Kind};
use crate::base::{Deadline, Error, ErrorContext, ErrorKind, Result};

const MAX_ADDRESSES: usize = 4;
/// The size of a broker's address in an id: a byte that is 1, a port, and the host's addresses.
pub(super) const BYTES: usize = 3 + 16 * MAX_ADDRESSES;
/// How long one message or handshake may take.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon the broker notices that rank 0 is done.
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Where a broker listens: on a Unix socket, and on this port of these addresses.
pub(super) struct Broker {
    key: Token,
    port: u16,
    addresses: Vec<IpAddr>,
}

fn key_of(token: &Token) -> Token {
    token.derive(b"the id's broker.")
}

impl Broker {
    /// Starts the thread, and gives the bytes that `from_bytes` reads. `token` is the id's, and
    /// must not depend on those bytes.
    pub fn start(token: &Token) -> Result<[u8; BYTES]> {
        let (key, host) = (key_of(token), HostInfo::here()?);
        let mut listen = vec![Address::local(&key)];
        listen.extend(
            host.addresses().take(1).map(|_| Address::Tcp((Ipv6Addr::UNSPECIFIED, 0).into())),
        );
        let listener = Listener::at(&listen, key)?;
        let mut bytes = [0; BYTES];
        bytes[0] = 1;
        bytes[1..3].copy_from_slice(&listener.port().unwrap_or(0).to_le_bytes());
        for (place, address) in bytes[3..].chunks_exact_mut(16).zip(host.addresses()) {
            place.copy_from_slice(&octets(address));
        }
        let serve = move || {
            if let Err(error) = serve(listener) {
                tracing::warn!(%error, "no more ranks can join by an id that this process made");
            }
        };
        std::thread::Builder::new()
            .name("ebuf-broker".into())
            .spawn(serve)
            .context("start a thread")?;
        Ok(bytes)
    }

    /// `None` for the zeros of an id that has no broker.
    pub fn from_bytes(token: &Token, bytes: &[u8; BYTES]) -> Option<Self> {
        let addresses = bytes[3..].as_chunks::<16>().0.iter().map(|&it| Ipv6Addr::from(it));
        let addresses = addresses.filter(|it| !it.is_unspecified()).map(|it| it.to_canonical());
        let port = u16::from_le_bytes([bytes[1], bytes[2]]);
        (bytes[0] == 1).then(|| Self { key: key_of(token), port, addresses: addresses.collect() })
    }

    /// Whether ranks of other hosts can reach it.
    pub fn is_on_network(&self) -> bool {
        !self.addresses.is_empty()
    }

    /// On rank 0: gives the broker `root_info` for the others, until the connection is dropped.
    pub fn publish(&self, hello: Hello, root_info: &[u8]) -> Result<Connection> {
        let (connection, deadline) = (self.connect(hello)?, Deadline::after(EXCHANGE_TIMEOUT));
        connection.send(Kind::Data, root_info, &[], deadline).map_err(unreachable)?;
        connection.recv(wire::MAX_PAYLOAD, deadline).map_err(unreachable)?.into_data()?;
        Ok(connection)
    }

    /// On the other ranks: waits for what rank 0 publishes.
    pub fn fetch(&self, hello: Hello, timeout: Duration) -> Result<Vec<u8>> {
        match self.connect(hello)?.recv(wire::MAX_PAYLOAD, Deadline::after(timeout)) {
            Ok(frame) => Ok(frame.into_data()?.payload),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Err(ErrorKind::NeverStarted { missing: vec![0], waited: timeout }.into())
            }
            Err(error) => Err(unreachable(error)),
        }
    }

    /// A broker listens before its id exists, so one attempt is enough.
    fn connect(&self, hello: Hello) -> Result<Connection> {
        let remote = HostInfo::here()?.routes_to(self.addresses.iter().copied());
        let mut addresses = vec![Address::local(&self.key)];
        addresses.extend(remote.into_iter().map(|ip| Address::Tcp((ip, self.port).into())));
        let endpoint = Endpoint { addresses, key: self.key.clone() };
        let connected = endpoint.connect(hello, EXCHANGE_TIMEOUT, &mut 0, &|| true)?;
        connected.map_err(|failure| unreachable(failure.attempts))
    }
}

/// An address of either family, in the 16 bytes that it takes in an id.
pub(super) fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    let action = "reach the process that made the id, which must stay alive and serves one group";
    Error::system(action, cause)
}

fn serve(mut listener: Listener) -> Result<()> {
    let mut root: Option<(Connection, Vec<u8>)> = None;
    let mut waiting = Vec::new();
    while root.as_ref().is_none_or(|(connection, _)| connection.is_open()) {
        let Some((hello, connection)) = listener.accept(Deadline::after(POLL_PERIOD))? else {
            continue;
        };
        let deadline = Deadline::after(EXCHANGE_TIMEOUT);
        if hello.rank != 0 {
            waiting.push(connection);
        } else {
            let frame = connection.recv(wire::MAX_PAYLOAD, deadline).context("hear from rank 0")?;
            if root.is_some() {
                connection.send_failure(&ErrorKind::DuplicateRank { duplicate: 0 }.into());
                continue;
            }
            connection.send(Kind::Data, &[], &[], deadline).context("answer rank 0")?;
            root = Some((connection, frame.payload));
        }
        if let Some((_, root_info)) = &root {
            // A rank that has gone is reported by rank 0, as missing.
            waiting
                .drain(..)
                .for_each(|rank| drop(rank.send(Kind::Data, root_info, &[], deadline)));
        }
    }
    Ok(())
}
