"""SGLang's groups at TP=2 x PP=2, and its `deepep_v2` dispatcher."""

import os
import types

import pytest
import torch
import torch.distributed as dist
from sglang.srt.plugins import load_plugins

from elastic_buffer.custom_all_reduce import CustomAllReduceV2


@pytest.fixture(scope="module")
def tp(device):
    load_plugins()
    from sglang.srt.distributed import parallel_state

    rank, gpu = int(os.environ["RANK"]), device.index or 0
    parallel_state.init_distributed_environment(4, rank, "env://", gpu, "gloo")
    yield parallel_state.init_model_parallel_group(
        [[0, 1], [2, 3]], gpu, "gloo", use_pynccl=False, group_name="tp"
    )
    dist.barrier()
    parallel_state.destroy_distributed_environment()


def test_a_group_sums_with_our_object(tp, of, rank):
    from sglang.kernels.ops.communication.all_reduce import AllReduceAlgo

    assert type(tp.ca_comm) is CustomAllReduceV2
    x, total = of(rank, 6, 8), sum(of(r, 6, 8) for r in tp.ranks)
    for tp.ca_comm.forced_algo in [*AllReduceAlgo, None]:
        before = tp.ca_comm.buffer.completed()
        # `all_reduce` gives CPU tensors to gloo. For a GPU's it goes on to this.
        ours = tp._all_reduce_out_place(x, "auto") if x.is_cpu else tp.all_reduce(x)
        assert torch.equal(ours, total) and tp.ca_comm.buffer.completed() == before + 1


def test_a_sum_is_captured(tp, gpu):
    x, graph = torch.zeros(64, 4096, device=gpu), torch.cuda.CUDAGraph()
    with tp.graph_capture() as it, torch.cuda.graph(graph, stream=it.stream):
        out = tp.all_reduce(tp.all_reduce(x))
    for step in range(3):
        x.fill_(step)
        graph.replay()
        assert out.eq(4 * step).all()


@pytest.mark.parametrize("phase", ["decode", "prefill", "expanded prefill"])
def test_the_dispatcher_takes_tokens_to_their_experts_and_back(
    tp, of, rank, device, monkeypatch, phase
):
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    # These three read the state of a running server.
    monkeypatch.setattr(deepep_v2, "get_is_extend_in_batch", lambda: phase != "decode")
    monkeypatch.setattr(deepep_v2, "_get_allow_hybrid_mode", lambda: True)
    monkeypatch.setattr(deepep_v2, "get_parallel", lambda: types.SimpleNamespace(attn_dp_size=4))
    monkeypatch.setenv("SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND", str(int("expanded" in phase)))
    dispatcher = deepep_v2.DeepEPv2Dispatcher(dist.group.WORLD, 2, 8, 2, 128, torch.bfloat16, False)
    x = of(rank, rank, 128)  # rank 0 is idle
    ids = torch.tensor([1, 6], device=device).repeat(rank, 1)
    routed = types.SimpleNamespace(topk_ids=ids, topk_weights=torch.ones_like(ids).float())
    came = dispatcher.dispatch(x, routed)
    results = deepep_v2.DeepEPv2CombineInput(came.hidden_states * (rank + 1), None)
    assert torch.equal(dispatcher.combine(results), 5 * x)  # the experts are on ranks 0 and 3
