import functools

import pytest
import torch
import torch.distributed as dist

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)

# More float32 values than a group's whole memory for messages holds.
LARGE = 10_000_001


@pytest.fixture
def large(device):
    return lambda seed: torch.arange(seed, seed + LARGE, dtype=torch.float32, device=device)


def test_two_ranks_begin_with_a_message_while_the_others_wait(group, large, rank):
    x = large(rank)
    if rank == 1:
        dist.send(x, 3, group)
    elif rank == 3:
        assert dist.recv(x, 1, group) == 1
    dist.barrier(group)
    same(x, large(1 if rank == 3 else rank))


def test_two_ranks_begin_with_messages_while_the_others_are_elsewhere(group, values, rank):
    sent, got = [values(i, 9) for i in range(3)], [values(99, 9) for _ in range(3)]
    if rank == 1:
        works = [dist.isend(x, 3, group) for x in sent[:2]]
    elif rank == 3:
        dist.recv(got[0], 1, group)
    dist.barrier()  # of another group
    # On a GPU this builds the group's buffer, with one message still in the pair's.
    dist.all_reduce(values(rank, 9), group=group)
    if rank == 1:
        assert all(work.wait() for work in [*works, dist.isend(sent[2], 3, group)])
    elif rank == 3:
        receives = [dist.P2POp(dist.irecv, x, 1, group) for x in got[1:]]
        assert all(work.wait() for work in dist.batch_isend_irecv(receives))
        same(got, sent)


def test_a_peers_messages_arrive_in_order(values, rank):
    def tensors(seed):
        plain = [values(seed + size, size) for size in (0, 1, 70_000)]
        return [*plain, values(seed, 5, 7).t(), values(seed, 9, dtype=torch.complex128)]

    sent, got = tensors(rank), tensors(99)
    if rank % 2:
        works = [dist.irecv(x, rank ^ 1) for x in got]
    else:
        works = [dist.isend(x, rank ^ 1) for x in sent]
    assert all(work.wait() for work in works)
    same(got, tensors(rank ^ 1 if rank % 2 else 99))


def test_a_large_isend_holds_up_neither_a_collective_nor_an_irecv(group, large, values, rank, n):
    x, got, following = values(rank, 9), large(99), (rank + 1) % n
    dist.all_reduce(x.clone(), group=group)
    # Nothing else refers to the tensor that is sent.
    sending = dist.isend(large(rank), following, group)
    dist.all_reduce(x, group=group)
    assert not sending.is_completed()
    dist.all_reduce(torch.zeros(1), group=group)
    receiving = dist.irecv(got, (rank - 1) % n, group)
    assert receiving.wait() and sending.wait()
    same(got, large((rank - 1) % n))
    same(x, sum(values(peer, 9) for peer in range(n)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_progresses_in_any_order(group, large, values, rank, n, order):
    got = [large(99), *(values(99, 14)[::2] for _ in range(n))]
    sends = [(large(rank), (rank + 1) % n), *((values(rank + to, 7), to) for to in range(n))]
    recvs = zip(got, [(rank - 1) % n, *range(n)], strict=True)
    sending = [dist.P2POp(dist.isend, x, peer, group) for x, peer in sends]
    receiving = [dist.P2POp(dist.irecv, x, peer, group) for x, peer in recvs]
    first, second = [sending, receiving][::order]
    works = dist.batch_isend_irecv(first + second)
    assert len(works) == len(first + second) and all(work.wait() for work in works)
    same(got, [large((rank - 1) % n), *(values(peer + rank, 7) for peer in range(n))])


def test_messages_can_be_coalesced(large, device, rank):
    got = large(99)
    with dist._coalescing_manager(device=device):
        dist.isend(large(rank), rank ^ 2)
        dist.irecv(got, rank ^ 2)
    same(got, large(rank ^ 2))


@pytest.mark.parametrize("use_batch", [False, True])
def test_objects(device, rank, use_batch):
    objects = [rank, {"text": "x" * 1000 * rank}]
    exchange = dist.recv_object_list if rank % 2 else dist.send_object_list
    exchange(objects, rank ^ 1, device=device, use_batch=use_batch)
    assert objects == [rank & 2, {"text": "x" * 1000 * (rank & 2)}]


def test_what_is_not_supported_is_refused_by_name_and_changes_nothing(values, rank):
    x = values(rank, 9)
    for call, words in [
        (lambda: dist.isend(x, rank ^ 1, tag=7), "tags are not supported"),
        (lambda: dist.irecv(x, rank ^ 1, tag=7), "tags are not supported"),
        (lambda: dist.recv(x), "any source is not supported"),
        (lambda: dist.isend(x.to_sparse(), rank ^ 1), "sparse"),
        (lambda: dist.isend(x, group_dst=4), "no rank 4"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
    dist.recv(x, rank ^ 1) if rank % 2 else dist.send(x, rank ^ 1)
    same(x, values(rank & 2, 9))


def test_an_irecv_does_not_hold_up_a_later_isend(group, values, rank):
    got, sent = values(99, 7, 5).short(), values(rank, 5, 7).short().t()
    works = [dist.irecv(got, rank ^ 1, group), dist.isend(sent, rank ^ 1, group)]
    assert all(work.wait() for work in works)
    same(got, values(rank ^ 1, 5, 7).short().t())
