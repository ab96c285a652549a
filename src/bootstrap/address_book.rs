//! What a rank needs to connect to the others of its job.

use super::endpoint::{Endpoint, Exposure, ListenerInfo};
use super::host_info::HostInfo;
use super::listener::Listener;
use super::token::Token;
use crate::base::{Error, ErrorKind, RankSet, Result};

/// The kind of socket that connections between ranks are to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sockets {
    /// Unix sockets within a host, and TCP beyond it.
    Nearest,
    Tcp,
}

/// Every rank's host, and the job's token, from which each listener's key is derived.
#[derive(Clone)]
pub(crate) struct AddressBook {
    pub rank: usize,
    /// By rank slot.
    pub host_infos: Vec<HostInfo>,
    pub token: Token,
}

impl AddressBook {
    /// The ranks that Unix sockets reach from here, this one included.
    pub fn local_ranks(&self) -> RankSet {
        RankSet::all(self.host_infos.len())
            .filter(|peer| self.host_infos[peer].shares_unix_sockets(&self.host_infos[self.rank]))
    }

    /// Opens a listener that `clients` can reach, and that is no more exposed than that takes.
    pub(super) fn listen(
        &self,
        clients: RankSet,
        sockets: Sockets,
    ) -> Result<(Listener, ListenerInfo)> {
        Listener::open(&self.token, sockets == Sockets::Nearest, self.exposure(clients, sockets))
    }

    pub(super) fn exposure(&self, clients: RankSet, sockets: Sockets) -> Exposure {
        let (ours, unix) = (&self.host_infos[self.rank], sockets == Sockets::Nearest);
        let exposure = |client: usize| match &self.host_infos[client] {
            theirs if unix && ours.shares_unix_sockets(theirs) => Exposure::Nowhere,
            theirs if ours.shares_loopback(theirs) => Exposure::Loopback,
            _ => Exposure::Anywhere,
        };
        clients.iter().map(exposure).max().unwrap_or(Exposure::Nowhere)
    }

    pub(super) fn endpoint(&self, peer: usize, info: &ListenerInfo) -> Endpoint {
        info.endpoint(&self.token, &self.host_infos[self.rank], &self.host_infos[peer])
    }

    pub fn no_route(&self, peer: usize, reason: String) -> Error {
        ErrorKind::NoRoute { peer, host: self.host_infos[peer].name.clone(), reason }.into()
    }
}
