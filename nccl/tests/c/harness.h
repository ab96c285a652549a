// What the C tests share. They run on the host back end if EBUF_NCCL_BACKEND says so, and else on
// the first GPU, through a driver that is opened at run time.
#pragma once

#include <nccl.h>
#include <stdbool.h>

enum { kRanks = 3, kManyRanks = 72 };

typedef struct {
  int rank;
  ncclComm_t comm;
  cudaStream_t stream;
} Rank;

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define GIVES(code, call) check_code(code, call, #call, __FILE__, __LINE__)
#define OK(call) check_code(ncclSuccess, call, #call, __FILE__, __LINE__)
// The call gives `code`, and the last error has `text` in it.
#define FAILS(code, text, call) (GIVES(code, call), CHECK(last_error_has(text)))
// Waits for the stream. Element i of `tensor` is then `first` + i x `step`.
#define EXPECT(r, tensor, count, first, step) CHECK(is_series(r, tensor, count, first, step))

void check(bool holds, const char* text, const char* file, int line);
void check_code(ncclResult_t wanted, ncclResult_t found, const char* text, const char* file,
                int line);
bool last_error_has(const char* text);
// Waits for a state other than `current`, and gives it.
ncclResult_t await_change(ncclComm_t comm, ncclResult_t current);
void pause_ms(int milliseconds);

bool on_gpu(void);
// Makes the first GPU current, and sets the number with which failures are printed.
void open_device(int rank);
cudaStream_t new_stream(void);
// False if the CUDA context has been stopped.
bool synchronize(cudaStream_t stream);
// Copies to or from the device, after the stream's work, and waits.
void copy(const Rank* r, void* to, const void* from, size_t bytes);
// Queues a fill of 32-bit words.
void fill_later(cudaStream_t stream, int* tensor, size_t count, int value);
void begin_capture(cudaStream_t stream);
void* end_capture(cudaStream_t stream);
void replay(void* graph, cudaStream_t stream);

// A tensor whose element i is `first` + i x `step`. It lasts as long as the process.
int* series(const Rank* r, size_t count, int first, int step);
bool is_series(const Rank* r, const int* tensor, size_t count, int first, int step);

// Waits for the other ranks on the CPU. It needs ranks that `main` has forked.
void host_barrier(void);

// The scenarios, each of which is given a rank without a communicator.
typedef void Scenario(Rank* r, ncclUniqueId id);
Scenario test_collectives, test_reductions, test_messages, test_windows, test_graphs;
Scenario test_splits, test_non_blocking, test_one_thread, test_large;
Scenario test_arguments, test_refusal, test_mismatch, test_dead_peer, test_exit, test_stop;

// Checks an all-reduce over a communicator of `size` ranks.
void check_all_reduce(const Rank* r, ncclComm_t comm, int size);
