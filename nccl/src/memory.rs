//! Allocating memory, and registering it with a communicator.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use elastic_buffer::{DType, RawTensor};

use crate::comm::{Comm, Handle, Registration, new_handle, on_buffer};
use crate::device::Device;
use crate::error::{Code, Error, Result, guard, guard_code, lock};
use crate::group;
use crate::launch::call_on;
use crate::setup::Setup;
use crate::types::{Out, not_null};

/// `NCCL_WIN_COLL_SYMMETRIC`, a promise that this library has no need of.
const SYMMETRIC: c_int = 1;

/// What `ncclMemAlloc` has given, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(address: Out<'_, usize>, bytes: usize) -> Code {
    guard("ncclMemAlloc", || {
        let address = not_null(address, "ptr")?.write(0);
        if bytes > 0 {
            let device = Device::current()?;
            *address = device.allocate(bytes)?;
            lock(&ALLOCATIONS).insert(*address, device);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemFree(address: usize) -> Code {
    guard("ncclMemFree", || {
        let device = lock(&ALLOCATIONS).remove(&address);
        match device {
            // SAFETY: the device has allocated it, and the caller is done with it.
            Some(device) => unsafe { device.free(address) },
            None if address == 0 => Ok(()),
            None => Err(Error::argument(format!("{address:#x} is not from ncclMemAlloc"))),
        }
    })
}

/// Notes a registration, and gives its handle.
fn note(comm: &Comm, start: *mut c_void, bytes: usize) -> Result<(Handle, RawTensor)> {
    not_null((!start.is_null()).then_some(start), "buff")?;
    // SAFETY: no call reads or writes this tensor, which only names the memory.
    let (handle, tensor) = (new_handle(), unsafe { RawTensor::new(start, bytes, DType::U8) });
    lock(&comm.ready()?.registrations).insert(handle, Registration { tensor, allocation: None });
    Ok((handle, tensor))
}

/// Has the peers map a window's allocation, where they can. This is collective.
fn map(comm: &Comm, handle: Handle, tensor: RawTensor, address: usize) -> Result {
    let rank = comm.ready()?;
    // SAFETY: NCCL's callers keep a window's memory until they have deregistered it, and no peer
    // touches it outside a call on it. A commit does not move the mappings that graphs may be using.
    if on_buffer!(rank, buffer => unsafe { buffer.register(tensor) })? {
        let allocation = Some(comm.device.allocation_of(address)?);
        lock(&rank.registrations).insert(handle, Registration { tensor, allocation });
    }
    comm.device.with_stream(|stream| {
        on_buffer!(rank, buffer => buffer.commit_registrations(call_on(rank, stream)))?;
        Ok(())
    })
}

fn deregister(comm: Handle, handle: Handle) -> Result {
    let comm = Comm::find(comm)?;
    if handle == 0 {
        return Ok(());
    }
    // A program deregisters before it aborts, when a split may be in progress.
    let unknown = || Error::argument("the handle is not of a registration with this communicator");
    let rank = comm.rank.get().and_then(|rank| rank.as_ref().ok()).ok_or_else(unknown)?;
    let mut registrations = lock(&rank.registrations);
    let Registration { tensor, allocation } = registrations.remove(&handle).ok_or_else(unknown)?;
    if allocation.is_some() && registrations.values().all(|other| other.allocation != allocation) {
        // It fails only on a buffer that is closed, and so has no registrations.
        let _ = on_buffer!(rank, buffer => buffer.unregister(tensor));
    }
    Ok(())
}

/// Peers can map memory only in a collective call, which this is not. So it changes no operation.
#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: Handle,
    start: *mut c_void,
    bytes: usize,
    handle: Out<'_, Handle>,
) -> Code {
    guard("ncclCommRegister", || {
        let handle = not_null(handle, "handle")?.write(0);
        *handle = note(&*Comm::find(comm)?, start, bytes)?.0;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: Handle, handle: Handle) -> Code {
    guard("ncclCommDeregister", || deregister(comm, handle))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Handle,
    start: *mut c_void,
    bytes: usize,
    window: Out<'_, Handle>,
    flags: c_int,
) -> Code {
    let plan = |comm: &Arc<Comm>| {
        let window = not_null(window, "win")?.write(0);
        if flags & !SYMMETRIC != 0 {
            return Err(Error::argument(format!("winFlags {flags:#x} is not supported")));
        }
        let ((handle, tensor), address, ours) =
            (note(comm, start, bytes)?, start.addr(), comm.clone());
        *window = handle;
        let work = Box::new(move || map(&ours, handle, tensor, address));
        Ok(Setup { comm: comm.clone(), in_background: false, work })
    };
    guard_code("ncclCommWindowRegister", || {
        let comm = group::note(Comm::find(comm))?;
        let refuse = |error: &Error| comm.ready().into_iter().for_each(|rank| rank.refuse(error));
        group::run_or_queue(vec![group::note(plan(&comm)).inspect_err(refuse)?])
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Code {
    guard("ncclCommWindowDeregister", || deregister(comm, window))
}
