"""Dispatch and combine with gradients. Each is the other's backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _registry
from .._operators import Ints, operator
from ..deep_ep import ElasticBuffer, EPHandle, _slabs
from ..deep_ep._layout import layout_of
from ._guard import collective


class Routing(NamedTuple):
    """Where a dispatch sent the tokens: an `EPHandle`, in the form that operators take."""

    state: Tensor
    sizes: list[int]
    """The buffer's key, the tokens, top-k, the experts, the most tokens, and a row's bytes."""


class Dispatched(NamedTuple):
    rows: Tensor
    """The received tokens, by source rank and then by token."""
    expert_ids: Tensor
    """The local expert of each of a row's choices, or -1 for one on another rank."""
    weights: Tensor
    """The weight of each choice, or 0 for one on another rank."""
    routing: Routing


def _handle_of(state: Tensor, sizes: Ints, arrivals: int) -> tuple[ElasticBuffer, EPHandle]:
    key, tokens, top_k, num_experts, bound, row_bytes = sizes
    buffer: ElasticBuffer = _registry.find(key)
    slabs, routing = buffer._slabs_for(bound, row_bytes), (tokens, num_experts, top_k, None, False)
    handle = EPHandle(
        do_expand=False,
        num_experts=num_experts,
        expert_alignment=1,
        num_max_tokens_per_rank=bound,
        num_sms=buffer.get_theoretical_num_sms(num_experts, top_k),
        num_recv_tokens=arrivals,
        num_expanded_tokens=0,
        num_recv_tokens_per_expert_list=[],
        _slabs=slabs,
        _routing=routing,
        _layout=layout_of(buffer.num_ranks, num_experts, top_k, bound, 1),
        _state=state,
        _first_table=_slabs.align(slabs.buffer._native.moe_sizes(routing)[0], 4),
        _id_type=torch.int32,
        _ids=None,
        _placement=None,
        _event=None,
    )
    return buffer, handle


def _fake_dispatch(x: Tensor, ids: Tensor, weights: Tensor, sizes: Ints) -> tuple[Tensor, ...]:
    new_size = torch.library.get_ctx().new_dynamic_size
    arrivals = new_size()
    received = (it.new_empty((arrivals, it.shape[1])) for it in (x, ids, weights))
    return *received, x.new_empty((new_size(),), dtype=torch.int32)


@operator(_fake_dispatch)
def moe_dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, sizes: Ints
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    key, _, _, num_experts, bound, _ = sizes
    rows, local_ids, local_weights, handle, _ = _registry.find(key).dispatch(
        x.contiguous(),
        ids.contiguous(),
        weights.contiguous(),
        num_experts=num_experts,
        num_max_tokens_per_rank=bound,
    )
    return rows, local_ids, local_weights, handle._state


@operator(lambda x, state, arrivals, sizes: x.new_empty((arrivals, x.shape[1])))
def moe_dispatch_again(x: Tensor, state: Tensor, arrivals: int, sizes: Ints) -> Tensor:
    buffer, handle = _handle_of(state, sizes, arrivals)
    rows = buffer.dispatch(x.contiguous(), handle=handle)[0]
    assert isinstance(rows, Tensor)
    return rows


def _fake_combine(
    rows: Tensor, weights: Tensor | None, _: Tensor, sizes: Ints
) -> tuple[Tensor, Tensor]:
    tokens, top_k = sizes[1], 0 if weights is None else sizes[2]
    return rows.new_empty((tokens, rows.shape[1])), rows.new_empty(
        (tokens, top_k), dtype=torch.float32
    )


@operator(_fake_combine)
def moe_combine(
    rows: Tensor, weights: Tensor | None, state: Tensor, sizes: Ints
) -> tuple[Tensor, Tensor]:
    buffer, handle = _handle_of(state, sizes, len(rows))
    sums, carried, _ = buffer.combine(
        rows.contiguous(), handle, None if weights is None else weights.contiguous()
    )
    return sums, sums.new_empty((len(sums), 0), dtype=torch.float32) if carried is None else carried


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[1], output[3])
    ctx.sizes = inputs[3]


def _dispatch_backward(
    ctx: Any, rows: Tensor, _ids: object, weights: Tensor, _state: object
) -> tuple[Tensor | None, ...]:
    ids, state = ctx.saved_tensors
    sums, carried = moe_combine(rows, weights.where(ids >= 0, 0), state, ctx.sizes)
    return sums, None, carried, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[2])
    ctx.sizes, ctx.arrivals = inputs[3], inputs[0].shape[0]


def _combine_backward(ctx: Any, sums: Tensor, _carried: object) -> tuple[Tensor | None, ...]:
    return moe_dispatch_again(sums, *ctx.saved_tensors, ctx.arrivals, ctx.sizes), None, None, None


moe_dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
moe_combine.register_autograd(_combine_backward, setup_context=_keep_combine)


@collective
def dispatch(
    buffer: ElasticBuffer,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    num_max_tokens_per_rank: int | None = None,
) -> Dispatched:
    """Sends each token to the ranks of its experts. `x` and the f32 weights get gradients.

    It waits for the number of rows that arrive, so no CUDA graph can hold it.
    """
    sizes = [
        buffer._key,
        x.shape[0],
        topk_idx.shape[1],
        num_experts,
        num_max_tokens_per_rank or buffer.num_max_tokens_per_rank,
        _slabs.combined_row_bytes(x.shape[1], x.dtype, buffer._exact_sums),
    ]
    rows, ids, weights, state = moe_dispatch(x, topk_idx, topk_weights, sizes)
    return Dispatched(rows, ids, weights, Routing(state, sizes))


def combine(rows: Tensor, routing: Routing) -> Tensor:
    """Sums each token's rows at its source. Apply the weights before."""
    sums: Tensor = moe_combine(rows, None, routing.state, routing.sizes)[0]
    return sums
