// How the blocks of a collective take its channel's lock and their items, and release the lock.
//
// The lock counts the items taken in its low 32 bits, has the `seq_tag` in the next 8, and adds up
// the takers' `launch_token`s in the rest. So one atomic both hands out work and detects another
// call.
#pragma once

#include "coll/header.cuh"
#include "runtime/poison.cuh"

namespace ebuf {

// Coop-wide: ends a collective that has failed or is skipped. While a block of it may still be
// sending from a tensor that is an output too, the poison would pass for data. So only the last
// block calls this, or one whose call never held the lock. `shared`: peers were invited to use the
// tensors.
EBUF_COLD void abandon_collective(Coop coop, OpContext op, const CollectiveArgs* args,
                                  bool shared) {
  const DevComm& dev_comm = *op.dev_comm;
  if (args->outputs[0].bytes) {
    // Zeroing our header keeps a peer that comes late away from the tensors.
    const bool withdraws = shared && load_flag(&local_of(dev_comm).failed) > kPaused;
    coop.each(withdraws ? dev_comm.num_ranks : 0, [&](u32 peer) {
      store_flags(at<u64>(outbox(dev_comm, peer, kControl, header_signal(op))), 0, 0);
    });
    await_drained(coop, dev_comm);
    for (const Output& output : args->outputs) poison(coop, output.address, output.bytes);
  }
  end_failed_call(coop, dev_comm, args->ticket);
}

// Ends a block that has failed, in a call that holds the lock. The block's first coop calls it.
EBUF_COLD void fail_block(Coop coop, OpContext op, const CollectiveArgs* args, bool shared) {
  if (count_block_exit(coop, args->ticket, true, true).is_last)
    abandon_collective(coop, op, args, shared);
}

// What a block learns on entering.
struct Entry {
  // As `first_item`: the rank has failed, and the call holds the lock. kNone means that it does not
  // hold it.
  static constexpr u64 kRankFailed = kNone - 1;

  u64 first_item;  // the block's coops take this item and the next ones
  u64 sequence;
  u64 tiles;  // the tiles that earlier collectives put through the workspace
  u64 began;

  EBUF_FN bool is_skipped() const { return EBUF_RARELY(first_item >= kRankFailed); }
};

// A block's use of the lock: `try_lock` and `entry`, then either `skip`, or any number of `take`
// and a `close`.
class CollectiveLock {
 public:
  // `ordered`: a block's writes are released when it leaves.
  EBUF_FN CollectiveLock(Coop coop, const CollectiveArgs& args, bool ordered)
      : coop_(coop), args_(args), ordered_(ordered) {}

  // The context for faults until the block has entered, and knows the sequence number.
  EBUF_FN OpContext initial_op() const {
    return {at<const DevComm>(args_.dev_comm), 0, header_operation(args_.header[0]),
            args_.no_deadline ? DeadlineMode::kNoDeadline : DeadlineMode::kExtended};
  }

  // A block's first thread: takes an item for each of its coops. This does not wait for the result.
  EBUF_FN void try_lock() {
    has_turn_ = await_turn(initial_op(), args_.ticket);
    if (EBUF_RARELY(!has_turn_)) return;
    began_ = timestamp(*initial_op().dev_comm);
    attempt_ = TryLock(args_.dev_comm, args_.ticket, coop_.block_coops() * lock_addend());
    tiles_ = load_flag(&channel().tiles);
  }

  // The thread that ran `try_lock`: waits for its result and checks it.
  EBUF_FN Entry entry() const {
    if (EBUF_RARELY(!has_turn_)) return {kNone, 0, 0, 0};
    OpContext taker = initial_op();
    taker.sequence = attempt_.sequence;
    const u64 item =
        checked_item(taker, attempt_.lock, seq_tag(tiles_) == seq_tag(attempt_.sequence));
    return {attempt_.failed && item != kNone ? Entry::kRankFailed : item, attempt_.sequence,
            tiles_of(tiles_), began_};
  }

  // One thread: the first of `count` more items, or kNone after a fault.
  EBUF_FN u64 take(const OpContext& op, u32 count = 1) const {
    return checked_item(op, add_flag(&channel().lock, count * lock_addend()), true);
  }

  // Block-wide: ends the call without any work, if `entry.is_skipped()`.
  EBUF_FN void skip(const OpContext& op, const Entry& entry) const {
    if (coop_.warp_id() != 0) return;
    if (entry.first_item == Entry::kRankFailed) return fail_block(coop_, op, &args_, ordered_);
    abandon_collective(coop_, op, &args_, false);
  }

  // The whole block calls this after its work, with what `all_in_block` gave for `ok`. The last
  // coop of all runs `finish()`, which is false on a fault. `tiles` counts those of this collective
  // too.
  template <class Finish>
  EBUF_FN void close(const OpContext& op, bool ok, u64 tiles, bool tracing, Finish finish) const {
    if (coop_.warp_id() != 0) return;
    if (EBUF_RARELY(!ok)) return fail_block(coop_, op, &args_, ordered_);
    if (!ordered_) launch_dependents();  // an ordered collective may yet wait in `finish`
    const BlockExit exit = count_block_exit(coop_, args_.ticket, ordered_);
    if (!exit.is_last) return;
    if (EBUF_RARELY(exit.has_failed || !finish()))
      return abandon_collective(coop_, op, &args_, ordered_);
    if (ordered_) launch_dependents();
    coop_.first([&] {
      const u64 done = op.sequence + 1;
      store_flag(&channel().tiles, tiles_word(tiles, done));
      if (EBUF_RARELY(tracing | args_.hands_over)) {
        if (args_.hands_over) return store_flag(&channel().unfinished, args_.ticket.token);
        Recorder(*op.dev_comm, args_.ticket, op.sequence).end(coop_);
      }
      release_channel(*op.dev_comm, args_.ticket, done, free_collective_lock(done));
    });
  }

 private:
  EBUF_FN ChannelState& channel() const { return channel_of(args_.ticket); }
  EBUF_FN u64 lock_addend() const { return u64{launch_token(args_.ticket)} << 40 | 1; }

  // The first item that an addition to the lock got, from the lock's value before it. If another
  // call is using the channel, it is kNone after a fault.
  EBUF_FN u64 checked_item(const OpContext& taker, u64 lock, bool tags_match) const {
    const u32 taken = static_cast<u32>(lock);
    const bool alone =
        tags_match & (lock == taken * lock_addend() + free_collective_lock(taker.sequence));
    if (!EBUF_RARELY(!alone)) return taken;
    fail(taker, kFaultConcurrent, taker.dev_comm->rank);
    return kNone;
  }

  Coop coop_;
  const CollectiveArgs& args_;
  bool ordered_;
  bool has_turn_ = false;
  TryLock attempt_;
  u64 tiles_ = 0;
  u64 began_ = 0;
};

}  // namespace ebuf
