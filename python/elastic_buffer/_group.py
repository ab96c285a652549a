"""The ranks of a job, from `torch.distributed` or from the launcher."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TypeAlias

import torch
import torch.distributed as dist

from . import _native
from ._refusals import describe
from .errors import Error, InvalidArgumentError

GroupLike: TypeAlias = dist.ProcessGroup | None


@functools.cache
def _launched() -> _native.Group:
    """The launcher's job. It is cached, since some launchers serve a process only once."""
    return _native.Group.from_env()


def _resolve(group: GroupLike) -> dist.ProcessGroup | None:
    """The group or the default one. None stands for the launcher's job."""
    if group is None and not dist.is_initialized():
        return None
    if not isinstance(group := group or dist.group.WORLD, dist.ProcessGroup):
        raise InvalidArgumentError(f"{group!r} is not a process group that has this rank")
    return group


def form(given: GroupLike, gpu: int | None) -> _native.Group:
    """A native group, for set-up only. None is the default group, or else the launcher's job."""
    if (group := _resolve(given)) is None:
        return _launched()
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


@contextlib.contextmanager
def checking_arguments(group: GroupLike) -> Iterator[None]:
    """Wraps a constructor's steps before `form`, so that an exception fails set-up on all ranks."""
    _resolve(group)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Error):  # the first error says more
            form(group, None).refuse(describe("set-up", error))
        raise
