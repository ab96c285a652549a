// The bulk primitives of `../tiles.h` for a warp. Each keeps eight or more 16-byte loads a thread
// in flight.
#pragma once

namespace ebuf {

constexpr u32 kDepth = 8;
constexpr u32 kLineBytes = kWarp * 16;  // one vector for each lane
constexpr u32 kBatchBytes = kDepth * kLineBytes;

template <class Word>
EBUF_FN void copy_words(u32 lane, u64 to, u64 from, u32 count) {
  EBUF_LOOP for (u32 first = lane; first < count; first += kDepth * kWarp) {
    Word words[kDepth] = {};
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (first + k * kWarp < count) words[k] = at<const Word>(from)[first + k * kWarp];
    }
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (first + k * kWarp < count) at<Word>(to)[first + k * kWarp] = words[k];
    }
  }
}

// Copies what is too short or misaligned for vectors, in the widest words that fit.
EBUF_COLD void copy_ragged(u32 lane, u64 to, u64 from, u32 bytes) {
  u32 done = 0;
  if ((to | from) % 4 == 0) {
    copy_words<u32>(lane, to, from, bytes / 4);
    done = bytes & ~3u;
  } else if ((to | from) % 2 == 0) {
    copy_words<u16>(lane, to, from, bytes / 2);
    done = bytes & ~1u;
  }
  copy_words<u8>(lane, to + done, from + done, bytes - done);
}

EBUF_FN void copy(Coop coop, u64 to, u64 from, u32 bytes) {
  const u32 body = (to | from) % 16 == 0 ? bytes & ~15u : 0;
  EBUF_LOOP for (u32 first = coop.lane() * 16; first < body; first += kBatchBytes) {
    uint4 vectors[kDepth] = {};
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (first + k * kLineBytes < body) vectors[k] = load_vector(from + first + k * kLineBytes);
    }
    EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
      if (first + k * kLineBytes < body) store_vector(to + first + k * kLineBytes, vectors[k]);
    }
  }
  if (body != bytes) copy_ragged(coop.lane(), to + body, from + body, bytes - body);
}

EBUF_COLD void copy_out_of_line(u64 to, u64 from, u32 bytes) { copy(Coop{}, to, from, bytes); }

struct BlockCopy {
  u64 to;  // 0 dismisses the helpers
  u64 from;
  u32 bytes;
};

// Block-wide, from any point in the code: makes the copy that the first warp gives in `asked`.
// False if that dismisses the helpers instead.
EBUF_FN bool join_copy(Coop coop, BlockCopy asked) {
  __shared__ BlockCopy shared;
  if (threadIdx.x == 0) shared = asked;
  sync_block();
  const BlockCopy job = shared;
  if (!job.to) return false;
  const u32 part = (job.bytes / coop.block_coops() + kLineBytes - 1) / kLineBytes * kLineBytes;
  const u32 first = coop.warp_id() * part;
  const bool is_last = coop.warp_id() == coop.block_coops() - 1;
  copy(coop, job.to + first, job.from + first, clip(first, is_last ? job.bytes : part, job.bytes));
  sync_block();
  return true;
}

EBUF_FN void copy_with_block(Coop coop, u64 to, u64 from, u32 bytes) {
  if (bytes) join_copy(coop, {to, from, bytes});
}

EBUF_FN void help_to_copy(Coop coop) {
  while (join_copy(coop, {})) {
  }
}

EBUF_FN void dismiss_helpers(Coop coop) { join_copy(coop, {}); }

EBUF_COLD void fill(Coop coop, u64 to, u64 bytes, u8 value) {
  const u32 word = value * 0x01010101u;
  const u64 head = lesser(bytes, -to % 16), tail = head + (bytes - head) / 16 * 16;
  EBUF_LOOP for (u64 offset = head + coop.lane() * 16; offset < tail; offset += kLineBytes) {
    store_vector(to + offset, {word, word, word, word});
  }
  if (coop.lane() < head) at<u8>(to)[coop.lane()] = value;
  if (tail + coop.lane() < bytes) at<u8>(to)[tail + coop.lane()] = value;
}

// SMs differ in their bandwidth to memory, so warps take batches as they go, which is a tenth
// faster than equal parts.
EBUF_FN void copy_with_grid(Coop coop, u64 to, u64 from, u64 bytes, u64* taken) {
  constexpr u32 kVectors = 10;  // measured best for 32 warps an SM
  constexpr u32 kBytes = kVectors * kLineBytes;
  constexpr u64 kCachedBytes = 16 << 20;
  // The source is read once, and a large copy would only push all else out of the cache.
  const u64 load_policy = cache_policy(true), store_policy = cache_policy(bytes > kCachedBytes);
  const u32 whole = (to | from) % 16 == 0 ? bytes / kBytes : 0;
  const bool enough_coops = bytes <= u64{coop.count()} * kBytes;
  const auto take = [&] {
    const u32 before = enough_coops || coop.lane() != 0 ? 0 : add_flag(taken, 1);
    return coop.count() + __shfl_sync(~0u, before, 0);
  };
  u32 batch = coop.index();
  for (; batch < whole; batch = take()) {
    const u64 offset = u64{batch} * kBytes + coop.lane() * 16;
    uint4 vectors[kVectors];
    EBUF_UNROLL for (u32 k = 0; k < kVectors; ++k) {
      vectors[k] = load_vector(from + offset + k * kLineBytes, load_policy);
    }
    EBUF_UNROLL for (u32 k = 0; k < kVectors; ++k) {
      store_vector(to + offset + k * kLineBytes, vectors[k], store_policy);
    }
  }
  for (u64 first; (first = u64{batch} * kBytes) < bytes; batch = take()) {
    copy_out_of_line(to + first, from + first, clip(first, kBytes, bytes));
  }
}

EBUF_FN void copy_rows(Coop coop, const DevComm& dev_comm, RankAddresses to, RankAddresses from,
                       Rows rows) {
  const u32 num_rows = rows.steps.end - rows.steps.begin;
  const bool aligned =
      (to.offset | to.stride | from.offset | from.stride | rows.tile_bytes) % 16 == 0;
  if (!aligned || rows.row_bytes >= lesser(num_rows, kDepth) * kLineBytes) {
    EBUF_LOOP for (u32 step = rows.steps.begin; step < rows.steps.end; ++step) {
      const u32 peer = rank_after(dev_comm, step);
      copy(coop, to.of(dev_comm, peer), from.of(dev_comm, peer), rows.bytes(peer));
    }
    return;
  }
  // Short rows: the loads in flight go across them.
  EBUF_LOOP for (u32 offset = coop.lane() * 16; offset < rows.row_bytes; offset += kLineBytes) {
    EBUF_LOOP for (u32 step = rows.steps.begin; step < rows.steps.end; step += kDepth) {
      uint4 vectors[kDepth] = {};
      const auto visit = [&](auto f) {
        EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
          const u32 peer = rank_after(dev_comm, step + k);
          if (step + k < rows.steps.end && peer * rows.stride + offset < rows.tile_bytes)
            f(k, peer);
        }
      };
      visit([&](u32 k, u32 peer) { vectors[k] = load_vector(from.of(dev_comm, peer) + offset); });
      visit([&](u32 k, u32 peer) { store_vector(to.of(dev_comm, peer) + offset, vectors[k]); });
    }
  }
}

EBUF_FN void copy_to_ranks(Coop coop, const DevComm& dev_comm, RankAddresses to, Steps steps,
                           u64 also, u64 from, u32 bytes) {
  const auto each_target = [&](auto f) {
    EBUF_LOOP for (u32 step = steps.begin; step < steps.end; ++step)
        f(to.of(dev_comm, rank_after(dev_comm, step)));
    if (also) f(also);
  };
  const u32 body = (to.offset | to.stride | also | from) % 16 == 0 ? bytes & ~15u : 0;
  EBUF_LOOP for (u32 first = coop.lane() * 16; first < body; first += kBatchBytes) {
    const auto across = [&](auto f) {
      EBUF_UNROLL for (u32 k = 0; k < kDepth; ++k) {
        if (first + k * kLineBytes < body) f(k, first + k * kLineBytes);
      }
    };
    uint4 vectors[kDepth] = {};
    across([&](u32 k, u32 offset) { vectors[k] = load_vector(from + offset); });
    each_target([&](u64 target) {
      across([&](u32 k, u32 offset) { store_vector(target + offset, vectors[k]); });
    });
  }
  if (EBUF_RARELY(body != bytes))
    each_target([&](u64 target) { copy_out_of_line(target + body, from + body, bytes - body); });
}

template <class Bits>
EBUF_FN Bits load_bits(u64 address) {
  if constexpr (sizeof(Bits) == 16)
    return load_vector(address);
  else
    return *at<const Bits>(address);
}

template <class Bits>
EBUF_FN void store_bits(u64 address, Bits bits) {
  if constexpr (sizeof(Bits) == 16)
    store_vector(address, bits);
  else
    *at<Bits>(address) = bits;
}

// Reduces bytes [begin, end), loading kWidth `Bits` from each of kGroup ranks at a time.
template <class T, class Bits, u32 kReduction, u32 kGroup, u32 kWidth>
EBUF_FN void reduce_range(Coop coop, const DevComm& dev_comm, const Reduction& job, u32 begin,
                          u32 end) {
  constexpr u32 kLine = kWarp * sizeof(Bits);
  const u32 num_ranks = dev_comm.num_ranks;
  const bool is_average = kReduction == kSum && job.reduction == kAvg;
  EBUF_LOOP for (u32 first = begin + coop.lane() * sizeof(Bits); first < end;
                 first += kWidth * kLine) {
    const auto across = [&](auto f) {
      EBUF_UNROLL for (u32 w = 0; w < kWidth; ++w) {
        if (w == 0 || first + w * kLine < end) f(w);
      }
    };
    Accumulator<T, Bits> sums[kWidth] = {};
    Average<T, Bits> averages[kWidth];
    EBUF_LOOP for (u32 group = 0; group < num_ranks; group += kGroup) {
      Bits loaded[kGroup][kWidth] = {};
      EBUF_UNROLL for (u32 g = 0; g < kGroup; ++g) {
        if (group + g >= num_ranks) break;
        const u64 source = job.source(dev_comm, group + g) + first;
        across([&](u32 w) { loaded[g][w] = load_bits<Bits>(source + w * kLine); });
      }
      EBUF_UNROLL for (u32 g = 0; g < kGroup; ++g) {
        if (group + g >= num_ranks) break;
        EBUF_UNROLL for (u32 w = 0; w < kWidth; ++w) {
          sums[w].template add<kReduction>(loaded[g][w], g == 0 && group == 0);
          if (is_average) averages[w].add(loaded[g][w]);
        }
      }
    }
    Bits results[kWidth];
    EBUF_UNROLL for (u32 w = 0; w < kWidth; ++w) {
      if (is_average) averages[w].divide(sums[w], dev_comm.divisor);
      results[w] = sums[w].finish();
    }
    const auto store = [&](u64 target) {
      across([&](u32 w) { store_bits(target + first + w * kLine, results[w]); });
    };
    EBUF_LOOP for (u32 step = job.copy_steps.begin; step < job.copy_steps.end; ++step) {
      store(job.copies.of(dev_comm, rank_after(dev_comm, step)));
    }
    store(job.output);
  }
}

// Reduces from byte `begin` on, with any operator and alignment.
template <class T>
EBUF_COLD void reduce_anything(const DevComm* dev_comm, Reduction job, u32 begin) {
  const u32 body = job.is_aligned() ? job.bytes & ~15u : 0;
  with_combiner(job.reduction, [&](auto how) {
    constexpr u32 kHow = decltype(how)::value;
    reduce_range<T, uint4, kHow, 4, 2>(Coop{}, *dev_comm, job, begin, body);
    // Every kernel that reduces has a copy of this, so a misaligned minimum or maximum gets less.
    reduce_range<T, T, kHow, kHow == kSum ? 4 : 1, 4>(Coop{}, *dev_comm, job, body, job.bytes);
  });
}

// Models run aligned sums, so only those get code for each number of ranks.
template <class T>
EBUF_FN void reduce(Coop coop, const DevComm& dev_comm, const Reduction& job) {
  const bool usual = job.is_aligned() && job.reduction == kSum;
  const u32 body = usual ? job.bytes & ~15u : 0;
  Reduction sum = job;
  sum.reduction = kSum;
  if (dev_comm.num_ranks <= 2) {
    reduce_range<T, uint4, kSum, 2, 4>(coop, dev_comm, sum, 0, body);
  } else if (dev_comm.num_ranks <= 4) {
    reduce_range<T, uint4, kSum, 4, 2>(coop, dev_comm, sum, 0, body);
  } else {
    reduce_range<T, uint4, kSum, 8, 1>(coop, dev_comm, sum, 0, body);
  }
  if (EBUF_RARELY(body != job.bytes)) reduce_anything<T>(&dev_comm, job, body);
}

}  // namespace ebuf
