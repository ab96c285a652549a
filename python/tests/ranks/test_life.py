import gc
import json
import threading
import time

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import errors


def test_a_bad_tensor_is_a_typed_error_and_a_send_changes_nothing(buffer, device, rank, n):
    good, following = torch.ones(4, 4, device=device), (rank + 1) % n
    elsewhere = torch.ones(4, device="cpu" if device.type == "cuda" else "meta")
    for tensor, error in [
        (good.t(), errors.NotContiguousError),
        (good.to_sparse(), errors.NotContiguousError),
        (good.to(torch.complex64), errors.DTypeError),
        ([1.0], errors.DTypeError),
        (elsewhere, errors.DeviceError),
        (torch.ones(1 << 20, device=device), errors.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            buffer.pp_send(tensor, following)
    with pytest.raises(errors.InvalidArgumentError, match="pp_recv"):
        buffer.pp_recv(good, -1)
    buffer.send_recv(good, following, got := torch.zeros_like(good), (rank - 1) % n)
    assert torch.equal(got, good)


def test_a_collective_refused_on_one_rank_fails_on_all_until_recover(buffer, device, rank, n):
    good = torch.ones(n, 4, device=device)
    for bad, error, words in [
        (lambda: buffer.all_reduce(good.cfloat()), errors.DTypeError, "not torch.complex64"),
        (lambda: buffer.all_reduce(good.int(), factor=0.5), errors.InvalidArgumentError, "factor"),
        (lambda: buffer.all_reduce(good.t()), errors.NotContiguousError, "contiguous"),
        (lambda: buffer.all_reduce(good, "mean"), errors.InvalidArgumentError, "one of sum"),
        (lambda: buffer.all_gather(good, 2), errors.InvalidArgumentError, "no dimension 2"),
        (lambda: buffer.all_to_all(good[1:]), errors.InvalidArgumentError, "do not divide"),
        (lambda: buffer.all_reduce(good, dist.ReduceOp.SUM), errors.InvalidArgumentError, "str"),
        (lambda: buffer.broadcast(good, -1), errors.InvalidArgumentError, "broadcast"),
        (lambda: buffer.empty(-1, torch.int8), errors.InvalidArgumentError, "not a shape"),
        (lambda: buffer.change(remove=[-1]), errors.InvalidArgumentError, "change"),
    ]:
        with pytest.raises(error if rank == 1 else errors.InvalidArgumentError, match=words) as it:
            bad() if rank == 1 else buffer.all_reduce(good.clone())
            buffer.synchronize()
        assert rank == 1 or it.value.rank == 1
        assert buffer.recover().active == list(range(n))
    assert buffer.all_reduce(good).eq(n).all()


def test_a_setting_that_is_bad_on_one_rank_fails_on_all(device, rank):
    with pytest.raises(errors.InvalidArgumentError, match="pigeon"):
        eb.Buffer(device=device, transport="pigeon" if rank == 1 else "auto")
    with pytest.raises(errors.InvalidArgumentError, match="heap"):
        eb.Buffer(device=device, heap_bytes=-1 if rank == 1 else 0)
    with pytest.raises(errors.MismatchError, match="heap"):
        eb.Buffer(device=device, heap_bytes=rank << 20)
    with pytest.raises(errors.DeviceError):
        eb.Buffer(device="cuda:99")


def test_a_message_of_another_size_is_kept(buffer, device, rank, n):
    previous = (rank - 1) % n
    buffer.pp_send(torch.full((3,), rank, device=device), (rank + 1) % n)
    got = torch.zeros(4, dtype=torch.int64, device=device)
    with pytest.raises(errors.MismatchError, match="24 bytes, but 32") as caught:
        buffer.pp_recv(got, previous)
        buffer.synchronize()
    assert (caught.value.kind, caught.value.peer) == ("SizeMismatch", previous)
    buffer.pp_clear_error(previous)
    buffer.pp_recv(got[:3], previous)
    assert got.tolist() == [previous] * 3 + [-1]  # the refused receive wrote that


def test_a_timeout_names_the_peer_and_closing_tells_those_who_have_not_heard(buffer, device, rank):
    if rank == 0:
        buffer.set_timeout(0.1)
        with pytest.raises(TimeoutError) as caught:
            buffer.pp_recv(torch.empty(1, device=device), 1)
            buffer.synchronize()
        assert caught.value.peer == 1
        assert "pp_recv" in buffer.history()[-1]
    dist.barrier()
    if rank == 0:
        buffer.close()
    else:
        time.sleep(1)  # for the news to arrive, which no call may ask for
        with pytest.raises(TimeoutError):
            buffer.close()


def test_a_vacant_place_fails_a_gather_or_if_allowed_gives_zeros(device, n):
    with eb.Buffer(device=device, capacity=n + 1) as buffer:
        for _ in range(3):  # so that the allocator hands out used memory
            gathered = buffer.all_gather(torch.ones(64, device=device), allow_absent=True)
            assert gathered.tolist() == [1] * 64 * n + [0] * 64
            gathered.fill_(7)
        dist.barrier()
        with pytest.raises(eb.errors.PeerError, match=f"rank {n} is not active"):
            buffer.all_gather(torch.ones(64, device=device))
            buffer.synchronize()
        dist.barrier()


@pytest.mark.parametrize("waiter", ["main", "other"])
def test_a_wait_releases_the_gil(buffer, device, rank, waiter):
    """Rank 1 answers only what another thread of the waiting rank sends."""
    sent, got = torch.tensor([7], device=device), torch.tensor([0], device=device)

    def wait():
        with torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None):
            buffer.pp_recv(got, 1)
            buffer.synchronize()

    def ask():
        time.sleep(0.1)
        buffer.pp_send(sent, 1)

    if rank == 0:
        here, there = (wait, ask) if waiter == "main" else (ask, wait)
        (thread := threading.Thread(target=there)).start()
        here()
        thread.join()
        assert got.item() == 7
    elif rank == 1:
        buffer.pp_recv(got, 0)
        buffer.pp_send(got, 0)


def test_a_symmetric_tensor_is_freed_with_its_last_view_and_outlives_its_buffer(device, n):
    with eb.Buffer(device=device, heap_bytes=1024) as buffer:
        view = buffer.empty((2, 128), torch.float32)[1]
        with pytest.raises(errors.OutOfMemoryError):
            buffer.empty(1, torch.uint8)
        del view
        gc.collect()
        assert buffer.empty((0, 3), torch.int8).shape == (0, 3)
        tensor = buffer.all_reduce(buffer.empty(256, torch.int32).fill_(1))
    assert tensor.eq(n).all()
    with pytest.raises(errors.InvalidArgumentError, match="closed"):
        buffer.barrier()
    buffer.close()


def test_suspend_and_change(buffer, device, rank, n):
    kept = buffer.empty(4, torch.int32).fill_(1)
    buffer.suspend()
    with pytest.raises(eb.Error, match="suspended"):
        buffer.all_reduce(kept)
    buffer.resume()
    with pytest.raises(errors.InvalidArgumentError, match="too few"):
        buffer.change(collectives_bytes=0)
    epoch = buffer.change(pipeline=eb.Pipeline(4 << 20, 1), collectives_bytes=1 << 20)
    assert (epoch.lost, epoch.sent[(rank + 1) % n]) == ([], 0)
    large = torch.full((1 << 20,), rank, dtype=torch.int32, device=device)
    buffer.send_recv(large, (rank + 1) % n, got := torch.empty_like(large), (rank - 1) % n)
    assert got.eq((rank - 1) % n).all() and buffer.all_reduce(kept).eq(n).all()
    buffer.suspend()
    buffer.close()


def test_a_trace_has_the_calls_and_the_annotations(buffer, device, rank, tmp_path):
    profiler, name = eb.Profiler(cupti=False), 'step "1"\\'
    with profiler.record(buffer, tmp_path / "trace.json"), profiler.annotate(name):
        for _ in range(3):
            buffer.all_reduce(torch.ones(8, device=device))
    trace = json.loads((tmp_path / "trace.json").read_text())
    names = [(event.get("cat"), event["name"]) for event in trace["traceEvents"]]
    assert trace["distributedInfo"]["rank"] == rank
    assert names.count(("user_annotation", name)) == 1
    assert sum(kind == "kernel" and "all_reduce" in name for kind, name in names) == 3
    with pytest.raises(eb.Error, match="missing"), profiler.record(buffer, "/dev/null/missing"):
        pass


def test_calls_follow_the_current_stream(buffer, gpu, n):
    x, side = torch.zeros(1000, device=gpu), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        result = buffer.all_reduce(x.fill_(1)).cpu()
    assert result.eq(n).all()


def test_a_graph_replays_between_eager_calls_and_after_a_recovery(buffer, gpu, rank, n):
    x, got, graph = (
        torch.zeros(4096, device=gpu),
        torch.zeros(4096, device=gpu),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        buffer.send_recv(x, (rank + 1) % n, got, (rank - 1) % n)
        gathered = buffer.all_gather(buffer.all_reduce(got * 2))
    for step in range(6):
        x.fill_(step + rank)
        graph.replay()
        assert gathered.eq(2 * sum(range(step, step + n))).all()
        assert buffer.all_reduce(x).eq(sum(range(step, step + n))).all()
        if step == 3:
            dist.barrier()
            buffer.recover()


def test_the_counters_have_each_kind_of_call(buffer, device, rank, n):
    x = torch.ones(8, device=device)
    buffer.all_reduce(x)
    for _ in range(2):
        buffer.pp_send(x[:2], (rank + 1) % n)
        buffer.pp_recv(x[:2], (rank - 1) % n)
    buffer.synchronize()
    dist.barrier()
    buffer.recover()
    counters = buffer.counters()
    assert (counters.collectives, counters.moe) == (eb.Traffic(1, 32), eb.Traffic(0, 0))
    assert counters.sends == counters.receives == eb.Traffic(2, 16)
    assert (counters.recoveries, len(counters.wait_seconds)) == (1, n)
