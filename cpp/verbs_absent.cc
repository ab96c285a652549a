// Replaces verbs.cc in a build without libibverbs's header, and reports that verbs are missing.
#include <stdexcept>

#include "elastic-buffer/src/transport/verbs/ffi.rs.h"

namespace ebuf::verbs {

constexpr char kCause[] =
    "this build has no verbs: install libibverbs-dev, and build with EBUF_VERBS=require";

rust::Vec<PortState> list_ports() { throw std::runtime_error(kCause); }
std::shared_ptr<Context> open_context(rust::Str, uint32_t) { throw std::runtime_error(kCause); }
rust::String describe_status(uint32_t) { return kCause; }

}  // namespace ebuf::verbs
