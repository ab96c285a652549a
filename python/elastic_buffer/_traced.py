"""What `torch.compile` traces in place of the methods: the same calls, through `_operators`.

The barrier has no such form. It orders writes to symmetric tensors, which the compiler would move
to the end of the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _operators as ops
from ._operations import Factor, Operations, gathered_shape, resized, scattered_shape
from ._operators import call_of

Sizes = Sequence[int] | None
_FORMS: dict[str, Callable[..., Any]] = {}


def call(
    name: str, method: Callable[..., Any], owner: object, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls a method's traced form. A method without one ends the graph, and runs eagerly."""
    # With these an inactive rank's part of `out` keeps its values, which no operator can do.
    keeps_out = kwargs.get("allow_absent", False) and kwargs.get("out") is not None
    if name in _FORMS and not keeps_out:
        return _FORMS[name](owner, *args, **kwargs)
    return _eagerly(method, owner, args, kwargs)


@torch.compiler.disable  # type: ignore[misc]
def _eagerly(method: Callable[..., Any], owner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    return method(owner, *args, **kwargs)


def _form_of(owner: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda form: _FORMS.setdefault(f"{owner}.{form.__name__}", form)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype or out.numel() != result.numel():
        raise ValueError("out must have the type and the size of the result")
    out.detach().copy_(result.view(out.shape))
    return out


def _parts(factor: Factor) -> tuple[float | None, Tensor | None]:
    return (None, factor.detach()) if isinstance(factor, Tensor) else (factor, None)


@_form_of("Operations")
def all_reduce(
    buffer: Operations,
    tensor: Tensor,
    op: str = "sum",
    *,
    out: Tensor | None = None,
    factor: Factor = None,
    algorithm: str | None = None,
    **options: Any,
) -> Tensor:
    total = ops.all_reduce(
        tensor.detach(), op, *_parts(factor), algorithm, call_of(buffer, **options)
    )
    return _into(tensor if out is None else out, total)


@_form_of("Operations")
def all_reduce_rms_norm(
    buffer: Operations,
    tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    normed, total = ops.all_reduce_rms_norm(
        tensor.detach(), residual.detach(), weight.detach(), eps, call_of(buffer, **options)
    )
    _into(residual, total)
    return _into(out, normed)


@_form_of("Operations")
def all_gather(
    buffer: Operations,
    tensor: Tensor,
    dim: int = 0,
    *,
    sizes: Sizes = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    shape = gathered_shape(buffer, tensor, dim, sizes)
    return _into(
        out, ops.all_gather(tensor.detach(), shape, dim, sizes, call_of(buffer, **options))
    )


@_form_of("Operations")
def reduce_scatter(
    buffer: Operations,
    tensor: Tensor,
    op: str = "sum",
    dim: int = 0,
    *,
    sizes: Sizes = None,
    out: Tensor | None = None,
    factor: Factor = None,
    **options: Any,
) -> Tensor:
    shape = scattered_shape(buffer, tensor, dim, sizes) if out is None else out.shape
    call = call_of(buffer, **options)
    return _into(
        out, ops.reduce_scatter(tensor.detach(), shape, op, dim, sizes, *_parts(factor), call)
    )


@_form_of("Operations")
def broadcast(
    buffer: Operations, tensor: Tensor, root: int, *, out: Tensor | None = None, **options: Any
) -> None:
    roots = ops.broadcast(tensor.detach(), root, call_of(buffer, **options))
    _into(tensor if out is None else out, roots)


@_form_of("Operations")
def reduce(
    buffer: Operations,
    tensor: Tensor,
    root: int,
    op: str = "sum",
    *,
    out: Tensor | None = None,
    factor: Factor = None,
    **options: Any,
) -> None:
    total = ops.reduce(tensor.detach(), root, op, *_parts(factor), call_of(buffer, **options))
    if root == buffer.rank:
        _into(tensor if out is None else out, total)


@_form_of("Operations")
def gather(
    buffer: Operations, tensor: Tensor, root: int, *, out: Tensor | None = None, **options: Any
) -> Tensor | None:
    shape = gathered_shape(buffer, tensor, 0, None) if root == buffer.rank else [0]
    joined = ops.gather(tensor.detach(), shape, root, call_of(buffer, **options))
    return _into(out, joined) if root == buffer.rank else None


@_form_of("Operations")
def scatter(
    buffer: Operations, tensor: Tensor | None, root: int, *, out: Tensor, **options: Any
) -> Tensor:
    source = out if tensor is None or root != buffer.rank else tensor
    return _into(out, ops.scatter(source.detach(), out.shape, root, call_of(buffer, **options)))


@_form_of("Operations")
def all_to_all(
    buffer: Operations,
    tensor: Tensor,
    *,
    send_sizes: Sizes = None,
    recv_sizes: Sizes = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    shape = resized(tensor, 0, lambda rows: sum(recv_sizes or [rows]))
    call = call_of(buffer, **options)
    return _into(out, ops.all_to_all(tensor.detach(), shape, send_sizes, recv_sizes, call))


@_form_of("Messages")
def send(buffer: Operations, tensor: Tensor, dst: int, **options: Any) -> None:
    ops.send(tensor.detach(), dst, False, call_of(buffer, **options))


@_form_of("Messages")
def pp_send(buffer: Operations, tensor: Tensor, dst: int, **options: Any) -> None:
    ops.send(tensor.detach(), dst, True, call_of(buffer, **options))


@_form_of("Messages")
def recv(buffer: Operations, tensor: Tensor, src: int, **options: Any) -> None:
    _into(tensor, ops.recv(tensor.detach(), src, False, call_of(buffer, **options)))


@_form_of("Messages")
def pp_recv(buffer: Operations, tensor: Tensor, src: int, **options: Any) -> None:
    _into(tensor, ops.recv(tensor.detach(), src, True, call_of(buffer, **options)))


@_form_of("Messages")
def send_recv(
    buffer: Operations, send: Tensor, dst: int, recv: Tensor, src: int, **options: Any
) -> None:
    _into(recv, ops.send_recv(send.detach(), recv.detach(), dst, src, call_of(buffer, **options)))


@_form_of("Buffer")
def fetch(
    buffer: Operations, table: Tensor, indices: Tensor, *, out: Tensor | None = None, **options: Any
) -> Tensor:
    return _into(out, ops.fetch(table.detach(), indices, call_of(buffer, **options)))


@_form_of("CustomAllreduce")
def custom_all_reduce(reducer: Any, input: Tensor) -> Tensor | None:
    return _custom_sum(reducer, input) if reducer.should_custom_ar(input) else None


def _custom_sum(
    reducer: Any, inp: Tensor, *, out: Tensor | None = None, registered: bool = False
) -> Tensor:
    return _into(out, ops.custom_all_reduce(inp.detach(), [reducer._key]))


_FORMS["CustomAllreduce.all_reduce"] = _custom_sum
