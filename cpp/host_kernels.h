// The functions by which Rust runs kernels on the host back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rust/cxx.h"

namespace ebuf {

// The kernel's number, or SIZE_MAX if there is none of that name.
std::size_t find_kernel(rust::Str name) noexcept;

// Runs coop `index` of a kernel's `count` to its end, on the calling thread.
void run_coop(std::size_t kernel, const std::uint8_t* args, std::uint32_t index,
              std::uint32_t count) noexcept;

}  // namespace ebuf
