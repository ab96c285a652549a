//! The cost model: how long each `AlgoProto` takes on each kind of link.

use super::link::{Link, LinkKind};
use crate::base::Operation;
use crate::protocol::AlgoProto;
use crate::protocol::abi::MAX_SPECIALISED_RANKS;

struct LinkParameters {
    /// The latencies of a packet, of a fence and a signal, and of a read of a peer's memory.
    packet_us: f64,
    signal_us: f64,
    read_us: f64,
    /// The rates in bytes a microsecond: out of a rank, and through its memory with both reads and
    /// writes counted.
    link_rate: f64,
    memory_rate: f64,
    /// The part of `link_rate` that reads of a peer's memory reach.
    read_efficiency: f64,
    /// The part of `link_rate` that packets reach.
    packet_efficiency: f64,
    /// A rank's share of the cache. Packets that fit in it go through memory faster than
    /// other data, and those that do not, slower.
    cache_bytes: f64,
}

impl LinkParameters {
    /// How much longer bytes take on the link if this part of them is read, and not written.
    fn cost_of_pulling(&self, part: f64) -> f64 {
        1.0 - part + part / self.read_efficiency
    }
}

impl Link {
    fn parameters(self, num_ranks: f64) -> LinkParameters {
        let [load_us, write_rate, read_rate] = self.speed.map_or([0.0; 3], |it| {
            [f64::from(it.latency_ns) / 1e3, it.write_mb_per_s.into(), it.read_mb_per_s.into()]
        });
        let ([packet_us, signal_us, read_us], [link_rate, memory_rate, cache_bytes]) =
            match self.kind {
                // Fitted to an H100.
                LinkKind::OneGpu => {
                    ([0.75, 4.0, 0.2], [f64::INFINITY, 2.6e6 / num_ranks, 2.5e7 / num_ranks])
                }
                // A packet crosses the link once, and a signal waits for a fence's round trip. The
                // memory's rate is what 32 SMs can copy.
                LinkKind::NvLink | LinkKind::Pcie => (
                    [0.6 + load_us / 2.0, 3.7 + 1.5 * load_us, 3.0 * load_us],
                    [write_rate, 2.6e6, 2.5e7],
                ),
                // Whatever one GPU writes, the other polls and reads across its own link.
                LinkKind::Pinned => (
                    [0.6 + 1.5 * load_us, 3.7 + 3.0 * load_us, load_us],
                    [write_rate.min(read_rate), 2.6e6, 2.5e7],
                ),
                LinkKind::HostMemory => ([0.2, 0.4, 0.2], [1.0e4, 4.0e4, 0.0]),
                LinkKind::Proxy => ([f64::INFINITY, 15.0, f64::INFINITY], [1.0e4, 4.0e4, 0.0]),
            };
        // A GPU's general code for packets is slower to start, and moves one word at a time.
        let is_general = cache_bytes > 0.0 && num_ranks > MAX_SPECIALISED_RANKS as f64;
        let (packet_us, cache_bytes) =
            if is_general { (packet_us + 1.5, 0.0) } else { (packet_us, cache_bytes) };
        // Packets in host memory go into lines that the receiver is polling, and then clears.
        let is_in_host_memory = matches!(self.kind, LinkKind::HostMemory | LinkKind::Pinned);
        let packet_efficiency = if is_in_host_memory { 0.25 } else { 1.0 };
        let read_efficiency = if self.is_slow_to_read() { read_rate / link_rate } else { 1.0 };
        LinkParameters {
            packet_us,
            signal_us,
            read_us,
            link_rate,
            memory_rate,
            read_efficiency,
            packet_efficiency,
            cache_bytes,
        }
    }
}

impl AlgoProto {
    /// The estimated time of an all-reduce of `bytes`.
    pub fn all_reduce_time_us(self, link: Link, num_ranks: usize, bytes: usize) -> f64 {
        let n = num_ranks as f64;
        let p = link.parameters(n);
        let (peers, remote_fraction) = (n - 1.0, (n - 1.0) / n);
        let (latency, through_memory) = match self {
            Self::OneShotPackets => (p.packet_us, 2.0 + 3.0 * peers),
            Self::TwoShotPackets => (2.0 * p.packet_us, 2.0 + 6.0 * remote_fraction),
            Self::OneShotPush => (p.signal_us, 2.0 + 3.0 * peers),
            Self::TwoShotPush | Self::Hierarchical | Self::Ring | Self::Tree => {
                (2.0 * p.signal_us, 2.0 + 4.0 * remote_fraction)
            }
            Self::OneShotPull => (p.signal_us + p.read_us, 3.0 + n),
            Self::TwoShotPull => (2.0 * (p.signal_us + p.read_us), 3.0 + 2.0 * remote_fraction),
            Self::OneShotZeroCopy => (1.25 * p.signal_us + p.read_us, 1.0 + n),
            Self::TwoShotZeroCopy => (1.25 * p.signal_us + p.read_us, 2.0),
        };
        let pulled = match self {
            Self::OneShotPull | Self::TwoShotPull | Self::OneShotZeroCopy => 1.0,
            Self::TwoShotZeroCopy => 0.5,
            _ => 0.0,
        };
        let over_link = self.link_factor(num_ranks) * p.cost_of_pulling(pulled);
        self.total_us(&p, latency, [over_link, through_memory], bytes)
    }

    /// The estimated time of a sharded collective with shards of `bytes`. These all have one shot.
    pub fn sharded_time_us(self, link: Link, num_ranks: usize, gathers: bool, bytes: usize) -> f64 {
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
        let pulls = self == Self::OneShotPull || (self == Self::OneShotZeroCopy && !gathers);
        let over_link = self.link_factor(num_ranks) * p.cost_of_pulling(u8::from(pulls).into());
        self.total_us(&p, latency, [over_link, 1.0 + n + staging], bytes)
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

/// A collective that goes along rails.
pub(super) struct RailCall {
    pub operation: Operation,
    pub num_hosts: usize,
    /// One rail's part of the whole tensor.
    pub bytes: usize,
    /// The lanes, and the bytes of their messages.
    pub lanes: (usize, usize),
}

impl RailCall {
    /// The estimated time by `AlgoProto::Ring` or `Tree`.
    pub fn time_us(&self, method: AlgoProto) -> f64 {
        let network = Link::typical(LinkKind::Proxy).parameters(1.0);
        let round_us = Link::typical(LinkKind::NvLink).parameters(1.0).signal_us;
        let (hosts, bytes, (num_lanes, half_bytes)) =
            (self.num_hosts as f64, self.bytes as f64, self.lanes);
        let waves = |bytes: f64| (bytes / (num_lanes * half_bytes) as f64).ceil().max(1.0);
        let (hop_us, whole_us) = (network.signal_us, bytes / network.link_rate);
        let steps_us = match (method, self.operation) {
            // A rank sends the whole to its parent, and to one child after the other.
            (AlgoProto::Tree, _) => {
                let depth = f64::from(self.num_hosts.ilog2());
                let step_us = (bytes / waves(bytes)) / network.link_rate;
                waves(bytes) * depth * (2.0 * hop_us + 3.0 * step_us)
            }
            // The tiles follow each other down the ring.
            (_, Operation::Broadcast | Operation::Reduce) => {
                let tile_us = bytes.min(half_bytes as f64) / network.link_rate;
                (hosts - 1.0) * (hop_us + tile_us) + whole_us.max(waves(bytes) * hop_us)
            }
            (_, operation) => {
                let laps = if matches!(operation, Operation::AllGather | Operation::ReduceScatter) {
                    1.0
                } else {
                    2.0
                };
                laps * (hosts - 1.0)
                    * (waves(bytes / hosts) * (hop_us + round_us) + whole_us / hosts)
            }
        };
        2.0 * round_us + steps_us
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn among_many_hosts_small_tensors_take_the_tree_and_large_ones_the_ring() {
        for operation in [Operation::AllReduce, Operation::AllGather, Operation::Broadcast] {
            for (num_hosts, bytes, by_tree) in [
                (18, 512, true),
                (128, 64 << 10, true),
                (18, 8 << 20, false),
                (128, 64 << 20, false),
            ] {
                let call = RailCall { operation, num_hosts, bytes, lanes: (8, 64 << 10) };
                assert_eq!(call.time_us(AlgoProto::Tree) < call.time_us(AlgoProto::Ring), by_tree);
            }
        }
    }

    #[test]
    fn on_the_host_packets_are_only_for_the_smallest_tensors() {
        for (num_ranks, bytes, expected) in
            [2, 4, 8].into_iter().flat_map(|n| [(n, 64, true), (n, 1024, false)])
        {
            let time = |method: AlgoProto| {
                method.all_reduce_time_us(Link::typical(LinkKind::HostMemory), num_ranks, bytes)
            };
            let prefers_packets = time(AlgoProto::OneShotPackets) < time(AlgoProto::OneShotPush);
            assert_eq!(prefers_packets, expected, "{num_ranks} ranks, {bytes} bytes");
        }
    }

    #[test]
    fn on_pcie_nothing_is_pulled_and_two_shots_begin_sooner() {
        let best = |kind, bytes| {
            let time =
                |method: &AlgoProto| method.all_reduce_time_us(Link::typical(kind), 8, bytes);
            AlgoProto::ALL.into_iter().min_by(|a, b| time(a).total_cmp(&time(b))).unwrap()
        };
        assert_eq!(best(LinkKind::NvLink, 16 << 10), AlgoProto::OneShotPackets);
        assert_eq!(best(LinkKind::Pcie, 16 << 10), AlgoProto::TwoShotPackets);
        for bytes in (4..30).map(|bits| 1 << bits) {
            assert!(best(LinkKind::Pcie, bytes).algorithm().to_string().ends_with("push"));
        }
    }

    /// SGLang's authors measured these limits on eight H200s with NVLink.
    #[test]
    fn on_nvlink_one_shot_gives_way_to_two_within_twice_the_measured_size() {
        for (num_ranks, measured) in [(3, 256 << 10), (4, 128 << 10), (6, 128 << 10), (8, 64 << 10)]
        {
            let prefers_one_shot = |bytes| {
                let time = |method: AlgoProto| {
                    method.all_reduce_time_us(Link::typical(LinkKind::NvLink), num_ranks, bytes)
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
