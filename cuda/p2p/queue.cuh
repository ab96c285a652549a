// A pipeline queue's lock, and the rare paths of a call on it: rejection, failure, and the
// scrubbing of packets. `send_recv.cuh` has the protocol.
#pragma once

#include "prims/packets.h"
#include "runtime/poison.cuh"

namespace ebuf {

// A queue's lock has, from its low end: the `seq_tag`, these two flags, and the token of the call
// that holds it.
constexpr u64 kHalted = 1 << 8;     // a receive had the wrong size
constexpr u64 kSlotReady = 1 << 9;  // the copy kernel may go ahead
constexpr u32 kTokenShift = 10;

// Ends a call with nothing moved.
EBUF_FN void stop_call(const DevComm& dev_comm, const ChannelTicket& ticket, bool halted) {
  const u64 sequence = load_flag(&channel_of(ticket).sequence);
  release_channel(dev_comm, ticket, sequence, seq_tag(sequence) | halted * kHalted);
}

// Handles a call that did not find the lock free, or that is to resume a halted queue.
EBUF_COLD void reject(OpContext op, const Transfer* call, u64 lock) {
  if ((lock & ~kHalted) != seq_tag(op.sequence))
    return fail(op, kFaultConcurrent, op.dev_comm->rank);
  // Receives behind one of the wrong size are skipped: they would get the wrong message.
  if (!(call->mode & kTransferResume)) return;
  store_flag(&progress_of(call->ticket).halted, 0);
  store_flag(&trap_of(*op.dev_comm).since_ns, 0);
  stop_call(*op.dev_comm, call->ticket, false);
}

// Named slots lie after the FIFO's.
EBUF_FN u64 named_slot_address(const DevComm& dev_comm, const Transfer& call, bool sends) {
  const u64 offset = message_slot(call.queue, 0, dev_comm.max_inflight) * dev_comm.slot_stride;
  return sends ? outbox(dev_comm, call.peer, kPipeline, offset)
               : inbox(dev_comm, call.peer, kPipeline, offset);
}

// One thread, after a fault: waits until the proxy has stopped, which it does when the CPU hears of
// the fault. The limit is for a process that is itself stopped.
EBUF_FN void await_proxy_stop(const DevComm& dev_comm) {
  constexpr u64 kLongestStopNs = 10000000000;
  const u64* stopped = &at<ProxyQueue>(dev_comm.queue)->stopped;
  const u64 failed_at = load_flag(&local_of(dev_comm).failed);
  // The acquire pairs with the send thread's release.
  while (!load_acquire(stopped) && now_ns() - failed_at < kLongestStopNs) sleep_briefly();
}

// Coop-wide, when the wait for a named slot has failed. The caller's kernels go on to use the slot.
// A receiver's would read the last message again, so that is poisoned unless the next has come. A
// sender's will write over a message that may not have been read, so its announcement is cleared.
// If the proxy may still be carrying that message, it must stop first. Either way the slot is
// marked `overwritten`, and a recovery sends nothing from it.
EBUF_FN void abandon_named_slot(Coop coop, const DevComm& dev_comm, const Transfer& call,
                                bool sends) {
  if (load_flag(&local_of(dev_comm).failed) <= kPaused ||
      dev_comm.peers[call.peer].port != call.port ||
      named_slot_address(dev_comm, call, sends) != call.data)
    return;
  SignalPad& signal_pad = *at<SignalPad>(sends ? outbox(dev_comm, call.peer, kControl, 0)
                                               : inbox(dev_comm, call.peer, kControl, 0));
  u64* announced = &signal_pad.announced[announcement_index(call.queue, 0)];
  const bool overwrites = coop.one([&] {
    const u64 sequence = load_flag(&channel_of(call.ticket).sequence);
    if (!sends && announces(load_flag(announced), sequence)) return false;
    store_flag(&signal_pad.overwritten[call.queue - 1], 1);
    if (sends) store_flag(announced, 0);
    if (sends && dev_comm.peers[call.peer].proxied &&
        read_word(dev_comm, call.peer, EBUF_SIGNAL(received, call.queue)) < sequence)
      await_proxy_stop(dev_comm);
    return true;
  });
  release_next_flags();  // a recovery that reads what comes next finds the mark
  if (overwrites && !sends) poison(coop, call.data, lesser(call.bytes, dev_comm.max_tensor_bytes));
}

// Coop-wide: ends one direction of a call that has failed or is skipped.
EBUF_COLD void abandon_transfer(Coop coop, const DevComm* dev_comm, const Transfer* call,
                                bool sends) {
  if (!sends && call->length) coop.first([&] { *at<u64>(call->length) = 0; });
  if (!sends && call->mode & kTransferCopy) {
    await_drained(coop, *dev_comm);
    poison(coop, call->data, call->bytes);
  }
  if (call->queue && !(call->mode & kTransferPassOn) && is_queued(call->ticket))
    abandon_named_slot(coop, *dev_comm, *call, sends);
  coop.first([&] {
    // Without a fault it is a receive of the wrong size, or one behind that.
    if (!sends && !has_failed(*dev_comm)) stop_call(*dev_comm, call->ticket, true);
  });
  end_failed_call(coop, *dev_comm, call->ticket);
}

// Checks a call on a named slot, or one that may have to be rejected. True if it can go on.
EBUF_COLD bool enter_slow_path(OpContext op, const Transfer* call, u64 lock, bool sends) {
  const DevComm& dev_comm = *op.dev_comm;
  const u32 peer = call->peer;
  const bool resumes = call->mode & kTransferResume;
  // The CPU has checked the peer and the slot, but a graph may date from other peers or sizes.
  if (dev_comm.peers[peer].port != call->port) {
    fail_with(op, kFaultNoPeer, dev_comm.rank, peer, is_active(dev_comm, peer), 0);
    return false;
  }
  if (call->queue && !resumes && named_slot_address(dev_comm, *call, sends) != call->data) {
    fail(op, kFaultStale, dev_comm.rank);
    return false;
  }
  if (lock == seq_tag(op.sequence) && !resumes) return true;
  reject(op, call, lock);
  return false;
}

// Handles a message of the wrong length: it reports the two sizes, which halts the queue, or
// records a fault if no slot can hold the message.
EBUF_COLD void reject_length(OpContext op, const Transfer* call, u64 bytes) {
  const DevComm& dev_comm = *op.dev_comm;
  if (bytes <= dev_comm.max_tensor_bytes) {
    Progress& progress = progress_of(call->ticket);
    store_flag(&progress.sent_bytes, bytes);
    store_flag(&progress.asked_bytes, call->bytes);
    // Pairs with the CPU's acquire.
    return store_release(&progress.halted, load_local(&channel_of(call->ticket).turn) + 1);
  }
  // The CPU has checked this, but a graph may date from before the slots shrank.
  fail_with(op, kFaultTooLarge, call->peer, bytes, dev_comm.max_tensor_bytes, 0);
}

// A lap is `kMaxInflight` messages, in which each slot of packets is scrubbed once.
EBUF_COLD void scrub_message_slot(Coop coop, OpContext op, u64 slot) {
  if (op.sequence % kMaxInflight >= op.dev_comm->num_packet_slots) return;
  scrub(coop, slot, op.dev_comm->packet_stride, op.sequence / kMaxInflight);
  release_next_flags();  // ahead of the packets that other threads write there next
}

// `ChannelState::fused` for a fused call in a graph, or null. A large fused call may release a lock
// two kernels before it ends. Another replay of it has the same token, so it is kept out by this
// word, which counts the first kernel in and the last one's blocks out.
EBUF_FN u64* fused_word(const PipelineArgs& args) {
  const bool fused = args.send.mode & args.recv.mode & kTransferPresent;
  return fused && !args.send.ticket.turn ? &channel_of(args.send.ticket).fused : nullptr;
}

}  // namespace ebuf
