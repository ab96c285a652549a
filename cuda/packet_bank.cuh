// A thread's use of the collectives' flagged packets. An offset is within every rank's part.
#pragma once

#include "collective.cuh"

namespace ebuf {

// With a `kRanks` of 0 it does anything. Otherwise its user does only what models run, in a third
// of the instructions: full, aligned tiles, and sums, over that many ranks.
template <u32 kRanks>
class PacketBank {
 public:
  static constexpr bool kWhole = kRanks != 0;
  static constexpr u32 kGroup = kWhole ? kRanks : kPairsInFlight;  // ranks polled together

  EBUF_FN explicit PacketBank(const Scope& scope) : scope_(scope), table_(*scope.table) {}

  EBUF_FN u32 rank() const { return table_.rank; }
  EBUF_FN u32 num_ranks() const { return kWhole ? kRanks : table_.num_ranks; }
  // A rank's number in the job, and the reverse.
  EBUF_FN u32 number(u32 peer) const { return kWhole ? peer : table_.peers[peer].number; }
  EBUF_FN u32 place_of(u32 number) const {
    const u64 before = table_.active & ((u64{1} << number) - 1);
    return count_bits(before) + count_bits(before >> 32);
  }
  // Where this operation's bank begins.
  EBUF_FN u32 start() const { return scope_.sequence % 2 * static_cast<u32>(table_.packet_bytes); }

  // Payload `i` of a row of `bytes`, which is at `address`.
  EBUF_FN static u64 load(u64 address, u32 i, u32 bytes) {
    return kWhole ? *at<const u64>(address) : load_payload(address, payload_bytes(i, bytes));
  }

  EBUF_FN static void store(u64 address, u32 i, u32 bytes, u64 payload) {
    if (!kWhole) return store_payload(address, payload_bytes(i, bytes), payload);
    *at<u64>(address) = payload;
  }

  EBUF_FN void send(u32 peer, u32 offset, u64 payload) const {
    Pair::of(packet_flag(scope_), payload).store(outbox(table_, peer, kPackets, offset));
  }

  EBUF_FN void send_to_all(u32 offset, u64 payload) const {
    each_group(0, num_ranks(), [&](u32 first, u32 count) {
      u64 outboxes[kGroup] = {};
      each_below<kGroup>(count, [&](u32 k) {
        const u32 peer = kWhole ? (rank() + first + k) % kGroup : staggered(table_, first + k);
        outboxes[k] = outbox(table_, peer, kPackets, offset);
      });
      each_below<kGroup>(count, [&](u32 k) {
        if (first + k) Pair::of(packet_flag(scope_), payload).store(outboxes[k]);
      });
      return true;
    });
  }

  // Sends `payload(peer)` to each other rank from `begin` to before `end`.
  template <class F>
  EBUF_FN void scatter(u32 begin, u32 end, u32 offset, F payload) const {
    each_group(begin, end, [&](u32 first, u32 count) {
      u64 payloads[kGroup] = {};
      each_below<kGroup>(count, [&](u32 k) { payloads[k] = payload(first + k); });
      each_below<kGroup>(count, [&](u32 k) {
        if (first + k != rank()) send(first + k, offset, payloads[k]);
      });
      return true;
    });
  }

  // Waits for each other rank from `begin` to before `end`, and calls `f(peer, payload)`.
  template <class F>
  EBUF_FN bool collect(u32 begin, u32 end, u32 offset, F f) const {
    return each_group(begin, end, [&](u32 first, u32 count) {
      Pair pairs[kGroup];
      each_below<kGroup>(kGroup, [&](u32 k) { pairs[k] = Pair::of(packet_flag(scope_), 0); });
      if (!gather_pairs(scope_, first, count, offset, pairs)) return false;
      each_below<kGroup>(count, [&](u32 k) {
        if (first + k != rank()) f(first + k, pairs[k].payload());
      });
      return true;
    });
  }

  // Waits for all peers, and reduces their payloads and ours into `payload`.
  template <class T>
  EBUF_FN bool reduce(u32 offset, u32 reduction, u64& payload) const {
    const Pair own = Pair::of(packet_flag(scope_), payload);
    Accumulator<T, u64> sum{};
    Average<T, u64> average;
    const bool is_average = !kWhole && reduction == kAvg;
    const bool ok = each_group(0, num_ranks(), [&](u32 first, u32 count) {
      Pair pairs[kGroup];
      each_below<kGroup>(kGroup, [&](u32 k) { pairs[k] = own; });
      if (!gather_pairs(scope_, first, count, offset, pairs)) return false;
      with_combiner(kWhole ? kSum : reduction, [&](auto how) {
        each_below<kGroup>(count, [&](u32 k) {
          sum.template add<decltype(how)::value>(pairs[k].payload(), k == 0 && first == 0);
        });
      });
      if (is_average) each_below<kGroup>(count, [&](u32 k) { average.add(pairs[k].payload()); });
      return true;
    });
    if (is_average) average.divide(sum, table_.divisor);
    payload = sum.finish();
    return ok;
  }

  EBUF_FN void wake(Team team) const {
    if (kSleeps) team.each(table_.num_ranks, [&](u32 peer) { ring(table_.peers[peer].doorbell); });
  }

 private:
  // Calls `f(first, count)` for each group of ranks that is polled together, while it succeeds.
  template <class F>
  EBUF_FN static bool each_group(u32 begin, u32 end, F f) {
    EBUF_LOOP for (u32 first = begin; first < end; first += kGroup) {
      if (!f(first, end - first)) return false;
    }
    return true;
  }

  const Scope& scope_;
  const Table& table_;
};

// Calls `usual` with the number of ranks as a constant, if the tile `is_usual` and there is code
// for that number; and else `any`.
template <class Usual, class Any>
EBUF_FN bool with_ranks(const Table& table, bool is_usual, Usual usual, Any any) {
  if (is_usual) {
    if (table.num_ranks == 8) return usual(std::integral_constant<u32, 8>{});
    if (table.num_ranks == 4) return usual(std::integral_constant<u32, 4>{});
    if (table.num_ranks == 2) return usual(std::integral_constant<u32, 2>{});
  }
  return any();
}

}  // namespace ebuf
