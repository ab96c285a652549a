//! Joining a job that is running.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::communicator::{Preferences, Seat};
use super::config::Terms;
use super::connect::peer_info;
use super::connect::peer_info::{PROTOCOL, backend_name};
use super::init::status_page;
use super::recover::Past;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result, check_rank, lock};
use crate::bootstrap::{Directory, UniqueId, Visit};
use crate::device::{Backend, Device};
use crate::membership::View;
use crate::memory::{Home, Region};

/// What each of the job's ranks tells it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    view: View,
    /// Of the next epoch.
    members: RankSet,
    terms: Terms,
    backend: String,
}

impl Welcome {
    pub fn new(view: View, members: RankSet, terms: &Terms, home: &Home) -> Self {
        Self {
            view,
            members,
            terms: terms.clone(),
            backend: backend_name(home.device.description()).into(),
        }
    }

    /// The first one, with all ranks' ports and the newcomer's own. By default its `peers` are the
    /// ranks that have declared it.
    fn merge(
        visit: &Visit<(u32, Value)>,
        rank: usize,
        peers: Option<&[usize]>,
        device: &dyn Device,
    ) -> Result<Self> {
        let mismatch = |setting: &str, ours: String, peer: usize, theirs: String| {
            Err(Error::from(ErrorKind::ConfigMismatch {
                setting: setting.into(),
                ours,
                peer,
                theirs,
            }))
        };
        let mut merged: Option<Self> = None;
        for &(peer, (version, ref letter)) in &visit.letters {
            if version != PROTOCOL {
                return mismatch(
                    "the protocol version",
                    PROTOCOL.to_string(),
                    peer,
                    version.to_string(),
                );
            }
            let theirs: Self = peer_info::read(letter)?;
            let backend = backend_name(device.description());
            if theirs.backend != backend {
                return mismatch("the back end", backend.into(), peer, theirs.backend);
            }
            if visit.rank != rank {
                let theirs = visit.rank.to_string();
                return mismatch("the newcomer's rank", rank.to_string(), peer, theirs);
            }
            let place = theirs.terms.places[peer].clone();
            merged.get_or_insert(theirs).terms.places[peer] = place;
        }
        let mut merged = merged.ok_or_else(|| Error::system("join a job", "it has no rank"))?;
        let Self { view, members, terms, .. } = &mut merged;
        let (capacity, others) = (terms.places.len(), members.and(view.members));
        let declared =
            others.filter(|peer| terms.places[peer].ports.wanted.contains(rank)).to_vec();
        let peers = peers.unwrap_or(&declared);
        peers.iter().try_for_each(|&peer| check_rank(peer, capacity))?;
        let place = &mut terms.places[rank];
        if terms.charter.demand.slots.window > 0 {
            place.ports = place.ports.clone().grown_for(peers, (capacity - 1).min(2))?;
            place.ports.keep_for(RankSet::all(capacity).without(*members));
        }
        Ok(merged)
    }
}

/// Waits at `id` until a job admits this rank, and sets up the next epoch with it.
pub(crate) fn join(
    (rank, id): (usize, &UniqueId),
    peers: Result<Option<&[usize]>>,
    preferences: Preferences,
    backend: impl Backend,
) -> Result<Seat> {
    // Before the job comes to a halt for us.
    let (peers, device) = (peers?, backend.open()?.0);
    let visit = Visit::receive(id, Deadline::after(preferences.timeout))?;
    let prepared = Welcome::merge(&visit, rank, peers, &*device).and_then(|welcome| {
        let layout = welcome.terms.layout(rank, welcome.members);
        // The others may still hold a predecessor's heap and pipeline on this GPU.
        let inherited = layout.region_bytes(Region::Heap) + layout.region_bytes(Region::Pipeline);
        device.check_room(layout.device_bytes() - inherited)?;
        let status = status_page(&layout, preferences.timeout)?;
        Ok((Home::new(device, rank, layout)?, welcome, status))
    });
    let token = visit.token.clone();
    let ((home, welcome, (status, status_file)), connections) = visit
        .answer(prepared.map_err(|error| error.on(rank)), Deadline::after(preferences.timeout))?;
    let past = Past::new(welcome.terms.clone(), Directory { rank, sites: Vec::new(), token });
    let seat = Seat::new(home, preferences, past, welcome.view, connections)?;
    let membership = seat.control().advance(welcome.members, Vec::new(), status);
    seat.attempt(&mut lock(&seat.past), membership, status_file, Ok(Some(welcome.terms)))?;
    Ok(seat)
}
