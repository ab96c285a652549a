"""What needs processes of its own: signals, deaths, newcomers, and the name deep_ep."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist
import elastic_buffer as eb
rank, n, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
device = os.environ.get("EBUF_TEST_DEVICE", "cpu")
signal.signal(signal.SIGINT, signal.default_int_handler)
def over_gloo():
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=n)
line = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # gloo prints too
def say(*words):
    print(*words, file=line, flush=True)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(code, ranks, n):
        for rank in ranks:
            job = {"EBUF_RANK": rank, "EBUF_WORLD_SIZE": n, "EBUF_JOB_ID": tmp_path}
            env = os.environ | {name: str(value) for name, value in job.items()}
            command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), rank, n, tmp_path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(list(map(str, command)), env=env, **pipes))
        return started[-len(ranks) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def heard(process):
    return process.stdout.readline().strip()


def last_words(process):
    words = process.communicate(timeout=60)[0].strip()
    assert process.returncode == 0
    return words


def test_ctrl_c_ends_a_wait_and_a_handler_that_returns_does_not(start):
    waiter, idler = start(
        """
        buffer, x = eb.Buffer(device=device), torch.ones(4, device=device)
        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: say("handled", buffer.check()))
            try:
                say("waiting")
                buffer.all_reduce(x)
                buffer.synchronize()
            except KeyboardInterrupt:
                say("interrupted")
        else:
            sys.stdin.readline()
            try:
                buffer.all_reduce(x)
                buffer.synchronize()
            except eb.errors.AbortedError as error:
                say("aborted by", error.rank)
        buffer.recover()
        say(buffer.all_reduce(x.fill_(1)).sum().item())
        """,
        [0, 1],
        2,
    )
    assert heard(waiter) == "waiting"
    time.sleep(0.3)
    waiter.send_signal(signal.SIGUSR1)
    assert heard(waiter) == "handled None"
    waiter.send_signal(signal.SIGINT)
    assert heard(waiter) == "interrupted"
    assert last_words(idler) == "aborted by 0\n8.0"
    assert last_words(waiter) == "8.0"


def test_ctrl_c_ends_a_set_up_and_install_is_opt_in(start):
    (alone,) = start(
        """
        import importlib.util
        import elastic_buffer.deep_ep as ours
        assert "deep_ep" not in sys.modules
        ours.install()
        ours.install()
        from deep_ep import ElasticBuffer
        assert ElasticBuffer is ours.ElasticBuffer and importlib.util.find_spec("deep_ep")
        sys.modules["deep_ep"] = os
        try:
            ours.install()
        except eb.errors.UnsupportedError:
            say("waiting")
        try:
            eb.Buffer(device=device)
        except KeyboardInterrupt:
            say("interrupted")
        """,
        [0],
        2,
    )
    assert heard(alone) == "waiting"
    time.sleep(0.3)
    alone.send_signal(signal.SIGINT)
    assert last_words(alone) == "interrupted"


def test_the_survivors_go_on_and_take_in_a_newcomer(start):
    *first, victim = start(
        """
        over_gloo()
        buffer = eb.Buffer(device=device, heap_bytes=1024)
        x = buffer.empty(4, torch.int32)
        say("ready")
        if rank == 2:
            time.sleep(60)
        try:
            buffer.all_reduce(x)
            buffer.synchronize()
        except eb.errors.PeerError as error:
            epoch = buffer.recover()
            say(error.kind, error.peer, epoch.lost, buffer.all_reduce(x.fill_(1)).tolist())
        epoch = buffer.change(admit=(2, bytes.fromhex(sys.stdin.readline())))
        say(epoch.joined, buffer.all_reduce(x.fill_(1)).tolist())
        """,
        [0, 1, 2],
        3,
    )
    assert [heard(each) for each in (*first, victim)] == ["ready"] * 3
    victim.kill()
    (newcomer,) = start(
        """
        say((secret := eb.unique_id()).hex())
        buffer = eb.Buffer.join(2, secret, device)
        say(buffer.active_ranks, buffer.all_reduce(buffer.adopt(4, torch.int32).fill_(5)).tolist())
        """,
        [2],
        3,
    )
    secret = heard(newcomer)
    for survivor in first:
        assert heard(survivor) == "PeerLost 2 [2] [2, 2, 2, 2]"
        print(secret, file=survivor.stdin, flush=True)
    assert last_words(newcomer) == "[0, 1, 2] [7, 7, 7, 7]"
    assert [last_words(survivor) for survivor in first] == ["[2] [7, 7, 7, 7]"] * 2
