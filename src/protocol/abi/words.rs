//! The bit fields and the address arithmetic that both Rust and the kernels need.

use super::constants::*;

pub const fn at_most(value: u64, limit: u32) -> u32 {
    if value < limit as u64 { value as u32 } else { limit }
}

/// The entry for a `position` in a ring whose `depth` is a power of two.
pub const fn ring_index(position: u64, depth: u64) -> u64 {
    position & (depth - 1)
}

/// The low byte of a sequence number. Each word of a channel's state carries it, so a kernel can
/// tell that it has read the words while another call was changing them.
pub const fn seq_tag(sequence: u64) -> u64 {
    sequence & 0xff
}

/// The collectives' `ChannelState::lock` while no call runs. Any other channel's is the `seq_tag`.
pub const fn free_collective_lock(sequence: u64) -> u64 {
    seq_tag(sequence) << 32
}

/// `ChannelState::tiles`: the count of tiles, over the `seq_tag`.
pub const fn tiles_word(tiles: u64, sequence: u64) -> u64 {
    (tiles << 8) | seq_tag(sequence)
}

pub const fn tiles_of(word: u64) -> u64 {
    word >> 8
}

/// The operation's code, from the first word of a header.
pub const fn header_operation(first_word: u64) -> u8 {
    first_word as u8
}

/// What a kernel that reduces any type is to do: one of the reductions, on one of the `TYPE_`s.
pub const fn general_reduction(operation: u32, element_type: u32) -> u32 {
    (element_type << 8) | operation
}

pub const fn reduction_operation(word: u32) -> u32 {
    word & 0xff
}

pub const fn reduction_type(word: u32) -> u32 {
    (word >> 8) & 0xff
}

/// The bytes of a peer's part of the packets region: two banks, and an escape byte for each word.
pub const fn packet_part_bytes(bank_bytes: u32) -> u32 {
    2 * (bank_bytes + bank_bytes / 8)
}

/// The bytes of a slice in a hierarchical all-reduce. Half of a cell holds a slice for each host.
pub const fn hierarchical_slice_bytes(longest_slice: u32, cell_bytes: u32, num_hosts: u32) -> u32 {
    at_most(longest_slice as u64, cell_bytes / 32 / num_hosts * 16)
}

/// The last bucket of `cuda/moe/routing.cuh`, which has the tokens with an expert on an inactive
/// rank. Before it come the ranks, the physical experts and, if `hierarchical`, the forwarders.
pub const fn absent_bucket(num_ranks: u32, num_physical_experts: u32, hierarchical: bool) -> u32 {
    num_physical_experts + (if hierarchical { 2 } else { 1 }) * num_ranks
}

/// The bytes of the index with which a slab's head ends: a word for each token.
pub const fn slab_index_bytes(max_tokens: u32) -> u64 {
    4 * max_tokens as u64
}

/// `Command::offset` for the MoE's pools: where the bytes go there, and where they are here. Both are
/// multiples of 128.
pub const fn pool_offsets(to: u64, from: u64) -> u64 {
    ((to / 128) << 32) | (from / 128)
}

pub const fn pool_target(word: u64) -> u64 {
    (word >> 32) * 128
}

pub const fn pool_source(word: u64) -> u64 {
    word as u32 as u64 * 128
}

/// A registered tensor's location: its allocation's number, over its offset in that allocation.
pub const fn registered_location(number: u64, offset: u64) -> u64 {
    (number << 48) | offset
}

pub const fn registration_of(location: u64) -> u64 {
    location >> 48
}

/// The index of a rank's allocation in `Registered::mappings`.
pub const fn mapping_index(rank: u32, registration: u64) -> u64 {
    (rank * NUM_MAPPINGS as u32) as u64 + registration
}

pub const fn offset_in_registration(location: u64) -> u64 {
    location % (1_u64 << 48)
}

/// The word by which a sender announces a message: a tag of its sequence number, over its length.
pub const fn announcement(sequence: u64, bytes: u64) -> u64 {
    (sequence << 48) | (1_u64 << 63) | bytes
}

/// The length in an announcement. It is 2^48 or more if the word announces another message.
pub const fn announced_bytes(word: u64, sequence: u64) -> u64 {
    word ^ announcement(sequence, 0)
}

pub const fn announces(word: u64, sequence: u64) -> bool {
    (announced_bytes(word, sequence) >> 48) == 0
}

/// `Progress::wake` once so many messages have been sent.
pub const fn wake_word(sent: u64) -> u64 {
    sent << 32
}

/// Whether a `Progress::wake` counts the message `sequence` as sent.
pub const fn has_woken_for(word: u64, sequence: u64) -> bool {
    (word >> 32) as u32 != sequence as u32
}

/// Where in `SignalPad::announced` a message is announced. The FIFO's announcements go round all
/// `MAX_INFLIGHT` words, so none stays long enough for its tag to recur.
pub const fn announcement_index(queue: u32, sequence: u64) -> u64 {
    if queue != 0 {
        (MAX_INFLIGHT as u32 + queue - 1) as u64
    } else {
        sequence % MAX_INFLIGHT as u64
    }
}

/// A message's slot in its sender's part of the pipeline region. Named slots follow the FIFO's.
pub const fn message_slot(queue: u32, sequence: u64, max_inflight: u32) -> u32 {
    if queue != 0 { max_inflight + queue - 1 } else { (sequence % max_inflight as u64) as u32 }
}

/// Where a message that goes as packets lies in its sender's part of the message packets.
pub const fn packet_slot_offset(sequence: u64, num_slots: u32, stride: u32) -> u64 {
    (sequence & (num_slots - 1) as u64) * stride as u64
}

/// The flag in the high half of each packet of a message. The low half has 4 bytes of its data.
pub const fn packet_flag(sequence: u64) -> u64 {
    (sequence << 32) | (1_u64 << 63)
}

/// `Status::waiting`: the operation that is waiting, and for which peer.
pub const fn long_wait_word(sequence: u64, peer: u32, operation: u8) -> u64 {
    (sequence << 18) | (peer << 8) as u64 | operation as u64
}

pub const fn long_wait_sequence(word: u64) -> u64 {
    word >> 18
}

pub const fn long_wait_peer(word: u64) -> u32 {
    (word >> 8) as u32 % MAX_RANKS as u32
}

pub const fn long_wait_operation(word: u64) -> u8 {
    word as u8
}

/// `Record::call`.
pub const fn record_call(token: u64, in_graph: bool) -> u64 {
    2 * token + in_graph as u64
}

pub const fn record_token(call: u64) -> u64 {
    call / 2
}

pub const fn record_is_in_graph(call: u64) -> bool {
    (call & 1) == 1
}

/// `Record::grid`.
pub const fn record_grid(blocks: u32, threads: u32) -> u32 {
    (blocks << 16) | threads
}

pub const fn record_blocks(grid: u32) -> u32 {
    grid >> 16
}

pub const fn record_threads(grid: u32) -> u32 {
    grid & 0xffff
}

/// `Record::size` of a dispatch or a combine: its rows, of which `link_rows` went to other ranks.
pub const fn moe_record_size(rows: u32, link_rows: u32) -> u64 {
    ((link_rows as u64) << 32) | rows as u64
}

pub const fn moe_record_rows(size: u64) -> u32 {
    size as u32
}

pub const fn moe_record_link_rows(size: u64) -> u32 {
    (size >> 32) as u32
}
