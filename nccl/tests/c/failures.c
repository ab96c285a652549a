// Bad arguments, refused calls, and peers that differ, leave or die.

#include <stdlib.h>
#include <unistd.h>

#include "harness.h"

enum { kCount = 100, kPoison = -1 };

// These are in NVIDIA's headers, with parameters that do not matter here.
ncclResult_t ncclDevCommCreate(void*, void*, void*);
ncclResult_t ncclGroupSimulateEnd(void*);

static void bad_set_ups(ncclUniqueId id) {
  ncclComm_t comm = (ncclComm_t)&id;
  FAILS(ncclInvalidArgument, "rank is 2", ncclCommInitRank(&comm, 2, id, 2));
  CHECK(comm == NULL);
  FAILS(ncclInvalidArgument, "nranks", ncclCommInitRank(&comm, 0, id, 0));
  FAILS(ncclInvalidArgument, "1 to 1024 ranks", ncclCommInitRank(&comm, 1025, id, 0));
  FAILS(ncclInvalidArgument, "comm is NULL", ncclCommInitRank(NULL, 1, id, 0));
  FAILS(ncclInvalidArgument, "commId", ncclCommInitRank(&comm, 1, (ncclUniqueId){{0}}, 0));
  FAILS(ncclInvalidArgument, "no GPU -1", ncclCommInitAll(&comm, 1, (int[]){-1}));

  ncclConfig_t configs[] = {{0}, NCCL_CONFIG_INITIALIZER, NCCL_CONFIG_INITIALIZER};
  configs[1].maxCTAs = 0;
  configs[2].netName = "IB";
  FAILS(ncclInvalidArgument, "INITIALIZER", ncclCommInitRankConfig(&comm, 1, id, 0, &configs[0]));
  FAILS(ncclInvalidArgument, "maxCTAs", ncclCommInitRankConfig(&comm, 1, id, 0, &configs[1]));
  FAILS(ncclInvalidUsage, "netName", ncclCommInitRankConfig(&comm, 1, id, 0, &configs[2]));

  setenv("EBUF_NCCL_TIMEOUT", "soon", true);
  FAILS(ncclInvalidArgument, "EBUF_NCCL_TIMEOUT", ncclCommInitRank(&comm, 1, id, 0));
  setenv("EBUF_NCCL_TIMEOUT", "0.2", true);
  FAILS(ncclRemoteError, "[0] did not start", ncclCommInitRank(&comm, 2, id, 1));
  setenv("EBUF_NCCL_TIMEOUT", "20", true);
  setenv("NCCL_SOCKET_IFNAME", "=nonesuch", true);
  FAILS(ncclInvalidArgument, "NCCL_SOCKET_IFNAME", ncclGetUniqueId(&id));
  setenv("NCCL_SOCKET_IFNAME", "l", true);
}

void test_arguments(Rank* r, ncclUniqueId id) {
  int version, *tensor = series(r, kCount, 0, 1);
  OK(ncclGetVersion(&version));
  CHECK(version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  for (int code = -1; code <= ncclNumResults; ++code) CHECK(*ncclGetErrorString(code));
  FAILS(ncclInvalidUsage, "ncclDevCommCreate", ncclDevCommCreate(NULL, NULL, NULL));
  FAILS(ncclInvalidUsage, "no group", ncclGroupEnd());
  OK(ncclGroupStart());
  FAILS(ncclInvalidUsage, "not supported", ncclGroupSimulateEnd(NULL));
  FAILS(ncclInvalidArgument, "not from ncclMemAlloc", ncclMemFree(&version));
  FAILS(ncclInvalidArgument, "NULL", ncclCommCount(NULL, &version));
  bad_set_ups(id);

  // A refused message changes nothing.
  OK(ncclCommInitRank(&r->comm, 1, id, 0));
  FAILS(ncclInvalidArgument, "peer is 1", ncclSend(tensor, 1, ncclInt32, 1, r->comm, r->stream));
  FAILS(ncclInvalidArgument, "ncclDataType_t", ncclRecv(tensor, 1, 99, 0, r->comm, r->stream));
  FAILS(ncclInvalidArgument, "0x0", ncclSend(NULL, 1, ncclInt32, 0, r->comm, r->stream));
  FAILS(ncclInvalidArgument, "not created", ncclRedOpDestroy(ncclSum, r->comm));
  check_all_reduce(r, r->comm, 1);

  // A group with a refused call launches nothing.
  int* out = series(r, kCount, 7, 0);
  OK(ncclGroupStart());
  OK(ncclAllReduce(tensor, out, kCount, ncclInt32, ncclSum, r->comm, r->stream));
  FAILS(ncclInvalidArgument, "ncclRedOp_t",
        ncclAllReduce(out, out, 1, ncclInt32, 99, r->comm, r->stream));
  FAILS(ncclInvalidArgument, "ncclRedOp_t", ncclGroupEnd());
  EXPECT(r, out, kCount, 7, 0);
  OK(ncclCommAbort(r->comm));
  FAILS(ncclInvalidArgument, "destroyed", ncclCommDestroy(r->comm));
}

// The outcome of a call that must fail, which on a GPU may come later.
static ncclResult_t failure(const Rank* r, ncclResult_t returned) {
  return returned != ncclSuccess ? returned : await_change(r->comm, ncclSuccess);
}

// After an abort the CUDA context still works, and the output cannot pass for a result.
static void abort_and_expect_poison(const Rank* r, const int* tensor) {
  OK(ncclCommAbort(r->comm));
  EXPECT(r, tensor, kCount, kPoison, 0);
}

// Returns once all ranks have used their new communicator.
static int* start(Rank* r, int size, ncclUniqueId id) {
  OK(ncclCommInitRank(&r->comm, size, id, r->rank));
  check_all_reduce(r, r->comm, size);
  int* tensor = series(r, kCount, 1, 1);
  host_barrier();
  return tensor;
}

static ncclResult_t sum(const Rank* r, int* tensor, int count) {
  return ncclAllReduce(tensor, tensor, count, ncclInt32, ncclSum, r->comm, r->stream);
}

void test_refusal(Rank* r, ncclUniqueId id) {
  int* tensor = start(r, kRanks, id);
  const int root = r->rank == 1 ? kRanks : 0;
  const ncclResult_t returned = ncclBcast(tensor, kCount, ncclInt32, root, r->comm, r->stream);
  FAILS(ncclInvalidArgument, "root is 3", failure(r, returned));
  host_barrier();
  OK(ncclCommAbort(r->comm));
}

void test_mismatch(Rank* r, ncclUniqueId id) {
  int* tensor = start(r, kRanks, id);
  FAILS(ncclInvalidUsage, "called", failure(r, sum(r, tensor, kCount - (r->rank == 2))));
  host_barrier();
  if (r->rank == 2) OK(ncclCommAbort(r->comm));
  if (r->rank != 2) abort_and_expect_poison(r, tensor);
}

void test_dead_peer(Rank* r, ncclUniqueId id) {
  int* tensor = start(r, kRanks, id);
  if (r->rank == 0) {
    pause_ms(100);
    _exit(0);  // which runs no exit handler, like a kill
  }
  FAILS(ncclRemoteError, "rank 0 is lost", failure(r, sum(r, tensor, kCount)));
  ncclComm_t survivors;
  OK(ncclCommShrink(r->comm, (int[]){0}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  abort_and_expect_poison(r, tensor);
  check_all_reduce(r, survivors, 2);
  OK(ncclCommDestroy(survivors));
}

// A rank that exits without destroying its communicator fails only those that wait for it.
void test_exit(Rank* r, ncclUniqueId id) {
  int* tensor = start(r, kRanks, id);
  if (r->rank == 0) return;
  pause_ms(1000);
  if (r->rank == 1) {
    OK(ncclSend(series(r, kCount, 5, 2), kCount, ncclInt32, 2, r->comm, r->stream));
    OK(ncclCommDestroy(r->comm));
    return;
  }
  OK(ncclRecv(tensor, kCount, ncclInt32, 1, r->comm, r->stream));
  EXPECT(r, tensor, kCount, 5, 2);
  const ncclResult_t returned = ncclRecv(tensor, kCount, ncclInt32, 0, r->comm, r->stream);
  FAILS(ncclRemoteError, "rank 0 dropped", failure(r, returned));
  abort_and_expect_poison(r, tensor);
}

// Only for a GPU. A program that never asks for errors is stopped before it can read the output.
void test_stop(Rank* r, ncclUniqueId id) {
  setenv("EBUF_NCCL_STOP_DELAY", "0.5", true);
  int* tensor = start(r, 2, id);
  if (r->rank == 0) OK(sum(r, tensor, kCount));
  host_barrier();
  if (r->rank == 1) _exit(0);
  CHECK(!synchronize(r->stream));
}
