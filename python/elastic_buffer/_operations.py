"""The collectives and the pipeline of a `Buffer`."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch

from . import _native
from ._device import ANY, FLOATS, REDUCIBLE, Device
from ._refusals import collective, local
from .errors import InvalidArgumentError

Op: TypeAlias = Literal["sum", "min", "max", "avg"]
Algorithm: TypeAlias = Literal[
    "auto", "one-shot-pull", "one-shot-push", "two-shot-pull", "two-shot-push"
]


def _check_sizes(sizes: Sequence[int] | None, num_ranks: int) -> None:
    if sizes is not None and (len(sizes) != num_ranks or min(sizes) < 0):
        raise InvalidArgumentError(f"{sizes} are not the sizes of {num_ranks} ranks")


class Operations:
    """On a GPU each call is queued on the current stream. On the CPU it returns when it is done.

    `num_sms` is the most SMs that a call may occupy. A collective that raises anything on one
    rank fails on all, until `recover`. The ranks' tensors must have the same shape, and `out` the
    shape of the result. With `no_deadline` this rank may wait past the timeout, for a rank that is
    idle. A death or an abort still ends the wait.
    """

    _native: _native.Buffer
    _device: Device
    _has_vacancy: bool
    rank: int
    """This rank's number."""
    num_ranks: int
    """How many rank slots the job has, vacant ones included."""

    def _refuse(self, reason: str) -> None:
        self._native.refuse(reason)

    def _resized(self, tensor: torch.Tensor, dim: int, size: Callable[[int], int]) -> torch.Tensor:
        """A new tensor like this one, but for its size along `dim`."""
        shape = list(tensor.shape or [1])
        if not -len(shape) <= dim < len(shape):
            raise InvalidArgumentError(f"the shape {shape} has no dimension {dim}")
        shape[dim] = size(shape[dim])
        # Nothing writes the shard of a vacant rank slot.
        return tensor.new_zeros(shape) if self._has_vacancy else tensor.new_empty(shape)

    @collective
    def barrier(self, *, no_deadline: bool = False) -> None:
        """Holds the stream until every rank's has reached its barrier."""
        self._native.barrier(self._device.options(None, None, no_deadline))

    @collective
    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: Op = "sum",
        *,
        out: torch.Tensor | None = None,
        algorithm: Algorithm | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Combines every rank's tensor, in place unless `out` is given, and returns the result."""
        device = self._device
        source = device.borrow(tensor, REDUCIBLE)
        target = None if out is None else device.borrow(out, REDUCIBLE, "out")
        self._native.all_reduce(source, target, op, device.options(num_sms, algorithm, no_deadline))
        return tensor if out is None else out

    @collective
    def all_reduce_rms_norm(
        self,
        tensor: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        *,
        out: torch.Tensor | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Adds the sum of every rank's tensor to `residual`, and returns the RMSNorm of that.

        The norm is over the last dimension, and `weight` is one such row.
        """
        borrow = self._device.borrow
        source = borrow(tensor, FLOATS)
        out = torch.empty_like(tensor) if out is None else out
        tensors = (
            source,
            borrow(out, FLOATS, "out"),
            borrow(residual, FLOATS, "residual"),
            borrow(weight, FLOATS, "weight"),
        )
        options = self._device.options(num_sms, None, no_deadline)
        self._native.all_reduce_rms_norm(tensors, eps, options)
        return out

    @collective
    def all_gather(
        self,
        tensor: torch.Tensor,
        dim: int = 0,
        *,
        sizes: Sequence[int] | None = None,
        out: torch.Tensor | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Joins every rank's tensor along `dim`. `sizes` has each rank's size, if they differ."""
        source = self._device.borrow(tensor)
        _check_sizes(sizes, self.num_ranks)
        if out is None:
            out = self._resized(tensor, dim, lambda size: sum(sizes or [size] * self.num_ranks))
        target = self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.all_gather(source, target, (dim, sizes), options)
        return out

    @collective
    def reduce_scatter(
        self,
        tensor: torch.Tensor,
        op: Op = "sum",
        dim: int = 0,
        *,
        sizes: Sequence[int] | None = None,
        out: torch.Tensor | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Combines every rank's tensor, and returns this rank's shard along `dim`."""
        source = self._device.borrow(tensor, REDUCIBLE)
        _check_sizes(sizes, self.num_ranks)
        if out is None:
            out = self._resized(
                tensor, dim, lambda size: sizes[self.rank] if sizes else size // self.num_ranks
            )
        target = self._device.borrow(out, REDUCIBLE, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.reduce_scatter(source, target, op, (dim, sizes), options)
        return out

    @collective
    def broadcast(
        self,
        tensor: torch.Tensor,
        root: int,
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Copies rank `root`'s tensor into every other's."""
        options = self._device.options(num_sms, None, no_deadline)
        self._native.broadcast(self._device.borrow(tensor), root, options)

    @collective
    def reduce(
        self,
        tensor: torch.Tensor,
        root: int,
        op: Op = "sum",
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Combines every rank's tensor into rank `root`'s."""
        source = self._device.borrow(tensor, REDUCIBLE)
        options = self._device.options(num_sms, None, no_deadline)
        self._native.reduce(source, op, root, options)

    @collective
    def all_to_all(
        self,
        tensor: torch.Tensor,
        *,
        send_sizes: Sequence[int] | None = None,
        recv_sizes: Sequence[int] | None = None,
        out: torch.Tensor | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Sends each rank its rows, and returns those for this one. Without sizes, equal parts."""
        source, lens = self._device.borrow(tensor), None
        if send_sizes is not None or recv_sizes is not None:
            pair = [send_sizes or [], recv_sizes or []]
            for sizes in pair:
                _check_sizes(sizes, self.num_ranks)
            lens = [[size * math.prod(tensor.shape[1:]) for size in sizes] for sizes in pair]
        elif (rows := (tensor.shape or [1])[0]) % self.num_ranks:
            raise InvalidArgumentError(f"{rows} rows do not divide by {self.num_ranks} ranks")
        if out is None:
            out = self._resized(tensor, 0, lambda rows: sum(recv_sizes or [rows]))
        target = self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.all_to_all(source, target, lens, options)
        return out

    @local
    def pp_send(self, tensor: torch.Tensor, dst: int, *, num_sms: int | None = None) -> None:
        """Sends a tensor's bytes to a pipeline peer. It waits only while all slots are full."""
        self._native.pp_send(self._device.borrow(tensor), dst, self._device.options(num_sms))

    @local
    def pp_recv(
        self,
        tensor: torch.Tensor,
        src: int,
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Receives a peer's next message, which must have just as many bytes.

        With `no_deadline` it may wait past the timeout, as an idle stage does.
        """
        options = self._device.options(num_sms, None, no_deadline)
        self._native.pp_recv(self._device.borrow(tensor), src, options)

    @local
    def send_recv(
        self,
        send: torch.Tensor,
        dst: int,
        recv: torch.Tensor,
        src: int,
        *,
        num_sms: int | None = None,
    ) -> None:
        """A `pp_send` and a `pp_recv`, in whichever order they become possible."""
        borrow = self._device.borrow
        sent, received = borrow(send, ANY, "send"), borrow(recv, ANY, "recv")
        self._native.send_recv(sent, dst, received, src, self._device.options(num_sms))

    @local
    def pp_clear_error(self, src: int) -> None:
        """Lets receives from a peer go on after one of the wrong size, whose message is kept."""
        self._native.pp_clear_error(src, self._device.options())
