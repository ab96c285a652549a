"""A job of several groups and buffers: its recovery, its spares and its end."""

import signal
import time

import elastic_buffer as eb


def test_a_grid_recovers_in_one_call_with_a_spare(start, monkeypatch):
    monkeypatch.setenv("EBUF_SPARE_ID", eb.unique_id().hex())
    engine = """
        from elastic_buffer.custom_all_reduce import CustomAllreduce
        if spare := eb.Spare.from_env():
            place = spare.join(device)
            job, grid, recovered = place.job, place.grid, place.recovered
            tp, pp = place.buffer("tensor"), place.buffer("pipeline")
            reducer = CustomAllreduce.from_buffer(place.buffer("sums"))
            weights, notes = tp.adopt(4, torch.float32).zero_(), None
            assert eb.Job() is job and not place.groups
            assert "none is 'other'" in str(failure_of(lambda: place.buffer("other")))
        else:
            over_gloo()
            job = eb.Job()
            dist.destroy_process_group()
            grid = job.group.grid(tensor=2, pipeline=2)
            tp = eb.Buffer(grid.tensor, device, heap_bytes=64)
            pp = eb.Buffer(grid.pipeline, device, pipeline=eb.Pipeline(64, 2))
            reducer = CustomAllreduce(job.group, device, name="sums", recoverable=True)
            weights, notes = tp.empty(4, torch.float32).fill_(1 + pp.rank), {"of": rank}
        def step(value):
            x = torch.full((4,), float(value), device=device)
            if grid.pipeline.is_last:
                pp.pp_recv(x, 0)
            tp.all_reduce(x.mul_(weights))
            if grid.pipeline.is_first:
                pp.pp_send(x, 1)
            total = reducer.custom_all_reduce(x)
            for buffer in tp, pp, reducer.buffer:
                buffer.synchronize()
            return total[0].item()
        if not spare:
            while job.num_spares == 0:
                time.sleep(0.005)
            say(step(1))
            input()
            assert failure_of(lambda: step(100))
            recovered = job.recover(
                discard_messages=True, completed_steps=5 + rank, wait_for_spares=60
            )
        notes = tp.copy_state(weights, objects=notes)
        say(job.rank, recovered.lost, recovered.joined, recovered.vacant, recovered.steps)
        say([name for name, _ in recovered.buffers], recovered.epoch("tensor").joined)
        say(grid.tensor.global_ranks, notes, step(2))
        job.group.all_gather(b"")
        job.close()
        """
    *survivors, victim = start(engine, [0, 1, 2, 3], 4)
    monkeypatch.setenv("EBUF_SPARE", "1")
    (spare,) = start(engine, [0], 4)
    assert [each.heard() for each in (*survivors, victim)] == ["20.0"] * 4
    victim.kill()
    for survivor in survivors:
        survivor.tell()
    for rank, each in enumerate([*survivors, spare]):
        assert each.last_words().splitlines() == [
            f"{rank} {[] if each is spare else [3]} [3] [] 5",
            f"['tensor', 'pipeline', 'sums'] {[1] if rank >= 2 else []}",
            f"{[rank & 2, rank | 1]} {{'of': {min(rank, 2)}}} 40.0",
        ]


def test_groups_split_and_buffers_build_after_a_loss(start):
    first, victim, last = start(
        """
        from elastic_buffer import deep_ep
        over_gloo()
        job = eb.Job(dist.group.WORLD)
        whole = eb.Buffer(dist.group.WORLD, device, name="whole")
        pair = job.group.split(rank > 0)
        part = eb.Buffer(pair, device, name="pair")
        dist.destroy_process_group()
        say("ready")
        input()
        while not (error := failure_of(job.status)):
            time.sleep(0.005)
        say(type(error).__name__, error.peer)
        if rank == 2:
            error = failure_of(lambda: (part.barrier(), part.synchronize()))
            say(error.buffer_name, error.peer, error.job_peer, error.job_rank, part.job_rank(0))
        input()
        recovered = job.recover(only_failed=True)
        say(recovered.vacant, job.active_ranks, [name for name, _ in recovered.buffers])
        x = torch.tensor([rank + 1], device=device)
        torch._C._set_deterministic_algorithms(True)  # a new tensor is then not zero by chance
        assert failure_of(lambda: whole.all_gather(x)).kind == "Inactive"
        whole.recover()
        say(whole.all_gather(x, allow_absent=True).tolist(), job.group.all_gather(b"x"))
        torch._C._set_deterministic_algorithms(False)

        error = failure_of(lambda: job.group.split("red" if rank == 0 else 0))
        assert isinstance(error, eb.errors.InvalidArgumentError) and "color" in str(error)
        assert failure_of(lambda: eb.Buffer(None, device, name=rank or "a")).kind == error.kind
        rest = job.group.split(0, -rank)
        say(rest.global_ranks, eb.Buffer(rest, device).all_gather(x).tolist())
        ep = deep_ep.ElasticBuffer(
            rest, None, 0, 8, 256, device=device, name="experts", recoverable=True
        )
        rows = torch.ones(3, 256, dtype=torch.bfloat16, device=device)
        ids = torch.tensor([[0], [1], [1]], device=device)
        say(ep.buffers[0].name, len(ep.dispatch(rows, ids, num_experts=2)[0]))
        job.group.all_gather(b"")
        """,
        [0, 1, 2],
        3,
    )
    assert [each.heard() for each in (first, victim, last)] == ["ready"] * 3
    victim.kill()
    for survivor in first, last:
        survivor.tell()
        assert survivor.heard() == "PeerError 1"
    assert last.heard() == "pair 0 1 2 1"
    for survivor in first, last:
        survivor.tell()
    for survivor, names, rows in (first, ["whole"], 4), (last, ["whole", "pair"], 2):
        assert survivor.last_words().splitlines() == [
            f"[1] [0, 2] {names}",
            "[1, 0, 3] [b'x', b'', b'x']",
            "[2, 0] [3, 1]",
            f"experts {rows}",
        ]


def test_an_idle_rank_waits_until_a_recovery_and_an_exit_is_no_death(start):
    ranks = start(
        """
        job, x = eb.Job(), torch.full((4,), rank, device=device)
        buffer = eb.Buffer(device=device)
        buffer.set_timeout(0.1 if rank == 1 else 60)
        def request():
            buffer.broadcast(x, 0, no_deadline=True)
            buffer.synchronize()
        time.sleep(0.5 if rank == 0 else 0)
        request()
        job.group.all_gather(b"")
        if rank == 1:
            say(x.tolist(), type(failure_of(request)).__name__)
        buffer.set_timeout(60)
        job.recover()
        if (child := os.fork()) == 0:
            say(failure_of(job.recover).kind, failure_of(lambda: job.group.split(0)).kind)
            sys.exit()
        os.waitpid(child, 0)
        say(job.group.all_gather(b"x"))
        while rank == 1 and job.active_ranks != [1]:
            time.sleep(0.005)
        say(job.status())
        """,
        [0, 1],
        2,
    )
    both = "Forked Forked\n[b'x', b'x']\nNone"
    assert [rank.last_words() for rank in ranks] == [
        both,
        f"[0, 0, 0, 0] JobRecoveringError\n{both}",
    ]


def test_ctrl_c_ends_a_recovery_and_a_spares_wait(start):
    waiter, idler = start(
        """
        job, buffer = eb.Job(), eb.Buffer(device=device)
        if rank == 0:
            for wait in job.recover, lambda: eb.Spare(eb.unique_id()).join(device):
                try:
                    say("waiting")
                    wait()
                except KeyboardInterrupt:
                    say("interrupted")
            assert failure_of(lambda: eb.Spare(b"short")).kind == "InvalidArgument"
            assert failure_of(lambda: job.recover(completed_steps=-1)).kind == "InvalidArgument"
            unplaced = failure_of(lambda: eb.Spare(eb.unique_id(), timeout=0).join(device))
            assert isinstance(unplaced, TimeoutError) and unplaced.kind == "NeverPlaced"
        else:
            input()
        say(job.recover().active, buffer.all_reduce(torch.ones(1, device=device)).item())
        job.group.all_gather(b"")
        # The recovery has cleared the interruption, so that `close` raises a later failure.
        if rank == 1:
            job.abort()
        job.group.all_gather(b"")
        while not failure_of(job.status):
            time.sleep(0.005)
        say(type(failure_of(job.close)).__name__, failure_of(job.status))
        """,
        [0, 1],
        2,
    )
    for _ in range(2):
        assert waiter.heard() == "waiting"
        time.sleep(0.3)
        waiter.send_signal(signal.SIGINT)
        assert waiter.heard() == "interrupted"
    idler.tell()
    assert idler.last_words() == "[0, 1] 2.0\nNoneType the job is closed"
    assert waiter.last_words() == "[0, 1] 2.0\nAbortedError the job is closed"
