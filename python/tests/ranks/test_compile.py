"""`torch.compile` and the forms with gradients. The reference is eager mode, or one process."""

import pytest
import torch
import torch.distributed as dist

import elastic_buffer as eb
from elastic_buffer import autograd, errors
from elastic_buffer.custom_all_reduce import CustomAllreduce


@pytest.fixture
def buffer(device):
    sizes = {"pipeline": eb.Pipeline(1 << 20, 2), "messages_bytes": 8 << 20, "heap_bytes": 1 << 20}
    with eb.Buffer(None, device, timeout=120, **sizes) as built:
        dist.barrier()
        yield built
        dist.barrier()


def whole(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def test_every_call_compiles_once_for_all_shapes(buffer, device, rank, n):
    right, left = (rank + 1) % n, (rank - 1) % n
    table = buffer.empty((4, 8), torch.float32).fill_(rank)
    reducer = CustomAllreduce.from_buffer(buffer)
    buffer.barrier()

    def step(x):
        total, residual, roots, at_root, came, passed, swapped = (x + i for i in range(7))
        buffer.all_reduce(total, factor=2.0)
        normed = buffer.all_reduce_rms_norm(x, residual, x[0].clone(), 1e-6)
        buffer.broadcast(roots, 1)
        buffer.reduce(at_root, 0, "max")
        buffer.pp_send(x, right)
        buffer.pp_recv(came, left, no_deadline=True)
        buffer.send(x * 2, right)
        buffer.recv(passed, left)
        buffer.send_recv(x * 3, right, swapped, left)
        joined = buffer.all_gather(x)
        return [
            *(total, residual, normed, roots, at_root, came, passed, swapped, joined),
            buffer.all_gather(x, -1, num_sms=2),
            buffer.reduce_scatter(joined),
            buffer.all_to_all(joined),
            buffer.gather(x, 2),
            buffer.scatter(joined, 1, out=torch.empty_like(x)),
            buffer.fetch(table, x[:, 0].long().abs() % (4 * n)),
            reducer.custom_all_reduce(x),
            reducer.custom_all_gather(x),
        ]

    compiled = whole(step)
    for rows in 5, 6, 9:
        x = (10 * torch.randn(rows, 8)).to(device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(x), step(x), rtol=0, atol=0)


def test_inductor_keeps_every_call_in_its_order(buffer, device, rank, n):
    def step(x):
        buffer.all_reduce(x + 1)  # nothing reads this sum
        buffer.pp_send(x, (rank + 1) % n)
        buffer.pp_send(x * 2, (rank + 1) % n)
        first, second = torch.empty_like(x), torch.empty_like(x)
        buffer.pp_recv(first, (rank - 1) % n)
        buffer.pp_recv(second, (rank - 1) % n)
        return buffer.all_reduce(second - first)

    # Only one rank compiles, so any change in the calls is a mismatch with the others.
    total = (whole(step, "inductor") if rank == 0 else step)(torch.ones(3, 8, device=device))
    assert total.eq(n).all() and buffer.completed() == 2


def test_a_call_without_an_operator_runs_between_graphs(buffer, device, rank):
    def step(x):
        return buffer.broadcast_object({"x": x + rank}, 1)["x"] * 2

    assert torch.compile(step, backend="aot_eager")(torch.ones(3, device=device)).eq(4).all()


def test_a_barrier_follows_the_writes_before_it(buffer, device, rank, n):
    def step(table, indices):
        table.add_(rank + 1)
        buffer.barrier()
        return buffer.fetch(table, indices)

    table = buffer.empty((1, 1), torch.float32).zero_()
    rows = torch.compile(step, backend="aot_eager")(table, torch.arange(n, device=device))
    assert rows.flatten().tolist() == list(range(1, n + 1))


def test_any_exception_in_an_operator_fails_all_ranks(buffer, device, rank):
    x = torch.ones(1, device=device).expand(1 << 60 if rank == 1 else 1)
    with pytest.raises(RuntimeError if rank == 1 else errors.InvalidArgumentError):
        autograd.all_reduce(buffer, x)
        buffer.synchronize()
    buffer.recover()
    dist.barrier()
    with pytest.raises(errors.InvalidArgumentError, match="no dimension 5"):
        autograd.all_gather(buffer, x[:1], 5 if rank == 1 else 0)
        buffer.synchronize()
    buffer.recover()


def cases(n):
    """Each call, and what it gives a rank of all ranks' inputs."""
    sizes = [1] * (n - 1) + [n + 1]
    return {
        "sum": (autograd.all_reduce, lambda xs, _: sum(xs)),
        "avg": (lambda b, x: autograd.all_reduce(b, x, "avg"), lambda xs, _: sum(xs) / n),
        "all_gather": (lambda b, x: autograd.all_gather(b, x, 1), lambda xs, _: torch.cat(xs, 1)),
        "reduce_scatter": (
            lambda b, x: autograd.reduce_scatter(b, x, sizes=sizes),
            lambda xs, r: sum(xs).split(sizes)[r],
        ),
        "broadcast": (lambda b, x: autograd.broadcast(b, x, 1), lambda xs, _: xs[1]),
        "reduce": (lambda b, x: autograd.reduce(b, x, 1), lambda xs, r: sum(xs) * (r == 1)),
        "all_to_all": (autograd.all_to_all, lambda xs, r: torch.cat([x.chunk(n)[r] for x in xs])),
        "gather": (
            lambda b, x: autograd.gather(b, x, 1),
            lambda xs, r: torch.cat(xs)[: 2 * n * n * (r == 1)],
        ),
        "scatter": (
            lambda b, x: autograd.scatter(b, x[: 2 * n * (b.rank == 1)], 1, 2),
            lambda xs, r: xs[1].chunk(n)[r],
        ),
    }


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_are_those_of_the_sum_of_all_losses(buffer, device, gather, rank, n, is_compiled):
    x = torch.randn(2 * n, 4)
    inputs = [it.requires_grad_() for it in gather(x)]
    x = x.to(device).requires_grad_()
    for name, (call, reference) in cases(n).items():
        output = (whole(call) if is_compiled else call)(buffer, x)
        torch.testing.assert_close(output.cpu(), reference(inputs, rank), msg=name)
        (ours,) = torch.autograd.grad((output + rank).sin().sum(), x)
        loss = sum((reference(inputs, r) + r).sin().sum() for r in range(n))
        (theirs,) = torch.autograd.grad(loss, inputs[rank], materialize_grads=True)
        torch.testing.assert_close(ours.cpu(), theirs, msg=name)


def test_a_maximum_has_no_gradient(buffer, device):
    with pytest.raises(errors.InvalidArgumentError, match="only a sum"):
        autograd.all_reduce(buffer, torch.ones(2, device=device), "max")
    dist.barrier()
    buffer.recover()
