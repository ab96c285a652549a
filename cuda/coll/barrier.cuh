// The barrier: a collective that only exchanges headers. Posting ours releases this rank's earlier
// writes, and matching the peers' acquires theirs.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// Coop-wide: waits until the proxy's queue is empty, since the caller may drop the buffer next.
EBUF_FN bool drain_proxy(Coop coop, const OpContext& op) {
  return coop.one([&] { return quiet(op); }) != 0;
}

EBUF_FN void general_barrier(Coop coop, const CollectiveArgs& args) {
  Collective collective(coop, args, true);
  collective.run(
      0, 0, [](u32) { return true; },
      [&] { return !collective.dev_comm().queue || drain_proxy(coop, collective.op); });
}

// The barrier before and after all-gathers by the copy engines. Their copies are fixed when they
// are queued or captured, so every rank slot must be active.
EBUF_FN void session_barrier(Coop coop, const CollectiveArgs& args) {
  Collective collective(coop, args, true);
  if (!is_full(collective.dev_comm()))
    collective.require(check_shards(coop, collective.op, nullptr, false));
  collective.run(0, 0, [](u32) { return true; }, [] { return true; });
}

}  // namespace ebuf
