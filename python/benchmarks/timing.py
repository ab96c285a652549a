"""How the benchmarks time a call. Every figure is in microseconds, on the slowest rank."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

Call = Callable[[], object]
Row = dict[str, object]


def join_job() -> dist.ProcessGroup:
    """Under `torchrun`. Ranks share the GPUs if there are too few."""
    dist.init_process_group("gloo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def barrier() -> None:
    synchronize()
    dist.barrier()


def slowest(samples: list[float]) -> float:
    """The median of each sample's greatest value on any rank."""
    worst = torch.tensor(samples)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return round(float(worst.median()), 2)


def in_graph(
    calls: Sequence[Call],
    replays: int,
    prepare: Call = lambda: None,
    capture: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> float:
    """The time of one of `calls` in a graph. The first only synchronises the ranks."""
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph, samples = torch.cuda.CUDAGraph(), []
    barrier()
    with capture(), torch.cuda.graph(graph):
        calls[0]()
        start.record()
        for call in calls[1:]:
            call()
        end.record()
    for _ in range(replays):
        prepare()
        barrier()
        graph.replay()
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / (len(calls) - 1))
    return slowest(samples)


def on_host(call: Call, calls: int, num_samples: int) -> float:
    """The CPU time of an eager call. `calls` of them must fit in the stream's queue."""
    samples = []
    for _ in range(num_samples):
        barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    synchronize()
    return slowest(samples)


def report(label: str, times: dict[str, float]) -> None:
    if dist.get_rank() == 0:
        cells = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{dist.get_world_size()} ranks, {label}: {cells} us", flush=True)


def print_rows(rows: list[Row]) -> None:
    """As one line of JSON."""
    if dist.get_rank() == 0:
        print(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}), flush=True)
