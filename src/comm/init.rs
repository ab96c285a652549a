//! Setting up a buffer's first epoch.

use super::communicator::{Communicator, LocalConfig};
use super::config::EpochConfig;
use super::connect::epoch_builder::EpochBuilder;
use super::connect::peer_info::compare_initial_ranks;
use super::connect::status_page;
use super::recovery_state::RecoveryState;
use crate::base::{Error, RankSet, Result};
use crate::bootstrap::{AddressBook, Agree, Group, Sockets, mesh};
use crate::device::Backend;
use crate::membership::View;
use crate::memory::PersistentMemory;

/// Sets up epoch 0 among the ranks of `group`. This is collective. If `config` is an error on one
/// rank, all ranks fail with it.
pub(crate) fn init(
    group: &Group,
    config: Result<EpochConfig>,
    local_config: LocalConfig,
    backend: impl Backend,
) -> Result<Communicator> {
    group.check_process()?;
    let (rank, members) = (group.rank(), RankSet::all(group.num_ranks()));
    let prepared = config.and_then(|config| {
        let layout = config.layout(rank, members);
        let status = status_page(&layout, local_config.timeout)?;
        Ok((PersistentMemory::new(backend.open()?.0, rank, layout)?, config, status))
    });
    let ours = prepared.as_ref().map_err(Error::clone).map(|(persistent, config, _)| {
        (
            &config.shared_config,
            persistent.device.description(),
            config.rank_routes[rank].p2p_peers.wanted,
        )
    });
    compare_initial_ranks(group, ours)?;
    let (persistent, mut config, (status, status_file)) = prepared?;
    config.id = group.agree(Ok(config.id))?[0];

    let connections = mesh::connect(&group.address_book, group, members, Sockets::Nearest)?;
    let mut host_infos = group.address_book.host_infos.clone();
    host_infos.resize(config.rank_routes.len(), Default::default());
    let address_book = AddressBook { host_infos, ..group.address_book.clone() };
    let recovery = RecoveryState::new(config.clone(), address_book.clone());
    let comm = Communicator::new(
        persistent,
        local_config,
        recovery,
        View { epoch: 0, members },
        connections,
    );
    let built = comm.and_then(|comm| {
        let membership = comm.control().begin_first_epoch(status);
        let epoch_builder = EpochBuilder {
            comm: &comm,
            membership,
            status_file,
            address_book: &address_book,
            keeps_heap: false,
        };
        let built = epoch_builder.build(config, &[], &[])?;
        Ok((built, comm))
    });
    // The final agreement goes through the group. On the buffer's own connections, the first error
    // of a rank that is already running could overtake it.
    group.agree(built.as_ref().map(|_| ()).map_err(Error::clone))?;
    let (built, comm) = built?;
    comm.commit(&mut comm.recovery.lock(), built);
    Ok(comm)
}
