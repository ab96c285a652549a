"""The custom all-reduce object that vLLM and SGLang expect."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from . import _job, _native, _registry
from ._buffer import COLLECTIVES_BYTES, Buffer
from ._device import FLOATS, REDUCIBLE, DeviceLike, resolve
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
    """Out-of-place sums and gathers over a group, eagerly or in graphs."""

    buffer: Buffer
    """The underlying `Buffer`, for the profiler, a failure's cause and recovery."""
    override_algo: AllReduceAlgo | None = None
    """Overrides the library's choice of algorithm. It must be the same on all ranks."""
    mnnvl_lamport_ag_multicast_ptr = mnnvl_multicast_ptr = 0
    """There is no multicast memory, which tells vLLM not to use its kernels for that."""

    def __init__(
        self,
        group: GroupLike,
        device: DeviceLike,
        max_size: int = 8 << 20,
        max_all_gather_size: int | None = None,
        max_mnnvl_all_gather_size: int | None = None,
        max_reduce_scatter_size: int | None = None,
        max_mnnvl_reduce_scatter_size: int | None = None,
        max_mnnvl_multimem_reduce_scatter_size: int | None = None,
        symm_mem_enabled: bool = False,
        *,
        register_graph_buffers: bool = True,
        num_sms: int | None = None,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        """`max_size` is the most bytes that it accepts, unless an operation has a size of its own.

        The sizes for MNNVL and `symm_mem_enabled` mean nothing here. Without
        `register_graph_buffers`, `capture` does nothing.

        A failure stops this process's work on the GPU, before the host can read a failed sum. With
        `recoverable` such a sum is NaN instead, and the caller must ask `buffer` for the status.
        """
        with _job.checking_arguments(group):
            resolved = resolve(device)
        buffer = Buffer._of(
            _job.form(group, resolved.index),
            resolved,
            name=name,
            num_sms=num_sms,
            collectives=COLLECTIVES_BYTES,
            stop_on_failure=not recoverable,
        )
        # After a failure a peer may still write a registered output, which no recovery undoes.
        self._own(buffer, group, max_size, register_graph_buffers and not recoverable)
        if max_all_gather_size is not None:
            self.max_all_gather_size = max_all_gather_size
        if max_reduce_scatter_size is not None:
            self.max_reduce_scatter_size = max_reduce_scatter_size

    @staticmethod
    def from_buffer(buffer: Buffer, max_size: int = 8 << 20) -> "CustomAllreduce":
        """On a spare: the lost rank's `recoverable` object, from its buffer in the `Place`."""
        return CustomAllreduce._over(buffer, None, max_size, registers=False)

    @staticmethod
    def _over(
        buffer: Buffer, group: GroupLike, max_size: int, registers: bool
    ) -> "CustomAllreduce":
        reducer = CustomAllreduce.__new__(CustomAllreduce)
        reducer._own(buffer, group, max_size, registers)
        return reducer

    def _own(self, buffer: Buffer, group: GroupLike, max_size: int, registers: bool) -> None:
        self.group, self.buffer, self._key = group, buffer, _registry.add(self)
        self.max_size = self.max_all_gather_size = self.max_reduce_scatter_size = max_size
        self.fully_connected = buffer._native.is_all_mapped()
        """Whether all ranks have mapped each other's memory."""
        self.device, self.rank = self.buffer.device, self.buffer.rank
        self.world_size = self.buffer.num_ranks
        self.disabled = self.world_size == 1
        self._can_register = registers and buffer._device.gpu is not None
        self._is_registering = False

    def _refuse(self, reason: str) -> None:
        self.buffer._refuse(reason)

    def should_custom_ar(self, inp: torch.Tensor) -> bool:
        """Whether it is a contiguous f16, bf16 or f32 tensor on this device, within `max_size`."""
        return self._accepts(inp, self.max_size)

    def _accepts(self, inp: torch.Tensor, max_size: int) -> bool:
        return (
            not self.disabled
            and inp.dtype in FLOATS
            # Under `torch.compile` a tensor of dynamic shape has no `nbytes`.
            and inp.numel() * inp.itemsize <= max_size
            and inp.is_contiguous()
            and inp.device == self.device
        )

    def should_custom_all_gather(self, inp: torch.Tensor) -> bool:
        """As `should_custom_ar`, within `max_all_gather_size`."""
        return self._accepts(inp, self.max_all_gather_size) and inp.dim() > 0

    def should_custom_reduce_scatter(self, inp: torch.Tensor) -> bool:
        """As `should_custom_ar`, within `max_reduce_scatter_size`, if the rows divide evenly."""
        is_accepted = self._accepts(inp, self.max_reduce_scatter_size)
        return is_accepted and inp.dim() > 0 and inp.shape[0] % self.world_size == 0

    def should_mnnvl_multimem_reduce_scatter(self, inp: torch.Tensor) -> bool:
        """Never, since there is no multicast memory."""
        return False

    def custom_all_gather(self, inp: torch.Tensor) -> torch.Tensor | None:
        """The ranks' tensors joined along dimension 0, or None if it declines."""
        return self.buffer.all_gather(inp) if self.should_custom_all_gather(inp) else None

    def custom_reduce_scatter(self, inp: torch.Tensor) -> torch.Tensor | None:
        """This rank's rows of the sum, or None if it declines."""
        return self.buffer.reduce_scatter(inp) if self.should_custom_reduce_scatter(inp) else None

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
                self.register_graph_buffers()

    def register_graph_buffers(self) -> None:
        """Tells the peers of the tensors that `capture` has registered. Its end calls this."""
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
        allocation = buffer._native.alloc(size_in_bytes, False)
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


@dataclass(frozen=True)
class _LaunchWidths:
    num_pull_blocks: int
    num_push_blocks: int
    num_mc_blocks: None = None


class CustomAllReduceV2(CustomAllreduce):
    """`CustomAllreduce` with SGLang's arguments."""

    has_multicast = False

    def __init__(
        self,
        group: GroupLike,
        device: DeviceLike,
        max_size: int | None = None,
        *,
        max_pull_size: int | None = None,
        max_push_size: int | None = None,
        max_pull_blocks: int | None = None,
        max_push_blocks: int | None = None,
        ring_simple_buffer_size: int | None = None,
        hier_ring_simple_buffer_size: int | None = None,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        """It accepts up to the larger of the pull and push sizes, or else `max_size`, or 16 MiB.

        The larger number of blocks is its budget of SMs. The rings' sizes mean nothing here.
        """
        sizes = [size for size in (max_pull_size, max_push_size) if size is not None]
        most = max(sizes, default=16 << 20 if max_size is None else max_size)
        num_sms = max(max_pull_blocks or 0, max_push_blocks or 0) or None
        super().__init__(group, device, most, num_sms=num_sms, name=name, recoverable=recoverable)
        _, _, budget = self.buffer._native.rank_info()
        self.config = _LaunchWidths(budget, budget)

    @property
    def forced_algo(self) -> enum.Enum | None:
        """`override_algo`, which can also be set to SGLang's member of the same name."""
        return self.override_algo

    @forced_algo.setter
    def forced_algo(self, algo: enum.Enum | None) -> None:
        self.override_algo = None if algo is None else AllReduceAlgo[algo.name]
