"""Helpers of `ElasticBuffer.dispatch`: a handle's settings, and the scales."""

from typing import TypeAlias

import torch

from .._device import Device, Raw
from ..errors import InvalidArgumentError, NotContiguousError, UnsupportedError
from ._arguments import SCALES, require
from ._handle import EPHandle
from ._slabs import align
from ._streams import OnCallersStream

Tokens: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def settings_of(
    handle: EPHandle, given: tuple[int | None, ...], expand: bool
) -> tuple[int, int, int]:
    """A handle's experts, most tokens and alignment, which those that are `given` must equal."""
    kept = handle.num_experts, handle.num_max_tokens_per_rank, handle.expert_alignment
    if any(new not in (None, old) for new, old in zip(given, kept, strict=True)):
        raise InvalidArgumentError(
            f"the handle's experts, most tokens and alignment are {kept}, not {given}"
        )
    if expand != handle.do_expand:
        raise UnsupportedError(f"the handle is for do_expand={handle.do_expand}")
    return kept


def borrow_scales(
    device: Device, stream: OnCallersStream, scales: torch.Tensor, tokens: int
) -> tuple[torch.Tensor, tuple[Raw, int, bool]]:
    """The scales to send, and their operand. Strides other than by row or column take a copy."""
    try:
        operand = device.borrow_matrix(scales, SCALES, "the scales", (tokens, None))
    except NotContiguousError:
        copy, _ = stream.empty(scales.dtype, *scales.shape)
        with stream.current():
            scales = copy.copy_(scales.detach())
        operand = device.borrow_matrix(scales, SCALES, "the scales", (tokens, None))
    require(operand[1], "a row must have at least one scale")
    return scales, operand


def empty_scales(
    stream: OnCallersStream, like: torch.Tensor, rows: int, column_major: bool
) -> tuple[torch.Tensor, tuple[Raw, int, bool]]:
    """Allocates the received scales. Returns them, and their operand for the native module."""
    columns = like.shape[1]
    if not column_major:
        scales, raw = stream.empty(like.dtype, rows, columns)
        return scales, (raw, columns, False)
    memory, raw = stream.empty(like.dtype, columns, align(rows, 4))
    return memory.as_strided((rows, columns), (1, max(1, align(rows, 4)))), (raw, columns, True)
