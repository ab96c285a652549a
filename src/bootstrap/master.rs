//! Rank 0 at `MASTER_ADDR` and `MASTER_PORT`.
//!
//! PyTorch's own store listens on that port, so rank 0 takes the first free one after it. The other
//! ranks look the name up anew at each attempt, since it may appear only once rank 0's host runs.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::endpoint::{Address, ConnectFailure};
use super::handshake::{Challenge, Hello, WrongKey};
use super::listener::Listener;
use super::token::Token;
use super::wire::Connection;
use crate::base::{Deadline, Error, ErrorKind, Result, open_files};

const NUM_PORTS: usize = 8;
/// For how long the other ranks try only the first port, which rank 0 nearly always gets.
const FIRST_PORT_ALONE: Duration = Duration::from_secs(1);
/// The least and the most time that a port gets to show that it is rank 0's. Another program may
/// never say a word, and rank 0 may be slow.
const CHALLENGE_TIMEOUTS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// The time that rank 0 gives a port which it cannot have, to show the same.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Master {
    pub host: String,
    /// `MASTER_PORT`, which is below 65535.
    pub port: u16,
}

impl Master {
    fn ports(&self) -> impl Iterator<Item = u16> {
        (self.port + 1..=u16::MAX).take(NUM_PORTS)
    }

    /// On rank 0: listens on all addresses, since there the name may stand for a loopback address.
    pub fn listen(&self, listener: &mut Listener, key: &Token) -> Result<()> {
        listener.master_port = Some(self.port);
        let mut outcome = Ok(());
        for port in self.ports() {
            outcome = listener.add(&Address::Tcp((Ipv6Addr::UNSPECIFIED, port).into()), key);
            let is_taken = outcome.as_ref().is_err_and(is_in_use);
            // Ranks could not tell two jobs with one `MASTER_PORT` apart, so the second must fail.
            let here = Address::Tcp((Ipv4Addr::LOCALHOST, port).into());
            if !is_taken || self.open(&here, NEIGHBOUR_TIMEOUT).is_ok() {
                break;
            }
        }
        outcome
    }

    /// On the other ranks: makes one attempt, after having `waited` so long. A handshake may take
    /// `timeout`. The outer error is this rank's own, which another attempt would not cure.
    pub fn connect(
        &self,
        key: &Token,
        hello: Hello,
        waited: Duration,
        timeout: Duration,
    ) -> Result<Result<Connection, ConnectFailure>> {
        let mut attempts = Vec::new();
        let hosts = match (&*self.host, 0).to_socket_addrs() {
            Ok(found) => found.collect(),
            Err(error) => {
                open_files::check("look up the master address")?;
                attempts.push(format!("MASTER_ADDR is {:?}: {error}", self.host));
                Vec::new()
            }
        };
        let patience = (waited / 4).clamp(CHALLENGE_TIMEOUTS[0], CHALLENGE_TIMEOUTS[1]);
        let num_ports = if waited < FIRST_PORT_ALONE { 1 } else { NUM_PORTS };
        for host in hosts {
            for (index, port) in self.ports().take(num_ports).enumerate() {
                let address = Address::Tcp(SocketAddr::new(host.ip(), port));
                let opened = self.open(&address, patience);
                let error = match opened.and_then(|(mut connection, challenge)| {
                    let deadline = Deadline::after(timeout);
                    challenge
                        .answer(&mut connection, key, hello, deadline, &|| true)
                        .map(|()| connection)
                }) {
                    Ok(connection) => return Ok(Ok(connection)),
                    Err(error) => error,
                };
                open_files::check_cause("connect to a peer", &error)?;
                if WrongKey::within(&error).is_some() {
                    let (in_use, wrong_key) = (Some(address), true);
                    return Ok(Err(ConnectFailure { in_use, wrong_key, attempts: String::new() }));
                }
                if index == 0 {
                    attempts.push(format!("{address}: {error}"));
                }
                if is_host_out_of_reach(&error) {
                    break;
                }
            }
        }
        Ok(Err(ConnectFailure { in_use: None, wrong_key: false, attempts: attempts.join("; ") }))
    }

    /// Connects, if the listener says within `patience` that it serves this `MASTER_PORT`.
    fn open(&self, address: &Address, patience: Duration) -> io::Result<(Connection, Challenge)> {
        let connection = address.connect()?;
        let challenge = Challenge::read(&connection, Deadline::after(patience), &|| true).ok();
        let challenge = challenge.filter(|it| it.master_port == Some(self.port));
        Ok((connection, challenge.ok_or_else(|| io::Error::other("another program has it"))?))
    }
}

pub(super) fn is_in_use(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::AddressInUse { .. })
}

fn is_host_out_of_reach(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<io::Error>());
    error.kind() == io::ErrorKind::NotConnected
        && cause.is_some_and(|cause| cause.kind() != io::ErrorKind::ConnectionRefused)
}
