import ctypes
import enum
import types

import pytest
import torch
import torch.distributed as dist

from elastic_buffer import errors
from elastic_buffer.custom_all_reduce import AllReduceAlgo, CustomAllreduce, CustomAllReduceV2


def test_it_declines_or_sums_out_of_place(device, n):
    reducer = CustomAllreduce(dist.group.WORLD, device, max_size=4096)
    x = torch.ones(2049, dtype=torch.bfloat16, device=device)
    assert not reducer.disabled
    for declined in x, x[:64:2], x[:8].int(), torch.ones(8, device="meta"):
        assert not reducer.should_custom_ar(declined)
        assert reducer.custom_all_reduce(declined) is None
    for accepted in x[:2048], x[1:8]:
        assert reducer.custom_all_reduce(accepted).eq(n).all() and x.eq(1).all()
    reducer.close()
    assert reducer.custom_all_reduce(x[:8]) is None


def test_every_algorithm_can_be_chosen(device, gather, rank):
    reducer = CustomAllReduceV2(dist.group.WORLD, device, 1 << 20, recoverable=True)
    x = torch.randn(1 << 18)
    for reducer.override_algo in [*AllReduceAlgo, None]:
        assert torch.equal(reducer.custom_all_reduce(x.to(device)).cpu(), sum(gather(x)))
    dist.barrier()
    reducer.override_algo = list(AllReduceAlgo)[min(rank, 1)]
    with pytest.raises(errors.MismatchError):
        reducer.custom_all_reduce(x.to(device))
        reducer.buffer.synchronize()
    reducer.close()


def test_it_takes_sglangs_arguments_and_algorithms(device, n):
    reducer = CustomAllReduceV2(
        dist.group.WORLD, device, 1, max_pull_size=0, max_push_size=64, max_push_blocks=2
    )
    assert (reducer.max_size, reducer.config.num_push_blocks) == (64, 2)
    reducer.forced_algo = enum.Enum("Theirs", ["TWO_SHOT_PUSH"]).TWO_SHOT_PUSH
    assert reducer.override_algo is AllReduceAlgo.TWO_SHOT_PUSH
    assert reducer.custom_all_reduce(torch.ones(16, device=device)).eq(n).all()
    reducer.close()


def test_it_gathers_and_scatters_or_declines(device, gather, rank, n):
    reducer = CustomAllreduce(
        dist.group.WORLD, device, max_all_gather_size=64 * n, register_graph_buffers=False
    )
    assert reducer.fully_connected
    x = torch.randn(2 * n, 8)
    parts, x = gather(x), x.to(device)
    assert torch.equal(reducer.custom_all_gather(x).cpu(), torch.cat(parts))
    assert torch.equal(reducer.custom_reduce_scatter(x).cpu(), sum(parts).chunk(n)[rank])
    assert reducer.custom_all_gather(x.repeat(2, 1)) is None
    assert reducer.custom_reduce_scatter(x[1:]) is None
    reducer.close()


def words_at(pointer, count, device):
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_int32 * count).from_address(pointer), dtype=torch.int32)
    interface = {"shape": (count,), "typestr": "<i4", "data": (pointer, False), "version": 3}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface))


def test_shared_buffers_reach_every_rank(device, rank, n):
    pointers = CustomAllreduce.create_shared_buffer(4 * n + 4, device=device)
    for pointer in pointers:
        words = words_at(pointer, n + 1, device)
        words[rank] = rank + 1
        assert words[rank].item() == rank + 1
    dist.barrier()
    assert words_at(pointers[rank], n + 1, device).tolist() == [*range(1, n + 1), 0]
    CustomAllreduce.free_shared_buffer(pointers)
    with pytest.raises(errors.InvalidArgumentError):
        CustomAllreduce.free_shared_buffer(pointers)


def test_it_is_captured(gpu, n):
    reducer, graph = CustomAllreduce(dist.group.WORLD, gpu), torch.cuda.CUDAGraph()
    x = torch.zeros(7168, dtype=torch.float16, device=gpu)
    with reducer.capture(), torch.cuda.graph(graph):
        out = reducer.custom_all_reduce(reducer.custom_all_reduce(x + 1))
    for step in range(3):
        x.fill_(step)
        graph.replay()
        assert out.eq((step + 1) * n * n).all()
    reducer.close()


def test_a_capture_registers_large_tensors_wherever_each_rank_has_them(gpu, gather, rank):
    reducer, graph = CustomAllreduce(dist.group.WORLD, gpu), torch.cuda.CUDAGraph()
    x = torch.zeros((1 << 20) + 64 * rank, device=gpu)[64 * rank :]
    with reducer.capture(), torch.cuda.graph(graph):
        out = reducer.custom_all_reduce(reducer.custom_all_reduce(x))
    for _ in range(2):
        once = sum(gather(x.normal_().cpu()))
        graph.replay()
        assert torch.equal(out.cpu(), sum([once] * reducer.world_size))
    reducer.close()
