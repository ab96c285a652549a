"""A forked child is harmless."""


def test_a_childs_calls_are_refused_and_its_exit_changes_nothing(start):
    ranks = start(
        """
        from elastic_buffer.custom_all_reduce import CustomAllreduce
        buffer = eb.Buffer(device=device, pipeline=eb.Pipeline(64, 1), heap_bytes=64)
        reducer, x = CustomAllreduce(None, device), buffer.empty(4, torch.float32).fill_(1)
        calls = [
            lambda: buffer.all_reduce(x),
            lambda: buffer.all_reduce(None),
            lambda: buffer.pp_send(x, 1 - rank),
            lambda: buffer.empty(1, torch.int8),
            lambda: reducer.custom_all_reduce(x),
            buffer.synchronize,
            buffer.abort,
            buffer.recover,
        ]
        for is_active in False, True:
            if (child := os.fork()) == 0:
                if is_active:
                    say(*{type(failure_of(call)).__name__ for call in calls}, buffer.close())
                sys.exit()
            os.waitpid(child, 0)
        say(reducer.custom_all_reduce(buffer.all_reduce(x)).tolist())
        """,
        [0, 1],
        2,
    )
    assert [rank.last_words() for rank in ranks] == ["ForkedError None\n[4.0, 4.0, 4.0, 4.0]"] * 2


def test_a_child_does_not_hide_its_parents_death(start):
    survivor, victim = start(
        """
        from elastic_buffer import deep_ep
        over_gloo()
        ep = deep_ep.ElasticBuffer(dist.group.WORLD, 1 << 22, device=device, recoverable=True)
        if rank == 1 and os.fork() == 0:
            say(failure_of(ep.barrier).kind)
            sys.stdin.read()
            os._exit(0)
        if rank == 1:
            signal.pause()
        say("ready")
        error = failure_of(lambda: ep.barrier(with_cpu_sync=True))
        say(error.kind, ep.buffers[0].recover().active)
        """,
        [0, 1],
        2,
    )
    assert (survivor.heard(), victim.heard()) == ("ready", "Forked")
    victim.kill()
    assert survivor.last_words() == "PeerLost [0]"
