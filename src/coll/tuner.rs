//! The cost model: how long each `AlgoProto` takes on each kind of link.

use serde::{Deserialize, Serialize};

use crate::protocol::AlgoProto;
use crate::protocol::abi::MAX_SPECIALISED_RANKS;

/// The slowest kind of link in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LinkKind {
    /// All ranks are on one GPU.
    OneGpu,
    /// GPUs with peer access.
    PeerAccess,
    /// The host back end.
    HostMemory,
    /// Some peer is reached through the proxy.
    Proxy,
}

struct LinkParameters {
    /// The latencies of a packet, of a fence and a signal, and of a read of a peer's memory.
    packet_us: f64,
    signal_us: f64,
    read_us: f64,
    /// The rates in bytes a microsecond: out of a rank, and through its memory with both reads and
    /// writes counted.
    link_rate: f64,
    memory_rate: f64,
    /// The part of `link_rate` that packets reach.
    packet_efficiency: f64,
    /// A rank's share of the cache. Packets that fit in it go through memory faster than
    /// other data, and those that do not, slower.
    cache_bytes: f64,
}

impl LinkKind {
    fn parameters(self, num_ranks: f64) -> LinkParameters {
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
        // A CPU moves packets a word at a time, into lines that the receiver is polling.
        let packet_efficiency = if self == Self::HostMemory { 0.25 } else { 1.0 };
        LinkParameters {
            packet_us,
            signal_us,
            read_us,
            link_rate,
            memory_rate,
            packet_efficiency,
            cache_bytes,
        }
    }
}

impl AlgoProto {
    /// The estimated time of an all-reduce of `bytes`.
    pub fn all_reduce_time_us(self, link: LinkKind, num_ranks: usize, bytes: usize) -> f64 {
        let n = num_ranks as f64;
        let p = link.parameters(n);
        let (peers, remote_fraction) = (n - 1.0, (n - 1.0) / n);
        let (latency, through_memory) = match self {
            Self::OneShotPackets => (p.packet_us, 2.0 + 3.0 * peers),
            Self::TwoShotPackets => (2.0 * p.packet_us, 2.0 + 6.0 * remote_fraction),
            Self::OneShotPush => (p.signal_us, 2.0 + 3.0 * peers),
            Self::TwoShotPush | Self::Hierarchical => {
                (2.0 * p.signal_us, 2.0 + 4.0 * remote_fraction)
            }
            Self::OneShotPull => (p.signal_us + p.read_us, 3.0 + n),
            Self::TwoShotPull => (2.0 * (p.signal_us + p.read_us), 3.0 + 2.0 * remote_fraction),
            Self::OneShotZeroCopy => (1.25 * p.signal_us + p.read_us, 1.0 + n),
            Self::TwoShotZeroCopy => (1.25 * p.signal_us + p.read_us, 2.0),
        };
        self.total_us(&p, latency, [self.link_factor(num_ranks), through_memory], bytes)
    }

    /// The estimated time of a sharded collective with shards of `bytes`. These all have one shot.
    pub fn sharded_time_us(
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

    /// The latency, plus the time on the link or in memory, whichever is longer. `over_link` and
    /// `through_memory` are the bytes that pass each, for each of `bytes`.
    fn total_us(
        self,
        p: &LinkParameters,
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
        let link_rate = p.link_rate * if self.is_packets() { p.packet_efficiency } else { 1.0 };
        latency + bytes as f64 * (over_link / link_rate).max(through_memory / memory_rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_the_host_packets_are_only_for_the_smallest_tensors() {
        for (num_ranks, bytes, expected) in
            [2, 4, 8].into_iter().flat_map(|n| [(n, 64, true), (n, 1024, false)])
        {
            let time = |method: AlgoProto| {
                method.all_reduce_time_us(LinkKind::HostMemory, num_ranks, bytes)
            };
            let prefers_packets = time(AlgoProto::OneShotPackets) < time(AlgoProto::OneShotPush);
            assert_eq!(prefers_packets, expected, "{num_ranks} ranks, {bytes} bytes");
        }
    }

    /// SGLang's authors measured these limits on eight H200s with NVLink.
    #[test]
    fn on_nvlink_one_shot_gives_way_to_two_within_twice_the_measured_size() {
        for (num_ranks, measured) in [(3, 256 << 10), (4, 128 << 10), (6, 128 << 10), (8, 64 << 10)]
        {
            let prefers_one_shot = |bytes| {
                let time = |method: AlgoProto| {
                    method.all_reduce_time_us(LinkKind::PeerAccess, num_ranks, bytes)
                };
                time(AlgoProto::OneShotPackets) < time(AlgoProto::TwoShotPackets)
            };
            assert!(
                prefers_one_shot(measured / 2) && !prefers_one_shot(2 * measured),
                "{num_ranks}"
            );
        }
    }
}
