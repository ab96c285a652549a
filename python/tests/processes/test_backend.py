"""The back end of torch.distributed: its start, its failures and its end."""

import pathlib
import re
import subprocess
import sys

import pytest

START = """
import datetime
from elastic_buffer.distributed import Options, synchronize
logging.basicConfig(filename=f"{folder}/{rank}.log")
def init(seconds=30, **options):
    limit = datetime.timedelta(seconds=seconds)
    dist.init_process_group("ebuf", f"file://{folder}/store", limit, n, rank, **options)
def ones(size=8):
    return torch.ones(size, device=device)
def kind_of(call):
    return failure_of(lambda: (call(), synchronize())).kind
"""


def test_a_program_that_does_not_ask_for_it_is_not_affected():
    program = """
import sys, torch, torch.distributed as dist
assert dist.is_backend_available("ebuf")
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), [name for name in sys.modules if name.startswith("elastic_buffer")])
"""
    ran = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    assert ran.stdout.splitlines()[-1] == "gloo []"


def test_failures_are_errors_on_all_ranks_until_the_job_recovers(start):
    program = """
init(pg_options=Options(recoverable=True))
job, second, tenth = eb.Job(), dist.new_group(), datetime.timedelta(seconds=0.1)
assert eb.Job(second) is job
for group in None, second:
    dist.all_reduce(ones(), group=group)
def given_up():
    dist.all_reduce(ones(), async_op=True).wait(tenth) if rank == 0 else dist.recv(ones(), 0)
def late():
    second.set_timeout(tenth if rank == 0 else 300 * tenth)
    dist.all_reduce(ones(), group=second) if rank == 0 else dist.recv(ones(), 0, second)
kinds = []
for call in [
    lambda: dist.all_reduce(ones(8 + rank)),
    lambda: dist.all_reduce(ones().to_sparse() if rank else ones(), group=second),
    lambda: dist.reduce(ones().cfloat(), 0, dist.ReduceOp.MAX),
    given_up,
    late,
]:
    synchronize()
    job.group.all_gather(b"")
    kinds.append(kind_of(call))
    job.group.all_gather(b"")
    second.set_timeout(300 * tenth)
    job.recover(discard_messages=True)
    dist.all_reduce(x := ones())
    assert x.eq(n).all()
say(*kinds)
if rank == 0:
    say(failure_of(lambda: second.monitored_barrier(tenth)))
dist.barrier()
dist.destroy_process_group()
"""
    first, second = (rank.last_words().split("\n") for rank in start(START + program, [0, 1], 2))
    assert re.fullmatch("CallMismatch InvalidArgument \\w+ Timeout Timeout", first[0])
    assert re.fullmatch("CallMismatch Unsupported \\w+ Aborted Timeout", second[0])
    assert first[1] == "ranks [1] have not come within 0.1 s"


def test_a_killed_peer_never_gives_a_result(start):
    program = """
init()
dist.all_reduce(x := ones())
say(x[0].item())
input()
future = dist.all_reduce(x, async_op=True).get_future()
say("waiting")
try:
    say("read", future.wait()[0][0].item())
except RuntimeError as error:
    say("raised", error, open(f"{folder}/0.log").read())
    raise
"""
    survivor, victim = start(START + program, [0, 1], 2)
    assert [survivor.heard(), victim.heard()] == ["2.0"] * 2
    survivor.tell()
    assert survivor.heard() == "waiting"
    victim.kill()
    assert re.match("(?s)raised.*rank 1 is lost", survivor.last_words(succeeds=False))


def test_after_a_loss_queued_calls_fail_and_only_a_new_group_reduces(start):
    program = """
init(pg_options=Options(recoverable=True))
pair = dist.new_group([1, 2])
dist.all_reduce(ones())
dist.barrier()
job = eb.Job()
if rank == 0:
    for peer in 1, 2:
        dist.recv(torch.ones(1, device="cpu"), peer)
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(ones(), group=pair)
stale = [dist.irecv(ones(), 3 - rank, pair) for _ in range(3)]
dist.send(torch.ones(1, device="cpu"), 0)
while not failure_of(job.status):
    time.sleep(0.01)
active = job.recover(discard_messages=True).active
say(active, failure_of(lambda: dist.all_reduce(ones())))
dist.all_reduce(x := ones(), group=dist.new_group(active))
dist.send(5 * x, 2, pair) if rank == 1 else dist.recv(x, 1, pair)
dist.barrier()
say(x[0].item())
"""
    _, *survivors = start(START + program, [0, 1, 2], 3)
    refusal = "[1, 2] the group has lost rank 0: call new_group with the active ranks"
    assert [it.last_words() for it in survivors] == [f"{refusal}\n2.0", f"{refusal}\n10.0"]


def test_abort_destroy_and_exit(start):
    program = """
init(pg_options=Options(recoverable=rank == 1))
dist.all_reduce(ones())
dist.barrier()
if rank == 0:
    receiving = dist.irecv(ones(), 1) if device == "cuda" else None
    dist.recv(torch.empty(1), 1)
    time.sleep(0.1)
    dist.distributed_c10d._abort_process_group()
else:
    receiving = dist.irecv(ones(), 0)
    dist.send(torch.empty(1), 0)
    say(kind_of(receiving.wait))
    dist.destroy_process_group()
assert "ebuf-torch" not in str(threading.enumerate())
folder += "/again"
os.makedirs(folder, exist_ok=True)
init()
dist.all_reduce(x := ones(10_000_000))
if rank == 0:
    dist.irecv(torch.empty(1), 1)
    dist.isend(x + 1, 1)  # the exit waits for this send, and not for that receive
else:
    time.sleep(1)
    dist.recv(x, 0)
    say(x.unique().tolist())
    input()
"""
    first, second = start(START + program, [0, 1], 2)
    assert [second.heard(), second.heard(), first.last_words()] == ["Aborted", "[3.0]", ""]
    second.tell()
    assert second.last_words() == ""


def test_a_rank_that_aborts_a_moment_later_keeps_its_device(start):
    program = """
init()
dist.all_reduce(ones())
dist.barrier()
receiving = dist.irecv(ones(), 1 - rank)
waiting = dist.barrier(async_op=True) if rank == 1 else None
time.sleep(0.2 + 0.5 * rank)
dist.distributed_c10d._abort_process_group()
say(ones()[0].item())
"""
    assert [it.last_words() for it in start(START + program, [0, 1], 2)] == ["1.0", "1.0"]


def test_a_group_under_a_default_group_of_gloo(start):
    program = """
over_gloo()
say(failure_of(lambda: dist.new_group(backend="ebuf", pg_options={})))
dist.all_reduce(x := ones(), group=dist.new_group(backend="ebuf"))
say(x[0].item())
"""
    for rank in start(START + program, [0, 1], 2):
        assert re.fullmatch("pg_options must be .*, not dict\n2.0", rank.last_words())


def test_a_bound_device_connects_at_once_and_splits(start, gpu):
    program = """
from torch.distributed.device_mesh import init_device_mesh
init(device_id=torch.device("cuda", 0))
x, graph = ones(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(x)
graph.replay()
mesh = init_device_mesh("cuda", (2, 1))
for group in dist.split_group(split_ranks=[[0, 1]]), dist.new_group(), *mesh.get_all_groups():
    dist.all_reduce(x, group=group)
dist.barrier()
say(x[0].item())
dist.destroy_process_group()
"""
    assert [rank.last_words() for rank in start(START + program, [0, 1], 2)] == ["16.0"] * 2


def test_a_batch_is_recognised_in_this_pytorch():
    import torch
    import torch.distributed as dist

    from elastic_buffer.distributed._messages import enclosing_batch

    seen = []

    class Group(dist.ProcessGroup):
        def _get_backend(self, _):
            return None

        def send(self, *_):
            frame = enclosing_batch()
            seen.append(frame and frame.f_locals["p2p_op_list"])

    group, x = Group(0, 2), torch.ones(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "get_global_rank", lambda _, rank: rank)
        batch = [dist.P2POp(dist.isend, x, group=group, group_peer=1)] * 2
        dist.batch_isend_irecv(batch)
        dist.isend(x, group=group, group_dst=1)
    assert seen == [batch, batch, None]


def test_the_example_trains_through_a_death(device):
    example = pathlib.Path(__file__).parents[2] / "examples" / "train_through_a_death.py"
    command = [sys.executable, example, device]
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True)
    assert "ranks [0] are lost" in ran.stdout
    errors = re.findall(r"20 steps, and its weights are within (\S+) of", ran.stdout)
    assert len(errors) == 2 and all(float(error) < 1e-9 for error in errors)


def test_both_ends_of_a_channel_leave_their_pair_at_the_same_message(start):
    program = """
from elastic_buffer.distributed._pairs import Pairs
def build(pair, _):
    return eb.Buffer(pair, device, collectives_bytes=0, messages_bytes=1 << 20)
def move(kind, peer, value=0):
    if taken := pairs.take((kind, peer), 0):
        getattr(taken[0], kind)(x := torch.tensor([value], device=device), taken[1])
        return x.item()
pairs = Pairs(eb.Job().group, build)
moved = [move("send", 0, 5), move("send", 0, 6)] if rank == 2 else []
moved += [move("recv", 2)] if rank == 0 else []
pairs.retire()
moved += [move("recv", 2), move("recv", 2), move("send", 2)] if rank == 0 else [move("send", 0)]
say(*moved, list(pairs.connected))
eb.Job().group.all_gather(b"")
"""
    said = [rank.last_words() for rank in start(program, [0, 1, 2], 3)]
    assert said == ["5 6 None None [2]", "None []", "5 6 None [0]"]
