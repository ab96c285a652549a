//! A group's own all-gather: every rank talks to rank 0.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use super::endpoint::{Endpoint, Unreached};
use super::handshake::Hello;
use super::listener::Listener;
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::{Deadline, Error, ErrorKind, Result, check_rank};

/// How much longer than rank 0 the others wait, so that they hear its account of who is missing;
/// and how long rank 0 stays after a bad hello, so that late ranks hear of it too.
pub(super) const GRACE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(10);

/// Where the user chooses the token: the error for a rank that has another.
pub(super) type Mismatch<'a> = Option<&'a dyn Fn(usize) -> Error>;

pub(super) struct Hub {
    rank: usize,
    num_ranks: usize,
    pub timeout: Duration,
    /// On rank 0, to ranks 1 and up; elsewhere, to rank 0.
    links: Vec<Connection>,
    broken: Option<Error>,
}

impl Hub {
    /// On rank 0.
    pub fn host(
        listener: Listener,
        num_ranks: usize,
        timeout: Duration,
        mismatch: Mismatch<'_>,
    ) -> Result<Self> {
        let mut hub = Self { rank: 0, num_ranks, timeout, links: Vec::new(), broken: None };
        let outcome = hub.admit(listener, mismatch);
        hub.share(outcome).map(|()| hub)
    }

    /// On the others.
    pub fn join(
        endpoint: &Endpoint,
        Hello { rank, num_ranks }: Hello,
        timeout: Duration,
        mismatch: Mismatch<'_>,
    ) -> Result<Self> {
        let mut hub = Self { rank, num_ranks, timeout, links: Vec::new(), broken: None };
        hub.links.push(hub.dial(endpoint, mismatch)?);
        Ok(hub)
    }

    fn admit(&mut self, mut listener: Listener, mismatch: Mismatch<'_>) -> Result<()> {
        let mut deadline = Deadline::after(self.timeout);
        let mut ranks = Vec::new();
        let mut refusal = None;
        while ranks.len() + 1 < self.num_ranks {
            let arrival = match listener.accept(deadline) {
                Ok(arrival) => arrival,
                Err(error) => {
                    let (error, come) = (error.on(0), std::mem::take(&mut self.links));
                    listener.dismiss(&error, come, self.num_ranks - 1, Deadline::after(GRACE));
                    return Err(error);
                }
            };
            let Some((hello, connection)) = arrival else {
                let missing =
                    Vec::from_iter((1..self.num_ranks).filter(|rank| !ranks.contains(rank)));
                let turned_away = missing.iter().find(|&&rank| listener.turned_away.contains(rank));
                let wrong_token = mismatch.zip(turned_away).map(|(error, &rank)| error(rank));
                let absent = ErrorKind::NeverStarted { missing, waited: self.timeout };
                return Err(refusal.or(wrong_token).or(listener.shortage).unwrap_or(absent.into()));
            };
            let problem = if hello.num_ranks != self.num_ranks {
                Some(Error::from(ErrorKind::ConfigMismatch {
                    setting: "the number of ranks".into(),
                    ours: self.num_ranks.to_string(),
                    peer: hello.rank,
                    theirs: hello.num_ranks.to_string(),
                }))
            } else if hello.rank == 0 || ranks.contains(&hello.rank) {
                Some(ErrorKind::DuplicateRank { duplicate: hello.rank }.into())
            } else {
                check_rank(hello.rank, self.num_ranks).err()
            };
            if refusal.is_none() && problem.is_some() {
                (refusal, deadline) = (problem, Deadline::after(GRACE));
            }
            let place = ranks.partition_point(|&rank| rank < hello.rank);
            ranks.insert(place, hello.rank);
            self.links.insert(place, connection);
        }
        // Closed before anyone is welcomed, so the job's next group can have the same address.
        drop(listener);
        refusal.map_or_else(|| self.broadcast(&[]), Err)
    }

    fn dial(&self, endpoint: &Endpoint, mismatch: Mismatch<'_>) -> Result<Connection> {
        let deadline = Deadline::after(self.timeout);
        let hello = Hello { rank: self.rank, num_ranks: self.num_ranks };
        loop {
            match endpoint.dial(hello, self.patience().limit, &mut 0, &|| true)? {
                Ok(connection) => {
                    let welcome = connection.recv(wire::MAX_PAYLOAD, self.patience());
                    return welcome
                        .map_err(|error| self.blame(0, &error))?
                        .into_data()
                        .map(|_| connection);
                }
                Err(Unreached { taken: Some(error), wrong_key, .. }) => {
                    return Err(mismatch.filter(|_| wrong_key).map_or(error, |error| error(0)));
                }
                Err(_) if deadline.remaining().is_some() => std::thread::sleep(RETRY),
                Err(Unreached { attempts, .. }) => {
                    tracing::warn!("rank {} cannot reach rank 0: {attempts}", self.rank);
                    return Err(
                        ErrorKind::NeverStarted { missing: vec![0], waited: self.timeout }.into()
                    );
                }
            }
        }
    }

    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let outcome = if self.rank == 0 { self.collect(bytes) } else { self.contribute(bytes) };
        self.share(outcome)
    }

    fn collect(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::after(self.timeout);
        let mut parts = vec![Vec::new(); self.num_ranks];
        parts[0] = bytes.to_vec();
        let mut missing: Vec<usize> = (1..self.num_ranks).collect();
        while let Some(&first) = missing.first() {
            let late = || self.blame(first, &io::ErrorKind::TimedOut.into());
            let sources = missing.iter().map(|rank| self.links[rank - 1].as_fd());
            wire::wait_readable(sources, deadline.remaining().ok_or_else(late)?);
            for rank in std::mem::take(&mut missing) {
                match self.links[rank - 1].try_recv(wire::MAX_PAYLOAD) {
                    Ok(Some(frame)) => parts[rank] = frame.into_data()?.payload,
                    Ok(None) => missing.push(rank),
                    Err(error) => return Err(self.blame(rank, &error)),
                }
            }
        }
        parts.iter().try_for_each(|part| self.broadcast(part))?;
        Ok(parts)
    }

    fn contribute(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (link, deadline) = (&self.links[0], self.patience());
        // If rank 0 is gone, what it said before leaving is the better error.
        let _ = link.send(Kind::Data, bytes, &[], deadline);
        let receive = |_| {
            let frame =
                link.recv(wire::MAX_PAYLOAD, deadline).map_err(|error| self.blame(0, &error))?;
            Ok(frame.into_data()?.payload)
        };
        (0..self.num_ranks).map(receive).collect()
    }

    fn broadcast(&self, bytes: &[u8]) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        (1..).zip(&self.links).try_for_each(|(rank, link)| {
            link.send(Kind::Data, bytes, &[], deadline).map_err(|error| self.blame(rank, &error))
        })
    }

    /// A failure is final, and the other ranks get the same one.
    pub fn share<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            let error = error.on(self.rank);
            self.links.iter().for_each(|link| link.send_failure(&error));
            self.broken.insert(error).clone()
        })
    }

    fn patience(&self) -> Deadline {
        Deadline::after(self.timeout.saturating_add(GRACE))
    }

    fn blame(&self, peer: usize, error: &io::Error) -> Error {
        if error.kind() != io::ErrorKind::TimedOut {
            return ErrorKind::PeerLost { peer }.into();
        }
        let call = "the group's all-gather".into();
        ErrorKind::Unresponsive { call, peer, waited: self.timeout }.into()
    }
}
