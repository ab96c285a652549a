// How the blocks of a collective enter its channel, take their items, and leave.
//
// The gate counts the items taken in its low 32 bits, has the seal in the next 8, and adds up the
// takers' tokens in the rest. So one atomic both hands out work and finds an intruder.
#pragma once

#include "coll/header.cuh"
#include "runtime/poison.cuh"

namespace ebuf {

// A team: ends a collective that has failed or is skipped. While a block of it may still be sending
// from a tensor that is an output too, the poison would pass for data. So only the last block calls
// this, or one whose call never held the gate. `shared`: peers were invited to use the tensors.
EBUF_COLD void abandon_collective(Team team, Scope scope, const CollectiveArgs* args, bool shared) {
  const DevComm& dev_comm = *scope.dev_comm;
  if (args->outputs[0].bytes) {
    // Without our header, a peer that comes late leaves the tensors alone.
    const bool withdraws = shared && load_flag(&local_of(dev_comm).failed) > kPaused;
    team.each(withdraws ? dev_comm.num_ranks : 0, [&](u32 peer) {
      store_flags(at<u64>(outbox(dev_comm, peer, kControl, header_signal(scope))), 0, 0);
    });
    await_drained(team, dev_comm);
    for (const Output& output : args->outputs) poison(team, output.address, output.bytes);
  }
  end_failed_call(team, dev_comm, args->ticket);
}

// The first team of a block that has failed, in a call that holds the gate.
EBUF_COLD void fail_block(Team team, Scope scope, const CollectiveArgs* args, bool shared) {
  if (count_out(team, args->ticket, true, true).is_last)
    abandon_collective(team, scope, args, shared);
}

// What a block learns on entering.
struct Entry {
  // In place of an item: the rank has failed. The block's call holds the gate, or with kNone not.
  static constexpr u64 kTurnedBack = kNone - 1;

  u64 first_item;  // its teams take this and the next ones
  u64 sequence;
  u64 tiles;  // that earlier collectives put through the workspace
  u64 began;

  EBUF_FN bool is_skipped() const { return EBUF_RARELY(first_item >= kTurnedBack); }
};

class CollectiveGate {
 public:
  // `ordered`: a block's writes are released when it leaves.
  EBUF_FN CollectiveGate(Team team, const CollectiveArgs& args, bool ordered)
      : team_(team), args_(args), ordered_(ordered) {}

  // Until the block has entered.
  EBUF_FN Scope first_scope() const {
    return {at<const DevComm>(args_.dev_comm), 0, static_cast<u8>(args_.header[0]),
            Patience::kLonger};
  }

  // A block's first thread: takes an item for each of its teams. This does not wait for the result.
  EBUF_FN void knock() {
    has_turn_ = await_turn(first_scope(), args_.ticket);
    if (EBUF_RARELY(!has_turn_)) return;
    began_ = stamp(*first_scope().dev_comm);
    knock_ = Knock(args_.dev_comm, args_.ticket, team_.block_teams() * lock_addend());
    tiles_ = load_flag(&channel().tiles);
  }

  // The same thread, next.
  EBUF_FN Entry entry() const {
    if (EBUF_RARELY(!has_turn_)) return {kNone, 0, 0, 0};
    Scope taker = first_scope();
    taker.sequence = knock_.sequence;
    const u64 item = admit(taker, knock_.lock, seq_tag(tiles_) == seq_tag(knock_.sequence));
    return {knock_.failed && item != kNone ? Entry::kTurnedBack : item, knock_.sequence,
            tiles_of(tiles_), began_};
  }

  // One thread: the first of `count` more items, or kNone after a fault.
  EBUF_FN u64 take(const Scope& scope, u32 count = 1) const {
    return admit(scope, add_flag(&channel().lock, count * lock_addend()), true);
  }

  // The whole block calls this in place of its work, if the entry is skipped.
  EBUF_FN void skip(const Scope& scope, const Entry& entry) const {
    if (team_.place() != 0) return;
    if (entry.first_item == Entry::kTurnedBack) return fail_block(team_, scope, &args_, ordered_);
    abandon_collective(team_, scope, &args_, false);
  }

  // The whole block calls this after its work, with what `all_in_block` gave for `ok`. The last
  // team of all runs `finish()`, which is false on a fault. `tiles` counts those of this collective
  // too.
  template <class Finish>
  EBUF_FN void close(const Scope& scope, bool ok, u64 tiles, bool tracing, Finish finish) const {
    if (team_.place() != 0) return;
    if (EBUF_RARELY(!ok)) return fail_block(team_, scope, &args_, ordered_);
    if (!ordered_) admit_next_kernel();  // an ordered one may yet wait in `finish`
    const Exit exit = count_out(team_, args_.ticket, ordered_);
    if (!exit.is_last) return;
    if (EBUF_RARELY(exit.has_failed || !finish()))
      return abandon_collective(team_, scope, &args_, ordered_);
    if (ordered_) admit_next_kernel();
    team_.first([&] {
      const u64 done = scope.sequence + 1;
      if (EBUF_RARELY(tracing)) Recorder(*scope.dev_comm, args_.ticket, scope.sequence).end(team_);
      store_flag(&channel().tiles, tiles_word(tiles, done));
      leave(*scope.dev_comm, args_.ticket, done, free_collective_lock(done));
    });
  }

 private:
  EBUF_FN ChannelState& channel() const { return channel_of(args_.ticket); }
  EBUF_FN u64 lock_addend() const { return u64{launch_token(args_.ticket)} << 40 | 1; }

  // The first item that the taker of a ticket got, or kNone.
  EBUF_FN u64 admit(const Scope& taker, u64 lock, bool sealed) const {
    const u32 taken = static_cast<u32>(lock);
    const bool alone = sealed & (lock == taken * lock_addend() + free_collective_lock(taker.sequence));
    if (!EBUF_RARELY(!alone)) return taken;
    fail(taker, kFaultConcurrent, taker.dev_comm->rank);
    return kNone;
  }

  Team team_;
  const CollectiveArgs& args_;
  bool ordered_;
  bool has_turn_ = false;
  Knock knock_;
  u64 tiles_ = 0;
  u64 began_ = 0;
};

}  // namespace ebuf
