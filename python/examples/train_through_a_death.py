"""Trains with DDP on three ranks. One is killed, and the other two go on without a restart.

    python train_through_a_death.py [cpu|cuda]

The ranks share each batch, so the weights come out as if one process had trained alone. This
program starts its own ranks, since torchrun ends them all when one dies.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import elastic_buffer as eb
from elastic_buffer.distributed import Options, synchronize

NUM_RANKS, NUM_STEPS, BATCH_SIZE = 3, 20, 12
VICTIM, FATAL_STEP = 0, 7


def new_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device, torch.float64)


def backward(model: nn.Module, step: int, part: int, num_parts: int) -> None:
    """Computes the gradients of one part of a step's batch."""
    batch = torch.randn(BATCH_SIZE, 16, generator=torch.Generator().manual_seed(step))
    x = batch.chunk(num_parts)[part].to(next(model.parameters()))
    model.zero_grad()
    nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin()).backward()


class Trainer:
    def __init__(self, device: torch.device) -> None:
        self.model, self.step = new_model(device), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)

    def train(self, group: dist.ProcessGroup) -> None:
        # A failure can find the ranks a step apart. All go on from the first rank's step, and DDP
        # gives them its weights. An optimizer with a state would need the same.
        step = torch.tensor(self.step)
        dist.broadcast(step, group=group, group_src=0)
        replica = nn.parallel.DistributedDataParallel(self.model, process_group=group)
        synchronize()
        self.step = int(step)
        while self.step < NUM_STEPS:
            if (dist.get_rank(), self.step) == (VICTIM, FATAL_STEP):
                os.kill(os.getpid(), signal.SIGKILL)
            backward(replica, self.step, group.rank(), group.size())
            synchronize()  # on a GPU, raises before a failed all-reduce's NaN reaches the weights
            self.optimizer.step()
            self.step += 1


def run_rank(rank: int, store: str, device_type: str) -> None:
    device = torch.device(device_type)
    if device.type == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    options = Options(recoverable=True)
    dist.init_process_group("ebuf", store, rank=rank, world_size=NUM_RANKS, pg_options=options)
    job, trainer, group = eb.Job(), Trainer(device), dist.new_group()
    while trainer.step < NUM_STEPS:
        try:
            trainer.train(group)
        except RuntimeError:  # DDP passes on the message of an `eb.Error`, but not its class
            recovered = job.recover()
            if not recovered.lost:
                raise
            print(f"rank {rank}: ranks {recovered.lost} are lost in step {trainer.step}")
            dist.destroy_process_group(group)
            group = dist.new_group(recovered.active)
        gc.collect()  # the old DDP's hooks stay on the weights until it is freed
    dist.destroy_process_group()

    alone = Trainer(device)
    for step in range(NUM_STEPS):
        backward(alone.model, step, 0, 1)
        alone.optimizer.step()
    pairs = zip(trainer.model.parameters(), alone.model.parameters(), strict=True)
    error = torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()
    print(
        f"rank {rank}: {trainer.step} steps, and its weights are within {error:.1e} of one rank's"
    )
    sys.exit(0 if error < 1e-9 else 1)


def main() -> None:
    device_type = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        spawn, store = multiprocessing.get_context("spawn"), f"file://{folder}/store"
        ranks = [
            spawn.Process(target=run_rank, args=(rank, store, device_type))
            for rank in range(NUM_RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for rank, process in enumerate(ranks) if rank != VICTIM))


if __name__ == "__main__":
    main()
