"""DeepEP's sessions of all-gathers, which it calls AGRS."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist

from .. import _job
from .._buffer import COLLECTIVES_BYTES
from .._group import Group
from .._refusals import collective, local
from .._sessions import GatherArea, result_bytes
from ._arguments import require
from ._pipeline import PipelineMessages
from ._slabs import GRANULE, align

Shapes: TypeAlias = Sequence[int] | Sequence[Sequence[int]]


def _is_batch(shapes: Shapes) -> bool:
    return len(shapes) > 0 and isinstance(shapes[0], Sequence)


def _listed(shapes: Shapes) -> Sequence[Sequence[int]]:
    return cast(Sequence[Sequence[int]], shapes if _is_batch(shapes) else [shapes])


class Sessions(PipelineMessages):
    @staticmethod
    def get_agrs_num_max_session_bytes(
        group: Group | dist.ProcessGroup, shapes: Shapes, dtype: torch.dtype
    ) -> int:
        """The bytes of a session that gathers a tensor of this shape, or one of each."""
        return sum(result_bytes(_job.size_of(group), shape, dtype) for shape in _listed(shapes))

    @staticmethod
    def get_agrs_buffer_size_hint(
        group: Group | dist.ProcessGroup, num_max_session_bytes: int
    ) -> int:
        """The `num_bytes` for sessions."""
        return align(num_max_session_bytes, GRANULE)

    @collective
    def agrs_set_config(
        self, num_max_session_bytes: int, num_max_all_gathers_per_session: int
    ) -> None:
        """Sizes the sessions. It is collective. The number of gathers has no limit here."""
        self._first()
        require(not self._is_in_session, "a session is open")
        require(num_max_session_bytes > 0, f"a session cannot have {num_max_session_bytes} bytes")
        self._check_capacity(num_max_session_bytes, "these sessions")
        size = align(num_max_session_bytes, GRANULE)
        if not self._gather_areas or size > len(self._gather_areas[-1]._memory):
            # Smaller areas stay, for graphs. Gathers between hosts need the workspace.
            buffer = self._build(heap=size, collectives=COLLECTIVES_BYTES, all_pairs=True)
            self._gather_areas.append(GatherArea(buffer, buffer.empty(size, torch.uint8)))

    def _open_area(self) -> GatherArea:
        self._first()
        require(self._is_in_session, "there is no session: use agrs_new_session")
        return self._gather_areas[-1]

    @collective
    def create_agrs_session(self) -> None:
        """Begins a session. From here on the current stream, the last one's results are gone."""
        self._first()
        require(self._gather_areas, "call agrs_set_config first")
        require(not self._is_in_session, "a session is open already")
        self._gather_areas[-1].begin_session()
        self._is_in_session = True

    @collective
    def destroy_agrs_session(self) -> None:
        """Ends the session. The current stream waits for all of its gathers."""
        area, self._is_in_session = self._open_area(), False
        area.wait_for_all()

    @contextlib.contextmanager
    def agrs_new_session(self, enabled: bool = True) -> Iterator[None]:
        """A session for the length of a `with`."""
        if not enabled:
            yield
            return
        self.create_agrs_session()
        try:
            yield
        except BaseException:
            self._is_in_session = False  # a wait could raise, and hide the cause
            raise
        self.destroy_agrs_session()

    @local
    def agrs_get_inplace_tensor(
        self, shapes: Shapes, dtype: torch.dtype
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """This rank's shard of the next gather, or of each. To fill and gather it saves a copy."""
        shards = self._open_area().next_shards(_listed(shapes), dtype)
        return tuple(shards) if _is_batch(shapes) else shards[0]

    @collective
    def all_gather(self, t: torch.Tensor | Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Begins to gather a tensor, or each of several.

        It returns the results, stacked by rank, and last a function to call before their use.
        """
        area, tensors = self._open_area(), [t] if isinstance(t, torch.Tensor) else list(t)
        require(tensors, "there is no tensor to gather")
        begun = [area.all_gather(tensor) for tensor in tensors]
        return *(result for result, _ in begun), begun[-1][1]
