//! The start of a job: from ranks that can gather, to ranks that know each other's hosts.

use rustix_futex_sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::address_book::AddressBook;
use super::agree::Agree;
use super::host_info::HostInfo;
use super::star::StarBootstrap;
use super::token::Token;
use super::{cipher, wire};
use crate::base::{
    ByRank, Error, ErrorContext, ErrorKind, MAX_JOB_RANKS, Result, Scale, check_rank,
};
use crate::protocol;

/// An engine's own control plane, used for set-up in place of a [`Rendezvous`](crate::Rendezvous).
/// It carries the job's token, so whoever can read it can join.
pub trait Bootstrap: Send + 'static {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn num_ranks(&self) -> usize;

    /// Gives every rank's bytes, in rank order. Lengths differ between ranks. It should fail, not
    /// wait for ever, if a rank is missing.
    fn all_gather(
        &mut self,
        bytes: &[u8],
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>>;

    /// What [`Rendezvous::timeout`](crate::Rendezvous::timeout) is to other groups, once this one has
    /// formed. The default is `torch.distributed`'s, 30 minutes.
    fn timeout(&self) -> Duration {
        Duration::from_secs(30 * 60)
    }
}

pub(super) fn check_rank_slot(rank: usize, num_ranks: usize) -> Result<()> {
    if !(1..=MAX_JOB_RANKS).contains(&num_ranks) {
        return Err(Error::invalid(format!(
            "a group has 1 to {MAX_JOB_RANKS} ranks, not {num_ranks}"
        )));
    }
    check_rank(rank, num_ranks)
}

enum Transport {
    Star(StarBootstrap),
    Custom(Box<dyn Bootstrap>),
}

/// Ranks that have found each other. They gather through the star or the caller's bootstrap, which
/// is needed only until the control plane runs.
pub(crate) struct JobStart {
    pub rank: usize,
    num_ranks: usize,
    /// The launcher's number for this rank among those of its host.
    pub local_rank: Option<usize>,
    pub timeout: Duration,
    token: Token,
    transport: Mutex<Transport>,
}

impl JobStart {
    pub(super) fn over_star(
        (rank, num_ranks): (usize, usize),
        local_rank: Option<usize>,
        token: Token,
        star: StarBootstrap,
    ) -> Self {
        let (timeout, transport) = (star.timeout, Mutex::new(Transport::Star(star)));
        Self { rank, num_ranks, local_rank, timeout, token, transport }
    }

    /// Checks the ranks' numbers, and shares a token. This is collective.
    pub fn over_bootstrap(bootstrap: Box<dyn Bootstrap>) -> Result<Self> {
        let (rank, num_ranks, timeout) =
            (bootstrap.rank(), bootstrap.num_ranks(), bootstrap.timeout());
        let (token, transport) = (Token::of(&[]), Mutex::new(Transport::Custom(bootstrap)));
        let start = Self { rank, num_ranks, local_rank: None, timeout, token, transport };
        let ours = check_rank_slot(rank, num_ranks).and_then(|()| Ok((rank, Token::new()?)));
        let (claims, mut tokens): (Vec<_>, Vec<_>) = start.agree(ours)?.values().cloned().unzip();
        match claims.iter().enumerate().find(|(index, claim)| index != *claim) {
            None => Ok(Self { token: tokens.swap_remove(0), ..start }),
            Some((_, &claim)) if claims.iter().filter(|&&other| other == claim).count() > 1 => {
                Err(Error::from(ErrorKind::DuplicateRank { duplicate: claim }).on(claim))
            }
            Some((index, &claim)) => {
                Err(Error::invalid(format!("the bootstrap gathers this rank in place {index}"))
                    .on(claim))
            }
        }
    }

    /// Checks that the ranks can work together, and finds their hosts. This is collective.
    pub fn meet(&self, scale: Result<Scale>) -> Result<(AddressBook, Scale)> {
        let version = cipher::is_wanted().map(|_| protocol::VERSION);
        self.agree(version)?.check_setting("the protocol version", u32::to_string)?;
        let scales = self.agree(scale)?;
        scales.check_setting("EBUF_PLAY_LARGE", |scale| format!("{scale:?}"))?;
        let (rank, token) = (self.rank, self.token.clone());
        Ok((AddressBook { rank, host_infos: HostInfo::of_all(self)?, token }, *scales.first()))
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let parts = match &mut *self.transport.lock() {
            Transport::Star(star) => star.all_gather(bytes)?,
            Transport::Custom(bootstrap) => {
                bootstrap.all_gather(bytes).context("gather through the bootstrap")?
            }
        };
        if parts.len() == self.num_ranks {
            return Ok(parts);
        }
        let (found, expected) = (parts.len(), self.num_ranks);
        Err(Error::invalid(format!("the bootstrap gathered {found} parts from {expected} ranks")))
    }
}

impl Agree for JobStart {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        let parts = self.all_gather(&wire::encode(&ours)).map_err(|error| error.on(self.rank))?;
        ByRank::of(parts.iter().map(|part| Some(wire::decode(part).flatten())))
    }
}
