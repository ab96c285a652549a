// A communicator of more than 64 ranks.
#include "harness.h"

enum { kCount = 100, kWhole = kManyRanks * kCount, kSum = kManyRanks * (kManyRanks - 1) / 2 };

static void exchange_with_all(const Rank* r) {
  int *input = series(r, kWhole, r->rank * kWhole, 1), *output = series(r, kWhole, 0, 0);
  OK(ncclGroupStart());
  for (int peer = 0; peer < kManyRanks; ++peer) {
    OK(ncclSend(input + peer * kCount, kCount, ncclInt32, peer, r->comm, r->stream));
    OK(ncclRecv(output + peer * kCount, kCount, ncclInt32, peer, r->comm, r->stream));
  }
  OK(ncclGroupEnd());
  for (int peer = 0; peer < kManyRanks; ++peer)
    EXPECT(r, output + peer * kCount, kCount, peer * kWhole + r->rank * kCount, 1);
}

void test_large(Rank* r, ncclUniqueId id) {
  OK(ncclCommInitRank(&r->comm, kManyRanks, id, r->rank));
  check_all_reduce(r, r->comm, kManyRanks);

  int *shard = series(r, kCount, r->rank * kCount, 1), *whole = series(r, kWhole, 0, 0);
  OK(ncclAllGather(shard, whole, kCount, ncclInt32, r->comm, r->stream));
  EXPECT(r, whole, kWhole, 0, 1);
  whole = series(r, kWhole, r->rank, 1);
  OK(ncclReduceScatter(whole, shard, kCount, ncclInt32, ncclSum, r->comm, r->stream));
  EXPECT(r, shard, kCount, kSum + kManyRanks * r->rank * kCount, kManyRanks);
  OK(ncclBcast(whole, kWhole, ncclInt32, kManyRanks - 1, r->comm, r->stream));
  EXPECT(r, whole, kWhole, kManyRanks - 1, 1);
  exchange_with_all(r);

  ncclComm_t eight;
  OK(ncclCommSplit(r->comm, r->rank / 8, 0, &eight, NULL));
  check_all_reduce(r, eight, 8);
  OK(ncclCommDestroy(eight));
  OK(ncclCommDestroy(r->comm));
}
