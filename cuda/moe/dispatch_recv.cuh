// The receive half of a dispatch. It orders the tokens by source rank and token, in a row each or
// in a row for each of their experts here.
#pragma once

#include "moe/dispatch_send.cuh"

namespace ebuf {

// A block: opens the receive half. It turns the heads into offsets, in the handle and in the
// caller's tensors, and waits for the rows.
EBUF_FN bool plan(Team team, const MoeArgs& args, Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const MoeHandle& handle = args.handle;
  const u32 n = dev_comm.num_ranks, local = args.experts_per_rank;
  const bool peek = stage.is(kMoePeek);
  // The receive half has left the counts there.
  if (stage.ok && peek && word_at(handle.handle_tags, 1) == stage.handle_seal(1))
    return stage.in_first_team([&] { return stage.close(); });
  const auto check_handle = [&] {
    const u32 seal = word_at(handle.handle_tags, 0), absent = word_at(handle.handle_tags, 3);
    if (!stage.expect(stage.is_between_halves() && seal == stage.handle_seal(0))) return false;
    // A caller who asks for the count of such tokens has chosen to go on without those experts.
    if (!EBUF_RARELY(absent && !args.absent && !peek)) return true;
    fail_on_absent_expert(stage.scope, &stage.args());
    return false;
  };
  // A slab is filled after its head is posted.
  bool filled = false;
  const bool posted = stage.in_first_team_while(check_handle, [&] {
    filled = stage.has_come(kFilled, stage.scope.sequence + 1);
    return filled || stage.await_heads();
  });

  // Otherwise the rows are on their way meanwhile.
  if (posted) {
    const u32 first_slot = dev_comm.rank * local;
    const auto add_up = [&](u32 i) {
      const bool is_expert = i < local, is_ours = i == local + n;
      const u32 word =
          is_expert ? slot_word(first_slot + i) : rank_word(is_ours ? dev_comm.rank : i - local);
      const u64 sums = is_expert ? handle.starts + 4 * i : handle.rank_offsets;
      const u32 total = sum_heads(stage, word, [&](u32 source, u32 sum) {
        if (is_expert || is_ours) word_at(sums, source * (is_expert ? local : 1)) = sum;
        if (!is_expert && !is_ours && source == dev_comm.rank)
          word_at(handle.bases, i - local) = sum;
      });
      if (is_ours) word_at(handle.rank_offsets, n) = total;
      if (!is_expert) return true;
      word_at(handle.counts, i) = total;
      word_at(handle.padded, first_slot + i) = with_padding(args, total);
      return true;
    };
    stage.ok =
        all_in_block(team, local + n + 1, add_up, !is_last_in_block(team) || stage.match_heads());
    if (EBUF_RARELY(stage.is(kMoeHierarchical))) {
      each_in_block(team, 1, [&](u32) {
        word_at(handle.forwarded_offsets, n) = sum_heads(
            stage, offsetof(Head, to_agent) / 4,
            [&](u32 source, u32 sum) { word_at(handle.forwarded_offsets, source) = sum; });
      });
    }
    stage.in_first_team([&] {
      const u32 padded = each_offset(team, args, dev_comm.rank, [&](u32 expert, u32 offset) {
        word_at(handle.offsets, expert) = offset;
      });
      team.first([&] { word_at(handle.offsets, local) = padded; });
      const u32 rows = stage.is(kMoeGrouped) ? padded : word_at(handle.rank_offsets, n);
      if (peek) return stage.close();
      // A graph's handle may date from before the slabs grew.
      if (EBUF_RARELY(word_at(handle.rank_offsets, n) > args.max_arrivals ||
                      (stage.is(kMoeHierarchical) &&
                       word_at(handle.forwarded_offsets, n) > args.max_forwarded))) {
        team.first([&] { fail(stage.scope, kFaultStale, dev_comm.rank); });
        return false;
      }
      if (EBUF_RARELY(rows > args.max_rows)) {
        team.first(
            [&] { fail_with(stage.scope, kFaultNoRoom, dev_comm.rank, rows, args.max_rows, 0); });
        return false;
      }
      if (!filled && !stage.await(kFilled, stage.scope.sequence + 1)) return false;
      if (EBUF_RARELY(stage.is(kMoeHierarchical)) && !stage.await_agents()) return false;
      if (stage.leads()) team.first([&] { word_at(handle.handle_tags, 1) = stage.handle_seal(1); });
      return stage.hand_over(rows, 0);
    });
  }

  if (!stage.ok || !stage.leads() || !is_last_in_block(team)) return stage.ok;
  const auto publish = [&](u64 to, u64 from, u32 i) {
    if (to) word_at(to, i) = word_at(from, i);
  };
  team.each((local > n ? local : n) + 1, [&](u32 i) {
    if (i == 0) publish(args.absent, handle.handle_tags + 8, 0);
    if (i <= n) publish(args.rank_offsets, handle.rank_offsets, i);
    if (i <= local) publish(args.offsets, handle.offsets, i);
    if (i >= local) return;
    publish(args.counts, handle.counts, i);
    if (args.ends) word_at(args.ends, i) = word_at(handle.offsets, i) + word_at(handle.counts, i);
    if (!args.load) return;
    if (stage.is(kMoeWideLoad)) {
      at<u64>(args.load)[i] += word_at(handle.counts, i);
    } else {
      word_at(args.load, i) += word_at(handle.counts, i);
    }
  });
  return true;
}

EBUF_FN void moe_plan(Team team, const MoeArgs& args) {
  Stage stage(team, args, Stage::kOpens);
  plan(team, args, stage);
}

class Gatherer {
 public:
  EBUF_FN Gatherer(Team team, const MoeArgs& args, const Stage& stage)
      : team_(team), args_(args), stage_(stage), labellers_(team.count()) {}

  EBUF_FN void run() {
    const u32 arrivals = num_arrivals(dev_comm(), args_);
    const u32 pieces = stage_.is(kMoeZeroCopy) && !grouped()
                           ? 0
                           : (args_.data_bytes + kPieceBytes - 1) / kPieceBytes;
    // In a small batch the teams without rows label them meanwhile.
    const u32 items = arrivals * pieces, teams = team_.count();
    if (stage_.is_small()) labellers_ = items <= teams / 2 ? teams - items : (teams + 3) / 4;
    if (labeller() < labellers_) label_rows(arrivals);
    stage_.each_item(items, [&](u32 item) { place_piece(item / pieces, item % pieces); });
    stage_.finish([&] { return stage_.empty() && stage_.close(); });
  }

 private:
  EBUF_FN const DevComm& dev_comm() const { return stage_.dev_comm(); }
  EBUF_FN bool grouped() const { return stage_.is(kMoeGrouped); }

  // They are the last teams.
  EBUF_FN u32 labeller() const { return team_.count() - 1 - team_.index(); }
  template <class F>
  EBUF_FN void each_label(u64 n, F f) const {
    each_in_teams(team_, labeller(), labellers_, n, f);
  }

  // Writes all outputs but the rows.
  EBUF_FN void label_rows(u32 arrivals) const {
    each_label(u64{arrivals} * args_.top_k,
               [&](u32 i) { place_choice(i / args_.top_k, i % args_.top_k); });
    if (!grouped() && args_.num_scales) place_token_scales(arrivals);
    clear_ids(grouped() ? word_at(args_.handle.offsets, args_.experts_per_rank)
                        : u64{arrivals} * args_.top_k);
    if (grouped() && args_.alignment > 1) pad();
    if (EBUF_RARELY(stage_.is(kMoeHostSums))) note_the_way_back(arrivals);
  }

  // A token's record, or 0.
  EBUF_FN u64 record_of(const Arrival& arrival) const {
    if (!stage_.is_below(arrival.position, dev_comm().moe_tokens)) return 0;
    if (!EBUF_RARELY(stage_.is(kMoeHierarchical) && stage_.is_afar(arrival.source)))
      return stage_.record_from(arrival.source, arrival.position);
    const u32 origin = word_at(stage_.index_from(arrival.source), arrival.position);
    return stage_.is_below(origin, dev_comm().moe_tokens)
               ? stage_.record_at_agent(arrival.source, origin)
               : 0;
  }

  // For combine: where each token is at its agent, and as an agent, which ranks have each.
  EBUF_FN void note_the_way_back(u32 arrivals) const {
    each_label(arrivals, [&](u32 index) {
      const Arrival arrival(dev_comm(), args_, index);
      if (!stage_.is_below(arrival.position, dev_comm().moe_tokens)) return;
      word_at(args_.handle.origins, index) =
          stage_.is_afar(arrival.source)
              ? word_at(stage_.index_from(arrival.source), arrival.position)
              : arrival.position;
    });
    each_label(u64{num_client_tokens(dev_comm(), args_)} * args_.top_k, [&](u32 i) {
      const Arrival token(dev_comm(), args_.handle.forwarded_offsets, i / args_.top_k);
      if (!stage_.is_below(token.position, dev_comm().moe_tokens)) return;
      const u32 slot =
          at<const Choice>(stage_.record_from(token.source, token.position))[i % args_.top_k].slot;
      word_at(args_.handle.owners, i) = slot == kNowhere ? kNowhere : slot / args_.experts_per_rank;
    });
  }

  // A slot's expert on this rank, or kNowhere.
  EBUF_FN u32 expert_of(u32 slot) const {
    const u32 expert = slot - dev_comm().rank * args_.experts_per_rank;
    return expert < args_.experts_per_rank && slot != kNowhere ? expert : kNowhere;
  }

  // In the grouped layout: a choice's row, or kNowhere.
  EBUF_FN u32 row_of(const Arrival& arrival, const Choice& choice) const {
    const u32 expert = expert_of(choice.slot);
    if (expert == kNowhere) return kNowhere;
    const u32 row = word_at(args_.handle.offsets, expert) + choice.position +
                    word_at(args_.handle.starts, arrival.source * args_.experts_per_rank + expert);
    return stage_.is_below(row, args_.max_rows) ? row : kNowhere;
  }

  EBUF_FN static bool is_repeat(const Choice* choices, u32 k) {
    bool repeat = false;
    for (u32 earlier = 0; earlier < k; ++earlier)
      repeat |= choices[earlier].slot == choices[k].slot;
    return repeat;
  }

  EBUF_FN void label(u64 index, u32 expert, float weight) const {
    if (args_.weights) at<float>(args_.weights)[index] = weight;
    set_id(index, expert);
  }

  EBUF_FN void set_id(u64 index, u32 expert) const {
    if (!args_.ids) return;
    if (args_.id_bytes == 8) {
      at<int64_t>(args_.ids)[index] = static_cast<int32_t>(expert);
    } else {
      word_at(args_.ids, index) = expert;
    }
  }

  EBUF_FN void set_source(u32 row, u32 source) const {
    if (args_.sources) word_at(args_.sources, row) = source;
  }

  EBUF_FN void clear_ids(u64 first) const {
    each_label(clip(first, kNone, args_.num_ids), [&](u64 i) { set_id(first + i, kNowhere); });
  }

  EBUF_FN void place_choice(u32 index, u32 k) const {
    const Arrival arrival(dev_comm(), args_, index);
    const Choice* choices = at<const Choice>(record_of(arrival));
    if (!choices) return;
    const Choice choice = choices[k];
    const u32 expert = expert_of(choice.slot),
              source = arrival.source * dev_comm().moe_tokens + choice.token;
    if (!grouped()) {
      if (!stage_.is_below(index, args_.max_rows)) return;
      label(u64{index} * args_.top_k + k, expert, expert == kNowhere ? 0.0f : choice.weight);
      if (k == 0) set_source(index, source);
      return;
    }
    // For combine, a repeat's row has its top bit set.
    const u32 row = row_of(arrival, choice);
    const bool repeat = row != kNowhere && is_repeat(choices, k);
    word_at(args_.handle.rows, u64{index} * args_.top_k + k) = row | u32{repeat} << 31;
    if (row == kNowhere || repeat) return;
    float weight = choice.weight;
    for (u32 later = k + 1; later < args_.top_k; ++later) {
      if (choices[later].slot == choice.slot) weight += choices[later].weight;
    }
    label(row, expert, weight);
    set_source(row, source);
  }

  EBUF_FN u32 scale_in(u64 record, u32 column) const {
    return load_scale(args_, record + args_.top_k * sizeof(Choice) + column * args_.scale_bytes);
  }

  // A thread takes several scales of a token, so that their loads are in flight together.
  EBUF_FN void place_token_scales(u32 arrivals) const {
    constexpr u32 kBatch = 8;
    const u32 threads = (args_.num_scales + kBatch - 1) / kBatch;
    each_label(u64{lesser(arrivals, args_.max_rows)} * threads, [&](u64 i) {
      const u32 index = i / threads, first = i - u64{index} * threads;
      const u64 record = record_of(Arrival(dev_comm(), args_, index));
      if (!record) return;
      const auto column = [&](u32 k) { return lesser(first + k * threads, args_.num_scales - 1); };
      u32 values[kBatch];
      EBUF_UNROLL for (u32 k = 0; k < kBatch; ++k) values[k] = scale_in(record, column(k));
      EBUF_UNROLL for (u32 k = 0; k < kBatch; ++k) {
        if (first + k * threads < args_.num_scales)
          store_scale(args_, scale_address(args_, index, column(k)), values[k]);
      }
    });
  }

  EBUF_FN void place_piece(u32 index, u32 piece) const {
    const Arrival arrival(dev_comm(), args_, index);
    const u64 record = record_of(arrival);
    const Choice* choices = at<const Choice>(record);
    // Each place has a row's address, and its number.
    const List list = collect(
        team_,
        !record     ? 0
        : grouped() ? args_.top_k
                    : 1,
        [&](u32 k) {
          const u32 row = !grouped()              ? index
                          : is_repeat(choices, k) ? kNowhere
                                                  : row_of(arrival, choices[k]);
          return row < args_.max_rows ? Place{args_.rows + u64{row} * args_.data_bytes, row} : Place{};
        });
    const u32 begin = piece * kPieceBytes;
    // In a direct dispatch the source has written the first row.
    const bool placed = stage_.is(kMoeZeroCopy) && list.count;
    const u64 from = placed ? list[0].address : record + args_.row_offset;
    copy_to_list(team_, list.without_first(placed), begin, from + begin,
                 clip(begin, kPieceBytes, args_.data_bytes), stage_.is(kMoeAligned),
                 row_policy(args_));
    team_.each(grouped() && piece == 0 && list.count ? args_.num_scales : 0, [&](u32 column) {
      const u32 value = scale_in(record, column);
      for (u32 i = 0; i < list.count; ++i)
        store_scale(args_, scale_address(args_, list[i].extra, column), value);
    });
  }

  // The rows between one expert's last and the next one's first.
  EBUF_FN void pad() const {
    const u32 most = args_.alignment - 1, count = args_.experts_per_rank * most;
    const auto padding_row = [&](u32 i) {
      const u32 expert = i / most;
      const u32 row =
          word_at(args_.handle.offsets, expert) + word_at(args_.handle.counts, expert) + i % most;
      return row < lesser(word_at(args_.handle.offsets, expert + 1), args_.max_rows) ? row : kNowhere;
    };
    each_label(count, [&](u32 i) {
      const u32 row = padding_row(i);
      if (row == kNowhere) return;
      label(row, kNowhere, 0.0f);
      set_source(row, kNowhere);
    });
    if (!stage_.is(kMoeZeroPadding)) return;
    EBUF_LOOP for (u32 i = labeller(); i < count; i += labellers_) {
      const u32 row = padding_row(i);
      if (row == kNowhere) continue;
      const u64 address = args_.rows + u64{row} * args_.data_bytes;
      if (stage_.is(kMoeAligned)) {
        team_.each(args_.data_bytes / 16, [&](u32 j) { store_vector(address + 16 * j, Vector{}); });
      } else {
        team_.each(args_.data_bytes, [&](u32 j) { at<u8>(address)[j] = 0; });
      }
      team_.each(args_.num_scales,
                 [&](u32 column) { store_scale(args_, scale_address(args_, row, column), 0); });
    }
  }

  Team team_;
  const MoeArgs& args_;
  const Stage& stage_;
  u32 labellers_;
};

EBUF_FN void moe_gather(Team team, const MoeArgs& args) {
  const Stage stage(team, args, Stage::kWorks);
  stage.ok ? Gatherer(team, args, stage).run() : stage.skip();
}

}  // namespace ebuf
