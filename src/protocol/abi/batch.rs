//! The arguments and the bit fields of a batch of messages. `cuda/p2p/batch.cuh` has the protocol.

use bytemuck::{Pod, Zeroable};

use super::args::ChannelTicket;
use super::constants::*;
use super::words::at_most;

/// The shape of each pair's window: a ring of slots for chunks, and then a ring of their packets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Window {
    /// A power of two, and 0 in a buffer without windows.
    pub num_slots: u32,
    pub slot_bytes: u32,
    /// The shortest chunk that is worth its signals, and what longer ones are multiples of.
    pub min_chunk_bytes: u32,
    /// The bytes of a chunk that goes as packets: a power of two, or 0 if none does.
    pub packet_chunk_bytes: u32,
    /// The largest message that goes as packets.
    pub max_packet_message: u32,
    pub padding: u32,
}

/// What the kernels of both sizes of batch take.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct BatchHeader {
    pub dev_comm: u64,
    /// The ticket of the window channel number 0, whether or not the batch uses it. The states of
    /// the others follow, a cache line each.
    pub ticket: ChannelTicket,
    pub window: Window,
    pub num_channels: u16,
    pub num_messages: u16,
    /// Whether receives may wait past the timeout.
    pub no_deadline: u8,
    pub has_coop_for_each_chunk: u8,
    /// This launch only waits until the batch can begin, and another one then runs it.
    pub only_waits: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct BatchMessage {
    pub data: u64,
    pub bytes: u64,
}

/// A batch's messages are sorted by channel, and each channel is a `batch_channel`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BatchArgs {
    pub header: BatchHeader,
    pub channels: [u64; MAX_BATCH_CHANNELS],
    pub messages: [BatchMessage; MAX_BATCH_MESSAGES],
}

/// `BatchArgs` for a few messages, since a launch takes longer the more bytes it has.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShortBatchArgs {
    pub header: BatchHeader,
    pub channels: [u64; SHORT_BATCH],
    pub messages: [BatchMessage; SHORT_BATCH],
}

/// A window channel's number. The sends to a rank come before the receives from it.
pub const fn window_channel(peer: u32, receives: bool) -> u32 {
    2 * peer + receives as u32
}

/// One channel of a batch: the call's eager turn there, the `window_channel`, and the index of its
/// first message.
pub const fn batch_channel(turn: u64, number: u32, first_message: u32) -> u64 {
    (turn << 19) | (number << 8) as u64 | first_message as u64
}

pub const fn batch_channel_turn(word: u64) -> u64 {
    word >> 19
}

pub const fn batch_channel_number(word: u64) -> u32 {
    (word >> 8) as u32 % (2 * MAX_RANKS as u32)
}

pub const fn batch_channel_first_message(word: u64) -> u32 {
    word as u8 as u32
}

/// A window channel's `ChannelState::lock` while no call runs: the chunks so far, and the `seq_tag`
/// of the messages so far. A running call has its token in the low `WINDOW_TOKEN_BITS`.
pub const fn free_window_lock(chunks: u32, sequence: u64) -> u64 {
    ((chunks as u64) << 32) | ((sequence & 0xff) << WINDOW_TOKEN_BITS)
}

pub const fn window_lock_chunks(lock: u64) -> u32 {
    (lock >> 32) as u32
}

pub const fn goes_as_packets(window: &Window, bytes: u64) -> bool {
    (window.max_packet_message != 0) & (bytes <= window.max_packet_message as u64)
}

/// The bytes of each chunk of a message of `bytes`. Unless it goes as packets, they are few enough
/// for the message to occupy half of the slots, and so many coops.
pub const fn chunk_bytes(window: &Window, bytes: u64) -> u32 {
    if goes_as_packets(window, bytes) {
        window.packet_chunk_bytes
    } else {
        at_most(
            (bytes / (window.num_slots as u64 / 2 * window.min_chunk_bytes as u64) + 1)
                * window.min_chunk_bytes as u64,
            window.slot_bytes,
        )
    }
}

/// An empty message has one chunk, which carries its length. Packets get a 32-bit division.
pub const fn count_chunks(window: &Window, bytes: u64) -> u64 {
    if bytes == 0 {
        1
    } else if goes_as_packets(window, bytes) {
        ((bytes - 1) as u32 / window.packet_chunk_bytes + 1) as u64
    } else {
        (bytes - 1) / chunk_bytes(window, bytes) as u64 + 1
    }
}
