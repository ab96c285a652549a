//! Choosing places for spares, and connecting them to the job's ranks and to each other.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::request::Recovery;
use crate::base::{ByRank, Deadline, ErrorContext, ErrorKind, RankSet, Result};
use crate::bootstrap::spare::{Application, SpareConnection};
use crate::bootstrap::{AddressBook, Agree, HostInfo, wire};
use crate::membership::{FirstLinks, JobControl, JobInfo, Members, View};

const CALL: &str = "placing spares";
/// What a spare may need beyond the silence limit, to try a peer's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether a spare suits a place.
type Preference<'a> = &'a dyn Fn(usize, &Application) -> bool;

/// A spare's place, its contact, and its number there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Assignment {
    pub rank: usize,
    pub contact: usize,
    pub number: u64,
}

/// What a contact tells its spare.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub rank: usize,
    pub view: View,
    /// The places of all spares that join now.
    pub joining: RankSet,
    pub info: JobInfo,
    pub request: Recovery,
}

/// Gives each vacant place a spare: one that asks for it, else one on the lost rank's host, else
/// any. `waiting` has each contact's spares, and `hosts` each place's host.
pub(super) fn assign(
    mut vacant: RankSet,
    hosts: &[&str],
    mut waiting: Vec<(usize, u64, &Application)>,
) -> Vec<Assignment> {
    let preferences: [Preference; 3] = [
        &|rank, spare| spare.rank == Some(rank),
        &|rank, spare| spare.rank.is_none() && spare.host == hosts[rank],
        &|_, spare| spare.rank.is_none(),
    ];
    let mut assignments = Vec::new();
    for fits in preferences {
        for rank in vacant.iter() {
            if let Some(index) = waiting.iter().position(|spare| fits(rank, spare.2)) {
                let (contact, number, _) = waiting.remove(index);
                assignments.push(Assignment { rank, contact, number });
                vacant = vacant.without(RankSet::of(rank));
            }
        }
    }
    assignments
}

/// On the job's ranks: makes the offers, connects to the spares, and enters the view with them.
pub(super) fn admit(
    (job, members): (&JobControl, &Members),
    assignments: &[Assignment],
    request: &Recovery,
) -> Result<()> {
    job.share_inventories(members, CALL, job.timeout())?;
    let (mut info, view) = (job.info(), members.view());
    let joining = assignments.iter().map(|assignment| assignment.rank).collect();
    let address_book = job.address_book(job.rank, &RankSet::all(job.capacity).to_vec());
    let mut spares = Vec::new();
    for &Assignment { rank, number, .. } in assignments.iter().filter(|it| it.contact == job.rank) {
        let spare = job.with_spares(|spares| spares.take(number));
        let spare = spare.ok_or(ErrorKind::EpochEnded)?;
        let offer = Offer { rank, view, joining, info: info.clone(), request: *request };
        spare.offer(&address_book.token, &offer, Deadline::after(job.silence_limit()))?;
        spares.push((rank, spare));
    }
    // A spare that is stopped must not hold up the job for a whole timeout.
    let mut relay = Contact { members, spares, timeout: job.silence_limit() };
    relay.agree(Ok(()))?;
    relay.timeout = relay.timeout.saturating_add(CONNECT_TIMEOUT);
    let links = connect(&relay, address_book, [view.members.or(joining), joining], &mut info)?;
    job.admit(members, (joining, links), info)
}

/// On a spare: connects to the other ranks of the next view.
pub(super) fn accept(
    contact: &SpareConnection,
    address_book: AddressBook,
    offer: &mut Offer,
) -> Result<FirstLinks> {
    let relay = ThroughContact {
        contact,
        capacity: address_book.host_infos.len(),
        timeout: offer.info.timeout,
    };
    relay.agree(Ok(()))?;
    let members = offer.view.members.or(offer.joining);
    connect(&relay, address_book, [members, offer.joining], &mut offer.info)
}

/// Finds the hosts of `members` anew, for `info`, and makes the first links of the `joining` ones.
fn connect(
    ranks: &impl Agree,
    mut address_book: AddressBook,
    [members, joining]: [RankSet; 2],
    info: &mut JobInfo,
) -> Result<FirstLinks> {
    let found = HostInfo::of_all(ranks)?;
    members.iter().for_each(|rank| address_book.host_infos[rank] = found[rank].clone());
    info.host_infos.clone_from(&address_book.host_infos);
    FirstLinks::connect(
        ranks,
        &address_book,
        [members, joining],
        info.is_large(),
        &mut info.listeners,
    )
}

/// Each rank's outcome in one all-gather.
type Parts = Vec<(usize, Value)>;

fn by_rank<T: DeserializeOwned>(parts: &Parts, capacity: usize) -> Result<ByRank<T>> {
    let parts = BTreeMap::from_iter(parts.iter().map(|(rank, part)| (*rank, part)));
    ByRank::of((0..capacity).map(|rank| Some(wire::decode_value(parts.get(&rank)?).flatten())))
}

/// The all-gather of the job's ranks and the spares, as one of the ranks makes it.
struct Contact<'a> {
    members: &'a Members,
    spares: Vec<(usize, SpareConnection)>,
    /// How long to wait for a spare.
    timeout: Duration,
}

impl Agree for Contact<'_> {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        let deadline = Deadline::after(self.timeout);
        let theirs = self
            .spares
            .iter()
            .map(|(rank, spare)| Ok((*rank, spare.receive(deadline, &|| self.is_healthy())?)));
        let ours = serde_json::to_value(ours).context(CALL).map(|ours| (self.members.rank, ours));
        let parts: Result<Parts> = theirs.chain([ours]).collect();
        let all = self.members.all_gather(CALL, parts, self.timeout.saturating_mul(2))?;
        let parts = Vec::from_iter(all.values().flatten().cloned());
        self.spares.iter().for_each(|(_, spare)| spare.send(&parts, Deadline::after(self.timeout)));
        by_rank(&parts, self.members.capacity)
    }

    fn is_healthy(&self) -> bool {
        !self.members.has_ended()
    }
}

/// The same all-gather, as a spare makes it.
struct ThroughContact<'a> {
    contact: &'a SpareConnection,
    capacity: usize,
    timeout: Duration,
}

impl Agree for ThroughContact<'_> {
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>> {
        let deadline = Deadline::after(self.timeout.saturating_mul(2));
        self.contact.send(&ours, deadline);
        let parts = self.contact.receive(deadline, &|| true)?;
        by_rank(&Parts::deserialize(parts).context(CALL)?, self.capacity)
    }

    fn is_healthy(&self) -> bool {
        self.contact.is_open()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_goes_to_who_asks_for_it_and_then_to_its_own_host() {
        let spares = [("b", None), ("c", None), ("a", None), ("c", Some(3)), ("a", Some(0))]
            .map(|(host, rank)| Application::new(host.into(), rank));
        let waiting = Vec::from_iter((0..).zip(&spares).map(|(number, spare)| (0, number, spare)));
        let mut found = assign(RankSet::from_iter(1..5), &["a", "a", "b", "b", "d"], waiting);
        found.sort_by_key(|assignment| assignment.rank);
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| (it.rank, it.number))),
            [(1, 2), (2, 0), (3, 3), (4, 1)]
        );
    }
}
