// Every kernel, for both targets: KERNEL(name, arguments, most threads a block, function).
#pragma once

#include "abi_check.h"
#include "all_reduce_by_host.cuh"
#include "all_reduce_registered.cuh"
#include "moe/merge.cuh"
#include "moe/small.cuh"
#include "pipeline.cuh"
#include "shares/tiles.cuh"
#include "specialised/kernels.cuh"

#define EBUF_REDUCING_KERNELS(KERNEL, name, T)                                   \
  KERNEL(all_reduce_packets1_##name, AllReduceArgs, 512, all_reduce_packets1<T>) \
  KERNEL(all_reduce_packets2_##name, AllReduceArgs, 512, all_reduce_packets2<T>) \
  KERNEL(all_reduce_direct_##name, AllReduceArgs, 512, all_reduce_direct<T>)     \
  KERNEL(all_reduce_tiles_##name, AllReduceArgs, 512, all_reduce_tiles<T>)       \
  KERNEL(all_reduce_by_host_##name, AllReduceArgs, 512, all_reduce_by_host<T>)   \
  KERNEL(scatter_packets_##name, ShardArgs, 512, share_by_packets<T>)            \
  KERNEL(scatter_direct_##name, SplitArgs, 640, scatter_direct<T>)               \
  KERNEL(scatter_tiles_##name, SplitArgs, 512, scatter_tiles<T>)

#define EBUF_MODEL_KERNELS(KERNEL, name, T)                                           \
  KERNEL(all_reduce_registered_##name, RegisteredArgs, 512, all_reduce_registered<T>) \
  KERNEL(moe_push_##name, MoeArgs, 512, moe_push<T>)                                  \
  KERNEL(moe_merge_##name, MoeArgs, 512, moe_merge<T>)                                \
  KERNEL(moe_sum_##name, MoeArgs, 512, moe_sum<T>)                                    \
  KERNEL(moe_combine_send_##name, MoeArgs, 512, moe_combine_send<T>)                  \
  KERNEL(moe_combine_recv_##name, MoeArgs, 512, moe_combine_recv<T>)                  \
  KERNEL(norm_packets1_##name, NormArgs, 512, norm_packets1<T>)                       \
  KERNEL(norm_packets2_##name, NormArgs, 512, norm_packets2<T>)                       \
  KERNEL(norm_direct_##name, NormArgs, 512, norm_direct<T>)                           \
  KERNEL(norm_tiles_##name, NormArgs, 512, norm_tiles<T>)

#define EBUF_KERNELS(KERNEL)                                                       \
  KERNEL(clock, ClockArgs, 32, read_clock)                                         \
  KERNEL(turn, CollectiveArgs, 32, hold_until_turn)                                \
  KERNEL(barrier, CollectiveArgs, 32, barrier)                                     \
  KERNEL(pipeline_small, PipelineArgs, 64, pipeline_wait<ebuf::Mover::kTeam>)      \
  KERNEL(pipeline_block, PipelineArgs, 512, pipeline_wait<ebuf::Mover::kBlock>)    \
  KERNEL(pipeline_wait, PipelineArgs, 32, pipeline_wait<ebuf::Mover::kNextKernel>) \
  KERNEL(pipeline_copy, PipelineArgs, 1024, pipeline_copy)                         \
  KERNEL(gather_packets, ShardArgs, 512, share_by_packets<void>)                   \
  KERNEL(gather_direct, SplitArgs, 640, gather_direct)                             \
  KERNEL(gather_tiles, SplitArgs, 512, gather_tiles)                               \
  KERNEL(all_to_all, SplitArgs, 512, all_to_all)                                   \
  KERNEL(moe_mark, MoeArgs, 1024, moe_mark)                                        \
  KERNEL(moe_route, MoeArgs, 512, moe_route)                                       \
  KERNEL(moe_scatter, MoeArgs, 768, moe_scatter<false>)                            \
  KERNEL(moe_quantize, MoeArgs, 768, moe_scatter<true>)                            \
  KERNEL(moe_plan, MoeArgs, 256, moe_plan)                                         \
  KERNEL(moe_gather, MoeArgs, 768, moe_gather)                                     \
  KERNEL(moe_open_combine, MoeArgs, 32, moe_open_combine)                          \
  KERNEL(moe_dispatch_send, MoeArgs, 512, moe_dispatch_send<false>)                \
  KERNEL(moe_dispatch_quantize, MoeArgs, 512, moe_dispatch_send<true>)             \
  KERNEL(moe_dispatch_recv, MoeArgs, 512, moe_dispatch_recv)                       \
  EBUF_MODEL_KERNELS(KERNEL, f16, ebuf::F16)                                       \
  EBUF_MODEL_KERNELS(KERNEL, bf16, ebuf::BF16)                                     \
  EBUF_MODEL_KERNELS(KERNEL, f32, float)                                           \
  EBUF_REDUCING_KERNELS(KERNEL, f16, ebuf::F16)                                    \
  EBUF_REDUCING_KERNELS(KERNEL, bf16, ebuf::BF16)                                  \
  EBUF_REDUCING_KERNELS(KERNEL, f32, float)                                        \
  EBUF_REDUCING_KERNELS(KERNEL, f64, double)                                       \
  EBUF_REDUCING_KERNELS(KERNEL, i32, int32_t)                                      \
  EBUF_REDUCING_KERNELS(KERNEL, i64, int64_t)
