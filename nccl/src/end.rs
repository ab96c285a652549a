//! Ending a communicator. None of these calls needs a peer.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use elastic_buffer::cudarc::driver::result;
use elastic_buffer::{CallState, ErrorKind};

use crate::comm::{Comm, Handle, Rank, on_buffer};
use crate::error::{Code, Error, Result, guard};

/// Waits for the queued operations and closes the buffer, unless it is closed already.
fn finish(rank: &Rank) -> Result {
    if rank.is_closed.swap(true, SeqCst) {
        return Ok(());
    }
    // The buffer knows only of eager calls, and closing it would end a replay that is running.
    let replayed = match rank.graph_order.has_captured() {
        true => rank.device.enter(|| Ok(result::ctx::synchronize()?)),
        false => Ok(()),
    };
    let finished = on_buffer!(rank, buffer => buffer.finish().or_else(|error| {
        // A peer that has died after doing its part of every operation has spoilt none.
        let is_lost = matches!(error.kind(), ErrorKind::PeerLost { .. });
        let is_done = buffer.history().iter().all(|call| call.state == CallState::Finished);
        if is_lost && is_done { Ok(()) } else { Err(error.into()) }
    }));
    finished.and(replayed)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Handle) -> Code {
    guard("ncclCommFinalize", || {
        if comm == 0 {
            return Ok(());
        }
        let comm = Comm::find(comm)?;
        finish(comm.ready()?).inspect_err(|error| _ = comm.failure.set(error.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Handle) -> Code {
    guard("ncclCommDestroy", || {
        if comm == 0 {
            return Ok(());
        }
        let comm = Comm::find(comm)?;
        if comm.is_in_progress() {
            return comm.ready().map(drop);
        }
        // The handle lasts through the wait, so that another thread can abort it.
        let finished = comm.ready().map_or(Ok(()), finish);
        comm.remove();
        finished
    })
}

/// A set-up in progress goes on in the background, and its result is dropped.
#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> Code {
    guard("ncclCommAbort", || {
        if comm == 0 {
            return Ok(());
        }
        let comm = Comm::find(comm)?;
        comm.rank.get().into_iter().flatten().for_each(Rank::close);
        comm.remove();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> Code {
    guard("ncclCommRevoke", || {
        if flags != 0 {
            return Err(Error::argument(format!("revokeFlags {flags:#x} is not supported")));
        }
        Comm::find(comm)?.ready().map(Rank::close)
    })
}
