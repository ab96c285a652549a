//! Asking about the library and a communicator.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use crate::comm::{Comm, Handle, on_buffer};
use crate::error::{Code, Error, Result, guard};
use crate::types::{Out, VERSION, not_null};

fn answer(function: &str, out: Out<'_, c_int>, value: impl FnOnce() -> Result<usize>) -> Code {
    guard(function, || {
        not_null(out, "the pointer for the result")?.write(value()? as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, c_int>) -> Code {
    answer("ncclGetVersion", version, || Ok(VERSION as usize))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Handle, count: Out<'_, c_int>) -> Code {
    answer("ncclCommCount", count, || Ok(Comm::find(comm)?.ready()?.group.num_ranks()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Handle, rank: Out<'_, c_int>) -> Code {
    answer("ncclCommUserRank", rank, || Ok(Comm::find(comm)?.ready()?.group.rank()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Handle, device: Out<'_, c_int>) -> Code {
    answer("ncclCommCuDevice", device, || Ok(Comm::find(comm)?.device.ordinal()))
}

fn state(comm: &Comm) -> Result<Code> {
    if comm.is_in_progress() {
        return Ok(Code::InProgress);
    }
    comm.failure.get().cloned().map_or(Ok(()), Err)?;
    let rank = comm.ready()?;
    // The flag is set before the buffer is closed, and so is read after its status.
    let status = on_buffer!(rank, buffer => buffer.status());
    status.or_else(|error| rank.is_closed.load(SeqCst).then_some(()).ok_or(Error::from(error)))?;
    Ok(Code::Success)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Handle, code: Out<'_, Code>) -> Code {
    const FUNCTION: &str = "ncclCommGetAsyncError";
    guard(FUNCTION, || {
        let (code, comm) = (not_null(code, "asyncError")?, Comm::find(comm)?);
        code.write(state(&comm).unwrap_or_else(|error| error.report(FUNCTION)));
        Ok(())
    })
}
