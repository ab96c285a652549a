// The packets of small pipeline messages to mapped peers, as in NCCL's LL protocol. Data arrives
// with its own flag, so it needs no fence and no separate signal, but takes twice the bytes.
//
// A packet is 8 bytes, stored atomically: 4 of data under a flag, which is the operation's sequence
// number. Readers clear nothing, so a recovery finds the message whole. A flag comes round again
// after 2^31 operations, and long before that its writer has scrubbed (zeroed) it.
#pragma once

#include "elastic_buffer/detail/one_sided.h"

namespace ebuf {

// Packets travel in pairs, with 8 bytes of payload.
struct Pair {
  u64 low;
  u64 high;

  EBUF_FN static Pair of(u64 flag, u64 payload) {
    return {flag | static_cast<u32>(payload), flag | payload >> 32};
  }
  EBUF_FN void store(u64 address) const { store_flags(at<u64>(address), low, high); }
  EBUF_FN void load(u64 address) { load_flags(at<u64>(address), low, high); }
  // 0 if both packets have the flag.
  EBUF_FN u32 lacks(u64 flag) const { return ((low ^ flag) | (high ^ flag)) >> 32; }
  EBUF_FN u64 payload() const { return static_cast<u32>(low) | high << 32; }
};

// A lap is one use of an area of packets. In each lap that is due, the writer calls `scrub` while
// nobody reads the area, which zeroes the next 32 pairs. `bytes` is a power of two.
constexpr u32 kScrubPeriod = 64;
EBUF_FN bool is_scrub_due(u64 lap) { return lap % kScrubPeriod == kScrubPeriod - 1; }

EBUF_COLD void scrub(Coop coop, u64 area, u32 bytes, u64 lap) {
  constexpr u32 kPairs = 32;
  const u32 first = static_cast<u32>(lap / kScrubPeriod) * kPairs;
  coop.each(lesser(kPairs, bytes / 16),
            [&](u32 i) { store_flags(at<u64>(area + ((first + i) * 16 & (bytes - 1))), 0, 0); });
}

// Loads up to 8 bytes from any address.
EBUF_FN u64 load_payload(u64 address, u32 bytes) {
  if (bytes == 8 && address % 8 == 0) return *at<const u64>(address);
  u64 payload = 0;
  EBUF_UNROLL for (u32 i = 0; i < 8; ++i) {
    if (i < bytes) payload |= u64{at<const u8>(address)[i]} << 8 * i;
  }
  return payload;
}

EBUF_FN void store_payload(u64 address, u32 bytes, u64 payload) {
  if (bytes == 8 && address % 8 == 0) {
    *at<u64>(address) = payload;
    return;
  }
  EBUF_UNROLL for (u32 i = 0; i < 8; ++i) {
    if (i < bytes) at<u8>(address)[i] = static_cast<u8>(payload >> 8 * i);
  }
}

// The bytes of payload number `i` in a row of `bytes`.
EBUF_FN u32 payload_bytes(u32 i, u32 bytes) {
  return 8 * i < bytes ? lesser(8u, bytes - 8 * i) : 0;
}

// The loads that one thread keeps in flight.
constexpr u32 kPairsInFlight = 8;

// Calls `f(k)` for each k below both `kMaxCount` and `count`.
template <u32 kMaxCount = kPairsInFlight, class F>
EBUF_FN void each_below(u32 count, F f) {
  EBUF_UNROLL for (u32 k = 0; k < kMaxCount; ++k) {
    if (k < count) f(k);
  }
}

// Packs the payloads from number `first` on, of which the last may be short and any may be
// misaligned.
EBUF_COLD void pack_ragged(Coop coop, u64 flag, u64 to, u64 from, u32 first, u32 bytes) {
  coop.each((bytes + 7) / 8 - first, [&](u32 step) {
    const u32 i = first + step;
    Pair::of(flag, load_payload(from + 8 * i, payload_bytes(i, bytes))).store(to + 16 * i);
  });
}

EBUF_COLD bool unpack_ragged(Coop coop, OpContext op, u32 peer, u64 to, u64 from, u32 first,
                             u32 bytes) {
  return coop.all((bytes + 7) / 8 - first, [&](u32 step) {
    const u32 i = first + step;
    Pair pair;
    const bool arrived = wait(op, peer, [&] {
      pair.load(from + 16 * i);
      return !pair.lacks(packet_flag(op.sequence));
    });
    if (arrived) store_payload(to + 8 * i, payload_bytes(i, bytes), pair.payload());
    return arrived;
  });
}

// Spreads `whole` payloads over a coop. `f(first, count)` gets up to `kMaxCount` of a thread's, a
// coop's width apart.
template <u32 kMaxCount, class F>
EBUF_FN bool each_batch(Coop coop, u32 whole, F f) {
  return coop.all(kCoopThreads, [&](u32 thread) {
    EBUF_LOOP for (u32 first = thread; first < whole; first += kMaxCount * kCoopThreads) {
      if (!f(first, (whole - first + kCoopThreads - 1) / kCoopThreads)) return false;
    }
    return true;
  });
}

// Coop-wide: writes `bytes` from `from` as packets at `to`.
EBUF_FN void pack(Coop coop, const OpContext& op, u64 to, u64 from, u32 bytes) {
  constexpr u32 kMaxCount = 2 * kPairsInFlight;
  const u32 whole = from % 8 == 0 ? bytes / 8 : 0;
  const u64 flag = packet_flag(op.sequence);
  each_batch<kMaxCount>(coop, whole, [&](u32 first, u32 count) {
    const u64* source = at<const u64>(from) + first;
    const u64 target = to + 16 * first;
    u64 payloads[kMaxCount] = {};
    each_below<kMaxCount>(count, [&](u32 k) { payloads[k] = source[k * kCoopThreads]; });
    each_below<kMaxCount>(
        count, [&](u32 k) { Pair::of(flag, payloads[k]).store(target + 16 * k * kCoopThreads); });
    return true;
  });
  if (EBUF_RARELY(8 * whole < bytes)) pack_ragged(coop, flag, to, from, whole, bytes);
}

// Coop-wide: waits for the packets that `peer` has packed at `from`, and writes their bytes to
// `to`.
EBUF_FN bool unpack(Coop coop, const OpContext& op, u32 peer, u64 to, u64 from, u32 bytes) {
  const u32 whole = to % 8 == 0 ? bytes / 8 : 0;
  const u64 flag = packet_flag(op.sequence);
  const bool ok = each_batch<kPairsInFlight>(coop, whole, [&](u32 first, u32 count) {
    const u64 source = from + 16 * first;
    u64* target = at<u64>(to) + first;
    Pair pairs[kPairsInFlight];
    const bool arrived = wait(op, peer, [&] {
      u32 lacking = 0;
      // A short batch repeats its last load, since loads under a condition wait for each other.
      each_below(kPairsInFlight,
                 [&](u32 k) { pairs[k].load(source + 16 * kCoopThreads * lesser(k, count - 1)); });
      each_below(kPairsInFlight, [&](u32 k) { lacking |= pairs[k].lacks(flag); });
      return lacking == 0;
    });
    if (arrived) each_below(count, [&](u32 k) { target[k * kCoopThreads] = pairs[k].payload(); });
    return arrived;
  });
  return EBUF_RARELY(8 * whole < bytes)
             ? ok && unpack_ragged(coop, op, peer, to, from, whole, bytes)
             : ok;
}

}  // namespace ebuf
