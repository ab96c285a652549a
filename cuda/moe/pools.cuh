// Where the records of a pooled MoE lie. Its slabs have only their heads.
//
// A mapped peer's records follow those heads. All proxied peers share three pools for each slab:
//
//   sent       this rank's tokens, on their way out. A token goes to at most top-k ranks.
//   returned   the sums that come back for them, in the same order.
//   arrivals   the peers' tokens, and later the sums on their way back. Each source has an *area*
//   for
//              all its tokens, or with a bound on arrivals, they lie one source after another.
//
// Dispatch and combine take turns on a slab, so a source writes its next tokens only once it has
// got the sums that were staged in their place.
#pragma once

#include "moe/frame.cuh"

namespace ebuf {

class Pools {
 public:
  EBUF_FN Pools(const OpContext& op, const MoeArgs& args)
      : op_(op), args_(args), pools_(state_of(*op.dev_comm).pools) {}

  // The record that this rank writes for a peer, or reads from it.
  EBUF_FN u64 record(u32 peer, u32 position, bool writes) const {
    const DevComm& dev_comm = *op_.dev_comm;
    if (dev_comm.peers[peer].proxied && is_active(dev_comm, peer))
      return pools_.address + local_offset(peer, position, 1, writes);
    const u64 offset =
        pools_.mapped_offset + args_.slab_index * pools_.mapped_bytes + bytes(position);
    return writes ? outbox(dev_comm, peer, kMoe, offset) : inbox(dev_comm, peer, kMoe, offset);
  }

  // What sends the first `count` records to a proxied peer.
  EBUF_FN Extent extent(u32 peer, u32 count) const {
    const u64 to = is_dispatch()
                       ? arrivals(pools_.our_area[peer], granted(peer) & kIndexMask, count)
                       : small(kReturned, word_at(args_.handle.return_offsets, peer), count);
    return {kMoePools, pool_offsets(to, local_offset(peer, 0, count, true)), bytes(count)};
  }

  // One thread: tells a source where its tokens go among this dispatch's bounded arrivals.
  EBUF_FN bool grant(u32 peer, u32 index) const {
    return signal(op_, peer, grant_word(), grant_tag() | index);
  }

  // One thread: waits for the peer's `grant`.
  EBUF_FN bool await_grant(u32 peer) const {
    return wait(op_, peer, [&] { return (granted(peer) & ~kIndexMask) == grant_tag(); });
  }

 private:
  static constexpr u32 kSent = 0, kReturned = 1;
  static constexpr u64 kIndexMask = (1u << 31) - 1;

  EBUF_FN bool is_dispatch() const { return op_.operation == kOpDispatch; }
  EBUF_FN u64 bytes(u64 records) const { return records * args_.record_bytes; }
  EBUF_FN u64 grant_word() const { return EBUF_SIGNAL(moe_granted, args_.slab_index); }
  EBUF_FN u64 grant_tag() const { return op_.sequence << 32 | (kIndexMask + 1); }
  EBUF_FN u64 granted(u32 peer) const { return read_signal(*op_.dev_comm, peer, grant_word()); }

  EBUF_FN u64 local_offset(u32 peer, u32 position, u32 count, bool writes) const {
    if (writes == is_dispatch())
      return small(writes ? kSent : kReturned,
                   u64{word_at(args_.handle.sent_offsets, peer)} + position, count);
    return arrivals(pools_.its_area[peer], word_at(args_.handle.rank_offsets, peer),
                    position + count) +
           bytes(position);
  }

  // The index, or after a fault 0, if `count` records from there are not all below `limit`.
  EBUF_FN u64 checked(u64 index, u32 count, u64 limit) const {
    if (index + count <= limit) return index;
    fail(op_, kFaultBadHandle, op_.dev_comm->rank);
    return 0;
  }

  EBUF_FN u64 small(u32 pool, u64 index, u32 count) const {
    return (2 * args_.slab_index + pool) * pools_.small_bytes +
           bytes(checked(index, count, pools_.max_sent));
  }

  EBUF_FN u64 arrivals(u32 area, u64 index, u32 count) const {
    const u64 start =
        2 * pools_.num_slabs * pools_.small_bytes + args_.slab_index * pools_.arrivals_bytes;
    if (pools_.max_arrivals) return start + bytes(checked(index, count, pools_.max_arrivals));
    return start + u64{area} * pools_.num_slabs * pools_.arrivals_bytes;
  }

  const OpContext& op_;
  const MoeArgs& args_;
  const MoePools& pools_;
};

EBUF_COLD u64 pooled_record(OpContext op, const MoeArgs* args, u32 peer, u32 position,
                            bool writes) {
  return Pools(op, *args).record(peer, position, writes);
}

EBUF_COLD Extent pooled_extent(OpContext op, const MoeArgs* args, u32 peer, u32 count) {
  return Pools(op, *args).extent(peer, count);
}

}  // namespace ebuf
