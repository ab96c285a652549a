//! The kinds of link between ranks, and what set-up has measured of one.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The slowest kind of link between a buffer's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LinkKind {
    /// All ranks are on one GPU.
    OneGpu,
    /// Peer access that is faster than any PCIe.
    NvLink,
    /// Other peer access.
    Pcie,
    /// Pinned host memory, for want of peer access.
    Pinned,
    /// The shared memory of the host back end.
    HostMemory,
    /// Some peer is reached through the proxy.
    Proxy,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OneGpu => "one GPU",
            Self::NvLink => "NVLink",
            Self::Pcie => "PCIe",
            Self::Pinned => "pinned host memory",
            Self::HostMemory => "shared memory",
            Self::Proxy => "the proxy",
        })
    }
}

/// How fast kernels reach a mapped peer's memory while all ranks do the same, for the worst pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkSpeed {
    /// The time of one load.
    pub latency_ns: u32,
    /// The rate of stores.
    pub write_mb_per_s: u32,
    /// The rate of loads.
    pub read_mb_per_s: u32,
}

impl LinkSpeed {
    pub(crate) fn worse(self, other: Self) -> Self {
        Self {
            latency_ns: self.latency_ns.max(other.latency_ns),
            write_mb_per_s: self.write_mb_per_s.min(other.write_mb_per_s),
            read_mb_per_s: self.read_mb_per_s.min(other.read_mb_per_s),
        }
    }
}

/// More than PCIe 5 carries on 16 lanes.
const LEAST_NVLINK_MB_PER_S: u32 = 64_000;
/// The rate for which one SM is more than enough, even with a reduction and a local copy.
const MB_PER_S_OF_SM: u32 = 4000;
const SMS: (usize, usize) = (8, 32);

/// What calls are planned for. It is the same on all ranks and in every epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub kind: LinkKind,
    /// Only a link between GPUs, or to pinned memory, has one.
    pub speed: Option<LinkSpeed>,
}

impl Link {
    /// A link as it usually is: NVLink 4 and PCIe 4 by their published rates, never measured.
    pub fn typical(kind: LinkKind) -> Self {
        let speed = |latency_ns, write_mb_per_s, read_mb_per_s| {
            Some(LinkSpeed { latency_ns, write_mb_per_s, read_mb_per_s })
        };
        let speed = match kind {
            LinkKind::NvLink => speed(800, 300_000, 300_000),
            LinkKind::Pcie => speed(1500, 22_000, 11_000),
            LinkKind::Pinned => speed(1200, 22_000, 22_000),
            _ => None,
        };
        Self { kind, speed }
    }

    pub fn measured(speed: LinkSpeed, on_host: bool) -> Self {
        let kind = match speed.write_mb_per_s {
            _ if on_host => LinkKind::Pinned,
            LEAST_NVLINK_MB_PER_S.. => LinkKind::NvLink,
            _ => LinkKind::Pcie,
        };
        Self { kind, speed: Some(speed) }
    }

    /// Whether pulling is clearly slower than pushing, and not by a measurement's noise.
    pub fn is_slow_to_read(self) -> bool {
        self.speed.is_some_and(|it| it.read_mb_per_s < it.write_mb_per_s / 4 * 3)
    }

    /// The SMs that saturate the link, or else a GPU's memory.
    pub fn num_sms(self) -> usize {
        let needed = |it: LinkSpeed| (it.write_mb_per_s / MB_PER_S_OF_SM + 1) as usize;
        self.speed.map_or(SMS.1, needed).next_power_of_two().clamp(SMS.0, SMS.1)
    }
}
