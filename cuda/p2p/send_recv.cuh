// Pipeline messages. A lane is a ring of slots in the receiver's memory. The sender announces each
// message's length, and the receiver signals how many it has `received`. The queue is a lane of
// `max_inflight` slots; each named slot is a lane of one. A small message to a mapped peer goes as
// flagged packets instead, in a ring of their own, and then neither side needs a fence.
//
// A wait may be long, so it takes one team. That team also moves a small message, and with the rest
// of its block one of middling size. A large one is left to a second kernel with the whole SM
// budget, which never waits for a peer. A fused send and receive takes whichever is ready first, so
// it runs that pair of kernels twice; if both messages are small, a GPU gives each a team.
#pragma once

#include "prims/packets.h"
#include "runtime/poison.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// A lane's gate, from its low end: the seal, two marks, and the token of the call inside.
constexpr u64 kHalted = 1 << 8;     // a receive had the wrong size
constexpr u64 kSlotReady = 1 << 9;  // the copy kernel may go ahead
constexpr u32 kTokenShift = 10;

// Ends a call with nothing moved.
EBUF_FN void stop_call(const DevComm& dev_comm, const ChannelTicket& ticket, bool halted) {
  const u64 sequence = load_flag(&channel_of(ticket).sequence);
  leave(dev_comm, ticket, sequence, seq_tag(sequence) | halted * kHalted);
}

// For a call that found the gate not open, or has come to open it.
EBUF_COLD void turn_away(Scope scope, const Transfer* call, u64 lock) {
  if ((lock & ~kHalted) != seq_tag(scope.sequence))
    return fail(scope, kFaultConcurrent, scope.dev_comm->rank);
  // Receives behind one of the wrong size are skipped: they would get the wrong message.
  if (!(call->mode & kTransferResume)) return;
  store_flag(&progress_of(call->ticket).halted, 0);
  store_flag(&trap_of(*scope.dev_comm).since_ns, 0);
  stop_call(*scope.dev_comm, call->ticket, false);
}

// Named slots lie after the window's.
EBUF_FN u64 named_slot_address(const DevComm& dev_comm, const Transfer& call, bool sends) {
  const u64 offset = message_slot(call.queue, 0, dev_comm.max_inflight) * dev_comm.slot_stride;
  return sends ? outbox(dev_comm, call.peer, kPipeline, offset)
               : inbox(dev_comm, call.peer, kPipeline, offset);
}

// A team, when the wait for a named slot has failed. The caller's kernels go on to use the slot.
// A receiver's would read the last message again, so that is poisoned unless the next has come.
// A sender's will write over a message that may not have been read, so that is withdrawn. Either
// way the slot is marked, and a recovery sends nothing from it.
EBUF_FN void abandon_named_slot(Team team, const DevComm& dev_comm, const Transfer& call,
                                bool sends) {
  if (load_flag(&local_of(dev_comm).failed) <= kPaused ||
      dev_comm.peers[call.peer].port != call.port ||
      named_slot_address(dev_comm, call, sends) != call.data)
    return;
  SignalPad& signal_pad = *at<SignalPad>(sends ? outbox(dev_comm, call.peer, kControl, 0)
                                               : inbox(dev_comm, call.peer, kControl, 0));
  u64* announced = &signal_pad.announced[announcement_index(call.queue, 0)];
  const bool overwrites = team.one([&] {
    const u64 sequence = load_flag(&channel_of(call.ticket).sequence);
    if (!sends && announces(load_flag(announced), sequence)) return false;
    store_flag(&signal_pad.overwritten[call.queue - 1], 1);
    if (sends) store_flag(announced, 0);
    return true;
  });
  release_next_flags();  // a recovery that reads what comes next finds the mark
  if (overwrites && !sends) poison(team, call.data, lesser(call.bytes, dev_comm.max_tensor_bytes));
}

// A team: ends one direction of a call that has failed or is skipped.
EBUF_COLD void abandon_transfer(Team team, const DevComm* dev_comm, const Transfer* call,
                                bool sends) {
  if (!sends && call->length) team.first([&] { *at<u64>(call->length) = 0; });
  if (!sends && call->mode & kTransferCopy) {
    await_drained(team, *dev_comm);
    poison(team, call->data, call->bytes);
  }
  if (call->queue && !(call->mode & kTransferPassOn) && is_queued(call->ticket))
    abandon_named_slot(team, *dev_comm, *call, sends);
  team.first([&] {
    // Without a fault it is a receive of the wrong size, or one behind that.
    if (!sends && !has_failed(*dev_comm)) stop_call(*dev_comm, call->ticket, true);
  });
  end_failed_call(team, *dev_comm, call->ticket);
}

// For a call on a named slot, or one that may have to be refused. True if it can go on.
EBUF_COLD bool enter_unusual(Scope scope, const Transfer* call, u64 lock, bool sends) {
  const DevComm& dev_comm = *scope.dev_comm;
  const u32 peer = call->peer;
  const bool resumes = call->mode & kTransferResume;
  // The host has checked the peer and the slot, but a graph may date from other peers or sizes.
  if (dev_comm.peers[peer].port != call->port) {
    fail_with(scope, kFaultNoPeer, dev_comm.rank, peer, is_active(dev_comm, peer), 0);
    return false;
  }
  if (call->queue && !resumes && named_slot_address(dev_comm, *call, sends) != call->data) {
    fail(scope, kFaultStale, dev_comm.rank);
    return false;
  }
  if (lock == seq_tag(scope.sequence) && !resumes) return true;
  turn_away(scope, call, lock);
  return false;
}

EBUF_COLD void refuse_length(Scope scope, const Transfer* call, u64 bytes) {
  const DevComm& dev_comm = *scope.dev_comm;
  if (bytes <= dev_comm.max_tensor_bytes) {
    Progress& progress = progress_of(call->ticket);
    store_flag(&progress.sent_bytes, bytes);
    store_flag(&progress.asked_bytes, call->bytes);
    // Pairs with the host's acquire.
    return store_release(&progress.halted, load_local(&channel_of(call->ticket).turn) + 1);
  }
  // The host has checked this, but a graph may date from before the slots shrank.
  fail_with(scope, kFaultTooLarge, call->peer, bytes, dev_comm.max_tensor_bytes, 0);
}

// Laps are counted in the largest window, in which every slot of packets gets one turn.
EBUF_COLD void scrub_message_slot(Team team, Scope scope, u64 slot) {
  if (scope.sequence % kMaxInflight >= scope.dev_comm->num_packet_slots) return;
  scrub(team, slot, scope.dev_comm->packet_stride, scope.sequence / kMaxInflight);
  release_next_flags();  // ahead of the packets that other threads write there next
}

// Who moves a message that does not go as packets, once its slot is ready.
enum class Mover { kTeam, kBlock, kNextKernel };

// One direction of a call.
template <bool kSend>
class Side {
 public:
  bool pending = false;

  // Reads all that it needs of the table now, in one trip.
  EBUF_FN Side(const DevComm& dev_comm, const PipelineArgs& args, bool present = true)
      : call_(kSend ? args.send : args.recv),
        present_(present),
        scope_{&dev_comm, 0, kSend ? kOpSend : kOpRecv,
               !kSend && args.no_deadline ? Patience::kEndless : Patience::kTimeout},
        max_inflight_(dev_comm.max_inflight),
        port_(dev_comm.peers[call_.peer].port),
        max_packet_message_(dev_comm.max_packet_message),
        tracing_(dev_comm.tracing),
        is_proxied_(dev_comm.peers[call_.peer].proxied),
        max_tensor_bytes_(dev_comm.max_tensor_bytes),
        slot_stride_(dev_comm.slot_stride),
        num_packet_slots_(dev_comm.num_packet_slots),
        packet_stride_(dev_comm.packet_stride),
        signal_pad_(inbox(dev_comm, call_.peer, kControl, 0)),
        peers_signal_pad_(outbox(dev_comm, call_.peer, kControl, 0)),
        slots_(dev_comm.peers[call_.peer].base[(kSend ? kOutbox : kInbox) + kPipeline]),
        packets_(dev_comm.peers[call_.peer].base[kSend ? kMessagesOut : kMessagesIn]) {}

  EBUF_FN const Scope& scope() const { return scope_; }
  EBUF_FN u32 peer() const { return call_.peer; }

  // Lets `knock` take a first look at the receiver's count. That word is in the epoch's memory,
  // which a failed rank may have given up.
  EBUF_FN void prepare_to_look(const PipelineArgs& args) {
    looks_early_ = present_ && !load_flag(&local_at(args.dev_comm).failed);
  }

  // One thread, before `begin`. The call's first kernel takes the channel.
  EBUF_FN void knock(const PipelineArgs& args) {
    if (!present_) return;
    if (args.first) {
      knock_.failed = !await_turn(scope_, call_.ticket);
      if (knock_.failed) return;
    }
    began_ = stamp(dev_comm());
    knock_ = Knock(args.dev_comm, call_.ticket, args.first ? token() : 0);
    // This word only grows, so a first look can share the trip.
    if (kSend && looks_early_) seen_ = load_flag(watched());
  }

  // Finds out whether this call holds the channel, with work left to do.
  template <bool kInline>
  EBUF_FN void begin(Team team, bool first) {
    if (!present_) return;
    scope_.sequence = team.one([&] {
      scope_.sequence = knock_.sequence;
      const bool inside = !knock_.failed && (first ? enter() : knock_.lock == held_gate());
      if (!inside) return kNone;
      if (EBUF_RARELY(tracing_)) recorder_ = Recorder(dev_comm(), call_.ticket, place());
      if (first) recorder_.begin(call_.ticket, place(), began_, call_.mode, call_.bytes);
      if (!kSend && !kInline && first) store_flag(&channel().receiving, token());
      return scope_.sequence;
    });
    pending = scope_.sequence != kNone;
    if (EBUF_RARELY(!pending) && first && !is(kTransferResume)) abandon(team);
  }

  EBUF_FN void abandon(Team team) const { abandon_transfer(team, &dev_comm(), &call_, kSend); }

  // One thread. A receive's acquire pairs with the sender's fence. But it empties L1, and packets
  // have no need of it. Nor has a sender, whose stores cannot pass the poll that they depend on.
  EBUF_FN bool poll(bool acquires) {
    if (!pending) return false;
    if (kSend && looks_early_ && has_room()) return true;
    seen_ = !kSend && acquires ? load_acquire(watched()) : load_flag(watched());
    return kSend ? has_room() : announces(seen_, scope_.sequence);
  }

  // The slot is ready: moves the message now, or is true and leaves it to the copy kernel.
  template <Mover kMover>
  EBUF_FN bool proceed(Team team) {
    constexpr bool kInline = kMover != Mover::kNextKernel;
    pending = false;
    const u64 bytes = team.one([&] { return checked_length(); });
    if (EBUF_RARELY(bytes == kNone)) return abandon(team), false;
    if (EBUF_RARELY(kSend && is_scrub_due(scope_.sequence / kMaxInflight) && uses_packets())) {
      scrub_message_slot(team, scope_, packet_slot());
    }
    team.first([&] {
      if (!kInline) {
        const bool packets = as_packets(bytes);
        store_flags(&channel().bytes, bytes, packets ? 0 : source());
        store_flags(&channel().to, packets ? 0 : target(), 0);
        store_flag(&channel().lock, held_gate() | kSlotReady);
      }
      if (kInline && !kSend && !as_packets(bytes)) load_acquire(watched());  // as in `poll`
    });
    if (!kInline) return true;
    if (as_packets(bytes)) {
      if (EBUF_RARELY(!move_packets(team, bytes))) return abandon(team), false;
    } else if (is(kTransferCopy)) {
      kMover == Mover::kBlock ? copy_with_block(team, target(), source(), bytes)
                              : copy_out_of_line(target(), source(), bytes);
    }
    if (EBUF_RARELY(!team.one([&] { return finish(team, bytes, false); }))) abandon(team);
    return false;
  }

  // The copy kernel's last team. Only a fused call, or a receive with room to spare, leaves a
  // message of packets to it.
  EBUF_FN void conclude(Team team, u64 sequence, u64 bytes) {
    scope_.sequence = sequence;
    if (EBUF_RARELY(as_packets(bytes))) {
      if (kSend) team.first([&] { announce(bytes); });
      if (kSend) pack_ragged(team, packet_flag(scope_.sequence), packet_slot(), call_.data, 0, bytes);
      if (!kSend && !unpack_ragged(team, scope_, peer(), call_.data, packet_slot(), 0, bytes))
        return abandon(team);
    }
    const bool finished = team.one([&] {
      recorder_ = Recorder(dev_comm(), call_.ticket, place());
      if (!kSend) store_flag(&channel().receiving, 0);
      return finish(team, bytes, true);
    });
    if (EBUF_RARELY(!finished)) abandon(team);
  }

 private:
  EBUF_FN bool is(u32 bit) const { return call_.mode & bit; }
  EBUF_FN const DevComm& dev_comm() const { return *scope_.dev_comm; }
  EBUF_FN bool has_room() const {
    return seen_ + (call_.queue ? 1 : max_inflight_) > scope_.sequence;
  }
  EBUF_FN ChannelState& channel() const { return channel_of(call_.ticket); }
  EBUF_FN u64 token() const { return call_.ticket.token << kTokenShift; }
  EBUF_FN u64 held_gate() const { return token() | seq_tag(scope_.sequence); }

  // A named slot's message takes two calls, each with a record.
  EBUF_FN u64 place() const {
    return call_.queue ? 2 * scope_.sequence + is(kTransferPassOn) : scope_.sequence;
  }

  EBUF_FN u64 announcement_signal() const {
    return EBUF_SIGNAL(announced, announcement_index(call_.queue, scope_.sequence));
  }
  EBUF_FN const u64* watched() const {
    return at<u64>(signal_pad_ + (kSend ? EBUF_SIGNAL(received, call_.queue) : announcement_signal()));
  }

  EBUF_FN u64 offset() const {
    return message_slot(call_.queue, scope_.sequence, max_inflight_) * slot_stride_;
  }
  EBUF_FN u64 source() const { return kSend ? call_.data : slots_ + offset(); }
  EBUF_FN u64 target() const { return kSend ? slots_ + offset() : call_.data; }

  EBUF_FN bool uses_packets() const { return packets_ && !call_.queue; }
  EBUF_FN bool as_packets(u64 bytes) const {
    return uses_packets() && bytes <= max_packet_message_;
  }
  EBUF_FN u64 packet_slot() const {
    return packets_ + packet_slot_offset(scope_.sequence, num_packet_slots_, packet_stride_);
  }

  // One thread. Packets carry their own flags, so they are announced beforehand.
  EBUF_FN void announce(u64 bytes) const {
    store_flag(at<u64>(peers_signal_pad_ + announcement_signal()), announcement(scope_.sequence, bytes));
  }

  EBUF_FN bool move_packets(Team team, u32 bytes) const {
    if (!kSend) return unpack(team, scope_, peer(), call_.data, packet_slot(), bytes);
    team.first([&] { announce(bytes); });
    pack(team, scope_, packet_slot(), call_.data, bytes);
    return true;
  }

  EBUF_FN bool enter() const {
    // A single branch, since each one here shows in the time of a small message.
    const bool usual = (port_ == call_.port) & !call_.queue & !is(kTransferResume) &
                       (knock_.lock == seq_tag(scope_.sequence));
    return !EBUF_RARELY(!usual) || enter_unusual(scope_, &call_, knock_.lock, kSend);
  }

  // The message's length, or kNone if the call ends here.
  EBUF_FN u64 checked_length() const {
    const u64 bytes = kSend ? call_.bytes : announced_bytes(seen_, scope_.sequence);
    recorder_.ready();
    recorder_.describe(call_.mode | as_packets(bytes) * kTransferAsPackets, bytes);
    if (kSend) recorder_.note(scope_.sequence - seen_);
    const bool welcome = is(kTransferExact) ? bytes == call_.bytes : bytes <= call_.bytes;
    if (!EBUF_RARELY(!welcome || bytes > max_tensor_bytes_)) return bytes;
    refuse_length(scope_, &call_, bytes);
    return kNone;
  }

  EBUF_FN bool pass_on(u64 bytes, bool released) const {
    const u64 received = EBUF_SIGNAL(received, call_.queue);
    if (EBUF_RARELY(is_proxied_)) {
      if (!kSend) return signal(scope_, peer(), received, scope_.sequence + 1);
      announce(bytes);  // in staging, from where a recovery sends the message again
      return signal_after(scope_, peer(), {kPipeline, offset(), bytes}, announcement_signal(),
                          announcement(scope_.sequence, bytes));
    }
    if (kSend && !as_packets(bytes)) {
      released ? announce(bytes)
               : store_release(at<u64>(peers_signal_pad_ + announcement_signal()), announcement(scope_.sequence, bytes));
    }
    // A receive that has copied needs no fence: each load has returned, since its value was stored.
    u64* count = at<u64>(peers_signal_pad_ + received);
    if (!kSend)
      call_.queue ? store_release(count, scope_.sequence + 1)
                  : store_flag(count, scope_.sequence + 1);
    ring(dev_comm().peers[peer()].doorbell);
    return true;
  }

  // `released`: a fence has followed the message's bytes.
  EBUF_FN bool finish(Team team, u64 bytes, bool released) const {
    if (!kSend && call_.length) *at<u64>(call_.length) = bytes;
    if (is(kTransferPassOn) && !pass_on(bytes, released)) return false;
    recorder_.end(team);
    const u64 done = scope_.sequence + is(kTransferPassOn);
    leave(dev_comm(), call_.ticket, done, seq_tag(done));
    return true;
  }

  const Transfer& call_;
  bool present_;
  Scope scope_;
  u32 max_inflight_;
  u32 port_;
  u32 max_packet_message_;
  u32 tracing_;
  u32 is_proxied_;
  u64 max_tensor_bytes_;
  u64 slot_stride_;
  u32 num_packet_slots_;
  u32 packet_stride_;
  u64 signal_pad_;
  u64 peers_signal_pad_;
  u64 slots_;
  u64 packets_;  // 0 for a proxied peer
  // Only the team's first thread knows these.
  bool looks_early_ = false;
  Knock knock_;
  Recorder recorder_;
  u64 began_ = 0;
  u64 seen_ = 0;
};

// A large fused call may open a gate two kernels before it ends. Another replay of it has the same
// token, so it is kept out by a word that counts the first kernel in and the last one's blocks out.
EBUF_FN u64* fused_word(const PipelineArgs& args) {
  const bool fused = args.send.mode & args.recv.mode & kTransferPresent;
  return fused && !args.send.ticket.turn ? &channel_of(args.send.ticket).fused : nullptr;
}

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
