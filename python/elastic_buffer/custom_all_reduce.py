"""The custom all-reduce object that vLLM and SGLang expect."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

import torch

from . import _job, _native
from ._buffer import COLLECTIVES_BYTES, Buffer
from ._device import FLOATS, REDUCIBLE, Device, DeviceLike
from ._job import GroupLike
from ._refusals import collective
from .errors import InvalidArgumentError, UnsupportedError

__all__ = ["AllReduceAlgo", "CustomAllReduceV2", "CustomAllreduce"]

# Up to this size, tensors go as packets whatever memory they are in.
_PACKET_BYTES = 256 << 10


class AllReduceAlgo(enum.Enum):
    """How an all-reduce moves its data. All give the same bits."""

    ONE_SHOT_PUSH = "one-shot-push"
    ONE_SHOT_PULL = "one-shot-pull"
    TWO_SHOT_PULL = "two-shot-pull"
    TWO_SHOT_PUSH = "two-shot-push"


# The shared buffers, by this rank's pointer. Callers hold only pointers, which keep nothing alive.
_shared: dict[int, tuple[Buffer, _native.Allocation]] = {}


class CustomAllreduce:
    """An out-of-place sum over a group, eagerly or in graphs."""

    buffer: Buffer
    """The underlying `Buffer`, for the profiler, a failure's cause and recovery."""
    override_algo: AllReduceAlgo | None = None
    """Overrides the library's choice of algorithm. It must be the same on all ranks."""

    def __init__(
        self,
        group: GroupLike,
        device: DeviceLike,
        max_size: int = 8 << 20,
        symm_mem_enabled: bool = False,
        *,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        """`max_size` is the most bytes that it accepts. `symm_mem_enabled` means nothing here.

        A failure stops this process's work on the GPU, before the host can read a failed sum. With
        `recoverable` such a sum is NaN instead, and the caller must ask `buffer` for the status.
        """
        with _job.checking_arguments(group):
            resolved = Device(device)
        buffer = Buffer._of(
            _job.form(group, resolved.gpu),
            resolved,
            name=name,
            collectives=COLLECTIVES_BYTES,
            stop_on_failure=not recoverable,
        )
        self._own(buffer, group, max_size, recoverable)

    @staticmethod
    def from_buffer(buffer: Buffer, max_size: int = 8 << 20) -> "CustomAllreduce":
        """On a spare: the lost rank's `recoverable` object, from its buffer in the `Place`."""
        reducer = CustomAllreduce.__new__(CustomAllreduce)
        reducer._own(buffer, None, max_size, recoverable=True)
        return reducer

    def _own(self, buffer: Buffer, group: GroupLike, max_size: int, recoverable: bool) -> None:
        self.group, self.max_size, self.buffer = group, max_size, buffer
        self.device, self.rank = self.buffer.device, self.buffer.rank
        self.world_size = self.buffer.num_ranks
        self.disabled = self.world_size == 1
        # After a failure a peer may still write a registered output, which no recovery undoes.
        self._can_register = not recoverable and buffer._device.gpu is not None
        self._is_registering = False

    def _refuse(self, reason: str) -> None:
        self.buffer._refuse(reason)

    def should_custom_ar(self, inp: torch.Tensor) -> bool:
        """Whether it is a contiguous f16, bf16 or f32 tensor on this device, within `max_size`."""
        return (
            not self.disabled
            and inp.dtype in FLOATS
            and inp.nbytes <= self.max_size
            and inp.is_contiguous()
            and inp.device == self.device
        )

    @collective
    def custom_all_reduce(self, input: torch.Tensor) -> torch.Tensor | None:
        """The sum in a new tensor, or None if `should_custom_ar` declines."""
        return self._sum(input, None) if self.should_custom_ar(input) else None

    @collective
    def all_reduce(
        self, inp: torch.Tensor, *, out: torch.Tensor | None = None, registered: bool = False
    ) -> torch.Tensor:
        """The sum, of any size, in `out` or a new tensor. `registered` means nothing here."""
        return self._sum(inp, out)

    def _sum(self, inp: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        """Calls the native module: `Buffer.all_reduce` would add a guard and two frames."""
        native, device, algo = self.buffer._native, self.buffer._device, self.override_algo
        options = device.options(None, algo.value if algo else None)
        if out is None and not self._is_registering:
            return native.sum_into_new(device.reader, inp, REDUCIBLE, options)
        source = device.borrow(inp, REDUCIBLE)
        out = torch.empty_like(inp) if out is None else out
        target = device.borrow(out, REDUCIBLE, "out")
        if self._is_registering and inp.nbytes > _PACKET_BYTES and device.is_capturing():
            native.register(source)
            native.register(target)
        native.all_reduce(source, target, ("sum", None), options)
        return out

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Registers the large tensors of the graphs that are captured within, which speeds them up.

        It is collective. The peers keep such memory until it is freed and another capture has
        ended, or until `close`. Graphs work without it too.
        """
        is_outermost = self._can_register and not self._is_registering
        self._is_registering = self._can_register
        try:
            yield
        finally:
            if is_outermost:
                self._is_registering = False
                self._commit()

    def _commit(self) -> None:
        native, device = self.buffer._native, self.buffer._device
        if native.is_open() and not device.is_capturing():
            native.commit_registrations(device.options())

    def close(self) -> None:
        """Frees the buffer. From then on it declines every tensor."""
        self.disabled = True
        self.buffer.close()

    @staticmethod
    def create_shared_buffer(
        size_in_bytes: int,
        group: GroupLike = None,
        uncached: bool | None = False,
        *,
        device: DeviceLike = None,
    ) -> list[int]:
        """Zeroed bytes on each rank, and the address here of each. This is collective.

        `uncached` means nothing on NVIDIA's GPUs.
        """
        with _job.checking_arguments(group):
            if size_in_bytes < 1:
                raise InvalidArgumentError(f"a shared buffer cannot have {size_in_bytes} bytes")
        buffer = Buffer(group, device, collectives_bytes=0, heap_bytes=size_in_bytes)
        allocation = buffer._native.alloc(size_in_bytes)
        buffer._device.wrap(allocation, size_in_bytes).zero_()
        buffer.barrier()
        buffer.synchronize()
        pointers = [allocation.peer_address(rank) or 0 for rank in range(buffer.num_ranks)]
        if not all(pointers):
            raise UnsupportedError(f"rank {pointers.index(0)}'s memory cannot be mapped here")
        _shared[pointers[buffer.rank]] = buffer, allocation
        return pointers

    @staticmethod
    def free_shared_buffer(
        pointers: Sequence[int], group: GroupLike = None, rank: int | None = None
    ) -> None:
        """Frees what `create_shared_buffer` gave. It needs no peer, and so no `group` or `rank`."""
        ours = next((pointer for pointer in pointers if pointer in _shared), None)
        if ours is None:
            raise InvalidArgumentError("these are not the pointers of a shared buffer")
        _shared.pop(ours)[0].close()


class CustomAllReduceV2(CustomAllreduce):
    """`CustomAllreduce` with SGLang's arguments. It accepts up to the larger of the two sizes."""

    def __init__(
        self,
        group: GroupLike,
        device: DeviceLike,
        max_pull_size: int | None = None,
        max_push_size: int | None = None,
        *,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        sizes = [size for size in (max_pull_size, max_push_size) if size is not None]
        max_size = max(sizes, default=16 << 20)
        super().__init__(group, device, max_size, name=name, recoverable=recoverable)
