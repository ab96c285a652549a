// The memory that Rust and the kernels share. `src/abi.rs` mirrors this file, and the build
// compares every size, offset and constant.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ebuf {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// Of what `device.h` reaches: `Context`, `LocalState`, `DevComm`, `Status` and the faults. Raise it
// with any change to those, so that a caller's kernel from another release is refused.
constexpr u64 kLayoutVersion = 2;

constexpr u32 kMaxRanks = 64;
constexpr u32 kMaxInflight = 1024;
constexpr u32 kMaxNamedSlots = 16;
constexpr u32 kMaxTileSlots = 512;
constexpr u32 kHeaderWords = 4;
constexpr u32 kSplitWords = 4;
constexpr u32 kMaxRegistrations = 256;
constexpr u32 kOffsetBits = 48;  // of a registered tensor's location, under its allocation's number
constexpr u32 kTensorWords = 4;
constexpr u32 kMaxNormRowBytes = 1 << 20;
constexpr u32 kLongRunBytes = 256;  // enough of a share in one piece to keep a team busy
constexpr u32 kMaxSpecialisedRanks = 8;
constexpr u64 kNone = ~u64{0};
constexpr u32 kNoPort = 0xffff;
constexpr u64 kPaused = 1;  // `LocalState::failed` while the buffer is suspended or between epochs

// In each of these regions a rank keeps one part for every peer, which only that peer writes.
constexpr u32 kControl = 0;
constexpr u32 kPackets = 1;
constexpr u32 kCollectives = 2;
constexpr u32 kPipeline = 3;
constexpr u32 kMoe = 4;

// Indices into `Peer::base`.
constexpr u32 kOutbox = 0;        // + region: our part at the peer, or its staging if proxied
constexpr u32 kInbox = 5;         // + region: the peer's part here
constexpr u32 kWorkspace = 10;    // a mapped peer's whole collectives region
constexpr u32 kHeap = 11;         // a mapped peer's symmetric heap
constexpr u32 kMessagesOut = 12;  // our part of a mapped peer's packets for small messages
constexpr u32 kMessagesIn = 13;   // and its part of ours
constexpr u32 kNumBases = 14;

// Operations.
constexpr u32 kOpBarrier = 1;
constexpr u32 kOpAllReduce = 2;
constexpr u32 kOpSend = 3;
constexpr u32 kOpRecv = 4;
constexpr u32 kOpDispatch = 5;
constexpr u32 kOpCombine = 6;
constexpr u32 kOpAllGather = 7;
constexpr u32 kOpReduceScatter = 8;
constexpr u32 kOpBroadcast = 9;
constexpr u32 kOpReduce = 10;
constexpr u32 kOpAllToAll = 11;
constexpr u32 kOpAllReduceNorm = 12;
constexpr u32 kOpWaitUntil = 13;  // in a kernel of the caller's

// Faults.
constexpr u32 kFaultStopped = 1;  // the host asked, and knows why
constexpr u32 kFaultTimeout = 2;
constexpr u32 kFaultPeerLeft = 3;
constexpr u32 kFaultMismatch = 4;
constexpr u32 kFaultConcurrent = 5;
constexpr u32 kFaultTooLarge = 6;
constexpr u32 kFaultBadExpert = 7;
constexpr u32 kFaultBadPlacement = 8;
constexpr u32 kFaultNoRoom = 9;
constexpr u32 kFaultBadHandle = 10;
constexpr u32 kFaultOutOfOrder = 11;
constexpr u32 kFaultShares = 12;
constexpr u32 kFaultNoPeer = 13;  // a graph names a rank that is inactive, or no pipeline peer
constexpr u32 kFaultStale = 14;   // a graph does not fit the buffer's sizes any more
constexpr u32 kFaultTooManyTokens = 15;
constexpr u32 kFaultOutsideHeap = 16;
constexpr u32 kFaultUnmapped = 17;
constexpr u32 kFaultAbsentExpert = 18;
constexpr u32 kFaultLayout = 255;  // the same in every release

// Reductions.
constexpr u32 kSum = 0;
constexpr u32 kMin = 1;
constexpr u32 kMax = 2;
constexpr u32 kAvg = 3;

// Bits of a collective's `method`.
constexpr u32 kPush = 1;
constexpr u32 kTwoShot = 2;
constexpr u32 kRegular = 4;  // the shares are equal, and in long runs
constexpr u32 kUneven = 8;   // the ranks compare their shares first
constexpr u32 kRooted = 16;  // only the root has a share

// Bits of `Transfer::mode`. A transfer waits for its slot, and then does what these say.
constexpr u32 kPresent = 1;
constexpr u32 kCopy = 2;        // between the slot and the caller's tensor
constexpr u32 kPassOn = 4;      // hand the slot to the peer
constexpr u32 kExact = 8;       // a shorter message is an error too
constexpr u32 kResume = 16;     // instead, lift the halt that a wrong size caused
constexpr u32 kAsPackets = 32;  // only in a record: how the message went

// Dispatch and combine.
constexpr u32 kMaxMoeSlabs = 8;  // a dispatch and a combine for each batch
constexpr u32 kMoeSignals = 3;   // of a lane:
constexpr u32 kPosted = 0;
constexpr u32 kFilled = 1;
constexpr u32 kEmptied = 2;
constexpr u32 kMoeScratchBytes = 32 << 10;
constexpr u32 kMoeRecordOfCombine = 1u << 31;  // in `Record::what`, above a row's bytes
constexpr u32 kMoeHeadBytes = 384;             // before the experts' counts
constexpr u32 kMoeChoiceBytes = 16;
constexpr u32 kPieceBytes = 4096;  // what a team moves of a row at a time

// Bits of `MoeArgs::mode`.
constexpr u32 kMoeReceives = 1;   // the second half
constexpr u32 kMoePeek = 2;       // only the counts, between the halves
constexpr u32 kMoeReplay = 4;     // the handle has the routing
constexpr u32 kMoeMarked = 8;     // an earlier kernel has marked the tokens
constexpr u32 kMoeZeroCopy = 16;  // rows go to or come from the peers' symmetric tensors
constexpr u32 kMoeGrouped = 32;
constexpr u32 kMoeZeroPadding = 64;
constexpr u32 kMoeAligned = 128;  // every row starts and ends on 16 bytes
constexpr u32 kMoePowerOfTwo = 256;
constexpr u32 kMoeWideLoad = 512;       // the load has 64 bits
constexpr u32 kMoeExact = 1024;         // sums cross as f32
constexpr u32 kMoeCarries = 2048;       // weights go back too
constexpr u32 kMoeHierarchical = 4096;  // tokens go to other hosts through agents
constexpr u32 kMoeHostSums = 8192;      // and the agents add up what comes back

struct Peer {
  u64 base[kNumBases];
  u64 doorbell;  // where the peer's host kernels sleep
  u16 proxied;
  u16 port;    // whose channels serve it in the pipeline, or kNoPort
  u32 number;  // its rank in the job
};

// What a kernel knows of the job. The host changes a field only while no kernel uses it, except
// for `tracing`.
//
// There are two. The first has every place of the job, active or not, and is for the pipeline and
// MoE. The collectives have one of the active ranks alone, numbered from 0.
struct DevComm {
  u32 rank;
  u32 num_ranks;
  u32 epoch;
  u32 max_inflight;
  u64 max_tensor_bytes;
  u64 slot_stride;
  u32 num_packet_slots;  // for small messages: a power of two, and at least the window
  u32 packet_stride;     // a power of two
  u32 max_packet_message;
  u32 tracing;
  u64 records;      // Record*: a ring for each channel
  u64 num_records;  // in one ring; a power of two
  u32 num_tile_slots;
  u32 cell_bytes;
  u64 part_bytes;    // of the collectives region
  u64 packet_bytes;  // of one of a part's two banks
  u64 local;         // Local*
  u64 status;        // Status*
  u64 queue;         // Queue*, followed by its commands; 0 without proxied peers
  u64 queue_depth;   // a power of two
  u64 moe_slab_bytes;
  u32 moe_head_bytes;
  u32 moe_tokens;        // the most of one rank
  float divisor;         // of an average
  u32 capacity;          // the job's places
  u64 active;            // a mask of them
  u32 moe_hierarchical;  // the hosts are those that MoE calls were planned for
  u32 padding;
  Peer peers[kMaxRanks];
};

// Some of the ranks, as a job of their own for the bulk primitives.
struct SubComm {
  DevComm dev_comm;
  u32 members[kMaxRanks];  // their numbers in the collectives' table
};

// A rank's tokens cross to each other host once, to its *agent* there. This is about one rank.
struct ForwardRoute {
  u32 our_forwarder;  // on its host; on ours, itself
  u32 its_forwarder;  // on our host; if it is here, this rank
  u64 slabs;          // if it is elsewhere: its parts at its agent
  u64 signal_pad;
  u64 staging;  // here: its MoE staging; elsewhere: how far into any such staging its part is
};

// It lies between the two tables. A host is a set of ranks that have mapped each other.
struct Hosts {
  SubComm local;  // the ranks of our host
  SubComm rail;   // those in our place on each host
  ForwardRoute forward_routes[kMaxRanks];
  u64 num_rails;  // the ranks of the smallest host
  u64 count;
};

// What a caller's kernel is given. The first two words are the same in every release.
struct Context {
  u64 layout;  // kLayoutVersion
  u64 fault;   // the address of `Fault::kind`
  u64 heap_bytes;
};

// Device memory that all of a rank's kernels share. It lies just before the table.
struct LocalState {
  u64 failed;  // 0, kBarred, or the time of the rank's first fault
  u64 queue_head;
  u64 queue_tail;  // a copy of `ProxyQueue::tail`, which is slow to read from a GPU
  u64 trap;        // Trap*
  u64 padding[9];
  Context context;
};

// One peer's part of the control region.
struct SignalPad {
  u64 header[2][kHeaderWords];
  u64 tensors[2][kTensorWords];  // two registered ones' locations, and the calls so far
  u64 finished;                  // direct collectives that no longer touch our tensors
  u64 failed;
  u64 received[1 + kMaxNamedSlots];
  u64 announced[kMaxInflight + kMaxNamedSlots];  // a message's length under its tag
  u64 moe[kMaxMoeSlabs * kMoeSignals];
  u64 tile_ready[kMaxTileSlots];
  u64 tile_consumed[kMaxTileSlots];
  u64 split_sizes[2][kSplitWords];  // of uneven shares
  // Either end sets this if a failure lets a named slot be written out of turn.
  u64 overwritten[kMaxNamedSlots];
};

// The device state of the collectives, or of one direction of one pipeline lane.
struct ChannelState {
  u64 lock;      // who is inside, over the low byte of `sequence`
  u64 sequence;  // operations completed
  u64 tiles;     // workspace tiles used by them, over the same byte
  u64 turn;      // eager calls completed
  u64 exited;    // blocks of the running kernel that are done, under those that failed
  u64 fused;     // a fused replay is between its first kernel and the end of its last
  u64 padding[2];
  u64 bytes;  // from a pipeline wait to its copy: the message's length,
  u64 from;   // where it is and where it goes,
  u64 to;
  u64 taken;      // and a counter for the copy's teams
  u64 receiving;  // the token of a call of several kernels, until it has received its message
  u64 rest[3];
};

// The profiler's record of an operation. A time that is before `began` is left from another lap.
struct Record {
  u64 number;  // its place among the channel's records, plus one
  u64 call;    // twice the call's token, plus one in a graph
  u64 began;
  u64 ready;  // the wait for peers is over
  u64 ended;
  u64 size;    // a collective's elements, or a message's bytes
  u64 detail;  // the last rank that a collective waited for, plus one; or messages in flight
  u32 what;    // a collective's first header word, or a transfer's mode
  u32 grid;    // blocks, over 16 bits of threads in each
};

// What a channel publishes to the host.
struct Progress {
  u64 sequence;
  u64 turn;
  u64 halted;  // 0, or the first turn that receives nothing; set after the two sizes
  u64 sent_bytes;
  u64 asked_bytes;
};

// When failed work is stopped by a trap. It is in pinned memory that outlives epochs.
struct Trap {
  u64 grace_ns;   // how long such work may go on, or kNone
  u64 since_ns;   // when the first of it ran, by the device's clock
  u64 requested;  // by a kernel that is about to trap: its channel's number, plus one
  u64 logged;     // the host has logged the cause
};

struct Doorbell {
  u32 rings;
  u32 sleepers;
};

struct Fault {
  u64 kind;  // set last
  u64 operation;
  u64 sequence;
  u64 peer;
  u64 ours[kHeaderWords];
  u64 theirs[kHeaderWords];
};

// Pinned host memory, so that the host reads and writes it without a CUDA call.
struct Status {
  u64 stop;
  u64 left;  // mask of the ranks that dropped their buffer
  u64 timeout_ns;
  u64 waiting;  // a long wait keeps writing its sequence, over a byte of peer and one of operation
  Doorbell doorbell;
  Fault fault;
};

// Copy `bytes` from staging to the same place in the peer's inbox, then store `value` at
// `signal` in our mailbox there (unless it is kNone).
struct Command {
  u64 number;  // position in the queue plus one; set last
  u32 peer;
  u32 region;
  u64 offset;
  u64 bytes;
  u64 signal;
  u64 value;
};

struct ProxyQueue {
  u64 tail;  // commands taken
  Doorbell doorbell;
  u64 padding[14];
};

// One call's claim on a channel.
struct ChannelTicket {
  u64 channel;   // Channel*
  u64 progress;  // Progress*
  u64 turn;      // place among the channel's eager calls, from 1; 0 in a graph; kNone to skip
  u64 token;     // tells this call from any other in flight
  u64 index;     // the channel's number
};

struct ClockArgs {
  u64 word;
};

struct Output {
  u64 address;
  u64 bytes;
};

struct CollectiveArgs {
  u64 dev_comm;
  ChannelTicket ticket;
  u64 header[kHeaderWords];  // 48 bits each, which all ranks must agree on
  u64 size;                  // for the record
  Output outputs[2];         // what a failure poisons
  u32 rank;                  // these two are the table's while no place is vacant
  u32 capacity;
};

// What an all-reduce works on.
struct ReducePlan {
  u64 input;
  u64 output;
  u64 bytes;
  u32 slice_bytes;
  u32 reduction;
  u32 method;
  u32 num_tiles;
  u32 cell_bytes;     // for which the slices were cut
  u32 longest_slice;  // that larger cells would be given
};

struct AllReduceArgs {
  CollectiveArgs collective;
  ReducePlan plan;
};

struct RegisteredArgs {
  AllReduceArgs call;  // through the workspace
  u64 mappings;  // for each place, where this rank has each of its registered allocations, or 0
  u64 input;     // locations
  u64 output;
  u32 slice_bytes;  // these two are for working directly; the second is for the record
  u32 what;
};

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

struct ShardArgs {
  CollectiveArgs collective;
  u64 input;
  u64 output;
  u64 num_rows;     // of the whole tensor
  u64 pitch;        // a row's bytes
  u64 most_bytes;   // of any share that this rank knows
  u32 slice_bytes;  // through the workspace, no more than a cell of this is used
  u32 reduction;
  u32 method;
  u32 num_tiles;  // these three are for packets
  u32 run;
  u32 root;
};

struct SplitArgs {
  ShardArgs shares;
  u64 cuts[kMaxRanks + 1];          // where in a row each rank's run begins, and the end
  u64 sent_offsets[kMaxRanks + 1];  // the same in an all-to-all's input
};

struct Transfer {
  ChannelTicket ticket;
  u64 data;  // the tensor, or where the caller takes a named slot to be
  u64 bytes;
  u64 length;  // where to report the length received, or 0
  u32 mode;
  u32 peer;
  u32 queue;  // 0 is the queue; n + 1 is named slot n
  u32 port;
};

struct PipelineArgs {
  u64 dev_comm;
  Transfer send;
  Transfer recv;
  u32 first;        // this kernel is one of the call's first two
  u32 no_deadline;  // for the receive
};

// The addresses of the parts of a caller's handle, which are all of 32-bit words.
struct MoeHandle {
  u64 handle_tags;   // of the routing and of the delivery; then the tokens that lost an expert,
                     // and those again unless the dispatch is a replay
  u64 rank_offsets;  // where each source's tokens begin here, and their end
  u64 counts;        // for each expert here
  u64 offsets;       // where each expert's rows begin, and their end
  u64 bases;         // where our tokens begin on each rank
  u64 starts;        // where each source's rows begin within each expert's
  u64 padded;        // for each slot: its rows, with padding
  u64 firsts;        // direct and grouped: where our rows begin in each slot
  u64 totals;        // for each bucket
  u64 bits;
  u64 before;
  u64 slots;              // for each token and k
  u64 rows;               // grouped: for each token that came here, and k
  u64 origins;            // by host: for each token that came here, its position at its agent
  u64 forwarded_offsets;  // where the tokens begin of each source whose agent we are, and their end
  u64 owners;             // for each of those and k: the expert's rank
};

struct MoeArgs {
  u64 dev_comm;
  ChannelTicket ticket;
  u64 header[kHeaderWords];
  MoeHandle handle;
  u64 rows;  // the caller's tensors, or 0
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
  u64 num_ids;           // in an output
  u64 heap_offset;       // of the peers' rows, if direct
  u64 scale_row_stride;  // in bytes
  u64 scale_column_stride;
  u64 biases[2];
  u32 handle_tags[2];  // what the handle's must be
  u32 slab_index;
  u32 mode;
  u32 num_tokens;
  u32 num_experts;
  u32 experts_per_rank;
  u32 top_k;
  u32 alignment;
  u32 hidden;
  u32 room;        // rows in the tensors on the experts' side
  u32 data_bytes;  // of a row, as it travels
  u32 record_bytes;
  u32 row_offset;  // in a record
  u32 num_scales;  // of a row
  u32 scale_bytes;
  u32 id_bytes;
  u32 max_forwarded;  // tokens in `MoeHandle::owners`
  u32 max_arrivals;   // and in `MoeHandle::rows`
  u32 element_bytes;  // of a combine's rows
};

}  // namespace ebuf
