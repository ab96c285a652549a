import datetime
import functools
import operator
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)

pytestmark = pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated")


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Makes a call with or without `async_op`, and waits for it."""

    def call(function, *args, **options):
        if request.param == "async":
            function(*args, **options, async_op=True).wait()
        else:
            assert function(*args, **options) is None

    return call


@pytest.fixture(params=["plain", "strided", "complex"])
def new(request, values):
    """Makes a matrix of one of the kinds that every call takes."""

    def new(seed, rows=6):
        if request.param == "strided":
            return values(seed, 10, rows).t()[:, ::2]
        dtype = torch.complex64 if request.param == "complex" else torch.float32
        return values(seed, rows, 5, dtype=dtype)

    return new


def test_all_reduce_broadcast_and_reduce(call, new, rank, n):
    total = sum(map(new, range(n)))
    call(dist.all_reduce, x := new(rank))
    same(x, total)
    call(dist.broadcast, x := new(rank), 2)
    same(x, new(2))
    call(dist.reduce, x := new(rank), 1)
    same(x, total if rank == 1 else new(rank))


def test_all_gather(call, new, rank, n):
    call(dist.all_gather_into_tensor, whole := new(9, 6 * n), new(rank))
    same(whole, torch.cat([new(peer) for peer in range(n)]))
    for rows in [6] * n, range(n):
        call(dist.all_gather, parts := [new(9, size) for size in rows], new(rank, rows[rank]))
        same(parts, list(map(new, range(n), rows)))


def test_reduce_scatter(call, new, rank, n):
    call(dist.reduce_scatter_tensor, x := new(9), new(rank, 6 * n))
    same(x, sum(new(peer, 6 * n) for peer in range(n)).chunk(n)[rank])
    for rows in [6] * n, range(n):
        parts = [new(rank * n + to, rows[to]) for to in range(n)]
        call(dist.reduce_scatter, x := new(9, rows[rank]), parts)
        same(x, sum(new(peer * n + rank, rows[rank]) for peer in range(n)))


def test_gather_and_scatter(call, new, rank, n):
    parts = [new(9) for _ in range(n)] if rank == 3 else None
    call(dist.gather, new(rank), parts, 3)
    if parts:
        same(parts, [new(peer) for peer in range(n)])
    call(dist.scatter, x := new(9), parts and parts[::-1], 3)
    same(x, new(n - 1 - rank))
    dist.group.WORLD.gather_single(whole := new(9, 6 * n), new(rank), dist.GatherOptions()).wait()
    same(whole, torch.cat([new(peer) for peer in range(n)]) if rank == 0 else new(9, 6 * n))


def test_all_to_all(call, new, rank, n):
    call(dist.all_to_all_single, x := new(9, 2 * n), new(rank, 2 * n))
    same(x, torch.cat([new(peer, 2 * n).chunk(n)[rank] for peer in range(n)]))
    sent = [new(rank * n + to, rank + 2 * to) for to in range(n)]
    expected = [new(peer * n + rank, peer + 2 * rank) for peer in range(n)]
    call(dist.all_to_all, got := [new(9, len(part)) for part in expected], sent)
    same(got, expected)
    rows = [[len(part) for part in parts] for parts in (expected, sent)]
    call(dist.all_to_all_single, x := new(9, sum(rows[0])), torch.cat(sent), *rows)
    same(x, torch.cat(expected))


def test_coalesced_calls(call, new, device, rank, n):
    seeds = [0, 10, 20]
    totals = [sum(new(seed + peer, n) for peer in range(n)) for seed in seeds]
    wholes = [torch.cat([new(seed + peer, n) for peer in range(n)]) for seed in seeds]

    def inputs():
        return [new(seed + rank, n) for seed in seeds]

    call(dist.all_reduce_coalesced, sums := inputs())
    same(sums, totals)
    call(dist.all_gather_coalesced, lists := [inputs() for _ in range(n)], inputs())
    same([torch.cat(parts) for parts in zip(*lists, strict=True)], wholes)
    for function, outputs, expected in [
        (lambda x, _: dist.all_reduce(x), inputs(), totals),
        (dist.all_gather_into_tensor, [new(9, n * n) for _ in seeds], wholes),
        (dist.reduce_scatter_tensor, [new(9, 1) for _ in seeds], [it[[rank]] for it in totals]),
    ]:
        with dist._coalescing_manager(device=device, async_ops=True) as calls:
            for output, x in zip(outputs, inputs(), strict=True):
                function(output, x)
        calls.wait()
        same(outputs, expected)


def test_every_operation_on_every_type(values, rank, n):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
    for op, combine, dtypes in [
        (ReduceOp.SUM, operator.add, floats + integers),
        (ReduceOp.PRODUCT, operator.mul, floats + integers),
        (ReduceOp.MIN, torch.minimum, floats + integers),
        (ReduceOp.MAX, torch.maximum, floats + integers),
        (ReduceOp.BAND, operator.and_, integers),
        (ReduceOp.BOR, operator.or_, integers),
        (ReduceOp.BXOR, operator.xor, integers),
    ]:
        for dtype in dtypes:
            parts = [values(peer, 99, dtype=dtype) for peer in range(n)]
            dist.all_reduce(x := parts[rank].clone(), op)
            same(x, functools.reduce(combine, parts), msg=f"{op} of {dtype} is wrong")


def test_an_average_and_a_premultiplied_sum(call, values, device, rank, n):
    parts = [values(peer, 99) for peer in range(n)]
    call(dist.all_reduce, x := parts[rank].clone(), ReduceOp.AVG)
    same(x, sum(parts) / n)
    for factor in rank / 2, torch.tensor([rank / 2], device=device):
        call(dist.all_reduce, x := parts[rank].clone(), dist._make_nccl_premul_sum(factor))
        same(x, sum(part * peer / 2 for peer, part in enumerate(parts)))


def test_unusual_tensors(call, values, rank, n):
    def inferred(seed):
        with torch.inference_mode():
            return values(seed, 3, 4).t()

    for new in [
        lambda seed: values(seed),
        lambda seed: values(seed, 0, 3),
        lambda seed: values(seed, 5_000_001),
        lambda seed: values(seed, 8)[1:],
        lambda seed: torch.nn.Parameter(values(seed, 3, 4).t()),
        lambda seed: torch._neg_view(values(seed, 7)),
        inferred,
    ]:
        call(dist.all_reduce, x := new(rank))
        same(x, sum(map(new, range(n))))


def test_a_shard_is_gathered_in_place(call, values, rank, n):
    whole = values(rank, n, 1000)
    call(dist.all_gather_into_tensor, whole, whole[rank])
    same(whole, torch.stack([values(peer, n, 1000)[peer] for peer in range(n)]))


def test_calls_run_in_the_order_issued_without_a_wait_between(new, rank, n):
    x = new(rank)
    works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
    dist.all_reduce(x)
    same(x, sum(map(new, range(n))) * n**3)
    assert all(work.wait() and work.is_completed() for work in works)


def test_an_asynchronous_call_returns_before_the_peers_have_come(values, rank, n):
    x, store = values(rank, 9), dist.group.WORLD.get_group_store()
    dist.all_reduce(x.clone())
    if rank > 0:
        store.wait(["issued"])
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        store.set("issued", "1")
    same(work.get_future().wait()[0], sum(values(peer, 9) for peer in range(n)))


def test_a_futures_callback_can_make_calls_and_wait_for_them(values, rank, n):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

    future = dist.all_reduce(values(rank, 9), async_op=True).get_future().then(again)
    same(future.wait(), n * sum(values(peer, 9) for peer in range(n)) + 1)


def test_a_groups_methods_take_their_short_forms(values, rank, n):
    world, parts = dist.group.WORLD, [values(peer, 9) for peer in range(n)]
    world.allreduce(x := values(rank, 9), ReduceOp.MAX).wait()
    same(x, torch.stack(parts).amax(0))
    world.allreduce([x := values(rank, 9)]).wait()
    same(x, sum(parts))
    world.broadcast(x := values(rank, 9), root=1).wait()
    same(x, parts[1])
    world.allgather(got := [values(9, 9) for _ in parts], parts[rank]).wait()
    same(got, parts)
    assert world.barrier().wait() and world.name() == dist.get_backend() == "ebuf"


def test_objects(rank, n):
    ours, theirs = {"rank": "x" * rank}, [{"rank": "x" * peer} for peer in range(n)]
    dist.all_gather_object(got := [None] * n, ours)
    assert got == theirs
    dist.gather_object(ours, got := [None] * n if rank == 1 else None, 1)
    assert got == (theirs if rank == 1 else None)
    dist.broadcast_object_list(got := [ours, rank], 2)
    assert got == [theirs[2], 2]
    dist.scatter_object_list(got := [None], theirs[::-1], 0)
    assert got == [theirs[n - 1 - rank]]


@pytest.mark.parametrize("is_monitored", [False, True])
def test_no_rank_leaves_a_barrier_before_the_last_has_come(call, rank, is_monitored):
    world = dist.group.WORLD
    time.sleep(0.05 * (rank == 2))
    came = time.monotonic()
    world.monitored_barrier(datetime.timedelta(seconds=20)) if is_monitored else call(dist.barrier)
    dist.all_gather_object(times := [None] * world.size(), (came, time.monotonic()))
    assert max(came for came, _ in times) <= min(left for _, left in times)


@pytest.mark.parametrize("is_local", [False, True])
def test_new_groups(values, rank, is_local):
    lists = [[0, 2, 3], [1], [1, 3], [0, 2]]
    for ranks in lists:
        made = dist.new_group(ranks, use_local_synchronization=is_local)
        if rank in ranks:
            dist.all_reduce(x := values(rank, 9), group=made)
            same(x, sum(values(peer, 9) for peer in ranks))
            dist.broadcast(x := values(rank, 9), ranks[-1], made)
            same(x, values(ranks[-1], 9))
            dist.destroy_process_group(made)


def test_a_group_splits(group, values, rank):
    assert group.split_group([(rank + 1) % 4]) is None
    ranks = [rank % 2, rank % 2 + 2]
    half = group.split_group(ranks)
    half.allreduce(x := values(rank, 9)).wait()
    same(x, sum(values(peer, 9) for peer in ranks))
    assert half.rank() == rank // 2
    half.shutdown()


def test_functional_collectives(values, rank, n):
    world, parts = dist.group.WORLD, [values(peer, 2 * n, 3) for peer in range(n)]
    x, total = parts[rank], sum(parts)
    same(functional.all_reduce(x, "sum", world) + 0, total)
    same(functional.broadcast(x, 1, world) + 0, parts[1])
    same(functional.all_gather_tensor(x, 1, world) + 0, torch.cat(parts, 1))
    same(functional.reduce_scatter_tensor(x, "avg", 0, world) + 0, total.chunk(n)[rank] / n)
    received = functional.all_to_all_single(x, None, None, world)
    same(received + 0, torch.cat([part.chunk(n)[rank] for part in parts]))
    same([it + 0 for it in functional.all_reduce_coalesced([x, x], "sum", world)], [total] * 2)
    dist.all_reduce(pending := functional.all_reduce(x, "sum", world))
    same(pending + 0, n * total)


def test_a_device_mesh_carries_dtensors(values, device, rank, n):
    mesh, whole = init_device_mesh(device.type, (2, 2)), sum(values(it, 8, 6) for it in range(n))
    partial = DTensor.from_local(values(rank, 8, 6), mesh, [Partial(), Partial()])
    sharded = partial.redistribute(mesh, [Shard(0), Shard(1)])
    same(sharded.to_local() + 0, whole.chunk(2)[rank // 2].chunk(2, 1)[rank % 2])
    rows = sharded.redistribute(mesh, [Replicate(), Shard(1)])
    same(rows.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor() + 0, whole)
