"""How calls on the communication stream are ordered against the caller's."""

import contextlib
import os
from collections.abc import Sequence

import torch

from ..errors import InvalidArgumentError


class EventHandle:
    """The end of the current stream's work so far. Without a GPU, that has passed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._event = None if self._stream is None else self._stream.record_event()
        # What that work uses. `record_stream` would keep it until the end of a graph's capture.
        self._tensors: list[torch.Tensor] = []

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for it."""
        if self._event:
            self._event.wait()
        if self._tensors and torch.cuda.current_stream() == self._home:
            self._tensors = []

    def _keep(self, tensors: list[torch.Tensor], home: torch.cuda.Stream) -> None:
        """Keeps tensors of the stream `home`, until that has waited."""
        self._tensors, self._home, self._pid = tensors, home, os.getpid()

    def __del__(self) -> None:
        # `record_stream` is allowed during a graph's capture, but a forked child cannot use CUDA.
        if getattr(self, "_tensors", None) and self._stream and self._pid == os.getpid():
            for tensor in self._tensors:
                tensor.record_stream(self._stream)


class EventOverlap:
    """The end of a call. As a context manager, it makes the current stream wait on leaving."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None
    ) -> None:
        self.event = event
        """None unless the call was asynchronous."""
        self.extra_tensors = extra_tensors
        self._release = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for an asynchronous call."""
        if self.event is None:
            raise InvalidArgumentError("there is no event: the call was not asynchronous")
        self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release)
        self._release = False


class Excursion:
    """One call's stay on the communication stream, which is None on the CPU."""

    def __init__(
        self,
        device: torch.device,
        comm: torch.cuda.Stream | None,
        after: EventHandle | None = None,
        allocate_on_comm: bool = False,
    ) -> None:
        self._device, self._comm = device, comm
        self._compute = comm and torch.cuda.current_stream(device)
        # Memory of the compute stream may be in use by work that comes after the event.
        self._allocates_on_comm = allocate_on_comm or after is not None
        self._used: list[torch.Tensor] = []
        if after is not None:
            self.wait(after)
        elif comm and self._compute:
            comm.wait_stream(self._compute)

    def on_comm(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._comm) if self._comm else contextlib.nullcontext()

    def how(self, num_sms: int | None) -> tuple[int, int | None, None, bool]:
        return self._comm.cuda_stream if self._comm else 0, num_sms, None, False

    def wait(self, event: EventHandle | None) -> None:
        if event is not None:
            with self.on_comm():
                event.current_stream_wait()

    def use(self, *tensors: torch.Tensor | None) -> None:
        self._used += [tensor for tensor in tensors if tensor is not None]

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        if not (self._compute and self._allocates_on_comm):
            self._used.append(torch.empty(shape, dtype=dtype, device=self._device))
            # In that mode `torch.empty` queues a fill, which must not overwrite what arrives.
            if self._comm and self._compute and torch.are_deterministic_algorithms_enabled():
                self._comm.wait_stream(self._compute)
            return self._used[-1]
        with self.on_comm():
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        tensor.record_stream(self._compute)
        return tensor

    def end(self, is_async: bool = False) -> EventOverlap:
        if not is_async:
            if self._comm and self._compute:
                self._compute.wait_stream(self._comm)
            return EventOverlap()
        with self.on_comm():
            event = EventHandle()
        if self._compute:
            event._keep(self._used, self._compute)
        return EventOverlap(event)
