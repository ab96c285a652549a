//! Setting up a buffer's first epoch.

use std::sync::Arc;

use super::communicator::{Communicator, LocalConfig};
use super::config::EpochConfig;
use super::connect::epoch_builder::EpochBuilder;
use super::connect::peer_info::compare_initial_ranks;
use super::connect::status_page;
use super::recovery_state::RecoveryState;
use crate::base::{Error, Result};
use crate::bootstrap::Agree;
use crate::device::Backend;
use crate::group::Group;
use crate::membership::View;
use crate::memory::PersistentMemory;

/// Sets up epoch 0 among the active ranks of `group`. This is collective. If `config` is an error
/// on one rank, all ranks fail with it.
pub(crate) fn init(
    group: &Group,
    config: Result<EpochConfig>,
    local_config: LocalConfig,
    backend: impl Backend,
) -> Result<Arc<Communicator>> {
    let (rank, job) = (group.rank(), &group.control()?.job);
    job.prune_inventory();
    let prepared = config.and_then(|config| {
        let layout = config.layout(rank, group.control()?.active());
        let status = status_page(&layout, local_config.timeout)?;
        Ok((PersistentMemory::new(backend.open()?.0, rank, layout)?, config, status))
    });
    let ours = prepared.as_ref().map_err(Error::clone);
    compare_initial_ranks(
        group,
        ours.map(|(persistent, config, _)| (config, persistent.device.description())),
    )?;
    let (persistent, mut config, (status, status_file)) = prepared?;
    let all = group.agree(Ok((config.id, job.next_ordinal(None))))?;
    (config.id, config.ordinal) =
        (all.first().0, all.values().map(|pair| pair.1).fold(0, u64::max));

    let mut address_book = group.address_book()?;
    address_book.host_infos.resize(config.rank_routes.len(), Default::default());
    let recovery = RecoveryState::new(config.clone(), address_book.clone());
    let view = View { epoch: 0, members: all.ranks() };
    let comm = Communicator::new(
        (persistent, local_config),
        recovery,
        (job.clone(), view, view.members),
        Vec::new(),
    );
    group.agree(Ok(()))?;
    let epoch_builder = EpochBuilder {
        comm: &comm,
        membership: comm.control().begin_first_epoch(status),
        status_file,
        address_book: &address_book,
        keeps_heap: false,
    };
    let built = epoch_builder.build(config, &[], &[]);
    // The final agreement goes through the group. In the buffer's epoch, the first error of a rank
    // that is already running could overtake it.
    let listed = built.as_ref().map_err(Error::clone).and_then(|built| comm.list(&built.config));
    group.agree(listed)?;
    comm.commit(&mut comm.recovery.lock(), built?);
    Ok(comm.register())
}
