//! The kernels' arguments. Each kernel takes one of these structs, in which `dev_comm` is the
//! address of `StateRegion::all`.

use bytemuck::{Pod, Zeroable};

use super::constants::*;
use super::flags::*;

/// One call's position on its channel.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct ChannelTicket {
    /// The addresses of the channel's `ChannelState` and `Progress`.
    pub channel: u64,
    pub progress: u64,
    /// The call's number among the channel's eager calls, from 1. It is 0 in a graph, and `NONE`
    /// for a call that only poisons its outputs.
    pub turn: u64,
    /// Tells this call from any other in flight.
    pub token: u64,
    /// The channel's index.
    pub index: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ClockArgs {
    /// Where to store the device's time.
    pub word: u64,
}

/// A measurement of the link to a peer, on memory there that is all zeros and stays so.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProbeArgs {
    pub address: u64,
    /// The address of a word for each block, which gets the nanoseconds that it took.
    pub times: u64,
    /// How many pieces of `PIECE_BYTES` the memory has.
    pub num_pieces: u32,
    /// How many pieces all coops move together, or how many words one reads in turn.
    pub count: u32,
    /// One of the `PROBE_` codes.
    pub what: u64,
}

/// A tensor that a failure poisons.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Output {
    pub address: u64,
    pub bytes: u64,
}

/// What every collective takes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CollectiveArgs {
    pub dev_comm: u64,
    pub ticket: ChannelTicket,
    /// What all ranks must agree on. Its lowest byte is the operation.
    pub header: [u64; HEADER_WORDS],
    /// The number of elements, for the profiler's record.
    pub size: u64,
    pub outputs: [Output; 2],
    /// This rank and the number of ranks, which are valid while no rank slot is vacant.
    pub rank: u16,
    pub capacity: u16,
    pub no_deadline: u16,
    /// Not 0 if the call has a further kernel, which releases the channel.
    pub hands_over: u8,
    /// Not 0 if a whole block takes each tile. Ranks may differ in this.
    pub by_block: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FetchArgs {
    pub collective: CollectiveArgs,
    /// The table's offset in the heap.
    pub table: u64,
    pub indices: u64,
    pub output: u64,
    pub num_indices: u32,
    /// 4 or 8. An index is signed.
    pub index_bytes: u32,
    /// Those of all rank slots together are fewer than 2^32.
    pub rows_per_rank: u32,
    pub row_bytes: u32,
    /// If all peers are mapped: how many rows a coop takes at a time.
    pub rows_per_item: u32,
    pub padding: u32,
}

/// An all-reduce's tensors, and how they are cut into tiles.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ReducePlan {
    pub input: u64,
    pub output: u64,
    pub bytes: u64,
    /// The bytes of one row of a tile.
    pub slice_bytes: u32,
    pub reduction: u32,
    pub method: AlgoMode,
    pub num_tiles: u32,
    /// The size of the workspace's cells for which the slices were cut.
    pub cell_bytes: u32,
    /// The slice to use if a change has made the cells larger.
    pub longest_slice: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AllReduceArgs {
    pub collective: CollectiveArgs,
    pub plan: ReducePlan,
}

/// This rank's factor in a pre-multiplied sum: an element of `bytes`, at `address` unless that is 0,
/// and otherwise in `bits`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Factor {
    pub bits: u64,
    pub address: u64,
    pub bytes: u64,
}

/// An all-reduce whose `ReducePlan::reduction` is a `general_reduction`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GeneralReduceArgs {
    pub call: AllReduceArgs,
    pub factor: Factor,
}

/// What lets a call skip the workspace, if every rank's tensors are registered.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Registered {
    /// The address of an array by rank slot and registration: where it is mapped here, or 0.
    pub mappings: u64,
    /// The two tensors, as `registered_location` gives them. A call with shards has its whole tensor
    /// as both.
    pub input: u64,
    pub output: u64,
    /// The slice and the `Record::what` of the zero-copy call.
    pub slice_bytes: u32,
    pub what: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RegisteredArgs {
    /// The call through the workspace, which runs otherwise.
    pub call: AllReduceArgs,
    pub tensors: Registered,
}

/// An all-reduce fused with a residual add and RMSNorm. A block takes an item of whole rows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NormArgs {
    pub collective: CollectiveArgs,
    pub plan: ReducePlan,
    pub residual: u64,
    pub weight: u64,
    pub row_bytes: u32,
    pub item_rows: u32,
    pub item_tiles: u32,
    pub num_items: u32,
    pub epsilon: f32,
    pub padding: u32,
}

/// A collective that cuts a tensor into a shard for each rank.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShardArgs {
    pub collective: CollectiveArgs,
    pub input: u64,
    pub output: u64,
    /// The rows of the whole tensor, each of which has one run of every shard.
    pub num_rows: u64,
    /// The bytes of a row of the whole tensor.
    pub pitch: u64,
    /// The bytes of the largest shard that this rank knows of.
    pub max_bytes: u64,
    /// The bytes of a shard in one tile. Through the workspace, it is cut down to one cell.
    pub slice_bytes: u32,
    pub reduction: u32,
    pub method: AlgoMode,
    /// For packets only: the tiles, and the bytes of a run.
    pub num_tiles: u32,
    pub run: u32,
    pub root: u32,
}

/// `ShardArgs` for shards of any sizes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SplitArgs {
    pub shards: ShardArgs,
    /// Where in a row each rank's run begins, and the row's end. In a large buffer they are four words
    /// instead: the address of those bounds; or else 0, the length of a run, and the first rank that
    /// has one and the end of those.
    pub offsets: [u64; MAX_SMALL_RANKS + 1],
    /// The offsets in an all-to-all's input.
    pub sent_offsets: [u64; MAX_SMALL_RANKS + 1],
    pub factor: Factor,
}

/// Part number `index` of the `StoredBounds` of the collective that follows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BoundsArgs {
    pub collective: CollectiveArgs,
    pub index: u64,
    pub bounds: [u64; BOUNDS_PER_LAUNCH],
}

/// As `RegisteredArgs`, for an all-gather or a reduce-scatter.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RegisteredSplitArgs {
    pub call: SplitArgs,
    pub tensors: Registered,
}

/// One direction of a pipeline call.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Transfer {
    pub ticket: ChannelTicket,
    /// The tensor, or the address that the caller has for a named slot.
    pub data: u64,
    pub bytes: u64,
    /// Where to report the length received, or 0.
    pub length: u64,
    pub mode: TransferMode,
    pub peer: u32,
    /// 0 for the peer's FIFO, and n + 1 for named slot n.
    pub queue: u32,
    /// The peer's port when the call was made.
    pub port: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PipelineArgs {
    pub dev_comm: u64,
    pub send: Transfer,
    pub recv: Transfer,
    /// Not 0 for the call's first wait kernel, and for the copy kernel after it.
    pub first: u32,
    /// Whether the receive may wait past the timeout.
    pub no_deadline: u16,
    /// Whether `pipeline_park` has gone ahead of this kernel.
    pub may_park: u16,
}

/// The addresses of the parts of a caller's MoE handle, which are all of 32-bit words.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct MoeHandle {
    /// The `HANDLE_TAG_WORDS` words that `ROUTED_TAG` and the constants after it index.
    pub handle_tags: u64,
    /// Where each source rank's tokens begin here, and their end.
    pub rank_offsets: u64,
    /// The tokens of each expert here.
    pub counts: u64,
    /// Where each expert's rows begin, and their end.
    pub offsets: u64,
    /// Where this rank's tokens begin on each rank.
    pub bases: u64,
    /// Where each source rank's rows begin within each expert's.
    pub starts: u64,
    /// The rows of each physical expert, with padding.
    pub padded: u64,
    /// For a grouped zero-copy dispatch: where this rank's rows begin in each physical expert's.
    pub firsts: u64,
    /// For each bucket of `cuda/moe/routing.cuh`: its tokens, a bit for each token, and for each
    /// word of those bits the count before it.
    pub totals: u64,
    pub bits: u64,
    pub before: u64,
    /// The physical expert of each of this rank's tokens and top-k entries.
    pub physical_experts: u64,
    /// If grouped: the row of each token that came here, for each top-k entry.
    pub rows: u64,
    /// If hierarchical: for each token that came here, its position at its forwarder.
    pub origins: u64,
    /// Where the tokens begin of each source that this rank forwards for, and their end.
    pub forwarded_offsets: u64,
    /// For each forwarded token and top-k entry, the expert's rank.
    pub owners: u64,
    /// If pooled: where this rank's tokens for each rank begin in its small pools, and the reverse.
    pub sent_offsets: u64,
    pub return_offsets: u64,
}

/// One half of a dispatch or a combine.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct MoeArgs {
    pub dev_comm: u64,
    pub ticket: ChannelTicket,
    pub header: [u64; HEADER_WORDS],
    pub handle: MoeHandle,
    /// From here to `carried`: the addresses of the caller's tensors, or 0.
    pub rows: u64,
    pub ids: u64,
    pub weights: u64,
    pub placement: u64,
    pub scales: u64,
    pub sources: u64,
    pub counts: u64,
    pub offsets: u64,
    pub ends: u64,
    pub rank_offsets: u64,
    pub kept_ids: u64,
    pub load: u64,
    pub absent: u64,
    pub carried: u64,
    /// The length of an output of ids.
    pub num_ids: u64,
    /// Where the peers' rows lie in their heaps, if the call is zero-copy.
    pub heap_offset: u64,
    /// The strides of the scales, in bytes.
    pub scale_row_stride: u64,
    pub scale_column_stride: u64,
    pub biases: [u64; 2],
    /// The values of the handle's two tags, before the epoch is added.
    pub handle_tags: [u32; 2],
    pub slab_index: u32,
    pub mode: MoeMode,
    pub num_tokens: u32,
    pub num_experts: u32,
    pub experts_per_rank: u32,
    pub top_k: u32,
    pub alignment: u32,
    pub hidden: u32,
    /// The rows that the tensors on the experts' side can hold.
    pub max_rows: u32,
    /// The bytes of a row as it travels.
    pub data_bytes: u32,
    /// The bytes of a token's record in a slab, and where in that its row begins.
    pub record_bytes: u32,
    pub row_offset: u32,
    /// The scales of one row.
    pub num_scales: u32,
    pub scale_bytes: u32,
    pub id_bytes: u32,
    /// The tokens that `MoeHandle::owners` and `MoeHandle::rows` can hold.
    pub max_forwarded: u32,
    pub max_arrivals: u32,
    /// The bytes of an element of a combine's rows.
    pub element_bytes: u32,
}

/// Both halves of a dispatch or a combine.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WholeMoeArgs {
    pub send: MoeArgs,
    pub recv: MoeArgs,
}
