"""`GatherArea`: all-gathers by the copy engines, with their results in place."""

import math
from collections.abc import Callable, Sequence

import torch

from . import _native
from ._buffer import Buffer
from ._refusals import collective, local
from .errors import InvalidArgumentError, OutOfMemoryError

_ALIGNMENT = 32


def result_bytes(num_ranks: int, shape: Sequence[int], dtype: torch.dtype) -> int:
    """The bytes of an area that a gather takes, if each rank's shard has this shape."""
    return -(-num_ranks * math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class GatherArea:
    """Symmetric memory for all-gathers that hold no SM, of which several can be in flight.

    Gathers belong to *sessions*. A result stays in the area until the next session begins.
    """

    def __init__(self, buffer: Buffer, memory: torch.Tensor) -> None:
        """`memory` is a tensor from the buffer's `empty` or `adopt`."""
        self._buffer, self._memory = buffer, memory.view(-1).view(torch.uint8)
        self._native = _native.GatherArea(buffer._device.borrow(self._memory))
        self._used, self._session = 0, 0

    def _refuse(self, reason: str) -> None:
        self._buffer._refuse(reason)

    def _result(self, start: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        n = self._buffer.num_ranks
        end = start + n * math.prod(shape) * dtype.itemsize
        if end > len(self._memory):
            raise OutOfMemoryError(f"a session needs {end} bytes, but has {len(self._memory)}")
        return self._memory[start:end].view(dtype).view(n, *shape)

    @collective
    def begin_session(self) -> None:
        """Awaits the last session's gathers, and lets the peers write over its results.

        All reading of those must come before this on the current stream.
        """
        self._used, self._session = 0, self._session + 1
        self._buffer._native.begin_session(self._native, self._buffer._device.options())

    @local
    def next_shards(
        self, shapes: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """This rank's shards of the next gathers. To fill and gather these saves a copy."""
        shards, start = [], self._used
        for shape in shapes:
            shards.append(self._result(start, shape, dtype)[self._buffer.rank])
            start += result_bytes(self._buffer.num_ranks, shape, dtype)
        return shards

    @collective
    def all_gather(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
        """Begins a gather. It returns the ranks' tensors, stacked, and a function to call first.

        That function makes the current stream wait for this gather, and for those before it.
        """
        buffer, start, session = self._buffer, self._used, self._session
        buffer._device.borrow(tensor)
        result = self._result(start, tensor.shape, tensor.dtype)
        if result[buffer.rank].data_ptr() != tensor.data_ptr():
            result[buffer.rank].copy_(tensor.detach())
        span = start, start + result.nbytes
        buffer._native.gather_range(self._native, span, False, buffer._device.options())
        self._used += result_bytes(buffer.num_ranks, tensor.shape, tensor.dtype)
        return result, lambda: self._wait(session, span)

    @collective
    def _wait(self, session: int, span: tuple[int, int]) -> None:
        if session != self._session:
            raise InvalidArgumentError("the gather's session has ended, and its result is gone")
        self._buffer._native.gather_range(self._native, span, True, self._buffer._device.options())

    @collective
    def wait_for_all(self) -> None:
        """Makes the current stream wait for all of the session's gathers."""
        self._wait(self._session, (0, self._used))
