// Dispatch and combine with one kernel for each half, for the small batches of decoding.
//
// There the time goes to dependent round trips to memory, not to the rows. So no block waits for
// another to open the half: each opens it for itself, with its part of the handle in the block's
// scratch memory. One of them also posts the counts, and one writes the caller's handle. A block
// waits only for peers, so none needs another to be resident.
//
// What crosses a link is the same as from halves of two kernels, so ranks may differ in the choice.
#pragma once

#include "moe/combine.cuh"
#include "moe/dispatch_recv.cuh"

namespace ebuf {

// Moves parts of the handle to the block's scratch memory, which has room for all before `rows`.
class ScratchHandle {
 public:
  MoeArgs args;  // the call's, with those parts moved

  template <class... Parts>
  EBUF_FN explicit ScratchHandle(const MoeArgs& call, Parts... parts)
      : args(call), shift_(block_scratch() - call.handle.handle_tags) {
    ((args.handle.*parts += shift_), ...);
  }

  // Copies from scratch memory to the addresses from `begin` to `end` of the caller's handle. The
  // last half of the last block's coops do it, since they have the fewest rows to move.
  EBUF_FN void publish(Coop coop, u64 begin, u64 end) const {
    const u32 index = coop.block_coops() - 1 - coop.warp_id(), coops = (coop.block_coops() + 1) / 2;
    if (coop.block() != coop.num_blocks() - 1 || index >= coops) return;
    each_in_coops(coop, index, coops, (end - begin) / 4,
                  [&](u32 i) { word_at(begin, i) = word_at(begin + shift_, i); });
  }

 private:
  u64 shift_;
};

template <bool kQuantize>
EBUF_FN void moe_dispatch_send(Coop coop, const MoeArgs& call) {
  using H = MoeHandle;
  prefetch_ids(call);
  prefetch_in_grid(call.rows, call.num_tokens * call.data_bytes * (kQuantize ? 2 : 1));
  prefetch_in_grid(call.weights, call.weights ? call.num_tokens * call.top_k * 4 : 0);
  prefetch_in_grid(call.scales, call.num_tokens * call.num_scales * call.scale_bytes);
  MoePhase phase(coop, call, MoePhase::kOpensAndWorks);
  const ScratchHandle scratch(call, &H::handle_tags, &H::bases, &H::padded, &H::firsts, &H::totals,
                              &H::bits, &H::before, &H::physical_experts);
  if (!phase.ok || !route(coop, scratch.args, phase)) return phase.skip();
  scratch.publish(coop, call.handle.handle_tags, call.handle.rank_offsets);
  scratch.publish(coop, call.handle.totals, call.handle.rows);
  scatter<kQuantize>(coop, scratch.args, phase);
}

EBUF_FN void moe_dispatch_recv(Coop coop, const MoeArgs& call) {
  using H = MoeHandle;
  MoePhase phase(coop, call, MoePhase::kOpensAndWorks);
  const ScratchHandle scratch(call, &H::rank_offsets, &H::counts, &H::offsets, &H::bases,
                              &H::starts, &H::padded);
  if (!plan(coop, scratch.args, phase)) return phase.skip();
  scratch.publish(coop, call.handle.rank_offsets, call.handle.starts);
  Gatherer(coop, scratch.args, phase).run();
}

template <class T>
EBUF_FN void moe_combine_send(Coop coop, const MoeArgs& args) {
  MoePhase phase(coop, args, MoePhase::kOpensAndWorks);
  open_push(coop, args, phase) ? push<T>(coop, args, phase) : phase.skip();
}

template <class T>
EBUF_FN void moe_combine_recv(Coop coop, const MoeArgs& args) {
  MoePhase phase(coop, args, MoePhase::kOpensAndWorks);
  open_sum(args, phase) ? sum<T>(coop, args, phase) : phase.skip();
}

}  // namespace ebuf
