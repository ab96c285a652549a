// The protocol of dispatch and combine.
//
// Each batch has one channel for its dispatches and one for its combines, unless the two share a
// channel. Each channel has a *slab* in every rank's part of the MoE region. A slab holds a
// `CountsHeader`, and then a *record* for each token.
//
// A call has a send half and a receive half, which take turns on the channel. A half is two
// kernels, its phases. One block opens it and does all the waiting; then the whole SM budget moves
// the rows, and its last coop closes it. Above 2,048 top-k entries, a dispatch begins with a
// further kernel, `moe_mark`. A whole call on a small batch is one kernel: see `small.cuh`.
//
// Three signals count a slab's calls: the counts are `posted`, the records are `filled`, and the
// reader has `emptied` the slab. Nothing that a kernel reads from a handle or a slab is trusted.
//
// A hierarchical dispatch sends a token's record to another host once, to the source's *forwarder*
// there. Each rank of that host gets only an index into those records, and reads them from the
// forwarder's slab. So the forwarder's kernels play no part, and nobody waits for them.
//
// In a large buffer, or with a bound on arrivals, the records are *pooled*: see `pools.cuh`.
//
// An inactive rank gets no token and sends none. Its slabs in the `DevComm` are this rank's own.
#pragma once

#include "moe/pools.cuh"

namespace ebuf {

// What a sender tells each rank first. The count of tokens for each physical expert follows it: for
// all of them if the reader needs those to work out where rows go, and else for the reader's own.
struct CountsHeader {
  Header header;
  u32 max_rows;  // rows in the sender's symmetric tensor
  // The sender's tokens for each rank. If pooled: those for the reader, and their `sent_offsets`.
  u32 to_rank[kMaxSmallRanks];
  u32 to_forwarder;  // if hierarchical: the records that the reader gets as a forwarder
};
static_assert(sizeof(CountsHeader) <= kMoeCountsHeaderBytes);

// An `MoeFrame` with the slabs' addresses and signals. A send half calls `await_slabs` and
// `post_counts`, writes the records, and calls `signal_filled`. A receive half calls
// `await_counts`, `match_headers` and `await(kFilled)`, reads the records, and calls
// `signal_emptied`.
class MoePhase : public MoeFrame {
 public:
  EBUF_FN MoePhase(Coop coop, const MoeArgs& args, Role role) : MoeFrame(coop, args, role) {}
  EBUF_FN MoePhase(const MoePhase& sent, const MoeArgs& args) : MoeFrame(sent, args) {}

  EBUF_FN CountsHeader& counts_to(u32 peer) const {
    return *at<CountsHeader>(outbox(dev_comm(), peer, kMoe, slab()));
  }
  EBUF_FN const CountsHeader& counts_from(u32 peer) const {
    return *at<CountsHeader>(inbox(dev_comm(), peer, kMoe, slab()));
  }
  // A whole call in one kernel never is.
  EBUF_FN bool is_pooled() const { return !is_small() && EBUF_RARELY(is(kMoePooled)); }
  EBUF_FN u64 record_to(u32 peer, u32 position) const {
    if (is_pooled()) return pooled_record(op, &args_, peer, position, true);
    return outbox(dev_comm(), peer, kMoe, record(position));
  }
  EBUF_FN u64 record_from(u32 peer, u32 position) const {
    if (is_pooled()) return pooled_record(op, &args_, peer, position, false);
    return inbox(dev_comm(), peer, kMoe, record(position));
  }

  // If hierarchical: the index, which gives the position among the forwarder's records of each
  // token for a rank.
  EBUF_FN u64 index_to(u32 peer) const { return outbox(dev_comm(), peer, kMoe, index()); }
  EBUF_FN u64 index_from(u32 peer) const { return inbox(dev_comm(), peer, kMoe, index()); }
  EBUF_FN const ForwardRoute& forward_route(u32 peer) const {
    return hosts_of(dev_comm()).forward_routes[peer];
  }
  EBUF_FN bool is_proxied(u32 peer) const { return dev_comm().peers[peer].proxied; }
  EBUF_FN u64 record_at_forwarder(u32 source, u32 position) const {
    return forward_route(source).slabs + record(position);
  }
  // The record that `host_peer`, a rank of our host, has staged for `peer` on another host.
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

  // Coop-wide: whether every rank has given this signal `calls` times.
  EBUF_FN bool all_signalled(u32 which, u64 calls) const {
    return each_rank(
        [&](u32 peer) { return read_signal(dev_comm(), peer, signal_word(which)) >= calls; });
  }

  // Coop-wide: waits until every rank has given this signal `calls` times.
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

  // In the first coop: starts to load the peers' `emptied` signals. Each thread gets one rank's,
  // and need not wait for it before `await_slabs`.
  EBUF_FN u64 load_emptied() const {
    u64 emptied = 0;
    if (coop_.warp_id() != 0 || dev_comm().num_ranks > kCoopThreads) return emptied;
    coop_.each(dev_comm().num_ranks, [&](u32 step) {
      emptied = read_word(dev_comm(), rank_after(dev_comm(), step), signal_word(kEmptied));
    });
    return emptied;
  }

  // In the first coop: waits until the peers have emptied their slabs. No acquire is needed: our
  // stores cannot pass the loads that they depend on.
  EBUF_FN bool await_slabs(u64 emptied) const {
    return !EBUF_RARELY(!each_rank([&](u32) { return emptied >= op.sequence; })) ||
           await(kEmptied, op.sequence);
  }

  // Coop-wide: waits until the other hosts' records of this dispatch are at their forwarders.
  EBUF_FN bool await_forwarders() const {
    return each_rank([&](u32 peer) {
      const u64* filled = at<u64>(forward_route(peer).signal_pad + signal_word(kFilled));
      // Pairs with the release of the forwarder's proxy.
      return !is_proxied(peer) ||
             wait(op, peer, [&] { return load_acquire(filled) > op.sequence; });
    });
  }

  // In the last coop: tells the ranks of our host that this kernel's writes are done, and waits for
  // theirs. One more kernel then ends the half.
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

  // Coop-wide: sends the first `tokens(peer)` words of the index to each rank of the other hosts.
  template <class F>
  EBUF_FN bool send_indices(F tokens) const {
    return each_rank([&](u32 peer) {
      const u64 bytes = u64{lesser(tokens(peer), dev_comm().moe_tokens)} * 4;
      return !is_proxied(peer) || !bytes ||
             signal_after(op, peer, {kMoe, index(), bytes}, kNone, 0);
    });
  }

  // Block-wide: the leader's last coop completes and sends each `CountsHeader`, with `extra` bytes
  // after it. A fault shows in the next wait, or in `finish`.
  EBUF_FN void post_counts(u32 extra) const {
    if (!is_leader() || !is_last_in_block(coop_)) return;
    each_rank([&](u32 peer) {
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) counts_to(peer).header.words[i] =
          args_.header[i];
      counts_to(peer).max_rows = args_.max_rows;
      const Extent counts{kMoe, slab(), kMoeCountsHeaderBytes + extra};
      return signal_after(op, peer, counts, signal_word(kPosted), op.sequence + 1);
    });
  }

  // Coop-wide: waits for every rank's `CountsHeader`.
  EBUF_FN bool await_counts() const { return await(kPosted, op.sequence + 1); }

  // Coop-wide: compares the header in each `CountsHeader` with this call's.
  EBUF_FN bool match_headers() const {
    // Every rank has begun, so no long wait lies ahead. But on a shared GPU, two kernels that each
    // hold the whole budget could leave no SM to the peers.
    if (role_ == kOpens) launch_dependents();
    return each_rank([&](u32 peer) {
      const Header theirs = counts_from(peer).header;
      Header ours = theirs;
      u64 difference = 0;
      EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
        // A peek at the counts knows only the routing, which is word 1 of `MoeHeader`.
        if (i == 1 || !is(kMoePeek)) ours.words[i] = args_.header[i];
        difference |= ours.words[i] ^ theirs.words[i];
      }
      if (EBUF_RARELY(difference)) fail_on_mismatch(op, peer, ours, theirs);
      return !difference;
    });
  }

  // Coop-wide, before writing the peers' tensors or after reading them: false if a peer has failed,
  // and so may have reused its tensor.
  EBUF_FN bool no_peer_has_failed() const {
    return each_rank([&](u32 peer) { return peer_has_not_failed(op, peer); });
  }

  // Coop-wide: sends the first `records(peer)` records to each rank.
  template <class F>
  EBUF_FN bool signal_filled(F records) const {
    return each_rank([&](u32 peer) {
      if (!EBUF_RARELY(dev_comm().peers[peer].proxied)) return notify(peer, kFilled);
      const u32 count = lesser(records(peer), dev_comm().moe_tokens);
      const Extent data = is_pooled() ? pooled_extent(op, &args_, peer, count)
                                      : Extent{kMoe, record(0), u64{count} * args_.record_bytes};
      // After a fault there, the records would go to the wrong place.
      return !(is_pooled() && has_failed(dev_comm())) &&
             signal_after(op, peer, data, signal_word(kFilled), op.sequence + 1);
    });
  }

  // Coop-wide: tells every rank that it may write its slab here again.
  EBUF_FN bool signal_emptied() const {
    return each_rank([&](u32 peer) { return notify(peer, kEmptied); });
  }

 private:
  EBUF_FN u64 slab() const { return args_.slab_index * dev_comm().moe_slab_bytes; }
  EBUF_FN u64 index() const { return record(0) - slab_index_bytes(dev_comm().moe_tokens); }
  EBUF_FN u64 record(u32 position) const {
    return slab() + dev_comm().moe_records_offset + u64{position} * args_.record_bytes;
  }
  EBUF_FN u64 signal_word(u32 which) const {
    return EBUF_SIGNAL(moe, args_.slab_index * kMoeSignals + which);
  }

  // One thread: gives a signal without a fence. `finish` says why none is needed.
  EBUF_FN bool notify(u32 peer, u32 which) const {
    const bool sent = put_word(op, peer, signal_word(which), op.sequence + 1);
    ring_doorbell(dev_comm().peers[peer].doorbell);
    return sent;
  }
};

}  // namespace ebuf
