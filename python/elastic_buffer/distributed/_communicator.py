"""`Communicator`: a process group's buffers, from their building to their closing."""

import atexit
import logging
import sys
import time
from typing import TypeAlias

import torch

from .. import errors
from .._buffer import Buffer
from .._group import Group
from ._cpu import CpuExecutor
from ._gpu import GpuExecutor
from ._options import Options
from ._pairs import Pairs, refuse_capture
from ._staging import Staging
from ._work import COLLECTIVES, Work

Executor: TypeAlias = CpuExecutor | GpuExecutor

_POLL_SECONDS = 2e-5

_open: list["Communicator"] = []


def synchronize() -> None:
    """Waits for the current stream, and raises if any group or any rank of its job has failed.

    With `Options(recoverable=True)`, call it before results on a GPU are relied on.
    """
    for communicator in list(_open):
        for executor in communicator.gpu_executors:
            executor.buffer.synchronize()
        communicator.cpu.buffer.check()
        communicator.group.job.status()


def _current_gpu() -> int | None:
    """The current GPU, if this process has used it. Asking makes no CUDA context."""
    if not torch.cuda.is_initialized():
        return None
    gpu = torch.cuda.current_device()
    return gpu if torch._C._cuda_hasPrimaryContext(gpu) else None  # type: ignore[attr-defined]


class Communicator:
    """A buffer for CPU tensors, and one for CUDA tensors once a call has named their GPU.

    Building a buffer is collective. So until the GPU's is built, a rank that needs it says so in
    an all-reduce on the CPU. A barrier is that same all-reduce, and ranks that wait in one take
    part in the build. A single message that comes earlier needs only its two ranks: see `Pairs`.
    """

    def __init__(self, group: Group, name: str, options: Options, timeout: float) -> None:
        self.group, self.name, self.options, self.timeout = group, name, options, timeout
        self.cpu = CpuExecutor(self._build(group, "cpu"))
        self.gpu: GpuExecutor | None = None
        self.pairs = Pairs(group, self._build_pair)
        group.job._before_recovery.append(self._prepare_recovery)
        _open.append(self)
        # Exit handlers run in reverse, so this comes before those that release the buffers.
        atexit.register(self._close_at_exit)

    def _build(self, group: Group, device: str | int) -> Buffer:
        """`group` is the whole group, or a pair, whose windows are as large as the group's."""
        options, is_whole = self.options, group is self.group
        kind = "cpu" if device == "cpu" else "cuda"
        return Buffer._of(
            group,
            device,
            name=f"torch {self.name[:40]} {kind if is_whole else group.global_ranks}",
            collectives=options.collectives_bytes if is_whole else 0,
            messages=options.messages_bytes * group.num_ranks // self.group.num_ranks,
            num_sms=options.num_sms,
            timeout=self.timeout,
            transport=options.transport,
            rank_order=options.rank_order,
            stop_on_failure=not options.recoverable and device != "cpu",
        )

    def _build_pair(self, pair: Group, gpu: int) -> GpuExecutor:
        return GpuExecutor(self._build(pair, gpu))

    def _prepare_recovery(self) -> None:
        self.cpu.fail_unfinished()
        self.pairs.forget_messages()

    @property
    def gpu_executors(self) -> list[GpuExecutor]:
        paired = [executor for _, executor in self.pairs.connected.values()]
        return [*paired, self.gpu] if self.gpu else paired

    @property
    def executors(self) -> list[Executor]:
        return [self.cpu, *self.gpu_executors]

    def executor(self, tensor: torch.Tensor) -> Executor:
        """The one for this tensor's kind of device."""
        if tensor.is_cuda:
            return self.gpu or self.connect_gpu(tensor.device.index)
        return self.cpu

    def connect_gpu(self, gpu: int) -> GpuExecutor:
        refuse_capture()
        self.cpu.run(COLLECTIVES, self._no_tensors(), lambda _: self._meet(gpu, True), [], False)
        assert self.gpu
        return self.gpu

    def _no_tensors(self) -> Staging:
        return Staging(self.cpu.buffer._device)

    def _meet(self, gpu: int, needs_gpu: bool) -> None:
        """A barrier, or with `needs_gpu` the building of the GPU's buffer."""
        while not self.gpu:
            is_needed = torch.tensor([needs_gpu], dtype=torch.int32, device="cpu")
            if not self.cpu.buffer.all_reduce(is_needed, "max").item():
                return
            self.gpu = GpuExecutor(self._build(self.group, gpu))
            self.pairs.retire()
        if not needs_gpu:
            self.cpu.buffer.barrier()

    def barrier(self, is_async: bool) -> Work:
        """A rank arrives once its current stream and the group's collectives have run."""
        events = []
        gpu = self.gpu.buffer._device.gpu if self.gpu else _current_gpu()
        if gpu is not None:
            if torch.cuda.is_current_stream_capturing():
                raise errors.UnsupportedError("a barrier holds the CPU, and so cannot be captured")
            events = self.gpu.mark_collectives() if self.gpu else []
            events.append(torch.cuda.current_stream(gpu).record_event())

        def arrive(_: object) -> None:
            while not all(event.query() for event in events):
                self.cpu.buffer.check()  # an abort or a timeout ends the wait
                time.sleep(_POLL_SECONDS)
            for executor in self.gpu_executors:
                executor.buffer.check()
            self._meet(gpu or 0, False)

        return self.cpu.run(COLLECTIVES, self._no_tensors(), arrive, [], is_async)

    def refuse(self, reason: str) -> None:
        for executor in self.executors:
            executor.buffer._refuse(reason)

    def set_timeout(self, timeout: float) -> None:
        for executor in self.executors:
            executor.buffer.set_timeout(timeout)
        self.timeout = timeout

    def close(self, *, aborts: bool) -> None:
        """Frees the buffers. It waits for the calls that are queued, or ends them on all ranks."""
        if self not in _open:
            return
        _open.remove(self)
        atexit.unregister(self._close_at_exit)
        self.group.job._before_recovery.remove(self._prepare_recovery)
        try:
            for executor in self.executors:
                if not executor.buffer._native.is_open():
                    continue
                if aborts:
                    executor.buffer.abort()
                else:
                    executor.finish()
        except errors.Error as error:
            # To raise would leave PyTorch's other groups open, and its tables half cleared.
            logging.getLogger("elastic_buffer").warning("a failed group is destroyed: %s", error)
        finally:
            # The GPU's must close within its stop delay, and the CPU's may wait for threads.
            for executor in reversed(self.executors):
                executor.close()
            for pair, _ in self.pairs.connected.values():
                pair._release()
            self.group._release()

    def _close_at_exit(self) -> None:
        # After an uncaught exception, the peers may never do their part.
        self.close(aborts=hasattr(sys, "last_value"))
