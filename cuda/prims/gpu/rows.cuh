// The primitives of `prims/rows.h` for a warp.
#pragma once

namespace ebuf {

using Vector = uint4;

// The most warps in a block that uses lists.
constexpr u32 kListWarps = 24;
static_assert(kPieceBytes == kBatchBytes);

EBUF_FN RowRef* list_memory(Coop coop) {
  __shared__ RowRef lists[kListWarps][kMaxListRows];
  return lists[coop.warp_id()];
}

// The block's `kMoeScratchBytes` of shared memory, in the kernels that are launched with them.
EBUF_FN u64 block_scratch() {
  extern __shared__ uint4 scratch[];
  return reinterpret_cast<u64>(scratch);
}

template <class F>
EBUF_FN RowList collect(Coop coop, u32 n, F f) {
  RowRef* items = list_memory(coop);
  u32 count = 0;
  __syncwarp();
  EBUF_LOOP for (u32 first = 0; first < n; first += kWarp) {
    const RowRef row = first + coop.lane() < n ? f(first + coop.lane()) : RowRef{};
    const u32 present = __ballot_sync(~0u, row.address != 0);
    if (row.address)
      items[(count + __popc(present & ((1u << coop.lane()) - 1))) % kMaxListRows] = row;
    count += __popc(present);
  }
  __syncwarp();
  return {items, lesser(count, kMaxListRows)};
}

EBUF_FN void copy_to_list(Coop coop, const RowList& list, u32 at, u64 from, u32 bytes, bool aligned,
                          u64 policy) {
  if (EBUF_RARELY(!aligned)) {
    for (u32 i = 0; i < list.count; ++i) copy_out_of_line(list[i].address + at, from, bytes);
    return;
  }
  const u32 first = coop.lane() * 16;
  const auto across = [&](auto f) {
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (first + k * kLineBytes < bytes) f(k);
    }
  };
  uint4 vectors[kDepth] = {};
  if (list.count)
    across([&](u32 k) { vectors[k] = load_vector(from + first + k * kLineBytes, policy); });
  EBUF_LOOP for (u32 i = 0; i < list.count; ++i) {
    const u64 to = list[i].address + at + first;
    across([&](u32 k) { store_vector(to + k * kLineBytes, vectors[k], policy); });
  }
}

EBUF_FN u32 to_e4m3_pair(float low, float high) {
#if EBUF_HAS_E4M3
  return narrow_to_e4m3(low, high);
#else
  return to_e4m3(low) | to_e4m3(high) << 8;
#endif
}

// A lane has 8 values of each line, so half a warp has the values of one scale.
EBUF_FN void quantize_to_list(Coop coop, const RowList& list, u32 first, u32 count, u64 from,
                              bool power_of_two) {
  if (!list.count) return;
  constexpr u32 kLineValues = kLineBytes / 2;
  const u32 mine = coop.lane() * 8;
  uint4 vectors[kDepth] = {};
  EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
    if (mine + k * kLineValues < count)
      vectors[k] = load_vector(from + 2 * (first + mine) + k * kLineBytes);
  }
  u64 packed[kDepth];
  float kept = 0;  // the scale of line `lane % 16`, for this half of the warp
  EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
    BF16 items[8];
    memcpy(items, &vectors[k], 16);
    float largest = 0;
    EBUF_UNROLL for (u32 i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(widen(items[i])));
    EBUF_UNROLL for (u32 step = 1; step < 16; step *= 2) largest =
        fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
    const float scale = scale_for(largest, power_of_two), inverse = 1.0f / scale;
    if (coop.lane() % 16 == k) kept = scale;
    packed[k] = 0;
    EBUF_UNROLL for (u32 i = 0; i < 8; i += 2) {
      packed[k] |= u64{to_e4m3_pair(widen(items[i]) * inverse, widen(items[i + 1]) * inverse)}
                   << 8 * i;
    }
  }
  const u32 group = coop.lane() % 16 * 2 + coop.lane() / 16;
  EBUF_LOOP for (u32 i = 0; i < list.count; ++i) {
    const RowRef row = list[i];
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (mine + k * kLineValues < count)
        *at<u64>(row.address + first + mine + k * kLineValues) = packed[k];
    }
    if (group * kScaleGroup < count) at<float>(row.extra)[first / kScaleGroup + group] = kept;
  }
}

}  // namespace ebuf
