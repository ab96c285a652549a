// The frame of dispatch and combine.
//
// Each batch has a lane for either, or one for both, and each lane a slab in every part of the MoE
// region: a head, and then a record for each token. A call has a send half and a receive half,
// which take turns on the lane's channel. A half is two kernels. One block opens it and does all
// the waiting; then the whole SM budget moves the rows, and its last team closes it. For a small
// batch a half can be one kernel instead: see `small.cuh`.
//
// Three signals count a lane's calls: the head is `posted`, the records are `filled`, and the
// reader has `emptied` the slab. Nothing that a kernel reads from a handle or a slab is trusted.
//
// By host, a dispatch sends a token's record to another host once, to the source's agent there.
// Each rank of that host gets only an index into those records, and reads them where they landed.
// So the agent's kernels play no part, and nobody waits for them.
//
// An inactive rank gets no token and sends none. Its slabs in the table are this rank's own.
#pragma once

#include "prims/rows.h"
#include "runtime/poison.cuh"
#include "runtime/record.cuh"

namespace ebuf {

// What a sender tells each rank first. The tokens for each slot follow it: for all slots if that
// rank needs them to place rows, and else for its own.
struct Head {
  Header header;
  u32 room;  // rows in the sender's symmetric tensor
  u32 to_rank[kMaxRanks];
  u32 to_agent;  // by host: the records that this very rank gets
};
static_assert(sizeof(Head) <= kMoeHeadBytes);

// The whole block calls these two. They end in a barrier, to which each thread brings `ok`.
template <class F>
EBUF_FN bool all_in_block(Team team, u32 n, F f, bool ok = true) {
  const u32 threads = team.block_teams() * kTeamThreads;
  team.each(kTeamThreads, [&](u32 thread) {
    EBUF_LOOP for (u32 i = team.place() * kTeamThreads + thread; i < n; i += threads) ok &= f(i);
  });
  return team.all_in_block(ok);
}

template <class F>
EBUF_FN void each_in_block(Team team, u32 n, F f) {
  all_in_block(team, n, [&](u32 i) { return f(i), true; });
}

// Spreads `f` over the threads of `teams` teams, of which this one is number `index`.
template <class F>
EBUF_FN void each_in_teams(Team team, u32 index, u32 teams, u64 n, F f) {
  team.each(kTeamThreads, [&](u32 thread) {
    EBUF_LOOP for (u64 i = index * kTeamThreads + thread; i < n; i += teams * kTeamThreads) f(i);
  });
}

// The last teams are the least likely to have rows to move.
EBUF_FN bool is_last_in_block(Team team) { return team.place() == team.block_teams() - 1; }

EBUF_FN u32& word_at(u64 address, u64 index) { return at<u32>(address)[index]; }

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
class Stage {
 public:
  enum Role { kOpens, kWorks, kOpensAndWorks };
  Scope scope;
  bool ok;  // this call is inside its channel, and the rank has not failed

  // The whole block calls this.
  EBUF_FN Stage(Team team, const MoeArgs& args, Role role)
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

  EBUF_FN Head& head_to(u32 peer) const {
    return *at<Head>(outbox(dev_comm(), peer, kMoe, slab()));
  }
  EBUF_FN const Head& head_from(u32 peer) const {
    return *at<Head>(inbox(dev_comm(), peer, kMoe, slab()));
  }
  EBUF_FN u64 record_to(u32 peer, u32 position) const {
    return outbox(dev_comm(), peer, kMoe, record(position));
  }
  EBUF_FN u64 record_from(u32 peer, u32 position) const {
    return inbox(dev_comm(), peer, kMoe, record(position));
  }

  // By host: where among the agent's records each token of a rank is.
  EBUF_FN u64 index_to(u32 peer) const { return outbox(dev_comm(), peer, kMoe, index()); }
  EBUF_FN u64 index_from(u32 peer) const { return inbox(dev_comm(), peer, kMoe, index()); }
  EBUF_FN const ForwardRoute& liaison(u32 peer) const {
    return hosts_of(dev_comm()).forward_routes[peer];
  }
  EBUF_FN bool is_afar(u32 peer) const { return dev_comm().peers[peer].proxied; }
  EBUF_FN u64 record_at_agent(u32 source, u32 position) const {
    return liaison(source).slabs + record(position);
  }
  // What a rank of our host has staged for one of another.
  EBUF_FN u64 record_staged(u32 mate, u32 peer, u32 position) const {
    return liaison(mate).staging + liaison(peer).staging + record(position);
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

  // Spreads `f` over the active ranks.
  template <class F>
  EBUF_FN bool each_rank(F f) const {
    return team_.all(dev_comm().num_ranks, [&](u32 step) {
      const u32 peer = staggered(dev_comm(), step);
      return !is_active(dev_comm(), peer) || f(peer);
    });
  }

  // A team: whether every rank has given this signal `calls` times.
  EBUF_FN bool has_come(u32 which, u64 calls) const {
    return each_rank(
        [&](u32 peer) { return read_signal(dev_comm(), peer, signal_word(which)) >= calls; });
  }

  // A team: waits for that.
  EBUF_FN bool await(u32 which, u64 calls) const {
    const Recorder notes = role_ == kWorks || leads() ? recorder() : Recorder();
    return each_rank([&](u32 peer) {
      return wait(scope, peer, [&] {
        const bool there = read_signal(dev_comm(), peer, signal_word(which)) >= calls;
        if (!there) notes.note(peer + 1);
        return there;
      });
    });
  }

  // The first team: begins to read whether the peers have emptied their slabs. Each thread gets one
  // rank's count, and need not wait for it before `await_slabs`.
  EBUF_FN u64 look_at_slabs() const {
    u64 emptied = 0;
    if (team_.place() != 0 || dev_comm().num_ranks > kTeamThreads) return emptied;
    team_.each(dev_comm().num_ranks, [&](u32 step) {
      emptied = read_word(dev_comm(), staggered(dev_comm(), step), signal_word(kEmptied));
    });
    return emptied;
  }

  // The first team. No acquire is needed: our stores cannot pass the loads that they depend on.
  EBUF_FN bool await_slabs(u64 emptied) const {
    return !EBUF_RARELY(!each_rank([&](u32) { return emptied >= scope.sequence; })) ||
           await(kEmptied, scope.sequence);
  }

  // A team: waits until the other hosts' records of this dispatch are at their agents.
  EBUF_FN bool await_agents() const {
    return each_rank([&](u32 peer) {
      const u64* filled = at<u64>(liaison(peer).signal_pad + signal_word(kFilled));
      // Pairs with the release of the agent's proxy.
      return !is_afar(peer) ||
             wait(scope, peer, [&] { return load_acquire(filled) > scope.sequence; });
    });
  }

  // The last team: tells the ranks of our host that this kernel's writes are done, waits for
  // theirs, and hands over to one more kernel.
  EBUF_FN bool meet_host() const {
    const bool met =
        each_rank([&](u32 peer) { return is_afar(peer) || tell(peer, kFilled); }) &&
        each_rank([&](u32 peer) {
          return is_afar(peer) || wait_until(scope, peer, signal_word(kFilled), scope.sequence + 1);
        });
    admit_next_kernel();
    team_.first([&] { store_flag(&channel().taken, 0); });
    return met;
  }

  // A team: sends the first `tokens(peer)` words of the index to each rank of the other hosts.
  template <class F>
  EBUF_FN bool send_indices(F tokens) const {
    return each_rank([&](u32 peer) {
      const u64 bytes = u64{lesser(tokens(peer), dev_comm().moe_tokens)} * 4;
      return !is_afar(peer) || !bytes ||
             signal_after(scope, peer, {kMoe, index(), bytes}, kNone, 0);
    });
  }

  // The whole block calls this. The leading block's last team sends the heads with `extra` bytes
  // after each. A fault shows in the next wait, or in `finish`.
  EBUF_FN void post_heads(u32 extra) const {
    if (!leads() || !is_last_in_block(team_)) return;
    each_rank([&](u32 peer) {
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) head_to(peer).header.words[i] =
          args_.header[i];
      head_to(peer).room = args_.max_rows;
      const Extent head{kMoe, slab(), kMoeHeadBytes + extra};
      return signal_after(scope, peer, head, signal_word(kPosted), scope.sequence + 1);
    });
  }

  // A team: waits for all heads.
  EBUF_FN bool await_heads() const { return await(kPosted, scope.sequence + 1); }

  // A team: compares them with this call.
  EBUF_FN bool match_heads() const {
    // Every rank has begun, so no long wait lies ahead. But on a shared GPU, two kernels that each
    // hold the whole budget could leave no SM to the peers.
    if (role_ == kOpens) admit_next_kernel();
    return each_rank([&](u32 peer) {
      const Header theirs = head_from(peer).header;
      Header ours = theirs;
      u64 difference = 0;
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
        // A look at the counts knows only the routing's word.
        if (i == 1 || !is(kMoePeek)) ours.words[i] = args_.header[i];
        difference |= ours.words[i] ^ theirs.words[i];
      }
      if (EBUF_RARELY(difference)) fail_on_mismatch(scope, peer, ours, theirs);
      return !difference;
    });
  }

  // A team, before it writes the peers' tensors or after it has read them.
  EBUF_FN bool none_has_given_up() const {
    return each_rank([&](u32 peer) { return has_not_given_up(scope, peer); });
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

  // A team: sends the first `records(peer)` records to each rank.
  template <class F>
  EBUF_FN bool fill(F records) const {
    return each_rank([&](u32 peer) {
      if (!EBUF_RARELY(dev_comm().peers[peer].proxied)) return tell(peer, kFilled);
      const u64 bytes = u64{lesser(records(peer), dev_comm().moe_tokens)} * args_.record_bytes;
      return signal_after(scope, peer, {kMoe, record(0), bytes}, signal_word(kFilled),
                          scope.sequence + 1);
    });
  }

  // A team.
  EBUF_FN bool empty() const {
    return each_rank([&](u32 peer) { return tell(peer, kEmptied); });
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

 private:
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
  EBUF_FN u64 slab() const { return args_.slab_index * dev_comm().moe_slab_bytes; }
  EBUF_FN u64 index() const { return record(0) - u64{4} * dev_comm().moe_tokens; }
  EBUF_FN u64 record(u32 position) const {
    return slab() + dev_comm().moe_head_bytes + u64{position} * args_.record_bytes;
  }
  EBUF_FN u64 signal_word(u32 which) const {
    return EBUF_SIGNAL(moe, args_.slab_index * kMoeSignals + which);
  }

  EBUF_FN bool tell(u32 peer, u32 which) const {
    const bool told = put_word(scope, peer, signal_word(which), scope.sequence + 1);
    ring(dev_comm().peers[peer].doorbell);
    return told;
  }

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
