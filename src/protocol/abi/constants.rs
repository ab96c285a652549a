//! Limits, indices and codes.

/// The version of what `device.h` reaches: `Context`, `LocalState`, `DevComm`, `Status` and the
/// faults. Raise it with any change to those, so that a kernel from another release is refused.
pub const LAYOUT_VERSION: u64 = 3;

pub const MAX_RANKS: usize = 1024;
/// Up to this many rank slots, what kernels keep for each fits in their arguments and in static
/// shared memory.
pub const MAX_SMALL_RANKS: usize = 64;
/// The words of a `DevComm` before its peers.
pub const DEV_COMM_HEAD_WORDS: usize = 36;
/// The most lanes of a collective that goes along rails.
pub const MAX_LANES: usize = 16;
/// The most bounds of shards that one launch stores, and the most such launches for one call.
pub const BOUNDS_PER_LAUNCH: usize = 420;
pub const MAX_BOUNDS_LAUNCHES: usize = 5;
/// The most messages that may be in flight from one rank to another.
pub const MAX_INFLIGHT: usize = 1024;
pub const MAX_NAMED_SLOTS: usize = 16;
/// The most cells in a peer's part of the collectives' workspace.
pub const MAX_TILE_SLOTS: usize = 512;
/// The most slots in a pair's window.
pub const MAX_WINDOW_SLOTS: usize = 512;
/// The most channels and messages in one launch of a batch, whose arguments may take 4 KiB.
pub const MAX_BATCH_CHANNELS: usize = 2 * MAX_SMALL_RANKS;
pub const MAX_BATCH_MESSAGES: usize = 184;
/// The most of either in a short batch.
pub const SHORT_BATCH: usize = 4;
pub const WINDOW_TOKEN_BITS: u32 = 24;
pub const MAX_REGISTRATIONS: usize = 256;
/// A rank's heap counts as one more registered allocation, with the number `MAX_REGISTRATIONS`.
pub const NUM_MAPPINGS: usize = MAX_REGISTRATIONS + 1;
pub const MAX_NORM_ROW_BYTES: usize = 1 << 20;
/// Up to this many ranks, a GPU has specialised code for packets and for the barrier.
pub const MAX_SPECIALISED_RANKS: usize = 8;
/// A contiguous run of a shard is long if it has this many bytes, which keep a coop busy.
pub const LONG_RUN_BYTES: usize = 256;

/// The words of a header, of `SignalPad::split_sizes`, and of `SignalPad::tensors`.
pub const HEADER_WORDS: usize = 4;
pub const SPLIT_WORDS: usize = 4;
pub const TENSOR_WORDS: usize = 8;
/// The bits of content in each word of a header. A tag lies above them.
pub const HEADER_WORD_BITS: u32 = 48;
/// The one bit of a header in which ranks may differ. In word 1, it says that the rank also posts
/// the locations of its registered tensors.
pub const HEADER_REGISTERED: u64 = 1_u64 << 47;

/// No value.
pub const NONE: u64 = u64::MAX;
/// A host that is missing in a `TreePlace`.
pub const NO_HOST: u32 = u32::MAX;
/// `Peer::port` of a rank that is no pipeline peer.
pub const NO_PORT: u16 = u16::MAX;
/// `LocalState::failed` while the buffer is suspended or between epochs.
pub const PAUSED: u64 = 1;

/// The low half of `Progress::wake` while a receive is parked.
pub const PARKED_UNTIL_TIMEOUT: u32 = 1;
pub const PARKED_WITHOUT_DEADLINE: u32 = 2;
/// The bytes from one queue's `Progress` to that of the peer's next queue, in either direction.
pub const QUEUE_PROGRESS_BYTES: usize = 256;

/// The regions in which a rank keeps one part for every peer, which only that peer writes.
pub const CONTROL: usize = 0;
pub const PACKETS: usize = 1;
pub const COLLECTIVES: usize = 2;
pub const PIPELINE: usize = 3;
pub const MOE: usize = 4;
/// Packets need all ranks mapped. In any other buffer, their region has the cells of the collectives
/// that go along rails.
pub const RAIL_CELLS: usize = PACKETS;
/// In a `Command`: the MoE's pools, which all proxied peers share.
pub const MOE_POOLS: usize = 5;

/// Indices into `Peer::base`. `OUTBOX` plus a region is this rank's part at the peer, or its
/// staging if the peer is proxied. `INBOX` plus a region is the peer's part here.
pub const OUTBOX: usize = 0;
pub const INBOX: usize = 5;
/// A mapped peer's whole collectives region.
pub const WORKSPACE: usize = 10;
/// A mapped peer's symmetric heap.
pub const HEAP: usize = 11;
/// This rank's part of a mapped peer's packets for small messages, and the peer's part here.
pub const MESSAGES_OUT: usize = 12;
pub const MESSAGES_IN: usize = 13;
pub const NUM_BASES: usize = 14;

/// The operations, as headers and faults name them.
pub const OP_BARRIER: u8 = 1;
pub const OP_ALL_REDUCE: u8 = 2;
pub const OP_SEND: u8 = 3;
pub const OP_RECV: u8 = 4;
pub const OP_DISPATCH: u8 = 5;
pub const OP_COMBINE: u8 = 6;
pub const OP_ALL_GATHER: u8 = 7;
pub const OP_REDUCE_SCATTER: u8 = 8;
pub const OP_BROADCAST: u8 = 9;
pub const OP_REDUCE: u8 = 10;
pub const OP_ALL_TO_ALL: u8 = 11;
pub const OP_ALL_REDUCE_NORM: u8 = 12;
/// A wait in a kernel of the caller's.
pub const OP_WAIT_UNTIL: u8 = 13;
pub const OP_WINDOW_SEND: u8 = 14;
pub const OP_WINDOW_RECV: u8 = 15;
pub const OP_GATHER: u8 = 16;
pub const OP_SCATTER: u8 = 17;
pub const OP_BEGIN_SESSION: u8 = 18;
pub const OP_ALL_GATHER_WAIT: u8 = 19;
pub const OP_FETCH: u8 = 20;

/// The kinds of fault, which `protocol/fault.rs` turns into errors. `FAULT_STOPPED` means that the
/// CPU has asked the kernel to stop, and knows why.
pub const FAULT_STOPPED: u32 = 1;
pub const FAULT_TIMEOUT: u32 = 2;
pub const FAULT_PEER_LEFT: u32 = 3;
pub const FAULT_MISMATCH: u32 = 4;
pub const FAULT_CONCURRENT: u32 = 5;
pub const FAULT_TOO_LARGE: u32 = 6;
pub const FAULT_BAD_EXPERT: u32 = 7;
pub const FAULT_BAD_PLACEMENT: u32 = 8;
pub const FAULT_TOO_FEW_ROWS: u32 = 9;
pub const FAULT_BAD_HANDLE: u32 = 10;
pub const FAULT_OUT_OF_ORDER: u32 = 11;
pub const FAULT_SPLIT_SIZES: u32 = 12;
/// A graph names a rank that is inactive, or is no pipeline peer.
pub const FAULT_NO_PEER: u32 = 13;
/// A graph does not fit the buffer's present sizes.
pub const FAULT_STALE: u32 = 14;
pub const FAULT_TOO_MANY_TOKENS: u32 = 15;
pub const FAULT_OUTSIDE_HEAP: u32 = 16;
pub const FAULT_UNMAPPED: u32 = 17;
pub const FAULT_ABSENT_EXPERT: u32 = 18;
/// A receive through a window has met a message of another length.
pub const FAULT_MESSAGE_SIZE: u32 = 19;
pub const FAULT_BAD_INDEX: u32 = 20;
pub const FAULT_TOO_MANY_ARRIVALS: u32 = 21;
/// A kernel was built for another `LAYOUT_VERSION`. This code is the same in every release.
pub const FAULT_LAYOUT: u32 = 255;

/// What `probe_link` measures.
pub const PROBE_LATENCY: u64 = 0;
pub const PROBE_WRITES: u64 = 1;
pub const PROBE_READS: u64 = 2;

/// The reductions.
pub const SUM: u32 = 0;
pub const MIN: u32 = 1;
pub const MAX: u32 = 2;
pub const AVG: u32 = 3;
pub const PROD: u32 = 4;
pub const BIT_AND: u32 = 5;
pub const BIT_OR: u32 = 6;
pub const BIT_XOR: u32 = 7;
/// Flags of a `general_reduction`: it is pre-multiplied, and which bank of `SignalPad::factors` has
/// the factors. The kernel sets the second.
pub const HAS_FACTOR: u32 = 1_u32 << 16;
pub const FACTOR_BANK: u32 = 1_u32 << 17;

/// The element types, as general reductions name them.
pub const TYPE_F16: u32 = 0;
pub const TYPE_BF16: u32 = 1;
pub const TYPE_F32: u32 = 2;
pub const TYPE_F64: u32 = 3;
pub const TYPE_I32: u32 = 4;
pub const TYPE_I64: u32 = 5;
pub const TYPE_I8: u32 = 6;
pub const TYPE_I16: u32 = 7;
pub const TYPE_U8: u32 = 8;
pub const TYPE_U16: u32 = 9;
pub const TYPE_U32: u32 = 10;
pub const TYPE_U64: u32 = 11;
pub const TYPE_F8E4M3: u32 = 12;
pub const TYPE_F8E5M2: u32 = 13;
pub const TYPE_BOOL: u32 = 14;

/// The most slabs in a peer's part of the MoE region: a dispatch's and a combine's for each batch.
pub const MAX_MOE_SLABS: usize = 8;
/// A slab's signals: its counts are posted, its rows are filled in, and its reader has emptied it.
pub const MOE_SIGNALS: usize = 3;
pub const POSTED: u32 = 0;
pub const FILLED: u32 = 1;
pub const EMPTIED: u32 = 2;
/// Indices into `MoeHandle::handle_tags`: the tags that a dispatch's send half and receive half
/// leave, the tokens that lost an expert, and that count again unless the dispatch is a replay.
pub const ROUTED_TAG: usize = 0;
pub const DELIVERED_TAG: usize = 1;
pub const ABSENT_TOKENS: usize = 2;
pub const UNREPORTED_ABSENT_TOKENS: usize = 3;
pub const HANDLE_TAG_WORDS: usize = 4;
/// The shared memory in which a block of a small dispatch keeps its copy of the handle.
pub const MOE_SCRATCH_BYTES: usize = 32 << 10;
/// Marks a combine in `Record::what`, whose other bits are a row's bytes.
pub const MOE_RECORD_OF_COMBINE: u32 = 1_u32 << 31;
/// The bytes of a slab before the experts' counts.
pub const MOE_COUNTS_HEADER_BYTES: usize = 384;
/// The bytes of one of a token's top-k entries, as it travels.
pub const MOE_TOPK_ENTRY_BYTES: usize = 16;
/// The bytes of a row that a coop moves at a time.
pub const PIECE_BYTES: usize = 4096;
