// Every kernel, for both targets. `kernel_list.h` has their entry points.
//
// runtime/   a call's entry to its channel, its profiler record, and its end after a failure
// coll/      the collectives; begin with `coll/frame.cuh`
// p2p/       messages; begin with `p2p/send_recv.cuh` for the pipeline, or `p2p/batch.cuh`
// moe/       dispatch and combine; begin with `moe/slab.cuh`
// fetch/     rows by index from the ranks' tables
// prims/     primitives that only these kernels use; the others are in `elastic_buffer/detail/`
#pragma once

#include "coll/all_reduce/hierarchical.cuh"
#include "coll/all_reduce/registered.cuh"
#include "coll/rails/schedules.cuh"
#include "fetch/tiles.cuh"
#include "kernel_list.h"
#include "moe/host_reduce.cuh"
#include "moe/small.cuh"
#include "p2p/batch.cuh"
#include "p2p/copy_kernel.cuh"
#include "p2p/wait_kernel.cuh"
#include "runtime/probe_link.cuh"

#include "coll/sharded/signals.cuh"
#include "coll/specialised/kernels.cuh"
