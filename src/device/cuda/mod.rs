//! The CUDA back end.

mod driver;
mod gpu;
pub(super) mod guard;
mod ipc;
mod launch;
mod memory;
mod module;
mod slices;
mod stream;

use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use self::driver::Checked;
use crate::base::{Error, Result};

/// The back end for NVIDIA GPUs of compute capability 8.0 and later.
#[derive(Clone, Debug)]
pub struct Cuda {
    context: Arc<CudaContext>,
}

impl Cuda {
    /// The GPU for a [local rank](crate::Group::local_rank): that number modulo the number of
    /// visible GPUs. So ranks share GPUs if there are too few, and a rank that sees one takes it.
    pub fn new(local_rank: usize) -> Result<Self> {
        let count = Self::device_count()?;
        if count == 0 {
            return Err(Error::unsupported("the NVIDIA driver shows no GPU"));
        }
        check_kernels()?;
        Ok(Self { context: CudaContext::new(local_rank % count).checked("open the GPU")? })
    }

    /// The GPU of a context that the caller already has.
    pub fn from_context(context: Arc<CudaContext>) -> Result<Self> {
        driver::probe()?;
        check_kernels()?;
        Ok(Self { context })
    }

    /// For this project's tests: like `from_context`, on a driver that runs the host's kernels.
    #[cfg(feature = "unstable")]
    pub fn on_mock_driver(context: Arc<CudaContext>) -> Self {
        Self { context }
    }

    /// How many GPUs are visible. Without a suitable driver this is an error, never a panic.
    pub fn device_count() -> Result<usize> {
        driver::probe()?;
        match CudaContext::device_count() {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => Ok(0),
            count => Ok(count.checked("start the NVIDIA driver")? as usize),
        }
    }

    /// The context, from which to make streams and tensors.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }
}

fn check_kernels() -> Result<()> {
    if module::KERNELS.0.is_empty() {
        return Err(Error::unsupported(
            "this build has no GPU kernels: build again with nvcc on PATH, or with NVCC or \
             CUDA_HOME set",
        ));
    }
    Ok(())
}
