"""Times dispatch and combine through DeepEP V2's interface: ours, or with `--peer` DeepEP's own.

    torchrun --standalone --nproc-per-node 4 dispatch.py --num-sms 32

Rows have 7,168 elements, and go to the top 8 of 256 experts. Device times are of graphs without a
CPU sync. It prints JSON, and exits with 1 if a result is wrong.
"""

import argparse
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import timing

HIDDEN, EXPERTS, TOP_K, REPLAYS = 7168, 256, 8, 5
# A rank's tokens, and the calls in a graph.
BATCHES = {8: 20, 128: 10, 4096: 2}


def measure(buffer: Any, tokens: int, num_sms: int) -> Iterator[tuple[str, float]]:
    n = dist.get_world_size()
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    fp8 = x.to(torch.float8_e4m3fn), torch.rand(tokens, HIDDEN // 128, device="cuda")
    ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
    weights = torch.rand(tokens, TOP_K, device="cuda")
    budget = {"num_sms": num_sms, "num_qps": 1}

    def dispatch(rows: object, do_expand: bool = False) -> Any:
        return buffer.dispatch(
            rows,
            ids,
            weights,
            num_experts=EXPERTS,
            do_cpu_sync=False,
            do_expand=do_expand,
            **budget,
        )

    def combine_call(do_expand: bool) -> timing.Call:
        rows, _, _, handle, _ = dispatch(x, do_expand)
        call = functools.partial(buffer.combine, rows, handle, **budget)
        ranks = torch.zeros(tokens, n, device="cuda").scatter_(1, ids // (EXPERTS // n), 1)
        copies = TOP_K if do_expand else ranks.sum(1, keepdim=True)
        if not torch.allclose(call()[0].float() / copies, x.float(), rtol=0.02, atol=0.02):
            raise SystemExit(f"rank {dist.get_rank()}: a combine of {tokens} tokens is wrong")
        return call

    calls: dict[str, timing.Call] = {
        "bf16": functools.partial(dispatch, x),
        "fp8": functools.partial(dispatch, fp8),
        "combine": combine_call(do_expand=False),
    }
    is_decode = tokens <= 128
    if is_decode:
        calls["grouped fp8"] = functools.partial(dispatch, fp8, do_expand=True)
        calls["grouped combine"] = combine_call(do_expand=True)
    for case, call in calls.items():
        call()
        yield case, timing.in_graph([call] * (1 + BATCHES[tokens]), REPLAYS)
    if is_decode:
        yield "host dispatch", timing.on_host(calls["fp8"], 10, REPLAYS)
        yield "host combine", timing.on_host(calls["combine"], 10, REPLAYS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-sms", type=int, required=True)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    os.environ["EP_REUSE_NCCL_COMM"] = "0"  # or DeepEP asks the gloo group for a communicator
    module = importlib.import_module("deep_ep" if options.peer else "elastic_buffer.deep_ep")
    group = timing.join_job()
    torch.manual_seed(group.rank())
    torch.cuda.Stream()  # the first makes PyTorch's whole pool, which is no part of a buffer
    rows: list[timing.Row] = []
    for tokens in BATCHES:
        timing.barrier()
        free = torch.cuda.mem_get_info()[0]
        timing.barrier()
        buffer = module.ElasticBuffer(
            group,
            num_max_tokens_per_rank=tokens,
            hidden=HIDDEN,
            num_topk=TOP_K,
            allow_hybrid_mode=False,
            explicitly_destroy=True,
            num_gpu_timeout_secs=30,
        )
        timing.barrier()
        sharers = -(-group.size() // torch.cuda.device_count())
        allocated = (free - torch.cuda.mem_get_info()[0]) // sharers
        timing.barrier()
        job = {"op": module.__name__, "ranks": group.size(), "num_tokens": tokens}
        sizes = {"bytes": buffer.num_bytes, "allocated_bytes": allocated}
        for case, time in measure(buffer, tokens, options.num_sms):
            rows.append(job | sizes | {"case": case, "time_us": time})
        timing.barrier()
        buffer.destroy()
        torch.cuda.empty_cache()
    timing.print_rows(rows)


if __name__ == "__main__":
    main()
