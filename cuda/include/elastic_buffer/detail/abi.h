// Generated from src/protocol/abi. After changing that, build once with EBUF_GENERATE=1.
// clang-format off
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define EBUF_WORD_FN __host__ __device__ __forceinline__ constexpr
#else
#define EBUF_WORD_FN constexpr
#endif

namespace ebuf {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// Limits, indices and codes.

// The version of what `device.h` reaches: `Context`, `LocalState`, `DevComm`, `Status` and the
// faults. Raise it with any change to those, so that a kernel from another release is refused.
constexpr u64 kLayoutVersion = 3;
constexpr u32 kMaxRanks = 1024;
// Up to this many rank slots, what kernels keep for each fits in their arguments and in static
// shared memory.
constexpr u32 kMaxSmallRanks = 64;
// The words of a `DevComm` before its peers.
constexpr u32 kDevCommHeadWords = 36;
// The most lanes of a collective that goes along rails.
constexpr u32 kMaxLanes = 16;
// The most bounds of shards that one launch stores, and the most such launches for one call.
constexpr u32 kBoundsPerLaunch = 420;
constexpr u32 kMaxBoundsLaunches = 5;
// The most messages that may be in flight from one rank to another.
constexpr u32 kMaxInflight = 1024;
constexpr u32 kMaxNamedSlots = 16;
// The most cells in a peer's part of the collectives' workspace.
constexpr u32 kMaxTileSlots = 512;
// The most slots in a pair's window.
constexpr u32 kMaxWindowSlots = 512;
// The most channels and messages in one launch of a batch, whose arguments may take 4 KiB.
constexpr u32 kMaxBatchChannels = 2 * kMaxSmallRanks;
constexpr u32 kMaxBatchMessages = 184;
// The most of either in a short batch.
constexpr u32 kShortBatch = 4;
constexpr u32 kWindowTokenBits = 24;
constexpr u32 kMaxRegistrations = 256;
// A rank's heap counts as one more registered allocation, with the number `MAX_REGISTRATIONS`.
constexpr u32 kNumMappings = kMaxRegistrations + 1;
constexpr u32 kMaxNormRowBytes = 1 << 20;
// Up to this many ranks, a GPU has specialised code for packets and for the barrier.
constexpr u32 kMaxSpecialisedRanks = 8;
// A contiguous run of a shard is long if it has this many bytes, which keep a coop busy.
constexpr u32 kLongRunBytes = 256;
// The words of a header, of `SignalPad::split_sizes`, and of `SignalPad::tensors`.
constexpr u32 kHeaderWords = 4;
constexpr u32 kSplitWords = 4;
constexpr u32 kTensorWords = 8;
// The bits of content in each word of a header. A tag lies above them.
constexpr u32 kHeaderWordBits = 48;
// The one bit of a header in which ranks may differ. In word 1, it says that the rank also posts
// the locations of its registered tensors.
constexpr u64 kHeaderRegistered = u64{1} << 47;
// No value.
constexpr u64 kNone = static_cast<u64>(-1);
// A host that is missing in a `TreePlace`.
constexpr u32 kNoHost = static_cast<u32>(-1);
// `Peer::port` of a rank that is no pipeline peer.
constexpr u16 kNoPort = static_cast<u16>(-1);
// `LocalState::failed` while the buffer is suspended or between epochs.
constexpr u64 kPaused = 1;
// The low half of `Progress::wake` while a receive is parked.
constexpr u32 kParkedUntilTimeout = 1;
constexpr u32 kParkedWithoutDeadline = 2;
// The bytes from one queue's `Progress` to that of the peer's next queue, in either direction.
constexpr u32 kQueueProgressBytes = 256;
// The regions in which a rank keeps one part for every peer, which only that peer writes.
constexpr u32 kControl = 0;
constexpr u32 kPackets = 1;
constexpr u32 kCollectives = 2;
constexpr u32 kPipeline = 3;
constexpr u32 kMoe = 4;
// Packets need all ranks mapped. In any other buffer, their region has the cells of the collectives
// that go along rails.
constexpr u32 kRailCells = kPackets;
// In a `Command`: the MoE's pools, which all proxied peers share.
constexpr u32 kMoePools = 5;
// Indices into `Peer::base`. `OUTBOX` plus a region is this rank's part at the peer, or its
// staging if the peer is proxied. `INBOX` plus a region is the peer's part here.
constexpr u32 kOutbox = 0;
constexpr u32 kInbox = 5;
// A mapped peer's whole collectives region.
constexpr u32 kWorkspace = 10;
// A mapped peer's symmetric heap.
constexpr u32 kHeap = 11;
// This rank's part of a mapped peer's packets for small messages, and the peer's part here.
constexpr u32 kMessagesOut = 12;
constexpr u32 kMessagesIn = 13;
constexpr u32 kNumBases = 14;
// The operations, as headers and faults name them.
constexpr u8 kOpBarrier = 1;
constexpr u8 kOpAllReduce = 2;
constexpr u8 kOpSend = 3;
constexpr u8 kOpRecv = 4;
constexpr u8 kOpDispatch = 5;
constexpr u8 kOpCombine = 6;
constexpr u8 kOpAllGather = 7;
constexpr u8 kOpReduceScatter = 8;
constexpr u8 kOpBroadcast = 9;
constexpr u8 kOpReduce = 10;
constexpr u8 kOpAllToAll = 11;
constexpr u8 kOpAllReduceNorm = 12;
// A wait in a kernel of the caller's.
constexpr u8 kOpWaitUntil = 13;
constexpr u8 kOpWindowSend = 14;
constexpr u8 kOpWindowRecv = 15;
constexpr u8 kOpGather = 16;
constexpr u8 kOpScatter = 17;
constexpr u8 kOpBeginSession = 18;
constexpr u8 kOpAllGatherWait = 19;
constexpr u8 kOpFetch = 20;
// The kinds of fault, which `protocol/fault.rs` turns into errors. `FAULT_STOPPED` means that the
// CPU has asked the kernel to stop, and knows why.
constexpr u32 kFaultStopped = 1;
constexpr u32 kFaultTimeout = 2;
constexpr u32 kFaultPeerLeft = 3;
constexpr u32 kFaultMismatch = 4;
constexpr u32 kFaultConcurrent = 5;
constexpr u32 kFaultTooLarge = 6;
constexpr u32 kFaultBadExpert = 7;
constexpr u32 kFaultBadPlacement = 8;
constexpr u32 kFaultTooFewRows = 9;
constexpr u32 kFaultBadHandle = 10;
constexpr u32 kFaultOutOfOrder = 11;
constexpr u32 kFaultSplitSizes = 12;
// A graph names a rank that is inactive, or is no pipeline peer.
constexpr u32 kFaultNoPeer = 13;
// A graph does not fit the buffer's present sizes.
constexpr u32 kFaultStale = 14;
constexpr u32 kFaultTooManyTokens = 15;
constexpr u32 kFaultOutsideHeap = 16;
constexpr u32 kFaultUnmapped = 17;
constexpr u32 kFaultAbsentExpert = 18;
// A receive through a window has met a message of another length.
constexpr u32 kFaultMessageSize = 19;
constexpr u32 kFaultBadIndex = 20;
constexpr u32 kFaultTooManyArrivals = 21;
// A kernel was built for another `LAYOUT_VERSION`. This code is the same in every release.
constexpr u32 kFaultLayout = 255;
// What `probe_link` measures.
constexpr u64 kProbeLatency = 0;
constexpr u64 kProbeWrites = 1;
constexpr u64 kProbeReads = 2;
// The reductions.
constexpr u32 kSum = 0;
constexpr u32 kMin = 1;
constexpr u32 kMax = 2;
constexpr u32 kAvg = 3;
constexpr u32 kProd = 4;
constexpr u32 kBitAnd = 5;
constexpr u32 kBitOr = 6;
constexpr u32 kBitXor = 7;
// Flags of a `general_reduction`: it is pre-multiplied, and which bank of `SignalPad::factors` has
// the factors. The kernel sets the second.
constexpr u32 kHasFactor = u32{1} << 16;
constexpr u32 kFactorBank = u32{1} << 17;
// The element types, as general reductions name them.
constexpr u32 kTypeF16 = 0;
constexpr u32 kTypeBf16 = 1;
constexpr u32 kTypeF32 = 2;
constexpr u32 kTypeF64 = 3;
constexpr u32 kTypeI32 = 4;
constexpr u32 kTypeI64 = 5;
constexpr u32 kTypeI8 = 6;
constexpr u32 kTypeI16 = 7;
constexpr u32 kTypeU8 = 8;
constexpr u32 kTypeU16 = 9;
constexpr u32 kTypeU32 = 10;
constexpr u32 kTypeU64 = 11;
constexpr u32 kTypeF8e4m3 = 12;
constexpr u32 kTypeF8e5m2 = 13;
constexpr u32 kTypeBool = 14;
// The most slabs in a peer's part of the MoE region: a dispatch's and a combine's for each batch.
constexpr u32 kMaxMoeSlabs = 8;
// A slab's signals: its counts are posted, its rows are filled in, and its reader has emptied it.
constexpr u32 kMoeSignals = 3;
constexpr u32 kPosted = 0;
constexpr u32 kFilled = 1;
constexpr u32 kEmptied = 2;
// Indices into `MoeHandle::handle_tags`: the tags that a dispatch's send half and receive half
// leave, the tokens that lost an expert, and that count again unless the dispatch is a replay.
constexpr u32 kRoutedTag = 0;
constexpr u32 kDeliveredTag = 1;
constexpr u32 kAbsentTokens = 2;
constexpr u32 kUnreportedAbsentTokens = 3;
constexpr u32 kHandleTagWords = 4;
// The shared memory in which a block of a small dispatch keeps its copy of the handle.
constexpr u32 kMoeScratchBytes = 32 << 10;
// Marks a combine in `Record::what`, whose other bits are a row's bytes.
constexpr u32 kMoeRecordOfCombine = u32{1} << 31;
// The bytes of a slab before the experts' counts.
constexpr u32 kMoeCountsHeaderBytes = 384;
// The bytes of one of a token's top-k entries, as it travels.
constexpr u32 kMoeTopkEntryBytes = 16;
// The bytes of a row that a coop moves at a time.
constexpr u32 kPieceBytes = 4096;

// The flags in the kernels' arguments.

// How a collective moves its data.
using AlgoMode = u32;
constexpr AlgoMode kAlgoPush = 1;
constexpr AlgoMode kAlgoTwoShot = 2;
// The shards are equal, and in long runs.
constexpr AlgoMode kAlgoRegular = 4;
// The shards may differ, so the ranks compare their split sizes first.
constexpr AlgoMode kAlgoUneven = 8;
// The call has a root. In a broadcast or a reduce, only that has a shard.
constexpr AlgoMode kAlgoRooted = 16;
// The caller needs every shard, so one that is a vacant rank slot's is a fault.
constexpr AlgoMode kAlgoNeedsAll = 32;
// Between hosts the call goes by a tree, and not by a ring.
constexpr AlgoMode kAlgoTree = 64;
// The buffer is large: `SplitArgs` have no bound for each rank, and on rails only neighbours
// exchange headers.
constexpr AlgoMode kAlgoLarge = 128;

// What a send or a receive does once its slot is ready.
using TransferMode = u32;
// The call has this direction at all.
constexpr TransferMode kTransferPresent = 1;
// Copy between the slot and the caller's tensor.
constexpr TransferMode kTransferCopy = 2;
// Hand the slot to the peer.
constexpr TransferMode kTransferPassOn = 4;
// A shorter message is an error too.
constexpr TransferMode kTransferExact = 8;
// Move nothing, but let receives run again after one of the wrong size.
constexpr TransferMode kTransferResume = 16;
// Only in a profiler's record: the message went as packets.
constexpr TransferMode kTransferAsPackets = 32;

// The variant of a dispatch or a combine.
using MoeMode = u32;
// This is the receive half.
constexpr MoeMode kMoeReceives = 1;
// Read only the counts, between the halves.
constexpr MoeMode kMoePeek = 2;
// The handle already has the routing.
constexpr MoeMode kMoeReplay = 4;
// An earlier kernel has marked the tokens in the handle.
constexpr MoeMode kMoeMarked = 8;
// Rows go to or come from the peers' symmetric tensors.
constexpr MoeMode kMoeZeroCopy = 16;
// Rows are grouped by expert.
constexpr MoeMode kMoeGrouped = 32;
constexpr MoeMode kMoeZeroPadding = 64;
// Every row starts and ends on 16 bytes.
constexpr MoeMode kMoeAligned = 128;
// Quantising rounds the scales up to a power of two.
constexpr MoeMode kMoePowerOfTwo = 256;
// The experts' load counters have 64 bits.
constexpr MoeMode kMoeWideLoad = 512;
// A combine's partial sums travel as f32.
constexpr MoeMode kMoeExact = 1024;
// A combine carries weights back too.
constexpr MoeMode kMoeCarries = 2048;
// Tokens go to other hosts through forwarders.
constexpr MoeMode kMoeHierarchical = 4096;
// The forwarders add up the rows that come back.
constexpr MoeMode kMoeHostSums = 8192;
constexpr MoeMode kMoeNoDeadline = 16384;
// The records of proxied peers are in pools.
constexpr MoeMode kMoePooled = 32768;
// `max_arrivals` is the caller's bound.
constexpr MoeMode kMoeBounded = 65536;


// The state that kernels keep in device memory.

// How kernels reach one rank.
struct Peer {
  // Addresses, indexed by `OUTBOX`, `INBOX` and the constants after them.
  u64 base[kNumBases];
  // The `Doorbell` on which the peer's kernels sleep, on the host back end.
  u64 doorbell;
  u16 proxied;
  // Which set of pipeline channels serves this peer, or `NO_PORT`.
  u16 port;
  // The peer's rank in the buffer, even where `DevComm::peers` is renumbered.
  u32 number;
};

// The device communicator: all that a kernel knows of the job. The CPU changes a field only
// while no kernel uses it, except for `tracing`.
struct DevComm {
  u32 rank;
  u32 num_ranks;
  u32 epoch;
  u32 max_inflight;
  u64 max_tensor_bytes;
  u64 slot_stride;
  // The slots for messages that go as packets: a power of two, and at least `max_inflight`.
  u32 num_packet_slots;
  // The bytes of a slot of packets: a power of two.
  u32 packet_stride;
  u32 max_packet_message;
  u32 tracing;
  // The address of the profiler's `Record`s, which form a ring for each channel.
  u64 records;
  // The records in one ring: a power of two.
  u64 num_records;
  u32 num_tile_slots;
  u32 cell_bytes;
  // The bytes of a peer's part of the collectives region.
  u64 part_bytes;
  // The bytes of one of the two banks in a peer's part of the packets region.
  u64 packet_bytes;
  // The address of the `LocalState`.
  u64 local;
  // The address of the `Status`.
  u64 status;
  // The address of the `ProxyQueue`, or 0 without proxied peers.
  u64 queue;
  // The commands that the proxy's queue holds: a power of two.
  u64 queue_depth;
  u64 moe_slab_bytes;
  // The bytes of a slab before its records.
  u32 moe_records_offset;
  // The most tokens of one rank.
  u32 moe_tokens;
  // What an average divides by.
  float divisor;
  // The job's rank slots, vacant ones included.
  u32 capacity;
  // A bit for each rank slot that is active.
  u32 active[kMaxRanks / 32];
  // Whether the hosts are still those that hierarchical MoE calls were planned for.
  u32 moe_hierarchical;
  u32 padding[3];
  Peer peers[kMaxRanks];
};

// Some of the ranks, renumbered as a job of their own for the bulk primitives.
struct SubComm {
  // Each member's number in `StateRegion::active`.
  u32 members[kMaxRanks];
  DevComm dev_comm;
};

// The start of a `SubComm`, with only as many peers as a small buffer has.
struct ShortSubComm {
  u32 members[kMaxRanks];
  u64 head[kDevCommHeadWords];
  Peer peers[kMaxSmallRanks];
};

// How tokens pass between this rank and one other. A rank's tokens cross to each other host once,
// to its *forwarder* there.
struct ForwardRoute {
  // This rank's forwarder on the other rank's host. On our own host, the other rank itself.
  u32 our_forwarder;
  // The other rank's forwarder on our host. If the other rank is here, this rank.
  u32 its_forwarder;
  // For a rank on another host: its slabs and its `SignalPad` at its forwarder.
  u64 slabs;
  u64 signal_pad;
  // For a rank on our host, the address of its MoE staging. For another, the offset of its part
  // in any such staging.
  u64 staging;
};

// A host's place in the binary tree of all hosts. The subtree has the hosts from `first` to before
// `end`: those before this one under the first child, and the rest under the second.
struct TreePlace {
  u32 host;
  u32 parent;
  u32 children[2];
  u32 first;
  u32 end;
};

// What the collectives that go along rails need, beside the `SubComm`s of `Hosts`.
struct Rails {
  u32 num_lanes;
  // A lane has a cell of two halves in each part.
  u32 half_bytes;
  // How many of the largest host's ranks there are for each rail, rounded up.
  u32 num_layers;
  // Whether some ranks exchange no headers in these collectives, and do in others.
  u32 has_unused_headers;
  TreePlace tree;
  // `DevComm`s without peers, to reduce two tensors, and to turn a host's part of an average into
  // its share of the result.
  u64 pair[kDevCommHeadWords];
  u64 share[kDevCommHeadWords];
  // The ranks by host, as `StateRegion::active` numbers them, and where each host's begin.
  u16 members[kMaxRanks];
  u16 starts[kMaxRanks + 4];
};

// Where a pooled MoE keeps its records. `cuda/moe/pools.cuh` says what each pool is for.
struct MoePools {
  u64 address;
  // The bytes of one slab's pool of sent tokens, or of returned sums.
  u64 small_bytes;
  // The bytes for one source's records, or with `max_arrivals` for all, of one slab.
  u64 arrivals_bytes;
  // In a mapped peer's part: where the records begin, and the bytes of one slab's.
  u64 mapped_offset;
  u64 mapped_bytes;
  u32 num_slabs;
  // The records in a small pool.
  u32 max_sent;
  // 0 unless the caller has stated a bound.
  u64 max_arrivals;
  // By rank slot: a peer's number among this rank's proxied ones, and the reverse.
  u16 its_area[kMaxRanks];
  u16 our_area[kMaxRanks];
};

// The bounds of a large buffer's uneven shards, which launches ahead of the call store.
struct StoredBounds {
  // The token of the call for which each launch was.
  u64 tokens[kMaxBoundsLaunches];
  u64 bounds[kMaxBoundsLaunches * kBoundsPerLaunch];
};

// How the ranks are spread over hosts. A host is a set of ranks that have mapped each other.
struct Hosts {
  // The ranks of this host.
  SubComm local;
  // From each host, the rank that has the same local rank as this one.
  ShortSubComm rail;
  ForwardRoute forward_routes[kMaxSmallRanks];
  // The number of ranks on the smallest host.
  u64 num_rails;
  u64 count;
};

// What a caller's kernel is given. The first two words are the same in every release.
struct Context {
  // `LAYOUT_VERSION`.
  u64 layout;
  // The address of `Fault::kind`.
  u64 fault;
  u64 heap_bytes;
};

// The words that all of a rank's kernels share, in one cache line.
struct LocalState {
  // 0, `PAUSED`, or the time of the rank's first fault.
  u64 failed;
  u64 queue_head;
  // A copy of `ProxyQueue::tail`, which is slow to read from a GPU.
  u64 queue_tail;
  // The address of the `Trap`.
  u64 trap;
  // The period of time in which a waiting thread last read the `Status`, and its copies of two
  // fields. `left` is `Status::any_left`, or has all bits set if the rank must stop.
  u64 status_period;
  u64 left;
  u64 timeout_ns;
  u64 padding[6];
  // Last, so that `device.h` finds the `DevComm` right behind it.
  Context context;
};

// The start of a rank's state region. A kernel's arguments have the address of `all`.
struct StateRegion {
  LocalState local;
  // Every rank slot, active or not, for messages and MoE.
  DevComm all;
  Hosts hosts;
  // By rank slot: the address of the `Progress::wake` of a mapped peer's FIFO from this rank, or
  // 0 if its receives never park.
  u64 wakes[kMaxRanks];
  Rails rails;
  MoePools pools;
  StoredBounds bounds;
  // The active ranks alone, numbered from 0, for the collectives. The region has no room for the
  // peers that the buffer cannot have.
  DevComm active;
};

// One peer's part of the control region: the words by which it signals to this rank. Arrays of two
// are indexed by the parity of the collective's sequence number.
struct SignalPad {
  u64 header[2][kHeaderWords];
  // The locations of a call's two registered tensors, in 16 bits of each word. The number of
  // calls so far lies above those.
  u64 tensors[2][kTensorWords];
  // The zero-copy collectives in which the peer is done with our tensors.
  u64 finished;
  u64 failed;
  // For each queue, how many of our messages the peer has received.
  u64 received[1 + kMaxNamedSlots];
  // The peer's messages, as `announcement` gives them, at their `announcement_index`.
  u64 announced[kMaxInflight + kMaxNamedSlots];
  u64 moe[kMaxMoeSlabs * kMoeSignals];
  u64 tile_ready[kMaxTileSlots];
  u64 tile_consumed[kMaxTileSlots];
  // The sizes that the peer has for a collective with uneven shards.
  u64 split_sizes[2][kSplitWords];
  // Either end sets this if a failure lets a named slot be written out of turn.
  u64 overwritten[kMaxNamedSlots];
  // For each parity, the peer's factor in a pre-multiplied sum and the collectives so far.
  u64 factors[4];
  // For each slot of the peer's window here, its last chunk's `announcement`.
  u64 chunk_filled[kMaxWindowSlots];
  // For each slot of our window at the peer, the first chunk of the lap that may use it next.
  u64 chunk_emptied[kMaxWindowSlots];
  // For each lane, the peer's messages so far, and how many of ours it has room for.
  u64 lane_filled[kMaxLanes];
  u64 lane_granted[kMaxLanes];
  // The collectives whose headers have matched on the peer's side of the tree.
  u64 tree_matched;
  // For each slab: where our records go in the peer's pool of arrivals, if that is bounded.
  u64 moe_granted[kMaxMoeSlabs];
};

// The device state of one channel, in one cache line.
struct ChannelState {
  // Which call is running, beside the `seq_tag` of `sequence`.
  u64 lock;
  // The operations completed.
  u64 sequence;
  // The workspace tiles that those operations have used, as `tiles_word` gives them.
  u64 tiles;
  // The eager calls completed.
  u64 turn;
  // The blocks of the running kernel that are done, and in the high half those that failed.
  u64 exited;
  // Not 0 while a replay of a large `send_recv` is between its first kernel and its end.
  u64 fused;
  // In a whole MoE call: the parts that have been sent, and the send half's `taken`.
  u64 parts_sent;
  u64 taken_to_send;
  // From a message's wait kernel to its copy kernel: the length, the source and the target.
  u64 bytes;
  u64 from;
  u64 to;
  // The counter from which the coops of a copy kernel or of a batch take their work.
  u64 taken;
  // The token of a call of several kernels, until it has received its message or normalised its
  // sum.
  u64 unfinished;
  // How many more receives in a row must find their message soon, before receives stop parking.
  u64 park_credit;
  // The sequence number of the last receive that could park, plus one, and when it began.
  u64 parked_message;
  u64 parked_since;
};

// The profiler's record of an operation. A time before `began` is left from an earlier record.
struct Record {
  // The record's position among all that its channel has made, plus one.
  u64 number;
  // The call's token, and whether it is in a graph, as `record_call` gives them.
  u64 call;
  u64 began;
  // When the wait for peers was over.
  u64 ready;
  u64 ended;
  // A collective's elements, a message's bytes, or what `moe_record_size` gives.
  u64 size;
  // The last rank that the operation waited for, plus one; or the messages in flight.
  u64 detail;
  // The low half of a collective's first header word, a `TransferMode`, or an MoE row's bytes.
  u32 what;
  // The blocks and their threads, as `record_grid` gives them.
  u32 grid;
};


// The state in pinned host memory, which the CPU reads and writes without a CUDA call.

// What a channel publishes to the CPU.
struct Progress {
  // Copies of the fields of `ChannelState`.
  u64 sequence;
  u64 turn;
  // 0, or the turn of a receive of the wrong size. It is set after the two sizes.
  u64 halted;
  u64 sent_bytes;
  u64 asked_bytes;
  // A copy of `ChannelState::park_credit`.
  u64 park_credit;
  // The stream of a parked receive waits until the low half is 0. Meanwhile that is one of the
  // `PARKED_` codes. A mapped sender stores a `wake_word` here after each message.
  u64 wake;
  // The `long_wait_word` of the last receive that has parked.
  u64 parked;
};

// The state by which kernels on a failed buffer decide to trap. It outlives epochs.
struct Trap {
  // How long kernels may go on running after the failure, or `NONE` for ever.
  u64 grace_ns;
  // When the first such kernel ran, by the device's clock.
  u64 since_ns;
  // Set by a kernel that is about to trap: its channel's index, plus one.
  u64 requested;
  // Set once the CPU has logged the cause.
  u64 logged;
  // How long a kernel waits before it traps, for `grace_ns` to become `NONE`.
  u64 delay_ns;
};

// A futex on which CPU threads sleep until there is something new.
struct Doorbell {
  u32 rings;
  u32 sleepers;
};

// The record of a rank's first fault.
struct Fault {
  // One of the `FAULT_` codes. It is set last, with a release.
  u64 kind;
  u64 operation;
  u64 sequence;
  u64 peer;
  // The two headers of a mismatch, or the details of another kind of fault.
  u64 ours[kHeaderWords];
  u64 theirs[kHeaderWords];
};

// What the CPU and the kernels tell each other about one epoch.
struct Status {
  // The abort flag, which ends every wait.
  u64 stop;
  // The bitwise or of the words of `left`.
  u64 any_left;
  u64 timeout_ns;
  // A long wait keeps writing its `long_wait_word` here.
  u64 waiting;
  Doorbell doorbell;
  Fault fault;
  // A bit for each rank that has closed its buffer.
  u64 left[kMaxRanks / 64];
};

// A request to the proxy: copy `bytes` from staging to the same offset in the peer's inbox, and
// then store `value` at the offset `signal` of our `SignalPad` there, unless that is `NONE`.
struct Command {
  // The command's position in the queue, plus one. It is set last.
  u64 number;
  u32 peer;
  u32 region;
  u64 offset;
  u64 bytes;
  u64 signal;
  u64 value;
};

// The head of the proxy's queue. A ring of `Command`s follows it.
struct ProxyQueue {
  // The commands that the proxy has taken.
  u64 tail;
  Doorbell doorbell;
  // Set once the proxy has stopped, and no link will announce what it reads from staging.
  u64 stopped;
  u64 padding[13];
};


// The kernels' arguments. Each kernel takes one of these structs, in which `dev_comm` is the
// address of `StateRegion::all`.

// One call's position on its channel.
struct ChannelTicket {
  // The addresses of the channel's `ChannelState` and `Progress`.
  u64 channel;
  u64 progress;
  // The call's number among the channel's eager calls, from 1. It is 0 in a graph, and `NONE`
  // for a call that only poisons its outputs.
  u64 turn;
  // Tells this call from any other in flight.
  u64 token;
  // The channel's index.
  u64 index;
};

struct ClockArgs {
  // Where to store the device's time.
  u64 word;
};

// A measurement of the link to a peer, on memory there that is all zeros and stays so.
struct ProbeArgs {
  u64 address;
  // The address of a word for each block, which gets the nanoseconds that it took.
  u64 times;
  // How many pieces of `PIECE_BYTES` the memory has.
  u32 num_pieces;
  // How many pieces all coops move together, or how many words one reads in turn.
  u32 count;
  // One of the `PROBE_` codes.
  u64 what;
};

// A tensor that a failure poisons.
struct Output {
  u64 address;
  u64 bytes;
};

// What every collective takes.
struct CollectiveArgs {
  u64 dev_comm;
  ChannelTicket ticket;
  // What all ranks must agree on. Its lowest byte is the operation.
  u64 header[kHeaderWords];
  // The number of elements, for the profiler's record.
  u64 size;
  Output outputs[2];
  // This rank and the number of ranks, which are valid while no rank slot is vacant.
  u16 rank;
  u16 capacity;
  u16 no_deadline;
  // Not 0 if the call has a further kernel, which releases the channel.
  u8 hands_over;
  // Not 0 if a whole block takes each tile. Ranks may differ in this.
  u8 by_block;
};

struct FetchArgs {
  CollectiveArgs collective;
  // The table's offset in the heap.
  u64 table;
  u64 indices;
  u64 output;
  u32 num_indices;
  // 4 or 8. An index is signed.
  u32 index_bytes;
  // Those of all rank slots together are fewer than 2^32.
  u32 rows_per_rank;
  u32 row_bytes;
  // If all peers are mapped: how many rows a coop takes at a time.
  u32 rows_per_item;
  u32 padding;
};

// An all-reduce's tensors, and how they are cut into tiles.
struct ReducePlan {
  u64 input;
  u64 output;
  u64 bytes;
  // The bytes of one row of a tile.
  u32 slice_bytes;
  u32 reduction;
  AlgoMode method;
  u32 num_tiles;
  // The size of the workspace's cells for which the slices were cut.
  u32 cell_bytes;
  // The slice to use if a change has made the cells larger.
  u32 longest_slice;
};

struct AllReduceArgs {
  CollectiveArgs collective;
  ReducePlan plan;
};

// This rank's factor in a pre-multiplied sum: an element of `bytes`, at `address` unless that is 0,
// and otherwise in `bits`.
struct Factor {
  u64 bits;
  u64 address;
  u64 bytes;
};

// An all-reduce whose `ReducePlan::reduction` is a `general_reduction`.
struct GeneralReduceArgs {
  AllReduceArgs call;
  Factor factor;
};

// What lets a call skip the workspace, if every rank's tensors are registered.
struct Registered {
  // The address of an array by rank slot and registration: where it is mapped here, or 0.
  u64 mappings;
  // The two tensors, as `registered_location` gives them. A call with shards has its whole tensor
  // as both.
  u64 input;
  u64 output;
  // The slice and the `Record::what` of the zero-copy call.
  u32 slice_bytes;
  u32 what;
};

struct RegisteredArgs {
  // The call through the workspace, which runs otherwise.
  AllReduceArgs call;
  Registered tensors;
};

// An all-reduce fused with a residual add and RMSNorm. A block takes an item of whole rows.
struct NormArgs {
  CollectiveArgs collective;
  ReducePlan plan;
  u64 residual;
  u64 weight;
  u32 row_bytes;
  u32 item_rows;
  u32 item_tiles;
  u32 num_items;
  float epsilon;
  u32 padding;
};

// A collective that cuts a tensor into a shard for each rank.
struct ShardArgs {
  CollectiveArgs collective;
  u64 input;
  u64 output;
  // The rows of the whole tensor, each of which has one run of every shard.
  u64 num_rows;
  // The bytes of a row of the whole tensor.
  u64 pitch;
  // The bytes of the largest shard that this rank knows of.
  u64 max_bytes;
  // The bytes of a shard in one tile. Through the workspace, it is cut down to one cell.
  u32 slice_bytes;
  u32 reduction;
  AlgoMode method;
  // For packets only: the tiles, and the bytes of a run.
  u32 num_tiles;
  u32 run;
  u32 root;
};

// `ShardArgs` for shards of any sizes.
struct SplitArgs {
  ShardArgs shards;
  // Where in a row each rank's run begins, and the row's end. In a large buffer they are four words
  // instead: the address of those bounds; or else 0, the length of a run, and the first rank that
  // has one and the end of those.
  u64 offsets[kMaxSmallRanks + 1];
  // The offsets in an all-to-all's input.
  u64 sent_offsets[kMaxSmallRanks + 1];
  Factor factor;
};

// Part number `index` of the `StoredBounds` of the collective that follows.
struct BoundsArgs {
  CollectiveArgs collective;
  u64 index;
  u64 bounds[kBoundsPerLaunch];
};

// As `RegisteredArgs`, for an all-gather or a reduce-scatter.
struct RegisteredSplitArgs {
  SplitArgs call;
  Registered tensors;
};

// One direction of a pipeline call.
struct Transfer {
  ChannelTicket ticket;
  // The tensor, or the address that the caller has for a named slot.
  u64 data;
  u64 bytes;
  // Where to report the length received, or 0.
  u64 length;
  TransferMode mode;
  u32 peer;
  // 0 for the peer's FIFO, and n + 1 for named slot n.
  u32 queue;
  // The peer's port when the call was made.
  u32 port;
};

struct PipelineArgs {
  u64 dev_comm;
  Transfer send;
  Transfer recv;
  // Not 0 for the call's first wait kernel, and for the copy kernel after it.
  u32 first;
  // Whether the receive may wait past the timeout.
  u16 no_deadline;
  // Whether `pipeline_park` has gone ahead of this kernel.
  u16 may_park;
};

// The addresses of the parts of a caller's MoE handle, which are all of 32-bit words.
struct MoeHandle {
  // The `HANDLE_TAG_WORDS` words that `ROUTED_TAG` and the constants after it index.
  u64 handle_tags;
  // Where each source rank's tokens begin here, and their end.
  u64 rank_offsets;
  // The tokens of each expert here.
  u64 counts;
  // Where each expert's rows begin, and their end.
  u64 offsets;
  // Where this rank's tokens begin on each rank.
  u64 bases;
  // Where each source rank's rows begin within each expert's.
  u64 starts;
  // The rows of each physical expert, with padding.
  u64 padded;
  // For a grouped zero-copy dispatch: where this rank's rows begin in each physical expert's.
  u64 firsts;
  // For each bucket of `cuda/moe/routing.cuh`: its tokens, a bit for each token, and for each
  // word of those bits the count before it.
  u64 totals;
  u64 bits;
  u64 before;
  // The physical expert of each of this rank's tokens and top-k entries.
  u64 physical_experts;
  // If grouped: the row of each token that came here, for each top-k entry.
  u64 rows;
  // If hierarchical: for each token that came here, its position at its forwarder.
  u64 origins;
  // Where the tokens begin of each source that this rank forwards for, and their end.
  u64 forwarded_offsets;
  // For each forwarded token and top-k entry, the expert's rank.
  u64 owners;
  // If pooled: where this rank's tokens for each rank begin in its small pools, and the reverse.
  u64 sent_offsets;
  u64 return_offsets;
};

// One half of a dispatch or a combine.
struct MoeArgs {
  u64 dev_comm;
  ChannelTicket ticket;
  u64 header[kHeaderWords];
  MoeHandle handle;
  // From here to `carried`: the addresses of the caller's tensors, or 0.
  u64 rows;
  u64 ids;
  u64 weights;
  u64 placement;
  u64 scales;
  u64 sources;
  u64 counts;
  u64 offsets;
  u64 ends;
  u64 rank_offsets;
  u64 kept_ids;
  u64 load;
  u64 absent;
  u64 carried;
  // The length of an output of ids.
  u64 num_ids;
  // Where the peers' rows lie in their heaps, if the call is zero-copy.
  u64 heap_offset;
  // The strides of the scales, in bytes.
  u64 scale_row_stride;
  u64 scale_column_stride;
  u64 biases[2];
  // The values of the handle's two tags, before the epoch is added.
  u32 handle_tags[2];
  u32 slab_index;
  MoeMode mode;
  u32 num_tokens;
  u32 num_experts;
  u32 experts_per_rank;
  u32 top_k;
  u32 alignment;
  u32 hidden;
  // The rows that the tensors on the experts' side can hold.
  u32 max_rows;
  // The bytes of a row as it travels.
  u32 data_bytes;
  // The bytes of a token's record in a slab, and where in that its row begins.
  u32 record_bytes;
  u32 row_offset;
  // The scales of one row.
  u32 num_scales;
  u32 scale_bytes;
  u32 id_bytes;
  // The tokens that `MoeHandle::owners` and `MoeHandle::rows` can hold.
  u32 max_forwarded;
  u32 max_arrivals;
  // The bytes of an element of a combine's rows.
  u32 element_bytes;
};

// Both halves of a dispatch or a combine.
struct WholeMoeArgs {
  MoeArgs send;
  MoeArgs recv;
};


// The bit fields and the address arithmetic that both Rust and the kernels need.

EBUF_WORD_FN u32 at_most(u64 value, u32 limit) {
  return (value < static_cast<u64>(limit)) ? static_cast<u32>(value) : limit;
}

// The entry for a `position` in a ring whose `depth` is a power of two.
EBUF_WORD_FN u64 ring_index(u64 position, u64 depth) {
  return position & (depth - 1);
}

// The low byte of a sequence number. Each word of a channel's state carries it, so a kernel can
// tell that it has read the words while another call was changing them.
EBUF_WORD_FN u64 seq_tag(u64 sequence) {
  return sequence & 0xff;
}

// The collectives' `ChannelState::lock` while no call runs. Any other channel's is the `seq_tag`.
EBUF_WORD_FN u64 free_collective_lock(u64 sequence) {
  return seq_tag(sequence) << 32;
}

// `ChannelState::tiles`: the count of tiles, over the `seq_tag`.
EBUF_WORD_FN u64 tiles_word(u64 tiles, u64 sequence) {
  return (tiles << 8) | seq_tag(sequence);
}

EBUF_WORD_FN u64 tiles_of(u64 word) {
  return word >> 8;
}

// The operation's code, from the first word of a header.
EBUF_WORD_FN u8 header_operation(u64 first_word) {
  return static_cast<u8>(first_word);
}

// What a kernel that reduces any type is to do: one of the reductions, on one of the `TYPE_`s.
EBUF_WORD_FN u32 general_reduction(u32 operation, u32 element_type) {
  return (element_type << 8) | operation;
}

EBUF_WORD_FN u32 reduction_operation(u32 word) {
  return word & 0xff;
}

EBUF_WORD_FN u32 reduction_type(u32 word) {
  return (word >> 8) & 0xff;
}

// The bytes of a peer's part of the packets region: two banks, and an escape byte for each word.
EBUF_WORD_FN u32 packet_part_bytes(u32 bank_bytes) {
  return 2 * (bank_bytes + (bank_bytes / 8));
}

// The bytes of a slice in a hierarchical all-reduce. Half of a cell holds a slice for each host.
EBUF_WORD_FN u32 hierarchical_slice_bytes(u32 longest_slice, u32 cell_bytes, u32 num_hosts) {
  return at_most(static_cast<u64>(longest_slice), ((cell_bytes / 32) / num_hosts) * 16);
}

// The last bucket of `cuda/moe/routing.cuh`, which has the tokens with an expert on an inactive
// rank. Before it come the ranks, the physical experts and, if `hierarchical`, the forwarders.
EBUF_WORD_FN u32 absent_bucket(u32 num_ranks, u32 num_physical_experts, bool hierarchical) {
  return num_physical_experts + ((hierarchical ? 2 : 1) * num_ranks);
}

// The bytes of the index with which a slab's head ends: a word for each token.
EBUF_WORD_FN u64 slab_index_bytes(u32 max_tokens) {
  return 4 * static_cast<u64>(max_tokens);
}

// `Command::offset` for the MoE's pools: where the bytes go there, and where they are here. Both are
// multiples of 128.
EBUF_WORD_FN u64 pool_offsets(u64 to, u64 from) {
  return ((to / 128) << 32) | (from / 128);
}

EBUF_WORD_FN u64 pool_target(u64 word) {
  return (word >> 32) * 128;
}

EBUF_WORD_FN u64 pool_source(u64 word) {
  return static_cast<u64>(static_cast<u32>(word)) * 128;
}

// A registered tensor's location: its allocation's number, over its offset in that allocation.
EBUF_WORD_FN u64 registered_location(u64 number, u64 offset) {
  return (number << 48) | offset;
}

EBUF_WORD_FN u64 registration_of(u64 location) {
  return location >> 48;
}

// The index of a rank's allocation in `Registered::mappings`.
EBUF_WORD_FN u64 mapping_index(u32 rank, u64 registration) {
  return static_cast<u64>(rank * static_cast<u32>(kNumMappings)) + registration;
}

EBUF_WORD_FN u64 offset_in_registration(u64 location) {
  return location % (u64{1} << 48);
}

// The word by which a sender announces a message: a tag of its sequence number, over its length.
EBUF_WORD_FN u64 announcement(u64 sequence, u64 bytes) {
  return ((sequence << 48) | (u64{1} << 63)) | bytes;
}

// The length in an announcement. It is 2^48 or more if the word announces another message.
EBUF_WORD_FN u64 announced_bytes(u64 word, u64 sequence) {
  return word ^ announcement(sequence, 0);
}

EBUF_WORD_FN bool announces(u64 word, u64 sequence) {
  return (announced_bytes(word, sequence) >> 48) == 0;
}

// `Progress::wake` once so many messages have been sent.
EBUF_WORD_FN u64 wake_word(u64 sent) {
  return sent << 32;
}

// Whether a `Progress::wake` counts the message `sequence` as sent.
EBUF_WORD_FN bool has_woken_for(u64 word, u64 sequence) {
  return static_cast<u32>(word >> 32) != static_cast<u32>(sequence);
}

// Where in `SignalPad::announced` a message is announced. The FIFO's announcements go round all
// `MAX_INFLIGHT` words, so none stays long enough for its tag to recur.
EBUF_WORD_FN u64 announcement_index(u32 queue, u64 sequence) {
  return (queue != 0) ? static_cast<u64>((static_cast<u32>(kMaxInflight) + queue) - 1) : (sequence % static_cast<u64>(kMaxInflight));
}

// A message's slot in its sender's part of the pipeline region. Named slots follow the FIFO's.
EBUF_WORD_FN u32 message_slot(u32 queue, u64 sequence, u32 max_inflight) {
  return (queue != 0) ? ((max_inflight + queue) - 1) : static_cast<u32>(sequence % static_cast<u64>(max_inflight));
}

// Where a message that goes as packets lies in its sender's part of the message packets.
EBUF_WORD_FN u64 packet_slot_offset(u64 sequence, u32 num_slots, u32 stride) {
  return (sequence & static_cast<u64>(num_slots - 1)) * static_cast<u64>(stride);
}

// The flag in the high half of each packet of a message. The low half has 4 bytes of its data.
EBUF_WORD_FN u64 packet_flag(u64 sequence) {
  return (sequence << 32) | (u64{1} << 63);
}

// `Status::waiting`: the operation that is waiting, and for which peer.
EBUF_WORD_FN u64 long_wait_word(u64 sequence, u32 peer, u8 operation) {
  return ((sequence << 18) | static_cast<u64>(peer << 8)) | static_cast<u64>(operation);
}

EBUF_WORD_FN u64 long_wait_sequence(u64 word) {
  return word >> 18;
}

EBUF_WORD_FN u32 long_wait_peer(u64 word) {
  return static_cast<u32>(word >> 8) % static_cast<u32>(kMaxRanks);
}

EBUF_WORD_FN u8 long_wait_operation(u64 word) {
  return static_cast<u8>(word);
}

// `Record::call`.
EBUF_WORD_FN u64 record_call(u64 token, bool in_graph) {
  return (2 * token) + static_cast<u64>(in_graph);
}

EBUF_WORD_FN u64 record_token(u64 call) {
  return call / 2;
}

EBUF_WORD_FN bool record_is_in_graph(u64 call) {
  return (call & 1) == 1;
}

// `Record::grid`.
EBUF_WORD_FN u32 record_grid(u32 blocks, u32 threads) {
  return (blocks << 16) | threads;
}

EBUF_WORD_FN u32 record_blocks(u32 grid) {
  return grid >> 16;
}

EBUF_WORD_FN u32 record_threads(u32 grid) {
  return grid & 0xffff;
}

// `Record::size` of a dispatch or a combine: its rows, of which `link_rows` went to other ranks.
EBUF_WORD_FN u64 moe_record_size(u32 rows, u32 link_rows) {
  return (static_cast<u64>(link_rows) << 32) | static_cast<u64>(rows);
}

EBUF_WORD_FN u32 moe_record_rows(u64 size) {
  return static_cast<u32>(size);
}

EBUF_WORD_FN u32 moe_record_link_rows(u64 size) {
  return static_cast<u32>(size >> 32);
}


// The arguments and the bit fields of a batch of messages. `cuda/p2p/batch.cuh` has the protocol.

// The shape of each pair's window: a ring of slots for chunks, and then a ring of their packets.
struct Window {
  // A power of two, and 0 in a buffer without windows.
  u32 num_slots;
  u32 slot_bytes;
  // The shortest chunk that is worth its signals, and what longer ones are multiples of.
  u32 min_chunk_bytes;
  // The bytes of a chunk that goes as packets: a power of two, or 0 if none does.
  u32 packet_chunk_bytes;
  // The largest message that goes as packets.
  u32 max_packet_message;
  u32 padding;
};

// What the kernels of both sizes of batch take.
struct BatchHeader {
  u64 dev_comm;
  // The ticket of the window channel number 0, whether or not the batch uses it. The states of
  // the others follow, a cache line each.
  ChannelTicket ticket;
  Window window;
  u16 num_channels;
  u16 num_messages;
  // Whether receives may wait past the timeout.
  u8 no_deadline;
  u8 has_coop_for_each_chunk;
  // This launch only waits until the batch can begin, and another one then runs it.
  u16 only_waits;
};

struct BatchMessage {
  u64 data;
  u64 bytes;
};

// A batch's messages are sorted by channel, and each channel is a `batch_channel`.
struct BatchArgs {
  BatchHeader header;
  u64 channels[kMaxBatchChannels];
  BatchMessage messages[kMaxBatchMessages];
};

// `BatchArgs` for a few messages, since a launch takes longer the more bytes it has.
struct ShortBatchArgs {
  BatchHeader header;
  u64 channels[kShortBatch];
  BatchMessage messages[kShortBatch];
};

// A window channel's number. The sends to a rank come before the receives from it.
EBUF_WORD_FN u32 window_channel(u32 peer, bool receives) {
  return (2 * peer) + static_cast<u32>(receives);
}

// One channel of a batch: the call's eager turn there, the `window_channel`, and the index of its
// first message.
EBUF_WORD_FN u64 batch_channel(u64 turn, u32 number, u32 first_message) {
  return ((turn << 19) | static_cast<u64>(number << 8)) | static_cast<u64>(first_message);
}

EBUF_WORD_FN u64 batch_channel_turn(u64 word) {
  return word >> 19;
}

EBUF_WORD_FN u32 batch_channel_number(u64 word) {
  return static_cast<u32>(word >> 8) % (2 * static_cast<u32>(kMaxRanks));
}

EBUF_WORD_FN u32 batch_channel_first_message(u64 word) {
  return static_cast<u32>(static_cast<u8>(word));
}

// A window channel's `ChannelState::lock` while no call runs: the chunks so far, and the `seq_tag`
// of the messages so far. A running call has its token in the low `WINDOW_TOKEN_BITS`.
EBUF_WORD_FN u64 free_window_lock(u32 chunks, u64 sequence) {
  return (static_cast<u64>(chunks) << 32) | ((sequence & 0xff) << kWindowTokenBits);
}

EBUF_WORD_FN u32 window_lock_chunks(u64 lock) {
  return static_cast<u32>(lock >> 32);
}

EBUF_WORD_FN bool goes_as_packets(Window const& window, u64 bytes) {
  return (window.max_packet_message != 0) & (bytes <= static_cast<u64>(window.max_packet_message));
}

// The bytes of each chunk of a message of `bytes`. Unless it goes as packets, they are few enough
// for the message to occupy half of the slots, and so many coops.
EBUF_WORD_FN u32 chunk_bytes(Window const& window, u64 bytes) {
  return goes_as_packets(window, bytes) ? window.packet_chunk_bytes : at_most(((bytes / ((static_cast<u64>(window.num_slots) / 2) * static_cast<u64>(window.min_chunk_bytes))) + 1) * static_cast<u64>(window.min_chunk_bytes), window.slot_bytes);
}

// An empty message has one chunk, which carries its length. Packets get a 32-bit division.
EBUF_WORD_FN u64 count_chunks(Window const& window, u64 bytes) {
  return (bytes == 0) ? 1 : goes_as_packets(window, bytes) ? static_cast<u64>((static_cast<u32>(bytes - 1) / window.packet_chunk_bytes) + 1) : (((bytes - 1) / static_cast<u64>(chunk_bytes(window, bytes))) + 1);
}

}  // namespace ebuf
