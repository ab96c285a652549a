// All-reduce, residual add and RMSNorm in one kernel. An item is some whole rows, and a block
// takes it: its teams all-reduce the rows' tiles, and then it normalises them while they are
// cached.
#pragma once

#include "all_reduce.cuh"
#include "all_reduce_packets.cuh"
#include "elastic_buffer/norm.h"

namespace ebuf {

enum class Medium { kPackets1, kPackets2, kTiles, kDirect };

// A team: waits until every peer has written its share of an item's rows to our tensor.
EBUF_FN bool await_direct_rows(const Collective& collective, u32 item) {
  const Tile tile(collective, item);
  return tile.await_slot() && tile.exchange(1, 0, [](u32) { return 0u; }) &&
         none_has_given_up(collective) && tile.pass();
}

template <class T, Medium kMedium>
EBUF_FN void all_reduce_norm(Team team, const NormArgs& args) {
  constexpr bool kIsDirect = kMedium == Medium::kDirect;
  if (kMedium == Medium::kPackets1 || kMedium == Medium::kPackets2) {
    prefetch_share(args.stretch.input, args.stretch.bytes);
  }
  Collective collective(team, args.collective, kIsDirect, true);
  const u64 item_bytes = u64{args.item_rows} * args.row_bytes;
  Stretch whole = fitted<kMedium == Medium::kTiles>(collective.table(), args.stretch);
  u32 item_tiles = args.item_tiles;
  if (needs_fitting(collective.table(), whole)) {
    const u32 tile_bytes = tile_bytes_of(collective.table(), whole);
    const u32 full_items = whole.bytes / item_bytes;
    item_tiles = count_tiles(item_bytes, tile_bytes);
    whole.num_tiles =
        full_items * item_tiles + count_tiles(whole.bytes - full_items * item_bytes, tile_bytes);
  }

  const auto work = [&](u32 item, bool ok) {
    const u64 begin = item * item_bytes;
    Stretch stretch = whole;
    stretch.input += begin;
    stretch.output += begin;
    stretch.bytes = clip(begin, item_bytes, stretch.bytes);
    // With more ranks the exchange is long, and fetching this early only slows it.
    if (collective.table().num_ranks <= 2) prefetch_in_block(args.residual + begin, stretch.bytes);
    prefetch_in_block(args.weight, args.row_bytes);

    const u32 tile_bytes = tile_bytes_of(collective.table(), stretch);
    EBUF_LOOP for (u32 i = team.place(); ok && u64{i} * tile_bytes < stretch.bytes;
                   i += team.block_teams()) {
      const u32 index = item * item_tiles + i;
      if constexpr (kMedium == Medium::kTiles || kIsDirect) {
        ok = reduce_tile<T, kIsDirect>(team, collective, stretch, i, index);
      } else {
        ok = reduce_packet_tile<T, kMedium == Medium::kPackets2>(team, collective.scope, stretch, i,
                                                                 index);
      }
    }
    ok = team.all_in_block(ok);
    if (kIsDirect)
      ok = team.all_in_block(ok && (team.place() != 0 || await_direct_rows(collective, item)));
    if (!ok) return false;
    if (team.num_blocks() >= args.num_items) admit_next_kernel();
    add_and_normalize<T>(team, {stretch.output, args.residual + begin, args.weight,
                                static_cast<u32>(stretch.bytes), args.row_bytes, args.epsilon});
    return true;
  };
  const u32 num_tiles = kMedium == Medium::kTiles ? whole.num_tiles : 0;
  collective.run_in_blocks(args.num_items, kIsDirect ? args.num_items : num_tiles, work);
}

#define EBUF_NORM_KERNEL(name, medium)                 \
  template <class T>                                   \
  EBUF_FN void name(Team team, const NormArgs& args) { \
    all_reduce_norm<T, Medium::medium>(team, args);    \
  }
EBUF_NORM_KERNEL(norm_packets1, kPackets1)
EBUF_NORM_KERNEL(norm_packets2, kPackets2)
EBUF_NORM_KERNEL(norm_tiles, kTiles)
EBUF_NORM_KERNEL(norm_direct, kDirect)
#undef EBUF_NORM_KERNEL

}  // namespace ebuf
