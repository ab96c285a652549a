"""These tests run an engine's own code on each of four ranks, with EBUF_PLUGIN=1."""

import os

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    chosen = torch.device(os.environ.get("EBUF_TEST_DEVICE", "cpu"))
    if chosen.type == "cuda":
        chosen = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    return chosen


@pytest.fixture
def of(device):
    """A tensor that any rank can work out for any other, of small integers."""

    def of(rank, *shape):
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(-9, 9, shape, generator=generator).bfloat16().to(device)

    return of
