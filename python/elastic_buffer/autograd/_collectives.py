"""The collectives with gradients. Each one's backward pass is another collective."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor

from .. import _operators as ops
from .._buffer import Buffer
from .._operations import gathered_shape, resized, scattered_shape
from .._operators import call_of
from ..errors import InvalidArgumentError
from ._guard import collective

Sum = Literal["sum", "avg"]
Sizes = Sequence[int] | None


def _backward_of(operator: Any) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a function of the output's gradient, the input's shape and the other arguments."""

    def register(gradient: Callable[..., Tensor]) -> None:
        def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.shape, ctx.arguments = list(inputs[0].shape), inputs[1:]

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return gradient(grad, ctx.shape, *ctx.arguments), *[None] * len(ctx.arguments)

        operator.register_autograd(backward, setup_context=keep)

    return register


_backward_of(ops.all_reduce)(lambda grad, _, *same: ops.all_reduce(grad, *same))
_backward_of(ops.all_gather)(
    lambda grad, shape, _, dim, sizes, call: ops.reduce_scatter(
        grad, shape, "sum", dim, sizes, None, None, call
    )
)
_backward_of(ops.reduce_scatter)(
    lambda grad, shape, _, _op, dim, sizes, _factor, _by, call: ops.all_gather(
        grad, shape, dim, sizes, call
    )
)
_backward_of(ops.broadcast)(
    lambda grad, _, root, call: ops.reduce(grad, root, "sum", None, None, call)
)
_backward_of(ops.reduce)(
    lambda grad, _, root, _op, _factor, _by, call: ops.broadcast(grad, root, call)
)
_backward_of(ops.all_to_all)(
    lambda grad, shape, _, sent, received, call: ops.all_to_all(grad, shape, received, sent, call)
)


@collective
def all_reduce(buffer: Buffer, tensor: Tensor, op: Sum = "sum") -> Tensor:
    """The sum or the average of every rank's tensor."""
    if op not in ("sum", "avg"):
        raise InvalidArgumentError(f"only a sum and an average have a gradient, not {op!r}")
    out: Tensor = ops.all_reduce(tensor, op, None, None, None, call_of(buffer))
    return out


@collective
def all_gather(buffer: Buffer, tensor: Tensor, dim: int = 0, *, sizes: Sizes = None) -> Tensor:
    """Every rank's tensor, joined along `dim`. `sizes` has each rank's size, if they differ."""
    shape = gathered_shape(buffer, tensor, dim, sizes)
    out: Tensor = ops.all_gather(tensor, shape, dim, sizes, call_of(buffer))
    return out


@collective
def reduce_scatter(buffer: Buffer, tensor: Tensor, dim: int = 0, *, sizes: Sizes = None) -> Tensor:
    """This rank's shard, along `dim`, of the sum of every rank's tensor."""
    shape = scattered_shape(buffer, tensor, dim, sizes)
    out: Tensor = ops.reduce_scatter(tensor, shape, "sum", dim, sizes, None, None, call_of(buffer))
    return out


@collective
def broadcast(buffer: Buffer, tensor: Tensor, root: int) -> Tensor:
    """Rank `root`'s tensor. The other ranks' give the shape, and get a gradient of zeros."""
    out: Tensor = ops.broadcast(tensor, root, call_of(buffer))
    return out


@collective
def reduce(buffer: Buffer, tensor: Tensor, root: int) -> Tensor:
    """The sum on rank `root`, and zeros on the others. Their losses too must depend on it."""
    out: Tensor = ops.reduce(tensor, root, "sum", None, None, call_of(buffer))
    return out


@collective
def all_to_all(
    buffer: Buffer, tensor: Tensor, *, send_sizes: Sizes = None, recv_sizes: Sizes = None
) -> Tensor:
    """Sends each rank its rows, and returns those for this one. Without sizes, equal parts."""
    shape = resized(tensor, 0, lambda rows: sum(recv_sizes or [rows]))
    out: Tensor = ops.all_to_all(tensor, shape, send_sizes, recv_sizes, call_of(buffer))
    return out


def _at_root(buffer: Buffer, root: int, rows: int) -> list[int]:
    return [rows if rank == root else 0 for rank in range(buffer.num_ranks)]


@collective
def gather(buffer: Buffer, tensor: Tensor, root: int) -> Tensor:
    """On rank `root`, every rank's rows. On the others none, which their losses must use."""
    received = [tensor.shape[0] if buffer.rank == root else 0] * buffer.num_ranks
    sent = _at_root(buffer, root, tensor.shape[0])
    return all_to_all(buffer, tensor, send_sizes=sent, recv_sizes=received)


@collective
def scatter(buffer: Buffer, tensor: Tensor, root: int, rows: int) -> Tensor:
    """This rank's `rows` of rank `root`'s tensor. The others give a tensor without rows."""
    sent = [rows if buffer.rank == root else 0] * buffer.num_ranks
    return all_to_all(buffer, tensor, send_sizes=sent, recv_sizes=_at_root(buffer, root, rows))
