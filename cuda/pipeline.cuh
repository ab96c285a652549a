// Pipeline messages. A lane is a ring of slots in the receiver's memory. The sender announces each
// message's length, and the receiver signals how many it has `received`. The queue is a lane of
// `window` slots; each named slot is a lane of one. A small message to a mapped peer goes as
// flagged packets instead, in a ring of their own, and then neither side needs a fence.
//
// A wait may be long, so it takes one team. That team also moves a small message. A large one is
// left to a second kernel with the whole SM budget, which never waits for a peer. A fused send and
// receive takes whichever is ready first, so it runs that pair of kernels twice; if both messages
// are small, a GPU gives each a team.
#pragma once

#include "elastic_buffer/packets.h"
#include "poison.cuh"
#include "record.cuh"

namespace ebuf {

// A lane's gate, from its low end: the seal, two marks, and the token of the call inside.
constexpr u64 kHalted = 1 << 8;     // a receive had the wrong size
constexpr u64 kSlotReady = 1 << 9;  // the copy kernel may go ahead
constexpr u32 kTokenShift = 10;

// Ends a call with nothing moved.
EBUF_FN void stop_call(const Table& table, const Claim& claim, bool halted) {
  const u64 sequence = load_flag(&channel_of(claim).sequence);
  leave(table, claim, sequence, seal(sequence) | halted * kHalted);
}

// For a call that found the gate not open, or has come to open it.
EBUF_COLD void turn_away(Scope scope, const Transfer* call, u64 gate) {
  if ((gate & ~kHalted) != seal(scope.sequence))
    return fail(scope, kFaultConcurrent, scope.table->rank);
  // Receives behind one of the wrong size are skipped: they would get the wrong message.
  if (!(call->mode & kResume)) return;
  store_flag(&progress_of(call->claim).halted, 0);
  store_flag(&trap_of(*scope.table).since_ns, 0);
  stop_call(*scope.table, call->claim, false);
}

// Named slots lie after the window's.
EBUF_FN u32 named_slot(u32 window, const Transfer& call) { return window + call.lane - 1; }

EBUF_FN u64 named_slot_address(const Table& table, const Transfer& call, bool sends) {
  const u64 offset = named_slot(table.window, call) * table.slot_stride;
  return sends ? outbox(table, call.peer, kPipeline, offset)
               : inbox(table, call.peer, kPipeline, offset);
}

// An announcement has a message's length under this.
EBUF_FN u64 message_tag(u64 sequence) { return sequence << 48 | u64{1} << 63; }

// A team, when the wait for a named slot has failed. The caller's kernels go on to use the slot.
// A receiver's would read the last message again, so that is poisoned unless the next has come.
// A sender's will write over a message that may not have been read, so that is withdrawn. Either
// way the slot is marked, and a recovery sends nothing from it.
EBUF_FN void abandon_named_slot(Team team, const Table& table, const Transfer& call, bool sends) {
  if (load_flag(&local_of(table).failed) <= kBarred || table.peers[call.peer].port != call.port ||
      named_slot_address(table, call, sends) != call.data)
    return;
  Mailbox& mailbox = *at<Mailbox>(sends ? outbox(table, call.peer, kControl, 0)
                                        : inbox(table, call.peer, kControl, 0));
  u64* announced = &mailbox.announced[kMaxWindow + call.lane - 1];
  const bool overwrites = team.one([&] {
    const u64 tag = message_tag(load_flag(&channel_of(call.claim).sequence));
    if (!sends && (load_flag(announced) ^ tag) >> 48 == 0) return false;
    store_flag(&mailbox.overwritten[call.lane - 1], 1);
    if (sends) store_flag(announced, 0);
    return true;
  });
  release_next_flags();  // a recovery that reads what comes next finds the mark
  if (overwrites && !sends) poison(team, call.data, lesser(call.bytes, table.max_tensor_bytes));
}

// A team: ends one direction of a call that has failed or is skipped.
EBUF_COLD void abandon_transfer(Team team, const Table* table, const Transfer* call, bool sends) {
  if (!sends && call->length) team.first([&] { *at<u64>(call->length) = 0; });
  if (!sends && call->mode & kCopy) {
    await_drained(team, *table);
    poison(team, call->data, call->bytes);
  }
  if (call->lane && !(call->mode & kPassOn) && is_queued(call->claim))
    abandon_named_slot(team, *table, *call, sends);
  team.first([&] {
    // Without a fault it is a receive of the wrong size, or one behind that.
    if (!sends && !has_failed(*table)) stop_call(*table, call->claim, true);
  });
  end_failed_call(team, *table, call->claim);
}

// For a call on a named slot, or one that may have to be refused. True if it can go on.
EBUF_COLD bool enter_unusual(Scope scope, const Transfer* call, u64 gate, bool sends) {
  const Table& table = *scope.table;
  const u32 peer = call->peer;
  const bool resumes = call->mode & kResume;
  // The host has checked the peer and the slot, but a graph may date from other peers or sizes.
  if (table.peers[peer].port != call->port) {
    fail_with(scope, kFaultNoPeer, table.rank, peer, is_active(table, peer), 0);
    return false;
  }
  if (call->lane && !resumes && named_slot_address(table, *call, sends) != call->data) {
    fail(scope, kFaultStale, table.rank);
    return false;
  }
  if (gate == seal(scope.sequence) && !resumes) return true;
  turn_away(scope, call, gate);
  return false;
}

EBUF_COLD void refuse_length(Scope scope, const Transfer* call, u64 bytes) {
  const Table& table = *scope.table;
  if (bytes <= table.max_tensor_bytes) {
    Progress& progress = progress_of(call->claim);
    store_flag(&progress.sent_bytes, bytes);
    store_flag(&progress.asked_bytes, call->bytes);
    // Pairs with the host's acquire.
    return store_release(&progress.halted, load_local(&channel_of(call->claim).turn) + 1);
  }
  // The host has checked this, but a graph may date from before the slots shrank.
  fail_with(scope, kFaultTooLarge, call->peer, bytes, table.max_tensor_bytes, 0);
}

// Laps are counted in the largest window, in which every slot of packets gets one turn.
EBUF_COLD void scrub_message_slot(Team team, Scope scope, u64 slot) {
  if (scope.sequence % kMaxWindow >= scope.table->num_packet_slots) return;
  scrub(team, slot, scope.table->packet_stride, scope.sequence / kMaxWindow);
  release_next_flags();  // ahead of the packets that other threads write there next
}

// One direction of a call.
template <bool kSend>
class Side {
 public:
  bool pending = false;

  // Reads all that it needs of the table now, in one trip.
  EBUF_FN Side(const Table& table, const PipelineArgs& args, bool present = true)
      : call_(kSend ? args.send : args.recv),
        present_(present),
        scope_{&table, 0, kSend ? kOpSend : kOpRecv,
               !kSend && args.no_deadline ? Patience::kEndless : Patience::kTimeout},
        window_(table.window),
        port_(table.peers[call_.peer].port),
        max_packet_message_(table.max_packet_message),
        mailbox_(inbox(table, call_.peer, kControl, 0)),
        packets_(table.peers[call_.peer].base[kSend ? kMessagesOut : kMessagesIn]) {}

  EBUF_FN const Scope& scope() const { return scope_; }
  EBUF_FN u32 peer() const { return call_.peer; }

  // One thread, before `begin`. The call's first kernel takes the channel.
  EBUF_FN void knock(const PipelineArgs& args) {
    if (!present_) return;
    if (args.first) {
      knock_.failed = !await_turn(scope_, call_.claim);
      if (knock_.failed) return;
    }
    began_ = stamp(table());
    knock_ = Knock(args.table, call_.claim, args.first ? token() : 0);
  }

  // Finds out whether this call holds the channel, with work left to do.
  template <bool kInline>
  EBUF_FN void begin(Team team, bool first) {
    if (!present_) return;
    scope_.sequence = team.one([&] {
      scope_.sequence = knock_.sequence;
      const bool inside = !knock_.failed && (first ? enter() : knock_.gate == held_gate());
      if (!inside) return kNone;
      recorder_ = Recorder(table(), call_.claim, place());
      if (first) recorder_.begin(call_.claim, place(), began_, call_.mode, call_.bytes);
      if (!kSend && !kInline && first) store_flag(&channel().receiving, token());
      return scope_.sequence;
    });
    pending = scope_.sequence != kNone;
    if (EBUF_RARELY(!pending) && first && !is(kResume)) abandon(team);
  }

  EBUF_FN void abandon(Team team) const { abandon_transfer(team, &table(), &call_, kSend); }

  // One thread. It acquires nothing, since that would empty L1 and packets have no need of it.
  EBUF_FN bool poll() {
    if (!pending) return false;
    seen_ = load_flag(watched());
    return kSend ? seen_ + (call_.lane ? 1 : window_) > scope_.sequence
                 : (seen_ ^ tag()) >> 48 == 0;
  }

  // The slot is ready: moves the message now, or leaves it to `copy_and_finish`.
  template <bool kInline>
  EBUF_FN void proceed(Team team) {
    pending = false;
    const u64 bytes = team.one([&] { return checked_length(); });
    if (EBUF_RARELY(bytes == kNone)) return abandon(team);
    if (EBUF_RARELY(kSend && is_scrub_due(scope_.sequence / kMaxWindow) && uses_packets())) {
      scrub_message_slot(team, scope_, packet_slot());
    }
    team.first([&] {
      if (!kInline) {
        const bool packets = as_packets(bytes);
        store_flags(&channel().bytes, bytes, packets ? 0 : source());
        store_flags(&channel().to, packets ? 0 : target(), 0);
        store_flag(&channel().gate, held_gate() | kSlotReady);
      }
      // Pairs with the sender's fence. A sender's stores cannot pass the poll that they depend on.
      if (!kSend && !as_packets(bytes)) load_acquire(watched());
    });
    if (!kInline) return;
    if (as_packets(bytes)) {
      if (EBUF_RARELY(!move_packets(team, bytes))) return abandon(team);
    } else if (is(kCopy)) {
      copy_out_of_line(target(), source(), bytes);
    }
    if (EBUF_RARELY(!team.one([&] { return finish(team, bytes, false); }))) abandon(team);
  }

  // The copy kernel's last team. Only a fused call, or a receive with room to spare, leaves a
  // message of packets to it.
  EBUF_FN void conclude(Team team, u64 sequence, u64 bytes) {
    scope_.sequence = sequence;
    if (EBUF_RARELY(as_packets(bytes))) {
      if (kSend) team.first([&] { announce(bytes); });
      if (kSend) pack_ragged(team, packet_flag(scope_), packet_slot(), call_.data, 0, bytes);
      if (!kSend && !unpack_ragged(team, scope_, peer(), call_.data, packet_slot(), 0, bytes))
        return abandon(team);
    }
    const bool finished = team.one([&] {
      recorder_ = Recorder(table(), call_.claim, place());
      if (!kSend) store_flag(&channel().receiving, 0);
      return finish(team, bytes, true);
    });
    if (EBUF_RARELY(!finished)) abandon(team);
  }

 private:
  EBUF_FN bool is(u32 bit) const { return call_.mode & bit; }
  EBUF_FN const Table& table() const { return *scope_.table; }
  EBUF_FN Channel& channel() const { return channel_of(call_.claim); }
  EBUF_FN u64 token() const { return call_.claim.token << kTokenShift; }
  EBUF_FN u64 held_gate() const { return token() | seal(scope_.sequence); }

  // A named slot's message takes two calls, each with a record.
  EBUF_FN u64 place() const {
    return call_.lane ? 2 * scope_.sequence + is(kPassOn) : scope_.sequence;
  }

  // The queue's announcements go round the largest window, so none stays long enough to go stale.
  EBUF_FN u64 announcement() const {
    return EBUF_SIGNAL(announced,
                       call_.lane ? kMaxWindow + call_.lane - 1 : scope_.sequence % kMaxWindow);
  }
  EBUF_FN u64 tag() const { return message_tag(scope_.sequence); }
  EBUF_FN const u64* watched() const {
    return at<u64>(mailbox_ + (kSend ? EBUF_SIGNAL(received, call_.lane) : announcement()));
  }

  EBUF_FN u64 offset() const {
    const u32 slot = call_.lane ? named_slot(window_, call_) : scope_.sequence % window_;
    return slot * table().slot_stride;
  }
  EBUF_FN u64 source() const {
    return kSend ? call_.data : inbox(table(), peer(), kPipeline, offset());
  }
  EBUF_FN u64 target() const {
    return kSend ? outbox(table(), peer(), kPipeline, offset()) : call_.data;
  }

  EBUF_FN bool uses_packets() const { return packets_ && !call_.lane; }
  EBUF_FN bool as_packets(u64 bytes) const {
    return uses_packets() && bytes <= max_packet_message_;
  }
  EBUF_FN u64 packet_slot() const {
    return packets_ + (scope_.sequence & (table().num_packet_slots - 1)) * table().packet_stride;
  }

  // One thread. Packets carry their own flags, so they are announced beforehand.
  EBUF_FN void announce(u64 bytes) const {
    store_flag(at<u64>(outbox(table(), peer(), kControl, announcement())), tag() | bytes);
  }

  EBUF_FN bool move_packets(Team team, u32 bytes) const {
    if (!kSend) return unpack(team, scope_, peer(), call_.data, packet_slot(), bytes);
    team.first([&] { announce(bytes); });
    pack(team, scope_, packet_slot(), call_.data, bytes);
    return true;
  }

  EBUF_FN bool enter() const {
    // A single branch, since each one here shows in the time of a small message.
    const bool usual =
        (port_ == call_.port) & !call_.lane & !is(kResume) & (knock_.gate == seal(scope_.sequence));
    return !EBUF_RARELY(!usual) || enter_unusual(scope_, &call_, knock_.gate, kSend);
  }

  // The message's length, or kNone if the call ends here.
  EBUF_FN u64 checked_length() const {
    const u64 bytes = kSend ? call_.bytes : seen_ ^ tag();
    recorder_.ready();
    recorder_.describe(call_.mode | as_packets(bytes) * kAsPackets, bytes);
    if (kSend) recorder_.note(scope_.sequence - seen_);
    const bool welcome = is(kExact) ? bytes == call_.bytes : bytes <= call_.bytes;
    if (!EBUF_RARELY(!welcome || bytes > table().max_tensor_bytes)) return bytes;
    refuse_length(scope_, &call_, bytes);
    return kNone;
  }

  EBUF_FN bool pass_on(u64 bytes, bool released) const {
    const u64 received = EBUF_SIGNAL(received, call_.lane);
    if (kSend && !as_packets(bytes)) {
      const bool proxied = table().peers[peer()].proxied;
      if (proxied) announce(bytes);  // in staging, from where a recovery sends the message again
      if (!released || proxied) {
        return signal_after(scope_, peer(), {kPipeline, offset(), bytes}, announcement(),
                            tag() | bytes);
      }
      announce(bytes);
    }
    if (!kSend && call_.lane) return signal(scope_, peer(), received, scope_.sequence + 1);
    // A receive that has copied needs no fence: each load has returned, since its value was stored.
    const bool ok = kSend || put_word(scope_, peer(), received, scope_.sequence + 1);
    ring(table().peers[peer()].doorbell);
    return ok;
  }

  // `released`: a fence has followed the message's bytes.
  EBUF_FN bool finish(Team team, u64 bytes, bool released) const {
    if (!kSend && call_.length) *at<u64>(call_.length) = bytes;
    if (is(kPassOn) && !pass_on(bytes, released)) return false;
    recorder_.end(team);
    const u64 done = scope_.sequence + is(kPassOn);
    leave(table(), call_.claim, done, seal(done));
    return true;
  }

  const Transfer& call_;
  bool present_;
  Scope scope_;
  u32 window_;
  u32 port_;
  u32 max_packet_message_;
  u64 mailbox_;
  u64 packets_;  // 0 for a proxied peer
  // Only the team's first thread knows these.
  Knock knock_;
  Recorder recorder_;
  u64 began_ = 0;
  u64 seen_ = 0;
};

// A large fused call may open a gate two kernels before it ends. Another replay of it has the same
// token, so it is kept out by a word that counts the first kernel in and the last one's blocks out.
EBUF_FN u64* fused_word(const PipelineArgs& args) {
  const bool fused = args.send.mode & args.recv.mode & kPresent;
  return fused && !args.send.claim.turn ? &channel_of(args.send.claim).fused : nullptr;
}

// `shared`: another team has the call's other direction.
template <bool kInline, bool kSends, bool kReceives>
EBUF_FN void serve(Team team, const PipelineArgs& args, bool shared) {
  Side<true> send(*at<const Table>(args.table), args, kSends);
  Side<false> recv(*at<const Table>(args.table), args, kReceives);
  await_previous_kernel();
  if (u64* word = fused_word(args); kSends && kReceives && !kInline && word && args.first) {
    if (EBUF_RARELY(team.one([&] { return add_flag(word, 1); }))) {
      team.first([&] { fail(send.scope(), kFaultConcurrent, send.scope().table->rank); });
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
        sides = u32{send.poll()} | u32{recv.poll()} << 1;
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
    if (ready & 1) send.template proceed<kInline>(team);
    if (ready & 2) recv.template proceed<kInline>(team);
    if (!kInline) return;
  }
}

template <bool kInline>
EBUF_FN void pipeline_wait(Team team, const PipelineArgs& args) {
  if (kInline) prefetch_share(args.send.data, args.send.mode & kCopy ? args.send.bytes : 0);
  const bool fused = args.send.mode & args.recv.mode & kPresent;
  // A GPU gives a small fused call two teams.
  const bool shared = kInline && kTeamThreads > 1 && fused;
  if (fused && !shared) return serve<kInline, true, true>(team, args, false);
  if (args.send.mode & kPresent && team.place() == 0)
    return serve<kInline, true, false>(team, args, shared);
  serve<kInline, false, true>(team, args, shared);
}

// What a wait leaves to the kernel after it.
struct Handover {
  u64 sequence;
  u64 bytes;  // or kNone if there is nothing to do
  u64 from;   // or 0 for packets
  u64 to;

  EBUF_FN static Handover of(const Transfer& call) {
    Handover found{0, kNone, 0, 0};
    if (!(call.mode & kPresent)) return found;
    const Channel& channel = channel_of(call.claim);
    u64 gate;
    load_flags(&channel.gate, gate, found.sequence);
    load_flags(&channel.bytes, found.bytes, found.from);
    found.to = load_flag(&channel.to);
    if (gate != (call.claim.token << kTokenShift | kSlotReady | seal(found.sequence)))
      found.bytes = kNone;
    return found;
  }
};

template <bool kSend>
EBUF_FN void copy_message(Team team, const Table& table, const PipelineArgs& args,
                          const Handover& found) {
  if (found.bytes == kNone) return;
  const Claim& claim = (kSend ? args.send : args.recv).claim;
  if (found.from) copy_share(team, found.to, found.from, found.bytes, &channel_of(claim).taken);
  if (!team.all_in_block(true) || team.place() != 0) return;
  admit_next_kernel();
  const Exit exit = kSend ? count_out_and_release(team, claim) : count_out(team, claim, false);
  if (exit == kNotLast) return;
  if (EBUF_RARELY(exit != kLast)) return Side<kSend>(table, args).abandon(team);
  Side<kSend>(table, args).conclude(team, found.sequence, found.bytes);
}

// The first team of a block of the copy kernel that finds the rank failed. Other blocks may not
// have, so where there was a message to copy, the last of them abandons it.
EBUF_COLD void skip_copy(Team team, const Table* table, const Transfer* call, bool sends,
                         bool handed_over) {
  if (!(call->mode & kPresent)) return;
  const u64 token = call->claim.token << kTokenShift;
  const bool abandons =
      handed_over ? count_out(team, call->claim, true, true) != kNotLast : !sends && team.one([&] {
        return load_flag(&channel_of(call->claim).receiving) == token;
      });
  if (abandons) abandon_transfer(team, table, call, sends);
}

EBUF_FN void pipeline_copy(Team team, const PipelineArgs& args) {
  struct {
    Handover send;
    Handover recv;
    u64 failed;
  } found;
  const Table& table = enter_block(args.table, found, [&] {
    const u64 failed = load_flag(&local_at(args.table).failed);
    return decltype(found){Handover::of(args.send), Handover::of(args.recv), failed};
  });
  // What was handed over may be an overlapping replay's.
  if (EBUF_RARELY(found.failed)) {
    if (team.place() != 0) return;
    skip_copy(team, &table, &args.recv, false, found.recv.bytes != kNone);
    return skip_copy(team, &table, &args.send, true, found.send.bytes != kNone);
  }
  u64* const word = args.first || team.place() != 0 ? nullptr : fused_word(args);
  u64 counted = 0;
  team.first([&] { counted = word ? add_flag(word, 1) : 0; });
  copy_message<true>(team, table, args, found.send);
  copy_message<false>(team, table, args, found.recv);
  team.first([&] {
    if (counted == team.num_blocks()) store_flag(word, 0);
  });
}

}  // namespace ebuf
