// Keeps the calls on one channel apart, whatever streams they are on. An eager call waits for the
// turn on its ticket, so eager calls run in the order issued. The CPU never sees a graph's replays,
// so they have no turn: one that finds another call holding the channel's lock is a fault.
//
// A call runs `await_turn`, `TryLock`, its work, `count_block_exit` and `release_channel`. Entering
// takes one round trip to memory, and a graph's call leaves without a fence. For that, each word of
// state carries the `seq_tag` of the sequence number. Words whose tags differ were read while
// another call was leaving, which is an overlap like any other.
#pragma once

#include "elastic_buffer/detail/one_sided.h"

namespace ebuf {

EBUF_FN ChannelState& channel_of(const ChannelTicket& ticket) {
  return *at<ChannelState>(ticket.channel);
}
EBUF_FN Progress& progress_of(const ChannelTicket& ticket) {
  return *at<Progress>(ticket.progress);
}

// Whether the call returns to its caller, without an error, before its kernels have run.
EBUF_FN bool is_queued(const ChannelTicket& ticket) {
  return ticket.turn != kNone && (kQueuesCalls || !ticket.turn);
}

// One thread: waits until the eager calls before `turn` are done. The call ahead has a deadline of
// its own, or has opted out, so this wait has none.
EBUF_COLD bool await_turn(OpContext op, const ChannelState* channel, u64 turn) {
  // The CPU knows of a failure, and has launched the call only to poison its outputs.
  if (turn == kNone) {
    fail(op, kFaultStopped, op.dev_comm->rank);
    return false;
  }
  // Pairs with the release in `advance_turn`.
  return wait(op.with_deadline(DeadlineMode::kNoDeadline), op.dev_comm->rank,
              [&] { return load_local(&channel->turn) + 1 >= turn; });
}

EBUF_FN bool await_turn(const OpContext& op, const ChannelTicket& ticket) {
  return !EBUF_RARELY(ticket.turn) || await_turn(op, &channel_of(ticket), ticket.turn);
}

// A kernel of one coop. It goes ahead of a collective whose turn may be far off, so that the
// collective's blocks do not hold the SMs that an earlier call needs.
EBUF_FN void hold_until_turn(Coop coop, const CollectiveArgs& args) {
  await_previous_kernel();
  const OpContext op{at<const DevComm>(args.dev_comm), 0, header_operation(args.header[0]),
                     DeadlineMode::kNoDeadline};
  coop.first([&] { await_turn(op, args.ticket); });
}

// A number that is odd, and differs between two calls or two instances of one graph.
EBUF_FN u32 launch_token(const ChannelTicket& ticket) {
  return static_cast<u32>(ticket.token) * 2 + 1 + launch_id() * 0x9e3779b2u;
}

// One thread: adds to the channel's lock, and loads the state without waiting for the addition. The
// caller tells from the fields whether it holds the lock.
struct TryLock {
  u64 lock = 0;  // before the addition
  u64 sequence = 0;
  u64 failed = 0;

  TryLock() = default;
  EBUF_FN TryLock(u64 dev_comm, const ChannelTicket& ticket, u64 addend)
      : lock(add_flag(&channel_of(ticket).lock, addend)),
        sequence(load_flag(&channel_of(ticket).sequence)),
        failed(load_flag(&local_at(dev_comm).failed)) {}
};

// The result of `count_block_exit`. An enum would be tested through a jump table.
struct BlockExit {
  bool is_last;
  bool has_failed;  // in any block
};

// Counts a block as done, or as `failed`. The first coop of each block calls it, if the call holds
// the lock. If `ordered` or the call is eager, the last block's first thread has then acquired the
// writes of all the others.
EBUF_FN BlockExit count_block_exit(Coop coop, const ChannelTicket& ticket, bool ordered,
                                   bool failed = false) {
  if (coop.num_blocks() == 1) return {true, failed};
  u64* exited = &channel_of(ticket).exited;
  const u64 all = coop.one([&] {
    const u64 ours = u64{failed} << 32 | 1;
    const u64 sum =
        ours + (ordered || ticket.turn ? add_acq_rel(exited, ours) : add_flag(exited, ours));
    if (static_cast<u32>(sum) == coop.num_blocks()) store_flag(exited, 0);
    return sum;
  });
  return {static_cast<u32>(all) == coop.num_blocks(), all >> 32 != 0};
}

EBUF_COLD void advance_turn(const DevComm* dev_comm, ChannelState* channel, Progress* progress,
                            u64 turn) {
  store_release(&progress->turn, turn);  // pairs with the CPU's acquire
  store_local(&channel->turn, turn);     // pairs with `await_turn`
  ring_doorbell(dev_comm->peers[dev_comm->rank].doorbell);
}

// One thread: ends the call, with `sequence` operations now complete.
EBUF_FN void release_channel(const DevComm& dev_comm, const ChannelTicket& ticket, u64 sequence,
                             u64 free_lock) {
  ChannelState& channel = channel_of(ticket);
  Progress& progress = progress_of(ticket);
  store_flag(&progress.sequence, sequence);
  store_flag(&channel.sequence, sequence);
  store_flag(&channel.lock, free_lock);
  if (ticket.turn) advance_turn(&dev_comm, &channel, &progress, ticket.turn);
}

}  // namespace ebuf
