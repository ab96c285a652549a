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

#include "p2p/queue.cuh"
#include "runtime/record.cuh"

namespace ebuf {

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

}  // namespace ebuf
