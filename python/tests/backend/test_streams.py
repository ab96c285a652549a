"""What only a GPU has: streams, the caching allocator and graphs."""

import functools

import pytest
import torch
import torch.distributed as dist

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def connected(gpu, n):
    """Builds the group's buffer, and loads the kernels that the tests launch beside a call."""
    dist.all_reduce(x := torch.full((1,), 1.0, device=gpu).mul_(2))
    assert x.item() == 2 * n
    torch.cuda._sleep(1)
    dist.barrier()


def delay():
    """Holds the current stream for about 0.1 s."""
    torch.cuda._sleep(200_000_000)


def test_a_call_follows_its_stream_and_a_wait_holds_only_the_stream(gpu, n):
    x = torch.ones(1 << 20, device=gpu)
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        delay()
        work = dist.all_reduce(x.mul_(2), async_op=True)
    with torch.cuda.stream(consumer):
        work.wait()
        assert not work.is_completed()
        assert x.mul_(3).eq(6 * n).all()
    assert work.is_completed()


def test_the_issuing_stream_goes_on_while_a_call_waits_for_a_peer(gpu, rank, n):
    x, y = torch.ones(9, device=gpu), torch.ones(1, device=gpu)
    if rank > 0:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert y.mul_(2).item() == 2 and not work.is_completed()
        for peer in range(1, n):
            dist.send(torch.empty(1), peer)
    assert work.wait() and x.eq(n).all()


@pytest.mark.parametrize("keeps", ["work", "future", "nothing"])
def test_a_freed_input_is_not_reused_while_its_call_runs(gpu, rank, n, keeps):
    size = 3 << 20
    shard = torch.empty(size // n, device=gpu)
    if rank == 0:
        delay()
    kept = dist.reduce_scatter_tensor(shard, torch.ones(size, device=gpu), async_op=True)
    kept = {"work": lambda: kept, "future": kept.get_future, "nothing": lambda: None}[keeps]()
    others = [torch.full((size,), 7.0, device=gpu) for _ in range(4)]
    kept.wait() if kept else dist.barrier()
    assert shard.eq(n).all() and all(other.eq(7).all() for other in others)


def test_calls_of_every_kind_replay_from_a_graph(gpu, values, rank, n):
    def step(x):
        total, strided, whole = x.clone(), x.clone().view(-1, 2).t(), x.new_empty(n * len(x))
        ring, paired = torch.empty_like(x), torch.empty_like(x)
        works = [dist.all_reduce(total, async_op=True), dist.all_reduce(strided, async_op=True)]
        dist.all_gather_into_tensor(whole, x)
        sending = dist.P2POp(dist.isend, x, (rank + 1) % n)
        receiving = dist.P2POp(dist.irecv, ring, (rank - 1) % n)
        for work in works + dist.batch_isend_irecv([receiving, sending]):
            work.wait()
        dist.recv(paired, rank ^ 1) if rank % 2 else dist.send(x, rank ^ 1)
        return [total, strided.t().flatten(), whole, ring, paired if rank % 2 else x]

    x, graph = values(rank, 100_000), torch.cuda.CUDAGraph()
    step(x)
    with torch.cuda.graph(graph):
        outputs = step(x)
    for seed in 10, 20, 30:
        parts = [values(seed + peer, 100_000) for peer in range(n)]
        x.copy_(parts[rank])
        graph.replay()
        expected = [sum(parts), sum(parts), torch.cat(parts), parts[rank - 1], parts[rank & 2]]
        same(outputs, expected)
        same(step(x), expected)


def test_what_cannot_be_captured_is_refused(gpu, group):
    x = torch.ones(8, device=gpu)
    dist.barrier()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.mul_(2)
        with pytest.raises(NotImplementedError, match="first call on a GPU cannot be captured"):
            dist.isend(x, 0, group)
        with pytest.raises(NotImplementedError, match="cannot be captured"):
            dist.barrier(group)


def test_a_future_does_not_wait_for_a_later_receive(gpu, rank):
    first, second = torch.zeros(9, device=gpu), torch.zeros(9, device=gpu)
    if rank == 0:
        works = [dist.irecv(tensor, 1) for tensor in (first, second)]
        works[0].get_future().wait()
        dist.send(first, 1)
        assert works[1].wait() and second.eq(5).all()
    elif rank == 1:
        dist.send(first.fill_(5), 0)
        dist.recv(second, 0)
        dist.send(second, 0)
    dist.barrier()
