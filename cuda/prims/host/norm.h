// RMSNorm by a CPU thread, which adds in the same order as a GPU's warps.
#pragma once

namespace ebuf {

inline float sum_columns(float (&sums)[kNormColumns]) {
  for (u32 step = kNormColumns / 2; step; step /= 2) {
    for (u32 i = 0; i < step; ++i) sums[i] += sums[i + step];
  }
  return sums[0];
}

template <class T, bool kAligned>
void normalize_rows(const Norm& job) {
  using Column = NormColumn<T, kAligned>;
  for (u32 row = 0; row < job.bytes; row += job.row_bytes) {
    float totals[kNormColumns] = {};
    for (u32 chunk = 0; chunk < job.num_chunks(); ++chunk) {
      float sums[kNormColumns];
      for (u32 i = 0; i < kNormColumns; ++i)
        sums[i] = Column::update_residual(job, row, chunk * kNormChunkBytes + 16 * i);
      totals[chunk % kNormColumns] += sum_columns(sums);
    }
    const float scale = job.scale<T>(sum_columns(totals));
    for (u32 chunk = 0; chunk < job.num_chunks(); ++chunk) {
      for (u32 i = 0; i < kNormColumns; ++i)
        Column::write_output(job, row, chunk * kNormChunkBytes + 16 * i, scale);
    }
  }
}

template <class T>
void add_and_normalize(Coop, const Norm& job) {
  job.is_aligned() ? normalize_rows<T, true>(job) : normalize_rows<T, false>(job);
}

}  // namespace ebuf
