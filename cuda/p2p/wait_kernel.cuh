// The kernel that begins a send, a receive or both. It takes each direction's channel, and polls
// until a slot is ready. It then moves the message itself, or leaves it to the copy kernel, as
// `Mover` says. `send_recv.cuh` has the protocol.
#pragma once

#include "p2p/send_recv.cuh"

namespace ebuf {

// Coop-wide: waits for the sides of a call, until all are done or one is left to the next kernel.
// `shared`: another coop has the call's other direction.
template <Mover kMover, bool kSends, bool kReceives>
EBUF_FN void run_sides(Coop coop, const PipelineArgs& args, bool shared) {
  const DevComm& dev_comm = *at<const DevComm>(args.dev_comm);
  constexpr bool kInline = kMover != Mover::kNextKernel;
  Side<true> send(dev_comm, args, kSends);
  Side<false> recv(dev_comm, args, kReceives);
  send.enable_early_poll(args);
  await_previous_kernel();
  // Keep out another replay of a large fused call.
  if (u64* word = fused_word(args); kSends && kReceives && !kInline && word && args.first) {
    if (EBUF_RARELY(coop.one([&] { return add_flag(word, 1); }))) {
      coop.first([&] { fail(send.op(), kFaultConcurrent, dev_comm.rank); });
      return recv.abandon(coop);
    }
  }
  coop.first([&] {
    send.try_lock(args);
    recv.try_lock(args);
  });
  send.template begin<kInline>(coop, args.first);
  recv.template begin<kInline>(coop, args.first);
  // Wait until a side is ready, and let it proceed.
  while (send.pending || recv.pending) {
    const u64 ready = coop.one([&] {
      // With both pending, blame the send: its deadline holds even where the receive has none.
      const OpContext op = send.pending ? send.op() : recv.op();
      u32 sides = 0;
      const auto is_ready = [&] {
        // The peer is waiting for our send, so a send that can go does not wait for a poll of the
        // receive.
        sides = send.poll(false);
        if (!sides || !kInline) sides |= u32{recv.poll(!kInline)} << 1;
        return sides != 0;
      };
      WaitState state{kSends ? 0 : recv.parked_since()};
      const auto missing = [&] { return send.pending ? send.peer() : recv.peer(); };
      wait_for_peers(op, is_ready, missing, state);
      if (!kSends && EBUF_RARELY(state.since != recv.parked_since() && !shared))
        set_park_credit(&args.recv.ticket, kParkCredit);
      return sides;
    });
    if (EBUF_RARELY(!ready)) {
      if (recv.pending) recv.abandon(coop);
      if (send.pending) send.abandon(coop);
      return;
    }
    const bool last_wait = !shared && ready == (u32{send.pending} | u32{recv.pending} << 1);
    if (!kInline || last_wait) launch_dependents();
    bool has_pending_copy = ready & 1 && send.template proceed<kMover>(coop);
    has_pending_copy |= ready & 2 && recv.template proceed<kMover>(coop);
    if (has_pending_copy) return;
  }
}

template <Mover kMover>
EBUF_FN void pipeline_wait(Coop coop, const PipelineArgs& args) {
  if (kMover != Mover::kNextKernel)
    prefetch_in_grid(args.send.data, args.send.mode & kTransferCopy ? args.send.bytes : 0);
  if (kMover == Mover::kBlock && coop.warp_id() != 0) return help_to_copy(coop);
  const bool fused = args.send.mode & args.recv.mode & kTransferPresent;
  // A GPU gives a small fused call two coops.
  const bool shared = kMover == Mover::kCoop && kCoopThreads > 1 && fused;
  if (fused && !shared) {
    run_sides<kMover, true, true>(coop, args, false);
  } else if (args.send.mode & kTransferPresent && coop.warp_id() == 0) {
    run_sides<kMover, true, false>(coop, args, shared);
  } else {
    run_sides<kMover, false, true>(coop, args, shared);
  }
  if (kMover == Mover::kBlock) dismiss_helpers(coop);
}

}  // namespace ebuf
