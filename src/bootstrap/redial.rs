//! Making a TCP control connection again, after it was cut.
//!
//! Each end listens at the IP address that the connection had there, and gives the other a
//! [`ReturnAddress`] beforehand.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::endpoint::{Address, Endpoint};
use super::handshake::Hello;
use super::listener::Listener;
use super::token::{Nonce, Token, random};
use super::wire::{Connection, Kind};
use crate::base::{Deadline, Result};

/// The listener is a watchdog's, which answers within milliseconds unless it is stopped.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);

/// Where a peer can be reached again, and the number by which it knows our connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ReturnAddress {
    port: u16,
    nonce: Nonce,
    link: usize,
}

impl ReturnAddress {
    /// Tries once to connect to the peer at `ip`. `None` unless it has [`welcome`]d the connection.
    pub fn connect(self, ip: IpAddr, token: &Token) -> Option<Connection> {
        let addresses = vec![Address::Tcp((ip, self.port).into())];
        let endpoint = Endpoint { addresses, key: token.derive(&self.nonce) };
        let hello = Hello { rank: self.link, num_ranks: 0 };
        let connection = endpoint.connect(hello, HANDSHAKE_TIMEOUT, &mut 0, &|| true).ok()?.ok()?;
        connection.recv(0, Deadline::after(HANDSHAKE_TIMEOUT)).ok().map(|_| connection)
    }
}

/// Tells the other end of an accepted connection that this end will use it.
pub(crate) fn welcome(connection: &Connection) -> bool {
    connection.send(Kind::Data, &[], &[], Deadline::now()).is_ok()
}

/// A listener for each of this host's addresses that a control connection uses.
#[derive(Default)]
pub(crate) struct RedialListeners(BTreeMap<IpAddr, (Listener, Nonce)>);

impl RedialListeners {
    /// Listens at `ip` if this does not yet, and gives the address for connection number `link`.
    pub fn return_address(
        &mut self,
        ip: IpAddr,
        token: &Token,
        link: usize,
    ) -> Result<ReturnAddress> {
        let (listener, nonce) = match self.0.entry(ip) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let nonce = random()?;
                let listener = Listener::at(&[Address::Tcp((ip, 0).into())], token.derive(&nonce))?;
                entry.insert((listener, nonce))
            }
        };
        Ok(ReturnAddress { port: listener.port().unwrap_or_default(), nonce: *nonce, link })
    }

    /// A connection whose handshake is complete, with its number. This does not block.
    pub fn accept(&mut self) -> Option<(usize, Connection)> {
        let mut listeners = self.0.values_mut();
        let (hello, connection) =
            listeners.find_map(|(listener, _)| listener.accept(Deadline::now()).ok()?)?;
        Some((hello.rank, connection))
    }
}
