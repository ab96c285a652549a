// 16-bit floats in portable arithmetic, free of branches so that loops over them vectorise.
#pragma once

#include <cstring>

namespace ebuf {

inline u32 float_bits(float x) {
  u32 bits;
  std::memcpy(&bits, &x, 4);
  return bits;
}

inline float bits_float(u32 bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

inline u32 choose(bool condition, u32 yes, u32 no) {
  const u32 mask = -u32{condition};
  return (yes & mask) | (no & ~mask);
}

constexpr u32 kInfinity = 0x7f800000;
constexpr u32 kRebias = (127 - 15) << 23;  // between the exponents of f32 and f16

inline float widen(BF16 x) { return bits_float(u32{x.bits} << 16); }

inline float widen(F16 x) {
  const u32 magnitude = x.bits & 0x7fffu;
  const u32 subnormal = float_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
  const u32 normal = (magnitude << 13) + kRebias;
  const u32 wide = choose(magnitude < 0x400, subnormal, normal);
  return bits_float(wide | choose(magnitude >= 0x7c00, kInfinity, 0) | (x.bits & 0x8000u) << 16);
}

// Drops the low `shift` bits, to nearest even.
inline u32 round_off(u32 bits, u32 shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

inline void narrow(float a, BF16& x) {
  const u32 bits = float_bits(a);
  x.bits = static_cast<u16>(choose((bits & 0x7fffffff) > kInfinity, 0x7fff, round_off(bits, 16)));
}

inline void narrow(float a, F16& x) {
  const u32 magnitude = float_bits(a) & 0x7fffffff;
  // Floats just above one half are 2^-24 apart, like subnormal halves: the addition rounds.
  const u32 subnormal = float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f);
  u32 half =
      choose(magnitude < float_bits(0x1p-14f), subnormal, round_off(magnitude - kRebias, 13));
  half = choose(magnitude >= float_bits(0x1p16f), 0x7c00, half) | (float_bits(a) >> 16 & 0x8000);
  x.bits = static_cast<u16>(choose(magnitude > kInfinity, 0x7fff, half));
}

template <class T>
void narrow(float a, float b, T& x, T& y) {
  narrow(a, x);
  narrow(b, y);
}

}  // namespace ebuf
