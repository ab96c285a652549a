"""These tests start processes of their own, on EBUF_TEST_DEVICE, and may kill them."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import logging, os, signal, sys, threading, time
import torch, torch.distributed as dist
import elastic_buffer as eb
rank, n, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
device = os.environ.get("EBUF_TEST_DEVICE", "cpu")
signal.signal(signal.SIGINT, signal.default_int_handler)
def failure_of(call):
    try:
        call()
    except eb.Error as error:
        return error
def over_gloo():
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=n)
line = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # gloo prints too
def say(*words):
    print(*words, file=line, flush=True)
"""


class Rank(subprocess.Popen):
    def heard(self):
        """The next line that it says."""
        return self.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def last_words(self, succeeds=True):
        """Ends its input, and gives what it says from here until it exits."""
        self.stdin.close()
        assert (self.wait(timeout=120) == 0) == succeeds
        return self.stdout.read().strip()


@pytest.fixture
def device():
    return os.environ.get("EBUF_TEST_DEVICE", "cpu")


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def start(tmp_path):
    """Runs `code` as these ranks of a job of `n`, with `values` as its global variables."""
    started = []

    def start(code, ranks, n, **values):
        program = f"{PRELUDE}\nglobals().update({values!r})\n{textwrap.dedent(code)}"
        for rank in ranks:
            job = {"EBUF_RANK": rank, "EBUF_WORLD_SIZE": n, "EBUF_JOB_ID": tmp_path}
            env = os.environ | {name: str(value) for name, value in job.items()}
            command = [sys.executable, "-c", program, rank, n, tmp_path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started.append(Rank(list(map(str, command)), env=env, **pipes))
        return started[-len(ranks) :]

    yield start
    for process in started:
        with process:
            process.kill()
