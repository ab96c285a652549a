"""Times `torch.distributed.all_reduce` of CPU tensors, on the back ends "ebuf" and "gloo".

    torchrun --standalone --nproc-per-node 2 beside_gloo.py

A figure is the median of 9 samples, on the slowest rank. The back ends take turns. It exits with 1
if a result is wrong.
"""

import time

import torch
import torch.distributed as dist

import timing

CALLS_BY_SIZE = {4 << 10: 200, 512 << 10: 50, 8 << 20: 10}
NUM_SAMPLES = 9


def sample(group: dist.ProcessGroup, size: int, calls: int, async_op: bool) -> float:
    """Microseconds for one call."""
    tensor = torch.ones(size // 4)
    dist.all_reduce(tensor, group=group)
    if not tensor.eq(group.size()).all():
        raise SystemExit(f"a sum of {size} bytes is wrong")
    tensor.zero_()
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        if work := dist.all_reduce(tensor, group=group, async_op=async_op):
            work.wait()
    return (time.perf_counter() - start) * 1e6 / calls


def main() -> None:
    dist.init_process_group("gloo")
    groups = {name: dist.new_group(backend=name) for name in ("ebuf", "gloo")}
    for async_op in False, True:
        for size, calls in CALLS_BY_SIZE.items():
            samples: dict[str, list[float]] = {name: [] for name in groups}
            for name in [*groups] * NUM_SAMPLES:
                samples[name].append(sample(groups[name], size, calls, async_op))
            times = {name: timing.slowest(its) for name, its in samples.items()}
            timing.report(f"{size >> 10} KiB{', async_op' * async_op}", times)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
