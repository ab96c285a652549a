"""The handle that a dispatch returns."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from ._events import EventHandle
from ._layout import COUNTS, ENDS, KEPT_IDS, OFFSETS, RANK_OFFSETS, SOURCES, Layout
from ._slabs import Slabs


@dataclass(eq=False)
class EPHandle:
    """A dispatch's routing, for `combine` and for a dispatch that repeats it.

    Without a CPU sync, the two numbers of tokens are bounds and the list is empty. Its tensors
    describe the routing: to assign one does not change where tokens go.
    """

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    """Each local expert's tokens, rounded up to the alignment."""

    _slabs: Slabs = field(repr=False)
    _routing: tuple[int, int, int, int | None, bool] = field(repr=False)
    _layout: Layout = field(repr=False)
    _state: torch.Tensor = field(repr=False)
    """The library's handle, and from `_first_table` on the tables."""
    _first_table: int = field(repr=False)
    _id_type: torch.dtype = field(repr=False)
    _ids: torch.Tensor | None = field(repr=False)
    """The caller's top-k ids, unless the tables have a copy."""
    _placement: torch.Tensor | None = field(repr=False)
    _event: EventHandle | None = field(repr=False)
    _assigned_metadata: torch.Tensor | None = field(default=None, repr=False)

    # DeepEP fills these for its forwarding between hosts, and for its sort of the received rows.
    token_metadata_at_forward: torch.Tensor | None = field(default=None, repr=False)
    channel_linked_list: torch.Tensor | None = field(default=None, repr=False)
    cached_recv_src_metadata_before_sort: torch.Tensor | None = field(default=None, repr=False)

    def deterministic_sort(self, *_: object, **__: object) -> None:
        """Does nothing, since the rows arrive in the order to which DeepEP sorts them."""

    def _table(self, which: int, size: int | None = None) -> torch.Tensor:
        start = self._first_table + self._layout.table_starts[which]
        size = self._layout.table_sizes[which] if size is None else size
        return self._state[start : start + size]

    @cached_property
    def topk_idx(self) -> torch.Tensor:
        """This rank's top-k ids: a copy, unless the dispatch had `do_handle_copy=False`."""
        if self._ids is not None:
            return self._ids
        tokens, _, top_k, _, _ = self._routing
        return self._table(KEPT_IDS).view(self._id_type)[: tokens * top_k].view(tokens, top_k)

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """For each rank, the tokens from it and from those before it."""
        return self._table(RANK_OFFSETS)[1:]

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        """The running sum of the aligned counts. Expanded: an expert's first row plus its count."""
        return self._table(ENDS) if self.do_expand else self._table(OFFSETS)[1:]

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        return self._table(COUNTS)

    @cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """For a token's first choice on each rank, the token's slot there. All else is -1.

        This rank's slots begin at its number times `num_max_tokens_per_rank`.
        """
        if self._event is not None:
            self._event.current_stream_wait()
        buffer, ids = self._slabs.buffer, self.topk_idx.long()
        if self._placement is not None:
            ids = torch.where(ids < 0, -1, self._placement[ids.clamp(min=0)])
        ranks = torch.arange(buffer.num_ranks, device=ids.device)
        is_there = (ids // self._layout.local_experts)[:, :, None] == ranks
        is_first = is_there & (is_there.cumsum(1) == 1)
        slots = is_there.any(1).cumsum(0) + buffer.rank * self.num_max_tokens_per_rank
        return (is_first * slots[:, None]).sum(2).int() - 1

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        """A row for each received token, worked out on the current stream.

        Column 0 is its source rank times `num_max_tokens_per_rank`, plus its number there. From
        column 2 it has the expanded row of each of its choices. All else is -1.
        """
        if self._assigned_metadata is not None:
            return self._assigned_metadata
        if self._event is not None:
            self._event.current_stream_wait()
        tokens, top_k = self.num_recv_tokens, self.topk_idx.shape[1]
        sources = self._table(SOURCES, self.num_expanded_tokens if self.do_expand else tokens)
        table = sources.new_full((tokens, 2 + top_k), -1)
        is_received = torch.arange(tokens, device=table.device)
        is_received = is_received < self.psum_num_recv_tokens_per_scaleup_rank[-1]
        if self.do_expand and tokens:
            start = self._slabs.buffer._native.moe_handle_rows(self._routing)
            rows = self._state[start : start + tokens * top_k].view(tokens, top_k)
            table[:, 2:] = torch.where(is_received[:, None], rows.clamp(min=-1), -1)
            sources = sources[table[:, 2:].amax(1).clamp(min=0)]
        ranks, numbers = sources // self._slabs.max_tokens, sources % self._slabs.max_tokens
        table[:, 0] = torch.where(is_received, ranks * self.num_max_tokens_per_rank + numbers, -1)
        return table

    @recv_src_metadata.setter
    def recv_src_metadata(self, table: torch.Tensor) -> None:
        self._assigned_metadata = table
