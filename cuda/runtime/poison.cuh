// How a call ends that has failed, or is skipped behind a failure. Its outputs are poisoned: they
// get all-one bits, which are NaN or -1. And the kernel traps if nobody is going to ask why.
#pragma once

#include "runtime/channel.cuh"

namespace ebuf {

// Poison waits until this long after the rank's fault. By then a call on another stream has
// stopped reading a tensor that the two share, and a peer has stopped writing a symmetric one.
constexpr u64 kDrainNs = 5000000;

// A coop.
EBUF_FN void await_drained(Coop coop, const DevComm& dev_comm) {
  coop.first([&] {
    const u64 failed_at = load_flag(&local_of(dev_comm).failed);
    while (failed_at > kPaused && now_ns() - failed_at < kDrainNs) sleep_briefly();
  });
  release_next_flags();  // a peer that reads the poison then sees that this rank has given up
}

// A coop.
EBUF_FN void poison(Coop coop, u64 address, u64 bytes) { fill(coop, address, bytes, 0xff); }

// A coop, last of all. A call that returns the error itself has reported it.
EBUF_FN void end_failed_call(Coop coop, const DevComm& dev_comm, const ChannelTicket& ticket) {
  if (!is_queued(ticket)) return;
  coop.first([&] { trap_if_unreported(&dev_comm, ticket.index); });
}

}  // namespace ebuf
