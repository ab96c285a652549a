#include "harness.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int own_rank = -1;

void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "FAILED on rank %d, %s:%d: %s\n  the last error: %s\n", own_rank, file, line,
          text, ncclGetLastError(NULL));
  exit(1);
}

void check_code(ncclResult_t wanted, ncclResult_t found, const char* text, const char* file,
                int line) {
  if (found != wanted) fprintf(stderr, "rank %d got code %d, not %d\n", own_rank, found, wanted);
  check(found == wanted, text, file, line);
}

bool last_error_has(const char* text) { return strstr(ncclGetLastError(NULL), text); }

void pause_ms(int milliseconds) { usleep(1000 * milliseconds); }

ncclResult_t await_change(ncclComm_t comm, ncclResult_t current) {
  ncclResult_t state = current;
  for (int i = 0; i < 20000 && state == current; ++i) {
    pause_ms(1);
    OK(ncclCommGetAsyncError(comm, &state));
  }
  return state;
}

bool on_gpu(void) {
  const char* backend = getenv("EBUF_NCCL_BACKEND");
  return !backend || strcmp(backend, "host");
}

static void* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : NULL;
  check(function, name, __FILE__, __LINE__);
  return function;
}

// Calls the driver's function with parameters of these types, and gives its status.
#define DRIVER(name, types, ...) ((int(*) types)driver_function(#name))(__VA_ARGS__)

void open_device(int rank) {
  own_rank = rank;
  if (!on_gpu()) return;
  void* context;
  CHECK(!DRIVER(cuInit, (unsigned), 0));
  CHECK(!DRIVER(cuDevicePrimaryCtxRetain, (void**, int), &context, 0));
  CHECK(!DRIVER(cuCtxSetCurrent, (void*), context));
}

cudaStream_t new_stream(void) {
  const unsigned non_blocking = 1;
  cudaStream_t stream = NULL;
  CHECK(!on_gpu() || !DRIVER(cuStreamCreate, (cudaStream_t*, unsigned), &stream, non_blocking));
  return stream;
}

bool synchronize(cudaStream_t stream) {
  return !on_gpu() || !DRIVER(cuStreamSynchronize, (void*), stream);
}

void copy(const Rank* r, void* to, const void* from, size_t bytes) {
  if (!on_gpu()) {
    memcpy(to, from, bytes);
  } else if (bytes) {
    CHECK(synchronize(r->stream));
    CHECK(!DRIVER(cuMemcpyAsync, (void*, const void*, size_t, void*), to, from, bytes, r->stream));
    CHECK(synchronize(r->stream));
  }
}

void fill_later(cudaStream_t stream, int* tensor, size_t count, int value) {
  if (on_gpu()) {
    CHECK(!DRIVER(cuMemsetD32Async, (void*, int, size_t, void*), tensor, value, count, stream));
  } else {
    for (size_t i = 0; i < count; ++i) tensor[i] = value;
  }
}

void begin_capture(cudaStream_t stream) {
  const int global_mode = 0;
  CHECK(!DRIVER(cuStreamBeginCapture_v2, (void*, int), stream, global_mode));
}

void* end_capture(cudaStream_t stream) {
  void *captured, *graph;
  CHECK(!DRIVER(cuStreamEndCapture, (void*, void**), stream, &captured));
  CHECK(!DRIVER(cuGraphInstantiateWithFlags, (void**, void*, size_t), &graph, captured, 0));
  return graph;
}

void replay(void* graph, cudaStream_t stream) {
  CHECK(!DRIVER(cuGraphLaunch, (void*, void*), graph, stream));
}

// Memory comes in large blocks, since an allocation may wait for other ranks' kernels.
static void* allocate(size_t bytes) {
  enum { kBlockBytes = 64 << 20 };
  static char* next;
  static size_t left;
  bytes = (bytes + 256) / 256 * 256;
  if (bytes > left) {
    left = bytes > kBlockBytes ? bytes : kBlockBytes;
    OK(ncclMemAlloc((void**)&next, left));
  }
  left -= bytes;
  return (next += bytes) - bytes;
}

int* series(const Rank* r, size_t count, int first, int step) {
  int *values = calloc(count + 1, sizeof(int)), *tensor = allocate(count * sizeof(int));
  for (size_t i = 0; i < count; ++i) values[i] = first + (int)i * step;
  copy(r, tensor, values, count * sizeof(int));
  free(values);
  return tensor;
}

bool is_series(const Rank* r, const int* tensor, size_t count, int first, int step) {
  int* values = malloc(count * sizeof(int) + 1);
  copy(r, values, tensor, count * sizeof(int));
  size_t i = 0;
  while (i < count && values[i] == first + (int)i * step) ++i;
  if (i < count) {
    fprintf(stderr, "element %zu of %zu is %d, not %d\n", i, count, values[i],
            first + (int)i * step);
  }
  free(values);
  return i == count;
}

void check_all_reduce(const Rank* r, ncclComm_t comm, int size) {
  int rank, found, total = size * (size + 1) / 2;
  OK(ncclCommUserRank(comm, &rank));
  OK(ncclCommCount(comm, &found));
  CHECK(found == size);
  int* tensor = series(r, 100, rank + 1, rank + 1);
  OK(ncclAllReduce(tensor, tensor, 100, ncclInt32, ncclSum, comm, r->stream));
  EXPECT(r, tensor, 100, total, total);
}
