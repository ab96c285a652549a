// A libcuda.so.1 that plays several GPUs. It has the calls that the
// library makes, and refuses what the real driver would.
#include "contexts.h"
#include "memory.h"
#include "streams.h"
