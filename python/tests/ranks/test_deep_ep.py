import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import elastic_buffer.deep_ep as deep_ep
from elastic_buffer import errors

HIDDEN, TOP_K, LOCAL, MOST = 256, 3, 4, 24


def build(device, **settings):
    return deep_ep.ElasticBuffer(
        dist.group.WORLD, num_gpu_timeout_secs=30, device=device, **settings
    )


@pytest.fixture(scope="module")
def ep(device):
    buffer = build(device, num_max_tokens_per_rank=2 * MOST, hidden=HIDDEN, explicitly_destroy=True)
    yield buffer
    buffer.destroy()


def batch(tokens, n, hidden=HIDDEN):
    """Small integers, so that every sum is exact."""
    ids = torch.rand(tokens, n * LOCAL).topk(TOP_K).indices
    return SimpleNamespace(
        x=torch.randint(-8, 8, (tokens, hidden)).bfloat16(),
        scales=torch.randn(tokens, hidden // 128),
        ids=ids.masked_fill(torch.rand(tokens, TOP_K) < 0.2, -1),
        weights=torch.rand(tokens, TOP_K),
    )


def arrivals(batches, rank):
    """What comes to a rank, a row a token."""
    joined = {name: torch.cat([vars(each)[name] for each in batches]) for name in vars(batches[0])}
    joined["source"] = torch.cat([i * MOST + torch.arange(len(b.x)) for i, b in enumerate(batches)])
    here = joined["ids"] // LOCAL == rank
    joined["ids"] = torch.where(here, joined["ids"] % LOCAL, -1)
    joined["weights"] = joined["weights"] * here
    return SimpleNamespace(**{name: value[here.any(1)] for name, value in joined.items()})


def expansion(came, alignment):
    """Each choice's expanded row or -1, and each expert's count and aligned count."""
    counts = torch.tensor([(came.ids == expert).sum() for expert in range(LOCAL)])
    aligned = counts + -counts % alignment
    rows = torch.full_like(came.ids, -1)
    for expert in range(LOCAL):
        rows[came.ids == expert] = aligned[:expert].sum() + torch.arange(counts[expert])
    return rows, counts, aligned


def copies(ours, n, expand):
    """How many rows each token has in the whole job."""
    ranks = [(ours.ids // LOCAL == rank).sum(1) for rank in range(n)]
    return sum(count if expand else count.clamp(max=1) for count in ranks)[:, None]


def same(ours, theirs):
    assert ours.shape == theirs.shape
    assert torch.equal(ours.cpu().double(), theirs.double())


@pytest.mark.parametrize(
    ("expand", "alignment", "sync", "payload"),
    list(itertools.product([False, True], [1, 8], [None, False], ["bf16", "fp8", "fp8-columns"])),
)
def test_dispatch_and_combine(ep, device, gather, rank, n, expand, alignment, sync, payload):
    ours = batch([MOST, 0, 5][rank % 3], n)
    came = arrivals(gather(ours), rank)
    rows, counts, aligned = expansion(came, alignment)
    x, columns = ours.x.to(device), payload == "fp8-columns"
    if payload != "bf16":
        scales = ours.scales.to(device)
        x = x.to(torch.float8_e4m3fn), scales.t().contiguous().t() if columns else scales
    stats = torch.ones(LOCAL, dtype=torch.int32, device=device)
    overlap = {"async_with_compute_stream": columns, "allocate_on_comm_stream": alignment > 1}
    layout = {
        "do_expand": expand,
        "do_zero_padding": expand,
        "use_tma_aligned_col_major_sf": columns,
    }
    ids, weights = ours.ids.to(device, copy=True), ours.weights.to(device)

    *first, handle, event = ep.dispatch(
        x, ids, weights, stats, n * LOCAL, MOST, alignment, do_cpu_sync=sync, **layout, **overlap
    )
    assert (event.event is not None) == columns
    with event:
        pass
    ids.fill_(0)
    *again, same_handle, _ = ep.dispatch(x, topk_weights=weights, handle=handle, **layout)
    assert same_handle is handle

    tokens, total = len(came.x), int(aligned.sum())
    token, choice = (rows >= 0).nonzero().t() if expand else (torch.arange(tokens), None)
    place = rows[token, choice] if expand else token
    for recv_x, recv_ids, recv_weights in first, again:
        data, scales = recv_x if payload != "bf16" else (recv_x, None)
        same(data.float()[place], came.x[token])
        if sync is None or not expand:
            assert len(data) == (n * MOST if sync is False else total if expand else tokens)
        if scales is not None:
            same(scales[place], came.scales[token])
            assert not columns or scales.stride() == (1, len(data) + -len(data) % 4)
        if expand:
            assert recv_ids is None
            same(recv_weights[place], came.weights[token, choice])
            assert data.float()[:total].abs().sum() == came.x[token].float().abs().sum()
        else:
            assert recv_ids.dtype == deep_ep.topk_idx_t and recv_ids[tokens:].eq(-1).all()
            same(recv_ids[:tokens], came.ids)
            same(recv_weights[:tokens], came.weights)

    same(handle.topk_idx, ours.ids)
    same(stats, 1 + counts)
    assert handle.num_recv_tokens_per_expert_list == ([] if sync is False else aligned.tolist())
    same(handle.num_unaligned_recv_tokens_per_expert, counts)
    same(handle.psum_num_recv_tokens_per_expert, aligned.cumsum(0) + expand * (counts - aligned))
    per_rank = torch.bincount(came.source // MOST, minlength=n)
    same(handle.psum_num_recv_tokens_per_scaleup_rank, per_rank.cumsum(0))
    same(handle.recv_src_metadata[:tokens, 0], came.source)
    same(handle.recv_src_metadata[:tokens, 2:], rows if expand else torch.full_like(rows, -1))
    assert handle.recv_src_metadata[tokens:].eq(-1).all()

    results, bias = data.bfloat16(), (ours.x.to(device), torch.ones_like(ours.x, device=device))
    sums, carried, event = ep.combine(
        results, handle, recv_weights, bias, previous_event=ep.capture(), **overlap
    )
    with event(release_handle=True):
        pass
    assert event.event is None
    same(sums, ours.x * (copies(ours, n, expand) + 1) + 1)
    same(carried, ours.weights * (ours.ids >= 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("keeps_copy", [False, True])
def test_a_handle_has_the_ids_or_a_copy_of_them(ep, device, gather, rank, n, dtype, keeps_copy):
    ours = batch([MOST, 0, 5][rank % 3], n)
    x, ids = ours.x.to(device), ours.ids.to(device, dtype)
    *_, handle, _ = ep.dispatch(x, ids, None, None, n * LOCAL, MOST, do_handle_copy=keeps_copy)
    recv_ids = ep.dispatch(x, handle=handle)[1]
    assert (handle.topk_idx is not ids) == keeps_copy
    assert handle.topk_idx.dtype == recv_ids.dtype == dtype
    same(handle.topk_idx, ours.ids)
    same(recv_ids, arrivals(gather(ours), rank).ids)


def round_trip(buffer, ours, device, n, bound=MOST, **options):
    recv_x, _, weights, handle, _ = buffer.dispatch(
        ours.x.to(device), ours.ids.to(device), None, None, n * LOCAL, bound, **options
    )
    sums, carried, _ = buffer.combine(recv_x, handle)
    assert weights is None and carried is None
    same(sums, ours.x * copies(ours, n, options.get("do_expand")))


def test_from_bytes_alone_it_takes_any_shape_that_fits(device, n):
    hint = deep_ep.ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, MOST, 2 * HIDDEN)
    buffer = build(device, num_bytes=hint, recoverable=True)
    for tokens, hidden, count in (3, HIDDEN, 2), (MOST, 128, 2), (MOST, 2 * HIDDEN, 3):
        round_trip(buffer, batch(tokens, n, hidden), device, n, tokens)
        assert len(buffer.buffers) == count
    dist.barrier()
    with pytest.raises(errors.OutOfMemoryError, match=f"num_bytes is {hint}"):
        round_trip(buffer, batch(1, n), device, n, 100_000)
    buffer.destroy()
    with pytest.raises(errors.InvalidArgumentError, match="destroyed"):
        buffer.barrier()
    with pytest.raises(errors.InvalidArgumentError, match="destroyed"):
        round_trip(buffer, batch(1, n), device, n)


def test_without_multiple_reduction_a_sum_is_rounded_once(device, rank, n):
    buffer = build(device, num_max_tokens_per_rank=1, hidden=8, allow_multiple_reduction=False)
    x, ids = torch.zeros(1, 8).bfloat16(), torch.tensor([[0, 1, LOCAL]])
    recv_x, _, _, handle, _ = buffer.dispatch(
        x.to(device), ids.to(device), num_experts=n * LOCAL, do_expand=True
    )
    recv_x.fill_(1)
    recv_x[:n].fill_(256 if rank == 0 else 1)  # 257 is no bf16, and 258 is one
    assert buffer.combine(recv_x, handle)[0].eq(258).all()


def test_an_argument_refused_on_one_rank_fails_on_all_until_recover(device, rank, n):
    ep = build(device, num_max_tokens_per_rank=MOST, hidden=HIDDEN, recoverable=True)
    (part,), ours = ep.buffers, batch(4, n)
    x, ids, good = ours.x.to(device), ours.ids.to(device), {"num_experts": n * LOCAL}
    slots = torch.arange(n * LOCAL, dtype=torch.int32, device=device)
    fp8, invalid = x.to(torch.float8_e4m3fn), errors.InvalidArgumentError
    refused = [
        (lambda: ep.dispatch(x.double(), ids, **good), errors.DTypeError),
        (lambda: ep.dispatch(x, ids.float(), **good), errors.DTypeError),
        (lambda: ep.dispatch(x.to("meta"), ids, **good), errors.DeviceError),
        (lambda: ep.dispatch(x[:, ::2], ids, **good), errors.NotContiguousError),
        (lambda: ep.dispatch(x, ids[1:], **good), invalid),
        (lambda: ep.dispatch(x[0], ids, **good), invalid),
        (lambda: ep.dispatch((fp8, x[:, 0].float()), ids, **good), invalid),
        (lambda: ep.dispatch((fp8, x[:, :0].float()), ids, **good), invalid),
        (lambda: ep.dispatch(x, ids, None, slots[0], num_experts=n), invalid),
        (lambda: ep.dispatch(x, ids), invalid),
        (lambda: ep.dispatch(x, ids, num_max_tokens_per_rank=3, **good), invalid),
        (lambda: ep.dispatch(x, ids, expert_alignment=0, **good), invalid),
        (lambda: ep.dispatch(x, ids, num_sms=-1, **good), invalid),
        (lambda: ep.dispatch(x, ids, do_zero_padding=True, **good), invalid),
        (lambda: ep.dispatch(x, ids, num_experts=1 << 20), invalid),
        (lambda: ep.dispatch(x, ids, previous_event="no event", **good), AttributeError),
        (lambda: ep.dispatch(x, ids, placement=slots[1:], **good), invalid),
        (lambda: ep.dispatch(x, ids, placement=slots.long(), **good), errors.DTypeError),
        (lambda: ep.dispatch(x, ids, absent=slots[:2], **good), invalid),
        (lambda: ep.dispatch(x, ids, handle=handle), invalid),
        (lambda: ep.dispatch(x[1:], handle=handle), invalid),
        (lambda: ep.dispatch(x, handle=handle, placement=slots), invalid),
        (lambda: ep.dispatch(x, handle=handle, do_cpu_sync=True), invalid),
        (lambda: ep.dispatch(x, handle=handle, expert_alignment=2), invalid),
        (lambda: ep.dispatch(x, handle=handle, do_expand=True), errors.UnsupportedError),
        (lambda: ep.combine(recv_x.double(), handle), errors.DTypeError),
        (lambda: ep.combine(recv_x, handle, bias=x[1:]), invalid),
        (lambda: ep.combine(recv_x, None), invalid),
        (lambda: ep.pp_set_config(1 << 30, 1), errors.OutOfMemoryError),
    ]
    for call, error in refused:
        recv_x, _, _, handle, _ = ep.dispatch(x, ids, **good)
        part.synchronize()
        dist.barrier()
        with pytest.raises(error if rank == 1 else invalid) as caught:
            call() if rank == 1 else ep.combine(recv_x, handle)
            part.synchronize()
        assert rank == 1 or caught.value.rank == 1
        part.recover()
    round_trip(ep, ours, device, n)


def test_a_refusal_ends_the_wait_of_ranks_that_are_about_to_allocate(device, rank, n):
    ep, ours = build(device, num_bytes=1 << 22, recoverable=True), batch(4, n)
    with pytest.raises(errors.InvalidArgumentError, match="expert_alignment"):
        round_trip(ep, ours, device, n, expert_alignment=0 if rank == 1 else 1)
    ep.buffers[0].recover()
    round_trip(ep, ours, device, n)


def test_a_refused_local_call_or_set_up_changes_nothing(ep, device, rank, n):
    ours = batch(4, n)
    x, ids = ours.x.to(device), ours.ids.to(device)
    recv_x, _, _, handle, event = ep.dispatch(x, ids, num_experts=n * LOCAL)
    for call in lambda: ep.pp_send(x, 0), event.current_stream_wait, lambda: build(device):
        with pytest.raises(errors.InvalidArgumentError):
            call()
    with pytest.raises(errors.InvalidArgumentError, match="num_cpu_bytes"):
        build(device, num_bytes=1 << 22, num_cpu_bytes=(rank == 1) << 23)
    same(ep.combine(recv_x, handle)[0], ours.x * copies(ours, n, False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tokens_can_be_f16_or_f32(device, gather, rank, n, dtype):
    ep = build(device, num_max_tokens_per_rank=MOST, hidden=HIDDEN, dtype=dtype)
    ours = batch(MOST, n)
    ours.x = ours.x.to(dtype) + 2**-6  # bf16 cannot hold these
    x = ours.x.to(device)
    recv_x, _, _, handle, _ = ep.dispatch(x, ours.ids.to(device), num_experts=n * LOCAL)
    sums, _, _ = ep.combine(recv_x, handle, bias=x)
    assert recv_x.dtype == sums.dtype == dtype
    same(recv_x, arrivals(gather(ours), rank).x)
    same(sums, ours.x * (copies(ours, n, False) + 1))
    ep.destroy()


@pytest.mark.parametrize("tokens", [0, 1, 5])
@pytest.mark.parametrize("is_async", [False, True])
def test_scales_can_have_any_strides(ep, device, gather, rank, n, tokens, is_async):
    ours = batch(tokens, n)
    x, ids = ours.x.to(device).to(torch.float8_e4m3fn), ours.ids.to(device)
    wide = torch.randn(2 * tokens, 5).to(device)
    for scales in wide[:tokens, :2], wide[::2, 1::2], wide[:tokens, :1].expand(-1, 2):
        ours.scales = scales.cpu()
        (_, got), *_, event = ep.dispatch(
            (x, scales), ids, num_experts=n * LOCAL, async_with_compute_stream=is_async
        )
        with event:
            pass
        same(got, arrivals(gather(ours), rank).scales)


def test_a_handle_has_the_slots_of_the_tokens_and_takes_assignments(ep, device, rank, n):
    ids = torch.tensor([[0, 1, LOCAL], [-1, -1, -1], [LOCAL, 2, -1]], device=device)
    x = torch.ones(3, HIDDEN, dtype=torch.bfloat16, device=device)
    rows, _, _, handle, event = ep.dispatch(
        x, ids, num_experts=n * LOCAL, async_with_compute_stream=True
    )
    calls = []
    event.register_hook_after_wait(lambda: calls.append(1))
    event.current_stream_wait()
    event.current_stream_wait()
    assert calls == [1]
    first = rank * ep.num_max_tokens_per_rank
    slots = [[first, -1, first], [-1, -1, -1], [first + 1, first + 1, -1]]
    assert handle.dst_buffer_slot_idx.tolist() == slots
    for name in "recv_src_metadata", "topk_idx", "dst_buffer_slot_idx", "channel_linked_list":
        setattr(handle, name, ids)
        assert getattr(handle, name) is ids
    assert ep.combine(rows, handle)[0][:, 0].tolist() == [2, 0, 2]


def test_the_names_of_v1_exist_and_say_to_use_v2(n):
    for call in deep_ep.Buffer, deep_ep.Buffer.get_dispatch_config:
        with pytest.raises(errors.UnsupportedError, match="V2's ElasticBuffer"):
            call(dist.group.WORLD)
    assert deep_ep.Config(24).num_sms == 24
    assert deep_ep.utils.EventOverlap is deep_ep.EventOverlap
    assert deep_ep.get_physical_domain_size(dist.group.WORLD) == (1, n)
    assert deep_ep.get_logical_domain_size(dist.group.WORLD) == (1, n)


def test_a_placement_moves_and_drops_experts(ep, device, gather, rank, n):
    ours, slots = batch(MOST, n), torch.arange(n * LOCAL, dtype=torch.int32).flip(0)
    slots[0] = -1
    absent = torch.tensor([7], dtype=torch.int32, device=device)
    recv_x, recv_ids, _, handle, _ = ep.dispatch(
        ours.x.to(device),
        ours.ids.to(device),
        num_experts=n * LOCAL,
        placement=slots.to(device),
        absent=absent,
    )
    ours.ids = torch.where(ours.ids < 0, -1, slots[ours.ids].long())
    came = arrivals(gather(ours), rank)
    same(recv_x, came.x)
    same(recv_ids, came.ids)
    same(ep.combine(recv_x, handle)[0], ours.x * copies(ours, n, False))
    assert absent.item() == 0


@pytest.mark.parametrize("sync", [None, False])
@pytest.mark.parametrize("expand", [False, True])
def test_the_deterministic_fill_of_a_new_tensor_precedes_its_rows(
    ep, gpu, n, monkeypatch, expand, sync
):
    empty = torch.empty

    def empty_with_a_late_fill(*args, **kwargs):
        torch.cuda._sleep(20_000_000)
        return empty(*args, **kwargs)

    torch.use_deterministic_algorithms(True)
    try:
        assert empty(4, device=gpu).isnan().all()
        monkeypatch.setattr(torch, "empty", empty_with_a_late_fill)
        for _ in range(2):  # the first may wait for the GPU, to load kernels or to allocate
            round_trip(ep, batch(MOST, n), gpu, n, do_expand=expand, do_cpu_sync=sync)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_cpu_sync_is_refused_in_a_graph(gpu, n):
    ep = build(gpu, num_max_tokens_per_rank=MOST, hidden=HIDDEN, recoverable=True)
    ours, graph = batch(4, n), torch.cuda.CUDAGraph()
    x, ids = ours.x.to(gpu), ours.ids.to(gpu)
    dist.barrier()
    with torch.cuda.graph(graph), pytest.raises(errors.InvalidArgumentError, match="do_cpu_sync"):
        ep.dispatch(x + 1, ids, num_experts=n * LOCAL)
    ep.buffers[0].recover()
    round_trip(ep, ours, gpu, n)


def test_a_bad_expert_fails_on_all_ranks(device, rank, n):
    buffer = build(device, num_max_tokens_per_rank=MOST, hidden=HIDDEN, recoverable=True)
    ours = batch(4, n)
    ours.ids[2, 0] = n * LOCAL if rank == 1 else -1
    with pytest.raises(errors.InvalidArgumentError, match="rank 1: token 2"):
        round_trip(buffer, ours, device, n)


def test_the_pipeline_and_the_barrier(device, gather, rank, n):
    hint = deep_ep.ElasticBuffer.get_pp_buffer_size_hint(1 << 20, 4)
    buffer = build(device, num_bytes=hint, recoverable=True)
    assert (buffer.rank_idx, buffer.get_logical_domain_size()) == (rank, (1, n))
    assert buffer.get_physical_domain_size() == (1, n)
    for size, window in (1 << 10, 2), (1 << 20, 4), (1 << 21, 1):
        buffer.pp_set_config(size, window)
        x = torch.randn(window, size // 4)
        got = torch.empty_like(x, device=device)
        for step in 1, -1:
            for row in x.to(device):
                buffer.pp_send(row, (rank + step) % n)
            buffer.barrier(use_comm_stream=step > 0, with_cpu_sync=window > 1)
            for row in got:
                buffer.pp_recv(row, (rank - step) % n, num_sms=1)
            same(got, gather(x)[(rank - step) % n])
    dist.barrier()
    with pytest.raises(errors.OutOfMemoryError):
        buffer.pp_set_config(1 << 20, 5)


def test_a_barrier_with_a_cpu_sync_reports_the_pipeline(device):
    buffer = build(device, num_bytes=1 << 22, recoverable=True)
    buffer.pp_set_config(1024, 1)
    torch.distributed.barrier()
    buffer.buffers[-1].abort()
    with pytest.raises(errors.AbortedError):
        buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


@pytest.mark.parametrize(("expand", "is_async"), [(False, False), (True, True)])
def test_a_decode_step_in_a_graph(ep, gpu, n, expand, is_async):
    x, ids, graph = batch(MOST, n).x.to(gpu), batch(MOST, n).ids.to(gpu), torch.cuda.CUDAGraph()
    options = {"num_experts": n * LOCAL, "async_with_compute_stream": is_async}
    with torch.cuda.graph(graph):
        recv_x, _, _, handle, event = ep.dispatch(
            x, ids, do_cpu_sync=False, do_expand=expand, expert_alignment=128, **options
        )
        with event:
            bias = x + 1
        sums, _, event = ep.combine(
            recv_x * 2, handle, None, bias, async_with_compute_stream=is_async
        )
        with event:
            pass
    for _ in range(4):
        ours = batch(MOST, n)
        x.copy_(ours.x)
        ids.copy_(ours.ids)
        graph.replay()
        same(sums, ours.x * (2 * copies(ours, n, expand) + 1) + 1)
        round_trip(ep, ours, gpu, n, do_expand=expand)
