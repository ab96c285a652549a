"""The memory behind dispatch and combine, and its size."""

import bisect
from dataclasses import dataclass

import torch

from .. import _native
from .._buffer import Buffer

GRANULE = 2 << 20
# New slabs hold up to this many tokens where `num_bytes` allows, even if the call needs fewer.
SPARE_TOKENS = 1 << 14


@dataclass(frozen=True)
class Slabs:
    buffer: Buffer
    max_tokens: int
    max_row_bytes: int


def align(value: int, step: int) -> int:
    return -(-value // step) * step


def combined_row_bytes(hidden: int, dtype: torch.dtype, exact_sums: bool) -> int:
    """The size of a combined row. Tokens that went out as fp8 come back in two bytes."""
    return hidden * (4 if exact_sums or dtype is torch.float32 else 2)


def size(num_ranks: int, max_tokens: int, row_bytes: int) -> int:
    return align(num_ranks * _native.moe_bytes(max_tokens, row_bytes), GRANULE)


def tokens_within(num_bytes: int, num_ranks: int, row_bytes: int) -> int:
    counts = range(1, SPARE_TOKENS + 1)
    return bisect.bisect(counts, num_bytes, key=lambda count: size(num_ranks, count, row_bytes))
