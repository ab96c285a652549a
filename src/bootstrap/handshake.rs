//! The handshake in which both ends of a connection prove that they have its key, without sending
//! it.
//!
//! The listener sends a nonce. The client responds with its [`Hello`], a nonce of its own and a
//! proof over all three. Only then does the listener send its proof, so an outsider learns nothing
//! from it. The same two messages carry the key exchange of `cipher.rs`. The proofs cover each end's
//! wish for encryption, so nobody on the way can turn it off.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cipher::{self, KeyExchange};
use super::token::{Nonce, Proof, Token, random};
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::Deadline;

const MAX_MESSAGE: usize = 1024;
/// What a listener sends in place of its proof to a client with another key.
const REJECTION: &str = "wrong token";

/// The two ends have different keys. This is the payload of an `InvalidData` error.
#[derive(Debug, thiserror::Error)]
#[error("it has another token")]
pub(super) struct WrongKey {
    /// The rank that the client claims to be.
    pub rank: usize,
}

impl WrongKey {
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    fn of(hello: Hello) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, Self { rank: hello.rank })
    }
}

/// Who the client is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub rank: usize,
    pub num_ranks: usize,
}

/// The listener's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    nonce: Nonce,
    wants_encryption: bool,
    /// The `MASTER_PORT` of the listener's job, if that is how its ranks find it.
    pub master_port: Option<u16>,
}

/// What the client says of itself.
#[derive(Serialize, Deserialize)]
struct Claim {
    hello: Hello,
    nonce: Nonce,
    is_encrypted: bool,
}

/// A proof, and with encryption that end's half of the key exchange.
#[derive(Serialize, Deserialize)]
struct Credentials(Proof, Vec<u8>);

fn wants_encryption(connection: &Connection) -> bool {
    // The job's start reports a bad value.
    !connection.is_unix() && cipher::is_wanted().unwrap_or(true)
}

fn send(connection: &Connection, message: &impl Serialize) -> io::Result<()> {
    // A new connection always has room for so short a message.
    connection.send(Kind::Data, &wire::encode(message), &[], Deadline::now())
}

fn decode<T: DeserializeOwned>(frame: wire::Frame) -> io::Result<T> {
    wire::decode(&frame.payload).map_err(|_| io::ErrorKind::InvalidData.into())
}

/// The client's side of the handshake. `InvalidData` means that the listener is not of this job.
pub(super) fn authenticate(
    connection: &mut Connection,
    key: &Token,
    hello: Hello,
    deadline: Deadline,
    keep_waiting: &dyn Fn() -> bool,
) -> io::Result<()> {
    Challenge::read(connection, deadline, keep_waiting)?.answer(
        connection,
        key,
        hello,
        deadline,
        keep_waiting,
    )
}

impl Challenge {
    /// The first half of [`authenticate`], which sends nothing.
    pub fn read(
        connection: &Connection,
        deadline: Deadline,
        keep_waiting: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        decode(connection.recv_while(MAX_MESSAGE, deadline, keep_waiting)?)
    }

    /// The second half.
    pub fn answer(
        &self,
        connection: &mut Connection,
        key: &Token,
        hello: Hello,
        deadline: Deadline,
        keep_waiting: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let is_encrypted = self.wants_encryption || wants_encryption(connection);
        let claim = Claim { hello, nonce: random().map_err(io::Error::other)?, is_encrypted };
        let transcript = wire::encode(&(self, &claim));
        let mut exchange =
            is_encrypted.then(|| KeyExchange::new(key, &transcript, true)).transpose()?;
        let ours = exchange.as_mut().map(KeyExchange::write).transpose()?.unwrap_or_default();
        send(connection, &(claim, Credentials(key.prove("dialler", &transcript), ours)))?;
        let reply = connection.recv_while(MAX_MESSAGE, deadline, keep_waiting)?;
        if reply.payload == wire::encode(&REJECTION) {
            return Err(WrongKey::of(hello));
        }
        let Credentials(proof, theirs) = decode(reply)?;
        if !key.verify("listener", &transcript, &proof) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if let Some(mut exchange) = exchange {
            exchange.read(&theirs)?;
            connection.encrypt(exchange.finish()?);
        }
        connection.is_client = true;
        Ok(())
    }
}

/// The listener's side of the handshake, which never blocks: `start`, then `poll` until it ends.
pub(super) struct PendingHandshake {
    pub connection: Connection,
    key: Token,
    challenge: Challenge,
}

impl PendingHandshake {
    pub fn start(connection: Connection, key: Token, master_port: Option<u16>) -> io::Result<Self> {
        let nonce = random().map_err(io::Error::other)?;
        let challenge =
            Challenge { nonce, wants_encryption: wants_encryption(&connection), master_port };
        send(&connection, &challenge).map(|()| Self { connection, key, challenge })
    }

    /// The client's hello, once its proof has arrived and is right.
    pub fn poll(&mut self) -> io::Result<Option<Hello>> {
        let Self { connection, key, challenge } = self;
        let Some(frame) = connection.try_recv(MAX_MESSAGE)? else {
            return Ok(None);
        };
        let (claim, Credentials(proof, theirs)): (Claim, _) = decode(frame)?;
        let transcript = wire::encode(&(&*challenge, &claim));
        if !key.verify("dialler", &transcript, &proof) {
            send(connection, &REJECTION)?;
            return Err(WrongKey::of(claim.hello));
        }
        let proof = key.prove("listener", &transcript);
        if claim.is_encrypted || challenge.wants_encryption {
            let mut exchange = KeyExchange::new(key, &transcript, false)?;
            exchange.read(&theirs)?;
            send(connection, &Credentials(proof, exchange.write()?))?;
            connection.encrypt(exchange.finish()?);
        } else {
            send(connection, &Credentials(proof, Vec::new()))?;
        }
        Ok(Some(claim.hello))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    const HELLO: Hello = Hello { rank: 3, num_ranks: 4 };

    fn pair() -> (Connection, Connection) {
        let (a, b) = UnixStream::pair().unwrap();
        (Connection::new(a), Connection::new(b))
    }

    fn soon() -> Deadline {
        Deadline::after(Duration::from_secs(20))
    }

    fn start(listener: Connection) -> PendingHandshake {
        PendingHandshake::start(listener, Token::of(b"ours"), None).unwrap()
    }

    fn finish(mut pending: PendingHandshake) -> io::Result<Hello> {
        std::iter::repeat_with(|| pending.poll()).find_map(Result::transpose).unwrap()
    }

    #[test]
    fn only_equal_keys_pass() {
        for (theirs, ok) in [("ours", true), ("other", false)] {
            let (mut client, listener) = pair();
            let pending = start(listener);
            let run_client = move || {
                authenticate(&mut client, &Token::of(theirs.as_bytes()), HELLO, soon(), &|| true)
            };
            let client_thread = std::thread::spawn(run_client);
            let found = finish(pending);
            assert_eq!(found.ok().map(|hello| hello.rank), ok.then_some(3));
            assert_eq!(client_thread.join().unwrap().is_ok(), ok);
        }
    }

    #[test]
    fn a_replayed_response_fools_neither_side() {
        let (mut client, recorder) = pair();
        let client_thread = std::thread::spawn(move || {
            authenticate(&mut client, &Token::of(b"ours"), HELLO, soon(), &|| true)
        });
        let challenge = Challenge { nonce: [7; 16], wants_encryption: false, master_port: None };
        send(&recorder, &challenge).unwrap();
        let response: (Claim, Credentials) =
            decode(recorder.recv(MAX_MESSAGE, soon()).unwrap()).unwrap();
        send(&recorder, &response.1).unwrap();
        assert_eq!(client_thread.join().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);

        let (replayer, listener) = pair();
        let pending = start(listener);
        send(&replayer, &response).unwrap();
        assert!(finish(pending).is_err());
    }
}
