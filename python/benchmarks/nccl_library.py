"""Times PyTorch's `nccl` back end on whichever libnccl.so.2 is loaded, ours or NVIDIA's.

    ebuf run --nccl -- torchrun --standalone --nproc-per-node 8 nccl_library.py
    torchrun --standalone --nproc-per-node 8 nccl_library.py

A start-up lasts from a new group's first all-reduce until its end, and its memory is what each rank
then holds. The first includes loading the kernels. A step is the median of 9, on the slowest rank.
"""

import ctypes
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import timing

WIDTH, ROWS, MICROBATCHES = 2048, 256, 16


def milliseconds(call: timing.Call, samples: int) -> float:
    times = []
    for _ in range(samples):
        timing.barrier()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return timing.slowest(times)


def step_milliseconds(step: timing.Call) -> float:
    milliseconds(step, 3)
    return milliseconds(step, 9)


def free_mib() -> float:
    timing.barrier()
    free = torch.cuda.mem_get_info()[0]
    timing.barrier()
    return free / 2**20


def start_up(label: str) -> tuple[dist.ProcessGroup, timing.Row]:
    group, x, size = (
        dist.new_group(backend="nccl"),
        torch.ones(1 << 20).cuda(),
        dist.get_world_size(),
    )
    before = free_mib()
    took = milliseconds(lambda: dist.all_reduce(x, group=group), 1)
    sharing = len(range(torch.cuda.current_device(), size, torch.cuda.device_count()))
    held = round((before - free_mib()) / sharing)
    if not x.cpu().eq(size).all():
        raise SystemExit("a sum is wrong")
    return group, {"what": f"{label} communicator", "ms": took, "MiB": held}


def layers(count: int) -> nn.Module:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))
    return model.to("cuda", torch.bfloat16)


def batch(rows: int) -> torch.Tensor:
    return torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)


def ddp(group: dist.ProcessGroup) -> float:
    model, x = nn.parallel.DistributedDataParallel(layers(8), process_group=group), batch(ROWS)
    return step_milliseconds(lambda: model(x).square().mean().backward())


def pipeline(group: dist.ProcessGroup) -> float:
    rank, size, x = group.rank(), group.size(), batch(MICROBATCHES * ROWS)
    stage = PipelineStage(layers(1), rank, size, x.device, group=group)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    inputs, target = [x] if rank == 0 else [], x if rank == size - 1 else None
    return step_milliseconds(lambda: schedule.step(*inputs, target=target))


def library() -> timing.Row:
    """The library whose symbols PyTorch has been bound to."""
    nccl, version = ctypes.CDLL("libnccl.so.2"), ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(version))
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    is_ours = b"elastic-buffer" in nccl.ncclGetErrorString(3)
    return {"library": "elastic-buffer" if is_ours else "NCCL", "version": version.value}


def main() -> None:
    timing.join_job()
    common = {**library(), "ranks": dist.get_world_size()}
    for label in ("first", "second"):
        group, row = start_up(label)
        timing.print_rows([{**common, **row}])
    for what, measure in {"DDP step": ddp, "1F1B step": pipeline}.items():
        timing.print_rows([{**common, "what": what, "ms": measure(group)}])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
