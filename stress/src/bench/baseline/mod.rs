//! Other libraries, timed in the same run on the same memory.

mod mpi;
mod nccl;

use std::fmt;

use elastic_buffer::DType;

use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Result};
use crate::harness::host_sync::HostSync;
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

/// Its operations go on the rig's stream.
pub(super) trait Baseline {
    fn name(&self) -> BaselineChoice;
    fn version(&self) -> String;
    /// Its own symmetric memory, if it has any, which lasts as long as it does. This is collective.
    fn window(&self, bytes: usize) -> Result<Option<Span>>;
    fn reduces(&self, dtype: DType) -> bool;
    fn all_reduce(&self, input: Span, output: Span, dtype: DType) -> Result<()>;
    fn all_gather(&self, input: Span, output: Span) -> Result<()>;
    fn reduce_scatter(&self, input: Span, output: Span, dtype: DType) -> Result<()>;
    fn send_recv(&self, send: Span, to: usize, recv: Span, from: usize) -> Result<()>;
}

impl BaselineChoice {
    pub(super) fn connect(
        self,
        device: &impl TestDevice,
        sync: &HostSync<'_>,
        num_sms: usize,
    ) -> Result<Box<dyn Baseline>> {
        match (self, device.raw_streams()) {
            (Self::Nccl, Some([stream, _])) => {
                Ok(Box::new(nccl::Nccl::connect(sync, stream, num_sms)?))
            }
            (Self::Mpi, None) => Ok(Box::new(mpi::Mpi::connect(sync)?)),
            (Self::Nccl, None) => Err(Error::Usage("--peer nccl needs --backend cuda".into())),
            (Self::Mpi, Some(_)) => Err(Error::Usage("--peer mpi needs --backend host".into())),
        }
    }
}
