//! Baselines: other libraries, timed in the same run and on the same memory as ours.

mod mpi;
mod nccl;

use std::fmt;

use elastic_buffer::DType;
pub(super) use mpi::Mpi;
pub(super) use nccl::Nccl;

use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::harness::names::Named;

/// The value of `--peer`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BaselineChoice {
    /// NCCL, on the CUDA back end.
    Nccl,
    /// Open MPI, on the host back end and under its `mpirun`.
    Mpi,
}

impl Named for BaselineChoice {
    const ALL: &'static [Self] = &[Self::Nccl, Self::Mpi];
}

impl fmt::Display for BaselineChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["nccl", "mpi"][*self as usize])
    }
}

/// A library to compare with. Its operations run on the test device's stream.
pub(super) trait Baseline {
    fn name(&self) -> BaselineChoice;
    fn version(&self) -> String;
    /// Allocates the library's own symmetric memory, if it has any, for the life of `self`. This is
    /// collective.
    fn window(&self, bytes: usize) -> Result<Option<Span>>;
    fn reduces(&self, dtype: DType) -> bool;
    fn all_reduce(&self, input: Span, output: Span, dtype: DType) -> Result<()>;
    fn all_gather(&self, input: Span, output: Span) -> Result<()>;
    fn reduce_scatter(&self, input: Span, output: Span, dtype: DType) -> Result<()>;
    fn send_recv(&self, send: Span, to: usize, recv: Span, from: usize) -> Result<()>;
}
