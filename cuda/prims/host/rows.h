// The primitives of `prims/rows.h` for a CPU thread.
#pragma once

#include <cmath>
#include <vector>

namespace ebuf {

struct Vector {
  u64 words[2];
};

inline u64 cache_policy(bool) { return 0; }
inline Vector load_vector(u64 address, u64 = 0) { return *at<const Vector>(address); }
inline void store_vector(u64 address, Vector vector, u64 = 0) { *at<Vector>(address) = vector; }

inline RowRef* list_memory() {
  thread_local RowRef list[kMaxListRows];
  return list;
}

inline u64 block_scratch() {
  thread_local std::vector<u32> scratch(kMoeScratchBytes / 4);
  return reinterpret_cast<u64>(scratch.data());
}

template <class F>
RowList collect(Coop, u32 n, F f) {
  RowRef* items = list_memory();
  u32 count = 0;
  for (u32 i = 0; i < n && count < kMaxListRows; ++i) {
    if (const RowRef row = f(i); row.address) items[count++] = row;
  }
  return {items, count};
}

inline void copy_to_list(Coop coop, const RowList& list, u32 at, u64 from, u32 bytes, bool, u64) {
  for (u32 i = 0; i < list.count; ++i) copy(coop, list[i].address + at, from, bytes);
}

inline void quantize_to_list(Coop coop, const RowList& list, u32 first, u32 count, u64 from,
                             bool power_of_two) {
  for (u32 begin = first; list.count && begin < first + count; begin += kScaleGroup) {
    const BF16* values = at<const BF16>(from) + begin;
    float largest = 0;
    for (u32 i = 0; i < kScaleGroup; ++i) {
      const float magnitude = std::fabs(widen(values[i]));
      largest = magnitude > largest ? magnitude : largest;  // a NaN does not count
    }
    const float scale = scale_for(largest, power_of_two), inverse = 1.0f / scale;
    u8 packed[kScaleGroup];
    for (u32 i = 0; i < kScaleGroup; ++i) packed[i] = to_e4m3(widen(values[i]) * inverse);
    copy_to_list(coop, list, begin, reinterpret_cast<u64>(packed), kScaleGroup, false, 0);
    for (u32 i = 0; i < list.count; ++i) at<float>(list[i].extra)[begin / kScaleGroup] = scale;
  }
}

}  // namespace ebuf
