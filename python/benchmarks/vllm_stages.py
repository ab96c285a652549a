"""Times a tensor dictionary between two of vLLM's stages, with the plug-in and without.

    EBUF_PLUGIN=1 torchrun --standalone --nproc-per-node 2 vllm_stages.py

The stock path sends the keys through gloo and the tensors through NCCL. A figure is half of a round
trip, in wall time until the GPU is idle. It prints JSON, and exits with 1 if a result is wrong.
"""

import functools
import os
import time
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.plugins import load_general_plugins

import timing

HIDDEN, TRIPS, SAMPLES = 7168, 50, 7


def measure(group: Any, tokens: int) -> float:
    rows = torch.arange(tokens * HIDDEN, device=group.device).view(tokens, HIDDEN).bfloat16()
    sent, samples = {"hidden_states": rows, "residual": -rows}, []
    receive = functools.partial(group.recv_tensor_dict, 1 - group.rank_in_group)
    for _ in range(SAMPLES):
        timing.barrier()
        start = time.perf_counter()
        for _ in range(TRIPS):
            came = sent if group.is_first_rank else receive()
            group.send_tensor_dict(came)
            came = receive() if group.is_first_rank else came
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / (2 * TRIPS))
        if not all(torch.equal(came[key], sent[key]) for key in sent):
            raise SystemExit(f"a dictionary of {tokens} tokens is wrong")
    return timing.slowest(samples)


def main() -> None:
    load_general_plugins()
    gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(gpu)
    parallel_state.init_distributed_environment(2, int(os.environ["RANK"]), "env://", gpu, "gloo")
    rows: list[timing.Row] = []
    for case, is_ours in ("plug-in", True), ("stock", False):
        group = parallel_state.init_model_parallel_group(
            [[0, 1]], gpu, "nccl", group_name="pp", use_device_communicator=is_ours
        )
        for tokens in 1, 64, 2048:
            rows.append({"case": case, "num_tokens": tokens, "time_us": measure(group, tokens)})
        timing.barrier()
        group.destroy()
    timing.print_rows(rows)


if __name__ == "__main__":
    main()
