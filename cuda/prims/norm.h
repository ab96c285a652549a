// Residual add and RMSNorm, the same bit for bit on every target. `gpu/norm.cuh` and `host/norm.h`
// define the block-wide `add_and_normalize<T>(coop, job)`.
//
// A row's squares are summed in f32, in chunks. Each of 32 columns adds up its 16 bytes of each of
// a chunk's lines, and the columns are added in pairs 16, 8, 4, 2 and 1 apart. The chunks' sums are
// then dealt out to 32 columns, and added likewise.
#pragma once

#include <math.h>

#include "prims/rows.h"

namespace ebuf {

constexpr u32 kNormColumns = 32;
constexpr u32 kNormLines = 2;
constexpr u32 kNormLineBytes = kNormColumns * 16;
constexpr u32 kNormChunkBytes = kNormLines * kNormLineBytes;

// A job that adds `rows` to `residual`, and replaces `rows` with the sum, normalised and times
// `weight`.
struct Norm {
  u64 rows;
  u64 residual;
  u64 weight;
  u32 bytes;
  u32 row_bytes;
  float epsilon;

  EBUF_FN bool is_aligned() const { return (rows | residual | weight | row_bytes) % 16 == 0; }

  EBUF_FN u32 num_chunks() const { return (row_bytes + kNormChunkBytes - 1) / kNormChunkBytes; }

  template <class T>
  EBUF_FN float scale(float squares) const {
    return 1.0f / sqrtf(squares / static_cast<float>(row_bytes / sizeof(T)) + epsilon);
  }
};

// One column of a chunk. Past the row's end it holds zeros, which add nothing.
template <class T, bool kAligned>
struct NormColumn {
  static constexpr u32 kCount = 16 / sizeof(T);
  Vector lines[kNormLines] = {};

  // Calls `f(line, offset)` for each of the column's lines that is within the row.
  template <class F>
  EBUF_FN static void each_line(u32 offset, u32 row_bytes, F f) {
    EBUF_UNROLL for (u32 line = 0; line < kNormLines; ++line) {
      if (offset + line * kNormLineBytes < row_bytes) f(line, offset + line * kNormLineBytes);
    }
  }

  EBUF_FN void load(u64 row, u32 offset, u32 row_bytes) {
    each_line(offset, row_bytes, [&](u32 line, u32 from) {
      if constexpr (kAligned) {
        lines[line] = load_vector(row + from);
      } else {
        T items[kCount] = {};
        EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
          if (from + i * sizeof(T) < row_bytes) items[i] = at<const T>(row + from)[i];
        }
        memcpy(&lines[line], items, 16);
      }
    });
  }

  EBUF_FN void store(u64 row, u32 offset, u32 row_bytes) const {
    each_line(offset, row_bytes, [&](u32 line, u32 to) {
      if constexpr (kAligned) {
        store_vector(row + to, lines[line]);
      } else {
        T items[kCount];
        memcpy(items, &lines[line], 16);
        EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) {
          if (to + i * sizeof(T) < row_bytes) at<T>(row + to)[i] = items[i];
        }
      }
    });
  }

  // Adds `other` and rounds, and gives the sum of the results' squares.
  EBUF_FN float add(const NormColumn& other) {
    float squares = 0;
    EBUF_UNROLL for (u32 line = 0; line < kNormLines; ++line) {
      Accumulator<T, Vector> sum;
      sum.template add<kSum>(lines[line], true);
      sum.template add<kSum>(other.lines[line], false);
      lines[line] = sum.finish();
      sum.template add<kSum>(lines[line], true);
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) squares += sum.values[i] * sum.values[i];
    }
    return squares;
  }

  EBUF_FN void multiply(float scale, const NormColumn& weights) {
    EBUF_UNROLL for (u32 line = 0; line < kNormLines; ++line) {
      Accumulator<T, Vector> x, w;
      x.template add<kSum>(lines[line], true);
      w.template add<kSum>(weights.lines[line], true);
      EBUF_UNROLL for (u32 i = 0; i < kCount; ++i) x.values[i] = x.values[i] * scale * w.values[i];
      lines[line] = x.finish();
    }
  }

  // Step 1, for the row at byte `row` of the job: adds it to the residual, and gives the column's
  // sum of squares.
  EBUF_FN static float update_residual(const Norm& job, u32 row, u32 offset) {
    NormColumn column, residual;
    column.load(job.rows + row, offset, job.row_bytes);
    residual.load(job.residual + row, offset, job.row_bytes);
    const float squares = column.add(residual);
    column.store(job.residual + row, offset, job.row_bytes);
    return squares;
  }

  // Step 2: writes the residual, times `scale` and the weight, over the row.
  EBUF_FN static void write_output(const Norm& job, u32 row, u32 offset, float scale) {
    NormColumn column, weights;
    column.load(job.residual + row, offset, job.row_bytes);
    weights.load(job.weight, offset, job.row_bytes);
    column.multiply(scale, weights);
    column.store(job.rows + row, offset, job.row_bytes);
  }
};

}  // namespace ebuf

#ifdef __CUDACC__
#include "gpu/norm.cuh"
#else
#include "host/norm.h"
#endif
