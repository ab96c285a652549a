// The steps within a host of a collective that goes along rails.
//
// A tile has *blocks* for each rail. In an all-gather or a reduce-scatter there is one for each
// host: a slice of the shard of the rail's rank there, or in later *layers* of a rank that is on no
// rail. Other tensors are cut into a block for each host on a ring of an all-reduce, and else into
// one. `collect` brings blocks from the host's inputs to the rails' sums, and `distribute` from
// there to its outputs.
#pragma once

#include "coll/all_reduce/hierarchical.cuh"
#include "coll/rails/lane.cuh"
#include "coll/sharded/layout.cuh"

namespace ebuf {

// A call, fitted to the hosts that there are now.
struct RailPlan {
  const SplitArgs& args;
  const Hosts& hosts;
  const Rails& rails;
  u32 operation;
  bool is_tree;
  u32 num_blocks;  // for each rail
  u32 slice_bytes;
  u32 num_layers;
  u32 num_tiles;
  // The root's host, and its local rank there.
  u32 root_host = 0;
  u32 root = 0;

  EBUF_FN RailPlan(Coop coop, const DevComm& dev_comm, const SplitArgs& call)
      : args(call),
        hosts(hosts_of(dev_comm)),
        rails(state_of(dev_comm).rails),
        operation(header_operation(call.shards.collective.header[0])) {
    constexpr u32 kShortestSlice = 64 << 10;
    const u32 count = hosts.count;
    // A tree's message has all blocks of a tile.
    is_tree = args.shards.method & kAlgoTree && (!has_shards() || 16 * count <= rails.half_bytes);
    num_blocks = has_shards() || (!is_tree && !has_root()) ? count : 1;
    num_layers = has_shards() ? rails.num_layers : 1;
    const u64 columns = has_shards() ? 1 : hosts.num_rails * num_blocks;
    const u64 bytes = (args.shards.max_bytes + columns - 1) / columns;
    const u64 for_each_lane = (bytes + rails.num_lanes - 1) / rails.num_lanes;
    const u64 wanted =
        for_each_lane > kShortestSlice ? for_each_lane : lesser<u64>(bytes, kShortestSlice);
    slice_bytes =
        lesser<u64>((wanted + 15) / 16, rails.half_bytes / (is_tree ? num_blocks : 1) / 16) * 16;
    num_tiles = bytes ? count_tiles(bytes, slice_bytes) * num_layers : 0;
    if (!has_root() || !is_active(dev_comm, args.shards.root)) return;
    const u32 rank = active_before(dev_comm, args.shards.root);
    root = coop.find(0, dev_comm.num_ranks, [&](u32 i) { return rails.members[i] == rank; });
    root_host = coop.find(0, count, [&](u32 host) { return root < rails.starts[host + 1]; });
    root -= rails.starts[root_host];
  }

  EBUF_FN bool has_shards() const {
    return operation == kOpAllGather || operation == kOpReduceScatter;
  }
  EBUF_FN bool has_root() const { return operation == kOpBroadcast || operation == kOpReduce; }
  // Otherwise a block comes from one rank.
  EBUF_FN bool reduces() const { return operation != kOpAllGather && operation != kOpBroadcast; }
  // Otherwise a block goes to one rank.
  EBUF_FN bool is_for_all() const {
    return operation != kOpReduceScatter && operation != kOpReduce;
  }
  EBUF_FN u32 host() const { return rails.tree.host; }
  EBUF_FN bool is_on_rail() const { return hosts.local.dev_comm.rank < hosts.num_rails; }
};

// Coop-wide: `job.reduction` is a `general_reduction`.
EBUF_COLD void reduce_any(Coop coop, const DevComm* ranks, Reduction job) {
  const u32 type = reduction_type(job.reduction), operation = reduction_operation(job.reduction);
  if (type > kTypeI64 || operation > kAvg) return reduce<General>(coop, *ranks, job);
  reduce_common(coop, ranks, job);
}

// Some blocks of each rail, and where the first lies in the sum.
struct Blocks {
  u32 first;
  u32 count;
  u32 offset;
};

// A block of threads' work on one tile.
class RailTile {
 public:
  EBUF_FN RailTile(Coop coop, const Collective& collective, const RailPlan& plan, Lane& lane,
                   u32 index)
      : coop_(coop),
        collective_(collective),
        plan_(plan),
        lane_(lane),
        local_(plan.hosts.local.dev_comm),
        layer_(index % plan.num_layers),
        number_(index / plan.num_layers) {}

  // The bytes that these blocks of our rail take in a message.
  EBUF_FN u32 bytes(Blocks blocks) const {
    return blocks.count == 1 ? find(local_.rank, blocks.first).bytes
                             : blocks.count * plan_.slice_bytes;
  }

  EBUF_FN bool collect(Blocks blocks) const {
    const RankAddresses cells = lane_.round_out();
    collective_.all_of_item(true);
    each_part(blocks, [&](u32 rail, const Block& block, u32 offset) {
      if (!plan_.reduces() && owner(rail) != local_.rank) return;
      const u64 to = rail == local_.rank ? lane_.sum() + blocks.offset : cells.of(local_, rail);
      const Shard shard = plan_.operation == kOpAllGather ? alone(block.shard.bytes) : block.shard;
      copy_shard_part(coop_, shard, args().input, block.begin, to + offset, block.bytes, false);
    });
    if (!lane_.end_round()) return false;
    const u32 source = owner(local_.rank);
    if (!plan_.is_on_rail() ||
        (!plan_.reduces() && (source == local_.rank || source >= local_.num_ranks)))
      return true;
    if (!plan_.reduces()) return take(blocks, lane_.round_in().of(local_, source));
    each_piece(blocks, [&](u64 sum, u32 first, u32 count) {
      Reduction job{lane_.round_in() + first, sum, sum, {}, {}, count, args().reduction};
      reduce_any(coop_, &local_, job);
      if (reduction_operation(job.reduction) != kAvg) return;
      coop_.sync();
      job.sources = {kNoBase, 0, 0};
      reduce_any(coop_, reinterpret_cast<const DevComm*>(plan_.rails.share), job);
    });
    return true;
  }

  // Copies a message, unless its address is 0, into the sum.
  EBUF_FN bool take(Blocks blocks, u64 message) const {
    if (message)
      each_piece(blocks,
                 [&](u64 sum, u32 first, u32 count) { copy(coop_, sum, message + first, count); });
    return message;
  }

  // As `take`, but reduces it with the sum.
  EBUF_FN bool add(Blocks blocks, u64 message) const {
    const u32 word = args().reduction;
    const u32 how =
        reduction_operation(word) == kAvg ? general_reduction(kSum, reduction_type(word)) : word;
    if (!message) return false;
    each_piece(blocks, [&](u64 sum, u32 first, u32 count) {
      reduce_any(coop_, reinterpret_cast<const DevComm*>(plan_.rails.pair),
                 {{kNoBase, message + first, 0}, sum, sum, {}, {}, count, how});
    });
    return true;
  }

  EBUF_FN bool distribute(Blocks blocks) const {
    collective_.all_of_item(true);
    const u32 step = (owner(local_.rank) + local_.num_ranks - local_.rank) % local_.num_ranks;
    const Steps readers = plan_.is_for_all() ? Steps{1, local_.num_ranks} : Steps{step, step + 1};
    if (plan_.is_on_rail() && readers.begin && readers.begin < readers.end) {
      each_piece(blocks, [&](u64 sum, u32 first, u32 count) {
        copy_to_ranks(coop_, local_, lane_.round_out() + first, readers, 0, sum, count);
      });
    }
    if (!lane_.end_round()) return false;
    // The root of a broadcast in place only reads its tensor.
    const bool is_source = plan_.operation == kOpBroadcast && plan_.host() == plan_.root_host &&
                           plan_.root == local_.rank;
    if (is_source && args().input == args().output) return true;
    each_part(blocks, [&](u32 rail, const Block& block, u32 offset) {
      if (!plan_.is_for_all() && owner(rail) != local_.rank) return;
      const u64 from =
          rail == local_.rank ? lane_.sum() + blocks.offset : lane_.round_in().of(local_, rail);
      const Shard shard =
          plan_.operation == kOpReduceScatter ? alone(block.shard.bytes) : block.shard;
      copy_shard_part(coop_, shard, args().output, block.begin, from + offset, block.bytes, true);
    });
    return true;
  }

 private:
  // Some bytes of a shard, or of a tensor that is taken as one.
  struct Block {
    Shard shard;
    u64 begin;
    u32 bytes;
  };

  EBUF_FN const ShardArgs& args() const { return plan_.args.shards; }
  EBUF_FN static Shard alone(u64 bytes) { return {0, bytes, bytes, bytes}; }

  // The local rank that a rail's blocks come from or go to, where that is only one.
  EBUF_FN u32 owner(u32 rail) const {
    return plan_.has_root() ? plan_.root : layer_ * plan_.hosts.num_rails + rail;
  }

  EBUF_FN Block find(u32 rail, u32 index) const {
    Shard shard = alone(args().max_bytes);
    u64 slice = (u64{number_} * plan_.hosts.num_rails + rail) * plan_.num_blocks + index;
    if (plan_.has_shards()) {
      const u32 member = plan_.rails.starts[index] + owner(rail);
      if (member >= plan_.rails.starts[index + 1]) return {};
      const u32 slot = collective_.dev_comm().peers[plan_.rails.members[member]].number;
      shard = Shard::of(args(), plan_.args.offsets, slot, args().method & kAlgoLarge);
      slice = number_;
    }
    const u64 begin = slice * plan_.slice_bytes;
    return {shard, begin, static_cast<u32>(clip(begin, plan_.slice_bytes, shard.bytes))};
  }

  // Spreads the pieces of all rails' blocks over the coops. `f` gets each with its rail, and its
  // offset from the first block.
  template <class F>
  EBUF_FN void each_part(Blocks blocks, F f) const {
    const u32 piece = coop_.block_coops() > 1 ? kPieceBytes : plan_.slice_bytes;
    const u32 pieces = count_tiles(plan_.slice_bytes, piece), num_rails = plan_.hosts.num_rails;
    EBUF_LOOP for (u32 i = coop_.warp_id(); i < num_rails * blocks.count * pieces;
                   i += coop_.block_coops()) {
      const u32 rail = (local_.rank + i) % num_rails, index = i / num_rails / pieces;
      const u32 first = i / num_rails % pieces * piece;
      const Block block = find(rail, blocks.first + index);
      const u32 count = clip(first, piece, block.bytes);
      if (count)
        f(rail, Block{block.shard, block.begin + first, count}, index * plan_.slice_bytes + first);
    }
  }

  // Spreads our rail's blocks over the coops. `f` gets each piece's address in the sum.
  template <class F>
  EBUF_FN void each_piece(Blocks blocks, F f) const {
    collective_.each_piece(bytes(blocks), [&](u32 first, u32 count) {
      f(lane_.sum() + blocks.offset + first, first, count);
    });
  }

  Coop coop_;
  const Collective& collective_;
  const RailPlan& plan_;
  Lane& lane_;
  const DevComm& local_;
  u32 layer_;
  u32 number_;
};

}  // namespace ebuf
