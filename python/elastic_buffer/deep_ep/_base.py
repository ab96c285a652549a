"""DeepEP's buffer apart from dispatch and combine: its memory, barrier and pipeline."""

import contextlib

import torch
import torch.distributed as dist

from .. import _job, _native
from .._buffer import Buffer, Pipeline
from .._device import Device, DeviceLike
from .._group import Group
from .._refusals import collective
from ..errors import Error, InvalidArgumentError, OutOfMemoryError, UnsupportedError
from . import _slabs
from ._arguments import require
from ._events import EventHandle
from ._slabs import GRANULE, Slabs, align
from ._streams import Streams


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
        device: DeviceLike = None,
        name: str | None = None,
        recoverable: bool = False,
    ) -> None:
        """Builds the buffer from `num_bytes`, or from tokens and hidden size. It is collective.

        These are accepted and mean nothing here: `num_topk` and `use_fp8_dispatch` (the memory is
        the same), `deterministic` (it always is), `allow_hybrid_mode`, `sl_idx`,
        `num_allocated_qps`, `prefer_overlap_with_compute`, `num_cpu_timeout_secs` (the GPU's
        timeout ends those waits too) and `explicitly_destroy` (both ways work).

        `device` is by default the current GPU, or the CPU if there is none. `name` is that of
        each of `buffers`.

        A failure stops this process's work on the GPU, before the host can read a failed output.
        With `recoverable` such outputs are NaN or -1 instead, and the caller must ask each of
        `buffers` for the status.
        """
        require(group is not None, "there is no group: call torch.distributed.init_process_group")
        with _job.checking_arguments(group):
            if num_cpu_bytes:
                raise UnsupportedError("num_cpu_bytes must be 0: there is no Engram storage")
            is_shaped = num_max_tokens_per_rank > 0 and hidden > 0
            require(
                is_shaped or (num_bytes is not None and num_bytes >= 0),
                "give num_bytes, or num_max_tokens_per_rank and hidden",
            )
            self._exact_sums = not allow_multiple_reduction
            row_bytes = _slabs.combined_row_bytes(hidden, self._exact_sums)
            needed = 0
            if is_shaped:
                needed = _slabs.size(_job.size_of(group), num_max_tokens_per_rank, row_bytes)
            self.num_bytes = needed if num_bytes is None else num_bytes
            self._check_capacity(needed, f"{num_max_tokens_per_rank} tokens of {row_bytes} bytes")
            self._device = Device(device)
        self._group = _job.form(group, self._device.gpu)
        self._name, self._timeout, self._is_recoverable = name, num_gpu_timeout_secs, recoverable
        self._streams = Streams(self._device)
        self._slabs: list[Slabs] = []
        self._pipeline: tuple[Buffer, int] | None = None

        self.group, self.rank_idx, self.num_ranks = group, self._group.rank, self._group.num_ranks
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps or 1
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.buffers: list[Buffer] = []
        """The underlying `Buffer`s, for the profiler and for a failure's cause."""

        if is_shaped:
            self._slabs_for(num_max_tokens_per_rank, row_bytes, spare=False)
        else:
            self._build()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()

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
        if self.buffers:
            # A refusal does not end a set-up, so first see that every rank has come this far.
            self.buffers[0].barrier()
            self.buffers[0].synchronize()
        settings |= {
            "name": self._name,
            "timeout": self._timeout,
            "rank_order": self._exact_sums,
            "stop_on_failure": not self._is_recoverable,
        }
        self.buffers.append(Buffer._of(self._group, self._device, **settings))
        return self.buffers[-1]

    def _check_capacity(self, needed: int, what: str) -> None:
        if needed > self.num_bytes:
            raise OutOfMemoryError(f"{what} need {needed} bytes, but num_bytes is {self.num_bytes}")

    def _slabs_for(self, tokens: int, row_bytes: int, spare: bool = True) -> Slabs:
        """Finds or builds slabs that are large enough. Old ones stay, for graphs and handles."""
        for slabs in self._slabs:
            if tokens <= slabs.max_tokens and row_bytes <= slabs.max_row_bytes:
                return slabs
        needed = _slabs.size(self.num_ranks, tokens, row_bytes)
        self._check_capacity(needed, f"{tokens} tokens of {row_bytes} bytes from each rank")
        if spare:
            tokens = max(tokens, _slabs.tokens_within(self.num_bytes, self.num_ranks, row_bytes))
        self._slabs.append(Slabs(self._build(moe=(tokens, row_bytes)), tokens, row_bytes))
        return self._slabs[-1]

    def destroy(self) -> None:
        """Waits for the queued calls, frees the memory, and raises a failure that no call has."""
        buffers, self.buffers, self._slabs, self._pipeline = self.buffers, [], [], None
        with contextlib.ExitStack() as closing:
            if not isinstance(self._group, Group):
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
    ) -> int:
        """The `num_bytes` for dispatch and combine."""
        row_bytes = _slabs.combined_row_bytes(hidden, not allow_multiple_reduction)
        return _slabs.size(_job.size_of(group), num_max_tokens_per_rank, row_bytes)

    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        """The `num_bytes` for a pipeline."""
        per_peer = _native.pipeline_bytes(num_max_tensor_bytes, num_max_inflight_tensors)
        return align(2 * per_peer, GRANULE)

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
        ranks = self._first()._native.ranks()
        hosts = [host for host, _ in ranks.values()]
        return len(set(hosts)), hosts.count(ranks[self.rank_idx][0])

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
        stream = self._streams.for_barrier(use_comm_stream)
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

    @collective
    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Sizes the slots to the ring's neighbours. It is collective, with nothing in flight."""
        self._first()
        sizes = num_max_tensor_bytes, num_max_inflight_tensors
        self._check_capacity(self.get_pp_buffer_size_hint(*sizes), "these pipeline slots")
        needed = _native.pipeline_bytes(*sizes)
        if self._pipeline is None:
            self._pipeline = self._build(pipeline=(*sizes, None)), needed
        elif needed <= self._pipeline[1]:
            self._pipeline[0]._native.pp_set_config(*sizes)
        else:
            self._pipeline[0].change(pipeline=Pipeline(*sizes))
            self._pipeline = self._pipeline[0], needed

    def _ring(self) -> Buffer:
        self._first()
        if self._pipeline is None:
            raise InvalidArgumentError("call pp_set_config first")
        return self._pipeline[0]

    def pp_send(self, t: torch.Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        """Sends to a neighbour, on the current stream."""
        self._ring().pp_send(t, dst_rank_idx, num_sms=num_sms or None)

    def pp_recv(self, t: torch.Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        """Receives from a neighbour, on the current stream."""
        self._ring().pp_recv(t, src_rank_idx, num_sms=num_sms or None)
