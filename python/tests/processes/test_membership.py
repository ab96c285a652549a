"""Deaths and newcomers."""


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
    assert [each.heard() for each in (*first, victim)] == ["ready"] * 3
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
    secret = newcomer.heard()
    for survivor in first:
        assert survivor.heard() == "PeerLost 2 [2] [2, 2, 2, 2]"
        survivor.tell(secret)
    assert newcomer.last_words() == "[0, 1, 2] [7, 7, 7, 7]"
    assert [survivor.last_words() for survivor in first] == ["[2] [7, 7, 7, 7]"] * 2


def test_one_change_admits_several_newcomers(start):
    newcomers = start(
        """
        say((secret := eb.unique_id()).hex())
        buffer = eb.Buffer.join(rank, secret, device)
        say(buffer.all_gather(torch.tensor([rank], device=device)).tolist())
        """,
        [1, 2],
        3,
    )
    (founder,) = start(
        """
        buffer = eb.Buffer(device=device, capacity=3)
        epoch = buffer.change(admit=[(place, bytes.fromhex(input())) for place in (1, 2)])
        say(epoch.joined, buffer.all_gather(torch.tensor([rank], device=device)).tolist())
        """,
        [0],
        1,
    )
    for newcomer in newcomers:
        founder.tell(newcomer.heard())
    assert founder.last_words() == "[1, 2] [0, 1, 2]"
    assert [newcomer.last_words() for newcomer in newcomers] == ["[0, 1, 2]"] * 2


def test_a_lost_expert_is_an_error_until_it_is_moved_or_done_without(start):
    survivor, victim = start(
        """
        from elastic_buffer import deep_ep
        over_gloo()
        ep = deep_ep.ElasticBuffer(
            dist.group.WORLD, num_max_tokens_per_rank=8, hidden=256, device=device, recoverable=True
        )
        (part,) = ep.buffers
        x = torch.ones(3, 256, dtype=torch.bfloat16, device=device)
        ids = torch.tensor([[0], [1], [1]], device=device)
        def layer(**options):
            rows, _, _, handle, _ = ep.dispatch(x, ids, num_experts=2, **options)
            sums = ep.combine(rows, handle)[0]
            part.synchronize()
            return sums[:, 0].int().tolist()
        say(layer())
        input()
        say(failure_of(layer).kind, part.recover().lost)
        for sync in True, False:
            error = failure_of(lambda: layer(do_cpu_sync=sync))
            say(type(error).__name__, error.kind, error.peer, part.recover().lost)
        absent, here = (torch.zeros(size, dtype=torch.int32, device=device) for size in (1, 2))
        say(layer(absent=absent), absent.item())
        say(layer(placement=here))
        """,
        [0, 1],
        2,
    )
    assert [survivor.heard(), victim.heard()] == ["[1, 1, 1]"] * 2
    victim.kill()
    survivor.tell()
    assert survivor.last_words().splitlines() == [
        "PeerLost [1]",
        "PeerError AbsentExpert 1 []",
        "PeerError AbsentExpert 1 []",
        "[1, 0, 0] 2",
        "[1, 1, 1]",
    ]


def test_deep_eps_buffer_recovers_and_takes_in_a_newcomer(start):
    work = """
        from elastic_buffer import deep_ep
        def moe(ep, absent=None):
            x = torch.ones(2, 64, dtype=torch.bfloat16, device=device)
            ids = torch.arange(3, device=device).repeat(2, 1)
            rows, _, _, handle, _ = ep.dispatch(x, ids, num_experts=3, absent=absent)
            sums = ep.combine(rows, handle)[0]
            ep.synchronize()
            return int(sums[0, 0])
        def everything(ep):
            x = torch.full((1, 4), rank, dtype=torch.int32, device=device)
            ep.engram_write(x)
            fetched, _ = ep.engram_fetch(torch.tensor([[2]], device=device))()
            with ep.agrs_new_session():
                gathered, wait = ep.all_gather(x)
                wait()
                ranks = gathered[:, 0, 0].tolist()
            ep.pp_send(x, (rank + 1) % 3)
            ep.pp_recv(x, (rank - 1) % 3)
            return moe(ep), int(fetched[0, 0]), ranks, int(x[0, 0]) == (rank - 1) % 3
    """
    *first, victim = start(
        work
        + """
        over_gloo()
        ep = deep_ep.ElasticBuffer(
            dist.group.WORLD, 8 << 20, 2 << 20, 8, 64, device=device, recoverable=True
        )
        ep.pp_set_config(64, 2)
        ep.agrs_set_config(256, 1)
        say(everything(ep))
        if rank == 2:
            time.sleep(60)
        error = failure_of(lambda: moe(ep))
        absent = torch.zeros(1, dtype=torch.int32, device=device)
        say(error.peer, ep.recover().lost, moe(ep, absent))
        say(ep.change(admit=(2, bytes.fromhex(input()))).joined, everything(ep))
        input()
        say("newcomer" in str(failure_of(lambda: ep.agrs_set_config(4 << 20, 1))))
        """,
        [0, 1, 2],
        3,
    )
    right = "(3, 2, [0, 1, 2], True)"
    assert [each.heard() for each in (*first, victim)] == [right] * 3
    victim.kill()
    (newcomer,) = start(
        work
        + """
        say((secret := eb.unique_id()).hex())
        ep = deep_ep.ElasticBuffer.join(2, secret, device=device)
        say(ep.rank_idx, ep.num_max_tokens_per_rank, everything(ep))
        input()
        """,
        [2],
        3,
    )
    secret = newcomer.heard()
    for survivor in first:
        assert survivor.heard() == "2 [2] 2"
        survivor.tell(secret)
    assert newcomer.heard() == f"2 8 {right}"
    assert [survivor.heard() for survivor in first] == [f"[2] {right}"] * 2
    for survivor in first:
        survivor.tell()
    assert [survivor.last_words() for survivor in first] == ["True"] * 2
