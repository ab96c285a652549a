//! Meeting rank 0 at a place that all ranks know beforehand, with the user's token.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::endpoint::{Address, Endpoint};
use super::handshake::Hello;
use super::listener::Listener;
use super::master::{Master, is_in_use};
use super::secret::Secret;
use super::star::{MismatchError, StarBootstrap};
use super::token::Token;
use crate::base::{Error, ErrorKind, Result, open_files};

/// What Debian and Ubuntu give for a host's own name. Other hosts cannot reach it.
pub(super) const OWN_NAME: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// One address or more.
pub(super) fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let invalid = |why| Error::invalid(format!("the master address {why}"));
    let found = address.to_socket_addrs().or_else(|error| {
        open_files::check("look up the master address")?;
        Err(invalid(format!("is bad: {error}")))
    })?;
    let found = Vec::from_iter(found.filter(|address| address.port() != 0));
    if found.is_empty() { Err(invalid("needs a port other than 0".into())) } else { Ok(found) }
}

/// Where rank 0 of a named job is.
#[derive(Clone)]
pub(super) enum Root {
    /// At a Unix socket. With a `Master`, ranks of other hosts may yet come there.
    ThisHost(Address, Option<Master>),
    /// At one of a name's addresses.
    Addresses(Vec<SocketAddr>),
    Master(Master),
}

impl Root {
    fn listen(&self, key: &Token) -> Result<Listener> {
        let mut listener = Listener::default();
        match self {
            Self::ThisHost(address, _) => listener.add(address, key)?,
            Self::Master(master) => master.listen(&mut listener, key)?,
            Self::Addresses(addresses) => {
                let mut addresses = Vec::from_iter(BTreeSet::from_iter(addresses.iter().copied()));
                if let Some(own) = addresses.iter().find(|address| address.ip() == OWN_NAME) {
                    addresses = vec![(Ipv6Addr::UNSPECIFIED, own.port()).into()];
                }
                let add = |&address: &SocketAddr| listener.add(&Address::Tcp(address), key).err();
                let errors = Vec::from_iter(addresses.iter().filter_map(add));
                // A name may also have addresses that this host lacks.
                let is_fatal = |error: &&Error| is_in_use(error) || errors.len() == addresses.len();
                errors.iter().find(is_fatal).cloned().map_or(Ok(()), Err)?;
            }
        }
        Ok(listener)
    }

    fn join(
        &self,
        key: &Token,
        hello: Hello,
        timeout: Duration,
        mismatch: MismatchError<'_>,
    ) -> Result<StarBootstrap> {
        let addresses = match self {
            Self::ThisHost(address, _) => vec![address.clone()],
            Self::Addresses(addresses) => addresses.iter().copied().map(Address::Tcp).collect(),
            Self::Master(master) => {
                let dial = |waited, limit| master.connect(key, hello, waited, limit);
                return StarBootstrap::dial(&dial, hello, timeout, mismatch);
            }
        };
        StarBootstrap::join(&Endpoint { addresses, key: key.clone() }, hello, timeout, mismatch)
    }

    /// Forms the star, on any rank.
    pub fn meet(
        &self,
        (job, secret): (&str, &Secret),
        hello: Hello,
        timeout: Duration,
    ) -> Result<(Token, StarBootstrap)> {
        let token = secret.token(job);
        let mismatch = |peer, address: String| {
            Error::from(ErrorKind::TokenMismatch { peer, address, cure: secret.how_to_share() })
        };
        if hello.rank != 0 {
            let mismatch = |peer, at: Option<&Address>| {
                mismatch(peer, at.map(Address::to_string).unwrap_or_default())
            };
            let mut star = self.join(&token, hello, timeout, Some(&mismatch))?;
            return Ok((star.token.take().unwrap_or(token), star));
        }
        let listener = self.listen(&token)?;
        let address = listener.describe().to_owned();
        if secret.is_none() && listener.port().is_some() {
            tracing::warn!(
                "this job is unauthenticated: its token is `none`, so whoever reaches {address} \
                 can join it"
            );
        }
        let widen = |listener: &mut Listener| match self {
            Self::ThisHost(_, Some(master)) => admit_other_hosts(master, listener),
            _ => None,
        };
        let mismatch = |peer, _: Option<&Address>| mismatch(peer, address.clone());
        let mut star =
            StarBootstrap::root(listener, hello.num_ranks, timeout, Some(&mismatch), Some(&widen))?;
        Ok((star.token.take().unwrap_or(token), star))
    }
}

/// For a rank 0 whose `MASTER_ADDR` is `localhost`, while ranks of other hosts have its name. The
/// job most likely has no such ranks, so a failure is no error, and without a token nothing opens.
fn admit_other_hosts(master: &Master, listener: &mut Listener) -> Option<Token> {
    let secret = Secret::from_env().or_else(|| Secret::from_users_file().ok());
    let token = secret.filter(|secret| !secret.is_none())?.token("");
    master.listen(listener, &token).ok().map(|()| token)
}
