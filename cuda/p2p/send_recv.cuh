// Pipeline messages.
//
// A *queue* is a ring of slots in the receiver's memory: a peer's FIFO has `max_inflight` slots,
// and a named slot is a queue of one. The sender waits for a free slot, copies the message there
// and announces its length. The receiver waits for that, copies the message out and signals how
// many it has `received`. A small message to a mapped peer goes as packets instead, in a ring of
// their own, and then neither side needs a fence.
//
// A wait may be long, so it takes one coop (`wait_kernel.cuh`). That coop also moves a small
// message, and with the rest of its block one of middling size. A large one is left to a second
// kernel with the whole SM budget (`copy_kernel.cuh`), which never waits for a peer. A fused send
// and receive takes whichever is ready first, so it runs that pair of kernels twice; if both
// messages are small, a GPU gives each a coop. `park.cuh` lets a receive wait without an SM.
#pragma once

#include "p2p/park.cuh"
#include "p2p/queue.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// Who moves a message that does not go as packets, once its slot is ready.
enum class Mover { kCoop, kBlock, kNextKernel };

// The copy kernel stages a larger message than this for a proxied peer in chunks of this size, and
// each leaves at once.
constexpr u32 kStagedChunkBytes = 128 << 10;

// One direction of a call. The wait kernel calls `try_lock` and `begin`, `poll` until it is true,
// and `proceed`. If that leaves the message to the copy kernel, the copy kernel calls
// `finish_copy`. After a fault, `abandon` ends the call.
template <bool kSend>
class Side {
 public:
  bool pending = false;

  // Loads all that it needs of the `DevComm` at once, in one round trip.
  EBUF_FN Side(const DevComm& dev_comm, const PipelineArgs& args, bool present = true)
      : call_(kSend ? args.send : args.recv),
        present_(present),
        op_{&dev_comm, 0, kSend ? kOpSend : kOpRecv,
            !kSend && args.no_deadline ? DeadlineMode::kNoDeadline : DeadlineMode::kTimeout},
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
        packets_(dev_comm.peers[call_.peer].base[kSend ? kMessagesOut : kMessagesIn]),
        peers_wake_(kSend ? at<const StateRegion>(args.dev_comm - offsetof(StateRegion, all))
                                ->wakes[call_.peer]
                          : 0) {}

  EBUF_FN const OpContext& op() const { return op_; }
  EBUF_FN u32 peer() const { return call_.peer; }

  // Lets `try_lock` make the first poll of the receiver's count. That word is in the epoch's
  // memory, which a failed rank may have released.
  EBUF_FN void enable_early_poll(const PipelineArgs& args) {
    polls_early_ = present_ && !load_flag(&local_at(args.dev_comm).failed);
  }

  // One thread, before `begin`. The call's first kernel takes the channel.
  EBUF_FN void try_lock(const PipelineArgs& args) {
    if (!present_) return;
    if (args.first) {
      attempt_.failed = !await_turn(op_, call_.ticket);
      if (attempt_.failed) return;
    }
    began_ = timestamp(dev_comm());
    attempt_ = TryLock(args.dev_comm, call_.ticket, args.first ? token() : 0);
    // The receiver's count only grows, so its load can be in flight with the lock's.
    if (kSend && polls_early_) seen_ = load_flag(polled_word());
    if (!kSend && EBUF_RARELY(args.may_park)) {
      u64 message, since;
      load_flags(&channel().parked_message, message, since);
      if (message == attempt_.sequence + 1) began_ = parked_since_ = since;
    }
  }

  // One thread: when the wait began, if that was in `pipeline_park`, or else 0.
  EBUF_FN u64 parked_since() const { return parked_since_; }

  // Coop-wide: sets `pending` if this call holds the channel, with work left to do.
  template <bool kInline>
  EBUF_FN void begin(Coop coop, bool first) {
    if (!present_) return;
    op_.sequence = coop.one([&] {
      op_.sequence = attempt_.sequence;
      const bool inside = !attempt_.failed && (first ? enter() : attempt_.lock == held_lock());
      if (!inside) return kNone;
      if (EBUF_RARELY(tracing_)) recorder_ = Recorder(dev_comm(), call_.ticket, record_index());
      if (first) recorder_.begin(call_.ticket, record_index(), began_, call_.mode, call_.bytes);
      if (!kSend && !kInline && first) store_flag(&channel().unfinished, token());
      return op_.sequence;
    });
    pending = op_.sequence != kNone;
    if (EBUF_RARELY(!pending) && first && !is(kTransferResume)) abandon(coop);
  }

  EBUF_FN void abandon(Coop coop) const { abandon_transfer(coop, &dev_comm(), &call_, kSend); }

  // One thread: whether the slot is free for a send, or has a message for a receive. A receive's
  // acquire pairs with the sender's fence. But it empties L1, and packets do not need it. Nor does
  // a sender, whose stores cannot pass the poll that they depend on.
  EBUF_FN bool poll(bool acquires) {
    if (!pending) return false;
    if (kSend && polls_early_ && has_free_slot()) return true;
    seen_ = !kSend && acquires ? load_acquire(polled_word()) : load_flag(polled_word());
    return kSend ? has_free_slot() : announces(seen_, op_.sequence);
  }

  // Coop-wide, once the slot is ready: moves the message and ends the call, or is true and leaves
  // both to the copy kernel.
  template <Mover kMover>
  EBUF_FN bool proceed(Coop coop) {
    constexpr bool kInline = kMover != Mover::kNextKernel;
    pending = false;
    const u64 bytes = coop.one([&] { return checked_length(); });
    if (EBUF_RARELY(bytes == kNone)) return abandon(coop), false;
    if (EBUF_RARELY(kSend && is_scrub_due(op_.sequence / kMaxInflight) && uses_packets())) {
      scrub_message_slot(coop, op_, packet_slot());
    }
    coop.first([&] {
      if (!kInline) {
        // Leave a `PendingCopy` in the channel's state.
        const bool packets = as_packets(bytes);
        store_flags(&channel().bytes, bytes, packets ? 0 : source());
        store_flags(&channel().to, packets ? 0 : target(), 0);
        store_flag(&channel().lock, held_lock() | kSlotReady);
      }
      if (kInline && !kSend && !as_packets(bytes)) load_acquire(polled_word());  // as in `poll`
    });
    if (!kInline) return true;
    // Move the message.
    if (as_packets(bytes)) {
      if (EBUF_RARELY(!move_packets(coop, bytes))) return abandon(coop), false;
    } else if (is(kTransferCopy)) {
      kMover == Mover::kBlock ? copy_with_block(coop, target(), source(), bytes)
                              : copy_out_of_line(target(), source(), bytes);
    }
    if (EBUF_RARELY(!coop.one([&] { return finish(coop, bytes, false); }))) abandon(coop);
    return false;
  }

  // Ends the call, in the copy kernel's last coop. It also moves a message of packets, which only a
  // fused call, or a receive with room to spare, leaves to that kernel.
  EBUF_FN void finish_copy(Coop coop, u64 sequence, u64 bytes) {
    op_.sequence = sequence;
    if (EBUF_RARELY(as_packets(bytes))) {
      if (kSend) coop.first([&] { announce(bytes); });
      if (kSend) pack_ragged(coop, packet_flag(op_.sequence), packet_slot(), call_.data, 0, bytes);
      if (!kSend && !unpack_ragged(coop, op_, peer(), call_.data, packet_slot(), 0, bytes))
        return abandon(coop);
    }
    const bool finished = coop.one([&] {
      recorder_ = Recorder(dev_comm(), call_.ticket, record_index());
      if (!kSend) store_flag(&channel().unfinished, 0);
      return finish(coop, bytes, true);
    });
    if (EBUF_RARELY(!finished)) abandon(coop);
  }

 private:
  EBUF_FN bool is(u32 bit) const { return call_.mode & bit; }
  EBUF_FN const DevComm& dev_comm() const { return *op_.dev_comm; }
  EBUF_FN bool has_free_slot() const {
    return seen_ + (call_.queue ? 1 : max_inflight_) > op_.sequence;
  }
  EBUF_FN ChannelState& channel() const { return channel_of(call_.ticket); }
  EBUF_FN u64 token() const { return call_.ticket.token << kTokenShift; }
  EBUF_FN u64 held_lock() const { return token() | seq_tag(op_.sequence); }

  // The index of the profiler's record. A named slot's message takes two calls, each with a record.
  EBUF_FN u64 record_index() const {
    return call_.queue ? 2 * op_.sequence + is(kTransferPassOn) : op_.sequence;
  }

  EBUF_FN u64 announcement_signal() const {
    return EBUF_SIGNAL(announced, announcement_index(call_.queue, op_.sequence));
  }
  EBUF_FN const u64* polled_word() const {
    return at<u64>(signal_pad_ +
                   (kSend ? EBUF_SIGNAL(received, call_.queue) : announcement_signal()));
  }

  EBUF_FN u64 offset() const {
    return message_slot(call_.queue, op_.sequence, max_inflight_) * slot_stride_;
  }
  EBUF_FN u64 source() const { return kSend ? call_.data : slots_ + offset(); }
  EBUF_FN u64 target() const { return kSend ? slots_ + offset() : call_.data; }

  EBUF_FN bool uses_packets() const { return packets_ && !call_.queue; }
  EBUF_FN bool as_packets(u64 bytes) const {
    return uses_packets() && bytes <= max_packet_message_;
  }
  EBUF_FN u64 packet_slot() const {
    return packets_ + packet_slot_offset(op_.sequence, num_packet_slots_, packet_stride_);
  }

  // One thread: announces the message without a fence. Packets carry their own flags, so they are
  // announced beforehand.
  EBUF_FN void announce(u64 bytes) const {
    store_flag(at<u64>(peers_signal_pad_ + announcement_signal()),
               announcement(op_.sequence, bytes));
  }

  EBUF_FN bool move_packets(Coop coop, u32 bytes) const {
    if (!kSend) return unpack(coop, op_, peer(), call_.data, packet_slot(), bytes);
    coop.first([&] { announce(bytes); });
    pack(coop, op_, packet_slot(), call_.data, bytes);
    return true;
  }

  // Checks the result of `try_lock`. True if the call can go on.
  EBUF_FN bool enter() const {
    // A single branch, since each one here shows in the time of a small message.
    const bool usual = (port_ == call_.port) & !call_.queue & !is(kTransferResume) &
                       (attempt_.lock == seq_tag(op_.sequence));
    return !EBUF_RARELY(!usual) || enter_slow_path(op_, &call_, attempt_.lock, kSend);
  }

  // The message's length, or kNone if the call ends here.
  EBUF_FN u64 checked_length() const {
    const u64 bytes = kSend ? call_.bytes : announced_bytes(seen_, op_.sequence);
    recorder_.ready();
    recorder_.describe(call_.mode | as_packets(bytes) * kTransferAsPackets, bytes);
    if (kSend) recorder_.note(op_.sequence - seen_);
    const bool length_fits = is(kTransferExact) ? bytes == call_.bytes : bytes <= call_.bytes;
    if (!EBUF_RARELY(!length_fits || bytes > max_tensor_bytes_)) return bytes;
    reject_length(op_, &call_, bytes);
    return kNone;
  }

  // Hands the slot to the peer: a send announces its message, and a receive raises its count.
  EBUF_FN bool pass_on(u64 bytes, bool released) const {
    const u64 received = EBUF_SIGNAL(received, call_.queue);
    if (EBUF_RARELY(is_proxied_)) {
      if (!kSend) return signal(op_, peer(), received, op_.sequence + 1);
      announce(bytes);  // in staging, from where a recovery sends the message again
      const bool has_left = released && bytes > kStagedChunkBytes;
      return signal_after(op_, peer(), {kPipeline, offset(), has_left ? 0 : bytes},
                          announcement_signal(), announcement(op_.sequence, bytes));
    }
    if (kSend && !as_packets(bytes)) {
      // The release pairs with the receiver's acquire in `poll` or `proceed`.
      released ? announce(bytes)
               : store_release(at<u64>(peers_signal_pad_ + announcement_signal()),
                               announcement(op_.sequence, bytes));
    }
    if (kSend) {
      store_flag_if(peers_wake_, at<u64>(peers_wake_ + call_.queue * kQueueProgressBytes),
                    wake_word(op_.sequence + 1));
    }
    // A receive that has copied needs no fence: each load has returned, since its value was stored.
    u64* count = at<u64>(peers_signal_pad_ + received);
    if (!kSend)
      call_.queue ? store_release(count, op_.sequence + 1) : store_flag(count, op_.sequence + 1);
    ring_doorbell(dev_comm().peers[peer()].doorbell);
    return true;
  }

  // One thread: ends the call. `released`: this is the copy kernel, which has fenced.
  EBUF_FN bool finish(Coop coop, u64 bytes, bool released) const {
    if (!kSend && call_.length) *at<u64>(call_.length) = bytes;
    if (is(kTransferPassOn) && !pass_on(bytes, released)) return false;
    recorder_.end(coop);
    const u64 done = op_.sequence + is(kTransferPassOn);
    release_channel(dev_comm(), call_.ticket, done, seq_tag(done));
    return true;
  }

  const Transfer& call_;
  bool present_;
  OpContext op_;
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
  u64 peers_wake_;
  // Only the coop's first thread knows these.
  bool polls_early_ = false;
  TryLock attempt_;
  Recorder recorder_;
  u64 began_ = 0;
  u64 parked_since_ = 0;
  u64 seen_ = 0;
};

}  // namespace ebuf
