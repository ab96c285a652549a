// All-gather, reduce-scatter, broadcast, reduce and all-to-all with signals. Gather and scatter are
// all-to-alls in which only the pairs with the root have a shard.
//
// Through the workspace, tile n has the n-th slice of every shard. A slice is pushed to our cell at
// its reader, or waits here to be pulled: in its reader's cell, or in our own if all read the same.
// A zero-copy call has a symmetric or registered whole tensor instead, and each rank writes or
// reduces its own shard in all copies of it.
#pragma once

#include "coll/factors.cuh"
#include "coll/registered.cuh"
#include "coll/sharded/layout.cuh"
#include "coll/workspace.cuh"

namespace ebuf {

enum class Flow { kGather, kScatter, kAllToAll };

// A block's part in one such call. `T` is the type that a scatter reduces.
template <Flow kFlow, bool kIsZeroCopy, class T = void>
class ShardedCollective {
 public:
  EBUF_FN ShardedCollective(Coop coop, const SplitArgs& args, bool is_registered = false)
      : coop_(coop),
        args_(args.shards),
        split_(args),
        offsets_(args.offsets),
        sent_offsets_(kFlow == Flow::kAllToAll ? args.sent_offsets : args.offsets),
        collective_(coop, args.shards.collective, kIsZeroCopy || is_registered),
        slice_bytes_(kIsZeroCopy ? args_.slice_bytes
                                 : lesser(args_.slice_bytes, dev_comm().cell_bytes)) {
    if (!kIsZeroCopy && !is_registered) collective_.allow_by_block();
  }

  // A large buffer has no zero-copy calls. `is_large` is an argument so that it can be a constant.
  EBUF_FN void run(bool is_large = false) {
    is_large_ = is_large;
    u64 max_bytes = args_.max_bytes;
    check_ranks();
    const bool is_uneven = is(kAlgoUneven), has_factor = kIsGeneral && args_.reduction & kHasFactor;
    if (EBUF_RARELY(is_uneven || has_factor)) {
      const auto sent = [&](u32 peer) { return to(peer).bytes; };
      const auto expected = [&](u32 peer) { return from(peer).bytes; };
      const auto post = [&] {
        return (!is_uneven || post_split_sizes(collective_, sent, expected, max_bytes)) &&
               (!has_factor || post_factor(collective_, split_.factor));
      };
      collective_.agree(post, [&] {
        return (!is_uneven || match_split_sizes(collective_, sent, expected, max_bytes)) &&
               (!has_factor || await_factors(collective_));
      });
    }
    kIsZeroCopy ? run_zero_copy() : run_tiles(max_bytes);
  }

  // In place of `run`, for a call through the workspace that is registered, with equal shards.
  EBUF_FN void run_registered(const RegisteredTensors& tensors, u32 slice_bytes) {
    check_ranks();
    const DevComm* found = tensors.find(collective_);
    if (!found) return run_tiles(args_.max_bytes);
    collective_.op.dev_comm = found;
    slice_bytes_ = slice_bytes;
    run_zero_copy();
  }

 private:
  static constexpr bool kIsGeneral = std::is_same_v<T, General>;

  EBUF_FN u32 reduction() const {
    return kIsGeneral ? with_factor_bank(collective_, args_.reduction) : args_.reduction;
  }
  EBUF_FN bool is(u32 bit) const { return args_.method & bit; }
  EBUF_FN const DevComm& dev_comm() const { return collective_.dev_comm(); }
  EBUF_FN Steps others() const { return {1, dev_comm().num_ranks}; }

  EBUF_FN void check_ranks() {
    check_split(coop_, collective_, split_, kFlow != Flow::kScatter, is_large_);
  }

  // Whether the shards are equal and in long runs, with no rank slot vacant.
  EBUF_FN bool is_regular() const { return is(kAlgoRegular) && is_full(dev_comm()); }
  EBUF_FN Shard shard(const u64* offsets, u32 peer) const {
    return Shard::of(args_, offsets, dev_comm().peers[peer].number, is_large_);
  }

  // What we send to a rank, and what it sends to us.
  EBUF_FN Shard to(u32 peer) const {
    return shard(sent_offsets_, kFlow == Flow::kGather ? dev_comm().rank : peer);
  }
  EBUF_FN Shard from(u32 peer) const {
    return shard(offsets_, kFlow == Flow::kScatter ? dev_comm().rank : peer);
  }
  EBUF_FN u32 slice(const Shard& whole, u64 begin) const {
    return clip(begin, slice_bytes_, whole.bytes);
  }

  // The part of a tile's slices that one coop moves.
  struct Piece {
    u64 begin;    // in each shard
    u32 in_cell;  // where it lies in each cell
    u32 bytes;

    EBUF_FN u32 of(const Shard& whole) const { return clip(begin, bytes, whole.bytes); }
  };

  EBUF_FN u32 count_slices(u64 bytes) const { return (bytes + slice_bytes_ - 1) / slice_bytes_; }

  EBUF_FN void run_tiles(u64 max_bytes) {
    const u32 count = count_slices(max_bytes);
    collective_.run(count, count, [&](u32 item) { return move_tile(item); }, [] { return true; });
  }

  // A zero-copy item waits for no peer's item, so a rank counts only those of its own shard.
  EBUF_FN void run_zero_copy() {
    collective_.run(
        count_slices(shard(offsets_, dev_comm().rank).bytes), 0,
        [&](u32 item) { return move_zero_copy(item); },
        [&] { return release_tensors(collective_); });
  }

  EBUF_FN bool move_zero_copy(u32 item) {
    // Matching headers show that the peers' tensors are ready, and at the same offsets as ours.
    if (!collective_.match()) return false;
    const u64 begin = u64{item} * slice_bytes_, heap = peer_ptr(dev_comm(), dev_comm().rank, 0);
    const Shard ours = shard(offsets_, dev_comm().rank);
    ours.each_run(begin, slice(ours, begin), [&](u32 done, u64 offset, u32 bytes) {
      if constexpr (kFlow == Flow::kScatter) {
        const u64 input = args_.input + offset;
        reduce<T>(coop_, dev_comm(),
                  {{kHeap, input - heap, 0},
                   input,
                   args_.output + begin + done,
                   {},
                   {},
                   bytes,
                   args_.reduction});
      } else {
        const u64 input = args_.input + begin + done, output = args_.output + offset;
        copy_to_ranks(coop_, dev_comm(), {kHeap, output - heap, 0}, others(),
                      output == input ? 0 : output, input, bytes);
      }
    });
    return true;
  }

  // Copies between the other ranks' cells and the slices of their shards.
  template <bool kToWhole>
  EBUF_FN void copy_slices(RankAddresses cells, u64 whole, const u64* offsets, Piece piece) const {
    const u64 begin = piece.begin;
    if (EBUF_RARELY(!is_regular())) {
      EBUF_LOOP for (u32 step = 1; step < dev_comm().num_ranks; ++step) {
        const u32 peer = rank_after(dev_comm(), step);
        const Shard theirs = shard(offsets, peer);
        copy_shard_part(coop_, theirs, whole, begin, cells.of(dev_comm(), peer), piece.of(theirs),
                        kToWhole);
      }
      return;
    }
    const Shard first = shard(offsets, 0);
    first.each_run(begin, piece.of(first), [&](u32 done, u64 offset, u32 bytes) {
      const RankAddresses strided{kNoBase, whole + offset, first.run};
      const RankAddresses packed{cells.base, cells.offset + done, cells.stride};
      copy_rows(coop_, dev_comm(), kToWhole ? strided : packed, kToWhole ? packed : strided,
                {others(), bytes, 0, bytes});
    });
  }

  // Puts the slices that we send in the cells. A gather or an all-to-all also copies our own to the
  // output.
  EBUF_FN void stage(const Tile& tile, Piece piece) const {
    const u64 begin = piece.begin;
    const Shard ours = to(dev_comm().rank);
    const u32 bytes = piece.of(ours);
    if constexpr (kFlow == Flow::kGather) {
      const u64 input = args_.input + begin;
      const RankAddresses cells =
          is(kAlgoPush) ? tile.remote_cells(piece.in_cell) : tile.local_cells(piece.in_cell);
      const Steps readers = is(kAlgoPush) ? others() : Steps{0, 1};
      if (EBUF_RARELY(!is_regular())) {
        copy_to_ranks(coop_, dev_comm(), cells, readers, 0, input, bytes);
        return copy_shard_part(coop_, ours, args_.output, begin, input, bytes, true);
      }
      ours.each_run(begin, bytes, [&](u32 done, u64 offset, u32 part) {
        const u64 output = args_.output + offset;
        copy_to_ranks(coop_, dev_comm(), {cells.base, cells.offset + done, 0}, readers,
                      output == input + done ? 0 : output, input + done, part);
      });
    } else {
      copy_slices<false>(
          is(kAlgoPush) ? tile.remote_cells(piece.in_cell) : tile.local_cells(piece.in_cell),
          args_.input, sent_offsets_, piece);
      if (kFlow == Flow::kAllToAll) {
        const u64 output = args_.output + from(dev_comm().rank).offset + begin;
        copy_shard_part(coop_, ours, args_.input, begin, output, bytes, false);
      } else if (EBUF_RARELY(!is_regular())) {
        copy_shard_part(coop_, ours, args_.input, begin,
                        tile.local_cells(piece.in_cell).of(dev_comm(), dev_comm().rank), bytes,
                        false);
      }
    }
  }

  // Copies or reduces the slices that have arrived into the output.
  EBUF_FN void deliver(const Tile& tile, Piece piece) const {
    const u64 begin = piece.begin;
    const RankAddresses cells = is(kAlgoPush)            ? tile.local_cells(piece.in_cell)
                                : kFlow == Flow::kGather ? tile.owner_cells(piece.in_cell)
                                                         : tile.remote_cells(piece.in_cell);
    if constexpr (kFlow == Flow::kScatter) {
      // Our own slice is still in the input, unless `stage` has put its runs together.
      Shard ours = from(dev_comm().rank);
      const u32 bytes = piece.of(ours);
      if (!is_regular()) ours.run = ours.bytes;
      ours.each_run(begin, bytes, [&](u32 done, u64 offset, u32 part) {
        const RankAddresses sources{cells.base, cells.offset + done, 0};
        const u64 own =
            is_regular() ? args_.input + offset : sources.of(dev_comm(), dev_comm().rank);
        reduce<T>(coop_, dev_comm(),
                  {sources, own, args_.output + begin + done, {}, {}, part, reduction()});
      });
    } else {
      copy_slices<true>(cells, args_.output, offsets_, piece);
    }
  }

  // Moves one tile through the workspace. Empty slices are neither announced nor awaited.
  EBUF_FN bool move_tile(u32 item) const {
    const Tile tile(collective_, item);
    const u64 begin = u64{item} * slice_bytes_;
    if (!tile.await_slot()) return false;
    const auto each_piece = [&](auto f) {
      collective_.each_piece(slice_bytes_,
                             [&](u32 first, u32 bytes) { f(Piece{begin + first, first, bytes}); });
    };
    each_piece([&](Piece piece) { stage(tile, piece); });
    const auto tell = [&](u32 peer) {
      const u32 bytes = slice(to(peer), begin);
      return !bytes || tile.announce(peer, 1, 0, bytes);
    };
    const auto sends = [&](u32 peer) { return slice(from(peer), begin) != 0; };
    if (!collective_.once(
            [&] { return collective_.each_peer(tell) && tile.await_peers(1, sends); }))
      return false;
    each_piece([&](Piece piece) { deliver(tile, piece); });
    return EBUF_RARELY(!is_regular()) ? tile.consume_in_order() : tile.consume();
  }

  Coop coop_;
  const ShardArgs& args_;
  const SplitArgs& split_;
  const u64* offsets_;
  const u64* sent_offsets_;
  Collective collective_;
  u32 slice_bytes_;
  bool is_large_ = false;
};

EBUF_FN void gather_tiles(Coop coop, const SplitArgs& args) {
  ShardedCollective<Flow::kGather, false> gather(coop, args);
  // One copy of the code for both would cost a small buffer 4%.
  EBUF_RARELY(args.shards.method & kAlgoLarge) ? gather.run(true) : gather.run(false);
}

EBUF_FN void gather_zero_copy(Coop coop, const SplitArgs& args) {
  ShardedCollective<Flow::kGather, true>(coop, args).run();
}

template <class T>
EBUF_FN void scatter_tiles(Coop coop, const SplitArgs& args) {
  ShardedCollective<Flow::kScatter, false, T>(coop, args).run(args.shards.method & kAlgoLarge);
}

template <class T>
EBUF_FN void scatter_zero_copy(Coop coop, const SplitArgs& args) {
  ShardedCollective<Flow::kScatter, true, T>(coop, args).run();
}

template <Flow kFlow, class T>
EBUF_FN void sharded_registered(Coop coop, const RegisteredSplitArgs& args) {
  const ShardArgs& shards = args.call.shards;
  const u64 whole = kFlow == Flow::kGather ? shards.output : shards.input;
  const RegisteredTensors tensors(coop, args.tensors, shards.collective, {whole, whole});
  ShardedCollective<kFlow, false, T>(coop, args.call, true)
      .run_registered(tensors, args.tensors.slice_bytes);
}

EBUF_FN void gather_registered(Coop coop, const RegisteredSplitArgs& args) {
  sharded_registered<Flow::kGather, void>(coop, args);
}

template <class T>
EBUF_FN void scatter_registered(Coop coop, const RegisteredSplitArgs& args) {
  sharded_registered<Flow::kScatter, T>(coop, args);
}

EBUF_FN void all_to_all(Coop coop, const SplitArgs& args) {
  ShardedCollective<Flow::kAllToAll, false>(coop, args).run(args.shards.method & kAlgoLarge);
}

}  // namespace ebuf
