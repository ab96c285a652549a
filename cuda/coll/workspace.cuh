// The signals by which collectives take turns in the workspace, and in each other's tensors.
//
// Each rank's workspace has a part for every rank, and each part is a ring of cells. Tiles are
// numbered across collectives, and a tile uses the cell with the same index, `slot_`, in every
// ring. Its data moves in one or two *shots*, each with a signal. When every rank has signalled
// that it has consumed the tile, its cells are free again.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

struct EveryRank {
  EBUF_FN bool operator()(u32) const { return true; }
};

// One tile's use of its cells: `await_slot`; for each shot a write to the cells and an `exchange`
// (or `announce` and `await`, within `Collective::once`); and one of the `consume` methods.
class Tile {
 public:
  // `index` counts the tiles of this collective.
  EBUF_FN Tile(const Collective& collective, u32 index)
      : collective_(collective),
        number_(collective.first_tile() + index),
        slot_(number_ % collective.dev_comm().num_tile_slots) {}

  EBUF_FN u64 cell() const { return u64{slot_} * dev_comm().cell_bytes; }
  // Our cell in each rank's workspace.
  EBUF_FN RankAddresses remote_cells(u64 offset = 0) const {
    return {kOutbox + kCollectives, cell() + offset, 0};
  }
  // Each rank's cell in our workspace.
  EBUF_FN RankAddresses local_cells(u64 offset = 0) const {
    return {kInbox + kCollectives, cell() + offset, 0};
  }
  // Each rank's own cell in its own workspace.
  EBUF_FN RankAddresses owner_cells(u64 offset = 0) const {
    return {kWorkspace, cell() + offset, dev_comm().part_bytes};
  }

  // Waits until every rank, this one too, has consumed the previous tile in these cells.
  EBUF_FN bool await_slot() const {
    const u64 lap = dev_comm().num_tile_slots;
    return number_ < lap || collective_.once([&] {
      return collective_.await_signals(0, EBUF_SIGNAL(tile_consumed, slot_), number_ - lap + 1,
                                       EveryRank{});
    });
  }

  // One thread: tells a peer that shot 1 or 2 is ready, in `bytes` at `offset` in the cell.
  EBUF_FN bool announce(u32 peer, u32 shot, u32 offset, u32 bytes) const {
    return signal_after(op(), peer, {kCollectives, cell() + offset, bytes},
                        EBUF_SIGNAL(tile_ready, slot_), 2 * number_ + shot);
  }

  // One thread: waits until a peer has announced the shot.
  EBUF_FN bool await(u32 peer, u32 shot) const {
    return wait_until(op(), peer, EBUF_SIGNAL(tile_ready, slot_), 2 * number_ + shot);
  }

  // Waits until the peers that are `wanted(peer)` have announced the shot.
  template <class Wanted>
  EBUF_FN bool await_peers(u32 shot, Wanted wanted) const {
    return collective_.await_signals(1, EBUF_SIGNAL(tile_ready, slot_), 2 * number_ + shot, wanted);
  }

  // Announces `bytes(peer)` to every peer, and waits for them all.
  template <class Bytes>
  EBUF_FN bool exchange(u32 shot, u32 offset, Bytes bytes) const {
    const auto tell = [&](u32 peer) { return announce(peer, shot, offset, bytes(peer)); };
    return collective_.once(
        [&] { return collective_.each_peer(tell) && await_peers(shot, EveryRank{}); });
  }

  // Tells every rank that we are done with the cells. It is for a tile that has waited for every
  // peer.
  EBUF_FN bool consume() const {
    const auto notify = [&](u32 peer) { return signal_consumed(peer); };
    return collective_.once([&] { return collective_.each_rank(notify); });
  }

  // As `consume`, for a tile that did not wait for every peer. The next tile in these cells may not
  // either, so only the signal to ourselves keeps that tile's signals behind these. That signal
  // goes last.
  EBUF_FN bool consume_in_order() const {
    const auto notify = [&](u32 peer) { return signal_consumed(peer); };
    const auto notify_self = [&](u32 peer) { return peer != dev_comm().rank || notify(peer); };
    return collective_.once(
        [&] { return collective_.each_peer(notify) && collective_.each_rank(notify_self); });
  }

  // As `consume`, for a tile that did not use the cells, and so needs no fence.
  EBUF_FN bool consume_unused() const {
    return collective_.each_rank([&](u32 peer) {
      const bool sent = put_word(op(), peer, EBUF_SIGNAL(tile_consumed, slot_), number_ + 1);
      ring_doorbell(dev_comm().peers[peer].doorbell);
      return sent;
    });
  }

 private:
  EBUF_FN const DevComm& dev_comm() const { return collective_.dev_comm(); }
  EBUF_FN const OpContext& op() const { return collective_.op; }
  EBUF_FN bool signal_consumed(u32 peer) const {
    return signal(op(), peer, EBUF_SIGNAL(tile_consumed, slot_), number_ + 1);
  }

  const Collective& collective_;
  u64 number_;
  u32 slot_;
};

// `copy_rows`, shared among the coops that have the tile.
EBUF_FN void copy_tile_rows(Coop coop, const Collective& collective, const DevComm& ranks,
                            RankAddresses to, RankAddresses from, Rows rows) {
  collective.each_piece(rows.row_bytes, [&](u32 first, u32 bytes) {
    const u32 rest = rows.tile_bytes - lesser(first, rows.tile_bytes);
    copy_rows(coop, ranks, to + first, from + first, {rows.steps, bytes, rows.stride, rest});
  });
}

EBUF_FN bool no_peer_has_failed(const Collective& collective) {
  return collective.each_peer([&](u32 peer) { return peer_has_not_failed(collective.op, peer); });
}

// Ends a collective on symmetric tensors once no peer reads or writes ours.
EBUF_FN bool release_tensors(const Collective& collective) {
  const OpContext& op = collective.op;
  const u64 finished = EBUF_SIGNAL(finished, 0), value = op.sequence + 1;
  return collective.each_peer([&](u32 peer) { return signal(op, peer, finished, value); }) &&
         collective.await_signals(1, finished, value, EveryRank{}) &&
         no_peer_has_failed(collective);
}

}  // namespace ebuf
