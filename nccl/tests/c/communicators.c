// Splitting and shrinking communicators, and setting them up without blocking.

#include "harness.h"

static int rank_in(ncclComm_t comm) {
  int rank;
  OK(ncclCommUserRank(comm, &rank));
  return rank;
}

// One group has calls on two communicators.
static void both_at_once(const Rank* r, ncclComm_t other) {
  int *first = series(r, 50, r->rank, 1), *second = series(r, 50, r->rank, 1);
  OK(ncclGroupStart());
  OK(ncclBcast(first, 50, ncclInt32, 0, r->comm, r->stream));
  OK(ncclBcast(second, 50, ncclInt32, 0, other, r->stream));
  OK(ncclGroupEnd());
  EXPECT(r, first, 50, 0, 1);
  EXPECT(r, second, 50, kRanks - 1, 1);
}

void test_splits(Rank* r, ncclUniqueId id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.maxCTAs = 2;
  config.commName = "all";
  OK(ncclCommInitRankScalable(&r->comm, kRanks, r->rank, 1, &id, &config));
  int device = -1;
  OK(ncclCommCuDevice(r->comm, &device));
  CHECK(device == 0 && rank_in(r->comm) == r->rank);

  ncclComm_t reversed, by_parity, some = r->comm, shrunk = NULL;
  OK(ncclCommSplit(r->comm, 5, -r->rank, &reversed, NULL));
  CHECK(rank_in(reversed) == kRanks - 1 - r->rank);
  both_at_once(r, reversed);
  OK(ncclCommSplit(r->comm, r->rank % 2, 0, &by_parity, &config));
  CHECK(rank_in(by_parity) == r->rank / 2);
  check_all_reduce(r, by_parity, 2 - r->rank % 2);
  OK(ncclCommSplit(r->comm, r->rank ? 0 : NCCL_SPLIT_NOCOLOR, 0, &some, NULL));
  CHECK(!some == !r->rank);

  // Rank 0 takes no part, and the parent stays usable.
  if (r->rank) {
    OK(ncclCommShrink(r->comm, (int[]){0}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
    CHECK(rank_in(shrunk) == r->rank - 1);
    check_all_reduce(r, shrunk, 2);
  }
  check_all_reduce(r, r->comm, kRanks);

  // Children outlive their parent.
  OK(ncclCommDestroy(r->comm));
  if (some) check_all_reduce(r, some, 2);
  check_all_reduce(r, reversed, kRanks);
  const ncclComm_t children[] = {reversed, by_parity, some, shrunk};
  for (int i = 0; i < 4; ++i) OK(ncclCommDestroy(children[i]));
}

void test_non_blocking(Rank* r, ncclUniqueId id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t state;
  ncclComm_t child, alone;
  if (r->rank == 0) host_barrier();
  GIVES(ncclInProgress, ncclCommInitRankConfig(&r->comm, kRanks, id, r->rank, &config));
  if (r->rank != 0) {
    OK(ncclCommGetAsyncError(r->comm, &state));
    GIVES(ncclInProgress, state);
    FAILS(ncclInvalidUsage, "in progress", ncclBcast(NULL, 0, ncclInt8, 0, r->comm, r->stream));
    host_barrier();
  }
  OK(await_change(r->comm, ncclInProgress));
  check_all_reduce(r, r->comm, kRanks);

  GIVES(ncclInProgress, ncclCommSplit(r->comm, 0, 0, &child, NULL));
  OK(await_change(r->comm, ncclInProgress));
  check_all_reduce(r, child, kRanks);
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(r->comm));

  // A set-up whose peer never comes can be aborted.
  OK(ncclGetUniqueId(&id));
  GIVES(ncclInProgress, ncclCommInitRankConfig(&alone, 2, id, r->rank % 2, &config));
  OK(ncclCommAbort(alone));
  FAILS(ncclInvalidArgument, "destroyed", ncclCommGetAsyncError(alone, &state));
}
