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
