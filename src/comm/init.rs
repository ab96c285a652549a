//! Setting up an epoch: the first, and each that a recovery or a change begins.
//!
//! After each step the ranks agree on its outcome, so all succeed or all fail with the same error.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::communicator::{Preferences, Seat};
use super::config::Terms;
use super::connect::epoch_builder::Venture;
use super::connect::peer_info::compare_founders;
use super::recover::Past;
use crate::base::{Error, RankSet, Result, lock};
use crate::bootstrap::{Agree, Directory, Group, Sockets, mesh};
use crate::device::{Backend, SharedMemory};
use crate::membership::View;
use crate::memory::{Home, Layout, StatusPage};

pub(crate) const CALL: &str = "set-up";
/// Allocating and mapping take their time, however short the caller's limit for operations.
pub(crate) const LEAST_TIMEOUT: Duration = Duration::from_secs(60);

/// A status page for an epoch, and its descriptor.
pub(crate) fn status_page(layout: &Layout, timeout: Duration) -> Result<(StatusPage, OwnedFd)> {
    let (memory, file) = SharedMemory::create(layout.status_bytes())?;
    let status = StatusPage(Arc::new(memory));
    status.set_timeout(timeout.max(LEAST_TIMEOUT));
    Ok((status, file))
}

/// Sets up the first epoch, whose ranks are the group's.
pub(crate) fn found(
    group: &Group,
    terms: Result<Terms>,
    preferences: Preferences,
    backend: impl Backend,
) -> Result<Seat> {
    group.check_process()?;
    let (rank, members) = (group.rank(), RankSet::all(group.num_ranks()));
    let prepared = terms.and_then(|terms| {
        let layout = terms.layout(rank, members);
        let status = status_page(&layout, preferences.timeout)?;
        Ok((Home::new(backend.open()?.0, rank, layout)?, terms, status))
    });
    let ours = prepared.as_ref().map_err(Error::clone).map(|(home, terms, _)| {
        (&terms.charter, home.device.description(), terms.places[rank].ports.wanted)
    });
    compare_founders(group, ours)?;
    let (home, mut terms, (status, status_file)) = prepared?;
    terms.id = group.agree(Ok(terms.id))?[0];

    let links = mesh::connect(&group.directory, group, members, Sockets::Nearest)?;
    let mut sites = group.directory.sites.clone();
    sites.resize(terms.places.len(), Default::default());
    let directory = Directory { sites, ..group.directory.clone() };
    let past = Past::new(terms.clone(), directory.clone());
    let seat = Seat::new(home, preferences, past, View { epoch: 0, members }, links);
    let built = seat.and_then(|seat| {
        let membership = seat.control().found(status);
        let venture = Venture {
            seat: &seat,
            membership,
            status_file,
            directory: &directory,
            keeps_heap: false,
        };
        let built = venture.build(terms, &[], &[])?;
        Ok((built, seat))
    });
    // The last word goes through the group. On the buffer's own connections, the first error of a
    // rank that is already running could overtake it.
    group.agree(built.as_ref().map(|_| ()).map_err(Error::clone))?;
    let (built, seat) = built?;
    seat.commit(&mut lock(&seat.past), built);
    Ok(seat)
}
