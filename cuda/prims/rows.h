// Coop-wide primitives on the rows of MoE tokens. `gpu/rows.cuh` and `host/rows.h` define the first
// three.
//
//   collect(coop, n, f)
//     a RowList of those `f(i)` that have an address, in order
//   copy_to_list(coop, list, at, from, bytes, aligned, policy)
//     copies up to `kPieceBytes`, to `at` bytes into each row of the list
//   quantize_to_list(coop, list, first, count, from, power_of_two)
//     up to `kPieceBytes` of a bf16 row as e4m3 to each `address`, and its scales to each `extra`
//   sum_list<In, Out>(coop, list, job, aligned)
#pragma once

#include "elastic_buffer/detail/tiles.h"

namespace ebuf {

// A token has a row on at most top-k ranks, so only a damaged handle could make a list longer.
constexpr u32 kMaxListRows = 64;

// The values that have one scale in common.
constexpr u32 kScaleGroup = 128;

// A row's address, and a word of the caller's: a weight, a row number or the address of scales.
struct RowRef {
  u64 address;
  u64 extra;
};

// A list is valid until its coop's next `collect`.
struct RowList {
  const RowRef* items;
  u32 count;

  EBUF_FN const RowRef& operator[](u32 i) const { return items[i]; }
  EBUF_FN RowList without_first(u32 n) const { return {items + n, count - n}; }
};

// The scale that brings a group's largest magnitude within e4m3's 448.
EBUF_FN float scale_for(float largest, bool power_of_two) {
  const float scale = (largest > 1e-4f ? largest : 1e-4f) / 448.0f;
  return power_of_two ? bits_float((float_bits(scale) + 0x7fffff) & 0x7f800000) : scale;
}

// Rounds to nearest even and saturates, with the same bits as the GPUs' own instruction.
EBUF_FN u32 to_e4m3(float x) {
  const u32 bits = float_bits(x), magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7f;
  // Floats just above 2^14 are 2^-9 apart, like subnormal e4m3: the addition rounds.
  const u32 subnormal = float_bits(bits_float(magnitude) + 16384.0f) - float_bits(16384.0f);
  const u32 normal = (magnitude - ((127 - 7) << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  return (bits >> 24 & 0x80) |
         (magnitude < float_bits(0.015625f) ? subnormal : lesser(normal, 0x7eu));
}

}  // namespace ebuf

#ifdef __CUDACC__
#include "gpu/rows.cuh"
#else
#include "host/rows.h"
#endif

namespace ebuf {

// Some elements of a row, in one or two accesses. They are aligned unless there is only one.
template <class T, u32 kCount>
struct Pack {
  T items[kCount];

  EBUF_FN static Pack load(u64 address, u64 policy) {
    Pack pack;
    if constexpr (kCount == 1) {
      pack.items[0] = *at<const T>(address);
    } else if constexpr (sizeof(Pack) == 8) {
      const u64 word = *at<const u64>(address);
      memcpy(&pack, &word, 8);
    } else {
      EBUF_UNROLL for (u32 i = 0; i < sizeof(Pack); i += 16) {
        const Vector vector = load_vector(address + i, policy);
        memcpy(reinterpret_cast<u8*>(&pack) + i, &vector, 16);
      }
    }
    return pack;
  }

  EBUF_FN static void store(u64 address, const float (&values)[kCount], u64 policy) {
    T items[kCount + 1];
    EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 4) {
        items[i] = values[i];
      } else if (i % 2 == 0) {
        narrow(values[i], values[(i + 1) % kCount], items[i], items[i + 1]);
      }
    }
    if constexpr (kCount == 1) {
      *at<T>(address) = items[0];
    } else if constexpr (sizeof(Pack) == 8) {
      u64 word;
      memcpy(&word, items, 8);
      *at<u64>(address) = word;
    } else {
      EBUF_UNROLL for (u32 i = 0; i < sizeof(Pack); i += 16) {
        Vector vector;
        memcpy(&vector, reinterpret_cast<const u8*>(items) + i, 16);
        store_vector(address + i, vector, policy);
      }
    }
  }
};

// Elements [begin, end) of a sum of rows.
struct RowSum {
  u32 begin;
  u32 end;
  u64 output;
  u64 policy;     // for the L2 cache
  u64 biases[2];  // rows like the output, or 0
};

template <class In, class Out, u32 kCount>
EBUF_FN void sum_packs(Coop coop, const RowList& list, const RowSum& job) {
  constexpr u32 kWidth = 4, kGroup = 2;  // packs of each row, and rows, in flight
  constexpr u32 kLine = kCoopThreads * kCount;
  coop.each(kCoopThreads, [&](u32 thread) {
    EBUF_LOOP for (u32 first = job.begin + thread * kCount; first < job.end;
                   first += kWidth * kLine) {
      const auto across = [&](auto f) {
        EBUF_UNROLL for (u32 w = 0; w < kWidth; ++w) {
          if (first + w * kLine < job.end) f(w, u64{first + w * kLine});
        }
      };
      float sums[kWidth][kCount] = {};
      EBUF_LOOP for (u32 group = 0; group < list.count; group += kGroup) {
        Pack<In, kCount> loaded[kGroup][kWidth] = {};
        EBUF_UNROLL for (u32 g = 0; g < kGroup; ++g) {
          if (group + g >= list.count) break;
          const u64 row = list[group + g].address;
          across([&](u32 w, u64 i) {
            loaded[g][w] = Pack<In, kCount>::load(row + i * sizeof(In), job.policy);
          });
        }
        EBUF_UNROLL for (u32 g = 0; g < kGroup; ++g) {
          if (group + g >= list.count) break;
          const float weight = bits_float(list[group + g].extra);
          EBUF_UNROLL for (u32 i = 0; i < kWidth * kCount; ++i) {
            sums[i / kCount][i % kCount] += weight * widen(loaded[g][i / kCount].items[i % kCount]);
          }
        }
      }
      EBUF_UNROLL for (u32 b = 0; b < 2; ++b) {
        if (!job.biases[b]) continue;
        across([&](u32 w, u64 i) {
          const auto bias = Pack<Out, kCount>::load(job.biases[b] + i * sizeof(Out), job.policy);
          EBUF_UNROLL for (u32 j = 0; j < kCount; ++j) sums[w][j] += widen(bias.items[j]);
        });
      }
      across([&](u32 w, u64 i) {
        Pack<Out, kCount>::store(job.output + i * sizeof(Out), sums[w], job.policy);
      });
    }
  });
}

// Adds up each row of the list times the weight in its `extra`, and then the biases. It sums from
// zero in f32, and rounds once. `aligned`: every row starts and ends on 16 bytes.
template <class In, class Out>
EBUF_FN void sum_list(Coop coop, const RowList& list, const RowSum& job, bool aligned) {
  if (EBUF_RARELY(!aligned)) return sum_packs<In, Out, 1>(coop, list, job);
  sum_packs<In, Out, 16 / sizeof(In)>(coop, list, job);
}

}  // namespace ebuf
