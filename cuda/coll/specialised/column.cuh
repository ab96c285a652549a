// A thread's column of a tile of packets: `kLines` runs of `kWords` in each rank's row.
#pragma once

#include "coll/specialised/frame.cuh"

namespace ebuf {

// Reduces the first `count` of some words, with an operator other than a sum.
template <class T, class... Word>
EBUF_COLD u64 reduce_words(u32 reduction, u32 count, Word... each) {
  const u64 words[] = {each...};
  Accumulator<T, u64> result{};
  Average<T, u64> average;
  with_combiner(reduction, [&](auto how) {
    each_below<sizeof...(Word)>(
        count, [&](u32 k) { result.template add<decltype(how)::value>(words[k], k == 0); });
  });
  if (reduction == kAvg) {
    each_below<sizeof...(Word)>(count, [&](u32 k) { average.add(words[k]); });
    average.divide(result, count);
  }
  return result.finish();
}

template <class V, u32 kWords, u32 kLines>
class PacketColumn {
  static constexpr u32 kRanks = V::kMax;
  using Layout = WordLayout<kWords, kLines>;
  using Received = Arrivals<kRanks, kWords, kLines>;

 public:
  using Data = Words<kWords>;
  using Row = Data[kLines];
  static constexpr u32 kLineBytes = Layout::kLineBytes;
  static constexpr u32 kSliceBytes = kLines * kLineBytes;

  EBUF_FN explicit PacketColumn(const SpecialisedCollective<V>& collective)
      : collective_(collective) {}

  // Where the column begins in a row.
  EBUF_FN static u32 offset() { return Coop{}.lane() * sizeof(Data); }

  template <class F>
  EBUF_FN static void each_line(F f) {
    EBUF_UNROLL for (u32 line = 0; line < kLines; ++line) f(line);
  }

  // In `send` and `receive`, `slice` is the rows' offset in the bank, and `has(rank, line)` tells
  // whether the rank's row is long enough for that line of this column.

  // Sends `data(step, line)` to the rank `step` after ours.
  template <class Has, class F>
  EBUF_FN void send(u32 slice, Has has, F data) const {
    const u32 start = collective_.bank() + slice + offset();
    const auto each = [&](auto f) {
      EBUF_UNROLL for (u32 step = 1; step < kRanks; ++step) {
        each_line([&](u32 line) {
          f(step, line, collective_.exists(step) & has(collective_.peer(step), line),
            data(step, line).flipped());
        });
      }
    };
    bool has_zero = false;
    each([&](u32 step, u32 line, bool wanted, Data packet) {
      packet.store_if(wanted, collective_.outbox(step) + start + line * kLineBytes);
      has_zero |= packet.has_zero();
    });
    if (!EBUF_RARELY(has_zero)) return;
    u32 zeros = 0;
    each([&](u32 step, u32 line, bool wanted, Data packet) {
      zeros |= wanted ? Layout::zeros_of(packet, step, line) : 0;
    });
    Layout::send_escapes(collective_.op.dev_comm, start, zeros);
  }

  // Waits for the peers' rows, and calls `f(rows)`. `rows(rank, line)` gives `own` for any that is
  // not awaited.
  template <class Has, class F>
  EBUF_FN bool receive(u32 slice, Has has, const Row& own, F f) const {
    const u32 start = collective_.bank() + slice + offset();
    Received received(0, collective_.inboxes() + start, collective_.part_bytes());
    const auto awaited = [&](u32 rank, u32 line) {
      return collective_.exists(rank) & (rank != collective_.rank()) & has(rank, line);
    };
    received.each([&](u32 rank, u32 line) { received.packets[rank][line] = own[line].flipped(); });
    if (!received.receive(collective_.op, start, awaited)) return false;
    f([&](u32 rank, u32 line) { return received.packets[rank][line].flipped(); });
    received.clear(awaited);
    return true;
  }

  // Reduces in rank order.
  template <class T, class Rows>
  EBUF_FN Data reduce(Rows rows, u32 line, u32 reduction) const {
    if (!V::kPlain && EBUF_RARELY(reduction != kSum)) {
      Data result;
      EBUF_UNROLL for (u32 w = 0; w < kWords; ++w) {
        const auto word = [&](u32 rank) { return rows(rank % kRanks, line).words[w]; };
        result.words[w] = reduce_words<T>(reduction, collective_.num_ranks(), word(0), word(1),
                                          word(2), word(3), word(4), word(5), word(6), word(7));
      }
      return result;
    }
    Accumulator<T, Data> sum;
    EBUF_UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
      if (collective_.exists(rank)) sum.template add<kSum>(rows(rank, line), rank == 0);
    }
    return sum.finish();
  }

  EBUF_FN static Data load_if(bool wanted, u64 address) {
    Data data{};
    if (wanted) data = *at<const Data>(address);
    return data;
  }

  EBUF_FN static void store_if(bool wanted, u64 address, Data data) {
    if (wanted) *at<Data>(address) = data;
  }

 private:
  const SpecialisedCollective<V>& collective_;
};

// The CPU plans a slice with one of three lengths. This calls `f(column)` with the code for it.
template <class V, class F>
EBUF_FN bool with_column(const SpecialisedCollective<V>& collective, u32 slice_bytes, F f) {
  if (slice_bytes == PacketColumn<V, 1, 1>::kSliceBytes)
    return f(PacketColumn<V, 1, 1>(collective));
  if constexpr (V::kMax < 8) {
    if (slice_bytes != PacketColumn<V, 2, 1>::kSliceBytes)
      return f(PacketColumn<V, 2, 8 / V::kMax>(collective));
  }
  return f(PacketColumn<V, 2, 1>(collective));
}

}  // namespace ebuf
