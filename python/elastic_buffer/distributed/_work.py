"""What the calls return, on either device."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist

from .._buffer import Buffer
from ..errors import Error, TimeoutError

Tensors: TypeAlias = list[torch.Tensor]
Channel: TypeAlias = tuple[str, int]
"""Calls on one channel run in the order issued: ("send", peer), ("recv", peer) or `COLLECTIVES`."""

COLLECTIVES: Channel = ("collectives", 0)
NO_TIMEOUT = timedelta(0)


def seconds(timeout: timedelta | None) -> float | None:
    """None for no timeout, which PyTorch also writes as zero or less."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


def time_out(buffer: Buffer, limit: float) -> TimeoutError:
    """Aborts the buffer, since the call that is given up would still use its tensors."""
    buffer.abort()
    error = TimeoutError(f'a call on "{buffer.name}" has not ended within {limit:g} s')
    error.kind = "Timeout"
    return error


def completed_future(results: Tensors) -> torch.futures.Future[Tensors]:
    """On a GPU, whoever waits for the future waits for what the current stream has now."""
    gpus = {tensor.device for tensor in results if tensor.is_cuda}
    future = torch.futures.Future[Tensors](devices=[*gpus])
    future.set_result(results)
    return future


class Work(dist.Work):
    """A call that is done, or is queued on the caller's own stream. Subclasses are asynchronous."""

    def __init__(self, results: Tensors) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Tensors]:
        return completed_future(self._results)

    def result(self) -> Tensors:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def exception(self) -> Error | None:
        """The call's error, if it has ended with one."""
        try:
            _ = self.is_completed() and self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None


class Works(Work):
    """Several calls as one. `parts` is None until they have all been made."""

    def __init__(self, parts: Sequence[Work] | None = None) -> None:
        super().__init__([])
        self.parts = parts

    def _made(self) -> Sequence[Work]:
        if self.parts is None:
            raise Error("a call of a batch cannot be waited for until the batch has ended")
        return self.parts

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return all(part.wait(timeout) for part in self._made())

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._made())

    def result(self) -> Tensors:
        return [tensor for part in self._made() for tensor in part.result()]

    def get_future(self) -> torch.futures.Future[Tensors]:
        parts = self._made()
        if len(parts) == 1:
            return parts[0].get_future()
        if any(tensor.is_cuda for part in parts for tensor in part._results):
            return completed_future(self.result())
        futures = torch.futures.collect_all([part.get_future() for part in parts])
        return futures.then(lambda _: self.result())
