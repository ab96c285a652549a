"""`Group`: some of a job's ranks."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._refusals import local

if TYPE_CHECKING:
    from ._job import Job


class GroupHandle:
    """Owns a native group. One that is no `Group` is that of a buffer with a job of its own."""

    rank: int
    """This rank's number in the group."""
    num_ranks: int
    """How many rank slots the group has, those of lost ranks included."""
    local_rank: int
    """This rank's number among the job's on its host, by which it chooses its GPU."""
    global_ranks: list[int]
    """Each rank's number in the job."""

    def __init__(self, native: _native.Group) -> None:
        self._native = native
        self.rank, self.local_rank, self.global_ranks = native.rank_info()
        self.num_ranks = len(self.global_ranks)
        # This also runs at exit, or the peers would take this rank for dead.
        self._release = weakref.finalize(self, native.release)


class Group(GroupHandle):
    """Ranks of a job, on which buffers are built. It is `Job.group`, or is made from that.

    Collective calls, and the building of buffers, must come in the same order on all ranks. When
    a rank is lost they fail until a recovery, and then go on among the active ranks.
    """

    job: "Job"
    """The job that the group is part of."""

    def __init__(self, native: _native.Group, job: "Job") -> None:
        super().__init__(native)
        self.job = job
        job._groups[id(self)] = self

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, global_ranks={self.global_ranks})"

    @property
    def active_ranks(self) -> list[int]:
        """The ranks that take part in the group's collective calls."""
        return self._native.active_ranks()

    @property
    def prev_rank(self) -> int:
        """The rank before this one. The first rank gets the last."""
        return (self.rank - 1) % self.num_ranks

    @property
    def next_rank(self) -> int:
        """The rank after this one. The last rank gets the first."""
        return (self.rank + 1) % self.num_ranks

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        """Whether this is the last rank."""
        return self.rank == self.num_ranks - 1

    def split(self, color: int, key: int = 0) -> "Group":
        """The active ranks that give the same `color`, in the order of `key`. It is collective."""
        return Group(self._native.split((color, key)), self.job)

    @local
    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """A group of these ranks, in this order. Only they make the call."""
        return Group(self._native.subgroup(ranks), self.job)

    def grid(self, *, tensor: int = 1, pipeline: int = 1, expert: int = 1) -> "GridGroups":
        """This rank's groups in a grid of all active ranks. It is collective.

        Neighbouring ranks share a tensor group, and the pipeline's stages are furthest apart.
        """
        natives = self._native.grid((tensor, pipeline, expert))
        return GridGroups(*(Group(native, self.job) for native in natives))

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, up to 16 MiB each, or none if it is inactive. It is collective."""
        return self._native.all_gather(data)


@dataclass(frozen=True)
class GridGroups:
    """A rank's groups in a grid. A buffer on one is by default named after it."""

    tensor: Group
    pipeline: Group
    expert: Group
