"""The sizes of a dispatch's outputs, and the layout of its tables."""

import functools
import itertools

from ._arguments import require
from ._slabs import align

MAX_TOP_K = 32
# The tables of a dispatch, which follow the library's handle in one int32 tensor, in this order.
KEPT_IDS, COUNTS, OFFSETS, ENDS, RANK_OFFSETS, SOURCES = range(6)


class Layout:
    def __init__(
        self, num_ranks: int, num_experts: int, top_k: int, max_tokens: int, alignment: int
    ) -> None:
        require(1 <= top_k <= MAX_TOP_K, f"top-k is {top_k}, not 1 to {MAX_TOP_K}")
        require(num_experts > 0, "num_experts must be given, and at least 1")
        require(max_tokens > 0, "num_max_tokens_per_rank must be given, and at least 1")
        require(alignment > 0, "expert_alignment must be at least 1")
        self.num_experts = num_experts
        self.local_experts = local = -(-num_experts // num_ranks)
        tokens = num_ranks * max_tokens
        rows = tokens * min(top_k, local) + local * (alignment - 1)
        self.worst_case = tokens, align(rows, alignment)
        """The most tokens that a rank can receive, and the most rows that they can expand to."""
        self.table_sizes = 2 * max_tokens * top_k, local, local + 1, local, num_ranks + 1
        """The size of each table but the last, which has the source of each row."""
        self.table_starts = [0, *itertools.accumulate(align(n, 4) for n in self.table_sizes)]


layout_of = functools.lru_cache(maxsize=64, typed=True)(Layout)
