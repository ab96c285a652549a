// All-reduce by a rank whose tensors lie in registered allocations. If every rank's do, it is a
// zero-copy one with two shots.
#pragma once

#include "coll/all_reduce/signals.cuh"
#include "coll/registered.cuh"

namespace ebuf {

template <class T>
EBUF_FN void all_reduce_registered(Coop coop, const RegisteredArgs& args) {
  const AllReduceArgs& call = args.call;
  const u64 input = call.plan.input, output = call.plan.output;
  const RegisteredTensors tensors(coop, args.tensors, call.collective, {input, output});
  Collective collective(coop, call.collective, true);
  const DevComm& dev_comm = collective.dev_comm();
  const DevComm* zero_copy_comm = tensors.find(collective);

  // Some rank's tensors are not registered: go through the workspace.
  if (!zero_copy_comm) {
    const ReducePlan plan = fitted<true>(dev_comm, call.plan);
    const auto work = [&](u32 item) {
      return reduce_tile<T, false>(coop, collective, plan, item, item);
    };
    return collective.run(plan.num_tiles, plan.num_tiles, work, [] { return true; });
  }
  // Zero-copy: reduce our row of each tile from all inputs, into all outputs.
  const u32 tile_bytes = args.tensors.slice_bytes * dev_comm.num_ranks;
  const auto work = [&](u32 item) {
    const u64 own = u64{item} * tile_bytes + dev_comm.rank * args.tensors.slice_bytes;
    const u32 bytes = clip(own, args.tensors.slice_bytes, call.plan.bytes);
    reduce<T>(coop, *zero_copy_comm,
              {{kHeap, own, 0},
               input + own,
               output + own,
               {kWorkspace, own, 0},
               {1, dev_comm.num_ranks},
               bytes,
               call.plan.reduction});
    return true;
  };
  collective.run(count_tiles(call.plan.bytes, tile_bytes), 0, work,
                 [&] { return release_tensors(collective); });
}

}  // namespace ebuf
