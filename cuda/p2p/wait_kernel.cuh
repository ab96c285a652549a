// The wait kernel.
#pragma once

#include "p2p/send_recv.cuh"

namespace ebuf {

// A team: waits for the sides of a call, until all are done or one is left to the next kernel.
// `shared`: another team has the call's other direction.
template <Mover kMover, bool kSends, bool kReceives>
EBUF_FN void serve(Team team, const PipelineArgs& args, bool shared) {
  const DevComm& dev_comm = *at<const DevComm>(args.dev_comm);
  constexpr bool kInline = kMover != Mover::kNextKernel;
  Side<true> send(dev_comm, args, kSends);
  Side<false> recv(dev_comm, args, kReceives);
  send.prepare_to_look(args);
  await_previous_kernel();
  if (u64* word = fused_word(args); kSends && kReceives && !kInline && word && args.first) {
    if (EBUF_RARELY(team.one([&] { return add_flag(word, 1); }))) {
      team.first([&] { fail(send.scope(), kFaultConcurrent, dev_comm.rank); });
      return recv.abandon(team);
    }
  }
  team.first([&] {
    send.knock(args);
    recv.knock(args);
  });
  send.template begin<kInline>(team, args.first);
  recv.template begin<kInline>(team, args.first);
  while (send.pending || recv.pending) {
    const u64 ready = team.one([&] {
      // With both pending, blame the send: its deadline holds even where the receive has none.
      const Scope scope = send.pending ? send.scope() : recv.scope();
      u32 sides = 0;
      wait(scope, send.pending ? send.peer() : recv.peer(), [&] {
        // The peer is waiting for our send, so one that can go does not wait for a look at the
        // other.
        sides = send.poll(false);
        if (!sides || !kInline) sides |= u32{recv.poll(!kInline)} << 1;
        return sides != 0;
      });
      return sides;
    });
    if (EBUF_RARELY(!ready)) {
      if (recv.pending) recv.abandon(team);
      if (send.pending) send.abandon(team);
      return;
    }
    const bool last_wait = !shared && ready == (u32{send.pending} | u32{recv.pending} << 1);
    if (!kInline || last_wait) admit_next_kernel();
    bool handed_over = ready & 1 && send.template proceed<kMover>(team);
    handed_over |= ready & 2 && recv.template proceed<kMover>(team);
    if (handed_over) return;
  }
}

template <Mover kMover>
EBUF_FN void pipeline_wait(Team team, const PipelineArgs& args) {
  if (kMover != Mover::kNextKernel)
    prefetch_share(args.send.data, args.send.mode & kTransferCopy ? args.send.bytes : 0);
  if (kMover == Mover::kBlock && team.place() != 0) return help_to_copy(team);
  const bool fused = args.send.mode & args.recv.mode & kTransferPresent;
  // A GPU gives a small fused call two teams.
  const bool shared = kMover == Mover::kTeam && kTeamThreads > 1 && fused;
  if (fused && !shared) {
    serve<kMover, true, true>(team, args, false);
  } else if (args.send.mode & kTransferPresent && team.place() == 0) {
    serve<kMover, true, false>(team, args, shared);
  } else {
    serve<kMover, false, true>(team, args, shared);
  }
  if (kMover == Mover::kBlock) dismiss_helpers(team);
}

}  // namespace ebuf
