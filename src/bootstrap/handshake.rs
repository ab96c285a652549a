//! The handshake in which both ends of a connection prove that they have its key, without sending
//! it.
//!
//! The listener sends a nonce. The client responds with its [`Hello`], a nonce of its own and a
//! proof over all three. Only then does the listener send its proof, so an outsider learns nothing
//! from it.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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

/// The client's response to the listener's nonce.
#[derive(Serialize, Deserialize)]
struct Response {
    hello: Hello,
    nonce: Nonce,
    proof: Proof,
}

fn transcript(challenge: &Nonce, hello: Hello, nonce: &Nonce) -> Vec<u8> {
    wire::encode(&(challenge, hello, nonce))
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
    connection: &Connection,
    key: &Token,
    hello: Hello,
    deadline: Deadline,
    keep_waiting: &dyn Fn() -> bool,
) -> io::Result<()> {
    let challenge: Nonce = decode(connection.recv_while(MAX_MESSAGE, deadline, keep_waiting)?)?;
    let nonce = random().map_err(io::Error::other)?;
    let transcript = transcript(&challenge, hello, &nonce);
    send(connection, &Response { hello, nonce, proof: key.prove("dialler", &transcript) })?;
    let reply = connection.recv_while(MAX_MESSAGE, deadline, keep_waiting)?;
    if reply.payload == wire::encode(&REJECTION) {
        return Err(WrongKey::of(hello));
    }
    let proof: Proof = decode(reply)?;
    key.verify("listener", &transcript, &proof)
        .then_some(())
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// The listener's side of the handshake, which never blocks: `start`, then `poll` until it ends.
pub(super) struct PendingHandshake {
    pub connection: Connection,
    challenge: Nonce,
}

impl PendingHandshake {
    pub fn start(connection: Connection) -> io::Result<Self> {
        let challenge = random().map_err(io::Error::other)?;
        send(&connection, &challenge).map(|()| Self { connection, challenge })
    }

    /// The client's hello, once its proof has arrived and is right.
    pub fn poll(&self, key: &Token) -> io::Result<Option<Hello>> {
        let Some(frame) = self.connection.try_recv(MAX_MESSAGE)? else {
            return Ok(None);
        };
        let Response { hello, nonce, proof } = decode(frame)?;
        let transcript = transcript(&self.challenge, hello, &nonce);
        if !key.verify("dialler", &transcript, &proof) {
            send(&self.connection, &REJECTION)?;
            return Err(WrongKey::of(hello));
        }
        send(&self.connection, &key.prove("listener", &transcript)).map(|()| Some(hello))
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

    fn finish(pending: &PendingHandshake, key: &Token) -> io::Result<Hello> {
        std::iter::repeat_with(|| pending.poll(key)).find_map(Result::transpose).unwrap()
    }

    #[test]
    fn only_equal_keys_pass() {
        for (theirs, ok) in [("ours", true), ("other", false)] {
            let (client, listener) = pair();
            let pending = PendingHandshake::start(listener).unwrap();
            let run_client = move || {
                authenticate(&client, &Token::of(theirs.as_bytes()), HELLO, soon(), &|| true)
            };
            let client_thread = std::thread::spawn(run_client);
            let found = finish(&pending, &Token::of(b"ours"));
            assert_eq!(found.ok().map(|hello| hello.rank), ok.then_some(3));
            assert_eq!(client_thread.join().unwrap().is_ok(), ok);
        }
    }

    #[test]
    fn a_replayed_response_fools_neither_side() {
        let (key, (client, recorder)) = (Token::of(b"ours"), pair());
        let client_thread = std::thread::spawn(move || {
            authenticate(&client, &Token::of(b"ours"), HELLO, soon(), &|| true)
        });
        send(&recorder, &[7u8; 16]).unwrap();
        let response: Response = decode(recorder.recv(MAX_MESSAGE, soon()).unwrap()).unwrap();
        send(&recorder, &response.proof).unwrap();
        assert_eq!(client_thread.join().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);

        let (replayer, listener) = pair();
        let pending = PendingHandshake::start(listener).unwrap();
        send(&replayer, &response).unwrap();
        assert!(finish(&pending, &key).is_err());
    }
}
