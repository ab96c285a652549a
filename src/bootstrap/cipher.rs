//! The encryption of TCP connections, by the Noise protocol.
//!
//! Both ends have the connection's key, from which Noise and a fresh key exchange make one for each
//! direction. The stream is then a series of *records*: a length of two bytes, and that much
//! ciphertext. A record that is altered, repeated or left out ends the connection.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::SendFlags;
use snow::{Builder, HandshakeState, TransportState};

use super::token::Token;
use crate::base::{Result, env};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const HANDSHAKE_BYTES: usize = 48;
const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
/// The most bytes that one record carries.
pub(crate) const MAX_PLAINTEXT: usize = u16::MAX as usize - TAG_BYTES;
pub(crate) const MAX_RECORD: usize = LENGTH_BYTES + u16::MAX as usize;

/// Whether this process asks for encryption. A connection has it if either end does.
pub(super) fn is_wanted() -> Result<bool> {
    Ok(env::choice("EBUF_ENCRYPTION", [("on", true), ("off", false)])?.unwrap_or(true))
}

fn invalid(_: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "encrypted bytes were altered on the way")
}

/// One end of the key exchange. The client calls `write` and `read`, the listener `read` and
/// `write`, and then both call `finish`.
pub(super) struct KeyExchange(HandshakeState);

impl KeyExchange {
    /// Both ends must give the same `transcript`, which is new for each connection.
    pub fn new(key: &Token, transcript: &[u8], is_client: bool) -> io::Result<Self> {
        let key = key.prove("encryption", transcript);
        let builder = Builder::new(PROTOCOL.parse().map_err(invalid)?);
        let builder = builder.psk(0, &key).map_err(invalid)?;
        let state = if is_client { builder.build_initiator() } else { builder.build_responder() };
        state.map(Self).map_err(invalid)
    }

    pub fn write(&mut self) -> io::Result<Vec<u8>> {
        let mut message = vec![0; HANDSHAKE_BYTES];
        self.0.write_message(&[], &mut message).map(|_| message).map_err(invalid)
    }

    pub fn read(&mut self, message: &[u8]) -> io::Result<()> {
        self.0.read_message(message, &mut []).map(drop).map_err(invalid)
    }

    pub fn finish(self) -> io::Result<Cipher> {
        let noise = Box::new(self.0.into_transport_mode().map_err(invalid)?);
        Ok(Cipher { noise, records: Vec::new(), sent: 0 })
    }
}

/// How many bytes the record at the start of `bytes` has, as far as they show it.
pub(crate) fn record_bytes(bytes: &[u8]) -> usize {
    LENGTH_BYTES + bytes.first_chunk().map_or(0, |&length| u16::from_le_bytes(length).into())
}

/// A connection's keys, and the records that its socket has yet to take.
pub(crate) struct Cipher {
    noise: Box<TransportState>,
    records: Vec<u8>,
    /// The bytes already sent of `records`.
    sent: usize,
}

impl Cipher {
    /// Makes a record of 1 to `MAX_PLAINTEXT` bytes, for `flush` to send.
    pub fn seal(&mut self, plaintext: &[u8]) -> io::Result<()> {
        let (start, length) = (self.records.len() + LENGTH_BYTES, plaintext.len() + TAG_BYTES);
        self.records.extend((length as u16).to_le_bytes());
        self.records.resize(start + length, 0);
        self.noise.write_message(plaintext, &mut self.records[start..]).map(drop).map_err(invalid)
    }

    pub fn unsent_bytes(&self) -> usize {
        self.records.len() - self.sent
    }

    /// Sends what the socket has room for, and says whether that was anything.
    pub fn flush(&mut self, socket: impl AsFd) -> io::Result<bool> {
        if self.unsent_bytes() == 0 {
            return Ok(false);
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let outcome = rustix::net::send(socket, &self.records[self.sent..], flags);
        if matches!(outcome, Err(Errno::AGAIN | Errno::INTR)) {
            return Ok(false);
        }
        // After an error nothing more can be sent.
        self.sent += outcome.unwrap_or(self.unsent_bytes());
        if self.unsent_bytes() == 0 {
            self.records.clear();
            self.sent = 0;
        }
        Ok(outcome.map(|_| true)?)
    }

    /// Decrypts a whole record into `room`, which is as long as the record or longer, and gives the
    /// number of bytes. It may write over all of that length.
    pub fn open(&mut self, record: &[u8], room: &mut [u8]) -> io::Result<usize> {
        self.noise.read_message(&record[LENGTH_BYTES..], room).map_err(invalid)
    }

    /// The two ends of a connection.
    #[cfg(test)]
    pub fn pair() -> [Self; 2] {
        let end = |is_client| KeyExchange::new(&Token::of(b"key"), b"", is_client).unwrap();
        let [mut client, mut listener] = [true, false].map(end);
        listener.read(&client.write().unwrap()).unwrap();
        client.read(&listener.write().unwrap()).unwrap();
        [client, listener].map(|end| end.finish().unwrap())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(cipher: &mut Cipher, plaintext: &[u8]) -> Vec<u8> {
        cipher.seal(plaintext).unwrap();
        std::mem::take(&mut cipher.records)
    }

    #[test]
    fn a_record_opens_only_unaltered_once_in_order_and_in_its_direction() {
        let [mut ours, mut theirs] = Cipher::pair();
        let [first, second] = [b"first", b"again"].map(|text| record(&mut ours, text));
        let mut room = [0; 64];
        assert_eq!(record_bytes(&first), first.len());
        assert!(ours.open(&first, &mut room).is_err() && theirs.open(&second, &mut room).is_err());
        for index in LENGTH_BYTES..first.len() {
            let mut altered = first.clone();
            altered[index] ^= 1;
            assert!(theirs.open(&altered, &mut room).is_err());
        }
        assert_eq!((theirs.open(&first, &mut room).unwrap(), &room[..5]), (5, &b"first"[..]));
        assert!(theirs.open(&first, &mut room).is_err());
    }
}
