"""The ranks of a job, from `torch.distributed` or from the launcher."""

import functools
from typing import TypeAlias

import torch
import torch.distributed as dist

from . import _native
from .errors import InvalidArgumentError

GroupLike: TypeAlias = dist.ProcessGroup | None


@functools.cache
def _launched() -> _native.Group:
    """Some launchers serve a process only once."""
    return _native.Group.from_env()


def form(group: GroupLike, gpu: int | None) -> _native.Group:
    """`group` carries only the set-up. None is the default one, or else the launcher's job."""
    if group is None and not dist.is_initialized():
        return _launched()
    if not isinstance(group := group or dist.group.WORLD, dist.ProcessGroup):
        raise InvalidArgumentError(f"{group!r} is not a process group that has this rank")
    if gpu is None and torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()

    def gather(ours: bytes) -> list[bytes]:
        parts = [b""] * group.size()
        # This is another thread, and NCCL sends objects through the thread's current GPU.
        if gpu is not None:
            torch.cuda.set_device(gpu)
        dist.all_gather_object(parts, ours, group)
        return parts

    return _native.Group(group.rank(), group.size(), gather)
