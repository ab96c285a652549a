// A barrier is a collective with nothing but its header.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// A team. The caller may drop the buffer next, so nothing stays behind in the proxy's queue.
EBUF_FN bool drain_proxy(Team team, const Scope& scope) {
  return team.one([&] { return quiet(scope); }) != 0;
}

EBUF_FN void general_barrier(Team team, const CollectiveArgs& args) {
  Collective collective(team, args, true);
  collective.run(
      0, 0, [](u32) { return true; },
      [&] { return !collective.dev_comm().queue || drain_proxy(team, collective.scope); });
}

}  // namespace ebuf
