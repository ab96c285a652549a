// The kernel that moves a large message, once the wait kernel has found its slot ready. All coops
// copy parts of the message, and the last block to finish signals the peer and releases the
// channel. `send_recv.cuh` has the protocol.
#pragma once

#include "p2p/send_recv.cuh"

namespace ebuf {

// The copy that the wait kernel has left in the channel's state.
struct PendingCopy {
  u64 sequence;
  u64 bytes;  // or kNone if there is nothing to do
  u64 from;   // or 0 for packets
  u64 to;

  EBUF_FN static PendingCopy of(const Transfer& call) {
    PendingCopy found{0, kNone, 0, 0};
    if (!(call.mode & kTransferPresent)) return found;
    const ChannelState& channel = channel_of(call.ticket);
    u64 lock;
    load_flags(&channel.lock, lock, found.sequence);
    load_flags(&channel.bytes, found.bytes, found.from);
    found.to = load_flag(&channel.to);
    if (lock != (call.ticket.token << kTokenShift | kSlotReady | seq_tag(found.sequence)))
      found.bytes = kNone;
    return found;
  }
};

// Block-wide: stages the block's chunks of a message, and hands each to the proxy. False after a
// fault.
EBUF_COLD bool stage_chunks(Coop coop, OpContext op, u32 peer, PendingCopy copy) {
  const u64 slot = copy.to - outbox(*op.dev_comm, peer, kPipeline, 0);
  bool ok = true;
  EBUF_LOOP for (u64 begin = u64{coop.block()} * kStagedChunkBytes; begin < copy.bytes;
                 begin += u64{coop.num_blocks()} * kStagedChunkBytes) {
    const u64 end = lesser(begin + kStagedChunkBytes, copy.bytes);
    EBUF_LOOP for (u64 first = begin + coop.warp_id() * kPieceBytes; first < end;
                   first += coop.block_coops() * kPieceBytes) {
      copy_out_of_line(copy.to + first, copy.from + first, clip(first, kPieceBytes, end));
    }
    if (!coop.all_in_block(ok)) return false;
    if (coop.warp_id() == 0)
      ok = coop.one(
          [&] { return enqueue(op, peer, {kPipeline, slot + begin, end - begin}, kNone, 0); });
  }
  return ok;
}

template <bool kSend>
EBUF_FN void copy_message(Coop coop, const DevComm& dev_comm, const PipelineArgs& args,
                          const PendingCopy& found) {
  if (found.bytes == kNone) return;
  const ChannelTicket& ticket = (kSend ? args.send : args.recv).ticket;
  bool ok = true;
  if (kSend && EBUF_RARELY(dev_comm.peers[args.send.peer].proxied) &&
      found.bytes > kStagedChunkBytes) {
    ok = stage_chunks(coop, {&dev_comm, found.sequence, kOpSend, DeadlineMode::kTimeout},
                      args.send.peer, found);
  } else if (found.from) {
    copy_with_grid(coop, found.to, found.from, found.bytes, &channel_of(ticket).taken);
  }
  // The last block to finish ends the call.
  ok = coop.all_in_block(ok);
  if (coop.warp_id() != 0) return;
  launch_dependents();
  const BlockExit exit = count_block_exit(coop, ticket, kSend, !ok);
  if (!exit.is_last) return;
  Side<kSend> side(dev_comm, args);
  if (EBUF_RARELY(exit.has_failed)) return side.abandon(coop);
  // The exit counter has made all blocks' writes visible to the first thread. This fence releases
  // them with the announcement, and pairs with the receiver's acquire.
  if (kSend) release_next_flags();
  side.finish_copy(coop, found.sequence, found.bytes);
}

// Ends a block that finds the rank failed. Its first coop calls this. Other blocks may not have
// found that, so where there was a message to copy, the last of them abandons it.
EBUF_COLD void skip_copy(Coop coop, const DevComm* dev_comm, const Transfer* call, bool sends,
                         bool has_pending_copy) {
  if (!(call->mode & kTransferPresent)) return;
  const u64 token = call->ticket.token << kTokenShift;
  const bool abandons = has_pending_copy
                            ? count_block_exit(coop, call->ticket, true, true).is_last
                            : !sends && coop.one([&] {
                                return load_flag(&channel_of(call->ticket).unfinished) == token;
                              });
  if (abandons) abandon_transfer(coop, dev_comm, call, sends);
}

EBUF_FN void pipeline_copy(Coop coop, const PipelineArgs& args) {
  struct {
    PendingCopy send;
    PendingCopy recv;
    u64 failed;
  } found;
  const DevComm& dev_comm = enter_block(args.dev_comm, found, [&] {
    const u64 failed = load_flag(&local_at(args.dev_comm).failed);
    return decltype(found){PendingCopy::of(args.send), PendingCopy::of(args.recv), failed};
  });
  // After a failure nothing is copied, since the pending copy may be an overlapping replay's.
  if (EBUF_RARELY(found.failed)) {
    if (coop.warp_id() != 0) return;
    skip_copy(coop, &dev_comm, &args.recv, false, found.recv.bytes != kNone);
    return skip_copy(coop, &dev_comm, &args.send, true, found.send.bytes != kNone);
  }
  copy_message<true>(coop, dev_comm, args, found.send);
  copy_message<false>(coop, dev_comm, args, found.recv);
  // Count this block out of a fused call. The last coop does it, as the first is busy ending the
  // call.
  if (args.first || coop.warp_id() != coop.block_coops() - 1) return;
  coop.first([&] {
    u64* const word = fused_word(args);
    if (word && add_flag(word, 1) == coop.num_blocks()) store_flag(word, 0);
  });
}

}  // namespace ebuf
