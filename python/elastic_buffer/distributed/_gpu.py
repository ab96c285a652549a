"""Runs a group's calls on CUDA tensors. Each channel's asynchronous calls have a stream."""

import time
from collections.abc import Sequence
from datetime import timedelta

import torch

from .. import _cuda_streams
from .._buffer import Buffer
from ._staging import Launch, Staging, load_copy_kernels
from ._work import (
    COLLECTIVES,
    NO_TIMEOUT,
    Channel,
    Tensors,
    Work,
    completed_future,
    seconds,
    time_out,
)

_POLL_SECONDS = 1e-4
# How long a failed call holds its stream before it stops the GPU's work. Ranks that abort within
# this time of each other all keep their CUDA contexts.
_STOP_DELAY_SECONDS = 3


class _StreamWork(Work):
    """A call that was issued on the stream `issuer`, and runs on `stream`.

    Its tensors' memory must not be reused while it runs. They are held until `issuer` has waited
    for the call, since `record_stream` delays the reuse for much longer. Without such a wait they
    are given to `record_stream`.
    """

    def __init__(
        self,
        results: Tensors,
        tensors: Tensors,
        executor: "GpuExecutor",
        issuer: torch.cuda.Stream,
        stream: torch.cuda.Stream,
    ) -> None:
        super().__init__(results)
        self._held, self._issuer, self._stream = tensors, issuer, stream
        self._buffer = executor.buffer
        self._last_ends = executor._last_ends
        self._ended = self._last_ends[stream] = stream.record_event()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Makes the current stream wait. With a timeout, the calling thread waits too."""
        current = _cuda_streams.current(self._stream.device_index)
        current.wait_event(self._ended)
        if current == self._issuer:
            self._held = []
        else:
            self._leave_to_allocator()
        if limit := seconds(timeout):
            deadline = time.monotonic() + limit
            while not self._ended.query():
                if time.monotonic() > deadline:
                    raise time_out(self._buffer, limit)
                time.sleep(_POLL_SECONDS)
        if self._buffer._native.is_open():
            self._buffer.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._ended.query())

    def get_future(self) -> torch.futures.Future[Tensors]:
        self._leave_to_allocator()
        stream = self._stream
        # The future must not wait for the calls that have been queued since.
        if self._last_ends[stream] is not self._ended:
            (stream := torch.cuda.Stream(stream.device)).wait_event(self._ended)
        with _cuda_streams.Using(stream):
            return completed_future(self._results)

    def _leave_to_allocator(self) -> None:
        held, self._held = self._held, []
        for tensor in held:
            tensor.data.record_stream(self._stream)

    __del__ = _leave_to_allocator


class GpuExecutor:
    """The group's buffer on a GPU, and its streams.

    The library keeps a channel's eager calls in order, whatever their streams. In a graph only the
    streams' dependencies can do that.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self._device, self._gpu = buffer, buffer._device, buffer.device.index
        self._streams: dict[Channel, torch.cuda.Stream] = {}
        self._last_captured: dict[Channel, torch.cuda.Stream] = {}
        self._has_async_collectives = False
        self._last_ends: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        buffer._native.set_stop_delay(_STOP_DELAY_SECONDS)
        load_copy_kernels(buffer.device)

    def run(
        self, channel: Channel, staging: Staging, launch: Launch, results: Tensors, is_async: bool
    ) -> Work:
        if is_async:
            self._has_async_collectives |= channel == COLLECTIVES
            return self.run_async([channel], staging, launch, results)
        if self._device.is_capturing():
            self._order_in_graph([channel], _cuda_streams.current(self._gpu))
        elif self._has_async_collectives:
            # This call's copies must follow them too, and its kernel need not wait on an SM.
            self._has_async_collectives = False
            _cuda_streams.current(self._gpu).wait_stream(self._streams[COLLECTIVES])
        staging.run(launch, self._device.options())
        return Work(results)

    def run_async(
        self, channels: Sequence[Channel], staging: Staging, launch: Launch, results: Tensors
    ) -> Work:
        """Runs a call of all these channels on the first one's stream."""
        issuer = _cuda_streams.current(self._gpu)
        if (stream := self._streams.get(channels[0])) is None:
            # A high priority lets a call start while the GPU is full of compute kernels.
            stream = torch.cuda.Stream(self._device.torch, priority=-1)
            stream = self._streams.setdefault(channels[0], stream)
        stream.wait_stream(issuer)
        if self._device.is_capturing():
            self._order_in_graph(channels, stream)
        options = (stream.cuda_stream, None, None, False, False)
        try:
            if staging.has_copies:
                with _cuda_streams.Using(stream):
                    staging.run(launch, options)
            else:
                launch(options)
        finally:
            # A call that raises may yet have queued a kernel, which poisons its outputs.
            work = _StreamWork(results, staging.tensors, self, issuer, stream)
        return work

    def _order_in_graph(self, channels: Sequence[Channel], stream: torch.cuda.Stream) -> None:
        for channel in channels:
            last = self._last_captured.get(channel, stream)
            if last != stream and _cuda_streams.is_capturing(last):
                stream.wait_stream(last)
            self._last_captured[channel] = stream

    def mark_collectives(self) -> list[torch.cuda.Event]:
        """Events that complete once the asynchronous collectives so far have."""
        stream = self._streams.get(COLLECTIVES)
        return [] if stream is None else [stream.record_event()]

    def finish(self) -> None:
        """Waits for all calls, and raises the buffer's failure."""
        for stream in list(self._streams.values()):
            self.buffer._native.synchronize((stream.cuda_stream, None, None, False, False))
        self.buffer.synchronize()
        self.buffer._native.finish()

    def close(self) -> None:
        self.buffer._release()
