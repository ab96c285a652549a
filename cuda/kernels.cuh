// Every kernel, for both targets. `kernel_list.h` has their entry points.
#pragma once

#include "kernel_list.h"
#include "all_reduce_by_host.cuh"
#include "all_reduce_registered.cuh"
#include "moe/merge.cuh"
#include "moe/small.cuh"
#include "pipeline.cuh"
#include "shares/tiles.cuh"
#include "specialised/kernels.cuh"
