// The frame of dispatch and combine.
//
// Each batch has a lane for either, or one for both, and each lane a slab in every part of the MoE
// region: a head, and then a record for each token. A call has a send half and a receive half,
// which take turns on the lane's channel. A half is two kernels. One block opens it and does all
// the waiting; then the whole SM budget moves the rows, and its last coop closes it. For a small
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
struct CountsHeader {
  Header header;
  u32 max_rows;  // rows in the sender's symmetric tensor
  u32 to_rank[kMaxRanks];
  u32 to_forwarder;  // by host: the records that this very rank gets
};
static_assert(sizeof(CountsHeader) <= kMoeHeadBytes);

// One of a half's kernels, with its slabs.
class MoePhase : public MoeFrame {
 public:
  EBUF_FN MoePhase(Coop coop, const MoeArgs& args, Role role) : MoeFrame(coop, args, role) {}

  EBUF_FN CountsHeader& counts_to(u32 peer) const {
    return *at<CountsHeader>(outbox(dev_comm(), peer, kMoe, slab()));
  }
  EBUF_FN const CountsHeader& counts_from(u32 peer) const {
    return *at<CountsHeader>(inbox(dev_comm(), peer, kMoe, slab()));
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
  EBUF_FN const ForwardRoute& forward_route(u32 peer) const {
    return hosts_of(dev_comm()).forward_routes[peer];
  }
  EBUF_FN bool is_proxied(u32 peer) const { return dev_comm().peers[peer].proxied; }
  EBUF_FN u64 record_at_forwarder(u32 source, u32 position) const {
    return forward_route(source).slabs + record(position);
  }
  // What a rank of our host has staged for one of another.
  EBUF_FN u64 record_staged(u32 host_peer, u32 peer, u32 position) const {
    return forward_route(host_peer).staging + forward_route(peer).staging + record(position);
  }

  // Spreads `f` over the active ranks.
  template <class F>
  EBUF_FN bool each_rank(F f) const {
    return coop_.all(dev_comm().num_ranks, [&](u32 step) {
      const u32 peer = rank_after(dev_comm(), step);
      return !is_active(dev_comm(), peer) || f(peer);
    });
  }

  // A coop: whether every rank has given this signal `calls` times.
  EBUF_FN bool all_signalled(u32 which, u64 calls) const {
    return each_rank(
        [&](u32 peer) { return read_signal(dev_comm(), peer, signal_word(which)) >= calls; });
  }

  // A coop: waits for that.
  EBUF_FN bool await(u32 which, u64 calls) const {
    const Recorder notes = role_ == kWorks || is_leader() ? recorder() : Recorder();
    return each_rank([&](u32 peer) {
      return wait(op, peer, [&] {
        const bool arrived = read_signal(dev_comm(), peer, signal_word(which)) >= calls;
        if (!arrived) notes.note(peer + 1);
        return arrived;
      });
    });
  }

  // The first coop: begins to read whether the peers have emptied their slabs. Each thread gets one
  // rank's count, and need not wait for it before `await_slabs`.
  EBUF_FN u64 load_emptied() const {
    u64 emptied = 0;
    if (coop_.warp_id() != 0 || dev_comm().num_ranks > kCoopThreads) return emptied;
    coop_.each(dev_comm().num_ranks, [&](u32 step) {
      emptied = read_word(dev_comm(), rank_after(dev_comm(), step), signal_word(kEmptied));
    });
    return emptied;
  }

  // The first coop. No acquire is needed: our stores cannot pass the loads that they depend on.
  EBUF_FN bool await_slabs(u64 emptied) const {
    return !EBUF_RARELY(!each_rank([&](u32) { return emptied >= op.sequence; })) ||
           await(kEmptied, op.sequence);
  }

  // A coop: waits until the other hosts' records of this dispatch are at their agents.
  EBUF_FN bool await_forwarders() const {
    return each_rank([&](u32 peer) {
      const u64* filled = at<u64>(forward_route(peer).signal_pad + signal_word(kFilled));
      // Pairs with the release of the agent's proxy.
      return !is_proxied(peer) ||
             wait(op, peer, [&] { return load_acquire(filled) > op.sequence; });
    });
  }

  // The last coop: tells the ranks of our host that this kernel's writes are done, waits for
  // theirs, and hands over to one more kernel.
  EBUF_FN bool sync_host() const {
    const bool met =
        each_rank([&](u32 peer) { return is_proxied(peer) || notify(peer, kFilled); }) &&
        each_rank([&](u32 peer) {
          return is_proxied(peer) || wait_until(op, peer, signal_word(kFilled), op.sequence + 1);
        });
    launch_dependents();
    coop_.first([&] { store_flag(&channel().taken, 0); });
    return met;
  }

  // A coop: sends the first `tokens(peer)` words of the index to each rank of the other hosts.
  template <class F>
  EBUF_FN bool send_indices(F tokens) const {
    return each_rank([&](u32 peer) {
      const u64 bytes = u64{lesser(tokens(peer), dev_comm().moe_tokens)} * 4;
      return !is_proxied(peer) || !bytes ||
             signal_after(op, peer, {kMoe, index(), bytes}, kNone, 0);
    });
  }

  // The whole block calls this. The leading block's last coop sends the heads with `extra` bytes
  // after each. A fault shows in the next wait, or in `finish`.
  EBUF_FN void post_counts(u32 extra) const {
    if (!is_leader() || !is_last_in_block(coop_)) return;
    each_rank([&](u32 peer) {
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) counts_to(peer).header.words[i] =
          args_.header[i];
      counts_to(peer).max_rows = args_.max_rows;
      const Extent counts{kMoe, slab(), kMoeHeadBytes + extra};
      return signal_after(op, peer, counts, signal_word(kPosted), op.sequence + 1);
    });
  }

  // A coop: waits for all heads.
  EBUF_FN bool await_counts() const { return await(kPosted, op.sequence + 1); }

  // A coop: compares them with this call.
  EBUF_FN bool match_headers() const {
    // Every rank has begun, so no long wait lies ahead. But on a shared GPU, two kernels that each
    // hold the whole budget could leave no SM to the peers.
    if (role_ == kOpens) launch_dependents();
    return each_rank([&](u32 peer) {
      const Header theirs = counts_from(peer).header;
      Header ours = theirs;
      u64 difference = 0;
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
        // A look at the counts knows only the routing's word.
        if (i == 1 || !is(kMoePeek)) ours.words[i] = args_.header[i];
        difference |= ours.words[i] ^ theirs.words[i];
      }
      if (EBUF_RARELY(difference)) fail_on_mismatch(op, peer, ours, theirs);
      return !difference;
    });
  }

  // A coop, before it writes the peers' tensors or after it has read them.
  EBUF_FN bool no_peer_has_failed() const {
    return each_rank([&](u32 peer) { return peer_has_not_failed(op, peer); });
  }

  // A coop: sends the first `records(peer)` records to each rank.
  template <class F>
  EBUF_FN bool signal_filled(F records) const {
    return each_rank([&](u32 peer) {
      if (!EBUF_RARELY(dev_comm().peers[peer].proxied)) return notify(peer, kFilled);
      const u64 bytes = u64{lesser(records(peer), dev_comm().moe_tokens)} * args_.record_bytes;
      return signal_after(op, peer, {kMoe, record(0), bytes}, signal_word(kFilled),
                          op.sequence + 1);
    });
  }

  // A coop.
  EBUF_FN bool signal_emptied() const {
    return each_rank([&](u32 peer) { return notify(peer, kEmptied); });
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

  EBUF_FN bool notify(u32 peer, u32 which) const {
    const bool sent = put_word(op, peer, signal_word(which), op.sequence + 1);
    ring_doorbell(dev_comm().peers[peer].doorbell);
    return sent;
  }
};

}  // namespace ebuf
