"""The start of a job, over `torch.distributed` or from the launcher."""

import torch
import torch.distributed as dist

from . import _native
from .errors import InvalidArgumentError


def process_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group or the default one. None stands for the launcher."""
    if given is None and not dist.is_initialized():
        return None
    if not isinstance(group := given or dist.group.WORLD, dist.ProcessGroup):
        raise InvalidArgumentError(f"{group!r} is not a process group that has this rank")
    return group


def connect(group: dist.ProcessGroup | None, gpu: int | None) -> _native.Group:
    """Starts a job of the process group's ranks, or else of the launcher's. It is collective."""
    if group is None:
        return _native.Group.from_env()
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
