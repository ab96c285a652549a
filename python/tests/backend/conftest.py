"""These tests run on the 4 ranks of a torchrun job, on EBUF_TEST_DEVICE.

They use the back end as any program would, and so never import the package.
"""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=60 if os.environ.get("EBUF_TEST_DEVICE") != "cuda" else 25)


@pytest.fixture(scope="session", autouse=True)
def device():
    assert "elastic_buffer" not in sys.modules
    dist.init_process_group("ebuf", timeout=TIMEOUT)
    chosen = torch.device(os.environ.get("EBUF_TEST_DEVICE", "cpu"))
    if chosen.type == "cuda":
        chosen = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    yield chosen
    dist.destroy_process_group()


@pytest.fixture
def group():
    """A new group of all ranks, on which no call has been made."""
    made = dist.new_group(timeout=TIMEOUT)
    yield made
    dist.destroy_process_group(made)


@pytest.fixture
def values(device):
    """The same small integers for a seed on every rank, so that any rank knows any result."""

    def values(seed, *shape, dtype=torch.float32):
        generator = torch.Generator().manual_seed(seed)
        real, imaginary = torch.randint(0, 4, (2, *shape), generator=generator)
        return (real + 1j * imaginary if dtype.is_complex else real).to(dtype).to(device)

    return values
