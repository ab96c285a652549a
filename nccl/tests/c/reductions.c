// Every type with every operation, on numbers that all types hold exactly.

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "harness.h"

enum { kCount = 67 };

typedef struct {
  int bytes;
  int exponent_bits;  // 0 for an integer
  bool is_signed;
} Format;

static const Format kFormats[ncclNumTypes] = {
    [ncclInt8] = {1, 0, true},     [ncclUint8] = {1, 0, false},     [ncclInt32] = {4, 0, true},
    [ncclUint32] = {4, 0, false},  [ncclInt64] = {8, 0, true},      [ncclUint64] = {8, 0, false},
    [ncclFloat16] = {2, 5, true},  [ncclFloat32] = {4, 8, true},    [ncclFloat64] = {8, 11, true},
    [ncclBfloat16] = {2, 8, true}, [ncclFloat8e4m3] = {1, 4, true}, [ncclFloat8e5m2] = {1, 5, true},
};

// The bits of a number, which for a float is positive.
static uint64_t encode(Format format, int64_t number) {
  if (!format.exponent_bits) return number;
  const int mantissa_bits = 8 * format.bytes - 1 - format.exponent_bits;
  const int power = 63 - __builtin_clzll(number);
  const uint64_t exponent = power + (1 << (format.exponent_bits - 1)) - 1;
  return exponent << mantissa_bits | (uint64_t)(number - (1 << power)) << mantissa_bits >> power;
}

// Checks that an all-reduce of `given` gives `wanted`.
static void check_reduction(const Rank* r, ncclDataType_t type, ncclRedOp_t op, const int* given,
                            const int* wanted) {
  const Format format = kFormats[type];
  char bytes[8 * kCount];
  for (int i = 0; i < kCount; ++i) {
    memcpy(bytes + i * format.bytes, &(uint64_t){encode(format, given[i])}, format.bytes);
  }
  int* tensor = series(r, 2 * kCount, 0, 0);
  copy(r, tensor, bytes, kCount * format.bytes);
  OK(ncclAllReduce(tensor, tensor, kCount, type, op, r->comm, r->stream));
  copy(r, bytes, tensor, kCount * format.bytes);
  for (int i = 0; i < kCount; ++i) {
    const bool is_right =
        !memcmp(bytes + i * format.bytes, &(uint64_t){encode(format, wanted[i])}, format.bytes);
    if (!is_right)
      fprintf(stderr, "type %d, operation %d: element %d is not %d\n", type, op, i, wanted[i]);
    CHECK(is_right);
  }
}

// 1 or 2, in every combination over the ranks.
static int value(int rank, int i) { return 1 + (i >> rank & 1); }

static void built_in(const Rank* r, ncclDataType_t type, ncclRedOp_t op) {
  int given[kCount], wanted[kCount];
  for (int i = 0; i < kCount; ++i) {
    const int twos = __builtin_popcount(i % (1 << kRanks));
    const int results[] = {[ncclSum] = kRanks + twos,
                           [ncclProd] = 1 << twos,
                           [ncclMax] = 1 + (twos > 0),
                           [ncclMin] = 1 + (twos == kRanks),
                           [ncclAvg] = kRanks + twos};
    given[i] = value(r->rank, i) * (op == ncclAvg ? kRanks : 1);
    wanted[i] = results[op];
  }
  check_reduction(r, type, op, given, wanted);
}

// All-one bits are the greatest of an unsigned type, and below 1 in a signed one.
static void signedness(const Rank* r, ncclDataType_t type) {
  int given[kCount], wanted[kCount];
  for (int i = 0; i < kCount; ++i) {
    given[i] = r->rank == i % kRanks ? -1 : 1;
    wanted[i] = kFormats[type].is_signed ? 1 : -1;
  }
  check_reduction(r, type, ncclMax, given, wanted);
}

// Rank 0's factor is 2, and the others' 1.
static void premultiplied(const Rank* r, ncclDataType_t type, ncclScalarResidence_t residence) {
  uint64_t factor = encode(kFormats[type], r->rank ? 1 : 2), on_host = factor;
  void* scalar = residence == ncclScalarDevice ? (void*)series(r, 2, 0, 0) : &on_host;
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, scalar, type, residence, r->comm));
  // The host's scalar has been read by now, and the device's has not.
  on_host = 0;
  if (residence == ncclScalarDevice) copy(r, scalar, &factor, sizeof factor);
  int given[kCount], wanted[kCount];
  for (int i = 0; i < kCount; ++i) {
    given[i] = value(r->rank, i);
    wanted[i] = 2 * value(0, i) + value(1, i) + value(2, i);
  }
  check_reduction(r, type, op, given, wanted);
  OK(ncclRedOpDestroy(op, r->comm));
}

void test_reductions(Rank* r, ncclUniqueId id) {
  OK(ncclCommInitRank(&r->comm, kRanks, id, r->rank));
  for (ncclDataType_t type = 0; type < ncclNumTypes; ++type) {
    for (ncclRedOp_t op = 0; op < ncclNumOps; ++op) built_in(r, type, op);
    if (!kFormats[type].exponent_bits) signedness(r, type);
    premultiplied(r, type, ncclScalarHostImmediate);
    premultiplied(r, type, ncclScalarDevice);
  }
  OK(ncclCommDestroy(r->comm));
}
