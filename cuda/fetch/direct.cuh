// A fetch from mapped peers: each rank reads rows straight from their tables, and no peer takes
// part. Rank slot r has the rows from r * `rows_per_rank` on.
#pragma once

#include "coll/frame.cuh"

namespace ebuf {

struct TableRow {
  static constexpr u32 kNobody = ~0u;

  u32 owner;  // among the active ranks, or kNobody after a fault
  u32 row;
};

// Records the fault of an index that is out of range, or of an inactive rank's.
EBUF_COLD void reject_index(OpContext op, u32 position, u64 index, u32 rows_per_rank) {
  const DevComm& dev_comm = *op.dev_comm;
  const u64 num_rows = u64{rows_per_rank} * dev_comm.capacity;
  if (index >= num_rows)
    return fail_with(op, kFaultBadIndex, dev_comm.rank, position, index, num_rows);
  fail_with(op, kFaultNoPeer, dev_comm.rank, static_cast<u32>(index) / rows_per_rank, false, 0);
}

EBUF_FN u64 load_index(const FetchArgs& args, u32 position) {
  return args.index_bytes == 8 ? at<const int64_t>(args.indices)[position]
                               : at<const int32_t>(args.indices)[position];
}

// One thread: the row that an index names. Every use reads and checks the index, since a peer can
// write a symmetric tensor of indices at any time.
EBUF_FN TableRow find_row(const OpContext& op, const FetchArgs& args, u32 position, u64 index) {
  const DevComm& dev_comm = *op.dev_comm;
  const bool is_in_range = index < u64{args.rows_per_rank} * dev_comm.capacity;
  const u32 slot = is_in_range ? static_cast<u32>(index) / args.rows_per_rank : 0;
  if (EBUF_RARELY(!is_in_range || !is_active(dev_comm, slot))) {
    reject_index(op, position, index, args.rows_per_rank);
    return {TableRow::kNobody, 0};
  }
  return {active_before(dev_comm, slot), static_cast<u32>(index) - slot * args.rows_per_rank};
}

// Where this rank can read a row, or 0 if its owner's heap is not mapped.
EBUF_FN u64 row_address(const DevComm& dev_comm, const FetchArgs& args, TableRow found) {
  return peer_ptr(dev_comm, found.owner, args.table + u64{found.row} * args.row_bytes);
}

// Coop-wide: as `fetch_mapped`, word by word, for rows that are too short to keep a coop busy. A
// thread has the loads of several words in flight.
template <class Word>
EBUF_FN bool fetch_short_rows(Coop coop, const OpContext& op, const FetchArgs& args, u32 first,
                              u32 count) {
  constexpr u32 kBatch = 4;
  const u32 words = args.row_bytes / sizeof(Word), total = count * words;
  Word* output = at<Word>(args.output + u64{first} * args.row_bytes);
  const u32 batches = (total + kBatch * kCoopThreads - 1) / (kBatch * kCoopThreads);
  return coop.all(batches * kCoopThreads, [&](u32 i) {
    const u32 own = i / kCoopThreads * kBatch * kCoopThreads + i % kCoopThreads;
    const auto across = [&](auto f) {
      EBUF_UNROLL for (u32 k = 0; k < kBatch; ++k) {
        if (own + k * kCoopThreads < total) f(k, own + k * kCoopThreads);
      }
    };
    u64 rows[kBatch] = {};
    bool ok = true;
    across([&](u32 k, u32 word) { rows[k] = load_index(args, first + word / words); });
    across([&](u32 k, u32 word) {
      const TableRow found = find_row(op, args, first + word / words, rows[k]);
      ok &= found.owner != TableRow::kNobody;
      rows[k] = ok ? row_address(*op.dev_comm, args, found) : 0;
    });
    Word values[kBatch] = {};
    across([&](u32 k, u32 word) {
      if (rows[k]) values[k] = at<const Word>(rows[k])[word % words];
    });
    across([&](u32 k, u32 word) {
      if (rows[k]) output[word] = values[k];
    });
    return ok;
  });
}

struct alignas(16) Words16 {
  u64 words[2];
};

// Coop-wide: of `count` indices from `first`, copies the rows whose owners are mapped.
EBUF_COLD bool fetch_mapped(Coop coop, OpContext op, const FetchArgs* call, u32 first, u32 count) {
  const FetchArgs& args = *call;
  if ((args.table | args.output | args.row_bytes) % 16 == 0 && args.row_bytes < kPieceBytes / 2)
    return fetch_short_rows<Words16>(coop, op, args, first, count);
  if (args.row_bytes < kLongRunBytes) return fetch_short_rows<u8>(coop, op, args, first, count);
  EBUF_LOOP for (u32 position = first; position < first + count; ++position) {
    const u64 row = coop.one([&] {
      const TableRow found = find_row(op, args, position, load_index(args, position));
      return found.owner == TableRow::kNobody ? kNone : row_address(*op.dev_comm, args, found);
    });
    if (row == kNone) return false;
    if (row) copy_out_of_line(args.output + u64{position} * args.row_bytes, row, args.row_bytes);
  }
  return true;
}

EBUF_FN void fetch_direct(Coop coop, const FetchArgs& args) {
  prefetch_in_grid(args.indices, lesser(args.num_indices, 1u << 20) * args.index_bytes);
  Collective frame(coop, args.collective, false);
  frame.go_alone();
  const u32 step = args.rows_per_item;
  const auto work = [&](u32 item) {
    return fetch_mapped(coop, frame.op, &args, item * step,
                        clip(item * step, step, args.num_indices));
  };
  frame.run((args.num_indices + step - 1) / step, 0, work, [] { return true; });
}

}  // namespace ebuf
