// All-reduce, all-gather, reduce-scatter, broadcast, reduce and the barrier among many hosts.
//
// Bytes cross between hosts only along *rails*: the ranks that have the same local rank, one on
// each host. On its rail a rank talks to at most five others, its neighbours in a ring and in a
// binary tree of the hosts. The ring sends the fewest bytes, and the tree has the fewest steps.
// Partial sums are rounded to the tensor's type at each step.
//
// The work is a few *lanes*. A block of threads takes a lane, and in it every n-th tile.
#pragma once

#include "coll/barrier.cuh"
#include "coll/rails/headers.cuh"
#include "coll/rails/tile.cuh"

namespace ebuf {

// A rank that is on no rail takes only the steps within its host.
class RailSchedule {
 public:
  EBUF_FN RailSchedule(Coop coop, const Collective& collective, const RailPlan& plan, u32 lane)
      : coop_(coop),
        collective_(collective),
        plan_(plan),
        lane_(coop, collective, lane),
        first_tile_(lane) {}

  EBUF_FN bool run() {
    const TreePlace& tree = plan_.rails.tree;
    const u32 count = plan_.hosts.count,
              ring_hosts[] = {(tree.host + count - 1) % count, (tree.host + 1) % count};
    EBUF_LOOP for (u32 i = 0; i < kLinks && plan_.is_on_rail() && count > 1; ++i) {
      const u32 neighbour = i == kParent ? tree.parent : tree.children[i];
      const u32 from = plan_.is_tree ? neighbour : i ? kNoHost : ring_hosts[0];
      if (from == kNoHost) continue;
      in_[i].peer = plan_.hosts.rail.members[from];
      out_[i].peer = plan_.hosts.rail.members[plan_.is_tree ? neighbour : ring_hosts[1]];
      if (!lane_.open(in_[i])) return false;
    }
    bool ok = lane_.end_round();
    EBUF_LOOP for (u32 index = first_tile_; ok && index < plan_.num_tiles;
                   index += plan_.rails.num_lanes) {
      const RailTile tile(coop_, collective_, plan_, lane_, index);
      ok = plan_.is_tree ? by_tree(tile) : by_ring(tile);
    }
    return ok;
  }

 private:
  // A tree's links are to the two children and the parent. A ring has only the first.
  static constexpr u32 kLinks = 3, kParent = 2;

  EBUF_FN bool send(const RailTile& tile, u32 link, Blocks blocks) {
    return !plan_.is_on_rail() || lane_.send(out_[link], blocks.offset, tile.bytes(blocks));
  }

  EBUF_FN bool receive(const RailTile& tile, u32 link, Blocks blocks, bool adds) {
    if (!plan_.is_on_rail()) return true;
    const u64 message = lane_.receive(in_[link]);
    return adds ? tile.add(blocks, message) : tile.take(blocks, message);
  }

  // A block goes round the ring once to be reduced, which ends at its own host, and from there once
  // to be copied. With a root there is only one block, which is the root's host's.
  EBUF_FN bool by_ring(const RailTile& tile) {
    const u32 count = plan_.hosts.count, last = count - 1, here = plan_.host();
    const u32 begin = plan_.reduces() ? 0 : last, end = plan_.is_for_all() ? 2 * last : last;
    EBUF_LOOP for (u32 step = begin; step <= end; ++step) {
      const u32 host = (here + 2 * count - 1 - step) % count;
      if (plan_.has_root() && host != plan_.root_host) continue;
      const Blocks block{plan_.has_root() ? 0 : host, 1, 0};
      const bool ok = (step > last || tile.collect(block)) &&
                      (step == begin || receive(tile, 0, block, step <= last)) &&
                      (step == end || send(tile, 0, block)) &&
                      (step < last || tile.distribute(block));
      if (!ok) return false;
    }
    return true;
  }

  // The blocks are reduced or gathered up the tree, and then all go down.
  EBUF_FN bool by_tree(const RailTile& tile) {
    const TreePlace& tree = plan_.rails.tree;
    const Blocks all{0, plan_.num_blocks, 0};
    const bool gathers = plan_.operation == kOpAllGather;
    // The blocks that these hosts have a part in.
    const auto of_hosts = [&](u32 first, u32 end) {
      if (gathers) return Blocks{first, end - first, first * plan_.slice_bytes};
      const bool has_part = plan_.reduces() ? first < end : plan_.root_host - first < end - first;
      return has_part ? all : Blocks{};
    };
    const Blocks own = of_hosts(tree.host, tree.host + 1), subtree = of_hosts(tree.first, tree.end);
    bool ok = !own.count || tile.collect(own);
    EBUF_LOOP for (u32 child = 0; ok && child < 2; ++child) {
      const Blocks theirs =
          child ? of_hosts(tree.host + 1, tree.end) : of_hosts(tree.first, tree.host);
      ok = !theirs.count || receive(tile, child, theirs, plan_.reduces());
    }
    if (ok && tree.parent != kNoHost)
      ok = (!subtree.count || send(tile, kParent, subtree)) && receive(tile, kParent, all, false);
    EBUF_LOOP for (u32 child = 0; ok && child < 2; ++child) {
      ok = tree.children[child] == kNoHost || send(tile, child, all);
    }
    if (!ok || (plan_.operation == kOpReduce && plan_.root_host != tree.host)) return ok;
    const bool scatters = plan_.operation == kOpReduceScatter;
    return tile.distribute(scatters ? Blocks{tree.host, 1, tree.host * plan_.slice_bytes} : all);
  }

  Coop coop_;
  const Collective& collective_;
  const RailPlan& plan_;
  Lane lane_;
  u32 first_tile_;
  RailLink in_[kLinks], out_[kLinks];
};

EBUF_FN void along_rails(Coop coop, const SplitArgs& args) {
  const CollectiveArgs& call = args.shards.collective;
  const bool is_barrier = header_operation(call.header[0]) == kOpBarrier;
  Collective collective(coop, call, is_barrier);
  collective.allow_by_block();
  const RailPlan plan(coop, collective.dev_comm(), args);
  const bool is_large = args.shards.method & kAlgoLarge;
  check_split(coop, collective, args, !plan.reduces(), is_large);
  const u64 began = is_large ? collective.leave_headers_to_work() : 0;
  const auto work = [&](u32 item) {
    if (is_large && item == 0)
      return collective.once([&] { return HeaderTree(coop, collective.op, call).exchange(began); });
    return RailSchedule(coop, collective, plan, item - is_large).run();
  };
  collective.run(is_large + lesser(plan.num_tiles, plan.rails.num_lanes), 0, work,
                 [&] { return !is_barrier || drain_proxy(coop, collective.op); });
}

}  // namespace ebuf
