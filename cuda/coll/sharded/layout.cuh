// The layout of the collectives that cut a tensor into a shard for each rank.
//
// The *whole* tensor is rows, and each row has a *run* of every rank's shard, in rank order. So a
// cut along the first dimension has one row. All-gather makes the whole from the shards, and
// reduce-scatter the reverse. Broadcast and reduce are those two with everything in the root's
// shard. An inactive rank keeps its run, which is neither read nor written.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// One shard, as it lies in a whole tensor.
struct Shard {
  u64 offset;  // of its first run
  u64 run;
  u64 pitch;
  u64 bytes;

  EBUF_FN static Shard of(const ShardArgs& args, const u64* offsets, u32 rank, bool is_large) {
    const u64 begin = bound_of(offsets, rank, is_large),
              run = bound_of(offsets, rank + 1, is_large) - begin;
    return {begin, run, args.pitch, run * args.num_rows};
  }

  // Calls `f(done, offset in the whole, bytes)` for each run's part of `count` bytes from `begin`.
  template <class F>
  EBUF_FN void each_run(u64 begin, u32 count, F f) const {
    if (!count) return;
    u64 row = run == bytes ? 0 : begin / run, within = begin - row * run;
    EBUF_LOOP for (u32 done = 0; done < count; ++row, within = 0) {
      const u32 part = lesser<u64>(count - done, run - within);
      f(done, offset + row * pitch + within, part);
      done += part;
    }
  }
};

// As `copy_shard_part`, word by word, for runs that are too short to keep a coop busy.
template <class Word>
EBUF_FN void copy_short_runs(Coop coop, const Shard& shard, u64 whole, u64 begin, u64 flat,
                             u32 count, bool to_whole) {
  const u32 run = shard.run, within = begin % run;
  const u64 first_run = whole + shard.offset + begin / run * shard.pitch;
  coop.each(count / sizeof(Word), [&](u32 i) {
    const u32 position = within + i * sizeof(Word);
    Word* strided = at<Word>(first_run + position / run * shard.pitch + position % run);
    Word* packed = at<Word>(flat) + i;
    *(to_whole ? strided : packed) = *(to_whole ? packed : strided);
  });
}

// Coop-wide: copies between `count` bytes of a shard from `begin`, and as many contiguous ones at
// `flat`.
EBUF_COLD void copy_shard_part(Coop coop, Shard shard, u64 whole, u64 begin, u64 flat, u32 count,
                               bool to_whole) {
  if (!count) return;
  if (shard.run >= kLongRunBytes || shard.run == shard.bytes) {
    return shard.each_run(begin, count, [&](u32 done, u64 offset, u32 bytes) {
      const u64 packed = flat + done, strided = whole + offset;
      if (packed != strided)
        copy(coop, to_whole ? strided : packed, to_whole ? packed : strided, bytes);
    });
  }
  const u64 bits = whole | flat | shard.offset | shard.run | shard.pitch;
  if (bits % 8 == 0) return copy_short_runs<u64>(coop, shard, whole, begin, flat, count, to_whole);
  if (bits % 2 == 0) return copy_short_runs<u16>(coop, shard, whole, begin, flat, count, to_whole);
  copy_short_runs<u8>(coop, shard, whole, begin, flat, count, to_whole);
}

// A kernel of one coop, ahead of a large buffer's collective with uneven shards.
EBUF_FN void store_bounds(Coop coop, const BoundsArgs& args) {
  const CollectiveArgs& call = args.collective;
  await_previous_kernel();
  const OpContext op{at<const DevComm>(call.dev_comm), 0, header_operation(call.header[0]),
                     DeadlineMode::kNoDeadline};
  StoredBounds& stored = state_of(*op.dev_comm).bounds;
  const bool is_free = coop.one([&] {
    if (!await_turn(op, call.ticket)) return false;
    // Either we see another call's lock, or its `check_bounds` sees that the token is gone.
    store_flag(&stored.tokens[args.index], 0);
    order_stores_before_loads();
    const bool alone = static_cast<u32>(load_flag(&channel_of(call.ticket).lock)) == 0;
    if (!alone) fail(op, kFaultConcurrent, op.dev_comm->rank);
    return alone;
  });
  if (!is_free) return;
  coop.each(kBoundsPerLaunch,
            [&](u32 i) { stored.bounds[args.index * kBoundsPerLaunch + i] = args.bounds[i]; });
  coop.first([&] { store_flag(&stored.tokens[args.index], call.ticket.token); });
}

// Coop-wide: whether the stored bounds are this call's. A graph's replay on another stream may have
// stored its own since.
EBUF_COLD bool check_bounds(Coop coop, OpContext op, u64 token) {
  const u32 launches = (2 * op.dev_comm->capacity + 1) / kBoundsPerLaunch + 1;
  const u64* tokens = state_of(*op.dev_comm).bounds.tokens;
  order_stores_before_loads();  // after the lock; pairs with `store_bounds`
  if (coop.all(launches, [&](u32 i) { return load_flag(&tokens[i]) == token; })) return true;
  coop.first([&] { fail(op, kFaultConcurrent, op.dev_comm->rank); });
  return false;
}

// Before a sharded collective runs: fails it if its bounds are another call's, or if it needs a
// rank that has become inactive.
EBUF_FN void check_split(Coop coop, Collective& collective, const SplitArgs& args, bool joins,
                         bool is_large) {
  const u32 method = args.shards.method;
  if (EBUF_RARELY(is_large && (args.offsets[0] || args.sent_offsets[0])))
    collective.require(check_bounds(coop, collective.op, args.shards.collective.ticket.token));
  if (!EBUF_RARELY(!is_full(collective.dev_comm()))) return;
  if (method & kAlgoRooted) collective.require(check_active(coop, collective.op, args.shards.root));
  if (joins && method & kAlgoNeedsAll) {
    const u64* offsets = method & kAlgoUneven ? args.offsets : nullptr;
    collective.require(check_shards(coop, collective.op, offsets, is_large));
  }
}

// Coop-wide, for uneven shards, whose sizes no header could hold: tells each peer the bytes that we
// send it and expect of it, and the `max_bytes` that we have in any shard.
template <class Sent, class Expected>
EBUF_FN bool post_split_sizes(const Collective& collective, Sent sent, Expected expected,
                              u64 max_bytes) {
  const OpContext& op = collective.op;
  const u64 split_sizes = EBUF_SIGNAL(split_sizes, collective.bank() * kSplitWords);
  return collective.each_peer([&](u32 peer) {
    return put_word(op, peer, split_sizes, sent(peer)) &&
           put_word(op, peer, split_sizes + 8, expected(peer)) &&
           put_word(op, peer, split_sizes + 16, max_bytes) &&
           signal(op, peer, split_sizes + 24, op.sequence + 1);
  });
}

// Coop-wide, after the headers have matched: checks the peers' sizes against ours, and raises
// `max_bytes` to theirs.
template <class Sent, class Expected>
EBUF_FN bool match_split_sizes(const Collective& collective, Sent sent, Expected expected,
                               u64& max_bytes) {
  const OpContext& op = collective.op;
  const u64 split_sizes = EBUF_SIGNAL(split_sizes, collective.bank() * kSplitWords);
  const auto size_word = [&](u32 peer, u32 i) {
    return read_word(*op.dev_comm, peer, split_sizes + 8 * i);
  };
  const bool ok = collective.each_peer([&](u32 peer) {
    if (!wait_until(op, peer, split_sizes + 24, op.sequence + 1)) return false;
    const Header ours{{sent(peer), expected(peer)}},
        theirs{{size_word(peer, 0), size_word(peer, 1)}};
    if (ours.words[0] == theirs.words[1] && ours.words[1] == theirs.words[0]) return true;
    fail_on_mismatch(op, peer, ours, theirs, kFaultSplitSizes);
    return false;
  });
  for (u32 step = 1; ok && step < op.dev_comm->num_ranks; ++step) {
    const u64 theirs = size_word(rank_after(*op.dev_comm, step), 2);
    max_bytes = theirs > max_bytes ? theirs : max_bytes;
  }
  return ok;
}

}  // namespace ebuf
