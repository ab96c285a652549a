// Each collective's result, out of place and in place; windows; and graphs.
//
// Element i of a rank's input is (rank + 1) x (i + 1), so that sums are series too.

#include <stdlib.h>

#include "harness.h"

enum { kTotal = kRanks * (kRanks + 1) / 2, kRoot = 1, kUntouched = -7 };

static int* input(const Rank* r, int count) { return series(r, count, r->rank + 1, r->rank + 1); }
static int* output(const Rank* r, int count) { return series(r, count, kUntouched, 0); }

static void expect_all_inputs(const Rank* r, const int* whole, int n) {
  for (int rank = 0; rank < kRanks; ++rank) EXPECT(r, whole + rank * n, n, rank + 1, rank + 1);
}

static void whole_tensors(const Rank* r, int n, bool in_place) {
  const bool is_root = r->rank == kRoot;
  int *in = input(r, n), *out = in_place ? in : output(r, n);
  OK(ncclAllReduce(in, out, n, ncclInt32, ncclSum, r->comm, r->stream));
  EXPECT(r, out, n, kTotal, kTotal);

  in = input(r, n), out = in_place ? in : output(r, n);
  OK(ncclReduce(in, is_root || in_place ? out : NULL, n, ncclInt32, ncclSum, kRoot, r->comm,
                r->stream));
  if (is_root) EXPECT(r, out, n, kTotal, kTotal);
  if (!is_root || !in_place) EXPECT(r, in, n, r->rank + 1, r->rank + 1);

  in = input(r, n), out = in_place ? in : output(r, n);
  OK(ncclBroadcast(is_root ? in : NULL, out, n, ncclInt32, kRoot, r->comm, r->stream));
  EXPECT(r, out, n, kRoot + 1, kRoot + 1);

  in = input(r, n);
  OK(ncclBcast(in, n, ncclInt32, 2, r->comm, r->stream));
  EXPECT(r, in, n, 3, 3);
}

static void gathers(const Rank* r, int n, bool in_place) {
  for (int to_all = 0; to_all < 2; ++to_all) {
    int *in = input(r, n), *out = output(r, kRanks * n);
    if (in_place) {
      copy(r, out + r->rank * n, in, n * sizeof(int));
      in = out + r->rank * n;
    }
    const bool gets = to_all || r->rank == kRoot;
    OK(to_all ? ncclAllGather(in, out, n, ncclInt32, r->comm, r->stream)
              : ncclGather(in, gets ? out : NULL, n, ncclInt32, kRoot, r->comm, r->stream));
    if (gets) expect_all_inputs(r, out, n);
  }
}

static void scatters(const Rank* r, int n, bool in_place) {
  const int start = r->rank * n + 1;
  int *in = input(r, kRanks * n), *out = in_place ? in + r->rank * n : output(r, n);
  OK(ncclReduceScatter(in, out, n, ncclInt32, ncclSum, r->comm, r->stream));
  EXPECT(r, out, n, kTotal * start, kTotal);

  in = input(r, kRanks * n), out = in_place ? in + r->rank * n : output(r, n);
  OK(ncclScatter(r->rank == kRoot ? in : NULL, out, n, ncclInt32, kRoot, r->comm, r->stream));
  EXPECT(r, out, n, (kRoot + 1) * start, kRoot + 1);

  in = input(r, kRanks * n), out = output(r, kRanks * n);
  OK(ncclAlltoAll(in, out, n, ncclInt32, r->comm, r->stream));
  for (int from = 0; from < kRanks; ++from)
    EXPECT(r, out + from * n, n, (from + 1) * start, from + 1);
}

void test_collectives(Rank* r, ncclUniqueId id) {
  OK(ncclCommInitRank(&r->comm, kRanks, id, r->rank));
  const int counts[] = {0, 1, 1001, 300007};
  for (int i = 0; i < 8; ++i) {
    whole_tensors(r, counts[i / 2], i % 2);
    gathers(r, counts[i / 2], i % 2);
    scatters(r, counts[i / 2], i % 2);
  }
  OK(ncclCommFinalize(r->comm));
  ncclResult_t state;
  OK(ncclCommGetAsyncError(r->comm, &state));
  OK(state);
  OK(ncclCommDestroy(r->comm));
}

// Sums floats in place, which is what a window speeds up.
static void sum_floats(const Rank* r, float* tensor, int count) {
  float* values = calloc(count, sizeof(float));
  for (int i = 0; i < count; ++i) values[i] = (r->rank + 1) * (i % 1000);
  copy(r, tensor, values, count * sizeof(float));
  OK(ncclAllReduce(tensor, tensor, count, ncclFloat32, ncclSum, r->comm, r->stream));
  copy(r, values, tensor, count * sizeof(float));
  for (int i = 0; i < count; ++i) CHECK(values[i] == kTotal * (i % 1000));
  free(values);
}

void test_windows(Rank* r, ncclUniqueId id) {
  enum { kCount = 1 << 21, kBytes = kCount * sizeof(float) };
  OK(ncclCommInitRank(&r->comm, kRanks, id, r->rank));
  float* memory;
  void* handle;
  ncclWindow_t windows[2];
  OK(ncclMemAlloc((void**)&memory, 2 * kBytes));
  OK(ncclCommRegister(r->comm, memory, kBytes, &handle));
  sum_floats(r, memory, kCount);
  OK(ncclCommDeregister(r->comm, handle));
  FAILS(ncclInvalidArgument, "not of a registration", ncclCommDeregister(r->comm, handle));

  for (int i = 0; i < 2; ++i) {
    OK(ncclCommWindowRegister(r->comm, memory + i * kCount, kBytes, &windows[i],
                              NCCL_WIN_COLL_SYMMETRIC));
    CHECK(windows[i]);
  }
  for (int i = 0; i < 2; ++i) {
    sum_floats(r, memory + kCount, kCount);
    OK(ncclCommWindowDeregister(r->comm, windows[i]));
  }
  sum_floats(r, memory + kCount, kCount);
  OK(ncclCommDestroy(r->comm));
  OK(ncclMemFree(memory));
}

// Only for a GPU. The graph has a collective, and a group of messages.
void test_graphs(Rank* r, ncclUniqueId id) {
  enum { kCount = 5000 };
  OK(ncclCommInitRank(&r->comm, kRanks, id, r->rank));
  const int next = (r->rank + 1) % kRanks, previous = (r->rank + kRanks - 1) % kRanks;
  int *in = output(r, kCount), *sum = output(r, kCount), *received = output(r, kCount);
  begin_capture(r->stream);
  OK(ncclAllReduce(in, sum, kCount, ncclInt32, ncclSum, r->comm, r->stream));
  OK(ncclGroupStart());
  OK(ncclRecv(received, kCount, ncclInt32, previous, r->comm, r->stream));
  OK(ncclSend(in, kCount, ncclInt32, next, r->comm, r->stream));
  OK(ncclGroupEnd());
  void* graph = end_capture(r->stream);
  for (int round = 1; round <= 3; ++round) {
    fill_later(r->stream, in, kCount, round * (r->rank + 1));
    replay(graph, r->stream);
    EXPECT(r, sum, kCount, round * kTotal, 0);
    EXPECT(r, received, kCount, round * (previous + 1), 0);
    check_all_reduce(r, r->comm, kRanks);
  }
  // A destroy waits for a replay, however late its peers are.
  if (r->rank == 0) pause_ms(600);
  fill_later(r->stream, in, kCount, 7);
  replay(graph, r->stream);
  OK(ncclCommDestroy(r->comm));
  EXPECT(r, sum, kCount, 7 * kRanks, 0);
}
