// Runs scenarios, each in new processes.
//
//   nccl-tests SCENARIO...   forks the ranks of each. This process makes their id, and is no rank.
//   RANK=r NCCL_COMM_ID=address nccl-tests SCENARIO...   is one rank of them, started by hand.
//
// If NCCL_TEST_NAMESPACE is the file of a network namespace, forked ranks 0 and 1 run there.

#define _GNU_SOURCE

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

enum { kLimitSeconds = 60 };

typedef struct {
  const char* name;
  Scenario* run;
  int num_processes;
} Entry;

static const Entry kScenarios[] = {
    {"collectives", test_collectives, kRanks},
    {"reductions", test_reductions, kRanks},
    {"messages", test_messages, kRanks},
    {"windows", test_windows, kRanks},
    {"graphs", test_graphs, kRanks},
    {"splits", test_splits, kRanks},
    {"non-blocking", test_non_blocking, kRanks},
    {"one-thread", test_one_thread, 1},
    {"large", test_large, kManyRanks},
    {"arguments", test_arguments, 1},
    {"refusal", test_refusal, kRanks},
    {"mismatch", test_mismatch, kRanks},
    {"dead-peer", test_dead_peer, kRanks},
    {"exit", test_exit, kRanks},
    {"stop", test_stop, 2},
};

static pthread_barrier_t* barrier;

void host_barrier(void) {
  CHECK(barrier);
  pthread_barrier_wait(barrier);
}

static void run_rank(const Entry* scenario, int rank, ncclUniqueId id) {
  alarm(scenario->num_processes > kRanks ? 4 * kLimitSeconds : kLimitSeconds);
  open_device(rank);
  scenario->run(&(Rank){.rank = rank, .stream = new_stream()}, id);
}

static bool run_forked(const Entry* scenario, ncclUniqueId id) {
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(barrier != MAP_FAILED && !pthread_barrier_init(barrier, &shared, scenario->num_processes));
  for (int rank = 0; rank < scenario->num_processes; ++rank) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child) continue;
    const char* network = getenv("NCCL_TEST_NAMESPACE");
    CHECK(!network || rank > 1 || !setns(open(network, O_RDONLY), CLONE_NEWNET));
    run_rank(scenario, rank, id);
    exit(0);
  }
  bool passed = true;
  for (int status; wait(&status) > 0; passed &= status == 0) {
    if (WIFSIGNALED(status)) fprintf(stderr, "a rank got signal %d\n", WTERMSIG(status));
  }
  return passed;
}

int main(int argc, char** argv) {
  const Entry* end = kScenarios + sizeof kScenarios / sizeof *kScenarios;
  const char* rank = getenv("NCCL_COMM_ID") ? getenv("RANK") : NULL;
  bool all_passed = argc > 1;
  for (int i = 1; i < argc; ++i) {
    const Entry* scenario = kScenarios;
    while (scenario < end && strcmp(scenario->name, argv[i])) ++scenario;
    check(scenario < end, argv[i], "no such scenario", 0);
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    if (rank) run_rank(scenario, atoi(rank), id);
    const bool passed = rank || run_forked(scenario, id);
    fprintf(stderr, "%s: %s\n", scenario->name, passed ? "passed" : "FAILED");
    all_passed &= passed;
  }
  return !all_passed;
}
