//! The algorithms and protocols by which a collective can run.

use super::abi::AlgoMode;
use crate::base::Algorithm;

/// An algorithm, and how its data travels: as packets, pushed or pulled through the workspace with
/// signals, or zero-copy.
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
    /// By host, and then along rails: round a ring of the hosts, or up and down a tree of them.
    Ring,
    Tree,
}

impl AlgoProto {
    /// Every variant, in the order of their numbers.
    pub const ALL: [Self; 11] = [
        Self::OneShotPackets,
        Self::TwoShotPackets,
        Self::OneShotPush,
        Self::TwoShotPush,
        Self::OneShotPull,
        Self::TwoShotPull,
        Self::OneShotZeroCopy,
        Self::TwoShotZeroCopy,
        Self::Hierarchical,
        Self::Ring,
        Self::Tree,
    ];

    pub fn algorithm(self) -> Algorithm {
        match self {
            Self::OneShotPackets | Self::OneShotPush => Algorithm::OneShotPush,
            Self::TwoShotPackets
            | Self::TwoShotPush
            | Self::Hierarchical
            | Self::Ring
            | Self::Tree => Algorithm::TwoShotPush,
            Self::OneShotPull | Self::OneShotZeroCopy => Algorithm::OneShotPull,
            Self::TwoShotPull | Self::TwoShotZeroCopy => Algorithm::TwoShotPull,
        }
    }

    /// The flags that tell a kernel the algorithm.
    pub fn mode(self) -> AlgoMode {
        match self {
            Self::OneShotPackets | Self::OneShotPush => AlgoMode::PUSH,
            Self::TwoShotPackets | Self::TwoShotPush | Self::Hierarchical => {
                AlgoMode::TWO_SHOT | AlgoMode::PUSH
            }
            Self::OneShotPull | Self::OneShotZeroCopy => AlgoMode::empty(),
            Self::TwoShotPull | Self::TwoShotZeroCopy => AlgoMode::TWO_SHOT,
            Self::Ring => AlgoMode::PUSH,
            Self::Tree => AlgoMode::PUSH | AlgoMode::TREE,
        }
    }

    pub fn is_packets(self) -> bool {
        matches!(self, Self::OneShotPackets | Self::TwoShotPackets)
    }

    pub fn is_along_rails(self) -> bool {
        matches!(self, Self::Ring | Self::Tree)
    }

    pub fn is_zero_copy(self) -> bool {
        matches!(self, Self::OneShotZeroCopy | Self::TwoShotZeroCopy)
    }

    /// What the data goes through, as a trace shows it.
    pub fn medium(self) -> &'static str {
        match self {
            _ if self.is_packets() => "packets",
            _ if self.is_zero_copy() => "tensors",
            Self::Hierarchical => "workspace, by host",
            Self::Ring => "workspace, by host and ring",
            Self::Tree => "workspace, by host and tree",
            _ => "workspace",
        }
    }

    pub fn shots(self) -> usize {
        if self.mode().contains(AlgoMode::TWO_SHOT) { 2 } else { 1 }
    }

    /// The bytes that leave a rank, for each byte of the tensor.
    pub fn link_factor(self, num_ranks: usize) -> f64 {
        let n = num_ranks as f64;
        if self.shots() == 1 { n - 1.0 } else { 2.0 * (n - 1.0) / n }
    }
}
