// Devices and their primary contexts.
#pragma once

#include <cstdio>
#include <cstring>
#include <map>

#include "machine.h"

namespace mock {

struct Context {
  int gpu = 0;
  int references = 0;
};

inline std::map<int, Context> contexts;
inline thread_local std::vector<Context*> context_stack;

inline Context* current() {
  const bool is_alive =
      !context_stack.empty() && context_stack.back() && context_stack.back()->references > 0;
  return is_alive ? context_stack.back() : nullptr;
}

// Begins each call that works in the thread's context.
#define IN_CONTEXT                    \
  std::unique_lock guard(mock::lock); \
  if (!mock::current()) return mock::kInvalidContext

template <class T>
Result give(T* to, T value) {
  *to = value;
  return kSuccess;
}

extern "C" {

Result cuInit(unsigned) { return kSuccess; }
Result cuDriverGetVersion(int* version) { return give(version, 13000); }
Result cuGetErrorString(Result, const char** text) { return give(text, "the mock refuses"); }
Result cuGetErrorName(Result, const char** text) { return give(text, "MOCK_ERROR"); }
Result cuThreadExchangeStreamCaptureMode(int*) { return kSuccess; }
Result cuDeviceGetCount(int* count) { return give(count, static_cast<int>(visible_gpus().size())); }

Result cuDeviceGet(int* device, int ordinal) {
  return ordinal < static_cast<int>(visible_gpus().size()) ? give(device, ordinal) : kInvalidDevice;
}

Result cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "Mock GPU");
  return kSuccess;
}

Result cuDeviceGetUuid_v2(char* uuid, int device) {
  std::memset(uuid, 1 + visible_gpus().at(device), 16);
  return kSuccess;
}

// The first version does not tell a GPU's instances apart.
Result cuDeviceGetUuid(char* uuid, int device) {
  return cuDeviceGetUuid_v2(uuid, machine_has("mig") ? 0 : device);
}

// No real device is in this PCI domain.
Result cuDeviceGetPCIBusId(char* address, int size, int device) {
  std::snprintf(address, size, "FFFE:%02X:00.0",
                machine_has("mig") ? 0 : visible_gpus().at(device));
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  enum {
    kSms = 16,
    kIntegrated = 18,
    kHostPageTables = 100,
    kVmm = 102,
    kRdma = 110,
    kRdmaOrdering = 118
  };
  if (attribute == kRdma || attribute == kRdmaOrdering) return give(value, 100);
  if (attribute == kSms) return give(value, machine_has("mig") ? 14 : 132);
  if (attribute == kVmm) return give<int>(value, !machine_has("no-vmm"));
  const bool is_about_host = attribute == kIntegrated || attribute == kHostPageTables;
  return give<int>(value, is_about_host && machine_has("integrated"));
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  const std::lock_guard guard(lock);
  contexts[device].gpu = visible_gpus().at(device);
  ++contexts[device].references;
  return give(context, &contexts[device]);
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  const std::lock_guard guard(lock);
  return contexts[device].references-- > 0 ? kSuccess : kInvalidContext;
}

Result cuCtxGetCurrent(Context** context) {
  return give(context, context_stack.empty() ? nullptr : context_stack.back());
}

Result cuCtxPushCurrent_v2(Context* context) {
  context_stack.push_back(context);
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Context** context) {
  if (context_stack.empty()) return kInvalidContext;
  *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

Result cuCtxSetCurrent(Context* context) {
  if (!context_stack.empty()) context_stack.pop_back();
  return cuCtxPushCurrent_v2(context);
}

Result cuCtxGetId(Context* context, unsigned long long* id) {
  return give<unsigned long long>(id, context->gpu);
}

Result cuCtxSynchronize() {
  IN_CONTEXT;
  return kSuccess;
}

}  // extern "C"
}  // namespace mock
