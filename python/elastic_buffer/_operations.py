"""The collectives of a `Buffer`."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, cast

import torch

from . import _native
from ._device import ANY, FLOATS, REDUCIBLE, Device, Raw
from ._refusals import collective
from .errors import InvalidArgumentError

Op: TypeAlias = Literal["sum", "min", "max", "avg", "prod", "bit-and", "bit-or", "bit-xor"]
Factor: TypeAlias = float | torch.Tensor | None
Algorithm: TypeAlias = Literal[
    "auto", "one-shot-pull", "one-shot-push", "two-shot-pull", "two-shot-push"
]


def _check_sizes(sizes: Sequence[int] | None, num_ranks: int) -> None:
    if sizes is not None and (len(sizes) != num_ranks or min(sizes) < 0):
        raise InvalidArgumentError(f"{sizes} are not the sizes of {num_ranks} ranks")


def resized(tensor: torch.Tensor, dim: int, size: Callable[[int], int]) -> list[int]:
    """The tensor's shape, but for its size along `dim`."""
    shape = list(tensor.shape or [1])
    if not -len(shape) <= dim < len(shape):
        raise InvalidArgumentError(f"the shape {shape} has no dimension {dim}")
    shape[dim] = size(shape[dim])
    return shape


def gathered_shape(
    buffer: "Operations", tensor: torch.Tensor, dim: int, sizes: Sequence[int] | None
) -> list[int]:
    return resized(tensor, dim, lambda size: sum(sizes) if sizes else size * buffer.num_ranks)


def scattered_shape(
    buffer: "Operations", tensor: torch.Tensor, dim: int, sizes: Sequence[int] | None
) -> list[int]:
    return resized(
        tensor, dim, lambda size: sizes[buffer.rank] if sizes else size // buffer.num_ranks
    )


def _new(like: torch.Tensor, shape: list[int], zeroed: bool) -> torch.Tensor:
    return like.new_zeros(shape) if zeroed else like.new_empty(shape)


class Operations:
    """On a GPU each call is queued on the current stream. On the CPU it returns when it is done.

    `num_sms` is the most SMs that a call may occupy. A collective that raises anything on one
    rank fails on all, until `recover`. The ranks' tensors must have the same shape, and `out` the
    shape of the result. With `no_deadline` this rank may wait past the timeout, for a rank that is
    idle. A death or an abort still ends the wait.

    A result that would lack an inactive rank's shard is a `PeerError`. With `allow_absent`
    that shard is zeros, or stays as it is in `out`.

    A sum's `factor` multiplies this rank's elements first. It is a number, or a tensor of one
    element of the input's type, which is read when the call runs.
    """

    _native: _native.Buffer
    _device: Device
    _key: int
    """The number by which custom operators find the buffer."""
    rank: int
    """This rank's number."""
    num_ranks: int
    """How many rank slots the job has, vacant ones included."""

    def _refuse(self, reason: str) -> None:
        self._native.refuse(reason)

    def _reduction(self, op: Op, factor: Factor) -> tuple[str, Raw | float | None]:
        if isinstance(factor, torch.Tensor):
            return op, self._device.borrow(factor, REDUCIBLE, "the factor")
        return op, factor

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
        factor: Factor = None,
        algorithm: Algorithm | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Combines every rank's tensor, in place unless `out` is given, and returns the result."""
        device = self._device
        source = device.borrow(tensor, REDUCIBLE)
        target = None if out is None else device.borrow(out, REDUCIBLE, "out")
        options = device.options(num_sms, algorithm, no_deadline)
        self._native.all_reduce(source, target, self._reduction(op, factor), options)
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
        allow_absent: bool = False,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Joins every rank's tensor along `dim`. `sizes` has each rank's size, if they differ."""
        source = self._device.borrow(tensor)
        _check_sizes(sizes, self.num_ranks)
        if out is None:
            out = _new(tensor, gathered_shape(self, tensor, dim, sizes), allow_absent)
        target = self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline, allow_absent)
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
        factor: Factor = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Combines every rank's tensor, and returns this rank's shard along `dim`."""
        source = self._device.borrow(tensor, REDUCIBLE)
        _check_sizes(sizes, self.num_ranks)
        if out is None:
            out = tensor.new_empty(scattered_shape(self, tensor, dim, sizes))
        target = self._device.borrow(out, REDUCIBLE, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.reduce_scatter(
            source, target, self._reduction(op, factor), (dim, sizes), options
        )
        return out

    @collective
    def broadcast(
        self,
        tensor: torch.Tensor,
        root: int,
        *,
        out: torch.Tensor | None = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Copies rank `root`'s tensor into every other's, or into every rank's `out`."""
        source = self._device.borrow(tensor)
        target = None if out is None else self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.broadcast(source, target, root, options)

    @collective
    def reduce(
        self,
        tensor: torch.Tensor,
        root: int,
        op: Op = "sum",
        *,
        out: torch.Tensor | None = None,
        factor: Factor = None,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Combines every rank's tensor into rank `root`'s, or into that rank's `out`."""
        source, target = self._device.borrow(tensor, REDUCIBLE), None
        if out is not None and root == self.rank:
            target = self._device.borrow(out, REDUCIBLE, "out")
        options = self._device.options(num_sms, None, no_deadline)
        self._native.reduce(source, target, self._reduction(op, factor), root, options)

    @collective
    def gather(
        self,
        tensor: torch.Tensor,
        root: int,
        *,
        out: torch.Tensor | None = None,
        allow_absent: bool = False,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor | None:
        """On rank `root`, every rank's tensor joined along dimension 0. On the others, None."""
        source, target = self._device.borrow(tensor), None
        if root == self.rank:
            if out is None:
                out = _new(tensor, gathered_shape(self, tensor, 0, None), allow_absent)
            target = self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline, allow_absent)
        self._native.gather(source, target, root, options)
        return out if root == self.rank else None

    @collective
    def scatter(
        self,
        tensor: torch.Tensor | None,
        root: int,
        *,
        out: torch.Tensor,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Gives each rank its equal part of rank `root`'s tensor. The others may give None."""
        target, source = self._device.borrow(out, ANY, "out"), None
        if root == self.rank:
            source = self._device.borrow(cast(torch.Tensor, tensor))
        self._native.scatter(source, target, root, self._device.options(num_sms, None, no_deadline))
        return out

    @collective
    def all_to_all(
        self,
        tensor: torch.Tensor,
        *,
        send_sizes: Sequence[int] | None = None,
        recv_sizes: Sequence[int] | None = None,
        out: torch.Tensor | None = None,
        allow_absent: bool = False,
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
            out = _new(
                tensor, resized(tensor, 0, lambda rows: sum(recv_sizes or [rows])), allow_absent
            )
        target = self._device.borrow(out, ANY, "out")
        options = self._device.options(num_sms, None, no_deadline, allow_absent)
        self._native.all_to_all(source, target, lens, options)
        return out
