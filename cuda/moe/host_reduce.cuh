// The last kernel of a combine's send half, if it sums within each host first. The ranks of a host
// have each staged their sum for another host's token, at the same position. The source's forwarder
// adds these up in rank order, over its own, and only the result crosses between the hosts.
#pragma once

#include "moe/combine.cuh"

namespace ebuf {

template <class Sent>
EBUF_FN void merge_sums(Coop coop, const MoeArgs& args, MoePhase& phase) {
  const DevComm& dev_comm = phase.dev_comm();
  const SubComm& host = hosts_of(dev_comm).local;
  const Pieces split(coop, args, num_forwarded_tokens(dev_comm, args));
  const u32 pieces = split.count(), items = pieces + phase.is(kMoeCarries);
  phase.each_item(num_forwarded_tokens(dev_comm, args) * items, [&](u32 item) {
    const u32 index = item / items, piece = item % items;
    const Arrival token(dev_comm, args.handle.forwarded_offsets, index);
    if (!phase.expect(phase.is_proxied(token.source) && token.position < dev_comm.moe_tokens))
      return;
    const u32* owners = &word_at(args.handle.owners, u64{index} * args.top_k);
    const auto record_of = [&](u32 host_peer) {
      return phase.record_staged(host_peer, token.source, token.position);
    };
    // The token's last item gathers the carried weights from the ranks that have its experts.
    if (piece == pieces) {
      return coop.each(args.top_k, [&](u32 k) {
        const u32 owner = owners[k];
        const bool here = owner < dev_comm.num_ranks && !phase.is_proxied(owner);
        word_at(record_of(dev_comm.rank), k) = here ? word_at(record_of(owner), k) : 0;
      });
    }
    // The staged sums of the ranks that have an expert of the token.
    const RowList list = collect(coop, host.dev_comm.num_ranks, [&](u32 i) {
      bool has_it = false;
      for (u32 k = 0; k < args.top_k; ++k) has_it |= owners[k] == host.members[i];
      return has_it ? RowRef{record_of(host.members[i]) + args.row_offset, float_bits(1.0f)}
                    : RowRef{};
    });
    const RowSum job = split.job(piece, record_of(dev_comm.rank) + args.row_offset);
    if (list.count != 1 || list[0].address != job.output)
      sum_list<Sent, Sent>(coop, list, job, phase.is(kMoeAligned));
  });
}

template <class T>
EBUF_FN void moe_merge(Coop coop, const MoeArgs& args) {
  MoePhase phase(coop, args, MoePhase::kWorks);
  if (!phase.ok) return phase.skip();
  phase.is(kMoeExact) ? merge_sums<float>(coop, args, phase) : merge_sums<T>(coop, args, phase);
  const auto tokens = [&](u32 peer) {
    return word_at(args.handle.forwarded_offsets, peer + 1) -
           word_at(args.handle.forwarded_offsets, peer);
  };
  phase.finish([&] { return phase.signal_filled(tokens) && phase.close(); });
}

}  // namespace ebuf
