"""Fixtures for the tests that run on every rank of a torchrun job. Each folder gives `device`."""

import pytest
import torch.distributed as dist


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def n():
    return dist.get_world_size()
