// The header that the ranks of a collective exchange. No collective succeeds unless all match.
//
// A header also gives flow control: by posting header n a peer says that it is done with operation
// n - 1. We finished n - 1 only on seeing every header n - 1, so in operation n we may overwrite
// what we sent in n - 2. That is why headers and packets have two banks, used in turn.
#pragma once

#include "elastic_buffer/detail/one_sided.h"
#include "runtime/record.cuh"

namespace ebuf {

EBUF_FN u32 header_signal(const OpContext& op) {
  return EBUF_SIGNAL(header, op.sequence % 2 * kHeaderWords);
}

// Each word has 48 bits of content under a tag: a set bit, then the epoch and the sequence.
EBUF_FN Header tagged_header(const CollectiveArgs& args, u32 epoch, u64 sequence) {
  const u64 tag = 1u << 15 | (epoch & 0x7f) << 8 | (sequence & 0xff);
  Header header;
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) header.words[i] =
      tag << kHeaderWordBits | args.header[i];
  return header;
}

EBUF_FN void store_header(u64 address, const Header& header) {
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; i += 2) {
    store_flags(at<u64>(address) + i, header.words[i], header.words[i + 1]);
  }
}

// If `acquires`, the load pairs with the peer's `release_next_flags`.
EBUF_FN Header load_header(u64 address, bool acquires) {
  static_assert(kHeaderWords == 4);
  const u64* words = at<u64>(address);
  Header header;
  load_flags(words + 2, header.words[2], header.words[3]);
  acquires ? acquire_flags(words, header.words[0], header.words[1])
           : load_flags(words, header.words[0], header.words[1]);
  return header;
}

// The bits that differ in any word, and must not. If any is in the tag, the peer's header has not
// arrived.
EBUF_FN u64 difference_of(const Header& ours, const Header& theirs) {
  u64 difference = 0;
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
    difference |= (theirs.words[i] ^ ours.words[i]) & ~(i == 1 ? kHeaderRegistered : 0);
  }
  return difference;
}

EBUF_COLD bool post_header_by_proxy(OpContext op, u32 peer, u64 signal, Header header) {
  bool ok = true;
  EBUF_UNROLL for (u32 i = 0; i < kHeaderWords; ++i) {
    ok = ok && enqueue(op, peer, Extent{}, signal + 8 * i, header.words[i]);
  }
  return ok;
}

// One thread.
EBUF_FN bool post_header(const OpContext& op, u32 peer, const Header& ours) {
  const DevComm& dev_comm = *op.dev_comm;
  if (EBUF_RARELY(dev_comm.peers[peer].proxied))
    return post_header_by_proxy(op, peer, header_signal(op), ours);
  store_header(outbox(dev_comm, peer, kControl, header_signal(op)), ours);
  ring_doorbell(dev_comm.peers[peer].doorbell);
  return true;
}

// Coop-wide: spreads `f` over the other ranks.
template <class F>
EBUF_FN bool each_peer(Coop coop, const DevComm& dev_comm, F f) {
  return coop.all(dev_comm.num_ranks - 1, [&](u32 i) { return f(rank_after(dev_comm, i + 1)); });
}

// Coop-wide: waits for every peer's header, and compares it with ours.
EBUF_FN bool match_headers(Coop coop, const OpContext& op, const CollectiveArgs& args,
                           bool acquires, const Recorder& recorder) {
  const DevComm& dev_comm = *op.dev_comm;
  const Header ours = tagged_header(args, dev_comm.epoch, op.sequence);
  bool differs = false;
  const bool arrived = wait_for_ranks(coop, op, 1, [&](u32 peer) {
    if (EBUF_RARELY(differs)) return true;
    const Header theirs = load_header(inbox(dev_comm, peer, kControl, header_signal(op)), acquires);
    const u64 difference = difference_of(ours, theirs);
    if (difference >> kHeaderWordBits) return recorder.note_wait(dev_comm, peer), false;
    differs = difference != 0;
    if (EBUF_RARELY(differs)) fail_on_mismatch(op, peer, ours, theirs);
    return true;
  });
  return coop.all(kCoopThreads, [&](u32) { return arrived && !differs; });
}

// Coop-wide: item 0 of every collective, which posts our header and matches the peers'. `began` is
// the time for the profiler. This wait has the earliest deadline, since it knows best who is
// missing.
EBUF_FN bool exchange_headers(Coop coop, const OpContext& op, const CollectiveArgs& args,
                              bool acquires, u64 began) {
  const DevComm& dev_comm = *op.dev_comm;
  const Header ours = tagged_header(args, dev_comm.epoch, op.sequence);
  if (!each_peer(coop, dev_comm, [&](u32 peer) { return post_header(op, peer, ours); }))
    return false;
  const Recorder recorder(dev_comm, args.ticket, op.sequence);
  coop.first([&] { recorder.begin(args.ticket, op.sequence, began, args.header[0], args.size); });
  const OpContext waiting_op = args.no_deadline ? op : op.with_deadline(DeadlineMode::kTimeout);
  if (!match_headers(coop, waiting_op, args, acquires, recorder)) return false;
  coop.first([&] { recorder.ready(); });
  return true;
}

}  // namespace ebuf
