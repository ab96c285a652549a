"""Times a step of DDP, a step of a 1F1B pipeline, and the host's part of a call, on each back end.

    torchrun --standalone --nproc-per-node 2 training_step.py ebuf nccl

The model is a stack of bf16 linear layers, of which each pipeline stage has 4 and DDP has 8. A
figure is the median of 7 samples of 6 steps, on the slowest rank. The gradients' norms are printed
too, and must be about the same on every back end.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import timing

NUM_SAMPLES, STEPS_IN_SAMPLE, MICROBATCHES = 7, 6, 8

Training = tuple[nn.Module, timing.Call]
"""A model, and the call that makes one step of it."""


def layers(count: int, width: int, device: torch.device) -> nn.Module:
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(count)))
    for layer in model:
        nn.init.normal_(layer.get_parameter("weight"), std=width**-0.5)
    return model.bfloat16()


def sample(model: nn.Module, step: timing.Call) -> float:
    """Microseconds for one step."""
    timing.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_IN_SAMPLE):
        model.zero_grad()
        step()
    timing.synchronize()
    return (time.perf_counter() - start) * 1e6 / STEPS_IN_SAMPLE


def measure(name: str, trainings: dict[str, Training]) -> None:
    """The back ends take turns, and the first turn is not timed."""
    turns = [
        {backend: sample(*training) for backend, training in trainings.items()}
        for _ in range(1 + NUM_SAMPLES)
    ]
    for backend, (model, _) in trainings.items():
        gradients = [it.grad.float() for it in model.parameters() if it.grad is not None]
        label = f"{name} step, with gradients of norm {nn.utils.get_total_norm(gradients):.4g}"
        timing.report(label, {backend: timing.slowest([turn[backend] for turn in turns[1:]])})


def ddp(group: dist.ProcessGroup, device: torch.device, width: int, tokens: int) -> Training:
    model = nn.parallel.DistributedDataParallel(layers(8, width, device), process_group=group)
    x = torch.randn(tokens, width, device=device).bfloat16()
    return model, lambda: model(x).square().mean().backward()


def pipeline(group: dist.ProcessGroup, device: torch.device, width: int, tokens: int) -> Training:
    model, rank, n = layers(4, width, device), group.rank(), group.size()
    stage = PipelineStage(model, rank, n, device, group=group)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    x = torch.randn(MICROBATCHES * tokens, width, device=device).bfloat16()
    inputs, target = [x] * (rank == 0), x if rank == n - 1 else None
    return model, lambda: schedule.step(*inputs, target=target)


def host_time(group: dist.ProcessGroup, device: torch.device) -> None:
    x = torch.zeros(1024, device=device)
    calls = {
        "all_reduce": lambda: dist.all_reduce(x, group=group),
        "with async_op": lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
    }
    times = {name: timing.on_host(call, 100, NUM_SAMPLES) for name, call in calls.items()}
    timing.report(f"host time on {dist.get_backend(group)}", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="+", help="ebuf or nccl; on CPUs, ebuf or gloo")
    parser.add_argument("--width", type=int, default=4096, help="of each layer")
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch or a microbatch")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    groups = {backend: dist.new_group(backend=backend) for backend in args.backends}
    for name, make in {"DDP": ddp, "1F1B": pipeline}.items():
        size = args.width, args.tokens
        measure(name, {backend: make(group, device, *size) for backend, group in groups.items()})
    for group in groups.values():
        host_time(group, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
