// The bulk primitives of `../tiles.h` for a CPU thread.
#pragma once

#ifdef __SANITIZE_THREAD__
extern "C" void __tsan_read_range(const void*, unsigned long);
extern "C" void __tsan_write_range(void*, unsigned long);
#endif

namespace ebuf {

inline void copy(Coop, u64 to, u64 from, u64 bytes) {
  if (bytes == 0) return;  // the pointers may be null
#ifdef __SANITIZE_THREAD__
  // The sanitizer is told to ignore `memcpy`, because Rust code that it cannot follow calls it too.
  __tsan_read_range(at<const void>(from), bytes);
  __tsan_write_range(at<void>(to), bytes);
#endif
  std::memcpy(at<void>(to), at<const void>(from), bytes);
}

inline void copy_out_of_line(u64 to, u64 from, u64 bytes) { copy({}, to, from, bytes); }

inline void copy_with_block(Coop coop, u64 to, u64 from, u32 bytes) { copy(coop, to, from, bytes); }
inline void help_to_copy(Coop) {}
inline void dismiss_helpers(Coop) {}

inline void fill(Coop, u64 to, u64 bytes, u8 value) {
  if (bytes) std::memset(at<void>(to), value, bytes);
}

inline void copy_with_grid(Coop coop, u64 to, u64 from, u64 bytes, u64*) {
  const u64 part = (bytes / coop.count() + 64) & ~u64{63};
  const u64 first = part * coop.index();
  copy(coop, to + first, from + first, clip(first, part, bytes));
}

inline void copy_rows(Coop coop, const DevComm& dev_comm, RankAddresses to, RankAddresses from,
                      Rows rows) {
  for (u32 step = rows.steps.begin; step < rows.steps.end; ++step) {
    const u32 peer = rank_after(dev_comm, step);
    copy(coop, to.of(dev_comm, peer), from.of(dev_comm, peer), rows.bytes(peer));
  }
}

inline void copy_to_ranks(Coop coop, const DevComm& dev_comm, RankAddresses to, Steps steps,
                          u64 also, u64 from, u32 bytes) {
  copy_rows(coop, dev_comm, to, {kNoBase, from, 0}, {steps, bytes, 0, bytes});
  if (also) copy(coop, also, from, bytes);
}

// Reduces `kCount` elements from `offset`, few enough that the running results stay in registers.
// `divisor` is 0 unless it is an average.
template <class T, u32 kReduction, u32 kCount>
void reduce_block(const u64* sources, u32 num_ranks, float divisor, u64 output, u32 offset) {
  Wide<T> sums[kCount];
  const T* first = at<const T>(sources[0] + offset);
  for (u32 i = 0; i < kCount; ++i) sums[i] = widen(first[i]);
  for (u32 peer = 1; peer < num_ranks; ++peer) {
    const T* source = at<const T>(sources[peer] + offset);
    for (u32 i = 0; i < kCount; ++i) sums[i] = combine<kReduction>(sums[i], widen(source[i]));
  }
  if (kReduction == kSum && divisor != 0) {
    Wide<T> scaled[kCount] = {};
    for (u32 peer = 0; peer < num_ranks; ++peer) {
      const T* source = at<const T>(sources[peer] + offset);
      for (u32 i = 0; i < kCount; ++i) scaled[i] += scale_down(widen(source[i]));
    }
    for (u32 i = 0; i < kCount; ++i) sums[i] = average(sums[i], scaled[i], divisor);
  }
  T* results = at<T>(output + offset);
  for (u32 i = 0; i < kCount; ++i) {
    if constexpr (sizeof(T) == 2) {
      narrow(sums[i], results[i]);
    } else {
      results[i] = sums[i];
    }
  }
}

template <class T, u32 kReduction>
void reduce_all(const DevComm& dev_comm, const Reduction& job) {
  constexpr u32 kCount = 256 / sizeof(Wide<T>);
  constexpr u32 kChunkBytes = 8192;  // a chunk is copied to the peers while it is in the L1 cache
  const u32 num_ranks = dev_comm.num_ranks;
  const float divisor = job.reduction == kAvg ? dev_comm.divisor : 0;
  u64 sources[kMaxRanks];
  sources[0] = 0;
  for (u32 peer = 0; peer < num_ranks; ++peer) sources[peer] = job.source(dev_comm, peer);
  for (u32 begin = 0; begin < job.bytes; begin += kChunkBytes) {
    const u32 end = lesser(begin + kChunkBytes, job.bytes);
    u32 offset = begin;
    for (; offset + kCount * sizeof(T) <= end; offset += kCount * sizeof(T)) {
      reduce_block<T, kReduction, kCount>(sources, num_ranks, divisor, job.output, offset);
    }
    for (; offset < end; offset += sizeof(T)) {
      reduce_block<T, kReduction, 1>(sources, num_ranks, divisor, job.output, offset);
    }
    for (u32 step = job.copy_steps.begin; step < job.copy_steps.end; ++step) {
      copy({}, job.copies.of(dev_comm, rank_after(dev_comm, step)) + begin, job.output + begin,
           end - begin);
    }
  }
}

#ifdef __x86_64__
template <class T>
__attribute__((target("avx2"), flatten)) void sum_with_avx2(const DevComm& dev_comm,
                                                            const Reduction& job) {
  reduce_all<T, kSum>(dev_comm, job);
}
#endif

template <class T>
void reduce(Coop, const DevComm& dev_comm, const Reduction& job) {
  with_combiner(job.reduction, [&](auto how) {
#ifdef __x86_64__
    if (how == kSum && __builtin_cpu_supports("avx2")) return sum_with_avx2<T>(dev_comm, job);
#endif
    reduce_all<T, decltype(how)::value>(dev_comm, job);
  });
}

}  // namespace ebuf
