// Selects the primitives that differ between the two targets, a GPU and the host back end's CPU
// threads. Both offer:
//
// - `Coop`: the threads that run shared code together, which are a warp or one CPU thread.
//   `each(n, f)` and `all(n, f)` spread indices over them, `first(f)` runs once, and `one(f)` also
//   shares the result; `find` gives the first index that passes a test, and `scan` running sums.
//   All order the coop's memory accesses before and after. The coops of a block are resident
//   together.
// - Loads and stores of 64-bit words: acquire and release at system scope, `flag` for words that
//   carry their own tag, and `local` for words that stay on this device.
// - `Backoff`, `ring_doorbell` and `now_ns`, from which `wait` is built; and `sleep_briefly` and
//   `trap`, for failures.
// - `enter_block`, `await_previous_kernel` and `launch_dependents`, which begin and end a kernel.
// - Conversions of 16-bit floats.
//
// In comments, "coop-wide" and "block-wide" mean that every thread of the coop or block must call
// the function, and "one thread" that a thread calls it alone.
//
// A small operation lasts as long as one warp takes to fetch and run its instructions, at 2 ns each
// or more. So whatever is rare goes in an `EBUF_COLD` function, which takes its arguments by value.
#pragma once

#include "abi.h"

#define EBUF_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace ebuf {
struct F16 {
  u16 bits;
};
struct BF16 {
  u16 bits;
};
}  // namespace ebuf

#ifdef __CUDACC__
#include "gpu/coop.cuh"
#else
#include "host/coop.h"
#endif

namespace ebuf {

template <class T>
EBUF_FN T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
EBUF_FN T lesser(T a, T b) {
  return b < a ? b : a;
}

// How much of [begin, begin + size) lies below `end`.
EBUF_FN u64 clip(u64 begin, u64 size, u64 end) {
  return begin < end ? lesser(size, end - begin) : 0;
}

EBUF_FN bool is_active(const DevComm& dev_comm, u32 slot) {
  return dev_comm.active[slot / 32] >> slot % 32 & 1;
}

// An active rank slot's number in `StateRegion::active`.
EBUF_FN u32 active_before(const DevComm& dev_comm, u32 slot) {
  u32 count = count_bits(dev_comm.active[slot / 32] & ((1u << slot % 32) - 1));
  EBUF_LOOP for (u32 word = 0; word < slot / 32; ++word) count += count_bits(dev_comm.active[word]);
  return count;
}

// Whether no rank slot is vacant, which is what calls are planned for. `dev_comm` must be the
// collectives' (`StateRegion::active`).
EBUF_FN bool is_full(const DevComm& dev_comm) { return dev_comm.num_ranks == dev_comm.capacity; }

// The rank `step` after ours, wrapping round. Visiting peers in this order spreads the load over
// the links.
EBUF_FN u32 rank_after(const DevComm& dev_comm, u32 step) {
  const u32 peer = dev_comm.rank + step;
  return peer < dev_comm.num_ranks ? peer : peer - dev_comm.num_ranks;
}

}  // namespace ebuf
