// Virtual memory management and pinned memory.
//
// An allocation is a memfd whose name says which GPU it is on. Addresses without access have none
// for the CPU either, so a kernel that touches them ends the process.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <set>

#include "contexts.h"

namespace mock {

using Address = std::uintptr_t;

struct Allocation {
  int file, gpu;
  size_t bytes;
};

struct Location {
  enum { kDevice = 1, kHostNuma = 3 };
  int type, id;
};

struct AllocationProperties {
  int type, handle_types;
  Location location;
};

inline std::map<Address, size_t> reservations;
inline std::map<Address, Allocation> mappings;
inline std::set<void*> pinned;

inline size_t granularity() { return size_t{machine_has("large-pages") ? 16u : 2u} << 20; }

inline bool remap(Address at, size_t bytes, int access, int flags, int file) {
  return mmap(reinterpret_cast<void*>(at), bytes, access, flags | MAP_FIXED, file, 0) != MAP_FAILED;
}

// The GPU whose memory is at an address.
inline int gpu_at(Address address) {
  auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return kHost;
  --next;
  return address - next->first < next->second.bytes ? next->second.gpu : kHost;
}

inline bool is_peer(int gpu) { return gpu != kHost && gpu != current()->gpu; }

extern "C" {

// For tests: the bytes of a GPU's memory that this process has mapped.
size_t mockMappedBytes(int gpu) {
  const std::lock_guard guard(lock);
  size_t bytes = 0;
  for (const auto& [_, allocation] : mappings)
    bytes += allocation.gpu == gpu ? allocation.bytes : 0;
  return bytes;
}

// For the mock of libibverbs.
int mockGpuAt(Address address) {
  const std::lock_guard guard(lock);
  return gpu_at(address);
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  IN_CONTEXT;
  *total = size_t{80} << 30;
  return give(free, machine_has("integrated") ? size_t{1} << 20 : *total);
}

Result cuMemGetAllocationGranularity(size_t* bytes, const AllocationProperties*, int) {
  return machine_has("no-vmm") ? kNotSupported : give(bytes, granularity());
}

Result cuMemAddressReserve(Address* address, size_t bytes, size_t, Address, unsigned long long) {
  IN_CONTEXT;
  if (bytes == 0 || bytes % granularity()) return kInvalidValue;
  const auto spare = reinterpret_cast<Address>(
      mmap(nullptr, bytes + granularity(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  *address = (spare / granularity() + 1) * granularity();
  reservations[*address] = bytes;
  return kSuccess;
}

Result cuMemAddressFree(Address address, size_t bytes) {
  IN_CONTEXT;
  const bool is_empty = mappings.lower_bound(address) == mappings.lower_bound(address + bytes);
  // The library ignores this call's status.
  if (!is_empty || reservations.at(address) != bytes) std::abort();
  reservations.erase(address);
  return kSuccess;
}

Result cuMemCreate(Allocation** handle, size_t bytes, const AllocationProperties* properties,
                   unsigned long long) {
  IN_CONTEXT;
  const bool on_host = properties->location.type == Location::kHostNuma;
  if (bytes % granularity() || (on_host && machine_has("no-host-pages"))) return kInvalidValue;
  const int gpu = on_host ? kHost : visible_gpus().at(properties->location.id);
  const int file = memfd_create(("gpu=" + std::to_string(gpu)).c_str(), MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(bytes))) return kInvalidValue;
  return give(handle, new Allocation{file, gpu, bytes});
}

Result cuMemRelease(Allocation* handle) {
  close(handle->file);
  delete handle;
  return kSuccess;
}

Result cuMemExportToShareableHandle(int* file, Allocation* handle, int, unsigned long long) {
  IN_CONTEXT;
  return give(file, dup(handle->file));
}

Result cuMemImportFromShareableHandle(Allocation** handle, std::intptr_t file, int) {
  IN_CONTEXT;
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  const std::string name = std::filesystem::read_symlink(path);
  const int gpu = std::stoi(name.substr(name.find('=') + 1));
  if (is_peer(gpu) && (machine_has("failing-imports") || machine_has("mig"))) return kInvalidDevice;
  return give(handle, new Allocation{dup(file), gpu, std::filesystem::file_size(path)});
}

// A mapping takes a whole allocation, and empty addresses of one reservation.
Result cuMemMap(Address at, size_t bytes, size_t offset, Allocation* handle, unsigned long long) {
  IN_CONTEXT;
  const auto holds = [&](auto range) {
    return range.first <= at && at + bytes <= range.first + range.second;
  };
  const auto meets = [&](auto other) {
    return other.first < at + bytes && at < other.first + other.second.bytes;
  };
  if (offset != 0 || bytes != handle->bytes || at % granularity()) return kInvalidValue;
  if (std::none_of(reservations.begin(), reservations.end(), holds)) return kInvalidValue;
  if (std::any_of(mappings.begin(), mappings.end(), meets)) return kInvalidValue;
  mappings[at] = *handle;
  const int sharing = is_peer(handle->gpu) && machine_has("lost-writes") ? MAP_PRIVATE : MAP_SHARED;
  return remap(at, bytes, PROT_NONE, sharing, handle->file) ? kSuccess : kInvalidValue;
}

// A GPU that the process cannot see is no peer.
Result cuMemSetAccess(Address at, size_t bytes, const Location* user, size_t) {
  IN_CONTEXT;
  if (!mappings.count(at) || mappings[at].bytes != bytes) return kInvalidValue;
  const std::vector<int> visible = visible_gpus();
  const int gpu = mappings[at].gpu;
  const bool is_visible = std::count(visible.begin(), visible.end(), gpu) > 0;
  const bool is_local = gpu == kHost || gpu == visible.at(user->id);
  if (!is_local && (!is_visible || machine_has("no-peer-access"))) return kInvalidDevice;
  return mprotect(reinterpret_cast<void*>(at), bytes, PROT_READ | PROT_WRITE) ? kInvalidValue
                                                                              : kSuccess;
}

Result cuMemUnmap(Address at, size_t bytes) {
  IN_CONTEXT;
  // The library ignores this call's status.
  if (mappings.at(at).bytes != bytes) std::abort();
  mappings.erase(at);
  return remap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1) ? kSuccess : kInvalidValue;
}

Result cuMemHostRegister_v2(void* start, size_t, unsigned) {
  IN_CONTEXT;
  return pinned.insert(start).second ? kSuccess : kAlreadyRegistered;
}

Result cuMemHostUnregister(void* start) {
  IN_CONTEXT;
  return pinned.erase(start) ? kSuccess : kInvalidValue;
}

Result cuMemHostGetDevicePointer_v2(void** address, void* start, unsigned) {
  IN_CONTEXT;
  return pinned.count(start) ? give(address, start) : kInvalidValue;
}

}  // extern "C"
}  // namespace mock
