// Combine: a dispatch backwards. A rank sums its experts' rows for a token, in the order of the
// token's choices, and sends the sum to the position from which the token came. The source adds up
// the ranks' sums in rank order. In a direct combine it reads them from their symmetric tensors.
//
// A record has the weights that are carried back, and then the row.
#pragma once

#include "moe/routing.cuh"

namespace ebuf {

// How rows are cut for the teams. Where there are few, the pieces are short enough for all to work.
class Pieces {
 public:
  static constexpr u32 kMostValues = kPieceBytes / 2;

  EBUF_FN Pieces(Team team, const MoeArgs& args, u32 rows) : args_(args) {
    constexpr u32 kShortest = 8, kLongest = 11;
    static_assert(1 << kLongest == kMostValues);
    shift_ = kShortest;
    EBUF_UNROLL for (u32 shift = kShortest; shift < kLongest; ++shift) {
      shift_ += u64{rows} * ((args.hidden >> shift) + 2) > team.count();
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

// A direct combine that carries no weights has no records.
EBUF_FN bool has_records(const Stage& stage) {
  return !stage.is(kMoeZeroCopy) || stage.is(kMoeCarries);
}

EBUF_FN u32 arrivals_from(const MoeArgs& args, u32 source) {
  return word_at(args.handle.rank_offsets, source + 1) - word_at(args.handle.rank_offsets, source);
}

// One thread.
EBUF_FN bool check_handle(const MoeArgs& args, const Stage& stage) {
  const u32* handle_tags = at<const u32>(args.handle.handle_tags);
  const u32 routed = handle_tags[0], delivered = handle_tags[1];
  return stage.expect(routed == stage.handle_seal(0) && delivered == stage.handle_seal(1));
}

// A block: opens the send half. It waits for the slabs, and posts the heads.
EBUF_FN bool open_push(Team team, const MoeArgs& args, Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const bool free = stage.in_first_team([&] {
    const u64 emptied = stage.look_at_slabs();
    const u32 arrivals = num_arrivals(dev_comm, args);
    const u32 rows =
        stage.is(kMoeGrouped) ? word_at(args.handle.offsets, args.experts_per_rank) : arrivals;
    if (!team.one([&] { return check_handle(args, stage); })) return false;
    if (EBUF_RARELY(rows > args.max_rows)) {
      team.first([&] { fail_with(stage.scope, kFaultNoRoom, dev_comm.rank, rows, args.max_rows, 0); });
      return false;
    }
    if (!stage.await_slabs(emptied)) return false;
    u32 link_rows = dev_comm.tracing ? arrivals - arrivals_from(args, dev_comm.rank) : 0;
    if (EBUF_RARELY(stage.is(kMoeHostSums) && dev_comm.tracing)) {
      link_rows += num_client_tokens(dev_comm, args);
      for (u32 peer = 0; peer < dev_comm.num_ranks; ++peer)
        link_rows -= stage.is_afar(peer) ? arrivals_from(args, peer) : 0;
    }
    return stage.hand_over(arrivals, link_rows);
  });
  if (free) stage.post_heads(0);
  return free;
}

// A block: opens the receive half, which is to wait for the peers' sums.
EBUF_FN bool open_sum(const MoeArgs& args, Stage& stage) {
  const u64 calls = stage.scope.sequence + 1;
  const auto await_sums = [&] {
    // A slab is filled after its head is posted.
    const bool filled = has_records(stage) && stage.has_come(kFilled, calls);
    return (filled || stage.await_heads()) && stage.match_heads() &&
           (filled || !has_records(stage) || stage.await(kFilled, calls)) &&
           stage.hand_over(args.num_tokens, 0);
  };
  return stage.in_first_team_while([&] { return check_handle(args, stage); }, await_sums);
}

// Opens either half. It is one team.
EBUF_FN void moe_open_combine(Team team, const MoeArgs& args) {
  Stage stage(team, args, Stage::kOpens);
  if (stage.is(kMoeReceives)) {
    open_sum(args, stage);
  } else if (open_push(team, args, stage) && !has_records(stage)) {
    stage.close();
  }
}

// `Sent` is T, or f32 to spare the sums a rounding.
template <class T, class Sent>
EBUF_FN void push_sums(Team team, const MoeArgs& args, const Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const bool grouped = stage.is(kMoeGrouped), aligned = stage.is(kMoeAligned);
  const u32 arrivals = num_arrivals(dev_comm, args);
  const Pieces cut(team, args, arrivals);
  const u32 pieces = stage.is(kMoeZeroCopy) ? 0 : cut.count(),
            items = pieces + stage.is(kMoeCarries);
  stage.each_item(arrivals * items, [&](u32 item) {
    const u32 index = item / items, piece = item % items;
    const Arrival arrival(dev_comm, args, index);
    const u32 position = EBUF_RARELY(stage.is(kMoeHostSums)) ? word_at(args.handle.origins, index)
                                                             : arrival.position;
    if (!stage.is_below(position, dev_comm.moe_tokens)) return;
    const u64 record = stage.record_to(arrival.source, position);
    const auto row_of = [&](u32 k) {
      return grouped ? word_at(args.handle.rows, u64{index} * args.top_k + k) : index;
    };
    if (piece == pieces) {
      return team.each(args.top_k, [&](u32 k) {
        const u32 row = row_of(k) & ~(1u << 31);
        const u64 at_weight = grouped ? row : u64{row} * args.top_k + k;
        word_at(record, k) = row < args.max_rows ? word_at(args.carried, at_weight) : 0;
      });
    }
    const List list = collect(team, grouped ? args.top_k : 1, [&](u32 k) {
      const u32 row = row_of(k);
      if (row >> 31 || !stage.is_below(row, args.max_rows)) return Place{};
      return Place{args.rows + u64{row} * args.hidden * sizeof(T),
                   args.weights ? word_at(args.weights, row) : float_bits(1.0f)};
    });
    const RowSum job = cut.job(piece, record + args.row_offset);
    if (std::is_same_v<T, Sent> && list.count == 1 && !args.weights) {
      const Place to{job.output, 0};
      EBUF_UNROLL for (u32 i = 0; i < Pieces::kMostValues * sizeof(T) / kPieceBytes; ++i) {
        const u32 begin = job.begin * sizeof(T) + i * kPieceBytes;
        copy_to_list(team, {&to, 1}, begin, list[0].address + begin,
                     clip(begin, kPieceBytes, job.end * sizeof(T)), aligned, job.policy);
      }
      return;
    }
    sum_list<T, Sent>(team, list, job, aligned);
  });
}

template <class T>
EBUF_FN void push(Team team, const MoeArgs& args, const Stage& stage) {
  stage.is(kMoeExact) ? push_sums<T, float>(team, args, stage) : push_sums<T, T>(team, args, stage);
  const auto last = [&] {
    // `moe_merge` goes on from there.
    if (EBUF_RARELY(stage.is(kMoeHostSums))) return stage.meet_host();
    return stage.fill([&](u32 peer) { return arrivals_from(args, peer); }) && stage.close();
  };
  stage.finish(last, stage.is(kMoeHostSums));
}

template <class T>
EBUF_FN void moe_push(Team team, const MoeArgs& args) {
  const Stage stage(team, args, Stage::kWorks);
  stage.ok ? push<T>(team, args, stage) : stage.skip();
}

template <class T, class Sent>
EBUF_FN void add_sums(Team team, const MoeArgs& args, const Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const Routing routing(dev_comm, args);
  const Pieces cut(team, args, args.num_tokens);
  const u32 pieces = cut.count(), items = pieces + stage.is(kMoeCarries);
  const bool merged = EBUF_RARELY(stage.is(kMoeHostSums));
  const auto position = [&](u32 token, u32 peer) {
    const u32 found = routing.position(token, merged ? routing.records_bucket(peer) : peer);
    return found != kNowhere && stage.is_below(found, dev_comm.moe_tokens) ? found : kNowhere;
  };
  stage.each_item(args.num_tokens * items, [&](u32 item) {
    const u32 token = item / items, piece = item % items;
    if (piece == pieces) {
      return team.each(args.top_k, [&](u32 k) {
        const u32 slot = routing.slot(token, k), owner = slot / args.experts_per_rank;
        const u32 peer = merged && slot != kNowhere ? routing.agent_for(owner) : owner;
        const u32 found = slot == kNowhere ? kNowhere : position(token, peer);
        word_at(args.carried, u64{token} * args.top_k + k) =
            found == kNowhere ? 0 : word_at(stage.record_from(peer, found), k);
      });
    }
    const List list = collect(team, dev_comm.num_ranks, [&](u32 peer) {
      const u32 found = position(token, peer);
      if (found == kNowhere) return Place{};
      if (!stage.is(kMoeZeroCopy))
        return Place{stage.record_from(peer, found) + args.row_offset, float_bits(1.0f)};
      const u32 row = word_at(args.handle.bases, peer) + found;
      if (!stage.is_below(row, stage.head_from(peer).room)) return Place{};
      return Place{peer_ptr(dev_comm, peer, args.heap_offset) + u64{row} * args.data_bytes,
                   float_bits(1.0f)};
    });
    const u64 offset = u64{token} * args.hidden * sizeof(T);
    RowSum job = cut.job(piece, args.rows + offset);
    EBUF_UNROLL for (u32 b = 0; b < 2; ++b) job.biases[b] =
        args.biases[b] ? args.biases[b] + offset : 0;
    sum_list<Sent, T>(team, list, job, stage.is(kMoeAligned));
  });
}

template <class T>
EBUF_FN void sum(Team team, const MoeArgs& args, const Stage& stage) {
  stage.is(kMoeExact) ? add_sums<T, float>(team, args, stage) : add_sums<T, T>(team, args, stage);
  // A direct combine ends once no peer reads our tensor, and only if none gave up while we read
  // its.
  const auto let_go = [&] {
    return stage.await(kEmptied, stage.scope.sequence + 1) && stage.none_has_given_up();
  };
  stage.finish(
      [&] { return stage.empty() && (!stage.is(kMoeZeroCopy) || let_go()) && stage.close(); },
      stage.is(kMoeZeroCopy));
}

template <class T>
EBUF_FN void moe_sum(Team team, const MoeArgs& args) {
  const Stage stage(team, args, Stage::kWorks);
  stage.ok ? sum<T>(team, args, stage) : stage.skip();
}

}  // namespace ebuf
