"""Failures, recovery and newcomers, for all of the native buffers behind DeepEP's."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._buffer import Buffer
from .._device import Device, DeviceLike
from .._reports import Epoch
from .._sessions import GatherArea
from ._arguments import require
from ._engram import Engram
from ._slabs import Slabs

Self = TypeVar("Self", bound="Recovery")


def _meet(buffer: Buffer) -> None:
    """Shows that the newcomer's `join` has returned, so that its id is free for the next buffer."""
    buffer.barrier()
    buffer.synchronize()


@dataclass(frozen=True)
class _Description:
    """What a newcomer copies from a peer. A native buffer is known by its index in `buffers`."""

    settings: dict[str, Any]
    num_buffers: int
    slabs: list[tuple[int, int, int]]
    pipeline: tuple[int, int] | None
    gather_areas: list[tuple[int, int]]
    engram: int | None


class Recovery(Engram):
    def synchronize(self) -> None:
        """Waits for all calls so far, and raises the error of any that has failed."""
        self._first()
        self._streams.join()
        for buffer in self.buffers:
            buffer.synchronize()

    def abort(self) -> None:
        """Ends every wait on all ranks, until `recover`. Any thread may call it."""
        for buffer in self.buffers:
            buffer.abort()

    def recover(self) -> Epoch:
        """Goes on after any error, with the ranks that are alive and the same graphs.

        All of them call it. An open session ends. It returns the epoch of the first of `buffers`.
        """
        self._first()
        self._is_in_session = False
        for buffer in self.buffers[1:]:
            buffer.abort()  # a peer that waits there would never come to the first recovery
        epochs = [buffer.recover() for buffer in self.buffers]
        return epochs[0]

    def change(
        self, *, admit: tuple[int, bytes] | None = None, remove: Sequence[int] = ()
    ) -> Epoch:
        """Takes in a newcomer that calls `join` with this rank and id, or lets ranks go.

        It is collective. Only a `recoverable` buffer takes in newcomers. After one has joined,
        Engram needs another `engram_write`, and a call that would have to allocate is refused.
        """
        first = self._first()
        self.synchronize()
        if admit is None:
            epochs = [buffer.change(remove=remove) for buffer in self.buffers]
            return epochs[0]
        require(self._is_recoverable, "only a buffer that is recoverable takes in newcomers")
        epoch = first.change(admit=admit, remove=remove)
        self._table = self._table_scales = None
        self._can_allocate = False
        first.copy_state(objects=self._describe())
        for buffer in self.buffers[1:]:
            buffer.change(admit=admit, remove=remove)
            _meet(buffer)
        return epoch

    def _describe(self) -> _Description:
        index = self.buffers.index
        return _Description(
            {name: it for name, it in vars(self).items() if isinstance(it, int | float)},
            len(self.buffers),
            [(index(it.buffer), it.max_tokens, it.max_row_bytes) for it in self._slabs],
            self._pipeline and (index(self._pipeline[0]), self._pipeline[1]),
            [(index(area._buffer), len(area._memory)) for area in self._gather_areas],
            index(self._engram) if self._engram else None,
        )

    @classmethod
    def join(
        cls: type[Self],
        rank: int,
        id: bytes,
        *,
        device: DeviceLike = None,
        timeout: float | None = None,
    ) -> Self:
        """Waits until a running job calls `change(admit=(rank, id))`, and takes its settings.

        The result has no `group`. `id` is from `elastic_buffer.unique_id`.
        """
        ours = cls.__new__(cls)
        ours._device = Device(device)
        with contextlib.ExitStack() as on_error:
            parts = [on_error.enter_context(Buffer.join(rank, id, device, timeout=timeout))]
            theirs: Any = parts[0].copy_state(objects=None)
            for _ in range(1, theirs.num_buffers):
                parts.append(on_error.enter_context(Buffer.join(rank, id, device, timeout=timeout)))
                _meet(parts[-1])
            vars(ours).update(theirs.settings, group=None, _name=parts[0].name)
            ours._begin(None, rank)
            ours.buffers = parts
            ours._slabs = [Slabs(parts[i], *sizes) for i, *sizes in theirs.slabs]
            ours._pipeline = theirs.pipeline and (parts[theirs.pipeline[0]], theirs.pipeline[1])
            ours._gather_areas = [
                GatherArea(parts[i], parts[i].adopt(size, torch.uint8))
                for i, size in theirs.gather_areas
            ]
            ours._engram = None if theirs.engram is None else parts[theirs.engram]
            ours.num_rdma_ranks, ours.num_nvlink_ranks = ours.get_physical_domain_size()
            on_error.pop_all()
        return ours
