// Combine, which is a dispatch backwards. In the send half (`push`), a rank sums its experts' rows
// for a token, in the order of the token's top-k entries, and sends the sum to the position from
// which the token came. In the receive half (`sum`), the source adds up the ranks' sums in rank
// order. In a zero-copy combine it reads them from their symmetric tensors.
//
// A record has the weights that are carried back, and then the row.
#pragma once

#include "moe/routing.cuh"

namespace ebuf {

// How rows are cut for the coops. Where there are few, the pieces are short enough for all to work.
class Pieces {
 public:
  static constexpr u32 kMaxValues = kPieceBytes / 2;

  EBUF_FN Pieces(Coop coop, const MoeArgs& args, u32 rows) : args_(args) {
    constexpr u32 kShortest = 8, kLongest = 11;
    static_assert(1 << kLongest == kMaxValues);
    shift_ = kShortest;
    EBUF_UNROLL for (u32 shift = kShortest; shift < kLongest; ++shift) {
      shift_ += u64{rows} * ((args.hidden >> shift) + 2) > coop.count();
    }
  }

  EBUF_FN u32 count() const { return ((args_.hidden - 1) >> shift_) + 1; }
  EBUF_FN RowSum job(u32 piece, u64 output) const {
    const u32 end = lesser((piece + 1) << shift_, args_.hidden);
    return {piece << shift_, end, output, row_policy(args_), {0, 0}};
  }

 private:
  const MoeArgs& args_;
  u32 shift_;  // a piece has 2 to this power values
};

// A zero-copy combine that carries no weights has no records.
EBUF_FN bool has_records(const MoePhase& phase) {
  return !phase.is(kMoeZeroCopy) || phase.is(kMoeCarries);
}

EBUF_FN u32 arrivals_from(const MoeArgs& args, u32 source) {
  return word_at(args.handle.rank_offsets, source + 1) - word_at(args.handle.rank_offsets, source);
}

// One thread: checks that both halves of a dispatch with this routing have written the handle.
EBUF_FN bool check_handle(const MoeArgs& args, const MoePhase& phase) {
  const u32* handle_tags = at<const u32>(args.handle.handle_tags);
  const u32 routed = handle_tags[kRoutedTag], delivered = handle_tags[kDeliveredTag];
  return phase.expect(routed == phase.handle_tag(kRoutedTag) &&
                      delivered == phase.handle_tag(kDeliveredTag));
}

// Block-wide: opens the send half. It waits for the slabs, and posts the headers.
EBUF_FN bool open_push(Coop coop, const MoeArgs& args, MoePhase& phase) {
  const DevComm& dev_comm = phase.dev_comm();
  const bool free = phase.in_first_coop([&] {
    const u64 emptied = phase.load_emptied();
    const u32 arrivals = num_arrivals(dev_comm, args);
    const u32 rows =
        phase.is(kMoeGrouped) ? word_at(args.handle.offsets, args.experts_per_rank) : arrivals;
    if (!coop.one([&] { return check_handle(args, phase); })) return false;
    if (EBUF_RARELY(rows > args.max_rows)) {
      coop.first(
          [&] { fail_with(phase.op, kFaultTooFewRows, dev_comm.rank, rows, args.max_rows, 0); });
      return false;
    }
    if (!phase.await_slabs(emptied)) return false;
    u32 link_rows = dev_comm.tracing ? arrivals - arrivals_from(args, dev_comm.rank) : 0;
    if (EBUF_RARELY(phase.is(kMoeHostSums) && dev_comm.tracing)) {
      link_rows += num_forwarded_tokens(dev_comm, args);
      for (u32 peer = 0; peer < dev_comm.num_ranks; ++peer)
        link_rows -= phase.is_proxied(peer) ? arrivals_from(args, peer) : 0;
    }
    return phase.end_opening(arrivals, link_rows);
  });
  if (free) phase.post_counts(0);
  return free;
}

// Block-wide: opens the receive half, by waiting for the peers' sums.
EBUF_FN bool open_sum(const MoeArgs& args, MoePhase& phase) {
  const u64 calls = phase.op.sequence + 1;
  const auto await_sums = [&] {
    // A slab is filled after its header is posted.
    const bool filled = has_records(phase) && phase.all_signalled(kFilled, calls);
    return (filled || phase.await_counts()) && phase.match_headers() &&
           (filled || !has_records(phase) || phase.await(kFilled, calls)) &&
           phase.end_opening(args.num_tokens, 0);
  };
  // In a whole call the send half has checked the handle.
  const auto check = [&] { return phase.is_small() || check_handle(args, phase); };
  return phase.in_first_coop_while(check, await_sums);
}

// A kernel of one coop that opens either half.
EBUF_FN void moe_open_combine(Coop coop, const MoeArgs& args) {
  MoePhase phase(coop, args, MoePhase::kOpens);
  if (phase.is(kMoeReceives)) {
    open_sum(args, phase);
  } else if (open_push(coop, args, phase) && !has_records(phase)) {
    phase.close();
  }
}

// Writes the records. A token has an item for each piece of its row, and one for any carried
// weights. `Sent` is T, or f32 to spare the sums a rounding.
template <class T, class Sent>
EBUF_FN void push_sums(Coop coop, const MoeArgs& args, const MoePhase& phase) {
  const DevComm& dev_comm = phase.dev_comm();
  const bool grouped = phase.is(kMoeGrouped), aligned = phase.is(kMoeAligned);
  const u32 arrivals = num_arrivals(dev_comm, args);
  const Pieces split(coop, args, arrivals);
  const u32 pieces = phase.is(kMoeZeroCopy) ? 0 : split.count(),
            items = pieces + phase.is(kMoeCarries);
  phase.each_item(arrivals * items, [&](u32 item) {
    const u32 index = item / items, piece = item % items;
    const Arrival arrival(dev_comm, args, index);
    const u32 position = EBUF_RARELY(phase.is(kMoeHostSums)) ? word_at(args.handle.origins, index)
                                                             : arrival.position;
    if (!phase.is_below(position, dev_comm.moe_tokens)) return;
    const u64 record = phase.record_to(arrival.source, position);
    const auto row_of = [&](u32 k) {
      return grouped ? word_at(args.handle.rows, u64{index} * args.top_k + k) : index;
    };
    if (piece == pieces) {
      return coop.each(args.top_k, [&](u32 k) {
        const u32 row = row_of(k) & ~(1u << 31);
        const u64 at_weight = grouped ? row : u64{row} * args.top_k + k;
        word_at(record, k) = row < args.max_rows ? word_at(args.carried, at_weight) : 0;
      });
    }
    // The token's rows here, each with its weight. A repeated entry has the top bit set, and is
    // left out.
    const RowList list = collect(coop, grouped ? args.top_k : 1, [&](u32 k) {
      const u32 row = row_of(k);
      if (row >> 31 || !phase.is_below(row, args.max_rows)) return RowRef{};
      return RowRef{args.rows + u64{row} * args.hidden * sizeof(T),
                    args.weights ? word_at(args.weights, row) : float_bits(1.0f)};
    });
    const RowSum job = split.job(piece, record + args.row_offset);
    // One row without a weight is only copied.
    if (std::is_same_v<T, Sent> && list.count == 1 && !args.weights) {
      const RowRef to{job.output, 0};
      EBUF_UNROLL for (u32 i = 0; i < Pieces::kMaxValues * sizeof(T) / kPieceBytes; ++i) {
        const u32 begin = job.begin * sizeof(T) + i * kPieceBytes;
        copy_to_list(coop, {&to, 1}, begin, list[0].address + begin,
                     clip(begin, kPieceBytes, job.end * sizeof(T)), aligned, job.policy);
      }
      return;
    }
    sum_list<T, Sent>(coop, list, job, aligned);
  });
}

template <class T>
EBUF_FN void push(Coop coop, const MoeArgs& args, const MoePhase& phase) {
  phase.is(kMoeExact) ? push_sums<T, float>(coop, args, phase) : push_sums<T, T>(coop, args, phase);
  const auto last = [&] {
    // If the forwarders add up the sums, `moe_merge` ends the half.
    if (EBUF_RARELY(phase.is(kMoeHostSums))) return phase.sync_host();
    return phase.signal_filled([&](u32 peer) { return arrivals_from(args, peer); }) &&
           phase.close();
  };
  phase.finish(last, phase.is(kMoeHostSums));
}

template <class T>
EBUF_FN void moe_push(Coop coop, const MoeArgs& args) {
  const MoePhase phase(coop, args, MoePhase::kWorks);
  phase.ok ? push<T>(coop, args, phase) : phase.skip();
}

// Adds up the ranks' sums into the output, with items as in `push_sums`.
template <class T, class Sent>
EBUF_FN void add_sums(Coop coop, const MoeArgs& args, const MoePhase& phase) {
  const DevComm& dev_comm = phase.dev_comm();
  const Routing routing(dev_comm, args);
  const Pieces split(coop, args, args.num_tokens);
  const u32 pieces = split.count(), items = pieces + phase.is(kMoeCarries);
  const bool merged = EBUF_RARELY(phase.is(kMoeHostSums));
  const auto position = [&](u32 token, u32 peer) {
    const u32 found = routing.position(token, merged ? routing.records_bucket(peer) : peer);
    return found != kNowhere && phase.is_below(found, dev_comm.moe_tokens) ? found : kNowhere;
  };
  phase.each_item(args.num_tokens * items, [&](u32 item) {
    const u32 token = item / items, piece = item % items;
    if (piece == pieces) {
      return coop.each(args.top_k, [&](u32 k) {
        const u32 physical = routing.physical_expert(token, k),
                  owner = physical / args.experts_per_rank;
        const u32 peer = merged && physical != kNowhere ? routing.forwarder_for(owner) : owner;
        const u32 found = physical == kNowhere ? kNowhere : position(token, peer);
        word_at(args.carried, u64{token} * args.top_k + k) =
            found == kNowhere ? 0 : word_at(phase.record_from(peer, found), k);
      });
    }
    // The sums that came for the token, in rank order.
    const RowList list = collect(coop, dev_comm.num_ranks, [&](u32 peer) {
      const u32 found = position(token, peer);
      if (found == kNowhere) return RowRef{};
      if (!phase.is(kMoeZeroCopy))
        return RowRef{phase.record_from(peer, found) + args.row_offset, float_bits(1.0f)};
      const u32 row = word_at(args.handle.bases, peer) + found;
      if (!phase.is_below(row, phase.counts_from(peer).max_rows)) return RowRef{};
      return RowRef{peer_ptr(dev_comm, peer, args.heap_offset) + u64{row} * args.data_bytes,
                    float_bits(1.0f)};
    });
    const u64 offset = u64{token} * args.hidden * sizeof(T);
    RowSum job = split.job(piece, args.rows + offset);
    EBUF_UNROLL for (u32 b = 0; b < 2; ++b) job.biases[b] =
        args.biases[b] ? args.biases[b] + offset : 0;
    sum_list<Sent, T>(coop, list, job, phase.is(kMoeAligned));
  });
}

template <class T>
EBUF_FN void sum(Coop coop, const MoeArgs& args, const MoePhase& phase) {
  phase.is(kMoeExact) ? add_sums<T, float>(coop, args, phase) : add_sums<T, T>(coop, args, phase);
  // A zero-copy combine ends once no peer reads our tensor, and only if no peer failed while we
  // read its tensor.
  const auto release_tensors = [&] {
    return phase.await(kEmptied, phase.op.sequence + 1) && phase.no_peer_has_failed();
  };
  phase.finish(
      [&] {
        return phase.signal_emptied() && (!phase.is(kMoeZeroCopy) || release_tensors()) &&
               phase.close();
      },
      phase.is(kMoeZeroCopy));
}

template <class T>
EBUF_FN void moe_sum(Coop coop, const MoeArgs& args) {
  const MoePhase phase(coop, args, MoePhase::kWorks);
  phase.ok ? sum<T>(coop, args, phase) : phase.skip();
}

}  // namespace ebuf
