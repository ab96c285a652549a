// A thin layer over libibverbs, which is opened at run time. Each object keeps alive what it was
// made from. Failures are exceptions. `src/transport/verbs/ffi.rs` has the plain structs.
#pragma once

#include <memory>

#include "rust/cxx.h"

namespace ebuf::verbs {

struct PortState;
struct ConnectParams;
struct WorkRequest;
struct Completion;
struct Event;

// Memory that is registered with a device.
class MemoryRegion {
 public:
  virtual ~MemoryRegion() = default;
  virtual uint32_t local_key() const = 0;
  virtual uint32_t remote_key() const = 0;
};

// A reliably connected queue pair, with its own completion queue for sends. One thread may send
// while another posts receives.
class QueuePair {
 public:
  virtual ~QueuePair() = default;
  virtual uint32_t number() const = 0;
  virtual void connect(const ConnectParams& params) const = 0;
  // Only some requests yield a completion, the last among them. It stands for all before it.
  virtual void post_send(rust::Slice<const WorkRequest> requests) const = 0;
  virtual void post_recv(const WorkRequest& request) const = 0;
  virtual size_t poll_send_cq(rust::Slice<Completion> completions) const = 0;
};

// An open device, with a protection domain and one completion queue for the receives of all its
// queue pairs.
class Context {
 public:
  virtual ~Context() = default;
  // `dma_buf` is -1, or a descriptor in which the memory begins at `offset`. With `relaxed`, the
  // NIC's writes to this memory may pass each other on PCIe. Writes to other memory still follow
  // them.
  virtual std::unique_ptr<MemoryRegion> register_memory(uint64_t address, size_t bytes, bool remote,
                                                        bool relaxed, int32_t dma_buf,
                                                        uint64_t offset) const = 0;
  virtual std::unique_ptr<QueuePair> create_qp(uint8_t port, uint32_t sends,
                                               uint32_t receives) const = 0;
  virtual size_t poll_recv_cq(rust::Slice<Completion> completions) const = 0;
  // Makes the next completed receive turn `completion_fd` readable.
  virtual void arm() const = 0;
  virtual int32_t completion_fd() const = 0;
  // Readable when `next_event` has an event.
  virtual int32_t async_fd() const = 0;
  // Takes the device's next asynchronous event. False if there is none.
  virtual bool next_event(Event& event) const = 0;
};

rust::Vec<PortState> list_ports();
std::shared_ptr<Context> open_context(rust::Str device, uint32_t receives);
rust::String describe_status(uint32_t status);

}  // namespace ebuf::verbs
