"""The sends and receives of a process group, alone and in batches."""

import inspect
import sys
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

import torch
import torch.distributed as dist

from .._device import Raw
from .._refusals import local
from ..errors import InvalidArgumentError, UnsupportedError
from ._arguments import only
from ._collectives import Collectives
from ._communicator import Executor
from ._gpu import GpuExecutor
from ._staging import Staging
from ._work import Channel, Tensors, Work, Works

_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__
# Between `batch_isend_irecv` and `_message` lie `isend`, and `send` with its decorator.
_MOST_FRAMES = 8


def enclosing_batch() -> FrameType | None:
    """The frame of the `batch_isend_irecv` that makes this call, if one does.

    PyTorch gives a group that is written in Python a batch's messages one by one, with no sign of
    where the batch ends. Two kernels need not overlap, so a batch must be one launch.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code is _BATCH_CODE:
            return frame
        frame = frame.f_back
    return None


@dataclass
class _Batch:
    """Messages on a GPU that have yet to be launched."""

    size: int | None = None
    """How many it will have, if that is known."""
    messages: list[tuple[Channel, torch.Tensor]] = field(default_factory=list)
    work: Works = field(default_factory=Works)


class Messages(Collectives):
    """Each peer and direction is a channel, so a send never holds up a receive or a collective."""

    _batches: dict[FrameType | None, _Batch]
    """By the frame of `batch_isend_irecv`, or under None since `_start_coalescing`."""

    @local
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._message(("send", dstRank), only(tensors), tag)

    @local
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._message(("recv", srcRank), only(tensors), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise UnsupportedError("a receive from any source is not supported: name the source")

    def _message(self, channel: Channel, tensor: torch.Tensor, tag: int) -> Work:
        # A batch in which a message is refused is forgotten.
        frame = enclosing_batch() if tensor.is_cuda and None not in self._batches else None
        batch = self._batches.pop(frame, None) if tensor.is_cuda else None
        if tag != 0:
            raise UnsupportedError(
                f"tags are not supported, and this message has {tag}: a peer's messages arrive in "
                "the order sent"
            )
        if not 0 <= channel[1] < self.size():
            raise InvalidArgumentError(f"there is no rank {channel[1]} in a group of {self.size()}")
        if frame and not batch:
            batch = _Batch(sum(op.tensor.is_cuda for op in frame.f_locals["p2p_op_list"]))
        if not batch:
            return self._launch_alone(channel, tensor)
        batch.messages.append((channel, tensor))
        if len(batch.messages) == batch.size:
            batch.work.parts = self._launch_batch(batch.messages)
        else:
            self._batches[frame] = batch
        return batch.work

    def _launch_alone(self, channel: Channel, tensor: torch.Tensor) -> Work:
        communicator = self._communicator
        if tensor.is_cuda and (paired := communicator.pairs.take(channel, tensor.device.index)):
            return self._launch(paired[0], [((channel[0], paired[1]), tensor)])
        return self._launch(communicator.executor(tensor), [(channel, tensor)])

    def _launch_batch(self, messages: list[tuple[Channel, torch.Tensor]]) -> list[Work]:
        """One launch, but for the messages whose other ends were begun on a pair's buffer."""
        executor, works, rest = self._communicator.executor(messages[0][1]), [], []
        for message in messages:
            if self._communicator.pairs.is_due(message[0]):
                works.append(self._launch_alone(*message))
            else:
                rest.append(message)
        return [*works, self._launch(executor, rest)] if rest else works

    def _launch(self, executor: Executor, messages: list[tuple[Channel, torch.Tensor]]) -> Work:
        """Only on a GPU are there several. On the CPU each channel has a thread."""
        channels, tensors = [it[0] for it in messages], [it[1] for it in messages]
        native, staging = executor.buffer._native, Staging(executor.buffer._device)
        by_kind: dict[str, list[tuple[Raw, int]]] = {"send": [], "recv": []}
        for (kind, peer), tensor in messages:
            raw = staging.borrow(tensor, reads=kind == "send", writes=kind == "recv")
            by_kind[kind].append((raw, peer))
        if len(messages) == 1:
            launch = partial(native.send if kind == "send" else native.recv, raw, peer)
        else:
            launch = partial(native.send_recv_batch, by_kind["send"], by_kind["recv"])
        if isinstance(executor, GpuExecutor):
            return self._noted(executor.run_async(channels, staging, launch, tensors))
        return self._noted(executor.run(channels[0], staging, launch, tensors, True))

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced, self._batches[None] = [], _Batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        try:
            if (batch := self._batches.pop(None, None)) and batch.messages:
                batch.work.parts = self._launch_batch(batch.messages)
            return Works(self._coalesced or [])
        finally:
            self._coalesced = None
