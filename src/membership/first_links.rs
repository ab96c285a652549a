//! The connections with which ranks come into a job.

use super::overlay::neighbours;
use crate::base::{RankSet, Result};
use crate::bootstrap::on_demand::PeerListener;
use crate::bootstrap::wire::Connection;
use crate::bootstrap::{AddressBook, Agree, ListenerInfo, Sockets, mesh};

/// In a large job, a host's ranks are all connected if they are at most so many. Only such a
/// connection's end proves a death.
const MAX_MESHED_HOST: usize = 16;

/// A rank's new connections. In a small job, every two ranks have one.
#[derive(Default)]
pub(crate) struct FirstLinks {
    pub(super) connections: Vec<(usize, Connection)>,
    /// In a large job, where peers will ask for more.
    pub(super) listener: Option<PeerListener>,
}

impl FirstLinks {
    /// Connects the `joining` ranks to the `members`, which include them, and brings the `listeners`
    /// of all rank slots up to date. This is collective.
    pub fn connect(
        ranks: &impl Agree,
        address_book: &AddressBook,
        [members, joining]: [RankSet; 2],
        is_large: bool,
        listeners: &mut Vec<Option<ListenerInfo>>,
    ) -> Result<Self> {
        let (rank, capacity) = (address_book.rank, address_book.host_infos.len());
        let mut peers = if joining.contains(rank) { members } else { joining };
        peers.set(rank, false);
        let mut listener = None;
        if is_large {
            let mut ours =
                listeners.get(rank).cloned().flatten().filter(|_| !joining.contains(rank));
            let opened = PeerListener::reaching(address_book, members, &mut ours);
            let outcome = opened.as_ref().map(|_| ours).map_err(Clone::clone);
            (*listeners, listener) = (ranks.agree(outcome)?.or(None), opened?);
            let host = address_book.local_ranks().and(members);
            let near = match host.len() {
                ..=MAX_MESHED_HOST => host,
                _ => neighbours((rank, capacity), host, RankSet::default()),
            };
            peers = peers.and(near.or(neighbours((rank, capacity), members, RankSet::default())));
        }
        let connections = mesh::connect(address_book, ranks, peers, Sockets::Nearest)?;
        Ok(Self { connections, listener })
    }
}
