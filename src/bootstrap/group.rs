//! A group of ranks that have found each other, and its all-gather on the CPU.

use rustix_futex_sync::Mutex;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::address_book::AddressBook;
use super::agree::Agree;
use super::host_info::HostInfo;
use super::star::StarBootstrap;
use super::token::Token;
use super::wire;
use super::wire::MAX_PAYLOAD;
use crate::base::{
    ByRank, DEFAULT_TIMEOUT, Error, ErrorContext, ErrorKind, ProcessLocal, Result, check_rank,
};
use crate::protocol::abi::MAX_RANKS;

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
}

/// What carries a group's all-gather.
enum Transport {
    Star(StarBootstrap),
    Custom(Box<dyn Bootstrap>),
}

/// Ranks that have found each other: 1 to 64 processes or threads, on any number of hosts.
///
/// A group comes from [`from_env`](Self::from_env), [`Rendezvous::join`](crate::Rendezvous::join)
/// or [`from_bootstrap`](Self::from_bootstrap). [`split`](Self::split) and [`grid`](Self::grid)
/// make smaller groups of it. Collective calls must come in the same order on all ranks.
///
/// A group can build any number of buffers, one at a time. They do not need it afterwards. Its
/// buffers, and their errors, know ranks by their numbers in it.
pub struct Group {
    rank: usize,
    num_ranks: usize,
    local_rank: usize,
    /// Each rank's number in the job, which is the group that all splits started from.
    global_ranks: Vec<usize>,
    pub(crate) job_size: usize,
    pub(crate) address_book: AddressBook,
    transport: ProcessLocal<Mutex<Transport>>,
}

impl Agree for Group {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        let parts = self.all_gather(&wire::encode(&ours))?;
        ByRank::of(parts.iter().map(|part| Some(wire::decode(part).flatten())))
    }
}

pub(crate) fn check_rank_slot(rank: usize, num_ranks: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&num_ranks) {
        return Err(Error::invalid(format!("a group has 1 to {MAX_RANKS} ranks, not {num_ranks}")));
    }
    check_rank(rank, num_ranks)
}

impl Group {
    /// Forms a group over the caller's control plane. This is collective.
    pub fn from_bootstrap(bootstrap: impl Bootstrap) -> Result<Self> {
        let (rank, num_ranks) = (bootstrap.rank(), bootstrap.num_ranks());
        let mut group =
            Self::new(rank, num_ranks, Token::of(&[]), Transport::Custom(Box::new(bootstrap)));
        let ours = check_rank_slot(rank, num_ranks).and_then(|()| Ok((rank, Token::new()?)));
        let (claims, mut tokens): (Vec<_>, Vec<_>) = group.agree(ours)?.values().cloned().unzip();
        group.address_book.token = tokens.swap_remove(0);
        match claims.iter().enumerate().find(|(index, claim)| index != *claim) {
            None => group.gather_host_infos(None),
            Some((_, &claim)) if claims.iter().filter(|&&other| other == claim).count() > 1 => {
                Err(Error::from(ErrorKind::DuplicateRank { duplicate: claim }).on(claim))
            }
            Some((index, &claim)) => {
                Err(Error::invalid(format!("the bootstrap gathers this rank in place {index}"))
                    .on(claim))
            }
        }
    }

    /// Forms a group over a connected star. This is collective. Without a launcher's `local_rank`,
    /// the ranks of each host are numbered in rank order.
    pub(super) fn from_star(
        rank: usize,
        num_ranks: usize,
        local_rank: Option<usize>,
        token: Token,
        star: StarBootstrap,
    ) -> Result<Self> {
        Self::new(rank, num_ranks, token, Transport::Star(star)).gather_host_infos(local_rank)
    }

    fn new(rank: usize, num_ranks: usize, token: Token, transport: Transport) -> Self {
        Self {
            rank,
            num_ranks,
            local_rank: rank,
            global_ranks: (0..num_ranks.min(MAX_RANKS)).collect(),
            job_size: num_ranks,
            address_book: AddressBook { rank, host_infos: Vec::new(), token },
            transport: ProcessLocal::new(Mutex::new(transport)),
        }
    }

    fn gather_host_infos(self, local_rank: Option<usize>) -> Result<Self> {
        let host_infos = HostInfo::of_all(&self)?;
        let is_local = |host: &&HostInfo| host.shares_unix_sockets(&host_infos[self.rank]);
        let local_rank =
            local_rank.unwrap_or(host_infos[..self.rank].iter().filter(is_local).count());
        Ok(Self {
            local_rank,
            address_book: AddressBook { host_infos, ..self.address_book },
            ..self
        })
    }

    /// The group of `members`, given by their numbers in this one, in which this rank is `rank`.
    pub(super) fn subgroup(&self, rank: usize, members: &[usize], star: StarBootstrap) -> Self {
        let AddressBook { host_infos, token, .. } = &self.address_book;
        let host_infos = members.iter().map(|&member| host_infos[member].clone()).collect();
        Self {
            local_rank: self.local_rank,
            global_ranks: members.iter().map(|&member| self.global_ranks[member]).collect(),
            job_size: self.job_size,
            address_book: AddressBook { rank, host_infos, token: token.clone() },
            ..Self::new(rank, members.len(), token.clone(), Transport::Star(star))
        }
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.transport.get().map(drop).map_err(|error| error.on(self.rank))
    }

    pub(super) fn timeout(&self) -> Duration {
        match &*self.transport.lock() {
            Transport::Star(star) => star.timeout,
            Transport::Custom(_) => DEFAULT_TIMEOUT,
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn num_ranks(&self) -> usize {
        self.num_ranks
    }

    /// The first rank's number, which is 0.
    pub fn first_rank(&self) -> usize {
        0
    }

    /// The last rank's number.
    pub fn last_rank(&self) -> usize {
        self.num_ranks - 1
    }

    /// The rank of this group before this one. The first rank gets the last.
    pub fn prev_rank(&self) -> usize {
        self.rank.checked_sub(1).unwrap_or(self.last_rank())
    }

    /// The rank of this group after this one. The last rank gets the first.
    pub fn next_rank(&self) -> usize {
        (self.rank + 1) % self.num_ranks
    }

    /// Whether this is the first rank.
    pub fn is_first(&self) -> bool {
        self.rank == self.first_rank()
    }

    /// Whether this is the last rank.
    pub fn is_last(&self) -> bool {
        self.rank == self.last_rank()
    }

    /// For each rank of this group, its number in the whole job, before any [`split`](Self::split).
    pub fn global_ranks(&self) -> &[usize] {
        &self.global_ranks
    }

    /// This rank's number among those of the job on its host, by which it chooses its GPU.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Every rank's `bytes` (at most 16 MiB each), in rank order. It is collective and blocks, and
    /// is meant for set-up and reports.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check_process()?;
        let parts = match &mut *self.transport.lock() {
            Transport::Star(star) if bytes.len() > MAX_PAYLOAD => {
                star.propagate_error(Err(Error::invalid(format!(
                    "a group gathers at most {MAX_PAYLOAD} bytes from a rank, not {}",
                    bytes.len()
                ))))
            }
            Transport::Star(star) => star.all_gather(bytes),
            Transport::Custom(bootstrap) => {
                bootstrap.all_gather(bytes).context("gather through the bootstrap")
            }
        };
        match parts.map_err(|error| error.on(self.rank))? {
            parts if parts.len() == self.num_ranks => Ok(parts),
            parts => Err(Error::invalid(format!(
                "the bootstrap gathered {} parts from {} ranks",
                parts.len(),
                self.num_ranks
            ))
            .on(self.rank)),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank)
            .field("num_ranks", &self.num_ranks)
            .field("local_rank", &self.local_rank)
            .field("global_ranks", &self.global_ranks)
            .finish_non_exhaustive()
    }
}
