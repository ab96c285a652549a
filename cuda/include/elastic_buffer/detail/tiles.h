// Bulk copies and reductions, tuned for each target in `gpu/tiles.cuh` and `host/tiles.h`. They are
// coop-wide, and take any length and alignment.
//
//   copy(coop, to, from, bytes)
//   copy_out_of_line(to, from, bytes)
//     a `copy` that is not inlined, for rare paths
//   copy_with_grid(coop, to, from, bytes, taken)
//     this coop's part of a copy that all coops make; `taken` is a shared counter that starts at 0
//   copy_with_block(coop, to, from, bytes)
//     by a block's first coop, while the others are in `help_to_copy`, until `dismiss_helpers`
//   fill(coop, to, bytes, value)
//     sets each byte
//   copy_rows(coop, dev_comm, to, from, rows)
//     a row for each rank
//   copy_to_ranks(coop, dev_comm, to, steps, also, from, bytes)
//     the same bytes to each rank, and to `also` unless that is 0
//   reduce<T>(coop, dev_comm, job)
#pragma once

#include "numeric.h"

namespace ebuf {

constexpr u32 kNoBase = ~0u;

// One address for each rank.
struct RankAddresses {
  u32 base;    // into `Peer::base`, or kNoBase for a local tensor
  u64 offset;  // from that base
  u64 stride;  // added once for each rank number

  EBUF_FN u64 of(const DevComm& dev_comm, u32 peer) const {
    return (base == kNoBase ? 0 : dev_comm.peers[peer].base[base]) + offset + peer * stride;
  }
  EBUF_FN RankAddresses operator+(u64 bytes) const { return {base, offset + bytes, stride}; }
};

// Some of the ranks: `rank_after(dev_comm, step)` for each step in [begin, end).
struct Steps {
  u32 begin;
  u32 end;
};

// A tile cut into a row for each rank. With a stride of 0 every row is the whole tile.
struct Rows {
  Steps steps;
  u32 row_bytes;
  u32 stride;
  u32 tile_bytes;

  EBUF_FN u32 bytes(u32 peer) const { return clip(u64{peer} * stride, row_bytes, tile_bytes); }
};

// Reduces `bytes` from every rank, in rank order, to `output` and to some of `copies`.
// The copies are aligned to 16 bytes whenever `output` is.
struct Reduction {
  RankAddresses sources;
  u64 input;  // this rank's source, instead of its entry in `sources`
  u64 output;
  RankAddresses copies;
  Steps copy_steps;
  u32 bytes;
  u32 reduction;

  EBUF_FN u64 source(const DevComm& dev_comm, u32 peer) const {
    return peer == dev_comm.rank ? input : sources.of(dev_comm, peer);
  }
  EBUF_FN bool is_aligned() const { return (sources.offset | input | output) % 16 == 0; }
  // The job for `count` of the bytes, from a `first` that keeps their alignment.
  EBUF_FN Reduction part(u32 first, u32 count) const {
    return {sources + first, input + first, output + first, copies + first,
            copy_steps,      count,         reduction};
  }
};

}  // namespace ebuf

#ifdef __CUDACC__
#include "gpu/tiles.cuh"
#else
#include "host/tiles.h"
#endif
