//! The plain values of the C interface, and their checks.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use elastic_buffer::DType;

use crate::error::{Error, Result};

/// The release of NCCL whose interface this is. Callers choose their calls by it, so it is the last
/// one before one-sided calls, which this library refuses.
pub const VERSION: c_int = 22_809;

/// A `cudaStream_t`.
pub type Stream = usize;

/// A pointer through which a function gives a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Refuses the argument `name` if it is null.
pub fn not_null<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::argument(format!("{name} is NULL")))
}

/// Reads an `ncclDataType_t`.
pub fn dtype(code: c_int) -> Result<DType> {
    use DType::*;
    let all = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2];
    let unknown = || Error::argument(format!("{code} is no ncclDataType_t"));
    all.get(code as usize).copied().ok_or_else(unknown)
}

/// Checks the argument `name`, which is one of `num_ranks` ranks.
pub fn rank(given: c_int, num_ranks: usize, name: &str) -> Result<usize> {
    usize::try_from(given).ok().filter(|&rank| rank < num_ranks).ok_or_else(|| {
        Error::argument(format!("{name} is {given}, but there are {num_ranks} ranks, from 0"))
    })
}

/// An environment variable. A blank one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
