// The reductions that have no kernels of their own: any type, any operation, and sums of which each
// rank's values are first multiplied by its factor. The type and the operation are read at run
// time, from a `general_reduction` word, so all of them cost two kernels.
//
// Like the others they go in rank order, with floats of under 32 bits in f32, and round once.
#pragma once

#include "prims/packets.h"

namespace ebuf {

// In place of a kernel's element type.
struct General {};

// An 8-bit float with `kMantissa` bits after the point: 3 for e4m3, which has no infinity, or 2 for
// e5m2.
template <u32 kMantissa>
struct Float8 {
  static constexpr u32 kBias = (1 << (6 - kMantissa)) - 1;
  static constexpr u32 kShift = 23 - kMantissa;
  static constexpr u32 kLargest = kMantissa == 3 ? 0x7e : 0x7b;
  static constexpr u32 kRebias = (127 - kBias) << 23;  // between the exponents of f32 and ours
  // An f32 whose neighbours are as far apart as our subnormals.
  static constexpr u32 kSubnormalScale = kRebias + ((1 + kShift) << 23);
  static constexpr u32 kFloatInfinity = 0x7f800000;

  EBUF_FN static float decode(u32 bits) {
    const u32 magnitude = bits & 0x7f;
    u32 wide = (magnitude << kShift) + kRebias;
    if (magnitude >> kMantissa == 0)
      wide = float_bits(bits_float(kSubnormalScale + magnitude) - bits_float(kSubnormalScale));
    if (magnitude > kLargest) wide = kFloatInfinity | (magnitude != 0x7c) << 22;
    return bits_float(wide | (bits & 0x80) << 24);
  }

  // Rounds to nearest even. A finite value that is too large becomes the largest.
  EBUF_FN static u32 encode(float value) {
    const u32 wide = float_bits(value) & 0x7fffffff, sign = float_bits(value) >> 24 & 0x80;
    if (wide > kFloatInfinity) return 0x7f;
    if (wide == kFloatInfinity && kMantissa == 2) return sign | 0x7c;
    if (wide < kRebias + (1 << 23))  // the addition rounds
      return sign | (float_bits(bits_float(wide) + bits_float(kSubnormalScale)) - kSubnormalScale);
    const u32 rounded = wide - kRebias + (1 << (kShift - 1)) - 1 + (wide >> kShift & 1);
    return sign | lesser(rounded >> kShift, kLargest);
  }
};

// The elements of one size and class. `decode` turns the low bits of a word into a `Value`, which
// is what they are reduced in, and `encode` does the reverse.
template <u32 kSize>
struct Integers {
  using Value = std::conditional_t<kSize == 8, u64, int64_t>;
  static constexpr u32 kBytes = kSize;
  u32 type;

  // An i64 counts as unsigned, since its minimum, maximum and average have kernels of their own.
  EBUF_FN Value decode(u64 bits) const {
    const u64 top = bits << (64 - 8 * kBytes);
    if (type == kTypeBool) return top != 0;
    const bool is_signed = type == kTypeI8 || type == kTypeI16 || type == kTypeI32;
    return is_signed ? static_cast<int64_t>(top) >> (64 - 8 * kBytes) : top >> (64 - 8 * kBytes);
  }
  EBUF_FN u64 encode(Value value) const { return type == kTypeBool ? value != 0 : value; }
};

template <u32 kSize>
struct Floats {
  using Value = std::conditional_t<kSize == 8, double, float>;
  static constexpr u32 kBytes = kSize;
  u32 type;

  EBUF_FN Value decode(u64 bits) const {
    if constexpr (kBytes == 1) {
      return type == kTypeF8e4m3 ? Float8<3>::decode(bits) : Float8<2>::decode(bits);
    } else if constexpr (kBytes == 2) {
      const u16 half = bits;
      return type == kTypeF16 ? widen(F16{half}) : widen(BF16{half});
    } else {
      Value value;
      memcpy(&value, &bits, kBytes);
      return value;
    }
  }

  EBUF_FN u64 encode(Value value) const {
    if constexpr (kBytes == 1) {
      return type == kTypeF8e4m3 ? Float8<3>::encode(value) : Float8<2>::encode(value);
    } else if constexpr (kBytes == 2) {
      F16 half[2];
      BF16 brain[2];
      narrow(value, value, half[0], half[1]);
      narrow(value, value, brain[0], brain[1]);
      return type == kTypeF16 ? half[0].bits : brain[0].bits;
    } else {
      u64 bits = 0;
      memcpy(&bits, &value, kBytes);
      return bits;
    }
  }
};

template <class W>
EBUF_FN W multiply(W a, W b) {
  if constexpr (std::is_integral_v<W>) {
    return static_cast<W>(static_cast<u64>(a) * static_cast<u64>(b));
  } else {
    return a * b;
  }
}

// Calls `each(f)`, where `f` combines two values by the operation.
template <class W, class Each>
EBUF_FN void with_operation(u32 operation, Each each) {
  if (operation == kMin) return each([](W a, W b) { return combine<kMin>(a, b); });
  if (operation == kMax) return each([](W a, W b) { return combine<kMax>(a, b); });
  if (operation == kProd) return each([](W a, W b) { return multiply(a, b); });
  if constexpr (std::is_integral_v<W>) {
    if (operation == kBitAnd) return each([](W a, W b) { return a & b; });
    if (operation == kBitOr) return each([](W a, W b) { return a | b; });
    if (operation == kBitXor) return each([](W a, W b) { return a ^ b; });
  }
  each([](W a, W b) { return combine<kSum>(a, b); });
}

// One thread: reduces the elements in up to 8 bytes from `offset`.
template <class Elements>
EBUF_FN u64 reduce_word(Elements elements, const DevComm& dev_comm, const Reduction& job,
                        u32 offset, u32 bytes) {
  using Value = typename Elements::Value;
  constexpr u32 kBits = 8 * Elements::kBytes, kCount = 64 / kBits;
  constexpr bool kIsWide = std::is_same_v<Value, u64>;
  const u32 operation = reduction_operation(job.reduction), num_ranks = dev_comm.num_ranks;
  const auto load = [&](u32 peer) {
    return load_payload(job.source(dev_comm, peer) + offset, bytes);
  };
  Value results[kCount] = {};
  u64 scaled = 0;  // for an average of 64-bit integers, as in `average`
  u64 next = load(0);
  EBUF_LOOP for (u32 peer = 0; peer < num_ranks; ++peer) {
    const u64 word = next;
    if (peer + 1 < num_ranks) next = load(peer + 1);
    Value values[kCount];
    EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) values[i] = elements.decode(word >> i * kBits);
    if (job.reduction & kHasFactor) {
      const u64 signal = EBUF_SIGNAL(factors, job.reduction & kFactorBank ? 2 : 0);
      const Value factor = elements.decode(read_word(dev_comm, peer, signal));
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) values[i] = multiply(values[i], factor);
    }
    if constexpr (kIsWide) scaled += scale_down(values[0]);
    if (peer == 0) {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) results[i] = values[i];
      continue;
    }
    with_operation<Value>(operation, [&](auto combine_two) {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) results[i] = combine_two(results[i], values[i]);
    });
  }
  if (operation == kAvg) {
    if constexpr (kIsWide) {
      const u64 rest = scaled % num_ranks * kHeadroom + (results[0] - scaled * kHeadroom);
      results[0] = scaled / num_ranks * kHeadroom + rest / num_ranks;
    } else {
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) results[i] /= static_cast<Value>(num_ranks);
    }
  }
  u64 word = 0;
  EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
    word |= elements.encode(results[i]) << (64 - kBits) >> (64 - kBits) << i * kBits;
  }
  return word;
}

template <class Elements>
EBUF_COLD void reduce_words(Coop coop, Elements elements, const DevComm* dev_comm, Reduction job) {
  coop.each((job.bytes + 7) / 8, [&](u32 i) {
    const u32 bytes = payload_bytes(i, job.bytes);
    const u64 word = reduce_word(elements, *dev_comm, job, 8 * i, bytes);
    EBUF_LOOP for (u32 step = job.copy_steps.begin; step <= job.copy_steps.end; ++step) {
      const bool is_copy = step < job.copy_steps.end;
      const u64 to = is_copy ? job.copies.of(*dev_comm, rank_after(*dev_comm, step)) : job.output;
      store_payload(to + 8 * i, bytes, word);
    }
  });
}

template <>
EBUF_FN void reduce<General>(Coop coop, const DevComm& dev_comm, const Reduction& job) {
  const u32 type = reduction_type(job.reduction);
  const auto run = [&](auto elements) { reduce_words(coop, elements, &dev_comm, job); };
  if (type == kTypeF8e4m3 || type == kTypeF8e5m2) return run(Floats<1>{type});
  if (type == kTypeF16 || type == kTypeBf16) return run(Floats<2>{type});
  if (type == kTypeF32) return run(Floats<4>{type});
  if (type == kTypeF64) return run(Floats<8>{type});
  if (type == kTypeI16 || type == kTypeU16) return run(Integers<2>{type});
  if (type == kTypeI32 || type == kTypeU32) return run(Integers<4>{type});
  if (type == kTypeI64 || type == kTypeU64) return run(Integers<8>{type});
  run(Integers<1>{type});
}

}  // namespace ebuf
