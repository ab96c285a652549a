//! Where a run takes place: the back end, and the settings of its buffer.

use std::path::Path;
use std::time::Duration;

use elastic_buffer::{Backend, Builder, Cuda, ElasticBuffer, Group, Host, Reduction, Transport};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Error, Result};
use super::profile::Profile;
use super::topology::Requirement;

/// The value of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendChoice {
    /// CUDA if it works, and else the host.
    Auto,
    /// CUDA, or an error.
    Cuda,
    /// The host.
    Host,
}

/// The options that say where to run.
#[derive(Clone, Debug)]
pub struct JobOptions {
    /// Which back end.
    pub backend: BackendChoice,
    /// Which routes.
    pub transport: Transport,
    /// The promise about the order of sums.
    pub reduction: Reduction,
    /// How many hosts the ranks play, in equal runs.
    pub num_hosts: Option<usize>,
    /// What must hold of the routes.
    pub require: Vec<Requirement>,
    /// The SM budget, if not the library's default.
    pub num_sms: Option<usize>,
    /// Of one wait.
    pub timeout: Duration,
    /// For the host back end. Ranks that are threads share it.
    pub host: Host,
}

/// The back end that a rank got.
#[derive(Debug)]
pub enum Device {
    /// A GPU.
    Cuda(Cuda),
    /// The host.
    Host(Host),
}

impl Device {
    /// Whether the machine seems to have an NVIDIA GPU, usable or not.
    pub fn gpu_is_present() -> bool {
        Cuda::device_count()
            .map_or_else(|_| Path::new("/dev/nvidiactl").exists(), |count| count > 0)
    }
}

impl JobOptions {
    /// Chooses this rank's back end. With `auto`, rank 0 says what it chose and why.
    pub(crate) fn open(&self, group: &Group) -> Result<Device> {
        self.open_for(group.local_rank(), group.rank() == 0)
    }

    pub(crate) fn open_for(&self, local_rank: usize, prints: bool) -> Result<Device> {
        let host = || Device::Host(self.host.clone());
        if self.backend == BackendChoice::Host {
            return Ok(host());
        }
        let cuda = Cuda::new(local_rank);
        if self.backend == BackendChoice::Cuda {
            return cuda
                .map(Device::Cuda)
                .map_err(|error| Error::Usage(format!("--backend cuda: {error}")));
        }
        match (&cuda, prints) {
            (Ok(_), true) => esay!("back end: cuda, because a GPU is usable"),
            (Err(error), true) if Device::gpu_is_present() => {
                esay!(
                    "WARNING: THIS MACHINE'S GPU IS NOT BEING USED. Back end: host, because {error}"
                );
            }
            (Err(error), true) => esay!("back end: host, because {error}"),
            _ => {}
        }
        Ok(cuda.map_or_else(|_| host(), Device::Cuda))
    }

    pub(crate) fn builder<'g, B: Backend>(&self, group: &'g Group) -> Builder<'g, B> {
        self.configure(ElasticBuffer::builder(group), group.rank(), group.num_ranks())
    }

    pub(crate) fn configure<'g, B: Backend>(
        &self,
        builder: Builder<'g, B>,
        rank: usize,
        num_ranks: usize,
    ) -> Builder<'g, B> {
        let mut builder =
            builder.transport(self.transport).reduction(self.reduction).timeout(self.timeout);
        if let Some(count) = self.num_hosts {
            builder = builder.host(format!("host{}", rank * count / num_ranks));
        }
        if let Some(num_sms) = self.num_sms {
            builder = builder.num_sms(num_sms);
        }
        // SAFETY: our graphs use spans, which outlive them, and run on the rank's one stream.
        unsafe { builder.allow_capture() }
    }
}

/// Every rank's value.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(group: &Group, ours: &T) -> Result<Vec<T>> {
    let unreadable =
        |error| Error::Usage(format!("the ranks do not run the same ebuf command: {error}"));
    let parts = group.all_gather(&serde_json::to_vec(ours).map_err(unreadable)?)?;
    parts.iter().map(|part| serde_json::from_slice(part).map_err(unreadable)).collect()
}

/// `rest` is an object of what else, beside the profile, the ranks must agree on.
pub(crate) fn check_same_workload(group: &Group, profile: &Profile, rest: Value) -> Result<()> {
    let all = gather(group, &[serde_json::json!(profile), rest])?;
    for (rank, theirs) in all.iter().enumerate() {
        for (first, theirs) in all[0].iter().zip(theirs) {
            if let Some((key, value)) =
                first.as_object().into_iter().flatten().find(|(key, value)| theirs[key] != **value)
            {
                return Err(Error::Usage(format!(
                    "{key} is {value} on rank 0 but {} on rank {rank}",
                    theirs[key]
                )));
            }
        }
    }
    Ok(())
}
