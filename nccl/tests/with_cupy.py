"""CuPy's binding of NCCL, on our library. The ranks meet in the folder NCCL_TEST_DIR.

ebuf run --nccl -n 3 -- python3 with_cupy.py
"""

import os
import pickle
import time
from pathlib import Path

import cupy
import numpy
from cupy.cuda import nccl

from loaded import assert_library_is_ours

RANK, SIZE, COUNT = int(os.environ["EBUF_RANK"]), 3, 30003
STREAM = cupy.cuda.Stream.null.ptr


def shared_id():
    path = Path(os.environ["NCCL_TEST_DIR"], "id")
    if RANK == 0:
        path.with_suffix(".new").write_bytes(pickle.dumps(nccl.get_unique_id()))
        path.with_suffix(".new").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return pickle.loads(path.read_bytes())


def check(comm, dtype, code):
    every = numpy.random.default_rng(0).integers(1, 6, (SIZE, COUNT)).astype(dtype)
    ours, part = cupy.asarray(every[RANK]), COUNT // SIZE

    def expect(wanted, call):
        output = cupy.asarray(numpy.zeros(wanted.shape, dtype))
        call(ours.data.ptr, output.data.ptr)
        numpy.testing.assert_array_equal(output.get(), wanted)

    def ring(sent, received):
        nccl.groupStart()
        comm.recv(received, COUNT, code, (RANK - 1) % SIZE, STREAM)
        comm.send(sent, COUNT, code, (RANK + 1) % SIZE, STREAM)
        nccl.groupEnd()

    total, add = every.sum(0), nccl.NCCL_SUM
    expect(total, lambda *both: comm.allReduce(*both, COUNT, code, add, STREAM))
    expect(every.prod(0), lambda *both: comm.allReduce(*both, COUNT, code, nccl.NCCL_PROD, STREAM))
    expect(total * (RANK == 1), lambda *both: comm.reduce(*both, COUNT, code, add, 1, STREAM))
    expect(every[2], lambda *both: comm.broadcast(*both, COUNT, code, 2, STREAM))
    expect(every, lambda *both: comm.allGather(*both, COUNT, code, STREAM))
    shard = total.reshape(SIZE, part)[RANK]
    expect(shard, lambda *both: comm.reduceScatter(*both, part, code, add, STREAM))
    expect(every[RANK - 1], ring)


def main():
    cupy.cuda.Device(0).use()
    comm = nccl.NcclCommunicator(SIZE, shared_id(), RANK)
    assert_library_is_ours()
    assert (comm.rank_id(), comm.size(), comm.device_id()) == (RANK, SIZE, 0)
    check(comm, "float16", nccl.NCCL_FLOAT16)
    check(comm, "float64", nccl.NCCL_FLOAT64)
    check(comm, "int8", nccl.NCCL_INT8)
    check(comm, "uint32", nccl.NCCL_UINT32)
    same = comm.commSplit(0, RANK)
    check(same, "float32", nccl.NCCL_FLOAT32)
    comm.check_async_error()
    same.destroy()
    comm.destroy()
    print(f"rank {RANK}: CuPy passed", flush=True)


if __name__ == "__main__":
    main()
