// Messages and group calls, also from one thread that drives several ranks.

#include "harness.h"

// More than a communicator's memory for messages.
enum { kLarge = 9 << 20 };

static void chain(const Rank* r, int count) {
  int* tensor = series(r, count, 10 * r->rank, 1);
  if (r->rank > 0) OK(ncclRecv(tensor, count, ncclInt32, r->rank - 1, r->comm, r->stream));
  if (r->rank < kRanks - 1) OK(ncclSend(tensor, count, ncclInt32, r->rank + 1, r->comm, r->stream));
  EXPECT(r, tensor, count, 0, 1);
}

// Every rank receives before it sends, which would deadlock outside a group.
static void ring(const Rank* r, int count) {
  const int next = (r->rank + 1) % kRanks, previous = (r->rank + kRanks - 1) % kRanks;
  int *in = series(r, count, r->rank, 3), *out = series(r, count, -1, 0);
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclRecv(out, count, ncclInt32, previous, r->comm, r->stream));
  OK(ncclGroupEnd());
  OK(ncclSend(in, count, ncclInt32, next, r->comm, r->stream));
  OK(ncclGroupEnd());
  EXPECT(r, out, count, previous, 3);
}

// Several messages of different sizes for each pair, a rank and itself too, beside a collective.
static void all_pairs(const Rank* r) {
  enum { kEach = 20, kStep = 301 };
  int *sum = series(r, 9, r->rank, 1), *in[kEach], *out[kRanks][kEach];
  for (int i = 0; i < kEach; ++i) {
    in[i] = series(r, i * kStep, 100 * r->rank + i, 1);
    for (int peer = 0; peer < kRanks; ++peer) out[peer][i] = series(r, i * kStep, -1, 0);
  }
  OK(ncclGroupStart());
  for (int i = 0; i < kEach * kRanks; ++i) {
    OK(ncclRecv(out[i / kEach][i % kEach], i % kEach * kStep, ncclInt32, i / kEach, r->comm,
                r->stream));
  }
  OK(ncclAllReduce(sum, sum, 9, ncclInt32, ncclSum, r->comm, r->stream));
  for (int i = 0; i < kEach * kRanks; ++i) {
    OK(ncclSend(in[i / kRanks], i / kRanks * kStep, ncclInt32, i % kRanks, r->comm, r->stream));
  }
  OK(ncclGroupEnd());
  EXPECT(r, sum, 9, 0 + 1 + 2, kRanks);
  for (int i = 0; i < kEach * kRanks; ++i) {
    EXPECT(r, out[i / kEach][i % kEach], i % kEach * kStep, 100 * (i / kEach) + i % kEach, 1);
  }
}

// The batch must wait for the slow fills on its second stream, and that stream for the batch.
static void two_streams(const Rank* r) {
  const int next = (r->rank + 1) % kRanks, previous = (r->rank + kRanks - 1) % kRanks;
  const Rank other = {r->rank, r->comm, new_stream()};
  int *in = series(r, kLarge, -1, 0), *out = series(r, kLarge, -1, 0);
  for (int i = on_gpu() ? 200 : 0; i >= 0; --i) fill_later(other.stream, in, kLarge, r->rank + i);
  OK(ncclGroupStart());
  OK(ncclRecv(out, kLarge, ncclInt32, previous, r->comm, r->stream));
  OK(ncclSend(in, kLarge, ncclInt32, next, r->comm, other.stream));
  OK(ncclGroupEnd());
  fill_later(other.stream, in, kLarge, -2);
  EXPECT(&other, out, kLarge, previous, 0);
}

void test_messages(Rank* r, ncclUniqueId id) {
  OK(ncclCommInitRank(&r->comm, kRanks, id, r->rank));
  const int counts[] = {0, 1, 70001, kLarge};
  for (int i = 0; i < 4; ++i) {
    chain(r, counts[i]);
    ring(r, counts[i]);
  }
  all_pairs(r);
  two_streams(r);
  OK(ncclCommDestroy(r->comm));
}

// The first `size` ranks make `calls` all-reduces each in one group, and pass on a message.
static void drive(const Rank* ranks, int size, int calls) {
  enum { kCount = 1000 };
  int *in[kRanks], *sum[kRanks], *out[kRanks];
  for (int i = 0; i < size; ++i) {
    in[i] = series(&ranks[i], kCount, i + 1, i + 1);
    sum[i] = series(&ranks[i], kCount, -1, 0);
    out[i] = series(&ranks[i], kCount, -1, 0);
  }
  OK(ncclGroupStart());
  for (const Rank* r = ranks; r < ranks + size; ++r) {
    const int i = r->rank;
    for (int call = 0; call < calls; ++call) {
      OK(ncclAllReduce(in[i], sum[i], kCount, ncclInt32, ncclSum, r->comm, r->stream));
    }
    OK(ncclRecv(out[i], kCount, ncclInt32, (i + 1) % size, r->comm, r->stream));
    OK(ncclSend(in[i], kCount, ncclInt32, (i + size - 1) % size, r->comm, r->stream));
  }
  OK(ncclGroupEnd());
  for (int i = 0; i < size; ++i) {
    EXPECT(&ranks[i], sum[i], kCount, size * (size + 1) / 2, size * (size + 1) / 2);
    EXPECT(&ranks[i], out[i], kCount, (i + 1) % size + 1, (i + 1) % size + 1);
  }
}

void test_one_thread(Rank* unused, ncclUniqueId id) {
  (void)unused;
  Rank ranks[kRanks], halves[kRanks];
  ncclComm_t comms[kRanks];
  OK(ncclCommInitAll(comms, kRanks, (int[kRanks]){0}));
  for (int i = 0; i < kRanks; ++i) halves[i] = ranks[i] = (Rank){i, comms[i], new_stream()};
  // On a GPU, more launches than a stream's queue holds.
  drive(ranks, kRanks, on_gpu() ? 3000 : 3);
  for (int i = 0; i < kRanks; ++i) OK(ncclCommDestroy(comms[i]));

  OK(ncclGroupStart());
  for (int i = 0; i < kRanks; ++i) OK(ncclCommInitRank(&ranks[i].comm, kRanks, id, i));
  OK(ncclGroupEnd());
  ncclWindow_t windows[kRanks];
  OK(ncclGroupStart());
  for (int i = 0; i < kRanks; ++i) {
    OK(ncclCommWindowRegister(ranks[i].comm, series(&ranks[i], 1024, 0, 0), 4096, &windows[i], 0));
    OK(ncclCommSplit(ranks[i].comm, i < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &halves[i].comm, NULL));
  }
  OK(ncclGroupEnd());
  drive(ranks, kRanks, 1);
  drive(halves, 2, 1);
  for (int i = 0; i < kRanks; ++i) {
    OK(ncclCommWindowDeregister(ranks[i].comm, windows[i]));
    OK(ncclCommAbort(ranks[i].comm));
    OK(ncclCommDestroy(halves[i].comm));
  }
}
