"""`Buffer.fetch`, and DeepEP's Engram on top of it."""

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import deep_ep, errors

ENTRIES, HIDDEN = 50, 24


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("on_host", [False, True])
def test_rows_come_from_any_rank(device, gather, rank, n, transport, on_host):
    heaps = {"heap_bytes": 1 << 20, "host_heap_bytes": 1 << 20}
    with eb.Buffer(None, device, transport=transport, timeout=30, **heaps) as buffer:
        table = buffer.empty((ENTRIES, HIDDEN), torch.float16, on_host=on_host).normal_()
        whole = torch.cat(gather(table.cpu().clone()))
        buffer.barrier()
        indices = torch.randint(n * ENTRIES, (3 * rank, 2))
        assert torch.equal(buffer.fetch(table, indices.to(device)).cpu(), whole[indices])
        dist.barrier()
        with pytest.raises(eb.Error, match=str(n * ENTRIES + 7)):
            buffer.fetch(table, torch.tensor([0, n * ENTRIES + 7], device=device))
            buffer.synchronize()
        dist.barrier()


@pytest.fixture
def engram(device):
    hint = deep_ep.ElasticBuffer.get_engram_storage_size_hint(ENTRIES, HIDDEN, 8)
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD,
        sum(hint),
        hint[1],
        num_gpu_timeout_secs=30,
        device=device,
        recoverable=True,
    )
    yield buffer
    dist.barrier()
    buffer.destroy()


def test_engram_fetches_what_was_last_written(engram, device, gather, n):
    for entries in ENTRIES, ENTRIES, 7:
        storage = torch.randn(entries, HIDDEN).bfloat16()
        engram.engram_write(storage.to(device))
        whole, indices = torch.cat(gather(storage)), torch.randint(n * entries, (2, 5, 3)).int()
        waits = [engram.engram_fetch(some.to(device)) for some in indices]
        for wait, some in zip(waits, indices, strict=True):
            data, scales = wait()
            assert scales is None and torch.equal(data.cpu(), whole[some].flatten(1))


@pytest.mark.parametrize("by_columns", [False, True])
def test_engram_gives_the_scales_of_fp8(engram, device, gather, n, by_columns):
    storage = torch.randn(ENTRIES, HIDDEN).to(torch.float8_e4m3fn)
    sf = torch.arange(n * ENTRIES * 2.0).view(-1, 2)
    engram.engram_write(storage.to(device), sf.to(device))
    indices = torch.randint(n * ENTRIES, (5, 3)).int()
    data, scales = engram.engram_fetch(indices.to(device), 0, by_columns)()
    assert torch.equal(data.cpu().float(), torch.cat(gather(storage.float()))[indices].flatten(1))
    assert torch.equal(scales.cpu(), sf[indices].flatten(1))
    assert scales.stride() == ((1, 8) if by_columns else (6, 1))


def test_engram_refuses_what_it_cannot_hold_or_tell_apart(engram, device, rank):
    storage = torch.ones(4, 6, device=device)
    cases = [
        (lambda: engram.engram_fetch(storage.int()), "engram_write first"),
        (lambda: engram.engram_write(storage.repeat(1 << 15, 1)), "num_cpu_bytes"),
        (lambda: engram.engram_write(storage.view(6, 4) if rank else storage), "differs in shape"),
    ]
    for call, cause in cases:
        dist.barrier()  # a refusal would fail a slower rank's last call too
        with pytest.raises(errors.Error, match=cause):
            call()
        dist.barrier()
        engram.recover()
    engram.engram_write(storage * rank)
    assert engram.engram_fetch(torch.tensor([[4]], device=device))()[0].eq(1).all()


def test_a_fetch_is_captured(engram, gpu, rank, n):
    engram.engram_write(torch.full((ENTRIES, HIDDEN), rank, device=gpu).bfloat16())
    indices, graph = torch.zeros(4, 2, dtype=torch.int32, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        data, _ = engram.engram_fetch(indices)()
    for owner in range(n):
        indices.fill_(owner * ENTRIES)
        graph.replay()
        assert data.eq(owner).all()
