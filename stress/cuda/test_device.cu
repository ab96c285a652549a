// The test device's kernels, which fill, check, sleep and take time stamps. Traces show their
// names. `stress/src/harness/device/host.rs` does the same on the CPU.
#include <stdint.h>

using u8 = uint8_t;
using u64 = unsigned long long;

namespace {

constexpr u8 kPoison = 0xa5;
constexpr int kOffsetBits = 40;
constexpr u64 kGuard = 32;

__device__ u64 first_index() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ u64 stride() { return u64{gridDim.x} * blockDim.x; }

// How many whole vectors the two ranges have, if both are aligned for them.
__device__ u64 num_vectors(const u8* a, const u8* b, u64 bytes) {
  return (reinterpret_cast<u64>(a) | reinterpret_cast<u64>(b)) % 16 == 0 ? bytes / 16 : 0;
}

__device__ void unpack(uint4 vector, float (&values)[8]) {
  const unsigned words[4] = {vector.x, vector.y, vector.z, vector.w};
  for (int i = 0; i < 8; ++i)
    values[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
}

__device__ uint4 pack(const float (&values)[8]) {
  unsigned words[4];
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
        : "=r"(words[i])
        : "f"(values[2 * i + 1]), "f"(values[2 * i]));
  return {words[0], words[1], words[2], words[3]};
}

__device__ float warp_sum(float x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

}  // namespace

// Copies `from`, or poison if it is null, and poisons `guard` bytes on each side.
extern "C" __global__ void rig_fill(u8* to, const u8* from, u64 bytes, u64 guard) {
  const u64 vectors = num_vectors(to, from, bytes);
  const unsigned poison = kPoison * 0x01010101u;
#pragma unroll 4
  for (u64 i = first_index(); i < vectors; i += stride()) {
    reinterpret_cast<uint4*>(to)[i] =
        from ? reinterpret_cast<const uint4*>(from)[i] : uint4{poison, poison, poison, poison};
  }
  for (u64 i = vectors * 16 + first_index(); i < bytes; i += stride()) {
    to[i] = from ? from[i] : kPoison;
  }
  if (const u64 i = first_index(); i < guard) (to - guard)[i] = to[bytes + i] = kPoison;
}

// Adds to the result: bytes checked, bytes wrong, and the least of (id, offset) among the wrong.
// Offsets are reported plus kGuard, so that those in the first guard are not negative.
extern "C" __global__ void rig_check(const u8* actual, const u8* expected, u64 bytes, u64 guard,
                                     u64 id, u64* result) {
  u64 wrong = 0;
  u64 first = ~0ull;
  const auto compare = [&](u64 offset, u8 value) {
    if ((actual - guard)[offset] == value) return;
    ++wrong;
    first = min(first, offset);
  };
  const u64 vectors = num_vectors(actual, expected, bytes);
  for (u64 i = first_index(); i < vectors; i += stride()) {
    const uint4 a = reinterpret_cast<const uint4*>(actual)[i];
    const uint4 b = reinterpret_cast<const uint4*>(expected)[i];
    if (a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w) continue;
    for (u64 j = 16 * i; j < 16 * i + 16; ++j) compare(guard + j, expected[j]);
  }
  for (u64 i = vectors * 16 + first_index(); i < bytes; i += stride()) {
    compare(guard + i, expected[i]);
  }
  if (const u64 i = first_index(); i < guard) {
    compare(i, kPoison);
    compare(guard + bytes + i, kPoison);
  }
  if (first_index() == 0) atomicAdd(&result[0], bytes);
  if (wrong) {
    atomicAdd(&result[1], wrong);
    atomicMin(&result[2], id << kOffsetBits | (first + kGuard - guard));
  }
}

extern "C" __global__ void rig_flip(u8* byte) { *byte ^= 1; }

extern "C" __global__ void rig_sleep(u64 cycles) {
  for (const long long start = clock64(); static_cast<u64>(clock64() - start) < cycles;) {
  }
}

extern "C" __global__ void rig_stamp(u64* stamp) {
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*stamp));
}

// The residual add and RMSNorm of bf16 that an engine would run after an all-reduce: a block for
// each row, which it reads once and keeps in registers.
extern "C" __global__ void __launch_bounds__(1024, 2)
    rig_norm(uint4* rows, uint4* residual, const uint4* weight, u64 vectors, u64 epsilon) {
  __shared__ float sums[32];
  const bool inside = threadIdx.x < vectors;
  const u64 index = blockIdx.x * vectors + threadIdx.x;
  float x[8], other[8], squares = 0;
  uint4 weights{};
  if (inside) {
    unpack(rows[index], x);
    unpack(residual[index], other);
    weights = weight[threadIdx.x];
    for (int i = 0; i < 8; ++i) x[i] += other[i];
    unpack(residual[index] = pack(x), x);
    for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
  }
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0.0f);
  if (!inside) return;
  const float scale =
      1.0f / sqrtf(squares / static_cast<float>(8 * vectors) + __uint_as_float(epsilon));
  unpack(weights, other);
  for (int i = 0; i < 8; ++i) x[i] = x[i] * scale * other[i];
  rows[index] = pack(x);
}
