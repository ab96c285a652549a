//! The all-gather with which a job starts, over a connection from every rank to rank 0.

use std::borrow::Cow;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::endpoint::{Address, ConnectFailure, Endpoint};
use super::handshake::Hello;
use super::listener::Listener;
use super::token::Token;
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::{Deadline, Error, ErrorKind, Result, check_rank};

/// How much longer than rank 0 the others wait, so that they get its error about who is missing.
/// Rank 0 also keeps listening this long after a bad hello, so that late ranks get that error too.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// The least and the most time between two attempts to reach rank 0.
const RETRY_PERIODS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];
/// How long rank 0 waits for the ranks of its own host before it calls `Widen`.
const WIDEN_AFTER: Duration = Duration::from_secs(2);

/// Makes the error for a peer with another token, with the address that this rank has tried. `None`
/// unless the user chooses the token.
pub(super) type MismatchError<'a> = Option<&'a dyn Fn(usize, Option<&Address>) -> Error>;

/// Makes a listener of one host listen to other hosts too, and gives the token that their ranks
/// have. That is then the job's.
pub(super) type Widen<'a> = Option<&'a dyn Fn(&mut Listener) -> Option<Token>>;

/// One attempt to reach rank 0, given how long this rank has waited and how long a handshake may
/// take.
pub(super) type Dial<'a> =
    &'a dyn Fn(Duration, Duration) -> Result<Result<Connection, ConnectFailure>>;

/// A rank's end of the star: made by `root` on rank 0 and `join` elsewhere, then `all_gather`.
pub(super) struct StarBootstrap {
    rank: usize,
    num_ranks: usize,
    pub timeout: Duration,
    /// The job's token, if rank 0 has changed it by `Widen`.
    pub token: Option<Token>,
    /// Rank 0 has one to each of ranks 1 and up, in order. The others have one, to rank 0.
    connections: Vec<Connection>,
    /// The first failure, which every later all-gather gives again.
    error: Option<Error>,
}

impl StarBootstrap {
    fn new(Hello { rank, num_ranks }: Hello, timeout: Duration) -> Self {
        Self { rank, num_ranks, timeout, token: None, connections: Vec::new(), error: None }
    }

    /// On rank 0: accepts all other ranks, and then lets them go on.
    pub fn root(
        listener: Listener,
        num_ranks: usize,
        timeout: Duration,
        mismatch: MismatchError<'_>,
        widen: Widen<'_>,
    ) -> Result<Self> {
        let mut star = Self::new(Hello { rank: 0, num_ranks }, timeout);
        let outcome = star.accept_all(listener, mismatch, widen);
        star.propagate_error(outcome).map(|()| star)
    }

    /// On the other ranks: connects to rank 0, and waits until it has accepted all.
    pub fn join(
        endpoint: &Endpoint,
        hello: Hello,
        timeout: Duration,
        mismatch: MismatchError<'_>,
    ) -> Result<Self> {
        Self::dial(
            &|_, limit| endpoint.connect(hello, limit, &mut 0, &|| true),
            hello,
            timeout,
            mismatch,
        )
    }

    /// A `join` to a rank 0 whose address is not known beforehand.
    pub fn dial(
        dial: Dial<'_>,
        hello: Hello,
        timeout: Duration,
        mismatch: MismatchError<'_>,
    ) -> Result<Self> {
        let mut star = Self::new(hello, timeout);
        let connection = star.connect_to_root(dial, mismatch)?;
        let ack = connection.recv(wire::MAX_PAYLOAD, star.deadline_with_grace());
        let ack = ack.map_err(|error| star.peer_error(0, &error))?.into_data()?;
        star.token = wire::decode(&ack.payload)?;
        star.connections.push(connection);
        Ok(star)
    }

    fn accept_all(
        &mut self,
        mut listener: Listener,
        mismatch: MismatchError<'_>,
        widen: Widen<'_>,
    ) -> Result<()> {
        let mut deadline = Deadline::after(self.timeout);
        let mut widen = widen.zip(Some(Deadline::after(WIDEN_AFTER.min(self.timeout))));
        let mut ranks = Vec::new();
        let mut bad_hello = None;
        while ranks.len() + 1 < self.num_ranks {
            let accepted = match listener.accept(widen.map_or(deadline, |(_, sooner)| sooner)) {
                Ok(accepted) => accepted,
                Err(error) => {
                    let (error, connected) = (error.on(0), std::mem::take(&mut self.connections));
                    listener.reject_all(
                        &error,
                        connected,
                        self.num_ranks - 1,
                        Deadline::after(GRACE),
                    );
                    return Err(error);
                }
            };
            let Some((hello, connection)) = accepted else {
                if let Some((widen, _)) = widen.take() {
                    self.token = widen(&mut listener);
                    continue;
                }
                let missing =
                    Vec::from_iter((1..self.num_ranks).filter(|rank| !ranks.contains(rank)));
                let rejected =
                    missing.iter().find(|&&rank| listener.wrong_key_ranks.contains(rank));
                let wrong_token = mismatch.zip(rejected).map(|(error, &rank)| error(rank, None));
                let absent = ErrorKind::NeverStarted { missing, waited: self.timeout };
                return Err(bad_hello
                    .or(wrong_token)
                    .or(listener.shortage)
                    .unwrap_or(absent.into()));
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
            if bad_hello.is_none() && problem.is_some() {
                (bad_hello, deadline) = (problem, Deadline::after(GRACE));
            }
            let index = ranks.partition_point(|&rank| rank < hello.rank);
            ranks.insert(index, hello.rank);
            self.connections.insert(index, connection);
        }
        // Closed before any rank goes on, so that the job's next group can use the address.
        drop(listener);
        bad_hello.map_or(Ok(()), Err)?;
        // Ranks of other hosts have the token already, and it never crosses a network.
        self.send_to_each(|to| wire::encode(&self.token.as_ref().filter(|_| to.is_unix())).into())
    }

    fn connect_to_root(&self, dial: Dial<'_>, mismatch: MismatchError<'_>) -> Result<Connection> {
        let (began, deadline) = (Instant::now(), Deadline::after(self.timeout));
        loop {
            match dial(began.elapsed(), self.deadline_with_grace().limit)? {
                Ok(connection) => return Ok(connection),
                Err(ConnectFailure { in_use: Some(address), wrong_key, .. }) => {
                    let mismatch = mismatch.filter(|_| wrong_key);
                    return Err(
                        mismatch.map_or_else(|| address.in_use(), |it| it(0, Some(&address)))
                    );
                }
                Err(_) if deadline.remaining().is_some() => {
                    let [least, most] = RETRY_PERIODS;
                    std::thread::sleep((began.elapsed() / 20).clamp(least, most));
                }
                Err(ConnectFailure { attempts, .. }) => {
                    tracing::warn!("rank {} cannot reach rank 0: {attempts}", self.rank);
                    return Err(
                        ErrorKind::NeverStarted { missing: vec![0], waited: self.timeout }.into()
                    );
                }
            }
        }
    }

    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let outcome =
            if self.rank == 0 { self.gather_on_root(bytes) } else { self.gather_from_root(bytes) };
        self.propagate_error(outcome)
    }

    fn gather_on_root(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = Deadline::after(self.timeout);
        let mut parts = vec![Vec::new(); self.num_ranks];
        parts[0] = bytes.to_vec();
        let mut missing: Vec<usize> = (1..self.num_ranks).collect();
        while let Some(&first) = missing.first() {
            let timed_out = || self.peer_error(first, &io::ErrorKind::TimedOut.into());
            let sources = missing.iter().map(|rank| self.connections[rank - 1].as_fd());
            wire::wait_readable(sources, deadline.remaining().ok_or_else(timed_out)?);
            for rank in std::mem::take(&mut missing) {
                match self.connections[rank - 1].try_recv(wire::MAX_PAYLOAD) {
                    Ok(Some(frame)) => parts[rank] = frame.into_data()?.payload,
                    Ok(None) => missing.push(rank),
                    Err(error) => return Err(self.peer_error(rank, &error)),
                }
            }
        }
        let with_length = |part: &Vec<u8>| [&(part.len() as u32).to_le_bytes(), &part[..]].concat();
        let all = Vec::from_iter(parts.iter().flat_map(with_length));
        self.send_to_each(|_| (&all).into()).map(|()| parts)
    }

    fn gather_from_root(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (connection, deadline) = (&self.connections[0], self.deadline_with_grace());
        // If the send fails, rank 0 is gone, and the error that it sent first says more.
        let _ = connection.send(Kind::Data, bytes, &[], deadline);
        let frame = connection.recv(wire::MAX_PAYLOAD, deadline);
        let all = frame.map_err(|error| self.peer_error(0, &error))?.into_data()?.payload;
        let mut rest = &all[..];
        let next = || {
            let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
            rest.split_off(..length as usize).map(<[u8]>::to_vec)
        };
        Ok(std::iter::from_fn(next).collect())
    }

    fn send_to_each<'a>(&self, bytes: impl Fn(&Connection) -> Cow<'a, [u8]>) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        (1..).zip(&self.connections).try_for_each(|(rank, connection)| {
            connection
                .send(Kind::Data, &bytes(connection), &[], deadline)
                .map_err(|error| self.peer_error(rank, &error))
        })
    }

    /// If `outcome` is an error, sends it to the connected ranks and keeps it for all later calls.
    fn propagate_error<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            let error = error.on(self.rank);
            self.connections.iter().for_each(|connection| connection.send_failure(&error));
            self.error.insert(error).clone()
        })
    }

    fn deadline_with_grace(&self) -> Deadline {
        Deadline::after(self.timeout.saturating_add(GRACE))
    }

    fn peer_error(&self, peer: usize, error: &io::Error) -> Error {
        if error.kind() != io::ErrorKind::TimedOut {
            return ErrorKind::PeerLost { peer }.into();
        }
        let call = "the group's all-gather".into();
        ErrorKind::Unresponsive { call, peer, waited: self.timeout }.into()
    }
}
