"""Dispatch and combine, with DeepEP's arguments and results."""

import torch

from .._device import FLOATS, INTEGERS
from .._refusals import collective
from ..errors import InvalidArgumentError
from . import _dispatch, _slabs
from ._arguments import F32, FP8, I32, require
from ._dispatch import Tokens
from ._events import EventHandle, EventOverlap
from ._handle import EPHandle
from ._layout import SOURCES, layout_of
from ._recovery import Recovery
from ._slabs import align


class ElasticBuffer(Recovery):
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

        `x` is bf16, f16 or f32, or a pair of fp8 and its scales, which may have any strides. It
        returns the received tokens, their local expert ids (None if expanded), their weights, the
        handle and the event. Rows are ordered by source rank and token. `num_qps` means nothing
        here.

        A token whose expert is on a lost rank fails the call. `placement` moves experts: it has an
        int32 physical expert for each, or -1 to drop it. With `absent`, an int32 tensor of one
        element, the call goes on without lost experts, and stores there how many of this rank's
        tokens lost one.
        """
        self._first()
        device, stats = self._device, cumulative_local_expert_recv_stats
        borrow, (data, scales) = device.borrow, x if isinstance(x, tuple) else (x, None)
        rows = borrow(data, FLOATS if scales is None else FP8, "x", (None, None))
        tokens, hidden = data.shape
        if handle is not None:
            require(topk_idx is None and not do_cpu_sync, "a handle takes no topk_idx or CPU sync")
            require(placement is None, "a handle keeps its routing, and takes no placement")
            self._check_handle(handle, data)
            given = num_experts, num_max_tokens_per_rank, expert_alignment
            num_experts, bound, alignment = _dispatch.settings_of(handle, given, do_expand)
            (routed, _, top_k, _, _), ids, id_type = handle._routing, None, handle._id_type
            if tokens != routed:
                raise InvalidArgumentError(f"x has {tokens} tokens, but the handle has {routed}")
        elif topk_idx is not None:
            ids = borrow(topk_idx, INTEGERS, "topk_idx", (tokens, None))
            top_k, id_type = topk_idx.shape[1], topk_idx.dtype
            bound = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            alignment = 1 if expert_alignment is None else expert_alignment
        else:
            raise InvalidArgumentError("give topk_idx or a handle")
        layout = layout_of(self.num_ranks, num_experts or 0, top_k, bound, alignment)
        waits = handle is None and (do_cpu_sync is None or do_cpu_sync)
        if tokens > bound:
            raise InvalidArgumentError(
                f"x has {tokens} tokens, but num_max_tokens_per_rank is {bound}"
            )
        if hidden == 0 or num_sms < 0:
            raise InvalidArgumentError(f"x has rows of {hidden}, and num_sms is {num_sms}")
        if do_zero_padding and not do_expand:
            raise InvalidArgumentError("do_zero_padding needs do_expand")
        if waits and device.is_capturing():
            raise InvalidArgumentError("a graph needs do_cpu_sync=False")
        sent_scales = weights = places = raw_absent = load = None
        if topk_weights is not None:
            weights = borrow(topk_weights, F32, "topk_weights", (tokens, top_k))
        if placement is not None:
            places = borrow(placement, I32, "placement", (layout.num_experts,))
        if absent is not None:
            raw_absent = borrow(absent, I32, "absent")
            require(absent.numel() == 1, "absent must have one element")
        if stats is not None:
            load = borrow(stats, INTEGERS, "the stats", (layout.local_experts,))

        if handle is None:
            slabs = self._slabs_for(
                bound, _slabs.combined_row_bytes(hidden, data.dtype, self._exact_sums)
            )
            grouping = alignment if do_expand else None
            routing = tokens, layout.num_experts, top_k, grouping, self._exact_sums and do_expand
        else:
            slabs, routing = handle._slabs, handle._routing
        native, is_held = slabs.buffer._native, previous_event_before_epilogue is not None
        stream = self._streams.begin(
            async_with_compute_stream or is_held, previous_event, allocate_on_comm_stream
        )
        stream.use(data, scales, topk_idx, topk_weights, stats, placement, absent)
        if scales is not None:
            scales, sent_scales = _dispatch.borrow_scales(device, stream, scales, tokens)
        sent = rows, ids, sent_scales, weights, places
        (arrivals, expanded), per_expert, tables = layout.worst_case, [], None
        if handle is None:
            # The tables share the handle's tensor, since an allocation takes as long as a launch.
            words, max_rows = native.moe_sizes(routing)
            first, starts = align(words, 4), layout.table_starts
            sources = max_rows if waits else expanded if do_expand else arrivals
            state, raw_state = stream.empty(torch.int32, first + starts[SOURCES] + sources)
            tables = first, starts, bool(do_handle_copy), None if do_expand else alignment
        else:
            stream.use(handle._state)
            raw_state = borrow(handle._state, I32, "the handle")
            arrivals, expanded = handle.num_recv_tokens, handle.num_expanded_tokens
        options, is_split = (stream.handle, num_sms or None, None, False, False), waits or is_held
        if is_split:
            native.dispatch(routing, raw_state, tables, (sent, None), options)
        if waits:
            arrivals, counts = native.dispatch_counts(routing, raw_state, options)
            per_expert = [align(count, alignment) for count in counts]
            expanded = sum(per_expert)

        shape = (expanded,) if do_expand else (arrivals, top_k)
        recv_x: Tokens
        recv_x, rows = stream.empty(data.dtype, shape[0], hidden)
        recv_ids = recv_weights = raw_scales = ids = None
        if scales is not None:
            recv_scales, raw_scales = _dispatch.empty_scales(
                stream, scales, shape[0], use_tma_aligned_col_major_sf
            )
            recv_x = recv_x, recv_scales
        if not do_expand:
            recv_ids, ids = stream.empty(id_type, *shape)
        if topk_weights is not None:
            recv_weights, weights = stream.empty(torch.float32, *shape)
        received = rows, ids, raw_scales, weights, load, raw_absent, bool(do_zero_padding)
        if is_held:
            stream.wait(previous_event_before_epilogue)
        native.dispatch(routing, raw_state, tables, (None if is_split else sent, received), options)
        event = stream.end(async_with_compute_stream)
        if handle is None:
            handle = EPHandle(
                do_expand,
                layout.num_experts,
                alignment,
                bound,
                num_sms or self.get_theoretical_num_sms(layout.num_experts, top_k),
                arrivals,
                expanded,
                per_expert,
                slabs,
                routing,
                layout,
                state,
                first,
                id_type,
                None if do_handle_copy else topk_idx,
                placement,
                event.event,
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
        borrow = self._device.borrow
        rows, weights = borrow(x, FLOATS, "x", (None, None)), None
        count, hidden = x.shape
        self._check_handle(handle, x)
        tokens, _, top_k, _, _ = routing = handle._routing
        if topk_weights is not None:
            shape = (count,) if handle.do_expand else (count, top_k)
            weights = borrow(topk_weights, F32, "topk_weights", shape)
        biases, raw_biases = [], []
        for one in bias if isinstance(bias, tuple) else (bias,):
            if one is not None:
                biases.append(one)
                raw_biases.append(borrow(one, FLOATS, "a bias", (tokens, hidden)))
        if len(biases) > 2 or num_sms < 0:
            raise InvalidArgumentError(f"{len(biases)} biases, on {num_sms} SMs")
        sent, state = (rows, weights), borrow(handle._state, I32, "the handle")

        native, is_held = handle._slabs.buffer._native, previous_event_before_epilogue is not None
        stream = self._streams.begin(
            async_with_compute_stream or is_held, previous_event, allocate_on_comm_stream
        )
        stream.use(x, topk_weights, handle._state, *biases)
        (sums, rows), carried = stream.empty(x.dtype, tokens, hidden), None
        if topk_weights is not None:
            carried, weights = stream.empty(torch.float32, tokens, top_k)
        received = rows, weights, raw_biases
        options = stream.handle, num_sms or handle.num_sms, None, False, False
        if is_held:
            native.combine(routing, state, (sent, None), options)
            stream.wait(previous_event_before_epilogue)
        native.combine(routing, state, (None if is_held else sent, received), options)
        return sums, carried, stream.end(async_with_compute_stream)

    def _check_handle(self, handle: EPHandle, rows: torch.Tensor) -> None:
        self._first()
        if not isinstance(handle, EPHandle) or handle._slabs not in self._slabs:
            raise InvalidArgumentError("the handle is not from this buffer's dispatch")
        needed = _slabs.combined_row_bytes(rows.shape[1], rows.dtype, self._exact_sums)
        room = handle._slabs.max_row_bytes
        if not 0 < needed <= room:
            raise InvalidArgumentError(
                f"rows of {needed} bytes, where the handle has room for {room}"
            )
