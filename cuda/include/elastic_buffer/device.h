// One-sided communication from your own kernels, between symmetric tensors.
//
// This is the only header of this folder that is a supported interface, and only its namespace
// `elastic_buffer`. nvcc builds it for a buffer on `Cuda`, and a C++17 compiler for one on `Host`.
//
// - `context` is what `ElasticBuffer::device_context` gave.
// - An address in a symmetric tensor is always that of this rank's copy.
// - A signal is an element of a symmetric tensor of u64, which one rank writes.
// - On a GPU a whole warp of a one-dimensional block makes each call that returns a bool, with the
//   same arguments, and gets the same result. On the host one thread does.
// - False means that the buffer has failed, and its `status` says why: return from the kernel.
//   Nothing here waits past the buffer's timeout. It traps only where the library's own kernels
//   would, for a failure that nobody asks about.
#pragma once

#include "detail/one_sided.h"

// Grows when functions are added. Code for an earlier version still compiles.
#define EBUF_DEVICE_API_VERSION 1

namespace elastic_buffer {
struct Context;
}

namespace ebuf::device {

// The device communicator, or null if this kernel was built from the headers of a release with
// another layout.
EBUF_FN const DevComm* dev_comm_of(const elastic_buffer::Context* opaque) {
  const auto* context = reinterpret_cast<const Context*>(opaque);
  if (context->layout == kLayoutVersion) return reinterpret_cast<const DevComm*>(context + 1);
  if (!load_flag(at<u64>(context->fault))) store_release(at<u64>(context->fault), kFaultLayout);
  return nullptr;
}

// Where in the heap `count` items of `size` bytes begin, or kNone if they are not all in it.
EBUF_FN u64 heap_offset(const DevComm& dev_comm, const void* address, u64 count, u64 size) {
  const u64 offset = reinterpret_cast<u64>(address) - dev_comm.peers[dev_comm.rank].base[kHeap];
  const u64 heap_bytes = local_of(dev_comm).context.heap_bytes;
  return offset <= heap_bytes && count <= (heap_bytes - offset) / size ? offset : kNone;
}

EBUF_FN bool is_mapped(const DevComm& dev_comm, u32 rank) {
  return rank < dev_comm.num_ranks && is_active(dev_comm, rank) && dev_comm.peers[rank].base[kHeap];
}

// Coop-wide: the address of a rank's copy of some items, or 0 after a fault.
EBUF_FN u64 reach(const DevComm* dev_comm, u32 rank, const void* address, u64 count, u64 size) {
  return Coop{}.one([&]() -> u64 {
    if (!dev_comm) return 0;
    const u64 offset = heap_offset(*dev_comm, address, count, size);
    if (!has_failed(*dev_comm) && offset != kNone && is_mapped(*dev_comm, rank))
      return ebuf::peer_ptr(*dev_comm, rank, offset);
    const u32 kind = offset == kNone                                            ? kFaultOutsideHeap
                     : rank < dev_comm->num_ranks && is_active(*dev_comm, rank) ? kFaultUnmapped
                                                                                : kFaultNoPeer;
    fail_with({dev_comm, 0, kOpWaitUntil, DeadlineMode::kTimeout}, kind, dev_comm->rank, rank, 0,
              0);
    trap_if_unreported(dev_comm, 0);
    return 0;
  });
}

}  // namespace ebuf::device

namespace elastic_buffer {

// This rank's number.
EBUF_FN uint32_t rank(const Context* context) {
  const ebuf::DevComm* dev_comm = ebuf::device::dev_comm_of(context);
  return dev_comm ? dev_comm->rank : 0;
}

// The job's rank slots, vacant ones included.
EBUF_FN uint32_t num_ranks(const Context* context) {
  const ebuf::DevComm* dev_comm = ebuf::device::dev_comm_of(context);
  return dev_comm ? dev_comm->num_ranks : 1;
}

// The address of a rank's copy of `*address`, for plain loads and stores. It is null if that rank
// is inactive or not mapped, or the address is not symmetric, and that is no failure.
template <class T>
EBUF_FN T* peer_ptr(const Context* context, uint32_t rank, T* address) {
  const ebuf::DevComm* dev_comm = ebuf::device::dev_comm_of(context);
  if (!dev_comm || !ebuf::device::is_mapped(*dev_comm, rank)) return nullptr;
  const uint64_t offset = ebuf::device::heap_offset(*dev_comm, address, 1, sizeof(T));
  return offset == ebuf::kNone ? nullptr : ebuf::at<T>(ebuf::peer_ptr(*dev_comm, rank, offset));
}

// Copies `count` items from any memory of this rank to a rank's copy of `to`.
template <class T>
EBUF_FN bool put(const Context* context, uint32_t rank, T* to, const T* from, uint64_t count) {
  constexpr uint64_t kMaxBytes = 1 << 30;  // for one call of `copy`
  const uint64_t there =
      ebuf::device::reach(ebuf::device::dev_comm_of(context), rank, to, count, sizeof(T));
  for (uint64_t done = 0; there && done < count * sizeof(T); done += kMaxBytes) {
    ebuf::copy(ebuf::Coop{}, there + done, reinterpret_cast<uint64_t>(from) + done,
               ebuf::clip(done, kMaxBytes, count * sizeof(T)));
  }
  return there != 0;
}

// Stores `value` in a rank's copy of the signal `word`, after all that this warp has written.
EBUF_FN bool signal(const Context* context, uint32_t rank, uint64_t* word, uint64_t value) {
  const ebuf::DevComm* dev_comm = ebuf::device::dev_comm_of(context);
  const uint64_t there = ebuf::device::reach(dev_comm, rank, word, 1, sizeof(*word));
  if (!there) return false;
  ebuf::Coop{}.first([&] {
    ebuf::store_release(ebuf::at<uint64_t>(there), value);  // pairs with `wait_until`
    ebuf::ring_doorbell(dev_comm->peers[rank].doorbell);
  });
  return true;
}

// A `put`, and then a `signal`.
template <class T>
EBUF_FN bool put_signal(const Context* context, uint32_t rank, T* to, const T* from, uint64_t count,
                        uint64_t* word, uint64_t value) {
  return put(context, rank, to, from, count) && signal(context, rank, word, value);
}

// Waits until `rank` has made this rank's copy of the signal `word` at least `value`. The warp can
// then read what was put before it, though not through a `const __restrict__` pointer or `__ldg`.
EBUF_FN bool wait_until(const Context* context, uint32_t rank, const uint64_t* word,
                        uint64_t value) {
  const ebuf::DevComm* dev_comm = ebuf::device::dev_comm_of(context);
  if (!ebuf::device::reach(dev_comm, rank, word, 1, sizeof(*word))) return false;
  const ebuf::OpContext op{dev_comm, value, ebuf::kOpWaitUntil, ebuf::DeadlineMode::kTimeout};
  return ebuf::Coop{}.one([&] {
    const bool arrived = ebuf::wait(op, rank, [&] { return ebuf::load_acquire(word) >= value; });
    if (!arrived) ebuf::trap_if_unreported(dev_comm, 0);
    return arrived;
  });
}

}  // namespace elastic_buffer
