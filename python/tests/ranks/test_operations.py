import functools
import math
from operator import and_, or_, xor

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb

OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
REDUCIBLE = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64]


def small(*shape, dtype=torch.float32):
    """Values whose sums are exact in any order."""
    return torch.randint(-20, 20, shape).to(dtype)


def reduced(tensor, op="sum"):
    tensor = tensor.clone()
    dist.all_reduce(tensor, OPS[op])
    return tensor


def same(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0)


def test_all_reduce_equals_gloos(buffer, device):
    for dtype in REDUCIBLE:
        for op, shape in zip(
            [*OPS, "sum", "sum"], [(7,), (3, 4099), (), (0, 2), (300_000,)], strict=True
        ):
            x = small(*shape, dtype=dtype)
            ours = x.to(device, copy=True)
            same(buffer.all_reduce(ours, op, out=torch.empty_like(ours)), reduced(x, op))
            same(ours, x)
            assert buffer.all_reduce(ours, op) is ours
            same(ours, reduced(x, op))


def test_every_algorithm_sums_in_rank_order(buffer, device, gather, n):
    x = torch.randn(70_001).bfloat16()
    expected = sum(part.float() for part in gather(x))
    symmetric = buffer.empty(70_002, torch.bfloat16)[1:]
    for algorithm in ["auto", "one-shot-pull", "one-shot-push", "two-shot-pull", "two-shot-push"]:
        for tensor in x.to(device, copy=True), symmetric.copy_(x):
            same(buffer.all_reduce(tensor, algorithm=algorithm, num_sms=2), expected.bfloat16())
    same(buffer.all_reduce(x.to(device), "avg"), (expected / n).bfloat16())


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_all_gather_and_reduce_scatter(buffer, device, gather, rank, n, dim):
    x = small(n, 2 * n, 3 * n)
    same(buffer.all_gather(x.to(device), dim), torch.cat(gather(x), dim))
    same(buffer.reduce_scatter(x.to(device), dim=dim), reduced(x).chunk(n, dim)[rank])

    sizes = [0, x.shape[dim] - n + 2] + [1] * (n - 2)
    part = x.split(sizes, dim)[rank].contiguous()
    same(buffer.all_gather(part.to(device), dim, sizes=sizes), torch.cat(gather(part), dim))
    ours = buffer.reduce_scatter(x.to(device), "max", dim, sizes=sizes)
    same(ours, reduced(x, "max").split(sizes, dim)[rank])


def test_broadcast_and_reduce(buffer, device, gather, rank):
    for dtype in torch.bool, torch.uint8, torch.int16, torch.float8_e4m3fn, torch.float8_e5m2fnuz:
        x = torch.randint(0, 2, (66,), dtype=torch.uint8)
        ours = x.to(device, copy=True)
        buffer.broadcast(ours.view(dtype), 1)
        same(ours, gather(x)[1])
    x = small(1000)
    ours, total = x.to(device, copy=True), reduced(x)
    buffer.reduce(ours, 1)
    same(ours, total if rank == 1 else x)


def test_every_type_and_operation(buffer, device, gather):
    x = torch.randint(0, 3, (70,))
    parts = torch.stack(gather(x))
    expected = {"sum": parts.sum(0), "prod": parts.prod(0), "max": parts.amax(0)}
    integers = [torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
    for dtype in *REDUCIBLE, *integers, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool:
        for op, result in expected.items():
            ours = buffer.all_reduce(x.to(dtype).to(device, copy=True), op)
            same(ours.cpu().double(), result.to(dtype).double())
    for op, combine in {"bit-and": and_, "bit-or": or_, "bit-xor": xor}.items():
        same(buffer.all_reduce(x.to(device, copy=True), op), functools.reduce(combine, parts))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32])
def test_each_rank_has_its_own_factor(buffer, device, rank, n, dtype):
    x, out = (torch.full((n, 5), 2, dtype=dtype, device=device) for _ in range(2))
    expected = torch.full((n, 5), n * (n + 1), dtype=dtype)
    for factor in rank + 1, torch.tensor(rank + 1, dtype=dtype, device=device):
        same(buffer.all_reduce(x.clone(), factor=factor), expected)
        same(buffer.reduce_scatter(x, factor=factor), expected[:1])
        buffer.reduce(x, 0, out=out.zero_(), factor=factor)
        same(out, expected * (rank == 0))


def test_gather_scatter_and_a_broadcast_out_of_place(buffer, device, gather, rank, n):
    x = small(n, 7)
    parts, ours = gather(x), x.to(device)
    gathered = buffer.gather(ours, 1)
    if rank == 1:
        same(gathered, torch.cat(parts))
    else:
        assert gathered is None
    same(buffer.scatter(ours if rank == 1 else None, 1, out=ours.new_empty(7)), parts[1][rank])
    buffer.broadcast(ours, 2, out=(out := torch.empty_like(ours)))
    same(out, parts[2])
    same(ours, x)


def test_messages_larger_than_the_buffer_go_to_any_peer(device, gather, rank, n):
    x = torch.randn(n, 400_000)
    sent, got, parts = x.to(device), torch.empty_like(x, device=device), gather(x)
    with eb.Buffer(None, device, messages_bytes=1 << 20, timeout=30) as buffer:
        buffer.send_recv_batch(*([*zip(rows, range(n), strict=True)] for rows in (sent, got)))
        same(got, torch.stack([part[rank] for part in parts]))
        if rank == 0:
            buffer.send(sent, 2)
        elif rank == 2:
            buffer.recv(got, 0)
            same(got, parts[0])
            assert buffer.completed_messages(0) == (1, 2)


def test_ranks_meet_through_a_store_or_a_unique_id(device, gather, rank, n, tmp_path):
    store = dist.FileStore(gather(str(tmp_path / "store"))[0])
    for source in store, store, gather(eb.unique_id())[0]:
        with eb.Buffer(eb.Rendezvous(source, n - 1 - rank, n), device) as buffer:
            ranks = buffer.all_gather(torch.tensor([rank], device=device))
            assert ranks.tolist() == list(reversed(range(n)))
    with pytest.raises(eb.Error, match=r"ranks \[1\] have not come"):
        eb.Job(eb.Rendezvous(dist.HashStore(), 0, 2, timeout=0.1))


def test_all_to_all(buffer, device, gather, rank, n):
    x = small(2 * n, 5)
    same(buffer.all_to_all(x.to(device)), torch.cat([part.chunk(n)[rank] for part in gather(x)]))
    sent, received = [rank * to for to in range(n)], [rank * source for source in range(n)]
    x = small(sum(sent), 5)
    expected = torch.cat([parts[rank] for parts in gather(x.split(sent))])
    same(buffer.all_to_all(x.to(device), send_sizes=sent, recv_sizes=received), expected)


def test_the_fused_norm_equals_pytorchs(buffer, device):
    x, residual, weight = small(5, 512), small(5, 512), torch.randn(512)
    total, ours = reduced(x) + residual, residual.to(device)
    out = buffer.all_reduce_rms_norm(x.to(device), ours, weight.to(device), 1e-6)
    same(ours, total)
    torch.testing.assert_close(out.cpu(), torch.nn.functional.rms_norm(total, [512], weight, 1e-6))


def test_messages_go_round_the_ring(buffer, device, gather, rank, n):
    following, previous = (rank + 1) % n, (rank - 1) % n
    x, got = torch.randn(3, 50_000), torch.empty(3, 50_000, device=device)
    for row in x.to(device)[:2]:
        buffer.pp_send(row, following)
    buffer.pp_recv(got[0], previous)
    buffer.pp_recv(got[1], previous, no_deadline=True)
    buffer.send_recv(x[2].to(device), following, got[2], previous)
    same(got, gather(x)[previous])


def test_a_subgroup_has_its_own_ranks(device, rank, n):
    group = dist.new_group([0, n - 1])
    if rank not in (0, n - 1):
        with pytest.raises(eb.errors.InvalidArgumentError, match="has this rank"):
            eb.Buffer(group, device)
        return
    with eb.Buffer(group, device, transport="tcp") as pair:
        assert (pair.rank, pair.num_ranks) == (min(rank, 1), 2)
        assert pair.all_gather(torch.tensor([rank], device=device)).tolist() == [0, n - 1]


def test_an_average_of_finite_values_is_finite(buffer, device, n):
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        largest_power_of_two = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / 1.5))
        x = torch.full((n, 37), largest_power_of_two, dtype=dtype)
        same(buffer.all_reduce(x.to(device, copy=True), "avg"), x)
        same(buffer.reduce_scatter(x.to(device), "avg"), x[:1])


def test_shares_may_be_stacked_as_in_torch_distributed(buffer, device, gather, rank, n):
    x, whole = small(2, 5), torch.empty(n, 2, 5, device=device)
    same(buffer.all_gather(x.to(device), out=whole), torch.stack(gather(x)))
    same(buffer.reduce_scatter(whole, out=torch.empty_like(x, device=device)), n * x)


def test_a_symmetric_tensor_can_be_written_outside_inference_mode(buffer, n):
    with torch.inference_mode():
        tensors = [buffer.empty((rows, 8), torch.bfloat16).fill_(2) for rows in (0, 4)]
    for tensor in tensors:
        assert buffer.all_reduce(tensor.sub_(1)).eq(n).all()
