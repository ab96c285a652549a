// The copy kernel.
#pragma once

#include "p2p/send_recv.cuh"

namespace ebuf {

// What a wait leaves to the kernel after it.
struct Handover {
  u64 sequence;
  u64 bytes;  // or kNone if there is nothing to do
  u64 from;   // or 0 for packets
  u64 to;

  EBUF_FN static Handover of(const Transfer& call) {
    Handover found{0, kNone, 0, 0};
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

template <bool kSend>
EBUF_FN void copy_message(Team team, const DevComm& dev_comm, const PipelineArgs& args,
                          const Handover& found) {
  if (found.bytes == kNone) return;
  const ChannelTicket& ticket = (kSend ? args.send : args.recv).ticket;
  if (found.from) copy_share(team, found.to, found.from, found.bytes, &channel_of(ticket).taken);
  if (!team.all_in_block(true) || team.place() != 0) return;
  admit_next_kernel();
  const Exit exit = count_out(team, ticket, kSend);
  if (!exit.is_last) return;
  Side<kSend> side(dev_comm, args);
  if (EBUF_RARELY(exit.has_failed)) return side.abandon(team);
  // The counter has carried all blocks' writes to the first thread, and this takes them on.
  if (kSend) release_next_flags();
  side.conclude(team, found.sequence, found.bytes);
}

// The first team of a block of the copy kernel that finds the rank failed. Other blocks may not
// have, so where there was a message to copy, the last of them abandons it.
EBUF_COLD void skip_copy(Team team, const DevComm* dev_comm, const Transfer* call, bool sends,
                         bool handed_over) {
  if (!(call->mode & kTransferPresent)) return;
  const u64 token = call->ticket.token << kTokenShift;
  const bool abandons =
      handed_over ? count_out(team, call->ticket, true, true).is_last : !sends && team.one([&] {
        return load_flag(&channel_of(call->ticket).receiving) == token;
      });
  if (abandons) abandon_transfer(team, dev_comm, call, sends);
}

EBUF_FN void pipeline_copy(Team team, const PipelineArgs& args) {
  struct {
    Handover send;
    Handover recv;
    u64 failed;
  } found;
  const DevComm& dev_comm = enter_block(args.dev_comm, found, [&] {
    const u64 failed = load_flag(&local_at(args.dev_comm).failed);
    return decltype(found){Handover::of(args.send), Handover::of(args.recv), failed};
  });
  // What was handed over may be an overlapping replay's.
  if (EBUF_RARELY(found.failed)) {
    if (team.place() != 0) return;
    skip_copy(team, &dev_comm, &args.recv, false, found.recv.bytes != kNone);
    return skip_copy(team, &dev_comm, &args.send, true, found.send.bytes != kNone);
  }
  copy_message<true>(team, dev_comm, args, found.send);
  copy_message<false>(team, dev_comm, args, found.recv);
  // The first team is busy ending the call.
  if (args.first || team.place() != team.block_teams() - 1) return;
  team.first([&] {
    u64* const word = fused_word(args);
    if (word && add_flag(word, 1) == team.num_blocks()) store_flag(word, 0);
  });
}

}  // namespace ebuf
