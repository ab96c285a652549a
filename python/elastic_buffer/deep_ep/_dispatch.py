"""The steps of a dispatch."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from .._device import Device
from ..errors import UnsupportedError
from ._arguments import require
from ._events import Excursion
from ._handle import EPHandle
from ._slabs import align

Tokens: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
MOST_CHOICES = 32


@dataclass(frozen=True)
class Layout:
    """How a dispatch lays out what comes."""

    num_ranks: int
    num_experts: int
    top_k: int
    max_tokens: int
    alignment: int
    expand: bool

    def __post_init__(self) -> None:
        require(1 <= self.top_k <= MOST_CHOICES, f"top-k is {self.top_k}, not 1 to {MOST_CHOICES}")
        require(self.num_experts > 0, "num_experts must be given, and at least 1")
        require(self.max_tokens > 0, "num_max_tokens_per_rank must be given, and at least 1")
        require(self.alignment > 0, "expert_alignment must be at least 1")

    @property
    def local_experts(self) -> int:
        return -(-self.num_experts // self.num_ranks)

    def worst_case(self) -> tuple[int, int]:
        """The most tokens that can come, and the most rows that they can expand to."""
        tokens, local = self.num_ranks * self.max_tokens, self.local_experts
        rows = tokens * min(self.top_k, local) + local * (self.alignment - 1)
        return tokens, align(rows, self.alignment)

    def tables(self, trip: Excursion, rows: int) -> list[torch.Tensor]:
        """For each row's source, the experts' counts and offsets, and the ranks' offsets."""
        sizes = rows, self.local_experts, self.local_experts + 1, self.num_ranks + 1
        return [trip.empty(torch.int32, size) for size in sizes]

    def expert_sums(self, counts: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """DeepEP's prefix sums, in place of the offsets. Only expanded ones come aligned."""
        if self.alignment == 1:
            return offsets[1:]
        if self.expand:
            return offsets[:-1].add_(counts)
        return torch.cumsum(counts + -counts % self.alignment, 0, out=offsets[:-1])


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
    x: Tokens, rows: int, column_major: bool, trip: Excursion, device: Device
) -> tuple[Tokens, dict[str, object]]:
    """Room for what comes, and the same for the native module."""
    data, scales = x if isinstance(x, tuple) else (x, None)
    recv = trip.empty(data.dtype, rows, data.shape[1])
    side: dict[str, object] = {"rows": device.lend(recv), "hidden": data.shape[1]}
    if scales is None:
        return recv, side
    columns = scales.shape[1]
    shape = (columns, align(rows, 4)) if column_major else (rows, columns)
    memory = trip.empty(scales.dtype, *shape)
    side["scales"] = device.lend(memory), columns, column_major
    return (recv, memory.t()[:rows] if column_major else memory), side
