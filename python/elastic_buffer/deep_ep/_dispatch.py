"""Helpers of `ElasticBuffer.dispatch`: a handle's settings, and the output tensors."""

from typing import TypeAlias

import torch

from .._device import Device
from ..errors import UnsupportedError
from ._arguments import require
from ._handle import EPHandle
from ._slabs import align
from ._streams import OnCallersStream

Tokens: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def settings_of(
    handle: EPHandle, given: tuple[int | None, ...], expand: bool
) -> tuple[int, int, int]:
    """A handle's experts, most tokens and alignment, which those that are `given` must equal."""
    kept = handle.num_experts, handle.num_max_tokens_per_rank, handle.expert_alignment
    require(
        all(new in (None, old) for new, old in zip(given, kept, strict=True)),
        f"the handle's experts, most tokens and alignment are {kept}, not {given}",
    )
    if expand != handle.do_expand:
        raise UnsupportedError(f"the handle is for do_expand={handle.do_expand}")
    return kept


def tokens_like(
    x: Tokens, rows: int, column_major: bool, stream: OnCallersStream, device: Device
) -> tuple[Tokens, dict[str, object]]:
    """Allocates the received tokens. Returns them, and their operands for the native module."""
    data, scales = x if isinstance(x, tuple) else (x, None)
    recv = stream.empty(data.dtype, rows, data.shape[1])
    operands: dict[str, object] = {"rows": device.borrow_new(recv), "hidden": data.shape[1]}
    if scales is None:
        return recv, operands
    columns = scales.shape[1]
    shape = (columns, align(rows, 4)) if column_major else (rows, columns)
    memory = stream.empty(scales.dtype, *shape)
    operands["scales"] = device.borrow_new(memory), columns, column_major
    return (recv, memory.t()[:rows] if column_major else memory), operands
