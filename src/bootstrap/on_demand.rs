//! Connections that the ranks of a large job make once they need them.
//!
//! Either rank of a pair may dial. After the handshake the listener *welcomes* the dialler, and the
//! dialler *confirms* with the nonce of its own listener, which tells it from an earlier holder of its
//! rank. Neither end uses the connection before that, so both may give it up without a loss.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use super::address_book::{AddressBook, Sockets};
use super::endpoint::{Address, Endpoint, Exposure, ListenerInfo};
use super::handshake::Hello;
use super::host_info::HostInfo;
use super::listener::Listener;
use super::token::Token;
use super::wire::{Connection, Kind};
use crate::base::{Deadline, RankSet, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a rank's peers dial it, for as long as the job runs.
pub(crate) struct PeerListener(Listener);

impl PeerListener {
    /// Makes `ours` a place that `clients` can reach. Gives a new listener if that takes one.
    pub fn reaching(
        address_book: &AddressBook,
        clients: RankSet,
        ours: &mut Option<ListenerInfo>,
    ) -> Result<Option<Self>> {
        let Some(info) = ours else {
            let (listener, info) = address_book.listen(clients, Sockets::Nearest)?;
            *ours = Some(info);
            return Ok(Some(Self(listener)));
        };
        let address = match address_book.exposure(clients, Sockets::Nearest) {
            exposure if exposure <= info.exposure => return Ok(None),
            Exposure::Anywhere => (Ipv6Addr::UNSPECIFIED, 0).into(),
            _ => (Ipv4Addr::LOCALHOST, 0).into(),
        };
        let key = address_book.token.derive(&info.nonce);
        let listener = Listener::at(&[Address::Tcp(address)], key)?;
        info.exposure = address_book.exposure(clients, Sockets::Nearest);
        info.port = listener.port();
        Ok(Some(Self(listener)))
    }

    /// A rank that has completed the handshake before the deadline.
    pub fn accept(&mut self, deadline: Deadline) -> Result<Option<(usize, Connection)>> {
        Ok(self.0.accept(deadline)?.map(|(hello, connection)| (hello.rank, connection)))
    }
}

/// How one rank reaches another's [`PeerListener`].
pub(crate) struct PeerAddress(Endpoint);

impl PeerAddress {
    pub fn new(token: &Token, listener: &ListenerInfo, [ours, theirs]: [&HostInfo; 2]) -> Self {
        Self(listener.endpoint(token, ours, theirs))
    }

    /// Tries once. `None` unless the peer has welcomed this `rank`.
    pub fn dial(&self, rank: usize) -> Option<Connection> {
        let hello = Hello { rank, num_ranks: 0 };
        let connection = self.0.connect(hello, HANDSHAKE_TIMEOUT, &mut 0, &|| true).ok()?.ok()?;
        connection.recv(0, Deadline::after(HANDSHAKE_TIMEOUT)).ok().map(|_| connection)
    }
}

/// On the dialler, whose listener is `ours`.
pub(crate) fn confirm(connection: &Connection, ours: &ListenerInfo) -> bool {
    connection.send(Kind::Data, &ours.nonce, &[], Deadline::now()).is_ok()
}

/// On the listener: whether the dialler confirms that its listener is `theirs`. Once it has been
/// welcomed it may use the connection, so only `keep_waiting` ends this wait.
pub(crate) fn await_confirmation(
    connection: &Connection,
    theirs: &ListenerInfo,
    keep_waiting: &dyn Fn() -> bool,
) -> bool {
    let for_ever = Deadline::after(Duration::MAX);
    let frame = connection.recv_while(theirs.nonce.len(), for_ever, keep_waiting);
    frame.is_ok_and(|frame| frame.payload == theirs.nonce)
}
