//! A newcomer's side of joining: it gathers its connections, and tells the job if it is ready.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{Admission, FirstMessage, Invitation, RETRY_PERIOD, endpoint, peer_error};
use crate::base::{Deadline, Error, ErrorKind, Result};
use crate::bootstrap::endpoint::{ConnectFailure, Endpoint};
use crate::bootstrap::handshake::Hello;
use crate::bootstrap::listener::Listener;
use crate::bootstrap::star::GRACE;
use crate::bootstrap::token::Token;
use crate::bootstrap::unique_id::UniqueId;
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Connection, Kind};

/// The connections that a newcomer has so far.
struct Connections<T> {
    key: Token,
    /// From the job, by rank. All of these invitations have the same admission.
    job: BTreeMap<usize, (Invitation<T>, Connection)>,
    /// To other newcomers, by the admission's name and rank. They are kept if the job gives up,
    /// since the other end may not know that, and serve again if the job repeats that admission.
    newcomers: BTreeMap<(String, usize), Connection>,
    /// Why the last attempt to connect to another newcomer failed.
    connect_error: Option<String>,
}

impl<T: DeserializeOwned> Connections<T> {
    fn add(&mut self, rank: usize, connection: Connection, deadline: Deadline) -> Result<()> {
        let Ok(frame) = connection.recv(wire::MAX_PAYLOAD, deadline) else { return Ok(()) };
        match wire::decode(&frame.payload).inspect_err(|error| connection.send_failure(error))? {
            FirstMessage::FromNewcomer(name) => {
                drop(self.newcomers.insert((name, rank), connection))
            }
            FirstMessage::FromJob(invitation) => {
                self.job.retain(|_, (earlier, _)| earlier.admission == invitation.admission);
                self.job.insert(rank, (invitation, connection));
            }
        }
        Ok(())
    }

    /// Once all of the job's ranks have connected, tries to connect to the newcomers that they
    /// name. Gives the admission and the job's token if no connection is missing.
    fn try_complete(&mut self, deadline: Deadline) -> Result<Option<(Admission, Token)>> {
        self.job.retain(|_, (_, connection)| connection.is_open());
        self.newcomers.retain(|_, connection| connection.is_open());
        let Some((Invitation { admission, token, connect_to, .. }, inviter)) =
            self.job.values().next()
        else {
            return Ok(None);
        };
        if !self.job.keys().copied().eq(admission.inviters.iter()) {
            return Ok(None);
        }
        let hello = Hello { rank: admission.rank, num_ranks: admission.newcomers.len() };
        let message = wire::encode(&FirstMessage::<()>::FromNewcomer(admission.name.clone()));
        for (other, address, key) in connect_to {
            let Entry::Vacant(entry) = self.newcomers.entry((admission.name.clone(), *other))
            else {
                continue;
            };
            let endpoint = endpoint(key.unmask(&self.key), *address);
            match endpoint.connect(hello, deadline.limit, &mut 0, &|| inviter.is_open())? {
                Ok(connection) if connection.send(Kind::Data, &message, &[], deadline).is_ok() => {
                    entry.insert(connection);
                }
                Ok(_) => {}
                Err(ConnectFailure { attempts, .. }) => {
                    self.connect_error = Some(format!("rank {other} was not reached ({attempts})"));
                }
            }
        }
        let mut others = admission.newcomers.iter().filter(|&other| other != admission.rank);
        Ok(others
            .all(|other| self.newcomers.contains_key(&(admission.name.clone(), other)))
            .then(|| (admission.clone(), token.unmask(&self.key))))
    }

    fn not_admitted(&self, waited: Duration) -> Error {
        let detail =
            self.connect_error.iter().map(|why| format!(", and of the other newcomers {why}"));
        let cause =
            format!("none admitted this rank within {waited:?}{}", String::from_iter(detail));
        Error::system("join a job", cause)
    }

    /// Accepts and connects until no connection is missing.
    fn wait_for_all(
        &mut self,
        listener: &mut Listener,
        deadline: Deadline,
    ) -> Result<(Admission, Token)> {
        loop {
            let wait = if self.job.is_empty() { deadline } else { Deadline::after(RETRY_PERIOD) };
            if let Some((Hello { rank, .. }, connection)) = listener.accept(wait)? {
                self.add(rank, connection, deadline)?;
            }
            if let Some(complete) = self.try_complete(deadline)? {
                return Ok(complete);
            }
            if deadline.remaining().is_none() {
                return Err(listener.shortage.take().unwrap_or(self.not_admitted(deadline.limit)));
            }
        }
    }

    /// Sends `error` to the job's ranks, if any has connected.
    fn give_up(self, listener: Listener, error: Error) -> Error {
        let Some((Invitation { admission, .. }, _)) = self.job.values().next() else {
            return error;
        };
        let (error, expected) = (error.on(admission.rank), admission.inviters.len());
        let connected = self.job.into_values().map(|(_, connection)| connection).collect();
        listener.reject_all(&error, connected, expected, Deadline::after(GRACE));
        error
    }
}

/// A newcomer's connections while the job waits for its answer: `receive`, prepare, then `answer`.
pub(crate) struct JoinListener<T> {
    pub token: Token,
    /// The rank that the job means this newcomer to have.
    pub rank: usize,
    /// The payload of each inviter, in ascending order of rank like the connections.
    pub payloads: Vec<(usize, T)>,
    job: Vec<(usize, Connection)>,
    newcomers: Vec<(usize, Connection)>,
}

impl<T: DeserializeOwned> JoinListener<T> {
    /// Waits until this newcomer is connected to the job's ranks and to the other newcomers. A job
    /// that gives up meanwhile may try again.
    pub fn receive(id: &UniqueId, deadline: Deadline) -> Result<Self> {
        let Endpoint { addresses, key } = endpoint(id.token(), id.address());
        let mut listener = Listener::at(&addresses, key.clone())?;
        let mut connections = Connections {
            key,
            job: BTreeMap::new(),
            newcomers: BTreeMap::new(),
            connect_error: None,
        };
        let (admission, token) = match connections.wait_for_all(&mut listener, deadline) {
            Ok(complete) => complete,
            Err(error) => return Err(connections.give_up(listener, error)),
        };
        let split = |(rank, (invitation, connection)): (_, (Invitation<T>, _))| {
            ((rank, invitation.payload), (rank, connection))
        };
        let (payloads, job) = connections.job.into_iter().map(split).unzip();
        let ours =
            connections.newcomers.into_iter().filter(|((name, _), _)| *name == admission.name);
        let newcomers = ours.map(|((_, rank), connection)| (rank, connection)).collect();
        Ok(Self { token, rank: admission.rank, payloads, job, newcomers })
    }

    /// Tells the job whether all newcomers are ready, and if so gives the connections.
    pub fn answer<R>(
        self,
        outcome: Result<R>,
        deadline: Deadline,
    ) -> Result<(R, Vec<(usize, Connection)>)> {
        send_outcome(&self.newcomers, &outcome);
        let outcome = self.lowest_error(outcome.as_ref().err(), deadline).map_or(outcome, Err);
        send_outcome(&self.job, &outcome);
        outcome.map(|ready| (ready, self.job.into_iter().chain(self.newcomers).collect()))
    }

    /// The error of the lowest newcomer that has one, so that all give the same.
    ///
    /// If the job gives up, a newcomer that lacked a connection waits for its next try and never
    /// answers. That try needs this rank too, so it must not wait here.
    fn lowest_error(&self, ours: Option<&Error>, deadline: Deadline) -> Option<Error> {
        let closed = || self.job.iter().find(|(_, connection)| !connection.is_open());
        let theirs = self.newcomers.iter().filter_map(|(rank, connection)| {
            let frame = connection.recv_while(wire::MAX_PAYLOAD, deadline, &|| closed().is_none());
            let error = match frame {
                Ok(frame) => frame.into_data().err()?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return None,
                Err(error) => peer_error(*rank, &error, deadline),
            };
            Some((*rank, error))
        });
        let all = theirs.chain(ours.map(|error| (self.rank, error.clone())));
        let lowest = all.min_by_key(|(rank, _)| *rank).map(|(_, error)| error);
        lowest.or_else(|| closed().map(|&(peer, _)| ErrorKind::PeerLost { peer }.into()))
    }
}

fn send_outcome<R>(connections: &[(usize, Connection)], outcome: &Result<R>) {
    for (_, connection) in connections {
        match outcome {
            // A failed send is ignored: if that rank is gone, its connection shows it soon enough.
            Ok(_) => drop(connection.send(Kind::Data, &[], &[], Deadline::now())),
            Err(error) => connection.send_failure(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::join::tests::{TIMEOUT, pair};

    #[test]
    fn a_newcomer_stops_waiting_for_another_once_the_job_has_given_up() {
        let ((to_job, job), (to_other, _silent)) = (pair(), pair());
        drop(job);
        let listener = JoinListener::<()> {
            token: UniqueId::new().unwrap().token(),
            rank: 1,
            payloads: Vec::new(),
            job: vec![(0, to_job)],
            newcomers: vec![(2, to_other)],
        };
        let error = listener.answer(Ok(()), Deadline::after(TIMEOUT)).err().unwrap();
        assert_eq!(*error.kind(), ErrorKind::PeerLost { peer: 0 });
    }
}
