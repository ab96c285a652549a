// The GPU build of the kernels: an entry point for each line of `kernel_list.h`.
#include "kernels.cuh"

#define EBUF_DEFINE(name, Args, threads, function)           \
  extern "C" __global__ void __launch_bounds__(threads, 1)   \
      ebuf_##name(const __grid_constant__ ebuf::Args args) { \
    using namespace ebuf;                                    \
    function(Coop{}, args);                                  \
  }

EBUF_KERNELS(EBUF_DEFINE)
