//! How the two ends of a connection show each other that they have its key, without sending it.
//!
//! The listener sends a nonce. The dialler answers with who it is, a nonce of its own and a proof
//! over all three. Only then does the listener prove itself, so a stranger learns nothing from it.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::token::{Nonce, Proof, Token, random};
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::Deadline;

const MAX_MESSAGE: usize = 1024;
/// What a listener says in place of its proof.
const REFUSAL: &str = "wrong token";

/// The two ends have different keys. It comes inside an `InvalidData`.
#[derive(Debug, thiserror::Error)]
#[error("it has another token")]
pub(super) struct WrongKey {
    /// The dialler's rank, by its own account.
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

/// Who has dialled.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub rank: usize,
    pub num_ranks: usize,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    hello: Hello,
    nonce: Nonce,
    proof: Proof,
}

fn transcript(challenge: &Nonce, hello: Hello, nonce: &Nonce) -> Vec<u8> {
    wire::encode(&(challenge, hello, nonce))
}

fn say(connection: &Connection, message: &impl Serialize) -> io::Result<()> {
    // A new connection always has room for this little.
    connection.send(Kind::Data, &wire::encode(message), &[], Deadline::now())
}

fn read<T: DeserializeOwned>(frame: wire::Frame) -> io::Result<T> {
    wire::decode(&frame.payload).map_err(|_| io::ErrorKind::InvalidData.into())
}

/// The dialler's side. `InvalidData` means that the listener is not of this job.
pub(super) fn introduce(
    connection: &Connection,
    key: &Token,
    hello: Hello,
    deadline: Deadline,
    go_on: &dyn Fn() -> bool,
) -> io::Result<()> {
    let challenge: Nonce = read(connection.recv_while(MAX_MESSAGE, deadline, go_on)?)?;
    let nonce = random().map_err(io::Error::other)?;
    let transcript = transcript(&challenge, hello, &nonce);
    say(connection, &Answer { hello, nonce, proof: key.prove("dialler", &transcript) })?;
    let verdict = connection.recv_while(MAX_MESSAGE, deadline, go_on)?;
    if verdict.payload == wire::encode(&REFUSAL) {
        return Err(WrongKey::of(hello));
    }
    let proof: Proof = read(verdict)?;
    key.accepts("listener", &transcript, &proof)
        .then_some(())
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// The listener's side, which never waits.
pub(super) struct Stranger {
    pub connection: Connection,
    challenge: Nonce,
}

impl Stranger {
    pub fn challenge(connection: Connection) -> io::Result<Self> {
        let challenge = random().map_err(io::Error::other)?;
        say(&connection, &challenge).map(|()| Self { connection, challenge })
    }

    /// Who it is, once it has answered rightly.
    pub fn examine(&self, key: &Token) -> io::Result<Option<Hello>> {
        let Some(frame) = self.connection.try_recv(MAX_MESSAGE)? else {
            return Ok(None);
        };
        let Answer { hello, nonce, proof } = read(frame)?;
        let transcript = transcript(&self.challenge, hello, &nonce);
        if !key.accepts("dialler", &transcript, &proof) {
            say(&self.connection, &REFUSAL)?;
            return Err(WrongKey::of(hello));
        }
        say(&self.connection, &key.prove("listener", &transcript)).map(|()| Some(hello))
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

    fn verdict(stranger: &Stranger, key: &Token) -> io::Result<Hello> {
        std::iter::repeat_with(|| stranger.examine(key)).find_map(Result::transpose).unwrap()
    }

    #[test]
    fn only_equal_keys_get_through() {
        for (theirs, ok) in [("ours", true), ("other", false)] {
            let (dialler, listener) = pair();
            let stranger = Stranger::challenge(listener).unwrap();
            let dial =
                move || introduce(&dialler, &Token::of(theirs.as_bytes()), HELLO, soon(), &|| true);
            let dialled = std::thread::spawn(dial);
            let found = verdict(&stranger, &Token::of(b"ours"));
            assert_eq!(found.ok().map(|hello| hello.rank), ok.then_some(3));
            assert_eq!(dialled.join().unwrap().is_ok(), ok);
        }
    }

    #[test]
    fn a_recorded_answer_opens_nothing_and_proves_no_listener() {
        let (key, (dialler, recorder)) = (Token::of(b"ours"), pair());
        let dialled = std::thread::spawn(move || {
            introduce(&dialler, &Token::of(b"ours"), HELLO, soon(), &|| true)
        });
        say(&recorder, &[7u8; 16]).unwrap();
        let answer: Answer = read(recorder.recv(MAX_MESSAGE, soon()).unwrap()).unwrap();
        say(&recorder, &answer.proof).unwrap();
        assert_eq!(dialled.join().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);

        let (replayer, listener) = pair();
        let stranger = Stranger::challenge(listener).unwrap();
        say(&replayer, &answer).unwrap();
        assert!(verdict(&stranger, &key).is_err());
    }
}
