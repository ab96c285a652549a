// All-reduce by a rank whose tensors lie in registered allocations, which its peers have mapped.
//
// The call has the plan and the header of an all-reduce through the workspace. Ahead of the header,
// such a rank tells its peers where its tensors are. If every rank has, all run a zero-copy
// two-shot all-reduce. Otherwise they follow the plan, as a rank without registered tensors does
// from the start.
#pragma once

#include "coll/all_reduce/signals.cuh"

namespace ebuf {

// Where this rank has mapped a rank's tensor, or 0.
EBUF_FN u64 mapped_address(const RegisteredArgs& args, u32 number, u64 location) {
  const u64 base =
      at<const u64>(args.mappings)[number * kMaxRegistrations + registration_of(location)];
  return base ? base + offset_in_registration(location) : 0;
}

template <class T>
EBUF_FN void all_reduce_registered(Coop coop, const RegisteredArgs& args) {
  const AllReduceArgs& call = args.call;
  // A graph may date from before the mappings were made, or from other ones.
  const u64 input = mapped_address(args, call.collective.rank, args.input),
            output = mapped_address(args, call.collective.rank, args.output);
  Collective collective(coop, call.collective, true, true);
  const DevComm& dev_comm = collective.dev_comm();
  const u64 tensors_signal = EBUF_SIGNAL(tensors, collective.bank() * kTensorWords);
  const u64 calls = collective.op.sequence + 1;
  bool is_zero_copy = input == call.plan.input && output == call.plan.output;

  // Before the header: tell the peers where our tensors are.
  bool has_opened = false;
  const auto post_tensors = [&] {
    has_opened = true;
    collective.each_peer([&](u32 peer) {
      u64* words = at<u64>(outbox(dev_comm, peer, kControl, tensors_signal));
      store_flags(words, args.input, args.output);
      store_flag(words + 2, is_zero_copy ? calls : 0);
      return true;
    });
    release_next_flags();  // for the header
    return true;
  };
  // After the headers have matched: find the peers' tensors, if all have told of theirs.
  const DevComm* zero_copy_comm = nullptr;
  const auto find_tensors = [&] {
    u64 locations[2] = {};
    const auto has_posted = [&](u32 peer) {
      const u64* words = at<u64>(inbox(dev_comm, peer, kControl, tensors_signal));
      load_flags(words, locations[0], locations[1]);
      return load_flag(words + 2) == calls;
    };
    is_zero_copy = is_zero_copy && collective.each_peer(has_posted);
    if (!is_zero_copy) return true;
    // The primitives find a rank's tensors through `Peer::base`. Zero-copy has no other use for the
    // two entries that this overwrites.
    DevComm& own = writable_dev_comm(dev_comm);
    collective.each_peer([&](u32 peer) {
      if (dev_comm.num_ranks > kCoopThreads)
        has_posted(peer);  // with fewer ranks, `locations` is still this peer's
      Peer& entry = own.peers[peer];
      const u64 theirs[] = {mapped_address(args, entry.number, locations[0]),
                            mapped_address(args, entry.number, locations[1])};
      entry.base[kHeap] = theirs[0];
      entry.base[kWorkspace] = theirs[1];
      return true;
    });
    zero_copy_comm = &own;
    coop.first([&] {
      if (!has_opened) return;
      Recorder(dev_comm, call.collective.ticket, calls - 1)
          .describe(args.what, call.collective.size);
    });
    return true;
  };
  collective.agree(post_tensors, find_tensors);

  // Some rank's tensors are not registered: go through the workspace.
  if (!zero_copy_comm) {
    const ReducePlan plan = fitted<true>(dev_comm, call.plan);
    const auto work = [&](u32 item) {
      return reduce_tile<T, false>(coop, collective, plan, item, item);
    };
    return collective.run(plan.num_tiles, plan.num_tiles, work, [] { return true; });
  }
  // Zero-copy: reduce our row of each tile from all inputs, into all outputs.
  const u32 tile_bytes = args.slice_bytes * dev_comm.num_ranks;
  const auto work = [&](u32 item) {
    const u64 own = u64{item} * tile_bytes + dev_comm.rank * args.slice_bytes;
    const u32 bytes = clip(own, args.slice_bytes, call.plan.bytes);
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
