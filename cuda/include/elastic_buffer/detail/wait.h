// The timed wait that every kernel uses, and the recording of faults.
//
// A wait polls. Now and then it also checks the abort flag, whether the peer has left, and the
// timeout. A wait that gives up records a fault, which ends every other wait of the rank.
#pragma once

#include "target.h"

namespace ebuf {

// When a wait times out. One that may be stuck behind another wait is `kExtended`, so that the
// other times out first and names the missing peer.
enum class DeadlineMode : u32 { kTimeout, kExtended, kNoDeadline };

// The operation that a thread is working on, as a fault or a long wait reports it.
struct OpContext {
  const DevComm* dev_comm;
  u64 sequence;
  u32 operation;
  DeadlineMode deadline;

  EBUF_FN OpContext with_deadline(DeadlineMode other) const {
    return {dev_comm, sequence, operation, other};
  }
};

EBUF_FN LocalState& local_of(const DevComm& dev_comm) { return *at<LocalState>(dev_comm.local); }
// As `local_of`, but from the address of `StateRegion::all`, which saves a load.
EBUF_FN LocalState& local_at(u64 dev_comm) {
  return *at<LocalState>(dev_comm - offsetof(StateRegion, all));
}
EBUF_FN StateRegion& state_of(const DevComm& dev_comm) { return *at<StateRegion>(dev_comm.local); }
EBUF_FN const Hosts& hosts_of(const DevComm& dev_comm) { return state_of(dev_comm).hosts; }
// The address of `StateRegion::active`, from that of `StateRegion::all`.
EBUF_FN u64 active_dev_comm_at(u64 dev_comm) {
  return dev_comm + (offsetof(StateRegion, active) - offsetof(StateRegion, all));
}
EBUF_FN Status& status_of(const DevComm& dev_comm) { return *at<Status>(dev_comm.status); }
EBUF_FN bool has_failed(const DevComm& dev_comm) {
  return load_flag(&local_of(dev_comm).failed) != 0;
}

// Only a rank's first fault is recorded. The thread that finds it gets the record to fill in, and
// later ones get null.
EBUF_FN Fault* claim_fault(const DevComm& dev_comm) {
  return try_take(&local_of(dev_comm).failed, now_ns()) ? &status_of(dev_comm).fault : nullptr;
}

// Hands the fault's record to the CPU, which passes it on to the other ranks. Mapped peers are also
// told at once: they may be reading a tensor that our caller is about to reuse.
EBUF_COLD void publish_fault(OpContext op, Fault* fault, u32 kind, u32 peer) {
  const DevComm& dev_comm = *op.dev_comm;
  for (u32 other = 0; other < dev_comm.num_ranks; ++other) {
    if (dev_comm.peers[other].proxied) continue;
    store_flag(&at<SignalPad>(dev_comm.peers[other].base[kOutbox + kControl])->failed, 1);
  }
  fault->operation = op.operation;
  fault->sequence = op.sequence;
  fault->peer = dev_comm.peers[peer].number;
  store_release(&fault->kind, kind);  // pairs with the CPU's acquire of `kind`
  ring_doorbell(dev_comm.peers[dev_comm.rank].doorbell);
}

EBUF_COLD void fail(OpContext op, u32 kind, u32 peer) {
  if (Fault* fault = claim_fault(*op.dev_comm)) publish_fault(op, fault, kind, peer);
}

// Records a fault with three details, which `src/protocol/fault.rs` interprets by `kind`.
EBUF_COLD void fail_with(OpContext op, u32 kind, u32 peer, u64 first, u64 second, u64 third) {
  Fault* fault = claim_fault(*op.dev_comm);
  if (!fault) return;
  fault->ours[0] = first;
  fault->ours[1] = second;
  fault->ours[2] = third;
  publish_fault(op, fault, kind, peer);
}

// What the ranks of a collective call must agree on.
struct Header {
  u64 words[kHeaderWords];
};

EBUF_COLD void fail_on_mismatch(OpContext op, u32 peer, Header ours, Header theirs,
                                u32 kind = kFaultMismatch) {
  Fault* fault = claim_fault(*op.dev_comm);
  if (!fault) return;
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
    fault->ours[i] = ours.words[i];
    fault->theirs[i] = theirs.words[i];
  }
  publish_fault(op, fault, kind, peer);
}

EBUF_FN Trap& trap_of(const DevComm& dev_comm) { return *at<Trap>(local_of(dev_comm).trap); }

// One thread, after work that has failed or was skipped: traps if such work has gone on for the
// grace period. The caller is then not asking for the status, and would take poison for results.
EBUF_COLD void trap_if_unreported(const DevComm* dev_comm, u64 channel) {
  constexpr u64 kLongestLogNs = 1000000000;
  Trap& state = trap_of(*dev_comm);
  const u64 grace = load_flag(&state.grace_ns), since = load_flag(&state.since_ns), now = now_ns();
  if (grace == kNone) return;
  if (!since) store_flag(&state.since_ns, now);
  if ((since ? now - lesser(since, now) : 0) < grace) return;
  // The stream is held meanwhile, so nothing reads the poison unless the caller closes the buffer.
  u64 delayed = now;
  for (; delayed - now < load_flag(&state.delay_ns); delayed = now_ns()) {
    if (load_flag(&state.grace_ns) == kNone) return;
    sleep_briefly();
  }
  store_release(&state.requested, channel + 1);  // pairs with the CPU's acquire
  while (!load_flag(&state.logged) && now_ns() - delayed < kLongestLogNs) sleep_briefly();
  trap();
}

// A wait longer than this is published in `Status::waiting`, so that a timeout on any rank can tell
// who waits for whom.
constexpr u64 kLongWaitNs = 1000000;

// One thread reads the `Status` in each period of this length. Those reads cross PCIe one by one.
// If every waiting coop made them, they would queue for milliseconds, and hold up the L2 cache for
// all other kernels.
constexpr u64 kStatusPeriodNs = 1 << 16;

// The fault that ends a wait for `peer` that began at `since`, or 0 to wait on.
EBUF_FN u32 fault_of_wait(const OpContext& op, u32 peer, u64 since) {
  const DevComm& dev_comm = *op.dev_comm;
  if (has_failed(dev_comm)) return kFaultStopped;
  const u32 number = dev_comm.peers[peer].number;
  const u64 now = now_ns(), waited = now > since ? now - since : 0;
  const u64 extension = op.deadline == DeadlineMode::kExtended ? waited / 8 + 10000000 : 0;
  const u64 counted =
      op.deadline == DeadlineMode::kNoDeadline ? 0 : waited - lesser(waited, extension);

  // The other threads go by its copies, which may be stale, until those show a fault.
  LocalState& local = local_of(dev_comm);
  const u64 period = now / kStatusPeriodNs;
  const bool is_first = exchange_flag(&local.status_period, period) != period;
  if (!is_first && !(load_flag(&local.left) >> number % 64 & 1) &&
      counted <= load_flag(&local.timeout_ns))
    return 0;
  Status& status = status_of(dev_comm);
  const u64 stop = load_flag(&status.stop), timeout = load_flag(&status.timeout_ns);
  // The acquire pairs with the CPU's release, which follows all that the peer wrote before it left.
  const u64 left = load_acquire(&status.any_left);
  store_flag(&local.left, stop ? kNone : left);
  store_flag(&local.timeout_ns, timeout);
  if (stop) return kFaultStopped;
  if (left >> number % 64 & 1 && load_acquire(&status.left[number / 64]) >> number % 64 & 1)
    return kFaultPeerLeft;
  if (waited > kLongWaitNs && peer != dev_comm.rank)
    store_flag(&status.waiting, long_wait_word(op.sequence, number, op.operation));
  return counted > timeout ? kFaultTimeout : 0;
}

// What a long wait remembers between its slow checks.
struct WaitState {
  u64 since = 0;   // the time of the first check, or kNone once the wait has failed
  u32 reason = 0;  // the kind of fault that the last check found for `peer`
  u32 peer = 0;
};

// The slow check of a wait. It fails only on the check after the one that found a reason, so that
// what the peer wrote last is polled once more.
EBUF_COLD WaitState check_wait(OpContext op, u32 peer, WaitState state) {
  if (state.reason && state.peer == peer) {
    fail(op, state.reason, peer);
    return {kNone};
  }
  const u64 since = state.since ? state.since : now_ns();
  return {since, fault_of_wait(op, peer, since), peer};
}

// One thread: waits until `ready()`. False means that the rank has failed. `missing()` gives a peer
// whose write is awaited. The caller may say in `state` when the wait began, and finds there
// whether it was long.
template <class Ready, class Missing>
EBUF_FN bool wait_for_peers(const OpContext& op, Ready ready, Missing missing, WaitState& state) {
  Backoff backoff;
  while (!ready()) {
    if (EBUF_RARELY(backoff.pause(*op.dev_comm))) {
      state = check_wait(op, missing(), state);
      if (state.since == kNone) return false;
    }
  }
  return true;
}

template <class Ready, class Missing>
EBUF_FN bool wait_for_peers(const OpContext& op, Ready ready, Missing missing) {
  WaitState state;
  return wait_for_peers(op, ready, missing, state);
}

template <class Ready>
EBUF_FN bool wait(const OpContext& op, u32 peer, Ready ready) {
  return wait_for_peers(op, ready, [=] { return peer; });
}

// Coop-wide: waits until `ready(peer)` for each rank from `first_step` ranks after this one on. The
// threads poll together. If each waited for a peer of its own, a warp could stay diverged
// afterwards, and would then make every copy and fence once for each part. A rank that was not
// ready for one thread may be polled next by another.
template <class Ready>
EBUF_FN bool wait_for_ranks(Coop coop, const OpContext& op, u32 first_step, Ready ready) {
  const DevComm& dev_comm = *op.dev_comm;
  const auto is_missing = [&](u32 step) { return !ready(rank_after(dev_comm, step)); };
  Backoff backoff;
  WaitState state;
  for (u32 step = first_step;
       (step = coop.find(step, dev_comm.num_ranks, is_missing)) < dev_comm.num_ranks;) {
    if (!EBUF_RARELY(backoff.pause(dev_comm))) continue;
    // This rank's own signal comes from a coop that has a deadline, and knows whom it waits for.
    const OpContext waiting_op = step ? op : op.with_deadline(DeadlineMode::kNoDeadline);
    const auto check = [&] {
      return (state = check_wait(waiting_op, rank_after(dev_comm, step), state)).since;
    };
    if (coop.one(check) == kNone) return false;
  }
  return true;
}

}  // namespace ebuf
