"""The stream on which a dispatch or a combine runs."""

import contextlib

import torch

from .. import _cuda_streams
from .._device import Device, Raw
from ._events import EventHandle, EventOverlap


class OnCallersStream:
    """A call that runs on the current stream, or on the CPU."""

    def __init__(self, device: Device, handle: int) -> None:
        self._device, self.handle = device, handle

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Makes the call's stream the current one."""
        return contextlib.nullcontext()

    def wait(self, event: EventHandle | None) -> None:
        if event is not None:
            with self.current():
                event.current_stream_wait()

    def use(self, *tensors: torch.Tensor | None) -> None:
        """Keeps the caller's tensors until the call has run."""

    def empty(self, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, Raw]:
        """Allocates one of the call's outputs, and borrows it."""
        return self._device.empty(dtype, shape)

    def end(self, is_async: bool = False) -> EventOverlap:
        return EventOverlap(EventHandle() if is_async else None)


class OnCommStream(OnCallersStream):
    """A call on the communication stream, after the event or else the current stream's work."""

    def __init__(
        self,
        device: Device,
        comm: torch.cuda.Stream,
        after: EventHandle | None = None,
        allocate_on_comm: bool = False,
    ) -> None:
        super().__init__(device, comm.cuda_stream)
        self._comm, self._compute = comm, _cuda_streams.current(comm.device_index)
        # Memory of the compute stream may be in use by work that comes after the event.
        self._allocates_on_comm = allocate_on_comm or after is not None
        self._used: list[torch.Tensor] = []
        if after is None:
            comm.wait_stream(self._compute)
        self.wait(after)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return _cuda_streams.Using(self._comm)

    def use(self, *tensors: torch.Tensor | None) -> None:
        self._used += [tensor for tensor in tensors if tensor is not None]

    def empty(self, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, Raw]:
        if self._allocates_on_comm:
            with self.current():
                tensor, raw = super().empty(dtype, *shape)
            tensor.record_stream(self._compute)
            return tensor, raw
        tensor, raw = super().empty(dtype, *shape)
        self._used.append(tensor)
        # In deterministic mode `torch.empty` queues a fill, which must precede the call.
        if torch.are_deterministic_algorithms_enabled():
            self._comm.wait_stream(self._compute)
        return tensor, raw

    def end(self, is_async: bool = False) -> EventOverlap:
        if not is_async:
            self._compute.wait_stream(self._comm)
            return EventOverlap()
        with self.current():
            event = EventHandle()
        event._keep(self._used, self._compute)
        return EventOverlap(event)


class Streams:
    """Keeps a buffer's calls in order, as DeepEP's communication stream does.

    Going to that stream and back takes longer than a small call. So calls stay on the caller's
    stream until one overlaps with compute, and from then on all use the other.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._comm = None if device.gpu is None else torch.cuda.Stream(device.torch)
        self._uses_comm = False
        self._on_caller = OnCallersStream(device, 0)
        self._last: torch.cuda.Stream | None = None

    def comm(self) -> torch.cuda.Stream | None:
        """The communication stream, which all later calls take. The CPU has none."""
        last, self._last, self._uses_comm = self._last, None, True
        if self._comm and last and _cuda_streams.is_capturing(last) == self._device.is_capturing():
            self._comm.wait_stream(last)
        return self._comm

    def begin(
        self, overlaps: bool, after: EventHandle | None = None, allocate_on_comm: bool = False
    ) -> OnCallersStream:
        if self._comm is None:
            self._on_caller.wait(after)
            return self._on_caller
        if overlaps or after or allocate_on_comm or self._uses_comm:
            self.comm()
            return OnCommStream(self._device, self._comm, after, allocate_on_comm)
        if self._last and self._device.options()[0] == self._on_caller.handle:
            return self._on_caller
        # The library orders eager calls on different streams, but not the branches of a graph.
        if self._last and self._device.is_capturing() and _cuda_streams.is_capturing(self._last):
            return self.begin(overlaps=True)
        self._last = torch.cuda.current_stream(self._device.torch)
        self._on_caller = OnCallersStream(self._device, self._last.cuda_stream)
        return self._on_caller

    def join(self) -> None:
        """Makes the current stream wait for all calls so far, whatever their streams."""
        for stream in self._comm, self._last:
            if stream is not None:
                torch.cuda.current_stream(self._device.torch).wait_stream(stream)

    def apart(self, use_comm: bool = True) -> OnCallersStream:
        """The stream of a call that keeps no order with dispatch and combine."""
        if use_comm and self._comm:
            return OnCommStream(self._device, self._comm)
        return OnCallersStream(self._device, self._device.options()[0])
