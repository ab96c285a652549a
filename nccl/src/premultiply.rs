//! Pre-multiplied sums, the one kind of operation that a caller can create.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use elastic_buffer::RawTensor;

use crate::comm::{Comm, Factor, Handle};
use crate::error::{Code, Error, guard, lock};
use crate::types::{self, Out, not_null};

/// The values of `ncclScalarResidence_t`.
const ON_DEVICE: c_int = 0;
const ON_HOST: c_int = 1;
/// `ncclNumOps`.
const FIRST_CREATED: u32 = 5;

/// An `ncclRedOp_t` that no communicator has had for the last 2^31 of them.
fn new_op() -> c_int {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    (FIRST_CREATED + COUNT.fetch_add(1, Relaxed) % (c_int::MAX as u32 - FIRST_CREATED)) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<'_, c_int>,
    scalar: *mut c_void,
    dtype: c_int,
    residence: c_int,
    comm: Handle,
) -> Code {
    guard("ncclRedOpCreatePreMulSum", || {
        let (op, dtype, comm) = (not_null(op, "op")?, types::dtype(dtype)?, Comm::find(comm)?);
        not_null((!scalar.is_null()).then_some(scalar), "scalar")?;
        let factor = match residence {
            // SAFETY: NCCL's callers keep such a scalar until the operations with it have run.
            ON_DEVICE => Factor::OnDevice(unsafe { RawTensor::new(scalar, 1, dtype) }),
            ON_HOST => {
                let mut bytes = [0; 8];
                // SAFETY: the scalar is one element, and none has more than 8 bytes.
                unsafe {
                    scalar.cast::<u8>().copy_to_nonoverlapping(bytes.as_mut_ptr(), dtype.size())
                };
                Factor::Value(bytes)
            }
            _ => return Err(Error::argument(format!("{residence} is no ncclScalarResidence_t"))),
        };
        lock(&comm.ready()?.factors).insert(*op.write(new_op()), (dtype, factor));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Code {
    guard("ncclRedOpDestroy", || {
        let removed = lock(&Comm::find(comm)?.ready()?.factors).remove(&op);
        removed.map(drop).ok_or_else(|| {
            Error::argument(format!("this communicator has not created the operation {op}"))
        })
    })
}
