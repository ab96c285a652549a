// All-reduce with signals: through the workspace, or zero-copy on symmetric tensors.
//
// The tensor is cut into tiles, and a coop takes a tile. A two-shot tile has a row for each rank,
// which reduces that row and gives the others the result. In a one-shot tile every rank reduces the
// one row. Every method reduces in rank order and rounds once, so all give the same bits.
//
//   push: a row goes to our cell at its reducer; a result, to the second half of that cell.
//   pull: a row waits here in its reducer's cell; a result, in our own.
//   zero-copy: a reducer reads the peers' inputs, and with two shots writes their outputs.
#pragma once

#include "coll/factors.cuh"
#include "coll/workspace.cuh"

namespace ebuf {

EBUF_FN u32 tile_bytes_of(const DevComm& dev_comm, const ReducePlan& plan) {
  return plan.slice_bytes * (plan.method & kAlgoTwoShot ? dev_comm.num_ranks : 1);
}

// Whether the call was planned for other ranks or another workspace, so that its tiles must be cut
// anew.
EBUF_FN bool needs_fitting(const DevComm& dev_comm, const ReducePlan& planned) {
  return EBUF_RARELY(!is_full(dev_comm) || planned.cell_bytes != dev_comm.cell_bytes);
}

EBUF_FN u32 count_tiles(u64 bytes, u32 tile_bytes) { return (bytes + tile_bytes - 1) / tile_bytes; }

// The plan for the present ranks and workspace. `kInCells`: a row must fit in a cell.
template <bool kInCells>
EBUF_FN ReducePlan fitted(const DevComm& dev_comm, ReducePlan plan) {
  if (!needs_fitting(dev_comm, plan)) return plan;
  const u32 cell_capacity =
      dev_comm.cell_bytes / (plan.method == (kAlgoTwoShot | kAlgoPush) ? 2 : 1);
  if (kInCells) plan.slice_bytes = lesser(plan.longest_slice, cell_capacity);
  plan.num_tiles = count_tiles(plan.bytes, tile_bytes_of(dev_comm, plan));
  return plan;
}

// Coop-wide: all-reduces tile `item` of the plan, which is tile `index` of the collective.
template <class T, bool kIsZeroCopy>
EBUF_FN bool reduce_tile(Coop coop, Collective& collective, const ReducePlan& plan, u32 item,
                         u32 index) {
  const DevComm& dev_comm = collective.dev_comm();
  const bool two_shots = plan.method & kAlgoTwoShot, pushes = plan.method & kAlgoPush;
  const u32 tile_bytes = tile_bytes_of(dev_comm, plan);
  const u64 begin = u64{item} * tile_bytes;
  const Steps others{1, dev_comm.num_ranks};
  const Steps self{0, 1};
  const Rows rows{others, plan.slice_bytes, two_shots ? plan.slice_bytes : 0,
                  static_cast<u32>(clip(begin, tile_bytes, plan.bytes))};
  const u64 mine = begin + dev_comm.rank * rows.stride;
  Reduction job{{}, plan.input + mine,         plan.output + mine, {},
                {}, rows.bytes(dev_comm.rank), plan.reduction};

  if constexpr (kIsZeroCopy) {
    // Matching headers show that the peers' tensors are ready, and at the same offsets as ours.
    if (!collective.match()) return false;
    const u64 heap = peer_ptr(dev_comm, dev_comm.rank, 0);
    job.sources = {kHeap, job.input - heap, 0};
    job.copies = {kHeap, job.output - heap, 0};
    if (two_shots) job.copy_steps = others;
    reduce<T>(coop, dev_comm, job);
    return true;
  } else {
    const Tile tile(collective, index);
    const u32 half = dev_comm.cell_bytes / 2;
    if (!tile.await_slot()) return false;

    // First shot: rows go to their reducers.
    Rows staged = rows;
    if (pushes) {
      job.sources = tile.local_cells();
      job.copies = tile.remote_cells(half);
    } else {
      job.sources = two_shots ? tile.remote_cells() : tile.owner_cells();
      job.copies = tile.local_cells();
      if (!two_shots) staged.steps = self;
    }
    if (two_shots) job.copy_steps = pushes ? others : self;
    copy_tile_rows(coop, collective, dev_comm, pushes ? tile.remote_cells() : tile.local_cells(),
                   {kNoBase, plan.input + begin, rows.stride}, staged);
    if (!tile.exchange(1, 0, [&](u32 peer) { return rows.bytes(peer); })) return false;
    collective.each_piece(job.bytes, [&](u32 first, u32 bytes) {
      reduce<T>(coop, dev_comm, job.part(first, bytes));
    });

    // Second shot: results go to everyone.
    if (two_shots) {
      if (!tile.exchange(2, half, [&](u32) { return job.bytes; })) return false;
      copy_tile_rows(coop, collective, dev_comm, {kNoBase, plan.output + begin, rows.stride},
                     pushes ? tile.local_cells(half) : tile.owner_cells(), rows);
    }
    return tile.consume();
  }
}

template <class T, bool kIsZeroCopy>
EBUF_FN void all_reduce_with_signals(Coop coop, const AllReduceArgs& args) {
  Collective collective(coop, args.collective, kIsZeroCopy);
  if (!kIsZeroCopy) collective.allow_by_block();
  const ReducePlan plan = fitted<!kIsZeroCopy>(collective.dev_comm(), args.plan);
  collective.run(
      plan.num_tiles, kIsZeroCopy ? 0 : plan.num_tiles,
      [&](u32 item) { return reduce_tile<T, kIsZeroCopy>(coop, collective, plan, item, item); },
      [&] { return !kIsZeroCopy || release_tensors(collective); });
}

template <class T>
EBUF_FN void all_reduce_tiles(Coop coop, const AllReduceArgs& args) {
  all_reduce_with_signals<T, false>(coop, args);
}

EBUF_FN void all_reduce_general(Coop coop, const GeneralReduceArgs& args) {
  Collective collective(coop, args.call.collective, false);
  collective.allow_by_block();
  ReducePlan plan = fitted<true>(collective.dev_comm(), args.call.plan);
  plan.reduction = with_factor_bank(collective, plan.reduction);
  if (plan.reduction & kHasFactor) {
    collective.agree([&] { return post_factor(collective, args.factor); },
                     [&] { return await_factors(collective); });
  }
  collective.run(
      plan.num_tiles, plan.num_tiles,
      [&](u32 item) { return reduce_tile<General, false>(coop, collective, plan, item, item); },
      [] { return true; });
}

template <class T>
EBUF_FN void all_reduce_zero_copy(Coop coop, const AllReduceArgs& args) {
  all_reduce_with_signals<T, true>(coop, args);
}

}  // namespace ebuf
