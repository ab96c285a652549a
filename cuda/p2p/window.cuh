// One chunk's way through a *window*: the ring of slots that a sender has in a receiver's memory.
//
// A message is cut into chunks, whose size follows from its length. A channel's chunks are numbered
// across messages, modulo 2^32, and each uses the slot of its number modulo the ring's size. The
// sender waits until the slot's last chunk is `emptied`, fills the slot, and announces the whole
// message's length in `filled`. The receiver waits for that, copies the chunk out and marks it as
// `emptied`. A small message between mapped peers goes as packets instead, which need no fence.
#pragma once

#include "prims/packets.h"

namespace ebuf {

class Chunk {
 public:
  EBUF_FN Chunk(const DevComm& dev_comm, const Window& window, u32 peer, u32 number)
      : dev_comm_(dev_comm),
        window_(window),
        peer_(peer),
        number_(number),
        slot_(number & (window.num_slots - 1)) {}

  // One thread. It needs no acquire, since stores cannot pass the poll that they depend on.
  EBUF_FN bool is_slot_free() const {
    return read_word(dev_comm_, peer_, EBUF_SIGNAL(chunk_emptied, slot_)) == number_ - slot_;
  }

  // One thread: the length of the message of which this chunk has arrived, or kNone. The acquire
  // pairs with the release in `send`. It empties L1, and packets do not need it.
  EBUF_FN u64 arrived_length(bool acquires) const {
    const u64 filled = EBUF_SIGNAL(chunk_filled, slot_);
    const u64 word =
        acquires ? read_signal(dev_comm_, peer_, filled) : read_word(dev_comm_, peer_, filled);
    return announces(word, lap()) ? announced_bytes(word, lap()) : kNone;
  }

  // Coop-wide, once the slot is free: sends the message's chunk number `index`.
  EBUF_FN bool send(Coop coop, const OpContext& op, const BatchMessage& message, u32 index) const {
    const BatchMessage part = part_of(message, index);
    const u64 filled = EBUF_SIGNAL(chunk_filled, slot_), word = announcement(lap(), message.bytes);
    const u64 packets = outbox(dev_comm_, peer_, kCollectives, packets_offset());
    if (EBUF_RARELY(is_scrub_due(lap()) && window_.packet_chunk_bytes)) {
      scrub(coop, packets, 2 * window_.packet_chunk_bytes, lap());
      release_next_flags();  // ahead of the packets that other threads write there next
    }
    if (!goes_as_packets(window_, message.bytes)) {
      return put_signal(coop, op, peer_, {kCollectives, slot_offset(), part.bytes}, part.data,
                        filled, word);
    }
    coop.first([&] { store_flag(at<u64>(outbox(dev_comm_, peer_, kControl, filled)), word); });
    pack(coop, flagged(op), packets, part.data, part.bytes);
    ring_doorbell(dev_comm_.peers[peer_].doorbell);
    return true;
  }

  // Coop-wide, once the chunk has arrived: receives it as the message's chunk number `index`.
  EBUF_FN bool receive(Coop coop, const OpContext& op, const BatchMessage& message,
                       u32 index) const {
    const BatchMessage part = part_of(message, index);
    const u64 window = inbox(dev_comm_, peer_, kCollectives, 0);
    if (!goes_as_packets(window_, message.bytes)) {
      copy(coop, part.data, window + slot_offset(), part.bytes);
    } else if (!unpack(coop, flagged(op), peer_, part.data, window + packets_offset(),
                       part.bytes)) {
      return false;
    }
    // This needs no fence: each load has returned, since its value was stored.
    return coop.one([&] {
      const u32 next_lap = number_ - slot_ + window_.num_slots;
      const bool sent = put_word(op, peer_, EBUF_SIGNAL(chunk_emptied, slot_), next_lap);
      ring_doorbell(dev_comm_.peers[peer_].doorbell);
      return sent;
    });
  }

 private:
  EBUF_FN BatchMessage part_of(const BatchMessage& message, u32 index) const {
    const u32 size = chunk_bytes(window_, message.bytes);
    const u64 begin = u64{index} * size;
    return {message.data + begin, clip(begin, size, message.bytes)};
  }

  // An announcement has 15 bits of the lap. Other slots may be many laps ahead of a slow one, but a
  // coop is left waiting for it in each, and a kernel has fewer coops than that.
  EBUF_FN u32 lap() const { return number_ >> count_bits(window_.num_slots - 1); }

  // Packets take their flag from the operation's sequence number.
  EBUF_FN OpContext flagged(OpContext op) const {
    op.sequence = number_;
    return op;
  }

  // The window follows the cells in the sender's part of the collectives region.
  EBUF_FN u64 start() const { return u64{dev_comm_.num_tile_slots} * dev_comm_.cell_bytes; }
  EBUF_FN u64 slot_offset() const { return start() + slot_ * window_.slot_bytes; }
  EBUF_FN u64 packets_offset() const {
    return start() + window_.num_slots * window_.slot_bytes +
           slot_ * 2 * window_.packet_chunk_bytes;
  }

  const DevComm& dev_comm_;
  const Window& window_;
  u32 peer_;
  u32 number_;
  u32 slot_;
};

}  // namespace ebuf
