"""The messages of a `Buffer` that describe themselves: dictionaries of tensors, or any object."""

import io
import itertools
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import _native
from ._device import Device
from ._messages import Messages
from ._operations import Operations
from ._refusals import collective, local
from .errors import InvalidArgumentError


@dataclass(frozen=True)
class Replicated:
    """Marks a tensor in a message that every rank of the buffer `over` has, and sends.

    Each then sends only its slice. The receivers gather the slices, and get a plain tensor.
    """

    tensor: torch.Tensor
    over: Operations


def _slice_bounds(length: int, count: int) -> list[int]:
    return [length * index // count for index in range(count + 1)]


class _Pickler(pickle.Pickler):
    """Leaves the device's tensors out of the pickle, and lists their bytes in `tensors`."""

    def __init__(self, file: io.BytesIO, device: Device, slices: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._device, self._slices = device, slices
        self.tensors: list[torch.Tensor] = []
        self._known: dict[int, tuple[object, object]] = {}

    def persistent_id(self, obj: Any) -> object:
        is_marked = isinstance(obj, Replicated)
        tensor = obj.tensor if is_marked else obj
        is_ours = isinstance(tensor, torch.Tensor) and tensor.device == self._device.torch
        if is_marked and not is_ours:
            raise InvalidArgumentError(f"a replicated tensor must be on {self._device.torch}")
        if not is_ours:
            return None
        if id(obj) not in self._known:
            rank, count = 0, 1
            if is_marked and self._slices:
                rank, count = obj.over.rank, obj.over.num_ranks
            flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            begin, end = _slice_bounds(flat.numel(), count)[rank : rank + 2]
            self._known[id(obj)] = obj, (len(self.tensors), flat.dtype, tensor.shape, rank, count)
            # One element may have any stride, and then no view of another type.
            self.tensors.append(flat[begin:end].as_strided((end - begin,), (1,)).view(torch.uint8))
        return self._known[id(obj)][1]


class _Unpickler(pickle.Unpickler):
    """Copies each tensor out of the library's memory, into PyTorch's."""

    def __init__(self, message: _native.Message, device: Device, over: Operations | None) -> None:
        pickled, self.parts = message.contents()
        super().__init__(io.BytesIO(pickled))
        self._device, self._over = device, over
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
        index, dtype, shape, rank, count = pid
        if index not in self._tensors:
            tensor = torch.empty(shape, dtype=dtype, device=self._device.torch)
            address, size = self.parts[index]
            part, whole = self._device.bytes_at(address, size, None), tensor.view(-1)
            if count == 1:
                whole.view(torch.uint8).copy_(part)
            elif self._over and (self._over.rank, self._over.num_ranks) == (rank, count):
                bounds = itertools.pairwise(_slice_bounds(math.prod(shape), count))
                sizes = [(end - begin) * dtype.itemsize for begin, end in bounds]
                self._over.all_gather(part, sizes=sizes, out=whole.view(torch.uint8))
            else:
                raise InvalidArgumentError(
                    f"the message has slice {rank} of {count} of a replicated tensor: give "
                    "gather_over a buffer in which this rank has that number"
                )
            self._tensors[index] = tensor
        return self._tensors[index]


class Pending:
    """A call that runs on a thread and a stream of its own. It completes even if dropped."""

    def __init__(self, native: _native.PendingMessage, finish: Callable[[], Any]) -> None:
        self._native = native
        self._finish: Callable[[], Any] | None = finish

    def is_done(self) -> bool:
        """Whether the transfer has ended, with or without an error. It never waits."""
        return self._finish is None or self._native.is_done()

    def wait(self) -> Any:
        """Waits, and returns what the blocking call would have. Later calls return the same."""
        if self._finish:
            self._result, self._finish = self._finish(), None
            del self._native
        return self._result


class Objects(Messages):
    """The receiver needs to know nothing beforehand, so the CPU takes part and no graph can.

    A value is anything that pickles. Its tensors on the buffer's device, at any depth, go from
    device to device, and arrive contiguous. Messages to a peer keep their order with `pp_send`'s.
    """

    _sending: list[tuple[_native.PendingMessage, list[torch.Tensor]]]
    """The tensors that non-blocking calls may still be reading."""

    def _pack(self, value: object, slices: bool) -> tuple["_native._Parts", list[torch.Tensor]]:
        pickler = _Pickler(file := io.BytesIO(), self._device, slices)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError) as error:
            raise InvalidArgumentError(f"the value cannot be pickled: {error}") from error
        return (file.getvalue(), list(map(self._device.borrow, pickler.tensors))), pickler.tensors

    def _unpack(
        self, message: _native.Message, gather_over: Operations | None, is_queued: bool = False
    ) -> Any:
        """`is_queued` says that on a GPU the tensors have yet to arrive, which may fail."""
        unpickler = _Unpickler(message, self._device, gather_over)
        is_gpu = self._device.gpu is not None and bool(unpickler.parts)
        try:
            if is_queued and is_gpu:
                self._native.synchronize(self._device.options())
            return unpickler.load()
        except BaseException as error:
            if gather_over:
                gather_over._refuse(f"a message was not unpacked: {error}")
            raise
        finally:
            # The copies read memory that is freed with the message, and the gathers may fail.
            if is_gpu and gather_over:
                gather_over._native.synchronize(self._device.options())
            elif is_gpu:
                torch.cuda.current_stream(self._device.torch).synchronize()

    def _start(
        self, transfer: "_native._Transfer", tensors: list[torch.Tensor], no_deadline: bool
    ) -> _native.PendingMessage:
        pending = self._native.start_object(transfer, self._device.options(None, None, no_deadline))
        self._sending[:] = [it for it in self._sending if not it[0].is_done()]
        if tensors:
            self._sending.append((pending, tensors))
        return pending

    @local
    def send_object(self, value: object, dst: int) -> None:
        """Sends a value to a pipeline peer. Its tensors are read in the current stream's order."""
        parts, _tensors = self._pack(value, slices=True)
        self._native.transfer_object((parts, dst, False), self._device.options())

    @local
    def recv_object(
        self, src: int, *, gather_over: Operations | None = None, no_deadline: bool = False
    ) -> Any:
        """Waits for a pipeline peer's value. `gather_over` completes its `Replicated` tensors."""
        options = self._device.options(None, None, no_deadline)
        return self._unpack(
            self._native.transfer_object((None, src, False), options), gather_over, True
        )

    @collective
    def broadcast_object(self, value: object, root: int, *, no_deadline: bool = False) -> Any:
        """Returns rank `root`'s value on every rank. The others' are ignored."""
        parts, _tensors = self._pack(value, slices=False) if root == self.rank else (None, [])
        options = self._device.options(None, None, no_deadline)
        message = self._native.transfer_object((parts, root, True), options)
        return value if parts else self._unpack(message, None, True)

    @local
    def isend_object(self, value: object, dst: int) -> Pending:
        """A `send_object` that holds up neither the thread nor the stream.

        Leave the value's tensors unchanged until it is done.
        """
        parts, tensors = self._pack(value, slices=True)
        pending = self._start((parts, dst, False), tensors, False)

        def finish() -> None:
            self._native.await_object(pending)

        return Pending(pending, finish)

    @local
    def irecv_object(
        self, src: int, *, gather_over: Operations | None = None, no_deadline: bool = False
    ) -> Pending:
        """A `recv_object` that returns at once. Slices are gathered in `wait`."""
        pending = self._start((None, src, False), [], no_deadline)
        return Pending(
            pending, lambda: self._unpack(self._native.await_object(pending), gather_over)
        )

    @collective
    def ibroadcast_object(self, value: object, root: int, *, no_deadline: bool = False) -> Pending:
        """A `broadcast_object` that returns at once. Later collectives wait for it."""
        parts, tensors = self._pack(value, slices=False) if root == self.rank else (None, [])
        pending = self._start((parts, root, True), tensors, no_deadline)

        def finish() -> Any:
            message = self._native.await_object(pending)
            return value if root == self.rank else self._unpack(message, None)

        return Pending(pending, finish)
