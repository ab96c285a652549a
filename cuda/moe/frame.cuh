// The frame of every MoE kernel.
#pragma once

#include "moe/loops.cuh"
#include "prims/rows.h"
#include "runtime/poison.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// A call that was planned by host goes rank by rank while the hosts are not as planned.
EBUF_FN bool has_mode(const DevComm& dev_comm, const MoeArgs& args, u32 bit) {
  return args.mode & bit &&
         (!(bit & (kMoeHierarchical | kMoeHostSums)) || dev_comm.moe_hierarchical);
}

// The rows of a small batch leave the L2 cache first, which spares what its short kernels look up.
// A large batch is a few percent slower that way.
EBUF_FN u64 row_policy(const MoeArgs& args) {
  return cache_policy(u64{args.num_tokens} * args.data_bytes <= 4 << 20);
}

// A team: ends a half that has failed or is skipped. A dispatch leaves counts of 0, so that the
// kernels behind it stay in bounds.
EBUF_COLD void abandon_half(Team team, const DevComm* dev_comm, const MoeArgs* call) {
  const MoeArgs& args = *call;
  const auto poison_words = [&](u64 words, u64 count) {
    poison(team, words, words ? 4 * count : 0);
  };
  const auto zero_words = [&](u64 words, u64 count) {
    fill(team, words, words ? 4 * count : 0, 0);
  };
  if (args.mode & kMoeReceives) {
    await_drained(team, *dev_comm);
    if (static_cast<u8>(args.header[0]) == kOpCombine) {
      poison(team, args.rows, u64{args.num_tokens} * args.hidden * args.element_bytes);
      poison_words(args.carried, u64{args.num_tokens} * args.top_k);
    } else {
      poison(team, args.rows, u64{args.max_rows} * args.data_bytes);
      poison(team, args.ids, args.num_ids * args.id_bytes);
      poison(team, args.scales,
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
  poison(team, args.kept_ids,
         args.kept_ids ? u64{args.num_tokens} * args.top_k * args.id_bytes : 0);
  end_failed_call(team, *dev_comm, args.ticket);
}

// One of a half's kernels.
class MoeFrame {
 public:
  enum Role { kOpens, kWorks, kOpensAndWorks };
  Scope scope;
  bool ok;  // this call is inside its channel, and the rank has not failed

  // The whole block calls this.
  EBUF_FN MoeFrame(Team team, const MoeArgs& args, Role role)
      : scope{at<const DevComm>(args.dev_comm), 0, static_cast<u8>(args.header[0]),
              Patience::kTimeout},
        team_(team),
        args_(args),
        role_(role) {
    scope.dev_comm = &enter_block(args.dev_comm, entry_, [&] {
      Entry entry{kNone, 0, false};
      team.first([&] { entry = role == kWorks ? find_open() : open(); });
      return entry;
    });
    ok = entry_.halves < kTurnedBack;
    scope.sequence = entry_.halves / 2;
    if (!leads() || !ok || team.place() != 0) return;
    team.first([&] { recorder().begin(args.ticket, entry_.halves, entry_.began, what(), 0); });
  }

  EBUF_FN const DevComm& dev_comm() const { return *scope.dev_comm; }
  EBUF_FN const MoeArgs& args() const { return args_; }
  EBUF_FN bool is_small() const { return role_ == kOpensAndWorks; }
  // This block was the first through the gate. It does what an opening must do only once.
  EBUF_FN bool leads() const { return role_ == kOpens || (role_ != kWorks && entry_.is_first); }
  EBUF_FN bool is(u32 bit) const { return has_mode(dev_comm(), args_, bit); }
  // A handle is good for one epoch. A seal is never 0.
  EBUF_FN u32 handle_seal(u32 which) const {
    return args_.handle_tags[which] + 2 * dev_comm().epoch;
  }
  EBUF_FN bool is_between_halves() const { return entry_.halves % 2; }
  EBUF_FN Recorder recorder() const {
    return is(kMoePeek) ? Recorder() : Recorder(dev_comm(), args_.ticket, entry_.halves);
  }

  // These check what came from a handle or a peer.
  EBUF_FN bool expect(bool holds) const {
    if (EBUF_RARELY(!holds)) fail(scope, kFaultBadHandle, dev_comm().rank);
    return holds;
  }
  EBUF_FN bool is_below(u32 value, u32 limit) const { return expect(value < limit); }

  // The whole block calls this; `f` is for a team. It keeps `ok` up to date for all.
  template <class F>
  EBUF_FN bool in_first_team(F f) {
    ok = team_.all_in_block(ok && (team_.place() != 0 || f()));
    return ok;
  }

  // The same with `check()` on one thread of the last team meanwhile, or first if there is one
  // team.
  template <class Check, class F>
  EBUF_FN bool in_first_team_while(Check check, F f) {
    const bool checked = !ok || !is_last_in_block(team_) || team_.one(check);
    ok = team_.all_in_block(ok && checked && (team_.place() != 0 || f()));
    return ok;
  }

  // A team: ends the opening. The record gets the rows that this half moves, and those that cross a
  // link.
  EBUF_FN bool hand_over(u32 rows, u32 link_rows) const {
    admit_next_kernel();
    team_.first([&] {
      if (!leads()) return;
      recorder().describe(what(), moe_record_size(rows, link_rows));
      recorder().ready();
    });
    return true;
  }

  // All teams: shares out `count` items of work.
  template <class F>
  EBUF_FN void each_item(u32 count, F f) const {
    EBUF_LOOP for (u32 item = team_.index(); item < count;) {
      f(item);
      if (count <= team_.count()) break;
      item = team_.count() + team_.one([&] { return add_flag(&channel().taken, 1); });
    }
  }

  // The whole block calls this when its work is done. Once all blocks have, one team runs `last()`,
  // which is false on a fault. What that team signals needs no fence: a sender's writes have been
  // released, and a receiver's loads have returned, since their values were stored.
  template <class F>
  EBUF_FN void finish(F last, bool waits_next = false) const {
    team_.all_in_block(true);
    if (team_.place() != 0) return;
    if (!waits_next) admit_next_kernel();
    const Exit exit = count_out(team_, args_.ticket, !is(kMoeReceives));
    if (!exit.is_last) return;
    u64 failed = 0;
    team_.first([&] { failed = load_flag(&local_of(dev_comm()).failed); });
    // The counter has carried all blocks' writes to the first thread, and this takes them on.
    if (!is(kMoeReceives)) release_next_flags();
    const bool is_sound = !exit.has_failed && !team_.one([&] { return failed; });
    if (EBUF_RARELY(!is_sound || !last())) abandon_half(team_, &dev_comm(), &args_);
  }

  // In place of the work, unless `ok`. If the call holds the gate, other blocks may be at work.
  EBUF_FN void skip() const {
    if (team_.place() != 0) return;
    if (entry_.halves == kNone || count_out(team_, args_.ticket, true, true).is_last)
      abandon_half(team_, &dev_comm(), &args_);
  }

  // A team: ends the half. A look at the counts is none.
  EBUF_FN bool close() const {
    admit_next_kernel();
    team_.first([&] {
      const u64 done = entry_.halves + !is(kMoePeek);
      recorder().end(team_);
      store_flag(&channel().taken, 0);
      leave(dev_comm(), args_.ticket, done, seq_tag(done));
    });
    return true;
  }

 protected:
  // In place of a count: the rank has failed. The call holds the gate, or with kNone not.
  static constexpr u64 kTurnedBack = kNone - 1;

  struct Entry {
    u64 halves;  // completed on this lane
    u64 began;
    bool is_first;
  };

  EBUF_FN ChannelState& channel() const { return channel_of(args_.ticket); }
  EBUF_FN u32 what() const {
    return args_.data_bytes | (scope.operation == kOpCombine ? kMoeRecordOfCombine : 0);
  }
  EBUF_FN u64 token() const { return args_.ticket.token << 8; }
  // Where every block opens the half, the gate counts them above its seal, and adds up their
  // tokens.
  EBUF_FN u64 block_ticket() const { return u64{launch_token(args_.ticket)} << 24 | 1 << 8; }

  EBUF_FN Entry open() const {
    if (!await_turn(scope, args_.ticket)) return {kNone, 0, false};
    const u64 began = stamp(dev_comm());
    const u64 lock_addend = role_ == kOpens ? token() : block_ticket();
    const Knock knock(args_.dev_comm, args_.ticket, lock_addend);
    const u32 blocks_before = role_ == kOpens ? 0 : static_cast<u16>(knock.lock >> 8);
    const bool alone = knock.lock == seq_tag(knock.sequence) + blocks_before * lock_addend;
    const bool in_order = is(kMoePeek) || knock.sequence % 2 == is(kMoeReceives);
    if (!EBUF_RARELY(!alone || !in_order))
      return {knock.failed ? kTurnedBack : knock.sequence, began, blocks_before == 0};
    const Scope caller{scope.dev_comm, knock.sequence / 2, scope.operation, scope.patience};
    fail(caller, alone ? kFaultOutOfOrder : kFaultConcurrent, dev_comm().rank);
    return {kNone, 0, false};
  }

  EBUF_FN Entry find_open() const {
    u64 lock, sequence;
    load_flags(&channel().lock, lock, sequence);
    const bool failed = load_flag(&local_at(args_.dev_comm).failed);
    return {lock != (token() | seq_tag(sequence)) ? kNone : failed ? kTurnedBack : sequence, 0, false};
  }

  Team team_;
  const MoeArgs& args_;
  Role role_;
  Entry entry_;
};

}  // namespace ebuf
