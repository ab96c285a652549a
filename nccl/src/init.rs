//! Making communicators: from an id, for all of a process's devices, and from another one.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use elastic_buffer::{Group, MAX_BUFFER_RANKS, Rendezvous, UniqueId};

use crate::comm::{Comm, Handle};
use crate::config::{Config, RawConfig};
use crate::device::Device;
use crate::error::{Code, Error, Result, guard, guard_code};
use crate::setup::Setup;
use crate::types::{self, Out, not_null, variable};
use crate::{group, log};

/// An address at which rank 0 listens, in place of an id.
const COMM_ID: &str = "NCCL_COMM_ID";
const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawId([u8; 128]);

fn count(given: c_int, name: &str) -> Result<usize> {
    let count = usize::try_from(given).ok().filter(|&count| count > 0);
    count.ok_or_else(|| Error::argument(format!("{name} must be at least 1, not {given}")))
}

/// A job could form with more ranks, but not build the communicator's buffer.
fn count_ranks(given: c_int, name: &str) -> Result<usize> {
    Some(count(given, name)?).filter(|&count| count <= MAX_BUFFER_RANKS).ok_or_else(|| {
        Error::argument(format!("a communicator has 1 to {MAX_BUFFER_RANKS} ranks, not {given}"))
    })
}

/// The body of a function that makes communicators. `plan` gives them, and the calls that set them
/// up. Their handles are null unless it succeeds.
fn make(
    handles: &mut [MaybeUninit<Handle>],
    plan: impl FnOnce() -> Result<(Vec<Arc<Comm>>, Vec<Setup>)>,
) -> Result<Code> {
    log::start();
    handles.fill(MaybeUninit::new(0));
    let (comms, setups) = group::note(plan())?;
    let code =
        group::run_or_queue(setups).inspect_err(|_| comms.iter().for_each(|comm| comm.remove()))?;
    handles.iter_mut().zip(comms).for_each(|(handle, comm)| _ = handle.write(comm.handle));
    Ok(code)
}

fn join(comm: &Arc<Comm>, rendezvous: Rendezvous) -> Setup {
    let (ours, rendezvous) = (comm.clone(), rendezvous.timeout(comm.config.timeout));
    let work = Box::new(move || ours.set_up(|| Ok(rendezvous.join()?)));
    Setup { comm: comm.clone(), in_background: !comm.config.is_blocking, work }
}

/// # Safety
/// As for [`Config::new`].
unsafe fn init_rank(
    comm: Out<'_, Handle>,
    (rank, num_ranks): (c_int, c_int),
    id: Result<RawId>,
    config: *const RawConfig,
) -> Result<Code> {
    make(std::slice::from_mut(not_null(comm, "comm")?), || {
        let num_ranks = count_ranks(num_ranks, "nranks")?;
        let (rank, RawId(id)) = (types::rank(rank, num_ranks, "rank")?, id?);
        let foreign = |_| {
            Error::argument(
                "commId is not from this library's ncclGetUniqueId: all ranks must load it",
            )
        };
        let rendezvous = match variable(COMM_ID) {
            Some(address) => Rendezvous::master(rank, num_ranks, address)
                .map_err(|error| Error::argument(format!("{COMM_ID}: {error}")))?,
            None => {
                Rendezvous::unique_id(rank, num_ranks, &UniqueId::from_bytes(&id).map_err(foreign)?)
            }
        };
        // SAFETY: the caller's contract.
        let comm = Comm::new(unsafe { Config::new(config) }?, Device::current()?);
        Ok((vec![comm.clone()], vec![join(&comm, rendezvous)]))
    })
}

/// Plans the communicator of the group that `form` makes from the parent's.
///
/// # Safety
/// As for [`Config::new`].
unsafe fn derive(
    parent: Arc<Comm>,
    config: *const RawConfig,
    form: impl FnOnce(&Group) -> elastic_buffer::Result<Group> + Send + 'static,
) -> Result<(Vec<Arc<Comm>>, Vec<Setup>)> {
    parent.ready()?;
    let config = match config.is_null() {
        true => parent.config.clone(),
        // SAFETY: the caller's contract.
        false => unsafe { Config::new(config) }?,
    };
    let child = Comm::new(config, parent.device.clone());
    let ours = child.clone();
    let work = move |parent: &Group| ours.set_up(|| Ok(form(parent)?));
    Ok((vec![child], vec![on_group_of(parent, work)]))
}

/// A call on the group of a communicator that has been set up.
fn on_group_of(comm: Arc<Comm>, work: impl FnOnce(&Group) -> Result + Send + 'static) -> Setup {
    let ours = comm.clone();
    let work = Box::new(move || work(&ours.rank.wait().as_ref().map_err(Error::clone)?.group));
    Setup { in_background: !comm.config.is_blocking, comm, work }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, RawId>) -> Code {
    guard("ncclGetUniqueId", || {
        log::start();
        let id = not_null(id, "uniqueId")?;
        let new = if variable(COMM_ID).is_some() { UniqueId::new() } else { UniqueId::brokered() };
        id.write(RawId(new?.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    comm: Out<'_, Handle>,
    num_ranks: c_int,
    id: RawId,
    rank: c_int,
) -> Code {
    // SAFETY: there is no config.
    guard_code("ncclCommInitRank", || unsafe {
        init_rank(comm, (rank, num_ranks), Ok(id), std::ptr::null())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: Out<'_, Handle>,
    num_ranks: c_int,
    id: RawId,
    rank: c_int,
    config: *const RawConfig,
) -> Code {
    // SAFETY: NCCL's callers give a config or null.
    guard_code("ncclCommInitRankConfig", || unsafe {
        init_rank(comm, (rank, num_ranks), Ok(id), config)
    })
}

/// One id serves as many ranks as a group can have, so only the first is used.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Out<'_, Handle>,
    num_ranks: c_int,
    rank: c_int,
    num_ids: c_int,
    ids: Option<&RawId>,
    config: *const RawConfig,
) -> Code {
    guard_code("ncclCommInitRankScalable", || {
        let id = count(num_ids, "nId").and_then(|_| not_null(ids.copied(), "commIds"));
        // SAFETY: NCCL's callers give a config or null.
        unsafe { init_rank(comm, (rank, num_ranks), id, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    comms: *mut MaybeUninit<Handle>,
    num_ranks: c_int,
    ordinals: *const c_int,
) -> Code {
    guard_code("ncclCommInitAll", || {
        let num_ranks = count_ranks(num_ranks, "ndev")?;
        not_null((!comms.is_null()).then_some(comms), "comm")?;
        let device = |rank: usize| {
            let given = match ordinals.is_null() {
                true => rank as c_int,
                // SAFETY: NCCL's callers give an ordinal for each rank.
                false => unsafe { *ordinals.add(rank) },
            };
            Device::at(
                given
                    .try_into()
                    .map_err(|_| Error::argument(format!("there is no GPU {given}")))?,
            )
        };
        // SAFETY: NCCL's callers give room for each rank's handle.
        make(unsafe { std::slice::from_raw_parts_mut(comms, num_ranks) }, || {
            // SAFETY: there is no config.
            let (config, id) = (unsafe { Config::new(std::ptr::null()) }?, UniqueId::new()?);
            let devices = (0..num_ranks).map(device).collect::<Result<Vec<_>>>()?;
            let plan = |(rank, device)| {
                let comm = Comm::new(config.clone(), device);
                let setup = join(&comm, Rendezvous::unique_id(rank, num_ranks, &id));
                (comm, setup)
            };
            Ok(devices.into_iter().enumerate().map(plan).unzip())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: Handle,
    color: c_int,
    key: c_int,
    child: Out<'_, Handle>,
    config: *const RawConfig,
) -> Code {
    guard_code("ncclCommSplit", || {
        make(std::slice::from_mut(not_null(child, "newcomm")?), || {
            let parent = Comm::find(parent)?;
            let split = move |group: &Group| group.split(color as usize, key as isize);
            if color != NO_COLOR {
                // SAFETY: NCCL's callers give a config or null.
                return unsafe { derive(parent, config, split) };
            }
            parent.ready()?;
            Ok((Vec::new(), vec![on_group_of(parent, move |group| Ok(split(group).map(drop)?))]))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    parent: Handle,
    excluded: *const c_int,
    num_excluded: c_int,
    child: Out<'_, Handle>,
    config: *const RawConfig,
    flags: c_int,
) -> Code {
    guard_code("ncclCommShrink", || {
        make(std::slice::from_mut(not_null(child, "newcomm")?), || {
            let parent = Comm::find(parent)?;
            let (rank, num_excluded) = (parent.ready()?, count(num_excluded, "excludeRanksCount")?);
            not_null((!excluded.is_null()).then_some(excluded), "excludeRanksList")?;
            let mut members = Vec::from_iter(0..rank.group.num_ranks());
            // SAFETY: NCCL's callers give that many ranks.
            for &given in unsafe { std::slice::from_raw_parts(excluded, num_excluded) } {
                let gone = types::rank(given, rank.group.num_ranks(), "an excluded rank")?;
                members.retain(|&member| member != gone);
            }
            if !members.contains(&rank.group.rank()) {
                return Err(Error::argument("an excluded rank must not make this call"));
            }
            match flags {
                0 => {}
                SHRINK_ABORT => rank.close(),
                _ => {
                    return Err(Error::argument(format!(
                        "shrinkFlags {flags:#x} is not supported"
                    )));
                }
            }
            // SAFETY: NCCL's callers give a config or null.
            unsafe { derive(parent, config, move |group| group.subgroup(&members)) }
        })
    })
}
