"""Traces for Perfetto."""

import contextlib
import os
from collections.abc import Iterator

from . import _native
from ._buffer import Buffer


class Profiler:
    """Records buffers in the format of PyTorch's profiler, with who waited for whom."""

    def __init__(self, *, cupti: bool = True, hta_names: bool = False) -> None:
        """With `cupti` the process's other kernels show too, unless `torch.profiler` is running.

        `hta_names` names kernels so that HolisticTraceAnalysis counts them as communication.
        """
        self._native = _native.Profiler(cupti, hta_names)

    @contextlib.contextmanager
    def record(self, buffer: Buffer, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records this rank, and at the end waits for the current stream and writes `path`."""
        recording = self._native.record(buffer._native, path)
        try:
            yield
            buffer.synchronize()
        finally:
            recording.finish()

    @contextlib.contextmanager
    def annotate(self, name: str) -> Iterator[None]:
        """Marks an interval of this thread's time in the trace."""
        annotation = self._native.annotate(name)
        try:
            yield
        finally:
            annotation.end()
