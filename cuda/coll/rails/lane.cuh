// How one lane of a collective along rails exchanges bytes, within its host and between hosts.
//
// A lane has a cell of two halves at each rank of its host, and at each neighbour on its rail.
// Messages use the halves in turn. Within a host, all ranks signal to each other after each *round*
// of messages, which also shows that they are done with the round before. On a rail, a receiver
// *grants* room for messages. Counts start anew in each call, so calls may use any links.
//
// The rank's own cell holds the *sum*: the bytes that it is reducing or passing on.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// One direction of a link on a rail, and its messages so far.
struct RailLink {
  u32 peer = 0;
  u32 count = 0;
};

// All methods that signal or wait are for the whole block, and have a barrier before and after.
class Lane {
 public:
  EBUF_FN Lane(Coop coop, const Collective& collective, u32 index)
      : coop_(coop),
        collective_(collective),
        host_(hosts_of(collective.dev_comm()).local),
        half_bytes_(state_of(collective.dev_comm()).rails.half_bytes),
        index_(index) {}

  EBUF_FN u64 sum() const { return inbox(dev_comm(), dev_comm().rank, kRailCells, half(0)); }

  // The halves for the next round at each rank of the host, and of the last round here.
  EBUF_FN RankAddresses round_out() const { return {kOutbox + kRailCells, half(rounds_), 0}; }
  EBUF_FN RankAddresses round_in() const { return {kInbox + kRailCells, half(rounds_ - 1), 0}; }

  // Ends a round. A call's first has no messages, and shows that all are done with the last call.
  EBUF_FN bool end_round() {
    const u64 value = counted(++rounds_);
    const auto each_other = [&](auto f) {
      return coop_.all(host_.dev_comm.num_ranks - 1,
                       [&](u32 i) { return f(host_.members[rank_after(host_.dev_comm, i + 1)]); });
    };
    return collective_.once([&] {
      return each_other([&](u32 peer) { return signal(op(), peer, filled(), value); }) &&
             each_other([&](u32 peer) { return await(peer, filled(), value); });
    });
  }

  // Lets the peer send its first two messages.
  EBUF_FN bool open(const RailLink& link) const {
    return by_one([&] { return grant(link); });
  }

  // Sends `bytes` from an `offset` in the sum.
  EBUF_FN bool send(RailLink& link, u32 offset, u32 bytes) const {
    const u64 cell = half(link.count), value = counted(++link.count);
    if (!by_one([&] { return await(link.peer, granted(), value); })) return false;
    collective_.each_piece(bytes, [&](u32 first, u32 count) {
      copy(coop_, outbox(dev_comm(), link.peer, kRailCells, cell + first), sum() + offset + first,
           count);
    });
    return by_one(
        [&] { return signal_after(op(), link.peer, {kRailCells, cell, bytes}, filled(), value); });
  }

  // Gives the next message's address, or 0 after a fault. It is good until the link's next call.
  EBUF_FN u64 receive(RailLink& link) const {
    const bool ok = by_one([&] {
      return (!link.count || grant(link)) && await(link.peer, filled(), counted(link.count + 1));
    });
    return ok ? inbox(dev_comm(), link.peer, kRailCells, half(link.count++)) : 0;
  }

 private:
  EBUF_FN const DevComm& dev_comm() const { return collective_.dev_comm(); }
  EBUF_FN const OpContext& op() const { return collective_.op; }
  EBUF_FN u64 half(u32 message) const { return u64{2 * index_ + message % 2} * half_bytes_; }
  EBUF_FN u64 filled() const { return EBUF_SIGNAL(lane_filled, index_); }
  EBUF_FN u64 granted() const { return EBUF_SIGNAL(lane_granted, index_); }
  // The CPU has checked that a call's counts fit.
  EBUF_FN u64 counted(u32 count) const { return (op().sequence << 24) + count; }

  template <class F>
  EBUF_FN bool by_one(F f) const {
    return collective_.once([&] { return coop_.one(f) != 0; });
  }

  EBUF_FN bool grant(const RailLink& link) const {
    return signal(op(), link.peer, granted(), counted(link.count + 2));
  }

  // One thread. The words wrap round, and are 0 until their first signal.
  EBUF_FN bool await(u32 peer, u64 signal, u64 value) const {
    return wait(op(), peer, [&] {
      const u64 word = read_signal(dev_comm(), peer, signal);
      return word && static_cast<int64_t>(word - value) >= 0;
    });
  }

  Coop coop_;
  const Collective& collective_;
  const SubComm& host_;
  u32 half_bytes_;
  u32 index_;
  u32 rounds_ = 0;
};

}  // namespace ebuf
