// The end of a call that has failed, or is skipped after a failure. Its outputs are poisoned: they
// get all-one bits, which are NaN or -1. The kernel traps if the caller does not ask for the
// status.
#pragma once

#include "runtime/channel.cuh"

namespace ebuf {

// Poison waits until this long after the rank's fault. By then a call on another stream has
// stopped reading a tensor that the two share, and a peer has stopped writing a symmetric one.
constexpr u64 kDrainNs = 5000000;

// Coop-wide: waits until `kDrainNs` after the rank's fault.
EBUF_FN void await_drained(Coop coop, const DevComm& dev_comm) {
  coop.first([&] {
    const u64 failed_at = load_flag(&local_of(dev_comm).failed);
    while (failed_at > kPaused && now_ns() - failed_at < kDrainNs) sleep_briefly();
  });
  release_next_flags();  // a peer that reads the poison then sees that this rank has failed
}

EBUF_FN void poison(Coop coop, u64 address, u64 bytes) { fill(coop, address, bytes, 0xff); }

// Coop-wide: the last step of a failed call. One that returns the error itself never traps.
EBUF_FN void end_failed_call(Coop coop, const DevComm& dev_comm, const ChannelTicket& ticket) {
  if (!is_queued(ticket)) return;
  coop.first([&] { trap_if_unreported(&dev_comm, ticket.index); });
}

}  // namespace ebuf
