//! The list of kernels. `build/kernel_list.rs` turns it into `cuda/kernel_list.h`, from which both
//! the GPU build and the host build define their entry points.

use super::abi;
use crate::base::DType;

/// The types that have reduction kernels of their own, which are the first in `DType`.
pub(crate) const COMMON_TYPES: &[DType] =
    &[DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64];

/// The types that models compute in, which are the first three in `DType`.
pub(crate) const MODEL_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32];

macro_rules! kernels {
    (
        $($plain:ident: $name:literal, $_args:ident, $_threads:literal, $_function:literal;)*
        ---
        $($typed:ident($types:ident): $stem:literal, $_a:ident, $_t:literal, $_f:literal;)*
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kernel {
            $($plain,)*
            $($typed(DType),)*
        }

        impl Kernel {
            /// Every kernel, in the order of `index`.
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

// Each entry has the variant, the symbol without `ebuf_`, the arguments, the most threads of a
// block, and the C++ function. A kernel below the dashes exists for each of its types, which is `T`
// in C++. Traces show the symbols.
kernels! {
    Clock: "clock", ClockArgs, 32, "read_clock";
    ProbeLink: "probe_link", ProbeArgs, 512, "probe_link";
    Turn: "turn", CollectiveArgs, 32, "hold_until_turn";
    Barrier: "barrier", CollectiveArgs, 32, "barrier";
    PipelineSmall: "pipeline_small", PipelineArgs, 64, "pipeline_wait<Mover::kCoop>";
    PipelineBlock: "pipeline_block", PipelineArgs, 512, "pipeline_wait<Mover::kBlock>";
    PipelineWait: "pipeline_wait", PipelineArgs, 32, "pipeline_wait<Mover::kNextKernel>";
    PipelinePark: "pipeline_park", PipelineArgs, 32, "pipeline_park";
    PipelineCopy: "pipeline_copy", PipelineArgs, 1024, "pipeline_copy";
    Batch: "batch", BatchArgs, 1024, "batch";
    ShortBatch: "short_batch", ShortBatchArgs, 1024, "batch";
    AlongRails: "along_rails", SplitArgs, 512, "along_rails";
    StoreBounds: "store_bounds", BoundsArgs, 32, "store_bounds";
    AllReduceHierarchical: "all_reduce_by_host", AllReduceArgs, 512, "all_reduce_hierarchical";
    AllReduceGeneral: "all_reduce_general", GeneralReduceArgs, 512, "all_reduce_general";
    ScatterGeneral: "scatter_general", SplitArgs, 512, "scatter_tiles<General>";
    GatherPackets: "gather_packets", ShardArgs, 512, "sharded_packets<void>";
    GatherZeroCopy: "gather_direct", SplitArgs, 640, "gather_zero_copy";
    GatherTiles: "gather_tiles", SplitArgs, 512, "gather_tiles";
    GatherRegistered: "gather_registered", RegisteredSplitArgs, 640, "gather_registered";
    AllToAll: "all_to_all", SplitArgs, 512, "all_to_all";
    SessionBarrier: "session_barrier", CollectiveArgs, 32, "session_barrier";
    FetchDirect: "fetch_direct", FetchArgs, 1024, "fetch_direct";
    FetchTiles: "fetch_tiles", FetchArgs, 512, "fetch_tiles";
    MoeMark: "moe_mark", MoeArgs, 1024, "moe_mark";
    MoeRoute: "moe_route", MoeArgs, 512, "moe_route";
    MoeScatter: "moe_scatter", MoeArgs, 768, "moe_scatter<false>";
    MoeQuantize: "moe_quantize", MoeArgs, 768, "moe_scatter<true>";
    MoePlan: "moe_plan", MoeArgs, 256, "moe_plan";
    MoeGather: "moe_gather", MoeArgs, 768, "moe_gather";
    MoeOpenCombine: "moe_open_combine", MoeArgs, 32, "moe_open_combine";
    MoeDispatch: "moe_dispatch", WholeMoeArgs, 512, "moe_dispatch<false>";
    MoeDispatchQuantize: "moe_dispatch_quantize", WholeMoeArgs, 512, "moe_dispatch<true>";

    ---
    AllReducePackets1(COMMON_TYPES):
        "all_reduce_packets1", AllReduceArgs, 512, "all_reduce_packets1<T>";
    AllReducePackets2(COMMON_TYPES):
        "all_reduce_packets2", AllReduceArgs, 512, "all_reduce_packets2<T>";
    AllReduceZeroCopy(COMMON_TYPES):
        "all_reduce_direct", AllReduceArgs, 512, "all_reduce_zero_copy<T>";
    AllReduceTiles(COMMON_TYPES): "all_reduce_tiles", AllReduceArgs, 512, "all_reduce_tiles<T>";
    AllReduceRegistered(MODEL_TYPES):
        "all_reduce_registered", RegisteredArgs, 512, "all_reduce_registered<T>";
    ScatterPackets(COMMON_TYPES): "scatter_packets", ShardArgs, 512, "sharded_packets<T>";
    ScatterZeroCopy(COMMON_TYPES): "scatter_direct", SplitArgs, 512, "scatter_zero_copy<T>";
    ScatterTiles(COMMON_TYPES): "scatter_tiles", SplitArgs, 512, "scatter_tiles<T>";
    ScatterRegistered(MODEL_TYPES):
        "scatter_registered", RegisteredSplitArgs, 512, "scatter_registered<T>";
    NormPackets1(MODEL_TYPES): "norm_packets1", NormArgs, 512, "norm_packets1<T>";
    NormPackets2(MODEL_TYPES): "norm_packets2", NormArgs, 512, "norm_packets2<T>";
    NormZeroCopy(MODEL_TYPES): "norm_direct", NormArgs, 512, "norm_zero_copy<T>";
    NormTiles(MODEL_TYPES): "norm_tiles", NormArgs, 512, "norm_tiles<T>";
    NormSum(MODEL_TYPES): "norm_sum", NormArgs, 1024, "normalize_sum<T>";
    MoePush(MODEL_TYPES): "moe_push", MoeArgs, 512, "moe_push<T>";
    MoeMerge(MODEL_TYPES): "moe_merge", MoeArgs, 512, "moe_merge<T>";
    MoeSum(MODEL_TYPES): "moe_sum", MoeArgs, 512, "moe_sum<T>";
    MoeCombine(MODEL_TYPES): "moe_combine", WholeMoeArgs, 512, "moe_combine<T>";
}

impl Kernel {
    /// The shared memory that a block gets at its launch.
    pub fn scratch_bytes(self) -> usize {
        match self {
            Self::MoeDispatch | Self::MoeDispatchQuantize => abi::MOE_SCRATCH_BYTES,
            _ => 0,
        }
    }

    /// Whether its blocks may copy the table of peers. One that only waits must not fill an SM.
    pub fn may_copy_table(self) -> bool {
        !matches!(self, Self::Turn | Self::StoreBounds | Self::PipelineWait | Self::PipelinePark)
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
