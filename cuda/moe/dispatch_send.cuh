// The send half of a dispatch. A token goes once to each rank that has an expert of it.
//
// Its record in the slab has its choices, its scales and its row. In a direct dispatch the ranks
// exchange their counts first, and the row goes straight to its place in the peer's tensor: if
// grouped, to that of its first choice there, from which the peer copies it to the others.
#pragma once

#include "moe/routing.cuh"

namespace ebuf {

// A record begins with one of these for each k.
struct alignas(16) Choice {
  u32 slot;
  u32 position;  // among the source's tokens for that slot
  float weight;
  u32 token;
};
static_assert(sizeof(Choice) == kMoeChoiceBytes);

EBUF_FN u64 scale_address(const MoeArgs& args, u32 row, u32 column) {
  return args.scales + row * args.scale_row_stride + column * args.scale_column_stride;
}

EBUF_FN u32 load_scale(const MoeArgs& args, u64 address) {
  return args.scale_bytes == 4   ? *at<const u32>(address)
         : args.scale_bytes == 2 ? *at<const u16>(address)
                                 : *at<const u8>(address);
}

EBUF_FN void store_scale(const MoeArgs& args, u64 address, u32 value) {
  if (args.scale_bytes == 4) {
    *at<u32>(address) = value;
  } else if (args.scale_bytes == 2) {
    *at<u16>(address) = value;
  } else {
    *at<u8>(address) = value;
  }
}

// Numbers of a head, as indices of its words.
EBUF_FN u32 rank_word(u32 rank) { return offsetof(Head, to_rank) / 4 + rank; }
EBUF_FN u32 slot_word(u32 slot) { return kMoeHeadBytes / 4 + slot; }

// One thread, once all heads have come: adds up one number of them in rank order. It calls
// `f(source, sum)` with the sum before each source, and gives the total.
template <class F>
EBUF_FN u32 sum_heads(const Stage& stage, u32 word, F f) {
  constexpr u32 kBatch = 8;
  const u32 n = stage.dev_comm().num_ranks, most = stage.dev_comm().moe_tokens;
  u32 sum = 0;
  EBUF_LOOP for (u32 first = 0; first < n; first += kBatch) {
    u32 counts[kBatch];
    EBUF_UNROLL for (u32 k = 0; k < kBatch; ++k) {
      counts[k] = reinterpret_cast<const u32*>(&stage.head_from(lesser(first + k, n - 1)))[word];
    }
    EBUF_UNROLL for (u32 k = 0; k < kBatch; ++k) {
      if (first + k >= n) break;
      f(first + k, sum);
      sum += is_active(stage.dev_comm(), first + k) ? lesser(counts[k], most) : 0;
    }
  }
  return sum;
}

// The same, storing the sum before this rank.
EBUF_FN u32 sum_heads_to(const Stage& stage, u32 word, u32& before) {
  return sum_heads(stage, word, [&](u32 source, u32 sum) {
    if (source == stage.dev_comm().rank) before = sum;
  });
}

EBUF_FN u32 with_padding(const MoeArgs& args, u32 rows) {
  return (rows + args.alignment - 1) / args.alignment * args.alignment;
}

// A team: calls `f(expert, offset)` with where each of a rank's experts begins, and gives the end.
template <class F>
EBUF_FN u32 each_offset(Team team, const MoeArgs& args, u32 rank, F f) {
  const u32 local = args.experts_per_rank;
  return team.scan(
      local, [&](u32 expert) { return word_at(args.handle.padded, rank * local + expert); }, f);
}

// A block, in a direct dispatch: works out where our rows begin on each rank, and whether all fit.
EBUF_FN bool find_places(Team team, const MoeArgs& args, const Stage& stage) {
  const u32 n = stage.dev_comm().num_ranks, local = args.experts_per_rank;
  const auto check_room = [&](u32 peer, u32 rows) {
    const u32 room = stage.head_from(peer).room;
    if (EBUF_RARELY(rows > room)) fail_with(stage.scope, kFaultNoRoom, peer, rows, room, 0);
    return rows <= room;
  };
  if (!stage.is(kMoeGrouped)) {
    return all_in_block(team, n, [&](u32 peer) {
      return check_room(peer,
                        sum_heads_to(stage, rank_word(peer), word_at(args.handle.bases, peer)));
    });
  }
  each_in_block(team, n * local, [&](u32 slot) {
    const u32 rows = sum_heads_to(stage, slot_word(slot), word_at(args.handle.firsts, slot));
    word_at(args.handle.padded, slot) = with_padding(args, rows);
  });
  bool fits = true;
  EBUF_LOOP for (u32 peer = team.place(); peer < n; peer += team.block_teams()) {
    const u32 rows = each_offset(team, args, peer, [&](u32 expert, u32 offset) {
      word_at(args.handle.firsts, peer * local + expert) += offset;
    });
    fits &= team.one([&] { return check_room(peer, rows); });
  }
  return team.all_in_block(fits);
}

// A block: fills in the heads, except for what `post_heads` does.
EBUF_FN void write_heads(Team team, const MoeArgs& args, const Stage& stage) {
  const Routing routing(stage.dev_comm(), args);
  const u32 n = stage.dev_comm().num_ranks, local = args.experts_per_rank;
  if (routing.is_by_host()) {
    each_in_block(team, n, [&](u32 peer) {
      stage.head_to(peer).to_agent =
          stage.is_afar(peer) ? routing.total(routing.records_bucket(peer)) : 0;
    });
  }
  each_in_block(team, n + routing.num_slots(), [&](u32 bucket) {
    const u32 total = routing.total(bucket), slot = bucket - n;
    const bool to_all = bucket < n || (stage.is(kMoeZeroCopy) && stage.is(kMoeGrouped));
    const u32 first = to_all ? 0 : slot / local, end = to_all ? n : first + 1;
    EBUF_LOOP for (u32 peer = first; peer < end; ++peer) {
      reinterpret_cast<u32*>(
          &stage.head_to(peer))[bucket < n ? rank_word(bucket) : slot_word(slot)] = total;
    }
  });
}

// A block: opens the send half. It routes the tokens, waits for the slabs, and posts the heads.
EBUF_FN bool route(Team team, const MoeArgs& args, Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const Routing routing(dev_comm, args);
  const u32 n = dev_comm.num_ranks;
  u32* handle_tags = at<u32>(args.handle.handle_tags);
  const u64 emptied = stage.look_at_slabs();
  if (!stage.is(kMoeReplay)) {
    if (!stage.is(kMoeMarked)) stage.ok = routing.mark(team, stage.scope, 0, routing.num_words());
    routing.count(team);
  }

  const bool free = stage.in_first_team([&] {
    const bool routed = team.one([&] {
      if (!stage.is(kMoeReplay)) handle_tags[0] = stage.handle_seal(0);
      handle_tags[1] = 0;
      const u32 absent = routing.total(routing.absent_bucket());
      handle_tags[2] = absent;
      handle_tags[3] = stage.is(kMoeReplay) ? 0 : absent;
      // The host has checked this, but a graph may date from before the slabs shrank.
      const bool fits = args.num_tokens <= dev_comm.moe_tokens;
      if (EBUF_RARELY(!fits))
        fail_with(stage.scope, kFaultTooManyTokens, dev_comm.rank, args.num_tokens,
                  dev_comm.moe_tokens, 0);
      return fits && stage.expect(handle_tags[0] == stage.handle_seal(0));
    });
    return routed && stage.await_slabs(emptied);
  });
  if (!free) return false;
  const bool direct = stage.is(kMoeZeroCopy);
  if (!direct) admit_next_kernel();
  if (stage.leads()) write_heads(team, args, stage);
  stage.post_heads(4 * n * args.experts_per_rank);
  if (direct) {
    if (!stage.in_first_team([&] {
          return stage.await_heads() && stage.match_heads() && stage.none_has_given_up();
        }) ||
        !find_places(team, args, stage))
      return false;
  }
  if (team.place() != 0) return true;
  u32 rows = 0;
  for (u32 peer = 0; dev_comm.tracing && peer < n; ++peer)
    rows += routing.total(routing.records_bucket(peer));
  return stage.hand_over(rows, rows - routing.total(dev_comm.rank));
}

EBUF_FN void prefetch_ids(const MoeArgs& args) {
  prefetch_in_block(args.ids, args.num_tokens * args.top_k * args.id_bytes);
}

// After a fault here, the next kernel finds that the rank has failed.
EBUF_FN void moe_route(Team team, const MoeArgs& args) {
  if (!(args.mode & (kMoeMarked | kMoeReplay))) prefetch_ids(args);
  Stage stage(team, args, Stage::kOpens);
  if (stage.ok) route(team, args, stage);
}

// In a direct and grouped dispatch: the row of a token's first choice on a rank.
EBUF_FN u32 first_row(const Routing& routing, const MoeArgs& args, u32 token, u32 peer) {
  u32 found = kNowhere;
  for (u32 k = args.top_k; k-- > 0;) {
    const u32 slot = routing.slot(token, k);
    if (slot != kNowhere && slot - peer * args.experts_per_rank < args.experts_per_rank)
      found = slot;
  }
  if (found == kNowhere) return kNowhere;
  return word_at(args.handle.firsts, found) + routing.position(token, routing.slot_bucket(found));
}

// An item is a piece of a token's row, or what else goes in its records.
template <bool kQuantize>
EBUF_FN void scatter(Team team, const MoeArgs& args, const Stage& stage) {
  const DevComm& dev_comm = stage.dev_comm();
  const Routing routing(dev_comm, args);
  const u32 row_bytes = kQuantize ? 2 * args.data_bytes : args.data_bytes;
  const u32 pieces = (row_bytes + kPieceBytes - 1) / kPieceBytes;
  const u32 scales_at = args.top_k * sizeof(Choice);

  stage.each_item(args.num_tokens * (pieces + 1), [&](u32 item) {
    const u32 token = item / (pieces + 1), piece = item % (pieces + 1);
    // Each place has the row's address, and the scales'.
    const List list = collect(team, dev_comm.num_ranks, [&](u32 step) {
      const u32 peer = staggered(dev_comm, step),
                position = routing.position(token, routing.records_bucket(peer));
      if (position == kNowhere || !stage.is_below(position, dev_comm.moe_tokens)) return Place{};
      const u64 record = stage.record_to(peer, position);
      if (!stage.is(kMoeZeroCopy)) return Place{record + args.row_offset, record + scales_at};
      const u32 row = stage.is(kMoeGrouped) ? first_row(routing, args, token, peer)
                                            : word_at(args.handle.bases, peer) + position;
      if (!stage.is_below(row, stage.head_from(peer).room)) return Place{};
      return Place{peer_ptr(dev_comm, peer, args.heap_offset) + u64{row} * args.data_bytes,
                   record + scales_at};
    });
    const u64 row = args.rows + u64{token} * row_bytes;
    const u32 begin = piece * kPieceBytes, bytes = clip(begin, kPieceBytes, row_bytes);
    if (piece < pieces) {
      if (kQuantize)
        return quantize_to_list(team, list, begin / 2, bytes / 2, row, stage.is(kMoePowerOfTwo));
      return copy_to_list(team, list, begin, row + begin, bytes, stage.is(kMoeAligned),
                          row_policy(args));
    }
    team.each(args.top_k, [&](u32 k) {
      const u32 slot = routing.slot(token, k);
      const Choice choice{
          slot, slot == kNowhere ? 0 : routing.position(token, routing.slot_bucket(slot)),
          args.weights ? at<const float>(args.weights)[u64{token} * args.top_k + k] : 0.0f, token};
      for (u32 i = 0; i < list.count; ++i) at<Choice>(list[i].extra - scales_at)[k] = choice;
      if (!args.kept_ids) return;
      const u32 index = token * args.top_k + k;
      if (args.id_bytes == 8) {
        at<int64_t>(args.kept_ids)[index] = routing.id_of(index);
      } else {
        word_at(args.kept_ids, index) = routing.id_of(index);
      }
    });
    team.each(routing.is_by_host() ? dev_comm.num_ranks : 0, [&](u32 peer) {
      const u32 position = stage.is_afar(peer) ? routing.position(token, peer) : kNowhere;
      if (position == kNowhere || !stage.is_below(position, dev_comm.moe_tokens)) return;
      word_at(stage.index_to(peer), position) =
          routing.position(token, routing.records_bucket(routing.agent_for(peer)));
    });
    team.each(kQuantize ? 0 : args.num_scales, [&](u32 column) {
      const u32 value = load_scale(args, scale_address(args, token, column));
      for (u32 i = 0; i < list.count; ++i)
        store_scale(args, list[i].extra + column * args.scale_bytes, value);
    });
  });

  stage.finish([&] {
    const auto tokens = [&](u32 peer) { return routing.total(peer); };
    const auto records = [&](u32 peer) { return routing.total(routing.records_bucket(peer)); };
    return (!routing.is_by_host() || stage.send_indices(tokens)) && stage.fill(records) &&
           stage.close();
  });
}

template <bool kQuantize>
EBUF_FN void moe_scatter(Team team, const MoeArgs& args) {
  const Stage stage(team, args, Stage::kWorks);
  stage.ok ? scatter<kQuantize>(team, args, stage) : stage.skip();
}

}  // namespace ebuf
