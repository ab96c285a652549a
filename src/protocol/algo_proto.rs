//! The algorithms and protocols by which a collective can run, and the kernel for each.

use super::abi::AlgoMode;
use super::kernels::Kernel;
use crate::base::{Algorithm, DType, Operation};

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
}

impl AlgoProto {
    /// Every variant, in the order of their numbers.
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

    /// The flags that tell a kernel the algorithm.
    pub fn mode(self) -> AlgoMode {
        match self {
            Self::OneShotPackets | Self::OneShotPush => AlgoMode::PUSH,
            Self::TwoShotPackets | Self::TwoShotPush | Self::Hierarchical => {
                AlgoMode::TWO_SHOT | AlgoMode::PUSH
            }
            Self::OneShotPull | Self::OneShotZeroCopy => AlgoMode::empty(),
            Self::TwoShotPull | Self::TwoShotZeroCopy => AlgoMode::TWO_SHOT,
        }
    }

    pub fn is_packets(self) -> bool {
        matches!(self, Self::OneShotPackets | Self::TwoShotPackets)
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
            _ => "workspace",
        }
    }

    pub fn shots(self) -> usize {
        if self.mode().contains(AlgoMode::TWO_SHOT) { 2 } else { 1 }
    }

    pub fn kernel(self, operation: Operation, dtype: DType) -> Kernel {
        use Kernel::*;
        let [packets1, packets2, zero_copy, tiles] = match operation {
            Operation::AllReduce => {
                [AllReducePackets1, AllReducePackets2, AllReduceZeroCopy, AllReduceTiles]
                    .map(|of| of(dtype))
            }
            Operation::AllReduceRmsNorm => {
                [NormPackets1, NormPackets2, NormZeroCopy, NormTiles].map(|of| of(dtype))
            }
            Operation::ReduceScatter | Operation::Reduce => {
                [ScatterPackets, ScatterPackets, ScatterZeroCopy, ScatterTiles].map(|of| of(dtype))
            }
            Operation::AllGather | Operation::Broadcast => {
                [GatherPackets, GatherPackets, GatherZeroCopy, GatherTiles]
            }
            Operation::AllToAll => return AllToAll,
            _ => return Barrier,
        };
        match self {
            Self::OneShotPackets => packets1,
            Self::TwoShotPackets => packets2,
            Self::Hierarchical => AllReduceHierarchical(dtype),
            _ if self.is_zero_copy() => zero_copy,
            _ => tiles,
        }
    }

    /// The bytes that leave a rank, for each byte of the tensor.
    pub fn link_factor(self, num_ranks: usize) -> f64 {
        let n = num_ranks as f64;
        if self.shots() == 1 { n - 1.0 } else { 2.0 * (n - 1.0) / n }
    }
}
