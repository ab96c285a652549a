//! The memory that Rust and the kernels share. `cuda/include/elastic_buffer/abi.h` explains each
//! item; the build script includes this file and has the C++ compilers compare the two.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] $(#[$meta])* pub struct $name { $(pub $field: $type,)* })*
        pub const LAYOUT: &[(&str, usize)] = &[$(
            (concat!("sizeof(", stringify!($name), ")"), size_of::<$name>()),
            $((
                concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                offset_of!($name, $field),
            ),)*
        )*];
        $(const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*, "hidden padding");)*
    };
}

constants! {
    LAYOUT_VERSION: u64 = 2;

    MAX_RANKS: usize = 64;
    MAX_INFLIGHT: usize = 1024;
    MAX_NAMED_SLOTS: usize = 16;
    MAX_TILE_SLOTS: usize = 512;
    HEADER_WORDS: usize = 4;
    SPLIT_WORDS: usize = 4;
    MAX_REGISTRATIONS: usize = 256;
    OFFSET_BITS: u32 = 48;
    TENSOR_WORDS: usize = 4;
    MAX_NORM_ROW_BYTES: usize = 1 << 20;
    LONG_RUN_BYTES: usize = 256;
    MAX_SPECIALISED_RANKS: usize = 8;
    NONE: u64 = u64::MAX;
    NO_PORT: u16 = u16::MAX;
    PAUSED: u64 = 1;

    CONTROL: usize = 0;
    PACKETS: usize = 1;
    COLLECTIVES: usize = 2;
    PIPELINE: usize = 3;
    MOE: usize = 4;

    OUTBOX: usize = 0;
    INBOX: usize = 5;
    WORKSPACE: usize = 10;
    HEAP: usize = 11;
    MESSAGES_OUT: usize = 12;
    MESSAGES_IN: usize = 13;
    NUM_BASES: usize = 14;

    OP_BARRIER: u64 = 1;
    OP_ALL_REDUCE: u64 = 2;
    OP_SEND: u64 = 3;
    OP_RECV: u64 = 4;
    OP_DISPATCH: u64 = 5;
    OP_COMBINE: u64 = 6;
    OP_ALL_GATHER: u64 = 7;
    OP_REDUCE_SCATTER: u64 = 8;
    OP_BROADCAST: u64 = 9;
    OP_REDUCE: u64 = 10;
    OP_ALL_TO_ALL: u64 = 11;
    OP_ALL_REDUCE_NORM: u64 = 12;
    OP_WAIT_UNTIL: u64 = 13;

    FAULT_STOPPED: u64 = 1;
    FAULT_TIMEOUT: u64 = 2;
    FAULT_PEER_LEFT: u64 = 3;
    FAULT_MISMATCH: u64 = 4;
    FAULT_CONCURRENT: u64 = 5;
    FAULT_TOO_LARGE: u64 = 6;
    FAULT_BAD_EXPERT: u64 = 7;
    FAULT_BAD_PLACEMENT: u64 = 8;
    FAULT_NO_ROOM: u64 = 9;
    FAULT_BAD_HANDLE: u64 = 10;
    FAULT_OUT_OF_ORDER: u64 = 11;
    FAULT_SHARES: u64 = 12;
    FAULT_NO_PEER: u64 = 13;
    FAULT_STALE: u64 = 14;
    FAULT_TOO_MANY_TOKENS: u64 = 15;
    FAULT_OUTSIDE_HEAP: u64 = 16;
    FAULT_UNMAPPED: u64 = 17;
    FAULT_ABSENT_EXPERT: u64 = 18;
    FAULT_LAYOUT: u64 = 255;

    SUM: u32 = 0;
    MIN: u32 = 1;
    MAX: u32 = 2;
    AVG: u32 = 3;

    PUSH: u32 = 1;
    TWO_SHOT: u32 = 2;
    REGULAR: u32 = 4;
    UNEVEN: u32 = 8;
    ROOTED: u32 = 16;

    PRESENT: u32 = 1;
    COPY: u32 = 2;
    PASS_ON: u32 = 4;
    EXACT: u32 = 8;
    RESUME: u32 = 16;
    AS_PACKETS: u32 = 32;

    MAX_MOE_SLABS: usize = 8;
    MOE_SIGNALS: usize = 3;
    POSTED: u32 = 0;
    FILLED: u32 = 1;
    EMPTIED: u32 = 2;
    MOE_SCRATCH_BYTES: usize = 32 << 10;
    MOE_RECORD_OF_COMBINE: u32 = 1 << 31;
    MOE_HEAD_BYTES: usize = 384;
    MOE_CHOICE_BYTES: usize = 16;
    PIECE_BYTES: usize = 4096;

    MOE_RECEIVES: u32 = 1;
    MOE_PEEK: u32 = 2;
    MOE_REPLAY: u32 = 4;
    MOE_MARKED: u32 = 8;
    MOE_ZERO_COPY: u32 = 16;
    MOE_GROUPED: u32 = 32;
    MOE_ZERO_PADDING: u32 = 64;
    MOE_ALIGNED: u32 = 128;
    MOE_POWER_OF_TWO: u32 = 256;
    MOE_WIDE_LOAD: u32 = 512;
    MOE_EXACT: u32 = 1024;
    MOE_CARRIES: u32 = 2048;
    MOE_HIERARCHICAL: u32 = 4096;
    MOE_HOST_SUMS: u32 = 8192;
}

structs! {
    #[derive(Clone, Copy, Default)]
    Peer {
        base: [u64; NUM_BASES],
        doorbell: u64,
        proxied: u16,
        port: u16,
        number: u32,
    }
    #[derive(Clone, Copy)]
    DevComm {
        rank: u32,
        num_ranks: u32,
        epoch: u32,
        max_inflight: u32,
        max_tensor_bytes: u64,
        slot_stride: u64,
        num_packet_slots: u32,
        packet_stride: u32,
        max_packet_message: u32,
        tracing: u32,
        records: u64,
        num_records: u64,
        num_tile_slots: u32,
        cell_bytes: u32,
        part_bytes: u64,
        packet_bytes: u64,
        local: u64,
        status: u64,
        queue: u64,
        queue_depth: u64,
        moe_slab_bytes: u64,
        moe_head_bytes: u32,
        moe_tokens: u32,
        divisor: f32,
        capacity: u32,
        active: u64,
        moe_hierarchical: u32,
        padding: u32,
        peers: [Peer; MAX_RANKS],
    }
    #[derive(Clone, Copy)]
    SubComm {
        dev_comm: DevComm,
        members: [u32; MAX_RANKS],
    }
    #[derive(Clone, Copy, Default)]
    ForwardRoute {
        our_forwarder: u32,
        its_forwarder: u32,
        slabs: u64,
        signal_pad: u64,
        staging: u64,
    }
    #[derive(Clone, Copy)]
    Hosts {
        local: SubComm,
        rail: SubComm,
        forward_routes: [ForwardRoute; MAX_RANKS],
        num_rails: u64,
        count: u64,
    }
    #[derive(Clone, Copy, Default)]
    Context {
        layout: u64,
        fault: u64,
        heap_bytes: u64,
    }
    #[derive(Clone, Copy, Default)]
    LocalState {
        failed: u64,
        queue_head: u64,
        queue_tail: u64,
        trap: u64,
        padding: [u64; 9],
        context: Context,
    }
    #[derive(Clone, Copy)]
    SignalPad {
        header: [[u64; HEADER_WORDS]; 2],
        tensors: [[u64; TENSOR_WORDS]; 2],
        finished: u64,
        failed: u64,
        received: [u64; 1 + MAX_NAMED_SLOTS],
        announced: [u64; MAX_INFLIGHT + MAX_NAMED_SLOTS],
        moe: [u64; MAX_MOE_SLABS * MOE_SIGNALS],
        tile_ready: [u64; MAX_TILE_SLOTS],
        tile_consumed: [u64; MAX_TILE_SLOTS],
        split_sizes: [[u64; SPLIT_WORDS]; 2],
        overwritten: [u64; MAX_NAMED_SLOTS],
    }
    #[derive(Clone, Copy, Default)]
    ChannelState {
        lock: u64,
        sequence: u64,
        tiles: u64,
        turn: u64,
        exited: u64,
        fused: u64,
        padding: [u64; 2],
        bytes: u64,
        from: u64,
        to: u64,
        taken: u64,
        receiving: u64,
        rest: [u64; 3],
    }
    #[derive(Clone, Copy, Debug, Default)]
    Record {
        number: u64,
        call: u64,
        began: u64,
        ready: u64,
        ended: u64,
        size: u64,
        detail: u64,
        what: u32,
        grid: u32,
    }
    Progress {
        sequence: AtomicU64,
        turn: AtomicU64,
        halted: AtomicU64,
        sent_bytes: AtomicU64,
        asked_bytes: AtomicU64,
    }
    Trap {
        grace_ns: AtomicU64,
        since_ns: AtomicU64,
        requested: AtomicU64,
        logged: AtomicU64,
    }
    Doorbell {
        rings: AtomicU32,
        sleepers: AtomicU32,
    }
    Fault {
        kind: AtomicU64,
        operation: AtomicU64,
        sequence: AtomicU64,
        peer: AtomicU64,
        ours: [AtomicU64; HEADER_WORDS],
        theirs: [AtomicU64; HEADER_WORDS],
    }
    Status {
        stop: AtomicU64,
        left: AtomicU64,
        timeout_ns: AtomicU64,
        waiting: AtomicU64,
        doorbell: Doorbell,
        fault: Fault,
    }
    Command {
        number: AtomicU64,
        peer: AtomicU32,
        region: AtomicU32,
        offset: AtomicU64,
        bytes: AtomicU64,
        signal: AtomicU64,
        value: AtomicU64,
    }
    ProxyQueue {
        tail: AtomicU64,
        doorbell: Doorbell,
        padding: [AtomicU64; 14],
    }
    #[derive(Clone, Copy, Default)]
    ChannelTicket {
        channel: u64,
        progress: u64,
        turn: u64,
        token: u64,
        index: u64,
    }
    #[derive(Clone, Copy)]
    ClockArgs {
        word: u64,
    }
    #[derive(Clone, Copy, Default)]
    Output {
        address: u64,
        bytes: u64,
    }
    #[derive(Clone, Copy)]
    CollectiveArgs {
        dev_comm: u64,
        ticket: ChannelTicket,
        header: [u64; HEADER_WORDS],
        size: u64,
        outputs: [Output; 2],
        rank: u32,
        capacity: u32,
    }
    #[derive(Clone, Copy)]
    ReducePlan {
        input: u64,
        output: u64,
        bytes: u64,
        slice_bytes: u32,
        reduction: u32,
        method: u32,
        num_tiles: u32,
        cell_bytes: u32,
        longest_slice: u32,
    }
    #[derive(Clone, Copy)]
    AllReduceArgs {
        collective: CollectiveArgs,
        plan: ReducePlan,
    }
    #[derive(Clone, Copy)]
    RegisteredArgs {
        call: AllReduceArgs,
        mappings: u64,
        input: u64,
        output: u64,
        slice_bytes: u32,
        what: u32,
    }
    #[derive(Clone, Copy)]
    NormArgs {
        collective: CollectiveArgs,
        plan: ReducePlan,
        residual: u64,
        weight: u64,
        row_bytes: u32,
        item_rows: u32,
        item_tiles: u32,
        num_items: u32,
        epsilon: f32,
        padding: u32,
    }
    #[derive(Clone, Copy)]
    ShardArgs {
        collective: CollectiveArgs,
        input: u64,
        output: u64,
        num_rows: u64,
        pitch: u64,
        most_bytes: u64,
        slice_bytes: u32,
        reduction: u32,
        method: u32,
        num_tiles: u32,
        run: u32,
        root: u32,
    }
    #[derive(Clone, Copy)]
    SplitArgs {
        shares: ShardArgs,
        cuts: [u64; MAX_RANKS + 1],
        sent_offsets: [u64; MAX_RANKS + 1],
    }
    #[derive(Clone, Copy, Default)]
    Transfer {
        ticket: ChannelTicket,
        data: u64,
        bytes: u64,
        length: u64,
        mode: u32,
        peer: u32,
        queue: u32,
        port: u32,
    }
    #[derive(Clone, Copy)]
    PipelineArgs {
        dev_comm: u64,
        send: Transfer,
        recv: Transfer,
        first: u32,
        no_deadline: u32,
    }
    #[derive(Clone, Copy, Default)]
    MoeHandle {
        handle_tags: u64,
        rank_offsets: u64,
        counts: u64,
        offsets: u64,
        bases: u64,
        starts: u64,
        padded: u64,
        firsts: u64,
        totals: u64,
        bits: u64,
        before: u64,
        slots: u64,
        rows: u64,
        origins: u64,
        forwarded_offsets: u64,
        owners: u64,
    }
    #[derive(Clone, Copy, Default)]
    MoeArgs {
        dev_comm: u64,
        ticket: ChannelTicket,
        header: [u64; HEADER_WORDS],
        handle: MoeHandle,
        rows: u64,
        ids: u64,
        weights: u64,
        placement: u64,
        scales: u64,
        sources: u64,
        counts: u64,
        offsets: u64,
        ends: u64,
        rank_offsets: u64,
        kept_ids: u64,
        load: u64,
        absent: u64,
        carried: u64,
        num_ids: u64,
        heap_offset: u64,
        scale_row_stride: u64,
        scale_column_stride: u64,
        biases: [u64; 2],
        handle_tags: [u32; 2],
        slab_index: u32,
        mode: u32,
        num_tokens: u32,
        num_experts: u32,
        experts_per_rank: u32,
        top_k: u32,
        alignment: u32,
        hidden: u32,
        room: u32,
        data_bytes: u32,
        record_bytes: u32,
        row_offset: u32,
        num_scales: u32,
        scale_bytes: u32,
        id_bytes: u32,
        max_forwarded: u32,
        max_arrivals: u32,
        element_bytes: u32,
    }
}

/// A type of plain numbers without padding, which can be copied to a device as bytes.
///
/// # Safety
/// Every byte of the type is initialised, and it has no interior mutability.
pub unsafe trait Plain: Copy {
    fn as_bytes(&self) -> &[u8] {
        // SAFETY: the trait's contract.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

/// A type made of atomics, which can be read in memory that others write.
///
/// # Safety
/// All of the type is atomic integers.
pub unsafe trait Atomic: Sync {}

macro_rules! mark {
    ($marker:ident: $($type:ty),*) => {$(
        // SAFETY: see the fields above; `structs!` asserts that there is no padding.
        unsafe impl $marker for $type {}
    )*};
}

mark!(Plain: u8, u64, Record, DevComm, SignalPad, ChannelState, ClockArgs, CollectiveArgs, AllReduceArgs, PipelineArgs, MoeArgs);
mark!(Plain: RegisteredArgs, NormArgs, ShardArgs, SplitArgs, Hosts, LocalState);
mark!(Atomic: Progress, Trap, Status, Command, ProxyQueue, AtomicU64);
