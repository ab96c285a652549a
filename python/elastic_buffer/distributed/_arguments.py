"""Reads the arguments of `ProcessGroup`'s collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from .._native import Raw
from .._refusals import collective
from ..errors import InvalidArgumentError, UnsupportedError
from ._staging import Staging
from ._work import Work, seconds

_Method: TypeAlias = Callable[..., Work]
T = TypeVar("T")

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "bit-and",
    dist.ReduceOp.BOR: "bit-or",
    dist.ReduceOp.BXOR: "bit-xor",
}
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def reduction(op: Any, tensor: torch.Tensor, staging: Staging) -> tuple[str, Raw | float | None]:
    """The library's name for an operation on this tensor, and the factor of a sum."""
    if name := _OPS.get(op.op):
        if name not in ("sum", "avg") and tensor.is_complex():
            raise UnsupportedError(f"complex numbers have no reduction by {name}")
        return name, None
    kind, factor = op.__getstate__()
    if kind != dist.ReduceOp.PREMUL_SUM or factor is None:
        raise UnsupportedError(f"the reduction {kind} is not supported")
    return "sum", staging.borrow(factor, reads=True) if torch.is_tensor(factor) else factor


def only(items: Sequence[T]) -> T:
    """PyTorch's lists have an item for each of a process's devices."""
    if len(items) != 1:
        raise UnsupportedError(f"a rank gives a call one tensor or list, not {len(items)}")
    return items[0]


def for_each_rank(items: Sequence[T], num_ranks: int) -> Sequence[T]:
    if len(items) != num_ranks:
        raise InvalidArgumentError(f"a list has {len(items)} items for {num_ranks} ranks")
    return items


def _nested(value: Any, depth: int) -> Any:
    """Wraps a tensor or a list until its tensors are `depth` lists deep."""
    inner = value
    while depth and isinstance(inner, list | tuple):
        inner, depth = inner[0] if inner else [], depth - 1
    for _ in range(depth):
        value = [value]
    return value


def overloaded(options: type, depths: Sequence[int], *names: str) -> Callable[[_Method], _Method]:
    """Marks a collective whose last argument is of the class `options`, and adds its short forms.

    In those the tensors may lack their lists, of which `depths` has the full number for each
    argument. The options may be left out, or be given one by one: `names`, and a timeout.
    """

    def complete(args: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, ...]:
        tensors, rest = args[: len(depths)], args[len(depths) :]
        opts = given.pop("opts", None) or options()
        if len(rest) == 1 and isinstance(rest[0], options):
            opts, rest = rest[0], ()
        given |= dict(zip((*names, "timeout"), rest, strict=False))
        if unknown := given.keys() - {*names, "timeout"}:
            raise InvalidArgumentError(f"there is no argument {unknown.pop()}")
        for name, value in given.items():
            if value is not None:
                setattr(opts, _FIELDS[name], value)
        return *map(_nested, tensors, depths), opts

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **given: Any) -> Work:
            if given or not args or type(args[-1]) is not options:
                args = complete(args, given)
            if depths and seconds(args[-1].timeout):
                raise UnsupportedError("a collective has no timeout of its own: give wait() one")
            return method(self, *args)

        return collective(call)

    return decorate
