//! A spare's life: it waits for an offer, connects to the job, and takes part in its recovery.

use std::sync::Arc;
use std::time::Duration;

use super::admit::{Offer, accept};
use super::buffers::{Joiner, OpenDevice};
use super::recover::{is_loss, recover_as};
use super::report::Recovered;
use super::request::Recovery;
use crate::base::{Error, Result};
use crate::bootstrap::spare::SpareConnection;
use crate::bootstrap::{AddressBook, Token, UniqueId};
use crate::comm::{Communicator, LocalConfig};
use crate::group::{Group, GroupEntry, WHOLE_JOB};
use crate::membership::{GroupControl, JobControl};

/// What a spare has once it is one of the job's ranks.
pub(crate) struct Placed {
    /// The group of the whole job, and then the others, oldest first.
    pub groups: Vec<Group>,
    pub buffers: Vec<Arc<Communicator>>,
    pub recovered: Recovered,
}

/// Waits at `id` until the job has a place, which must be `rank` if that is given. If joining fails for
/// another rank's sake, it waits again. `adjust` and `open` are those of [`Joiner`].
pub(crate) fn stand_by(
    (id, rank, local_rank): (&UniqueId, Option<usize>, Option<usize>),
    keep_waiting: &dyn Fn() -> Result<()>,
    adjust: &dyn Fn(&mut LocalConfig),
    open: OpenDevice<'_>,
) -> Result<Placed> {
    loop {
        let (contact, token, offer) = SpareConnection::await_offer(id, rank, keep_waiting)?;
        let Offer { rank: place, .. } = offer;
        let joiner = Joiner { inherited: Vec::new(), adjust, open: &mut *open, joined: Vec::new() };
        match take_offer((contact, token, offer), local_rank, joiner) {
            Ok(placed) => {
                placed.groups[0].control()?.job.with_spares(|spares| spares.listen(*id));
                return Ok(placed);
            }
            Err(error) if is_loss(&error) || !error.is_about_job_rank(place) => {
                tracing::info!(%error, "a spare stands by again");
            }
            Err(error) => return Err(error),
        }
    }
}

fn take_offer(
    (contact, token, mut offer): (SpareConnection, Token, Offer),
    local_rank: Option<usize>,
    mut joiner: Joiner<'_>,
) -> Result<Placed> {
    let rank = offer.rank;
    let address_book =
        AddressBook { rank, host_infos: offer.info.host_infos.clone(), token: token.clone() };
    let links = accept(&contact, address_book, &mut offer).map_err(|error| error.on(rank))?;
    drop(contact);

    let inventory = &offer.info.inventories[rank];
    if inventory.version == 0 {
        let reason = "no rank is left that knows the lost rank's groups and buffers";
        return Err(Error::system("take a place", reason).on(rank));
    }
    joiner.inherited = inventory.entries().collect();
    let mut entries: Vec<GroupEntry> = inventory.entries().collect();
    let local_rank = local_rank.or(entries.first().map(|entry| entry.local_rank)).unwrap_or(0);
    entries.retain(|entry| entry.group != WHOLE_JOB);
    entries.sort_by_key(|entry| entry.ordinal);
    let job_ranks = (0..offer.info.host_infos.len()).collect();
    entries
        .insert(0, GroupEntry { group: WHOLE_JOB, ordinal: 0, job_ranks, local_rank, axis: None });

    let members = offer.view.members.or(offer.joining);
    let job = JobControl::start((rank, token), offer.info, (offer.view, members), links)?;
    let group = |entry| Group::new(job.clone(), GroupEntry { local_rank, ..entry });
    let groups: Vec<Group> = entries.into_iter().map(group).collect::<Result<_>>()?;
    groups.iter().flat_map(Group::control).for_each(GroupControl::forget_count);
    let request = Recovery { steps: None, spare_timeout: Duration::ZERO, ..offer.request };
    let recovered = recover_as(&job, &request, Some(&mut joiner))?;
    Ok(Placed { groups, buffers: joiner.joined, recovered })
}
