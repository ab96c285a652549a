// All-gather, reduce-scatter, broadcast and reduce as packets, which are pushed.
//
// In a gather, a rank sends its shard to every peer and stores theirs. In a scatter, it sends each
// peer that peer's shard, and reduces its own. The shards are equal or all the root's, and no
// payload spans two runs (see `layout.cuh`).
#pragma once

#include "coll/packet_bank.cuh"

namespace ebuf {

// Where a byte of the first shard lies in the whole tensor.
EBUF_FN u32 offset_in_whole(const ShardArgs& args, u32 position) {
  if (args.num_rows == 1) return position;
  return position / args.run * static_cast<u32>(args.pitch) + position % args.run;
}

// Coop-wide: moves slice `item` of every shard. `T` is the type to reduce, or void for a gather.
template <class T>
EBUF_COLD bool shard_packet_tile(Coop coop, OpContext op, const ShardArgs* call, u32 item) {
  const ShardArgs& args = *call;
  const bool rooted = args.method & kAlgoRooted;
  if (EBUF_RARELY(!is_full(*op.dev_comm))) {
    if (rooted && !check_active(coop, op, args.root)) return false;
    if (std::is_void_v<T> && args.method & kAlgoNeedsAll)
      return check_shards(coop, op, nullptr, false);
  }
  const PacketBank bank(op);
  const u32 begin = item * args.slice_bytes, bytes = clip(begin, args.slice_bytes, args.max_bytes);
  // The ranks that have a shard.
  const u32 first = rooted ? bank.rank_of(args.root) : 0,
            end = rooted ? first + 1 : bank.num_ranks();
  const bool has_shard = !rooted || bank.rank() == first;
  const u32 stride = rooted ? 0 : args.run, columns = (bytes + 7) / 8;
  const auto packet = [&](u32 i) { return bank.start() + begin + 8 * i; };
  const auto whole_offset = [&](u32 i, u32 rank) {
    return offset_in_whole(args, begin + 8 * i) + bank.number(rank) * stride;
  };

  if constexpr (std::is_void_v<T>) {
    // Send our shard, and then store the peers'.
    coop.each(has_shard ? columns : 0, [&](u32 i) {
      const u64 payload = PacketBank::load(args.input + (begin + 8 * i), i, bytes);
      bank.send_to_all(packet(i), payload);
      if (!rooted || args.output != args.input)
        PacketBank::store(args.output + whole_offset(i, bank.rank()), i, bytes, payload);
    });
    bank.wake(coop);
    return coop.all(columns, [&](u32 i) {
      return bank.collect(first, end, packet(i), [&](u32 peer, u64 payload) {
        PacketBank::store(args.output + whole_offset(i, peer), i, bytes, payload);
      });
    });
  } else {
    // Send the peers their shards, and then reduce ours.
    coop.each(columns, [&](u32 i) {
      bank.scatter(first, end, packet(i), [&](u32 peer) {
        return PacketBank::load(args.input + whole_offset(i, peer), i, bytes);
      });
    });
    bank.wake(coop);
    return coop.all(has_shard ? columns : 0, [&](u32 i) {
      u64 payload = PacketBank::load(args.input + whole_offset(i, bank.rank()), i, bytes);
      if (!bank.reduce<T>(packet(i), args.reduction, payload)) return false;
      PacketBank::store(args.output + (begin + 8 * i), i, bytes, payload);
      return true;
    });
  }
}

template <class T>
EBUF_FN void prefetch_shards(const ShardArgs& args) {
  prefetch_in_grid(args.input, std::is_void_v<T> ? args.max_bytes : args.pitch * args.num_rows);
}

template <class T>
EBUF_FN void general_sharded_packets(Coop coop, const ShardArgs& args) {
  prefetch_shards<T>(args);
  Collective collective(coop, args.collective, false);
  const auto work = [&](u32 item) {
    return shard_packet_tile<T>(coop, collective.op, &args, item);
  };
  collective.run(args.num_tiles, 0, work, [] { return true; });
}

}  // namespace ebuf
