// The kernels of `cuda/`, built for the host back end: an entry point for each line of
// `kernel_list.h`.
#include "host_kernels.h"

#include <iterator>
#include <string_view>

#include "kernels.cuh"

namespace ebuf {
namespace {

struct Kernel {
  std::string_view name;
  void (*run)(Coop, const u8*);
};

#define EBUF_DEFINE(name, Args, threads, function) \
  {"ebuf_" #name,                                  \
   [](Coop coop, const u8* args) { function(coop, *reinterpret_cast<const Args*>(args)); }},

constexpr Kernel kKernels[] = {EBUF_KERNELS(EBUF_DEFINE)};

}  // namespace

std::size_t find_kernel(rust::Str name) noexcept {
  for (std::size_t i = 0; i < std::size(kKernels); ++i) {
    if (kKernels[i].name == std::string_view(name.data(), name.size())) return i;
  }
  return SIZE_MAX;
}

void run_coop(std::size_t kernel, const u8* args, u32 index, u32 count) noexcept {
  kKernels[kernel].run(Coop{index, count}, args);
}

}  // namespace ebuf
