// How ranks find each other's tensors in registered allocations, which the peers have mapped.
//
// A call on such tensors has the plan and the header of one through the workspace. Ahead of the
// header, the rank tells its peers where its tensors are. If every rank has, all run zero-copy.
// Otherwise they follow the plan, as a rank without registered tensors does from the start.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// Where this rank has mapped a rank's tensor, or 0.
EBUF_FN u64 mapped_address(const Registered& tensors, u32 number, u64 location) {
  const u64 index = mapping_index(number, registration_of(location));
  const u64 base = at<const u64>(tensors.mappings)[index];
  return base ? base + offset_in_registration(location) : 0;
}

// Whether this rank's tensors are mapped as they were when the call was made. A graph
// may date from before the mappings, or from other ones.
EBUF_FN bool are_mapped(const Registered& tensors, const CollectiveArgs& args, u64 input,
                        u64 output) {
  const u64 ours[] = {mapped_address(tensors, args.rank, tensors.input),
                      mapped_address(tensors, args.rank, tensors.output)};
  return ours[0] == input && ours[1] == output;
}

// Coop-wide, as the `agree` of a collective that is ordered and defers its fence. If all ranks'
// tensors are mapped, it gives a `DevComm` in which `kHeap` is each rank's input and `kWorkspace`
// its output; zero-copy has no other use for those two bases. Otherwise it gives null.
EBUF_FN const DevComm* find_tensors(Coop coop, Collective& collective, const CollectiveArgs& args,
                                    const Registered& tensors, bool is_mapped) {
  const DevComm& dev_comm = collective.dev_comm();
  const u64 tensors_signal = EBUF_SIGNAL(tensors, collective.bank() * kTensorWords);
  const u64 calls = collective.op.sequence + 1;

  // Before the header: tell the peers where our tensors are.
  bool has_opened = false;
  const auto post = [&] {
    has_opened = true;
    collective.each_peer([&](u32 peer) {
      u64* words = at<u64>(outbox(dev_comm, peer, kControl, tensors_signal));
      store_flags(words, tensors.input, tensors.output);
      store_flag(words + 2, is_mapped ? calls : 0);
      return true;
    });
    release_next_flags();  // for the header
    return true;
  };
  // After the headers have matched: find the peers' tensors, if all have told of theirs.
  const DevComm* found = nullptr;
  collective.agree(post, [&] {
    u64 locations[2] = {};
    const auto has_posted = [&](u32 peer) {
      locations[0] = tensors.input, locations[1] = tensors.output;
      if (peer == dev_comm.rank) return is_mapped;
      const u64* words = at<u64>(inbox(dev_comm, peer, kControl, tensors_signal));
      load_flags(words, locations[0], locations[1]);
      return load_flag(words + 2) == calls;
    };
    if (!collective.each_rank(has_posted)) return true;
    DevComm& own = writable_dev_comm(dev_comm);
    collective.each_rank([&](u32 peer) {
      // With fewer ranks, `locations` is still this peer's.
      if (dev_comm.num_ranks > kCoopThreads) has_posted(peer);
      Peer& entry = own.peers[peer];
      const u64 theirs[] = {mapped_address(tensors, entry.number, locations[0]),
                            mapped_address(tensors, entry.number, locations[1])};
      entry.base[kHeap] = theirs[0];
      entry.base[kWorkspace] = theirs[1];
      return true;
    });
    found = &own;
    coop.first([&] {
      if (has_opened) Recorder(dev_comm, args.ticket, calls - 1).describe(tensors.what, args.size);
    });
    return true;
  });
  return found;
}

}  // namespace ebuf
