// The exchange of the ranks' factors for a pre-multiplied sum. Each rank tells every rank its own,
// and whoever reduces a value multiplies it.
#pragma once

#include "coll/frame.cuh"
#include "prims/general_reduce.h"

namespace ebuf {

EBUF_FN u64 factor_signal(const Collective& collective) {
  return EBUF_SIGNAL(factors, 2 * collective.bank());
}

// The `general_reduction` word for this collective's factors.
EBUF_FN u32 with_factor_bank(const Collective& collective, u32 reduction) {
  return reduction | collective.bank() * kFactorBank;
}

// Coop-wide, as the `post` of `Collective::agree`.
EBUF_FN bool post_factor(const Collective& collective, const Factor& factor) {
  const OpContext& op = collective.op;
  const u64 word = factor_signal(collective);
  return collective.each_rank([&](u32 peer) {
    const u64 bits = factor.address ? load_payload(factor.address, factor.bytes) : factor.bits;
    return put_word(op, peer, word, bits) && signal(op, peer, word + 8, op.sequence + 1);
  });
}

// Coop-wide, as the `check` of `Collective::agree`.
EBUF_FN bool await_factors(const Collective& collective) {
  return collective.await_signals(0, factor_signal(collective) + 8, collective.op.sequence + 1,
                                  [](u32) { return true; });
}

}  // namespace ebuf
