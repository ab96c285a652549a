"""`Spare`: a process that stands by to replace a lost rank, and what it gets when it does."""

import math
from dataclasses import dataclass

from . import _job, _native
from ._buffer import Buffer
from ._device import DeviceLike, resolve
from ._group import GridGroups, Group
from ._job import Job
from ._refusals import local
from ._reports import Recovered
from .errors import InvalidArgumentError


@dataclass(frozen=True, kw_only=True)
class Place:
    """All that the lost rank had. The rank leaves a buffer or a group that nothing refers to.

    The buffers hold no data yet: see `Buffer.adopt` and `Buffer.copy_state`.
    """

    job: Job
    group: Group
    """The group of the whole job."""
    grid: GridGroups | None
    """The groups of the latest `Group.grid`, if the lost rank still had them all."""
    groups: list[Group]
    """Its other groups, oldest first."""
    buffers: list[Buffer]
    """Its buffers, oldest first."""
    recovered: Recovered
    """What the job's recovery gave on this rank."""

    def buffer(self, name: str) -> Buffer:
        """The oldest buffer with this name."""
        names = [buffer.name for buffer in self.buffers]
        if name not in names:
            raise InvalidArgumentError(f"of this place's buffers {names}, none is {name!r}")
        return self.buffers[names.index(name)]


class Spare:
    """A process that stands by until a job has a vacant place. It may start before the job."""

    @local
    def __init__(self, id: bytes, *, rank: int | None = None, timeout: float = math.inf) -> None:
        """A spare for the job that calls `accept_spares(id)`.

        With `rank` it takes only that rank's place. It stands by for `timeout` seconds.
        """
        self._native = _native.Spare(id, rank, timeout)

    @classmethod
    @local
    def from_env(cls, *, rank: int | None = None, timeout: float = math.inf) -> "Spare | None":
        """The spare that `ebuf run` has started this process as, or None on an initial rank."""
        if (native := _native.Spare.from_env(rank, timeout)) is None:
            return None
        spare = cls.__new__(cls)
        spare._native = native
        return spare

    @property
    def local_rank(self) -> int:
        """The number by which this process chooses its GPU: its launcher's, or 0."""
        return self._native.local_rank()

    def cancel(self) -> None:
        """Makes `join` raise `AbortedError`, unless a place is on offer. Any thread may call it."""
        self._native.cancel()

    @local
    def join(self, device: DeviceLike = None) -> Place:
        """Stands by until `Job.recover` gives this process a place, and returns when that does.

        The job waits for this rank from then on, so do all that takes time before. `device` is by
        default the current GPU, or the CPU if there is none. Buffers of the CPU stay there.
        """
        gpu = resolve(device).index
        whole, grid, groups, buffers, recovered = self._native.join(gpu)
        job = _job.of_spare(whole)
        return Place(
            job=job,
            group=job.group,
            grid=GridGroups(*(Group(native, job) for native in grid)) if grid else None,
            groups=[Group(native, job) for native in groups],
            buffers=[
                Buffer._wrap(native, gpu if native.is_on_gpu() else "cpu", job)
                for native in buffers
            ],
            recovered=Recovered._of(recovered),
        )
