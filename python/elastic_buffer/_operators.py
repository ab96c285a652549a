"""The calls as custom operators, in `torch.ops.elastic_buffer`.

An operator changes none of its arguments. Each has an ordered effect, so the compiler does not
drop, repeat or reorder any: the ranks' calls pair up by their order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects

from . import _registry
from ._operations import Operations
from ._refusals import refusing

# The annotations of an operator are its schema. A `call` is what `call_of` gives.
Ints = Sequence[int]


def call_of(
    buffer: Operations,
    *,
    no_deadline: bool = False,
    num_sms: int | None = None,
    allow_absent: bool = False,
) -> list[int]:
    """The buffer and the options of a call, as numbers."""
    return [buffer._key, int(no_deadline), -1 if num_sms is None else num_sms, int(allow_absent)]


def _run(call: Ints, name: str, *args: object, **options: object) -> Any:
    key, no_deadline, num_sms, allow_absent = call
    if no_deadline:
        options["no_deadline"] = True
    if num_sms != -1:
        options["num_sms"] = num_sms
    if allow_absent:
        options["allow_absent"] = True
    # The compiler chooses the strides.
    dense = (arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)
    return getattr(_registry.find(key), name)(*dense, **options)


def operator(
    fake: Callable[..., object], is_collective: bool = True
) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function whose last argument begins with its owner's key.

    `fake` takes the same arguments, and gives outputs of the right shapes.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__

        @functools.wraps(function)
        def guarded(*args: Any) -> Any:
            with refusing(_registry.find(args[-1][0]), name):
                return function(*args)

        body = guarded if is_collective else function
        defined = torch.library.custom_op(f"elastic_buffer::{name}", body, mutates_args=())
        defined.register_fake(fake)
        overload = getattr(torch.ops.elastic_buffer, name).default
        effects._register_effectful_op(overload, effects._EffectType.ORDERED)
        return defined

    return register


def _like(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _shaped(tensor: Tensor, shape: Ints, *_: object) -> Tensor:
    return tensor.new_empty(shape)


def _nothing(*_: object) -> None:
    return None


def _factor(number: float | None, tensor: Tensor | None) -> float | Tensor | None:
    return number if tensor is None else tensor


@operator(_like)
def all_reduce(
    x: Tensor, op: str, factor: float | None, by: Tensor | None, algorithm: str | None, call: Ints
) -> Tensor:
    out: Tensor = _run(
        call, "all_reduce", x, op, out=_like(x), factor=_factor(factor, by), algorithm=algorithm
    )
    return out


@operator(lambda x, residual, *_: (_like(x), _like(residual)))
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, call: Ints
) -> tuple[Tensor, Tensor]:
    residual = residual.clone(memory_format=torch.contiguous_format)
    return _run(call, "all_reduce_rms_norm", x, residual, weight, eps), residual


@operator(_shaped)
def all_gather(x: Tensor, shape: Ints, dim: int, sizes: Ints | None, call: Ints) -> Tensor:
    out: Tensor = _run(call, "all_gather", x, dim, sizes=sizes)
    return out.view(shape)


@operator(_shaped)
def reduce_scatter(
    x: Tensor,
    shape: Ints,
    op: str,
    dim: int,
    sizes: Ints | None,
    factor: float | None,
    by: Tensor | None,
    call: Ints,
) -> Tensor:
    out = _shaped(x, shape)
    _run(call, "reduce_scatter", x, op, dim, sizes=sizes, out=out, factor=_factor(factor, by))
    return out


@operator(_like)
def broadcast(x: Tensor, root: int, call: Ints) -> Tensor:
    _run(call, "broadcast", x, root, out=(out := _like(x)))
    return out


@operator(_like)
def reduce(
    x: Tensor, root: int, op: str, factor: float | None, by: Tensor | None, call: Ints
) -> Tensor:
    """Zeros on all ranks but the root."""
    _run(call, "reduce", x, root, op, out=(out := x.new_zeros(x.shape)), factor=_factor(factor, by))
    return out


@operator(_shaped)
def gather(x: Tensor, shape: Ints, root: int, call: Ints) -> Tensor:
    """Empty on all ranks but the root."""
    out: Tensor | None = _run(call, "gather", x, root)
    return _shaped(x, shape) if out is None else out


@operator(_shaped)
def scatter(x: Tensor, shape: Ints, root: int, call: Ints) -> Tensor:
    """On all ranks but the root, `x` gives only the type."""
    out: Tensor = _run(call, "scatter", x, root, out=_shaped(x, shape))
    return out


@operator(_shaped)
def all_to_all(
    x: Tensor, shape: Ints, sent: Ints | None, received: Ints | None, call: Ints
) -> Tensor:
    out: Tensor = _run(call, "all_to_all", x, send_sizes=sent, recv_sizes=received)
    return out


@operator(_nothing, is_collective=False)
def send(x: Tensor, dst: int, is_pipeline: bool, call: Ints) -> None:
    _run(call, "pp_send" if is_pipeline else "send", x, dst)


@operator(_like, is_collective=False)
def recv(like: Tensor, src: int, is_pipeline: bool, call: Ints) -> Tensor:
    _run(call, "pp_recv" if is_pipeline else "recv", out := _like(like), src)
    return out


@operator(lambda x, like, *_: _like(like), is_collective=False)
def send_recv(x: Tensor, like: Tensor, dst: int, src: int, call: Ints) -> Tensor:
    _run(call, "send_recv", x, dst, out := _like(like), src)
    return out


@operator(lambda table, indices, _: table.new_empty((*indices.shape, table.shape[1])))
def fetch(table: Tensor, indices: Tensor, call: Ints) -> Tensor:
    out: Tensor = _run(call, "fetch", table, indices)
    return out


@operator(_like)
def custom_all_reduce(x: Tensor, key: Ints) -> Tensor:
    out: Tensor = _registry.find(key[0]).all_reduce(x.contiguous())
    return out
