"""PyTorch's memory pool in the heap."""

import gc
import json

import pytest
import torch

import elastic_buffer as eb


def test_pooled_tensors_skip_the_workspace_at_any_offsets(gpu, rank, n, tmp_path):
    with eb.Buffer(device=gpu, heap_bytes=50 << 20, timeout=30) as buffer:
        before = buffer.empty(4, torch.float32)
        pool, after = buffer.mem_pool(44 << 20), buffer.empty(4, torch.float32)
        with torch.cuda.use_mem_pool(pool):
            skew = torch.empty((2 + rank) << 20, dtype=torch.uint8, device=gpu)
            x = torch.full((1 << 20,), rank + 1.0, device=gpu)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(64 << 20, dtype=torch.uint8, device=gpu)
        assert before.data_ptr() < skew.data_ptr() < x.data_ptr() < after.data_ptr()
        with eb.Profiler(cupti=False).record(buffer, tmp_path / "trace.json"):
            buffer.all_reduce(x, out=x)
            buffer.synchronize()
        assert x.eq(n * (n + 1) // 2).all()
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert [it["args"]["Through"] for it in events if it.get("cat") == "ebuf_op"] == ["tensors"]

        del x, skew, pool
        gc.collect()
        torch.cuda.empty_cache()
        assert buffer.empty(44 << 20, torch.uint8).data_ptr() < after.data_ptr()


def test_the_cpu_has_no_pool():
    with eb.Buffer(device="cpu") as buffer, pytest.raises(eb.errors.UnsupportedError, match="GPU"):
        torch.distributed.barrier()
        buffer.mem_pool(1 << 20)
