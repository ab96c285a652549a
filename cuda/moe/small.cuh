// Halves of one kernel, for the small batches of decoding.
//
// There the time goes to dependent trips to memory, not to the rows. So no block waits for another
// to open the half: each opens it for itself, with its part of the handle in the block's scratch
// memory. One of them also posts the heads, and one writes the caller's handle. A block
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

  // The last half of the last block's teams, which have the fewest rows to move: copies to the
  // caller's handle, between two addresses in that.
  EBUF_FN void publish(Team team, u64 begin, u64 end) const {
    const u32 index = team.block_teams() - 1 - team.place(), teams = (team.block_teams() + 1) / 2;
    if (team.block() != team.num_blocks() - 1 || index >= teams) return;
    each_in_teams(team, index, teams, (end - begin) / 4,
                  [&](u32 i) { word_at(begin, i) = word_at(begin + shift_, i); });
  }

 private:
  u64 shift_;
};

template <bool kQuantize>
EBUF_FN void moe_dispatch_send(Team team, const MoeArgs& call) {
  using H = MoeHandle;
  prefetch_ids(call);
  prefetch_share(call.rows, call.num_tokens * call.data_bytes * (kQuantize ? 2 : 1));
  prefetch_share(call.weights, call.weights ? call.num_tokens * call.top_k * 4 : 0);
  prefetch_share(call.scales, call.num_tokens * call.num_scales * call.scale_bytes);
  Stage stage(team, call, Stage::kOpensAndWorks);
  const ScratchHandle scratch(call, &H::handle_tags, &H::bases, &H::padded, &H::firsts, &H::totals,
                              &H::bits, &H::before, &H::slots);
  if (!stage.ok || !route(team, scratch.args, stage)) return stage.skip();
  scratch.publish(team, call.handle.handle_tags, call.handle.rank_offsets);
  scratch.publish(team, call.handle.totals, call.handle.rows);
  scatter<kQuantize>(team, scratch.args, stage);
}

EBUF_FN void moe_dispatch_recv(Team team, const MoeArgs& call) {
  using H = MoeHandle;
  Stage stage(team, call, Stage::kOpensAndWorks);
  const ScratchHandle scratch(call, &H::rank_offsets, &H::counts, &H::offsets, &H::bases,
                              &H::starts, &H::padded);
  if (!plan(team, scratch.args, stage)) return stage.skip();
  scratch.publish(team, call.handle.rank_offsets, call.handle.starts);
  Gatherer(team, scratch.args, stage).run();
}

template <class T>
EBUF_FN void moe_combine_send(Team team, const MoeArgs& args) {
  Stage stage(team, args, Stage::kOpensAndWorks);
  open_push(team, args, stage) ? push<T>(team, args, stage) : stage.skip();
}

template <class T>
EBUF_FN void moe_combine_recv(Team team, const MoeArgs& args) {
  Stage stage(team, args, Stage::kOpensAndWorks);
  open_sum(args, stage) ? sum<T>(team, args, stage) : stage.skip();
}

}  // namespace ebuf
