"""Times `CustomAllreduce` beside SGLang's all-reduce kernels, on plain bf16 tensors in graphs.

    export TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1
    torchrun --standalone --nproc-per-node 4 beside_sglang.py

It needs 2, 4 or 8 ranks, and SGLang or what `scripts/slim-sglang` unpacks. Both sides get the same
number of blocks, and take their inputs in turn from 128 MiB. SGLang runs the algorithm that its own
table picks without multicast, and its pull reads the inputs in place, as in its decode graphs.
It prints JSON, and exits with 1 if a result is wrong.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import timing
from elastic_buffer.custom_all_reduce import CustomAllreduce

SIZES = [4 << 10, 14 << 10, 64 << 10, 512 << 10, 2 << 20, 8 << 20, 56 << 20]
CALLS, REPLAYS = 20, 7
POOL_BYTES, SLOT_BYTES = 128 << 20, 8 << 20
# By the number of ranks: the most bytes that SGLang pushes in one shot, and in two.
PUSH_LIMITS = {2: (2 << 20, 16 << 20), 4: (128 << 10, 16 << 20), 8: (64 << 10, 2 << 20)}


def offsets(size: int) -> list[int]:
    """Where in a pool each call's input begins, in bytes."""
    step = max(size, 2 << 20)
    return [call % (POOL_BYTES // step) * step for call in range(1 + CALLS)]


class SGLang:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._kernels = importlib.import_module("sglang.kernels.ops.communication.all_reduce")
        self._group = group
        self._kept: list[object] = []
        rank, n = group.rank(), group.size()
        blocks = min(32, 128 * torch.cuda.device_count() // n)
        counter = torch.zeros(1, dtype=torch.int64, device="cuda")
        slots, semaphores = self._share(2 * n, SLOT_BYTES), self._share(blocks, 128)
        self._communicator = self._kernels.Communicator(
            self._kernels.PushPlane(
                rank, n, workspaces=slots, counter=counter, default_blocks=blocks
            ),
            self._kernels.PullPlane(
                rank,
                n,
                workspaces=self._share(max(SIZES)),
                semaphores=semaphores,
                default_blocks=blocks,
            ),
        )
        self._kept.append(counter)
        self._pools = self._share(POOL_BYTES)
        self.pool = self._pools[rank].view(torch.bfloat16)

    def _share(self, *shape: int) -> list[torch.Tensor]:
        """Allocates symmetric zeros, and returns every rank's copy."""
        ours = symm_mem.empty(shape, dtype=torch.uint8, device=torch.device("cuda")).zero_()
        handle = symm_mem.rendezvous(ours, self._group)
        self._kept += [ours, handle]
        return [handle.get_buffer(peer, shape, torch.uint8) for peer in range(self._group.size())]

    def algorithm(self, size: int) -> str:
        one_shot, two_shots = PUSH_LIMITS[self._group.size()]
        if size > two_shots:
            return "TWO_SHOT_PULL"
        return "ONE_SHOT_PUSH" if size <= one_shot else "TWO_SHOT_PUSH"

    def call(self, tensor: torch.Tensor, offset: int) -> Callable[[], torch.Tensor]:
        algorithm = self._kernels.AllReduceAlgo[self.algorithm(tensor.nbytes)]
        addresses = [pool.data_ptr() + offset for pool in self._pools]
        inputs = torch.tensor(addresses, dtype=torch.uint64, device="cuda")
        return functools.partial(
            self._kernels.custom_all_reduce,
            self._communicator,
            tensor,
            algorithm,
            graph_params=None if algorithm.is_push() else inputs,
        )


def measure(
    make_call: Callable[[torch.Tensor, int], Callable[[], torch.Tensor]],
    pool: torch.Tensor,
    size: int,
    capture: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> float:
    inputs = [(pool[offset // 2 :][: size // 2], offset) for offset in offsets(size)]
    calls, n = [make_call(*one) for one in inputs], dist.get_world_size()
    inputs[0][0].fill_(dist.get_rank() + 1)
    timing.barrier()
    if not calls[0]().eq(n * (n + 1) // 2).all():
        raise SystemExit(f"rank {dist.get_rank()}: a sum of {size} bytes is wrong")
    return timing.in_graph(calls, REPLAYS, pool.normal_, capture)


def main() -> None:
    group = timing.join_job()
    theirs, ours = SGLang(group), CustomAllreduce(group, "cuda", 64 << 20)
    plain = torch.empty_like(theirs.pool)  # from PyTorch's allocator, as an engine's tensors are

    def our_call(tensor: torch.Tensor, _: int) -> Callable[[], torch.Tensor]:
        return functools.partial(ours.all_reduce, tensor)

    rows: list[timing.Row] = [
        {
            "op": "all-reduce",
            "ranks": group.size(),
            "bytes": size,
            "peer": f"sglang {theirs.algorithm(size).lower()}",
            "peer_us": measure(theirs.call, theirs.pool, size),
            "time_us": measure(our_call, plain, size, ours.capture),
        }
        for size in SIZES
    ]
    timing.barrier()
    ours.close()
    timing.print_rows(rows)


if __name__ == "__main__":
    main()
