"""These tests run on every rank of a torchrun job, on EBUF_TEST_DEVICE. Gloo is the reference."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb


@pytest.fixture(scope="session", autouse=True)
def device():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    chosen = torch.device(os.environ.get("EBUF_TEST_DEVICE", "cpu"))
    if chosen.type == "cuda":
        chosen = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    yield chosen
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def seed(device):
    torch.manual_seed(dist.get_rank())


@pytest.fixture
def gather():
    """Every rank's value, through gloo."""

    def gather(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    return gather


@pytest.fixture
def buffer(device):
    pipeline = eb.Pipeline(1 << 20, 2)
    with eb.Buffer(None, device, pipeline=pipeline, heap_bytes=8 << 20, timeout=30) as built:
        yield built
        dist.barrier()
