// The GPU's side of `target.h`. A coop is a warp: while one waits for a peer, the SM's other warps
// move data.
#pragma once

#include "ptx.cuh"

namespace ebuf {

constexpr u32 kWarp = 32;
constexpr u32 kCoopThreads = kWarp;

struct Coop {
  EBUF_FN u32 lane() const { return threadIdx.x % kWarp; }
  // The coop's index in the grid. Consecutive coops are on different SMs, so a little work still
  // spreads over all of them.
  EBUF_FN u32 index() const { return threadIdx.x / kWarp * gridDim.x + blockIdx.x; }
  EBUF_FN u32 count() const { return blockDim.x / kWarp * gridDim.x; }

  EBUF_FN u32 warp_id() const { return threadIdx.x / kWarp; }  // in its block
  EBUF_FN u32 block_coops() const { return blockDim.x / kWarp; }
  EBUF_FN u32 block() const { return blockIdx.x; }
  EBUF_FN u32 num_blocks() const { return gridDim.x; }
  // Block-wide: a barrier that gives whether every thread brought `ok`. It orders the block's
  // memory accesses before and after.
  EBUF_FN bool all_in_block(bool ok) const { return __syncthreads_and(ok); }
  // A barrier that orders the coop's memory accesses.
  EBUF_FN void sync() const { __syncwarp(); }

  template <class F>
  EBUF_FN void each(u32 n, F f) const {
    __syncwarp();
    EBUF_LOOP for (u32 i = lane(); i < n; i += kWarp) f(i);
    __syncwarp();
  }

  // Runs `f` on the first thread.
  template <class F>
  EBUF_FN void first(F f) const {
    __syncwarp();
    if (lane() == 0) f();
    __syncwarp();
  }

  template <class F>
  EBUF_FN bool all(u32 n, F f) const {
    bool ok = true;
    each(n, [&](u32 i) { ok = ok && f(i); });
    return __all_sync(~0u, ok);
  }

  // The least i from `begin` to before `end` for which `f(i)` holds, or else `end`. It may call `f`
  // for greater ones too.
  template <class F>
  EBUF_FN u32 find(u32 begin, u32 end, F f) const {
    EBUF_LOOP for (; begin < end; begin += kWarp) {
      const u32 found = __ballot_sync(~0u, begin + lane() < end && f(begin + lane()));
      __syncwarp();
      if (found) return begin + __ffs(found) - 1;
    }
    return end;
  }

  template <class F>
  EBUF_FN u64 one(F f) const {
    u64 result = 0;
    first([&] { result = f(); });
    return __shfl_sync(~0u, result, 0);
  }

  // Calls `f(i, sum)` for each i below `n`, with the sum of `value` before it, and gives the total.
  template <class Value, class F>
  EBUF_FN u32 scan(u32 n, Value value, F f) const {
    u32 total = 0;
    __syncwarp();
    EBUF_LOOP for (u32 i = lane(); i - lane() < n; i += kWarp) {
      const u32 own = i < n ? value(i) : 0;
      u32 sum = own;
      EBUF_UNROLL for (u32 step = 1; step < kWarp; step *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, sum, step);
        sum += lane() >= step ? earlier : 0;
      }
      if (i < n) f(i, total + sum - own);
      total += __shfl_sync(~0u, sum, kWarp - 1);
    }
    __syncwarp();
    return total;
  }

  // The whole block calls this, and gets what `f` gives on its first thread.
  template <class F>
  EBUF_FN u64 one_in_block(F f) const {
    __shared__ u64 shared;
    if (threadIdx.x == 0) shared = f();
    __syncthreads();
    const u64 result = shared;
    __syncthreads();
    return result;
  }
};

// The pause between polls. It spins, and after about 100 us sleeps, which leaves the SM to its
// other warps. `pause` is true when it is time for the slow checks, which cross PCIe.
class Backoff {
 public:
  EBUF_FN bool pause(const DevComm&) {
    if (polls_ >= kPeriod) __nanosleep(256);
    return ++polls_ % kPeriod == 0;
  }

 private:
  static constexpr u32 kPeriod = 512;
  u32 polls_ = 0;
};

EBUF_FN void sleep_briefly() { __nanosleep(10000); }

// A call returns before its kernels run.
constexpr bool kQueuesCalls = true;

// No wait on a GPU needs waking, so doorbells do nothing.
constexpr bool kSleeps = false;
EBUF_FN void ring_doorbell(u64) {}

EBUF_FN u32 count_bits(u32 bits) { return __popc(bits); }
// Other threads of the block may be setting bits of the same word.
EBUF_FN void set_bits(u32* word, u32 bits) { atomicOr(word, bits); }

// The block's instance of `T`, which starts with any content.
template <class T>
EBUF_FN T& block_shared() {
  __shared__ T shared;
  return shared;
}

// Adds to a word of `block_shared` memory, and gives its old value.
EBUF_FN u32 add_in_block(u32* word, u32 value) { return atomicAdd(word, value); }

// The time for a profiler's record. Reading it does not depend on whether the profiler is on.
EBUF_FN u64 timestamp(const DevComm&) { return now_ns(); }

// Brings the start of a tensor into the L2 cache, a line for each thread of the grid.
EBUF_FN void prefetch_in_grid(u64 address, u32 bytes) {
  const u32 offset = (blockIdx.x * blockDim.x + threadIdx.x) * 128;
  if (offset < bytes) prefetch(address + offset);
}

// As `prefetch_in_grid`, with a line for each thread of one block.
EBUF_FN void prefetch_in_block(u64 address, u32 bytes) {
  if (threadIdx.x * 128 < bytes) prefetch(address + threadIdx.x * 128);
}

EBUF_FN u32 dynamic_shared_bytes() {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// Block-wide, at the start of a kernel. It copies the `DevComm` at `address` to shared memory,
// since every acquire empties L1, and returns the copy. The first coop runs `lead()`, whose result
// on the first thread becomes every thread's `entry`. The loads of both are in flight together.
// A large buffer launches its kernels with dynamic shared memory for the copy, which is always more
// than a small one gives any.
template <class Entry, class Lead>
EBUF_FN const DevComm& enter_block(u64 address, Entry& entry, Lead lead) {
  __shared__ uint4 fixed[(offsetof(DevComm, peers) + kMaxSmallRanks * sizeof(Peer)) / 16];
  extern __shared__ uint4 scratch[];
  __shared__ Entry shared;
  static_assert(offsetof(DevComm, peers) % 16 == 0 && sizeof(Peer) % 16 == 0);
  const auto vectors = [](u32 ranks) {
    return (offsetof(DevComm, peers) + ranks * sizeof(Peer)) / 16;
  };
  constexpr u32 kEach = 3;
  constexpr u32 kFirst = kEach * kWarp;  // enough for nine ranks
  // The shuffle keeps the address in a register. Otherwise each use works it out anew, slowly.
  const u32 chosen = dynamic_shared_bytes() > kMoeScratchBytes ? __cvta_generic_to_shared(scratch)
                                                               : __cvta_generic_to_shared(fixed);
  const u32 shared_address = __shfl_sync(~0u, chosen, 0);
  uint4* copy = static_cast<uint4*>(__cvta_shared_to_generic(shared_address));
  uint4 loaded[kEach] = {};
  if (threadIdx.x < kWarp) {
    EBUF_UNROLL for (u32 k = 0; k < kEach; ++k) {
      loaded[k] = load_vector(address + (k * kWarp + threadIdx.x) * 16);
    }
  }
  await_previous_kernel();
  if (threadIdx.x < kWarp) {
    const Entry found = lead();
    if (threadIdx.x == 0) shared = found;
    EBUF_UNROLL for (u32 k = 0; k < kEach; ++k) copy[k * kWarp + threadIdx.x] = loaded[k];
  }
  __syncthreads();
  const DevComm& dev_comm = *reinterpret_cast<const DevComm*>(copy);
  if (const u32 count = vectors(dev_comm.num_ranks); EBUF_RARELY(count > kFirst)) {
    EBUF_LOOP for (u32 i = kFirst + threadIdx.x; i < count; i += blockDim.x) {
      copy[i] = load_vector(address + i * 16);
    }
    __syncthreads();
  }
  entry = shared;
  return dev_comm;
}

// Write access to the block's copy from `enter_block`. All coops of the block must make the same
// changes.
EBUF_FN DevComm& writable_dev_comm(const DevComm& dev_comm) {
  return const_cast<DevComm&>(dev_comm);
}

}  // namespace ebuf
