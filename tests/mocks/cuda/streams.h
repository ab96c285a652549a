// Streams, events, modules and launches. All work is done within the call that queues it, and the
// kernels are those of the host back end.
#pragma once

#include <thread>

#include "elastic_buffer/detail/abi.h"
#include "memory.h"

namespace mock {

// A stream, an event, a module or a function, each of which belongs to one context.
struct Handle {
  Context* context;
  std::string name;
  bool is_stuck = false;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle* stream;
};

inline void (*run_kernel)(const char* name, const void* args);

// Begins each call on a handle. A null stream is the context's own.
#define WITH(handle) \
  IN_CONTEXT;        \
  if (handle && handle->context != mock::current()) return mock::kInvalidHandle

inline Result create(Handle** handle, const char* name = "") {
  IN_CONTEXT;
  return give(handle, new Handle{current(), name});
}

inline Result destroy(Handle* handle) {
  delete handle;
  return kSuccess;
}

// How long the link to this GPU's memory would take for `probe_link`.
inline ebuf::u64 probe_ns(const ebuf::ProbeArgs& args, int gpu) {
  const bool is_pcie = machine_has("pcie") || gpu == kHost;
  if (args.what == ebuf::kProbeLatency) return args.count * (is_pcie ? 1500 : 800);
  const bool is_slow = args.what == ebuf::kProbeReads && gpu != kHost;
  const ebuf::u64 gb_per_s = !is_pcie ? 256 : is_slow ? 8 : 16;
  return ebuf::u64{args.count} * ebuf::kPieceBytes / gb_per_s;
}

extern "C" {

// For tests: sets the function that runs a kernel of the host back end.
void mockSetKernels(void (*run)(const char*, const void*)) { run_kernel = run; }

Result cuStreamCreate(Handle** stream, unsigned) { return create(stream); }
Result cuEventCreate(Handle** event, unsigned) { return create(event); }
Result cuModuleLoadData(Handle** module, const void*) { return create(module); }
Result cuStreamDestroy_v2(Handle* stream) { return destroy(stream); }
Result cuEventDestroy_v2(Handle* event) { return destroy(event); }
Result cuModuleUnload(Handle* module) { return destroy(module); }
Result cuEventQuery(Handle*) { return kSuccess; }
Result cuStreamWaitEvent(Handle*, Handle*, unsigned) { return kSuccess; }
Result cuFuncSetAttribute(Handle*, int, int) { return kSuccess; }

Result cuModuleGetFunction(Handle** function, Handle* module, const char* name) {
  return give(function, new Handle{module->context, name});
}

Result cuFuncGetAttribute(int* value, int attribute, Handle*) {
  constexpr int kPtxVersion = 5;
  return give(value, attribute == kPtxVersion ? 90 : 512);
}

Result cuEventRecord(Handle* event, Handle* stream) {
  WITH(stream);
  return event->context == current() ? kSuccess : kInvalidHandle;
}

Result cuStreamIsCapturing(Handle* stream, int* status) {
  WITH(stream);
  return give(status, 0);
}

Result cuStreamQuery(Handle* stream) {
  WITH(stream);
  return stream && stream->is_stuck ? kNotReady : kSuccess;
}

Result cuStreamSynchronize(Handle* stream) {
  Result result;
  while ((result = cuStreamQuery(stream)) == kNotReady) sleep(1);
  return result;
}

Result cuStreamWaitValue32_v2(Handle* stream, const unsigned* word, unsigned value, unsigned) {
  WITH(stream);
  guard.unlock();
  while (__atomic_load_n(word, __ATOMIC_ACQUIRE) != value) std::this_thread::yield();
  return kSuccess;
}

Result cuMemsetD8Async(void* start, unsigned char value, size_t bytes, Handle* stream) {
  WITH(stream);
  std::memset(start, value, bytes);
  return kSuccess;
}

Result cuMemcpyAsync(void* to, const void* from, size_t bytes, Handle* stream) {
  WITH(stream);
  if (machine_has("stuck-copies") && is_peer(gpu_at(reinterpret_cast<Address>(to)))) {
    stream->is_stuck = true;
  } else {
    std::memcpy(to, from, bytes);
  }
  return kSuccess;
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle* function, void** parameters, void**) {
  WITH(config->stream);
  if (function->context != current()) return kInvalidHandle;
  const auto* probe =
      function->name == "ebuf_probe_link" ? static_cast<ebuf::ProbeArgs*>(parameters[0]) : nullptr;
  const int probed_gpu = probe ? gpu_at(probe->address) : kHost;
  guard.unlock();
  run_kernel(function->name.c_str(), parameters[0]);
  if (probe) *reinterpret_cast<ebuf::u64*>(probe->times) = probe_ns(*probe, probed_gpu);
  return kSuccess;
}

}  // extern "C"
}  // namespace mock
