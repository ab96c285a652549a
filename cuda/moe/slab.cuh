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

#include "moe/frame.cuh"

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

// One of a half's kernels, with its slabs.
class Stage : public MoeFrame {
 public:
  EBUF_FN Stage(Team team, const MoeArgs& args, Role role) : MoeFrame(team, args, role) {}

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

 private:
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
};

}  // namespace ebuf
