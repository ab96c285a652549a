"""PyTorch's own `nccl` back end, on our library. Each run is three ranks of one scenario.

    ebuf run --nccl -n 3 -- python3 with_torch.py SCENARIO

Under `ebuf run -n` the ranks meet in the folder NCCL_TEST_DIR, and otherwise at MASTER_ADDR.
"""

import copy
import faulthandler
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from loaded import assert_library_is_ours

RANK, SIZE = int(os.environ.get("EBUF_RANK") or os.environ["RANK"]), 3
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
GPU = torch.device("cuda", 0)
WIDTH = 1024


def join(name="job", size=SIZE, **options):
    store = None
    if "EBUF_RANK" in os.environ:
        store = dist.FileStore(f"{os.environ['NCCL_TEST_DIR']}/{name}", size)
    timeout = timedelta(seconds=30)
    dist.init_process_group(
        "nccl", store=store, rank=RANK, world_size=size, timeout=timeout, **options
    )
    total = torch.ones(1, device=GPU)
    dist.all_reduce(total)
    assert total.item() == size
    assert_library_is_ours()
    return store


def data(rank, *shape, dtype=torch.float32):
    """Whole numbers, on the CPU, whose sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def own(*shape, **options):
    return data(RANK, *shape, **options).to(GPU)


def every(*shape, **options):
    return torch.stack([data(rank, *shape, **options) for rank in range(SIZE)])


def expect(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted.to(found.dtype), rtol=0, atol=0)


def reductions():
    op = dist.ReduceOp
    references = {op.SUM: torch.sum, op.PRODUCT: torch.prod, op.MIN: torch.amin, op.MAX: torch.amax}
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.int64):
        for operation, reference in references.items():
            dist.all_reduce(x := own(1001, dtype=dtype), operation)
            expect(x, reference(every(1001), 0))
    dist.all_reduce(x := own(5 << 20) * SIZE, op.AVG)
    expect(x, every(5 << 20).sum(0))
    for factor in (0.5, torch.tensor([0.5], device=GPU)):
        dist.all_reduce(x := own(77), dist._make_nccl_premul_sum(factor))
        expect(x, every(77).sum(0) / 2)
    dist.reduce(x := own(77), dst=1)
    expect(x, every(77).sum(0) if RANK == 1 else data(RANK, 77))
    dist.reduce_scatter_tensor(x := own(50), own(SIZE * 50))
    expect(x, every(SIZE * 50).sum(0).view(SIZE, 50)[RANK])


def copies():
    dist.broadcast(x := own(77), src=2)
    expect(x, data(2, 77))
    dist.all_gather_into_tensor(x := own(SIZE, 77), own(1, 77))
    expect(x, every(77))
    uneven = [own(5 + rank) for rank in range(SIZE)]
    dist.all_gather(uneven, own(5 + RANK))
    expect(torch.cat(uneven), torch.cat([data(rank, 5 + rank) for rank in range(SIZE)]))
    dist.all_to_all_single(x := own(SIZE, 9), own(SIZE, 9))
    expect(x, every(SIZE, 9)[:, RANK])
    # Rank r gets r rows from each.
    dist.all_to_all_single(x := own(SIZE * RANK, 4), own(3, 4), [RANK] * SIZE, [0, 1, 2])
    expect(x, every(3, 4)[:, RANK // 2 : RANK // 2 + RANK].flatten(0, 1))
    parts = list(own(SIZE, 6).clone()) if RANK == 0 else None
    dist.scatter(x := own(6), parts, src=0)
    expect(x, data(0, SIZE, 6)[RANK])
    dist.gather(own(6), parts, dst=0)
    if parts:
        expect(torch.stack(parts), every(6))
    objects = [None] * SIZE
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": rank} for rank in range(SIZE)]


def messages():
    for count in (3, 12 << 20):
        sent, received = own(count), own(count)
        batch = [dist.P2POp(dist.irecv, received, PREVIOUS), dist.P2POp(dist.isend, sent, NEXT)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        expect(received, data(PREVIOUS, count))
    # Outside a batch, PyTorch makes a communicator for each pair.
    x = own(1000)
    if RANK > 0:
        dist.recv(x, PREVIOUS)
    if RANK < SIZE - 1:
        dist.send(x, NEXT)
    expect(x, data(0, 1000))


def subgroups():
    for ranks in ([0, 2], [1]):
        group = dist.new_group(ranks)
        if RANK in ranks:
            dist.all_reduce(x := own(77), group=group)
            expect(x, every(77)[ranks].sum(0))


def graph():
    x, gathered, captured = own(4096), own(SIZE * 4096), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        # These are on two streams, and only the library keeps them in order.
        gathering = dist.all_gather_into_tensor(gathered, x, async_op=True)
        dist.all_reduce(x)
        gathering.wait()
    for scale in (1, 2, 3):
        x.copy_(data(RANK, 4096) * scale)
        captured.replay()
        expect(x, every(4096).sum(0) * scale)
        expect(gathered, every(4096).flatten() * scale)
        dist.barrier()


def calls():
    join()
    for part in (reductions, copies, messages, subgroups, graph):
        part()
        print(f"rank {RANK}: {part.__name__} passed", flush=True)


def splits():
    """With a device given, PyTorch splits the first communicator for each new group."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    join(device_id=GPU, pg_options=options)
    subgroups()
    dist.barrier()


def model_and_batch(rows):
    """Returns a model, a batch, and a copy of the model with the whole batch's gradients."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(SIZE)]
    model, batch = nn.Sequential(*layers).to(GPU), torch.randn(2, rows, WIDTH, device=GPU)
    reference = copy.deepcopy(model)
    nn.functional.mse_loss(reference(batch[0]), batch[1]).backward()
    return model, batch, reference


def expect_gradients(gradients, reference):
    for found, parameter in zip(gradients, reference.parameters(), strict=True):
        largest = parameter.grad.abs().max().item()
        assert largest > 0
        torch.testing.assert_close(found, parameter.grad, rtol=0, atol=1e-3 * largest)


def data_parallel_steps(model, batch, reference, gradient_of):
    for _ in range(3):
        model.zero_grad()
        inputs, targets = batch.chunk(SIZE, dim=1)[RANK]
        nn.functional.mse_loss(model(inputs), targets).backward()
        expect_gradients([gradient_of(it) for it in model.parameters()], reference)


def ddp():
    join()
    model, batch, reference = model_and_batch(SIZE * 16)
    # DDP must replace these weights with rank 0's.
    if RANK > 0:
        nn.init.constant_(model[0][0].bias, RANK)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[0], bucket_cap_mb=5)
    data_parallel_steps(model, batch, reference, lambda it: it.grad)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    join(device_id=GPU)
    model, batch, reference = model_and_batch(SIZE * 16)
    for module in (*model, model):
        fully_shard(module)
    data_parallel_steps(model, batch, reference, lambda it: it.grad.full_tensor())


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    join()
    # Each activation has 40 MiB, more than a communicator's memory for messages.
    model, (inputs, targets), reference = model_and_batch(4 * 10240)
    stage = PipelineStage(model[RANK], RANK, SIZE, GPU)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        model.zero_grad()
        schedule.step(*[inputs][: RANK == 0], target=targets if RANK == SIZE - 1 else None)
        expect_gradients([it.grad for it in model[RANK].parameters()], reference[RANK])


def killed():
    """The survivors abort, keep their CUDA contexts, and go on in a new group."""
    # By default PyTorch's watchdog ends the process, after a minute's wait for reports.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "50"
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    store = join()
    if RANK == 2:
        store.wait(["queued 0", "queued 1"])
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(x := own(1000), async_op=True)
    store.set(f"queued {RANK}", "")
    while not work.is_completed():
        time.sleep(0.01)
    dist.distributed_c10d._abort_process_group()
    torch.cuda.synchronize()
    assert x.cpu().isnan().all(), x
    join("survivors", size=2)
    dist.all_reduce(x := own(1000))
    expect(x, every(1000)[:2].sum(0))


if __name__ == "__main__":
    faulthandler.dump_traceback_later(35, exit=True)
    torch.cuda.set_device(GPU)
    scenarios = {it.__name__: it for it in (calls, splits, ddp, fsdp, pipeline, killed)}
    scenarios[sys.argv[1]]()
    dist.destroy_process_group()
    print(f"rank {RANK}: {sys.argv[1]} passed", flush=True)
