"""`ProcessGroup`: how PyTorch makes, splits, synchronises and destroys a group."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import _job, _store
from .._bootstrap import Rendezvous
from ..errors import InvalidArgumentError, UnsupportedError
from ._arguments import overloaded
from ._communicator import Communicator
from ._messages import Messages
from ._options import Options
from ._work import Work, seconds

NAME = "ebuf"


def create(given: Any, options: object) -> "ProcessGroup":
    """Makes the group that `init_process_group` or `new_group` asks for. Its ranks all call it."""
    world = dist.group.WORLD
    # Under a default group of another back end, each of ours is a job of its own.
    parent = world if isinstance(world, ProcessGroup) else None
    settings = _settings(options, parent._communicator.options if parent else Options())
    timeout = given.timeout.total_seconds()
    if parent:
        group = parent._ebuf_group.subgroup(given.global_ranks_in_group)
    else:
        group = _job.Job(Rendezvous(given.store, given.group_rank, given.group_size, timeout)).group
    return ProcessGroup(Communicator(group, given.group_id, settings, timeout), given.store)


def _settings(given: object, inherited: Options) -> Options:
    if not isinstance(options := inherited if given is None else given, Options):
        raise InvalidArgumentError(
            f"pg_options must be elastic_buffer.distributed.Options, not {type(given).__name__}"
        )
    return options


class _Backend:
    """What PyTorch asks of a group's back end for one device. A real one must be in C++."""

    supports_coalescing = False  # `enclosing_batch` finds a batch in every release of PyTorch
    supports_shrinking = False
    supports_time_estimate = False
    options = None

    def __init__(self, group: "ProcessGroup", device: torch.device) -> None:
        self._group = group
        # `new_group` asks about the bound device, and would hand a back end that can split to NCCL.
        # `split_group` asks with no index, and `init_process_group` before the device is bound.
        self.supports_splitting = device != group.bound_device_id

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group._bind(device)

    def _set_sequence_number_for_group(self) -> None:
        """The library counts a group's calls from its start."""


class ProcessGroup(Messages):
    """A group of the back end "ebuf". PyTorch's C++ finds the methods in camel case by name."""

    def __init__(self, communicator: Communicator, store: c10d.Store) -> None:
        self._ebuf_group = group = communicator.group
        super().__init__(group.rank, group.num_ranks)  # type: ignore[call-arg, arg-type]
        self._communicator, self._store, self._batches = communicator, store, {}
        for device in "cpu", "cuda":
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, None)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._communicator.name

    def setGroupName(self, name: str) -> None:
        self._communicator.name = name

    def get_group_store(self) -> c10d.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return _Backend(self, device)

    def _has_hooks(self) -> bool:
        return False

    def _bind(self, device: torch.device) -> None:
        self._communicator.connect_gpu(device.index)
        self.bound_device_id = device

    @overloaded(c10d.BarrierOptions, [])
    def barrier(self, opts: Any) -> Work:
        if opts.device is not None and opts.device.type == "cuda" and not self._communicator.gpu:
            self._communicator.connect_gpu(opts.device.index)
        has_timeout = seconds(opts.timeout) is not None
        work = self._communicator.barrier(opts.asyncOp or has_timeout)
        if has_timeout:
            work.wait(opts.timeout)
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier through the store, whose error names all ranks that are late, on every rank."""
        group, limit = self._ebuf_group, seconds(timeout) or self._communicator.timeout
        ranks = [group.global_ranks[rank] for rank in group.active_ranks]
        store, job = c10d.PrefixStore("barrier", self._store), group.job
        _store.all_gather(store, job.rank, ranks, b"1", limit, lambda: job.active_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """The group of these of this group's ranks, or None on any other rank."""
        if device_types is not None:
            raise UnsupportedError("a split group serves the same devices as its parent")
        if self.rank() not in ranks:
            return None
        ours = self._communicator
        name, limit = group_name or f"{ours.name}:{ranks}", seconds(timeout) or ours.timeout
        settings, store = _settings(opts, ours.options), c10d.PrefixStore(name, self._store)
        part = self._ebuf_group.subgroup(ranks)
        split = ProcessGroup(Communicator(part, name, settings, limit), store)
        split._set_group_desc(group_desc or f"{self.group_desc}:split")
        if self.bound_device_id:
            split._bind(self.bound_device_id)
        return split

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        """Ends the group's calls on all its ranks, and closes it on this one."""
        self._close(aborts=True)

    def shutdown(self) -> None:
        self._close(aborts=False)

    def _close(self, aborts: bool) -> None:
        group = self._ebuf_group
        if group is group.job.group:
            group.job._forget()
        self._communicator.close(aborts=aborts)
