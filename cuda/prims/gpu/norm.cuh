// RMSNorm by a block: a warp takes a chunk, and a lane a column.
#pragma once

namespace ebuf {

constexpr u32 kMaxNormChunks = kMaxNormRowBytes / kNormChunkBytes;

EBUF_FN float* chunk_memory() {
  __shared__ float squares[kMaxNormChunks];
  return squares;
}

EBUF_FN float sum_columns(float x) {
  EBUF_UNROLL for (u32 step = kNormColumns / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// Normalises rows of any length, one at a time.
template <class T, bool kAligned>
EBUF_COLD void normalize_any_rows(Norm job) {
  using Column = NormColumn<T, kAligned>;
  const Coop coop;
  float* squares = chunk_memory();
  const u32 chunks = job.num_chunks(), warps = coop.block_coops();
  EBUF_LOOP for (u32 row = 0; row < job.bytes; row += job.row_bytes) {
    EBUF_LOOP for (u32 chunk = coop.warp_id(); chunk < chunks; chunk += warps) {
      const float sum = sum_columns(
          Column::update_residual(job, row, chunk * kNormChunkBytes + coop.lane() * 16));
      if (coop.lane() == 0) squares[chunk] = sum;
    }
    __syncthreads();
    float total = 0;
    for (u32 chunk = coop.lane(); chunk < chunks; chunk += kWarp) total += squares[chunk];
    const float scale = job.scale<T>(sum_columns(total));
    EBUF_LOOP for (u32 chunk = coop.warp_id(); chunk < chunks; chunk += warps) {
      Column::write_output(job, row, chunk * kNormChunkBytes + coop.lane() * 16, scale);
    }
    __syncthreads();
  }
}

// Normalises aligned rows with a warp for each chunk. The rows stay in registers while the next
// ones load.
template <class T>
EBUF_FN void normalize_held_rows(Coop coop, const Norm& job) {
  using Column = NormColumn<T, true>;
  constexpr u32 kPrefetchSteps = 4;
  const u32 chunks = job.num_chunks(), rows_at_once = coop.block_coops() / chunks;
  const u32 own_row = coop.warp_id() / chunks, step = rows_at_once * job.row_bytes;
  const u32 offset = (coop.warp_id() - own_row * chunks) * kNormChunkBytes + coop.lane() * 16;
  // A warp without a row works on one of no bytes.
  const auto width = [&](u32 row) {
    return own_row < rows_at_once && row < job.bytes ? job.row_bytes : 0;
  };

  u32 row = own_row * job.row_bytes, bank = 0;
  Column next, next_residual, weights;
  next.load(job.rows + row, offset, width(row));
  next_residual.load(job.residual + row, offset, width(row));
  weights.load(job.weight, offset, width(row));
  EBUF_LOOP for (u32 first = 0; first < job.bytes; first += step, row += step, bank ^= kWarp) {
    Column column = next;
    const Column residual = next_residual;
    next.load(job.rows + row + step, offset, width(row + step));
    next_residual.load(job.residual + row + step, offset, width(row + step));
    const u32 ahead = row + kPrefetchSteps * step;
    Column::each_line(offset, coop.lane() % 8 ? 0 : width(ahead),
                      [&](u32, u32 from) { prefetch(job.residual + ahead + from); });

    const float sum = sum_columns(column.add(residual));
    column.store(job.residual + row, offset, width(row));
    // With two banks, a row needs one barrier.
    float* squares = chunk_memory() + bank;
    if (coop.lane() == 0) squares[coop.warp_id()] = sum;
    __syncthreads();
    const bool counts = coop.lane() < chunks && width(row);
    column.multiply(job.scale<T>(sum_columns(counts ? squares[own_row * chunks + coop.lane()] : 0)),
                    weights);
    column.store(job.rows + row, offset, width(row));
  }
}

// The block must have a barrier between any two calls.
template <class T>
EBUF_FN void add_and_normalize(Coop coop, const Norm& job) {
  if (EBUF_RARELY(!job.is_aligned())) return normalize_any_rows<T, false>(job);
  if (EBUF_RARELY(job.num_chunks() > coop.block_coops())) return normalize_any_rows<T, true>(job);
  normalize_held_rows<T>(coop, job);
}

}  // namespace ebuf
