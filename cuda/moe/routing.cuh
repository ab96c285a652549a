// Works out where each token goes, and at what position it arrives.
//
// A *physical expert* is an expert's position in the job: its rank times the experts of a rank,
// plus its number there. An *entry* is one of a token's top-k. A *bucket* is a rank, a physical
// expert, or if hierarchical one of our forwarders. The handle has a bit for each token and bucket,
// in words of 32 tokens, and beside each word the count of bits set before it. So a token's
// position among those of a bucket is a count of bits: it follows the tokens' order, and a repeated
// id counts once.
#pragma once

#include "moe/slab.cuh"

namespace ebuf {

constexpr u32 kNowhere = ~0u;

// For an entry whose expert is on an inactive rank, the handle has an `absent_entry` instead of a
// physical expert.
constexpr u32 kAbsent = 1u << 31;
EBUF_FN u32 absent_entry(u32 expert, u32 rank) { return kAbsent | rank << 16 | expert; }

// One thread: fails the dispatch, and names its first absent entry.
EBUF_COLD void fail_on_absent_expert(OpContext op, const u32* experts, u32 num_tokens, u32 top_k) {
  const u32 entries = num_tokens * top_k;
  u32 first = 0;
  while (first < entries && (experts[first] < kAbsent || experts[first] == kNowhere)) ++first;
  if (first == entries) return fail(op, kFaultBadHandle, op.dev_comm->rank);
  fail_with(op, kFaultAbsentExpert, op.dev_comm->rank, first / top_k, experts[first] & 0xffff,
            (experts[first] - kAbsent) >> 16);
}

// The routing in a handle. `mark` and then `count` write it, and the other methods read it.
class Routing {
 public:
  EBUF_FN Routing(const DevComm& dev_comm, const MoeArgs& args)
      : dev_comm_(dev_comm),
        args_(args),
        num_ranks_(dev_comm.num_ranks),
        num_physical_experts_(num_ranks_ * args.experts_per_rank) {}

  EBUF_FN u32 num_words() const { return (args_.num_tokens + 31) / 32; }
  EBUF_FN u32 num_physical_experts() const { return num_physical_experts_; }
  EBUF_FN u32 num_buckets() const { return absent_bucket() + 1; }
  EBUF_FN u32 absent_bucket() const {
    return ebuf::absent_bucket(num_ranks_, num_physical_experts_, is_hierarchical());
  }
  EBUF_FN u32 expert_bucket(u32 physical) const { return num_ranks_ + physical; }
  EBUF_FN bool is_hierarchical() const {
    return EBUF_RARELY(has_mode(dev_comm_, args_, kMoeHierarchical));
  }
  EBUF_FN u32 forwarder_for(u32 rank) const {
    return hosts_of(dev_comm_).forward_routes[rank].our_forwarder;
  }
  // The bucket of the tokens whose records are written to a rank's own slab.
  EBUF_FN u32 records_bucket(u32 rank) const {
    return is_hierarchical() ? num_ranks_ + num_physical_experts_ + rank : rank;
  }
  EBUF_FN u32 total(u32 bucket) const { return word_at(args_.handle.totals, bucket); }

  // The physical expert of a token's entry `k`, or kNowhere.
  EBUF_FN u32 physical_expert(u32 token, u32 k) const {
    const u32 physical = word_at(args_.handle.physical_experts, u64{token} * args_.top_k + k);
    return physical < num_physical_experts_ ? physical : kNowhere;
  }

  // The token's position in the bucket, or kNowhere.
  EBUF_FN u32 position(u32 token, u32 bucket) const {
    const u64 index = u64{token / 32} * num_buckets() + bucket;
    const u32 bits = word_at(args_.handle.bits, index),
              before = word_at(args_.handle.before, index);
    const u32 bit = 1u << token % 32;
    return bits & bit ? before + count_bits(bits & (bit - 1)) : kNowhere;
  }

  // Block-wide: looks up the entries of the tokens in some words, and sets their bits. False after
  // a fault.
  EBUF_FN bool mark(Coop coop, const OpContext& op, u32 first_word, u32 end_word) const {
    u32* bits = &word_at(args_.handle.bits, u64{first_word} * num_buckets());
    each_in_block(coop, (end_word - first_word) * num_buckets(), [&](u32 i) { bits[i] = 0; });
    const u32 first_token = 32 * first_word, end_token = lesser(32 * end_word, args_.num_tokens);
    return all_in_block(coop, (end_token - first_token) * args_.top_k, [&](u32 i) {
      const u32 token = i / args_.top_k, entry = first_token * args_.top_k + i;
      u32 physical = kNowhere;
      const bool is_valid = look_up(op, first_token + token, entry, physical);
      const u32 rank = physical / args_.experts_per_rank;
      const bool absent = EBUF_RARELY(physical != kNowhere && !is_active(dev_comm_, rank));
      word_at(args_.handle.physical_experts, entry) =
          absent ? absent_entry(id_of(entry), rank) : physical;
      if (physical == kNowhere) return is_valid;
      u32* word = bits + token / 32 * num_buckets();
      set_bits(word + (absent ? absent_bucket() : rank), 1u << token % 32);
      if (absent) return true;
      set_bits(word + expert_bucket(physical), 1u << token % 32);
      if (is_hierarchical()) set_bits(word + records_bucket(forwarder_for(rank)), 1u << token % 32);
      return true;
    });
  }

  // Block-wide, after all words are marked: counts each bucket's bits before each word, and in all.
  EBUF_FN void count(Coop coop) const {
    constexpr u32 kBatch = 32;
    const u32 stride = num_buckets(), words = num_words();
    each_in_block(coop, stride, [&](u32 bucket) {
      const u32* bits = &word_at(args_.handle.bits, bucket);
      u32* before = &word_at(args_.handle.before, bucket);
      u32 sum = 0, word = 0;
      const auto in_batches = [&](auto size) {
        constexpr u32 kSize = decltype(size)::value;
        EBUF_LOOP for (; word + kSize <= words; word += kSize) {
          u32 loaded[kSize];
          EBUF_UNROLL for (u32 k = 0; k < kSize; ++k) loaded[k] = bits[(word + k) * stride];
          EBUF_UNROLL for (u32 k = 0; k < kSize; ++k) {
            before[(word + k) * stride] = sum;
            sum += count_bits(loaded[k]);
          }
        }
      };
      in_batches(std::integral_constant<u32, kBatch>{});
      in_batches(std::integral_constant<u32, 4>{});
      in_batches(std::integral_constant<u32, 1>{});
      word_at(args_.handle.totals, bucket) = sum;
    });
  }

  EBUF_FN int64_t id_of(u32 entry) const {
    return args_.id_bytes == 8 ? at<const int64_t>(args_.ids)[entry]
                               : at<const int32_t>(args_.ids)[entry];
  }

 private:
  // Sets `found` if the entry has a physical expert. False after a fault.
  EBUF_FN bool look_up(const OpContext& op, u32 token, u32 entry, u32& found) const {
    const int64_t id = id_of(entry);
    if (id == -1) return true;
    if (EBUF_RARELY(static_cast<u64>(id) >= args_.num_experts)) {
      fail_with(op, kFaultBadExpert, op.dev_comm->rank, token, id, args_.num_experts);
      return false;
    }
    const u32 physical = args_.placement ? word_at(args_.placement, id) : id;
    if (EBUF_RARELY(physical >= num_physical_experts_ && physical != kNowhere)) {
      fail_with(op, kFaultBadPlacement, op.dev_comm->rank, id, static_cast<int32_t>(physical),
                num_physical_experts_);
      return false;
    }
    found = physical;
    return true;
  }

  const DevComm& dev_comm_;
  const MoeArgs& args_;
  u32 num_ranks_;
  u32 num_physical_experts_;
};

// Marks a large batch with the whole SM budget, ahead of its send half.
EBUF_FN void moe_mark(Coop coop, const MoeArgs& args) {
  u64 halves;
  const DevComm& dev_comm = enter_block(
      args.dev_comm, halves, [&] { return load_flag(&channel_of(args.ticket).sequence); });
  const Routing routing(dev_comm, args);
  const u32 words_per_block = (routing.num_words() + coop.num_blocks() - 1) / coop.num_blocks();
  const u32 first = coop.block() * words_per_block;
  if (first >= routing.num_words()) return;
  routing.mark(coop, {&dev_comm, halves / 2, kOpDispatch, DeadlineMode::kTimeout}, first,
               lesser(first + words_per_block, routing.num_words()));
}

// The source of received token number `index`. Received tokens are numbered one source rank after
// another.
struct Arrival {
  u32 source = 0;
  u32 position;  // among the source's tokens for this rank

  EBUF_FN Arrival(const DevComm& dev_comm, const MoeArgs& args, u32 index)
      : Arrival(dev_comm, args.handle.rank_offsets, index) {}

  // `offsets` has the first index of each source.
  EBUF_FN Arrival(const DevComm& dev_comm, u64 offsets, u32 index) {
    EBUF_LOOP for (u32 step =
                       (dev_comm.num_ranks > kMaxSmallRanks ? kMaxRanks : kMaxSmallRanks) / 2;
                   step; step /= 2) {
      if (source + step < dev_comm.num_ranks && word_at(offsets, source + step) <= index)
        source += step;
    }
    position = index - word_at(offsets, source);
  }
};

// If hierarchical: the tokens of all sources whose forwarder this rank is.
EBUF_FN u32 num_forwarded_tokens(const DevComm& dev_comm, const MoeArgs& args) {
  return lesser(word_at(args.handle.forwarded_offsets, dev_comm.num_ranks), args.max_forwarded);
}

EBUF_FN u32 num_arrivals(const DevComm& dev_comm, const MoeArgs& args) {
  return lesser(word_at(args.handle.rank_offsets, dev_comm.num_ranks), args.max_arrivals);
}

}  // namespace ebuf
