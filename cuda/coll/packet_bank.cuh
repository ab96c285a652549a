// Sends, receives and reduces the collectives' packets (see `sentinel.cuh`), for any ranks, lengths
// and alignments.
#pragma once

#include "coll/frame.cuh"
#include "coll/sentinel.cuh"
#include "prims/packets.h"

namespace ebuf {

// One thread's access to an operation's bank of packets. A payload is 8 bytes of data, and an
// offset is within a rank's part of the packets region.
class PacketBank {
 public:
  EBUF_FN explicit PacketBank(const OpContext& op) : op_(op), dev_comm_(*op.dev_comm) {}

  EBUF_FN u32 rank() const { return dev_comm_.rank; }
  EBUF_FN u32 num_ranks() const { return dev_comm_.num_ranks; }
  // `number` gives an active rank's rank slot, and `rank_of` is the reverse.
  EBUF_FN u32 number(u32 peer) const { return dev_comm_.peers[peer].number; }
  EBUF_FN u32 rank_of(u32 number) const { return active_before(dev_comm_, number); }
  // Where this operation's bank begins.
  EBUF_FN u32 start() const { return op_.sequence % 2 * static_cast<u32>(dev_comm_.packet_bytes); }

  // Loads payload `i` of a row of `bytes`. `address` is the payload's.
  EBUF_FN static u64 load(u64 address, u32 i, u32 bytes) {
    return load_payload(address, payload_bytes(i, bytes));
  }

  EBUF_FN static void store(u64 address, u32 i, u32 bytes, u64 payload) {
    store_payload(address, payload_bytes(i, bytes), payload);
  }

  EBUF_FN void send_to_all(u32 offset, u64 payload) const {
    EBUF_LOOP for (u32 step = 1; step < num_ranks(); ++step) {
      send(rank_after(dev_comm_, step), offset, payload);
    }
  }

  // Sends `payload(peer)` to each other rank from `begin` to before `end`.
  template <class F>
  EBUF_FN void scatter(u32 begin, u32 end, u32 offset, F payload) const {
    EBUF_LOOP for (u32 first = begin; first < end; first += kGroup) {
      u64 payloads[kGroup] = {};
      each_below<kGroup>(end - first, [&](u32 k) { payloads[k] = payload(first + k); });
      each_below<kGroup>(end - first, [&](u32 k) {
        if (first + k != rank()) send(first + k, offset, payloads[k]);
      });
    }
  }

  // Waits for each other rank from `begin` to before `end`, and calls `f(peer, payload)`.
  template <class F>
  EBUF_FN bool collect(u32 begin, u32 end, u32 offset, F f) const {
    return receive(begin, end, offset, 0, [&](u32 first, const u64(&payloads)[kGroup]) {
      each_below<kGroup>(end - first, [&](u32 k) {
        if (first + k != rank()) f(first + k, payloads[k]);
      });
    });
  }

  // Waits for all peers, and reduces their payloads and ours into `payload`.
  template <class T>
  EBUF_FN bool reduce(u32 offset, u32 reduction, u64& payload) const {
    Accumulator<T, u64> sum{};
    Average<T, u64> average;
    const bool ok =
        receive(0, num_ranks(), offset, payload, [&](u32 first, const u64(&payloads)[kGroup]) {
          const u32 count = num_ranks() - first;
          with_combiner(reduction, [&](auto how) {
            each_below<kGroup>(count, [&](u32 k) {
              sum.template add<decltype(how)::value>(payloads[k], k == 0 && first == 0);
            });
          });
          if (reduction == kAvg)
            each_below<kGroup>(count, [&](u32 k) { average.add(payloads[k]); });
        });
    if (reduction == kAvg) average.divide(sum, dev_comm_.divisor);
    payload = sum.finish();
    return ok;
  }

  // Coop-wide, after sending: wakes the peers, where waits sleep.
  EBUF_FN void wake(Coop coop) const {
    if (kSleeps)
      coop.each(dev_comm_.num_ranks,
                [&](u32 peer) { ring_doorbell(dev_comm_.peers[peer].doorbell); });
  }

 private:
  static constexpr u32 kGroup = 8;  // ranks that are polled together

  EBUF_FN void send(u32 peer, u32 offset, u64 payload) const {
    store_flag(at<u64>(outbox(dev_comm_, peer, kPackets, offset)), payload ^ kSentinel);
    if (EBUF_RARELY(payload == kSentinel)) send_escape(&dev_comm_, peer, offset);
  }

  // Calls `f(first, payloads)` for each group of ranks, with `own` for this rank's.
  template <class F>
  EBUF_FN bool receive(u32 begin, u32 end, u32 offset, u64 own, F f) const {
    EBUF_LOOP for (u32 first = begin; first < end; first += kGroup) {
      Arrivals<kGroup> arrivals(first, inbox(dev_comm_, first, kPackets, offset),
                                packet_part_bytes(dev_comm_.packet_bytes));
      const u32 others = ((1u << lesser(end - first, kGroup)) - 1) &
                         ~(rank() - first < kGroup ? 1u << (rank() - first) : 0);
      const auto awaited = [&](u32 k, u32) -> bool { return others >> k & 1; };
      arrivals.each([&](u32 k, u32) { arrivals.packets[k][0] = {own ^ kSentinel}; });
      if (!arrivals.receive(op_, offset, awaited)) return false;
      u64 payloads[kGroup];
      arrivals.each([&](u32 k, u32) { payloads[k] = arrivals.packets[k][0].flipped().words[0]; });
      arrivals.clear(awaited);
      f(first, payloads);
    }
    return true;
  }

  const OpContext& op_;
  const DevComm& dev_comm_;
};

}  // namespace ebuf
