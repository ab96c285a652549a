//! The options that all programs share, and the choice of a back end.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use elastic_buffer::{Cuda, Group, Host, Reduction, Transport};

use super::device::{CudaTestDevice, HostTestDevice, TestDevice};
use super::error::{Error, Result};
use super::names::Named;

/// The value of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendChoice {
    /// CUDA if it works, and else the host back end.
    Auto,
    /// CUDA, or an error.
    Cuda,
    /// The host back end.
    Host,
}

/// A value of `--require`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Requirement {
    /// No rank shares its GPU, or lacks one.
    GpuPerRank,
    /// The GPUs of each host map each other.
    P2p,
    /// RDMA is in use, and TCP is not.
    Rdma,
    /// As `Rdma`, and the NICs also reach every rank's GPU.
    Gpudirect,
}

impl Named for Requirement {
    const ALL: &'static [Self] = &[Self::GpuPerRank, Self::P2p, Self::Rdma, Self::Gpudirect];
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["gpu-per-rank", "p2p", "rdma", "gpudirect"][*self as usize])
    }
}

/// The back end, and the settings that every buffer of a run gets.
#[derive(Clone, Debug)]
pub struct JobOptions {
    /// The back end to use.
    pub backend: BackendChoice,
    /// The routes to use.
    pub transport: Transport,
    /// The order of sums.
    pub reduction: Reduction,
    /// The number of hosts to simulate. Consecutive ranks are divided equally among them.
    pub num_hosts: Option<usize>,
    /// What must hold of the routes.
    pub require: Vec<Requirement>,
    /// The SM budget, if not the library's default.
    pub num_sms: Option<usize>,
    /// The limit for one wait.
    pub timeout: Duration,
    /// The host back end, which ranks that are threads share.
    pub host: Host,
}

impl JobOptions {
    /// Opens this rank's test device. With `auto`, rank 0 prints which back end it chose and why.
    pub(crate) fn open(&self, group: &Group) -> Result<Box<dyn TestDevice>> {
        self.open_for(group.local_rank(), group.rank() == 0)
    }

    pub(crate) fn open_for(&self, local_rank: usize, prints: bool) -> Result<Box<dyn TestDevice>> {
        let host = || Box::new(HostTestDevice::new(self.host.clone()));
        if self.backend == BackendChoice::Host {
            return Ok(host());
        }
        let cuda = Cuda::new(local_rank);
        if self.backend == BackendChoice::Cuda {
            let cuda = cuda.map_err(|error| Error::Usage(format!("--backend cuda: {error}")))?;
            return Ok(Box::new(CudaTestDevice::new(cuda)?));
        }
        match (&cuda, prints) {
            (Ok(_), true) => esay!("back end: cuda, because a GPU is usable"),
            (Err(error), true) if gpu_is_present() => {
                esay!(
                    "WARNING: THIS MACHINE'S GPU IS NOT BEING USED. Back end: host, because {error}"
                );
            }
            (Err(error), true) => esay!("back end: host, because {error}"),
            _ => {}
        }
        Ok(match cuda {
            Ok(cuda) => Box::new(CudaTestDevice::new(cuda)?),
            Err(_) => host(),
        })
    }
}

/// Whether the machine seems to have an NVIDIA GPU, usable or not.
pub(crate) fn gpu_is_present() -> bool {
    Cuda::device_count().map_or_else(|_| Path::new("/dev/nvidiactl").exists(), |count| count > 0)
}
