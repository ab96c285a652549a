// The kernel by which set-up measures the link to a mapped peer. It waits for nobody.
#pragma once

#include "elastic_buffer/detail/tiles.h"

namespace ebuf {

// Coop-wide: reads a piece, with all its loads in flight together, and gives the OR of its words.
EBUF_FN u64 read_piece(Coop coop, u64 address) {
  u64 found = 0;
  coop.each(kCoopThreads, [&](u32 thread) {
    constexpr u32 kLoads = kPieceBytes / 16 / kCoopThreads;
    u64 words[kLoads][2];
    EBUF_UNROLL for (u32 k = 0; k < kLoads; ++k) {
      load_flags(at<u64>(address) + 2 * (k * kCoopThreads + thread), words[k][0], words[k][1]);
    }
    EBUF_UNROLL for (u32 k = 0; k < kLoads; ++k) found |= words[k][0] | words[k][1];
  });
  return found;
}

EBUF_FN void probe_link(Coop coop, const ProbeArgs& args) {
  await_previous_kernel();
  const u64 began = now_ns();
  // It stays 0, but makes each use wait for the loads before it.
  u64 found = 0;
  EBUF_LOOP for (u32 i = coop.index(); i < args.count; i += coop.count()) {
    const u64 piece = args.address + u64{i % args.num_pieces} * kPieceBytes;
    if (args.what == kProbeLatency) found = load_flag(at<u64>(piece + (found & 8)));
    if (args.what == kProbeWrites) fill(coop, piece, kPieceBytes, 0);
    if (args.what == kProbeReads) found |= read_piece(coop, piece);
  }
  if (args.what == kProbeWrites) release_next_flags();  // waits until the writes have arrived
  coop.all_in_block(found == 0);
  if (coop.warp_id() == 0)
    coop.first([&] { at<u64>(args.times)[coop.block()] = now_ns() - began; });
}

}  // namespace ebuf
