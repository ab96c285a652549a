// How ranks find each other's tensors in registered allocations, which the peers have mapped.
//
// A call on such tensors has the plan and the header of one through the workspace, but for the bit
// `kHeaderRegistered`. A rank that sets it also tells its peers where its tensors are. If every
// rank does, all run zero-copy. Otherwise they follow the plan, as a rank without registered
// tensors does from the start.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

// A word each for a rank's input and output.
struct TensorPair {
  u64 of[2];
};

// A block's search for the peers' tensors. Construct it ahead of the `Collective`, so that its
// loads are in flight while the previous kernel ends, and then call `find`.
class RegisteredTensors {
 public:
  // `addresses` are those of this rank's tensors.
  EBUF_FN RegisteredTensors(Coop coop, const Registered& tensors, const CollectiveArgs& args,
                            TensorPair addresses)
      : coop_(coop), tensors_(tensors), args_(args) {
    // Ranks mostly register their allocations in the same order, so each thread loads the mappings
    // that one rank would then have.
    coop.each(lesser(kCoopThreads, u32{args.capacity}), [&](u32 step) {
      guessed_slot_ = (args.rank + step) % args.capacity;
      guessed_ = mappings(guessed_slot_, ours());
    });
    // A graph may date from before the mappings, or from other ones.
    const TensorPair found = addresses_in(mappings(args.rank, ours()), ours());
    is_mapped_ = (found.of[0] == addresses.of[0]) & (found.of[1] == addresses.of[1]);
  }

  // Coop-wide, as the `agree` of an ordered collective. If all ranks' tensors are mapped, it gives
  // a `DevComm` in which `kHeap` is each rank's input and `kWorkspace` its output; zero-copy has no
  // other use for those two bases. Otherwise it gives null.
  EBUF_FN const DevComm* find(Collective& collective) const {
    const OpContext& op = collective.op;
    bool has_opened = false;
    const auto post = [&] {
      has_opened = true;
      return collective.each_peer([&](u32 peer) { return post_locations(op, peer), true; });
    };
    const DevComm* found = nullptr;
    collective.agree(post, [&] {
      TensorPair locations{};
      u32 loaded = kMaxRanks;  // the rank whose `locations` this thread has, whole
      bool are_mapped = is_mapped_;
      const auto has_answered = [&](u32 peer) {
        const bool is_ours = peer == op.dev_comm->rank;
        const u64 word = is_ours ? 0 : load_flag(header_of(op, peer) + 1);
        const bool has_posted = load_locations(op, peer, locations);
        loaded = has_posted ? peer : kMaxRanks;
        if (has_posted) are_mapped &= locations.of[0] != kNone;
        // A peer that has failed may have zeroed its header.
        const bool is_unregistered = word && !(word & kHeaderRegistered);
        are_mapped &= !is_unregistered;
        return has_posted || is_unregistered;
      };
      if (!wait_for_ranks(coop_, op, 0, has_answered)) return false;
      if (!coop_.all(kCoopThreads, [&](u32) { return are_mapped; })) return true;

      DevComm& own = writable_dev_comm(*op.dev_comm);
      collective.each_rank([&](u32 peer) {
        if (EBUF_RARELY(loaded != peer)) load_locations(op, loaded = peer, locations);
        const TensorPair theirs = addresses_of(own.peers[peer].number, locations);
        own.peers[peer].base[kHeap] = theirs.of[0];
        own.peers[peer].base[kWorkspace] = theirs.of[1];
        return true;
      });
      found = &own;
      coop_.first([&] {
        if (has_opened)
          Recorder(own, args_.ticket, op.sequence).describe(tensors_.what, args_.size);
      });
      return true;
    });
    return found;
  }

 private:
  // Each word that is posted has this many bits of a location, under the number of calls so far.
  // So it needs no fence.
  static constexpr u32 kPartBits = 2 * 64 / kTensorWords, kParts = kTensorWords / 2;
  static constexpr u64 kPartMask = (u64{1} << kPartBits) - 1;

  EBUF_FN TensorPair ours() const { return {tensors_.input, tensors_.output}; }

  EBUF_FN static u64 signal_of(const OpContext& op) {
    return EBUF_SIGNAL(tensors, op.sequence % 2 * kTensorWords);
  }
  EBUF_FN static const u64* header_of(const OpContext& op, u32 peer) {
    return at<u64>(inbox(*op.dev_comm, peer, kControl, header_signal(op)));
  }

  // One thread. Tensors that are not mapped have the location kNone.
  EBUF_FN void post_locations(const OpContext& op, u32 peer) const {
    u64* words = at<u64>(outbox(*op.dev_comm, peer, kControl, signal_of(op)));
    const auto word = [&](u64 location, u32 part) {
      return (op.sequence + 1) << kPartBits |
             ((is_mapped_ ? location : kNone) >> part * kPartBits & kPartMask);
    };
    EBUF_UNROLL for (u32 part = 0; part < kParts; ++part) {
      store_flags(words + 2 * part, word(tensors_.input, part), word(tensors_.output, part));
    }
  }

  // One thread: false unless all of the rank's words have arrived.
  EBUF_FN bool load_locations(const OpContext& op, u32 peer, TensorPair& locations) const {
    if (peer == op.dev_comm->rank) return locations = ours(), true;
    const u64* words = at<u64>(inbox(*op.dev_comm, peer, kControl, signal_of(op)));
    TensorPair parts[kParts];
    EBUF_UNROLL for (u32 part = 0; part < kParts; ++part) {
      load_flags(words + 2 * part, parts[part].of[0], parts[part].of[1]);
    }
    u64 difference = 0;
    locations = {};
    EBUF_UNROLL for (u32 i = 0; i < kTensorWords; ++i) {
      const u64 word = parts[i / 2].of[i % 2];
      difference |= word ^ (op.sequence + 1) << kPartBits;
      locations.of[i % 2] |= (word & kPartMask) << i / 2 * kPartBits;
    }
    return difference <= kPartMask;
  }

  // Where this rank has mapped the allocations of a rank slot's tensors, or 0.
  EBUF_FN TensorPair mappings(u32 slot, TensorPair locations) const {
    const u64* table = at<const u64>(tensors_.mappings);
    return {table[mapping_index(slot, registration_of(locations.of[0]))],
            table[mapping_index(slot, registration_of(locations.of[1]))]};
  }

  EBUF_FN static TensorPair addresses_in(TensorPair mappings, TensorPair locations) {
    const auto address = [&](u32 i) {
      return mappings.of[i] ? mappings.of[i] + offset_in_registration(locations.of[i]) : 0;
    };
    return {address(0), address(1)};
  }

  EBUF_FN TensorPair addresses_of(u32 slot, TensorPair locations) const {
    const u64 difference = (locations.of[0] ^ tensors_.input) | (locations.of[1] ^ tensors_.output);
    const bool is_guessed = slot == guessed_slot_ && registration_of(difference) == 0;
    return addresses_in(is_guessed ? guessed_ : mappings(slot, locations), locations);
  }

  Coop coop_;
  const Registered& tensors_;
  const CollectiveArgs& args_;
  u32 guessed_slot_ = kMaxRanks;
  TensorPair guessed_{};
  bool is_mapped_;
};

}  // namespace ebuf
