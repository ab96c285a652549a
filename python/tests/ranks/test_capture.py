"""Buffers that end while another's graph is being captured."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import deep_ep
from elastic_buffer.custom_all_reduce import CustomAllreduce


class Model:
    """A used buffer of each kind, in a cycle that only the garbage collector frees."""

    def __init__(self, device, n):
        self.cycle = self
        self.plain = eb.Buffer(device=device, heap_bytes=1024)
        self.reducer = CustomAllreduce(dist.group.WORLD, device)
        self.experts = deep_ep.ElasticBuffer(
            dist.group.WORLD, num_max_tokens_per_rank=8, hidden=256, device=device
        )
        self.symmetric = self.plain.all_reduce(self.plain.empty(4, torch.float32).fill_(1))
        x = self.reducer.custom_all_reduce(torch.ones(4, 256, device=device)).bfloat16()
        ids = torch.arange(n, device=device).repeat(4, 1)
        # Nothing waits for its event, which therefore keeps tensors.
        self.sent = self.experts.dispatch(x, ids, num_experts=n, async_with_compute_stream=True)

    def buffers(self):
        return [self.plain, self.reducer.buffer, *self.experts.buffers]

    def close(self):
        self.plain.close()
        self.reducer.close()
        self.experts.destroy()


@pytest.mark.parametrize("is_closed", [False, True])
def test_buffers_that_are_collected_during_a_capture_do_not_spoil_it(gpu, buffer, n, is_closed):
    model, graph = Model(gpu, n), torch.cuda.CUDAGraph()
    x, parts = torch.ones(64, device=gpu), [weakref.ref(part) for part in model.buffers()]
    torch.cuda.synchronize()
    dist.barrier()
    with torch.cuda.graph(graph):
        doubled = x * 2
        if is_closed:
            model.close()
        del model
        gc.collect()
        survivors = [part for part in parts if part()]
        sums = buffer.all_reduce(doubled)
    assert not survivors
    for value in 3, 4:
        x.fill_(value)
        graph.replay()
        buffer.synchronize()
        assert sums.eq(2 * value * n).all()
