"""vLLM's `GroupCoordinator` on our communicator: TP=2 x PP=2, and DP=2 x TP=2 with experts."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.plugins import load_general_plugins

import elastic_buffer as eb
from elastic_buffer.engines.vllm.stages import Stages


@contextlib.contextmanager
def model_parallel(**sizes):
    # On CPUs vLLM insists on a Triton that can compile for them. Nothing here runs its kernels.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = VllmConfig()
    config.parallel_config = ParallelConfig()
    for name, value in {"tensor_parallel_size": 2, **sizes}.items():
        setattr(config.parallel_config, name, value)
    with set_current_vllm_config(config):
        parallel_state.initialize_model_parallel(2, config.parallel_config.pipeline_parallel_size)
        yield
        dist.barrier()
        parallel_state.destroy_model_parallel()


@pytest.fixture(scope="module", autouse=True)
def world(device):
    load_general_plugins()
    rank = int(os.environ["RANK"])
    parallel_state.init_distributed_environment(4, rank, "env://", device.index or 0, "gloo")
    yield
    parallel_state.destroy_distributed_environment()


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class TestTensorAndPipelineParallel:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def groups(cls, world):
        with model_parallel(pipeline_parallel_size=2):
            yield

    @pytest.fixture
    def tp(self):
        return parallel_state.get_tp_group()

    @pytest.fixture
    def pp(self):
        return parallel_state.get_pp_group()

    def test_the_collectives_run_on_our_buffer(self, tp, of, rank):
        buffer, me = tp.device_communicator.buffer, tp.rank_in_group
        before, x, both = buffer.completed(), of(rank, 6, 8), [of(r, 6, 8) for r in tp.ranks]
        same(tp.all_reduce(x.t()), sum(both).t())
        for dim in 0, -1:
            same(tp.all_gather(x, dim), torch.cat(both, dim))
            same(tp.reduce_scatter(x, dim), sum(both).chunk(2, dim)[me])
            at_root = tp.gather(x, 1, dim)
            same(at_root, torch.cat(both, dim) if me == 1 else None)
        joined = torch.cat([both[0][:1], both[1][:5]])
        same(tp.all_gatherv([x[: [1, 5][me]]] * 2, sizes=[1, 5]), [joined] * 2)
        same(tp.reduce_scatterv(x, 0, [1, 5]), sum(both).split([1, 5])[me])
        same(tp.device_communicator.broadcast(x.clone(), 1), both[1])
        swapped = tp.device_communicator.all_to_all_single(x)
        same(swapped, torch.cat([it.chunk(2)[me] for it in both]))
        same(x, both[me])
        assert buffer.completed() - before == 12

    def test_tensors_and_dictionaries_go_between_the_stages(self, tp, pp, of, device):
        def stage(rank):
            return {"hidden": of(rank // 2, 3000, 4096), "none": of(0, 0, 4), "step": 7}

        first = pp.ranks[0]
        if pp.is_first_rank:
            pp.send(of(first, 5, 3))
            pp.send_tensor_dict(stage(first), all_gather_group=tp)
        else:
            same(pp.recv((5, 3), torch.bfloat16), of(first, 5, 3))
            same(pp.recv_tensor_dict(all_gather_group=tp), stage(first))
        assert bool(pp.use_cpu_custom_send_recv) == (device.type == "cpu")

    def test_on_gpus_dictionaries_go_as_slices_through_our_buffer(self, tp, pp, of, device):
        def stage(rank):
            whole = {"odd": of(1, 3, 3).t(), "own": of(rank, 4), "none": of(0, 0, 4)}
            return {"step": 7, "hidden": of(0, 8, 64), **whole}

        buffer, first = pp.device_communicator.buffer, pp.ranks[0]
        if device.type == "cpu":
            Stages(pp, buffer, device)
        other, slicing = 1 - pp.rank_in_group, (tp, {"own": False})
        before = sum(buffer.completed_messages(other))
        if pp.is_first_rank:
            pp.send_tensor_dict(stage(first), None, *slicing)
        else:
            came = pp.recv_tensor_dict(None, *slicing)
            same(came, stage(first))
            assert list(came) == list(stage(first))
        buffer.synchronize()
        assert sum(buffer.completed_messages(other)) - before == 4

    def test_a_batch_of_messages_progresses_together(self, pp, of, rank):
        other, came = 1 - pp.rank_in_group, of(0, 1 << 20)
        group = {"group": pp.device_group, "group_peer": other}
        batch = [
            dist.P2POp(dist.isend, of(rank, 1 << 20), **group),
            dist.P2POp(dist.irecv, came, **group),
        ]
        pp.device_communicator.batch_isend_irecv(batch)
        same(came, of(pp.ranks[other], 1 << 20))

    def test_sleep_mode_gives_the_memory_back(self, tp, of, rank):
        tp.device_communicator.suspend()
        with pytest.raises(eb.Error, match="suspended"):
            tp.all_reduce(of(rank, 8))
        tp.device_communicator.resume()
        same(tp.all_reduce(of(rank, 8)), sum(of(r, 8) for r in tp.ranks))

    def test_the_collectives_compile(self, tp, of, rank):
        def layer(x):
            return tp.all_gather(tp.all_reduce(x * 2), 0)

        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        same(compiled(of(rank, 3, 8)), layer(of(rank, 3, 8)))

    def test_the_collectives_are_captured(self, tp, gpu):
        x, graph = torch.zeros(64, 4096, device=gpu), torch.cuda.CUDAGraph()
        with parallel_state.graph_capture(gpu) as it, torch.cuda.graph(graph, stream=it.stream):
            out = tp.all_gather(tp.reduce_scatter(tp.all_reduce(x), 0), 0)
        for step in range(3):
            x.fill_(step)
            graph.replay()
            assert out.eq(4 * step).all()


def experts(backend, **more):
    return model_parallel(
        data_parallel_size=2, enable_expert_parallel=True, all2all_backend=backend, **more
    )


def test_experts_by_all_gather_and_reduce_scatter(of, rank):
    from vllm.forward_context import DPMetadata, ForwardContext, override_forward_context

    with experts("allgather_reducescatter"):
        ep, dp, tokens = parallel_state.get_ep_group(), parallel_state.get_dp_group(), [2, 5]
        context = ForwardContext({}, None, {}, dp_metadata=DPMetadata(torch.tensor(tokens)))
        x = of(rank, tokens[dp.rank_in_group], 8)
        with override_forward_context(context), context.dp_metadata.sp_local_sizes(1):
            came, _, _ = ep.dispatch(x, x.float(), x.long())
            same(
                came,
                torch.cat([of(r, count, 8) for r, count in zip(dp.ranks, tokens, strict=True)]),
            )
            same(ep.combine(came), 2 * x)


def test_experts_by_deep_ep_and_the_hooks_for_faults(of, rank, device):
    import deep_ep
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    def round_trip(absent=None):
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=4, absent=absent)
        return buffer.combine(rows, handle)[0]

    assert deepep_v2.deep_ep is deep_ep is eb.deep_ep
    x, ids = of(rank, 3, 128), torch.arange(4, device=device).repeat(3, 1)
    with experts("deepep_v2", enable_fault_tolerance=True):
        manager = parallel_state.get_ep_group().device_communicator.all2all_manager
        shape = {"num_max_tokens_per_rank": 8, "hidden": 128, "num_topk": 4, "num_experts": 4}
        buffer = manager.get_handle(shape | {"use_fp8_dispatch": False})
        same(round_trip(), 4 * x)
        assert not manager.query_fault() and manager.max_sms_used() > 0
        dist.barrier()
        buffer.abort()
        assert manager.query_fault()
        dist.barrier()
        manager.clean_buffers()
        assert not manager.query_fault() and manager.query_active_mask().tolist() == [0] * 4
        dist.barrier()
        manager.update_mask(3)
        if rank != 3:
            assert manager.query_active_mask().tolist() == [0, 0, 0, 1]
            same(round_trip(torch.zeros(1, dtype=torch.int32, device=device)), 3 * x)


def test_what_the_plug_in_cannot_do_is_refused():
    with pytest.raises(eb.errors.UnsupportedError, match="or deepep_v2, not nixl_ep"):
        experts("nixl_ep").__enter__()
    parallel_state.destroy_model_parallel()
