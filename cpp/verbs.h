// A thin layer over libibverbs, which is opened at run time. Each object keeps alive what it was
// made from. Failures are exceptions. `src/transport/verbs/ffi.rs` has the plain structs.
#pragma once

#include <memory>

#include "rust/cxx.h"

namespace ebuf::verbs {

struct PortState;
struct Connection;
struct Request;
struct Completion;
struct Event;

// A memory region.
class Registration {
 public:
  virtual ~Registration() = default;
  virtual uint32_t local_key() const = 0;
  virtual uint32_t remote_key() const = 0;
};

// A reliable connection, with a completion queue of its own for what it sends. One thread may send
// while another posts receives.
class Pair {
 public:
  virtual ~Pair() = default;
  virtual uint32_t number() const = 0;
  virtual void connect(const Connection& connection) const = 0;
  virtual void post(rust::Slice<const Request> requests) const = 0;
  virtual void post_receive(const Request& request) const = 0;
  virtual size_t poll_sent(rust::Slice<Completion> completions) const = 0;
};

// A device, with a protection domain and one completion queue for all that its pairs receive.
class Nic {
 public:
  virtual ~Nic() = default;
  // `dma_buf` is -1, or a descriptor in which the memory begins at `offset`.
  virtual std::unique_ptr<Registration> add_memory(uint64_t address, size_t bytes, bool remote,
                                                   int32_t dma_buf, uint64_t offset) const = 0;
  virtual std::unique_ptr<Pair> add_pair(uint8_t port, uint32_t sends, uint32_t receives) const = 0;
  virtual size_t poll_received(rust::Slice<Completion> completions) const = 0;
  // Makes the next receive's completion show on `arrivals`.
  virtual void arm() const = 0;
  virtual int32_t arrivals() const = 0;
  virtual int32_t events() const = 0;
  // False if there is none.
  virtual bool next_event(Event& event) const = 0;
};

rust::Vec<PortState> list_ports();
std::shared_ptr<Nic> open_nic(rust::Str device, uint32_t receives);
rust::String describe_status(uint32_t status);

}  // namespace ebuf::verbs
