// The frame of every MoE kernel: it takes the channel, hands out the work, and ends the half or
// poisons its outputs. `slab.cuh` has the protocol.
#pragma once

#include "moe/loops.cuh"
#include "prims/rows.h"
#include "runtime/poison.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// Whether the call has a flag of `MoeMode`. A hierarchical call runs as a flat one while the hosts
// are not as planned.
EBUF_FN bool has_mode(const DevComm& dev_comm, const MoeArgs& args, u32 bit) {
  return args.mode & bit &&
         (!(bit & (kMoeHierarchical | kMoeHostSums)) || dev_comm.moe_hierarchical);
}

// The cache policy for rows. A small batch's rows leave the L2 cache first, which spares what its
// short kernels look up. A large batch is a few percent slower that way.
EBUF_FN u64 row_policy(const MoeArgs& args) {
  return cache_policy(u64{args.num_tokens} * args.data_bytes <= 4 << 20);
}

// Coop-wide: ends a half that has failed or is skipped. A dispatch leaves counts of 0, so that the
// kernels behind it stay in bounds. `first` is the kernel's first half, which may be the same.
EBUF_COLD void abandon_half(Coop coop, const DevComm* dev_comm, const MoeArgs* call,
                            const MoeArgs* first) {
  const MoeArgs& args = *call;
  const auto poison_words = [&](u64 words, u64 count) {
    poison(coop, words, words ? 4 * count : 0);
  };
  const auto zero_words = [&](u64 words, u64 count) {
    fill(coop, words, words ? 4 * count : 0, 0);
  };
  if (args.mode & kMoeReceives) {
    await_drained(coop, *dev_comm);
    if (static_cast<u8>(args.header[0]) == kOpCombine) {
      poison(coop, args.rows, u64{args.num_tokens} * args.hidden * args.element_bytes);
      poison_words(args.carried, u64{args.num_tokens} * args.top_k);
    } else {
      poison(coop, args.rows, u64{args.max_rows} * args.data_bytes);
      poison(coop, args.ids, args.num_ids * args.id_bytes);
      poison(coop, args.scales,
             args.scale_column_stride > args.scale_row_stride
                 ? args.num_scales * args.scale_column_stride
                 : u64{args.max_rows} * args.num_scales * args.scale_bytes);
      poison_words(args.weights, u64{args.max_rows} * (args.mode & kMoeGrouped ? 1 : args.top_k));
      poison_words(args.sources, args.max_rows);
      zero_words(args.absent, 1);
      zero_words(args.counts, args.experts_per_rank);
      zero_words(args.ends, args.experts_per_rank);
      zero_words(args.offsets, args.experts_per_rank + 1);
      zero_words(args.rank_offsets, dev_comm->num_ranks + 1);
    }
  }
  poison(coop, first->kept_ids,
         first->kept_ids ? u64{args.num_tokens} * args.top_k * first->id_bytes : 0);
  end_failed_call(coop, *dev_comm, args.ticket);
}

// A block's part in one kernel of a half. A kernel that opens the half takes the channel's lock,
// and calls `end_opening` when its waits are over. A kernel that works calls `each_item` and
// `finish`, whose last step is `close`; or `skip`, unless `ok`. The kernel of a whole call does
// both for each half, and holds the lock throughout.
class MoeFrame {
 public:
  enum Role { kOpens, kWorks, kWholeSend, kWholeReceive };
  OpContext op;
  bool ok;  // this call holds its channel, and the rank has not failed

  // Block-wide: takes the channel, or for `kWorks` checks that the call still holds it.
  EBUF_FN MoeFrame(Coop coop, const MoeArgs& args, Role role)
      : op{at<const DevComm>(args.dev_comm), 0, header_operation(args.header[0]),
           args.mode & kMoeNoDeadline ? DeadlineMode::kNoDeadline : DeadlineMode::kTimeout},
        coop_(coop),
        args_(args),
        first_half_(args),
        role_(role) {
    op.dev_comm = &enter_block(args.dev_comm, entry_, [&] {
      Entry entry{kNone, 0, 0};
      coop.first([&] { entry = role == kWorks ? find_open() : open(); });
      return entry;
    });
    ok = entry_.halves < kRankFailed;
    op.sequence = entry_.halves / 2;
    begin_record();
  }

  // Goes on from the send half of a whole call to its receive half.
  EBUF_FN MoeFrame(const MoeFrame& sent, const MoeArgs& args)
      : op(sent.op),
        ok(sent.ok),
        coop_(sent.coop_),
        args_(args),
        first_half_(sent.args_),
        role_(kWholeReceive),
        entry_{sent.entry_.halves + ok, timestamp(dev_comm()), sent.entry_.position} {
    begin_record();
  }

  EBUF_FN const DevComm& dev_comm() const { return *op.dev_comm; }
  EBUF_FN bool is_small() const { return role_ == kWholeSend || role_ == kWholeReceive; }
  // Whether this block was the first to take the lock. It does what an opening must do only once.
  EBUF_FN bool is_leader() const { return role_ == kOpens || (is_small() && entry_.position == 0); }
  // False for a block of a whole call that began so late that others have sent its part.
  EBUF_FN bool has_part() const { return entry_.position < coop_.num_blocks(); }
  EBUF_FN bool is(u32 bit) const { return has_mode(dev_comm(), args_, bit); }
  // The value that a tag in the handle must have. It is good for one epoch, and is never 0.
  EBUF_FN u32 handle_tag(u32 which) const {
    return args_.handle_tags[which] + 2 * dev_comm().epoch;
  }
  EBUF_FN bool is_between_halves() const { return entry_.halves % 2; }
  EBUF_FN Recorder recorder() const {
    return is(kMoePeek) ? Recorder() : Recorder(dev_comm(), args_.ticket, entry_.halves);
  }

  // `expect` and `is_below` check what came from a handle or a peer, and record a fault if it is
  // wrong.
  EBUF_FN bool expect(bool holds) const {
    if (EBUF_RARELY(!holds)) fail(op, kFaultBadHandle, dev_comm().rank);
    return holds;
  }
  EBUF_FN bool is_below(u32 value, u32 limit) const { return expect(value < limit); }

  // Block-wide: the first coop runs `f` if `ok`, and its result becomes every thread's `ok`.
  template <class F>
  EBUF_FN bool in_first_coop(F f) {
    ok = coop_.all_in_block(ok && (coop_.warp_id() != 0 || f()));
    return ok;
  }

  // As `in_first_coop`, while one thread of the last coop runs `check()`. A block of one coop runs
  // that first.
  template <class Check, class F>
  EBUF_FN bool in_first_coop_while(Check check, F f) {
    const bool checked = !ok || !is_last_in_block(coop_) || coop_.one(check);
    ok = coop_.all_in_block(ok && checked && (coop_.warp_id() != 0 || f()));
    return ok;
  }

  // Lets the stream's next kernel start, unless this one has a half with a wait ahead of it.
  EBUF_FN void launch_next() const {
    if (role_ != kWholeSend) launch_dependents();
  }

  // Coop-wide: ends the opening. The profiler's record gets the rows that this half moves, and
  // those that cross a link.
  EBUF_FN bool end_opening(u32 rows, u32 link_rows) const {
    launch_next();
    coop_.first([&] {
      if (!is_leader()) return;
      recorder().describe(what(), moe_record_size(rows, link_rows));
      recorder().ready();
    });
    return true;
  }

  // Block-wide: spreads `count` items of work over the coops of the grid. They make a *part* for
  // each block. In a whole call a block will wait for all parts to be sent, so it also takes those
  // of the blocks that have not begun.
  template <class F>
  EBUF_FN void each_item(u32 count, F f) const {
    if (role_ != kWholeSend) return run_part(coop_.block(), count, &channel().taken, f);
    EBUF_LOOP for (u32 part = entry_.position; part < coop_.num_blocks(); ++parts_sent_) {
      u64 lock = 0;
      if (coop_.warp_id() == 0)
        coop_.first([&] { lock = add_flag(&channel().lock, block_addend()); });
      run_part(part, count, &channel().taken_to_send, f);
      part = position_in(coop_.one_in_block([&] { return lock; }));
    }
  }

  // The whole block calls this when its work is done. Once all blocks have, one coop runs `last()`,
  // which is false on a fault. What that coop signals needs no fence: a sender's writes have been
  // released, and a receiver's loads have returned, since their values were stored.
  template <class F>
  EBUF_FN void finish(F last, bool waits_next = false) const {
    if (role_ == kWholeSend) return finish_sending(last);
    coop_.all_in_block(true);
    if (coop_.warp_id() != 0) return;
    if (!waits_next) launch_dependents();
    const BlockExit exit = count_block_exit(coop_, args_.ticket, !is(kMoeReceives));
    if (!exit.is_last) return;
    if (EBUF_RARELY(exit.has_failed || !release_if_sound() || !last())) abandon();
  }

  // Block-wide: ends a kernel that is not `ok`. If the call holds the lock, other blocks may be at
  // work, so only the last one abandons the half.
  EBUF_FN void skip() const {
    if (coop_.warp_id() != 0) return;
    if (entry_.halves == kNone || count_block_exit(coop_, args_.ticket, true, true).is_last)
      abandon();
  }

  // Coop-wide: ends the half and releases the channel. A peek at the counts does not count as a
  // half.
  EBUF_FN bool close() const {
    launch_next();
    coop_.first([&] {
      const u64 done = entry_.halves + !is(kMoePeek);
      recorder().end(coop_);
      if (role_ == kWholeSend) return;
      if (role_ == kWholeReceive) store_flags(&channel().parts_sent, 0, 0);
      store_flag(&channel().taken, 0);
      release_channel(dev_comm(), args_.ticket, done, seq_tag(done));
    });
    return true;
  }

 protected:
  // As `Entry::halves`: the rank has failed, and the call holds the lock. kNone means that it does
  // not hold it.
  static constexpr u64 kRankFailed = kNone - 1;

  struct Entry {
    u64 halves;  // completed on this channel
    u64 began;
    u32 position;  // in a whole call: how many parts had been taken when this block began
  };

  EBUF_FN void begin_record() const {
    if (!is_leader() || !ok || coop_.warp_id() != 0) return;
    coop_.first([&] { recorder().begin(args_.ticket, entry_.halves, entry_.began, what(), 0); });
  }

  // A coop's first item follows from the part, and it takes any others from a counter.
  template <class F>
  EBUF_FN void run_part(u32 part, u32 count, u64* taken, F f) const {
    EBUF_LOOP for (u32 item = coop_.warp_id() * coop_.num_blocks() + part; item < count;) {
      f(item);
      if (count <= coop_.count()) break;
      item = coop_.count() + coop_.one([&] { return add_flag(taken, 1); });
    }
  }

  // Coop-wide, once a counter has made all blocks' writes visible to the first thread: false if the
  // rank has failed. A sender's fence releases those writes with its next signals, and pairs with
  // the peers' `read_signal`.
  EBUF_FN bool release_if_sound() const {
    u64 failed = 0;
    coop_.first([&] { failed = load_flag(&local_of(dev_comm()).failed); });
    if (!is(kMoeReceives)) release_next_flags();
    return !coop_.one([&] { return failed; });
  }

  // `finish` for the send half of a whole call. The last coop does it, while the first one begins
  // to wait for the peers. A fault ends that wait, so it needs no handling here.
  template <class F>
  EBUF_FN void finish_sending(F last) const {
    if (!is_last_in_block(coop_)) return;
    const u64 before = coop_.one([&] { return add_acq_rel(&channel().parts_sent, parts_sent_); });
    if (before + parts_sent_ == coop_.num_blocks() && release_if_sound()) last();
  }

  EBUF_FN void abandon() const { abandon_half(coop_, &dev_comm(), &args_, &first_half_); }

  EBUF_FN ChannelState& channel() const { return channel_of(args_.ticket); }
  EBUF_FN u32 what() const {
    return args_.data_bytes | (op.operation == kOpCombine ? kMoeRecordOfCombine : 0);
  }
  EBUF_FN u64 token() const { return args_.ticket.token << 8; }
  // In a whole call the lock counts the parts taken above its `seq_tag`, and adds up the takers'
  // tokens.
  EBUF_FN static u32 position_in(u64 lock) { return static_cast<u16>(lock >> 8); }
  EBUF_FN u64 block_addend() const { return u64{launch_token(args_.ticket)} << 24 | 1 << 8; }

  // One thread: waits for the call's turn, takes the lock, and checks that this half is the next.
  EBUF_FN Entry open() const {
    if (!await_turn(op, args_.ticket)) return {kNone, 0, 0};
    const u64 began = timestamp(dev_comm());
    const u64 lock_addend = role_ == kOpens ? token() : block_addend();
    const TryLock attempt(args_.dev_comm, args_.ticket, lock_addend);
    const u32 position = role_ == kOpens ? 0 : position_in(attempt.lock);
    const bool alone = attempt.lock == seq_tag(attempt.sequence) + position * lock_addend;
    const bool in_order = is(kMoePeek) || attempt.sequence % 2 == is(kMoeReceives);
    if (!EBUF_RARELY(!alone || !in_order))
      return {attempt.failed ? kRankFailed : attempt.sequence, began, position};
    const OpContext caller{op.dev_comm, attempt.sequence / 2, op.operation, op.deadline};
    fail(caller, alone ? kFaultOutOfOrder : kFaultConcurrent, dev_comm().rank);
    return {kNone, 0, 0};
  }

  // One thread: checks that the call's opening kernel has taken the lock.
  EBUF_FN Entry find_open() const {
    u64 lock, sequence;
    load_flags(&channel().lock, lock, sequence);
    const bool failed = load_flag(&local_at(args_.dev_comm).failed);
    return {lock != (token() | seq_tag(sequence)) ? kNone : failed ? kRankFailed : sequence, 0, 0};
  }

  Coop coop_;
  const MoeArgs& args_;
  const MoeArgs& first_half_;
  Role role_;
  Entry entry_;
  mutable u32 parts_sent_ = 0;
};

}  // namespace ebuf
