// A fetch in a job where some heaps are not mapped, which is a collective: only a rank's own
// kernels can read its table for such a peer.
//
// A tile has some of each rank's indices, and one segment of their rows. In its first shot a rank
// tells each such peer which rows it wants, and in the second the peer sends those, packed. So a
// cell has a count, an entry for each wanted row, and the answers to the reader's own entries.
#pragma once

#include "coll/sharded/layout.cuh"
#include "coll/workspace.cuh"
#include "fetch/direct.cuh"

namespace ebuf {

class FetchTiles {
 public:
  EBUF_FN FetchTiles(Coop coop, const Collective& collective, const FetchArgs& args)
      : coop_(coop),
        collective_(collective),
        args_(args),
        segment_(lesser(args.row_bytes, dev_comm().cell_bytes - 32)),
        num_segments_((args.row_bytes + segment_ - 1) / segment_),
        num_rows_(lesser((dev_comm().cell_bytes - 16) / (8 + segment_), kMostRows)) {}

  EBUF_FN u32 count(u64 num_indices) const {
    return (num_indices + num_rows_ - 1) / num_rows_ * num_segments_;
  }

  EBUF_FN bool move(u32 item) const {
    const Tile tile(collective_, item);
    const u32 first = item / num_segments_ * num_rows_, begin = item % num_segments_ * segment_;
    const u32 count = clip(first, num_rows_, args_.num_indices);
    const u32 bytes = clip(begin, segment_, args_.row_bytes);
    const RankAddresses out = tile.remote_cells(), in = tile.local_cells();
    const auto ask = [&](u32 peer) {
      const u64 asked = write_entries(peer, out.of(dev_comm(), peer), first, count);
      return asked != kNone && tile.announce(peer, 1, 0, 8 * (1 + asked));
    };
    if (!tile.await_slot() || !collective_.once([&] { return collective_.each_peer(ask); }))
      return false;
    bool ok = true;
    const auto fetch = [&](u32 index, u32 rows) {
      ok = ok && fetch_mapped(coop_, collective_.op, &args_, first + index, rows);
    };
    collective_.each_piece(begin == 0 ? count : 0, fetch, (kPieceBytes + segment_ - 1) / segment_);
    if (!collective_.all_of_item(ok) ||
        !collective_.once([&] { return tile.await_peers(1, EveryRank{}); }))
      return false;

    const u64 table = peer_ptr(dev_comm(), dev_comm().rank, args_.table + begin);
    each_entry(in, [&](u32 peer, u32 index, u32 row, u32) {
      const u64 answer = out.of(dev_comm(), peer) + answers() + index * bytes;
      if (row < args_.rows_per_rank)
        copy_out_of_line(answer, table + u64{row} * args_.row_bytes, bytes);
    });
    const auto answered = [&](u32 peer) { return num_entries(in, peer) * bytes; };
    if (!tile.exchange(2, answers(), answered)) return false;

    each_entry(out, [&](u32 peer, u32 index, u32, u32 position) {
      const u64 answer = in.of(dev_comm(), peer) + answers() + index * bytes;
      if (position < args_.num_indices)
        copy_out_of_line(args_.output + u64{position} * args_.row_bytes + begin, answer, bytes);
    });
    return tile.consume();
  }

 private:
  // One thread goes through a tile's indices for each peer.
  static constexpr u32 kMostRows = 256;

  EBUF_FN const DevComm& dev_comm() const { return collective_.dev_comm(); }
  EBUF_FN bool is_mapped(u32 peer) const { return dev_comm().peers[peer].base[kHeap]; }
  EBUF_FN u32 answers() const { return (8 * (1 + num_rows_) + 15) / 16 * 16; }

  // One thread: writes to a cell the rows that a peer is to send, each over its index's position.
  // Gives their number, or kNone after a fault.
  EBUF_FN u64 write_entries(u32 peer, u64 cell, u32 first, u32 count) const {
    if (is_mapped(peer)) return 0;
    u64* words = at<u64>(cell);
    u64 asked = 0;
    EBUF_LOOP for (u32 position = first; position < first + count; ++position) {
      const TableRow found = find_row(collective_.op, args_, position, load_index(args_, position));
      if (found.owner == TableRow::kNobody) return kNone;
      if (found.owner == peer) words[++asked] = u64{found.row} << 32 | position;
    }
    return words[0] = asked;
  }

  EBUF_FN u32 num_entries(const RankAddresses& cells, u32 peer) const {
    if (is_mapped(peer)) return 0;
    return lesser<u64>(*at<const u64>(cells.of(dev_comm(), peer)), num_rows_);
  }

  // Coop-wide: calls `f(peer, index, row, position)` for each entry in the peers' `cells`.
  template <class F>
  EBUF_FN void each_entry(const RankAddresses& cells, F f) const {
    EBUF_LOOP for (u32 step = 1; step < dev_comm().num_ranks; ++step) {
      const u32 peer = rank_after(dev_comm(), step), count = num_entries(cells, peer);
      const auto visit = [&](u32 first, u32 entries) {
        EBUF_LOOP for (u32 index = first; index < first + entries; ++index) {
          const u64 entry = at<const u64>(cells.of(dev_comm(), peer))[1 + index];
          f(peer, index, entry >> 32, static_cast<u32>(entry));
        }
      };
      collective_.each_piece(count, visit, 1);
    }
  }

  Coop coop_;
  const Collective& collective_;
  const FetchArgs& args_;
  u32 segment_;
  u32 num_segments_;
  u32 num_rows_;
};

EBUF_FN void fetch_tiles(Coop coop, const FetchArgs& args) {
  Collective collective(coop, args.collective, false);
  collective.allow_by_block();
  // Every rank has as many tiles as the one with the most indices.
  u64 most_indices = args.num_indices;
  const auto none = [](u32) { return u64{0}; };
  collective.agree([&] { return post_split_sizes(collective, none, none, most_indices); },
                   [&] { return match_split_sizes(collective, none, none, most_indices); });
  const FetchTiles tiles(coop, collective, args);
  const u32 count = tiles.count(most_indices);
  collective.run(count, count, [&](u32 item) { return tiles.move(item); }, [] { return true; });
}

}  // namespace ebuf
