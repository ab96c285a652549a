//! The ways to run a collective, and a model of what each costs on each kind of link.

use serde::{Deserialize, Serialize};

use super::all_reduce::Algorithm;
use crate::base::{DType, Operation};
use crate::device::Kernel;
use crate::protocol::abi::{MAX_SPECIALISED_RANKS, PUSH, TWO_SHOT};

/// An algorithm, and how its data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AlgoProto {
    OneShotPackets,
    TwoShotPackets,
    OneShotPush,
    TwoShotPush,
    OneShotPull,
    TwoShotPull,
    OneShotZeroCopy,
    TwoShotZeroCopy,
    /// An all-reduce that sums within each host first.
    Hierarchical,
}

/// The slowest kind of link in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LinkKind {
    /// All ranks are on one GPU.
    OneGpu,
    /// GPUs with peer access.
    PeerAccess,
    /// The host back end.
    HostMemory,
    Proxy,
}

struct Parameters {
    /// For a packet to cross, for a fence and a signal, and to read a peer's memory.
    packet_us: f64,
    signal_us: f64,
    read_us: f64,
    /// In bytes a microsecond: out of a rank, and through its memory, reads and writes counted.
    link_rate: f64,
    memory_rate: f64,
    /// A rank's share of the cache. Packets that fit in it go through memory faster than
    /// other data, and those that do not, slower.
    cache_bytes: f64,
}

impl LinkKind {
    fn parameters(self, num_ranks: f64) -> Parameters {
        let ([packet_us, signal_us, read_us], [link_rate, memory_rate, cache_bytes]) = match self {
            // Fitted to an H100.
            Self::OneGpu => {
                ([0.75, 4.0, 0.2], [f64::INFINITY, 2.6e6 / num_ranks, 2.5e7 / num_ranks])
            }
            // From NVLink 4's published rate and what 32 SMs can copy. Never measured on a link.
            Self::PeerAccess => ([1.0, 5.0, 2.5], [3.0e5, 2.6e6, 2.5e7]),
            Self::HostMemory => ([0.2, 0.4, 0.2], [1.0e4, 4.0e4, 0.0]),
            Self::Proxy => ([f64::INFINITY, 15.0, f64::INFINITY], [1.0e4, 4.0e4, 0.0]),
        };
        // A GPU's general code for packets is slower to start, and moves one word at a time.
        let is_general = cache_bytes > 0.0 && num_ranks > MAX_SPECIALISED_RANKS as f64;
        let (packet_us, cache_bytes) =
            if is_general { (packet_us + 1.5, 0.0) } else { (packet_us, cache_bytes) };
        Parameters { packet_us, signal_us, read_us, link_rate, memory_rate, cache_bytes }
    }
}

impl AlgoProto {
    /// In the order of their numbers.
    pub const ALL: [Self; 9] = [
        Self::OneShotPackets,
        Self::TwoShotPackets,
        Self::OneShotPush,
        Self::TwoShotPush,
        Self::OneShotPull,
        Self::TwoShotPull,
        Self::OneShotZeroCopy,
        Self::TwoShotZeroCopy,
        Self::Hierarchical,
    ];

    pub fn algorithm(self) -> Algorithm {
        match self {
            Self::OneShotPackets | Self::OneShotPush => Algorithm::OneShotPush,
            Self::TwoShotPackets | Self::TwoShotPush | Self::Hierarchical => Algorithm::TwoShotPush,
            Self::OneShotPull | Self::OneShotZeroCopy => Algorithm::OneShotPull,
            Self::TwoShotPull | Self::TwoShotZeroCopy => Algorithm::TwoShotPull,
        }
    }

    /// As the kernel reads it.
    pub fn bits(self) -> u32 {
        match self {
            Self::OneShotPackets | Self::OneShotPush => PUSH,
            Self::TwoShotPackets | Self::TwoShotPush | Self::Hierarchical => TWO_SHOT | PUSH,
            Self::OneShotPull | Self::OneShotZeroCopy => 0,
            Self::TwoShotPull | Self::TwoShotZeroCopy => TWO_SHOT,
        }
    }

    pub fn is_packets(self) -> bool {
        matches!(self, Self::OneShotPackets | Self::TwoShotPackets)
    }

    pub fn is_zero_copy(self) -> bool {
        matches!(self, Self::OneShotZeroCopy | Self::TwoShotZeroCopy)
    }

    /// What the data goes through.
    pub fn medium(self) -> &'static str {
        match self {
            _ if self.is_packets() => "packets",
            _ if self.is_zero_copy() => "tensors",
            Self::Hierarchical => "workspace, by host",
            _ => "workspace",
        }
    }

    pub fn shots(self) -> usize {
        if self.bits() & TWO_SHOT == 0 { 1 } else { 2 }
    }

    pub fn kernel(self, operation: Operation, dtype: DType) -> Kernel {
        use Kernel::*;
        let [packets1, packets2, zero_copy, tiles] = match operation {
            Operation::AllReduce => {
                [AllReducePackets1, AllReducePackets2, AllReduceDirect, AllReduceTiles]
                    .map(|of| of(dtype))
            }
            Operation::AllReduceRmsNorm => {
                [NormPackets1, NormPackets2, NormDirect, NormTiles].map(|of| of(dtype))
            }
            Operation::ReduceScatter | Operation::Reduce => {
                [ScatterPackets, ScatterPackets, ScatterDirect, ScatterTiles].map(|of| of(dtype))
            }
            Operation::AllGather | Operation::Broadcast => {
                [GatherPackets, GatherPackets, GatherDirect, GatherTiles]
            }
            Operation::AllToAll => return AllToAll,
            _ => return Barrier,
        };
        match self {
            Self::OneShotPackets => packets1,
            Self::TwoShotPackets => packets2,
            Self::Hierarchical => AllReduceByHost(dtype),
            _ if self.is_zero_copy() => zero_copy,
            _ => tiles,
        }
    }

    /// The bytes that leave a rank, for each byte of the tensor.
    pub fn link_factor(self, num_ranks: usize) -> f64 {
        let n = num_ranks as f64;
        if self.shots() == 1 { n - 1.0 } else { 2.0 * (n - 1.0) / n }
    }

    /// Of an all-reduce.
    pub fn time_us(self, link: LinkKind, num_ranks: usize, bytes: usize) -> f64 {
        let n = num_ranks as f64;
        let p = link.parameters(n);
        let (peers, share) = (n - 1.0, (n - 1.0) / n);
        let (latency, through_memory) = match self {
            Self::OneShotPackets => (p.packet_us, 2.0 + 3.0 * peers),
            Self::TwoShotPackets => (2.0 * p.packet_us, 2.0 + 6.0 * share),
            Self::OneShotPush => (p.signal_us, 2.0 + 3.0 * peers),
            Self::TwoShotPush | Self::Hierarchical => (2.0 * p.signal_us, 2.0 + 4.0 * share),
            Self::OneShotPull => (p.signal_us + p.read_us, 3.0 + n),
            Self::TwoShotPull => (2.0 * (p.signal_us + p.read_us), 3.0 + 2.0 * share),
            Self::OneShotZeroCopy => (1.25 * p.signal_us + p.read_us, 1.0 + n),
            Self::TwoShotZeroCopy => (1.25 * p.signal_us + p.read_us, 2.0),
        };
        self.total_us(&p, latency, [self.link_factor(num_ranks), through_memory], bytes)
    }

    /// Of a collective in which each rank has a share of `bytes`. It has one shot.
    pub fn share_time_us(
        self,
        link: LinkKind,
        num_ranks: usize,
        gathers: bool,
        bytes: usize,
    ) -> f64 {
        let n = num_ranks as f64;
        let (p, peers) = (link.parameters(n), n - 1.0);
        let (latency, staging) = match self {
            Self::OneShotPackets => (p.packet_us, 3.0 * peers),
            Self::OneShotPull if gathers => (p.signal_us + p.read_us, n),
            Self::OneShotPull => (p.signal_us + p.read_us, 2.0 * peers),
            Self::OneShotZeroCopy if gathers => (1.25 * p.signal_us, 0.0),
            Self::OneShotZeroCopy => (1.25 * p.signal_us + p.read_us, 0.0),
            _ => (p.signal_us, 2.0 * peers),
        };
        self.total_us(&p, latency, [self.link_factor(num_ranks), 1.0 + n + staging], bytes)
    }

    /// The dependent trips, plus the slower of the link and the memory.
    fn total_us(
        self,
        p: &Parameters,
        latency: f64,
        [over_link, through_memory]: [f64; 2],
        bytes: usize,
    ) -> f64 {
        let cached = self.is_packets() && 2.0 * over_link * bytes as f64 <= p.cache_bytes;
        let speed = match self.is_packets() {
            true if cached => 1.6,
            true => 0.8,
            false => 1.0,
        };
        let memory_rate = speed * p.memory_rate;
        latency + bytes as f64 * (over_link / p.link_rate).max(through_memory / memory_rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// SGLang's authors measured these limits on eight H200s with NVLink.
    #[test]
    fn on_nvlink_one_shot_gives_way_to_two_within_twice_the_measured_size() {
        for (num_ranks, measured) in [(3, 256 << 10), (4, 128 << 10), (6, 128 << 10), (8, 64 << 10)]
        {
            let prefers_one_shot = |bytes| {
                let time =
                    |method: AlgoProto| method.time_us(LinkKind::PeerAccess, num_ranks, bytes);
                time(AlgoProto::OneShotPackets) < time(AlgoProto::TwoShotPackets)
            };
            assert!(
                prefers_one_shot(measured / 2) && !prefers_one_shot(2 * measured),
                "{num_ranks}"
            );
        }
    }
}
