// A batch of sends and receives, of any size and with any ranks, in one kernel.
//
// Each peer and direction is a channel, whose messages pass chunk by chunk through a window
// (`window.cuh`). Coops *claim* a channel's chunks in order, from a counter. A coop holds at most
// one claim on each channel, polls all of its claims together, and moves whichever chunk is ready.
// So the oldest chunk of every channel always has a running coop that would move it. No order of
// messages can deadlock, and no block needs another to be resident.
#pragma once

#include "p2p/window.cuh"
#include "runtime/poison.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// A block's part in a batch. `Args` is `BatchArgs` or `ShortBatchArgs`.
template <class Args>
class Batch {
 public:
  EBUF_FN Batch(Coop coop, const Args& args)
      : coop_(coop),
        args_(args),
        header_(args.header),
        shared_(block_shared<Shared>()),
        dev_comm_(at<const DevComm>(args.header.dev_comm)) {}

  EBUF_FN void run() {
    if (EBUF_RARELY(header_.only_waits)) return await_start();
    prefetch_sends();
    bool entered;
    dev_comm_ = &enter_block(header_.dev_comm, entered, [&] {
      coop_.first([&] { shared_.past_waits = 0; });
      return coop_.all(header_.num_channels, [&](u32 channel) { return enter(channel); });
    });
    const bool ok = coop_.all_in_block(entered && move_chunks());
    if (EBUF_RARELY(!ok)) return abandon();
    if (coop_.warp_id() != 0 || !count_block_exit(coop_, ticket(0), true).is_last) return;
    coop_.each(header_.num_channels, [&](u32 channel) { leave(channel); });
  }

 private:
  static constexpr u32 kMaxChannels = sizeof(Args::channels) / sizeof(u64);
  static constexpr u32 kMaxMessages = sizeof(Args::messages) / sizeof(BatchMessage);
  static constexpr u32 kMaxCoops = 32;
  // In place of a claim: the coop has yet to make one, or the channel has no chunk left.
  static constexpr u32 kUnclaimed = ~0u;
  static constexpr u32 kExhausted = ~0u - 1;

  // A *position* counts a channel's chunks from the start of this batch.
  struct Shared {
    u64 sequence[kMaxChannels];  // the messages before this batch
    u32 first_chunk[kMaxChannels];
    u32 num_chunks[kMaxChannels];
    u32 taken[kMaxChannels];  // the counter of claims, if the kernel has one block
    u32 ends[kMaxMessages];   // the position after each message
    u32 past_waits;           // the coops that will wait no more
    u32 claims[kMaxCoops][kMaxChannels];
  };

  // A `channel` is an index into the arguments' channels.
  EBUF_FN u32 number(u32 channel) const { return batch_channel_number(args_.channels[channel]); }
  EBUF_FN u32 peer(u32 channel) const { return number(channel) / 2; }
  EBUF_FN bool receives(u32 channel) const { return number(channel) % 2; }
  EBUF_FN u32 first_message(u32 channel) const {
    return channel < header_.num_channels ? batch_channel_first_message(args_.channels[channel])
                                          : header_.num_messages;
  }

  EBUF_FN ChannelTicket ticket(u32 channel) const {
    const ChannelTicket& first = header_.ticket;
    const u64 offset = number(channel) * sizeof(ChannelState);
    return {first.channel + offset, first.progress + offset,
            first.turn == kNone ? kNone : batch_channel_turn(args_.channels[channel]), first.token,
            first.index + number(channel)};
  }

  EBUF_FN OpContext op_of(u32 channel, u64 sequence) const {
    const bool is_patient = receives(channel) && header_.no_deadline;
    return {dev_comm_, sequence, receives(channel) ? kOpWindowRecv : kOpWindowSend,
            is_patient ? DeadlineMode::kNoDeadline : DeadlineMode::kTimeout};
  }

  EBUF_FN OpContext message_op(u32 channel, u32 message) const {
    return op_of(channel, shared_.sequence[channel] + (message - first_message(channel)));
  }

  EBUF_FN u32 message_at(u32 channel, u32 position) const {
    u32 message = first_message(channel);
    EBUF_LOOP while (shared_.ends[message] <= position) message += 1;
    return message;
  }

  EBUF_FN Chunk chunk_at(u32 channel, u32 position) const {
    return {*dev_comm_, header_.window, peer(channel), shared_.first_chunk[channel] + position};
  }

  // Brings the start of each channel's first send into the cache, while the channels are taken.
  EBUF_FN void prefetch_sends() const {
    EBUF_LOOP for (u32 channel = 0; channel < lesser<u32>(header_.num_channels, kShortBatch);
                   ++channel) {
      const BatchMessage& message = args_.messages[first_message(channel)];
      if (!receives(channel)) prefetch_in_grid(message.data, lesser<u64>(message.bytes, ~0u));
    }
  }

  // A kernel of one coop, ahead of a batch that would hold many SMs while it waits. It waits for
  // the batch's turn, and if there are only receives, for the first chunk of any.
  EBUF_FN void await_start() const {
    await_previous_kernel();
    const u32 count = header_.num_channels;
    const bool is_idle = coop_.all(count, [&](u32 channel) {
      return await_turn(op_of(channel, 0), ticket(channel)) && receives(channel) &&
             !has_failed(*dev_comm_) && is_active(*dev_comm_, peer(channel));
    });
    if (!is_idle) return;
    const auto has_arrived = [&](u32 channel) {
      const u32 next = window_lock_chunks(load_flag(&channel_of(ticket(channel)).lock));
      return Chunk(*dev_comm_, header_.window, peer(channel), next).arrived_length(false) != kNone;
    };
    coop_.first([&] {
      wait(op_of(0, load_flag(&channel_of(ticket(0)).sequence)), peer(0), [&] {
        u32 channel = 0;
        EBUF_LOOP while (channel < count && !has_arrived(channel)) channel += 1;
        return channel < count;
      });
    });
  }

  // One thread of each block: takes a channel, and counts its chunks.
  EBUF_FN bool enter(u32 channel) const {
    const ChannelTicket ours = ticket(channel);
    if (!await_turn(op_of(channel, 0), ours)) return false;
    ChannelState& state = channel_of(ours);
    const u64 began = timestamp(*dev_comm_);
    const u64 token = launch_token(ours) % (1u << kWindowTokenBits);
    const u64 lock = set_flag_bits(&state.lock, token), sequence = load_flag(&state.sequence);
    const u64 failed = load_flag(&local_at(header_.dev_comm).failed);
    const bool is_traced = dev_comm_->tracing, has_peer = is_active(*dev_comm_, peer(channel));
    u32 position = 0;
    EBUF_LOOP for (u32 i = first_message(channel); i < first_message(channel + 1); ++i) {
      shared_.ends[i] = position += count_chunks(header_.window, args_.messages[i].bytes);
    }
    shared_.sequence[channel] = sequence;
    shared_.first_chunk[channel] = window_lock_chunks(lock);
    shared_.num_chunks[channel] = position;
    shared_.taken[channel] = 0;
    if (EBUF_RARELY(failed)) return false;
    // Another block of this launch may have put the token there.
    const u64 unexpected = lock ^ free_window_lock(window_lock_chunks(lock), sequence);
    if (EBUF_RARELY(unexpected != 0 && unexpected != token)) {
      return fail(op_of(channel, sequence), kFaultConcurrent, dev_comm_->rank), false;
    }
    // The CPU has checked the peer, but a graph may date from before it was lost.
    if (EBUF_RARELY(!has_peer)) {
      fail_with(op_of(channel, sequence), kFaultNoPeer, dev_comm_->rank, peer(channel), false, 0);
      return false;
    }
    if (EBUF_RARELY(is_traced && !unexpected)) begin_records(channel, began);
    return true;
  }

  // One thread: calls `f(recorder, sequence, bytes)` for each message of a channel.
  template <class F>
  EBUF_FN void each_record(u32 channel, F f) const {
    EBUF_LOOP for (u32 i = first_message(channel); i < first_message(channel + 1); ++i) {
      const u64 sequence = message_op(channel, i).sequence;
      f(Recorder(*dev_comm_, ticket(channel), sequence), sequence, args_.messages[i].bytes);
    }
  }

  EBUF_FN void begin_records(u32 channel, u64 began) const {
    each_record(channel, [&](const Recorder& recorder, u64 sequence, u64 bytes) {
      const bool packets = goes_as_packets(header_.window, bytes);
      recorder.begin(ticket(channel), sequence, began,
                     kTransferPassOn | packets * kTransferAsPackets, bytes);
    });
  }

  // One thread: the position of the channel's next chunk, which this coop must move, or kExhausted.
  EBUF_FN u32 claim(u32 channel) const {
    const u64 position = coop_.num_blocks() == 1
                             ? add_in_block(&shared_.taken[channel], 1)
                             : add_unordered(&channel_of(ticket(channel)).taken, 1);
    return position < shared_.num_chunks[channel] ? position : kExhausted;
  }

  // One thread: whether a claimed chunk can move. One of a message of another length is a fault.
  EBUF_FN bool is_ready(u32 channel, u32 position) const {
    if (position >= kExhausted) return false;
    const Chunk chunk = chunk_at(channel, position);
    if (!receives(channel)) return chunk.is_slot_free();
    const u32 message = message_at(channel, position);
    const u64 asked = args_.messages[message].bytes;
    const u64 sent = chunk.arrived_length(!goes_as_packets(header_.window, asked));
    if (EBUF_RARELY(sent != asked && sent != kNone))
      fail_with(message_op(channel, message), kFaultMessageSize, peer(channel), asked, sent, 0);
    return sent == asked;
  }

  // Coop-wide: makes a claim on each channel where the coop has none. False if it then holds none.
  EBUF_FN bool claim_all(u32* claims) const {
    coop_.each(header_.num_channels, [&](u32 channel) {
      if (claims[channel] == kUnclaimed) claims[channel] = claim(channel);
    });
    return !coop_.all(header_.num_channels,
                      [&](u32 channel) { return claims[channel] == kExhausted; });
  }

  // Coop-wide: waits until one of the coop's claims is ready, and gives that channel, preferring
  // `current`. It gives kExhausted if no chunk is left, and kUnclaimed after a fault.
  EBUF_FN u32 await_claim(u32* claims, u32 current) const {
    const u32 count = header_.num_channels;
    const auto channel_at = [&](u32 step) {
      return current + step - (current + step < count ? 0 : count);
    };
    Backoff backoff;
    WaitState state;
    for (bool claimed_all = false;;) {
      const u32 step = coop_.find(
          0, count, [&](u32 i) { return is_ready(channel_at(i), claims[channel_at(i)]); });
      if (step < count) return channel_at(step);
      // A coop turns to the other channels only once its own keeps it waiting.
      if (!claimed_all && !claim_all(claims)) return kExhausted;
      if (!claimed_all) {
        claimed_all = true;
        continue;
      }
      if (!EBUF_RARELY(backoff.pause(*dev_comm_))) continue;
      const auto is_held = [&](u32 channel) { return claims[channel] != kExhausted; };
      u32 blamed = coop_.find(0, count, is_held);
      // A send's deadline holds even where receives have none.
      const u32 send = coop_.find(0, count, [&](u32 i) { return is_held(i) && !receives(i); });
      if (header_.no_deadline && send < count) blamed = send;
      const auto check = [&] {
        const OpContext op = message_op(blamed, message_at(blamed, claims[blamed]));
        return (state = check_wait(op, peer(blamed), state)).since;
      };
      if (coop_.one(check) == kNone) return kUnclaimed;
    }
  }

  // Coop-wide, once: the block's last coop to call this lets the stream's next kernel take SMs.
  EBUF_FN void end_waits() const {
    coop_.first([&] {
      if (add_in_block(&shared_.past_waits, 1) + 1 == coop_.block_coops()) launch_dependents();
    });
  }

  // Coop-wide: moves chunks until none is left, or is false after a fault.
  EBUF_FN bool move_chunks() const {
    u32* claims = shared_.claims[coop_.warp_id()];
    u32 channel = (coop_.block() + coop_.warp_id()) % header_.num_channels;
    coop_.each(header_.num_channels,
               [&](u32 i) { claims[i] = i == channel ? claim(i) : kUnclaimed; });
    while ((channel = await_claim(claims, channel)) < kExhausted) {
      // A coop that never has to wait must still stop before the outputs are poisoned.
      const u64 failed = load_flag(&local_at(header_.dev_comm).failed);
      const u32 position = claims[channel], i = message_at(channel, position);
      const u32 index = position - (i == first_message(channel) ? 0 : shared_.ends[i - 1]);
      const Chunk chunk = chunk_at(channel, position);
      const OpContext op = message_op(channel, i);
      // With a coop for every chunk this is likely the coop's last.
      coop_.first([&] { claims[channel] = kUnclaimed; });
      const bool is_last = header_.has_coop_for_each_chunk && !claim_all(claims);
      if (is_last) end_waits();
      if (EBUF_RARELY(dev_comm_->tracing && index == 0))
        coop_.first([&] { Recorder(*dev_comm_, ticket(channel), op.sequence).ready(); });
      const bool moved = receives(channel) ? chunk.receive(coop_, op, args_.messages[i], index)
                                           : chunk.send(coop_, op, args_.messages[i], index);
      if (EBUF_RARELY(!coop_.all(1, [&](u32) { return moved && !failed; }))) return false;
      if (is_last) return true;
      coop_.first([&] {
        if (claims[channel] == kUnclaimed) claims[channel] = claim(channel);
      });
    }
    if (channel == kExhausted) end_waits();
    return channel == kExhausted;
  }

  // One thread of the last block: ends the call on a channel.
  EBUF_FN void leave(u32 channel) const {
    const ChannelTicket ours = ticket(channel);
    if (EBUF_RARELY(dev_comm_->tracing))
      each_record(channel, [&](const Recorder& recorder, u64, u64) { recorder.end(coop_); });
    // The release keeps the counters' resets ahead of the lock's.
    if (coop_.num_blocks() > 1) store_flag(&channel_of(ours).taken, 0), release_in_device();
    const u64 sequence = message_op(channel, first_message(channel + 1)).sequence;
    const u32 chunks = shared_.first_chunk[channel] + shared_.num_chunks[channel];
    release_channel(*dev_comm_, ours, sequence, free_window_lock(chunks, sequence));
  }

  // Block-wide, after a fault: poisons every receive's tensor. Each block that fails does so, since
  // the others may have ended well. None of the batch's messages counts as completed.
  EBUF_FN void abandon() const {
    if (coop_.warp_id() != 0) return;
    await_drained(coop_, *dev_comm_);
    EBUF_LOOP for (u32 channel = 0; channel < header_.num_channels; ++channel) {
      if (!receives(channel)) continue;
      EBUF_LOOP for (u32 i = first_message(channel); i < first_message(channel + 1); ++i) {
        poison(coop_, args_.messages[i].data, args_.messages[i].bytes);
      }
    }
    end_failed_call(coop_, *dev_comm_, ticket(0));
  }

  Coop coop_;
  const Args& args_;
  const BatchHeader& header_;
  Shared& shared_;
  const DevComm* dev_comm_;
};

template <class Args>
EBUF_FN void batch(Coop coop, const Args& args) {
  Batch<Args>(coop, args).run();
}

}  // namespace ebuf
