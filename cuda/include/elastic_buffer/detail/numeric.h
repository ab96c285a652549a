// The arithmetic of a reduction, the same bit for bit on every target.
#pragma once

#include <string.h>

#include <type_traits>

#include "target.h"

namespace ebuf {

// 16-bit floats accumulate in f32; other types in themselves.
template <class T>
EBUF_FN T widen(T x) {
  return x;
}

template <class T>
using Wide = std::conditional_t<sizeof(T) == 2, float, T>;

// A NaN wins a minimum or a maximum, and the earlier of two equal values stays. Integers wrap.
template <u32 kReduction, class W>
EBUF_FN W combine(W a, W b) {
  if constexpr (kReduction == kMin) {
    return b < a || b != b ? b : a;
  } else if constexpr (kReduction == kMax) {
    return b > a || b != b ? b : a;
  } else if constexpr (std::is_integral_v<W>) {
    using Bits = std::make_unsigned_t<W>;
    return static_cast<W>(static_cast<Bits>(a) + static_cast<Bits>(b));
  } else {
    return a + b;
  }
}

// Calls `f` with the way to combine as a compile-time constant. An average is a sum until the end.
template <class F>
EBUF_FN auto with_combiner(u32 reduction, F f) {
  if (reduction == kMin) return f(std::integral_constant<u32, kMin>{});
  if (reduction == kMax) return f(std::integral_constant<u32, kMax>{});
  return f(std::integral_constant<u32, kSum>{});
}

// A sum can overflow where the average does not. So an average also sums its values divided by
// `kHeadroom`, and that sum cannot overflow.
constexpr int kHeadroomBits = 11;
constexpr int kHeadroom = 1 << kHeadroomBits;
static_assert(kMaxRanks < kHeadroom);

template <class W>
EBUF_FN W scale_down(W x) {
  if constexpr (std::is_integral_v<W>) {
    return x >> kHeadroomBits;
  } else {
    return x * (W{1} / kHeadroom);
  }
}

// The average, from the plain sum and the sum of the `scale_down` values. Integers give the exact
// average, truncated towards zero.
template <class W>
EBUF_FN W average(W sum, W scaled, float divisor) {
  const W n = static_cast<W>(divisor);
  if constexpr (std::is_integral_v<W>) {
    using Bits = std::make_unsigned_t<W>;
    const W low_bits =
        static_cast<W>(static_cast<Bits>(sum) - static_cast<Bits>(scaled) * kHeadroom);
    const int32_t rest = static_cast<int32_t>(scaled % n * kHeadroom + low_bits);
    const int32_t count = static_cast<int32_t>(n), remainder = rest % count;
    const W near = scaled / n * kHeadroom + rest / count;
    return near - (near > 0 && remainder < 0) + (near < 0 && remainder > 0);
  } else {
    const bool is_finite = sum - sum == 0;
    return (is_finite ? sum : scaled) / n * (is_finite ? 1 : kHeadroom);
  }
}

// Running results for the elements in one `Bits`.
template <class T, class Bits>
struct Accumulator {
  static constexpr u32 kCount = sizeof(Bits) / sizeof(T);
  Wide<T> values[kCount];

  template <u32 kReduction>
  EBUF_FN void add(Bits bits, bool first) {
    T items[kCount];
    memcpy(items, &bits, sizeof(Bits));
    // Starting from the first value, not from zero, keeps the sign of -0.
    if (first) {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) values[i] = widen(items[i]);
    } else {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
        values[i] = combine<kReduction>(values[i], widen(items[i]));
      }
    }
  }

  // The results as `T`, rounded once.
  EBUF_FN Bits finish() const {
    T items[kCount + 1];
    if constexpr (sizeof(T) == 2) {
      EBUF_UNROLL for (u32 i = 0; i < kCount; i += 2) {
        narrow(values[i], values[(i + 1) % kCount], items[i], items[i + 1]);
      }
    } else {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) items[i] = values[i];
    }
    Bits bits;
    memcpy(&bits, items, sizeof(Bits));
    return bits;
  }
};

// The scaled sums that go with an `Accumulator` of an average.
template <class T, class Bits>
struct Average {
  static constexpr u32 kCount = sizeof(Bits) / sizeof(T);
  Wide<T> scaled[kCount] = {};

  EBUF_FN void add(Bits bits) {
    T items[kCount];
    memcpy(items, &bits, sizeof(Bits));
    EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) scaled[i] += scale_down(widen(items[i]));
  }

  // Turns the sums into averages.
  EBUF_FN void divide(Accumulator<T, Bits>& sums, float divisor) const {
    EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
      sums.values[i] = average(sums.values[i], scaled[i], divisor);
    }
  }
};

}  // namespace ebuf
