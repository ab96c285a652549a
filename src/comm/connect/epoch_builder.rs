//! Building one epoch, from the exchange of `PeerInfo` to a running `EpochState`.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::network::{ConnectedNetwork, Network};
use super::peer_info::PeerInfo;
use super::{SETUP, link_speed, map_peers};
use crate::base::{ByRank, Label, RankSet, Result};
use crate::bootstrap::{AddressBook, host_name};
use crate::coll::{Link, LinkKind};
use crate::comm::communicator::Communicator;
use crate::comm::config::{EpochConfig, PlannedTopology, RankRoutes};
use crate::comm::epoch::EpochState;
use crate::comm::redeliver::{CompletedCounts, RedeliveryPlan, Undelivered};
use crate::comm::report::{Position, Queue, RankInfo};
use crate::comm::window_counts;
use crate::device::NearGpu;
use crate::membership::Membership;
use crate::memory::{EpochMemory, Hosts, RailPlan, RankMemory};
use crate::runtime::{CallOptions, Runtime};
use crate::transport::{Route, Transport};

/// One attempt to build an epoch whose ranks are already agreed. The first epoch, a recovery, a
/// change and a join all use it.
///
/// All ranks call [`build`](Self::build) together, which:
/// 1. exchanges each rank's [`PeerInfo`];
/// 2. finds which peers can be mapped, decides the routes, and in a first epoch measures the link;
/// 3. allocates the data regions, and maps those of the mapped peers;
/// 4. connects the proxied peers;
/// 5. writes the kernels' state (`EpochMemory::initialise`), and starts the [`Runtime`] and the features;
/// 6. tests every link with a barrier, and sends undelivered messages again.
///
/// The caller then has all ranks agree that this worked, and gives the [`PendingEpoch`] to
/// `Communicator::commit`.
pub(crate) struct EpochBuilder<'a> {
    pub comm: &'a Communicator,
    pub membership: Membership,
    /// The file descriptor by which the ranks of this host map `membership`'s status page.
    pub status_file: OwnedFd,
    pub address_book: &'a AddressBook,
    /// Whether this rank's heap can keep its pages. It does so only if every rank's can.
    pub keeps_heap: bool,
}

/// An epoch that is built, but that the ranks have yet to agree to install.
pub(crate) struct PendingEpoch {
    pub epoch_state: Arc<EpochState>,
    pub config: EpochConfig,
    pub ranks: BTreeMap<usize, RankInfo>,
    pub num_sms: usize,
    pub queues: Vec<Queue>,
}

impl EpochBuilder<'_> {
    /// `all_counts` is indexed by rank slot. For the first epoch, it and `undelivered` are empty.
    pub fn build(
        self,
        mut config: EpochConfig,
        all_counts: &[Option<CompletedCounts>],
        undelivered: &[Undelivered],
    ) -> Result<PendingEpoch> {
        let (membership, persistent, local_config) =
            (&self.membership, &self.comm.persistent, self.comm.local_config.lock().clone());
        let (rank, view) = (persistent.rank, membership.view());
        // 1. Exchange each rank's info. The latest revision of the pipeline's slots wins.
        let ours = PeerInfo {
            host: local_config.host.clone().unwrap_or_else(host_name),
            alias: local_config.host.clone(),
            process: std::process::id(),
            device: persistent.device.description().clone(),
            link_speed: local_config.link_speed,
            routes: config.rank_routes[rank].clone(),
            slot_config: config.slot_config,
        };
        let peer_infos = membership.all_gather(SETUP, Ok(ours))?;
        for (peer, info) in peer_infos.iter() {
            config.rank_routes[peer] = info.routes.clone();
            config.slot_config =
                std::cmp::max_by_key(info.slot_config, config.slot_config, |slot_config| {
                    slot_config.0
                });
        }

        for host in hosts_of(self.address_book, &peer_infos) {
            host.iter().for_each(|member| config.rank_routes[member].host = host);
        }

        // 2. Map the peers that can be mapped. A peer that was proxied stays so.
        let mut memory = EpochMemory {
            device: persistent.device.clone(),
            rank,
            layouts: (0..config.rank_routes.len())
                .map(|rank_slot| config.layout(rank_slot, view.members))
                .collect(),
            ranks: config.rank_routes.iter().map(|_| RankMemory::default()).collect(),
            pinned_status: None,
            imports: Default::default(),
            hosts: Hosts::default(),
            moe_hierarchical: false,
            is_idle: false.into(),
            persistent: persistent.clone(),
        };
        memory.ranks[rank].status = Some(membership.status.clone());
        let transport = config.shared_config.transport;
        let network = Network {
            address_book: self.address_book,
            peer_infos: &peer_infos,
            hosts: config.rank_routes.iter().map(|routes| routes.host).collect(),
            transport,
            membership,
            pxn: config.topology.as_ref().map(|topology| topology.pxn),
            num_cores: std::thread::available_parallelism().map_or(1, usize::from),
        };
        let to_try = match transport {
            Transport::Auto => view.members.without(local_config.unmappable),
            _ => RankSet::default(),
        };
        let proxied = already_routed(&config, rank).and(config.rank_routes[rank].proxied);
        let mapped = map_peers::find_mapped(
            &mut memory,
            &network,
            (&self.status_file, &local_config),
            to_try.without(proxied),
        )?;
        self.decide_routes(&mut config, &mut memory, &mapped, &network)?;
        // 3 and 4. Allocate and map the data regions, and connect the proxied peers.
        map_peers::map_regions(&mut memory, membership, self.keeps_heap)?;
        // The proxy's memory and threads are made under this.
        let near_gpu = NearGpu::enter(persistent.device.description().pci.as_deref());
        let connected = network.connect(&mut memory)?;
        let topology = config.topology.as_mut().expect("the routes are settled");
        topology.pxn = network.pxn.unwrap_or(memory.layout().pxn);
        let link = topology.link;
        let ranks = describe_ranks(&peer_infos, &memory, &connected);

        // 5. Start each channel from the count at which it resumes.
        let first_count = config.shared_config.first_count;
        let plans =
            RedeliveryPlan::plan((rank, memory.layout()), all_counts, undelivered, first_count);
        let mut starts = RedeliveryPlan::starts(&plans, memory.layout(), all_counts, first_count);
        let counts_of = |rank: usize| Some(&all_counts.get(rank)?.as_ref()?.windows);
        let unmatched =
            window_counts::resume((rank, memory.layout()), counts_of, first_count, &mut starts);
        membership.all_ok(SETUP, memory.initialise(view.epoch, config.slot_config.1, &starts))?;
        let default = default_num_sms(
            ranks_on_same_gpu(rank, &peer_infos).len(),
            rank,
            &peer_infos,
            (&config, link),
        );
        let num_sms = local_config.num_sms.unwrap_or(default);
        let (history, limits) =
            (self.comm.call_history.clone(), (num_sms, local_config.allow_capture));
        let runtime = Runtime::start(memory, membership.clone(), connected.proxy, limits, history)?;
        drop(near_gpu);
        let epoch_state = Arc::new(EpochState::new(runtime, &config)?);
        *epoch_state.windows.unmatched.lock() = unmatched;
        // No rank may launch a kernel that waits for peers while another still makes its streams.
        membership.all_ok(SETUP, Ok(()))?;

        // 6. A barrier tests the links: all, if all pairs have one.
        let stream = persistent.device.own_stream();
        epoch_state.collectives.test_links(&CallOptions::on(stream))?;
        epoch_state.runtime.or_fail(epoch_state.runtime.synchronize(stream))?;
        if view.epoch > 0 {
            // Redelivery pins memory, so no rank may begin it while another's barrier still waits
            // on the device.
            membership.all_ok(SETUP, Ok(()))?;
            epoch_state.runtime.or_fail(epoch_state.redeliver(&plans))?;
        }
        let report = |plan: &RedeliveryPlan<'_>| Queue {
            peer: plan.peer,
            sent: Position::at(&plan.sent),
            received: Position::at(&plan.received),
        };
        Ok(PendingEpoch {
            epoch_state,
            config,
            ranks,
            num_sms,
            queues: plans.iter().map(report).collect(),
        })
    }

    /// Records in the configuration and the layouts which peers each rank has `mapped`. It fails if
    /// a pair that must stay mapped is not. All ranks decide alike.
    fn decide_routes(
        &self,
        config: &mut EpochConfig,
        memory: &mut EpochMemory,
        mapped: &[RankSet],
        network: &Network<'_>,
    ) -> Result<()> {
        let (active, capacity) = (self.membership.view().members, config.rank_routes.len());
        let may_map = config.shared_config.transport == Transport::Auto || capacity == 1;
        let all_mapped = may_map && active.iter().all(|rank| mapped[rank] == active);
        let must_map_all = config.topology.as_ref().is_some_and(|topology| topology.all_mapped);
        for rank in active.iter() {
            let needed = if must_map_all {
                active
            } else {
                already_routed(config, rank).and(active).without(config.rank_routes[rank].proxied)
            };
            if let Some(peer) = needed.without(mapped[rank]).first() {
                let reason =
                    "it cannot be mapped, and the job's calls are planned for mapped peers";
                return Err(self.address_book.no_route(peer, reason.into()).on(rank));
            }
        }
        let vacant = RankSet::all(capacity).without(active);
        for rank in active.iter() {
            // A spare rank slot is assumed to be proxied, unless the initial ranks are all mapped.
            // A vacant one keeps the route that it had.
            let vacant_proxied = match &config.topology {
                None if all_mapped => RankSet::default(),
                None => vacant,
                Some(_) => config.rank_routes[rank].proxied.and(vacant),
            };
            let RankRoutes { proxied, .. } = &mut config.rank_routes[rank];
            *proxied = active.without(mapped[rank]).or(vacant_proxied);
        }
        memory.hosts = Hosts::of(active, mapped);
        if config.topology.is_none() {
            let link = match all_mapped {
                true => link_speed::agree_on_link(memory, network)?,
                false => Link::typical(LinkKind::Proxy),
            };
            let peer_infos = network.peer_infos;
            let mut sharers = BTreeMap::new();
            peer_infos
                .values()
                .for_each(|info| *sharers.entry(&info.device.uuid).or_default() += 1);
            let num_sms = |rank: usize| {
                default_num_sms(
                    sharers[&peer_infos[rank].device.uuid],
                    rank,
                    peer_infos,
                    (config, link),
                )
            };
            let label = self.membership.control.label();
            warn_of_shared_gpu(memory.rank, &label, peer_infos, num_sms(memory.rank));
            config.topology = Some(PlannedTopology {
                all_mapped,
                on_host: memory.layout().on_host,
                pxn: false,
                link,
                typical_sms: active.iter().map(num_sms).fold(usize::MAX, usize::min),
                hosts: Some(memory.hosts.clone()).filter(|hosts| {
                    hosts.is_worthwhile(capacity) && !config.shared_config.sizes.is_large
                }),
                rails: RailPlan::new(memory.layout(), &memory.hosts),
            });
        }
        config.members = active;
        active.iter().for_each(|rank| memory.layouts[rank] = config.layout(rank, active));
        if memory.layout().has_rails() {
            for (rank, neighbours) in memory.hosts.rail_neighbours() {
                memory.layouts[rank].rail_neighbours = neighbours;
            }
        }
        memory.moe_hierarchical = !memory.layout().has_pools()
            && config
                .topology
                .iter()
                .any(|topology| topology.hosts.as_ref() == Some(&memory.hosts));
        Ok(())
    }
}

/// The sets of ranks between which descriptors can pass, and that claim no different hosts.
fn hosts_of(address_book: &AddressBook, peer_infos: &ByRank<PeerInfo>) -> Vec<RankSet> {
    let mut hosts = BTreeMap::<_, RankSet>::new();
    for (rank, info) in peer_infos.iter() {
        let key = (address_book.host_infos[rank].unix_domain(), &info.alias);
        hosts.entry(key).or_default().set(rank, true);
    }
    hosts.into_values().collect()
}

/// The ranks to which `rank` already has a route. Those routes must not change, since undelivered
/// messages depend on them.
fn already_routed(config: &EpochConfig, rank: usize) -> RankSet {
    if config.members.contains(rank) { config.members } else { RankSet::default() }
}

fn describe_ranks(
    peer_infos: &ByRank<PeerInfo>,
    memory: &EpochMemory,
    connected: &ConnectedNetwork,
) -> BTreeMap<usize, RankInfo> {
    let describe = |rank: usize, info: &PeerInfo| RankInfo {
        host: info.host.clone(),
        device: info.device.name.clone(),
        device_uuid: info.device.uuid.clone(),
        route: match connected.routes.route(memory.rank, rank) {
            Route::Mapped if memory.layout().on_host && rank != memory.rank => Route::Pinned,
            route => route,
        },
        relays: connected.routes.relays(memory.rank, rank).collect(),
        link: connected
            .proxy
            .as_ref()
            .map(|(state, _)| state.peer_routes[state.peer_routes[rank].hop].name.clone())
            .filter(|name| !name.is_empty()),
        gpudirect: memory.layouts[rank].gpudirect,
    };
    peer_infos.iter().map(|(rank, info)| (rank, describe(rank, info))).collect()
}

fn ranks_on_same_gpu(rank: usize, peer_infos: &ByRank<PeerInfo>) -> RankSet {
    peer_infos.ranks().filter(|other| peer_infos[other].device.uuid == peer_infos[rank].device.uuid)
}

/// A rank's default SM budget. The spinning kernels of all ranks on one GPU must fit on it
/// together. If ranks of this group share a GPU, the ranks of the job's other groups and those that
/// may yet join are assumed to share it too.
fn default_num_sms(
    sharers: usize,
    rank: usize,
    peer_infos: &ByRank<PeerInfo>,
    (config, link): (&EpochConfig, Link),
) -> usize {
    let vacant = config.rank_routes.len() - peer_infos.ranks().len();
    let num_sharing =
        if sharers > 1 { (sharers + vacant) * config.shared_config.num_groups } else { 1 };
    (peer_infos[rank].device.num_sms / num_sharing).clamp(1, link.num_sms())
}

fn warn_of_shared_gpu(rank: usize, label: &Label, peer_infos: &ByRank<PeerInfo>, num_sms: usize) {
    let ours = &peer_infos[rank];
    let sharers = ranks_on_same_gpu(rank, peer_infos);
    if ours.device.uuid.is_none() || sharers.len() == 1 || sharers.first() != Some(rank) {
        return;
    }
    let name = &ours.device.name;
    tracing::warn!(
        "{} share one {name}, with {num_sms} SMs each by default",
        label.ranks(&sharers.to_vec())
    );
    // Streams of one process share a few hardware queues, where one rank's kernel can get stuck
    // behind a kernel that waits for it.
    let threads = sharers.filter(|other| peer_infos[other].process == ours.process).len();
    let queues =
        std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
    if threads > 1 && queues.unwrap_or(8) < 2 * threads {
        tracing::warn!(
            "{}{threads} ranks are threads on one GPU, and may time out on each other: \
             set CUDA_DEVICE_MAX_CONNECTIONS=32, and use at most 16",
            label.prefix(rank)
        );
    }
}
