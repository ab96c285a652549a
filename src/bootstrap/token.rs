//! A job's secret, and proofs of knowing it.

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::base::{ErrorContext, Result};

pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    // Requests of up to 256 bytes are always filled.
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .context("get random bytes")?;
    Ok(bytes)
}

/// A job's secret, or a key derived from it. It travels as it is through a launcher's service or a
/// caller's bootstrap, but over our own sockets only masked.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Token([u8; 32]);

impl Token {
    pub fn new() -> Result<Self> {
        random().map(Self)
    }

    pub fn of(secret: &[u8]) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// The key of one listener, which is of no use at any other.
    pub fn derive(&self, nonce: &Nonce) -> Self {
        Self(self.prove("key", nonce))
    }

    /// Masks the token so that only holders of `key` can read it, or unmasks a masked one. A nonce
    /// must be used for only one token.
    pub fn masked(&self, key: &Self, nonce: &Nonce) -> Self {
        let mask = key.prove("mask", nonce);
        Self(std::array::from_fn(|index| self.0[index] ^ mask[index]))
    }

    pub fn prove(&self, purpose: &str, message: &[u8]) -> Proof {
        self.mac(purpose, message).finalize().into_bytes().into()
    }

    /// Checks a proof in constant time.
    pub fn verify(&self, purpose: &str, message: &[u8], proof: &Proof) -> bool {
        self.mac(purpose, message).verify_slice(proof).is_ok()
    }

    fn mac(&self, purpose: &str, message: &[u8]) -> Hmac<Sha256> {
        let mut block = [0; 64];
        block[..32].copy_from_slice(&self.0);
        Hmac::new(&block.into()).chain_update(purpose).chain_update([0]).chain_update(message)
    }
}

/// A token that only the holders of a key can read.
#[derive(Serialize, Deserialize)]
pub(super) struct MaskedToken(Token, Nonce);

impl MaskedToken {
    pub fn new(token: &Token, key: &Token) -> Result<Self> {
        random().map(|nonce| Self(token.masked(key, &nonce), nonce))
    }

    pub fn unmask(&self, key: &Token) -> Token {
        self.0.masked(key, &self.1)
    }
}
