//! The kernels of `cuda/kernels.cuh`, by name.

use crate::base::DType;
use crate::protocol::abi;

/// The types that can be reduced, which are the first in `DType`.
pub(crate) const REDUCIBLE: &[DType] =
    &[DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64];

/// The types that models compute in, likewise.
pub(crate) const MODEL_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32];

macro_rules! kernels {
    ($($plain:ident $name:literal,)* ; $($typed:ident $stem:literal $types:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kernel {
            $($plain,)*
            $($typed(DType),)*
        }

        impl Kernel {
            /// In the order of `index`.
            pub fn all() -> impl Iterator<Item = Self> {
                [$(Self::$plain),*].into_iter()$(.chain($types.iter().map(|&dtype| Self::$typed(dtype))))*
            }

            pub fn index(self) -> usize {
                let mut index = 0;
                $(
                    if self == Self::$plain {
                        return index;
                    }
                    index += 1;
                )*
                $(
                    if let Self::$typed(dtype) = self {
                        return index + dtype as usize;
                    }
                    index += $types.len();
                )*
                index
            }

            pub fn symbol(self) -> String {
                match self {
                    $(Self::$plain => concat!("ebuf_", $name).into(),)*
                    $(Self::$typed(dtype) => format!("ebuf_{}_{dtype}", $stem),)*
                }
            }
        }
    };
}

kernels! {
    Clock "clock",
    Turn "turn",
    Barrier "barrier",
    PipelineSmall "pipeline_small",
    PipelineBlock "pipeline_block",
    PipelineWait "pipeline_wait",
    PipelineCopy "pipeline_copy",
    GatherPackets "gather_packets",
    GatherDirect "gather_direct",
    GatherTiles "gather_tiles",
    AllToAll "all_to_all",
    MoeMark "moe_mark",
    MoeRoute "moe_route",
    MoeScatter "moe_scatter",
    MoeQuantize "moe_quantize",
    MoePlan "moe_plan",
    MoeGather "moe_gather",
    MoeOpenCombine "moe_open_combine",
    MoeDispatchSend "moe_dispatch_send",
    MoeDispatchQuantize "moe_dispatch_quantize",
    MoeDispatchRecv "moe_dispatch_recv",
    ;
    AllReducePackets1 "all_reduce_packets1" REDUCIBLE,
    AllReducePackets2 "all_reduce_packets2" REDUCIBLE,
    AllReduceDirect "all_reduce_direct" REDUCIBLE,
    AllReduceTiles "all_reduce_tiles" REDUCIBLE,
    AllReduceByHost "all_reduce_by_host" REDUCIBLE,
    AllReduceRegistered "all_reduce_registered" MODEL_TYPES,
    ScatterPackets "scatter_packets" REDUCIBLE,
    ScatterDirect "scatter_direct" REDUCIBLE,
    ScatterTiles "scatter_tiles" REDUCIBLE,
    NormPackets1 "norm_packets1" MODEL_TYPES,
    NormPackets2 "norm_packets2" MODEL_TYPES,
    NormDirect "norm_direct" MODEL_TYPES,
    NormTiles "norm_tiles" MODEL_TYPES,
    MoePush "moe_push" MODEL_TYPES,
    MoeMerge "moe_merge" MODEL_TYPES,
    MoeSum "moe_sum" MODEL_TYPES,
    MoeCombineSend "moe_combine_send" MODEL_TYPES,
    MoeCombineRecv "moe_combine_recv" MODEL_TYPES,
}

impl Kernel {
    /// The shared memory that a block gets at its launch.
    pub fn scratch_bytes(self) -> usize {
        match self {
            Self::MoeDispatchSend | Self::MoeDispatchQuantize | Self::MoeDispatchRecv => {
                abi::MOE_SCRATCH_BYTES
            }
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_follow_the_list() {
        assert!(Kernel::all().map(Kernel::index).eq(0..Kernel::all().count()));
    }
}
