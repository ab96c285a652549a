"""`Buffer`: building it, its symmetric tensors, recovery and closing."""

import math
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, cast, overload

import torch

from . import _job, _native, _registry
from ._counters import Counters, Traffic
from ._device import ANY, INTEGERS, Device, DeviceLike
from ._group import Group, GroupHandle
from ._objects import Objects
from ._refusals import collective, describe, local
from ._reports import Epoch
from .errors import DTypeError, Error, InvalidArgumentError, UnsupportedError

Transport: TypeAlias = Literal["auto", "proxy", "tcp", "verbs"]
Newcomer: TypeAlias = tuple[int, bytes]
T = TypeVar("T")

COLLECTIVES_BYTES = 16 << 20


@dataclass(frozen=True)
class Pipeline:
    """The message slots in each direction, with `peers` or else the ring's two neighbours."""

    max_tensor_bytes: int
    max_inflight_tensors: int
    peers: Sequence[int] | None = None


def unique_id(address: str | None = None) -> bytes:
    """A secret that names a newcomer, or a job for its spares.

    Across hosts it needs a "host:port" of the newcomer's, or of one of the job's hosts.
    """
    return _native.unique_id(address)


def _release(native: _native.Buffer, in_use: list[Any]) -> None:
    native.release()
    in_use.clear()


class Buffer(Objects):
    """One rank's end of a job's communication. It must outlive the CUDA graphs that use it."""

    name: str | None
    """The name by which errors, logs, traces and spares know the buffer."""

    def __init__(
        self,
        group: _job.GroupLike = None,
        device: DeviceLike = None,
        *,
        name: str | None = None,
        pipeline: Pipeline | None = None,
        collectives_bytes: int = COLLECTIVES_BYTES,
        messages_bytes: int = 0,
        heap_bytes: int = 0,
        host_heap_bytes: int = 0,
        capacity: int | None = None,
        num_sms: int | None = None,
        timeout: float | None = None,
        silence_limit: float | None = None,
        transport: Transport = "auto",
        rank_order: bool = False,
        all_pairs: bool = False,
    ) -> None:
        """Builds the buffer, on all ranks of `group` together.

        `group` is a `Group`, a `Rendezvous`, or any of `torch.distributed`'s, which carries only
        the set-up. By default it is that of `Job()` if that has been called, or else the default
        group, or else the launcher's job. `device` is by default the current GPU, or the CPU if
        there is none. `send` and `recv` need `messages_bytes`, of which 32 MiB is plenty. Times are
        in seconds. With `rank_order`, sums have the same bits on any network. The other settings
        are those of the Rust crate's `Builder`.
        """
        with _job.checking_arguments(group):
            self._device = Device(device)
            slots = pipeline and (
                pipeline.max_tensor_bytes,
                pipeline.max_inflight_tensors,
                pipeline.peers,
            )
        self._build(
            _job.form(group, self._device.gpu),
            name=name,
            pipeline=slots,
            collectives=collectives_bytes,
            messages=messages_bytes,
            heap=heap_bytes,
            host_heap=host_heap_bytes,
            capacity=capacity,
            num_sms=num_sms,
            timeout=timeout,
            silence_limit=silence_limit,
            transport=transport,
            rank_order=rank_order,
            all_pairs=all_pairs,
        )

    @classmethod
    def join(
        cls,
        rank: int,
        id: bytes,
        device: DeviceLike = None,
        *,
        num_sms: int | None = None,
        timeout: float | None = None,
    ) -> "Buffer":
        """Waits until a running job calls `change(admit=(rank, id))`, and takes its settings."""
        return cls._of((rank, id), device, num_sms=num_sms, timeout=timeout)

    @classmethod
    def _of(
        cls, origin: GroupHandle | Newcomer, device: DeviceLike, **settings: object
    ) -> "Buffer":
        buffer = cls.__new__(cls)
        buffer._device = Device(device)
        buffer._build(origin, **{"collectives": 0, **settings})
        return buffer

    @classmethod
    def _wrap(cls, native: _native.Buffer, device: DeviceLike, job: _job.Job) -> "Buffer":
        buffer = cls.__new__(cls)
        buffer._device = Device(device)
        buffer._own(native, job)
        return buffer

    def _build(self, origin: GroupHandle | Newcomer, **settings: object) -> None:
        source = origin._native if isinstance(origin, GroupHandle) else origin
        native = _native.Buffer(source, self._device.gpu, settings)
        self._own(native, origin.job if isinstance(origin, Group) else None)

    def _own(self, native: _native.Buffer, job: _job.Job | None) -> None:
        self._native, self.name = native, native.name()
        self.rank, self.num_ranks, _ = native.rank_info()
        self._has_vacancy = len(self.active_ranks) < self.num_ranks
        self._has_left = False
        self._sending, self._key = [], _registry.add(self)
        # This also runs at exit, or the peers would take this rank for dead.
        self._release = weakref.finalize(self, _release, native, self._sending)
        if job:
            job._buffers[id(self)] = self

    def _begin_epoch(self, active: Sequence[int] | None = None) -> None:
        """Resets what the package keeps for one epoch, after any recovery or change."""
        self._native.begin_epoch()
        self._has_vacancy = len(self.active_ranks if active is None else active) < self.num_ranks

    def _enter(self, row: "_native._Epoch") -> Epoch:
        epoch = Epoch._of(row)
        self._begin_epoch(epoch.active)
        return epoch

    @property
    def device(self) -> torch.device:
        """The device that the buffer's tensors must be on."""
        return self._device.torch

    @property
    def active_ranks(self) -> list[int]:
        """The ranks of this epoch."""
        return list(self._native.ranks())

    @local
    def job_rank(self, rank: int) -> int | None:
        """The job's number for one of the buffer's ranks. A newcomer's slot has none."""
        return self._native.job_rank(rank)

    @collective
    def empty(
        self, shape: int | Sequence[int], dtype: torch.dtype, *, on_host: bool = False
    ) -> torch.Tensor:
        """A symmetric tensor from the heap, on which large collectives skip their copies.

        This is collective, and waits for the current stream. A collective's tensors must lie at
        the same offset on all ranks, if they are symmetric. Keep the tensor until other streams
        are done with it: `record_stream` does not cover it.

        With `on_host` it takes `host_heap_bytes`. It is then the device's tensor, in host memory.
        """
        self.synchronize()  # queued work may still use a freed tensor, whose memory is reused
        return self._symmetric(shape, dtype, lambda size: self._native.alloc(size, on_host))

    @collective
    def mem_pool(self, num_bytes: int) -> "torch.cuda.MemPool":
        """A pool for `torch.cuda.use_mem_pool`, with so many bytes of the heap. This is collective.

        A large all-reduce, all-gather or reduce-scatter skips its copies where every rank's tensors
        are from such a pool, at whatever offsets. PyTorch takes 2 MiB at a time for tensors of up
        to 1 MiB, and 20 MiB for those of up to 10.
        """
        if self._device.gpu is None:
            raise UnsupportedError("PyTorch has memory pools only on GPUs")
        from ._pool import HeapPool  # a PyTorch for CPUs has no class to derive it from

        self.synchronize()
        memory = self._native.pool(num_bytes)
        self._device.reader.add_pool(memory.address, num_bytes)
        with torch.cuda.device(self.device):
            return HeapPool(memory)

    @local
    def fetch(
        self,
        table: torch.Tensor,
        indices: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """The rows of the ranks' symmetric `table` that the int32 or int64 `indices` name.

        Rank r has the rows from `r * len(table)` on. Put a `barrier` between a fetch and any write
        to the table. Between hosts a fetch is collective, so let all ranks make each one.
        """
        borrow = self._device.borrow
        try:
            raw_table = borrow(table, ANY, "the table", (None, None))
            raw_indices = borrow(indices, INTEGERS, "the indices")
            shape = (*indices.shape, table.shape[1])
            out = table.new_empty(shape) if out is None else out
            tensors = raw_table, raw_indices, borrow(out, ANY, "out", shape)
        except BaseException as error:
            if not self._native.is_all_mapped():
                self._refuse(describe("fetch", error))
            raise
        self._native.fetch(tensors, self._device.options(num_sms))
        return out

    @local
    def adopt(self, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """On a newcomer or a spare: its part of the others' oldest symmetric tensor of this size.

        No values are transferred: fill it, or give it to `copy_state`.
        """
        return self._symmetric(shape, dtype, self._native.adopt)

    @overload
    def copy_state(self, /, *tensors: torch.Tensor) -> None: ...
    @overload
    def copy_state(self, /, *tensors: torch.Tensor, objects: T) -> T: ...
    @collective
    def copy_state(self, /, *tensors: torch.Tensor, objects: object = None) -> object:
        """Gives the spares and newcomers that have joined the state of the lowest rank with one.

        Their `tensors` are overwritten, and they get back that rank's `objects`, which is any
        value whose pickle is below 8 MiB. The other ranks get back their own. It is collective,
        and waits for the current stream. A rank is new until one such call has succeeded on it, so
        give the whole state at once. If no rank is new, nothing is copied. If all are, it raises
        `NoStateError`: load the state, and call `mark_state_loaded`.
        """
        borrowed = [self._device.borrow(tensor) for tensor in tensors]
        theirs = self._native.copy_state(borrowed, pickle.dumps(objects), self._device.options())
        return objects if theirs is None else pickle.loads(theirs)

    def mark_state_loaded(self) -> None:
        """Says that this rank has its state by other means, and so is not new in `copy_state`."""
        self._native.mark_state_loaded()

    def _symmetric(
        self,
        shape: int | Sequence[int],
        dtype: torch.dtype,
        take: Callable[[int], _native.Allocation],
    ) -> torch.Tensor:
        shape = [shape] if isinstance(shape, int) else list(shape)
        if dtype not in ANY:
            raise DTypeError(f"a symmetric tensor must be of a real type, not {dtype}")
        if min(shape, default=0) < 0 or (size := math.prod(shape) * dtype.itemsize) >= 1 << 63:
            raise InvalidArgumentError(f"{shape} is not a shape")
        allocation = take(size)
        # The tensor may outlive inference mode, outside which an inference tensor is read-only.
        with torch.inference_mode(False):
            if size == 0:
                return torch.empty(shape, dtype=dtype, device=self.device)
            return self._device.wrap(allocation, size).view(dtype).view(shape)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises the error of any work that has failed."""
        self._native.synchronize(self._device.options())

    def check(self) -> None:
        """Raises the error of any work that has failed so far. It does not wait."""
        self._native.status()

    def completed(self) -> int:
        """How many collectives have completed. After `recover` it is the same on all ranks.

        A failure can find ranks in different calls, so each goes on from this count.
        """
        return self._native.completed()

    def counters(self) -> Counters:
        """This rank's calls, bytes, waits and recoveries. It works after a failure too."""
        kinds, wait_seconds, recoveries = self._native.counters()
        traffic = {name: Traffic(calls, size) for name, calls, size in kinds}
        return Counters(**traffic, wait_seconds=wait_seconds, recoveries=recoveries)

    def history(self) -> list[str]:
        """This rank's last 256 calls, and how far each got."""
        return self._native.history()

    @local
    def set_timeout(self, seconds: float) -> None:
        """Changes the longest that one wait may last, also in captured graphs."""
        self._native.set_timeout(seconds)

    def abort(self) -> None:
        """Ends every wait on all ranks, until `recover`. Any thread may call it."""
        self._native.abort()

    @collective
    def recover(self) -> Epoch:
        """Goes on after any error, with the ranks that are alive and the same graphs.

        All of them call it. It waits for all work on the GPU, and does not use `torch.distributed`.
        """
        return self._enter(self._native.recover())

    @collective
    def change(
        self,
        *,
        admit: Newcomer | Sequence[Newcomer] | None = None,
        remove: Sequence[int] = (),
        pipeline: Pipeline | None = None,
        collectives_bytes: int | None = None,
    ) -> Epoch:
        """Takes in newcomers, lets ranks go, or resizes. It is collective, and all or nothing.

        `admit` is one `(rank, id)`, or a list of them.
        """
        is_one = admit and not isinstance(admit[0], Sequence)
        newcomers = cast(Sequence[Newcomer], [admit] if is_one else admit or [])
        peers = pipeline.peers if pipeline else None
        sizes = (pipeline.max_tensor_bytes, pipeline.max_inflight_tensors) if pipeline else None
        epoch = self._enter(self._native.change(newcomers, remove, peers, sizes, collectives_bytes))
        self._has_left = self.rank not in epoch.active
        return epoch

    @collective
    def suspend(self) -> None:
        """Gives back the memory, except for symmetric tensors, until `resume`. It is collective."""
        self._native.suspend(self._device.options())

    @collective
    def resume(self) -> None:
        """Takes the memory again at the same addresses, so that graphs still work."""
        self._native.resume()

    def close(self) -> None:
        """Waits for the current stream, and frees the buffer. It needs no peer.

        It raises the buffer's failure, unless a call has done so. Other threads' receives are not
        waited for, but ended. In a forked child it does nothing.
        """
        try:
            if self._native.is_open():
                # A destructor may call this during another buffer's capture, which allows no wait.
                is_capturing = self._device.is_capturing()
                self._native.await_last_calls(None if is_capturing else self._device.options())
        except Error as error:
            if error.kind != "Suspended" and not self._has_left:
                raise
        finally:
            self._release()

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised:
            self._release()  # the peers may never do their part
        else:
            self.close()
