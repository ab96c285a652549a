"""The events by which callers order their streams against dispatch and combine."""

import os
from collections.abc import Callable, Sequence

import torch

from .. import _cuda_streams
from ..errors import InvalidArgumentError


def _current_stream() -> torch.cuda.Stream:
    return _cuda_streams.current(torch.cuda.current_device())


class EventHandle:
    """An event after the current stream's work so far. Without a GPU it is always complete."""

    def __init__(self) -> None:
        self._stream = _current_stream() if torch.cuda.is_initialized() else None
        self._event = None if self._stream is None else self._stream.record_event()
        # The work's tensors. `record_stream` would keep them until a graph's capture ends.
        self._tensors: list[torch.Tensor] = []

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for it."""
        if self._event:
            self._event.wait(_current_stream())
        if self._tensors and _current_stream() == self._alloc_stream:
            self._tensors = []

    def _keep(self, tensors: list[torch.Tensor], alloc_stream: torch.cuda.Stream) -> None:
        """Keeps tensors that were allocated on `alloc_stream`, until that stream has waited."""
        self._tensors, self._alloc_stream, self._pid = tensors, alloc_stream, os.getpid()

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
        self.hook_after_wait: Callable[[], object] | None = None
        self._release = False

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """Has the next wait call this function, once."""
        if self.hook_after_wait is not None:
            raise InvalidArgumentError("the event has a hook already")
        self.hook_after_wait = hook_after_wait

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for an asynchronous call."""
        if self.event is None:
            raise InvalidArgumentError("there is no event: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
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
