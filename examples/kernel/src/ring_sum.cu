// A ring all-reduce in one kernel of one warp. On the host it is a plain function.
#include <elastic_buffer/device.h>
#include <math.h>

static_assert(EBUF_DEVICE_API_VERSION >= 1);

#ifdef __CUDACC__
#define KERNEL __global__
#define EACH(i, count) for (uint64_t i = threadIdx.x; i < (count); i += blockDim.x)
#else
#define KERNEL
#define EACH(i, count) for (uint64_t i = 0; i < (count); ++i)
#endif

namespace eb = elastic_buffer;

// `inbox` and `hops` are symmetric tensors. `inbox` has room for `len` values from each other rank.
// At each hop a rank adds what it receives, and passes that on to the next rank.
extern "C" KERNEL void ring_sum(const eb::Context* context, float* values, uint64_t len,
                                float* inbox, uint64_t* hops) {
  const uint32_t rank = eb::rank(context), num_ranks = eb::num_ranks(context);
  const uint32_t next = (rank + 1) % num_ranks, previous = (rank + num_ranks - 1) % num_ranks;
  const float* outgoing = values;
  for (uint32_t hop = 1; hop < num_ranks; ++hop, inbox += len) {
    if (!eb::put_signal(context, next, inbox, outgoing, len, hops, hop) ||
        !eb::wait_until(context, previous, hops, hop)) {
      EACH(i, len) values[i] = NAN;  // a partial sum must not pass for the result
      return;
    }
    EACH(i, len) values[i] += inbox[i];
    outgoing = inbox;
  }
}
