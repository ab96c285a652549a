//! The steps that every epoch's set-up has: from the ranks' offers to a running engine.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::map_peers;
use super::network::{Network, Wiring};
use super::peer_info::Offer;
use crate::api::{Position, Queue, RankInfo};
use crate::base::{ByRank, RankSet, Result, lock};
use crate::bootstrap::{Directory, host_name};
use crate::coll::Link;
use crate::comm::communicator::Seat;
use crate::comm::config::{Habits, Place, Terms};
use crate::comm::init::CALL;
use crate::comm::redeliver::{Cargo, Delivery, Tally};
use crate::membership::Membership;
use crate::memory::{Hosts, Memory, RankMemory};
use crate::message::Running;
use crate::runtime::{Engine, Options, Tuning};
use crate::transport::Transport;

/// Enough to saturate a GPU's memory, or its links.
const DEFAULT_SMS: usize = 32;

/// An attempt at an epoch.
pub(crate) struct Venture<'a> {
    pub seat: &'a Seat,
    pub membership: Membership,
    pub status_file: OwnedFd,
    pub directory: &'a Directory,
    /// As far as this rank is concerned.
    pub keeps_heap: bool,
}

/// An epoch that lacks only the ranks' last word.
pub(crate) struct Built {
    pub running: Arc<Running>,
    pub terms: Terms,
    pub ranks: BTreeMap<usize, RankInfo>,
    pub num_sms: usize,
    pub queues: Vec<Queue>,
}

impl Venture<'_> {
    /// `tallies` is by place, or empty for the founders.
    pub fn build(
        self,
        mut terms: Terms,
        tallies: &[Option<Tally>],
        cargo: &[Cargo],
    ) -> Result<Built> {
        let (membership, home, preferences) =
            (&self.membership, &self.seat.home, lock(&self.seat.preferences).clone());
        let (rank, view) = (home.rank, membership.view());
        let ours = Offer {
            host: preferences.host.clone().unwrap_or_else(host_name),
            alias: preferences.host,
            process: std::process::id(),
            device: home.device.description().clone(),
            place: terms.places[rank].clone(),
            division: terms.division,
        };
        let offers = membership.exchange(CALL, Ok(ours))?;
        for (peer, offer) in offers.iter() {
            terms.places[peer] = offer.place.clone();
            terms.division =
                std::cmp::max_by_key(offer.division, terms.division, |division| division.0);
        }

        let mut memory = Memory {
            device: home.device.clone(),
            rank,
            layouts: (0..terms.places.len())
                .map(|place| terms.layout(place, view.members))
                .collect(),
            ranks: terms.places.iter().map(|_| RankMemory::default()).collect(),
            pinned_status: None,
            imports: Default::default(),
            hosts: Hosts::default(),
            moe_by_host: false,
            is_idle: false.into(),
            home: home.clone(),
        };
        memory.ranks[rank].status = Some(membership.status.clone());
        let transport = terms.charter.transport;
        let network = Network { directory: self.directory, offers: &offers, transport, membership };
        let to_try = match transport {
            Transport::Auto => view.members.without(preferences.unmappable),
            _ => RankSet::default(),
        };
        let proxied = settled(&terms, rank).and(terms.places[rank].afar);
        let mapped = map_peers::find_mapped(
            &mut memory,
            &network,
            &self.status_file,
            to_try.without(proxied),
        )?;
        self.settle_routes(&mut terms, &mut memory, &mapped, &offers)?;
        map_peers::map_regions(&mut memory, membership, self.keeps_heap)?;
        let wiring = network.connect(&mut memory)?;
        let ranks = describe_ranks(&offers, &memory, &wiring);

        let first_count = terms.charter.first_count;
        let deliveries = Delivery::plan((rank, memory.layout()), tallies, cargo, first_count);
        let starts = Delivery::starts(&deliveries, memory.layout(), tallies, first_count);
        membership.together(CALL, memory.initialise(view.epoch, terms.division.1, &starts))?;
        let num_sms = preferences.num_sms.unwrap_or(share_of(&offers[rank], &offers, &terms));
        let Habits { link, typical_sms, hosts, .. } =
            terms.habits.clone().expect("the routes are settled");
        let (allow_capture, reduction) = (preferences.allow_capture, terms.charter.reduction);
        let tuning = Tuning { num_sms, typical_sms, allow_capture, link, reduction, hosts };
        let journal = self.seat.journal.clone();
        let engine = Engine::start(
            memory,
            membership.clone(),
            wiring.proxy,
            tuning,
            terms.division,
            journal,
        )?;
        // No rank may wait on the device while another still makes its streams.
        membership.together(CALL, Ok(()))?;

        // A barrier writes to every peer, which proves every link.
        let (running, stream) = (Arc::new(Running::new(engine)), home.device.own_stream());
        running.barrier(&Options::on(stream))?;
        running.or_fail(running.synchronize(stream))?;
        if view.epoch > 0 {
            // As above, since it pins memory.
            membership.together(CALL, Ok(()))?;
            running.or_fail(running.replay(&deliveries))?;
        }
        let resume = |delivery: &Delivery<'_>| Queue {
            peer: delivery.peer,
            sent: Position::at(&delivery.sent),
            received: Position::at(&delivery.received),
        };
        Ok(Built {
            running,
            terms,
            ranks,
            num_sms,
            queues: deliveries.iter().map(resume).collect(),
        })
    }

    /// Writes whom each rank has `mapped` into the terms and the layouts. All ranks decide alike.
    fn settle_routes(
        &self,
        terms: &mut Terms,
        memory: &mut Memory,
        mapped: &[RankSet],
        offers: &ByRank<Offer>,
    ) -> Result<()> {
        let (active, capacity) = (self.membership.view().members, terms.places.len());
        let may_map = terms.charter.transport == Transport::Auto || capacity == 1;
        let all_mapped = may_map && active.iter().all(|rank| mapped[rank] == active);
        let is_bound = terms.habits.as_ref().is_some_and(|habits| habits.all_mapped);
        for rank in active.iter() {
            let needed = if is_bound {
                active
            } else {
                settled(terms, rank).and(active).without(terms.places[rank].afar)
            };
            if let Some(peer) = needed.without(mapped[rank]).first() {
                let reason =
                    "it cannot be mapped, and the job's calls are planned for mapped peers";
                return Err(self.directory.no_route(peer, reason.into()).on(rank));
            }
        }
        let vacant = RankSet::all(capacity).without(active);
        for rank in active.iter() {
            // Spare places are taken to be like the founders' peers.
            let remembered = match &terms.habits {
                None if all_mapped => RankSet::default(),
                None => vacant,
                Some(_) => terms.places[rank].afar.and(vacant),
            };
            let Place { afar, .. } = &mut terms.places[rank];
            *afar = active.without(mapped[rank]).or(remembered);
        }
        memory.hosts = Hosts::of(active, mapped);
        if terms.habits.is_none() {
            terms.habits = Some(form_habits(terms, offers, all_mapped, &memory.hosts));
            warn_of_sharing(memory.rank, offers, terms);
        }
        terms.members = active;
        memory.moe_by_host =
            terms.habits.iter().any(|habits| habits.hosts.as_ref() == Some(&memory.hosts));
        active.iter().for_each(|rank| memory.layouts[rank] = terms.layout(rank, active));
        Ok(())
    }
}

/// The ranks with which this one has a route already. Undelivered messages need it to stay.
fn settled(terms: &Terms, rank: usize) -> RankSet {
    if terms.members.contains(rank) { terms.members } else { RankSet::default() }
}

fn describe_ranks(
    offers: &ByRank<Offer>,
    memory: &Memory,
    wiring: &Wiring,
) -> BTreeMap<usize, RankInfo> {
    let describe = |rank: usize, offer: &Offer| RankInfo {
        host: offer.host.clone(),
        device: offer.device.name.clone(),
        device_uuid: offer.device.uuid.clone(),
        route: wiring.routes.route(memory.rank, rank),
        relays: wiring.routes.relays(memory.rank, rank).collect(),
        link: wiring
            .proxy
            .as_ref()
            .map(|(board, _)| board.ways[board.ways[rank].hop].name.clone())
            .filter(|name| !name.is_empty()),
        gpudirect: memory.layouts[rank].direct,
    };
    offers.iter().map(|(rank, offer)| (rank, describe(rank, offer))).collect()
}

fn sharers_of(offer: &Offer, offers: &ByRank<Offer>) -> RankSet {
    offers
        .iter()
        .filter(|(_, other)| other.device.uuid == offer.device.uuid)
        .map(|(rank, _)| rank)
        .collect()
}

/// A rank's default SM budget. All ranks' spinning kernels must fit on a shared GPU together. Where
/// a split group's ranks share one, the other groups' are taken to do likewise, and so are those
/// that may yet join.
fn share_of(offer: &Offer, offers: &ByRank<Offer>, terms: &Terms) -> usize {
    let (sharers, vacant) =
        (sharers_of(offer, offers).len(), terms.places.len() - offers.values().count());
    let rivals = if sharers > 1 { (sharers + vacant) * terms.charter.num_groups } else { 1 };
    (offer.device.num_sms / rivals).clamp(1, DEFAULT_SMS)
}

fn form_habits(terms: &Terms, offers: &ByRank<Offer>, all_mapped: bool, hosts: &Hosts) -> Habits {
    let first = &offers[0];
    let link = match (all_mapped, first.device.uuid.is_some()) {
        (false, _) => Link::Proxy,
        (true, false) => Link::HostMemory,
        (true, true) if sharers_of(first, offers).len() == offers.values().count() => Link::OneGpu,
        (true, true) => Link::PeerAccess,
    };
    Habits {
        all_mapped,
        link,
        typical_sms: offers
            .values()
            .map(|offer| share_of(offer, offers, terms))
            .fold(DEFAULT_SMS, usize::min),
        hosts: Some(hosts.clone()).filter(|hosts| hosts.is_worthwhile(terms.places.len())),
    }
}

fn warn_of_sharing(rank: usize, offers: &ByRank<Offer>, terms: &Terms) {
    let ours = &offers[rank];
    let sharers = sharers_of(ours, offers);
    if ours.device.uuid.is_none() || sharers.len() == 1 || sharers.first() != Some(rank) {
        return;
    }
    let (name, share) = (&ours.device.name, share_of(ours, offers, terms));
    tracing::warn!(
        "ranks {:?} share one {name}, with {share} SMs each by default",
        sharers.to_vec()
    );
    // Streams of one process share a few hardware queues, where one rank's kernel can get stuck
    // behind a kernel that waits for it.
    let threads = sharers.filter(|other| offers[other].process == ours.process).len();
    let queues =
        std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
    if threads > 1 && queues.unwrap_or(8) < 2 * threads {
        tracing::warn!(
            "{threads} ranks are threads on one GPU, and may time out on each other: \
             set CUDA_DEVICE_MAX_CONNECTIONS=32, and use at most 16"
        );
    }
}
