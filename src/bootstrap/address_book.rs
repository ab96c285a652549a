//! What a rank needs to connect to the others of its job.

use super::endpoint::{Contact, Endpoint};
use super::host_info::HostInfo;
use super::listener::{Listener, Reach};
use super::mesh::Sockets;
use super::token::Token;
use crate::base::{Error, ErrorKind, RankSet, Result};

#[derive(Clone)]
pub(crate) struct AddressBook {
    pub rank: usize,
    /// By place.
    pub sites: Vec<HostInfo>,
    pub token: Token,
}

impl AddressBook {
    /// Those that Unix sockets reach, this rank among them.
    pub fn beside(&self) -> RankSet {
        RankSet::all(self.sites.len())
            .filter(|peer| self.sites[peer].is_beside(&self.sites[self.rank]))
    }

    /// Opens a listener that `callers` can reach, and that is no more exposed than that takes.
    pub(super) fn listen(&self, callers: RankSet, sockets: Sockets) -> Result<(Listener, Contact)> {
        let (ours, unix) = (&self.sites[self.rank], sockets == Sockets::Nearest);
        let reach = |caller: usize| match &self.sites[caller] {
            theirs if unix && ours.is_beside(theirs) => Reach::Nowhere,
            theirs if ours.shares_loopback(theirs) => Reach::Loopback,
            _ => Reach::Anywhere,
        };
        Listener::open(&self.token, unix, callers.iter().map(reach).max().unwrap_or(Reach::Nowhere))
    }

    pub(super) fn endpoint(&self, peer: usize, contact: &Contact) -> Endpoint {
        contact.endpoint(&self.token, &self.sites[self.rank], &self.sites[peer])
    }

    pub fn no_route(&self, peer: usize, reason: String) -> Error {
        ErrorKind::NoRoute { peer, host: self.sites[peer].name.clone(), reason }.into()
    }
}
