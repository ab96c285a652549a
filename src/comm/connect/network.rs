//! Deciding the routes of the pairs of ranks that are not mapped, and connecting them.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::net_buffers::NetBufferInfo;
use super::peer_info::PeerInfo;
use super::{SETUP, net_buffers, pxn};
use crate::base::{ByRank, Error, ErrorKind, MAX_SMALL_RANKS, RankSet, Result};
use crate::bootstrap::wire::Connection;
use crate::bootstrap::{AddressBook, Agree, Sockets, mesh};
use crate::membership::Membership;
use crate::memory::{EpochMemory, ReceiveWaker, Region};
use crate::transport::verbs::connect::Fabric;
use crate::transport::{
    Links, PeerRoute, ProxyState, Route, Routes, Shared, ShmSender, Transport, tcp,
};

/// How long the proxy spins after its last work. The host back end's kernels wake it, and need its
/// core. A GPU cannot wake it, so there it spins through the gaps between a model's layers.
const SPIN_ON_CPU: Duration = Duration::from_micros(50);
/// A GPU cannot ring a doorbell, so an idle proxy has to poll. The host back end does ring, and in a
/// large buffer its ranks' polls would take all of a machine.
const MAX_BACKOFF: Duration = Duration::from_millis(4);
const MAX_BACKOFF_AMONG_MANY_CPUS: Duration = Duration::from_millis(256);
const SPIN_ON_GPU: Duration = Duration::from_millis(5);

/// The main stream to each TCP peer, and as many lists of data streams as each link has.
type TcpStreams = (Vec<tcp::Pair>, Vec<Vec<tcp::Pair>>);

/// What the network's set-up needs to know about an epoch's ranks.
pub(crate) struct Network<'a> {
    pub address_book: &'a AddressBook,
    pub peer_infos: &'a ByRank<PeerInfo>,
    /// By rank slot: the ranks of its host.
    pub hosts: Vec<RankSet>,
    pub transport: Transport,
    pub membership: &'a Membership,
    /// Whether the first epoch has used PXN. `None` in that epoch.
    pub pxn: Option<bool>,
    /// The cores that this process may use.
    pub num_cores: usize,
}

/// Lets the bootstrap and verbs code agree on its steps over the buffer's own connections.
impl Agree for Membership {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        self.all_gather(SETUP, ours)
    }

    fn is_healthy(&self) -> bool {
        self.check().is_ok()
    }
}

/// The routes of all pairs and, if this rank has a proxied peer, what its proxy starts from.
pub(crate) struct ConnectedNetwork {
    pub routes: Routes,
    pub proxy: Option<(ProxyState, Links)>,
}

impl Network<'_> {
    /// The ranks on `rank`'s host, itself among them.
    pub fn local_ranks(&self, rank: usize) -> RankSet {
        self.hosts[rank]
    }

    /// Decides each proxied pair's route, allocates the buffers, and opens the links. This is
    /// collective.
    pub fn connect(&self, memory: &mut EpochMemory) -> Result<ConnectedNetwork> {
        let (rank, count, active) = (memory.rank, memory.layouts.len(), memory.layout().active);
        let by_rank_slot =
            |of: &dyn Fn(usize) -> RankSet| -> Vec<_> {
                (0..count)
                    .map(|rank_slot| {
                        if active.contains(rank_slot) { of(rank_slot) } else { RankSet::default() }
                    })
                    .collect()
            };
        let mapped = by_rank_slot(&|rank| memory.layouts[rank].mapped);
        let linked = by_rank_slot(&|rank| memory.layouts[rank].linked_proxied());
        let proxied = by_rank_slot(&|rank| {
            Routes::proxied(self.transport, rank, linked[rank], self.local_ranks(rank))
        });
        let no_links = vec![RankSet::default(); count];
        if memory.layout().all_mapped {
            return Ok(ConnectedNetwork {
                routes: Routes::new([&mapped, &linked, &proxied, &no_links]),
                proxy: None,
            });
        }
        let try_verbs =
            self.transport != Transport::Tcp && proxied.iter().any(|peers| !peers.is_empty());
        let gpu = memory.device.description();
        let mut fabric = try_verbs
            .then(|| Fabric::connect(self.membership, rank, proxied[rank], gpu))
            .transpose()?;
        let has_moe = memory.layout().sizes.slabs.batches > 0;
        let moe_readers =
            mapped[rank].filter(|reader| reader != rank && has_moe && memory.moe_hierarchical);
        let pxn = fabric
            .as_mut()
            .map(|it| pxn::connect(memory, self.membership, it, (self.pxn, moe_readers)));
        let pxn = pxn.transpose()?.flatten();

        // A rank whose NIC refuses its buffers loses its RDMA links, and the routes are decided
        // again. Each repeat removes some rank's links, so the loop ends.
        let (routes, files, all) = loop {
            let direct_links = fabric.as_ref().map_or(&no_links, |fabric| &fabric.direct_links);
            let (routes, linked_peers) =
                (Routes::new([&mapped, &linked, &proxied, direct_links]), direct_links[rank]);
            let allocated = self.check_routes(&routes, fabric.as_ref()).and_then(|()| {
                let all_linked = linked_peers == memory.layout().linked_proxied();
                net_buffers::allocate(
                    memory,
                    fabric.as_mut().filter(|_| !linked_peers.is_empty()),
                    (all_linked, pxn.clone()),
                    &self.membership.control.label(),
                )
            });
            let all = self
                .membership
                .all_gather(
                    SETUP,
                    allocated.as_ref().map(|(ours, _)| ours.clone()).map_err(Error::clone),
                )?
                .or(Ok(NetBufferInfo::default()));
            if let Ok(all) = all.iter().cloned().collect::<Result<Vec<_>, _>>() {
                break (routes, allocated?.1, all);
            }
            for (peer, reason) in
                all.into_iter().enumerate().filter_map(|(peer, theirs)| Some((peer, theirs.err()?)))
            {
                fabric.iter_mut().for_each(|fabric| fabric.drop_links(peer, reason.clone()));
            }
        };
        self.log_fallbacks(&routes, fabric.as_ref());
        for (layout, theirs) in memory.layouts.iter_mut().zip(&all) {
            layout.gpudirect = theirs.network.is_some();
        }
        net_buffers::share(
            memory,
            self.membership,
            (&files, &all),
            routes.peers_by(rank, Route::Proxy),
            moe_readers,
        )?;

        let sockets = self.connect_tcp(&routes)?;
        let linked = make_links(memory, &routes, sockets, fabric, &all);
        let (links, names) = self.membership.all_ok(SETUP, linked)?;
        Ok(ConnectedNetwork {
            proxy: self
                .proxy_state(memory, &routes, names, moe_readers)
                .map(|state| (state, links)),
            routes,
        })
    }

    /// Opens the main stream to each TCP peer, and then each data stream. Of a stream's two
    /// connections, the first carries the lower rank's frames. This is collective.
    fn connect_tcp(&self, routes: &Routes) -> Result<TcpStreams> {
        if !routes.has_tcp() {
            return Ok(Default::default());
        }
        let (rank, hosts) = (self.address_book.rank, &self.address_book.host_infos);
        let peers = routes.peers_by(rank, Route::Tcp);
        let is_here = |peer: usize| hosts[peer].shares_loopback(&hosts[rank]);
        let rate = hosts[rank].mbit_per_s.filter(|_| !peers.iter().all(is_here));
        let ranks_here = self.membership.view().members.filter(is_here).len().max(1);
        let wanted = self.membership.agree(tcp::num_data_streams(
            peers.len(),
            self.num_cores / ranks_here,
            rate,
        ))?;
        let connect = || {
            let mut links = mesh::connect(self.address_book, self.membership, peers, Sockets::Tcp)?;
            links.sort_by_key(|&(peer, _)| peer);
            Ok::<_, Error>(links)
        };
        let streams = || {
            let pairs = connect()?.into_iter().zip(connect()?).map(|((peer, up), (_, down))| {
                let [outgoing, incoming] =
                    if rank < peer { [up, down] } else { [down, up] }.map(Connection::into_parts);
                tcp::Pair { peer, outgoing, incoming }
            });
            Ok(pairs.collect())
        };
        let count = wanted.values().copied().min().unwrap_or(0);
        Ok((streams()?, (0..count).map(|_| streams()).collect::<Result<_>>()?))
    }

    /// Under `Transport::Verbs`, fails if a peer could be reached only over TCP.
    fn check_routes(&self, routes: &Routes, fabric: Option<&Fabric>) -> Result<()> {
        let first_by_tcp = routes.peers_by(self.address_book.rank, Route::Tcp).first();
        match first_by_tcp.zip(fabric).filter(|_| self.transport == Transport::Verbs) {
            None => Ok(()),
            Some((peer, fabric)) => {
                let (host, reason) = (self.peer_infos[peer].host.clone(), fabric.reason(peer));
                Err(ErrorKind::NoRoute { peer, host, reason }.into())
            }
        }
    }

    /// Logs the peers that are reached over TCP or through a relay. Of a host's ranks with the same
    /// TCP peers, only the first logs, and in a large buffer only the first of all.
    fn log_fallbacks(&self, routes: &Routes, fabric: Option<&Fabric>) {
        let rank = self.address_book.rank;
        let by_tcp = routes.peers_by(rank, Route::Tcp);
        let members = self.membership.view().members;
        let first_alike = match members.len() > MAX_SMALL_RANKS {
            true => members.iter().find(|&other| !routes.peers_by(other, Route::Tcp).is_empty()),
            false => self
                .local_ranks(rank)
                .iter()
                .find(|&other| routes.peers_by(other, Route::Tcp) == by_tcp),
        };
        let Some(fabric) = fabric.filter(|_| first_alike == Some(rank)) else {
            return;
        };
        let label = self.membership.control.label();
        let ours = label.rank(rank);
        if let Some(first) = by_tcp.first() {
            let (peers, reason) = (label.ranks(&by_tcp.to_vec()), fabric.reason(first));
            tracing::warn!("{ours} reaches {peers} over TCP, without RDMA: {reason}");
        }
        for (peer, _) in self.peer_infos.iter() {
            if let Some(relay) = routes.relays(rank, peer).next() {
                tracing::info!(
                    "{ours} reaches {} through {}: {}",
                    label.rank(peer),
                    label.rank(relay),
                    fabric.reason(peer)
                );
            }
        }
    }

    /// The state that the proxy's threads share, or `None` if this rank has no proxied peer.
    fn proxy_state(
        &self,
        memory: &EpochMemory,
        routes: &Routes,
        names: Vec<(usize, String)>,
        moe_readers: RankSet,
    ) -> Option<ProxyState> {
        let (rank, layout, reporter) = (memory.rank, memory.layout(), self.membership.clone());
        let segment = memory.ranks[rank].proxy.clone()?;
        let peer_route = |peer: usize| PeerRoute {
            parts: layout.linked_proxied().contains(peer).then(|| {
                layout.parts(peer, segment.address(), memory.at(rank, Region::Network, 0))
            }),
            hop: routes.relays(rank, peer).next().unwrap_or(peer),
            forward_hop: routes.hop(rank, peer).unwrap_or(peer),
            last_hop: matches!(routes.route(peer, rank), Route::Tcp | Route::Verbs)
                .then(|| routes.relays(peer, rank).last().unwrap_or(peer)),
            relays: routes.relays(rank, peer).chain(routes.relays(peer, rank)).collect(),
            name: String::new(),
            waker: Some(ReceiveWaker::new(memory.persistent.progress.clone(), layout, peer)),
        };
        let mut peer_routes: Vec<_> = (0..memory.layouts.len()).map(peer_route).collect();
        names.into_iter().for_each(|(peer, name)| peer_routes[peer].name = name);
        let passes = |&(source, target): &(usize, usize)| {
            routes.relays(source, target).any(|relay| relay == rank)
        };
        Some(ProxyState {
            rank,
            peer_routes,
            relays: routes.relayed_pairs().filter(passes).collect(),
            status: self.membership.status.clone(),
            readers: moe_readers
                .iter()
                .filter_map(|reader| memory.ranks[reader].status.clone())
                .collect(),
            segment,
            queue_depth: layout.sizes.queue_depth,
            max_backoff: if layout.sizes.is_large && memory.device.description().uuid.is_none() {
                MAX_BACKOFF_AMONG_MANY_CPUS
            } else {
                MAX_BACKOFF
            },
            spin_time: if memory.device.description().uuid.is_some() {
                SPIN_ON_GPU
            } else {
                SPIN_ON_CPU
            },
            on_error: Box::new(move |error| drop(reporter.fail(error))),
            shared: Shared::new(memory.layouts.len()),
        })
    }
}

/// Makes the links to all peers that this rank reaches without a relay. It also returns the names
/// of those that cross a network.
fn make_links(
    memory: &EpochMemory,
    routes: &Routes,
    (main, data): TcpStreams,
    fabric: Option<Fabric>,
    all: &[NetBufferInfo],
) -> Result<(Links, Vec<(usize, String)>)> {
    let rank = memory.rank;
    let mut links = Links { senders: all.iter().map(|_| None).collect(), ..Default::default() };
    for peer in routes.peers_by(rank, Route::Proxy).iter() {
        if let Some((segment, status)) =
            memory.ranks[peer].proxy.as_ref().zip(memory.ranks[peer].status.clone())
        {
            let theirs = memory.layouts[peer].parts(rank, segment.address(), 0);
            let progress = memory.ranks[peer].progress.clone();
            let waker = progress.map(|page| ReceiveWaker::new(page, &memory.layouts[peer], rank));
            links.senders[peer] = Some(Box::new(ShmSender { theirs, status, waker }));
        }
    }
    let mut names = tcp::attach(main, data, &mut links)?;
    if let Some(fabric) = fabric {
        let theirs = |peer: usize| {
            let NetBufferInfo { segment, network, keys } = &all[peer];
            (
                memory.layouts[peer].parts(rank, *segment, network.map_or(0, |network| network.0)),
                keys,
            )
        };
        names.extend(
            fabric
                .attach(theirs, memory.layout().gpudirect, &mut links)
                .map_err(|cause| Error::system("start the RDMA links", cause))?,
        );
    }
    Ok((links, names))
}
