// For the tests: one hop of `ring_sum.cu` that touches no memory itself, so any argument may be
// bad.
#include <elastic_buffer/device.h>

#ifdef __CUDACC__
#define KERNEL __global__
#else
#define KERNEL
#endif

namespace eb = elastic_buffer;

extern "C" KERNEL void one_hop(const eb::Context* context, float* values, uint64_t len,
                               float* inbox, uint64_t* hops) {
  const uint32_t rank = eb::rank(context), num_ranks = eb::num_ranks(context);
  if (eb::put_signal(context, (rank + 1) % num_ranks, inbox, values, len, hops, 1))
    eb::wait_until(context, (rank + num_ranks - 1) % num_ranks, hops, 1);
}
