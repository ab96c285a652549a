// Hierarchical all-reduce, which sums within each host before anything crosses between hosts.
//
// A *rail* is the ranks that have the same local rank, one on each host. A tile has a row for each
// rail, and on each host the rail's rank handles that row:
//
//   1. It reduces the row over its host, and rounds.
//   2. It makes a two-shot all-reduce of the result with its rail.
//   3. It copies the result to the other ranks of its host.
//
// So 2(H - 1)/H of the tensor leaves each of H hosts, spread over the rails and their NICs. A
// rank's host and rail have no peer in common, so the signals of two shots serve for all four
// exchanges. Between the steps the row waits in the output.
#pragma once

#include "coll/all_reduce/signals.cuh"

namespace ebuf {

template <class T>
EBUF_COLD void reduce_among(Coop coop, const DevComm* ranks, Reduction job) {
  reduce<T>(coop, *ranks, job);
}

// Coop-wide: `job.reduction` is a `general_reduction`, of a type and an operation that have kernels
// of their own. Between hosts, the time to choose among them does not count.
EBUF_COLD void reduce_common(Coop coop, const DevComm* ranks, Reduction job) {
  const u32 type = reduction_type(job.reduction);
  job.reduction = reduction_operation(job.reduction);
  if (type == kTypeF16) return reduce_among<F16>(coop, ranks, job);
  if (type == kTypeBf16) return reduce_among<BF16>(coop, ranks, job);
  if (type == kTypeF32) return reduce_among<float>(coop, ranks, job);
  if (type == kTypeF64) return reduce_among<double>(coop, ranks, job);
  if (type == kTypeI32) return reduce_among<int32_t>(coop, ranks, job);
  reduce_among<int64_t>(coop, ranks, job);
}

EBUF_FN void reduce_row(Coop coop, const Collective& collective, const DevComm& ranks,
                        const Reduction& job) {
  collective.each_piece(job.bytes, [&](u32 first, u32 bytes) {
    reduce_common(coop, &ranks, job.part(first, bytes));
  });
}

// As `Tile::exchange`, among the ranks of `sub_comm`. `bytes` takes their numbers in it.
template <class Bytes>
EBUF_FN bool exchange_within(Coop coop, const Collective& collective, const SubComm& sub_comm,
                             const Tile& tile, u32 shot, u32 offset, Bytes bytes) {
  const auto each_other = [&](auto f) {
    return coop.all(sub_comm.dev_comm.num_ranks - 1,
                    [&](u32 i) { return f(rank_after(sub_comm.dev_comm, i + 1)); });
  };
  const auto tell = [&](u32 i) {
    return tile.announce(sub_comm.members[i], shot, offset, bytes(i));
  };
  const auto await = [&](u32 i) { return tile.await(sub_comm.members[i], shot); };
  return collective.once([&] { return each_other(tell) && each_other(await); });
}

// Step 2: all-reduces the `bytes` at `row` in place, over the rail.
EBUF_FN bool reduce_along_rail(Coop coop, const Collective& collective, const SubComm& rail,
                               const Tile& tile, const ReducePlan& plan, u64 row, u32 bytes) {
  const u32 half = rail.dev_comm.cell_bytes / 2, slice = plan.slice_bytes;
  const Rows slices{{1, rail.dev_comm.num_ranks}, slice, slice, bytes};
  const u64 mine = row + rail.dev_comm.rank * slice;
  const Reduction job{tile.local_cells(),      mine,         mine,
                      tile.remote_cells(half), slices.steps, slices.bytes(rail.dev_comm.rank),
                      plan.reduction};
  copy_tile_rows(coop, collective, rail.dev_comm, tile.remote_cells(), {kNoBase, row, slice},
                 slices);
  if (!exchange_within(coop, collective, rail, tile, 1, 0, [&](u32 i) { return slices.bytes(i); }))
    return false;
  reduce_row(coop, collective, rail.dev_comm, job);
  if (!exchange_within(coop, collective, rail, tile, 2, half, [&](u32) { return job.bytes; }))
    return false;
  copy_tile_rows(coop, collective, rail.dev_comm, {kNoBase, row, slice}, tile.local_cells(half),
                 slices);
  return true;
}

EBUF_FN bool reduce_tile_hierarchical(Coop coop, const Collective& collective,
                                      const ReducePlan& plan, u32 item) {
  const Hosts& hosts = hosts_of(collective.dev_comm());
  const DevComm& local = hosts.local.dev_comm;
  const u32 half = local.cell_bytes / 2, num_rails = hosts.num_rails;
  const u32 row_bytes = plan.slice_bytes * hosts.count;
  const u64 begin = u64{item} * row_bytes * num_rails, mine = begin + local.rank * row_bytes;
  const Rows rows{{1, local.num_ranks},
                  row_bytes,
                  row_bytes,
                  static_cast<u32>(clip(begin, row_bytes * num_rails, plan.bytes))};
  const Tile tile(collective, item);
  const auto sync_host = [&](u32 shot) {
    return exchange_within(coop, collective, hosts.local, tile, shot, 0, [](u32) { return 0u; });
  };

  // Step 1: each row goes to its rail's rank on this host, which reduces it.
  if (!tile.await_slot()) return false;
  copy_tile_rows(coop, collective, local, tile.remote_cells(),
                 {kNoBase, plan.input + begin, row_bytes}, rows);
  if (!sync_host(1)) return false;
  if (local.rank < num_rails) {
    const u64 row = plan.output + mine;
    const u32 bytes = rows.bytes(local.rank);
    reduce_row(coop, collective, local,
               {tile.local_cells(), plan.input + mine, row, {}, {}, bytes, plan.reduction});
    collective.all_of_item(true);
    // Step 2.
    // Only a small buffer gets here.
    const SubComm& rail = reinterpret_cast<const SubComm&>(hosts.rail);
    if (!reduce_along_rail(coop, collective, rail, tile, plan, row, bytes)) return false;
    collective.all_of_item(true);
    // Step 3: the result goes to the cells of this host's ranks, and from there to their outputs.
    collective.each_piece(bytes, [&](u32 first, u32 count) {
      copy_to_ranks(coop, local, tile.remote_cells(half + first), rows.steps, 0, row + first,
                    count);
    });
  }
  if (!sync_host(2)) return false;
  copy_tile_rows(coop, collective, local, {kNoBase, plan.output + begin, row_bytes},
                 tile.local_cells(half), rows);
  return tile.consume();
}

EBUF_FN void all_reduce_hierarchical(Coop coop, const AllReduceArgs& args) {
  Collective collective(coop, args.collective, false);
  collective.allow_by_block();
  // The hosts may not be those that the call was planned for.
  const Hosts& hosts = hosts_of(collective.dev_comm());
  const u32 count = hosts.count, num_rails = hosts.num_rails;
  ReducePlan plan = args.plan;
  plan.slice_bytes =
      hierarchical_slice_bytes(plan.longest_slice, collective.dev_comm().cell_bytes, count);
  const u32 num_tiles = count_tiles(plan.bytes, plan.slice_bytes * count * num_rails);
  collective.run(
      num_tiles, num_tiles,
      [&](u32 item) { return reduce_tile_hierarchical(coop, collective, plan, item); },
      [] { return true; });
}

}  // namespace ebuf
