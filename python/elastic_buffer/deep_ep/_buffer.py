"""Dispatch and combine, with DeepEP's arguments and results."""

import torch

from .._refusals import collective
from ..errors import InvalidArgumentError
from . import _arguments, _dispatch, _slabs
from ._arguments import BF16, F32, FP8, I32, INTEGERS, require, shaped
from ._base import Base
from ._dispatch import Tokens
from ._events import EventHandle, EventOverlap
from ._handle import EPHandle
from ._layout import SOURCES, layout_of
from ._slabs import align


class ElasticBuffer(Base):
    """A rank's end of expert-parallel and pipeline communication, over any process group."""

    @collective
    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        placement: torch.Tensor | None = None,
        absent: torch.Tensor | None = None,
    ) -> tuple[Tokens, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Sends each token to the ranks of its experts.

        `x` is bf16, or a pair of fp8 and its scales. It returns the received tokens, their local
        expert ids (None if expanded), their weights, the handle and the event. Rows are ordered by
        source rank and token. `num_qps` means nothing here.

        A token whose expert is on a lost rank fails the call. `placement` moves experts: it has an
        int32 physical expert for each, or -1 to drop it. With `absent`, an int32 tensor of one
        element, the call goes on without lost experts, and stores there how many of this rank's
        tokens lost one.
        """
        self._first()
        device, stats = self._device, cumulative_local_expert_recv_stats
        data, scales = x if isinstance(x, tuple) else (x, None)
        rows = shaped(device, "x", data, BF16 if scales is None else FP8, None, None)
        tokens, hidden = data.shape
        if handle is not None:
            require(topk_idx is None and not do_cpu_sync, "a handle takes no topk_idx or CPU sync")
            self._check_handle(handle, hidden)
            given = num_experts, num_max_tokens_per_rank, expert_alignment
            kept = _dispatch.settings_of(handle, given, do_expand)
            topk_idx, (num_experts, num_max_tokens_per_rank, expert_alignment) = (
                handle.topk_idx,
                kept,
            )
        if topk_idx is None:
            raise InvalidArgumentError("give topk_idx or a handle")
        ids = shaped(device, "topk_idx", topk_idx, INTEGERS, tokens, None)
        top_k, bound = topk_idx.shape[1], num_max_tokens_per_rank or self.num_max_tokens_per_rank
        alignment = 1 if expert_alignment is None else expert_alignment
        layout = layout_of(self.num_ranks, num_experts or 0, top_k, bound, alignment)
        waits = handle is None and (do_cpu_sync is None or do_cpu_sync)
        require(tokens <= bound, f"x has {tokens} tokens, but num_max_tokens_per_rank is {bound}")
        require(hidden > 0 and num_sms >= 0, f"x has rows of {hidden}, and num_sms is {num_sms}")
        require(do_expand or not do_zero_padding, "do_zero_padding needs do_expand")
        require(not (waits and device.is_capturing()), "a graph needs do_cpu_sync=False")
        sent: dict[str, object] = {"rows": rows, "hidden": hidden, "ids": None if handle else ids}
        if scales is not None:
            sent["scales"] = _arguments.scales(device, scales, tokens)
        if topk_weights is not None:
            sent["weights"] = shaped(device, "topk_weights", topk_weights, F32, tokens, top_k)
        if placement is not None:
            require(handle is None, "a handle keeps its routing, and takes no placement")
            sent["placement"] = shaped(device, "placement", placement, I32, layout.num_experts)
        received: dict[str, object] = {"zero_padding": do_zero_padding}
        if absent is not None:
            received["absent"] = device.borrow(absent, I32, "absent")
            require(absent.numel() == 1, "absent must have one element")
        if stats is not None:
            received["load"] = shaped(device, "the stats", stats, INTEGERS, layout.local_experts)

        if handle is None:
            slabs = self._slabs_for(bound, _slabs.combined_row_bytes(hidden, self._exact_sums))
            grouping = alignment if do_expand else None
            routing = tokens, layout.num_experts, top_k, grouping, self._exact_sums and do_expand
        else:
            slabs, routing = handle._slabs, handle._routing
        native, borrow = slabs.buffer._native, device.borrow_new
        overlaps = async_with_compute_stream or previous_event_before_epilogue is not None
        stream = self._streams.begin(overlaps, previous_event, allocate_on_comm_stream)
        stream.use(data, scales, topk_idx, topk_weights, stats, placement, absent)
        if handle is None:
            state = stream.empty(torch.int32, native.moe_handle(routing)[0])
            if do_handle_copy:
                topk_idx = stream.empty(topk_idx.dtype, tokens, top_k)
                sent["kept_ids"] = borrow(topk_idx)
        else:
            stream.use(state := handle._state)
        options, raw_state = (stream.handle, num_sms or None, None, False), borrow(state)
        is_split = waits or previous_event_before_epilogue is not None
        if is_split:
            native.dispatch(routing, raw_state, (sent, None), options)

        (arrivals, expanded), per_expert = layout.worst_case, []
        if handle is not None:
            arrivals, expanded = handle.num_recv_tokens, handle.num_expanded_tokens
        elif waits:
            arrivals, counts = native.dispatch_counts(routing, raw_state, options)
            per_expert = [align(count, alignment) for count in counts]
            expanded = sum(per_expert)

        shape = [expanded] if do_expand else [arrivals, top_k]
        recv_x, operands = _dispatch.tokens_like(
            x, shape[0], use_tma_aligned_col_major_sf, stream, device
        )
        received |= operands
        recv_ids = recv_weights = None
        if not do_expand:
            received["ids"] = borrow(recv_ids := stream.empty(topk_idx.dtype, *shape))
        if topk_weights is not None:
            received["weights"] = borrow(recv_weights := stream.empty(torch.float32, *shape))
        if handle is None:
            tables = stream.empty(torch.int32, layout.table_starts[SOURCES] + shape[0])
            received["tables"] = (
                borrow(tables),
                layout.table_starts,
                None if do_expand else alignment,
            )
        stream.wait(previous_event_before_epilogue)
        native.dispatch(routing, raw_state, (None if is_split else sent, received), options)
        event = stream.end(async_with_compute_stream)
        if handle is not None:
            return recv_x, recv_ids, recv_weights, handle, event

        handle = EPHandle(
            do_expand=do_expand,
            num_experts=layout.num_experts,
            expert_alignment=alignment,
            num_max_tokens_per_rank=bound,
            num_sms=num_sms or self.get_theoretical_num_sms(layout.num_experts, top_k),
            topk_idx=topk_idx,
            num_recv_tokens=arrivals,
            num_expanded_tokens=expanded,
            num_recv_tokens_per_expert_list=per_expert,
            _slabs=slabs,
            _routing=routing,
            _state=state,
            _layout=layout,
            _tables=tables,
            _event=event.event,
        )
        return recv_x, recv_ids, recv_weights, handle, event

    @collective
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Tokens | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Sums each token's rows at its source, with up to two biases.

        `topk_weights` are not applied, but carried back. It returns the sums, those weights and the
        event. `num_qps` means nothing here.
        """
        device = self._device
        rows = shaped(device, "x", x, BF16, None, None)
        count, hidden = x.shape
        self._check_handle(handle, hidden)
        tokens, top_k = handle.topk_idx.shape
        sent: dict[str, object] = {"rows": rows, "hidden": hidden}
        if topk_weights is not None:
            labels = [count] if handle.do_expand else [count, top_k]
            sent["weights"] = shaped(device, "topk_weights", topk_weights, F32, *labels)
        biases = [one for one in (bias if isinstance(bias, tuple) else [bias]) if one is not None]
        require(len(biases) <= 2 and num_sms >= 0, f"{len(biases)} biases, on {num_sms} SMs")
        raw_biases = [shaped(device, "a bias", one, BF16, tokens, hidden) for one in biases]

        overlaps = async_with_compute_stream or previous_event_before_epilogue is not None
        stream = self._streams.begin(overlaps, previous_event, allocate_on_comm_stream)
        stream.use(x, topk_weights, handle._state, *biases)
        sums, carried, borrow = stream.empty(x.dtype, tokens, hidden), None, device.borrow_new
        received = {"rows": borrow(sums), "hidden": hidden, "biases": raw_biases}
        if topk_weights is not None:
            received["weights"] = borrow(carried := stream.empty(torch.float32, tokens, top_k))
        native, state = handle._slabs.buffer._native, borrow(handle._state)
        options = stream.handle, num_sms or handle.num_sms, None, False
        is_split = previous_event_before_epilogue is not None
        if is_split:
            native.combine(handle._routing, state, (sent, None), options)
            stream.wait(previous_event_before_epilogue)
        native.combine(handle._routing, state, (None if is_split else sent, received), options)
        return sums, carried, stream.end(async_with_compute_stream)

    def _check_handle(self, handle: EPHandle, hidden: int) -> None:
        self._first()
        require(
            isinstance(handle, EPHandle) and handle._slabs in self._slabs,
            "the handle is not from this buffer's dispatch",
        )
        needed, capacity = (
            _slabs.combined_row_bytes(hidden, self._exact_sums),
            handle._slabs.max_row_bytes,
        )
        require(
            0 < needed <= capacity,
            f"rows of {needed} bytes, where the handle has room for {capacity}",
        )
