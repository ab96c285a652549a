// Loops that spread indices over the threads of a block or of some coops, for the MoE kernels.
#pragma once

#include "elastic_buffer/detail/target.h"

namespace ebuf {

// Block-wide: calls `f(i)` for each i below `n`. It ends in a barrier, and gives whether every
// call, and every thread's `ok`, was true.
template <class F>
EBUF_FN bool all_in_block(Coop coop, u32 n, F f, bool ok = true) {
  const u32 threads = coop.block_coops() * kCoopThreads;
  coop.each(kCoopThreads, [&](u32 thread) {
    EBUF_LOOP for (u32 i = coop.warp_id() * kCoopThreads + thread; i < n; i += threads) ok &= f(i);
  });
  return coop.all_in_block(ok);
}

// As `all_in_block`, for an `f` that cannot fail.
template <class F>
EBUF_FN void each_in_block(Coop coop, u32 n, F f) {
  all_in_block(coop, n, [&](u32 i) { return f(i), true; });
}

// Spreads `f` over the threads of `coops` coops, of which this one is number `index`.
template <class F>
EBUF_FN void each_in_coops(Coop coop, u32 index, u32 coops, u64 n, F f) {
  coop.each(kCoopThreads, [&](u32 thread) {
    EBUF_LOOP for (u64 i = index * kCoopThreads + thread; i < n; i += coops * kCoopThreads) f(i);
  });
}

// The last coops are the least likely to have rows to move.
EBUF_FN bool is_last_in_block(Coop coop) { return coop.warp_id() == coop.block_coops() - 1; }

EBUF_FN u32& word_at(u64 address, u64 index) { return at<u32>(address)[index]; }

}  // namespace ebuf
