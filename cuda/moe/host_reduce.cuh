// The end of a combine's send half that sums by host. The ranks of a host have staged their sums
// for another host's token at one position. The source's agent adds them up in rank order, over its
// own, and only that crosses.
#pragma once

#include "moe/combine.cuh"

namespace ebuf {

template <class Sent>
EBUF_FN void merge_sums(Team team, const MoeArgs& args, Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const SubComm& host = hosts_of(dev_comm).local;
  const Pieces cut(team, args, num_client_tokens(dev_comm, args));
  const u32 pieces = cut.count(), items = pieces + stage.is(kMoeCarries);
  stage.each_item(num_client_tokens(dev_comm, args) * items, [&](u32 item) {
    const u32 index = item / items, piece = item % items;
    const Arrival token(dev_comm, args.handle.forwarded_offsets, index);
    if (!stage.expect(stage.is_afar(token.source) && token.position < dev_comm.moe_tokens)) return;
    const u32* owners = &word_at(args.handle.owners, u64{index} * args.top_k);
    const auto record_of = [&](u32 mate) {
      return stage.record_staged(mate, token.source, token.position);
    };
    if (piece == pieces) {
      return team.each(args.top_k, [&](u32 k) {
        const u32 owner = owners[k];
        const bool here = owner < dev_comm.num_ranks && !stage.is_afar(owner);
        word_at(record_of(dev_comm.rank), k) = here ? word_at(record_of(owner), k) : 0;
      });
    }
    const List list = collect(team, host.dev_comm.num_ranks, [&](u32 i) {
      bool has_it = false;
      for (u32 k = 0; k < args.top_k; ++k) has_it |= owners[k] == host.members[i];
      return has_it ? Place{record_of(host.members[i]) + args.row_offset, float_bits(1.0f)}
                    : Place{};
    });
    const RowSum job = cut.job(piece, record_of(dev_comm.rank) + args.row_offset);
    if (list.count != 1 || list[0].address != job.output)
      sum_list<Sent, Sent>(team, list, job, stage.is(kMoeAligned));
  });
}

template <class T>
EBUF_FN void moe_merge(Team team, const MoeArgs& args) {
  Stage stage(team, args, Stage::kWorks);
  if (!stage.ok) return stage.skip();
  stage.is(kMoeExact) ? merge_sums<float>(team, args, stage) : merge_sums<T>(team, args, stage);
  const auto tokens = [&](u32 peer) {
    return word_at(args.handle.forwarded_offsets, peer + 1) -
           word_at(args.handle.forwarded_offsets, peer);
  };
  stage.finish([&] { return stage.fill(tokens) && stage.close(); });
}

}  // namespace ebuf
