import dataclasses

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import errors


@dataclasses.dataclass
class Step:
    number: int
    hidden: torch.Tensor


def value_of(rank, device):
    hidden = (torch.arange(24.0).view(4, 6) + rank).to(device)
    return {
        "step": Step(rank, hidden),
        "again": hidden,
        "strided": hidden.t()[::2],
        "large": torch.full((5 << 20,), rank, dtype=torch.uint8, device=device),  # over all slots
        "odd": [hidden[1, 2], hidden[:0], hidden.cpu() * 1j, hidden > 9],
        "text": "é\0",
    }


def check(got, rank, device):
    want = value_of(rank, device)
    assert got["again"] is got["step"].hidden and got["step"].number == rank
    assert got["text"] == want["text"]
    for name in "again", "strided", "large", "odd":
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=0)


def test_a_value_goes_along_the_pipeline(buffer, device, rank, n):
    if rank > 0:
        check(buffer.recv_object(rank - 1), rank - 1, device)
    if rank < n - 1:
        buffer.send_object(value_of(rank, device), rank + 1)


def test_non_blocking_calls_let_a_ring_send_first(buffer, device, rank, n):
    sending = buffer.isend_object(value_of(rank, device), (rank + 1) % n)
    receiving = buffer.irecv_object((rank - 1) % n)
    check(receiving.wait(), (rank - 1) % n, device)
    assert sending.wait() is None and sending.is_done()
    assert receiving.wait() is receiving.wait()


def test_a_value_is_broadcast(buffer, device, rank):
    check(buffer.broadcast_object(value_of(rank, device), 1), 1, device)
    check(buffer.ibroadcast_object(value_of(rank, device), 2).wait(), 2, device)


def test_a_value_that_does_not_pickle_changes_nothing(buffer, rank, n):
    with pytest.raises(errors.InvalidArgumentError, match="pickle"):
        buffer.send_object({"f": lambda: 0}, (rank + 1) % n)
    buffer.send_object(rank, (rank + 1) % n)
    assert buffer.recv_object((rank - 1) % n) == (rank - 1) % n


def test_slices_of_a_replicated_tensor_are_gathered(buffer, device, rank, n):
    # A sender has its receiver's number in its own stage. Here one stage has to play both.
    whole = torch.arange(7 * 11.0, device=device).view(7, 11)
    right, left = (rank + 1) % n, (rank - 1) % n
    with eb.Buffer(None, device) as tensor_parallel:
        as_receiver = dataclasses.make_dataclass("Over", ["rank", "num_ranks"])(right, n)
        buffer.send_object({"x": eb.Replicated(whole, as_receiver)}, right)
        assert torch.equal(buffer.recv_object(left, gather_over=tensor_parallel)["x"], whole)
        buffer.send_object(eb.Replicated(whole, tensor_parallel), right)
        with pytest.raises(errors.InvalidArgumentError, match="gather_over"):
            buffer.recv_object(left)
        dist.barrier()


def test_a_shorter_message_gives_its_length(buffer, device, rank, n):
    room, left = torch.full((8,), -1.0, device=device), (rank - 1) % n
    buffer.pp_send(torch.ones(rank, device=device), (rank + 1) % n)
    assert buffer.pp_recv_up_to(room, left).item() == 4 * left
    assert room.tolist() == [1] * left + [-1] * (8 - left)
