// The exchange of headers in a large buffer, where a rank talks only to its neighbours in a tree.
//
// The first ranks of the hosts form a binary tree, and a host's other ranks hang under its first.
// Neighbours compare their headers. Word that all have matched then goes up the tree and down
// again, so no rank succeeds unless every header matches, and this is a barrier too.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

class HeaderTree {
 public:
  EBUF_FN HeaderTree(Coop coop, const OpContext& op, const CollectiveArgs& args)
      : coop_(coop),
        op_(op),
        args_(args),
        hosts_(hosts_of(*op.dev_comm)),
        rails_(state_of(*op.dev_comm).rails) {}

  // Coop-wide. `began` is the time for the profiler.
  EBUF_FN bool exchange(u64 began) const {
    const DevComm& dev_comm = *op_.dev_comm;
    const Header ours = tagged_header(args_, dev_comm.epoch, op_.sequence);
    if (!each_neighbour(0, [&](u32 peer) { return post_header(op_, peer, ours); })) return false;
    const Recorder recorder(dev_comm, args_.ticket, op_.sequence);
    coop_.first(
        [&] { recorder.begin(args_.ticket, op_.sequence, began, args_.header[0], args_.size); });
    if (rails_.has_unused_headers) clear_other_headers();
    const u64 matched = EBUF_SIGNAL(tree_matched, 0), calls = op_.sequence + 1;
    const auto tell = [&](u32 peer) { return signal(op_, peer, matched, calls); };
    const auto await = [&](u32 peer) { return wait_until(op_, peer, matched, calls); };
    const bool ok = each_neighbour(0, [&](u32 peer) { return match(peer, ours, recorder); }) &&
                    each_neighbour(1, await) && coop_.one([&] {
                      return neighbour(0) == kNoHost || (tell(neighbour(0)) && await(neighbour(0)));
                    }) &&
                    each_neighbour(1, tell);
    if (ok) coop_.first([&] { recorder.ready(); });
    return ok;
  }

 private:
  EBUF_FN bool is_first() const { return hosts_.local.dev_comm.rank == 0; }
  EBUF_FN u32 num_neighbours() const {
    return is_first() ? 2 + hosts_.local.dev_comm.num_ranks : 1;
  }

  // The parent, and then the children. Any may be `kNoHost`.
  EBUF_FN u32 neighbour(u32 index) const {
    if (!is_first()) return hosts_.local.members[0];
    if (index > 2) return hosts_.local.members[index - 2];
    const u32 host = index ? rails_.tree.children[index - 1] : rails_.tree.parent;
    return host == kNoHost ? kNoHost : hosts_.rail.members[host];
  }

  template <class F>
  EBUF_FN bool each_neighbour(u32 first, F f) const {
    return coop_.all(num_neighbours() - first, [&](u32 i) {
      const u32 peer = neighbour(first + i);
      return peer == kNoHost || f(peer);
    });
  }

  // One thread. This wait has the earliest deadline, since it knows who is missing.
  EBUF_FN bool match(u32 peer, const Header& ours, const Recorder& recorder) const {
    const u64 address = inbox(*op_.dev_comm, peer, kControl, header_signal(op_));
    Header theirs;
    const auto has_arrived = [&] {
      theirs = load_header(address, true);
      const bool is_missing = difference_of(ours, theirs) >> kHeaderWordBits;
      if (is_missing) recorder.note_wait(*op_.dev_comm, peer);
      return !is_missing;
    };
    if (!wait(args_.no_deadline ? op_ : op_.with_deadline(DeadlineMode::kTimeout), peer,
              has_arrived))
      return false;
    if (!difference_of(ours, theirs)) return true;
    fail_on_mismatch(op_, peer, ours, theirs);
    return false;
  }

  // A header's tag recurs after 256 calls. One that a collective among all pairs has left must not
  // pass for a later one's. No peer writes its next before this rank has passed word up the tree.
  EBUF_FN void clear_other_headers() const {
    const DevComm& dev_comm = *op_.dev_comm;
    each_peer(coop_, dev_comm, [&](u32 peer) {
      bool is_neighbour = false;
      EBUF_LOOP for (u32 i = 0; i < num_neighbours(); ++i) is_neighbour |= neighbour(i) == peer;
      EBUF_LOOP for (u32 bank = 0; bank < 2 && !is_neighbour; ++bank) {
        store_header(inbox(dev_comm, peer, kControl, EBUF_SIGNAL(header, bank * kHeaderWords)), {});
      }
      return true;
    });
  }

  Coop coop_;
  const OpContext& op_;
  const CollectiveArgs& args_;
  const Hosts& hosts_;
  const Rails& rails_;
};

}  // namespace ebuf
