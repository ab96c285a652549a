"""Times our all-reduce beside PyTorch's `symm_mem`, and the host's time for an eager call.

    torchrun --standalone --nproc-per-node 4 all_reduce.py

Both reuse one symmetric bf16 tensor. A figure is the median of 7 replays of a graph of 20 calls, on
the slowest rank. It exits with 1 if a result is wrong.
"""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import elastic_buffer as eb
import timing
from elastic_buffer.custom_all_reduce import CustomAllreduce

SIZES = [4 << 10, 64 << 10, 512 << 10, 8 << 20, 56 << 20]
CALLS, REPLAYS = 20, 7


def in_graph(call: Callable[[], torch.Tensor], tensor: torch.Tensor, buffer: eb.Buffer) -> float:
    """Microseconds for `call`, which sums `tensor` over the ranks."""
    pattern = torch.arange(len(tensor), device=tensor.device) % 5
    tensor.copy_(pattern + buffer.rank)
    if not torch.equal(call(), pattern * buffer.num_ranks + sum(range(buffer.num_ranks))):
        raise SystemExit(f"rank {buffer.rank}: a sum of {tensor.nbytes} bytes is wrong")
    return timing.in_graph([call] * (1 + CALLS), REPLAYS, tensor.normal_)


def main() -> None:
    world, most = timing.join_job(), max(SIZES) // 2
    buffer = eb.Buffer(heap_bytes=2 * max(SIZES))
    ours, our_out = (buffer.empty(most, torch.bfloat16) for _ in range(2))
    theirs = symm_mem.empty(most, dtype=torch.bfloat16, device=buffer.device)
    symm_mem.rendezvous(theirs, world)
    peers = {"one-shot": torch.ops.symm_mem.one_shot_all_reduce}
    # The two-shot kernel's blocks must all be resident, which 8 ranks on one GPU prevent.
    if buffer.num_ranks < 8 * torch.cuda.device_count():
        peers["two-shot"] = torch.ops.symm_mem.two_shot_all_reduce_

    for size in SIZES:
        x, out, y = (tensor[: size // 2] for tensor in (ours, our_out, theirs))
        times = {
            "ours in place": in_graph(functools.partial(buffer.all_reduce, x), x, buffer),
            "ours": in_graph(functools.partial(buffer.all_reduce, x, out=out), x, buffer),
        }
        for name, peer in peers.items():
            times[name] = in_graph(functools.partial(peer, y, "sum", world.group_name), y, buffer)
        timing.report(f"{size >> 10} KiB", times)

    reducer, small = CustomAllreduce(world, buffer.device), torch.zeros_like(ours[:2048])
    eager: dict[str, Callable[[], object]] = {
        "all_reduce": functools.partial(buffer.all_reduce, small),
        "custom_all_reduce": functools.partial(reducer.custom_all_reduce, small),
        "one-shot": functools.partial(
            peers["one-shot"], theirs[:2048].zero_(), "sum", world.group_name
        ),
        "Tensor.add_": functools.partial(small.add_, 1),
    }
    streams = {"the default": torch.cuda.default_stream(), "another": torch.cuda.Stream()}
    for which, stream in streams.items():
        with torch.cuda.stream(stream):
            times = {name: timing.on_host(call, 200, 3 * REPLAYS) for name, call in eager.items()}
        timing.report(f"host time on {which} stream", times)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
