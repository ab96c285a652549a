// The frame of every collective.
//
// The work is a list of items, the same on all ranks, which teams take in order. An item waits
// only for the same or earlier items of the peers, so any number of teams, resident or not, gets
// through. Item 0 exchanges headers, and no collective succeeds unless they all match.
//
// A peer's header is also its consumed counter for whole operations: by posting header n it says
// that it is done with operation n - 1. We finished n - 1 only on seeing every header n - 1, so
// in operation n we may overwrite what we sent in n - 2. Headers and packets have two banks.
//
// Ranks are the active ones, numbered from 0. A call is planned for a job with every place taken,
// so that it is the same whenever it was captured; its kernel fits the plan to the ranks that
// remain.
#pragma once

#include "elastic_buffer/packets.h"
#include "poison.cuh"
#include "record.cuh"

namespace ebuf {

// The peers have finished the previous operation, and so are done with its bank of packets.
EBUF_COLD void scrub_other_bank(Team team, Scope scope) {
  const Table& table = *scope.table;
  const u32 bytes = table.packet_bytes;
  for (u32 step = 1; step < table.num_ranks; ++step) {
    const u64 bank =
        outbox(table, staggered(table, step), kPackets, (scope.sequence + 1) % 2 * bytes);
    scrub(team, bank, bytes, scope.sequence / 2);
  }
  release_next_flags();  // ahead of the packets of whichever call passes the gate next
}

EBUF_COLD bool post_header_by_proxy(Scope scope, u32 peer, u64 signal, Header header) {
  bool ok = true;
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
    ok = ok && enqueue(scope, peer, Extent{}, signal + 8 * i, header.words[i]);
  }
  return ok;
}

EBUF_FN u32 header_signal(const Scope& scope) {
  return EBUF_SIGNAL(header, scope.sequence % 2 * kHeaderWords);
}

// A team: ends a collective that has failed or is skipped. While a block of it may still be sending
// from a tensor that is an output too, the poison would pass for data. So only the last block calls
// this, or one whose call never held the gate. `shared`: peers were invited to use the tensors.
EBUF_COLD void abandon_collective(Team team, Scope scope, const CollectiveArgs* args, bool shared) {
  const Table& table = *scope.table;
  if (args->outputs[0].bytes) {
    // Without our header, a peer that comes late leaves the tensors alone.
    const bool withdraws = shared && load_flag(&local_of(table).failed) > kBarred;
    team.each(withdraws ? table.num_ranks : 0, [&](u32 peer) {
      store_flags(at<u64>(outbox(table, peer, kControl, header_signal(scope))), 0, 0);
    });
    await_drained(team, table);
    for (const Output& output : args->outputs) poison(team, output.address, output.bytes);
  }
  end_failed_call(team, table, args->claim);
}

// The first team of a block that has failed, in a call that holds the gate.
EBUF_COLD void fail_block(Team team, Scope scope, const CollectiveArgs* args, bool shared) {
  if (count_out(team, args->claim, true, true) != kNotLast)
    abandon_collective(team, scope, args, shared);
}

// A graph may have a root that has become inactive since, which is a fault.
EBUF_FN bool check_root(Team team, const Scope& scope, u32 root) {
  if (!EBUF_RARELY(!is_active(*scope.table, root))) return true;
  team.first([&] { fail_with(scope, kFaultNoPeer, scope.table->rank, root, false, 0); });
  return false;
}

class Collective {
 public:
  Scope scope;
  u64 first_tile;  // tiles that earlier collectives put through the workspace

  // The whole block calls this. `ordered`: the header releases this rank's earlier writes, a match
  // acquires the peers', and `finish` comes after the writes of all teams. `in_blocks`: the work
  // is for `run_in_blocks`.
  EBUF_FN Collective(Team team, const CollectiveArgs& args, bool ordered, bool in_blocks = false)
      : scope{at<const Table>(args.table), 0, static_cast<u8>(args.header[0]), Patience::kLonger},
        team_(team),
        args_(args),
        ordered_(ordered) {
    scope.table = &enter_block(active_table_at(args.table), entry_,
                               [&] { return enter(ordered && !in_blocks); });
    scope.sequence = entry_.sequence;
    first_tile = entry_.tiles;
  }

  EBUF_FN const Table& table() const { return *scope.table; }
  EBUF_FN u32 bank() const { return scope.sequence % 2; }

  // Before `run`, for a collective whose work depends on what the peers say. The team with item 0
  // runs `post()`, and every team runs `check()` once the headers have matched.
  template <class Post, class Check>
  EBUF_FN void agree(Post post, Check check) {
    if (is_skipped()) return;
    opened_ = entry_.first_item + team_.place() == 0;
    agreed_ = (opened_ ? post() && open() : match()) && check();
  }

  // Before `run`.
  EBUF_FN void require_active(u32 root) {
    if (!check_root(team_, scope, root)) agreed_ = false;
  }

  // Runs `work(i)` for each i below `count`, and then `finish()` on the last team. Both return
  // false on a fault. `num_tiles` is how many tiles the work puts through the workspace.
  template <class Work, class Finish>
  EBUF_FN void run(u32 count, u32 num_tiles, Work work, Finish finish) {
    if (is_skipped()) return skip();
    brief_ = team_.block_teams() <= 4 && team_.count() > count;
    if (brief_ && entry_.first_item != 0) admit_next_kernel();
    u64 item = agreed_ ? entry_.first_item + team_.place() : kNone;
    bool ok = agreed_;
    const auto go_on = [&](bool succeeded) {
      // Where there is a team for every item, none needs another.
      const bool more = succeeded && team_.count() <= count;
      item = more ? team_.one([&] { return next_item(); }) : kNone;
      ok = succeeded && !(more && item == kNone);
    };
    if (item == 0) go_on(opened_ || open());
    while (item <= count) go_on(work(item - 1));
    close(ok, num_tiles, finish);
  }

  // The same, where a whole block takes each item. `work(i, ok)` has a barrier, to which it brings
  // `ok`. The last team of the first item's block exchanges the headers beforehand.
  template <class Work>
  EBUF_FN void run_in_blocks(u32 count, u32 num_tiles, Work work) {
    if (is_skipped()) return skip();
    const u32 width = team_.block_teams();
    u32 item = static_cast<u32>(entry_.first_item) / width;
    const bool opens = item == 0 && team_.place() == width - 1;
    if (opens && ordered_) release_next_flags();  // the header
    bool ok = !opens || open();
    while (item < count) {
      ok = work(item, ok);
      if (!ok || team_.num_blocks() >= count) break;
      const u64 taken = team_.one_in_block([&] { return next_item(width); });
      ok = taken != kNone;
      item = ok ? static_cast<u32>(taken) / width : count;
    }
    close(ok, num_tiles, [] { return true; });
  }

  // Waits for every peer's header, and compares it with ours.
  EBUF_FN bool match() {
    matched_ = matched_ || each_peer([&](u32 peer) { return match(scope, peer, {}); });
    return matched_;
  }

  // Spreads `f` over the other ranks.
  template <class F>
  EBUF_FN bool each_peer(F f) const {
    return team_.all(table().num_ranks - 1, [&](u32 i) { return f(staggered(table(), i + 1)); });
  }

  // Spreads `f` over all ranks.
  template <class F>
  EBUF_FN bool each_rank(F f) const {
    return team_.all(table().num_ranks, [&](u32 i) { return f(staggered(table(), i)); });
  }

 private:
  // In place of an item: the rank has failed. The block's call holds the gate, or with kNone not.
  static constexpr u64 kTurnedBack = kNone - 1;

  // What a block learns on entering.
  struct Entry {
    u64 first_item;  // its teams take this and the next ones
    u64 sequence;
    u64 tiles;
    u64 began;
  };

  EBUF_FN Channel& channel() const { return channel_of(args_.claim); }
  EBUF_FN bool is_skipped() const { return EBUF_RARELY(entry_.first_item >= kTurnedBack); }
  EBUF_FN Recorder record() const { return {table(), args_.claim, scope.sequence}; }

  // The gate counts the items taken in its low 32 bits, has the seal in the next 8, and adds up
  // the takers' tokens in the rest. So one atomic both hands out work and finds an intruder.
  EBUF_FN u64 ticket() const {
    return u64{static_cast<u32>(args_.claim.token) * 2 + 1 + launch_id() * 0x9e3779b2u} << 40 | 1;
  }

  // The first item that the taker of a ticket got, or kNone.
  EBUF_FN u64 admit(const Scope& taker, u64 gate, bool sealed) const {
    const u32 taken = static_cast<u32>(gate);
    const bool alone = sealed && gate == taken * ticket() + (seal(taker.sequence) << 32);
    if (!EBUF_RARELY(!alone)) return taken;
    fail(taker, kFaultConcurrent, taker.table->rank);
    return kNone;
  }

  // A block's first team. Only its first thread gets the result.
  EBUF_FN Entry enter(bool releases) const {
    Entry entry{kNone, 0, 0, 0};
    Knock knock;
    bool has_turn = false;
    team_.first([&] {
      has_turn = await_turn(scope, args_.claim);
      if (!has_turn) return;
      entry.began = stamp(table());
      knock = Knock(args_.table, args_.claim, team_.block_teams() * ticket());
      entry.tiles = load_flag(&channel().tiles);
    });
    if (releases) release_next_flags();  // the header, if this team is to post it
    team_.first([&] {
      if (!has_turn) return;
      const Scope taker{scope.table, knock.sequence, scope.operation, scope.patience};
      entry.first_item = admit(taker, knock.gate, seal(entry.tiles) == seal(knock.sequence));
      if (knock.failed && entry.first_item != kNone) entry.first_item = kTurnedBack;
      entry.sequence = knock.sequence;
      entry.tiles >>= 8;
    });
    return entry;
  }

  EBUF_FN u64 next_item(u32 tickets = 1) const {
    return admit(scope, add_flag(&channel().gate, tickets * ticket()), true);
  }

  EBUF_FN void skip() const {
    if (team_.place() != 0) return;
    if (entry_.first_item == kTurnedBack) return fail_block(team_, scope, &args_, ordered_);
    abandon_collective(team_, scope, &args_, false);
  }

  template <class Finish>
  EBUF_FN void close(bool ok, u32 num_tiles, Finish finish) const {
    ok = team_.all_in_block(ok);
    if (team_.place() != 0) return;
    if (EBUF_RARELY(!ok)) return fail_block(team_, scope, &args_, ordered_);
    if (!ordered_) admit_next_kernel();  // an ordered one may yet wait in `finish`
    const Exit exit = count_out(team_, args_.claim, ordered_);
    if (exit == kNotLast) return;
    if (EBUF_RARELY(exit != kLast || !finish()))
      return abandon_collective(team_, scope, &args_, ordered_);
    admit_next_kernel();
    team_.first([&] {
      const u64 done = scope.sequence + 1;
      record().end(team_);
      store_flag(&channel().tiles, (first_tile + num_tiles) << 8 | seal(done));
      leave(table(), args_.claim, done, seal(done) << 32);
    });
  }

  // Item 0. Its wait has the earliest deadline, since it knows best who is missing.
  EBUF_FN bool open() {
    if (!post_header()) return false;
    const Recorder recorder = record();
    team_.first([&] {
      recorder.begin(args_.claim, scope.sequence, entry_.began, args_.header[0], args_.size);
    });
    const Scope strict = scope.with(Patience::kTimeout);
    matched_ = each_peer([&](u32 peer) { return match(strict, peer, recorder); });
    if (!matched_) return false;
    if (brief_) admit_next_kernel();
    team_.first([&] { recorder.ready(); });

    if (EBUF_RARELY(is_scrub_due(scope.sequence / 2))) scrub_other_bank(team_, scope);
    return true;
  }

  // Each word has 48 bits of content under a tag: a set bit, then the epoch and the sequence.
  EBUF_FN Header header() const {
    const u64 tag = 1u << 15 | (table().epoch & 0x7f) << 8 | (scope.sequence & 0xff);
    Header header;
    EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) header.words[i] =
        tag << 48 | args_.header[i];
    return header;
  }

  EBUF_FN bool post_header() const {
    const Header ours = header();
    return each_peer([&](u32 peer) {
      if (EBUF_RARELY(table().peers[peer].proxied)) {
        return post_header_by_proxy(scope, peer, header_signal(scope), ours);
      }
      u64* words = at<u64>(outbox(table(), peer, kControl, header_signal(scope)));
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; i += 2) {
        store_flags(words + i, ours.words[i], ours.words[i + 1]);
      }
      ring(table().peers[peer].doorbell);
      return true;
    });
  }

  EBUF_FN bool match(const Scope& waiter, u32 peer, const Recorder& recorder) const {
    const Header ours = header();
    const u64* words = at<u64>(inbox(table(), peer, kControl, header_signal(scope)));
    Header theirs;
    u64 difference = 0;
    const bool arrived = wait(waiter, peer, [&] {
      static_assert(kHeaderWords == 4);
      load_flags(words + 2, theirs.words[2], theirs.words[3]);
      // The acquire pairs with the peer's `release_next_flags`.
      ordered_ ? acquire_flags(words, theirs.words[0], theirs.words[1])
               : load_flags(words, theirs.words[0], theirs.words[1]);
      difference = 0;
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) difference |=
          theirs.words[i] ^ ours.words[i];
      if (difference >> 48) recorder.note_wait(table(), peer);
      return difference >> 48 == 0;
    });
    if (EBUF_RARELY(arrived && difference)) fail_on_mismatch(scope, peer, ours, theirs);
    return arrived && !difference;
  }

  Team team_;
  const CollectiveArgs& args_;
  Entry entry_;
  bool ordered_;
  bool opened_ = false;
  bool agreed_ = true;
  bool matched_ = false;
  // A small collective is all but over once every rank has begun it, so the next kernel may be
  // launched then. That takes the word of every block, and only item 0's has to wait.
  bool brief_ = false;
};

}  // namespace ebuf
