"""Calls that must give an error on all ranks, and never a result."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

import elastic_buffer as eb
from elastic_buffer import errors
from elastic_buffer.custom_all_reduce import CustomAllreduce


def fails(buffer, call, error, match=None):
    with pytest.raises(error, match=match):
        call()
        buffer.synchronize()
    buffer.recover()


class Raises:
    """An argument whose first use raises."""

    def __init__(self, error):
        self.error = error

    def __len__(self):
        raise self.error


@pytest.mark.parametrize("raised", [RuntimeError, MemoryError, KeyboardInterrupt])
def test_after_any_exception_no_call_pairs_with_the_next(buffer, device, rank, n, raised):
    def step(number, sizes):
        x = torch.full((n,), number, device=device)
        got = buffer.all_to_all(x, send_sizes=sizes, recv_sizes=[1] * n)
        buffer.synchronize()
        return got.tolist()

    if rank == 0:
        with pytest.raises(raised):
            step(1, Raises(raised))
    with pytest.raises(errors.InvalidArgumentError, match=f"all_to_all: {raised.__name__}"):
        step(2 if rank == 0 else 1, [1] * n)
    buffer.recover()
    assert step(3, [1] * n) == [3] * n


def test_an_exception_in_the_custom_all_reduce_fails_it_on_all_ranks(device, rank, n):
    reducer, x = CustomAllreduce(None, device, recoverable=True), torch.ones(8, device=device)
    error = AttributeError if rank == 1 else errors.InvalidArgumentError
    fails(reducer.buffer, lambda: reducer.custom_all_reduce(None if rank == 1 else x), error)
    assert reducer.custom_all_reduce(x).eq(n).all()
    reducer.close()


@pytest.mark.parametrize(
    ("change", "error"),
    [(lambda x: x.to("meta"), errors.DeviceError), (lambda x: x[1:], errors.InvalidArgumentError)],
)
def test_an_output_that_a_mode_has_changed_is_refused(device, change, error):
    class Changes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return change(result) if function is torch.empty else result

    reducer, x = CustomAllreduce(None, device, recoverable=True), torch.ones(8, device=device)
    with Changes():
        unchanged = reducer.custom_all_reduce(x)
    assert unchanged.tolist() == [reducer.world_size] * 8
    dist.barrier()  # a refusal would fail a slower rank's last call too
    torch.use_deterministic_algorithms(True)  # the output then comes from `torch.empty`
    try:
        with Changes(), pytest.raises(error):
            reducer.custom_all_reduce(x)
    finally:
        torch.use_deterministic_algorithms(False)
    reducer.close()


def test_an_exception_in_one_ranks_constructor_fails_all(device, rank):
    for build in eb.Buffer, CustomAllreduce:
        with pytest.raises(errors.InvalidArgumentError, match="cuda:99"):
            build(None, "cuda:99" if rank == 1 else device)


def test_shapes_that_differ_between_ranks_are_refused(buffer, device, rank, n):
    x = torch.ones((n, 2 * n, 8) if rank == 1 else (2 * n, n, 8), device=device)
    symmetric, weight = buffer.empty(x.shape, x.dtype), torch.ones(8, device=device)
    rows, ones = x.view(n, 2, -1) if rank == 1 else x.view(n, -1, 2), [1] * n
    buffer.synchronize()
    dist.barrier()
    for call in [
        lambda: buffer.all_reduce(x),
        lambda: buffer.all_reduce(x.flatten() if rank == 1 else x),
        lambda: buffer.all_reduce(symmetric, algorithm="two-shot-pull"),
        lambda: buffer.all_reduce_rms_norm(x, x.clone(), weight, 1e-6),
        lambda: buffer.all_gather(x),
        lambda: buffer.reduce_scatter(x),
        lambda: buffer.broadcast(x, 0),
        lambda: buffer.reduce(x, 0),
        lambda: buffer.all_to_all(x),
        lambda: buffer.all_to_all(rows, send_sizes=ones, recv_sizes=ones),
    ]:
        fails(buffer, call, errors.MismatchError)


def test_an_output_or_a_weight_of_the_wrong_shape_is_refused(buffer, device, n):
    def new(*shape):
        return torch.ones(shape, device=device)

    x = new(n, 4)
    for call, words in [
        (lambda: buffer.all_reduce(x, out=new(4, n)), "out must have"),
        (lambda: buffer.all_gather(x, 1, out=new(n * n, 4)), "out must have"),
        (lambda: buffer.reduce_scatter(x, out=new(2, 2)), "out must have"),
        (lambda: buffer.all_to_all(x, out=new(2 * n, 2)), "out must have"),
        (lambda: buffer.all_reduce_rms_norm(x, new(4, n), new(4), 1e-6), "residual must have"),
        (lambda: buffer.all_reduce_rms_norm(x, new(n, 4), new(2), 1e-6), "one row"),
        (lambda: buffer.all_reduce_rms_norm(x, new(n, 4), new(4 * n), 1e-6), "one row"),
        (lambda: buffer.all_reduce_rms_norm(x, new(n, 4), new(n, 4), 1e-6), "one row"),
    ]:
        fails(buffer, call, errors.InvalidArgumentError, words)


def test_a_tensor_with_no_memory_of_its_own_is_refused_by_name(buffer, device, rank, n):
    def new():
        return torch.ones(4, 64, device=device)

    def with_storage(size):
        view = new()[1:]
        view.untyped_storage().resize_(size)
        return view

    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    distributed = DTensor.from_local(new(), mesh, [Replicate()])
    for tensor, why in [
        (distributed, "DTensor"),
        (distributed[1:], "DTensor"),
        (AsyncCollectiveTensor(new()), "AsyncCollectiveTensor"),
        (with_storage(0), "freed"),
        (with_storage(1020), "shrunk"),
        (torch._neg_view(new()), "resolve_neg"),
    ]:
        words = f"no memory of its own.*{why}"
        with pytest.raises(errors.InvalidArgumentError, match=words):
            buffer.pp_recv(tensor, (rank - 1) % n)
        call = functools.partial(buffer.all_reduce, tensor if rank == 1 else new())
        fails(buffer, call, errors.InvalidArgumentError, words)
    assert buffer.all_reduce(torch.nn.Parameter(new())).eq(n).all()


def test_the_outputs_of_failed_and_skipped_calls_have_all_one_bits(buffer, device, rank):
    x = torch.ones(8 + (rank == 1), device=device)
    failed, skipped = torch.zeros_like(x), torch.zeros(8, dtype=torch.int64, device=device)
    for call in lambda: buffer.all_reduce(x, out=failed), lambda: buffer.all_reduce(skipped):
        with pytest.raises(errors.MismatchError):
            call()
            buffer.synchronize()
    assert failed.isnan().all() and skipped.eq(-1).all()
