//! How newcomers and a running job connect to each other.
//!
//! 1. Each newcomer listens at the address of its [`UniqueId`].
//! 2. Each rank that stays in the job connects to it, and sends an [`Invitation`].
//! 3. The newcomers of one change connect to each other, at the addresses in the invitations.
//! 4. They tell each other, and then the job, whether they are ready.
//!
//! This file has the messages and the job's side. `listener.rs` has the newcomer's.

pub(crate) mod listener;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::address_book::AddressBook;
use super::endpoint::{Address, ConnectFailure, Endpoint};
use super::handshake::Hello;
use super::token::{MaskedToken, Token};
use super::unique_id::UniqueId;
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result};

const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// The first message on a connection to a newcomer.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant)] // it is only decoded, and taken apart at once
enum FirstMessage<T> {
    FromJob(Invitation<T>),
    /// From another newcomer, with the name in its [`Admission`].
    FromNewcomer(String),
}

/// What one of the job's ranks sends to one newcomer.
#[derive(Serialize, Deserialize)]
struct Invitation<T> {
    admission: Admission,
    /// The job's token.
    token: MaskedToken,
    /// The rank, address and key of each newcomer that this one connects to. The rest connect to
    /// it.
    connect_to: Vec<(usize, Option<SocketAddr>, MaskedToken)>,
    payload: T,
}

/// The part of an invitation that is the same from all of the job's ranks.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Admission {
    /// Identifies the change's newcomers: see [`describe`].
    name: String,
    /// The job's ranks that will connect.
    inviters: RankSet,
    newcomers: RankSet,
    /// The rank that the job means this newcomer to have.
    rank: usize,
}

/// A newcomer's endpoint. The Unix socket comes first: ranks on its host need it for descriptors.
fn endpoint(key: Token, address: Option<SocketAddr>) -> Endpoint {
    let addresses = [Address::local(&key)].into_iter().chain(address.map(Address::Tcp)).collect();
    Endpoint { addresses, key }
}

/// Names the newcomers and their ids, whatever their order, and without revealing an id.
pub(crate) fn describe(newcomers: &[(usize, UniqueId)]) -> String {
    let one = |(rank, id): &(usize, UniqueId)| {
        format!("admit({rank}, id {})", hex::encode(&id.token().prove("label", &[])[..8]))
    };
    let mut all = Vec::from_iter(newcomers.iter().map(one));
    all.sort();
    all.join(", ")
}

fn peer_error(peer: usize, error: &io::Error, deadline: Deadline) -> Error {
    match error.kind() {
        io::ErrorKind::TimedOut => {
            ErrorKind::Unresponsive { call: "joining".into(), peer, waited: deadline.limit }
        }
        _ => ErrorKind::PeerLost { peer },
    }
    .into()
}

/// Sends each newcomer an invitation with `payload`, and waits until all are ready. Each of the
/// `inviters` calls this. An error from `keep_waiting` ends the wait.
pub(crate) fn invite(
    newcomers: &[(usize, UniqueId)],
    (address_book, inviters): (&AddressBook, RankSet),
    payload: impl Serialize,
    deadline: Deadline,
    keep_waiting: impl Fn() -> Result<()>,
) -> Result<Vec<(usize, Connection)>> {
    let hello = Hello { rank: address_book.rank, num_ranks: address_book.host_infos.len() };
    let (mut missing, mut connections) = (newcomers.to_vec(), Vec::new());
    loop {
        for (rank, id) in std::mem::take(&mut missing) {
            let endpoint = endpoint(id.token(), id.address());
            match endpoint.connect(hello, deadline.limit, &mut 0, &|| keep_waiting().is_ok())? {
                Ok(connection) => {
                    let invitation =
                        invitation_for((rank, &id), newcomers, (address_book, inviters), &payload)?;
                    let message = wire::encode(&FirstMessage::FromJob(invitation));
                    connection
                        .send(Kind::Data, &message, &[], deadline)
                        .map_err(|error| peer_error(rank, &error, deadline))?;
                    connections.push((rank, connection));
                }
                Err(ConnectFailure { in_use: Some(address), .. }) => return Err(address.in_use()),
                Err(_) => missing.push((rank, id)),
            }
        }
        if missing.is_empty() {
            break;
        }
        keep_waiting()?;
        if deadline.remaining().is_none() {
            let missing = RankSet::from_iter(missing.iter().map(|&(rank, _)| rank)).to_vec();
            return Err(ErrorKind::NeverStarted { missing, waited: deadline.limit }.into());
        }
        std::thread::sleep(RETRY_PERIOD);
    }
    await_answers(&connections, deadline, keep_waiting).map(|()| connections)
}

/// Waits for every newcomer's answer, but fails as soon as one has gone: newcomers wait for each
/// other, so the rest may then never answer.
fn await_answers(
    connections: &[(usize, Connection)],
    deadline: Deadline,
    keep_waiting: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut awaited = Vec::from_iter(connections);
    while let Some(&&(first, _)) = awaited.first() {
        let limit = deadline
            .remaining()
            .ok_or_else(|| peer_error(first, &io::ErrorKind::TimedOut.into(), deadline))?;
        wire::wait_readable(awaited.iter().map(|pair| pair.1.as_fd()), limit.min(RETRY_PERIOD));
        keep_waiting()?;
        let closed = connections.iter().find(|(_, connection)| !connection.is_open());
        for pair @ (rank, connection) in std::mem::take(&mut awaited) {
            let answer = connection.try_recv(wire::MAX_PAYLOAD);
            match answer.map_err(|error| peer_error(*rank, &error, deadline))? {
                Some(frame) => drop(frame.into_data()?),
                None => awaited.push(pair),
            }
        }
        // A closed connection is reported after the answers, which may give the cause. It counts
        // even if that newcomer had answered.
        if let Some(&(peer, _)) = closed {
            return Err(ErrorKind::PeerLost { peer }.into());
        }
    }
    Ok(())
}

fn invitation_for<T>(
    (rank, id): (usize, &UniqueId),
    newcomers: &[(usize, UniqueId)],
    (address_book, inviters): (&AddressBook, RankSet),
    payload: T,
) -> Result<Invitation<T>> {
    // Of two newcomers the later in this order listens. So a newcomer that only its own host can
    // reach is the one that connects.
    let order = |rank: usize, id: &UniqueId| {
        (id.address().is_some_and(|address| !address.ip().is_loopback()), rank)
    };
    let key = id.token();
    let connect_to = newcomers
        .iter()
        .filter(|(other, theirs)| order(*other, theirs) > order(rank, id))
        .map(|(other, id)| Ok((*other, id.address(), MaskedToken::new(&id.token(), &key)?)))
        .collect::<Result<_>>()?;
    let (name, newcomers) = (describe(newcomers), newcomers.iter().map(|pair| pair.0).collect());
    Ok(Invitation {
        admission: Admission { name, inviters, newcomers, rank },
        token: MaskedToken::new(&address_book.token, &key)?,
        connect_to,
        payload,
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

    pub(super) fn pair() -> (Connection, Connection) {
        let (one, other) = UnixStream::pair().unwrap();
        (Connection::new(one), Connection::new(other))
    }

    #[test]
    fn the_job_stops_waiting_once_a_newcomer_that_had_accepted_is_gone() {
        let ((to_first, first), (to_second, _silent)) = (pair(), pair());
        first.send(Kind::Data, &[], &[], Deadline::now()).unwrap();
        drop(first);
        let connections = [(1, to_first), (2, to_second)];
        let error = await_answers(&connections, Deadline::after(TIMEOUT), || Ok(())).unwrap_err();
        assert_eq!(*error.kind(), ErrorKind::PeerLost { peer: 1 });
    }
}
