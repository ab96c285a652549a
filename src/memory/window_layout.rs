//! The size of the *window* through which each rank streams messages to each other rank.
//!
//! A peer's window follows its cells, in its part of the collectives region.

use super::layout::{Layout, MIN_WINDOW_BYTES, floor_power_of_two};
use crate::protocol::abi::{MAX_WINDOW_SLOTS, Window};

const SLOT_ALIGNMENT: usize = 512;
const MIN_SLOTS: usize = MIN_WINDOW_BYTES / SLOT_ALIGNMENT;
/// Each chunk costs two signals, so where those are dear a chunk has at least this.
const LARGE_CHUNK_BYTES: usize = 64 << 10;
/// More bytes for one peer are not used.
const MAX_WINDOW_BYTES: usize = 1 << 30;

impl Layout {
    /// The window's shape, which is the same for all pairs and in every epoch.
    pub fn window(&self) -> Window {
        let (sizes, tuning) = (&self.sizes, &self.sizes.tuning);
        let bytes = (sizes.windows_bytes / sizes.num_ranks).min(MAX_WINDOW_BYTES);
        if bytes == 0 {
            return Window::default();
        }
        let [stride, min_chunk] = match self.has_large_tiles() {
            false => [tuning.window_slot_bytes, tuning.min_chunk_bytes],
            true => [tuning.window_slot_bytes, tuning.min_chunk_bytes]
                .map(|bytes| bytes.max(LARGE_CHUNK_BYTES)),
        };
        let num_slots = floor_power_of_two(bytes / stride).clamp(MIN_SLOTS, MAX_WINDOW_SLOTS);
        let stride = bytes / num_slots / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        // Packets take twice their bytes, and get at most a quarter of the window.
        let has_packets = self.all_mapped && 8 * tuning.packet_chunk_bytes <= stride;
        let packet_chunk = if has_packets { tuning.packet_chunk_bytes } else { 0 };
        let slot_bytes = stride - 2 * packet_chunk;
        Window {
            num_slots: num_slots as u32,
            slot_bytes: slot_bytes as u32,
            min_chunk_bytes: min_chunk.min(slot_bytes) as u32,
            packet_chunk_bytes: packet_chunk as u32,
            max_packet_message: tuning.max_packet_message.min(num_slots / 2 * packet_chunk) as u32,
            padding: 0,
        }
    }

    pub(super) fn window_bytes(&self) -> usize {
        let window = self.window();
        window.num_slots as usize * (window.slot_bytes + 2 * window.packet_chunk_bytes) as usize
    }
}
