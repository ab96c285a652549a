"""A peer dies under an engine that reads its results, and never asks for a status."""

import re

import pytest

# Both ranks serve three steps. Rank 0 then waits in the fourth, to which rank 1 never comes.
ENGINE = """
from elastic_buffer import deep_ep
from elastic_buffer.custom_all_reduce import CustomAllreduce
over_gloo()
logging.basicConfig(filename=f"{folder}/{rank}.log")
x = torch.ones(4, 256, dtype=torch.bfloat16, device=device)
if interface == "custom_all_reduce":
    reducer = CustomAllreduce(dist.group.WORLD, device, **options)
    buffer = reducer.buffer
    def layer():
        return reducer.custom_all_reduce(x)
else:
    ep = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=4, hidden=256, **options)
    (buffer,), ids = ep.buffers, torch.arange(n, device=device).repeat(4, 1)
    def layer():
        rows, _, _, handle, _ = ep.dispatch(x, ids, num_experts=n, do_cpu_sync=False)
        return ep.combine(rows, handle)[0]
layer()
if in_graph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer()
def step(value):
    x.fill_(value)
    if not in_graph:
        return layer()[0, 0]
    graph.replay()
    return captured[0, 0]
say([step(value).item() for value in (1, 2, 3)])
input()
result = step(4)
say("waiting")
"""

interfaces = pytest.mark.parametrize("interface", ["custom_all_reduce", "deep_ep"])


def lose_rank_1(start, ending, **values):
    survivor, victim = start(ENGINE + ending, [0, 1], 2, **values)
    assert [survivor.heard(), victim.heard()] == ["[2.0, 4.0, 6.0]"] * 2
    survivor.tell()
    assert survivor.heard() == "waiting"
    victim.kill()
    return survivor


@interfaces
@pytest.mark.parametrize("in_graph", [False, True])
def test_the_next_synchronisation_raises_with_the_cause_in_the_log(start, gpu, interface, in_graph):
    ending = """
try:
    say("read", result.item())
except RuntimeError:
    say("raised", open(f"{folder}/0.log").read())
    raise
"""
    survivor = lose_rank_1(start, ending, interface=interface, in_graph=in_graph, options={})
    words = survivor.last_words(succeeds=False)
    assert words.startswith("raised")
    assert re.search("ERROR:elastic_buffer:rank 0 stops all work.*rank 1", words)


def test_the_cause_is_written_though_the_waiting_thread_keeps_the_gil(start, gpu, tmp_path, capfd):
    ending = """
import ctypes
sys.setswitchinterval(1000)
os._exit(ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize() != 0)
"""
    survivor = lose_rank_1(start, ending, interface="custom_all_reduce", in_graph=True, options={})
    assert survivor.last_words(succeeds=False) == ""
    # It is in the log only if the peer died before that wait began.
    written = capfd.readouterr().err + (tmp_path / "0.log").read_text()
    assert re.search("rank 0 stops all work.*rank 1", written)


@interfaces
def test_a_caller_who_means_to_recover_reads_nan_and_keeps_the_gpu(start, gpu, interface):
    ending = """
say(result.item(), step(5).item(), failure_of(buffer.synchronize).kind, buffer.recover().lost)
if interface == "deep_ep":
    ids[:, 1] = -1
say(step(6).item())
buffer.close()
"""
    options = {"recoverable": True}
    survivor = lose_rank_1(start, ending, interface=interface, in_graph=True, options=options)
    assert survivor.last_words() == "nan nan PeerLost [1]\n6.0"
