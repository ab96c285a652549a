"""The start of a job: over a process group, a store or a unique id, or from the launcher."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from . import _native, _store
from .errors import InvalidArgumentError

_PROCESS_GROUP_TIMEOUT = 30 * 60


@dataclass(frozen=True, eq=False)
class Rendezvous:
    """Ranks that find each other through a store or a `unique_id`, with no process group.

    `Buffer` and `Job` take it in place of a group. `timeout` is how many seconds to wait for the
    other ranks, then and in the job's later calls.
    """

    store_or_id: Store | bytes
    rank: int
    num_ranks: int
    timeout: float = 100

    def __post_init__(self) -> None:
        if not isinstance(self.store_or_id, Store | bytes):
            raise InvalidArgumentError(f"{self.store_or_id!r} is neither a store nor a unique id")
        if not 0 <= self.rank < self.num_ranks:
            raise InvalidArgumentError(f"there is no rank {self.rank} of {self.num_ranks}")

    def _connect(self) -> _native.Group:
        source, rank, num_ranks = self.store_or_id, self.rank, self.num_ranks
        if isinstance(source, bytes):
            return _native.Group.from_unique_id(rank, num_ranks, source, self.timeout)

        def gather(ours: bytes) -> list[bytes]:
            return _store.all_gather(source, rank, range(num_ranks), ours, self.timeout)

        return _native.Group((rank, num_ranks, gather, self.timeout))


Origin: TypeAlias = dist.ProcessGroup | Rendezvous | None
"""What a job starts from. None stands for the launcher."""


def origin(given: Origin) -> Origin:
    """What is given, or else the default process group, or else None."""
    if isinstance(given, Rendezvous) or (given is None and not dist.is_initialized()):
        return given
    if not isinstance(group := given or dist.group.WORLD, dist.ProcessGroup):
        raise InvalidArgumentError(f"{group!r} is not a process group that has this rank")
    return group


def connect(group: Origin, gpu: int | None) -> _native.Group:
    """Starts a job. It is collective."""
    if group is None:
        return _native.Group.from_env()
    if isinstance(group, Rendezvous):
        return group._connect()
    if gpu is None and torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()

    def gather(ours: bytes) -> list[bytes]:
        parts = [b""] * group.size()
        # This is another thread, and NCCL sends objects through the thread's current GPU.
        if gpu is not None:
            torch.cuda.set_device(gpu)
        dist.all_gather_object(parts, ours, group)
        return parts

    return _native.Group((group.rank(), group.size(), gather, _PROCESS_GROUP_TIMEOUT))
