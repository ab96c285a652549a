//! The flags in the kernels' arguments.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

bitflags! {
    /// How a collective moves its data.
    #[repr(transparent)]
    #[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
    pub struct AlgoMode: u32 {
        const PUSH = 1;
        const TWO_SHOT = 2;
        /// The shards are equal, and in long runs.
        const REGULAR = 4;
        /// The shards may differ, so the ranks compare their split sizes first.
        const UNEVEN = 8;
        /// The call has a root. In a broadcast or a reduce, only that has a shard.
        const ROOTED = 16;
        /// The caller needs every shard, so one that is a vacant rank slot's is a fault.
        const NEEDS_ALL = 32;
        /// Between hosts the call goes by a tree, and not by a ring.
        const TREE = 64;
        /// The buffer is large: `SplitArgs` have no bound for each rank, and on rails only neighbours
        /// exchange headers.
        const LARGE = 128;
    }

    /// What a send or a receive does once its slot is ready.
    #[repr(transparent)]
    #[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
    pub struct TransferMode: u32 {
        /// The call has this direction at all.
        const PRESENT = 1;
        /// Copy between the slot and the caller's tensor.
        const COPY = 2;
        /// Hand the slot to the peer.
        const PASS_ON = 4;
        /// A shorter message is an error too.
        const EXACT = 8;
        /// Move nothing, but let receives run again after one of the wrong size.
        const RESUME = 16;
        /// Only in a profiler's record: the message went as packets.
        const AS_PACKETS = 32;
    }

    /// The variant of a dispatch or a combine.
    #[repr(transparent)]
    #[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
    pub struct MoeMode: u32 {
        /// This is the receive half.
        const RECEIVES = 1;
        /// Read only the counts, between the halves.
        const PEEK = 2;
        /// The handle already has the routing.
        const REPLAY = 4;
        /// An earlier kernel has marked the tokens in the handle.
        const MARKED = 8;
        /// Rows go to or come from the peers' symmetric tensors.
        const ZERO_COPY = 16;
        /// Rows are grouped by expert.
        const GROUPED = 32;
        const ZERO_PADDING = 64;
        /// Every row starts and ends on 16 bytes.
        const ALIGNED = 128;
        /// Quantising rounds the scales up to a power of two.
        const POWER_OF_TWO = 256;
        /// The experts' load counters have 64 bits.
        const WIDE_LOAD = 512;
        /// A combine's partial sums travel as f32.
        const EXACT = 1024;
        /// A combine carries weights back too.
        const CARRIES = 2048;
        /// Tokens go to other hosts through forwarders.
        const HIERARCHICAL = 4096;
        /// The forwarders add up the rows that come back.
        const HOST_SUMS = 8192;
        const NO_DEADLINE = 16384;
        /// The records of proxied peers are in pools.
        const POOLED = 32768;
        /// `max_arrivals` is the caller's bound.
        const BOUNDED = 65536;
    }
}
