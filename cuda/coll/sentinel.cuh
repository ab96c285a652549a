// The collectives' packets, for mapped peers. They need no fence and no separate signal, and carry
// only data.
//
// A packet is a word of 8 bytes, stored atomically: the data XOR a sentinel. A bank is all zeros
// between operations, so a word that is not 0 has arrived, and its reader clears it again. Data
// that equals the sentinel would never seem to arrive. Its writer sets the word's *escape* instead,
// a byte that lies behind the two banks, and a reader that has waited for a while looks there.
//
// Every word that is sent is read, or else the epoch ends. An offset is within every rank's part.
#pragma once

#include "elastic_buffer/detail/one_sided.h"

namespace ebuf {

// The sentinel holds a NaN in every floating-point type, so models never send it. Its 32-bit words
// have their low halves clear, so every other bf16 needs no XOR.
constexpr u64 kSentinel = 0xfff500007fc30000;

// The offset of the escape of the word at `offset`.
EBUF_FN u32 escape_offset(const DevComm& dev_comm, u32 offset) {
  return 2 * static_cast<u32>(dev_comm.packet_bytes) + offset / 8;
}

// One thread, after sending the peer a word of 0: sets that word's escape.
EBUF_COLD void send_escape(const DevComm* dev_comm, u32 peer, u32 offset) {
  store_byte(at<u8>(outbox(*dev_comm, peer, kPackets, escape_offset(*dev_comm, offset))), 1);
}

template <u32 kWords>
struct alignas(8 * kWords) Words {
  u64 words[kWords];

  // Turns data into packets, and back.
  EBUF_FN Words flipped() const {
    Words other;
    EBUF_UNROLL for (u32 w = 0; w < kWords; ++w) other.words[w] = words[w] ^ kSentinel;
    return other;
  }
  EBUF_FN bool has_zero() const { return !words[0] | !words[kWords - 1]; }
  EBUF_FN void store_if(bool wanted, u64 address) const {
    if constexpr (kWords == 1) {
      store_flag_if(wanted, at<u64>(address), words[0]);
    } else {
      store_flags_if(wanted, at<u64>(address), words[0], words[1]);
    }
  }
  EBUF_FN void load_if(bool wanted, u64 address) {
    if constexpr (kWords == 1) {
      load_flag_if(wanted, at<u64>(address), words[0]);
    } else {
      load_flags_if(wanted, at<u64>(address), words[0], words[1]);
    }
  }
};

// How a thread's words lie at each peer: `kLines` runs of `kWords`, with a coop's runs side by
// side. A mask of such words has a bit for each, rank after rank.
template <u32 kWords, u32 kLines>
struct WordLayout {
  static constexpr u32 kEach = kWords * kLines;
  static constexpr u32 kLineBytes = kCoopThreads * 8 * kWords;

  // The mask of the words that are 0 in a run of rank number `k`.
  EBUF_FN static u32 zeros_of(const Words<kWords>& run, u32 k, u32 line) {
    u32 zeros = 0;
    EBUF_UNROLL for (u32 w = 0; w < kWords; ++w) zeros |= u32{!run.words[w]} << w;
    return zeros << (k * kEach + line * kWords);
  }

  // Sets the escapes of the mask `words`, whose ranks count from this rank.
  EBUF_COLD static void send_escapes(const DevComm* dev_comm, u32 offset, u32 words) {
    each_word(offset, words, [&](u32 step, u32 word) {
      return send_escape(dev_comm, rank_after(*dev_comm, step), word), true;
    });
  }

  // If every word of the mask `words` has its escape set, this clears those and is true. The mask's
  // ranks count from `first`.
  EBUF_COLD static bool take_escapes(const DevComm* dev_comm, u32 first, u32 offset, u32 words) {
    const auto escape = [&](u32 k, u32 word) {
      return at<u8>(inbox(*dev_comm, first + k, kPackets, escape_offset(*dev_comm, word)));
    };
    const auto is_set = [&](u32 k, u32 word) { return load_byte(escape(k, word)) != 0; };
    const auto clear = [&](u32 k, u32 word) { return store_byte(escape(k, word), 0), true; };
    return each_word(offset, words, is_set) && each_word(offset, words, clear);
  }

 private:
  // Calls `f(k, offset)` for each word, while that succeeds.
  template <class F>
  EBUF_FN static bool each_word(u32 offset, u32 words, F f) {
    EBUF_LOOP for (u32 i = 0; words >> i; ++i) {
      const u32 word = offset + i % kEach / kWords * kLineBytes + i % kWords * 8;
      if (words >> i & 1 && !f(i / kEach, word)) return false;
    }
    return true;
  }
};

// One thread's packets from `kRanks` consecutive ranks. Preset `packets`, call `receive`, use them,
// and call `clear`.
template <u32 kRanks, u32 kWords = 1, u32 kLines = 1>
class Arrivals {
  using Layout = WordLayout<kWords, kLines>;
  static_assert(kRanks * Layout::kEach < 32);

 public:
  // A packet that is not awaited keeps the value that the caller has put here, which must not be 0.
  Words<kWords> packets[kRanks][kLines];

  // `address` is that of the packets in the part of rank `first`.
  EBUF_FN Arrivals(u32 first, u64 address, u32 part_bytes)
      : first_(first), address_(address), part_bytes_(part_bytes) {}

  // Waits for the packets for which `awaited(k, line)` holds. `offset` is where they are in a part.
  template <class Awaited>
  EBUF_FN bool receive(const OpContext& op, u32 offset, Awaited awaited) {
    const auto arrived = [&] {
      bool is_incomplete = false;
      each([&](u32 k, u32 line) {
        packets[k][line].load_if(awaited(k, line), address_of(k, line));
      });
      each([&](u32 k, u32 line) { is_incomplete |= packets[k][line].has_zero(); });
      return !is_incomplete;
    };
    const auto missing = [&] {
      u32 bits = 0;
      each([&](u32 k, u32 line) {
        bits |= awaited(k, line) ? Layout::zeros_of(packets[k][line], k, line) : 0;
      });
      return bits;
    };
    u32 polls = 0;
    return wait_for_peers(
        op,
        [&] {
          return arrived() || (EBUF_RARELY(++polls % kEscapePeriod == 0) &&
                               Layout::take_escapes(op.dev_comm, first_, offset, missing()));
        },
        [&] {
          const u32 bits = missing();
          return bits ? first_ + count_bits((bits & -bits) - 1) / Layout::kEach : op.dev_comm->rank;
        });
  }

  // Zeroes the packets in the bank, for the operation after the next.
  template <class Awaited>
  EBUF_FN void clear(Awaited awaited) const {
    each([&](u32 k, u32 line) { Words<kWords>{}.store_if(awaited(k, line), address_of(k, line)); });
  }

  template <class F>
  EBUF_FN static void each(F f) {
    EBUF_UNROLL for (u32 k = 0; k < kRanks; ++k) {
      EBUF_UNROLL for (u32 line = 0; line < kLines; ++line) f(k, line);
    }
  }

 private:
  // A thread that sleeps between its polls looks for escapes in each.
  static constexpr u32 kEscapePeriod = kSleeps ? 1 : 32;

  EBUF_FN u64 address_of(u32 k, u32 line) const {
    return address_ + (k * part_bytes_ + line * Layout::kLineBytes);
  }

  u32 first_;
  u64 address_;
  u32 part_bytes_;
};

}  // namespace ebuf
