//! What a collective does, in the 32 bits that begin its header.

use super::abi;
use super::algo_proto::AlgoProto;
use super::kernels::{COMMON_TYPES, Kernel};
use crate::base::{Algorithm, DType, Operation, ReduceOp};

// The kernels take a `ReduceOp` and a `DType` as their numbers.
const _: () = {
    use abi::*;
    use {DType::*, ReduceOp::*};
    assert!(Sum as u32 == SUM && Min as u32 == MIN && Max as u32 == MAX && Avg as u32 == AVG);
    assert!(Prod as u32 == PROD && BitAnd as u32 == BIT_AND);
    assert!(BitOr as u32 == BIT_OR && BitXor as u32 == BIT_XOR);
    assert!(F16 as u32 == TYPE_F16 && BF16 as u32 == TYPE_BF16 && F32 as u32 == TYPE_F32);
    assert!(F64 as u32 == TYPE_F64 && I32 as u32 == TYPE_I32 && I64 as u32 == TYPE_I64);
    assert!(I8 as u32 == TYPE_I8 && I16 as u32 == TYPE_I16 && U8 as u32 == TYPE_U8);
    assert!(U16 as u32 == TYPE_U16 && U32 as u32 == TYPE_U32 && U64 as u32 == TYPE_U64);
    assert!(F8E4M3 as u32 == TYPE_F8E4M3 && F8E5M2 as u32 == TYPE_F8E5M2);
    assert!(Bool as u32 == TYPE_BOOL);
};

const OPERATIONS: [(u8, Operation); 20] = [
    (abi::OP_BARRIER, Operation::Barrier),
    (abi::OP_ALL_REDUCE, Operation::AllReduce),
    (abi::OP_SEND, Operation::Send),
    (abi::OP_RECV, Operation::Recv),
    (abi::OP_DISPATCH, Operation::Dispatch),
    (abi::OP_COMBINE, Operation::Combine),
    (abi::OP_ALL_GATHER, Operation::AllGather),
    (abi::OP_REDUCE_SCATTER, Operation::ReduceScatter),
    (abi::OP_BROADCAST, Operation::Broadcast),
    (abi::OP_REDUCE, Operation::Reduce),
    (abi::OP_ALL_TO_ALL, Operation::AllToAll),
    (abi::OP_ALL_REDUCE_NORM, Operation::AllReduceRmsNorm),
    (abi::OP_WAIT_UNTIL, Operation::WaitUntil),
    (abi::OP_WINDOW_SEND, Operation::WindowSend),
    (abi::OP_WINDOW_RECV, Operation::WindowRecv),
    (abi::OP_GATHER, Operation::Gather),
    (abi::OP_SCATTER, Operation::Scatter),
    (abi::OP_BEGIN_SESSION, Operation::BeginSession),
    (abi::OP_ALL_GATHER_WAIT, Operation::AllGatherWait),
    (abi::OP_FETCH, Operation::Fetch),
];

pub(crate) fn operation_of(code: u8) -> Option<Operation> {
    OPERATIONS.iter().find(|known| known.0 == code).map(|known| known.1)
}

/// What a collective does. It is the header's first 32 bits, which the profiler's record keeps too.
#[derive(Clone, Copy)]
pub(crate) struct OpDescriptor {
    pub operation: Operation,
    pub dtype: DType,
    pub op: ReduceOp,
    pub root: usize,
    pub method: AlgoProto,
    pub uneven: bool,
    /// Each rank's values are multiplied by its factor before they are summed.
    pub has_factor: bool,
}

impl OpDescriptor {
    pub const fn new(operation: Operation, dtype: DType, method: AlgoProto) -> Self {
        Self {
            operation,
            dtype,
            op: ReduceOp::Sum,
            root: 0,
            method,
            uneven: false,
            has_factor: false,
        }
    }

    pub fn bits(self) -> u64 {
        let code =
            OPERATIONS.iter().find(|known| known.1 == self.operation).map_or(0, |known| known.0);
        let bytes = [
            code,
            self.dtype as u8 | (self.op as u8) << 4,
            self.root as u8,
            self.method as u8
                | ((self.root >> 8) as u8) << 4
                | u8::from(self.has_factor) << 6
                | u8::from(self.uneven) << 7,
        ];
        u32::from_le_bytes(bytes).into()
    }

    pub fn read(word: u64) -> Option<Self> {
        let [_, elements, root, method, ..] = word.to_le_bytes().map(usize::from);
        Some(Self {
            operation: operation_of(abi::header_operation(word))?,
            dtype: *DType::ALL.get(elements & 0xf)?,
            op: *ReduceOp::ALL.get(elements >> 4)?,
            root: root | (method >> 4 & 3) << 8,
            method: *AlgoProto::ALL.get(method & 0xf)?,
            has_factor: method >> 6 & 1 == 1,
            uneven: method >> 7 == 1,
        })
    }

    pub fn reduces(self) -> bool {
        use Operation::{AllReduce, AllReduceRmsNorm, Reduce, ReduceScatter};
        matches!(self.operation, AllReduce | AllReduceRmsNorm | Reduce | ReduceScatter)
    }

    /// On symmetric tensors a reduction and a fetch pull, but a copy is pushed.
    pub fn algorithm(self) -> Algorithm {
        if self.method.is_zero_copy() && !self.reduces() && self.operation != Operation::Fetch {
            Algorithm::OneShotPush
        } else {
            self.method.algorithm()
        }
    }

    pub fn is_rooted(self) -> bool {
        use Operation::{Broadcast, Gather, Reduce, Scatter};
        matches!(self.operation, Broadcast | Reduce | Gather | Scatter)
    }

    /// Whether each pair of ranks has a shard of its own, as in an all-to-all.
    pub fn is_pairwise(self) -> bool {
        matches!(self.operation, Operation::AllToAll | Operation::Gather | Operation::Scatter)
    }

    /// Whether it is a reduction without kernels of its own. Those share two general kernels, which
    /// go through the workspace.
    pub fn is_general(self) -> bool {
        let is_common = self.op as u32 <= abi::AVG && COMMON_TYPES.contains(&self.dtype);
        self.reduces() && (self.has_factor || !is_common)
    }

    /// What the kernel's arguments say of the reduction.
    pub fn reduction(self) -> u32 {
        let is_by_host = self.method.is_along_rails() || self.method == AlgoProto::Hierarchical;
        match self.is_general() || is_by_host {
            true => {
                abi::general_reduction(self.op as u32, self.dtype as u32)
                    | (u32::from(self.has_factor) * abi::HAS_FACTOR)
            }
            false => self.op as u32,
        }
    }

    pub fn kernel(self) -> Kernel {
        use Kernel::*;
        let Self { operation, dtype, method, .. } = self;
        let [packets1, packets2, zero_copy, tiles] = match operation {
            _ if method.is_along_rails() => return AlongRails,
            Operation::AllReduce if self.is_general() => return AllReduceGeneral,
            _ if self.is_general() => return ScatterGeneral,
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
            Operation::AllToAll | Operation::Gather | Operation::Scatter => return AllToAll,
            Operation::BeginSession | Operation::AllGatherWait => return SessionBarrier,
            Operation::Fetch => [FetchTiles, FetchTiles, FetchDirect, FetchTiles],
            _ => return Barrier,
        };
        match method {
            AlgoProto::OneShotPackets => packets1,
            AlgoProto::TwoShotPackets => packets2,
            AlgoProto::Hierarchical => AllReduceHierarchical,
            _ if method.is_zero_copy() => zero_copy,
            _ => tiles,
        }
    }
}
