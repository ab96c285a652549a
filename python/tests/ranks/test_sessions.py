"""`GatherArea`, and DeepEP's sessions on top of it."""

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import deep_ep, errors

SHAPES = (3, 5), (1,), (100, 33)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_gathers_are_in_flight_together(device, gather, transport):
    with eb.Buffer(None, device, heap_bytes=1 << 20, transport=transport, timeout=30) as buffer:
        area = eb.GatherArea(buffer, buffer.empty(1 << 20, torch.uint8))
        for _ in range(3):
            area.begin_session()
            ours = [torch.randn(shape) for shape in SHAPES]
            begun = [area.all_gather(tensor.to(device)) for tensor in ours]
            for tensor, (result, wait) in zip(ours, begun, strict=True):
                wait()
                assert torch.equal(result.cpu(), torch.stack(gather(tensor)))
        area.begin_session()
        buffer.synchronize()
        dist.barrier()  # a refusal would fail a slower rank's last call too
        with pytest.raises(errors.InvalidArgumentError, match="session has ended"):
            wait()
        dist.barrier()
        buffer.recover()


@pytest.fixture
def agrs(device):
    group, cls = dist.group.WORLD, deep_ep.ElasticBuffer
    session = cls.get_agrs_num_max_session_bytes(group, SHAPES, torch.bfloat16)
    size = cls.get_agrs_buffer_size_hint(group, session)
    buffer = cls(group, size, num_gpu_timeout_secs=30, device=device, recoverable=True)
    buffer.agrs_set_config(session, len(SHAPES))
    dist.barrier()
    yield buffer
    dist.barrier()
    buffer.destroy()


def test_deep_eps_session_gathers_in_place_or_from_a_copy(agrs, device, rank, n):
    for in_place in False, True:
        with agrs.agrs_new_session():
            if in_place:
                ours = agrs.agrs_get_inplace_tensor(SHAPES, torch.bfloat16)
            else:
                ours = [torch.empty(shape, device=device).bfloat16() for shape in SHAPES]
            first, wait_for_first = agrs.all_gather(ours[0].fill_(rank))
            *rest, wait = agrs.all_gather([tensor.fill_(rank) for tensor in ours[1:]])
            wait_for_first()
            wait()
            for result, tensor in zip([first, *rest], ours, strict=True):
                assert result.shape == (n, *tensor.shape)
                assert all(result[peer].eq(peer).all() for peer in range(n))
                assert (result[rank].data_ptr() == tensor.data_ptr()) == in_place


def test_deep_eps_session_must_be_open_and_large_enough(agrs, device, n):
    x = torch.ones(1 << 20, device=device)
    with pytest.raises(errors.InvalidArgumentError, match="no session"):
        agrs.all_gather(x[:1])
    dist.barrier()
    agrs.recover()
    with pytest.raises(errors.Error, match="a session needs"), agrs.agrs_new_session():
        agrs.all_gather(x)
    dist.barrier()
    agrs.recover()
    with agrs.agrs_new_session():
        result, wait = agrs.all_gather(x[:1])
        wait()
        assert result.tolist() == [[1]] * n


def test_a_session_is_captured(agrs, gpu, rank, n):
    x, graph = torch.zeros(SHAPES[2], dtype=torch.bfloat16, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), agrs.agrs_new_session():
        result, wait = agrs.all_gather(x)
        wait()
        total = result.sum(0)
    for step in range(3):
        x.fill_(step)
        graph.replay()
        assert total.eq(step * n).all()


def test_deep_eps_gathered_rows_can_be_dispatched(device, rank, n):
    """They are symmetric only in the sessions' buffer, and plain in the one that dispatches."""
    ep = deep_ep.ElasticBuffer(dist.group.WORLD, 8 << 20, 0, 8, 64, device=device, recoverable=True)
    ep.agrs_set_config(4096, 1)
    with ep.agrs_new_session():
        rows, wait = ep.all_gather(torch.full((64,), rank, dtype=torch.bfloat16, device=device))
        wait()
        ids = torch.arange(n, device=device).view(n, 1)
        came, _, _, handle, _ = ep.dispatch(rows, ids, num_experts=n)
        assert came.shape == (n, 64) and came.eq(rank).all()
        assert ep.combine(rows, handle)[0].eq(rank).all()
    ep.destroy()
