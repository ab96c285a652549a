// A whole dispatch or combine as one kernel, for the small batches of decoding.
//
// There the time goes to dependent round trips to memory, not to the rows. So no block waits for
// another to open a half: each opens it for itself, with a dispatch's handle in the block's scratch
// memory. The first to begin, the leader, also posts the counts and writes the caller's handle. A
// block sends the parts of those that have not begun, so none needs another to be resident.
//
// What crosses a link is the same as from halves of two kernels, so ranks may differ in the choice.
#pragma once

#include "moe/combine.cuh"
#include "moe/dispatch_recv.cuh"

namespace ebuf {

// The block's copy of a handle in its scratch memory, which has room for all before `rows`.
class ScratchHandle {
 public:
  EBUF_FN ScratchHandle(Coop coop, const MoeHandle& callers)
      : coop_(coop), callers_(callers), shift_(block_scratch() - callers.handle_tags) {}

  // A half's arguments, with this copy as their handle.
  EBUF_FN MoeArgs in(const MoeArgs& half) const {
    using H = MoeHandle;
    MoeArgs args = half;
    const auto shift = [&](auto... parts) { ((args.handle.*parts += shift_), ...); };
    shift(&H::handle_tags, &H::rank_offsets, &H::counts, &H::offsets, &H::bases, &H::starts,
          &H::padded, &H::firsts, &H::totals, &H::bits, &H::before, &H::physical_experts);
    return args;
  }

  // Block-wide: fetches the routing of an earlier dispatch, and its tags.
  EBUF_FN void load_routing() const {
    const u32 words = (callers_.rows - callers_.totals) / 4;
    each_in_block(coop_, words + kHandleTagWords, [&](u32 i) {
      const u64 word = i < words ? callers_.totals + 4 * i : callers_.handle_tags + 4 * (i - words);
      word_at(word + shift_, 0) = word_at(word, 0);
    });
  }

  EBUF_FN void store_routing() const { store(callers_.totals, callers_.rows); }
  EBUF_FN void store_offsets() const { store(callers_.handle_tags, callers_.starts); }

 private:
  // The last half of the block's coops do it, since they have the fewest rows to move.
  EBUF_FN void store(u64 begin, u64 end) const {
    const u32 index = coop_.block_coops() - 1 - coop_.warp_id();
    const u32 coops = (coop_.block_coops() + 1) / 2;
    if (index >= coops) return;
    each_in_coops(coop_, index, coops, (end - begin) / 4,
                  [&](u32 i) { word_at(begin, i) = word_at(begin + shift_, i); });
  }

  Coop coop_;
  const MoeHandle& callers_;
  u64 shift_;
};

template <bool kQuantize>
EBUF_FN void moe_dispatch(Coop coop, const WholeMoeArgs& call) {
  const MoeArgs& input = call.send;
  const bool replays = input.mode & kMoeReplay;
  if (!replays) prefetch_ids(input);
  prefetch_in_grid(input.rows, input.num_tokens * input.data_bytes * (kQuantize ? 2 : 1));
  prefetch_in_grid(input.weights, input.weights ? input.num_tokens * input.top_k * 4 : 0);
  prefetch_in_grid(input.scales, input.num_tokens * input.num_scales * input.scale_bytes);
  const ScratchHandle handle(coop, input.handle);

  MoePhase sending(coop, input, MoePhase::kWholeSend);
  if (sending.ok && sending.has_part()) {
    const MoeArgs args = handle.in(input);
    if (replays) handle.load_routing();
    sending.ok = route(coop, args, sending);
    if (sending.ok && sending.is_leader() && !replays) handle.store_routing();
    if (sending.ok) scatter<kQuantize>(coop, args, sending);
  }

  MoePhase receiving(sending, call.recv);
  const MoeArgs args = handle.in(call.recv);
  if (!receiving.ok || !plan(coop, args, receiving)) return receiving.skip();
  if (receiving.is_leader()) handle.store_offsets();
  Gatherer(coop, args, receiving).run();
}

template <class T>
EBUF_FN void moe_combine(Coop coop, const WholeMoeArgs& call) {
  MoePhase sending(coop, call.send, MoePhase::kWholeSend);
  if (sending.ok && sending.has_part() && open_push(coop, call.send, sending)) {
    if (has_records(sending)) {
      push<T>(coop, call.send, sending);
    } else if (sending.is_leader() && coop.warp_id() == 0) {
      sending.close();
    }
  }
  MoePhase receiving(sending, call.recv);
  open_sum(call.recv, receiving) ? sum<T>(coop, call.recv, receiving) : receiving.skip();
}

}  // namespace ebuf
