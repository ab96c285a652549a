"""PyTorch's and Hugging Face's parallel training. The reference is the same program on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def gloo():
    return dist.new_group(backend="gloo")


@pytest.fixture
def compare(gloo, device):
    """Checks that `train(group, device)` gives the same tensors on both back ends."""

    def compare(train, tolerance=1e-9):
        ours = [whole(tensor) for tensor in train(dist.group.WORLD, device)]
        theirs = [whole(tensor) for tensor in train(gloo, CPU)]
        assert ours and all(tensor.any() for tensor in ours)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)

    return compare


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(30, 501), nn.Tanh(), nn.Linear(501, 301), nn.Linear(301, 1))


def descend(model, rank, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        model(random(10 * step + rank, 8, 30).to(device)).square().mean().backward()
        optimizer.step()
    return model.parameters()


@pytest.mark.parametrize("variant", ["plain", "unused parameters", "hook"])
def test_ddp(compare, rank, variant):
    def train(group, device):
        model = mlp(rank).to(device, torch.float64)
        if has_unused := variant == "unused parameters":
            model.unused = nn.Parameter(random(rank, 3).to(device))
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, bucket_cap_mb=0.1, find_unused_parameters=has_unused
        )
        if variant == "hook":
            model.register_comm_hook(group, default_hooks.allreduce_hook)
        return descend(model, rank, device)

    compare(train)


def test_fsdp2(compare, rank):
    def train(group, device):
        model, mesh = mlp(0).to(device, torch.float64), DeviceMesh.from_group(group, device.type)
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        return descend(model, rank, device)

    compare(train)


def test_1f1b_with_activations_larger_than_the_memory_for_messages(compare, rank, n):
    microbatches, rows, width = 5, 1 << 20, 5  # 40 MiB each

    def train(group, device):
        torch.manual_seed(rank)
        layer = nn.Linear(width, width).to(device, torch.float64)
        stage = PipelineStage(layer, rank, n, device, group=group)
        schedule = Schedule1F1B(stage, microbatches, loss_fn=nn.functional.mse_loss)
        data = random(0, microbatches * 64, width).to(device)
        if rank in (0, n - 1):
            data = data.repeat_interleave(rows // 64, 0)
        inputs, targets = [data] * (rank == 0), {"target": data} if rank == n - 1 else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        return [parameter.grad for parameter in layer.parameters()]

    compare(train)


def test_a_hugging_face_model_with_a_tp_plan(compare, monkeypatch, tmp_path, rank, n):
    transformers = pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=n,
    )
    dist.broadcast_object_list(folder := [tmp_path], 0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder[0])
    dist.barrier()
    tokens = torch.randint(64, (2, 12))

    def train(group, device):
        monkeypatch.setenv("LOCAL_RANK", str(device.index or 0))
        model = transformers.LlamaForCausalLM.from_pretrained(
            folder[0],
            distributed_config={"tp_plan": "auto", "tp_size": n},
            device_mesh=DeviceMesh.from_group(group, device.type),
        )
        weight = model.model.layers[0].mlp.up_proj.weight
        assert (weight.to_local() if isinstance(weight, DTensor) else weight).shape == (64 / n, 32)
        output = model(tokens.to(device), labels=tokens.to(device))
        output.loss.backward()
        return [output.logits, *(parameter.grad for parameter in model.parameters())]

    compare(train, tolerance=1e-5)
