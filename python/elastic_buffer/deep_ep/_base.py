"""DeepEP's buffer apart from its operations: the settings, the memory and the barrier."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from .. import _job, _registry
from .._buffer import Buffer
from .._device import Device, DeviceLike
from .._group import Group, GroupHandle
from .._refusals import collective
from .._sessions import GatherArea
from ..errors import Error, InvalidArgumentError, OutOfMemoryError, UnsupportedError
from . import _slabs
from ._arguments import require
from ._events import EventHandle
from ._slabs import Slabs
from ._streams import Streams

# The workspace through which a newcomer gets the settings.
_NEWCOMER_BYTES = 1 << 20


def hosts_and_neighbours(buffer: Buffer) -> tuple[int, int]:
    ranks = buffer._native.ranks()
    hosts = [host for host, _ in ranks.values()]
    return len(set(hosts)), hosts.count(ranks[buffer.rank][0])


class Base:
    def __init__(
        self,
        group: Group | dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: DeviceLike = None,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        """Builds the buffer from `num_bytes`, or from tokens and hidden size. It is collective.

        These are accepted and mean nothing here: `num_topk` and `use_fp8_dispatch` (the memory is
        the same), `deterministic` (it always is), `allow_hybrid_mode`, `sl_idx`,
        `num_allocated_qps`, `prefer_overlap_with_compute`, `num_cpu_timeout_secs` (the GPU's
        timeout ends those waits too) and `explicitly_destroy` (both ways work).

        `num_cpu_bytes` of `num_bytes` are host memory, for Engram. `dtype` is the widest type of
        tokens, of which f32 takes twice the memory. `device` is by default the current GPU, or the
        CPU if there is none. `name` is that of each of `buffers`.

        A failure stops this process's work on the GPU, before the host can read a failed output.
        With `recoverable` such outputs are NaN or -1 instead, and the caller must call
        `synchronize` before it uses them.
        """
        require(group is not None, "there is no group: call torch.distributed.init_process_group")
        with _job.checking_arguments(group):
            require(
                0 <= num_cpu_bytes <= max(num_bytes or 0, 0),
                f"num_cpu_bytes is {num_cpu_bytes}, but must fit in num_bytes, {num_bytes}",
            )
            self.num_cpu_bytes = num_cpu_bytes
            is_shaped = num_max_tokens_per_rank > 0 and hidden > 0
            require(
                is_shaped or (num_bytes is not None and num_bytes >= 0),
                "give num_bytes, or num_max_tokens_per_rank and hidden",
            )
            self._exact_sums = not allow_multiple_reduction
            row_bytes = _slabs.combined_row_bytes(hidden, dtype, self._exact_sums)
            needed = 0
            if is_shaped:
                needed = _slabs.size(_job.size_of(group), num_max_tokens_per_rank, row_bytes)
            self.num_bytes = needed if num_bytes is None else num_bytes
            self._check_capacity(needed, f"{num_max_tokens_per_rank} tokens of {row_bytes} bytes")
            self._device = Device(device)
        formed = _job.form(group, self._device.gpu)
        self._name, self._timeout, self._is_recoverable = name, num_gpu_timeout_secs, recoverable
        self._begin(formed, formed.rank)

        self.group, self.num_ranks = group, formed.num_ranks
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps or 1
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute

        if is_shaped:
            self._slabs_for(num_max_tokens_per_rank, row_bytes, spare=False)
        else:
            self._build()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()

    def _begin(self, group: GroupHandle | None, rank: int) -> None:
        """Sets what differs between ranks. A newcomer copies the rest from a peer."""
        self._group, self._key = group, _registry.add(self)
        self._can_allocate = group is not None
        self._streams = Streams(self._device)
        self.rank_idx, self.scaleout_rank_idx, self.scaleup_rank_idx = rank, 0, rank
        self.nccl_comm_handle = None
        self._forget_memory()

    def _forget_memory(self) -> None:
        self.buffers: list[Buffer] = []
        """The underlying `Buffer`s, for the profiler and the counters."""
        self._slabs: list[Slabs] = []
        self._pipeline: tuple[Buffer, int] | None = None
        self._gather_areas: list[GatherArea] = []
        self._is_in_session = False
        self._engram: Buffer | None = None
        self._table: torch.Tensor | None = None
        self._table_scales: torch.Tensor | None = None

    @property
    def runtime(self) -> Any:
        """The buffer itself, or None once it is destroyed, which is what callers ask it for."""
        return self if self.buffers else None

    def _first(self) -> Buffer:
        if not self.buffers:
            raise InvalidArgumentError("the buffer is destroyed")
        self.buffers[0]._native.check_open()
        return self.buffers[0]

    def _refuse(self, reason: str) -> None:
        """Refuses on all of `buffers`, since the other ranks may be waiting in any."""
        for buffer in self.buffers:
            buffer._refuse(reason)

    def _build(self, **settings: object) -> Buffer:
        require(
            not self._device.is_capturing(),
            "this call has to allocate: make one of its shape before capturing a graph",
        )
        if self._group is None or not self._can_allocate:
            raise UnsupportedError(
                "this call has to allocate, which a buffer cannot once a newcomer has joined: "
                "make one call of each shape before"
            )
        if self.buffers:
            # A refusal does not end a set-up, so first see that every rank has come this far.
            self.buffers[0].barrier()
            self.buffers[0].synchronize()
        elif self._is_recoverable:
            settings["collectives"] = _NEWCOMER_BYTES
        settings |= {
            "name": self._name,
            "timeout": self._timeout,
            "rank_order": self._exact_sums,
            "stop_on_failure": not self._is_recoverable,
        }
        self.buffers.append(Buffer._of(self._group, self._device.torch, **settings))
        return self.buffers[-1]

    def _check_capacity(self, needed: int, what: str) -> None:
        if needed > self.num_bytes - self.num_cpu_bytes:
            on_host = f", with {self.num_cpu_bytes} on the host" if self.num_cpu_bytes else ""
            raise OutOfMemoryError(
                f"{what} need {needed} bytes, but num_bytes is {self.num_bytes}{on_host}"
            )

    def _slabs_for(self, tokens: int, row_bytes: int, spare: bool = True) -> Slabs:
        """Finds or builds slabs that are large enough. Old ones stay, for graphs and handles."""
        for slabs in self._slabs:
            if tokens <= slabs.max_tokens and row_bytes <= slabs.max_row_bytes:
                return slabs
        needed = _slabs.size(self.num_ranks, tokens, row_bytes)
        self._check_capacity(needed, f"{tokens} tokens of {row_bytes} bytes from each rank")
        if spare:
            room = self.num_bytes - self.num_cpu_bytes
            tokens = max(tokens, _slabs.tokens_within(room, self.num_ranks, row_bytes))
        self._slabs.append(Slabs(self._build(moe=(tokens, row_bytes)), tokens, row_bytes))
        return self._slabs[-1]

    def destroy(self) -> None:
        """Waits for the queued calls, frees the memory, and raises a failure that no call has."""
        buffers = self.buffers
        self._forget_memory()
        with contextlib.ExitStack() as closing:
            if self._group and not isinstance(self._group, Group):
                closing.callback(self._group._release)
            for buffer in buffers:
                closing.callback(buffer.close)
            if buffers and buffers[0]._native.is_open() and not self._device.is_capturing():
                self._streams.begin(overlaps=True).end()

    @staticmethod
    def get_buffer_size_hint(
        group: Group | dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> int:
        """The `num_bytes` for dispatch and combine."""
        row_bytes = _slabs.combined_row_bytes(hidden, dtype, not allow_multiple_reduction)
        return _slabs.size(_job.size_of(group), num_max_tokens_per_rank, row_bytes)

    @staticmethod
    def capture() -> EventHandle:
        """An event on the current stream."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of all later dispatches and combines."""
        if (comm := self._streams.comm()) is None:
            raise UnsupportedError("a buffer on the CPU has no stream")
        return comm

    def get_logical_domain_size(self) -> tuple[int, int]:
        """One domain of all ranks, since results are laid out by rank on any network."""
        return 1, self.num_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of hosts, and the number of ranks on this one."""
        return hosts_and_neighbours(self._first())

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *_: object, **__: object
    ) -> int:
        """The default budget, whatever the shape: 32, or this rank's share of a shared GPU."""
        return self._first()._native.rank_info()[2]

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """1, since queue pairs are not the caller's to choose."""
        return 1

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Holds the current stream until all ranks have come. `sequential` means nothing here."""
        buffer = self._first()
        if with_cpu_sync and self._device.gpu is not None:
            torch.cuda.synchronize(buffer.device)
        stream = self._streams.apart(use_comm_stream)
        with stream.current():
            buffer.barrier()
        stream.end()
        if with_cpu_sync:
            try:
                for part in self.buffers:
                    part.synchronize()
            except Error as error:
                error._needs_no_refusal = True  # this rank has done its part of the barrier
                raise
