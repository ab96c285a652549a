//! The state that kernels keep in device memory.

use bytemuck::{Pod, Zeroable};

use super::constants::*;

/// How kernels reach one rank.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Peer {
    /// Addresses, indexed by `OUTBOX`, `INBOX` and the constants after them.
    pub base: [u64; NUM_BASES],
    /// The `Doorbell` on which the peer's kernels sleep, on the host back end.
    pub doorbell: u64,
    pub proxied: u16,
    /// Which set of pipeline channels serves this peer, or `NO_PORT`.
    pub port: u16,
    /// The peer's rank in the buffer, even where `DevComm::peers` is renumbered.
    pub number: u32,
}

/// The device communicator: all that a kernel knows of the job. The CPU changes a field only
/// while no kernel uses it, except for `tracing`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DevComm {
    pub rank: u32,
    pub num_ranks: u32,
    pub epoch: u32,
    pub max_inflight: u32,
    pub max_tensor_bytes: u64,
    pub slot_stride: u64,
    /// The slots for messages that go as packets: a power of two, and at least `max_inflight`.
    pub num_packet_slots: u32,
    /// The bytes of a slot of packets: a power of two.
    pub packet_stride: u32,
    pub max_packet_message: u32,
    pub tracing: u32,
    /// The address of the profiler's `Record`s, which form a ring for each channel.
    pub records: u64,
    /// The records in one ring: a power of two.
    pub num_records: u64,
    pub num_tile_slots: u32,
    pub cell_bytes: u32,
    /// The bytes of a peer's part of the collectives region.
    pub part_bytes: u64,
    /// The bytes of one of the two banks in a peer's part of the packets region.
    pub packet_bytes: u64,
    /// The address of the `LocalState`.
    pub local: u64,
    /// The address of the `Status`.
    pub status: u64,
    /// The address of the `ProxyQueue`, or 0 without proxied peers.
    pub queue: u64,
    /// The commands that the proxy's queue holds: a power of two.
    pub queue_depth: u64,
    pub moe_slab_bytes: u64,
    /// The bytes of a slab before its records.
    pub moe_records_offset: u32,
    /// The most tokens of one rank.
    pub moe_tokens: u32,
    /// What an average divides by.
    pub divisor: f32,
    /// The job's rank slots, vacant ones included.
    pub capacity: u32,
    /// A bit for each rank slot that is active.
    pub active: [u32; MAX_RANKS / 32],
    /// Whether the hosts are still those that hierarchical MoE calls were planned for.
    pub moe_hierarchical: u32,
    pub padding: [u32; 3],
    pub peers: [Peer; MAX_RANKS],
}

/// Some of the ranks, renumbered as a job of their own for the bulk primitives.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SubComm {
    /// Each member's number in `StateRegion::active`.
    pub members: [u32; MAX_RANKS],
    pub dev_comm: DevComm,
}

/// The start of a `SubComm`, with only as many peers as a small buffer has.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShortSubComm {
    pub members: [u32; MAX_RANKS],
    pub head: [u64; DEV_COMM_HEAD_WORDS],
    pub peers: [Peer; MAX_SMALL_RANKS],
}

/// How tokens pass between this rank and one other. A rank's tokens cross to each other host once,
/// to its *forwarder* there.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct ForwardRoute {
    /// This rank's forwarder on the other rank's host. On our own host, the other rank itself.
    pub our_forwarder: u32,
    /// The other rank's forwarder on our host. If the other rank is here, this rank.
    pub its_forwarder: u32,
    /// For a rank on another host: its slabs and its `SignalPad` at its forwarder.
    pub slabs: u64,
    pub signal_pad: u64,
    /// For a rank on our host, the address of its MoE staging. For another, the offset of its part
    /// in any such staging.
    pub staging: u64,
}

/// A host's place in the binary tree of all hosts. The subtree has the hosts from `first` to before
/// `end`: those before this one under the first child, and the rest under the second.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TreePlace {
    pub host: u32,
    pub parent: u32,
    pub children: [u32; 2],
    pub first: u32,
    pub end: u32,
}

/// What the collectives that go along rails need, beside the `SubComm`s of `Hosts`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rails {
    pub num_lanes: u32,
    /// A lane has a cell of two halves in each part.
    pub half_bytes: u32,
    /// How many of the largest host's ranks there are for each rail, rounded up.
    pub num_layers: u32,
    /// Whether some ranks exchange no headers in these collectives, and do in others.
    pub has_unused_headers: u32,
    pub tree: TreePlace,
    /// `DevComm`s without peers, to reduce two tensors, and to turn a host's part of an average into
    /// its share of the result.
    pub pair: [u64; DEV_COMM_HEAD_WORDS],
    pub share: [u64; DEV_COMM_HEAD_WORDS],
    /// The ranks by host, as `StateRegion::active` numbers them, and where each host's begin.
    pub members: [u16; MAX_RANKS],
    pub starts: [u16; MAX_RANKS + 4],
}

/// Where a pooled MoE keeps its records. `cuda/moe/pools.cuh` says what each pool is for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MoePools {
    pub address: u64,
    /// The bytes of one slab's pool of sent tokens, or of returned sums.
    pub small_bytes: u64,
    /// The bytes for one source's records, or with `max_arrivals` for all, of one slab.
    pub arrivals_bytes: u64,
    /// In a mapped peer's part: where the records begin, and the bytes of one slab's.
    pub mapped_offset: u64,
    pub mapped_bytes: u64,
    pub num_slabs: u32,
    /// The records in a small pool.
    pub max_sent: u32,
    /// 0 unless the caller has stated a bound.
    pub max_arrivals: u64,
    /// By rank slot: a peer's number among this rank's proxied ones, and the reverse.
    pub its_area: [u16; MAX_RANKS],
    pub our_area: [u16; MAX_RANKS],
}

/// The bounds of a large buffer's uneven shards, which launches ahead of the call store.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StoredBounds {
    /// The token of the call for which each launch was.
    pub tokens: [u64; MAX_BOUNDS_LAUNCHES],
    pub bounds: [u64; MAX_BOUNDS_LAUNCHES * BOUNDS_PER_LAUNCH],
}

/// How the ranks are spread over hosts. A host is a set of ranks that have mapped each other.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Hosts {
    /// The ranks of this host.
    pub local: SubComm,
    /// From each host, the rank that has the same local rank as this one.
    pub rail: ShortSubComm,
    pub forward_routes: [ForwardRoute; MAX_SMALL_RANKS],
    /// The number of ranks on the smallest host.
    pub num_rails: u64,
    pub count: u64,
}

/// What a caller's kernel is given. The first two words are the same in every release.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Context {
    /// `LAYOUT_VERSION`.
    pub layout: u64,
    /// The address of `Fault::kind`.
    pub fault: u64,
    pub heap_bytes: u64,
}

/// The words that all of a rank's kernels share, in one cache line.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct LocalState {
    /// 0, `PAUSED`, or the time of the rank's first fault.
    pub failed: u64,
    pub queue_head: u64,
    /// A copy of `ProxyQueue::tail`, which is slow to read from a GPU.
    pub queue_tail: u64,
    /// The address of the `Trap`.
    pub trap: u64,
    /// The period of time in which a waiting thread last read the `Status`, and its copies of two
    /// fields. `left` is `Status::any_left`, or has all bits set if the rank must stop.
    pub status_period: u64,
    pub left: u64,
    pub timeout_ns: u64,
    pub padding: [u64; 6],
    /// Last, so that `device.h` finds the `DevComm` right behind it.
    pub context: Context,
}

/// The start of a rank's state region. A kernel's arguments have the address of `all`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StateRegion {
    pub local: LocalState,
    /// Every rank slot, active or not, for messages and MoE.
    pub all: DevComm,
    pub hosts: Hosts,
    /// By rank slot: the address of the `Progress::wake` of a mapped peer's FIFO from this rank, or
    /// 0 if its receives never park.
    pub wakes: [u64; MAX_RANKS],
    pub rails: Rails,
    pub pools: MoePools,
    pub bounds: StoredBounds,
    /// The active ranks alone, numbered from 0, for the collectives. The region has no room for the
    /// peers that the buffer cannot have.
    pub active: DevComm,
}

/// One peer's part of the control region: the words by which it signals to this rank. Arrays of two
/// are indexed by the parity of the collective's sequence number.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SignalPad {
    pub header: [[u64; HEADER_WORDS]; 2],
    /// The locations of a call's two registered tensors, in 16 bits of each word. The number of
    /// calls so far lies above those.
    pub tensors: [[u64; TENSOR_WORDS]; 2],
    /// The zero-copy collectives in which the peer is done with our tensors.
    pub finished: u64,
    pub failed: u64,
    /// For each queue, how many of our messages the peer has received.
    pub received: [u64; 1 + MAX_NAMED_SLOTS],
    /// The peer's messages, as `announcement` gives them, at their `announcement_index`.
    pub announced: [u64; MAX_INFLIGHT + MAX_NAMED_SLOTS],
    pub moe: [u64; MAX_MOE_SLABS * MOE_SIGNALS],
    pub tile_ready: [u64; MAX_TILE_SLOTS],
    pub tile_consumed: [u64; MAX_TILE_SLOTS],
    /// The sizes that the peer has for a collective with uneven shards.
    pub split_sizes: [[u64; SPLIT_WORDS]; 2],
    /// Either end sets this if a failure lets a named slot be written out of turn.
    pub overwritten: [u64; MAX_NAMED_SLOTS],
    /// For each parity, the peer's factor in a pre-multiplied sum and the collectives so far.
    pub factors: [u64; 4],
    /// For each slot of the peer's window here, its last chunk's `announcement`.
    pub chunk_filled: [u64; MAX_WINDOW_SLOTS],
    /// For each slot of our window at the peer, the first chunk of the lap that may use it next.
    pub chunk_emptied: [u64; MAX_WINDOW_SLOTS],
    /// For each lane, the peer's messages so far, and how many of ours it has room for.
    pub lane_filled: [u64; MAX_LANES],
    pub lane_granted: [u64; MAX_LANES],
    /// The collectives whose headers have matched on the peer's side of the tree.
    pub tree_matched: u64,
    /// For each slab: where our records go in the peer's pool of arrivals, if that is bounded.
    pub moe_granted: [u64; MAX_MOE_SLABS],
}

/// The device state of one channel, in one cache line.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct ChannelState {
    /// Which call is running, beside the `seq_tag` of `sequence`.
    pub lock: u64,
    /// The operations completed.
    pub sequence: u64,
    /// The workspace tiles that those operations have used, as `tiles_word` gives them.
    pub tiles: u64,
    /// The eager calls completed.
    pub turn: u64,
    /// The blocks of the running kernel that are done, and in the high half those that failed.
    pub exited: u64,
    /// Not 0 while a replay of a large `send_recv` is between its first kernel and its end.
    pub fused: u64,
    /// In a whole MoE call: the parts that have been sent, and the send half's `taken`.
    pub parts_sent: u64,
    pub taken_to_send: u64,
    /// From a message's wait kernel to its copy kernel: the length, the source and the target.
    pub bytes: u64,
    pub from: u64,
    pub to: u64,
    /// The counter from which the coops of a copy kernel or of a batch take their work.
    pub taken: u64,
    /// The token of a call of several kernels, until it has received its message or normalised its
    /// sum.
    pub unfinished: u64,
    /// How many more receives in a row must find their message soon, before receives stop parking.
    pub park_credit: u64,
    /// The sequence number of the last receive that could park, plus one, and when it began.
    pub parked_message: u64,
    pub parked_since: u64,
}

/// The profiler's record of an operation. A time before `began` is left from an earlier record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Record {
    /// The record's position among all that its channel has made, plus one.
    pub number: u64,
    /// The call's token, and whether it is in a graph, as `record_call` gives them.
    pub call: u64,
    pub began: u64,
    /// When the wait for peers was over.
    pub ready: u64,
    pub ended: u64,
    /// A collective's elements, a message's bytes, or what `moe_record_size` gives.
    pub size: u64,
    /// The last rank that the operation waited for, plus one; or the messages in flight.
    pub detail: u64,
    /// The low half of a collective's first header word, a `TransferMode`, or an MoE row's bytes.
    pub what: u32,
    /// The blocks and their threads, as `record_grid` gives them.
    pub grid: u32,
}
