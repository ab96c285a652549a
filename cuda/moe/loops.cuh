// Loops over the threads of a block.
#pragma once

#include "elastic_buffer/detail/target.h"

namespace ebuf {

// The whole block calls these two. They end in a barrier, to which each thread brings `ok`.
template <class F>
EBUF_FN bool all_in_block(Team team, u32 n, F f, bool ok = true) {
  const u32 threads = team.block_teams() * kTeamThreads;
  team.each(kTeamThreads, [&](u32 thread) {
    EBUF_LOOP for (u32 i = team.place() * kTeamThreads + thread; i < n; i += threads) ok &= f(i);
  });
  return team.all_in_block(ok);
}

template <class F>
EBUF_FN void each_in_block(Team team, u32 n, F f) {
  all_in_block(team, n, [&](u32 i) { return f(i), true; });
}

// Spreads `f` over the threads of `teams` teams, of which this one is number `index`.
template <class F>
EBUF_FN void each_in_teams(Team team, u32 index, u32 teams, u64 n, F f) {
  team.each(kTeamThreads, [&](u32 thread) {
    EBUF_LOOP for (u64 i = index * kTeamThreads + thread; i < n; i += teams * kTeamThreads) f(i);
  });
}

// The last teams are the least likely to have rows to move.
EBUF_FN bool is_last_in_block(Team team) { return team.place() == team.block_teams() - 1; }

EBUF_FN u32& word_at(u64 address, u64 index) { return at<u32>(address)[index]; }

}  // namespace ebuf
