"""Trains a small mixture of experts over the ranks, beside its dense twin, and compares gradients.

The twin has all experts and all ranks' tokens in one process.

    torchrun --standalone --nproc-per-node 2 train_moe.py [--compile]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import elastic_buffer as eb
from elastic_buffer import autograd, deep_ep

HIDDEN, LOCAL_EXPERTS, TOP_K, TOKENS, STEPS, RATE = 32, 2, 2, 16, 5, 0.05


def route(x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = (x @ gate).softmax(-1).topk(TOP_K)
    return ids, weights


def apply_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """The weighted sum of each row's chosen experts. An id of -1 chooses none."""
    total = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        total = total + (weights * (ids == number)).sum(1, keepdim=True) * (x @ expert).tanh()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    buffer = eb.Buffer(device=args.device)
    rank, n, device = buffer.rank, buffer.num_ranks, buffer.device
    assert dist.group.WORLD is not None
    ep = deep_ep.ElasticBuffer(
        dist.group.WORLD,
        num_max_tokens_per_rank=TOKENS,
        hidden=HIDDEN,
        dtype=torch.float32,
        device=device,
    )

    def loss_of(x: Tensor, target: Tensor, gate: Tensor, experts: Tensor) -> Tensor:
        came = autograd.dispatch(ep, x, *route(x, gate), n * LOCAL_EXPERTS)
        rows = apply_experts(came.rows, came.expert_ids, came.weights, experts)
        return (autograd.combine(rows, came.routing) - target).square().sum() / TOKENS

    if args.compile:
        loss_of = torch.compile(loss_of, backend=args.compile, fullgraph=True, dynamic=True)

    torch.manual_seed(0)  # all ranks draw the same model and the same data
    mine = slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    twin_gate = torch.randn(HIDDEN, n * LOCAL_EXPERTS).to(device).requires_grad_()
    twin_experts = (torch.randn(n * LOCAL_EXPERTS, HIDDEN, HIDDEN) / 8).to(device).requires_grad_()
    gate = twin_gate.detach().clone().requires_grad_()
    experts = twin_experts.detach()[mine].clone().requires_grad_()
    optimiser = torch.optim.SGD([gate, experts, twin_gate, twin_experts], RATE)

    for step in range(STEPS):
        x = torch.randn(n, TOKENS - step, HIDDEN).to(device)
        optimiser.zero_grad()
        loss_of(x[rank].clone(), x[rank].roll(1, -1), gate, experts).backward()
        assert gate.grad is not None
        buffer.all_reduce(gate.grad)  # every rank has a copy of the gate

        x = x.flatten(0, 1)
        outputs = apply_experts(x, *route(x, twin_gate), twin_experts)
        loss = (outputs - x.roll(1, -1)).square().sum() / TOKENS
        loss.backward()
        assert twin_experts.grad is not None
        torch.testing.assert_close(gate.grad, twin_gate.grad, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(experts.grad, twin_experts.grad[mine], rtol=1e-4, atol=1e-4)
        optimiser.step()
        if rank == 0:
            print(f"step {step}: the loss is {loss.item():.3f}, and the gradients are the twin's")

    ep.destroy()
    buffer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
