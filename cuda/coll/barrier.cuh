// A barrier is a collective with nothing but its header.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// A coop. The caller may drop the buffer next, so nothing stays behind in the proxy's queue.
EBUF_FN bool drain_proxy(Coop coop, const OpContext& op) {
  return coop.one([&] { return quiet(op); }) != 0;
}

EBUF_FN void general_barrier(Coop coop, const CollectiveArgs& args) {
  Collective collective(coop, args, true);
  collective.run(
      0, 0, [](u32) { return true; },
      [&] { return !collective.dev_comm().queue || drain_proxy(coop, collective.op); });
}

}  // namespace ebuf
