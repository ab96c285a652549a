// Every kernel, for both targets. `kernel_list.h` has their entry points.
#pragma once

#include "kernel_list.h"
#include "coll/all_reduce/hierarchical.cuh"
#include "coll/all_reduce/registered.cuh"
#include "moe/host_reduce.cuh"
#include "moe/small.cuh"
#include "p2p/wait_kernel.cuh"
#include "p2p/copy_kernel.cuh"
#include "coll/sharded/signals.cuh"
#include "coll/specialised/kernels.cuh"
